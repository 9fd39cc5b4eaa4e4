//! Reaches a host, checks its key and logs in, through any jump hosts.

use std::fmt::Display;
use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use errand_core::host::blocking;
use errand_core::streams::{Tail, tail};
use errand_core::{Error, ErrorKind, ProgressSink, Reader, Result, Writer};
use futures::FutureExt;
use russh::Disconnect;
use russh::client::{self, Handle};
use russh::keys::HashAlg;
use russh::keys::ssh_key::public::KeyData;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::algorithms::preferred;
use crate::auth::{self, Keyring};
use crate::banner::Banner;
use crate::channel;
use crate::keys::USE_SYSTEM;
use crate::known_hosts::Checker;
use crate::route::{Hop, Route};
use crate::wire::{Throttle, Wire};

/// The SSH channel window: enough for 200 MB/s at a round trip of 40 ms.
const WINDOW: u32 = 8 << 20;
/// Long enough to touch a security key or confirm in an agent.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PROXY_ERRORS: usize = 2000;

/// A connection that is logged in. Dropping it hangs up.
pub(crate) struct Connection {
    pub handle: Handle<Checker>,
    pub throttle: Arc<Throttle>,
    _carrier: Carrier,
}

impl Connection {
    /// Disconnects cleanly, so that the server logs no error.
    pub async fn close(mut self) {
        let goodbye = async {
            if self.handle.disconnect(Disconnect::ByApplication, "", "").await.is_ok() {
                let _ = (&mut self.handle).await;
            }
        };
        let _ = timeout(GOODBYE_TIMEOUT, goodbye).await;
    }
}

/// What a connection runs over: its throttle, and its proxy command or jump host.
#[derive(Default)]
struct Carrier {
    throttle: Arc<Throttle>,
    proxy: Option<(Child, JoinHandle<Tail>)>,
    jump: Option<Box<Connection>>,
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.throttle.cut();
    }
}

/// Makes connections along one route.
pub(crate) struct Dialer {
    pub route: Route,
    silence_limit: Duration,
    progress: ProgressSink,
    keyring: Keyring,
    /// The address that was reached first. A name may resolve to several login nodes, and every
    /// connection must reach the same one.
    peer: OnceLock<SocketAddr>,
}

impl Dialer {
    pub fn new(route: Route, silence_limit: Duration, progress: ProgressSink) -> Self {
        Self { route, silence_limit, progress, keyring: Keyring::default(), peer: OnceLock::new() }
    }

    /// Logs in to the target, and adds to `notices` what the owner should know.
    pub async fn dial(&self, notices: &mut Vec<String>) -> Result<Connection> {
        let mut jump = None;
        for hop in &self.route.jumps {
            jump = Some(Box::new(self.log_in(hop, jump, notices).boxed().await?));
        }
        self.log_in(&self.route.target, jump, notices).boxed().await
    }

    async fn log_in(
        &self,
        hop: &Hop,
        jump: Option<Box<Connection>>,
        notices: &mut Vec<String>,
    ) -> Result<Connection> {
        let hosts = hop.known_hosts.clone();
        let trust = blocking(move || hosts.load()).await?;
        let interval =
            hop.alive_interval.unwrap_or(self.silence_limit / 3).max(Duration::from_secs(1));
        let config = Arc::new(client::Config {
            window_size: WINDOW,
            keepalive_interval: Some(interval),
            // `Wire` detects silence instead, since it knows when replies are merely unread.
            keepalive_max: 0,
            preferred: preferred(&hop.host_keys, trust.has_authority(), |key| trust.rank(key)),
            ..client::Config::default()
        });
        let verdict = Arc::new(OnceLock::new());
        let banner = Banner::default();
        let checker = Checker { trust, verdict: verdict.clone(), banner: banner.clone() };
        let mut carrier = Carrier::default();
        carrier.jump = jump;
        let greet = async {
            let streams = self.reach(hop, &mut carrier).await?;
            let wire = Wire::new(streams, carrier.throttle.clone(), interval, hop.alive_count);
            let greeted = client::connect_stream(config, wire, checker).await;
            greeted.map_err(|why| format!("the SSH handshake failed ({why})"))
        };
        let late = |_| Err(format!("no answer in {} s", hop.connect_timeout.as_secs()));
        let greeted = timeout(hop.connect_timeout, greet).await.unwrap_or_else(late);
        let new_key = verdict.get().cloned().transpose()?.flatten();
        let mut handle = match greeted {
            Ok(handle) => handle,
            Err(why) => return Err(unreachable(hop, why, &mut carrier).await),
        };
        if let Some(key) = new_key {
            notices.push(record(hop, key).await?);
        }
        let login = timeout(LOGIN_TIMEOUT, auth::log_in(&mut handle, hop, &self.keyring));
        let late = |_| {
            Err(format!(
                "the login to {hop} did not end in 60 s: see whether your SSH agent is waiting for you"
            ))
        };
        if let Err(mut why) = banner.shown_during(&self.progress, login).await.unwrap_or_else(late)
        {
            why += &format!(". If `ssh` gets in, {USE_SYSTEM}");
            if !banner.text().is_empty() {
                why += &format!(". The server said: {}", banner.text());
            }
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        carrier.throttle.watch();
        Ok(Connection { handle, throttle: carrier.throttle.clone(), _carrier: carrier })
    }

    async fn reach(&self, hop: &Hop, carrier: &mut Carrier) -> Result<(Reader, Writer), String> {
        if let Some(jump) = &carrier.jump {
            let opening =
                jump.handle.channel_open_direct_tcpip(&hop.host, hop.port.into(), "127.0.0.1", 0);
            let opened =
                opening.await.map_err(|why| format!("the jump host could not forward ({why})"))?;
            // Buffer more than the inner connection can have in flight. Otherwise its writes could
            // wait for a window update that is queued behind its own unread input.
            let (tunnel, pump) =
                channel::pump(opened, jump.throttle.clone(), 2 * WINDOW as usize, false);
            tokio::spawn(pump);
            return Ok((tunnel.stdout, tunnel.stdin));
        }
        if let Some(command) = &hop.proxy_command {
            return start_proxy(command, carrier);
        }
        let stream = match self.peer.get() {
            Some(peer) => TcpStream::connect(peer).await,
            None => {
                let found = tokio::net::lookup_host((&*hop.host, hop.port)).await;
                let mut addresses = Vec::from_iter(found.map_err(|why| why.to_string())?);
                addresses.retain(|address| (hop.is_of_family)(address));
                if addresses.is_empty() {
                    return Err("it has no address of the config's AddressFamily".into());
                }
                TcpStream::connect(&addresses[..]).await
            }
        };
        let stream = stream.map_err(|why| why.to_string())?;
        stream.set_nodelay(true).map_err(|why| why.to_string())?;
        if let Ok(peer) = stream.peer_addr() {
            let _ = self.peer.set(peer);
        }
        let (reader, writer) = stream.into_split();
        Ok((Box::pin(BufReader::new(reader)), Box::pin(writer)))
    }
}

fn start_proxy(command: &str, carrier: &mut Carrier) -> Result<(Reader, Writer), String> {
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(format!("exec {command}"));
    shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // In its own process group the proxy cannot read our terminal, and Ctrl-C does not cut the
    // connection.
    let mut child = shell.process_group(0).kill_on_drop(true).spawn().map_err(|e| e.to_string())?;
    let (Some(stdin), Some(stdout), Some(stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err("it has no pipes".into());
    };
    carrier.proxy = Some((child, tokio::spawn(tail(stderr, MAX_PROXY_ERRORS))));
    Ok((Box::pin(BufReader::new(stdout)), Box::pin(stdin)))
}

async fn unreachable(hop: &Hop, why: impl Display, carrier: &mut Carrier) -> Error {
    let remedy = match carrier.proxy.take() {
        Some((child, errors)) => {
            drop(child);
            let said = timeout(GOODBYE_TIMEOUT, errors)
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default();
            let said = said.text;
            format!("Check the host's ProxyCommand, which said {:?}", said.trim())
        }
        None => "Check terminal.ssh_host and terminal.ssh_port, and that an SSH server runs there"
            .into(),
    };
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot reach {hop}: {why}. {remedy}. If `ssh` gets in, {USE_SYSTEM}"),
    )
}

/// Records a new host's key, and returns a notice for the user.
async fn record(hop: &Hop, key: KeyData) -> Result<String> {
    let hosts = hop.known_hosts.clone();
    let met =
        format!("{} is a new host, with the key {}", hosts.host, key.fingerprint(HashAlg::Sha256));
    let record = move || match (&hosts.record_in, hosts.record(&key)) {
        (None, _) => met,
        (Some(file), Ok(())) => format!("{met}, now recorded in {}", file.display()),
        (Some(file), Err(why)) => format!(
            "{met}. It could not be recorded in {} ({why}), so a change of key will go unseen",
            file.display()
        ),
    };
    blocking(|| Ok(record())).await
}
