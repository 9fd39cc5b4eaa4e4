//! A connection to a named session.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use errand::{Config, Error, ErrorKind};
use futures::StreamExt;
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio_util::codec::FramedRead;

use super::address::Address;
use super::{Request, SessionInfo, version};
use crate::serve::rpc::{Frames, Kind, MAX_FRAME, Peer};
use crate::serve::sockets::trusted_peer;

const GREETING_TIMEOUT: Duration = Duration::from_secs(20);
/// The most settings that an error names.
const MAX_NAMED: usize = 8;

pub struct Client {
    pub about: SessionInfo,
    pub frames: FramedRead<OwnedReadHalf, Frames>,
    /// Sends frames to the server. The request's id is always 0.
    pub peer: std::sync::Arc<Peer>,
}

impl Client {
    /// Connects to the session's server. Returns `None` if none listens, or if it is closing.
    pub async fn connect(address: &Address) -> Result<Option<Self>, Error> {
        use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, WouldBlock};
        let socket = match UnixStream::connect(&address.socket).await {
            Ok(socket) => socket,
            Err(why)
                if matches!(
                    why.kind(),
                    NotFound | ConnectionRefused | ConnectionReset | WouldBlock
                ) =>
            {
                return Ok(None);
            }
            Err(why) => return Err(Error::io(address.socket.display(), &why)),
        };
        let fail = |why: String| {
            Err(Error::new(ErrorKind::Unavailable, format!("the session {} {why}", address.name)))
        };
        let Some(pid) = trusted_peer(&socket) else {
            // The check also fails for a server that has just exited, so connect again to be sure.
            return match UnixStream::connect(&address.socket).await {
                Ok(again) if trusted_peer(&again).is_none() => {
                    fail("is on the other side of a sandbox or a container, and cannot be reached from here".into())
                }
                _ => Ok(None),
            };
        };
        let (input, output) = socket.into_split();
        let mut frames = FramedRead::new(input, Frames);
        match tokio::time::timeout(GREETING_TIMEOUT, frames.next()).await {
            Ok(Some(Ok(frame))) => {
                let about = serde_json::from_slice(&frame.json).unwrap_or_default();
                Ok(Some(Self { about, frames, peer: Peer::start(output) }))
            }
            Ok(_) => Ok(None),
            Err(_) => fail(format!("does not answer: continue or kill its process, {pid}")),
        }
    }

    /// Fails unless the session runs in the same build of errand, with a config equivalent to
    /// `config`.
    pub fn check(&self, config: &Config) -> Result<(), Error> {
        let (SessionInfo { name, identity: theirs, .. }, own) = (&self.about, config.identity()?);
        let refuse = |why: String| {
            let remedy =
                format!("choose another name, or end it with `errand session close {name}`");
            Err(Error::new(ErrorKind::Config, format!("the session {name} {why}, {remedy}")))
        };
        if self.about.version != version() {
            let (theirs, own) = (&self.about.version, version());
            return refuse(format!("runs in errand {theirs}, and this is {own}: use that errand"));
        }
        let mut names = Vec::from_iter(own.keys().chain(theirs.keys()).map(String::as_str));
        names.retain(|name| own.get(*name) != theirs.get(*name));
        names.sort_unstable();
        names.dedup();
        if names.is_empty() {
            return Ok(());
        }
        let more = if names.len() > MAX_NAMED { " and more" } else { "" };
        names.truncate(MAX_NAMED);
        let file = self.about.config.as_deref().unwrap_or("no config file");
        refuse(format!(
            "was started with {file}, and differs in {}{more}: give the same config and flags",
            names.join(", ")
        ))
    }

    /// Fails if the session works on another project than the one that this command was given in.
    pub fn check_project(&self, config: &Config) -> Result<(), Error> {
        let (SessionInfo { name, project, .. }, own) = (&self.about, config.project());
        // After `rm -rf "$PWD"` there is nothing to compare.
        if own.starts_with(project) || std::env::current_dir().is_err() {
            return Ok(());
        }
        let why = format!(
            "the session {name} works on {project}, and this command was given in {}: go there, or leave out --session",
            own.display()
        );
        Err(Error::new(ErrorKind::Config, why))
    }

    pub fn request<T: Serialize>(&self, request: &Request<T>) -> Result<(), Error> {
        let json =
            serde_json::value::to_raw_value(request).ok().filter(|it| it.get().len() <= MAX_FRAME);
        let too_large = || {
            Error::new(ErrorKind::TooLarge, "the input is too large for a named session: send less")
        };
        self.peer.send(Kind::Request, 0, &json.ok_or_else(too_large)?, Bytes::new());
        Ok(())
    }

    /// Ends the session, and waits for that.
    pub async fn close(mut self) -> Result<(), Error> {
        self.request(&Request::<()>::Close)?;
        match self.frames.next().await {
            Some(Ok(frame)) if frame.kind == Kind::Failure => {
                Err(Error::new(ErrorKind::Other, frame.message()))
            }
            _ => Ok(()),
        }
    }
}
