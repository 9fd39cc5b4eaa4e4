//! Listing and removing sandboxes.

use errand_core::{Removal, SandboxInfo};
use errand_fixtures::{BUSYBOX_IMAGE, DEBIAN_IMAGE, RUN_LABEL, Suite, eventually, run_id};

use crate::sandbox::{Sandbox, assert_says, docker, no_engine, sh};

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "inventory":
        a_sandbox_is_listed_until_its_data_is_destroyed,
        data_that_another_container_uses_is_not_destroyed,
        stopped_containers_are_reaped_unless_that_is_off,
        a_volume_that_is_not_ours_to_read_is_left_alone,
        a_container_without_errands_labels_is_neither_listed_nor_removed,
    );
}

pub async fn listed(sandbox: &Sandbox) -> Vec<SandboxInfo> {
    let mut all = sandbox.provider().list().await.expect("a list");
    all.retain(|info| info.name == sandbox.name);
    all
}

async fn only(sandbox: &Sandbox) -> SandboxInfo {
    let [info] = listed(sandbox).await.try_into().expect("one entry");
    info
}

async fn a_sandbox_is_listed_until_its_data_is_destroyed() {
    let sandbox = Sandbox::new("listed");
    let (provider, backend) = (sandbox.provider(), sandbox.open().await);
    let info = only(&sandbox).await;
    assert_eq!(
        (&info.id, &*info.state, &*info.image),
        (&backend.facts().id, "running", DEBIAN_IMAGE)
    );
    assert!(info.in_use && info.has_data);
    backend.close().await.expect("it closes");
    eventually("it is idle", || async { !only(&sandbox).await.in_use }).await;

    provider.destroy(&info, Removal::KeepData).await.expect("the container goes");
    let data = only(&sandbox).await;
    assert_eq!((&*data.state, data.has_data, data.in_use), ("data only", true, false));
    provider.destroy(&data, Removal::KeepData).await.expect("there is nothing to do");
    assert_eq!(sandbox.volumes().await.len(), 2);
    provider.destroy(&data, Removal::WithData).await.expect("the data goes");
    sandbox.assert_nothing_is_left().await;
}

async fn data_that_another_container_uses_is_not_destroyed() {
    let sandbox = Sandbox::new("in-use").with("docker_image", BUSYBOX_IMAGE);
    let (old, new) = (sandbox.open().await, sandbox.with("container_cpu", 0).open().await);
    sh(&old, "echo kept >~/a").await;
    let all = listed(&sandbox).await;
    let doomed = all.iter().find(|info| info.id == old.facts().id).expect("it is listed");
    let error = sandbox.provider().destroy(doomed, Removal::WithData).await.expect_err("a refusal");
    assert_says(&error.to_string(), &[&new.facts().id, "using the same data"]);
    assert_eq!(sh(&old, "cat ~/a").await, "kept");

    docker(&["stop", &new.facts().id]).await;
    for info in [doomed].into_iter().chain(&all) {
        sandbox.provider().destroy(info, Removal::WithData).await.expect("it goes, or has gone");
    }
    sandbox.assert_nothing_is_left().await;
}

async fn stopped_containers_are_reaped_unless_that_is_off() {
    let sandbox = Sandbox::new("reaped").with("docker_image", BUSYBOX_IMAGE);
    let first = sandbox.open().await;
    docker(&["stop", &first.facts().id]).await;
    let second =
        sandbox.with("container_memory", 100).with("docker_orphan_reaper", false).open().await;
    assert_eq!(sandbox.containers().await.len(), 2);
    let third = sandbox.with("container_memory", 200).open().await;
    let running = [third, second].map(|backend| format!("{} running", backend.facts().id));
    assert_eq!(sandbox.containers().await, running);
}

async fn a_volume_that_is_not_ours_to_read_is_left_alone() {
    for (tag, label, named) in [
        ("foreign", "other=1", "not made by errand"),
        ("newer", "errand.format=2", "upgrade errand"),
    ] {
        let sandbox = Sandbox::new(tag);
        let (volume, ours) =
            (format!("errand-{}-home", sandbox.name), format!("{RUN_LABEL}={}", run_id()));
        docker(&["volume", "create", "--label", label, "--label", &ours, &volume]).await;
        assert_says(&sandbox.refusal().await, &[&volume, named]);
        sandbox.assert_nothing_is_left().await;
        docker(&["volume", "inspect", &volume]).await;
    }
}

async fn a_container_without_errands_labels_is_neither_listed_nor_removed() {
    let sandbox = Sandbox::new("lookalike");
    let mut info = SandboxInfo::default();
    (info.id, info.name) = (format!("errand-{}-0123456789ab", sandbox.name), sandbox.name.clone());
    info.has_data = true;
    let ours = format!("{RUN_LABEL}={}", run_id());
    docker(&["create", "--name", &info.id, "--label", &ours, BUSYBOX_IMAGE]).await;
    let all = sandbox.provider().list().await.expect("a list");
    assert!(all.iter().all(|other| other.id != info.id));
    sandbox.provider().destroy(&info, Removal::WithData).await.expect("there is nothing to do");
    docker(&["container", "inspect", &info.id]).await;
}
