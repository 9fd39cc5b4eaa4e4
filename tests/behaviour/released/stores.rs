//! Data in format 1 opens. Each test lays the data out as the first release did, by its own
//! means, so that a change to a driver cannot change both sides.

use std::fs;
use std::path::Path;

use errand::Session;
use errand_fixtures::{
    Account, BUSYBOX_IMAGE, Config, Namespace, Suite, Target, sandbox_name, scratch_dir,
};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{config_of, errand, on, text};

pub fn add(suite: &mut Suite) {
    on!(suite, &[Target::Docker], volumes_open);
    on!(suite, &[Target::Singularity], an_overlay_opens, bound_directories_open);
    on!(suite, &[Target::Kubernetes], a_claim_opens);
    on!(suite, &[Target::Modal], a_snapshot_file_opens);
    on!(suite, &[Target::Daytona], a_labelled_sandbox_opens);
}

const READ: &str = "cat /root/in-home /workspace/in-workspace";
const WRITE: &str = "mkdir -p /workspace; echo a >/root/in-home; echo b >/workspace/in-workspace";

fn named(mut config: Config, sandbox: &str) -> Config {
    config.push(("terminal.sandbox".into(), sandbox.into()));
    config
}

/// The output of a command in a session of its own.
async fn sh(config: &Config, command: &str) -> String {
    let session = Session::new(config_of(config)).expect("a session");
    let result = session.call("terminal", json!({"command": command})).await;
    session.close().await.expect("it closes");
    assert_eq!(result["exit_code"], 0, "{result}");
    text(&result["output"]).to_owned()
}

/// `errand sandbox list` shows the data, and a session finds the files of [`WRITE`] in it.
async fn assert_opens(config: &Config, sandbox: &str) {
    let listing = errand(config).args(["sandbox", "list", "--json"]).output().await;
    let listing: Vec<Value> =
        serde_json::from_slice(&listing.expect("it runs").stdout).expect("JSON");
    let entry = listing.iter().find(|entry| entry["name"] == sandbox).expect("it is listed");
    assert_eq!([&entry["has_data"], &entry["in_use"]], [true, false], "{entry}");
    assert!(["id", "state", "image"].iter().all(|key| entry[key].is_string()), "{entry}");
    assert_eq!(sh(config, READ).await, "a\nb");
}

fn plant(home: &Path, workspace: &Path) {
    for (dir, name, content) in [(home, "in-home", "a\n"), (workspace, "in-workspace", "b\n")] {
        fs::create_dir_all(dir).expect("a directory");
        fs::write(dir.join(name), content).expect("a file");
    }
}

async fn volumes_open(target: Target) {
    let docker = async |words: String, last: &[&str]| {
        let output = Command::new("docker").args(words.split(' ')).args(last).output().await;
        let output = output.expect("docker runs");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let name = sandbox_name("format-1");
    for role in ["home", "workspace"] {
        let labels = format!("--label errand.format=1 --label errand.sandbox={name}");
        docker(format!("volume create {labels} errand-{name}-{role}"), &[]).await;
    }
    let mounts = format!("-v errand-{name}-home:/root -v errand-{name}-workspace:/workspace");
    docker(format!("run --rm --network none {mounts} {BUSYBOX_IMAGE} sh -c"), &[WRITE]).await;
    assert_opens(&named(target.config().await, &name), &name).await;
}

/// The configuration of a stopped sandbox, and its directory.
async fn singularity_store(target: Target, layout: &str) -> (Config, std::path::PathBuf) {
    let state = scratch_dir(&format!("format-1-{layout}"));
    let dir = state.join("singularity/sandboxes/Old.box");
    fs::create_dir_all(&dir).expect("a directory");
    let manifest = json!({
        "format": 1,
        "name": "Old.box",
        "persistent": true,
        "layout": layout,
        "image": "/images/debian.dir",
        "fingerprint": "16914aad28e6e66d5c0a",
        "host": "login1",
        "warden": 28159,
        "run": "run-c3348464",
        "notices": [],
    });
    fs::write(dir.join("manifest.json"), format!("{manifest:#}")).expect("a manifest");
    fs::write(dir.join("alive.lock"), "").expect("a lock file");
    let mut config = named(target.config().await, "Old.box");
    config.push(("terminal.sandbox_dir".into(), json!(state)));
    (config, dir)
}

async fn an_overlay_opens(target: Target) {
    let (config, dir) = singularity_store(target, "overlay").await;
    plant(&dir.join("overlay/upper/root"), &dir.join("overlay/upper/workspace"));
    fs::write(dir.join("overlay/upper/elsewhere"), "c").expect("a file");
    fs::create_dir(dir.join("overlay/work")).expect("a directory");
    assert_opens(&config, "Old.box").await;
    assert_eq!(sh(&config, "cat /elsewhere").await, "c");
}

async fn bound_directories_open(target: Target) {
    let (config, dir) = singularity_store(target, "binds").await;
    plant(&dir.join("home"), &dir.join("workspace"));
    assert_opens(&config, "Old.box").await;
}

async fn a_claim_opens(_: Target) {
    let namespace = Namespace::create().await;
    let config = [namespace.config(), namespace.offer_volumes(1).await].concat();
    let volume = namespace.cluster_dir.join(format!("{}-0", namespace.name));
    plant(&volume.join("home"), &volume.join("workspace"));
    let claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {
            "name": "errand-old-box-66895d43",
            "labels": {
                "app.kubernetes.io/managed-by": "errand",
                "errand.format": "1",
                "errand.sandbox": "old-box-66895d43",
            },
            "annotations": {"errand.sandbox": "Old.box"},
        },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": namespace.name,
            "resources": {"requests": {"storage": "100Mi"}},
        },
    });
    namespace.apply(&claim.to_string()).await;
    assert_opens(&named(config, "Old.box"), "Old.box").await;
}

/// Lets time pass at a stand-in until none of the account's sandboxes runs.
async fn idle_out(account: &Account) {
    errand_fixtures::eventually("no sandbox runs", || async {
        account.elapse(301);
        account.sandboxes().iter().all(|sandbox| sandbox["status"] == "stopped")
    })
    .await;
}

async fn a_snapshot_file_opens(_: Target) {
    // Only the service can make a snapshot. Another sandbox supplies one.
    let account = Account::modal();
    sh(&named(account.config(), "source"), WRITE).await;
    idle_out(&account).await;
    let record = json!({
        "version": 1,
        "image": "old:1",
        "limits": "1 cores, 5120 MB",
        "key": "0a1b2c3d4e5f",
        "snapshot": account.state()["snapshots"][0],
        "bases": [],
        "unsaved": false,
    });
    let mut apps = fs::read_dir(account.home().join("state/modal")).expect("a directory");
    let app = apps.next().expect("an app").expect("an entry").path();
    fs::write(app.join("Old.box.json"), format!("{record:#}")).expect("a record");
    assert_opens(&named(account.config(), "Old.box"), "Old.box").await;
}

async fn a_labelled_sandbox_opens(_: Target) {
    let account = Account::daytona();
    sh(&named(account.config(), "source"), WRITE).await;
    idle_out(&account).await;
    account.order(json!({"relabel": {
        "errand.format": "1",
        "errand.sandbox": "Old.box",
        "errand.image": "old:1",
        "errand.limits": "cpu-1.memory-5120.disk-51200",
    }}));
    assert_opens(&named(account.config(), "Old.box"), "Old.box").await;
}
