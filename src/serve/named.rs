//! A background errand that holds one session by name, for any number of clients in turn or at once.
//!
//! It speaks the frames of [`rpc`](super::rpc). It first sends an event with [`SessionInfo`]. That
//! event and the request `"close"` keep their form in every release, so that any errand can list
//! and close any session.

mod address;
mod client;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use errand::{CancellationToken, Config, Error, Session};
use futures::StreamExt;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio_util::task::TaskTracker;

pub use self::address::{Address, Lock};
pub use self::client::Client;
use super::rpc::{self, Exchange, Frame, Kind, Outcome, Peer, Sessions};

/// How often the server checks whether it is idle.
const TICK: Duration = Duration::from_millis(500);

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct SessionInfo {
    pub name: String,
    pub version: String,
    pub pid: u32,
    pub backend: String,
    pub started: String,
    /// The working directory of the command that started the session.
    pub directory: String,
    /// As [`Config::project`].
    pub project: String,
    pub config: Option<String>,
    /// How many commands and requests it is running. An MCP server counts, as does a program that has joined.
    pub clients: usize,
    pub jobs: usize,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub identity: BTreeMap<String, String>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request<T> {
    Run(T),
    Close,
}

/// Identifies this build. Two builds of one version can differ, so it includes the executable's
/// size.
pub fn version() -> String {
    let own = if cfg!(target_os = "linux") {
        Ok("/proc/self/exe".into())
    } else {
        std::env::current_exe()
    };
    let size = own.and_then(|path: PathBuf| path.metadata()).map_or(0, |about| about.len());
    format!("{}+{size}", env!("CARGO_PKG_VERSION"))
}

pub struct Server {
    session: Session,
    about: Mutex<SessionInfo>,
    /// The number of running commands, and the last time that a command ended or a job was running.
    activity: Mutex<(usize, Instant)>,
    stop: CancellationToken,
}

impl Server {
    pub fn new(
        name: &str,
        session: Session,
        config: &Config,
        stop: CancellationToken,
    ) -> Result<Arc<Self>, Error> {
        let about = SessionInfo {
            name: name.into(),
            version: version(),
            pid: std::process::id(),
            backend: session.names().0.into(),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            directory: std::env::current_dir().unwrap_or_default().to_string_lossy().into(),
            project: config.project().to_string_lossy().into(),
            config: config.path().map(|path| path.to_string_lossy().into()),
            identity: config.identity()?,
            ..SessionInfo::default()
        };
        Ok(Arc::new(Self {
            session,
            about: about.into(),
            activity: Mutex::new((0, Instant::now())),
            stop,
        }))
    }

    /// Serves until the session is closed or idle. `run` handles a client's command. `listen_again`
    /// returns a new listener if the old socket was deleted, and fails if clients can no longer
    /// reach this server.
    pub async fn serve<T, F>(
        self: Arc<Self>,
        mut listener: UnixListener,
        mut listen_again: impl FnMut() -> Result<Option<UnixListener>, Error>,
        run: impl Fn(T, Exchange) -> F + Clone + Send + Sync + 'static,
    ) where
        T: DeserializeOwned + Send + 'static,
        F: Future<Output = Outcome> + Send + 'static,
    {
        let (connections, mut ticks) = (TaskTracker::new(), tokio::time::interval(TICK));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        // A client that has joined the session may close it.
        let mut closed = self.session.events().count();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = self.stop.cancelled() => break,
                _ = &mut closed => break self.stop.cancel(),
                _ = ticks.tick() => {
                    let is_over = match listen_again() {
                        Ok(new) => {
                            listener = new.unwrap_or(listener);
                            self.is_idle()
                        }
                        Err(_) => true,
                    };
                    if is_over && connections.is_empty() {
                        break;
                    }
                    continue;
                }
            };
            let Ok((socket, _)) = accepted else {
                tokio::time::sleep(TICK).await;
                continue;
            };
            if super::sockets::trusted_peer(&socket).is_none() {
                continue;
            }
            let (input, output) = socket.into_split();
            let (peer, server, run) = (Peer::start(output), self.clone(), run.clone());
            let (clients, jobs) = (self.activity.lock().0, self.session.running_jobs());
            peer.send(
                Kind::Event,
                0,
                &SessionInfo { clients, jobs, ..self.about.lock().clone() },
                Bytes::new(),
            );
            let joined = Arc::new(Sessions::joining(self.session.clone()));
            let answer = move |exchange, frame| {
                server.clone().answer(exchange, frame, joined.clone(), run.clone())
            };
            connections.spawn(rpc::converse(input, peer, self.stop.clone(), answer));
        }
        drop(listener);
        connections.close();
        // Ignore the result. A client that asked for the close has already received it.
        let _ = tokio::join!(self.session.close(), connections.wait());
        // Give the last replies time to be written.
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    /// Runs `save`, which writes a change in the session to the config file. Then updates the
    /// session's identity, so that commands that read the new file can still join. `read` loads the
    /// config as it is now.
    pub fn while_saving<T>(
        &self,
        read: impl Fn() -> Result<Config, Error>,
        save: impl FnOnce() -> T,
    ) -> T {
        let (mut about, identity) = (self.about.lock(), || read().ok()?.identity().ok());
        // Another session may have saved the same change a moment ago.
        let but_the_list = |mut all: BTreeMap<String, String>| {
            all.remove("egress.allow");
            all
        };
        let was_current =
            identity().map(but_the_list) == Some(but_the_list(about.identity.clone()));
        let saved = save();
        if let Some(identity) = identity().filter(|_| was_current) {
            about.identity = identity;
        }
        saved
    }

    fn is_idle(&self) -> bool {
        let (commands, since) = &mut *self.activity.lock();
        if *commands > 0 || self.session.running_jobs() > 0 {
            *since = Instant::now();
        }
        since.elapsed() > self.session.idle_limit()
    }

    async fn answer<T: DeserializeOwned, F: Future<Output = Outcome>>(
        self: Arc<Self>,
        exchange: Exchange,
        frame: Frame,
        joined: Arc<Sessions>,
        run: impl Fn(T, Exchange) -> F,
    ) -> Outcome {
        struct Running(Arc<Server>);
        impl Drop for Running {
            fn drop(&mut self) {
                let activity = &mut *self.0.activity.lock();
                *activity = (activity.0 - 1, Instant::now());
            }
        }
        let request = serde_json::from_slice(&frame.json);
        if let Ok(Request::Close) = request {
            let closed = self.session.close().await;
            self.stop.cancel();
            return Ok(closed.map(|()| Default::default())?);
        }
        self.activity.lock().0 += 1;
        let _running = Running(self);
        let Ok(Request::Run(work)) = request else {
            return rpc::run(joined, exchange, frame).await;
        };
        run(work, exchange).await
    }
}
