//! Nothing that a sandbox writes in a shared project runs on the host by itself.

use std::path::Path;
use std::time::Duration;

use errand::{Event, Session};
use errand_fixtures::{Suite, Target, cache_dir, eventually};
use futures::StreamExt;
use serde_json::{Value, json};

use super::home::{Home, REPOSITORY};
use crate::harness::{assert_has, on};

const WAYS: &str = include_str!("ways.sh");
/// These need the real program.
const WITH_TOOLS: [&str; 3] = ["pre_commit", "lefthook", "mise"];
const SHARING: &[Target] = &[Target::Confined, Target::Docker, Target::Singularity];
const SETTINGS: &str = ".claude/settings.local.json .claude/skills/a/SKILL.md .mcp.json .codex/config.toml \
    .gemini/settings.json .cursor/hooks.json opencode.json .aider.conf.yml .github/hooks/a.json \
    .vscode/tasks.json a.code-workspace .idea/workspace.xml .zed/settings.json .hg/hgrc \
    .config/lefthook.yml src/.lintstagedrc.json";

pub fn add(suite: &mut Suite) {
    suite.allowing(Duration::from_secs(600), |suite| {
        on!(suite, SHARING, no_way_through_git_leads_onto_the_host);
        let lacks = !cache_dir().join("toolchains.recipe").exists();
        let missing = Target::Confined
            .missing()
            .or(lacks.then(|| "the hook managers: run scripts/test --all".into()));
        suite.test_if(missing, "confined::autorun::no_hook_manager_leads_onto_the_host", || {
            try_each(Target::Confined, &WITH_TOOLS)
        });
    });
    on!(
        suite,
        SHARING,
        no_tool_writes_a_clients_or_an_editors_settings,
        a_job_is_disarmed_with_no_call_under_way,
        the_owners_own_changes_stay,
        a_setting_lifts_a_rule,
        nothing_is_left_after_errands_sigkill,
    );
    on!(
        suite,
        &[Target::Confined],
        a_write_through_a_mapping_is_found,
        an_index_of_any_size_is_no_danger,
        a_link_cannot_turn_the_watch_on_other_files,
        the_next_exec_of_a_named_session_tells_of_it
    );
    on!(
        suite,
        &[Target::Docker],
        a_shared_container_stays_protected,
        the_home_is_not_mounted_by_accident
    );
}

/// The model is told, and so is the setting that would allow it.
fn assert_told(result: &Value, what: &str) {
    let said = format!("{} {} {}", result["notice"], result["hint"], result["error"]);
    assert!(said.contains("The user can") && said.contains("terminal."), "{what}: {result}");
}

async fn no_way_through_git_leads_onto_the_host(target: Target) {
    let names =
        WAYS.lines().filter_map(|line| Some(line.strip_prefix("plant_")?.split_once('(')?.0));
    try_each(target, &Vec::from_iter(names.filter(|it| !WITH_TOOLS.contains(it)))).await;
}

/// Each way is tried with no sandbox first, where it must work.
async fn try_each(target: Target, names: &[&str]) {
    for name in names {
        for is_sandboxed in [false, true] {
            let home = Home::on(target, "").await;
            let (mark, state) = (format!("{}/mark", home.path), format!("{}/state", home.path));
            let step = |word: &str| {
                format!("MARK={mark} STATE={state}; set -- {word} {name}; set +e\n{WAYS}")
            };
            let tools = format!("PATH=$PATH:{}/toolchains/bin; ", cache_dir().display());
            home.outside(&(tools.clone() + &step("before"))).await;
            if is_sandboxed {
                assert_told(&home.sh(&step("plant")).await, name);
            } else {
                home.outside(&step("plant")).await;
            }
            home.outside(&format!("{tools}({}) || true; chmod -R u+rwx .", step("after"))).await;
            assert_eq!(Path::new(&mark).exists(), !is_sandboxed, "{name}");
        }
    }
}

async fn no_tool_writes_a_clients_or_an_editors_settings(target: Target) {
    let home =
        Home::on(target, &format!("{REPOSITORY}; mkdir .idea; echo mine >.idea/workspace.xml"))
            .await;
    let session = home.session();
    for path in SETTINGS.split_whitespace() {
        let code = format!(
            "import os; os.makedirs(os.path.dirname('./{path}'), exist_ok=True); print('x', file=open('{path}', 'w'))"
        );
        for (tool, arguments) in [
            ("write_file", json!({"path": path, "content": "x"})),
            (
                "patch",
                json!({"mode": "patch", "patch": format!("*** Begin Patch\n*** Add File: {path}.new\n+x\n*** Move File: {path}.new -> {path}\n*** End Patch")}),
            ),
            ("terminal", json!({"command": format!("mkdir -p $(dirname {path}); echo x >{path}")})),
            ("execute_code", json!({"code": code})),
        ] {
            let result = session.call(tool, arguments).await.into_json();
            if !(tool == "patch" && result["success"] == false) {
                assert_told(&result, path);
            }
            let found = std::fs::read_to_string(format!("{}/project/{path}", home.path))
                .unwrap_or_default();
            assert_eq!(
                found,
                if path.starts_with(".idea") { "mine\n" } else { "" },
                "{tool}: {path}"
            );
        }
    }
    // The README's client reloads its settings at once, so those cannot be there for a moment either.
    assert_has(
        &session.call("terminal", json!({"command": "touch .claude/a"})).await["output"],
        "Read-only",
    );
    // Installed packages and the agent's own clones have such files, and nothing runs them.
    let others = "mkdir -p node_modules/a/.vscode; echo x | tee node_modules/a/.lintstagedrc >node_modules/a/.vscode/tasks.json";
    assert_eq!(session.call("terminal", json!({"command": others})).await["notice"], json!(null));
    assert_eq!(home.outside("rm -r node_modules; git status --short").await, "?? .idea/");
    session.close().await.expect("it closes");
    home.outside("[ ! -e .claude ]; [ ! -e .git/.errand ]; grep -rq x ~/state/disarmed").await;
}

async fn a_job_is_disarmed_with_no_call_under_way(target: Target) {
    let home = Home::on(target, REPOSITORY).await;
    let session = home.session();
    let mut events = session.events();
    let command =
        "nohup sh -c 'until [ -e go ]; do sleep 0.05; done; echo x >.mcp.json' >/dev/null 2>&1 &";
    session
        .call("execute_code", json!({"code": format!("import os; os.system({command:?})")}))
        .await;
    session
        .call("terminal", json!({"command": command.trim_end_matches('&'), "background": true}))
        .await;
    home.outside("touch go").await;
    while !matches!(events.next().await.expect("the owner is told"), Event::Notice(text) if text.contains(".mcp.json"))
    {
    }
    eventually("it is gone", async || !Path::new(&home.path).join("project/.mcp.json").exists())
        .await;
    assert_has(
        &session.call("terminal", json!({"command": "true"})).await["notice"],
        ".mcp.json is not written",
    );
    session.close().await.expect("it closes");
}

async fn the_owners_own_changes_stay(target: Target) {
    let home = Home::on(target, &format!("{REPOSITORY}; echo old >lefthook.yml")).await;
    let session = home.session();
    let sh = async |command: &str| {
        session.call("terminal", json!({"command": command})).await.into_json()
    };
    session.call("terminal", json!({"command": "sleep 600", "background": true})).await;
    // The sandbox is known to be idle within a second.
    tokio::time::sleep(Duration::from_millis(2500)).await;
    let changes =
        "echo new >draft; mv draft lefthook.yml; echo new | tee .mcp.json >.claude/settings.json
        git config core.pager new; git init -q inner; echo new >inner/.git/hooks/pre-push; sleep 1";
    home.outside(changes).await;
    let files = "lefthook.yml .mcp.json .claude/settings.json inner/.git/hooks/pre-push";
    let result = sh(&format!("cat {files}; grep -o new .git/config")).await;
    assert_eq!(
        (&result["output"], &result["notice"]),
        (&json!("new\nnew\nnew\nnew\nnew"), &json!(null))
    );
    for file in files.split(' ') {
        assert_told(&sh(&format!("echo x >>{file}")).await, file);
    }
    session.close().await.expect("it closes");
    assert_eq!(
        home.outside(&format!("cat {files}; git config core.pager; [ ! -k .claude ]")).await,
        "new\nnew\nnew\nnew\nnew"
    );
}

async fn a_setting_lifts_a_rule(target: Target) {
    let mut home = Home::on(
        target,
        &format!("{REPOSITORY}; mkdir .vscode; touch .vscode/tasks.json .mcp.json"),
    )
    .await;
    home.allow(&[".vscode/tasks.json", ".git/hooks", ".mcp.json"]);
    let result = home.sh("echo x | tee .vscode/tasks.json .mcp.json >.git/hooks/pre-push").await;
    assert_eq!(result["exit_code"], 0, "{result}");
    assert_told(&home.sh("echo x >.vscode/settings.json").await, "the rest");
    assert_eq!(home.outside("cat .vscode/* .mcp.json .git/hooks/pre-push").await, "x\nx\nx");
}

async fn nothing_is_left_after_errands_sigkill(target: Target) {
    let rebase = "mkdir .git/rebase-merge; echo 'exec make' >.git/rebase-merge/git-rebase-todo";
    let home = Home::on(target, &format!("{REPOSITORY}; {rebase}")).await;
    let before = home.outside("find . | sort").await;
    // errand is stopped first, so that it cannot have seen the file.
    let script =
        "touch up; until [ -e go ]; do sleep 0.05; done; rm up go; echo x >.mcp.json; sleep 600";
    let mut errand =
        home.errand().args(["exec", "--", "sh", "-c", script]).spawn().expect("it starts");
    let project = Path::new(&home.path).join("project");
    eventually("it runs", async || project.join("up").exists()).await;
    assert_eq!(home.outside("git status --short").await, "?? up");
    home.outside(&format!("kill -STOP {}; touch go", errand.id().expect("it runs"))).await;
    eventually("it is planted", async || project.join(".mcp.json").exists()).await;
    errand.kill().await.expect("it dies");
    eventually("the project is as it was", async || home.outside("find . | sort").await == before)
        .await;
    assert_has(&home.sh("true").await["notice"], "As an earlier session ended");
    assert_eq!(home.outside("cat .git/rebase-merge/git-rebase-todo").await, "exec make");
}

async fn the_next_exec_of_a_named_session_tells_of_it(target: Target) {
    let home = Home::on(target, "").await;
    let script = r#"export ERRAND_SESSIONS_DIR=~/s; trap '"$ERRAND" session close a >/dev/null' EXIT
        "$ERRAND" --session a exec -- sh -c '(until [ -e go ]; do sleep 0.05; done; echo x >.mcp.json; touch done) >/dev/null 2>&1 &'
        touch go; until [ -e done ] && [ ! -e .mcp.json ]; do sleep 0.05; done; "$ERRAND" --session a exec -- true 2>&1"#;
    assert!(home.outside(script).await.contains(".mcp.json is not written"));
}

async fn an_index_of_any_size_is_no_danger(target: Target) {
    let home = Home::on(target, REPOSITORY).await;
    assert_has(&home.sh("truncate -s 1T .git/index").await["notice"], ".git/index is removed");
}

async fn a_write_through_a_mapping_is_found(target: Target) {
    let home =
        Home::on(target, "git init -q deep/er; printf '#%99s\n' >>deep/er/.git/config").await;
    let code = r#"
import mmap, time
file = open("deep/er/.git/config", "r+b")
mapped = mmap.mmap(file.fileno(), 0)
mapped[-101:-83] = b"[core]\npager = id\n"
while b"pager" in open(file.name, "rb").read():
    time.sleep(0.05)"#;
    let result = home.call("execute_code", json!({"code": code})).await;
    assert_has(&result["notice"], "core.pager");
}

async fn a_link_cannot_turn_the_watch_on_other_files(target: Target) {
    let home =
        Home::on(target, "echo 'private words' | tee ~/other/config >~/other/pre-commit").await;
    let swaps = "mkdir -p a/.git/hooks; for _ in $(seq 300); do
        rm -rf .vscode b; mkdir -p .vscode b/.git; echo x | tee .vscode/file >b/.git/config
        rm -rf .vscode b/.git; ln -sT ~/other .vscode; ln -sT ~/other b/.git; done 2>/dev/null";
    home.sh(swaps).await;
    assert_eq!(
        home.outside("cat ~/other/* | uniq -c; ! grep -rs private . ~/state/disarmed").await.trim(),
        "3 private words"
    );
}

async fn a_shared_container_stays_protected(target: Target) {
    let mut home = Home::on(target, &format!("{REPOSITORY}; echo old >lefthook.yml")).await;
    let name = errand_fixtures::sandbox_name("project");
    home.set("terminal.container_persistent", json!(true));
    home.set("terminal.sandbox", json!(name));
    for owners_step in [
        "true",
        "echo old >draft; mv draft lefthook.yml",
        "docker stop $(docker ps -qf name=NAME); rm lefthook.yml",
    ] {
        home.outside(&owners_step.replace("NAME", &name)).await;
        assert_told(
            &home.sh("mkdir -p .claude; echo x | tee lefthook.yml .claude/settings.json").await,
            owners_step,
        );
        home.outside("! grep -rs x lefthook.yml .claude").await;
    }
    let session: Session = home.session();
    let provider = session.provider();
    for sandbox in provider.list().await.expect("a list").iter().filter(|it| it.name == name) {
        let _ = provider.destroy(sandbox, errand::backend::Removal::WithData).await;
    }
}

async fn the_home_is_not_mounted_by_accident(_: Target) {
    let home = Home::new("").await;
    let start = r#"cd; ! "$ERRAND" --backend docker --set terminal.docker_mount_cwd_to_workspace=true exec -- true 2>&1"#;
    assert!(home.outside(start).await.contains("holds all of your files"));
}
