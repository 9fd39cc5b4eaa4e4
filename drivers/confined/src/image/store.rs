//! What the images, the snapshots and their sandboxes keep on the host. This is format 1.
//!
//! ```text
//! images/layers/NAME        a layer, which never changes; or a link to a directory of the user's
//!        records/ID.json    an `Image`: one that was unpacked, or a snapshot
//!        sandboxes/ID/      `about.json`, its writable layer, and its monitor's socket
//!        drafts/            what is being made or removed
//!        locks/ID           held while an image is unpacked
//!        lock               shared while a layer may be unrecorded; exclusive to remove layers
//! ```

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use errand_autorun::files;
use errand_core::{Error, ErrorKind, Result, Settings, host, random_hex};
use errand_guest::sandbox::ABOUT;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::tools::Tools;
use crate::preparation::unavailable;

pub const FORMAT: u32 = 1;
/// What a list of sandboxes calls an unpacked image. No sandbox can have this name.
pub const IMAGE_NAME: &str = "(image)";
/// How long a removal of layers waits for sandboxes that are starting. After that it gives up, and
/// leaves the work to the next removal.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Deserialize, Serialize)]
pub struct Image {
    pub format: u32,
    /// The name that is shown to the user.
    pub name: String,
    /// The lowest first.
    pub layers: Vec<String>,
    /// How many of the top layers come from snapshots.
    pub snapshots: usize,
    pub config: Config,
}

/// The part of an OCI image's config that says how to run it.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Config {
    pub user: Option<String>,
    pub env: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub working_dir: Option<String>,
}

/// The content of a sandbox's `about.json`.
#[derive(Deserialize, Serialize)]
pub struct SandboxRecord {
    #[serde(rename = "sandbox")]
    pub name: String,
    pub is_persistent: bool,
    #[serde(flatten)]
    pub image: Image,
}

#[derive(Clone)]
pub struct Store {
    top: PathBuf,
    pub tools: Tools,
}

pub fn directory(settings: &Settings) -> Result<PathBuf> {
    let state = std::path::absolute(settings.state_dir()?);
    Ok(state.map_err(|why| Error::io("terminal.sandbox_dir", &why))?.join("images"))
}

/// A digest that is short enough for the names of 125 layers to fit in a mount's options.
pub fn digest(of: impl std::fmt::Debug) -> String {
    hex::encode(&Sha256::digest(format!("{of:?}"))[..12])
}

pub fn at(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |why| Error::io(path.display(), &why)
}

fn names(directory: PathBuf) -> impl Iterator<Item = String> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|it| it.file_name().into_string().ok())
}

/// Reads and parses a file. Returns `None` if it does not exist.
fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match fs::read(path) {
        Err(why) if why.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(at(path))?,
    };
    let record = errand_core::host::parse_record(&text, FORMAT);
    record.map(Some).map_err(|why| unavailable(format!("{} {why}", path.display())))
}

impl Store {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { top: directory(settings)?, tools: Tools::new(settings)? })
    }

    pub fn layers(&self) -> PathBuf {
        self.top.join("layers")
    }

    pub fn sandbox(&self, id: &str) -> PathBuf {
        self.top.join("sandboxes").join(id)
    }

    fn record_file(&self, id: &str) -> PathBuf {
        self.top.join(format!("records/{id}.json"))
    }

    /// Returns an unused path for a draft, on the same filesystem as the layers.
    pub fn draft(&self) -> Result<PathBuf> {
        for directory in ["drafts", "layers", "records"].map(|it| self.top.join(it)) {
            fs::create_dir_all(&directory).map_err(at(&directory))?;
        }
        Ok(self.top.join("drafts").join(random_hex(16)))
    }

    /// Gives a draft its name among the layers, unless another errand has made the same layer.
    pub fn publish(&self, draft: &Path, name: &str) -> Result<()> {
        let layer = self.layers().join(name);
        fs::rename(draft, &layer)
            .or_else(|why| if layer.exists() { Ok(()) } else { Err(at(&layer)(why)) })
    }

    /// While this is held, no layer and no draft is removed.
    pub async fn keep_layers(&self) -> Result<File> {
        host::lock(&self.top.join("lock"), File::try_lock_shared).await.map_err(|why| {
            let top = self.top.display();
            unavailable(format!(
                "cannot use {top} ({why}): set terminal.sandbox_dir to a directory of yours"
            ))
        })
    }

    /// Returns the image with this id, and runs `make` if there is none. A lock ensures that only
    /// one errand process makes it at a time.
    pub async fn image(
        &self,
        id: &str,
        make: impl Future<Output = Result<Image>>,
    ) -> Result<Image> {
        if let Some(image) = self.record(id)? {
            return Ok(image);
        }
        let lock = self.top.join("locks").join(id);
        let _turn = host::lock(&lock, File::try_lock).await.map_err(at(&lock))?;
        if let Some(image) = self.record(id)? {
            return Ok(image);
        }
        let image = make.await?;
        self.save(id, &image).map(|()| image)
    }

    pub fn record(&self, id: &str) -> Result<Option<Image>> {
        read(&self.record_file(id))
    }

    pub fn save(&self, id: &str, image: &Image) -> Result<()> {
        let file = self.record_file(id);
        files::replace(&file, &serde_json::to_vec(image).unwrap_or_default()).map_err(at(&file))
    }

    pub fn about(&self, id: &str) -> Result<Option<SandboxRecord>> {
        read(&self.sandbox(id).join(ABOUT))
    }

    pub fn sandboxes(&self) -> impl Iterator<Item = (String, SandboxRecord)> {
        names(self.top.join("sandboxes")).filter_map(|id| self.about(&id).ok()?.map(|it| (id, it)))
    }

    fn record_ids(&self) -> impl Iterator<Item = String> {
        names(self.top.join("records"))
            .filter_map(|name| Some(name.strip_suffix(".json")?.to_owned()))
    }

    pub fn images(&self) -> impl Iterator<Item = (String, Image)> {
        let ids = self.record_ids().filter(|id| id.starts_with("image-"));
        ids.filter_map(|id| self.record(&id).ok()?.map(|it| (id, it)))
    }

    /// A notice, if a sandbox of this name has files over another image.
    pub fn other_image_notice(&self, name: &str) -> Option<String> {
        let (id, about) = self.sandboxes().find(|it| it.1.name == name && it.1.is_persistent)?;
        Some(format!(
            "The image has changed, so this is a new sandbox. What was written over {} is still in \
             {id}: go back to that image, or remove it with `errand sandbox rm --data {id}`.",
            about.image.name
        ))
    }

    pub async fn remove_snapshot(&self, id: &str) -> Result<()> {
        let removed = self.remove_record(id).await;
        // An unfinished snapshot has no record, but may have left a draft.
        if removed.is_err() {
            self.collect().await?;
        }
        removed
    }

    pub async fn remove_record(&self, id: &str) -> Result<()> {
        if !self.record_ids().any(|it| it == id) {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("{} has no {id}", self.top.display()),
            ));
        }
        let file = self.record_file(id);
        fs::remove_file(&file).map_err(at(&file))?;
        self.collect().await
    }

    /// Removes a sandbox's directory. A session that starts meanwhile gets a new one.
    pub async fn discard(&self, directory: &Path) -> Result<()> {
        let (layers_stay, draft) = (self.keep_layers().await?, self.draft()?);
        if fs::rename(directory, &draft).is_ok() {
            self.tools.run("remove", &[draft], "remove the sandbox's files").await?;
        }
        drop(layers_stay);
        self.collect().await
    }

    /// Removes the drafts, and the layers that no record and no sandbox has.
    async fn collect(&self) -> Result<()> {
        let lock = self.top.join("lock");
        let Ok(alone) = tokio::time::timeout(LOCK_TIMEOUT, host::lock(&lock, File::try_lock)).await
        else {
            return Ok(());
        };
        let (alone, mut wanted) = (alone.map_err(at(&lock))?, HashSet::new());
        for id in self.record_ids() {
            wanted.extend(self.record(&id)?.into_iter().flat_map(|it| it.layers));
        }
        for id in names(self.top.join("sandboxes")) {
            wanted.extend(self.about(&id)?.into_iter().flat_map(|it| it.image.layers));
        }
        for name in names(self.layers()).filter(|name| !wanted.contains(name)) {
            let layer = self.layers().join(name);
            fs::rename(&layer, self.draft()?).map_err(at(&layer))?;
        }
        let drafts = self.top.join("drafts");
        let drafts = Vec::from_iter(names(drafts.clone()).map(|name| drafts.join(name)));
        drop(alone);
        if !drafts.is_empty() {
            self.tools.run("remove", &drafts, "remove the unused layers").await?;
        }
        Ok(())
    }
}
