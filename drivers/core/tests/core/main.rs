//! `connect` and the layers behind it, over a transport that stays on this machine.

mod bare;

mod delivery;
mod guest;
mod hostile;
mod probe;

use std::process::ExitCode;
use std::sync::Arc;

use errand_core::{
    Backend, Command, ExecRequest, OpenRequest, Process, Settings, conformance, connect, random_hex,
};
use errand_fixtures::{Suite, at_exit, scratch_dir};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::OnceCell;

const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

/// Adds tests under their functions' names.
macro_rules! tests {
    ($suite:ident: $($test:ident),+ $(,)?) => { $($suite.test(stringify!($test), $test);)+ };
}
use tests;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    conform(&mut suite, "resident", None, transport(), request());
    // `scripts/check-guests` names one for another processor.
    if let Ok(program) = std::env::var("ERRAND_TEST_GUEST") {
        let mut request = request();
        request.guest_path = Some(program);
        conform(&mut suite, "named_guest", None, transport(), request);
    }
    bare::add(&mut suite);
    suite.permission_cases_as_a_plain_user("resident");
    suite.permission_cases_as_a_plain_user("bare_on_bash");
    delivery::add(&mut suite);
    guest::add(&mut suite);
    hostile::add(&mut suite);
    probe::add(&mut suite);
    suite.run()
}

/// This machine, with the system's programs and a home of its own.
fn transport() -> Command {
    Command::new(["env"]).clear_env().env("PATH", PATH).env("HOME", scratch_dir("home"))
}

/// The same, with these shell scripts first on the `PATH`.
fn with_programs(programs: &[(&str, &str)]) -> Command {
    let dir = scratch_dir(&random_hex(8));
    for (name, script) in programs {
        // A file that this process wrote may still be open in another test's fork, and so busy.
        let write = r##"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""##;
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", write, name, script]).current_dir(&dir);
        assert!(shell.status().expect("sh").success());
    }
    transport().env("PATH", format!("{}:{PATH}", dir.display()))
}

/// Starts a script, and gives the first line that it prints.
async fn start(backend: &dyn Backend, script: &str) -> (Process, String) {
    let mut process =
        backend.exec(ExecRequest::new(["sh", "-c", script])).await.expect("it starts");
    let line = BufReader::new(&mut process.stdout).lines().next_line().await;
    (process, line.expect("its output").expect("a line"))
}

#[track_caller]
fn assert_says(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}

fn request() -> OpenRequest {
    OpenRequest::new(&Settings::default()).expect("the defaults are valid")
}

async fn open(transport: Command, request: &OpenRequest) -> Arc<dyn Backend> {
    connect(Arc::new(transport), request).await.expect("it connects")
}

/// Adds the conformance cases, over one connection.
fn conform(
    suite: &mut Suite,
    name: &str,
    missing: Option<String>,
    transport: Command,
    request: OpenRequest,
) {
    let shared = Arc::new(OnceCell::new());
    for case in conformance::cases() {
        let (shared, transport, request) = (shared.clone(), transport.clone(), request.clone());
        let name = format!("conformance::{}::{name}", case.name);
        suite.test_if(missing.clone(), &name, move || async move {
            let opening = async || {
                let backend = open(transport, &request).await;
                assert_eq!(backend.capabilities().resident, request.resident);
                let closing = backend.clone();
                at_exit(async move { closing.close().await.expect("it closes") });
                backend
            };
            errand_fixtures::check(case, shared.get_or_init(opening).await.clone()).await;
        });
    }
}
