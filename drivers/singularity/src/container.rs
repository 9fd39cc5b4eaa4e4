//! A running container, as a transport.

use std::fs::File;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use errand_core::{Channel, Error, ErrorKind, Facts, Result, Transport};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::ChildStdin;
use tokio::time::{Instant, sleep};

use crate::door::Door;
use crate::store::{self, Manifest, PAUSE, Store};

/// How long a container gets to stop by itself, and then to die.
const GRACE: Duration = Duration::from_secs(10);

pub struct Container {
    pub store: Store,
    pub manifest: Manifest,
    pub door: Door,
    /// A throwaway container ends when this closes, as it does when errand dies.
    lifeline: Mutex<Option<ChildStdin>>,
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Container {
    /// The container that `manifest` describes. It may have stopped.
    pub fn new(store: Store, manifest: Manifest, lifeline: Option<ChildStdin>) -> Self {
        let door = Door::of(&store.dir.join(&manifest.run));
        Self { store, manifest, door, lifeline: Mutex::new(lifeline) }
    }

    /// The error for a container that another machine runs on this shared directory.
    pub fn elsewhere(&self) -> Option<Error> {
        let Manifest { name, host, .. } = &self.manifest;
        let why = format!(
            "the sandbox {name} is running on {host}, and two containers cannot share an \
             overlay: use it from there, or choose another terminal.sandbox"
        );
        let away = *host != host_name() && !self.door.is_open() && self.store.is_alive();
        away.then(|| Error::new(ErrorKind::Unavailable, why))
    }

    /// Ends the container and all in it, and waits until it is cleared away.
    pub async fn stop(&self) -> Result<()> {
        // Opened first, since a throwaway's directory goes with it.
        let alive = File::open(self.store.alive_path()).ok();
        let running = || alive.as_ref().is_some_and(store::is_locked) || self.door.is_open();
        let _ = self.door.order("stop").await;
        self.lifeline.lock().unwrap_or_else(PoisonError::into_inner).take();
        if ends(&running).await {
            return Ok(());
        }
        // While the warden holds its lock, its pid is nobody else's.
        if alive.as_ref().is_some_and(store::is_locked)
            && self.manifest.host == host_name()
            && let Some(warden) = i32::try_from(self.manifest.warden).ok().filter(|pid| *pid > 1)
            && let Some(warden) = Pid::from_raw(warden)
        {
            let _ = kill_process_group(warden, Signal::KILL);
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
        self.door.spawn(argv).await
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id.clone_from(&self.store.id);
        facts.notices.extend_from_slice(&self.manifest.notices);
    }

    async fn close(&self) -> Result<()> {
        if self.manifest.persistent { Ok(()) } else { self.stop().await }
    }
}
