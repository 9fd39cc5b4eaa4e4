//! Two sessions and an owner mix file changes, real git commands, undos and restores. git itself is
//! the judge of each step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use errand::backend::quote;
use errand_fixtures::{Suite, Target};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{GIT, Project};
use crate::faults::Dice;
use crate::harness::{dial, on, text};

pub fn add(suite: &mut Suite) {
    suite.allowing(Duration::from_secs(300 + 3 * dial("ERRAND_TEST_ROUNDS", 0)), |suite| {
        let targets = &[Target::Local, Target::Confined, Target::Docker, Target::Ssh];
        on!(suite, targets, no_mix_of_git_and_undo_loses_work);
    });
}

const START: &str = "git init -qb main; printf 'data/\\ntest\\nup*/\\ntrees/\\n' >.gitignore
    mkdir -p data lib/test up; for n in 0 1 2 3; do echo $n >f$n; done; echo c >lib/test/t.c; echo 0 >data/0
    git add .; git add -f lib/test; git commit -qm one; echo more >>f0; git commit -qam two
    cd up; git init -qb main; echo up >u; git add .; git commit -qm up; cd ..
    git submodule -q add ./up sub; git commit -qm sub; git worktree add -q trees/0 -b w0; git branch b0 HEAD~";

/// `$N` is the round, and `$K` is a number below 4. Any may fail, as it may for an agent.
const COMMANDS: &[&str] = &[
    "echo $N >>f$K",
    "echo $N >new$N",
    "rm f$K",
    "chmod +x f$K",
    "mkdir -p data; echo $N >data/$K",
    "mkdir -p data; yes $N | head -c 3000000 >data/large",
    "echo $N >lib/test/t.c",
    "git clean -fdxq",
    "echo $N >f$K; git add f$K",
    "echo $N >c$N; git add c$N; git commit -qm $N",
    "git commit -qam $N",
    "git commit -q --amend -m $N",
    "git branch -f b$K",
    "git branch -D b$K",
    "git checkout -q b$K || git checkout -qb b$K",
    "git checkout -q main",
    "git checkout -q --detach; git commit -q --allow-empty -m $N",
    "git tag -fa t$K -m $N",
    "echo $N >>f$K; git stash -q",
    "git stash pop -q",
    "git stash drop -q",
    "git rebase -q --autostash b$K || git rebase -qf --autostash HEAD~",
    "git checkout -q --detach HEAD~; echo $N >f0; git commit -qam $N; git rebase -q main",
    "git rebase --abort",
    "git reset -q --hard HEAD~",
    "git gc -q",
    "git pack-refs --all; git status",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
    "git worktree add -qf trees/$K -B w$K",
    "set -- trees/*; cd $1 && git commit -q --allow-empty -m $N",
    "git worktree remove -f trees/$K",
    "git worktree add -qf $PWD-beside -B beside; cd $PWD-beside && git commit -q --allow-empty -m $N",
    "git submodule -q add ./$(ls -d up*) sub$K",
    "cd sub && git commit -q --allow-empty -m $N && git gc -q",
    "mv up* up$N",
    "cd up* && git commit -q --allow-empty -m $N",
];

#[derive(Clone, Deserialize)]
struct Survey {
    facts: BTreeMap<String, String>,
    commits: BTreeSet<String>,
    faults: Vec<String>,
}

/// One round: who acted, and what there was before and after.
#[derive(Clone)]
struct Round {
    party: usize,
    before: Survey,
    after: Survey,
}

impl Survey {
    async fn of(project: &Project) -> Self {
        let script = format!("python3 -c {}", quote(include_str!("survey.py")));
        serde_json::from_str(&project.said(&script).await).expect("a survey")
    }

    fn differences(&self, other: &Self) -> BTreeSet<String> {
        let keys = self.facts.keys().chain(other.facts.keys());
        keys.filter(|key| self.facts.get(*key) != other.facts.get(*key)).cloned().collect()
    }
}

impl Round {
    fn touched(&self) -> BTreeSet<String> {
        self.before.differences(&self.after)
    }
}

const OWNER: usize = 2;

async fn no_mix_of_git_and_undo_loses_work(target: Target) {
    let owner = Project::new(target).await;
    owner.raw(&format!("set -e; {GIT}; {START}"), b"").await;
    let sessions = [owner.beside("a"), owner.beside("b")];
    let seed = dial("ERRAND_TEST_SEED", 1);
    let (mut dice, mut counts) = (Dice::new(seed), BTreeMap::<String, usize>::new());
    // Each session's calls that are still to be undone, and each checkpoint, by their rounds.
    let (mut calls, mut checkpoints) = ([Vec::new(), Vec::new()], Vec::<(String, usize)>::new());
    let (mut rounds, mut now) = (Vec::<Round>::new(), Survey::of(&owner).await);
    for number in 0..dial("ERRAND_TEST_ROUNDS", 60) as usize {
        let (party, kind) = (dice.below(3) as usize, dice.below(10));
        let chosen = checkpoints.get(dice.below(checkpoints.len().max(1) as u64) as usize).cloned();
        let command = COMMANDS[dice.below(COMMANDS.len() as u64) as usize];
        let script =
            format!("({GIT}; N={number} K={}; {command}) >/dev/null 2>&1; true", dice.below(4));
        let (action, result): (_, Value) = match (sessions.get(party), kind, &chosen) {
            (Some(session), 0..3, _) => ("undo", session.act("undo", "").await.into_json()),
            (Some(session), 3, Some((id, _))) => {
                ("restore", session.act("restore", id).await.into_json())
            }
            (None, 0..2, Some((id, _))) => {
                let restored = owner.restore(id).await;
                (
                    "restore",
                    restored.map_or_else(
                        |why| json!({"error": why.to_string(), "error_kind": why.kind().as_str()}),
                        |it| json!(it),
                    ),
                )
            }
            (Some(session), ..) => (command, session.run(&script).await.into_json()),
            (None, ..) => (command, json!(owner.said(&script).await)),
        };
        let round = Round { party, before: now, after: Survey::of(&owner).await };
        let named =
            format!("ERRAND_TEST_SEED={seed}, round {number}, party {party}, {action}: {result}");
        println!("{named}");
        assert_eq!(round.after.faults, [""; 0], "{named}");
        if matches!(action, "undo" | "restore") {
            let outcome = result["error_kind"].as_str().unwrap_or("complete");
            *counts.entry(format!("{action} {outcome}")).or_default() += 1;
            assert!(
                round.before.commits.is_subset(&round.after.commits),
                "a commit is lost: {named}"
            );
            match (action, &chosen) {
                _ if result["previous"].is_null() => {
                    assert!(
                        outcome == "changed" || outcome == "not_found" && calls[party].is_empty(),
                        "{named}"
                    );
                    assert_eq!(
                        round.touched(),
                        BTreeSet::new(),
                        "a refusal changed something: {named}"
                    );
                }
                ("restore", Some((_, since))) => {
                    check_restore(&round, &rounds[*since..], &result, &named)
                }
                _ => {
                    check_undo(&round, &rounds[calls[party].pop().expect(&named)], &result, &named)
                }
            }
        } else if party != OWNER {
            assert!(
                round.touched().is_empty() || !result["changes"].is_null(),
                "a change was missed: {named}"
            );
        }
        if party != OWNER
            && action != "undo"
            && result["changes"].as_object().is_some_and(|it| !it.is_empty())
        {
            calls[party].push(number);
        }
        let previous = result["checkpoint_before"].as_str().or(result["previous"].as_str());
        checkpoints.extend(previous.map(|id| (id.into(), number)));
        now = round.after.clone();
        rounds.push(round);
    }
    owner.raw("rm -rf $PWD-beside", b"").await;
    println!("{}: ERRAND_TEST_SEED={seed}: {counts:?}", target.name());
    assert!(counts.contains_key("undo complete"), "nothing was ever undone: {counts:?}");
}

fn check_undo(undo: &Round, call: &Round, result: &Value, named: &str) {
    let others = Vec::from_iter(undo.touched().difference(&call.touched()).cloned());
    assert_eq!(others, [""; 0], "the undo of `{}` changed more: {named}", text(&result["undone"]));
    if result["complete"] == true {
        let left = Vec::from_iter(
            undo.after.differences(&call.before).intersection(&call.touched()).cloned(),
        );
        assert_eq!(left, [""; 0], "these are not back: {named}");
    }
}

/// `since` are the rounds from the checkpoint on.
fn check_restore(restore: &Round, since: &[Round], result: &Value, named: &str) {
    let touched = |is_own: bool| {
        let rounds = since.iter().filter(|it| (it.party == restore.party) == is_own);
        BTreeSet::from_iter(rounds.flat_map(Round::touched))
    };
    let mut left = restore.after.differences(&since[0].before);
    if restore.party == OWNER {
        // Newer refs and stashes, and the worktree beside the project, are not the restore's to change.
        let is_its = |key: &String| {
            key.starts_with("file ") || key == "HEAD ./.git" || key.starts_with("index ./.git ")
        };
        left.retain(is_its);
        let foreign = Vec::from_iter(
            restore
                .touched()
                .into_iter()
                .filter(|key| key.contains("beside") && restore.before.facts.contains_key(key)),
        );
        assert!(
            foreign.is_empty()
                || !restore
                    .before
                    .facts
                    .keys()
                    .any(|it| it.starts_with("HEAD") && it.contains("beside")),
            "{foreign:?}: {named}"
        );
    } else {
        let others = Vec::from_iter(restore.touched().difference(&touched(true)).cloned());
        assert_eq!(others, [""; 0], "it changed what the session had not: {named}");
        left = &left - &touched(false);
    }
    assert!(result["complete"] != true || left.is_empty(), "{left:?} are not back: {named}");
}
