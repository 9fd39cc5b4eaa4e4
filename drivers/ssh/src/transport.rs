//! Runs programs on the target, one at a time on each connection.
//!
//! The resident guest is one program, so it needs one connection. Without it, programs that run
//! side by side cannot share one: a channel that is not read stops its whole connection (see
//! `wire`), and a server may allow as few channels as it likes. So a program waits briefly for
//! a connection to come free, and then logs in anew, which can never deadlock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use errand_core::{
    Channel, Delivery, Error, ErrorKind, Facts, OpenRequest, PtySize, Result, Transport,
};
use parking_lot::Mutex;
use russh::ChannelMsg;
use russh::client::Msg;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::channel;
use crate::connection::{Connection, Dialer};
use crate::route::Route;

/// Dropbear allows 5 unfinished logins per client, and OpenSSH 10 in all, before dropping more.
const MAX_LOGINS_AT_ONCE: usize = 3;
const MAX_IDLE: usize = 8;
const MAX_UNREAD: usize = 2 << 20;
/// The longest wait for a busy connection before making another.
const MAX_WAIT: Duration = Duration::from_millis(500);

pub(crate) struct SshTransport {
    dialer: Dialer,
    notices: Vec<String>,
    idle: Arc<Idle>,
    logins: Semaphore,
    /// How long to wait for a free connection: about as long as a new login takes.
    wait: Duration,
    closing: CancellationToken,
    channels: TaskTracker,
}

#[derive(Default)]
struct Idle {
    connections: Mutex<Vec<Connection>>,
    added: Notify,
}

impl Idle {
    async fn put(&self, connection: Connection) {
        let surplus = {
            let mut connections = self.connections.lock();
            connections.push(connection);
            (connections.len() > MAX_IDLE).then(|| connections.remove(0))
        };
        self.added.notify_one();
        if let Some(surplus) = surplus {
            surplus.close().await;
        }
    }

    async fn take(&self) -> Connection {
        loop {
            let mut added = std::pin::pin!(self.added.notified());
            added.as_mut().enable();
            if let Some(connection) = self.connections.lock().pop() {
                return connection;
            }
            added.await;
        }
    }
}

impl SshTransport {
    pub async fn open(route: Route, request: &OpenRequest) -> Result<Self> {
        let dialer = Dialer::new(route, request.patience, request.progress.clone());
        let mut notices = Vec::new();
        let started = Instant::now();
        let idle = Arc::new(Idle::default());
        idle.put(dialer.dial(&mut notices).await?).await;
        Ok(Self {
            dialer,
            notices,
            idle,
            logins: Semaphore::new(MAX_LOGINS_AT_ONCE),
            wait: started.elapsed().min(MAX_WAIT),
            closing: CancellationToken::new(),
            channels: TaskTracker::new(),
        })
    }

    fn lost(&self, why: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::Lost,
            format!("the SSH connection to {} is gone: {why}", self.dialer.route),
        )
    }

    async fn open_channel(&self) -> Result<(Connection, russh::Channel<Msg>)> {
        loop {
            let turn = async {
                tokio::time::sleep(self.wait).await;
                self.logins.acquire().await
            };
            let (connection, fresh) = tokio::select! {
                biased;
                () = self.closing.cancelled() => return Err(self.lost("it was closed")),
                connection = self.idle.take() => (connection, false),
                _turn = turn => {
                    let dialled = self.dialer.dial(&mut Vec::new()).await;
                    (dialled.map_err(|why| self.lost(why))?, true)
                }
            };
            match connection.handle.channel_open_session().await {
                Ok(channel) => return Ok((connection, channel)),
                // It may have died while idle. Nothing has started, so it is safe to try another.
                Err(why) if !fresh => tracing::debug!(%why, "dropping an idle SSH connection"),
                Err(russh::Error::ChannelOpenFailure(_)) => {
                    let why = format!(
                        "{} allows no sessions: ask its administrator to let this account run commands",
                        self.dialer.route
                    );
                    return Err(Error::new(ErrorKind::Unavailable, why));
                }
                Err(why) => return Err(self.lost(why)),
            }
        }
    }

    async fn start(&self, argv: &[String], pty: Option<PtySize>) -> Result<Channel> {
        let (connection, mut channel) = self.open_channel().await?;
        if let Some(PtySize { rows, cols }) = pty {
            let asked =
                channel.request_pty(true, "xterm-256color", cols.into(), rows.into(), 0, 0, &[]);
            asked.await.map_err(|why| self.lost(why))?;
            loop {
                match channel.wait().await.ok_or_else(|| self.lost("the server hung up"))? {
                    ChannelMsg::Success => break,
                    ChannelMsg::Failure => {
                        let why = "the SSH server allows no terminal: run the command without one";
                        return Err(Error::new(ErrorKind::Unsupported, why));
                    }
                    _ => {}
                }
            }
        }
        // Do not wait for the server's reply: the pump reads it, which saves a round trip.
        channel.exec(true, command_line(argv)).await.map_err(|why| self.lost(why))?;
        let (streams, pump) =
            channel::pump(channel, connection.throttle.clone(), MAX_UNREAD, pty.is_some());
        let (idle, closing) = (self.idle.clone(), self.closing.clone());
        self.channels.spawn(async move {
            match closing.run_until_cancelled(pump).await {
                Some(true) => idle.put(connection).await,
                _ => connection.close().await,
            }
        });
        Ok(streams)
    }
}

#[async_trait]
impl Transport for SshTransport {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        self.start(argv, None).await
    }

    fn has_pty(&self) -> bool {
        true
    }

    async fn spawn_on_pty(&self, argv: &[String], size: PtySize) -> Result<Channel> {
        self.start(argv, Some(size)).await
    }

    fn delivery(&self) -> Delivery {
        Delivery::Cached
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id = self.dialer.route.target.to_string();
        facts.notices.extend(self.notices.iter().cloned());
    }

    async fn close(&self) -> Result<()> {
        self.closing.cancel();
        self.channels.close();
        self.channels.wait().await;
        let idle = std::mem::take(&mut *self.idle.connections.lock());
        futures::future::join_all(idle.into_iter().map(Connection::close)).await;
        Ok(())
    }
}

/// `argv` as a line that sh, fish and csh all read alike, since the account's login shell gets
/// it. Inside single quotes fish still reads `\`, and csh `!`, so those go outside.
pub(crate) fn command_line(argv: &[String]) -> String {
    let mut line = String::from("exec");
    for word in argv {
        line += " '";
        for c in word.chars() {
            match c {
                '\'' | '\\' | '!' => line.extend(['\'', '\\', c, '\'']),
                _ => line.push(c),
            }
        }
        line.push('\'');
    }
    line
}
