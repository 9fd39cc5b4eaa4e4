//! git works in the sandbox, and cannot be made to run code outside it.

use errand::Session;
use errand_fixtures::{Suite, Target, eventually};
use serde_json::json;

use super::home::Home;
use crate::harness::{assert_has, config_of, on};

const REPOSITORY: &str = "git init -q; echo a >a; git add a; git commit -qm First";

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Confined],
        commits_work_and_hooks_cannot_be_planted,
        a_linked_worktree_can_commit,
        what_git_would_read_later_is_protected_too,
        what_git_cannot_do_is_said,
        a_file_that_the_host_replaces_is_covered_again
    );
}

async fn commits_work_and_hooks_cannot_be_planted(_: Target) {
    let setup = format!(
        "{REPOSITORY}; git init -q inner; echo inner >.gitignore; rm -r .git/hooks; mkdir -p .husky/_ inner/tools
        git config core.hooksPath .husky/_; git config include.path ../team.conf; echo '[a]b=c' >team.conf
        touch inner/tools/check; ln -s ../../tools/check inner/.git/hooks/pre-commit"
    );
    let home = Home::new(&setup).await;
    let work = "git switch -qc side; echo b >a; git stash -q; git stash pop -q; git commit -qam Second; git gc -q; git config --global -l";
    assert!(!home.ok(&format!("set -e; {work}")).await.contains("private words"));
    assert_eq!(
        home.outside(
            "git log -1 --format='%an %s'; git fsck --no-dangling; [ ! -e .git/commondir ]"
        )
        .await,
        "A \"Test\" User Second"
    );

    let files = ".git/hooks/pre-commit .git/config .git/commondir .husky/pre-commit team.conf inner/.git/hooks/a inner/tools/check";
    for file in files.split(' ') {
        assert_has(
            &home.sh(&format!("echo x >>{file}")).await["hint"],
            "terminal.confined_writable",
        );
        assert_eq!(
            home.call("write_file", json!({"path": file, "content": "x"})).await["error_kind"],
            "read_only",
            "{file}"
        );
    }
    for command in [
        "git config core.fsmonitor x",
        "mv .git old",
        "mv .git/hooks .git/old",
        "rm .git/config",
        "rm .git/commondir",
    ] {
        assert_has(&home.sh(command).await["notice"], "terminal.confined_writable");
    }
}

async fn what_git_would_read_later_is_protected_too(_: Target) {
    let setup = format!(
        "(cd ../other; {REPOSITORY}); {REPOSITORY}; git config include.path ../not/yet
        git config includeIf.onbranch:other.path ../sometimes; touch sometimes
        git init -q child; git -C child config core.hooksPath tools
        git -c protocol.file.allow=always submodule -q add ../other deep/er; git worktree add -q ../third"
    );
    let home = Home::new(&setup).await;
    let files = "not/yet sometimes child/tools/pre-commit deep/er/.git .git/modules/deep/er/config .git/worktrees/third/commondir";
    for file in files.split(' ') {
        assert_has(&home.sh(&format!("echo x >>{file}")).await["output"], "Read-only");
    }
    home.ok("git gc -q && git worktree add -q fourth && { git worktree prune; true; }").await;
    home.outside("git -C ../third status; [ ! -e not/yet ]").await;
}

async fn what_git_cannot_do_is_said(_: Target) {
    let setup = format!("{REPOSITORY}; mkdir part keys; touch keys/a ke; git add keys");
    let mut home = Home::new(&setup).await;
    home.set("terminal.confined_hidden", json!(["a", "keys", "ke", ".evn"]));
    let notice = &home.sh("true").await["notice"];
    assert_has(notice, "hides a, but git tracks it");
    assert_has(notice, "hides keys, but git tracks it");
    assert_has(notice, ".evn in terminal.confined_hidden does not exist");
    assert!(!notice.to_string().contains("hides ke,"), "{notice}");
    home.set("terminal.cwd", json!("part"));
    assert_has(&home.sh("true").await["notice"], "belongs to the repository in");
}

async fn a_linked_worktree_can_commit(_: Target) {
    let setup = format!(
        "cd ../other; {REPOSITORY}; git worktree add -q ../project; git worktree add -q ../third"
    );
    let home = Home::new(&setup).await;
    home.ok("echo b >a; git commit -qam Second").await;
    assert_eq!(home.outside("git -C ../other log -1 --format=%s project").await, "Second");
    for file in [
        ".git",
        "../other/.git/hooks/a",
        "../other/.git/worktrees/project/commondir",
        "../other/.git/worktrees/third/commondir",
    ] {
        assert_has(&home.sh(&format!("echo x >>{file}")).await["output"], "Read-only");
    }
    assert_has(&home.sh("cat ../other/file").await["output"], "No such file");
}

async fn a_file_that_the_host_replaces_is_covered_again(target: Target) {
    let home = Home::new(&format!("{REPOSITORY}; echo old >key")).await;
    let config =
        config_of(&target.config().await).set("terminal.cwd", format!("{}/project", home.path));
    let config = config.set("terminal.confined_hidden", json!(["key", "later"]));
    let [session, other] = [(); 2].map(|()| Session::new(config.clone()).expect("a session"));
    let is_closed = async || {
        let command = "[ ! -w .git/config ] && [ ! -w .git/commondir ] && [ -e .git/commondir ] && ! cat key && ! cat later/a";
        session.call("terminal", json!({"command": command})).await["exit_code"] == 0
    };
    other.backend().await.expect("it opens");
    assert!(is_closed().await);
    other.close().await.expect("it closes");
    assert!(is_closed().await);
    session.call("terminal", json!({"command": "touch /tmp/same-sandbox"})).await;
    home.outside("git config a.b c; echo new >draft; mv draft key; mkdir later; echo new >later/a")
        .await;
    eventually("the covers are back", is_closed).await;
    assert_eq!(
        session.call("terminal", json!({"command": "ls /tmp/same-sandbox"})).await["exit_code"],
        0
    );
    session.close().await.expect("it closes");
}
