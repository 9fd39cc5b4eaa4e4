//! What the pod is like, seen from inside where that can be.

use errand_core::Exit;
use errand_fixtures::eventually;
use serde_json::json;

use crate::owner::{Owner, output, sh};

crate::tests![
    it_is_hardened_and_limited,
    placement_secrets_and_the_template_reach_the_cluster,
    the_documented_template_passes_the_restricted_standard,
    busybox_alone_is_enough,
    a_second_image_is_told_whose_files_the_claim_has,
    a_changed_setting_names_the_pod_that_has_the_files,
    a_template_may_fill_the_workspace_itself,
];

async fn it_is_hardened_and_limited() {
    let owner = Owner::new().await;
    owner.namespace.kubectl("create service clusterip neighbour --tcp=80").await;
    let pod = owner.with("container_cpu", 0.5).with("container_memory", 200).backend().await;
    let status = output(&pod, "grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status").await;
    assert_eq!(status, "CapEff:\t00000000000000eb\nNoNewPrivs:\t1\nSeccomp:\t2");
    assert!(output(&pod, "! touch /usr/x").await.contains("Read-only file system"));
    assert!(
        pod.facts()
            .read_only_hint
            .as_ref()
            .is_some_and(|it| it.contains("kubernetes_read_only_root"))
    );
    output(&pod, "touch ~/a /workspace/a /tmp/a /var/tmp/a && test -k /tmp").await;
    output(&pod, "test ! -e /var/run/secrets && ! env | grep NEIGHBOUR").await;
    let limits = "cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us";
    assert_eq!(output(&pod, limits).await, format!("{}\n50000", 200 << 20));

    let greedy = pod.exec(sh("exec python3 -c 'b\"x\" * 400_000_000'")).await.expect("it starts");
    assert_eq!(greedy.control.wait().await.exit, Exit::Signal(9));
    let orphan = output(&pod, "sleep 1 >/dev/null 2>&1 & echo $!").await;
    let gone = format!("test -e /proc/{orphan} || echo reaped");
    eventually("the orphan is reaped", || async { output(&pod, &gone).await == "reaped" }).await;
}

async fn placement_secrets_and_the_template_reach_the_cluster() {
    let owner = Owner::new().await;
    let class = json!({
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "plain"},
        "handler": "runc",
    });
    owner.namespace.apply(&class.to_string()).await;
    let env = json!([{"name": "TEAM", "value": "blue"}]);
    let pod = owner
        .with("kubernetes_runtime_class", "plain")
        .with("kubernetes_node_selector", json!({"kubernetes.io/hostname": "node"}))
        .with("kubernetes_pull_secrets", json!(["registry"]))
        .with("kubernetes_read_only_root", false)
        .with(
            "kubernetes_pod_template",
            json!({"spec": {"containers": [{"name": "sandbox", "env": env}]}}),
        )
        .backend()
        .await;
    assert_eq!(output(&pod, "touch /usr/x; echo $TEAM $HOME").await, "blue /root");
    assert_eq!(pod.facts().read_only_hint, None);
    assert_eq!(owner.field(&pod, ".spec.runtimeClassName").await, "plain");
    assert_eq!(owner.field(&pod, ".spec.imagePullSecrets[*].name").await, "registry");
}

async fn the_documented_template_passes_the_restricted_standard() {
    let owner = Owner::new().await;
    let label = "pod-security.kubernetes.io/enforce=restricted";
    owner.namespace.kubectl(&format!("label namespace {} {label}", owner.namespace.name)).await;
    owner.fails_with(&["violates PodSecurity"]).await;

    let page = include_str!("../../../../docs/backends/kubernetes.md");
    let (_, rest) = page.split_once("  kubernetes_pod_template:").expect("an example");
    let template = rest.split_once("```").expect("its end").0;
    let pod = owner.with("kubernetes_pod_template", template).backend().await;
    assert_eq!(output(&pod, "touch ~/a /workspace/a; id -u").await, "1000");
    assert_eq!(output(&pod, "whoami").await, "user1000");
}

async fn busybox_alone_is_enough() {
    let owner = Owner::new().await.with("kubernetes_image", "localhost/errand-test:busybox");
    let pod = owner.with("lifetime_seconds", 2).backend().await;
    assert!(pod.capabilities().resident);
    assert_eq!(output(&pod, "sleep 4; pwd").await, "/root");
    pod.close().await.expect("it closes");
    eventually("the pod ends", || async {
        owner.field(&pod, ".status.phase").await == "Succeeded"
    })
    .await;
}

async fn a_second_image_is_told_whose_files_the_claim_has() {
    let mut owner = Owner::new().await;
    owner.config.extend(owner.namespace.offer_volumes(1).await);
    let first = owner.with("kubernetes_image", "localhost/errand-test:busybox").backend().await;
    assert_eq!(first.facts().notices, [""; 0]);
    output(&first, "echo kept >~/a").await;
    let second = owner.backend().await;
    assert!(
        second.facts().notices.concat().contains("another image, localhost/errand-test:busybox")
    );
    assert_eq!(output(&second, "ls -A ~").await, "a");
    owner.with("container_mode", "image").fails_with(&["kubernetes_volume_size"]).await;
}

async fn a_changed_setting_names_the_pod_that_has_the_files() {
    let owner = Owner::new().await.with("container_mode", "image");
    let old = owner.backend().await;
    let new = owner.with("container_memory", 999).backend().await;
    assert!(new.facts().notices.concat().contains(&old.facts().id));
}

async fn a_template_may_fill_the_workspace_itself() {
    let fill = json!({
        "name": "fill",
        "image": "localhost/errand-test:busybox",
        "command": ["sh", "-c", "echo cloned >/w/own"],
        "volumeMounts": [{"name": "workspace", "mountPath": "/w"}],
    });
    let owner = Owner::new().await;
    let owner = owner.with("kubernetes_pod_template", json!({"spec": {"initContainers": [fill]}}));
    assert_eq!(output(&owner.backend().await, "cat /workspace/*").await, "cloned");
}
