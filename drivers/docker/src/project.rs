//! Makes the protected files of a mounted project read-only in the container.

use bollard::models::{Mount, MountType};
use errand_autorun::{Cover, Plan};

use crate::labels::{self, Labels};
use crate::options::Options;
use crate::spec::Spec;

/// Adds the plan's covers to a container that has not been created yet, without changing its name.
///
/// A stopped container cannot start if the source of one of its mounts is gone. A container that
/// holds files must be able to start again, so it gets no covers. Only the watch protects its
/// project.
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
