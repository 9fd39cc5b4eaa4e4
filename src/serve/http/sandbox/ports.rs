//! Carries a request to a server that listens in the sandbox, a WebSocket too.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::HOST;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use errand::ErrorKind;
use hyper_util::rt::TokioIo;
use tokio::sync::OwnedSemaphorePermit;

use super::Sandbox;
use crate::serve::http::refusal::{Answer, Refusal};

/// A client's connection. Each of its requests has it as an extension.
pub struct Connection {
    /// Whether one of its requests has been let in.
    pub is_trusted: AtomicBool,
    /// It counts against the limit until this is dropped.
    pub _room: OwnedSemaphorePermit,
}

/// The router has taken the credentials out of the request.
pub async fn forward(sandbox: &Sandbox, port: u16, mut request: Request) -> Answer {
    let closed = |why: &dyn std::fmt::Display| {
        Refusal::new(
            StatusCode::BAD_GATEWAY,
            format!("the sandbox runs, but the port is not open: {why}"),
        )
    };
    // These would lead through the sandbox's own way out, to what the server's owner has opened for it.
    let is_the_hosts =
        sandbox.session.egress().iter().flatten().any(|it| *it == format!("localhost:{port}"));
    let path = request
        .uri()
        .path_and_query()
        .filter(|_| !is_the_hosts && request.method() != Method::CONNECT);
    *request.uri_mut() =
        Uri::from(path.ok_or_else(|| closed(&"it is no server of the sandbox's"))?.clone());
    let mask = sandbox.record.lock().network.mask_request_host.clone();
    if let Some(host) =
        mask.and_then(|it| HeaderValue::try_from(it.replace("${PORT}", &port.to_string())).ok())
    {
        request.headers_mut().insert(HOST, host);
    }
    let socket = match sandbox.session.backend().await?.dial(port).await {
        Err(why) if why.kind() == ErrorKind::NotFound => return Err(closed(&why)),
        socket => TokioIo::new(socket?),
    };
    let (mut sender, inner) =
        hyper::client::conn::http1::handshake(socket).await.map_err(|why| closed(&why))?;
    tokio::spawn(inner.with_upgrades());
    let (client, outer) =
        (hyper::upgrade::on(&mut request), request.extensions_mut().remove::<Arc<Connection>>());
    let mut response = sender.send_request(request).await.map_err(|why| closed(&why))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(client, server) {
                let _ = tokio::io::copy_bidirectional(
                    &mut TokioIo::new(client),
                    &mut TokioIo::new(server),
                )
                .await;
            }
            drop(outer);
        });
    }
    Ok(response.map(Body::new))
}
