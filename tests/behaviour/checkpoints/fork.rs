//! Forks.

use errand::{ErrorKind, Session};
use errand_fixtures::{Suite, Target};
use serde_json::json;

use super::{Project, property};
use crate::harness::{Place, on};

const CONTAINERS: &[Target] = &[Target::Docker, Target::Singularity, Target::Kubernetes];
const STATE: &str = "mkdir -p sub; cd sub; export COLOUR=red MY_TOKEN=hunter2 PATH=/opt/own:$PATH; \
    list=(1 2); greet() { echo hi; }; alias ll='echo long'; umask 027";

pub fn add(suite: &mut Suite) {
    on!(suite, CONTAINERS, a_fork_has_the_files_and_the_shell_and_nothing_shared);
    on!(
        suite,
        &[Target::Docker],
        a_project_on_the_host_forks_into_a_container,
        a_mount_is_refused,
        many_forks_at_once_all_work
    );
    on!(suite, &[Target::Local, Target::Confined, Target::Ssh], shared_files_are_refused);
}

async fn check(parent: &Project, fork: Session, dir: &str) {
    let place = Place { session: fork, dir: dir.into(), entries: Vec::new() };
    let fork = Project { place, store: parent.store.clone() };
    let start = fork.fingerprint().await;
    assert_eq!(fork.act("undo", "").await["error_kind"], "not_found");
    let shown = fork
        .sh("echo $PWD $COLOUR ${MY_TOKEN-none} ${PATH%%:*} ${list[1]}; greet; ll; umask")
        .await;
    assert_eq!(shown, format!("{dir}/sub red none /opt/own 2\nhi\nlong\n0027"));
    assert!(fork.holds("! test -e sub/later").await);
    parent.raw("rm sub/later", b"").await;
    assert_eq!(parent.fingerprint().await, start);

    fork.run("echo fixed >by-fork").await;
    assert!(parent.holds("! test -e sub/by-fork").await);
    let (best, end) = (fork.create().await, fork.fingerprint().await);
    fork.close().await.expect("it closes");
    parent.restore(&best).await.expect("the parent takes the fork's files");
    assert_eq!(parent.fingerprint().await, end);
}

async fn parent(target: Target) -> (Project, String) {
    let project = Project::new(target).await;
    project.run(&format!("{}; {STATE}", property::mutation(3, 30))).await;
    let id = project.create().await;
    project.run("touch later; COLOUR=blue").await;
    (project, id)
}

async fn a_fork_has_the_files_and_the_shell_and_nothing_shared(target: Target) {
    let (project, id) = parent(target).await;
    check(&project, project.fork(&id, |it| it).await.expect("a fork"), &project.dir).await;
}

async fn a_project_on_the_host_forks_into_a_container(target: Target) {
    let ((project, id), container) = (parent(Target::Local).await, target.config().await);
    let wanted = container.iter().filter(|(name, _)| !name.starts_with("terminal.sandbox"));
    let adjust = |config| {
        wanted.fold(config, |config: errand::Config, (name, value)| config.set(name, value.clone()))
    };
    check(&project, project.fork(&id, adjust).await.expect("a fork"), "/workspace").await;
}

async fn many_forks_at_once_all_work(target: Target) {
    let project = &Project::with(target, &[("checkpoints.max_snapshots", json!(20))]).await;
    project.run("echo 1 >a").await;
    let named = project.checkpoint("mine").await.expect("a checkpoint").id;
    let taken = futures::future::join_all((0..24).map(|_| project.checkpoint(""))).await;
    let fork = async |checkpoint: Result<errand::Checkpoint, errand::Error>| {
        let fork =
            project.fork(&checkpoint.expect("a checkpoint").id, |it| it).await.expect("a fork");
        assert_eq!(
            fork.call("terminal", json!({"command": "cat a; touch b"})).await["output"],
            "1"
        );
        fork.close().await.expect("it closes");
    };
    futures::future::join_all(taken.into_iter().map(fork)).await;
    assert!(project.restore(&named).await.expect("it has stayed").complete);
}

async fn shared_files_are_refused(target: Target) {
    let project = Project::new(target).await;
    let refusal = project.fork(&project.create().await, |it| it).await.err().expect("a refusal");
    assert_eq!(refusal.kind(), ErrorKind::Unsupported, "{refusal}");
}

async fn a_mount_is_refused(target: Target) {
    let host = Place::new(Target::Local).await;
    let mounted = [
        ("terminal.docker_volumes", json!([format!("{}:/workspace", host.dir)])),
        ("terminal.cwd", json!("/workspace")),
        ("terminal.container_persistent", json!(false)),
        ("audit.path", json!(format!("{}/log", host.dir))),
    ];
    let project = Project::with(target, &mounted).await;
    let id = project.create().await;
    assert_eq!(project.run("touch later").await["changes"], json!({"added": ["later"]}));
    let refusal = project.fork(&id, |it| it).await.err().expect("a refusal");
    assert!(refusal.to_string().contains("/workspace is a mount of"), "{refusal}");
    let fork = project.fork(&id, |it| it.set("terminal.docker_volumes", json!([]))).await;
    fork.expect("a fork with no mount").close().await.expect("it closes");
    project.close().await.expect("it closes");

    let other = Place::new(Target::Local).await;
    let elsewhere = format!("--set=terminal.docker_volumes=[\"{}:/workspace\"]", other.dir);
    assert_eq!(
        project.cli(&[&elsewhere, "checkpoint", "restore", &id]).await.0,
        1,
        "it is another project"
    );
    assert!(host.holds("test -e later").await);
    assert_eq!(project.cli(&["undo"]).await.0, 0);
    assert!(host.holds("test ! -e later && grep -q undo log").await);
}
