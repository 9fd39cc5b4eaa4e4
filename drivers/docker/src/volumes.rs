//! The named volumes that hold a persistent sandbox's home and workspace.

use bollard::models::{Volume, VolumeCreateRequest};
use bollard::query_parameters::{ListVolumesOptions, RemoveVolumeOptions};
use errand_core::Result;

use crate::engine::Engine;
use crate::labels::{self, Labels};

pub fn name(sandbox: &str, role: &str) -> String {
    format!("errand-{sandbox}-{role}")
}

/// Whether the volume exists. Fails if a volume has that name but is not errand's to use.
pub async fn exists(engine: &Engine, name: &str) -> Result<bool> {
    let answer = engine.api.inspect_volume(name).await;
    let found = engine.found(&format!("inspect the volume {name}"), answer)?;
    found.map_or(Ok(false), |volume| check(&volume).map(|()| true))
}

fn check(volume: &Volume) -> Result<()> {
    labels::check(&format!("the volume {}", volume.name), &volume.labels)
}

/// Creates the volume unless it exists. Returns whether this call created it.
pub async fn ensure(engine: &Engine, name: &str, labels: &Labels) -> Result<bool> {
    if exists(engine, name).await? {
        return Ok(false);
    }
    let labels = Some(labels.clone());
    let request = VolumeCreateRequest { name: Some(name.into()), labels, ..Default::default() };
    match engine.api.create_volume(request).await {
        Ok(volume) => check(&volume).map(|()| true),
        // Podman fails if another process is creating the same volume, so check for it again.
        Err(_) if exists(engine, name).await? => Ok(false),
        Err(error) => Err(engine.failure(&format!("make the volume {name}"), &error)),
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

/// Removes a volume. The engine refuses while any container uses it.
pub async fn remove(engine: &Engine, name: &str) -> Result<()> {
    let answer = engine.api.remove_volume(name, None::<RemoveVolumeOptions>).await;
    engine.found(&format!("remove the volume {name}"), answer).map(drop)
}
