//! Removes containers that have no lifeline to end them, even if errand is killed. Those are a
//! Compose project, and a throwaway container whose first process is the image's entrypoint.
#![allow(unsafe_code, reason = "a constructor takes the program over before its `main`")]

use std::collections::HashMap;
use std::fs;
use std::io::{self, PipeWriter};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::query_parameters::{
    ListContainersOptions, ListImagesOptions, ListNetworksOptions, ListVolumesOptions,
    RemoveImageOptions,
};
use errand_core::{Error, ErrorKind, Result};
use errand_native::ThisProgram;
use futures::future::try_join_all;

use crate::discovery::Endpoint;
use crate::engine::{Engine, Force};
use crate::volumes;

/// The environment variable that gives the sweeper's process the path of the record.
const VARIABLE: &str = "ERRAND_INTERNAL_ENGINE_SWEEP";
/// How long the engine may take to finish what a killed errand had asked for.
const IN_FLIGHT: Duration = Duration::from_secs(2);

/// The loader calls this before `main`, in every program that holds this crate.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static BEFORE_MAIN: extern "C" fn() = sweep_if_asked;

/// A shell that waits for this value to be dropped, and sweeps unless that has been done.
pub struct Sweeper {
    engine: Engine,
    /// The name and value of the label that marks what to remove.
    label: (String, String),
    /// A private directory that is also removed.
    pub directory: PathBuf,
    /// The shell also waits for any process that holds a copy of this.
    pub lifeline: PipeWriter,
}

impl Sweeper {
    pub fn start(engine: &Engine, label: (&str, &str)) -> Result<Self> {
        let start = || {
            let program = ThisProgram::find(&BEFORE_MAIN)?;
            let directory = tempfile::Builder::new().prefix("errand-sweep-").tempdir()?;
            let record = directory.path().join("record");
            fs::write(&record, serde_json::to_vec(&(&engine.endpoint, label))?)?;
            let (watched, lifeline) = io::pipe()?;
            program.sweeper(VARIABLE, &record).stdin(watched).spawn()?;
            let (engine, label) = (engine.clone(), (label.0.into(), label.1.into()));
            io::Result::Ok(Self { engine, label, directory: directory.keep(), lifeline })
        };
        start().map_err(|why| {
            let why = format!("cannot start the process that cleans up if errand is killed: {why}");
            Error::new(ErrorKind::Unavailable, why)
        })
    }

    pub async fn sweep(&self) -> Result<()> {
        sweep(&self.engine, &self.label).await?;
        let _ = fs::remove_dir_all(&self.directory);
        Ok(())
    }
}

async fn sweep(engine: &Engine, (name, value): &(String, String)) -> Result<()> {
    let (api, failed) = (&engine.api, |why| engine.failure("remove the containers", &why));
    let only = |kind: &str, text| Some(HashMap::from([(kind.to_owned(), vec![text])]));
    let filters = || only("label", format!("{name}={value}"));
    let all = ListContainersOptions { all: true, filters: filters(), ..Default::default() };
    let containers = api.list_containers(Some(all)).await.map_err(failed)?;
    let ids = containers.iter().filter_map(|it| it.id.as_deref());
    try_join_all(ids.map(|id| engine.remove(id, Force::EvenIfRunning))).await?;
    let networks = api.list_networks(Some(ListNetworksOptions { filters: filters() }));
    for id in networks.await.map_err(failed)?.into_iter().filter_map(|it| it.id) {
        engine.found("remove the network", api.remove_network(&id).await)?;
    }
    let found = api.list_volumes(Some(ListVolumesOptions { filters: filters() }));
    for volume in found.await.map_err(failed)?.volumes.unwrap_or_default() {
        volumes::remove(engine, &volume.name).await?;
    }
    // Compose names what it builds after the project. The engine's cache keeps the work.
    let built = ListImagesOptions {
        filters: only("reference", format!("{value}-*")),
        ..Default::default()
    };
    let images = api.list_images(Some(built)).await.map_err(failed)?;
    for tag in images.iter().flat_map(|it| &it.repo_tags).filter(|it| it.contains(&**value)) {
        let options = RemoveImageOptions { force: true, noprune: true, ..Default::default() };
        let _ = api.remove_image(tag, Some(options), None).await;
    }
    Ok(())
}

extern "C" fn sweep_if_asked() {
    let Some(record) = std::env::var_os(VARIABLE).filter(|_| !ThisProgram::is_privileged()) else {
        return;
    };
    let stored = fs::read(&record).unwrap_or_default();
    if let Ok((endpoint, label)) = serde_json::from_slice::<(Endpoint, _)>(&stored)
        && let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build()
    {
        let _ = runtime.block_on(async {
            let engine = Engine::new(endpoint)?;
            let _ = sweep(&engine, &label).await;
            tokio::time::sleep(IN_FLIGHT).await;
            sweep(&engine, &label).await
        });
        let _ = fs::remove_dir_all(Path::new(&record).with_file_name(""));
    }
    // SAFETY: it ends the process without the exit handlers of a program that never started.
    unsafe { libc::_exit(0) }
}
