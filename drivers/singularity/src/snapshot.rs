//! Snapshots, as copies of a sandbox's overlay. This is format 1.
//!
//! ```text
//! snapshots/ID/about.json   the image that it lies over
//!              upper/       all that was written
//!              run/         what the container had in /tmp and /var/tmp, which are mounts
//! ```
//!
//! Each new sandbox starts with a copy. Mounting `upper` below its own would be faster, but under
//! Apptainer's overlay a directory of a lower layer cannot always be removed.

use std::fs;
use std::path::{Path, PathBuf};

use errand_core::container::Pause;
use errand_core::host::blocking;
use errand_core::{Backend, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::options::Options;
use crate::store::{self, Layout, Store, at};

const FORMAT: u32 = 1;
/// What Apptainer makes in its work directory, for the container's temporary files.
const TEMPORARY: [&str; 2] = ["tmp", "var_tmp"];

#[derive(Deserialize, Serialize)]
struct SnapshotRecord {
    format: u32,
    image: PathBuf,
}

pub fn directory(options: &Options, id: &str) -> PathBuf {
    options.scratch_dir.join("snapshots").join(id)
}

/// The base image of a snapshot.
pub fn image(options: &Options, id: &str) -> Result<PathBuf> {
    let file = directory(options, id).join("about.json");
    let why = match errand_core::host::parse_record(&fs::read(&file).map_err(at(&file))?, FORMAT) {
        Ok(SnapshotRecord { image, .. }) if image.exists() => return Ok(image),
        Ok(SnapshotRecord { image, .. }) => format!("lies over {}, which is gone", image.display()),
        Err(why) => format!("{why} ({})", file.display()),
    };
    Err(Error::new(ErrorKind::Unavailable, format!("the snapshot {id} {why}")))
}

/// Copies each source directory that exists onto its destination.
async fn copy(pairs: Vec<(PathBuf, PathBuf)>) -> Result<()> {
    blocking(move || {
        for (from, to) in pairs.iter().filter(|it| it.0.exists()) {
            store::make_dir(to)?;
            #[cfg(target_os = "linux")]
            errand_native::layers::copy(from, to)
                .map_err(|why| Error::io("cannot copy the sandbox's files", &why))?;
            #[cfg(not(target_os = "linux"))]
            let _ = from;
        }
        Ok(())
    })
    .await
}

pub async fn save(options: &Options, backend: &dyn Backend, id: &str) -> Result<()> {
    let lost = || Error::new(ErrorKind::Lost, "the sandbox has ended");
    let (store, to) =
        (Store::new(&options.scratch_dir, &backend.facts().id), directory(options, id));
    let manifest = store.manifest()?.ok_or_else(lost)?;
    let Some(image) = manifest.image_path.filter(|_| manifest.layout == Layout::Overlay) else {
        let why = "a snapshot needs an overlay, and this container has none, or an older errand started it";
        return Err(Error::new(ErrorKind::Unsupported, why));
    };
    let mut pairs = vec![(store.dir.join("overlay/upper"), to.join("upper"))];
    pairs.extend(
        TEMPORARY.map(|it| (store.dir.join(&manifest.run).join(it), to.join("run").join(it))),
    );
    let pause = Pause::begin(backend, &*backend.transport().ok_or_else(lost)?).await?;
    copy(pairs).await?;
    pause.end().await;
    let (file, about) = (to.join("about.json"), SnapshotRecord { format: FORMAT, image });
    fs::write(&file, serde_json::to_vec(&about).unwrap_or_default()).map_err(at(&file))
}

/// Gives a new container the files of `snapshot`.
pub async fn fill(snapshot: &Path, store: &Store, run_dir: &Path) -> Result<()> {
    let mut pairs =
        Vec::from(TEMPORARY.map(|it| (snapshot.join("run").join(it), run_dir.join(it))));
    pairs.push((snapshot.join("upper"), store.dir.join("overlay/upper")));
    copy(pairs).await
}

pub async fn remove(options: &Options, id: &str) -> Result<()> {
    match directory(options, id) {
        found if found.exists() => store::remove(&found).await,
        missing => {
            Err(Error::new(ErrorKind::NotFound, format!("there is no {}", missing.display())))
        }
    }
}
