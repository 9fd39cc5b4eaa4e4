//! Protects a project of the host's that the container has mounted.

use std::path::Path;
use std::time::Duration;

use bollard::models::{Mount, MountType};
use errand_autorun::{Cover, Members, Plan, Root, Sandbox};
use tokio::runtime::Handle;

use crate::labels::{self, Labels};
use crate::options::Options;
use crate::spec::Spec;
use crate::transport::Exec;

const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(10);
/// Gives the paths after the first to the owner of the first.
const HAND_OVER: &str = r#"owner=$(stat -c %u:%g "$1") && shift && chown -h "$owner" "$@""#;

/// Adds the plan's covers to a container that is yet to be made. Its name stays.
///
/// A stopped container cannot start once the source of a mount has gone. So one that holds files, and
/// must start again, gets no cover, and the watch alone protects its project.
pub fn add_covers(spec: &mut Spec, options: &Options, plan: &Plan) {
    if spec.shared && !options.read_only_root {
        return;
    }
    let binds = plan.binds().into_iter().filter(|it| !options.run.mounts.contains_key(&it.2));
    let (covers, mounts): (Vec<_>, Vec<_>) = binds
        .map(|(cover, source, target)| {
            let (typ, source, target) = (Some(MountType::BIND), Some(source), Some(target));
            (cover, Mount { typ, source, target, read_only: Some(true), ..Default::default() })
        })
        .unzip();
    spec.covers = mounts;
    let label = serde_json::to_string(&covers).unwrap_or_default();
    spec.body.labels.get_or_insert_default().insert(labels::COVERS.into(), label);
}

/// The covers that a container was made with.
pub fn covers_of(labels: &Labels) -> Vec<Cover> {
    serde_json::from_str(labels::text(labels, labels::COVERS)).unwrap_or_default()
}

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
