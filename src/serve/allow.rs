//! The socket at which `errand allow` reaches a running session that has `egress`.
//!
//! It is in the same directory as the sockets of named sessions, with the same access rules. Each
//! message is a line of JSON. The session starts with a [`Greeting`], and answers each [`Request`]
//! with a [`Reply`].

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use errand::backend::host::is_supervised;
use errand::backend::random_hex;
use errand::{Config, EgressChange, Error, ErrorKind, Session};
use futures::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::codec::{Framed, LinesCodec};
use tokio_util::task::AbortOnDropHandle;

use super::sockets::{directory, trusted_peer};

const EXTENSION: &str = "allow";
const MAX_MESSAGE: usize = 4 << 20;
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

type Line = Framed<UnixStream, LinesCodec>;

#[derive(Deserialize, Serialize)]
pub struct Greeting {
    /// The session's name, or a generated id if it has none.
    pub name: String,
    /// As [`Config::project`].
    pub project: PathBuf,
    pub config: Option<PathBuf>,
    /// The session's targets that have `egress`.
    pub targets: Vec<Target>,
}

#[derive(Deserialize, Serialize)]
pub struct Target {
    pub name: String,
    pub list: Vec<String>,
    /// As [`Session::shared_sandbox`].
    pub sandbox: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Request {
    pub target: String,
    pub change: EgressChange,
    /// How many sessions that share the target's sandbox get this change.
    pub sessions: usize,
    pub saves: bool,
}

pub type Reply = Result<Changed, String>;

#[derive(Default, Deserialize, Serialize)]
pub struct Changed {
    pub list: Vec<String>,
    /// Whether the config file was edited.
    pub is_saved: bool,
    /// As [`Session::overruled`].
    pub overruled: Vec<String>,
}

/// Edits the config file for a target.
type Save = dyn Fn(&str, &EgressChange) -> Result<bool, Error> + Send + Sync;

/// A handle on the listening socket. Dropping it removes the socket.
pub struct Listening {
    socket: PathBuf,
    _task: AbortOnDropHandle<()>,
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}

/// Listens under a random id, for a session that has no name.
pub fn listen(session: &Session, config: &Config) -> Option<Listening> {
    let (name, own) = (random_hex(8), config.clone());
    listen_as(&name, session, config, move |target, change| own.save_egress(target, change))
}

/// Listens for `errand allow`. Returns `None` if no target has `egress`, or if the socket cannot be
/// created. In that case, refusals mention only the setting.
pub fn listen_as(
    name: &str,
    session: &Session,
    config: &Config,
    save: impl Fn(&str, &EgressChange) -> Result<bool, Error> + Send + Sync + 'static,
) -> Option<Listening> {
    if targets(session).is_empty() {
        return None;
    }
    let socket = directory().ok()?.join(format!("{}.{EXTENSION}", random_hex(8)));
    // Bind under a temporary name. A client deletes a socket that has its final name but is not
    // listening, as stale.
    let draft = socket.with_extension("new");
    let listener = UnixListener::bind(&draft).ok()?;
    fs::rename(draft, &socket).ok()?;
    session.name_allow_command(&format!("errand --session {name} allow"));
    let served = ServedSession {
        session: session.clone(),
        name: name.into(),
        project: config.project(),
        config: config.path().and_then(|path| path.canonicalize().ok()),
        save: Box::new(save),
        turn: Default::default(),
    };
    let served = Arc::new(served);
    let task = tokio::spawn(async move {
        let mut clients = tokio::task::JoinSet::new();
        loop {
            while clients.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((socket, _)) => drop(clients.spawn(served.clone().serve_client(socket))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    });
    Some(Listening { socket, _task: AbortOnDropHandle::new(task) })
}

fn targets(session: &Session) -> Vec<Target> {
    let target = |name: &str| {
        let on = session.on(name).ok()?;
        Some(Target { name: name.into(), list: on.egress()?, sandbox: on.shared_sandbox() })
    };
    session.targets().into_iter().filter_map(target).collect()
}

struct ServedSession {
    session: Session,
    name: String,
    project: PathBuf,
    config: Option<PathBuf>,
    save: Box<Save>,
    /// Held while a list is read and replaced, so that concurrent changes are not lost.
    turn: tokio::sync::Mutex<()>,
}

impl ServedSession {
    async fn serve_client(self: Arc<Self>, socket: UnixStream) -> Option<()> {
        let is_from_a_command = is_supervised(trusted_peer(&socket)?);
        let mut line = Framed::new(socket, LinesCodec::new_with_max_length(MAX_MESSAGE));
        let (name, project) =
            (self.name.clone(), self.project.to_string_lossy().into_owned().into());
        send(
            &mut line,
            &Greeting {
                name,
                project,
                config: self.config.clone().filter(|it| it.to_str().is_some()),
                targets: targets(&self.session),
            },
        )
        .await?;
        loop {
            let request = receive(&mut line).await?;
            let reply: Reply = match is_from_a_command {
                true => {
                    Err("only the user can change the list, from a terminal of their own".into())
                }
                false => self.change(request).await.map_err(|why| why.to_string()),
            };
            send(&mut line, &reply).await?;
        }
    }

    async fn change(&self, request: Request) -> Result<Changed, Error> {
        let Request { target, change, sessions, saves } = request;
        let (session, _turn) = (self.session.on(&target)?, self.turn.lock().await);
        let list = change.applied_to(&session.egress().unwrap_or_default())?;
        session.set_shared_egress(list.clone(), sessions).await?;
        let unsaved =
            |why| Error::new(ErrorKind::Config, format!("the list is changed, but {why}"));
        let is_saved = saves && (self.save)(&target, &change).map_err(unsaved)?;
        Ok(Changed { list, is_saved, overruled: session.overruled(&change) })
    }
}

async fn send(line: &mut Line, message: &impl Serialize) -> Option<()> {
    line.send(serde_json::to_string(message).ok()?).await.ok()
}

async fn receive<T: DeserializeOwned>(line: &mut Line) -> Option<T> {
    serde_json::from_str(&line.next().await?.ok()?).ok()
}

/// A connection to a running session.
pub struct Client {
    pub greeting: Greeting,
    line: Line,
}

impl Client {
    /// Connects to every session that answers, and sorts them by name. This also removes the stale
    /// sockets of errand processes that were killed.
    pub async fn all() -> Result<Vec<Self>, Error> {
        let dir = directory()?;
        let entries = fs::read_dir(&dir).map_err(|why| Error::io(dir.display(), &why))?;
        let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
        paths.retain(|path| path.extension().is_some_and(|it| it == EXTENSION));
        let found = futures::future::join_all(paths.iter().map(|path| Self::connect(path))).await;
        let mut all = Vec::from_iter(found.into_iter().flatten());
        all.sort_by(|a, b| a.greeting.name.cmp(&b.greeting.name));
        Ok(all)
    }

    async fn connect(path: &Path) -> Option<Self> {
        let socket = UnixStream::connect(path).await;
        if socket.as_ref().is_err_and(|why| why.kind() == io::ErrorKind::ConnectionRefused) {
            let _ = fs::remove_file(path);
        }
        let socket = socket.ok().filter(|socket| trusted_peer(socket).is_some())?;
        let mut line = Framed::new(socket, LinesCodec::new_with_max_length(MAX_MESSAGE));
        let greeting = tokio::time::timeout(GREETING_TIMEOUT, receive(&mut line)).await.ok()??;
        Some(Self { greeting, line })
    }

    pub async fn ask(&mut self, request: &Request) -> Reply {
        send(&mut self.line, request).await;
        receive(&mut self.line).await.unwrap_or_else(|| Err("it has just ended".into()))
    }
}
