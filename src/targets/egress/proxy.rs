//! The HTTP proxy. A request goes to the destination that was judged, whatever its headers say.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::Socket;
use errand_core::streams::causes;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Egress;
use super::dial::{Fault, Line, Speech, Unreached};
use super::scrub::{Body, Scrubber};
use super::secrets::{self, Swap};
use crate::network::Destination;
use crate::targets::sockets::splice;
use crate::targets::{Report, Reporter};

/// The most bytes in the head of a request or a reply, and in one read.
const MAX_HEAD: usize = 128 << 10;
/// How long a client gets for a handshake or a request's head, also between requests.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const TLS_HANDSHAKE: u8 = 22;

pub(super) struct Proxy {
    egress: Arc<Egress>,
    /// Of the credentials, so that comparing takes a time that tells nothing.
    digest: Vec<u8>,
    report: Reporter,
}

/// One client's connection.
struct Client {
    proxy: Arc<Proxy>,
    /// Set inside a tunnel that the proxy reads.
    inside: Option<(Destination, Speech)>,
    server: Mutex<Option<Server>>,
    /// What the connection carries once it stops being HTTP.
    sequel: Mutex<Option<BoxFuture<'static, Result<(), Fault>>>>,
}

/// The connection that the client's last request took.
struct Server {
    route: (Destination, Speech),
    sender: SendRequest<Incoming>,
    is_private: bool,
    to_proxy: Option<Option<HeaderValue>>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Proxy {
    pub(super) fn new(egress: Arc<Egress>, credentials: &str, report: Reporter) -> Self {
        Self {
            egress,
            digest: Sha256::digest(BASE64_STANDARD.encode(credentials)).to_vec(),
            report,
        }
    }

    pub(super) fn serve(self: Arc<Self>, client: Socket) -> BoxFuture<'static, ()> {
        self.serve_http(client, None)
    }

    fn serve_http(
        self: Arc<Self>,
        socket: Socket,
        inside: Option<(Destination, Speech)>,
    ) -> BoxFuture<'static, ()> {
        let client = Arc::new(Client {
            proxy: self,
            inside,
            server: Mutex::default(),
            sequel: Mutex::default(),
        });
        let served = client.clone();
        let answer =
            move |request| served.clone().answer(request).map_err(io::Error::other).boxed();
        let service = hyper::service::service_fn(answer);
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD);
        builder.preserve_header_case(true).auto_date_header(false);
        let connection = builder.serve_connection(TokioIo::new(socket), service).with_upgrades();
        Box::pin(async move {
            let mut outcome = connection.await.map_err(Fault::from);
            let sequel = client.sequel.lock().take();
            if let Some(sequel) = sequel {
                outcome = sequel.await;
            }
            if let Err(why) = outcome {
                tracing::debug!("a connection to the proxy ended: {}", causes(&*why));
            }
        })
    }

    fn knows(&self, headers: &HeaderMap) -> bool {
        let given = headers
            .get(header::PROXY_AUTHORIZATION)
            .and_then(|it| it.to_str().ok()?.split_once(' '));
        given.is_some_and(|(_, credentials)| Sha256::digest(credentials.trim())[..] == self.digest)
    }

    /// Reads a tunnel to a secret's host, which carries HTTP with TLS or without.
    async fn intercept(self: Arc<Self>, tunnel: OnUpgrade, to: Destination) -> Result<(), Fault> {
        let mut client = BufReader::new(TokioIo::new(tunnel.await?));
        let is_tls =
            timeout(HEAD_TIMEOUT, client.fill_buf()).await??.first() == Some(&TLS_HANDSHAKE);
        let (socket, speech): (Socket, _) = match self.egress.authority.as_ref().filter(|_| is_tls)
        {
            Some(authority) => {
                let accepted =
                    timeout(HEAD_TIMEOUT, authority.acceptor(to.bare_host())?.accept(client))
                        .await?;
                let accepted = accepted.inspect_err(|_| {
                    (self.report)(Report::Refusal(format!(
                        "A client gave up on TLS to {to}. That is a host of egress.secrets, so it \
                         must trust the certificates in $SSL_CERT_FILE, and speak HTTP/1.1."
                    )));
                });
                (Box::new(accepted?), Speech::Https)
            }
            None => (Box::new(client), Speech::Http),
        };
        self.serve_http(socket, Some((to, speech))).await;
        Ok(())
    }
}

impl Client {
    /// An error ends the connection with no reply, as the server's own ended.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Fault> {
        if self.inside.is_none() && !self.proxy.knows(request.headers()) {
            let mut reply = plain(
                StatusCode::PROXY_AUTHENTICATION_REQUIRED,
                "Use the proxy's URL as $HTTPS_PROXY has it.",
            );
            reply.headers_mut().insert(
                header::PROXY_AUTHENTICATE,
                HeaderValue::from_static(r#"Basic realm="errand""#),
            );
            return Ok(reply);
        }
        let Some((to, speech)) = self.inside.clone().or_else(|| route_of(&request)) else {
            return Ok(plain(
                StatusCode::BAD_REQUEST,
                "Ask for an http or https URL, or CONNECT to a host and port.",
            ));
        };
        let outcome = match speech {
            Speech::Opaque => self.tunnel(request, &to).await,
            _ => self.pass_on(request, &to, speech).await,
        };
        let (status, why) = match outcome.map_err(|fault| fault.downcast::<Unreached>()) {
            Ok(reply) => {
                tracing::info!(%to, "egress allowed");
                return Ok(reply);
            }
            Err(Err(fault)) => return Err(fault),
            Err(Ok(why)) if matches!(*why, Unreached::Refused(_)) => (StatusCode::FORBIDDEN, why),
            Err(Ok(why)) => (StatusCode::BAD_GATEWAY, why),
        };
        tracing::info!("egress: {why}");
        // The refusal stands, recorded or not.
        let _ = self.proxy.egress.dialer.record(&to, Some(&why));
        (self.proxy.report)(Report::Refusal(why.to_string()));
        Ok(plain(status, &why.to_string()))
    }

    async fn tunnel(
        &self,
        request: Request<Incoming>,
        to: &Destination,
    ) -> Result<Response<Body>, Fault> {
        let (egress, client) = (&self.proxy.egress, hyper::upgrade::on(request));
        let sequel = if egress.secrets.iter().any(|secret| secret.is_for(to)) {
            egress.rules.check(to).map_err(Unreached::Refused)?;
            self.proxy.clone().intercept(client, to.clone()).boxed()
        } else {
            let server = egress.dialer.dial(to, Speech::Opaque).await?.socket;
            Box::pin(async {
                splice(TokioIo::new(client.await?), server).await;
                Ok(())
            })
        };
        *self.sequel.lock() = Some(sequel);
        Ok(Response::default())
    }

    async fn pass_on(
        &self,
        mut request: Request<Incoming>,
        to: &Destination,
        speech: Speech,
    ) -> Result<Response<Body>, Fault> {
        let refuse = |why: String| Err(Unreached::Refused(why).into());
        let secrets = Vec::from_iter(self.proxy.egress.secrets.iter().filter(|it| it.is_for(to)));
        let usual_port = if speech == Speech::Https { 443 } else { 80 };
        if !secrets.is_empty() && !names_only(&request, to, usual_port) {
            return refuse(format!(
                "A request to {to} is refused: that is a host of egress.secrets, and the request names another."
            ));
        }
        let mut server = self.server_for(to, speech).await?;
        let upgrade = request.headers().get(header::UPGRADE).cloned();
        let upgrade = upgrade
            .filter(|it| secrets.is_empty() || it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let client = upgrade.is_some().then(|| hyper::upgrade::on(&mut request));
        let version = request.version();
        address(&mut request, to, usual_port, &server)?;
        start_a_hop(request.headers_mut(), upgrade);
        let swap = (!secrets.is_empty()).then(|| secrets::swap(&secrets, request.headers_mut()));
        if let Some(Swap { carries: Some(name), .. }) = swap.as_ref().filter(|_| !server.is_private)
        {
            return refuse(format!(
                "A request to {to} is refused, since egress.secrets sends {name} only over TLS: use https."
            ));
        }

        let mut reply = server.sender.send_request(request).await?;
        *self.server.lock() = Some(server);
        *reply.version_mut() = version.max(Version::HTTP_10);
        let is_packed = [header::CONTENT_ENCODING, header::TRANSFER_ENCODING].iter().any(|name| {
            reply.headers().get_all(name).iter().any(|it| it != "identity" && it != "chunked")
        });
        if swap.as_ref().is_some_and(|swap| swap.carries.is_some())
            && is_packed
            && !reply.body().is_end_stream()
        {
            return refuse(format!(
                "A reply from {to} is refused: it is compressed though errand asked for plain text, so it cannot be searched for the value of egress.secrets."
            ));
        }
        let switches = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        let upgrade = reply.headers().get(header::UPGRADE).filter(|_| switches).cloned();
        start_a_hop(reply.headers_mut(), upgrade);
        let mut scrubber = swap.map(|swap| swap.scrubber);
        let server = switches.then(|| hyper::upgrade::on(&mut reply));
        if let Some(scrubber) = &scrubber {
            // They hold the server's own reason phrase, and its spelling of the headers' names.
            reply.extensions_mut().clear();
            scrubber.headers(reply.headers_mut());
        }
        if let Some((client, server)) = client.zip(server) {
            *self.sequel.lock() = Some(switched(client, server, scrubber.take()).boxed());
        }
        let has_length = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING]
            .iter()
            .any(|name| reply.headers().contains_key(name));
        Ok(reply.map(|body| match scrubber {
            Some(scrubber) if !body.is_end_stream() => scrubber.body(body, has_length),
            _ => body.boxed_unsync(),
        }))
    }

    async fn server_for(&self, to: &Destination, speech: Speech) -> Result<Server, Fault> {
        let (route, last) = ((to.clone(), speech), self.server.lock().take());
        if let Some(mut last) = last.filter(|last| last.route == route)
            && last.sender.ready().await.is_ok()
        {
            return Ok(last);
        }
        let Line { socket, is_private, to_proxy } =
            self.proxy.egress.dialer.dial(to, speech).await?;
        let mut builder = hyper::client::conn::http1::Builder::new();
        builder.preserve_header_case(true).max_buf_size(MAX_HEAD);
        let (sender, connection) = builder.handshake(TokioIo::new(socket)).await?;
        let driver = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        Ok(Server { route, sender, is_private, to_proxy, _driver: driver })
    }
}

fn destination(authority: &Authority, usual_port: u16) -> Option<Destination> {
    // A port that is out of range reads as none.
    let has_port = !authority.as_str().ends_with(authority.host());
    Destination::new(authority.host(), if has_port { authority.port_u16()? } else { usual_port })
}

fn route_of(request: &Request<Incoming>) -> Option<(Destination, Speech)> {
    let (usual_port, speech) = match request.uri().scheme_str() {
        _ if request.method() == Method::CONNECT => (0, Speech::Opaque),
        Some("http" | "ws") => (80, Speech::Http),
        Some("https" | "wss") => (443, Speech::Https),
        _ => return None,
    };
    Some((destination(request.uri().authority()?, usual_port)?, speech))
}

/// Whether the request is for `to` alone. A server that hosts several sites would follow another name.
fn names_only(request: &Request<Incoming>, to: &Destination, usual_port: u16) -> bool {
    let is_same = |authority: &Authority| {
        destination(authority, usual_port).is_some_and(|it| it.host == to.host)
    };
    let mut hosts = request.headers().get_all(header::HOST).iter();
    request.method() != Method::CONNECT
        && request.uri().authority().is_none_or(is_same)
        && hosts.all(|host| Authority::try_from(host.as_bytes()).is_ok_and(|it| is_same(&it)))
}

/// Writes the request's target and its `Host` afresh, from the destination.
fn address(
    request: &mut Request<Incoming>,
    to: &Destination,
    usual_port: u16,
    server: &Server,
) -> Result<(), Fault> {
    let host = if to.port == usual_port { to.host.to_string() } else { to.to_string() };
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let origin = if server.to_proxy.is_some() { format!("http://{host}") } else { String::new() };
    let path = Some(request.uri().path()).filter(|path| path.starts_with('/')).unwrap_or("/");
    *request.uri_mut() = format!("{origin}{path}{query}").parse()?;
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    headers.insert(header::HOST, host.try_into()?);
    headers.remove(header::PROXY_AUTHORIZATION);
    headers.extend(server.to_proxy.clone().flatten().map(|it| (header::PROXY_AUTHORIZATION, it)));
    Ok(())
}

/// Drops the headers that concern the last connection alone.
fn start_a_hop(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    for name in
        ["connection", "keep-alive", "proxy-connection", "proxy-authenticate", "te", "upgrade"]
    {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

async fn switched(
    client: OnUpgrade,
    server: OnUpgrade,
    scrubber: Option<Scrubber>,
) -> Result<(), Fault> {
    let (client, server) = (TokioIo::new(client.await?), TokioIo::new(server.await?));
    let Some(scrubber) = scrubber else {
        splice(client, server).await;
        return Ok(());
    };
    let ((mut from_client, to_client), (from_server, mut to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    let sending = async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    tokio::try_join!(sending, scrubber.frames(from_server, to_client))?;
    Ok(())
}

fn plain(status: StatusCode, text: &str) -> Response<Body> {
    let body = Full::from(format!("errand: {text}\n")).map_err(|never| match never {});
    let mut reply = Response::new(body.boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}
