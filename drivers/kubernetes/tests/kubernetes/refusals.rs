//! A pod that cannot start fails with the cluster's own reason, and leaves nothing.

use errand_core::ErrorKind;
use errand_fixtures::eventually;
use serde_json::json;

use crate::owner::Owner;

crate::tests![
    an_image_that_cannot_be_pulled,
    no_node_that_fits,
    a_volume_that_cannot_be_mounted,
    a_full_quota_or_a_missing_role,
    a_pod_that_the_server_does_not_understand,
];

async fn an_image_that_cannot_be_pulled() {
    let owner = Owner::new().await;
    let absent = owner.with("kubernetes_image", "127.0.0.1:1/absent:1");
    absent.fails_with(&["Pull", "127.0.0.1:1/absent:1", "kubernetes_image"]).await;
    owner.has_no_pods().await;
}

async fn no_node_that_fits() {
    let owner = Owner::new().await.with("kubernetes_schedule_seconds", 1);
    let picky = owner.with("kubernetes_node_selector", json!({"gpu": "yes"}));
    picky.fails_with(&["Unschedulable", "selector", "kubernetes_schedule_seconds"]).await;
    owner.with("kubernetes_volume_size", 1).fails_with(&["Unschedulable", "ersistent"]).await;
    owner.has_no_pods().await;
    eventually("no claim is left", || async {
        owner.namespace.kubectl("get pvc -o name").await.is_empty()
    })
    .await;
}

async fn a_volume_that_cannot_be_mounted() {
    let mount = json!({"name": "sandbox", "volumeMounts": [{"name": "s", "mountPath": "/s"}]});
    let spec = json!({"volumes": [{"name": "s", "secret": {"secretName": "absent"}}], "containers": [mount]});
    let owner = Owner::new().await.with("kubernetes_pod_template", json!({"spec": spec}));
    owner
        .with("kubernetes_start_seconds", 10)
        .fails_with(&["FailedMount", "\"absent\" not found"])
        .await;
    owner.has_no_pods().await;
}

async fn a_full_quota_or_a_missing_role() {
    let owner = Owner::new().await;
    let elsewhere = owner.with("kubernetes_namespace", "default");
    assert_eq!(elsewhere.fails_with(&["is forbidden", "Role"]).await.kind(), ErrorKind::Permission);

    let limits = include_str!("../../../../docs/backends/kubernetes/limits.yaml");
    owner.namespace.apply(&limits.replace(r#"pods: "500""#, r#"pods: "0""#)).await;
    let counted =
        || owner.namespace.kubectl("get quota errand --output=jsonpath={.status.used.pods}");
    eventually("the quota is in force", || async { counted().await == "0" }).await;
    owner.fails_with(&["exceeded quota: errand"]).await;
}

async fn a_pod_that_the_server_does_not_understand() {
    let owner = Owner::new().await;
    let misspelt = owner.with("kubernetes_pod_template", json!({"spec": {"tolerashuns": []}}));
    assert_eq!(misspelt.fails_with(&["spec.tolerashuns"]).await.kind(), ErrorKind::Config);
    owner.with("kubernetes_pod_template", json!({"spek": {}})).fails_with(&["mend `spek`"]).await;
    owner.with("kubernetes_runtime_class", "absent").fails_with(&["RuntimeClass \"absent\""]).await;
    owner.with("kubernetes_namespace", "../x").fails_with(&["kubernetes_namespace"]).await;
    assert_eq!(owner.namespace.pods().await, [""; 0]);
}
