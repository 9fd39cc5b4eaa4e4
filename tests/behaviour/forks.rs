//! Snapshots of a sandbox's whole filesystem, and the forks that start from one.

use std::time::Duration;

use errand::backend::{quote, random_hex};
use errand::{ErrorKind, Session};
use errand_fixtures::{
    Config, Podman, Suite, Target, cache_dir, eventually, sandbox_name, scratch_dir,
};
use futures::future::join_all;
use serde_json::json;

use crate::harness::{Extra, Place, Sleeper, assert_has, errand, finish, on};
use crate::images::open;

const WITH_SNAPSHOTS: &[Target] = &[Target::ConfinedImage, Target::Docker, Target::Singularity];

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        WITH_SNAPSHOTS,
        a_fork_equals_its_parent,
        a_snapshot_is_listed_started_from_and_removed,
        a_destroyed_sandbox_does_not_come_back_empty,
    );
    on!(
        suite,
        &WITH_SNAPSHOTS[..2],
        a_snapshot_is_of_one_moment,
        a_snapshot_holds_no_secret,
        a_killed_errands_snapshot_goes
    );
    on!(
        suite,
        &WITH_SNAPSHOTS[..1],
        forks_of_forks_go_past_the_limit_on_layers,
        a_sparse_file_stays_sparse
    );
    on!(suite, &[Target::Docker], a_hardened_container_forks_with_its_volumes);
    on!(
        suite,
        &[Target::Kubernetes],
        with_no_snapshots_a_fork_says_what_it_lacks,
        a_destroyed_sandbox_does_not_come_back_empty
    );
    on!(suite, &[Target::Local, Target::Confined], a_backend_with_no_snapshots_refuses_them);
    let no_podman = std::process::Command::new("podman")
        .arg("--version")
        .output()
        .is_err()
        .then(|| "podman".into());
    suite.allowing(Duration::from_secs(300), |suite| {
        suite.test_if(
            Target::Docker.missing().or(no_podman),
            "forks::a_fork_equals_its_parent::podman",
            on_podman,
        );
    });
}

/// A sandbox of the test's own, whose root can be written.
async fn config(target: Target, extra: Extra<'_>) -> Config {
    let mut config = target.config().await;
    config.push(("terminal.sandbox".into(), json!(sandbox_name(&random_hex(8)))));
    if target != Target::Kubernetes {
        config.push(("terminal.container_mode".into(), json!("image")));
    }
    config.extend(extra.iter().map(|(name, value)| (name.to_string(), value.clone())));
    config
}

async fn throwaway(target: Target, extra: Extra<'_>) -> Place {
    open(config(target, extra).await, &[("container_persistent", json!(false))])
}

async fn fork(parent: &Place, from: &str) -> Place {
    let session = parent.fork(from, |it| it).await.expect("a fork");
    Place { session, dir: parent.dir.clone(), entries: parent.entries.clone() }
}

async fn tree(place: &Place, action: &str, directories: &str) -> String {
    let script = quote(include_str!("forks/tree.sh"));
    place.sh(&format!("sh -c {script} sh {action} {directories} | cat -v")).await
}

/// The records of the snapshots that were taken of this session's sandbox, for forks or not.
fn records(session: &Session) -> usize {
    let all =
        std::fs::read_dir(scratch_dir("state").join("snapshots")).into_iter().flatten().flatten();
    all.filter(|it| {
        std::fs::read_to_string(it.path()).is_ok_and(|it| it.contains(session.names().1))
    })
    .count()
}

async fn check_a_fork(parent: &Place, directories: &str) -> Place {
    tree(parent, "make", directories).await;
    parent
        .sh("cd /tmp/tree; export COLOUR=red MY_TOKEN=hunter2; greet() { echo hi; }; umask 027")
        .await;
    let (before, child) = (tree(parent, "show", directories).await, fork(parent, "now").await);
    assert!(before.contains("large.so 3000000 1") && before.contains("hard 2 2"), "{before}");
    assert_eq!(tree(&child, "show", directories).await, before);
    assert_eq!(
        child.sh("echo $PWD $COLOUR ${MY_TOKEN-none} $(greet) $(umask)").await,
        "/tmp/tree red none hi 0027"
    );
    assert_eq!(
        child.sh("ls -d /tmp/errand-* | wc -l").await,
        "1",
        "it has only its own scratch directory"
    );
    let lacks = child.lacks().unwrap_or_default();
    assert!(lacks.starts_with("The fork lacks the variables MY_TOKEN,"), "{lacks}");

    child.sh("rm -r .git; echo more >>setuid; mv empty full; mkdir .git").await;
    assert_eq!(tree(parent, "show", directories).await, before);
    let (changed, grandchild) =
        (tree(&child, "show", directories).await, fork(&child, "now").await);
    assert_eq!(tree(&grandchild, "show", directories).await, changed);
    child.close().await.expect("it closes");
    assert_eq!(records(parent), 0, "a snapshot for a fork goes with that");
    grandchild
}

async fn a_fork_equals_its_parent(target: Target) {
    let parent = throwaway(target, &[]).await;
    // Apptainer's overlay cannot always remove a directory of the image.
    let removal = if target == Target::Singularity {
        "find /etc/ssh -type f -delete"
    } else {
        "rm -r /etc/ssh"
    };
    parent
        .sh(&format!("rm /etc/issue && {removal} && mkdir -p /etc/ssh && touch /etc/ssh/new"))
        .await;
    let last = check_a_fork(&parent, "/opt /tmp /root").await;
    parent.close().await.expect("it closes");
    assert_eq!(last.sh("find /etc/issue* /etc/ssh -type f").await, "/etc/issue.net\n/etc/ssh/new");
    last.close().await.expect("it closes");
}

async fn on_podman() {
    let podman = Podman::start("forks-podman").await;
    podman.import(&cache_dir().join("busybox.tar"), "localhost/box", &["ENV=PATH=/bin"]).await;
    let own =
        [("$DOCKER_HOST", json!(podman.socket)), ("terminal.docker_image", json!("localhost/box"))];
    let parent = throwaway(Target::Docker, &own).await;
    for mode in ["image", "hardened"] {
        let parent = open(parent.entries.clone(), &[("container_mode", json!(mode))]);
        parent.sh("mkdir -p /workspace/d; cd /workspace; echo 1 >d/f; chown 5:6 d/f; chmod 640 d/f; touch -t 200102030405 d/f").await;
        let child = fork(&parent, "now").await;
        let look = "cat d/f; stat -c '%u:%g %a %Y' d/f";
        assert_eq!(child.sh(look).await, parent.sh(look).await);
        child.close().await.expect("it closes");
        parent.close().await.expect("it closes");
        assert_eq!(records(&parent), 0);
    }
}

async fn a_hardened_container_forks_with_its_volumes(target: Target) {
    let host = Place::new(Target::Local).await;
    host.sh("echo mine >file").await;
    let own = [("terminal.container_mode", json!("hardened"))];
    let parent = open(config(target, &own).await, &[]);
    check_a_fork(&parent, "/workspace /tmp /root").await.close().await.expect("it closes");

    // What a snapshot has at a path must not reach a mount of the host's that a fork has there.
    let mount = json!([format!("{}:/workspace/tree", host.dir)]);
    let child =
        parent.fork("now", |it| it.set("terminal.docker_volumes", mount)).await.expect("a fork");
    assert_eq!(host.sh("cat *").await, "mine");
    assert!(child.lacks().is_some_and(|it| it.contains("/workspace/tree")));
    child.close().await.expect("it closes");
}

async fn a_snapshot_is_listed_started_from_and_removed(target: Target) {
    let (config, other) = (config(target, &[]).await, config(target, &[]).await);
    let cli = async |config: &Config, words: &[&str]| finish(errand(config), words, "").await;
    assert_eq!(cli(&config, &["exec", "--", "sh", "-c", "echo 1 >/opt/a"]).await.0, 0);
    let (_, id, errors) = cli(&config, &["snapshot", "create", "my label"]).await;
    let id = id.trim();
    assert!(id.starts_with("snap-"), "{errors}");
    let listed = cli(&config, &["snapshot", "list"]).await.1;
    assert!(listed.lines().any(|it| it.starts_with(id) && it.ends_with("my label")), "{listed}");
    assert_eq!(cli(&config, &["exec", "--", "sh", "-c", "echo 2 >/opt/a"]).await.0, 0);

    let started = open(other.clone(), &[("snapshot", json!(id))]);
    assert_eq!(started.sh("cat /opt/a").await, "1");
    let (code, _, said) = cli(&config, &["snapshot", "rm", id]).await;
    assert!(code == 1 && said.contains("still open"), "{said}");
    started.close().await.expect("it closes");
    for config in [&config, &other] {
        let name = open(config.clone(), &[]).names().1.to_owned();
        assert_eq!(cli(config, &["sandbox", "rm", "--force", "--data", &name]).await.0, 0);
    }
    assert_eq!(
        cli(&config, &["snapshot", "rm", id]).await,
        (0, format!("removed {id}\n"), String::new())
    );
    for bad in [id, "../x", "snap-"] {
        let (code, _, said) =
            cli(&config, &["--set", &format!("terminal.snapshot={bad}"), "exec", "true"]).await;
        assert!(code == 2 && said.contains("errand snapshot list"), "{said}");
    }
}

async fn a_snapshot_is_of_one_moment(target: Target) {
    let parent = throwaway(target, &[]).await;
    let writer = "import itertools, os\nfor n in itertools.count():\n for name in '/a', '/var/z':\n  open(name + '.new', 'w').write(str(n)); os.rename(name + '.new', name)";
    parent.sh(&format!("head -c 30M /dev/zero >/opt/slow; python3 -c {} >/dev/null 2>&1 & until [ -e /var/z ]; do sleep 0.01; done", quote(writer))).await;
    let forks = join_all((0..3).map(|_| fork(&parent, "now"))).await;
    for fork in &forks {
        let apart = fork.sh("echo $(($(cat /a) - $(cat /var/z)))").await;
        assert!(apart == "0" || apart == "1", "the files are {apart} steps apart");
    }
    assert!(records(&parent) <= 2, "forks that are asked for together share a snapshot");
    parent.sh("n=$(cat /a); until [ $(cat /a) != $n ]; do sleep 0.01; done").await;
    join_all(forks.iter().chain([&parent]).map(|it| it.close())).await;
}

async fn a_snapshot_holds_no_secret(target: Target) {
    let value = format!("real-{}", random_hex(16));
    let own = [
        ("egress.secrets", json!({"SERVICE": {"hosts": ["api.test"]}})),
        ("$SERVICE", json!(value)),
    ];
    let parent = throwaway(target, &own).await;
    parent.sh("env >/opt/env; cp $SSL_CERT_FILE /opt/ca.pem; export COPY=$SERVICE").await;
    let id = parent.snapshot("").await.expect("a snapshot").id;
    let child = fork(&parent, &id).await;
    let (start, end) = value.split_at(8);
    let search = format!(
        "grep -rls '{start}[{}]{}' /etc /opt /tmp /root /var /run; env | grep -c '{start}'",
        &end[..1],
        &end[1..]
    );
    assert_eq!(child.call("terminal", json!({"command": search})).await["output"], "0");
    assert_eq!(child.sh("grep -c ^SERVICE=. /opt/env; test -s $SSL_CERT_FILE").await, "1");
    let record = std::fs::read_to_string(scratch_dir("state").join(format!("snapshots/{id}.json")))
        .expect("its record");
    let in_hex = String::from_iter(value.bytes().map(|it| format!("{it:02x}")));
    assert!(
        record.contains("\"format\":1") && !record.contains(&value) && !record.contains(&in_hex)
    );
    child.close().await.expect("it closes");
    parent.remove_snapshot(&id).await.expect("it goes");
    parent.close().await.expect("it closes");
}

async fn a_killed_errands_snapshot_goes(target: Target) {
    let (host, sleeper) = (Place::new(Target::Local).await, Sleeper::new());
    let parent = throwaway(target, &[]).await;
    let script =
        format!("import errand\nerrand.Session().fork().exec({:?}.split())", sleeper.to_string());
    let own = errand(&parent.entries);
    let mut python = tokio::process::Command::new("/usr/bin/env");
    python
        .args(["python3", "-B", "-c", &script])
        .env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/python"));
    python.envs(own.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
    let python = python
        .env("ERRAND_BINARY", own.as_std().get_program())
        .kill_on_drop(true)
        .spawn()
        .expect("python");
    sleeper.started(&host).await;
    assert_eq!(records(&parent), 1);
    host.sh(&format!(
        "kill -KILL $(cat /proc/{0}/task/{0}/children)",
        python.id().expect("it runs")
    ))
    .await;
    sleeper.gone(&host).await;
    eventually("the next listing removes it", || async {
        parent.snapshots().await.is_ok() && records(&parent) == 0
    })
    .await;
}

async fn forks_of_forks_go_past_the_limit_on_layers(target: Target) {
    let mut place = throwaway(target, &[]).await;
    place.sh("rm /etc/issue; mkdir /d").await;
    for step in 0..40 {
        place.sh(&format!("rm -rf /d/* /etc/ssh; mkdir /d/{step} /etc/ssh; touch /etc/ssh/{step}; echo {step} >>/log")).await;
        let next = fork(&place, "now").await;
        std::mem::replace(&mut place, next).close().await.expect("it closes");
    }
    let look = "echo $(ls /d /etc/ssh /etc/issue*) $(wc -l </log); head -n 1 /proc/mounts | tr -cd : | wc -c";
    assert_eq!(place.sh(look).await, "/etc/issue.net /d: 39 /etc/ssh: 39 40\n8");
}

async fn a_sparse_file_stays_sparse(target: Target) {
    let parent = throwaway(target, &[]).await;
    parent.sh("echo start >/holes; truncate -s 100M /holes; echo end >>/holes; truncate -s 200M /holes").await;
    let look = "md5sum /holes; du -m /holes";
    assert_eq!(fork(&parent, "now").await.sh(look).await, parent.sh(look).await);
}

async fn with_no_snapshots_a_fork_says_what_it_lacks(target: Target) {
    let parent = Place::with(target, &[("checkpoints.enabled", json!(true))]).await;
    parent.sh("echo 1 >a").await;
    let child = fork(&parent, "now").await;
    assert_eq!(child.sh("cat a").await, "1");
    assert!(
        child.lacks().is_some_and(|it| it.contains(&parent.dir) && it.contains("no snapshots"))
    );
    child.close().await.expect("it closes");
}

async fn a_backend_with_no_snapshots_refuses_them(target: Target) {
    let place = Place::new(target).await;
    assert_eq!(place.snapshot("").await.expect_err("a refusal").kind(), ErrorKind::Unsupported);
    assert_eq!(
        place.fork("now", |it| it).await.err().expect("a refusal").kind(),
        ErrorKind::Unsupported
    );
}

async fn a_destroyed_sandbox_does_not_come_back_empty(target: Target) {
    let worker = open(config(target, &[]).await, &[]);
    worker.sh("touch work").await;
    let words = ["sandbox", "rm", "--force", "--data", worker.names().1];
    assert_eq!(finish(errand(&worker.entries), &words, "").await.0, 0);
    let call = async || worker.call("terminal", json!({"command": "true"})).await;
    eventually("the loss is noticed", async || call().await["error_kind"] == "backend_unavailable")
        .await;
    assert_has(&call().await["error"], "was destroyed");
    let all = worker.provider().list().await.expect("a list");
    assert!(all.iter().all(|it| it.name != worker.names().1));
}
