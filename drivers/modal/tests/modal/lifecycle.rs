//! How sandboxes are made, shared, saved and removed.

use std::fs;
use std::path::PathBuf;

use errand_core::Removal;
use errand_fixtures::{Account, Suite, eventually, shell};
use errand_modal::DRIVER;
use serde_json::{Value, json};

use crate::{client, ephemeral, idle_out, snapshots};

pub fn add(suite: &mut Suite) {
    crate::add!(suite, lifecycle:
        a_sandbox_has_its_limits_a_lifetime_and_no_secret,
        an_ephemeral_sandbox_is_one_sessions_and_ends_with_it,
        a_persistent_sandbox_comes_back_from_its_snapshot,
        sessions_that_start_together_share_one_sandbox,
        a_session_keeps_saving_and_drops_old_snapshots,
        sandboxes_are_listed_stopped_and_deleted,
        a_sandbox_that_cannot_start_leaves_nothing,
        a_session_that_closes_during_the_start_leaves_nothing,
        a_record_that_cannot_be_used_is_left_alone,
    );
}

/// The state file of the sandbox `default`.
fn record(account: &Account) -> PathBuf {
    let mut apps = fs::read_dir(account.home().join("state/modal")).expect("a directory").flatten();
    apps.next().expect("an app").path().join("default.json")
}

async fn a_sandbox_has_its_limits_a_lifetime_and_no_secret(account: &Account) {
    let limits = json!({
        "terminal.container_cpu": 1.5,
        "terminal.container_memory": 2048,
        "terminal.container_disk": 100,
        "terminal.lifetime_seconds": 90,
    });
    let client = account.client(DRIVER, limits);
    let backend = client.open().await;
    let made = &account.sandboxes()[0];
    assert_eq!(made["limits"], json!([1500, 2048]));
    assert_eq!((&made["idle_timeout"], &made["timeout"]), (&json!(90), &json!(86400)));
    assert_eq!(backend.facts().id, made["id"]);
    assert!(backend.facts().notices.concat().contains("container_disk is not applied"));
    assert!(client.provider.caveat().is_some_and(|text| text.contains("never run against")));

    let inside = shell(&backend, "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true").await;
    let bridge = format!("/proc/{}", account.latest_python());
    let argv = fs::read_to_string(format!("{bridge}/cmdline")).expect("the bridge runs");
    let stored = fs::read_to_string(record(account)).expect("a record");
    assert!(inside.contains("HOME=/root") && argv.contains("bridge to Modal"));
    for seen in [inside, argv, stored, account.state().to_string()] {
        assert!(!seen.contains(account.secret()), "{seen}");
    }
    backend.close().await.expect("it closes");
    eventually("the bridge exits", || async { fs::metadata(&bridge).is_err() }).await;
}

async fn an_ephemeral_sandbox_is_one_sessions_and_ends_with_it(account: &Account) {
    let clients = [ephemeral(account), ephemeral(account)];
    let (one, other) = tokio::join!(clients[0].open(), clients[1].open());
    shell(&one, "touch /root/mine").await;
    one.close().await.expect("it closes");
    shell(&other, "test ! -e /root/mine").await;
    other.close().await.expect("it closes");
    assert_eq!((account.sandboxes().len(), snapshots(account)), (0, 0));
}

async fn a_persistent_sandbox_comes_back_from_its_snapshot(account: &Account) {
    let first = account.client(DRIVER, json!({"terminal.modal_image": "old:1"})).open().await;
    shell(&first, "echo kept >/root/note").await;
    first.close().await.expect("it closes");
    let stored = fs::read(record(account)).expect("a record");
    let stored: Value = serde_json::from_slice(&stored).expect("JSON");
    assert_eq!(stored["version"], 1);
    assert_eq!(stored["snapshot"], account.state()["snapshots"][0]);
    idle_out(account).await;

    let second = account.client(DRIVER, json!({"terminal.modal_image": "new:1"})).open().await;
    assert_ne!(second.facts().id, first.facts().id);
    assert_eq!(shell(&second, "cat /root/note").await, "kept\n");
    shell(&second, &format!("test ! -e {}", first.facts().scratch_dir)).await;
    let [notice] = &second.facts().notices[..] else { panic!("{:?}", second.facts().notices) };
    assert!(notice.contains("old:1") && notice.contains("errand sandbox rm"), "{notice}");
    second.close().await.expect("it closes");
    assert_eq!(snapshots(account), 2, "the snapshot that it was started from is kept");

    idle_out(account).await;
    account.order(json!({"lose_snapshots": true}));
    let refusal = client(account).refusal().await;
    assert!(refusal.contains("no longer has the snapshot"), "{refusal}");
}

async fn sessions_that_start_together_share_one_sandbox(account: &Account) {
    let opens = (0..3).map(|_| async { client(account).open().await });
    let backends = futures::future::join_all(opens).await;
    assert_eq!((account.sandboxes().len(), account.calls("SandboxCreateV2")), (1, 1));
    shell(&backends[0], "echo shared >/root/note").await;
    for backend in backends {
        assert_eq!(shell(&backend, "cat /root/note").await, "shared\n");
        backend.close().await.expect("it closes");
    }
    assert_eq!(snapshots(account), 1);
}

async fn a_session_keeps_saving_and_drops_old_snapshots(account: &Account) {
    let client = account.client(DRIVER, json!({"terminal.modal_snapshot_seconds": 0.2}));
    let backend = client.open().await;
    eventually("three snapshots", || async { account.calls("TaskSnapshotFilesystem") >= 3 }).await;
    backend.close().await.expect("it closes");
    assert_eq!(snapshots(account), 1);
}

async fn sandboxes_are_listed_stopped_and_deleted(account: &Account) {
    let (kept, other) = (client(account), ephemeral(account));
    let (backend, _other) = tokio::join!(kept.open(), other.open());
    shell(&backend, "echo kept >/root/note").await;
    let listed = kept.provider.list().await.expect("a list");
    let seen: Vec<_> = listed.iter().map(|s| (&*s.name, s.in_use, s.has_data)).collect();
    assert_eq!(seen, [("default", true, true), ("default", true, false)]);

    for sandbox in &listed {
        kept.provider.destroy(sandbox, Removal::KeepData).await.expect("it stops");
    }
    assert_eq!(account.sandboxes().len(), 0);
    let listed = kept.provider.list().await.expect("a list");
    let seen: Vec<_> = listed.iter().map(|s| (&*s.state, s.in_use, s.has_data)).collect();
    assert_eq!(seen, [("data only", false, true)]);
    let backend = kept.open().await;
    assert_eq!(shell(&backend, "cat /root/note").await, "kept\n");
    backend.close().await.expect("it closes");

    kept.provider.destroy(&listed[0], Removal::WithData).await.expect("it goes");
    assert_eq!((account.sandboxes().len(), snapshots(account)), (0, 0));
    assert!(!record(account).exists());
}

async fn a_sandbox_that_cannot_start_leaves_nothing(account: &Account) {
    let missing = account.client(DRIVER, json!({"terminal.modal_image": "a:missing"}));
    let refusal = missing.refusal().await;
    assert!(refusal.contains("manifest unknown); check terminal.modal_image"), "{refusal}");
    assert!(!record(account).exists());

    account.inject("TaskExecStart", &["403"]);
    let refusal = client(account).refusal().await;
    assert!(refusal.contains("not allowed"), "{refusal}");
    assert_eq!((account.sandboxes().len(), snapshots(account)), (0, 0));
    assert!(!record(account).exists());
}

async fn a_session_that_closes_during_the_start_leaves_nothing(account: &Account) {
    account.inject("SandboxCreateV2", &["stall"]);
    let client = ephemeral(account);
    let (refusal, ()) = tokio::join!(client.refusal(), async {
        eventually("it waits", || async { account.calls("SandboxCreateV2") > 0 }).await;
        client.request.closing.cancel();
    });
    assert!(refusal.contains("the session closed"), "{refusal}");
    account.elapse(1);
    eventually("the bridge ends what it made", || async {
        account.calls("SandboxTerminateV2") == 1 && account.sandboxes().is_empty()
    })
    .await;
}

async fn a_record_that_cannot_be_used_is_left_alone(account: &Account) {
    client(account).open().await.close().await.expect("it closes");
    for (text, cause) in [(r#"{"version": 2}"#, "another version"), (r#"{"vers"#, "is damaged")] {
        fs::write(record(account), text).expect("it is written");
        let refusal = client(account).refusal().await;
        assert!(refusal.contains(cause) && refusal.contains("default.json"), "{refusal}");
        assert_eq!(fs::read_to_string(record(account)).expect("it is there"), text);
    }
}
