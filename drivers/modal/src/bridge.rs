//! Starts the bridge, whose program is in `bridge/`, and calls it.
//!
//! Its stdin is a Unix socket. A call is one byte on that socket, with the call's own sockets
//! attached: one for a JSON request and its reply, and one for each stream. So the kernel does the
//! multiplexing and the back-pressure, and every stream ends if the bridge dies. At EOF on stdin
//! the bridge releases its sandbox and exits, so errand never has to kill it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::time::Duration;

use errand_core::streams::tail;
use errand_core::{Error, ErrorKind, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use crate::config::Config;

/// The bridge's modules, each after those that it imports.
const MODULES: [(&str, &str); 4] = [
    ("failures", include_str!("bridge/failures.py")),
    ("records", include_str!("bridge/records.py")),
    ("sandboxes", include_str!("bridge/sandboxes.py")),
    ("calls", include_str!("bridge/calls.py")),
];

const LAUNCH: &str = include_str!("bridge/launch.py");

/// How long Python may take to import the SDK.
const LAUNCH_TIME: Duration = Duration::from_secs(120);

const MAX_REPLY: u64 = 8 << 20;

/// How much of what the bridge says on stderr goes into an error.
const MAX_COMPLAINT: usize = 2000;

pub(crate) struct Bridge {
    control: UnixStream,
    /// Resolves to a description of how the bridge ended.
    ending: Shared<BoxFuture<'static, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply<T> {
    Ok(T),
    Error { kind: String, message: String },
}

impl Bridge {
    pub async fn start(config: &Config) -> Result<Self> {
        let python = config.python.display();
        let unusable = |why: String| {
            let remedy = "set terminal.modal_python to a Python 3.11 or later that has Modal's SDK";
            Error::new(
                ErrorKind::Config,
                format!("the modal backend needs {python}, {why}: {remedy}"),
            )
        };
        let (control, theirs) = pair()?;
        let mut command = Command::new(&config.python);
        command.args(["-c", LAUNCH]).env("ERRAND_BRIDGE", json!(MODULES).to_string());
        for (name, value) in &config.account {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        // Its own process group shields it from Ctrl-C, since errand still needs it to save the
        // sandbox.
        command.process_group(0).stdin(theirs).stdout(Stdio::null()).stderr(Stdio::piped());
        let child =
            command.spawn().map_err(|error| unusable(format!("which cannot run ({error})")))?;
        drop(command);

        let ending =
            tokio::spawn(wait_for_exit(child)).map(Result::unwrap_or_default).boxed().shared();
        let mut bridge = Self { control, ending };
        match timeout(LAUNCH_TIME, read_reply::<()>(&mut bridge.control)).await {
            Ok(Some(ready)) => ready.map(|()| bridge),
            Ok(None) => Err(unusable(format!("which {}", bridge.how_it_ended().await))),
            Err(_) => Err(unusable(format!("which did not start in {LAUNCH_TIME:?}"))),
        }
    }

    /// Makes one call, and hands `streams` to it.
    pub async fn call<T: DeserializeOwned>(
        &self,
        request: Value,
        streams: &[OwnedFd],
    ) -> Result<T> {
        let (mut line, theirs) = pair()?;
        if self.hand_over(&theirs, streams).await.is_err() {
            return Err(self.lost().await);
        }
        // macOS may discard a socket in transit that nobody else holds, so `theirs` stays open
        // here, and the bridge's death has to be watched for.
        let exchange = async {
            line.write_all(format!("{request}\n").as_bytes()).await.ok()?;
            read_reply(&mut line).await
        };
        let reply = tokio::select! {
            biased;
            reply = exchange => reply,
            _ = self.ending.clone() => None,
        };
        match reply {
            Some(reply) => reply,
            None => Err(self.lost().await.after_start()),
        }
    }

    pub fn is_dead(&self) -> bool {
        self.ending.clone().now_or_never().is_some()
    }

    async fn hand_over(&self, line: &OwnedFd, streams: &[OwnedFd]) -> io::Result<usize> {
        let sockets: Vec<_> = std::iter::once(line).chain(streams).map(AsFd::as_fd).collect();
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
            let mut rights = SendAncillaryBuffer::new(&mut space);
            rights.push(SendAncillaryMessage::ScmRights(&sockets));
            Ok(sendmsg(&self.control, &[IoSlice::new(b".")], &mut rights, SendFlags::empty())?)
        };
        self.control.async_io(Interest::WRITABLE, send).await
    }

    async fn lost(&self) -> Error {
        Error::new(ErrorKind::Lost, format!("the bridge to Modal {}", self.how_it_ended().await))
    }

    async fn how_it_ended(&self) -> String {
        let ending = timeout(Duration::from_secs(5), self.ending.clone()).await;
        ending.unwrap_or_else(|_| "does not answer as it should".to_owned())
    }
}

/// A connected pair of sockets: ours, and one for the bridge.
pub(crate) fn pair() -> Result<(UnixStream, OwnedFd)> {
    let make = || {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((UnixStream::from_std(ours)?, theirs.into()))
    };
    make().map_err(|error| Error::io("a socket to the Modal bridge", &error))
}

/// The next reply, if there is a whole one.
async fn read_reply<T: DeserializeOwned>(from: impl AsyncRead + Unpin) -> Option<Result<T>> {
    let mut line = Vec::new();
    BufReader::new(from.take(MAX_REPLY)).read_until(b'\n', &mut line).await.ok()?;
    Some(match serde_json::from_slice(&line).ok()? {
        Reply::Ok(value) => Ok(value),
        Reply::Error { kind, message } => {
            let known = [ErrorKind::Config, ErrorKind::Lost, ErrorKind::NotFound];
            let kind = known.into_iter().find(|known| known.as_str() == kind);
            Err(Error::new(kind.unwrap_or(ErrorKind::Unavailable), message))
        }
    })
}

/// Logs the bridge's stderr, reaps the process, and returns a description of how it ended.
async fn wait_for_exit(mut child: Child) -> String {
    let log =
        |piece: &[u8]| tracing::debug!(text = ?String::from_utf8_lossy(piece), "the Modal bridge");
    let said = match child.stderr.take() {
        Some(stderr) => tail(InspectReader::new(stderr, log), MAX_COMPLAINT).await.text,
        None => String::new(),
    };
    let status = child.wait().await.map_or_else(|error| error.to_string(), |s| s.to_string());
    match said.trim() {
        "" => format!("ended ({status})"),
        said => format!("ended ({status}) saying {said:?}"),
    }
}
