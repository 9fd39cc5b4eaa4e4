//! When containers start, are shared, stop and go.

use std::time::{Duration, Instant};

use errand_core::{ExecRequest, Exit};
use errand_fixtures::{BUSYBOX_IMAGE, Suite, eventually, sandbox_name, scratch_dir};
use futures::future::join_all;
use serde_json::json;
use tokio::process::Command;

use crate::sandbox::{Sandbox, assert_says, docker, fails, host, no_engine, sh};

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "lifecycle":
        a_container_stops_itself_only_when_idle,
        the_first_session_needs_no_exec_and_reaches_no_log,
        a_bare_session_keeps_its_container_up,
        processes_that_start_at_once_share_one_container,
        a_changed_setting_or_image_gives_a_new_container_over_the_same_files,
        a_container_that_is_not_persistent_ends_with_its_session,
        a_container_that_is_not_persistent_goes_when_errand_is_killed,
        without_reuse_only_the_volumes_stay,
        a_removed_container_is_lost_and_then_made_again,
        an_image_that_cannot_start_leaves_nothing,
        an_images_entrypoint_and_user_do_not_get_in_the_way,
    );
}

async fn stops(sandbox: &Sandbox) {
    let stopped =
        || async { sandbox.containers().await.iter().all(|line| line.ends_with("exited")) };
    eventually("the container stops", stopped).await;
}

/// Imports an image that goes when the suite ends, once no container has it.
pub async fn import(tar: &std::path::Path, tag: &str, changes: &[&str]) -> String {
    let name = format!("errand-test:{}", sandbox_name(tag));
    let label = format!("LABEL {}={}", errand_fixtures::RUN_LABEL, errand_fixtures::run_id());
    let changes =
        changes.iter().copied().chain([&*label]).map(|change| format!("--change={change}"));
    host(Command::new("docker").arg("import").args(changes).arg(tar).arg(&name)).await;
    name
}

async fn a_container_stops_itself_only_when_idle() {
    let sandbox = Sandbox::new("idle").with("lifetime_seconds", 2);
    let backend = sandbox.open().await;
    // Each wait is well over the lifetime: first with a session attached, then with only a leftover.
    tokio::time::sleep(Duration::from_secs(5)).await;
    let began = Instant::now();
    sh(&backend, "(sleep 5; echo finished >~/note) >/dev/null 2>&1 &").await;
    backend.close().await.expect("it closes");
    stops(&sandbox).await;
    assert!(began.elapsed() > Duration::from_secs(7), "the lifetime starts when the work ends");

    let again = sandbox.open().await;
    assert_eq!(again.facts().id, backend.facts().id);
    assert_eq!(sh(&again, "cat ~/note").await, "finished");
}

async fn the_first_session_needs_no_exec_and_reaches_no_log() {
    let sandbox = Sandbox::new("first");
    let first = sandbox.open().await;
    let format = "--format={{len .ExecIDs}} {{.HostConfig.LogConfig.Type}}";
    let seen = async || docker(&["inspect", format, &first.facts().id]).await;
    assert_eq!(seen().await, "0 none");
    // Images often link their log files to these.
    sh(&first, "echo stray >/proc/1/fd/1; echo stray >/proc/1/fd/2").await;
    assert_eq!(sh(&first, "echo whole").await, "whole");

    let second = sandbox.open().await;
    assert_eq!(seen().await, "1 none");
    first.close().await.expect("it closes");
    assert_eq!(sh(&second, "echo served").await, "served");
}

async fn a_bare_session_keeps_its_container_up() {
    let sandbox = Sandbox::new("bare-idle").with("docker_image", BUSYBOX_IMAGE);
    let sandbox = sandbox.with("resident", false).with("lifetime_seconds", 2);
    let (mut errand, id) = sandbox.open_elsewhere().await;
    let backend = sandbox.open().await;
    errand.kill().await.expect("SIGKILL");
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert_eq!(sandbox.containers().await, [format!("{id} running")]);
    drop(backend);
    stops(&sandbox).await;
}

async fn processes_that_start_at_once_share_one_container() {
    let sandbox = Sandbox::new("race").with("docker_env", json!({"A": 1, "B": 2, "C": 3}));
    let (elsewhere, here) = tokio::join!(
        join_all((0..3).map(|_| sandbox.open_elsewhere())),
        join_all((0..2).map(|_| sandbox.open()))
    );
    let id = &here[0].facts().id;
    assert!(elsewhere.iter().all(|(_, other)| other == id) && &here[1].facts().id == id);
    assert_eq!(sandbox.containers().await, [format!("{id} running")]);
}

async fn a_changed_setting_or_image_gives_a_new_container_over_the_same_files() {
    let tar = errand_fixtures::cache_dir().join("busybox.tar");
    let sandbox =
        Sandbox::new("change").with("docker_image", import(&tar, "change", &["ENV V=1"]).await);
    let first = sandbox.open().await;
    sh(&first, "echo home >~/a; echo work >/workspace/b").await;
    let second = sandbox.with("container_memory", 512).open().await;
    // The same name now stands for another image.
    import(&tar, "change", &["ENV V=2"]).await;
    let third = sandbox.open().await;

    for (backend, version) in [(&first, 1), (&second, 1), (&third, 2)] {
        assert_eq!(
            sh(backend, "echo $V $(cat ~/a /workspace/b)").await,
            format!("{version} home work")
        );
    }
    assert_eq!(sandbox.containers().await.len(), 3);
}

async fn a_container_that_is_not_persistent_ends_with_its_session() {
    let sandbox = Sandbox::new("own").with("container_persistent", false);
    let (closed, dropped) = tokio::join!(sandbox.open(), sandbox.open());
    sh(&closed, "touch ~/mine").await;
    fails(&dropped, "ls ~/mine").await;
    closed.close().await.expect("it closes");
    assert_eq!(sandbox.containers().await, [format!("{} running", dropped.facts().id)]);
    drop(dropped);
    eventually("the container goes", || async { sandbox.containers().await.is_empty() }).await;
    sandbox.assert_nothing_is_left().await;
}

async fn a_container_that_is_not_persistent_goes_when_errand_is_killed() {
    let sandbox = Sandbox::new("killed").with("container_persistent", false);
    let (mut errand, id) = sandbox.open_elsewhere().await;
    assert_eq!(sandbox.containers().await, [format!("{id} running")]);
    errand.kill().await.expect("SIGKILL");
    eventually("the container goes", || async { sandbox.containers().await.is_empty() }).await;
}

async fn without_reuse_only_the_volumes_stay() {
    let sandbox = Sandbox::new("no-reuse").with("docker_persist_across_processes", false);
    let backend = sandbox.open().await;
    sh(&backend, "echo kept >~/a").await;
    backend.close().await.expect("it closes");
    assert_eq!(sandbox.containers().await, [""; 0]);
    assert_eq!(sh(&sandbox.open().await, "cat ~/a").await, "kept");
}

async fn a_removed_container_is_lost_and_then_made_again() {
    for resident in [true, false] {
        let sandbox = Sandbox::new("removed").with("resident", resident);
        let backend = sandbox.open().await;
        sh(&backend, "echo kept >~/a").await;
        let running = backend.exec(ExecRequest::new(["sleep", "600"])).await.expect("it starts");
        docker(&["rm", "--force", &backend.facts().id]).await;
        assert_eq!(running.control.wait().await.exit, Exit::Lost);
        eventually("the backend knows", || async { backend.is_lost() }).await;
        assert_eq!(sh(&sandbox.open().await, "cat ~/a").await, "kept");
    }
}

async fn an_image_that_cannot_start_leaves_nothing() {
    let tar = scratch_dir("empty").join("empty.tar");
    std::fs::write(&tar, [0; 1024]).expect("a scratch file");
    let sandbox = Sandbox::new("no-shell").with("docker_image", import(&tar, "empty", &[]).await);
    for persistent in [true, false] {
        let error = sandbox.with("container_persistent", persistent).refusal().await;
        assert_says(&error, &["cannot start", "/bin/sh", "terminal.docker_image"]);
        sandbox.assert_nothing_is_left().await;
    }
}

async fn an_images_entrypoint_and_user_do_not_get_in_the_way() {
    let tar = errand_fixtures::cache_dir().join("busybox.tar");
    let changes = [r#"ENTRYPOINT ["/bin/false"]"#, "CMD x", "USER 1000", "ENV HOME=/home/app"];
    let image = import(&tar, "entrypoint", &changes).await;
    let backend = Sandbox::new("entrypoint").with("docker_image", image).open().await;
    assert_eq!(sh(&backend, "touch x; echo $(id -u) $PWD").await, "1000 /home/app");
}
