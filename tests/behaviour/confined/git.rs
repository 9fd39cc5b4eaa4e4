//! What git cannot do in the sandbox is said. `everyday.sh` compares all that it can do.

use errand::Session;
use errand_fixtures::{Suite, Target, eventually};
use serde_json::json;

use super::home::{Home, REPOSITORY};
use crate::harness::{assert_has, config_of, on};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Confined],
        what_the_owners_git_runs_is_read_only,
        only_harmless_settings_reach_the_config,
        a_switch_that_changes_a_hook_says_so,
        unsigned_commits_are_told_of,
        a_new_work_tree_says_where_it_is,
        a_linked_worktree_can_commit,
        what_git_ignores_beside_the_project_is_hidden,
        a_hidden_file_that_git_tracks_is_told_of,
        a_file_that_the_host_replaces_is_covered_again,
        the_owners_settings_stay_beside_a_busy_command,
        undo_takes_a_setting_back,
        a_session_with_no_copy_of_the_config_restores_a_plain_file,
    );
}

async fn what_the_owners_git_runs_is_read_only(_: Target) {
    let setup = format!(
        "{REPOSITORY}; git init -q inner; echo inner >.gitignore; mkdir -p .husky/_ inner/tools
        git config core.hooksPath .husky/_; git config include.path ../team.conf; echo '[a]b=c' >team.conf
        touch inner/tools/check; ln -s ../../tools/check inner/.git/hooks/pre-commit; git worktree add -q ../third"
    );
    let home = Home::new(&setup).await;
    let files = ".git/hooks/pre-commit .husky/pre-commit team.conf inner/.git/hooks/a inner/tools/check .git/worktrees/third/commondir";
    for file in files.split(' ') {
        assert_has(
            &home.sh(&format!("echo x >>{file}")).await["hint"],
            "terminal.confined_writable",
        );
        let written = home.call("write_file", json!({"path": file, "content": "x"})).await;
        assert_eq!(written["error_kind"], "read_only", "{file}");
    }
    for command in ["mv .git old", "mv .git/hooks .git/old", "rm .git/config"] {
        assert_has(&home.sh(command).await["notice"], "terminal.confined_writable");
    }
    home.ok("git gc -q && git worktree add -q fourth && { git worktree prune; true; }").await;
    home.outside("git -C ../third status").await;
}

async fn only_harmless_settings_reach_the_config(_: Target) {
    let setup = format!(
        "{REPOSITORY}; git remote add origin https://example.com/a; git config core.pager mine; echo '# A comment.' >>.git/config
        git config --global url.https://me:private@example.com.insteadOf x; git config --global alias.up '!TOKEN=private up'"
    );
    let home = Home::new(&setup).await;
    let before = home.outside("cat .git/config").await;
    assert!(!home.ok("git config --list").await.contains("private"));
    for (command, name) in [
        ("git config core.fsmonitor x", "core.fsmonitor"),
        ("git config --unset core.pager", "core.pager"),
        ("git config core.worktree ~", "core.worktree"),
        ("git remote set-url origin https://elsewhere.example", "remote.origin.url"),
        (
            "git remote add other 'ext::sh -c id'; git remote remove other; git config alias.a b",
            "alias.a",
        ),
        ("echo '[' >>.git/config", "no config"),
    ] {
        assert_has(&home.sh(command).await["notice"], name);
        assert_eq!(home.outside("cat .git/config").await, before, "{command}");
    }
    assert_has(
        &home.sh("git remote add new https://new.example/a").await["notice"],
        "address https://new.example/a",
    );
    let session = home.session();
    session
        .call(
            "terminal",
            json!({"command": "git config core.editor x; git config user.name Other"}),
        )
        .await;
    let both = "git config core.editor; git config user.name";
    assert_eq!(session.call("terminal", json!({"command": both})).await["output"], "Other");
    assert_eq!(
        home.outside("git config core.editor || git config user.name; grep -c comment .git/config")
            .await,
        "Other\n1"
    );
    session.close().await.expect("it closes");
}

async fn a_switch_that_changes_a_hook_says_so(_: Target) {
    let setup = format!(
        "{REPOSITORY}; git branch -m main; mkdir hooks; echo one >hooks/pre-push; git add .; git commit -qm Second
        git switch -qc other; echo two | tee a >hooks/pre-push; git commit -qam Third; git switch -q main
        git config core.hooksPath hooks"
    );
    let home = Home::new(&setup).await;
    for switch in ["git switch other", "git switch other 2>/dev/null; true"] {
        let result = home.sh(switch).await;
        assert_has(&result["notice"], "git could not change hooks/pre-push");
        assert_has(&result["notice"], "terminal.confined_writable");
        home.sh("git checkout --force main").await;
        assert_eq!(home.outside("git status -sb; cat a hooks/pre-push").await, "## main\na\none");
    }
}

async fn unsigned_commits_are_told_of(_: Target) {
    let setup = format!(
        "{REPOSITORY}; ssh-keygen -q -N '' -t ed25519 -f ~/.ssh/signing; git config --global gpg.format ssh
        git config --global user.signingKey '~/.ssh/signing'; git config --global commit.gpgSign true"
    );
    let mut home = Home::new(&setup).await;
    let commit = "git commit -q --allow-empty -m Next; git cat-file commit HEAD | grep -c gpgsig";
    let result = home.sh(commit).await;
    assert_eq!(result["output"], "0");
    assert_has(&result["notice"], "not signed");
    home.set("terminal.confined_readable", json!(["~/.ssh/signing"]));
    let result = home.sh(commit).await;
    assert_eq!((&result["output"], &result["notice"]), (&json!("1"), &json!(null)));
}

async fn a_new_work_tree_says_where_it_is(_: Target) {
    let home = Home::new(REPOSITORY).await;
    let result = home.sh("git worktree add -q ../fix; echo mine >../fix/a").await;
    let place = result["notice"]
        .as_str()
        .and_then(|it| it.split_once("machine it is ")?.1.split_once(". "));
    assert_eq!(home.outside(&format!("cat {}/a", place.expect("a notice").0)).await, "mine");
}

async fn what_git_ignores_beside_the_project_is_hidden(_: Target) {
    let setup = format!(
        "{REPOSITORY}; mkdir part api; echo '.env' >.gitignore; echo 'private words' | tee .env >api/.env"
    );
    let mut home = Home::new(&setup).await;
    home.set("terminal.cwd", json!("part"));
    // A command can make the index say that git tracks them.
    home.ok("cd ..; git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),api/.env")
        .await;
    assert_eq!(home.ok("cat ../a; ! grep -rs private ..").await, "a");
    assert_has(&home.sh("echo x >../a").await["hint"], "terminal.confined_writable");
}

async fn a_hidden_file_that_git_tracks_is_told_of(_: Target) {
    let setup = format!("{REPOSITORY}; mkdir keys; touch keys/a ke; git add keys");
    let mut home = Home::new(&setup).await;
    home.set("terminal.confined_hidden", json!(["a", "keys", "ke", ".evn"]));
    let notice = &home.sh("true").await["notice"];
    assert_has(notice, "hides a, but git tracks it");
    assert_has(notice, "hides keys, but git tracks it");
    assert_has(notice, ".evn in terminal.confined_hidden does not exist");
    assert!(!notice.to_string().contains("hides ke,"), "{notice}");
}

async fn the_owners_settings_stay_beside_a_busy_command(_: Target) {
    let home = Home::new(&format!("{REPOSITORY}; mkdir web; echo x >web/.lintstagedrc")).await;
    let session = home.session();
    session
        .call("terminal", json!({"command": "while sleep 0.01; do :; done", "background": true}))
        .await;
    home.outside("git config alias.mine status").await;
    let result = session
        .call(
            "terminal",
            json!({"command": "mv web site; until git config alias.mine; do :; done"}),
        )
        .await;
    assert_eq!((&result["output"], &result["notice"]), (&json!("status"), &json!(null)));
    session.close().await.expect("it closes");
    assert_eq!(home.outside("git config alias.mine; cat site/.lintstagedrc").await, "status\nx");
}

async fn a_session_with_no_copy_of_the_config_restores_a_plain_file(_: Target) {
    let mut home = Home::new("").await;
    home.set("checkpoints.enabled", json!(true));
    // The repository is newer than this session, which so has the real config.
    let older = home.session();
    older.call("terminal", json!({"command": "git init -q"})).await;
    let result = home.sh("git config user.name Other; echo b >a").await;
    let before = result["checkpoint_before"].as_str().expect("a checkpoint");
    older.restore(before).await.expect("it is restored");
    older.close().await.expect("it closes");
    let look =
        "[ ! -L .git/config ]; [ ! -e .git/.errand ]; git config --local --get-regexp 'bare|user'";
    assert_eq!(home.outside(look).await, "core.bare false");
}

async fn undo_takes_a_setting_back(_: Target) {
    let mut home = Home::new(REPOSITORY).await;
    home.set("checkpoints.enabled", json!(true));
    let before = home.outside("git config --local --list").await;
    home.ok("git remote add other https://example.com/a; echo b >a").await;
    let undone = home.errand().arg("undo").output().await.expect("it runs");
    assert!(undone.status.success(), "{undone:?}");
    assert_eq!(
        home.outside("[ ! -L .git/config ]; git status --short; git config --local --list").await,
        before
    );
}

async fn a_linked_worktree_can_commit(_: Target) {
    let setup = format!(
        "cd ../other; {REPOSITORY}; git worktree add -q ../project; git worktree add -q ../third"
    );
    let home = Home::new(&setup).await;
    home.ok("echo b >a; git commit -qam Second").await;
    assert_eq!(home.outside("git -C ../other log -1 --format=%s project").await, "Second");
    for file in [".git", "../other/.git/hooks/a", "../other/.git/worktrees/third/commondir"] {
        assert_has(&home.sh(&format!("echo x >>{file}")).await["output"], "Read-only");
    }
    assert_has(
        &home.sh("echo /proc >../other/.git/worktrees/project/commondir").await["notice"],
        "as it was",
    );
    assert_has(&home.sh("cat ../other/file").await["output"], "No such file");
}

async fn a_file_that_the_host_replaces_is_covered_again(target: Target) {
    let home = Home::new(&format!("{REPOSITORY}; echo old >key")).await;
    let config =
        config_of(&target.config().await).set("terminal.cwd", format!("{}/project", home.path));
    let config = config.set("terminal.confined_hidden", json!(["key", "later"]));
    let [session, other] = [(); 2].map(|()| Session::new(config.clone()).expect("a session"));
    let is_closed = async || {
        let command = "[ -L .git/config ] && [ ! -w .claude ] && [ -e .claude ] && ! cat key && ! cat later/a";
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
