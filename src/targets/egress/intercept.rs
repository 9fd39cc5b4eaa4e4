//! Intercepts the connections to a secret's host. errand parses them as HTTP/1 or HTTP/2, with or
//! without TLS.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use errand_core::Socket;
use errand_core::streams::causes;
use errand_native::sockets::relay;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::client_context::ClientContext;
use super::dial::{DialFailure, Fault, Line, Permit, Protocol, ToProxy};
use super::peek::{Hello, Peeked};
use super::request::{MAX_HEAD, host_field};
use super::scrub::{Body, Scrubber};
use super::secrets;
use super::upload::{Upload, in_one_piece};
use crate::network::{Destination, parse_host};

/// How long a client gets for a handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_FIELDS: usize = 1000;
const MAX_STREAMS: u32 = 1000;
/// HTTP/2's flow-control windows, in bytes. The connection's window is large enough that many
/// unread streams do not stall the others.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
/// The ALPN names of the HTTP versions.
const HTTP_1: &[u8] = b"http/1.1";
const HTTP_2: &[u8] = b"h2";

/// One client's connection. errand uses the same HTTP version with the client as with the server.
struct Client {
    visit: ClientContext,
    to: Destination,
    protocol: Protocol,
    is_http_2: bool,
    /// The connection to the server that was made during the client's handshake. The first request
    /// uses it.
    first_line: Mutex<Option<Result<Line, DialFailure>>>,
    server: tokio::sync::Mutex<Option<Server>>,
    /// The future that relays the connection after it has been upgraded to a WebSocket.
    switched: Mutex<Option<BoxFuture<'static, Result<(), Fault>>>>,
}

struct Server {
    sender: Sender,
    is_private: bool,
    to_proxy: ToProxy,
    _permit: Arc<Permit>,
}

enum Sender {
    Http1(client::conn::http1::SendRequest<Body>),
    Http2(client::conn::http2::SendRequest<Body>),
}

/// Serves a tunnel to a secret's host. `hello` is the client's TLS ClientHello, if it sent one.
pub(super) async fn serve_tunnel(
    visit: &ClientContext,
    mut socket: Peeked,
    to: Destination,
    hello: Option<Hello>,
) -> Result<(), Fault> {
    let Some((Hello { mut protocols, .. }, authority)) = hello.zip(visit.egress.authority.as_ref())
    else {
        let is_http_2 = socket.starts_with(b"PRI * HTTP/2").await?;
        let protocol = if is_http_2 { Protocol::Opaque } else { Protocol::Http };
        return Client::new(visit, to, protocol, is_http_2).serve(Box::new(socket), true).await;
    };
    protocols.retain(|name| name == HTTP_1 || name == HTTP_2);
    let line = visit.dial(&to, &Protocol::Https(protocols.clone())).await;
    // If the server cannot be reached, finish the handshake anyway, so that the client gets the
    // reason in an HTTP reply.
    let agreed = line.as_ref().map_or_else(|_| protocols.pop(), |line| line.agreed.clone());
    let accepting = authority.acceptor(to.bare_host(), agreed.clone())?.accept(socket);
    let socket = timeout(HANDSHAKE_TIMEOUT, accepting).await?.inspect_err(|_| {
        visit.notify_model(format!(
            "A client gave up on TLS to {to}. That is a host of egress.secrets, so it must trust \
             the certificates in $SSL_CERT_FILE. A Java that was installed later does after \
             `keytool -importcert -cacerts -storepass changeit -noprompt -alias $RANDOM -file \
             $SSL_CERT_FILE`."
        ));
    })?;
    let is_http_2 = agreed.as_deref() == Some(HTTP_2);
    let client = Client::new(visit, to, Protocol::Https(Vec::from_iter(agreed)), is_http_2);
    *client.first_line.lock() = Some(line);
    client.serve(Box::new(socket), true).await
}

/// Serves a single request that came to the proxy. The connection is not kept alive, since the next
/// request may be for another host.
pub(super) async fn serve_request(
    visit: &ClientContext,
    socket: Peeked,
    to: Destination,
    protocol: Protocol,
) -> Result<(), Fault> {
    Client::new(visit, to, protocol, false).serve(Box::new(socket), false).await
}

impl Client {
    fn new(
        visit: &ClientContext,
        to: Destination,
        protocol: Protocol,
        is_http_2: bool,
    ) -> Arc<Self> {
        let (first_line, server, switched) = Default::default();
        Arc::new(Self {
            visit: visit.clone(),
            to,
            protocol,
            is_http_2,
            first_line,
            server,
            switched,
        })
    }

    async fn serve(self: Arc<Self>, socket: Socket, keeps_alive: bool) -> Result<(), Fault> {
        let (served, socket) = (self.clone(), TokioIo::new(socket));
        let service = hyper::service::service_fn(move |request| {
            served.clone().answer(request).map_err(io::Error::other).boxed()
        });
        let outcome = if self.is_http_2 {
            let mut builder = server::conn::http2::Builder::new(TokioExecutor::new());
            builder.auto_date_header(false).max_header_list_size(MAX_HEAD as u32);
            builder.initial_stream_window_size(STREAM_WINDOW).max_concurrent_streams(MAX_STREAMS);
            builder.initial_connection_window_size(CONNECTION_WINDOW);
            builder.serve_connection(socket, service).await
        } else {
            let mut builder = server::conn::http1::Builder::new();
            builder.header_read_timeout(None).keep_alive(keeps_alive);
            builder.max_buf_size(MAX_HEAD).max_headers(MAX_FIELDS).half_close(true);
            builder.preserve_header_case(true).auto_date_header(false);
            builder.serve_connection(socket, service).with_upgrades().await
        };
        if let Some(why) = outcome.as_ref().err().filter(|why| why.is_parse()) {
            self.visit.notify_model(format!(
                "A request to {} is refused. That is a host of egress.secrets, so it must get \
                 valid HTTP, with `<`, `>` and `\"` escaped in a URL: {why}.",
                self.to
            ));
        }
        let switched = self.switched.lock().take();
        match switched {
            Some(switched) => switched.await,
            None => Ok(outcome?),
        }
    }

    /// Answers one request. Returning an error resets the client's connection, or its stream in
    /// HTTP/2, which mirrors a failure on the server's side.
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Fault> {
        let why = match self.pass_on(request).await {
            Ok(reply) => return Ok(reply),
            Err(fault) => fault.downcast::<DialFailure>()?,
        };
        let body = Full::from(format!("errand: {why}\n")).map_err(|never| match never {});
        let reply = Response::builder().status(why.status());
        Ok(reply.header(header::CONTENT_TYPE, "text/plain").body(body.boxed_unsync())?)
    }

    fn refusal(&self, why: String) -> Fault {
        self.visit.report_failure(&self.to, DialFailure::Refused(why)).into()
    }

    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Fault> {
        let to = &self.to;
        if !names_only(&request, to) {
            return Err(self.refusal(format!(
                "A request to {to} is refused: that is a host of egress.secrets, and the request names another."
            )));
        }
        let upgrade = request.headers().get(header::UPGRADE).cloned();
        let is_websocket = |it: &HeaderValue| it.as_bytes().eq_ignore_ascii_case(b"websocket");
        if upgrade.as_ref().is_some_and(|it| !is_websocket(it) && it != "h2c") {
            self.visit.notify_model(format!(
                "A request to {to} went without its `Upgrade`. That is a host of egress.secrets, \
                 with which a connection can become only a WebSocket."
            ));
        }
        let upgrade = upgrade.filter(is_websocket);
        let client = upgrade.is_some().then(|| hyper::upgrade::on(&mut request));
        let version = request.version();
        start_a_hop(request.headers_mut(), upgrade);
        let request = request.map(|body| match self.is_http_2 {
            true => Upload::new(body).boxed_unsync(),
            false => body.boxed_unsync(),
        });
        let (mut request, swap) = secrets::swap(&self.visit, to, request)?;

        let (sending, is_first) = {
            let mut held = self.server.lock().await;
            let is_first = match &mut *held {
                Some(last) => !last.sender.is_open().await,
                None => true,
            };
            let server = match held.take().filter(|_| !is_first) {
                Some(last) => held.insert(last),
                None => held.insert(self.connect().await?),
            };
            if let Some(name) = swap.carries.as_ref().filter(|_| !server.is_private) {
                return Err(self.refusal(format!(
                    "A request to {to} is refused, since egress.secrets sends {name} only over TLS: use https."
                )));
            }
            self.address(&mut request, &server.to_proxy)?;
            let sending = match &mut server.sender {
                Sender::Http1(sender) => sender.send_request(request).boxed(),
                Sender::Http2(sender) => sender.send_request(request).boxed(),
            };
            (sending, is_first)
        };
        let mut reply = sending.await.map_err(|why| -> Fault {
            let text = format!("{to} gave no reply that errand can pass on: {}.", causes(&why));
            if why.is_parse() {
                return self.visit.report_failure(to, DialFailure::Failed(text)).into();
            }
            // Report only the failure of a new connection. A client retries by itself when a reused
            // connection turns out to be closed.
            if is_first {
                self.visit.notify_model(text);
            }
            why.into()
        })?;
        *reply.version_mut() = version.max(Version::HTTP_10);
        if swap.carries.is_some() && is_compressed(reply.headers()) && !reply.body().is_end_stream()
        {
            return Err(self.refusal(format!(
                "A reply from {to} is refused: it is compressed though errand asked for plain text, so it cannot be searched for the value of egress.secrets."
            )));
        }
        let switches = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        let upgrade = reply.headers().get(header::UPGRADE).filter(|_| switches).cloned();
        start_a_hop(reply.headers_mut(), upgrade);
        if let Some(client) = client.filter(|_| switches) {
            let server = hyper::upgrade::on(&mut reply);
            *self.switched.lock() = Some(websocket(client, server, swap.scrubber.clone()).boxed());
        }
        let reply = swap.scrubber.reply(reply).await.inspect_err(|why| {
            self.visit.notify_model(format!("A reply from {to} broke off: {}.", causes(why)));
        })?;
        let (head, body) = reply.into_parts();
        let is_a_refusal = self.is_http_2 && head.status >= StatusCode::MULTIPLE_CHOICES;
        Ok(Response::from_parts(head, if is_a_refusal { in_one_piece(body).await } else { body }))
    }

    async fn connect(&self) -> Result<Server, Fault> {
        let first = self.first_line.lock().take();
        let Line { socket, is_private, to_proxy, permit, .. } = match first {
            Some(line) => line?,
            None => self.visit.dial(&self.to, &self.protocol).await?,
        };
        let socket = TokioIo::new(socket);
        let (sender, connection) = if self.is_http_2 {
            let mut builder = client::conn::http2::Builder::new(TokioExecutor::new());
            builder.max_header_list_size(MAX_HEAD as u32).initial_stream_window_size(STREAM_WINDOW);
            builder.initial_connection_window_size(CONNECTION_WINDOW);
            let (sender, connection) = builder.handshake(socket).await?;
            (Sender::Http2(sender), connection.boxed())
        } else {
            let mut builder = client::conn::http1::Builder::new();
            builder.preserve_header_case(true).max_buf_size(MAX_HEAD).max_headers(MAX_FIELDS);
            builder.allow_obsolete_multiline_headers_in_responses(true);
            builder.allow_spaces_after_header_name_in_responses(true);
            builder.ignore_invalid_headers_in_responses(true);
            let (sender, connection) = builder.handshake(socket).await?;
            (Sender::Http1(sender), connection.with_upgrades().boxed())
        };
        // It closes by itself once the sender and the replies have been dropped.
        tokio::spawn(self.visit.cut.clone().run_until_cancelled_owned(connection));
        Ok(Server { sender, is_private, to_proxy, _permit: permit })
    }

    /// Rewrites the request's target and its `Host` from the destination.
    fn address(&self, request: &mut Request<Body>, to_proxy: &ToProxy) -> Result<(), Fault> {
        let host = host_field(&self.to, &self.protocol);
        let origin = match self.protocol {
            Protocol::Https(_) if self.is_http_2 => format!("https://{host}"),
            _ if self.is_http_2 || to_proxy.is_some() => format!("http://{host}"),
            _ => String::new(),
        };
        let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        let path = Some(request.uri().path()).filter(|path| path.starts_with('/')).unwrap_or("/");
        *request.uri_mut() = format!("{origin}{path}{query}").parse()?;
        if self.is_http_2 {
            request.headers_mut().remove(header::HOST);
        } else {
            *request.version_mut() = Version::HTTP_11;
            request.headers_mut().insert(header::HOST, host.try_into()?);
        }
        let credentials = to_proxy.clone().flatten();
        request.headers_mut().extend(credentials.map(|it| (header::PROXY_AUTHORIZATION, it)));
        Ok(())
    }
}

impl Sender {
    async fn is_open(&mut self) -> bool {
        match self {
            Self::Http1(sender) => sender.ready().await.is_ok(),
            Self::Http2(sender) => sender.ready().await.is_ok(),
        }
    }
}

/// Whether the request names no host other than `to`. A server that hosts several sites would route
/// it, with the secret, to the other name.
fn names_only(request: &Request<Incoming>, to: &Destination) -> bool {
    // In the sandbox, both spellings lead to the listener for the host's loopback.
    let is_loopback = |host: &str| host == "127.0.0.1" && to.bare_host() == "localhost";
    let is_same = |it: &Authority| {
        is_loopback(it.host()) || parse_host(it.host()).is_some_and(|it| it == to.host)
    };
    let mut hosts = request.headers().get_all(header::HOST).iter();
    request.method() != Method::CONNECT
        && request.uri().authority().is_none_or(is_same)
        && hosts.all(|host| Authority::try_from(host.as_bytes()).is_ok_and(|it| is_same(&it)))
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let codings = ["content-encoding", "transfer-encoding", "grpc-encoding"].into_iter();
    codings.flat_map(|name| headers.get_all(name)).any(|it| it != "identity" && it != "chunked")
}

/// Removes the hop-by-hop headers, and adds those for `upgrade` if there is one.
fn start_a_hop(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    let named = headers.get_all(header::CONNECTION).iter().flat_map(HeaderValue::to_str);
    let named =
        Vec::from_iter(named.flat_map(|it| it.split(',')).map(|it| it.trim().to_lowercase()));
    // Keep `TE: trailers`, which gRPC servers require.
    let trailers = headers.remove(header::TE).filter(|it| it == "trailers");
    let fixed =
        "connection keep-alive proxy-connection proxy-authenticate proxy-authorization upgrade";
    for name in fixed.split(' ').chain(named.iter().map(String::as_str)) {
        headers.remove(name);
    }
    headers.extend(trailers.map(|it| (header::TE, it)));
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}

async fn websocket(client: OnUpgrade, server: OnUpgrade, scrubber: Scrubber) -> Result<(), Fault> {
    let (client, server) = (TokioIo::new(client.await?), TokioIo::new(server.await?));
    let ((from_client, to_client), (from_server, to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    tokio::try_join!(relay(from_client, to_server), scrubber.frames(from_server, to_client))?;
    Ok(())
}
