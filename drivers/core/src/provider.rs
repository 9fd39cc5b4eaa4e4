//! Drivers, and the providers that open, list and destroy their sandboxes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use crate::images::Mode;
use crate::{Backend, Error, ErrorKind, Key, NoticeSink, ProgressSink, Result, Settings, keys};

/// One value of `terminal.backend`.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Driver {
    /// The value that selects it.
    pub name: &'static str,
    /// The settings that it reads.
    pub keys: &'static [&'static Key],
    /// Checks the settings and makes the provider, without contacting the target.
    pub build: fn(&Settings) -> Result<Arc<dyn Provider>>,
}

impl Driver {
    /// Describes a driver.
    pub const fn new(
        name: &'static str,
        keys: &'static [&'static Key],
        build: fn(&Settings) -> Result<Arc<dyn Provider>>,
    ) -> Self {
        Self { name, keys, build }
    }
}

/// Opens, lists and destroys the sandboxes of one configured backend.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Connects to the sandbox, starting it if need be. A failure leaves nothing behind.
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>>;

    /// Where the sandboxes are, for a person: an engine's socket, or `user@host:port`.
    async fn endpoint(&self) -> Result<String>;

    /// What a model should know, in a few short sentences: where commands run, and what is closed
    /// there. It comes from the settings alone.
    fn description(&self) -> Option<String> {
        None
    }

    /// What an owner should know before relying on this driver.
    fn caveat(&self) -> Option<String> {
        None
    }

    /// Whether its sandboxes have no network when the settings' boundary asks for that.
    fn can_close_network(&self) -> bool {
        false
    }

    /// Whether what a session leaves running outlives it, given whether the sandbox is persistent.
    fn keeps_processes(&self, _persistent: bool) -> bool {
        false
    }

    /// Whether several sessions can be in one sandbox at once, given whether it is persistent.
    fn shares_sandboxes(&self, persistent: bool) -> bool {
        self.keeps_processes(persistent)
    }

    /// Whether a sandbox of this name, or its data, already exists before a session opens it.
    async fn has_sandbox(&self, _name: &str) -> Result<bool> {
        Ok(true)
    }

    /// The writable mounts that a throwaway sandbox shares with others. `None` if it shares all its
    /// files.
    fn mounts(&self) -> Option<Vec<Mount>> {
        None
    }

    /// Whether its sandboxes can mount a host directory in place of the project, as
    /// [`OpenRequest::copy`] asks. If not, the copy's files are uploaded instead.
    fn shows_copies(&self) -> bool {
        false
    }

    /// The host's paths that the settings hide from its sandboxes. A copy leaves them out. It may block.
    fn hidden_paths(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Whether it supports this key, which is [`keys::BUILD`], [`keys::COMPOSE`] or
    /// [`keys::SNAPSHOT`]. A session refuses a config that sets an unsupported one.
    fn takes(&self, _key: &Key) -> bool {
        false
    }

    /// The name of its sandbox among [`services`](Self::services), which also selects its target.
    fn service(&self) -> Option<&str> {
        None
    }

    /// The other machines that start and end with its sandbox, by name. Each becomes a target.
    fn services(&self) -> Vec<(String, Arc<dyn Provider>)> {
        Vec::new()
    }

    /// Saves the whole filesystem of a sandbox that it has opened, so that a request with this `id` in
    /// [`OpenRequest::snapshot`] starts from it.
    async fn snapshot(&self, _backend: &dyn Backend, _id: &str) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this backend has no snapshots"))
    }

    /// Removes what [`snapshot`](Self::snapshot) saved, or began to save.
    async fn remove_snapshot(&self, id: &str) -> Result<()> {
        Err(Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}")))
    }

    /// Releases whatever the provider holds for a session besides the backend. By then the backend
    /// has closed, or was never opened.
    async fn close(&self) -> Result<()> {
        Ok(())
    }

    /// The sandboxes and the persistent data that errand made here.
    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        Ok(Vec::new())
    }

    /// Those of [`list`](Self::list) that serve this `terminal.sandbox`.
    async fn list_named(&self, name: &str) -> Result<Vec<SandboxInfo>> {
        Ok(self.list().await?.into_iter().filter(|it| it.name == name).collect())
    }

    /// Stops and removes something that [`list`](Self::list) gave.
    async fn destroy(&self, sandbox: &SandboxInfo, _removal: Removal) -> Result<()> {
        Err(Error::new(ErrorKind::NotFound, format!("there is no sandbox {}", sandbox.id)))
    }
}

/// Files from outside a sandbox, and where they are in it.
#[derive(Clone, Debug)]
pub struct Mount {
    /// A path on the host, or another name for the source of the files.
    pub source: String,
    /// The path in the sandbox.
    pub target: String,
}

impl Mount {
    /// Parses `SOURCE[:TARGET[:OPTIONS]]`. Returns `None` for a read-only mount.
    pub fn of_bind(bind: &str) -> Option<Self> {
        let mut parts = bind.split(':');
        let source = parts.next()?;
        let target = parts.next().unwrap_or(source);
        let is_read_only = parts.flat_map(|flags| flags.split(',')).any(|flag| flag == "ro");
        (!is_read_only).then(|| Self { source: source.into(), target: target.into() })
    }
}

/// A copy of the project on the host, for a driver that [shows copies](Provider::shows_copies).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ProjectCopy {
    /// The top of the project, with links resolved.
    pub top: PathBuf,
    /// The copy's directory, which the sandbox is to see at `top`.
    pub files: PathBuf,
    /// The project's directories and files that are left empty in the copy. The sandbox is to see
    /// the real ones, and must not change them.
    pub lent: Vec<PathBuf>,
    /// Where to keep what the sandbox writes in the `lent` directories. Each gets `DIGEST/upper`
    /// here, where `DIGEST` is the first 16 hexadecimal digits of the SHA-256 of its path.
    pub layers: PathBuf,
    /// git's objects, each directory with the path at which the sandbox is to read it.
    pub objects: Vec<(PathBuf, PathBuf)>,
}

/// How much [`Provider::destroy`] removes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    /// The sandbox, but not its persistent data.
    KeepData,
    /// The sandbox and its persistent data.
    WithData,
}

/// A sandbox, or the persistent data that one left.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its name at the provider.
    pub id: String,
    /// The `terminal.sandbox` that it serves.
    pub name: String,
    /// The provider's word for its state, such as `running`, `stopped` or `data only`.
    pub state: String,
    /// The image that it runs.
    pub image: String,
    /// Whether a session may be using it. Pruning leaves these alone.
    pub in_use: bool,
    /// Whether it has persistent data.
    pub has_data: bool,
}

/// One session's request for its sandbox.
#[derive(Clone)]
#[non_exhaustive]
pub struct OpenRequest {
    /// The sandbox's name: letters, digits, `.`, `_` and `-`.
    pub sandbox: String,
    /// Whether sessions share the sandbox by name, and its data outlives them.
    pub persistent: bool,
    /// What `terminal.container_mode` says.
    pub mode: Mode,
    /// Hexadecimal digits that identify the session. They stay the same when it reconnects.
    pub owner: String,
    /// Whether errand's guest is to serve the sandbox.
    pub resident: bool,
    /// The path of a guest that is already in the sandbox, to use in place of errand's own.
    pub guest_path: Option<String>,
    /// How long the guest keeps its processes running after it last heard from the host.
    pub lease: Duration,
    /// How long the target may be silent before the host treats the backend as lost.
    pub patience: Duration,
    /// Where to report slow work.
    pub progress: ProgressSink,
    /// Where to report what the driver does on its own while the sandbox runs.
    pub notices: NoticeSink,
    /// Fires when the session closes. A slow start should then give up, and clean up.
    pub closing: CancellationToken,
    /// A copy of the project, which the sandbox is to see in place of the project itself.
    pub copy: Option<ProjectCopy>,
    /// The id of the snapshot to start from: letters, digits and `-`.
    pub snapshot: Option<String>,
}

impl OpenRequest {
    /// The request that `settings` describe, for a new owner.
    pub fn new(settings: &Settings) -> Result<Self> {
        let sandbox: String = settings.get(&keys::SANDBOX)?;
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let starts_well = sandbox.starts_with(|c: char| c.is_ascii_alphanumeric());
        if !starts_well || sandbox.len() > 40 || !sandbox.chars().all(plain) {
            let why = "use up to 40 letters, digits, '.', '_' and '-', and start with a letter or a digit";
            return Err(settings.invalid(&keys::SANDBOX, why));
        }
        let guest_path: Option<String> = settings.get(&keys::GUEST_PATH)?;
        if guest_path.as_ref().is_some_and(|path| path.contains(char::is_control)) {
            return Err(
                settings.invalid(&keys::GUEST_PATH, "give a path with no control character")
            );
        }
        let snapshot: Option<String> = settings.get(&keys::SNAPSHOT)?;
        let is_an_id = |id: &String| {
            id.len() <= 40 && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        if !snapshot.iter().all(is_an_id) {
            return Err(
                settings.invalid(&keys::SNAPSHOT, "give an id that `errand snapshot list` shows")
            );
        }
        Ok(Self {
            snapshot,
            guest_path,
            sandbox,
            persistent: settings.get(&keys::PERSISTENT)?,
            mode: Mode::of(settings)?,
            owner: crate::random_hex(12),
            resident: settings.get(&keys::RESIDENT)?,
            lease: settings.seconds(&keys::LEASE)?,
            patience: settings.seconds(&keys::PATIENCE)?,
            progress: Arc::new(|_| {}),
            notices: Arc::new(|_| {}),
            closing: CancellationToken::new(),
            copy: None,
        })
    }
}

/// Runs a slow step of opening a sandbox, and drops it if the session closes.
pub async fn unless_closed<T>(
    request: &OpenRequest,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    let closed = || Error::new(ErrorKind::Unavailable, "the session closed");
    request.closing.run_until_cancelled(step).await.ok_or_else(closed)?
}
