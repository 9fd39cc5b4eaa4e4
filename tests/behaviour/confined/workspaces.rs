//! Copies of a project, and `errand wrap`. Most of the tests are the functions of `workspaces.sh`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use errand::backend::{ExecRequest, Exit, quote};
use errand::{ApplyOptions, ErrorKind};
use errand_fixtures::{
    Suite, Target, cache_dir, is_whole_matrix, left_to_the_full_run, sandbox_name,
};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;

use super::everyday::as_a_plain_user;
use super::home::{Home, REPOSITORY};
use crate::harness::{EVERY_DRIVER, config_file, dial, on};

const TESTS: &str = include_str!("workspaces.sh");

pub fn add(suite: &mut Suite) {
    const USUAL: &[Target] = &[Target::Confined, Target::Docker, Target::Ssh];
    for name in TESTS.lines().filter_map(|line| line.strip_suffix("() {")) {
        let targets = match name.split('_').next() {
            Some("every") if is_whole_matrix() => &EVERY_DRIVER[1..],
            Some("every") => USUAL,
            Some("sessions") => EVERY_DRIVER,
            Some("both") => &USUAL[..2],
            Some("confined") => &USUAL[..1],
            Some("docker") => &USUAL[1..2],
            Some("ssh") => &USUAL[2..],
            _ => panic!("{name} does not say which backends it is for"),
        };
        suite.on(targets, &format!("confined::workspaces::{name}"), move |target| {
            run(target, name.into())
        });
    }
    on!(suite, USUAL, the_terminal_is_as_if_the_program_ran_directly);
    on!(suite, &[Target::Local], an_apply_equals_gits_merge_where_both_succeed);
    let is_ready =
        cache_dir().join("agents.recipe").exists() && rustix::process::geteuid().is_root();
    let unready = (!is_ready).then(|| "the real agents need root, and scripts/test --all".into());
    let missing = left_to_the_full_run().or(Target::Confined.missing()).or(unready);
    suite.allowing(Duration::from_secs(300), |suite| {
        for agent in ["claude", "codex"] {
            let name = format!("confined::workspaces::the_real_{agent}_edits_builds_and_commits");
            suite.test_if(missing.clone(), &name, move || async move {
                let venv = cache_dir().join("agents");
                let command = ["python3", "/mnt/bin/agents.py", agent, &venv.to_string_lossy()];
                let said =
                    as_a_plain_user(agent, ("agents.py", include_str!("agents.py")), &command)
                        .await;
                assert_eq!(said, "as expected\n");
            });
        }
    });
}

/// Runs a line of bash as the owner of a new project, whose config chooses this backend.
async fn run(target: Target, line: String) {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let (home, mut settings) = (Home::new(REPOSITORY).await, target.config().await);
    let state = format!("{}/state", home.path);
    settings
        .retain(|(name, _)| !["terminal.cwd", "terminal.sandbox_dir", "$HOME"].contains(&&**name));
    settings.push(("terminal.sandbox_dir".into(), json!(state)));
    let (config, name) =
        (config_file(&settings), sandbox_name(&format!("w{}x", COUNT.fetch_add(1, Relaxed))));
    fs::write(format!("{}/test.sh", home.path), format!("{TESTS}\n{line}\n")).expect("a file");
    home.outside(&format!(
        "ERRAND_CONFIG={} STATE={state} N={name} bash ~/test.sh",
        config.display()
    ))
    .await;
}

async fn the_terminal_is_as_if_the_program_ran_directly(target: Target) {
    run(target, format!("python3 -c {} \"$N\"", quote(include_str!("wrap_user.py")))).await;
}

/// A shell command that changes one file, and `SIDE` in which stands for who does.
fn edit() -> impl Strategy<Value = String> {
    let path = prop::sample::select(
        &["a", "a", "a", "b", "crlf", "latin", "d/c", "d/c", "d/e/f", "d/new", "n/new"][..],
    );
    (path, 0..12, 1..40, 0..3).prop_map(|(path, kind, line, length)| {
        let end = line + length;
        match kind {
            0..3 => format!("sed -i '{line},{end}s/^/SIDE /' {path}"),
            3 => format!("sed -i '{line},{end}s/^/both /' {path}"),
            4 | 5 => format!("sed -i '{line}a SIDE {line}' {path}"),
            6 => format!("sed -i {line},{end}d {path}"),
            7 => format!("printf SIDE >>{path}"),
            8 => format!("chmod +x {path}"),
            9 if length == 0 => format!("rm -r $(dirname {path})/"),
            9 => format!("rm {path}"),
            10 => format!("mkdir -p $(dirname {path}); echo {length} >{path}"),
            _ => format!("mv {path} {path}-{length}"),
        }
    })
}

/// What git would keep of a directory: each file's content, and whether it is executable.
fn files(dir: &Path, found: &mut BTreeMap<PathBuf, (bool, String)>, top: &Path) {
    for entry in
        fs::read_dir(dir).expect("a directory").flatten().filter(|it| it.file_name() != ".git")
    {
        let (path, about) = (entry.path(), entry.metadata().expect("a file"));
        if about.is_dir() {
            files(&path, found, top);
        } else {
            let content = fs::read(&path).expect("a file").escape_ascii().to_string();
            found.insert(
                path.strip_prefix(top).expect("inside").into(),
                (about.permissions().mode() & 0o100 != 0, content),
            );
        }
    }
}

async fn an_apply_equals_gits_merge_where_both_succeed(_: Target) {
    const START: &str = r"git init -q; mkdir -p d/e; for f in a b d/c d/e/f; do seq -f $f%g 40 >$f; done
        seq 40 | sed 's/$/\r/' >crlf; seq 40 | sed 's/$/\xe9/' >latin; git add .; git commit -qm Start";
    let (mut home, mut runner) = (Home::new(START).await, TestRunner::deterministic());
    home.set("terminal.backend", json!("local"));
    home.set("terminal.workspace", json!("copy"));
    let held = |name: &str| {
        let (top, mut found) = (Path::new(&home.path).join(name), BTreeMap::new());
        files(&top, &mut found, &top);
        found
    };
    let (rounds, mut both, mut only_git) = (dial("ERRAND_TEST_ROUNDS", 40), 0, 0);
    for _ in 0..rounds {
        let [theirs, ours] = ["theirs", "ours"].map(|side| {
            let edits =
                prop::collection::vec(edit(), 1..5).new_tree(&mut runner).expect("edits").current();
            format!(
                "(set +e; export LC_ALL=C; {}; true) 2>/dev/null",
                edits.join("; ").replace("SIDE", side)
            )
        });
        let agent = home.session();
        let ran = agent
            .exec(ExecRequest::new(["sh", "-c", &theirs]))
            .await
            .expect("it starts")
            .output()
            .await;
        assert_eq!(ran.expect("it ends").exit, Exit::Code(0));
        agent.close().await.expect("it closes");
        let commit = "git add -A; git commit -q --allow-empty -m Edit";
        let merged = home.outside(&format!(
            "rm -rf ../git; cp -a . ../git; {ours}; cd ../git; git checkout -qb theirs; {theirs}; {commit}
            git checkout -q -; {ours}; {commit}; git merge -q --no-edit theirs >/dev/null && echo merged || :"
        )).await;
        let (is_merged, before, owner) = (merged == "merged", held("project"), home.session());
        match owner.apply_workspace("default", ApplyOptions::default()).await {
            Ok(applied) => {
                if is_merged {
                    both += 1;
                    assert_eq!(held("project"), held("git"), "{theirs}\n{ours}");
                }
                if applied.step.is_some() {
                    owner.undo().await.expect("an undo");
                }
            }
            Err(why) => {
                assert_eq!(why.kind(), ErrorKind::Changed, "{why}");
                only_git += u64::from(is_merged);
            }
        }
        assert_eq!(held("project"), before, "{theirs}\n{ours}");
        for left in owner.workspaces().await.expect("a list") {
            owner.discard_workspace(&left.id).await.expect("it goes");
        }
        home.outside("git reset -q --hard; git clean -qfd").await;
    }
    println!("of {rounds}, both merged {both}, and only git {only_git}");
    // git also follows a file that one side has renamed.
    assert!(
        both > rounds / 3 && only_git < rounds / 4,
        "both merged {both}, and only git {only_git}"
    );
}
