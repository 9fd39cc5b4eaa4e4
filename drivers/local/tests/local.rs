//! The local driver: the conformance suite, and what only this driver promises.

use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::sync::Arc;

use errand_core::{Backend, ErrorKind, ExecRequest, Exit, OpenRequest, Process, RunDir, Settings};
use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

/// With this argument the binary is a program that embeds the driver, for a test to kill.
const AS_HOST: &str = "--as-host";

/// Prints the pid of an orphan that ignores TERM, in a session of its own where that can be had.
const STUBBORN: &str =
    r#"($(command -v setsid) sh -c 'trap "" TERM; echo $$; exec sleep 300' &); exec sleep 300"#;

fn main() -> ExitCode {
    if std::env::args().any(|argument| argument == AS_HOST) {
        tokio::runtime::Runtime::new().expect("a runtime").block_on(host());
    }
    let mut suite = Suite::new();
    suite.conformance(&[Target::Local], errand_local::DRIVER);
    suite.permission_cases_as_a_plain_user("local");
    suite.test("the_hosts_sigkill_ends_the_tree_and_the_scratch_dir", killed_host);
    suite.test("closing_ends_the_tree_and_the_scratch_dir", closed_backend);
    suite.test("dropping_the_backend_ends_the_tree_and_the_scratch_dir", dropped_backend);
    suite.test("an_unusable_tmpdir_gives_way_to_tmp", unusable_tmpdir);
    suite.test("only_home_and_tmpdir_come_from_the_settings", variables);
    suite.test("a_removed_scratch_dir_is_made_again", removed_scratch_dir);
    suite.test("a_bad_frame_costs_only_its_connection", bad_frames);
    let no_proc = (!cfg!(target_os = "linux")).then(|| "this needs Linux".to_owned());
    suite.test_if(no_proc.clone(), "a_mailbox_works_past_the_length_of_an_address", long_address);
    suite.test_if(no_proc, "the_supervisor_is_collected", collected_supervisor);
    suite.run()
}

async fn open(variables: &[(&str, &str)]) -> Arc<dyn Backend> {
    let mut settings = Settings::default();
    for (name, value) in variables {
        settings.set_variable(name, value);
    }
    let provider = (errand_local::DRIVER.build)(&settings).expect("a provider");
    provider.open(&OpenRequest::new(&settings).expect("a request")).await.expect("a backend")
}

async fn sh(backend: &dyn Backend, script: &str) -> (Process, String) {
    let mut request = ExecRequest::new(["sh", "-c", script]);
    request.run_dir = Some(RunDir::new(&backend.facts().scratch_dir));
    let mut process = backend.exec(request).await.expect("sh starts");
    let line = first_line(&mut process.stdout).await;
    (process, line)
}

async fn first_line(reader: impl AsyncRead + Unpin) -> String {
    BufReader::new(reader).lines().next_line().await.expect("output").expect("a line")
}

fn is_gone(pid: &str) -> bool {
    let pid = rustix::process::Pid::from_raw(pid.parse().expect("a pid")).expect("a pid");
    rustix::process::test_kill_process(pid).is_err()
}

async fn host() {
    let backend = open(&[]).await;
    let (process, orphan) = sh(&*backend, STUBBORN).await;
    println!("{orphan} {}", backend.facts().scratch_dir);
    process.control.wait().await;
    std::process::exit(1);
}

async fn killed_host() {
    let mut command = tokio::process::Command::new(std::env::current_exe().expect("this binary"));
    let mut host = command.arg(AS_HOST).stdout(Stdio::piped()).spawn().expect("the host starts");
    let line = first_line(host.stdout.take().expect("a pipe")).await;
    let (orphan, scratch) = line.split_once(' ').expect("two words");
    assert!(!is_gone(orphan) && Path::new(scratch).exists());
    host.kill().await.expect("the host dies");
    eventually("the scratch directory is gone", async || !Path::new(scratch).exists()).await;
    assert!(is_gone(orphan), "the directory went before the tree");
}

async fn closed_backend() {
    let backend = open(&[]).await;
    let (process, orphan) = sh(&*backend, STUBBORN).await;
    backend.close().await.expect("it closes");
    assert!(is_gone(&orphan) && !Path::new(&backend.facts().scratch_dir).exists());
    assert_eq!(process.control.wait().await.exit, Exit::Signal(15));
    let late = backend.exec(ExecRequest::new(["true"])).await.err().expect("a refusal");
    assert_eq!(late.kind(), ErrorKind::Lost);
    backend.close().await.expect("closing twice is harmless");
}

async fn dropped_backend() {
    let backend = open(&[]).await;
    let scratch = backend.facts().scratch_dir.clone();
    let (_process, orphan) = sh(&*backend, STUBBORN).await;
    drop(backend);
    eventually("all is gone", async || is_gone(&orphan) && !Path::new(&scratch).exists()).await;
}

async fn unusable_tmpdir() {
    for unusable in ["/dev/null", "/none/at/all", "relative"] {
        let backend = open(&[("TMPDIR", unusable)]).await;
        assert!(backend.facts().scratch_dir.starts_with("/tmp/errand-"));
        backend.close().await.expect("it closes");
    }
}

async fn variables() {
    let dir = scratch_dir("variables").display().to_string();
    let backend = open(&[("TMPDIR", &dir), ("HOME", "/my/home"), ("ONLY_IN_DOTENV", "1")]).await;
    assert!(backend.facts().scratch_dir.starts_with(&dir));
    assert_eq!(backend.facts().home, "/my/home");
    let (_, line) = sh(&*backend, r#"echo "$HOME $TMPDIR ${ONLY_IN_DOTENV-unset}""#).await;
    assert_eq!(line, format!("/my/home {dir} unset"));
    backend.close().await.expect("it closes");
}

async fn removed_scratch_dir() {
    let backend = open(&[]).await;
    std::fs::remove_dir(&backend.facts().scratch_dir).expect("it is empty");
    assert_eq!(sh(&*backend, "echo fine").await.1, "fine");
    backend.close().await.expect("it closes");
}

/// Starts a process whose mailbox echoes, and gives its run directory.
async fn echoing(backend: &dyn Backend) -> (Process, String) {
    let mut run_dir = RunDir::new(&backend.facts().scratch_dir);
    run_dir.mailbox = true;
    let path = run_dir.path.clone();
    let mut request = ExecRequest::new(["sleep", "300"]);
    request.run_dir = Some(run_dir);
    let mut process = backend.exec(request).await.expect("it starts");
    let mut letters = process.letters.take().expect("a mailbox");
    tokio::spawn(async move {
        while let Some(letter) = letters.recv().await {
            let _ = letter.reply.send(letter.request);
        }
    });
    (process, path)
}

/// Sends `bytes` on a new connection, and gives all that comes back.
async fn exchange(dir: &str, bytes: &[u8]) -> Vec<u8> {
    let mut stream = UnixStream::connect(format!("{dir}/rpc.sock")).await.expect("it connects");
    stream.write_all(bytes).await.expect("it sends");
    stream.shutdown().await.expect("it sends");
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).await.expect("it answers");
    reply
}

async fn bad_frames() {
    let backend = open(&[("TMPDIR", "/tmp")]).await;
    let (_process, dir) = echoing(&*backend).await;
    assert_eq!(exchange(&dir, b"\xff\xff\xff\xffendless").await, [0; 4]);
    assert_eq!(exchange(&dir, b"\0\0\0\x09short").await, b"");
    assert_eq!(exchange(&dir, b"\0\0").await, b"");
    assert_eq!(exchange(&dir, b"\0\0\0\x02hi").await, b"\0\0\0\x02hi");
    backend.close().await.expect("it closes");
}

async fn long_address() {
    let backend = open(&[("TMPDIR", &scratch_dir(&"long".repeat(40)).display().to_string())]).await;
    let (_process, dir) = echoing(&*backend).await;
    assert!(dir.len() > 160);
    let handle = std::fs::File::open(dir).expect("the run directory opens");
    let short = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
    assert_eq!(exchange(&short, b"\0\0\0\x02hi").await, b"\0\0\0\x02hi");
    backend.close().await.expect("it closes");
}

async fn collected_supervisor() {
    let backend = open(&[]).await;
    let (_process, line) = sh(&*backend, "echo $PPID $(cat /proc/$PPID/comm)").await;
    let (supervisor, name) = line.split_once(' ').expect("two words");
    assert_eq!(name, "cmd-super");
    eventually("the supervisor is no zombie", async || is_gone(supervisor)).await;
    backend.close().await.expect("it closes");
}
