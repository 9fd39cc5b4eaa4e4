//! Finds the image. A path is used directly; a reference is built once and cached.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use errand_core::{Error, ErrorKind, OpenRequest, Progress, Result, unless_closed};
use tokio::process::Command;

use crate::keys;
use crate::options::{Image, Options, digest};
use crate::store::{self, at};

/// The path to run, after a build if that is needed.
pub async fn obtain(options: &Options, request: &OpenRequest) -> Result<PathBuf> {
    match &options.image {
        Image::Path(path) if path.exists() => Ok(path.clone()),
        Image::Path(path) => {
            let why = format!(
                "there is no {}: name a SIF file or a directory, or write docker://NAME for \
                     an image in a registry",
                path.display()
            );
            Err(options.settings.invalid(&keys::IMAGE, why))
        }
        Image::Reference(reference) => cached(reference, options, request).await,
    }
}

async fn cached(reference: &str, options: &Options, request: &OpenRequest) -> Result<PathBuf> {
    let progress = &request.progress;
    let images = options.scratch_dir.join("images");
    let last = reference.rsplit('/').next().unwrap_or_default();
    let label: String =
        last.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    let sif = images.join(format!("{label}-{}.sif", digest(reference)));
    if sif.exists() {
        return Ok(sif);
    }
    store::make_dir(&images)?;
    let task = format!("building {reference}");
    progress(Progress::new(&task, 0, None));
    let lock = unless_closed(request, store::lock(&sif.with_extension("lock"))).await?;
    if !sif.exists() {
        // We hold the lock, so anything in the build directory was left by a build that was killed.
        let site = sif.with_extension("build");
        store::remove(&site).await?;
        let report = |done| progress(Progress::new(&task, done, None));
        let built = unless_closed(request, build(reference, options, &site, &lock, report)).await;
        let placed = built.and_then(|draft| fs::rename(draft, &sif).map_err(at(&sif)));
        store::remove(&site).await?;
        placed?;
    }
    let size = sif.metadata().map_err(at(&sif))?.len();
    progress(Progress::new(&task, size, Some(size)));
    Ok(sif)
}

/// Builds the SIF in `site`, a directory on the cache's disk, since `/tmp` may be too small.
async fn build(
    reference: &str,
    options: &Options,
    site: &Path,
    lock: &File,
    report: impl Fn(u64),
) -> Result<PathBuf> {
    store::make_dir(site)?;
    let (draft, log_path) = (site.join("image.sif"), site.join("log"));
    let mut log = store::create(&log_path)?;
    let program = options.program()?;
    // The build inherits the whole environment, for the user's proxies and registry credentials.
    let mut command = Command::new(&program);
    options.set_environment(&mut command, &program);
    for name in ["TMPDIR", "CACHEDIR"] {
        let names = ["APPTAINER", "SINGULARITY"].map(|prefix| format!("{prefix}_{name}"));
        if names.iter().all(|name| options.settings.variable(name).is_none()) {
            command.envs(names.map(|name| (name, site)));
        }
    }
    command.args(["--nocolor", "build"]).arg(&draft).arg(reference).kill_on_drop(true);
    // The build inherits the lock, so no other build starts even if this one outlives errand.
    command.stdin(lock.try_clone().map_err(at(site))?).stdout(Stdio::null());
    command.stderr(log.try_clone().map_err(at(&log_path))?);
    let mut child = command.spawn().map_err(at(&program))?;
    let mut most = 0;
    let status = loop {
        match tokio::time::timeout(Duration::from_millis(500), child.wait()).await {
            Ok(status) => break status.map_err(at(&program))?,
            Err(_) => {
                most = bytes_in(site).max(most);
                report(most);
            }
        }
    };
    if status.success() {
        return Ok(draft);
    }
    let why = format!(
        "could not build {reference}: check terminal.singularity_image, and log in with \
         `apptainer registry login` if it is private. {}",
        store::log_tail(&mut log)
    );
    Err(Error::new(ErrorKind::Unavailable, why))
}

/// The size of the layers and the SIF so far. The unpacked tree is too large to walk often.
fn bytes_in(dir: &Path) -> u64 {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| !entry.file_name().to_string_lossy().contains("rootfs"));
    entries
        .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())))
        .map(|(found, path)| if found.is_dir() { bytes_in(&path) } else { found.len() })
        .sum()
}
