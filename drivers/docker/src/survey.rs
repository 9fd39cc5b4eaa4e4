//! Inspects an image's files, through a container that is never started. That is as slow as
//! starting one, so the results are cached on the host.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use bollard::models::HostConfig;
use bollard::query_parameters::DownloadFromContainerOptions;
use errand_core::images::{DEFAULT_HOME, NO_HOMES};
use errand_core::{Result, random_hex};
use futures::StreamExt;
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;

use crate::engine::{Engine, Force};
use crate::mounts::Mounts;
use crate::options::Options;
use crate::spec::Spec;

const MAX_PASSWD: usize = 4 << 20;
/// Room for the archive of an empty directory, with its extended attributes.
const MAX_LISTING: usize = 64 << 10;
const MAX_REMEMBERED: usize = 64;
/// The format version, with which a cache file's name starts, and the most files to keep.
const FORMAT: u32 = 2;
const MAX_KEPT: usize = 4096;

/// An image's id names its content, so sessions that start together share one survey.
static KNOWN: Mutex<BTreeMap<String, Arc<OnceCell<Survey>>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Deserialize, Serialize)]
pub struct Survey {
    /// Whether the user is in the image's passwd.
    pub has_account: bool,
    pub home: String,
    /// Those of [`Mounts::deciding_dirs`] in which the image has files. Empty for a persistent
    /// sandbox.
    pub filled: Vec<String>,
    /// Those of the spec's Java trust stores that are plain files.
    pub java_stores: Vec<String>,
}

impl Survey {
    /// The removal of its container is left to `chores`.
    pub async fn of(
        engine: &Engine,
        spec: &Spec,
        options: &Options,
        chores: &TaskTracker,
    ) -> Result<Self> {
        let Spec { body, user, named_home, persistent, java_stores, .. } = spec;
        let key = format!("{:?}", (&body.image, user, named_home, persistent, java_stores));
        let name = format!("{FORMAT}-{}.json", hex::encode(&Sha256::digest(&key)[..16]));
        let file = options.surveys.as_ref().map(|dir| dir.join(name));
        let cell = {
            let mut known = KNOWN.lock();
            if known.len() >= MAX_REMEMBERED {
                known.clear();
            }
            known.entry(key).or_default().clone()
        };
        let recall_or_take = async || {
            if let Some(survey) = file.as_deref().and_then(Self::recall) {
                return Ok(survey);
            }
            let survey = Self::take(engine, spec, options, chores).await?;
            // If it cannot be saved, the next process surveys the image again.
            let _ = file.map(|file| survey.keep(&file));
            Ok(survey)
        };
        cell.get_or_try_init(recall_or_take).await.cloned()
    }

    fn recall(file: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(file).ok()?).ok()
    }

    /// Saves the survey. The write need not be atomic, since a truncated file does not parse.
    fn keep(&self, file: &Path) -> io::Result<()> {
        let dir = file.parent().unwrap_or(file);
        if fs::read_dir(dir).is_ok_and(|files| files.count() >= MAX_KEPT) {
            fs::remove_dir_all(dir)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        fs::write(file, serde_json::to_vec(self)?)
    }

    async fn take(
        engine: &Engine,
        spec: &Spec,
        options: &Options,
        chores: &TaskTracker,
    ) -> Result<Self> {
        let body = spec.never_started(HostConfig::default());
        let name = format!("errand-survey-{}", random_hex(12));
        let made = engine.create(&name, options.platform.as_ref().map(|it| &*it.name), body).await;
        made.map_err(|error| {
            engine.failure("look into the image (terminal.docker_image)", &error)
        })?;
        let survey = Self::read(engine, &name, spec).await;
        let engine = engine.clone();
        chores.spawn(async move {
            if let Err(error) = engine.remove(&name, Force::EvenIfRunning).await {
                tracing::warn!(container = name, %error, "a container that never ran stays");
            }
        });
        survey
    }

    async fn read(engine: &Engine, container: &str, spec: &Spec) -> Result<Self> {
        let archive = download(engine, container, "/etc/passwd", MAX_PASSWD).await?;
        let mut passwd = Vec::new();
        if let Some(mut entry) =
            tar::Archive::new(&archive[..]).entries().into_iter().flatten().flatten().next()
        {
            let _ = entry.read_to_end(&mut passwd);
        }
        let passwd = String::from_utf8_lossy(&passwd);
        let listed = home_of(&spec.user, &passwd);
        let usable = listed.filter(|home| home.starts_with('/') && !NO_HOMES.contains(home));
        let home = spec.named_home.as_deref().or(usable).unwrap_or(DEFAULT_HOME);

        let places = Mounts::deciding_dirs(home).into_iter().filter(|_| !spec.persistent);
        let if_filled = |dir: &str| {
            let dir = dir.to_owned();
            async move {
                let start = download(engine, container, &format!("{dir}/."), MAX_LISTING).await?;
                let mut archive = tar::Archive::new(&start[..]);
                let mut entries = archive.entries().into_iter().flatten().flatten();
                // Podman leaves out the directory's own entry.
                let is_inside = |path: &[u8]| !path.iter().all(|byte| b"./".contains(byte));
                Result::<_>::Ok(entries.any(|entry| is_inside(&entry.path_bytes())).then_some(dir))
            }
        };
        let filled = try_join_all(places.map(if_filled)).await?.into_iter().flatten().collect();
        let if_plain = async |path: &String| {
            let start = download(engine, container, path, MAX_LISTING).await?;
            let mut archive = tar::Archive::new(&start[..]);
            let first = archive.entries().into_iter().flatten().flatten().next();
            Result::<_>::Ok(
                first.filter(|it| it.header().entry_type().is_file()).map(|_| path.clone()),
            )
        };
        let mut java_stores = Vec::new();
        for path in &spec.java_stores {
            java_stores.extend(if_plain(path).await?);
        }
        Ok(Self { has_account: listed.is_some(), home: home.into(), filled, java_stores })
    }
}

/// The start of a tar archive of `path`, which is empty if there is no such thing.
async fn download(engine: &Engine, container: &str, path: &str, most: usize) -> Result<Vec<u8>> {
    let options = DownloadFromContainerOptions { path: path.into() };
    let mut pieces = engine.api.download_from_container(container, Some(options));
    let mut start = Vec::new();
    while start.len() < most
        && let Some(piece) = pieces.next().await
    {
        start.extend(engine.found(&format!("read the image's {path}"), piece)?.unwrap_or_default());
    }
    Ok(start)
}

/// Looks up the home of `NAME[:GROUP]` or `UID[:GROUP]`. An empty user means root.
fn home_of<'a>(user: &str, passwd: &'a str) -> Option<&'a str> {
    let user = user.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
    passwd.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, uid, _, _, home, ..] if name == user || uid == user => {
            Some(home.trim_end_matches('/'))
        }
        _ => None,
    })
}
