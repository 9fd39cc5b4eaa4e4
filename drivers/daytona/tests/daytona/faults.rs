//! What goes wrong between errand and Daytona. No command runs twice, and no sandbox is orphaned.

use std::sync::Arc;

use errand_core::{Backend, ErrorKind, ExecRequest, Exit};
use errand_daytona::DRIVER;
use errand_fixtures::{Account, Suite, eventually, shell};
use serde_json::json;

use crate::{client, ephemeral, none_is_left, statuses};

pub fn add(suite: &mut Suite) {
    crate::add!(suite, faults:
        cut_output_resumes_with_no_byte_lost_or_repeated,
        a_silent_stream_is_replaced,
        evicted_output_is_a_lost_backend,
        an_expired_token_is_renewed,
        refusals_of_create_and_start_are_waited_out,
        a_queued_start_is_waited_for,
        a_final_refusal_is_not_retried,
        a_lost_reply_to_create_makes_one_sandbox,
        throttled_starts_and_input_are_waited_out,
        input_in_doubt_is_not_replayed,
        a_lost_reply_to_a_start_is_not_replayed,
        a_sandbox_that_stops_mid_command_is_lost,
    );
}

async fn is_lost(backend: &Arc<dyn Backend>) {
    eventually("the backend is lost", || async { backend.is_lost() }).await;
}

async fn cut_output_resumes_with_no_byte_lost_or_repeated(account: &Account) {
    let backend = client(account).open().await;
    account.inject("frame", &["cut", "end", "", "cut", "", "end", "cut"]);
    account.inject("logs", &["503", "429"]);
    let output = shell(&backend, "echo ran >>/root/runs; seq 300000").await;
    assert!(output.lines().eq((1..=300_000).map(|n| n.to_string())));
    assert_eq!(shell(&backend, "cat /root/runs").await, "ran\n");
}

async fn a_silent_stream_is_replaced(account: &Account) {
    let backend = account.client(DRIVER, json!({"terminal.silence_seconds": 12})).open().await;
    account.inject("frame", &["stall"]);
    assert_eq!(shell(&backend, "echo ran >>/root/runs; cat /root/runs").await, "ran\n");
}

async fn evicted_output_is_a_lost_backend(account: &Account) {
    let backend = client(account).open().await;
    let process = backend.exec(ExecRequest::new(["sleep", "600"])).await.expect("it starts");
    account.order(json!({"retention": 0}));
    let error = backend.exec(ExecRequest::new(["true"])).await.err().expect("a failure");
    assert_eq!(error.kind(), ErrorKind::Lost, "{error}");
    assert_eq!(process.control.wait().await.exit, Exit::Lost);
}

async fn an_expired_token_is_renewed(account: &Account) {
    let backend = client(account).open().await;
    account.order(json!({"expire_tokens": true, "route": "frame", "faults": ["cut"]}));
    assert_eq!(shell(&backend, "echo ran >>/root/runs; cat /root/runs").await, "ran\n");
    assert_eq!(account.calls("mint"), 2);
}

async fn refusals_of_create_and_start_are_waited_out(account: &Account) {
    account.inject("create", &["503", "429"]);
    client(account).open().await.close().await.expect("it closes");
    account.elapse(301);
    account.inject("start", &["503", "429"]);
    shell(&client(account).open().await, "true").await;
    assert_eq!((account.calls("create"), account.calls("start")), (3, 3));
    assert_eq!(statuses(account), ["running"]);
}

async fn a_queued_start_is_waited_for(account: &Account) {
    client(account).open().await.close().await.expect("it closes");
    account.elapse(301);
    account.inject("start", &["queue"]);
    shell(&client(account).open().await, "true").await;
    assert_eq!(account.calls("start"), 1);
}

async fn a_final_refusal_is_not_retried(account: &Account) {
    let finals =
        [("limit", "errand sandbox list"), ("429-for-long", "RATE_LIMITED"), ("redirect", "307")];
    for (fault, message) in finals {
        account.inject("create", &[fault]);
        let refusal = client(account).refusal().await;
        assert!(refusal.contains(message), "{refusal}");
    }
    assert_eq!(account.calls("create"), 3);
    none_is_left(account).await;
}

async fn a_lost_reply_to_create_makes_one_sandbox(account: &Account) {
    account.inject("create", &["lost-reply", "lost-reply"]);
    let backend = ephemeral(account).open().await;
    assert_eq!((account.calls("create"), statuses(account).len()), (3, 1));
    account.inject("delete", &["lost-reply"]);
    backend.close().await.expect("it closes");
    none_is_left(account).await;

    // With no reply at all errand never learns the id, and the lifetime ends the sandbox.
    account.inject("create", &["lost-reply"; 4]);
    let refusal = ephemeral(account).refusal().await;
    assert!(refusal.contains("did not answer"), "{refusal}");
    eventually("it runs", || async { statuses(account) == ["running"] }).await;
    account.elapse(301);
    none_is_left(account).await;
}

async fn throttled_starts_and_input_are_waited_out(account: &Account) {
    account.inject("start_process", &["429", "429"]);
    let backend = client(account).open().await;
    assert_eq!(account.state()["commands"].as_array().map(Vec::len), Some(1));
    account.inject("stdin", &["429", "429"]);
    assert_eq!(shell(&backend, "echo ran >>/root/runs; cat /root/runs").await, "ran\n");
}

async fn input_in_doubt_is_not_replayed(account: &Account) {
    let client = client(account);
    // Both faults come after the write has taken effect.
    for fault in ["lost-reply", "late-503"] {
        let backend = client.open().await;
        let mut request = ExecRequest::new(["sh", "-c", "cat >/root/input"]);
        request.stdin = errand_core::Stdin::Piped;
        let mut process = backend.exec(request).await.expect("it starts");
        shell(&backend, "until test -e /root/input; do sleep 0.02; done").await;
        account.inject("stdin", &[fault]);
        let stdin = process.stdin.as_mut().expect("a pipe");
        // A ping may meet the fault first.
        let _ = tokio::io::AsyncWriteExt::write_all(stdin, b"once\n").await;
        assert_eq!(process.control.wait().await.exit, Exit::Lost);
        is_lost(&backend).await;
        let input = shell(&client.open().await, "cat /root/input; rm /root/input").await;
        assert!(["", "once\n"].contains(&&*input), "{fault}: {input}");
    }
}

async fn a_lost_reply_to_a_start_is_not_replayed(account: &Account) {
    let other = client(account).open().await;
    let before = account.calls("start_process");
    account.inject("start_process", &["lost-reply"]);
    let refusal = client(account).refusal().await;
    assert!(refusal.contains("did not answer"), "{refusal}");
    assert_eq!((account.calls("start_process"), account.calls("kill_tagged")), (before + 1, 1));
    shell(&other, "true").await;
}

async fn a_sandbox_that_stops_mid_command_is_lost(account: &Account) {
    let client = client(account);
    let backend = client.open().await;
    let request = ExecRequest::new(["sh", "-c", "echo ran >>/root/runs; sleep 600"]);
    let process = backend.exec(request).await.expect("it starts");
    shell(&backend, "until test -s /root/runs; do sleep 0.02; done").await;
    account.elapse(301);
    assert_eq!(process.control.wait().await.exit, Exit::Lost);
    is_lost(&backend).await;
    assert_eq!(shell(&client.open().await, "cat /root/runs").await, "ran\n");
}
