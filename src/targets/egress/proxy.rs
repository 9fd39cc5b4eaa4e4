//! The HTTP proxy. A request goes to the destination that was checked, whatever its headers say.
//! Replies are not parsed, so they arrive as the server sent them.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Buf;
use errand_core::Socket;
use errand_native::sockets::{relay, splice};
use hyper::StatusCode;
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use super::client_context::ClientContext;
use super::dial::{Fault, Line, Protocol};
use super::intercept;
use super::peek::Peeked;
use super::request::Head;
use super::tunnel::Tunnel;

/// How long a client gets for its first request's head, and to read an error.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);

/// What happens to a client's connection after its requests to one server.
enum Next {
    Request,
    Finished,
}

pub(super) async fn serve(
    visit: &ClientContext,
    client: Socket,
    password: Option<&str>,
) -> Result<(), Fault> {
    let mut client = Peeked::new(client);
    loop {
        let head = match timeout(HEAD_TIMEOUT, Head::peek(&mut client)).await?? {
            None => return Ok(client.shutdown().await?),
            Some(Ok(head)) => head,
            Some(Err((status, why))) => {
                let why = format!("The egress proxy cannot take a request: {why}.");
                // If the proxy has a password, this may be another user's request, so do not pass
                // its text on to the model.
                if password.is_none() {
                    visit.notify_model(why.clone());
                }
                return fail(client, status, &why).await;
            }
        };
        if password.is_some_and(|password| !has_the_password(&head, password)) {
            return fail(client, 407, "Use the proxy's URL as $HTTPS_PROXY has it.").await;
        } else if head.protocol == Protocol::Opaque {
            let tunnel = match Tunnel::open(visit, head.to).await {
                Ok(tunnel) => tunnel,
                Err(why) => return fail(client, why.status().as_u16(), &why.to_string()).await,
            };
            client.ahead.advance(head.size);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            return tunnel.carry(visit, client).await;
        } else if visit.has_a_secret_for(&head.to) {
            return intercept::serve_request(visit, client, head.to, head.protocol).await;
        }
        let line = match visit.dial(&head.to, &head.protocol).await {
            Ok(line) => line,
            Err(why) => return fail(client, why.status().as_u16(), &why.to_string()).await,
        };
        if let Next::Finished = pass_on(&mut client, head, line).await? {
            return Ok(());
        }
    }
}

/// Compares digests, so that the time taken reveals nothing about the password.
fn has_the_password(head: &Head, password: &str) -> bool {
    let wanted = Sha256::digest(BASE64_STANDARD.encode(format!("errand:{password}")));
    let mut given =
        head.field("proxy-authorization").flat_map(|it| it.rsplit(|byte| *byte == b' ').next());
    given.any(|credentials| Sha256::digest(credentials) == wanted)
}

/// Passes on this request, and those that follow it to the same server.
async fn pass_on(client: &mut Peeked, mut head: Head, line: Line) -> io::Result<Next> {
    let Line { socket, to_proxy, permit: _permit, .. } = line;
    let mut server = Peeked::new(socket);
    if head.wants_an_upgrade() {
        // The connection is new, so the server's first bytes are the status line for this request.
        head.send(client, &mut server, &to_proxy).await?;
        if server.starts_with(b"HTTP/1.1 101").await? {
            splice(client, server).await;
            return Ok(Next::Finished);
        }
    }
    let ahead = client.ahead.split();
    let ((from_client, to_client), (from_server, mut to_server)) =
        (tokio::io::split(&mut *client), tokio::io::split(server));
    let mut from_client = Peeked::new(from_client);
    from_client.ahead = ahead;
    let next = {
        let (is_answered, mut is_pipelined) = (AtomicBool::new(false), false);
        let from_server =
            InspectReader::new(from_server, |_| is_answered.store(true, Ordering::Relaxed));
        let mut replies = pin!(relay(from_server, to_client));
        let requests = async {
            if !head.wants_an_upgrade() {
                head.send(&mut from_client, &mut to_server, &to_proxy).await?;
            }
            while let Some(next) = Head::peek(&mut from_client).await? {
                let is_same = |next: &Head| {
                    (&next.to, &next.protocol) == (&head.to, &head.protocol)
                        && !next.wants_an_upgrade()
                };
                is_pipelined |= !is_answered.swap(false, Ordering::Relaxed);
                // If the next request needs another connection and the client has pipelined, errand
                // cannot tell where the last reply ends. It closes the connection after that reply,
                // and the client resends the request, as a pipelining client must.
                let Some(next) = next.ok().filter(is_same) else {
                    return Ok(if is_pipelined { Next::Finished } else { Next::Request });
                };
                head = next;
                head.send(&mut from_client, &mut to_server, &to_proxy).await?;
            }
            io::Result::Ok(Next::Finished)
        };
        let sent = tokio::select! {
            replied = &mut replies => replied.map(|()| None)?,
            sent = requests => Some(sent),
        };
        // Pass a half-close on only for plain HTTP. When the proxy speaks TLS for the client, the
        // client cannot mean to half-close that session. BusyBox's wget half-closes after each
        // request.
        let may_half_close = head.protocol == Protocol::Http;
        match sent {
            Some(Ok(Next::Finished)) if !may_half_close => {
                replies.await.map(|()| Next::Finished)?
            }
            Some(Ok(Next::Request)) => Next::Request,
            // A server that stopped reading the request may have sent a reply that says why.
            Some(_) => {
                let _ = to_server.shutdown().await;
                replies.await.map(|()| Next::Finished)?
            }
            None => Next::Finished,
        }
    };
    let _ = to_server.shutdown().await;
    let ahead = from_client.ahead.split();
    drop(from_client);
    client.ahead = ahead;
    Ok(next)
}

async fn fail(mut client: Peeked, status: u16, why: &str) -> Result<(), Fault> {
    let (status, body) = (StatusCode::from_u16(status)?, format!("errand: {why}\n"));
    let challenge = match status {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
            "Proxy-Authenticate: Basic realm=\"errand\"\r\n"
        }
        _ => "",
    };
    let reply = format!(
        "HTTP/1.1 {status}\r\n{challenge}Content-Type: text/plain\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n{body}",
        body.len()
    );
    client.write_all(reply.as_bytes()).await?;
    client.shutdown().await?;
    // Closing with a body unread would reset a client that is still sending it.
    timeout(HEAD_TIMEOUT, tokio::io::copy(&mut client, &mut tokio::io::sink())).await??;
    Ok(())
}
