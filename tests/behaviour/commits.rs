//! A file that is overwritten in place, since it has a second link, while errand is stopped.

use std::path::PathBuf;

use errand::backend::random_hex;
use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;

use crate::harness::{Place, bare, on};

const TARGETS: &[Target] = &[Target::Local, Target::Docker, Target::Ssh, Target::Singularity];

/// Waits until the first byte of `f` is new.
const UNTIL_BEGUN: &str = r#"until read -rn1 byte <f; [ "$byte" = n ]; do :; done"#;

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[TARGETS, bare()].concat(),
        an_interrupted_copy_is_whole_and_says_which,
        errands_sigkill_leaves_a_whole_file_and_no_draft,
    );
    on!(suite, TARGETS, the_old_content_is_back_after_the_writer_is_killed);
}

struct Scene {
    place: Place,
    size: usize,
    /// A file of the host with the new content.
    source: PathBuf,
}

impl Scene {
    async fn new(target: Target) -> Self {
        // The shared containers have a small /tmp.
        let size = if target == Target::Local { 60_000_000 } else { 8_000_000 };
        let source = scratch_dir("commits").join(random_hex(8));
        std::fs::write(&source, "n".repeat(size)).expect("a file");
        let scene = Self { place: Place::new(target).await, size, source };
        scene.reset().await;
        scene
    }

    async fn reset(&self) {
        let script = format!("head -c {} /dev/zero | tr '\\0' o >f; ln -f f link", self.size);
        self.place.raw(&script, b"").await;
    }

    fn copy(&self) -> Child {
        self.place.errand().arg("cp").arg(&self.source).arg(":f").spawn().expect("errand runs")
    }

    async fn bash(&self, script: &str) {
        self.place.raw("exec bash", script.as_bytes()).await;
    }

    /// Signals errand once the overwrite has begun, unless it is over by then.
    async fn signal(&self, errand: &Child, signals: &[Signal]) {
        self.bash(UNTIL_BEGUN).await;
        let pid = errand.id().and_then(|id| Pid::from_raw(id as i32)).expect("a pid");
        signals.iter().for_each(|signal| kill_process(pid, *signal).expect("it is not reaped"));
    }

    /// The one letter that the file holds, once nothing else is left in the directory.
    async fn content(&self) -> String {
        let is_clean = async || self.place.raw("ls -A", b"").await == b"f\nlink\n";
        eventually("the draft goes", is_clean).await;
        let look = format!("[ f -ef link ] && [ $(wc -c <f) = {} ] && tr -s on <f", self.size);
        String::from_utf8(self.place.raw(&look, b"").await).expect("letters")
    }

    async fn end(self) {
        self.place.raw("rm f link", b"").await;
        std::fs::remove_file(self.source).expect("it is there");
    }
}

async fn an_interrupted_copy_is_whole_and_says_which(target: Target) {
    let scene = Scene::new(target).await;
    let errand = scene.copy();
    scene.signal(&errand, &[Signal::INT]).await;
    let output = errand.wait_with_output().await.expect("errand ends");
    assert!(output.status.success(), "{output:?}");
    assert_eq!(scene.content().await, "n");

    scene.reset().await;
    let mut errand = scene.copy();
    scene.signal(&errand, &[Signal::INT, Signal::TERM]).await;
    errand.wait().await.expect("errand ends");
    if target == Target::Local {
        assert!(scene.place.holds("! grep -q o f").await, "errand did not wait for its commit");
    }
    assert_eq!(scene.content().await, "n");
    scene.end().await;
}

async fn errands_sigkill_leaves_a_whole_file_and_no_draft(target: Target) {
    let scene = Scene::new(target).await;
    let mut errand = scene.copy();
    scene.signal(&errand, &[Signal::KILL]).await;
    errand.wait().await.expect("errand ends");
    assert!(matches!(&*scene.content().await, "o" | "n"));
    scene.end().await;
}

/// The writer is errand or the guest: whichever has the draft open.
async fn the_old_content_is_back_after_the_writer_is_killed(target: Target) {
    let scene = Scene::new(target).await;
    let kill = format!(
        r#"until [ "$fd" ] || {{ read -rn1 byte <f; [ "$byte" = n ]; }}; do
            for draft in .errand-*.tmp; do
                [ -e "$draft" ] && for open in /proc/[0-9]*/fd/*; do [ "$open" -ef "$draft" ] && fd=$open; done
            done
        done
        {UNTIL_BEGUN}
        fd=${{fd#/proc/}}; kill -KILL "${{fd%%/*}}" 2>/dev/null; true"#
    );
    // The kill may come after the last byte. Every attempt must leave the file whole.
    for attempt in 0.. {
        let mut errand = scene.copy();
        scene.bash(&kill).await;
        errand.wait().await.expect("errand ends");
        match &*scene.content().await {
            "o" => break,
            "n" if attempt < 30 => scene.reset().await,
            other => panic!("attempt {attempt} left {other:.20}"),
        }
    }
    scene.end().await;
}
