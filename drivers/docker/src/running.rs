//! What the watch on a mounted project asks of the container.

use std::path::Path;
use std::time::Duration;

use errand_autorun::{Members, Root, Sandbox};
use tokio::runtime::Handle;

use crate::transport::Exec;

const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(10);
/// Gives the remaining paths the same owner as the first path.
const HAND_OVER: &str = r#"owner=$(stat -c %u:%g "$1") && shift && chown -h "$owner" "$@""#;

/// A container that runs.
pub struct Running {
    pub exec: Exec,
    pub members: Members,
    pub roots: Vec<Root>,
    pub runtime: Handle,
}

impl Sandbox for Running {
    fn members(&self) -> Members {
        self.members.clone()
    }

    fn hand_over(&self, paths: &[&Path]) {
        let Some(root) =
            self.roots.iter().find(|root| paths.iter().all(|it| it.starts_with(&root.host)))
        else {
            return;
        };
        let inside = [&*root.host]
            .into_iter()
            .chain(paths.iter().copied())
            .filter_map(|it| root.inside_of(it));
        let mut argv = Vec::from(["/bin/sh", "-c", HAND_OVER, "sh"].map(String::from));
        argv.extend(inside.map(|it| it.to_string_lossy().into_owned()));
        let run = async {
            let mut channel = self.exec.start(&argv, "0", false).await.ok()?;
            tokio::io::copy(&mut channel.stdout, &mut tokio::io::sink()).await.ok()
        };
        self.runtime.block_on(async { tokio::time::timeout(HAND_OVER_TIMEOUT, run).await }).ok();
    }
}
