//! How pods are shared, end, are lost, and are removed.

use errand_core::{ErrorKind, Exit, Removal, SandboxInfo};
use errand_fixtures::eventually;
use futures::future::join_all;
use serde_json::json;

use crate::owner::{Owner, output, sh};

crate::tests![
    sessions_that_start_at_once_share_one_pod,
    a_throwaway_pod_goes_when_closed_or_dropped,
    an_idle_pod_ends_once_nothing_runs_and_is_replaced,
    a_deleted_or_evicted_pod_is_lost,
    the_deadline_ends_a_pod_in_use,
    a_pod_with_no_node_goes_with_its_session_or_after_its_deadline,
    a_claim_keeps_files_until_it_is_destroyed_with_its_data,
    a_sandbox_has_a_claim_by_default_if_the_cluster_can_give_one,
];

async fn sessions_that_start_at_once_share_one_pod() {
    let owner = Owner::new().await;
    let pods = join_all((0..5).map(|_| owner.backend())).await;
    assert_eq!(owner.namespace.pods().await, [pods[0].facts().id.as_str()]);
    output(&pods[0], "echo kept >/workspace/note").await;
    join_all(pods.iter().map(|pod| pod.close())).await;
    assert_eq!(output(&owner.backend().await, "cat /workspace/note").await, "kept");

    let changed = owner.with("container_memory", 999).backend().await;
    assert_ne!(changed.facts().id, pods[0].facts().id);
    assert_eq!(owner.namespace.pods().await.len(), 2);
}

async fn a_throwaway_pod_goes_when_closed_or_dropped() {
    let owner = Owner::new().await.with("container_persistent", false);
    let (closed, dropped) = tokio::join!(owner.backend(), owner.backend());
    assert_eq!(owner.namespace.pods().await.len(), 2);
    closed.close().await.expect("it closes");
    drop(dropped);
    owner.has_no_pods().await;
}

async fn an_idle_pod_ends_once_nothing_runs_and_is_replaced() {
    let owner = Owner::new().await.with("lifetime_seconds", 2);
    let first = owner.backend().await;
    assert!(first.facts().notices.concat().contains("kubernetes_volume_size"));
    let leftover = output(&first, "nohup sleep 600 >/dev/null 2>&1 & echo $!").await;
    first.close().await.expect("it closes");
    // Only time can show that the pod outlives its lifetime.
    tokio::time::sleep(std::time::Duration::from_secs(6)).await;
    let second = owner.backend().await;
    output(&second, &format!("touch /tmp/old; kill {leftover}")).await;
    second.close().await.expect("it closes");

    let provider = owner.provider();
    let ended =
        || async { matches!(&provider.list().await.expect("a list")[..], [pod] if !pod.in_use) };
    eventually("the pod ends", ended).await;
    output(&owner.backend().await, "test ! -e /tmp/old").await;
}

async fn a_deleted_or_evicted_pod_is_lost() {
    let owner = Owner::new().await;
    for resident in [true, false] {
        let pod = owner.with("resident", resident).backend().await;
        let sleeper = pod.exec(sh("sleep 600")).await.expect("it starts");
        let (id, name) = (&pod.facts().id, &owner.namespace.name);
        if resident {
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": id}});
            let file = errand_fixtures::scratch_dir("evictions").join(name);
            std::fs::write(&file, eviction.to_string()).expect("the temp dir is writable");
            let path = format!("/api/v1/namespaces/{name}/pods/{id}/eviction");
            owner.namespace.kubectl(&format!("create --raw {path} -f {}", file.display())).await;
        } else {
            owner.namespace.kubectl(&format!("delete pod {id} --wait=false")).await;
        }
        assert_eq!(sleeper.control.wait().await.exit, Exit::Lost);
        eventually("the backend knows", || async { pod.is_lost() }).await;
        assert_eq!(pod.exec(sh("true")).await.err().map(|e| e.kind()), Some(ErrorKind::Lost));
    }
}

async fn the_deadline_ends_a_pod_in_use() {
    let owner = Owner::new().await;
    let pod = owner.with("kubernetes_deadline_seconds", 1234).backend().await;
    assert_eq!(owner.field(&pod, ".spec.activeDeadlineSeconds").await, "1234");
    let sleeper = pod.exec(sh("sleep 600")).await.expect("it starts");
    // A deadline can be brought forward, which spares the test a race with the start.
    let patch = r#"{"spec":{"activeDeadlineSeconds":1}}"#;
    owner.namespace.kubectl(&format!("patch pod {} --patch {patch}", pod.facts().id)).await;
    assert_eq!(sleeper.control.wait().await.exit, Exit::Lost);
}

async fn a_pod_with_no_node_goes_with_its_session_or_after_its_deadline() {
    let owner = Owner::new().await.with("kubernetes_node_selector", json!({"gpu": "yes"}));
    let abandon = async |owner: Owner| {
        let request = owner.request();
        let close = async {
            let made = || async { !owner.namespace.pods().await.is_empty() };
            eventually("the pod is made", made).await;
            request.closing.cancel();
        };
        let provider = owner.provider();
        let (opened, ()) = tokio::join!(provider.open(&request), close);
        assert!(opened.err().expect("opening fails").to_string().contains("closed"));
        owner.namespace.pods().await.len()
    };
    assert_eq!(abandon(owner.with("container_persistent", false)).await, 0);
    assert_eq!(abandon(owner.with("kubernetes_deadline_seconds", 1)).await, 1);

    let next = owner.with("kubernetes_runtime_class", "absent");
    eventually("a later errand sweeps it", || async {
        next.fails_with(&["RuntimeClass"]).await;
        owner.namespace.pods().await.is_empty()
    })
    .await;
}

/// A default storage class would reach every other test, so this one names its class.
async fn a_sandbox_has_a_claim_by_default_if_the_cluster_can_give_one() {
    let classless = Owner::new().await;
    let owner = classless.with("kubernetes_storage_class", classless.namespace.name.clone());
    let has_claim = async |owner: Owner| {
        let backend = owner.backend().await;
        let volumes = owner.field(&backend, ".spec.volumes").await;
        let has_claim = volumes.contains("persistentVolumeClaim");
        assert_eq!(backend.facts().notices.concat().contains("its files go"), !has_claim);
        has_claim
    };
    let no_volume = owner.with("sandbox", "no-volume").with("kubernetes_schedule_seconds", 10);
    assert!(!has_claim(no_volume).await);
    owner.namespace.offer_volumes(1).await;
    output(&classless.backend().await, "echo earlier >~/a").await;
    assert_eq!(output(&owner.backend().await, "cat ~/a").await, "earlier");
    assert!(has_claim(owner.with("sandbox", "new")).await);
}

async fn a_claim_keeps_files_until_it_is_destroyed_with_its_data() {
    let mut owner = Owner::new().await.with("sandbox", "My_box.");
    owner.config.extend(owner.namespace.offer_volumes(1).await);
    owner.namespace.kubectl("run stranger --image=localhost/errand-test:busybox").await;
    let provider = owner.provider();
    let only = async || -> SandboxInfo {
        let mut all = provider.list().await.expect("a list");
        assert_eq!(all.len(), 1, "{all:?}");
        all.remove(0)
    };

    output(&owner.backend().await, "echo a >~/a; echo b >/workspace/b").await;
    let listed = only().await;
    assert_eq!((&*listed.name, &*listed.state, listed.has_data), ("My_box.", "running", true));
    provider.destroy(&listed, Removal::KeepData).await.expect("the pod goes");
    assert_eq!(only().await.state, "data only");
    assert_eq!(output(&owner.backend().await, "cat ~/a /workspace/b").await, "a\nb");

    provider.destroy(&only().await, Removal::WithData).await.expect("all goes");
    eventually("the claim is gone", || async {
        owner.namespace.kubectl("get pvc -o name").await.is_empty()
    })
    .await;
    let mut stranger = listed;
    stranger.id = "stranger".into();
    let refused = provider.destroy(&stranger, Removal::WithData).await.expect_err("it is not ours");
    assert_eq!(refused.kind(), ErrorKind::NotFound);
}
