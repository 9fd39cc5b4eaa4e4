//! Each change belongs to a step with a session and a cause, and the owner chooses among them.

use errand::backend::ExecRequest;
use errand::{CancellationToken, ErrorKind};
use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use serde_json::json;

use super::Project;
use crate::harness::{Sleeper, assert_has, finish, on, spine, text};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        spine(),
        a_session_undoes_only_its_own_calls,
        an_exec_is_undone,
        what_a_tool_wrote_is_certain_beside_a_dev_server,
    );
    on!(
        suite,
        &[Target::Local],
        calls_of_two_sessions_that_ran_at_once_are_not_guessed_apart,
        a_long_exec_gets_a_step_each_time_its_files_settle,
        each_step_has_its_session_and_cause_in_the_list_and_the_log,
        a_named_session_is_not_undone_from_another_project,
        a_run_is_reviewed_and_reverted_in_parts,
        a_row_of_commands_shares_its_start,
    );
    on!(suite, &[Target::Docker], stored_checkpoints_are_read_with_no_backend);
}

async fn a_session_undoes_only_its_own_calls(target: Target) {
    let project = Project::new(target).await;
    let (a, b) = (project.beside("a"), project.beside("b"));
    a.run("touch a1").await;
    a.run("touch a2").await;
    b.run("touch b1").await;
    project.raw("touch owners", b"").await;
    let undone = a.act("undo", "").await;
    assert_eq!(undone["changes"], json!({"deleted": ["a2"]}));
    assert_has(&undone["passed"][0], "(changes between calls): added owners");
    assert_has(&undone["passed"][1], "(terminal: touch b1, session b): added b1");
    assert_has(
        &a.act("undo", &text(&undone["passed"][1])[..12]).await["error"],
        "not this session's",
    );

    a.run("touch a3").await;
    assert_eq!(a.act("restore", "start").await["changes"], json!({"deleted": ["a1", "a3"]}));
    assert_eq!(project.said("ls").await, "b1\nowners\n");
    assert_eq!(project.beside("c").act("undo", "").await["error_kind"], "not_found");
    assert!(project.beside("b").undone().await.complete, "a name outlasts its errand");
    assert_eq!(project.said("ls").await, "owners\n");
}

async fn calls_of_two_sessions_that_ran_at_once_are_not_guessed_apart(target: Target) {
    let project = Project::new(target).await;
    let (a, b, sleeper, stop) =
        (project.beside("a"), project.beside("b"), Sleeper::new(), CancellationToken::new());
    b.run("touch earlier").await;
    let long = b.call("terminal", json!({"command": sleeper.to_string()})).cancel_on(&stop);
    tokio::join!(long.into_future(), async {
        sleeper.started(&project).await;
        a.run("touch whose").await;
        a.ok("write_file", json!({"path": "certain", "content": ""})).await;
        assert_eq!(a.act("undo", "").await["changes"], json!({"deleted": ["certain"]}));
        stop.cancel();
    });
    let refusal = b.act("undo", "").await;
    assert_has(&refusal["error"], "of the session a ran at once");
    assert_eq!(a.act("undo", "").await["error_kind"], "changed");
    let id =
        text(&refusal["error"]).trim_end_matches('.').rsplit(' ').next().expect("an id").to_owned();
    assert_eq!(a.act("undo", &id).await["changes"]["deleted"], json!(["whose"]));
    assert_eq!(project.said("ls").await, "earlier\n");
}

async fn an_exec_is_undone(target: Target) {
    let project = Project::new(target).await;
    project.raw("echo mine >mine.txt", b"").await;
    project.run("touch earlier").await;
    assert_eq!(project.cli(&["exec", "--", "rm", "mine.txt"]).await.0, 0);
    let (code, said, _) = project.cli(&["undo"]).await;
    assert!(code == 0 && said.starts_with("Undid `exec: rm mine.txt`: added mine.txt\n"), "{said}");
    assert_eq!(project.said("cat earlier mine.txt").await, "mine\n");
}

async fn a_long_exec_gets_a_step_each_time_its_files_settle(target: Target) {
    let project = Project::new(target).await;
    let script = "echo 1 >a; until [ -e b ]; do sleep .02; done; echo 2 >a";
    let process = project.exec(ExecRequest::new(["sh", "-c", script])).await.expect("it starts");
    let steps = async || {
        Vec::from_iter(
            project
                .checkpoints()
                .await
                .expect("a list")
                .into_iter()
                .filter(|it| it.cause.is_some()),
        )
    };
    eventually("the first write has a step", || async { steps().await.len() == 1 }).await;
    assert_has(&json!(project.undo().await.expect_err("it runs").to_string()), "is still running");
    project.raw("touch b", b"").await;
    process.control.wait().await;
    assert!(
        steps().await.iter().all(|it| it.cause.as_deref() == Some("exec"))
            && steps().await.len() == 2
    );
    assert_eq!(project.undone().await.changes.to_string(), "deleted a, b");
}

async fn what_a_tool_wrote_is_certain_beside_a_dev_server(target: Target) {
    let project = Project::new(target).await;
    let server = json!({"command": "while :; do echo x >>server.log; done", "background": true});
    project.ok("terminal", server).await;
    project
        .raw("mkdir real; ln -s real link; until [ -e server.log ]; do sleep .02; done", b"")
        .await;
    let written = project.ok("write_file", json!({"path": "link/new/a", "content": "1\n"})).await;
    assert_eq!(written["changes"], json!({"added": ["real/new/a"]}));
    let patched = project
        .ok("patch", json!({"path": "real/new/a", "old_string": "1", "new_string": "2"}))
        .await;
    assert_eq!(patched["changes"], json!({"modified": ["real/new/a"]}));
    for expected in ["modified real/new/a", "deleted real/new/a"] {
        assert_eq!(project.undone().await.changes.to_string(), expected);
    }
    assert!(project.holds("test -e server.log -a ! -e real/new").await);
    project.close().await.expect("it closes");
}

async fn each_step_has_its_session_and_cause_in_the_list_and_the_log(target: Target) {
    let log = scratch_dir("steps-log").join("log");
    let project = Project::with(target, &[("audit.path", json!(log))]).await;
    let (agent, other) =
        (project.beside("agent"), Project::with(target, &[("audit.path", json!(log))]).await);
    other.run("touch elsewhere").await;
    agent.run("touch by-call").await;
    project.raw("touch by-hand", b"").await;
    agent
        .as_itself()
        .write("by-owner", 0, Box::pin(tokio::io::empty()))
        .await
        .expect("it is written");
    agent
        .exec(ExecRequest::new(["touch", "by-exec"]))
        .await
        .expect("it starts")
        .control
        .wait()
        .await;
    let job = "until [ -e $PWD-go ]; do sleep .02; done; touch by-job";
    agent.ok("terminal", json!({"command": job, "background": true})).await;
    project.raw("touch $PWD-go; until [ -e by-job ]; do sleep .02; done", b"").await;
    agent.close().await.expect("it closes");

    let all = project.checkpoints().await.expect("a list");
    let told = all.iter().rev().map(|it| {
        format!("{} {}", it.cause.as_deref().unwrap_or(&it.label), it.changes.added.concat())
    });
    assert_eq!(
        Vec::from_iter(told),
        [
            "start ",
            "call by-call",
            "between calls by-hand",
            "owner by-owner",
            "exec by-exec",
            "job by-job"
        ]
    );
    assert!(all.iter().all(|it| it.session.as_deref() == Some("agent")));
    assert!(
        project.cli(&["checkpoint", "list"]).await.1.contains("  agent  after a background job\n")
    );
    for narrowing in [["--session", "agent"], ["--project", &project.dir]] {
        let shown = project.cli(&[&["log"], &narrowing[..]].concat()).await.1;
        let has = |piece: &str| {
            shown.lines().any(|line| line.contains(" agent ") && line.contains(piece))
        };
        assert!(
            has("(job) step")
                && has("(between calls) step")
                && has("added by-exec")
                && has("added by-owner"),
            "{shown}"
        );
        assert!(!shown.contains("elsewhere"), "{shown}");
    }
    assert!(project.cli(&["log"]).await.1.contains("elsewhere"));
}

async fn a_named_session_is_not_undone_from_another_project(target: Target) {
    let (mut project, other) = (Project::new(target).await, Project::new(target).await);
    project.place.entries.retain(|(name, _)| name != "terminal.cwd");
    let (name, runtime) = (errand::backend::random_hex(8), scratch_dir("steps"));
    let named = async |dir: &str, words: &[&str]| {
        let mut errand = project.errand();
        errand.current_dir(dir).env("XDG_RUNTIME_DIR", &runtime);
        finish(errand, words, "").await
    };
    named(&project.dir, &["--session", &name, "exec", "mkdir", "-p", "a", "b"]).await;
    let (code, _, complaint) = named(&other.dir, &["--session", &name, "undo"]).await;
    let is_there = project.holds("test -e a").await;
    let undone = named(&project.dir, &["--session", &name, "undo"]).await;
    named(&project.dir, &["session", "close", &name]).await;
    assert!(
        code == 2 && is_there && complaint.contains(&project.dir) && complaint.contains(&other.dir),
        "{complaint}"
    );
    assert_eq!(undone.0, 0, "{undone:?}");
}

async fn a_run_is_reviewed_and_reverted_in_parts(target: Target) {
    let project = Project::new(target).await;
    project.raw("mkdir src; seq 3 >src/a; seq 3 >b", b"").await;
    project.run("seq 2 5 >src/a").await;
    project.run("rm b").await;
    project.run("printf '\\0' >c; mkdir node_modules").await;
    let stat = "b | +0 -3\nc | 0 -> 1 bytes\nnode_modules/ | not held: a cache\nsrc/a | +2 -1\n4 changed, +2 -4\n";
    assert_eq!(project.cli(&["checkpoint", "diff", "--stat", "start"]).await.1, stat);
    assert_eq!(
        project.ok("checkpoint", json!({"action": "diff", "id": "start", "stat": true})).await["diff"],
        stat
    );
    let patch = project.cli(&["checkpoint", "diff", "start", "--", "./src"]).await.1;
    assert!(
        patch.starts_with("diff --git a/src/a") && patch.matches("diff --git").count() == 1,
        "{patch}"
    );
    let outside =
        project.diff_paths(Some("start"), None, &["../x"]).await.expect_err("it is outside");
    assert_eq!(outside.kind(), ErrorKind::Invalid);
    assert!(
        project
            .cli(&["checkpoint", "restore", "start", "--", "scr"])
            .await
            .2
            .contains("there is no scr")
    );

    let all = project.checkpoints().await.expect("a list");
    assert!(
        project
            .cli(&["undo", &all[1].id])
            .await
            .1
            .starts_with("Undid `terminal: rm b`: added b\nLeft alone: ")
    );
    assert!(project.cli(&["undo", &all[1].id]).await.2.contains("has been undone already"));
    assert!(project.cli(&["undo", "start"]).await.2.contains("ends no step"));
    assert!(
        project
            .cli(&["checkpoint", "restore", "start", "--", "src/a"])
            .await
            .1
            .starts_with("Restored: modified src/a\n")
    );
    let restored =
        project.ok("checkpoint", json!({"action": "restore", "id": "start", "path": "c"})).await;
    assert_eq!(restored["changes"], json!({"deleted": ["c"]}));
    assert_eq!(project.said("ls; cat src/a").await, "b\nnode_modules\nsrc\n1\n2\n3\n");
}

async fn a_row_of_commands_shares_its_start(target: Target) {
    let project = Project::new(target).await;
    project.raw("echo mine >mine.txt", b"").await;
    let edits = (0..25).map(|number| format!("echo {number} >a"));
    for command in ["rm mine.txt".to_owned()].into_iter().chain(edits) {
        project.cli(&["call", "terminal", &json!({"command": command}).to_string()]).await;
    }
    project.cli(&["exec", "true"]).await;
    assert!(
        project.cli(&["call", "checkpoint", r#"{"action": "undo"}"#]).await.1.contains("echo 24")
    );
    assert_eq!(project.cli(&["checkpoint", "restore", "start"]).await.0, 0);
    assert_eq!(project.said("cat *").await, "mine\n");
}

async fn stored_checkpoints_are_read_with_no_backend(target: Target) {
    let project = Project::new(target).await;
    let before = text(&project.run("echo 1 >a").await["checkpoint_before"]).to_owned();
    let (after, later) = (project.create().await, project.beside("later"));
    assert_eq!(later.checkpoints().await.expect("a list").len(), 3);
    assert!(later.diff(Some(&before), Some(&after)).await.expect("a diff").ends_with("+1\n"));
    let shown = project.cli(&["-vv", "checkpoint", "diff"]).await;
    assert!(shown.1.ends_with("+1\n") && shown.2.is_empty(), "{shown:?}");
    assert!(
        !project.cli(&["-vv", "checkpoint", "diff", &before]).await.2.is_empty(),
        "opening it would have been logged"
    );
}
