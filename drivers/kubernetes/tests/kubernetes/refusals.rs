//! A pod that cannot start fails with the cluster's own reason, and leaves nothing.

use errand_core::ErrorKind;
use errand_fixtures::eventually;
use serde_json::json;

use crate::owner::Owner;

crate::tests![
    an_image_that_cannot_be_pulled,
    a_pull_secret_reaches_the_registry,
    no_node_that_fits,
    a_volume_that_cannot_be_mounted,
    a_full_quota_or_a_missing_role,
    a_role_without_exec_or_its_optional_parts,
    a_pod_that_the_server_does_not_understand,
];

async fn an_image_that_cannot_be_pulled() {
    let owner = Owner::new().await;
    let absent = owner.with("kubernetes_image", "127.0.0.1:1/absent:1");
    absent.fails_with(&["Pull", "127.0.0.1:1/absent:1", "kubernetes_image"]).await;
    owner.has_no_pods().await;
}

async fn a_pull_secret_reaches_the_registry() {
    let owner = Owner::new().await;
    let registry = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "registry"}, "spec": {
        "hostNetwork": true,
        "terminationGracePeriodSeconds": 0,
        "containers": [{
            "name": "registry",
            "image": "localhost/errand-test:debian",
            "command": ["python3", "-c", include_str!("registry.py")],
        }],
    }});
    owner.namespace.apply(&registry.to_string()).await;
    owner.namespace.kubectl("wait --for=condition=Ready --timeout=120s pod/registry").await;
    let log = || owner.namespace.kubectl("logs registry");
    eventually("the registry listens", || async { !log().await.is_empty() }).await;
    let server = format!("127.0.0.1:{}", log().await);
    let login = format!("--docker-server={server} --docker-username=ann --docker-password=secret");
    owner.namespace.kubectl(&format!("create secret docker-registry login {login}")).await;

    let private = owner.with("kubernetes_image", format!("{server}/private:1"));
    private.fails_with(&["401 Unauthorized", "kubernetes_pull_secrets"]).await;
    private.with("kubernetes_pull_secrets", json!(["login"])).fails_with(&["not found"]).await;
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

async fn a_role_without_exec_or_its_optional_parts() {
    let owner = Owner::new().await.with("container_persistent", false);
    let remove = async |rule: usize| {
        let patch = json!([{"op": "remove", "path": format!("/rules/{rule}")}]);
        owner.namespace.kubectl(&format!("patch role errand --type=json --patch={patch}")).await;
    };
    remove(3).await;
    remove(2).await;
    let pod = owner.backend().await;
    assert_eq!(owner.provider().list().await.expect("a list").len(), 1);
    pod.close().await.expect("it closes");

    remove(1).await;
    let error = owner.fails_with(&["pods/exec", "Role"]).await;
    assert_eq!(error.kind(), ErrorKind::Permission);
    owner.has_no_pods().await;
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
