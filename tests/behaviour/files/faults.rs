//! Full disks, read-only filesystems and mount points.

use std::process::Command;

use errand_fixtures::{Suite, Target, scratch_dir};
use serde_json::json;

use super::{refused, run};
use crate::harness::{Place, config_file, text};

const CONTAINERS: &[Target] =
    &[Target::Docker, Target::DockerBare, Target::BusyboxBare, Target::Kubernetes];

pub fn add(suite: &mut Suite) {
    suite.on(CONTAINERS, "files::a_full_disk_leaves_the_old_content", full_disk);
    suite.on(CONTAINERS, "files::a_read_only_root_names_its_setting", read_only_root);
    let can_mount = Command::new("unshare").args(["-rm", "true"]).output();
    let missing = (!can_mount.is_ok_and(|output| output.status.success()))
        .then(|| "mounts: `unshare -rm` does not work".to_owned());
    suite.test_if(missing, "files::a_full_disk_and_a_mount_point::local", local_mounts);
}

/// The container is this test's own, so its `/dev/shm` may be filled.
async fn full_disk(target: Target) {
    let place = &Place::with(target, &[("terminal.container_persistent", json!(false))]).await;
    run(place, concat!("cd /dev/shm\n", include_str!("fill.sh"))).await;
    // The last fits once, beside the file, but not again in it.
    for (name, kib) in [("plain", 300), ("new/f", 300), ("linked", 60)] {
        let arguments =
            json!({"path": format!("/dev/shm/{name}"), "content": "x".repeat(kib << 10)});
        refused(place, "write_file", arguments, "no_space", "Nothing was changed").await;
    }
    let after = run(place, "cd /dev/shm; ls -A | xargs; cat plain linked hard").await;
    assert_eq!(after, "filler hard linked plain\nold\nold\nold\n");
    place.close().await.expect("it closes");
}

async fn read_only_root(target: Target) {
    let place = &Place::with(target, &[("terminal.container_persistent", json!(false))]).await;
    let driver = if target == Target::Kubernetes { "kubernetes" } else { "docker" };
    let key = format!("{driver}_read_only_root");
    for path in ["/new", "/bin/new/f", "/etc/passwd"] {
        let arguments = json!({"path": path, "content": "x"});
        refused(place, "write_file", arguments, "read_only", &key).await;
    }
    let result = place.call("terminal", json!({"command": "touch /new"})).await;
    assert!(text(&result["hint"]).contains(&format!("{key}: false")), "{result}");
    place.close().await.expect("it closes");
}

async fn local_mounts() {
    let mut command = tokio::process::Command::new("unshare");
    command.args(["-rm", "sh", "-c", include_str!("mounts.sh"), "sh"]);
    command.args([env!("CARGO_BIN_EXE_errand"), include_str!("fill.sh")]);
    command.env("ERRAND_CONFIG", config_file(&Target::Local.config().await));
    let output = command.current_dir(scratch_dir("mounts")).output().await.expect("unshare runs");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
    let (results, after) = said.split_once("--\n").expect("both parts");
    let kind =
        |line| serde_json::from_str::<serde_json::Value>(line).expect("JSON")["error_kind"].clone();
    let kinds: Vec<_> = results.lines().map(kind).collect();
    assert_eq!(kinds[..3].iter().map(text).collect::<Vec<_>>(), ["no_space"; 3]);
    assert!(kinds[3].is_null(), "{results}");
    assert_eq!(after, "filler hard linked plain\nold\nold\nold\nxxx");
}
