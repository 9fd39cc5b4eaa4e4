//! What a large file or tree costs in memory and in traffic.

use errand_fixtures::{Proxy, Sshd, SshdOptions, Suite, Target};
use serde_json::json;

use crate::harness::{Place, text};
use crate::served::Served;

/// 2 GiB in lines of 1 MiB, most of it holes so that it takes no disk, between short lines.
const LOG: &str = r#"python3 -c '
with open("log", "wb") as log:
    log.write(b"start\n" * 1000)
    for line in range(1, 2049):
        log.seek(line << 20)
        log.write(b"\n")
    log.write(b"last but one\nlast\n")
'"#;

/// 20 MB in 200 files, of which one has the word.
const TREE: &str =
    "mkdir tree; for n in $(seq 200); do seq 18000 >tree/$n; done; echo needle >>tree/77";

pub fn add(suite: &mut Suite) {
    suite.test("files::a_2_gb_log_is_paged_in_little_memory", || async {
        let place = Place::new(Target::Local).await;
        page(&place, &mut Served::start(place.errand()).await).await;
    });
    suite.test("files::a_patch_takes_a_small_multiple_of_its_file", patch_memory);
    let remote = [Target::Ssh, Target::SshBare];
    suite.on(&remote, "files::neither_a_log_nor_a_tree_crosses_the_wire", little_traffic);
}

async fn patch_memory() {
    let place = Place::new(Target::Local).await;
    let replace = |old: &str| json!({"path": "f", "old_string": old, "new_string": "done"});
    let both_ends = "*** Update File: f\n-first\n+1st\n@@\n-last word\n+done";
    for (line, arguments, end) in [
        ("", replace("last word"), "@@ -14999999,4 +14999999,4 @@\n \n \n \n-last word\n+done\n"),
        (
            "",
            json!({"mode": "patch", "patch": both_ends}),
            "+14999999,4 @@\n \n \n \n-last word\n+done\n",
        ),
        (" ", replace("  last word"), "+7499999,4 @@\n  \n  \n  \n-last word\n+done\n"),
    ] {
        let lines = format!("yes '{line}' | head -c 15000000");
        place.raw(&format!("{{ echo first; {lines}; echo last word; }} >f"), b"").await;
        let mut errand = Served::start(place.errand()).await;
        let before = errand.peak_mb();
        let result = errand.call("patch", arguments).await;
        assert!(text(&result["diff"]).ends_with(end), "{result}");
        let grown = errand.peak_mb() - before;
        assert!(grown < 6 * 15, "{grown} MB");
    }
    place.raw("rm f", b"").await;
}

async fn page(place: &Place, errand: &mut Served) {
    place.raw(LOG, b"").await;
    let end = errand.call("read_file", json!({"path": "log", "offset": 3049})).await;
    place.raw("rm log", b"").await;
    assert_eq!(end["content"], "3049|last but one\n3050|last", "{end}");
    assert_eq!([&end["total_lines"], &end["file_size"]], [3050, (2_u64 << 30) + 19]);
    assert!(errand.peak_mb() < 100, "{} MB", errand.peak_mb());
}

async fn little_traffic(target: Target) {
    let sshd = Sshd::start(SshdOptions::default()).await;
    let proxy = Proxy::start(sshd.port).await;
    let entries = [target.config().await, sshd.config_through(&proxy)].concat();
    let place = Place::built(entries, &[], |builder| builder).await;
    place.raw(TREE, b"").await;
    let mut errand = Served::start(place.errand()).await;
    errand.call("terminal", json!({"command": "true"})).await;

    let before = proxy.bytes();
    page(&place, &mut errand).await;
    let found = errand.call("search_files", json!({"pattern": r"need(le|ful)$"})).await;
    assert_eq!(
        found["matches"],
        json!([{"path": "./tree/77", "line": 18001, "content": "needle"}])
    );
    let traffic = proxy.bytes() - before;
    assert!((1..200_000).contains(&traffic), "{traffic} bytes");
}
