//! A task as it is written: `container_mode: run`, `docker_build` and `docker_compose`.

use std::fs;
use std::path::PathBuf;

use errand::Session;
use errand::backend::random_hex;
use errand_fixtures::{Config, Suite, Target, cache_dir, eventually, sandbox_name, scratch_dir};
use futures::future::join_all;
use serde_json::json;
use tokio::process::Command;

use crate::harness::{Extra, Place, Sleeper, assert_has, config_of, errand, finish, on};
use crate::images::{self, open};

const TASK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images/task");
const FETCH: &str = "fetch() { python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1], timeout=9).read().decode().strip())' \"$1\"; }";

pub fn add(suite: &mut Suite) {
    for target in [Target::Docker, Target::ConfinedImage] {
        let name = |test: &str| format!("tasks::{test}::{}", target.name());
        let missing = || Target::Docker.missing();
        suite.test_if(missing(), &name("it_runs_as_under_docker_run"), move || {
            as_under_docker_run(target)
        });
        suite
            .test_if(missing(), &name("a_failure_to_start_is_explained"), move || failures(target));
        suite.test_if(missing(), &name("a_build_follows_its_files"), move || builds(target));
    }
    let no_service = images::missing(Target::Kubernetes, "service");
    suite.test_if(no_service, "tasks::an_entrypoint_runs::kubernetes", on_kubernetes);
    let no_service = images::missing(Target::Singularity, "service");
    suite.test_if(no_service, "tasks::an_entrypoint_is_refused::singularity", on_singularity);
    on!(suite, &[Target::Local], what_a_backend_cannot_honour_is_refused);
    on!(suite, &[Target::Docker], an_entrypoints_container_ends_with_errand);
    let no_compose = || {
        let absent = !cache_dir().join("compose.recipe").exists();
        Target::Docker.missing().or(absent.then(|| "Compose: run scripts/test --all".into()))
    };
    suite.test_if(no_compose(), "tasks::each_service_is_a_target", services);
    suite.test_if(no_compose(), "tasks::egress_leaves_services_only_each_other", closed);
    suite.test_if(no_compose(), "tasks::a_project_ends_with_errands_sigkill", killed);
    suite.test_if(no_compose(), "tasks::a_project_that_fails_is_explained_and_removed", broken);
}

async fn config(target: Target, extra: Extra<'_>) -> Config {
    let mut config = target.config().await;
    config.push(("terminal.container_mode".into(), json!("run")));
    config.push(("terminal.container_persistent".into(), json!(false)));
    config.push(("$DOCKER_CONFIG".into(), json!(cache_dir().join("compose/config"))));
    config.extend(extra.iter().map(|(name, value)| (name.to_string(), value.clone())));
    config.push(("terminal.sandbox".into(), json!(sandbox_name(&random_hex(8)))));
    config
}

async fn docker(words: &[&str]) -> String {
    let output = Command::new("docker").args(words).output().await.expect("docker runs");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// The containers, networks, volumes and images that are named after a config's sandbox.
async fn leavings(config: &Config) -> String {
    let name = config.last().and_then(|it| it.1.as_str()).expect("a name");
    let kinds: [&[&str]; 4] =
        [&["ps", "--all"], &["network", "ls"], &["volume", "ls"], &["images"]];
    join_all(kinds.map(docker)).await.join("\n").lines().filter(|it| it.contains(name)).collect()
}

fn write(name: &str, text: &str) -> PathBuf {
    let file = scratch_dir(&format!("task-{}", random_hex(8))).join(name);
    fs::write(&file, text).expect("a scratch file");
    file
}

/// A Dockerfile over BusyBox, whose image goes when the suite ends.
fn dockerfile(lines: &str) -> PathBuf {
    let label = format!("{}={}", errand_fixtures::RUN_LABEL, errand_fixtures::run_id());
    // Builds that make the same first step at once would each spoil the other's cache.
    let label = format!("{label} test={}", random_hex(8));
    write("Dockerfile", &format!("FROM errand-test:busybox\nLABEL {label}\n{lines}\n"))
}

async fn as_under_docker_run(target: Target) {
    let place = open(config(target, &[("terminal.docker_build", json!(TASK))]).await, &[]);
    assert_eq!(place.sh(&format!("{FETCH}; fetch http://oracle:8000/answer")).await, "42");
    let mut script = "id; pwd; sudo chroot / id -u; sudo install -d -o daemon -g daemon /d; sudo chmod 2775 /d; stat -c %a /d
        sudo grep -e CapEff -e NoNew /proc/self/status".to_owned();
    if target == Target::Docker {
        script += "; sudo mknod /zero c 1 5 && stat -c %F /zero";
    }
    let image = docker(&["build", "--quiet", TASK]).await;
    let theirs = docker(&["run", "--rm", &image, "sh", "-c", &script]).await;
    assert!(theirs.contains("\n0\n2775\n"), "{theirs}");
    assert_eq!(place.sh(&script).await, theirs);

    // Processes are not saved, and the entrypoint runs again.
    let fork = place.fork("now", |it| it).await.expect("a fork");
    let result = fork.call("terminal", json!({"command": "fetch http://oracle:8000/answer; id -un; grep -c oracle /etc/hosts"})).await;
    assert_eq!(result["output"], "42\nagent\n1", "{result}");
    fork.close().await.expect("it closes");
    place.close().await.expect("it closes");
}

async fn failures(target: Target) {
    for (lines, cause) in [
        ("RUN echo no such package >&2; false", "no such package"),
        (r#"ENTRYPOINT ["sh", "-c", "sleep 0.2; echo no licence >&2; exit 3"]"#, "no licence"),
        (r#"ENTRYPOINT ["sh", "-c", "echo no $((1 + 1))nd disk; exit 3"]"#, "no 2nd disk"),
        (r#"ENTRYPOINT ["/no-such-program"]"#, "/no-such-program"),
    ] {
        let config = config(target, &[("terminal.docker_build", json!(dockerfile(lines)))]).await;
        let (code, _, said) = finish(errand(&config), &["exec", "true"], "").await;
        assert!(code == 125 && said.contains(cause), "{lines}: {said}");
        assert_eq!(leavings(&config).await, "");
    }
}

async fn builds(target: Target) {
    let file = dockerfile("COPY input /\nRUN cat /proc/sys/kernel/random/uuid >/built");
    let config = config(target, &[("terminal.docker_build", json!(file.with_file_name("")))]).await;
    let look = async |_| {
        let place = open(config.clone(), &[]);
        let said = place.sh("cat /input /built").await;
        place.close().await.map(|()| said).expect("it closes")
    };
    let (first, second) = (random_hex(8), random_hex(8));
    fs::write(file.with_file_name("input"), &first).expect("a scratch file");
    let mut seen = join_all((0..4).map(look)).await;
    seen.push(look(0).await);
    assert!(seen.iter().all(|it| *it == seen[0] && it.starts_with(&first)), "{seen:?}");
    fs::write(file.with_file_name("input"), &second).expect("a scratch file");
    assert!(look(0).await.starts_with(&second));
}

async fn on_kubernetes() {
    let own = [
        ("container_mode", json!("run")),
        ("container_persistent", json!(false)),
        ("entrypoint_timeout", json!(2)),
    ];
    let place = open(images::config(Target::Kubernetes, "service").await, &own);
    assert_eq!(place.sh("until nc -z localhost 8000; do sleep 0.1; done; ls started; grep NoNew /proc/self/status").await, "started\nNoNewPrivs:\t0");
    place.close().await.expect("it closes");
}

async fn on_singularity() {
    let place = open(
        images::config(Target::Singularity, "service").await,
        &[("container_mode", json!("run"))],
    );
    assert_has(
        &place.call("terminal", json!({"command": "true"})).await["error"],
        "runs no entrypoint",
    );
}

async fn what_a_backend_cannot_honour_is_refused(target: Target) {
    let compose = format!("{TASK}/compose.yaml");
    for (key, value) in
        [("docker_build", TASK), ("docker_compose", &compose), ("snapshot", "snap-0")]
    {
        let config = config_of(&target.config().await).set(&format!("terminal.{key}"), value);
        let why = Session::new(config).err().expect("a refusal").to_string();
        assert!(why.contains(key) && why.contains("local backend cannot"), "{why}");
    }
    let (code, _, said) =
        finish(errand(&target.config().await), &["--config", &compose, "exec", "true"], "").await;
    assert!(code == 2 && said.contains("this is a Compose file"), "{said}");
}

async fn an_entrypoints_container_ends_with_errand(target: Target) {
    let (host, sleeper) = (Place::new(Target::Local).await, Sleeper::new());
    let own = [
        ("terminal.docker_build", json!(dockerfile(&format!("ENTRYPOINT exec {sleeper}")))),
        ("terminal.entrypoint_timeout", json!(0)),
    ];
    let config = config(target, &own).await;
    let mut child = errand(&config).args(["exec", "sleep", "600"]).spawn().expect("errand starts");
    eventually("the container", || async { leavings(&config).await.contains(" Up ") }).await;
    sleeper.started(&host).await;
    child.kill().await.expect("our own child");
    eventually("it goes", || async { leavings(&config).await.is_empty() }).await;
}

async fn composed(extra: Extra<'_>) -> Config {
    let file = [("terminal.docker_compose", json!(format!("{TASK}/compose.yaml")))];
    config(Target::Docker, &[&file, extra].concat()).await
}

async fn services() {
    let config = composed(&[
        ("terminal.docker_compose_env", json!({"ANSWER": "a b"})),
        ("terminal.container_memory", json!(300)),
    ])
    .await;
    let place = open(config.clone(), &[]);
    assert_eq!(
        (
            place.targets(),
            place.on("main").map(|it| it.provider().service().map(String::from)).ok()
        ),
        (vec!["default", "db"], Some(Some("main".into())))
    );
    assert_eq!(place.sh(&format!("{FETCH}; pwd; fetch http://db/answer")).await, "/tmp\na b");
    assert_eq!(
        place.ok("read_file", json!({"path": "/srv/answer", "on": "db"})).await["content"],
        "1|a b"
    );
    assert_eq!(place.sh("cat /sys/fs/cgroup/memory/memory.limit_in_bytes /sys/fs/cgroup/memory.max 2>/dev/null; true").await, (300 << 20).to_string());
    assert_eq!(
        place.snapshot("").await.expect_err("a refusal").kind(),
        errand::ErrorKind::Unsupported
    );
    place.on("db").expect("a target").close_target().await.expect("it stops");
    place.sh("! nc -z -w 1 db 80").await;
    place.close().await.expect("it closes");
    assert_eq!(leavings(&config).await, "");
}

async fn closed() {
    let server = std::net::TcpListener::bind("0.0.0.0:0").expect("a port");
    let port = server.local_addr().expect("its address").port();
    // The engine gives the host the first address of a network.
    let to_the_host = format!(
        "nc -z -w 2 $(hostname -i | sed 's/[0-9]*$/1/') {port} && echo open || echo closed"
    );
    let plain = open(composed(&[]).await, &[]);
    assert_eq!(plain.sh(&to_the_host).await, "open");
    plain.close().await.expect("it closes");
    let place =
        open(composed(&[("egress.allow", json!([format!("localhost:{port}")]))]).await, &[]);
    assert_eq!(
        place
            .sh(&format!("{FETCH}; fetch http://db/answer; {to_the_host}; nc -z localhost {port}"))
            .await,
        "42\nclosed"
    );
    let refused = place.call("terminal", json!({"command": "getent hosts elsewhere.test"})).await;
    assert_has(&refused["notice"], "elsewhere.test");
    place.close().await.expect("it closes");

    let file =
        write("compose.yaml", "services: {a: {image: errand-test:busybox, network_mode: host}}");
    let config = composed(&[
        ("terminal.docker_compose", json!(file)),
        ("terminal.docker_network", json!(false)),
    ])
    .await;
    assert!(
        Session::new(config_of(&config)).is_err_and(|why| why.to_string().contains("cannot close"))
    );
}

async fn killed() {
    let built = dockerfile("").with_file_name("");
    let more = write(
        "more.yaml",
        &json!({"services": {"built": {"build": built, "command": "sleep 600"}}}).to_string(),
    );
    let config =
        composed(&[("terminal.docker_compose", json!([format!("{TASK}/compose.yaml"), more]))])
            .await;
    // Once while Compose is at work, and once after.
    for sign in ["_default", "(healthy)"] {
        let mut child =
            errand(&config).args(["exec", "sleep", "600"]).spawn().expect("errand starts");
        eventually(sign, || async { leavings(&config).await.contains(sign) }).await;
        child.kill().await.expect("our own child");
        eventually("all of it goes", || async { leavings(&config).await.is_empty() }).await;
    }
}

async fn broken() {
    let lasting = json!({"image": "errand-test:busybox", "command": "sleep 600"});
    let check = json!({"test": "echo no socket; false", "interval": "100ms", "retries": 1});
    for (other, cause) in [
        (
            json!({"image": "errand-test:busybox", "command": "sleep 600", "healthcheck": check}),
            "db fails its health check: no socket",
        ),
        (
            json!({"image": "errand-test:busybox", "command": "sh -c 'echo no disk; exit 4'", "healthcheck": {"test": "false"}}),
            "db has ended with code 4: no disk",
        ),
        (json!({"imaje": "x"}), "imaje"),
    ] {
        let file =
            write("compose.yaml", &json!({"services": {"main": lasting, "db": other}}).to_string());
        let config = composed(&[("terminal.docker_compose", json!(file))]).await;
        let (code, _, said) = finish(errand(&config), &["exec", "true"], "").await;
        assert!(code == if cause == "imaje" { 2 } else { 125 } && said.contains(cause), "{said}");
        assert_eq!(leavings(&config).await, "");
    }
}
