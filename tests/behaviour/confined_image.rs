//! `terminal.confined_image`: the sandbox, its users and its limits.

mod sources;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use errand::backend::random_hex;
use errand_fixtures::{Config, Suite, Target, cache_dir, eventually, scratch_dir};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::harness::{Extra, Place, Sleeper, assert_has, binary, errand, finish, on};
use crate::images::open;

const IMAGE: &[Target] = &[Target::ConfinedImage];
const NOBODY: u32 = 65534;

pub fn add(suite: &mut Suite) {
    suite.conformance(IMAGE, errand_confined::DRIVER);
    on!(
        suite,
        IMAGE,
        nothing_of_the_host_is_in_reach,
        it_has_several_users_or_says_that_it_has_one,
        apt_and_pip_install_from_a_server_that_is_allowed,
        its_limits_hold,
        a_persistent_sandbox_is_shared_and_keeps_its_files,
        nothing_outlives_errands_sigkill,
    );
    sources::add(suite);
    if rustix::process::geteuid().is_root() {
        suite.allowing(Duration::from_secs(600), |suite| {
            let missing = || Target::ConfinedImage.missing();
            suite.test_if(missing(), "confined_image::a_plain_user_has_one_user", || as_nobody(""));
            let lacks = (!Path::new("/usr/bin/newuidmap").exists()).then(|| "newuidmap".to_owned());
            let name = "confined_image::a_user_with_subordinate_ids_has_several";
            suite.test_if(missing().or(lacks), name, || as_nobody("nobody:700000:65536\n"));
        });
    }
}

/// Runs this target's tests again as nobody, for whom /etc/subuid and /etc/subgid hold `ranges`.
async fn as_nobody(ranges: &str) {
    let home = scratch_dir(&format!("plain-image-{}", ranges.len()));
    std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).expect("root may");
    let tests = std::env::current_exe().expect("this program");
    for (from, name) in [(binary().into(), "errand"), (tests, "tests")]
        .into_iter()
        .chain(["debian.tar", "busybox.tar"].map(|name| (cache_dir().join(name), name)))
    {
        fs::hard_link(&from, home.join(name))
            .or_else(|_| fs::copy(&from, home.join(name)).map(drop))
            .expect("a copy");
    }
    fs::write(home.join("ranges"), ranges).expect("a scratch file");
    let script = "for file in subuid subgid; do mount --bind ranges /etc/$file || exit; done
        exec setpriv --reuid 65534 --regid 65534 --clear-groups ./tests --test-threads 3 ::confined_image \"$@\"";
    let mut again = Command::new("unshare");
    again.args(["--mount", "sh", "-c", script, "sh"]).env_clear().current_dir(&home);
    again.envs([
        ("HOME", &home),
        ("ERRAND_TEST_CACHE", &home),
        ("ERRAND_TEST_BINARY", &home.join("errand")),
    ]);
    again
        .env("PATH", "/usr/bin:/bin")
        .env("ERRAND_TEST_USERS", if ranges.is_empty() { "one" } else { "several" });
    // These need what only root can read, or go the same way whoever runs them.
    let skipped = [
        "python::",
        "tasks::",
        "faults",
        "load",
        "mcp",
        "script",
        "shell::",
        "egress",
        "cp::",
        "checkpoints",
    ];
    again.args(skipped.iter().flat_map(|module| ["--skip", module]));
    let output = again.kill_on_drop(true).output().await.expect("it runs");
    let said = String::from_utf8_lossy(&output.stdout);
    let ran = said
        .lines()
        .filter(|line| line.starts_with("test conformance") && line.ends_with("... ok"));
    assert!(
        output.status.success() && ran.count() > 50,
        "{said}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Whether sandboxes have users besides root, here.
pub fn has_several_users() -> bool {
    let own = || {
        fs::read_to_string("/etc/subuid")
            .unwrap_or_default()
            .contains(&std::env::var("USER").unwrap_or_default())
    };
    match std::env::var("ERRAND_TEST_USERS") {
        Ok(said) => said == "several",
        Err(_) => {
            rustix::process::geteuid().is_root()
                || own() && Path::new("/usr/bin/newuidmap").exists()
        }
    }
}

async fn config(extra: Extra<'_>) -> Config {
    let mut config = Target::ConfinedImage.config().await;
    config.push(("terminal.sandbox".into(), json!(random_hex(8))));
    config.extend(extra.iter().map(|(name, value)| (name.to_string(), value.clone())));
    config
}

async fn throwaway(extra: Extra<'_>) -> Place {
    open(config(extra).await, &[("container_persistent", json!(false))])
}

/// The directories of the sandboxes that have this config's name.
fn directories(config: &Config) -> Vec<PathBuf> {
    let name = config.iter().rfind(|it| it.0 == "terminal.sandbox").and_then(|it| it.1.as_str());
    let all =
        fs::read_dir(scratch_dir("state").join("images/sandboxes")).into_iter().flatten().flatten();
    let is_its = |path: &PathBuf| path.to_string_lossy().contains(name.expect("a name"));
    all.map(|it| it.path()).filter(is_its).collect()
}

async fn nothing_of_the_host_is_in_reach(_: Target) {
    let secret = scratch_dir("image-host").join("secret");
    fs::write(&secret, "x").expect("a scratch file");
    let server = std::net::TcpListener::bind("127.0.0.1:0").expect("a port");
    let port = server.local_addr().expect("its address").port().to_string();
    let config =
        config(&[("terminal.container_mode", json!("run")), ("$HOSTS_OWN", json!("leak"))]).await;
    let (script, secret) = (include_str!("confined_image/walls.sh"), secret.to_string_lossy());
    let (code, said, errors) =
        finish(errand(&config), &["exec", "--", "sh", "-c", script, "sh", &secret, &port], "")
            .await;
    assert_eq!((code, said.as_str()), (0, "all hold\n"), "{errors}");
}

async fn it_has_several_users_or_says_that_it_has_one(_: Target) {
    let place = throwaway(&[("terminal.container_mode", json!("run"))]).await;
    let result = place
        .ok(
            "terminal",
            json!({"command": "touch /f; chown 42:43 /f && stat -c %u:%g /f /etc/shadow"}),
        )
        .await;
    if !has_several_users() {
        assert_eq!(result["output"], "0:0\n0:0");
        assert_has(&result["notice"], "has one user");
        let other = place.as_user("nobody").exec(errand::backend::ExecRequest::new(["id"])).await;
        return assert!(other.is_err());
    }
    assert_eq!((&result["output"], result.get("notice")), (&json!("42:43\n0:42"), None));
    place.sh("useradd -m -G users dev && echo 'dev ALL=NOPASSWD: ALL' >/etc/sudoers.d/dev").await;
    let script = "id -un; id -Gn; echo $HOME; sudo chroot / id -u; cat /etc/shadow";
    let process =
        place.as_user("dev").exec(errand::backend::ExecRequest::new(["sh", "-c", script])).await;
    let output = process.expect("it starts").output().await.expect("it ends");
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "dev\ndev users\n/home/dev\n0\n",
        "{output:?}"
    );
    assert_eq!(String::from_utf8_lossy(&output.stderr), "cat: /etc/shadow: Permission denied\n");

    let plain = throwaway(&[]).await;
    let refused = plain.ok("terminal", json!({"command": "setpriv --reuid 1 sudo id"})).await;
    assert_has(&refused["notice"], "container_mode: run");
}

async fn apt_and_pip_install_from_a_server_that_is_allowed(_: Target) {
    let dir = scratch_dir(&format!("packages-{}", random_hex(8)));
    let mut server = Command::new("sh");
    server.args(["-ec", include_str!("confined_image/packages.sh")]).current_dir(&dir);
    let mut server =
        server.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().expect("sh");
    let mut lines = BufReader::new(server.stdout.take().expect("its output")).lines();
    let line = lines.next_line().await.expect("a line").expect("the server starts");
    let host = format!("localhost:{}", line.split(' ').nth(5).expect("a port"));
    let place = throwaway(&[("egress.allow", json!([host]))]).await;
    let script = format!(
        "rm -f /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*prox*
        echo 'deb [trusted=yes] http://{host} ./' >/etc/apt/sources.list
        {{ apt-get update && apt-get install -y hello-errand &&
            pip install --break-system-packages --no-index --find-links http://{host} greet; }} >/log 2>&1 || cat /log
        hello-errand; greet"
    );
    assert_eq!(place.sh(&script).await, "from apt\nfrom pip");
}

async fn its_limits_hold(_: Target) {
    let limits =
        [("terminal.container_memory", json!(100)), ("terminal.confined_pids_limit", json!(64))];
    let place = throwaway(&limits).await;
    let result =
        place.call("terminal", json!({"command": "python3 -c 'b\"x\" * (300 << 20)'"})).await;
    if result.is_error() && !rustix::process::geteuid().is_root() {
        return assert_has(&result["error"], "may have no cgroup");
    }
    assert_eq!(result["exit_code"], 137, "{result}");
    assert_has(&result["notice"], "terminal.container_memory");
    let threads = "python3 -c 'import threading, time\nfor _ in range(99): threading.Thread(target=time.sleep, args=[9], daemon=True).start()'";
    assert_has(
        &place.call("terminal", json!({"command": threads})).await["output"],
        "can't start new thread",
    );
}

async fn a_persistent_sandbox_is_shared_and_keeps_its_files(_: Target) {
    let (config, sleeper) = (config(&[]).await, Sleeper::new());
    let name = config.last().and_then(|it| it.1.as_str()).expect("a name").to_owned();
    let sessions = Vec::from_iter((0..6).map(|_| open(config.clone(), &[])));
    futures::future::join_all(sessions.iter().map(|it| it.sh("echo x >>/opt/all"))).await;
    assert_eq!(sessions[0].sh("wc -l </opt/all").await, "6");
    let other = open(config.clone(), &[("container_mode", json!("image"))]);
    assert_has(
        &other.call("terminal", json!({"command": "true"})).await["error"],
        "in use with other settings",
    );
    futures::future::try_join_all(sessions.iter().map(|it| it.close())).await.expect("they close");

    // An idle sandbox gives way to other settings, and one with a process stays.
    eventually("it is idle", || async {
        !other.call("terminal", json!({"command": "true"})).await.is_error()
    })
    .await;
    other.sh(&format!("rm /usr/bin/fish; nohup {sleeper} >/dev/null 2>&1 &")).await;
    other.close().await.expect("it closes");
    let again = open(config.clone(), &[("container_mode", json!("image"))]);
    sleeper.started(&again).await;
    let (code, _, said) = finish(errand(&config), &["sandbox", "rm", &name], "").await;
    assert!(code == 1 && said.contains("is in use"), "{said}");
    assert_eq!(finish(errand(&config), &["sandbox", "rm", "--force", &name], "").await.0, 0);
    let last = open(config.clone(), &[]);
    assert_eq!(
        last.sh("wc -l </opt/all; ls /usr/bin/fish 2>/dev/null || echo gone").await,
        "6\ngone"
    );
    assert!(!sleeper.runs(&last).await);
    assert_eq!(
        finish(errand(&config), &["sandbox", "rm", "--force", "--data", &name], "").await.0,
        0
    );
    assert_eq!(directories(&config), [] as [PathBuf; 0]);
}

async fn nothing_outlives_errands_sigkill(_: Target) {
    let (host, sleeper) = (Place::new(Target::Local).await, Sleeper::new());
    let config = config(&[("terminal.container_persistent", json!(false))]).await;
    let script = format!("mkdir -m 0 /closed; chown 9 /closed; setsid {sleeper} & wait");
    let mut child =
        errand(&config).args(["exec", "--", "sh", "-c", &script]).spawn().expect("errand");
    sleeper.started(&host).await;
    assert_eq!(directories(&config).len(), 1);
    child.kill().await.expect("our own child");
    sleeper.gone(&host).await;
    eventually("its files go", || async { directories(&config).is_empty() }).await;
}
