//! How sandboxes are made, shared, stopped and removed.

use std::sync::{Arc, Mutex};

use errand_core::{ExecRequest, Exit, PtySize, Removal};
use errand_daytona::DRIVER;
use errand_fixtures::{Account, Suite, eventually, shell};
use serde_json::json;

use crate::{client, ephemeral, none_is_left, statuses};

pub fn add(suite: &mut Suite) {
    crate::add!(suite, lifecycle:
        a_sandbox_is_made_with_its_limits_and_a_lifetime,
        an_ephemeral_sandbox_is_one_sessions_and_ends_with_it,
        an_abandoned_sandbox_ends_with_its_lifetime,
        a_session_keeps_renewing_the_lifetime,
        a_persistent_sandbox_stops_by_itself_and_resumes_with_its_files,
        sessions_that_start_together_share_one_sandbox,
        changed_settings_keep_the_sandbox_and_say_so,
        sandboxes_are_listed_stopped_and_deleted,
        a_sandbox_that_cannot_start_leaves_nothing,
        a_session_that_closes_during_the_start_leaves_nothing,
        a_failed_sandbox_goes_only_with_its_data,
        a_bare_session_leaves_no_process_or_log_behind,
        the_key_stays_out_of_the_sandbox_and_of_errors,
    );
}

async fn a_sandbox_is_made_with_its_limits_and_a_lifetime(account: &Account) {
    let limits = json!({
        "terminal.container_cpu": 1.2,
        "terminal.container_memory": 2048,
        "terminal.container_disk": 0,
        "terminal.lifetime_seconds": 90,
    });
    let mut client = account.client(DRIVER, limits);
    let steps = Arc::new(Mutex::new(Vec::new()));
    let seen = steps.clone();
    client.request.progress = Arc::new(move |step| seen.lock().expect("a lock").push(step.total));
    let backend = client.open().await;
    let made = &account.sandboxes()[0];
    let request = &made["request"];
    assert_eq!((&request["cores_max"], &request["memory_max_mib"]), (&json!(1.5), &json!(2048)));
    assert_eq!(request.get("disk_max_mib"), None);
    assert_eq!(request["lifecycle_policy"], json!({"timeout_seconds": 90, "on_timeout": "stop"}));
    assert_eq!(backend.facts().id, made["id"]);
    assert_eq!(backend.facts().notices, ["Daytona counts in half cores, so the CPU limit is 1.5"]);
    assert_eq!(*steps.lock().expect("a lock"), [None, Some(0)]);
    assert!(client.provider.caveat().is_some_and(|text| text.contains("never run against")));
}

async fn an_ephemeral_sandbox_is_one_sessions_and_ends_with_it(account: &Account) {
    let (one, other) = (ephemeral(account).open().await, ephemeral(account).open().await);
    shell(&one, "touch /root/mine").await;
    shell(&other, "test ! -e /root/mine").await;
    one.close().await.expect("it closes");
    shell(&other, "true").await;
    other.close().await.expect("it closes");
    none_is_left(account).await;
}

async fn an_abandoned_sandbox_ends_with_its_lifetime(account: &Account) {
    let _backend = ephemeral(account).open().await;
    // Time passes with no renewal, as it does once errand is dead.
    account.elapse(301);
    none_is_left(account).await;
}

async fn a_session_keeps_renewing_the_lifetime(account: &Account) {
    let _backend = account.client(DRIVER, json!({"terminal.lifetime_seconds": 9})).open().await;
    eventually("a renewal", || async { account.calls("renew") >= 2 }).await;
    assert_eq!(account.sandboxes()[0]["lifecycle_policy"]["timeout_seconds"], 9);
    assert_eq!(statuses(account), ["running"]);
}

async fn a_persistent_sandbox_stops_by_itself_and_resumes_with_its_files(account: &Account) {
    let first = client(account).open().await;
    shell(&first, "echo kept >/root/note").await;
    first.close().await.expect("it closes");
    assert_eq!(statuses(account), ["running"]);
    account.elapse(301);
    assert_eq!(statuses(account), ["stopped"]);
    let second = client(account).open().await;
    assert_eq!(shell(&second, "cat /root/note").await, "kept\n");
    assert_eq!(account.calls("create"), 1);
}

async fn sessions_that_start_together_share_one_sandbox(account: &Account) {
    let opens = (0..5).map(|_| async { client(account).open().await });
    let backends = futures::future::join_all(opens).await;
    assert_eq!(statuses(account), ["running"]);
    shell(&backends[0], "echo shared >/root/note").await;
    backends[0].close().await.expect("it closes");
    assert_eq!(shell(&backends[4], "cat /root/note").await, "shared\n");
}

async fn changed_settings_keep_the_sandbox_and_say_so(account: &Account) {
    let first = account.client(DRIVER, json!({"terminal.daytona_image": "old:1"})).open().await;
    assert_eq!(first.facts().notices, [""; 0]);
    // The search misses it at first, so the create meets a key that is taken.
    account.inject("search", &["lag"]);
    let second = account.client(DRIVER, json!({"terminal.daytona_image": "new:1"})).open().await;
    assert_eq!(second.facts().id, first.facts().id);
    let notices = second.facts().notices.join("\n");
    assert!(notices.contains("old:1") && notices.contains("errand sandbox rm"), "{notices}");
}

async fn sandboxes_are_listed_stopped_and_deleted(account: &Account) {
    let kept = client(account);
    shell(&kept.open().await, "echo kept >/root/note").await;
    let _others = (ephemeral(account).open().await, ephemeral(account).open().await);
    account.inject("search", &["501"]);
    let listed = kept.provider.list().await.expect("a list");
    let seen: Vec<_> = listed.iter().map(|s| (&*s.name, s.in_use, s.has_data)).collect();
    assert_eq!(seen, [("default", true, false), ("default", true, false), ("default", true, true)]);

    account.inject("stop", &["pause"]);
    for sandbox in &listed {
        kept.provider.destroy(sandbox, Removal::KeepData).await.expect("it stops");
    }
    let listed = kept.provider.list().await.expect("a list");
    let seen: Vec<_> = listed.iter().map(|s| (&*s.state, s.in_use, s.has_data)).collect();
    assert_eq!(seen, [("data only", false, true)]);
    assert_eq!(shell(&kept.open().await, "cat /root/note").await, "kept\n");
    assert_eq!(account.calls("resume"), 1);

    kept.provider.destroy(&listed[0], Removal::WithData).await.expect("it goes");
    shell(&kept.open().await, "test ! -e /root/note").await;
}

async fn a_sandbox_that_cannot_start_leaves_nothing(account: &Account) {
    let missing = account.client(DRIVER, json!({"terminal.daytona_image": "a:missing"}));
    let refusal = missing.refusal().await;
    assert!(refusal.contains("manifest unknown; check terminal.daytona_image"), "{refusal}");
    for (route, fault, cause) in [("create", "no-boot", "kernel"), ("version", "403", "FORBIDDEN")]
    {
        account.inject(route, &[fault]);
        let refusal = client(account).refusal().await;
        assert!(refusal.contains(cause), "{refusal}");
        none_is_left(account).await;
    }
}

async fn a_session_that_closes_during_the_start_leaves_nothing(account: &Account) {
    account.inject("create", &["stall"]);
    let importing = account.client(DRIVER, json!({"terminal.daytona_image": "a:endless"}));
    for (client, waits_on) in [(importing, "read_image"), (ephemeral(account), "read")] {
        let (refusal, ()) = tokio::join!(client.refusal(), async {
            eventually("it waits", || async { account.calls(waits_on) > 0 }).await;
            client.request.closing.cancel();
        });
        assert!(refusal.contains("the session closed"), "{refusal}");
        none_is_left(account).await;
    }
}

async fn a_failed_sandbox_goes_only_with_its_data(account: &Account) {
    let client = client(account);
    client.open().await.close().await.expect("it closes");
    account.inject("stop", &["fail"]);
    let sandbox = client.provider.list().await.expect("a list").remove(0);
    let error = client.provider.destroy(&sandbox, Removal::KeepData).await.expect_err("a failure");
    assert!(error.to_string().contains("add --data"), "{error}");
    assert!(client.refusal().await.contains("errand sandbox rm --data"));
    assert_eq!(statuses(account), ["failed"]);
    client.provider.destroy(&sandbox, Removal::WithData).await.expect("it goes");
    none_is_left(account).await;
}

async fn a_bare_session_leaves_no_process_or_log_behind(account: &Account) {
    let backend = account.client(DRIVER, json!({"terminal.resident": false})).open().await;
    assert_eq!(shell(&backend, "echo plain").await, "plain\n");
    let mut request = ExecRequest::new(["sleep", "600"]);
    request.pty = Some(PtySize { rows: 24, cols: 80 });
    let terminal = backend.exec(request).await.expect("it starts");
    terminal.control.resize(PtySize { rows: 40, cols: 100 }).await.expect("the size changes");
    terminal.control.kill_tree();
    assert!(matches!(terminal.control.wait().await.exit, Exit::Signal(_)));
    drop(terminal);
    backend.close().await.expect("it closes");
    eventually("no process runs", || async { account.state()["running_jobs"] == 0 }).await;
    assert!(account.calls("resize") > 0 && account.calls("delete_process") > 0);
}

async fn the_key_stays_out_of_the_sandbox_and_of_errors(account: &Account) {
    let backend = client(account).open().await;
    let inside = shell(&backend, "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true").await;
    assert!(inside.contains("HOME=/root"), "{inside}");
    for seen in [inside, account.state().to_string()] {
        assert!(!seen.contains(account.secret()) && !seen.contains("token-"), "{seen}");
    }
    // The stand-in quotes a wrong key back.
    let refusal = account.client(DRIVER, json!({"$DAYTONA_API_KEY": "dtn_wrong"})).refusal().await;
    assert!(refusal.contains("check DAYTONA_API_KEY") && !refusal.contains("dtn_"), "{refusal}");
}
