//! Random changes by commands, after which each checkpoint, undo and diff must be exact.

use errand::backend::quote;
use errand_fixtures::{Suite, Target};

use super::{FINGERPRINT, Project};
use crate::faults::Dice;
use crate::harness::{capable, dial, on};

pub fn add(suite: &mut Suite) {
    on!(suite, capable(), every_restore_gives_back_the_exact_tree);
    on!(suite, &[Target::Local, Target::Docker], git_applies_every_diff);
}

/// A command that makes `count` changes.
pub fn mutation(seed: u64, count: u64) -> String {
    format!("python3 -c {} {seed} {count}", quote(include_str!("mutate.py")))
}

async fn every_restore_gives_back_the_exact_tree(target: Target) {
    let project = Project::new(target).await;
    let seed = dial("ERRAND_TEST_SEED", 1);
    let (mut dice, mut taken) = (Dice::new(seed), Vec::new());
    project.run(&mutation(seed, 80)).await;
    for round in 0..dial("ERRAND_TEST_ROUNDS", 16) {
        let named = format!("ERRAND_TEST_SEED={seed}, round {round}");
        let before = project.fingerprint().await;
        taken.push((project.create().await, before.clone()));
        let result = project.run(&mutation(dice.below(u64::MAX), 1 + dice.scaled(5))).await;
        let after = project.fingerprint().await;
        assert_eq!(result["changes"].is_null(), after == before, "{named}: {result}");
        let (restored, wanted) = match dice.below(3) {
            0 if after != before => (project.undo().await, before),
            1 => continue,
            _ => {
                let (id, wanted) = &taken[dice.below(taken.len() as u64) as usize];
                (project.restore(id).await, wanted.clone())
            }
        };
        taken.push((restored.expect(&named).previous, after));
        assert_eq!(project.fingerprint().await, wanted, "{named}");
    }
    for (id, wanted) in taken {
        project.restore(&id).await.expect("it restores");
        assert_eq!(project.fingerprint().await, wanted, "ERRAND_TEST_SEED={seed}");
    }
}

async fn git_applies_every_diff(target: Target) {
    let (project, copy) = (Project::new(target).await, Project::new(Target::Local).await);
    let (seed, as_git) =
        (dial("ERRAND_TEST_SEED", 1), format!("python3 -c {} git", quote(FINGERPRINT)));
    let mut dice = Dice::new(seed);
    for round in 0..dial("ERRAND_TEST_ROUNDS", 12) {
        let id = project.create().await;
        project.run(&mutation(dice.below(u64::MAX), 20)).await;
        let patch = project.diff(Some(&id), None).await.expect("a diff");
        let apply = "GIT_CEILING_DIRECTORIES=${PWD%/*} git apply --allow-empty --whitespace=nowarn";
        copy.raw(apply, format!("{patch}\n").as_bytes()).await;
        assert_eq!(
            copy.said(&as_git).await,
            project.said(&as_git).await,
            "ERRAND_TEST_SEED={seed}, round {round}"
        );
    }
}
