//! A connection that carries the client's own bytes. The client opened it either by connecting to
//! an allowed name or with `CONNECT`.

use std::time::Duration;

use bytes::Buf;
use errand_native::sockets::splice;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::client_context::ClientContext;
use super::dial::{DialFailure, Fault, Line, Protocol};
use super::intercept;
use super::peek::{Hello, NAMELESS, Peeked};
use crate::network::Destination;

/// How long to hold a client's first few bytes while waiting for more, if they may be the start of
/// TLS.
const HOLD: Duration = Duration::from_millis(100);
/// If the client of a secret's host sends nothing for this long, errand assumes that it is waiting
/// for the server to speak first.
const SILENCE: Duration = Duration::from_secs(5);

pub(super) struct Tunnel {
    to: Destination,
    /// `None` for a secret's host, to which errand connects once it knows what the client speaks.
    line: Option<Line>,
}

impl Tunnel {
    pub async fn open(visit: &ClientContext, to: Destination) -> Result<Self, DialFailure> {
        if !visit.has_a_secret_for(&to) {
            return Ok(Self { line: Some(visit.dial(&to, &Protocol::Opaque).await?), to });
        }
        visit
            .egress
            .rules
            .check(&to)
            .map_err(|why| visit.report_failure(&to, DialFailure::Refused(why)))?;
        Ok(Self { to, line: None })
    }

    pub async fn carry(self, visit: &ClientContext, mut client: Peeked) -> Result<(), Fault> {
        let Self { to, line } = self;
        let Some(Line { socket, permit: _permit, .. }) = line else {
            if client.ahead.is_empty() && timeout(SILENCE, client.peek_more()).await.is_err() {
                visit.notify_model(format!(
                    "A client waits for {to} to speak first. That is a host of egress.secrets, \
                     which gets only HTTP: for another protocol, list it in egress.allow alone."
                ));
            }
            let hello = checked_hello(visit, &mut client, &to).await?;
            return intercept::serve_tunnel(visit, client, to, hello).await;
        };
        let (mut server, mut sent) = (Peeked::new(socket), 0);
        loop {
            let has_begun = !client.ahead.is_empty();
            let start = async {
                match has_begun {
                    true => checked_hello(visit, &mut client, &to).await.map(|_| false),
                    false => Ok(client.peek_more().await?),
                }
            };
            tokio::select! {
                           biased;
                           goes_on = start => if !goes_on? { break },
                           // A server that speaks first, as SSH and mail servers do, is not
                           // expecting a TLS hello.
                           spoken = server.peek_more() => {
            spoken?;
            break;
            }
                           () = sleep(HOLD), if has_begun && sent < NAMELESS => {
                               let harmless = client.ahead.len().min(NAMELESS);
                               server.write_all(&client.ahead[sent..harmless]).await?;
                               sent = harmless;
                           }
                       }
        }
        client.ahead.advance(sent);
        splice(client, server).await;
        Ok(())
    }
}

/// Reads the client's TLS hello, and checks its server name against the rules. Many sites share one
/// server, which picks the site by that name.
async fn checked_hello(
    visit: &ClientContext,
    client: &mut Peeked,
    to: &Destination,
) -> Result<Option<Hello>, Fault> {
    let refuse = |why: String| {
        let why = format!("A connection to {to} is refused, since its TLS handshake {why}");
        visit.report_failure(to, DialFailure::Refused(why))
    };
    let hello = client.hello(to.port).await?;
    let hello = hello.map_err(|why| refuse(format!("cannot be read: {why}.")))?;
    if let Some(site) = hello.as_ref().and_then(|hello| hello.site.as_ref()) {
        let site =
            Destination::new(site, to.port).ok_or_else(|| refuse("names no host.".into()))?;
        let checked = visit.egress.rules.check(&site);
        checked.map_err(|why| refuse(format!("names another site: {why}")))?;
    }
    Ok(hello)
}
