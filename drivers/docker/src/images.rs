//! The local engine's images and the user's logins, for a driver that runs images by itself.

use std::path::Path;

use errand_core::{Error, ProgressSink, Result, Settings};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;

use crate::engine::Engine;
use crate::image::{self, Reference};
use crate::{build, discovery};

fn engine(settings: &Settings) -> Result<Engine> {
    Engine::new(discovery::find(settings)?)
}

/// The id of the engine's image of this name. `None` if it has none, or if there is no engine.
pub async fn find(settings: &Settings, name: &str) -> Option<String> {
    let name = Reference::parse(name, "").ok()?;
    engine(settings).ok()?.api.inspect_image(name.as_str()).await.ok()?.id
}

/// Builds `terminal.docker_build`, and gives the image's id. `None` if that is not set.
pub async fn build(settings: &Settings, progress: &ProgressSink) -> Result<Option<String>> {
    let Some(file) = build::dockerfile(settings)? else { return Ok(None) };
    Ok(build::build(&engine(settings)?, &file, settings, progress).await?.id)
}

/// Writes an image of the engine to a file, as `docker save` does.
pub async fn save(settings: &Settings, id: &str, file: &Path) -> Result<()> {
    let (engine, failed) = (engine(settings)?, |why| Error::io(file.display(), &why));
    let mut output = tokio::fs::File::create(file).await.map_err(failed)?;
    let api = engine.long_timeout_client();
    let mut pieces = std::pin::pin!(api.export_image(id));
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|why| engine.failure("export the image", &why))?;
        output.write_all(&piece).await.map_err(failed)?;
    }
    output.flush().await.map_err(failed)
}

/// The user and the password that `docker login` or `podman login` stored for an image's registry.
/// The error says why a login that may exist could not be read.
pub async fn login(settings: &Settings, name: &str) -> Result<Option<(String, String)>, String> {
    let found = image::credentials(Reference::parse(name, "")?.registry(), settings).await?;
    Ok(found.and_then(|it| it.username.zip(it.password)))
}
