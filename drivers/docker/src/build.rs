//! `terminal.docker_build`: builds an image with the user's `docker` command.
//!
//! The engine's cache avoids rebuilding the same content, and also notices a new base image. Builds
//! of one Dockerfile are serialized, so that sessions which start together share the work.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Instant;

use bollard::models::ImageInspect;
use errand_core::keys::BUILD;
use errand_core::{Error, ErrorKind, Progress, ProgressSink, Result, Settings, host};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::cli;
use crate::engine::Engine;
use crate::image::Platform;

/// When this process began the last build of each tag that succeeded.
static BUILT: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());

/// The Dockerfile that the settings name, if they name one.
pub fn dockerfile(settings: &Settings) -> Result<Option<PathBuf>> {
    let Some(path) = settings.get::<Option<PathBuf>>(&BUILD)? else { return Ok(None) };
    let file = if path.is_dir() { path.join("Dockerfile") } else { path };
    match std::path::absolute(&file).ok().filter(|it| it.is_file()) {
        Some(file) => Ok(Some(file)),
        None => Err(settings.invalid(&BUILD, format!("there is no file {}", file.display()))),
    }
}

pub async fn build(
    engine: &Engine,
    file: &Path,
    settings: &Settings,
    progress: &ProgressSink,
) -> Result<ImageInspect> {
    let platform = Platform::of(settings)?.map(|it| it.name);
    let key = format!("{file:?} {platform:?} {}", engine.endpoint.address);
    let (name, asked) = (hex::encode(&Sha256::digest(key)[..8]), Instant::now());
    let (tag, lock) =
        (format!("errand-build:{name}"), settings.state_dir()?.join("docker/builds").join(name));
    let _turn =
        host::lock(&lock, File::try_lock).await.map_err(|why| Error::io(lock.display(), &why))?;
    // Skip the build if another began after this call did, since it saw the same files.
    if BUILT.lock().get(&tag).is_none_or(|began| *began < asked) {
        let (began, task) = (Instant::now(), format!("building {}", file.display()));
        let program = cli::find(settings, "docker").or_else(|| cli::find(settings, "podman"));
        let why = "it takes the docker or the podman command to build: install one";
        let program = program.ok_or_else(|| settings.invalid(&BUILD, why))?;
        let mut command = cli::command(&program, settings, &engine.endpoint);
        command.args(["build", "--force-rm", "--tag", &tag]);
        command.args(platform.map(|it| format!("--platform={it}")));
        command.arg("--file").arg(fs::canonicalize(file).unwrap_or_else(|_| file.into()));
        command.arg(file.with_file_name(""));
        progress(Progress::new(&task, 0, None));
        cli::run(command, &format!("build {}", file.display())).await?;
        progress(Progress::new(task, 0, Some(0)));
        BUILT.lock().insert(tag.clone(), began);
    }
    let found = engine.found("inspect the built image", engine.api.inspect_image(&tag).await)?;
    let why = "the build left no image in the engine: choose a builder that does, with `docker buildx use default`";
    found.ok_or_else(|| Error::new(ErrorKind::Unavailable, why))
}
