//! Checkpoints: what a call's result says, and the tool, the library and the commands.

mod faults;
mod fork;
mod git;
mod held;
mod parties;
mod property;
mod reverting;
mod steps;
mod store;

use std::ops::Deref;
use std::path::PathBuf;

use errand::backend::{quote, random_hex};
use errand::{Compact, ErrorKind, Restored, Session, ToolResult};
use errand_fixtures::{Config, Suite, Target, scratch_dir};
use serde_json::json;

use crate::harness::{Extra, Place, assert_has, config_of, on, spine, text};

const FINGERPRINT: &str = include_str!("checkpoints/fingerprint.py");
/// Makes git work the same for whoever runs the tests, and start nothing in the background.
const GIT: &str = "export GIT_CONFIG_GLOBAL=/dev/null GIT_AUTHOR_NAME=a GIT_COMMITTER_NAME=a \
    EMAIL=a@example.org GIT_ALLOW_PROTOCOL=file GIT_CONFIG_PARAMETERS=\"'maintenance.auto=false'\"";

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        spine(),
        a_result_names_what_a_tool_a_command_or_a_script_changed,
        the_owners_commands_work_after_the_agent_has_gone,
    );
    on!(
        suite,
        &[Target::Local],
        it_is_all_off_by_default,
        no_call_is_blamed_for_anothers_work,
        with_no_checkpoint_a_call_runs_and_an_all_or_nothing_script_does_not,
        a_shell_that_leaves_the_paths_is_told_once,
        a_model_gets_a_bounded_diff_without_credentials,
        several_paths_are_held,
        hermes_settings_are_accepted,
    );
    on!(suite, &[Target::DockerBare], a_bare_target_says_what_it_lacks);
    property::add(suite);
    reverting::add(suite);
    steps::add(suite);
    held::add(suite);
    git::add(suite);
    parties::add(suite);
    store::add(suite);
    fork::add(suite);
    faults::add(suite);
}

/// A place with checkpoints, in a store of its own.
struct Project {
    place: Place,
    store: PathBuf,
}

impl Deref for Project {
    type Target = Place;

    fn deref(&self) -> &Place {
        &self.place
    }
}

impl Project {
    async fn new(target: Target) -> Self {
        Self::with(target, &[]).await
    }

    async fn with(target: Target, extra: Extra<'_>) -> Self {
        Self::built(target.config().await, extra).await
    }

    async fn built(mut entries: Config, extra: Extra<'_>) -> Self {
        let state = scratch_dir(&format!("checkpoints/{}", random_hex(8)));
        // Singularity's own store stays where the other tests have it.
        entries
            .push(("terminal.scratch_dir".into(), json!(scratch_dir("state").join("singularity"))));
        entries.push(("terminal.sandbox_dir".into(), json!(state)));
        entries.push(("checkpoints.enabled".into(), json!(true)));
        Self {
            place: Place::built(entries, extra, |it| it).await,
            store: state.join("checkpoints"),
        }
    }

    /// Another session on the same files, which has not opened its backend yet.
    fn beside(&self, name: &str) -> Self {
        self.session_in(self.dir.clone(), name)
    }

    /// A session in a subdirectory.
    fn inside(&self, dir: &str) -> Self {
        self.session_in(format!("{}/{dir}", self.dir), dir)
    }

    fn session_in(&self, dir: String, name: &str) -> Self {
        let entries = [&self.entries[..], &[("terminal.cwd".into(), json!(dir))]].concat();
        let session = Session::builder(config_of(&entries)).name(name).build().expect("a session");
        Self { place: Place { session, dir, entries }, store: self.store.clone() }
    }

    async fn undone(&self) -> Restored {
        self.undo().await.expect("it is undone")
    }

    async fn run(&self, command: &str) -> ToolResult {
        let result = self.ok("terminal", json!({"command": command})).await;
        assert_eq!(result["exit_code"], 0, "{result}");
        result
    }

    async fn act(&self, action: &str, id: &str) -> ToolResult {
        self.call("checkpoint", json!({"action": action, "id": id})).await
    }

    async fn create(&self) -> String {
        text(&self.ok("checkpoint", json!({"action": "create"})).await["id"]).into()
    }

    async fn fingerprint(&self) -> String {
        self.said(&format!("python3 -c {}", quote(FINGERPRINT))).await
    }

    /// The output of a script that errand's checkpoints do not see run.
    async fn said(&self, script: &str) -> String {
        String::from_utf8(self.raw(script, b"").await).expect("text")
    }

    /// The exit code, the output and the complaints of the real binary.
    async fn cli(&self, words: &[&str]) -> (i32, String, String) {
        let output = self.errand().args(words).output().await.expect("errand runs");
        let [out, err] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).expect("text"));
        (output.status.code().expect("an exit code"), out, err)
    }
}

async fn it_is_all_off_by_default(target: Target) {
    let place = Place::new(target).await;
    let result = place.ok("write_file", json!({"path": "a", "content": "1"})).await;
    assert!(result["changes"].is_null(), "{result}");
    let schemas = json!(place.tools()).to_string();
    assert!(!schemas.contains("checkpoint") && !schemas.contains("rollback"), "{schemas}");
    let script = json!({"code": "open('ran', 'w')", "rollback_on_error": true});
    assert_has(&place.call("execute_code", script).await["error"], "set checkpoints.enabled");
    assert!(place.holds("! test -e ran").await);
    assert_eq!(place.undo().await.expect_err("it is off").kind(), ErrorKind::Config);
}

async fn a_result_names_what_a_tool_a_command_or_a_script_changed(target: Target) {
    let project = Project::new(target).await;
    let written = project.ok("write_file", json!({"path": "src/a.py", "content": "1\n"})).await;
    assert_eq!(written["changes"], json!({"added": ["src/a.py"]}));
    let moved = project.run("mv src/a.py b; mkdir empty").await;
    assert_eq!(moved["changes"], json!({"added": ["b", "empty/"], "deleted": ["src/a.py"]}));
    let line = format!(
        "[added b, empty/; deleted src/a.py; checkpoint_before: {}]",
        text(&moved["checkpoint_before"])
    );
    assert_eq!(Compact::of("terminal", &moved).text, format!("[no output]\n{line}"));

    let code = "from hermes_tools import *\nprint(write_file('c', '').get('changes'))\nopen('b', 'a').write('2')\n1/0";
    let script = project.call("execute_code", json!({"code": code})).await;
    assert_eq!(script["changes"], json!({"added": ["c"], "modified": ["b"]}), "{script}");
    assert!(text(&script["output"]).starts_with("None"));
    assert!(project.run("cat b; touch b").await["changes"].is_null());

    let many = project.run("rm c; for n in $(seq 100); do : >new$n; done").await;
    assert_eq!(
        (&many["changes"]["deleted"], &many["changes"]["more"]),
        (&json!(["c"]), &json!(81))
    );
    project.restore(text(&moved["checkpoint_before"])).await.expect("it restores");
    assert_eq!(project.said("find . | sort").await, ".\n./src\n./src/a.py\n");
}

async fn no_call_is_blamed_for_anothers_work(target: Target) {
    let project = Project::new(target).await;
    let (first, second) = tokio::join!(
        project.run("touch a; until [ -e b ]; do sleep .02; done"),
        project.run("touch b; until [ -e a ]; do sleep .02; done")
    );
    for result in [first, second] {
        assert_has(&result["changes"]["uncertain"], "another call ran meanwhile");
    }
    assert_eq!(project.run("touch c").await["changes"], json!({"added": ["c"]}));

    let job =
        json!({"command": "until [ -e go ]; do sleep .02; done; touch by-job", "background": true});
    let job = project.ok("terminal", job).await;
    let beside = project.run("touch go; until [ -e by-job ]; do sleep .02; done").await;
    assert_has(&beside["changes"]["uncertain"], "a background job");
    project.ok("process", json!({"action": "wait", "session_id": job["session_id"]})).await;

    project.raw("touch by-owner", b"").await;
    let later = project.run("touch d").await;
    assert_eq!(later["changes"]["added"], json!(["d"]));
    assert_has(&later["changes"]["uncertain"], "between calls");
}

async fn with_no_checkpoint_a_call_runs_and_an_all_or_nothing_script_does_not(target: Target) {
    let project = Project::with(target, &[("checkpoints.paths", json!(["a-file"]))]).await;
    project.raw("touch a-file", b"").await;
    let result = project.run("touch ran").await;
    assert_has(&result["notice"], "This call has no checkpoint");
    assert_has(&result["notice"], "correct checkpoints.paths");
    let script = json!({"code": "open('script', 'w')", "rollback_on_error": true});
    assert_has(&project.call("execute_code", script).await["error"], "did not run");
    assert!(project.holds("test -e ran -a ! -e script").await);
}

async fn a_shell_that_leaves_the_paths_is_told_once(target: Target) {
    let project = Project::new(target).await;
    project.run("cd /").await;
    assert_has(&project.run("true").await["notice"], ", and not /.");
    assert!(project.run("true").await["notice"].is_null());
}

async fn a_model_gets_a_bounded_diff_without_credentials(target: Target) {
    let project = Project::with(target, &[("tool_output.max_bytes", json!(2000))]).await;
    project
        .run(
            "echo hunter2 >.env; echo 1 >a; seq 300 >b; seq 300 >c; head -c 9000 /dev/urandom >bin",
        )
        .await;
    let diff = project.act("diff", "").await;
    for piece in [
        "# Not shown: .env (it may hold",
        "bin (binary)",
        "c (no room",
        "+++ b/a\n@@ -0,0 +1,1 @@\n+1\n",
    ] {
        assert_has(&diff["diff"], piece);
    }
    assert!(!diff.to_string().contains("hunter2"));
    let code =
        "from hermes_tools import *\nprint(checkpoint('diff', path='c')['diff'].count('+++'))";
    assert_eq!(project.py(code).await, "1\n");
    assert!(project.diff(None, None).await.expect("the owner's diff").contains("+hunter2"));
}

async fn several_paths_are_held(target: Target) {
    let project =
        Project::with(target, &[("checkpoints.paths", json!(["a", "b/c", "a/in"]))]).await;
    let result = project.run("mkdir -p a/in b/c; touch a/1 a/in/2 b/c/3 b/not").await;
    assert_eq!(result["changes"], json!({"added": ["a/1", "b/c/3", "a/in/2"]}));
    let (id, before) = (project.create().await, project.fingerprint().await);
    project.run("rm -r a b/c").await;
    project.restore(&id).await.expect("it restores");
    assert_eq!(project.fingerprint().await, before);
}

async fn hermes_settings_are_accepted(_: Target) {
    let file = scratch_dir("hermes-checkpoints").join("config.yaml");
    let all = "{enabled: true, max_snapshots: 20, max_total_size_mb: 500, max_file_size_mb: 10, \
               auto_prune: true, retention_days: 7, delete_orphans: true, min_interval_hours: 24}";
    for (section, is_on) in [(all, true), ("true", true), ("false", false)] {
        std::fs::write(&file, format!("checkpoints: {section}\n")).expect("a config");
        let session = errand::Session::new(errand::Config::load(&file).expect("it loads"))
            .expect("a session");
        assert_eq!(session.warnings(), [""; 0]);
        assert_eq!(session.tools().iter().any(|tool| tool.name == "checkpoint"), is_on);
    }
}

async fn a_bare_target_says_what_it_lacks(target: Target) {
    let project = Project::new(target).await;
    assert_has(
        &project.run("touch a").await["notice"],
        "no checkpoint: checkpoints need the resident layer",
    );
    assert_eq!(project.act("create", "").await["error_kind"], "unsupported");
}

async fn the_owners_commands_work_after_the_agent_has_gone(target: Target) {
    let project = Project::new(target).await;
    project.raw("echo 1 >a", b"").await;
    let id = text(&project.run("echo 2 >a").await["checkpoint_before"]).to_owned();
    project.run("printf '\\033[2J\\n' >b").await;
    project.close().await.expect("it closes");

    let (_, listed, _) = project.cli(&["checkpoint", "list"]).await;
    assert!(
        listed.contains("after terminal: echo 2 >a\n              modified a\n")
            && listed.contains(&id),
        "{listed}"
    );
    let (_, patch, _) = project.cli(&["checkpoint", "diff", &id]).await;
    assert!(patch.contains("-1\n+2\n") && patch.contains("+\x1b[2J\n"), "{patch}");
    let on_a_terminal = "import pty, sys; pty.spawn(sys.argv[1:])";
    let mut shown = crate::harness::errand_after(
        &format!("exec python3 -c '{on_a_terminal}' \"$0\" \"$@\""),
        &project.entries,
    );
    let shown = shown
        .args(["checkpoint", "diff"])
        .env_remove("NO_COLOR")
        .stdin(std::process::Stdio::null());
    let shown = String::from_utf8(shown.output().await.expect("it runs").stdout).expect("text");
    assert!(shown.contains("\x1b[32m+\\u{1b}[2J\x1b[0m"), "{shown:?}");

    assert!(project.cli(&["undo"]).await.1.contains("deleted b\nTo take that back: "));
    assert!(
        project.cli(&["checkpoint", "restore", &id]).await.1.starts_with("Restored: modified a\n")
    );
    assert_eq!(project.cli(&["exec", "sh", "-c", "cat *"]).await.1, "1\n");
    let (code, _, complaint) = project.cli(&["checkpoint", "restore", "../x"]).await;
    assert!(code == 1 && complaint.contains("there is no checkpoint `../x`"), "{complaint}");
}
