//! `connect` and the layers behind it, over a transport that stays on this machine.

mod bare;

use std::process::ExitCode;
use std::sync::Arc;

use errand_core::{Backend, Command, OpenRequest, Settings, conformance, connect};
use errand_fixtures::{Suite, at_exit, scratch_dir};
use tokio::sync::OnceCell;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    conform(&mut suite, "resident", None, transport(), request());
    bare::add(&mut suite);
    suite.run()
}

/// This machine, with the system's programs and a home of its own.
fn transport() -> Command {
    let path = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
    Command::new(["env"]).clear_env().env("PATH", path).env("HOME", scratch_dir("home"))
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
            (case.run)(shared.get_or_init(opening).await.clone()).await;
        });
    }
}
