//! The named volumes that hold a persistent sandbox's home and workspace.

use bollard::models::{Volume, VolumeCreateRequest};
use bollard::query_parameters::{ListVolumesOptions, RemoveVolumeOptions};
use errand_core::Result;

use crate::engine::Engine;
use crate::labels::{self, Labels};

pub fn name(sandbox: &str, role: &str) -> String {
    format!("errand-{sandbox}-{role}")
}

/// Makes the volume unless it is there, and tells whether it did.
pub async fn ensure(engine: &Engine, name: &str, labels: &Labels) -> Result<bool> {
    let doing = format!("make the volume {name}");
    let check = |volume: Volume| labels::check(&format!("the volume {name}"), &volume.labels);
    let look = async || engine.found(&doing, engine.api.inspect_volume(name).await);
    if let Some(volume) = look().await? {
        return check(volume).map(|()| false);
    }
    let labels = Some(labels.clone());
    let request = VolumeCreateRequest { name: Some(name.into()), labels, ..Default::default() };
    match engine.api.create_volume(request).await {
        Ok(volume) => check(volume).map(|()| true),
        // Podman fails if another process is creating the same volume, so check for it again.
        Err(error) => {
            check(look().await?.ok_or_else(|| engine.failure(&doing, &error))?).map(|()| false)
        }
    }
}

/// The volumes of one sandbox, or of all.
pub async fn list(engine: &Engine, sandbox: Option<&str>) -> Result<Vec<Volume>> {
    let options = ListVolumesOptions { filters: Some(labels::filter(sandbox)) };
    let answer = engine.api.list_volumes(Some(options)).await;
    let mut volumes =
        answer.map_err(|error| engine.failure("list volumes", &error))?.volumes.unwrap_or_default();
    // Podman gives the volumes that match any one of the labels.
    let of = |volume: &Volume| volume.labels.get(labels::SANDBOX).cloned();
    volumes.retain(|volume| of(volume).is_some_and(|name| sandbox.is_none_or(|only| only == name)));
    Ok(volumes)
}

/// The engine refuses while any container has the volume.
pub async fn remove(engine: &Engine, name: &str) -> Result<()> {
    let answer = engine.api.remove_volume(name, None::<RemoveVolumeOptions>).await;
    engine.found(&format!("remove the volume {name}"), answer).map(drop)
}
