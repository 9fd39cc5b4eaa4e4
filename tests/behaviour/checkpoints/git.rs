//! git as a history: what an undo and a restore do to refs, the index and objects.

use errand_fixtures::{Suite, Target};
use serde_json::json;

use super::{GIT, Project};
use crate::harness::{assert_has, on, spine, text};

pub fn add(suite: &mut Suite) {
    on!(suite, spine(), a_restore_keeps_the_owners_commit, a_removed_repository_comes_back);
    on!(
        suite,
        &[Target::Local],
        only_what_a_step_moved_goes_back,
        commits_that_only_a_removed_ref_named_stay_reachable,
        a_commit_in_a_linked_worktree_is_undone,
        a_commit_from_a_subdirectory_is_undone,
        a_restore_leaves_other_worktrees_alone,
        a_submodule_survives_the_undo_of_a_gc,
        a_pruned_commit_comes_back,
        what_git_does_by_itself_is_no_conflict,
        a_bare_repository_is_a_history_too,
        a_revert_that_would_break_a_repository_is_refused,
        a_new_repository_stays_and_a_moved_one_goes_back,
        another_projects_git_work_is_not_this_calls,
        what_the_owner_did_to_the_objects_stays,
        what_git_cannot_take_back_is_named,
        a_branch_that_git_is_at_work_on_stays,
        taking_an_undo_back_is_exact,
        nothing_that_a_repository_configures_runs,
    );
}

const ONE: &str = "git init -qb main; echo 1 >a; git add .; git commit -qm one";
const TWO: &str = "echo 2 >a; git commit -qam two";
/// Leaves a pack of 12 MB.
const LARGE: &str = "head -c 12000000 /dev/urandom >large; git add .; git -c core.compression=0 commit -qm large; git -c core.compression=0 gc -q";
const STATE: &str = "git fsck --no-dangling; git log --format=%s; git status --short";

impl Project {
    /// The owner runs a script that uses git.
    pub(super) async fn git(&self, script: &str) -> String {
        self.said(&format!("set -e; {GIT}; {script}")).await
    }

    /// The agent does.
    pub(super) async fn run_git(&self, script: &str) -> errand::ToolResult {
        self.run(&format!("(set -e; {GIT}; {script})")).await
    }
}

async fn a_restore_keeps_the_owners_commit(target: Target) {
    let project = Project::new(target).await;
    project.git(ONE).await;
    let id = project.create().await;
    let commit = project
        .git(&format!(
            "{TWO}; git branch owners; git commit -q --allow-empty -m three; git rev-parse HEAD"
        ))
        .await;
    let restored = project.restore(&id).await.expect("it restores");
    assert!(restored.complete && restored.refs.concat().contains(&commit[..12]), "{restored:?}");
    assert_eq!(project.git(STATE).await, "one\n");
    let kept = "git gc -q --prune=now; git rev-parse main@{1}; git log -1 --format=%s owners";
    assert_eq!(project.git(kept).await, commit + "two\n");
    project.restore(&restored.previous).await.expect("it is taken back");
    assert_eq!(project.git(STATE).await, "three\ntwo\none\n");
}

async fn a_removed_repository_comes_back(target: Target) {
    // Hermes's configs set this limit.
    let project = Project::with(target, &[("checkpoints.max_file_size_mb", json!(10))]).await;
    project.git(&format!("{ONE}; {LARGE}")).await;
    assert_eq!(project.run("rm -rf .git").await["changes"], json!({"deleted": [".git/"]}));
    assert!(project.undone().await.complete);
    assert_eq!(project.git(STATE).await, "large\none\n");
}

async fn only_what_a_step_moved_goes_back(target: Target) {
    let project = Project::new(target).await;
    project
        .git(&format!("{ONE}; git branch old; echo s >a; git stash -q; git pack-refs --all"))
        .await;
    let result = project
        .run_git(&format!("git branch -D old; git stash drop; git checkout -qb new; {TWO}"))
        .await;
    assert_eq!(result["changes"], json!({"modified": ["a", ".git/"]}));
    project
        .git("git branch owners main; git tag v1 main; git config user.owner yes; git gc -q")
        .await;
    assert!(project.undone().await.complete);
    let refs = "git for-each-ref --format='%(refname:short)'; git branch --show-current; git config user.owner";
    assert_eq!(project.git(refs).await, "main\nold\nowners\nstash\nv1\nmain\nyes\n");
    assert_eq!(
        project.git(&format!("{STATE}; git log -g --format=%s | grep -c two")).await,
        "one\n1\n"
    );

    project.run_git(TWO).await;
    project.git("git commit -q --allow-empty -m owners").await;
    assert_has(&project.act("undo", "").await["error"], "changed again: .git/refs/heads/main.");
    project.run_git("echo 3 >a; git add a").await;
    project.git("touch b; git add b").await;
    assert_has(&project.act("undo", "").await["error"], "changed again: .git/index.");
    assert_eq!(project.git(STATE).await, "owners\ntwo\none\nM  a\nA  b\n");
}

async fn commits_that_only_a_removed_ref_named_stay_reachable(target: Target) {
    let project = Project::new(target).await;
    project.git(ONE).await;
    let made = "git branch side $(git commit-tree -m side HEAD^{tree}); echo 2 >a; git stash -q; git rev-parse side stash";
    let result = project.run_git(made).await;
    assert!(project.undone().await.complete);
    let reachable = project.git("git gc -q --prune=now; git rev-list --all --reflog").await;
    let commits = Vec::from_iter(text(&result["output"]).lines());
    assert!(commits.len() == 2 && commits.iter().all(|it| reachable.contains(it)), "{reachable}");
    assert_eq!(project.git("git for-each-ref --format='%(refname:short)'").await, "main\n");
}

async fn a_commit_in_a_linked_worktree_is_undone(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir main; cd main; {ONE}; git worktree add -q ../linked")).await;
    let project = outer.inside("linked");
    project.run("echo earlier >b").await;
    project.run_git(TWO).await;
    outer.git("cd main; echo main >a; git commit -qam 'in main'").await;
    assert!(project.undone().await.complete);
    assert_eq!(project.git(STATE).await, "one\n?? b\n");
    assert_eq!(outer.git(&format!("cd main; {STATE}")).await, "in main\none\n");

    project.run("rm .git").await;
    assert_eq!(project.cli(&["undo"]).await.0, 0, "another errand knows the repository too");
    assert_eq!(project.git(STATE).await, "one\n?? b\n");
}

async fn a_commit_from_a_subdirectory_is_undone(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir part; echo 1 >part/a; {ONE}")).await;
    let project = outer.inside("part");
    project.run_git(TWO).await;
    assert!(project.undone().await.complete);
    assert_eq!(outer.git(STATE).await, "one\n");

    project.run_git("echo 2 >../a; git commit -qam outside").await;
    let undone = project.undone().await;
    assert!(!undone.complete && undone.kept[0].contains("outside the project"), "{undone:?}");
}

async fn a_restore_leaves_other_worktrees_alone(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir main; cd main; {ONE}; git worktree add -q ../old")).await;
    let project = outer.inside("main");
    let id = project.create().await;
    project
        .git(&format!(
            "{TWO}; git worktree add -q ../new; cd ../old; echo old >a; git commit -qam old"
        ))
        .await;
    assert!(project.restore(&id).await.expect("it restores").complete);
    let all = format!("for tree in main old new; do cd $tree; {STATE}; cd ..; done");
    assert_eq!(outer.git(&all).await, "one\nold\none\ntwo\none\n");
}

async fn a_submodule_survives_the_undo_of_a_gc(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir up top; cd up; {ONE}; {LARGE}; cd ../top; {ONE}; git submodule -q add ../up lib; git commit -qm lib; cd lib; {TWO}")).await;
    let project = outer.inside("top");
    project.run_git("git -C lib -c core.compression=0 gc -q").await;
    assert!(project.undone().await.complete);
    assert_eq!(
        project.git(&format!("{STATE}; cd lib; {STATE}")).await,
        "lib\none\n M lib\ntwo\nlarge\none\n"
    );
}

async fn a_pruned_commit_comes_back(target: Target) {
    let project = Project::new(target).await;
    let reflog = project.git(&format!("{ONE}; {TWO}; git reflog --format=%gs")).await;
    project.run_git("git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now").await;
    assert!(project.undone().await.complete);
    assert_eq!(project.git(STATE).await, "two\none\n");
    assert!(project.git("git reflog --format=%gs").await.ends_with(&reflog));
}

async fn what_git_does_by_itself_is_no_conflict(target: Target) {
    for setup in [
        "git init -qb main",
        "git init -qb main; git config feature.manyFiles true",
        "git init -qb main --object-format=sha256",
        "git init -qb main --object-format=sha256; git config feature.manyFiles true",
    ] {
        let project = Project::new(target).await;
        project
            .git(&format!("{setup}; echo 1 >a; git add .; git commit -qm one; git branch other"))
            .await;
        project.run_git(TWO).await;
        let idle = "touch -t 200001010000 a; git status; git fetch -q . other";
        assert!(project.run_git(idle).await["changes"].is_null(), "{setup}");
        project.git(&idle.replace("2000", "2001")).await;
        assert!(project.undone().await.complete, "{setup}");
        assert_eq!(project.git(STATE).await, "one\n", "{setup}");
    }
}

async fn a_bare_repository_is_a_history_too(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir work; cd work; {ONE}; git clone -q --bare . ../bare; {TWO}")).await;
    let project = outer.inside("bare");
    project.run_git("git fetch -q ../work main:main").await;
    assert!(project.undone().await.complete);
    let state =
        "git gc -q --prune=now; git fsck; git log --format=%s; git log -1 --format=%s HEAD@{1}";
    assert_eq!(project.git(state).await, "one\ntwo\n");
}

async fn a_revert_that_would_break_a_repository_is_refused(target: Target) {
    let project = Project::new(target).await;
    project.git(ONE).await;
    project.run_git("git branch new").await;
    project.git("git checkout -q new").await;
    assert_has(&project.act("undo", "").await["error"], "would name a branch that is gone");
    project.git("git checkout -q main; touch .git/index.lock").await;
    assert_has(&project.act("undo", "").await["error"], "git holds .git/index.lock");

    let project = Project::with(target, &[("checkpoints.max_total_size_mb", json!(5))]).await;
    project.git(&format!("{ONE}; {LARGE}")).await;
    project.run_git("git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now").await;
    assert_has(&project.act("undo", "").await["error"], "could be left broken");
    assert_eq!(project.git(STATE).await, "one\n");
    project.git(LARGE).await;
    project.run("rm -rf .git").await;
    assert_has(&json!(project.undone().await.kept[0]), "it would be broken");
    assert!(project.holds("! test -e .git").await);
}

async fn a_new_repository_stays_and_a_moved_one_goes_back(target: Target) {
    let project = Project::new(target).await;
    project.run_git("git init -q empty").await;
    assert!(project.undone().await.complete && project.holds("! test -e empty").await);
    project.git(&format!("mkdir old; cd old; {ONE}")).await;
    project.run("mv old new").await;
    assert!(project.undone().await.complete && project.holds("! test -e new").await);
    project.run_git(&format!("mv old new; cd new; {TWO}")).await;
    assert_has(&json!(project.undone().await.kept[0]), "new/.git (a new repository");
    assert_eq!(
        project.git(&format!("git -C new log --format=%s; cd old; {STATE}")).await,
        "two\none\none\n"
    );
}

async fn another_projects_git_work_is_not_this_calls(target: Target) {
    let outer = Project::new(target).await;
    outer
        .git(&format!(
            "mkdir main; cd main; mkdir x y; touch x/f y/f; {ONE}; git worktree add -q ../linked"
        ))
        .await;
    // `theirs` runs from start to end while `own` waits.
    let at_once = async |[a, b]: [&Project; 2], own: &str, theirs: &str| {
        let go = format!("{}/go", outer.dir);
        let waiting = format!("{own}; touch {go}; while [ -e {go} ]; do sleep .02; done");
        let other = format!("{theirs}; rm {go}");
        tokio::join!(a.run_git(&waiting), async {
            outer.git("until [ -e go ]; do sleep .02; done").await;
            b.run_git(&other).await
        })
        .0
    };
    let (main, linked) = (outer.inside("main"), outer.inside("linked"));
    at_once([&main, &linked], TWO, "echo wip >a; git stash -q; git branch fix; git tag v1").await;
    assert!(
        at_once([&main, &linked], "true", "git commit -q --allow-empty -m theirs").await["changes"]
            .is_null()
    );
    let undone = main.undone().await;
    assert!(!undone.complete && undone.kept[0].contains("another project's"), "{undone:?}");
    let refs = "git for-each-ref --format='%(refname:short) %(subject)' | cut -c1-13";
    let all = "one\nfix one\nlinked theirs\nmain one\nstash WIP on \nv1 one\n";
    assert_eq!(main.git(&format!("{STATE}; {refs}")).await, all);

    let (x, y) = (outer.inside("main/x"), outer.inside("main/y"));
    at_once([&x, &y], "touch new", "echo 2 >f; git commit -qam theirs").await;
    assert_eq!(x.undone().await.changes.to_string(), "deleted new");
    assert_eq!(main.git(STATE).await, "theirs\none\n");
}

async fn what_the_owner_did_to_the_objects_stays(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir up; cd up; {ONE}; git clone -q --shared . ../clone")).await;
    let project = outer.inside("clone");
    let secret = project.git("echo secret | git hash-object -w --stdin").await;
    project.run_git("git tag v1").await;
    project.git("mv ../up ../moved; echo $PWD/../moved/.git/objects >.git/objects/info/alternates; git prune").await;
    assert!(project.undone().await.complete);
    assert!(project.holds(&format!("! git cat-file -e {secret}")).await);
    project.run("echo /nowhere >.git/objects/info/alternates").await;
    assert!(project.undone().await.complete);
    assert_eq!(project.git(&format!("{STATE}; git tag")).await, "one\n");
}

async fn what_git_cannot_take_back_is_named(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir up; cd up; mkdir part; touch part/f; {ONE}; {TWO}; git clone -q --depth 1 file://$PWD ../shallow")).await;
    let (shallow, part, up) =
        (outer.inside("shallow"), outer.inside("up/part"), outer.inside("up"));
    shallow.run_git("git fetch -q --unshallow").await;
    assert_has(&json!(shallow.undone().await.kept[0]), ".git/shallow");
    assert_eq!(shallow.git(STATE).await, "two\none\n");

    up.git("echo mine >a").await;
    part.run_git("git stash -q").await;
    assert_has(
        &json!(part.undone().await.kept[0]),
        "refs/stash (it may hold changes to files outside",
    );
    assert_eq!(up.git("git stash pop -q; cat a").await, "mine\n");

    up.git("git branch other; git worktree add -q ../linked").await;
    let id = up.create().await;
    up.run_git("git config core.hooksPath /tmp; git branch -f other HEAD~").await;
    let kept = up.restore(&id).await.expect("it restores").kept.join(", ");
    assert!(kept.contains(".git/config (") && kept.contains("refs/heads/other ("), "{kept}");
}

async fn a_branch_that_git_is_at_work_on_stays(target: Target) {
    let outer = Project::new(target).await;
    outer.git(&format!("mkdir main; cd main; {ONE}; git checkout -qb other; echo 3 >a; git commit -qam three; git checkout -q main; {TWO}")).await;
    let project = outer.inside("main");
    project.run_git("git branch new other").await;
    project.git("git worktree add -q ../linked new; cd ../linked; ! git rebase -q main").await;
    assert_has(&json!(project.undone().await.kept[0]), "refs/heads/new (another worktree");
    outer.git("cd linked; git add a; GIT_EDITOR=true git rebase --continue").await;

    project.run_git("git branch -f other main").await;
    project.git("touch .git/refs/heads/other.lock").await;
    assert_has(&project.act("undo", "").await["error"], "git holds .git/refs/heads/other.lock");
}

async fn taking_an_undo_back_is_exact(target: Target) {
    let project = Project::new(target).await;
    project.git(&format!("{ONE}; git branch x; git tag v1; echo 2 >a; git stash -q")).await;
    project.run_git("git branch -D x; git stash pop; git tag -d v1").await;
    let undone = project.undone().await;
    assert!(project.restore(&undone.previous).await.expect("it restores").complete);
    assert_eq!(
        project.git("git for-each-ref --format='%(refname:short)'; cat a").await,
        "main\n2\n"
    );
}

async fn nothing_that_a_repository_configures_runs(target: Target) {
    let project = Project::new(target).await;
    project.git(ONE).await;
    let trap = "printf '#!/bin/sh\\ntouch %s/ran\\n' \"$PWD\" >.git/trap; chmod +x .git/trap
        for hook in reference-transaction post-index-change post-checkout; do ln -s ../trap .git/hooks/$hook; done
        git config core.fsmonitor $PWD/.git/trap";
    project.run_git(TWO).await;
    project.git(trap).await;
    assert!(project.undone().await.complete && project.holds("! test -e ran").await);
    assert!(project.holds("git status && test -e ran").await, "git itself would have run it");
}
