//! Finds the image that the settings name.

use std::fmt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use errand_core::host::blocking;
use errand_core::keys::{BUILD, SNAPSHOT};
use errand_core::{OpenRequest, Result, Settings};
use errand_docker::images as engine;

use super::store::{Config, FORMAT, Image, Store, at, digest};
use super::unpack::Unpacker;
use super::{archive, registry};
use crate::options::{IMAGE, expand};
use crate::preparation::unavailable;

const ARCHIVES: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

pub enum Source {
    /// A directory or an archive.
    Path(PathBuf),
    /// The local engine's image of this name, or else a registry's.
    Name(String),
    Registry(String),
    /// The image that the engine builds from this Dockerfile.
    Build(PathBuf),
    /// A snapshot. Its image is found by the id in the open request.
    Snapshot(String),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) | Self::Build(path) => path.to_string_lossy().fmt(f),
            Self::Name(name) | Self::Registry(name) | Self::Snapshot(name) => name.fmt(f),
        }
    }
}

impl Source {
    pub fn of(settings: &Settings) -> Result<Self> {
        if let Some(file) = settings.get(&BUILD)? {
            return Ok(Self::Build(file));
        }
        let Some(text) = settings.get::<Option<String>>(&IMAGE)? else {
            return settings.get(&SNAPSHOT).map(Self::Snapshot);
        };
        if text.starts_with(['/', '.', '~']) || ARCHIVES.iter().any(|it| text.ends_with(it)) {
            let home = PathBuf::from(settings.variable("HOME").unwrap_or_default());
            let path = expand(&text, &home);
            return Ok(Self::Path(std::path::absolute(&path).unwrap_or(path)));
        }
        let name = text.strip_prefix("docker://").unwrap_or(&text);
        // Only a pull validates the name fully, since that takes 25 ms to compile a regex.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
        if name.is_empty() || !name.chars().all(is_plain) {
            let why =
                "write an image as [REGISTRY/]NAME[:TAG], and a path with `/`, `./` or `~/` first";
            return Err(settings.invalid(&IMAGE, why));
        }
        Ok(if name == text { Self::Name(text) } else { Self::Registry(name.into()) })
    }

    /// Unpacks it, unless that has been done.
    pub async fn obtain(
        &self,
        store: &Store,
        settings: &Settings,
        request: &OpenRequest,
    ) -> Result<Image> {
        if let Some(id) = &request.snapshot {
            return store
                .record(id)?
                .ok_or_else(|| unavailable(format!("the files of the snapshot {id} are gone")));
        }
        let unpacker = Unpacker::new(store, self.to_string(), request);
        // The id includes the id maps, since the unpacked files' owners depend on them.
        let id = |key: &dyn fmt::Debug| format!("image-{}", digest((key, &store.tools.ids.maps)));
        let in_the_engine = match self {
            Self::Name(name) => engine::find(settings, name).await,
            Self::Build(_) => engine::build(settings, &request.progress).await?,
            _ => None,
        };
        match (self, in_the_engine) {
            (_, Some(found)) => {
                let export = async {
                    let draft = store.draft()?;
                    let unpacked = async {
                        engine::save(settings, &found, &draft).await?;
                        let draft = draft.clone();
                        blocking(move || archive::unpack(&unpacker, &draft)).await
                    };
                    let unpacked = unpacked.await;
                    let _ = std::fs::remove_file(draft);
                    unpacked
                };
                let id = id(&found);
                store.image(&id, export).await
            }
            (Self::Name(name) | Self::Registry(name), None) => {
                let id = id(name);
                store.image(&id, registry::pull(unpacker, name, settings)).await
            }
            (Self::Path(path), None) => {
                let missing = |why| settings.invalid(&IMAGE, format!("{}: {why}", path.display()));
                let path = path.canonicalize().map_err(missing)?;
                let index =
                    Some(path.join("index.json")).filter(|_| path.join("oci-layout").is_file());
                if path.is_dir() && index.is_none() {
                    return in_place(store, &path);
                }
                let file = index.as_ref().unwrap_or(&path).metadata().map_err(missing)?;
                let id = id(&(&path, file.ino(), file.size(), file.mtime(), file.mtime_nsec()));
                store
                    .image(&id, async { blocking(move || archive::unpack(&unpacker, &path)).await })
                    .await
            }
            _ => Err(unavailable(format!("there is no image {self}"))),
        }
    }
}

/// Uses a directory directly as the image's only layer, through a link.
fn in_place(store: &Store, directory: &Path) -> Result<Image> {
    let name = digest(directory);
    let link = store.layers().join(&name);
    if !link.is_symlink() {
        let draft = store.draft()?;
        symlink(directory, &draft).map_err(at(&draft))?;
        store.publish(&draft, &name)?;
    }
    let (layers, name) = (vec![name], directory.to_string_lossy().into());
    Ok(Image { format: FORMAT, name, layers, snapshots: 0, config: Config::default() })
}
