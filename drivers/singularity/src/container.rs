//! A running container, as a transport.

use std::fs::File;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use errand_autorun::Watch;
use errand_core::images::DEFAULT_HOME;
use errand_core::keys::MEMORY;
use errand_core::{Channel, Delivery, Error, ErrorKind, Facts, Guest, Observer, Result, Transport};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::ChildStdin;
use tokio::time::{Instant, sleep};

use crate::spawner::{MOUNT, Spawner};
use crate::store::{self, Manifest, PAUSE, Store};

/// How long to wait for a container to stop when asked, and again after it is killed.
const GRACE: Duration = Duration::from_secs(10);

pub const PROTECTED: &str =
    "The user can allow a path by binding it at its own place in terminal.singularity_binds.";

pub struct Container {
    pub store: Store,
    pub manifest: Manifest,
    pub spawner: Spawner,
    /// A throwaway container ends when this closes, as it does when errand dies.
    lifeline: Mutex<Option<ChildStdin>>,
    /// Watches the project, if the container has one bound.
    pub watch: OnceLock<Arc<Watch>>,
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Container {
    /// The container that `manifest` describes. It may have stopped.
    pub fn new(store: Store, manifest: Manifest, lifeline: Option<ChildStdin>) -> Self {
        let spawner = Spawner::of(&store.dir.join(&manifest.run));
        Self { store, manifest, spawner, lifeline: Mutex::new(lifeline), watch: OnceLock::new() }
    }

    /// An error, if another machine that shares this directory is running the container.
    pub fn other_machine_error(&self) -> Option<Error> {
        let Manifest { name, host, .. } = &self.manifest;
        let why = format!(
            "the sandbox {name} is running on {host}, and two containers cannot share an \
             overlay: use it from there, or choose another terminal.sandbox"
        );
        let away = *host != host_name() && !self.spawner.is_listening() && self.store.is_alive();
        away.then(|| Error::new(ErrorKind::Unavailable, why))
    }

    /// Stops the container and its processes, and waits until its files are cleaned up.
    pub async fn stop(&self) -> Result<()> {
        // Open it first, since a throwaway container's directory is removed when it stops.
        let alive = File::open(self.store.alive_path()).ok();
        let running =
            || alive.as_ref().is_some_and(store::is_locked) || self.spawner.is_listening();
        let _ = self.spawner.order("stop").await;
        self.lifeline.lock().take();
        if ends(&running).await {
            return Ok(());
        }
        // While the wrapper holds its lock it is alive, so its pid cannot have been reused.
        if alive.as_ref().is_some_and(store::is_locked)
            && self.manifest.host == host_name()
            && let Some(wrapper) = i32::try_from(self.manifest.wrapper).ok().filter(|pid| *pid > 1)
            && let Some(wrapper) = Pid::from_raw(wrapper)
        {
            let _ = kill_process_group(wrapper, Signal::KILL);
        }
        if !ends(&running).await {
            let why = format!("the container of {} does not stop", self.store.dir.display());
            return Err(Error::new(ErrorKind::Other, why));
        }
        if self.manifest.persistent {
            self.store.sweep().await
        } else {
            store::remove(&self.store.dir).await
        }
    }
}

async fn ends(running: &(impl Fn() -> bool + Sync)) -> bool {
    let deadline = Instant::now() + GRACE;
    while running() && Instant::now() < deadline {
        sleep(PAUSE).await;
    }
    !running()
}

#[async_trait]
impl Transport for Container {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        self.spawner.spawn(argv).await
    }

    fn delivery(&self) -> Delivery {
        let place = |guest: &Guest| Delivery::Placed(format!("{MOUNT}/{}", guest.name()));
        Guest::for_the_host().map_or(Delivery::Sent, place)
    }

    fn observer(&self) -> Option<Arc<dyn Observer>> {
        Some(self.watch.get()?.clone())
    }

    fn describe(&self, facts: &mut Facts) {
        if self.watch.get().is_some() {
            errand_autorun::explain_covers(facts, PROTECTED);
        }
        facts.id.clone_from(&self.store.id);
        facts.notices.extend_from_slice(&self.manifest.notices);
        if let Some(user) = self.manifest.user.as_ref().filter(|_| facts.home == DEFAULT_HOME) {
            facts.notices.push(format!(
                "Apptainer runs commands as you, and you cannot write to the home of the image's \
                 user, {user}, so the home is {DEFAULT_HOME}: build the image without root, or add \
                 --fakeroot to terminal.singularity_extra_args"
            ));
        }
        let is_unapplied = self.manifest.notices.iter().any(|it| it.contains(MEMORY.name));
        facts.limits.memory = (!is_unapplied).then_some(MEMORY.name);
    }

    async fn can_reconnect(&self) -> Result<bool> {
        Ok(!self.manifest.persistent && self.spawner.is_listening())
    }

    async fn close(&self) -> Result<()> {
        let stopped = if self.manifest.persistent { Ok(()) } else { self.stop().await };
        if let Some(watch) = self.watch.get() {
            watch.finish().await;
        }
        stopped
    }
}
