//! How sandboxes are shared, kept, stopped and removed.

use std::process::Stdio;

use errand_core::{ErrorKind, ExecRequest, Exit, Removal, random_hex};
use errand_fixtures::{Suite, eventually};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{AS_HOST, Site, assert_says, sh, tests};

const NAMESPACE: &str = "readlink /proc/self/ns/pid";

pub fn add(suite: &mut Suite) {
    tests!(suite:
        five_sessions_at_once_share_one_container,
        files_outlive_the_container_until_the_data_is_removed,
        a_throwaway_is_private_on_disk_and_leaves_nothing,
        a_throwaway_ends_when_errand_is_killed,
        a_container_stops_once_nothing_runs_in_it,
        new_settings_replace_an_idle_container_but_not_a_busy_one,
        a_destroyed_container_is_lost_and_the_next_open_works,
        data_in_a_newer_format_is_left_alone,
        a_sandbox_that_runs_on_another_host_is_refused,
    );
}

async fn destroy(site: &Site, removal: Removal) {
    let provider = site.provider();
    let sandboxes = provider.list().await.expect("a list");
    provider.destroy(&sandboxes[0], removal).await.expect("it is destroyed");
}

async fn five_sessions_at_once_share_one_container() {
    let site = Site::new().await;
    let openings: Vec<_> = (0..5)
        .map(|_| site.clone())
        .map(|site| tokio::spawn(async move { site.open().await }))
        .collect();
    let mut namespaces = Vec::new();
    for opening in openings {
        let backend = opening.await.expect("it opens");
        namespaces.push(sh(&*backend, &format!("echo x >>/usr/marks; {NAMESPACE}")).await);
        backend.close().await.expect("it closes");
    }
    namespaces.dedup();
    assert_eq!(namespaces.len(), 1);
    assert_eq!(sh(&*site.open().await, "wc -l </usr/marks").await, "5");
    let other = site.with("sandbox", "other").open().await;
    assert_says(sh(&*other, "cat /usr/marks").await, "No such file");
}

async fn files_outlive_the_container_until_the_data_is_removed() {
    let site = Site::new().await;
    let backend = site.open().await;
    sh(&*backend, "echo 1 >~/a; echo 2 >/workspace/b; echo 3 >/etc/c; echo 4 >/tmp/d").await;
    let listed = &site.provider().list().await.expect("a list")[0];
    assert_eq!((&*listed.name, listed.in_use, listed.has_data), ("default", true, true));
    backend.close().await.expect("it closes");
    let idle = || async { !site.provider().list().await.expect("a list")[0].in_use };
    eventually("it is idle", idle).await;

    destroy(&site, Removal::KeepData).await;
    assert_eq!(site.states().await, ["data only"]);
    let kept = sh(&*site.open().await, "cat ~/a /workspace/b /etc/c /tmp/d 2>/dev/null").await;
    assert_eq!(kept, "1\n2\n3");
    destroy(&site, Removal::WithData).await;
    assert!(site.is_empty());
    let gone = site.provider().destroy(listed, Removal::WithData).await.expect_err("it is gone");
    assert_eq!(gone.kind(), ErrorKind::NotFound);
}

async fn a_throwaway_is_private_on_disk_and_leaves_nothing() {
    let site = Site::new().await.with("container_persistent", false);
    let (one, two) = (site.open().await, site.open().await);
    // Apptainer's own throwaway overlay and /tmp hold 64 MiB.
    let fill = "head -c 70000000 /dev/zero | tee /tmp/big /opt/big | wc -c; mkdir -m 0 ~/shut";
    assert_eq!(sh(&*one, fill).await, "70000000");
    assert_says(sh(&*two, "ls /opt/big").await, "No such file");
    one.close().await.expect("it closes");
    two.close().await.expect("it closes");
    assert!(site.is_empty());
}

async fn a_throwaway_ends_when_errand_is_killed() {
    let site = Site::new().await.with("container_persistent", false);
    let mark = format!("mark-{}", random_hex(12));
    let runs = || {
        let processes = std::fs::read_dir("/proc").expect("/proc").flatten();
        let mut lines = processes.filter_map(|it| std::fs::read(it.path().join("cmdline")).ok());
        lines.any(|line| line.ends_with(format!("\0{mark}\0").as_bytes()))
    };
    let mut command = tokio::process::Command::new(std::env::current_exe().expect("this binary"));
    command.args([AS_HOST, &serde_json::to_string(&site.config).expect("JSON")]);
    command.arg(format!("setsid sh -c 'sleep 300; :' {mark} & echo up"));
    let mut host = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("a host");
    let mut lines = BufReader::new(host.stdout.take().expect("a pipe")).lines();
    assert_eq!(lines.next_line().await.expect("output").as_deref(), Some("up"));
    eventually("the leftover runs", || async { runs() }).await;
    host.kill().await.expect("the host dies");
    eventually("all is gone", || async { site.is_empty() && !runs() }).await;
}

async fn a_container_stops_once_nothing_runs_in_it() {
    let site = Site::new().await.with("lifetime_seconds", 1);
    let backend = site.open().await;
    sh(&*backend, "(sleep 5; echo done >~/late) &").await;
    backend.close().await.expect("it closes");
    eventually("it stops", || async { site.states().await == ["data only"] }).await;
    assert_eq!(sh(&*site.open().await, "cat ~/late").await, "done");
}

async fn new_settings_replace_an_idle_container_but_not_a_busy_one() {
    let site = Site::new().await;
    let changed = site.with("singularity_extra_args", vec!["--env", "NEW=yes"]);
    let backend = site.open().await;
    assert_says(changed.refusal().await, "in use with another image or other settings");
    assert_eq!(sh(&*backend, "echo kept | tee ~/file").await, "kept");
    backend.close().await.expect("it closes");
    assert_eq!(sh(&*changed.open().await, "echo $NEW $(cat ~/file)").await, "yes kept");
}

async fn a_destroyed_container_is_lost_and_the_next_open_works() {
    let site = Site::new().await;
    let backend = site.open().await;
    let process = backend.exec(ExecRequest::new(["sleep", "300"])).await.expect("it starts");
    destroy(&site, Removal::KeepData).await;
    assert_eq!(process.control.wait().await.exit, Exit::Lost);
    assert!(backend.is_lost());
    assert_eq!(sh(&*site.open().await, "echo back").await, "back");
}

/// Stops a sandbox, and changes a field of its manifest.
async fn stopped_with(field: &str, value: serde_json::Value) -> Site {
    let site = Site::new().await;
    site.open().await.close().await.expect("it closes");
    destroy(&site, Removal::KeepData).await;
    let path = site.dir.join("sandboxes/default/manifest.json");
    let text = std::fs::read(&path).expect("a manifest");
    let mut manifest: serde_json::Value = serde_json::from_slice(&text).expect("JSON");
    assert_eq!(manifest["format"], 1);
    manifest[field] = value;
    std::fs::write(path, manifest.to_string()).expect("our file");
    site
}

async fn data_in_a_newer_format_is_left_alone() {
    let site = stopped_with("format", 2.into()).await;
    assert_says(site.refusal().await, "from a newer errand");
    assert_eq!(site.states().await, ["unknown format"]);
    assert!(site.dir.join("sandboxes/default/overlay").exists());
}

async fn a_sandbox_that_runs_on_another_host_is_refused() {
    let site = stopped_with("host", "node17".into()).await;
    let alive = std::fs::File::open(site.dir.join("sandboxes/default/alive.lock")).expect("a lock");
    alive.lock().expect("it locks");
    assert_says(site.refusal().await, "running on node17");
    assert_eq!(site.states().await, ["running on node17"]);
    alive.unlock().expect("it unlocks");
    assert_eq!(sh(&*site.open().await, "echo here").await, "here");
}
