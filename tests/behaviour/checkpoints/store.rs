//! The store on the host: private, versioned, checked, shared and pruned.

use std::fs;
use std::path::{Path, PathBuf};

use errand::Session;
use errand_fixtures::{Suite, Target};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Project;
use crate::harness::{assert_has, config_of, on, text};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Local],
        it_is_private_and_holds_no_secret_variable,
        a_later_format_is_refused_and_left_alone,
        damage_is_found_and_never_restored,
        the_oldest_go_and_a_named_one_stays,
        an_old_restore_does_not_crowd_out_a_newer_checkpoint,
        it_keeps_to_its_size,
        no_other_project_pushes_out_a_start_or_a_named_one,
        old_steps_go_and_a_start_stays_for_a_week,
        several_errands_share_it,
        errands_own_files_are_never_wound_back,
        format_1_opens,
    );
}

fn object(store: &Path, content: &[u8]) -> PathBuf {
    let name = hex::encode(Sha256::digest(content));
    store.join("objects").join(&name[..2]).join(&name[2..])
}

async fn it_is_private_and_holds_no_secret_variable(target: Target) {
    let project = Project::new(target).await;
    project.run("export API_TOKEN=hunter2hunter2 PLAIN=seen-in-the-store; touch a").await;
    let store = project.store.display();
    assert_eq!(project.said(&format!("find {store} -perm /077")).await, "");
    assert!(
        project
            .holds(&format!("grep -rq seen-in {store}/objects && ! grep -rq hunter2 {store}"))
            .await
    );
    let write = json!({"path": format!("{store}/format"), "content": "2"});
    assert_eq!(project.call("write_file", write).await["error_kind"], "protected_path");
}

async fn a_later_format_is_refused_and_left_alone(target: Target) {
    let project = Project::new(target).await;
    project.create().await;
    fs::write(project.store.join("format"), "3\n").expect("a later format");
    let listing = format!("find {} -type f | sort", project.store.display());
    let before = project.said(&listing).await;
    assert_has(&project.run("touch a").await["notice"], "have format 3");
    assert_has(&project.act("list", "").await["error"], "upgrade errand");
    assert_eq!(project.said(&listing).await, before);
}

async fn damage_is_found_and_never_restored(target: Target) {
    let project = Project::new(target).await;
    project.raw("echo one >a; echo two >b", b"").await;
    let id = project.create().await;
    project.run("echo new >a; echo other >b; sleep .1").await;
    fs::write(object(&project.store, b"one\n"), "bad\n").expect("damage");
    fs::write(object(&project.store, b"other\n"), "wrong\n").expect("damage");
    assert_has(&project.act("restore", &id).await["error"], "a (its stored copy is damaged)");
    assert_eq!(project.said("cat a b").await, "new\ntwo\n");
    project.undo().await.expect("what the restore replaced was stored again first");
    assert_eq!(project.said("cat a b").await, "new\nother\n");

    project
        .raw(
            &format!(
                "cd {}/histories/*; sed /{id}/s/label/libel/ journal >new; mv new journal",
                project.store.display()
            ),
            b"",
        )
        .await;
    assert_has(&project.act("list", "").await["notice"], "was damaged");
}

async fn the_oldest_go_and_a_named_one_stays(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_snapshots", json!(4))]).await;
    let named = project.create().await;
    for number in 0..12 {
        project.run(&format!("head -c 1000000 /dev/urandom >a; : {number}")).await;
    }
    let all = project.checkpoints().await.expect("a list");
    assert_eq!((all.len(), &all[4].id, &*all[5].label), (6, &named, "start"));
    assert!(all[0].label.ends_with(": 11") && all[3].label.ends_with(": 8"), "{all:?}");
    // Each of the four steps holds its megabyte, and the oldest the one before it too.
    assert!(megabytes(&project).await < 8.0);
}

async fn an_old_restore_does_not_crowd_out_a_newer_checkpoint(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_snapshots", json!(3))]).await;
    let before = async |command| text(&project.run(command).await["checkpoint_before"]).to_owned();
    let oldest = before("touch a").await;
    project.restore(&oldest).await.expect("it restores");
    project.undo().await.expect("it is reversed");
    project.restore(&oldest).await.expect("what was just restored is kept");
    let newer = before("touch b").await;
    project.undo().await.expect("it is undone");
    project.restore(&newer).await.expect("the oldest went first");
}

async fn megabytes(project: &Project) -> f64 {
    let bytes = project
        .said(&format!("find {} -type f -exec cat {{}} + | wc -c", project.store.display()))
        .await;
    bytes.trim().parse::<f64>().expect("a number") / 1_048_576.0
}

async fn it_keeps_to_its_size(target: Target) {
    let project = Project::with(target, &[("checkpoints.max_total_size_mb", json!(4))]).await;
    project.raw("head -c 500000 /dev/urandom >same", b"").await;
    for _ in 0..8 {
        project.run("head -c 1000000 /dev/urandom >a").await;
        assert!(megabytes(&project).await <= 4.0);
    }
    let all = project.checkpoints().await.expect("a list");
    // Two steps hold three versions, and a fourth would not fit.
    assert_eq!(all.iter().filter(|it| !it.changes.is_empty()).count(), 2, "{all:?}");
    let large = project.run("head -c 3000000 /dev/urandom >a").await;
    project.restore(text(&large["checkpoint_before"])).await.expect("the way back is kept");
    let all = project.checkpoints().await.expect("a list");
    project.raw("rm a same", b"").await;
    project.restore(&all[0].id).await.expect("what is listed is whole");
    assert_eq!(project.said("cat a same | wc -c").await.trim(), "1500000");
}

async fn no_other_project_pushes_out_a_start_or_a_named_one(target: Target) {
    let outer = Project::with(target, &[("checkpoints.max_total_size_mb", json!(5))]).await;
    outer.raw("mkdir ours theirs; head -c 1000000 /dev/urandom >ours/a; head -c 4900000 /dev/urandom >theirs/a", b"").await;
    let (ours, theirs) = (outer.inside("ours"), outer.inside("theirs"));
    let start = ours.fingerprint().await;
    ours.run("head -c 1000000 /dev/urandom >a").await;
    let (named, id) =
        (ours.fingerprint().await, ours.checkpoint("mine").await.expect("a checkpoint").id);
    ours.run("head -c 1000000 /dev/urandom >b").await;
    ours.close().await.expect("it closes");
    theirs.run("true").await;
    for _ in 0..3 {
        theirs.run("head -c 4900000 /dev/urandom >a").await;
        theirs.create().await;
    }
    let ours = outer.inside("ours");
    assert_eq!(ours.checkpoints().await.expect("a list").len(), 2, "the steps were pruned");
    let by_the_model = ours.act("restore", "start").await;
    assert_has(&by_the_model["kept"][0], "steps that have been pruned");
    for (id, wanted) in [("start", start), (&id, named)] {
        assert!(ours.restore(id).await.expect("it has stayed").complete);
        assert_eq!(ours.fingerprint().await, wanted);
    }
    assert_eq!(ours.cli(&["checkpoint", "rm", &id]).await.0, 0);
    assert_has(&ours.act("restore", &id).await["error"], "there is no checkpoint");
}

async fn old_steps_go_and_a_start_stays_for_a_week(target: Target) {
    let project = Project::with(target, &[("checkpoints.retention_days", json!(1e-9))]).await;
    let (old, store) = (project.beside("old"), project.store.display());
    old.run("touch a").await;
    old.checkpoint("mine").await.expect("a checkpoint");
    old.close().await.expect("it closes");
    for (days, labels) in [(6, "start, mine, start"), (8, "mine, start")] {
        let age = format!(
            "import os, sys, time\nfor it in sys.argv[1:]: os.utime(it, (time.time() - {days} * 86400,) * 2)"
        );
        project
            .raw(&format!("python3 -c '{age}' {store}/size {store}/histories/*/runs/*"), b"")
            .await;
        project.run(&format!("touch {days}")).await;
        let all = project.checkpoints().await.expect("a list");
        assert!(all.iter().all(|it| it.label != "after terminal: touch a"), "{all:?}");
        assert_eq!(
            Vec::from_iter(all.iter().rev().filter(|it| it.cause.is_none()).map(|it| &*it.label))
                .join(", "),
            labels
        );
    }
}

/// Each sweeps often, while the others add and read.
async fn several_errands_share_it(target: Target) {
    let project = &Project::with(target, &[("checkpoints.max_snapshots", json!(3))]).await;
    let work = async |name: &str| {
        project.raw(&format!("mkdir {name}; seq 1000 >{name}/common"), b"").await;
        let (cwd, command) = (
            format!("--set=terminal.cwd={}/{name}", project.dir),
            "head -c 700000 /dev/urandom >a; rm common",
        );
        for _ in 0..5 {
            let (code, result, _) = project
                .cli(&[&cwd, "call", "terminal", &json!({"command": command}).to_string()])
                .await;
            assert!(code == 0 && result.contains(r#""deleted":["common"]"#), "{result}");
            let (code, _, complaint) = project.cli(&[&cwd, "undo"]).await;
            assert_eq!(code, 0, "{complaint}");
            assert_eq!(project.said(&format!("cat {name}/* | wc -l")).await.trim(), "1000");
        }
    };
    tokio::join!(work("one"), work("two"), work("three"));
}

async fn errands_own_files_are_never_wound_back(target: Target) {
    let project = Project::new(target).await;
    let config =
        config_of(&project.entries).set("terminal.sandbox_dir", format!("{}/state", project.dir));
    let session =
        Session::new(config.set("audit.path", format!("{}/log", project.dir))).expect("a session");
    let id = session.checkpoint("").await.expect("a checkpoint").id;
    assert_eq!(
        session.call("terminal", json!({"command": "touch a"})).await["changes"],
        json!({"added": ["a"]})
    );
    assert_eq!(session.restore(&id).await.expect("it restores").changes.to_string(), "deleted a");
    assert_eq!(project.said("wc -l <log").await.trim(), "4");
    assert_eq!(session.checkpoints().await.expect("a list").len(), 4);
}

/// The store is laid out here by other means, so that a change to errand cannot change both sides.
async fn format_1_opens(target: Target) {
    let project = Project::new(target).await;
    let write = |path: PathBuf, content: &[u8]| {
        fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| fs::write(path, content))
            .expect("a file");
        Sha256::digest(content).to_vec()
    };
    let put = |content: &[u8]| write(object(&project.store, content), content);
    let (file, link, ignored) = (
        [b"\x01a\x00\xed\x03\x03", &put(b"hi\n")[..]].concat(),
        b"\x01b\x02\x01a",
        b"\x01c\x03\x00",
    );
    let root = put(&[b"\x03", &file[..], link, ignored].concat());
    let tree = hex::encode(put(&[b"\x01\x01\x00\x01\xed\x03", &root[..]].concat()));
    let empty = hex::encode(put(&[b"\x01\x01\x00\x01\xed\x03", &put(b"\x00")[..]].concat()));
    let dir = fs::canonicalize(&project.dir).expect("a real path");
    let call = json!({"label": "old", "before": empty, "previous": ["000000000000", 0], "restores": null, "undoes": null, "is_inner": false});
    let record = json!({
        "id": "0123456789ab", "number": 1, "time": 1_700_000_000_000u64, "label": "after old",
        "is_named": false, "driver": "local", "paths": [dir], "tree": tree, "shell": hex::encode(put(&[0; 7])),
        "left_out": [], "call": call, "changes": {"added": ["a", "b"]}, "is_cut": false,
    })
    .to_string();
    let key = json!(["local", "", null, [], [dir.as_os_str().as_encoded_bytes()]]).to_string();
    let history = format!("histories/{}-shared", hex::encode(&Sha256::digest(key)[..8]));
    let sealed = format!("{}\n{record}", hex::encode(Sha256::digest(&record)));
    write(
        project.store.join(history).join("000000000001-0123456789ab.checkpoint"),
        sealed.as_bytes(),
    );
    write(project.store.join("format"), b"1\n");

    let listed = project.act("list", "").await;
    assert_eq!(listed["checkpoints"][0]["time"], "2023-11-14T22:13:20Z", "{listed}");
    assert!(project.diff(None, None).await.expect("a diff").contains("new file mode 100755"));
    let restored = project.restore("0123456789ab").await.expect("it restores");
    assert_eq!(restored.kept, ["c (gone, and no checkpoint holds it: an ignored directory)"]);
    assert_eq!(project.said("test -x a && test -L b && cat b").await, "hi\n");
    assert_eq!(fs::read(project.store.join("format")).expect("its format"), b"2\n");
    let all = project.checkpoints().await.expect("a list");
    assert!(all.iter().any(|it| it.id == "0123456789ab"), "its age counts from the migration");
}
