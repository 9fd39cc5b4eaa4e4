//! What goes wrong between errand and Modal. No command runs twice, and no sandbox is orphaned.

use std::process::ExitCode;
use std::sync::Arc;

use errand_core::{Backend, ExecRequest, Exit, OpenRequest, Process};
use errand_fixtures::{Account, Suite, eventually, settings_from, shell};
use errand_modal::DRIVER;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{client, ephemeral, idle_out, snapshots};

/// Holds a configuration, and makes this binary an errand that is to be killed.
pub const VICTIM: &str = "ERRAND_TEST_VICTIM";

pub fn add(suite: &mut Suite) {
    crate::add!(suite, faults:
        cut_output_lost_replies_and_an_expired_token_go_unnoticed,
        refusals_and_a_lost_reply_to_create_make_one_sandbox,
        a_final_refusal_is_not_retried,
        a_sandbox_that_errand_never_hears_of_ends_when_idle,
        the_bridges_death_is_a_lost_backend_and_loses_no_file,
        a_new_bridge_ends_the_ephemeral_sandbox_of_a_dead_one,
        errands_death_ends_its_commands_and_saves_its_files,
        a_sandbox_that_ends_unsaved_says_what_is_gone,
        a_snapshot_that_fails_is_an_error_and_keeps_the_last_one,
    );
}

/// Starts a command that notes its run and then goes on.
async fn start_long_command(backend: &Arc<dyn Backend>) -> Process {
    let request = ExecRequest::new(["sh", "-c", "echo ran >>/root/runs; sleep 600"]);
    let process = backend.exec(request).await.expect("it starts");
    shell(backend, "until test -s /root/runs; do sleep 0.02; done").await;
    process
}

fn kill_bridge(account: &Account) {
    let bridge = Pid::from_raw(account.latest_python().cast_signed()).expect("an id");
    kill_process(bridge, Signal::KILL).expect("the bridge runs");
}

async fn cut_output_lost_replies_and_an_expired_token_go_unnoticed(account: &Account) {
    account.inject("TaskExecStart", &["lost-reply", "429"]);
    let backend = ephemeral(account).open().await;
    assert_eq!(account.state()["commands"].as_array().map(Vec::len), Some(1));

    account.inject("frame", &["cut", "", "cut", "cut", "", "cut"]);
    account.inject("TaskExecStdinWrite", &["lost-reply", "503", "429", "lost-reply"]);
    account.order(json!({"expire_tokens": true}));
    let output = shell(&backend, "echo ran >>/root/runs; seq 300000").await;
    assert!(output.lines().eq((1..=300_000).map(|n| n.to_string())));
    assert_eq!(shell(&backend, "cat /root/runs").await, "ran\n");
    assert!(account.calls("SandboxGetCommandRouterAccess") > 0);
    backend.close().await.expect("it closes");
}

async fn refusals_and_a_lost_reply_to_create_make_one_sandbox(account: &Account) {
    account.inject("SandboxCreateV2", &["503", "429", "lost-reply"]);
    let backend = ephemeral(account).open().await;
    assert_eq!((account.calls("SandboxCreateV2"), account.sandboxes().len()), (4, 1));
    backend.close().await.expect("it closes");
    assert_eq!(account.sandboxes().len(), 0);
}

async fn a_final_refusal_is_not_retried(account: &Account) {
    account.inject("SandboxCreateV2", &["limit"]);
    let refusal = client(account).refusal().await;
    assert!(
        refusal.contains("too many sandboxes") && refusal.contains("sandbox list"),
        "{refusal}"
    );
    assert_eq!((account.calls("SandboxCreateV2"), account.sandboxes().len()), (1, 0));
}

async fn a_sandbox_that_errand_never_hears_of_ends_when_idle(account: &Account) {
    account.inject("SandboxCreateV2", &["lost-reply", "403"]);
    let refusal = ephemeral(account).refusal().await;
    assert!(refusal.contains("not allowed"), "{refusal}");
    assert_eq!(account.sandboxes().len(), 1);
    idle_out(account).await;
}

async fn the_bridges_death_is_a_lost_backend_and_loses_no_file(account: &Account) {
    let client = client(account);
    let backend = client.open().await;
    let process = start_long_command(&backend).await;
    kill_bridge(account);
    assert_eq!(process.control.wait().await.exit, Exit::Lost);
    assert!(backend.is_lost());
    backend.close().await.expect("another bridge saves it");
    assert_eq!(snapshots(account), 1);

    let again = client.open().await;
    assert_eq!(again.facts().id, backend.facts().id);
    assert_eq!(shell(&again, "cat /root/runs").await, "ran\n");
    again.close().await.expect("it closes");
    // It can only fall idle if the reconnect ended what the dead bridge left running.
    idle_out(account).await;
}

async fn a_new_bridge_ends_the_ephemeral_sandbox_of_a_dead_one(account: &Account) {
    let backend = ephemeral(account).open().await;
    kill_bridge(account);
    eventually("the backend is lost", || async { backend.is_lost() }).await;
    backend.close().await.expect("another bridge ends it");
    assert_eq!(account.sandboxes().len(), 0);
}

#[tokio::main]
pub async fn be_the_victim(config: &str) -> ExitCode {
    let settings = settings_from(serde_json::from_str(config).expect("a configuration"));
    let request = OpenRequest::new(&settings).expect("the settings are valid");
    let provider = (DRIVER.build)(&settings).expect("the settings are valid");
    let backend = provider.open(&request).await.expect("the sandbox opens");
    let _process = start_long_command(&backend).await;
    let me = rustix::process::getpid();
    kill_process(me, Signal::KILL).expect("a process may kill itself");
    std::future::pending().await
}

async fn errands_death_ends_its_commands_and_saves_its_files(account: &Account) {
    let mut victim = tokio::process::Command::new(std::env::current_exe().expect("a path"));
    let status = victim.env(VICTIM, json!(account.config()).to_string()).status().await;
    assert_eq!(status.expect("it runs").code(), None);
    eventually("the bridge saves the sandbox", || async { snapshots(account) == 1 }).await;
    idle_out(account).await;
    let backend = client(account).open().await;
    assert_eq!(shell(&backend, "cat /root/runs").await, "ran\n");
    assert_eq!(backend.facts().notices, [""; 0]);
    backend.close().await.expect("it closes");
}

async fn a_sandbox_that_ends_unsaved_says_what_is_gone(account: &Account) {
    let client = client(account);
    let backend = client.open().await;
    let process = start_long_command(&backend).await;
    account.elapse(24 * 3600 + 1);
    assert_eq!(process.control.wait().await.exit, Exit::Lost);
    backend.close().await.expect("it closes");
    let again = client.open().await;
    shell(&again, "test ! -e /root/runs").await;
    assert!(again.facts().notices.concat().contains("before errand could save it"));
    again.close().await.expect("it closes");
}

async fn a_snapshot_that_fails_is_an_error_and_keeps_the_last_one(account: &Account) {
    client(account).open().await.close().await.expect("it closes");
    let before = account.state()["snapshots"].clone();
    let backend = client(account).open().await;
    account.inject("TaskSnapshotFilesystem", &["403"]);
    let error = backend.close().await.expect_err("a failure").to_string();
    assert!(error.contains("cannot save"), "{error}");
    assert_eq!(account.state()["snapshots"], before);
}
