//! What `connect` makes of a target.

use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use errand_core::{Command, Error, ErrorKind, connect};
use errand_fixtures::{Suite, eventually, scratch_dir};

use crate::{PATH, assert_says, open, request, start, tests, transport, with_programs};

pub fn add(suite: &mut Suite) {
    tests!(suite:
        the_environment_is_the_targets_own,
        noise_from_login_scripts_is_skipped,
        the_scratch_dir_is_private_and_in_a_usable_tmpdir,
        a_target_with_no_home_variable_has_a_home,
        no_python_is_run,
        apples_stub_is_not_taken_for_python,
        a_closed_session_does_not_wait_for_the_target,
        a_target_with_no_shell_is_a_clear_error,
        a_target_that_never_answers_is_a_clear_error,
        a_target_that_prints_without_end_is_refused,
    );
}

async fn refusal(prefix: &[&str]) -> Error {
    let mut request = request();
    request.patience = Duration::from_secs(1);
    let error = connect(Arc::new(Command::new(prefix)), &request).await.err().expect("a refusal");
    assert_eq!((error.kind(), error.may_have_started()), (ErrorKind::Unavailable, false));
    error
}

async fn the_environment_is_the_targets_own() {
    let raw = std::ffi::OsString::from_vec(b"\xff".into());
    let transport = transport().env("ODD", "a\nb=c 日").env("RAW", raw);
    let backend = open(transport, &request()).await;
    assert!(backend.capabilities().resident);
    let env = &backend.facts().env;
    assert_eq!(env.keys().collect::<Vec<_>>(), ["HOME", "ODD", "PATH", "RAW"]);
    assert_eq!(env["ODD"], "a\nb=c 日");
    let script = r#"echo "$LC_ALL$LC_CTYPE"$(printf %s "$RAW" | od -An -tx1)"#;
    assert_eq!(start(&*backend, script).await.1.trim(), "ff");
}

async fn noise_from_login_scripts_is_skipped() {
    let noisy = r#"printf 'Welcome\n\000guest\000\377'; head -c 200000 /dev/zero >&2; exec "$@""#;
    let backend = open(Command::new(["sh", "-c", noisy, "sh"]).env("PATH", PATH), &request()).await;
    assert_eq!(start(&*backend, "uname -s").await.1, backend.facts().os);
}

async fn the_scratch_dir_is_private_and_in_a_usable_tmpdir() {
    let odd = scratch_dir("it's a $dír").display().to_string();
    for (tmpdir, parent) in [(&*odd, &*odd), ("/dev/null", "/tmp"), ("relative", "/tmp")] {
        for resident in [true, false] {
            let mut request = request();
            request.resident = resident;
            let backend = open(transport().env("TMPDIR", tmpdir), &request).await;
            let dir = Path::new(&backend.facts().scratch_dir).to_owned();
            assert_eq!(dir.parent(), Some(parent.as_ref()));
            assert_eq!(dir.metadata().expect("it exists").permissions().mode() & 0o777, 0o700);
            drop(backend);
            eventually("the directory is gone", async || !dir.exists()).await;
        }
    }
}

async fn a_target_with_no_home_variable_has_a_home() {
    let backend = open(Command::new(["env"]).clear_env().env("PATH", PATH), &request()).await;
    let (_, home) =
        start(&*backend, r#"python3 -c 'import os; print(os.path.expanduser("~"))'"#).await;
    assert_eq!(backend.facts().home, home);
}

async fn no_python_is_run() {
    let trace = scratch_dir("python").join("ran");
    let python = format!("touch {}", trace.display());
    let backend = open(with_programs(&[("python3", &python)]), &request()).await;
    assert!(backend.capabilities().resident && backend.facts().python.is_some());
    assert_eq!(start(&*backend, "echo served").await.1, "served");
    assert!(!trace.exists());
}

async fn a_closed_session_does_not_wait_for_the_target() {
    let (request, silent) = (request(), Command::new(["sh", "-c", "cat >/dev/null; :"]));
    let (opened, ()) =
        tokio::join!(connect(Arc::new(silent), &request), async { request.closing.cancel() });
    assert_says(opened.err().expect("a refusal"), "the session closed");
}

async fn a_target_with_no_shell_is_a_clear_error() {
    let error = refusal(&["env", "PATH=/none", "LC_ALL=C"]).await;
    assert_says(&error, "needs a POSIX shell");
    assert_says(&error, "No such file");
    assert_says(refusal(&["/none/launcher"]).await, "cannot run /none/launcher");
}

async fn a_target_that_never_answers_is_a_clear_error() {
    assert_says(refusal(&["sh", "-c", "cat >/dev/null; :"]).await, "did not answer within 10 s");
}

async fn a_target_that_prints_without_end_is_refused() {
    let error = refusal(&["sh", "-c", "yes"]).await;
    assert_says(&error, "over 4 MiB");
    assert!(error.to_string().len() < 3000);
}

/// Links to `true` and `false` stand in for a Mac's `xcode-select`.
async fn apples_stub_is_not_taken_for_python() {
    for (answer, has_python) in [("true", true), ("false", false)] {
        let dir = scratch_dir(&format!("apple-{answer}"));
        let link = |to: &str, name| std::os::unix::fs::symlink(to, dir.join(name)).expect("a link");
        link("/usr/bin/false", "python3");
        link(&format!("/usr/bin/{answer}"), "xcode-select");
        let path = format!("{}:{PATH}", dir.display());
        let backend = open(Command::new(["env"]).env("PATH", path), &request()).await;
        assert_eq!(backend.facts().python.is_some(), has_python);
    }
}
