//! An everyday session with each toolchain gives a plain user the same inside as outside.

use std::time::Duration;

use errand_fixtures::{Suite, Target, cache_dir, left_to_the_full_run, scratch_dir};
use tokio::process::Command;

use crate::harness::binary;

const SESSIONS: &str = include_str!("everyday.sh");

pub fn add(suite: &mut Suite) {
    let is_ready = ["toolchains.recipe", "network-clients.recipe"]
        .iter()
        .all(|it| cache_dir().join(it).exists())
        && rustix::process::geteuid().is_root();
    let unready =
        (!is_ready).then(|| "the toolchains' sessions need root, and scripts/test --all".into());
    let missing = left_to_the_full_run().or(Target::Confined.missing()).or(unready);
    suite.allowing(Duration::from_secs(600), |suite| {
        for name in
            SESSIONS.lines().filter_map(|line| Some(line.strip_prefix("work_")?.split_once('(')?.0))
        {
            suite.test_if(missing.clone(), &format!("confined::everyday::{name}"), move || {
                compare(name)
            });
        }
    });
}

async fn compare(name: &str) {
    let (dir, script) = (format!("everyday-{name}"), ("everyday", SESSIONS));
    let run = async |place| {
        as_a_plain_user(&dir, script, &["bash", "/mnt/bin/everyday", name, place]).await
    };
    let outside = run("outside").await;
    assert_eq!(run("inside").await, outside);
}

/// The output of a command on a machine of its own, with no network, that has this script in `/mnt/bin`.
pub async fn as_a_plain_user(dir: &str, (name, script): (&str, &str), command: &[&str]) -> String {
    let dir = scratch_dir(dir);
    std::fs::create_dir_all(dir.join("bin")).expect("a directory");
    for (file, text) in
        [(dir.join("bin").join(name), script), (dir.join("machine.sh"), include_str!("machine.sh"))]
    {
        std::fs::write(file, text).expect("a file");
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "bash"]);
    unshare.arg(dir.join("machine.sh")).arg(binary()).arg(cache_dir()).args(command);
    let output = unshare.kill_on_drop(true).output().await.expect("unshare");
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success() && !said.is_empty(),
        "{command:?}: {said}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    said
}
