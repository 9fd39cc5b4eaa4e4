//! `errand run`, `exec` and `call`, and how the binary fails.

use errand_fixtures::{Suite, Target, scratch_dir};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::harness::{EVERY_DRIVER, Place, Sleeper, errand, finish, on};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        EVERY_DRIVER,
        the_rename_example_prints_its_summary,
        exec_passes_streams_and_the_code_through,
        exec_with_a_tty_is_an_interactive_shell,
    );
    on!(
        suite,
        &[Target::Local],
        run_gives_the_scripts_code_and_lists_its_calls,
        run_prints_as_it_goes_and_stops_at_ctrl_c,
        call_prints_the_result_and_fails_with_the_tool,
        a_bad_config_runs_nothing,
        an_unreachable_engine_or_host_runs_nothing,
    );
    on!(suite, &[Target::Docker], a_missing_image_runs_nothing);
    on!(suite, &[Target::Busybox], a_missing_python_is_one_error);
}

async fn the_rename_example_prints_its_summary(target: Target) {
    let place = Place::new(target).await;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/rename.py");
    let (code, stdout, stderr) = finish(place.errand(), &["run", script], "").await;
    let summary = "found 12 calls in 12 files\npatched 12 files\n0 old calls left\n";
    assert_eq!((code, &*stdout), (0, summary), "{stderr}");
}

async fn exec_passes_streams_and_the_code_through(target: Target) {
    let place = Place::new(target).await;
    let script = r#"cat; printf '%s\n' "$1" "$PWD"; echo oops >&2; exit 3"#;
    let arguments = ["exec", "--", "sh", "-c", script, "sh", "$(it's) *"];
    let (code, stdout, stderr) = finish(place.errand(), &arguments, "in\0put\n").await;
    assert_eq!((code, stdout), (3, format!("in\0put\n$(it's) *\n{}\n", place.dir)));
    assert!(stderr.ends_with("oops\n"), "{stderr}");
    let (code, _, stderr) = finish(place.errand(), &["exec", "no-such-program"], "").await;
    assert!(code == 127 && stderr.contains("no-such-program"), "{code}: {stderr}");
}

async fn exec_with_a_tty_is_an_interactive_shell(target: Target) {
    let place = Place::new(target).await;
    let errand = place.errand();
    let errand = errand.as_std();
    let output = Command::new("python3")
        .args(["-c", include_str!("tty_user.py")])
        .arg(errand.get_program())
        .envs(errand.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .output()
        .await
        .expect("Python runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

async fn run_gives_the_scripts_code_and_lists_its_calls(target: Target) {
    let place = Place::new(target).await;
    let script = "import hermes_tools as t\nt.terminal('seq 999')\nprint('out')\nexit(5)";
    let (code, stdout, stderr) = finish(place.errand(), &["-v", "run", "-"], script).await;
    assert_eq!((code, &*stdout), (5, "out\n"));
    let listed = |line: &str| line.contains(r#"tool="terminal""#) && line.contains("ms=");
    assert!(stderr.lines().any(listed) && stderr.contains("1 tool calls; 4"), "{stderr}");

    let (code, stdout, _) = finish(place.errand(), &["run", "-", "--json"], script).await;
    let result: Value = serde_json::from_str(&stdout).expect("JSON");
    assert_eq!((code, &result["output"]), (5, &json!("out\n")));
    let slow = ["--set", "code_execution.timeout=0.5", "run", "-"];
    let (code, _, stderr) = finish(place.errand(), &slow, "import time; time.sleep(600)").await;
    assert!(code == 124 && stderr.contains("timed out"), "{code}: {stderr}");
    let (code, _, stderr) = finish(place.errand(), &["run", "none.py"], "").await;
    assert!(code == 2 && stderr.contains("cannot read none.py"), "{code}: {stderr}");
}

async fn run_prints_as_it_goes_and_stops_at_ctrl_c(target: Target) {
    let (place, sleep) = (Place::new(target).await, Sleeper::new());
    place
        .raw("cat >s.py", format!("import os\nprint('early')\nos.system('{sleep}')").as_ref())
        .await;
    let script = format!("{}/s.py", place.dir);
    let mut child = place.errand().args(["run", &script]).spawn().expect("errand starts");
    let mut lines = BufReader::new(child.stdout.take().expect("its stdout")).lines();
    assert_eq!(lines.next_line().await.expect("a line").as_deref(), Some("early"));
    sleep.started(&place).await;
    let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed())).expect("it runs");
    kill_process(pid, Signal::INT).expect("our own child");
    assert_eq!(child.wait().await.expect("errand ends").code(), Some(130));
    assert!(!sleep.runs(&place).await);
}

async fn call_prints_the_result_and_fails_with_the_tool(target: Target) {
    let place = Place::new(target).await;
    let ran = finish(place.errand(), &["call", "terminal", "-"], r#"{"command": "exit 3"}"#).await;
    assert_eq!(
        ran,
        (0, "{\"output\":\"\",\"exit_code\":3,\"error\":null}\n".into(), String::new())
    );
    for (arguments, kind) in [(r#"{"path": "none"}"#, "not_found"), ("{oops", "invalid_argument")] {
        let (code, stdout, _) = finish(place.errand(), &["call", "read_file", arguments], "").await;
        let result: Value = serde_json::from_str(&stdout).expect("JSON");
        assert_eq!((code, &result["error_kind"]), (1, &json!(kind)));
    }
}

/// Runs a script that would leave a mark on the host, and checks that one error says all `parts`.
async fn refuses(errand: Command, flags: &[&str], parts: &[&str]) -> i32 {
    let mark = scratch_dir("host").join("script-ran");
    let script = format!("open({mark:?}, 'w')");
    let (code, stdout, stderr) = finish(errand, &[flags, &["run", "-"]].concat(), &script).await;
    assert!(code != 0 && stdout.is_empty() && !mark.exists(), "{code}: {stdout}");
    let asides = ["errand: warning", "errand: pulling"];
    let errors = stderr.lines().filter(|line| !asides.iter().any(|one| line.starts_with(one)));
    assert_eq!(errors.count(), 1, "{stderr}");
    assert!(parts.iter().all(|part| stderr.contains(part)), "{parts:?}: {stderr}");
    code
}

async fn a_bad_config_runs_nothing(_: Target) {
    let file = scratch_dir("bad-config").join("config.yaml");
    for (text, parts) in [
        ("terminal:\n  backend: dokcer\n", &["config.yaml:2", "dokcer", "docker"][..]),
        ("terminal:\n  bakend: docker\n", &["config.yaml:2", "terminal.backend"]),
        ("terminal:\n  timeout: soon\n", &["config.yaml:2", "number"]),
        ("terminal: [\n", &["config.yaml"]),
    ] {
        std::fs::write(&file, text).expect("a config file");
        assert_eq!(
            refuses(errand(&vec![]), &["--config", &file.to_string_lossy()], parts).await,
            2
        );
    }
}

async fn an_unreachable_engine_or_host_runs_nothing(_: Target) {
    let home = scratch_dir("unreachable");
    let socket = home.join("no.sock").to_string_lossy().into_owned();
    let mut command = errand(&vec![("$HOME".into(), json!(home))]);
    command.env("DOCKER_HOST", format!("unix://{socket}"));
    refuses(command, &["--backend", "docker"], &[&socket, "DOCKER_HOST"]).await;

    let closed = Closed::port();
    let host = format!("terminal.ssh_host=agent@127.0.0.1:{}", closed.port);
    let command = errand(&vec![("$HOME".into(), json!(home))]);
    refuses(command, &["--backend", "ssh", "--set", &host], &["127.0.0.1", "ssh_host"]).await;
}

async fn a_missing_image_runs_nothing(target: Target) {
    let closed = Closed::port();
    let image = format!("127.0.0.1:{}/no/image:1", closed.port);
    let flags = ["--set", &format!("terminal.docker_image={image}")];
    refuses(errand(&target.config().await), &flags, &[&image, "docker_image"]).await;
}

async fn a_missing_python_is_one_error(target: Target) {
    refuses(errand(&target.config().await), &[], &["Python 3 is missing", "Install it"]).await;
}

/// A loopback port that is ours, and refuses connections.
struct Closed {
    port: u16,
    _socket: tokio::net::TcpSocket,
}

impl Closed {
    fn port() -> Self {
        let socket = tokio::net::TcpSocket::new_v4().expect("a socket");
        socket.bind(([127, 0, 0, 1], 0).into()).expect("a port");
        Self { port: socket.local_addr().expect("its address").port(), _socket: socket }
    }
}
