//! The bare backend's own promises. The drivers' tests run its conformance on dash and BusyBox.

use std::path::Path;
use std::sync::Arc;

use errand_core::{
    Backend, Command, ErrorKind, ExecRequest, Exit, OpenRequest, Process, PtySize, RunDir, Stdin,
};
use errand_fixtures::{Suite, eventually, scratch_dir};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::{open, transport};

/// Prints the pid of an orphan that ignores TERM, in a session of its own.
const STUBBORN: &str =
    r#"(setsid sh -c 'trap "" TERM; echo $$; exec sleep 300' &); exec sleep 300"#;

pub fn add(suite: &mut Suite) {
    let missing = (!cfg!(target_os = "linux")).then(|| "this needs Linux".to_owned());
    crate::conform(suite, "bare_on_bash", missing.clone(), bash_as_sh(), request());
    suite.test_if(missing.clone(), "bare::closing_ends_the_tree_and_the_scratch_dir", closed);
    suite.test_if(missing.clone(), "bare::a_vanished_host_ends_the_tree", vanished_host);
    suite.test_if(missing.clone(), "bare::no_helper_outlives_its_process", no_helper_is_left);
    suite.test("bare::what_sh_cannot_do_is_unsupported", unsupported);
    suite.test("bare::the_targets_variables_survive_the_scripts_own", shadowed_variables);
    suite.test("bare::a_process_may_remove_the_scratch_dir", removed_scratch_dir);
}

fn request() -> OpenRequest {
    let mut request = crate::request();
    request.resident = false;
    request
}

/// This machine with bash as its `sh`, as on Red Hat's systems and on macOS.
fn bash_as_sh() -> Command {
    let script = r#"[ "$1" = sh ] && shift && exec -a sh bash "$@""#;
    let command = Command::new(["bash", "--norc", "-c", script, "bash"]).clear_env();
    command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", scratch_dir("home"))
}

async fn start(backend: &dyn Backend, script: &str) -> (Process, String) {
    let mut request = ExecRequest::new(["sh", "-c", script]);
    request.run_dir = Some(RunDir::new(&backend.facts().scratch_dir));
    let mut process = backend.exec(request).await.expect("sh starts");
    let line = BufReader::new(&mut process.stdout).lines().next_line().await;
    (process, line.expect("output").expect("a line"))
}

fn is_dead(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).map_or(true, |s| s.contains("(zombie)"))
}

async fn closed() {
    let backend = open(transport(), &request()).await;
    let (process, orphan) = start(&*backend, STUBBORN).await;
    backend.close().await.expect("it closes");
    assert!(is_dead(&orphan) && !Path::new(&backend.facts().scratch_dir).exists());
    assert_eq!(process.control.wait().await.exit, Exit::Signal(15));
    let late = backend.exec(ExecRequest::new(["true"])).await.err().expect("a refusal");
    assert_eq!((late.kind(), late.may_have_started()), (ErrorKind::Lost, false));
}

/// Dropping a runtime closes every channel without a word, as the host's death does.
async fn vanished_host() {
    let host = std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.expect("a runtime").block_on(async {
            let backend = open(transport(), &request()).await;
            let (process, orphan) = start(&*backend, STUBBORN).await;
            assert!(!is_dead(&orphan));
            (backend, process, orphan)
        })
    });
    let (backend, _process, orphan) = host.join().expect("the host ran");
    let scratch = Path::new(&backend.facts().scratch_dir);
    eventually("all is gone", async || is_dead(&orphan) && !scratch.exists()).await;
}

/// How many processes have `variable` in their environment.
fn carriers(variable: &str) -> usize {
    let entries = std::fs::read_dir("/proc").expect("/proc").flatten();
    let environments = entries.filter_map(|entry| std::fs::read(entry.path().join("environ")).ok());
    environments.filter(|all| String::from_utf8_lossy(all).contains(variable)).count()
}

async fn no_helper_is_left() {
    let tag = errand_core::random_hex(16);
    let backend: Arc<dyn Backend> = open(transport().env("TAG", &tag), &request()).await;
    for input in ["", "some\n"] {
        let mut request = ExecRequest::new(["sh", "-c", "sleep 0.2 & head -n 1"]);
        (request.stdin, request.side) = (Stdin::Piped, Some("state".into()));
        let mut process = backend.exec(request).await.expect("sh starts");
        let mut stdin = process.stdin.take().expect("stdin");
        stdin.write_all(input.as_bytes()).await.expect("input is taken");
        let _left_open = (!input.is_empty()).then_some(stdin);
        assert_eq!(process.control.wait().await.exit, Exit::Code(0));
        // What stays is the lifeline: a shell and its cat.
        eventually("the helpers are gone", async || carriers(&tag) == 2).await;
        let left = std::fs::read_dir(&backend.facts().scratch_dir).expect("the scratch directory");
        assert_eq!(left.count(), 0);
    }
    backend.close().await.expect("it closes");
    eventually("the lifeline is gone", async || carriers(&tag) == 0).await;
}

async fn unsupported() {
    let backend = open(transport(), &request()).await;
    let (mut odd_name, mut terminal) = (ExecRequest::new(["true"]), ExecRequest::new(["true"]));
    odd_name.env = vec![("a.b;c".into(), "1".into())];
    terminal.pty = Some(PtySize { rows: 24, cols: 80 });
    for request in [odd_name, terminal] {
        let refused = backend.exec(request).await.err().expect("a refusal");
        assert_eq!(refused.kind(), ErrorKind::Unsupported);
    }
    backend.close().await.expect("it closes");
}

async fn shadowed_variables() {
    let target = transport().env("dir", "mine").env("nonce", "too").env("pid", "1");
    let backend = open(target, &request()).await;
    assert_eq!(start(&*backend, "echo $dir $nonce $pid ${cwd-unset}").await.1, "mine too 1 unset");
    backend.close().await.expect("it closes");
}

async fn removed_scratch_dir() {
    let backend = open(transport(), &request()).await;
    let script = format!("rm -r {}; echo gone; exec sleep 300", backend.facts().scratch_dir);
    let (mut process, _) = start(&*backend, &script).await;
    process.control.kill_tree();
    assert_eq!(process.stdout.read(&mut [0]).await.expect("the output ends"), 0);
    assert_eq!(process.control.wait().await.exit, Exit::Signal(15));
    assert_eq!(start(&*backend, "echo fine").await.1, "fine");
    backend.close().await.expect("it closes");
}
