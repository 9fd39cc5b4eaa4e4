//! A client of a named session, which runs in a background errand.

mod link;
mod program;

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use errand_core::{Copied, Error, ErrorKind, ExecRequest, Process, Result};
use errand_native::frames::Kind;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::link::{Link, Request, decode};
use crate::{Checkpoint, Config, Image, Restored, Snapshot, ToolError, ToolResult};

/// A session that runs in the background, and that any number of programs and commands can share.
/// Its shell, jobs and interpreter outlive each of them.
///
/// Its methods do what those of [`Session`](crate::Session) do. Dropping a future stops its work.
/// Dropping the last clone leaves the session, which goes on until it is idle or is [ended](Self::end).
#[derive(Clone)]
pub struct NamedSession {
    link: Arc<Link>,
    id: u32,
    /// The request that holds the session open, and brings its events.
    opening: Arc<Mutex<Request>>,
    about: Arc<Value>,
    target: String,
    user: Option<String>,
}

impl NamedSession {
    /// Joins the session `name`, and starts it if need be. It fails if that runs with other settings.
    ///
    /// It needs the `errand` command of this release, in `$ERRAND_BINARY` or on the `PATH`.
    pub async fn join(name: &str, config: &Config) -> Result<Self> {
        Self::open(Link::start(name, &config.settings(&[]))?, config.recipe()).await
    }

    async fn open(link: Arc<Link>, mut options: Value) -> Result<Self> {
        (options["tools"], options["has_policy"]) = (json!([]), false.into());
        let mut opening = link.request(&json!({"open": options}), Bytes::new())?;
        let about = Arc::new(decode(&opening.next().await?)?);
        let (id, opening) = (opening.id, Arc::new(Mutex::new(opening)));
        Ok(Self { link, id, opening, about, target: "default".into(), user: None })
    }

    fn request(&self, work: Value, data: Bytes) -> Result<Request> {
        self.link.request(&json!({"in": [self.id, self.target, work]}), data)
    }

    async fn ask<T: DeserializeOwned>(&self, work: Value) -> Result<T> {
        decode(&self.request(work, Bytes::new())?.next().await?)
    }

    async fn file<T: DeserializeOwned>(&self, path: &str, action: Value) -> Result<T> {
        self.ask(json!({"file": [self.user, path, action]})).await
    }

    /// A clone whose methods act on another of the config's `targets`.
    #[must_use]
    pub fn on(&self, target: &str) -> Self {
        Self { target: target.into(), ..self.clone() }
    }

    /// A clone that starts programs and reaches files as another user.
    #[must_use]
    pub fn as_user(&self, user: &str) -> Self {
        Self { user: Some(user.into()), ..self.clone() }
    }

    /// What a model should be told before it starts.
    pub fn instructions(&self) -> &str {
        self.about["instructions"].as_str().unwrap_or_default()
    }

    /// The tools' schemas, as the API `openai`, `anthropic` or `mcp` takes them.
    pub async fn tools(&self, format: &str) -> Result<Vec<Value>> {
        self.ask(json!({"tools": [format, false]})).await
    }

    /// Calls a tool. Every failure is a result, fit to hand to the model.
    pub async fn call(&self, tool: &str, arguments: impl Into<Value>) -> ToolResult {
        let arguments = match arguments.into() {
            Value::String(text) => text,
            value => value.to_string(),
        };
        let id = format!("call_{}", errand_core::random_hex(8));
        let calling = async {
            let work = json!({"call": [tool, id, false, [], []]});
            let mut reply = self.request(work, arguments.into())?.next().await?;
            let (result, pictures): (_, Vec<(String, usize)>) = decode(&reply)?;
            let picture = |(kind, size): (_, usize)| {
                Image::received(reply.data.split_to(size.min(reply.data.len())), kind)
            };
            Ok(ToolResult::new(result, pictures.into_iter().map(picture).collect()))
        };
        calling.await.unwrap_or_else(|why: Error| {
            ToolResult::new(ToolError::from(why).into_object(Value::Null), Vec::new())
        })
    }

    /// The next event of a job, or `None` once the session has ended.
    pub async fn next_event(&self) -> Option<Value> {
        let frame = self.opening.lock().await.next().await.ok()?;
        decode(&frame).ok().filter(|_| frame.kind == Kind::Event)
    }

    /// Starts a program with no shell and no policy. Its output must be read or dropped before it can
    /// be seen to end.
    pub async fn exec(&self, request: ExecRequest) -> Result<Process> {
        program::start(self, request).await
    }

    /// A regular file's content, of up to 1 GiB.
    pub async fn read(&self, path: &str) -> Result<Vec<u8>> {
        let work = json!({"file": [self.user, path, {"read": {"max_bytes": 1 << 30}}]});
        let (mut request, mut content) = (self.request(work, Bytes::new())?, Vec::new());
        loop {
            match request.next().await? {
                piece if piece.kind == Kind::Data => content.extend_from_slice(&piece.data),
                _ => return Ok(content),
            }
        }
    }

    /// Replaces a file's content, whole or not at all, and makes its directories.
    pub async fn write(&self, path: &str, content: &[u8]) -> Result<()> {
        let work = json!({"file": [self.user, path, {"write": {"length": content.len()}}]});
        let mut request = self.request(work, Bytes::new())?;
        let feeding = request.feed(content);
        tokio::select! {
            reply = request.next() => reply.map(drop),
            () = feeding => request.next().await.map(drop),
        }
    }

    /// Copies a file or a tree from the host to the backend.
    pub async fn upload(&self, from: impl AsRef<Path>, to: &str) -> Result<Copied> {
        self.file(to, json!({"upload": {"host": on_the_host(from.as_ref())?}})).await
    }

    /// Copies a file or a tree from the backend to the host.
    pub async fn download(&self, from: &str, to: impl AsRef<Path>) -> Result<Copied> {
        self.file(from, json!({"download": {"host": on_the_host(to.as_ref())?}})).await
    }

    /// Makes a directory and its parents, unless it exists.
    pub async fn make_dir(&self, path: &str) -> Result<()> {
        self.file(path, json!({"make_dir": {}})).await
    }

    /// Removes a file, a link, or a directory and all that it holds.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.file(path, json!({"remove": {}})).await
    }

    /// Gives a file, a link or a directory a new path.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.file(from, json!({"rename": {"to": to}})).await
    }

    /// Opens a port on the host's loopback that leads to `port` on the backend's. It gives that
    /// port's number, and a value that closes it when dropped.
    pub async fn forward(&self, port: u16) -> Result<(u16, impl Send + use<>)> {
        let mut request = self.request(json!({"forward": port}), Bytes::new())?;
        Ok((decode(&request.next().await?)?, request))
    }

    /// Replaces `egress.allow` for the rest of the session.
    pub async fn set_egress(&self, allow: &[&str]) -> Result<()> {
        self.ask(json!({"set_egress": allow})).await
    }

    /// Takes a checkpoint.
    pub async fn checkpoint(&self, label: &str) -> Result<Checkpoint> {
        self.ask(json!({"checkpoint": label})).await
    }

    /// The checkpoints, newest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.ask(json!({"checkpoints": {}})).await
    }

    /// A patch from one checkpoint to another, or to the files as they are.
    pub async fn diff(&self, from: Option<&str>, to: Option<&str>) -> Result<String> {
        self.ask(json!({"diff": [from, to, [], false]})).await
    }

    /// Returns the files to a checkpoint.
    pub async fn restore(&self, id: &str) -> Result<Restored> {
        self.ask(json!({"restore": [id, []]})).await
    }

    /// Reverts the session's newest call that changed files.
    pub async fn undo(&self) -> Result<Restored> {
        self.ask(json!({"undo": null})).await
    }

    /// Saves the sandbox's whole filesystem.
    pub async fn snapshot(&self, label: &str) -> Result<Snapshot> {
        self.ask(json!({"snapshot": label})).await
    }

    /// Removes a snapshot.
    pub async fn remove_snapshot(&self, id: &str) -> Result<()> {
        self.ask(json!({"remove_snapshot": id})).await
    }

    /// Opens a fork, from `now`, a snapshot or a checkpoint. It has no name, and ends with its last clone.
    pub async fn fork(&self, from: &str) -> Result<Self> {
        let options =
            json!({"overrides": {}, "defaults": {}, "fork": [self.id, self.target, from]});
        Self::open(self.link.clone(), options).await
    }

    /// Ends the session, for all who have joined it. What is persistent stays.
    pub async fn end(&self) -> Result<()> {
        self.ask(json!({"end": {}})).await
    }

    /// Ends the session, and removes its sandbox, data and all.
    pub async fn destroy(&self) -> Result<()> {
        self.ask(json!({"destroy": {}})).await
    }
}

/// The session has another directory than this process. A last slash or dot stays.
fn on_the_host(path: &Path) -> Result<String> {
    let here = std::env::current_dir().map_err(|why| Error::io("the current directory", &why))?;
    let not_text = |_| Error::new(ErrorKind::Invalid, "the path is not UTF-8: rename the file");
    here.join(path).into_os_string().into_string().map_err(not_text)
}
