//! Resolves a destination, checks it against the rules, and connects to it, either directly or
//! through the host's own proxy.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use errand_core::streams::causes;
use errand_core::{Settings, Socket};
use errand_native::sockets::socket;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::SocksV5;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;
use tower_service::Service;
use url::Host;

use crate::network::{Destination, Pattern, Rules, Upstreams};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for one address before trying the next in parallel.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) type Fault = Box<dyn std::error::Error + Send + Sync>;

/// The callback that logs egress decisions. It takes a destination, then `allowed`, `refused` or
/// `failed`, then the reason. For a change to the list, it takes the entry, then `added` or
/// `removed`. A connection that cannot be logged is not made.
pub(crate) type Verdicts =
    Arc<dyn Fn(&str, &str, Option<&str>) -> errand_core::Result<()> + Send + Sync>;

/// Why there is no connection, as a sentence for the model.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum DialFailure {
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

impl DialFailure {
    pub(super) fn status(&self) -> StatusCode {
        match self {
            Self::Refused(_) => StatusCode::FORBIDDEN,
            Self::Failed(_) => StatusCode::BAD_GATEWAY,
        }
    }
}

/// What errand will send on a connection.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Protocol {
    /// The client's own bytes.
    Opaque,
    Http,
    /// HTTP over TLS. These are the ALPN names of the versions to offer the server.
    Https(Vec<Vec<u8>>),
}

/// `Some` if the connection goes to the host's HTTP proxy, which expects absolute URLs. The inner
/// value is the proxy's credentials, if it has any.
pub(super) type ToProxy = Option<Option<HeaderValue>>;

/// An open connection to a destination.
pub(super) struct Line {
    pub socket: Socket,
    /// Whether no other machine can read what is sent.
    pub is_private: bool,
    pub to_proxy: ToProxy,
    /// The version of HTTP that the server chose in TLS.
    pub agreed: Option<Vec<u8>>,
    /// While this is held, a change of the list can end the connection.
    pub permit: Arc<Permit>,
}

/// Records an open connection's destination, so that it can be checked again and cut off when the
/// rules change.
pub(super) struct Permit {
    to: Destination,
    addresses: Vec<SocketAddr>,
    cut: CancellationToken,
}

pub(super) struct Dialer {
    rules: Arc<Rules>,
    upstreams: Upstreams,
    verdicts: Option<Verdicts>,
    /// `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    roots_from: [Option<PathBuf>; 2],
    roots: OnceCell<Vec<CertificateDer<'static>>>,
    tls: OnceCell<ClientConfig>,
    permits: Mutex<Vec<Weak<Permit>>>,
}

#[allow(deprecated, reason = "ring is the one provider that errand links")]
pub(super) fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Dialer {
    pub(super) fn new(settings: &Settings, rules: Arc<Rules>, verdicts: Option<Verdicts>) -> Self {
        let roots_from = ["SSL_CERT_FILE", "SSL_CERT_DIR"]
            .map(|name| settings.variable(name).map(PathBuf::from));
        Self {
            rules,
            upstreams: Upstreams::new(settings),
            verdicts,
            roots_from,
            roots: OnceCell::new(),
            tls: OnceCell::new(),
            permits: Mutex::default(),
        }
    }

    /// Connects to `to`. `cut` is cancelled if the owner later disallows the destination.
    pub(super) async fn dial(
        &self,
        to: &Destination,
        protocol: &Protocol,
        cut: &CancellationToken,
    ) -> Result<Line, DialFailure> {
        self.rules.check(to).map_err(DialFailure::Refused)?;
        let why = match timeout(CONNECT_TIMEOUT, self.connect(to, protocol, cut)).await {
            Ok(Ok(line)) => return Ok(line),
            Ok(Err(fault)) => match fault.downcast::<DialFailure>() {
                Ok(refusal) => return Err(*refusal),
                Err(fault) => causes(&*fault),
            },
            Err(_) => format!("no answer in {} s", CONNECT_TIMEOUT.as_secs()),
        };
        Err(failed(to, &why))
    }

    /// Checks that a name is allowed and resolves. A name that the host's proxy would resolve is
    /// assumed to exist.
    pub(super) async fn check_name(&self, host: &Host, is_own: bool) -> Result<(), DialFailure> {
        let ports = self.rules.ports_of(host, is_own).map_err(DialFailure::Refused)?;
        let is_proxied = |port| self.upstreams.to(&format!("https://{host}:{port}")).is_some();
        if ports.into_iter().any(is_proxied) {
            return Ok(());
        }
        lookup_host((host.to_string(), 0))
            .await
            .map(drop)
            .map_err(|why| failed(host, &causes(&why)))
    }

    pub(super) fn record(
        &self,
        to: &str,
        unreached: Option<&DialFailure>,
    ) -> errand_core::Result<()> {
        let Some(verdicts) = &self.verdicts else { return Ok(()) };
        match unreached {
            None => verdicts(to, "allowed", None),
            Some(DialFailure::Refused(why)) => verdicts(to, "refused", Some(why)),
            Some(DialFailure::Failed(why)) => verdicts(to, "failed", Some(why)),
        }
    }

    pub(super) fn record_change(
        &self,
        old: &[Pattern],
        new: &[Pattern],
    ) -> errand_core::Result<()> {
        let Some(verdicts) = &self.verdicts else { return Ok(()) };
        let removed = old.iter().filter(|it| !new.contains(it)).map(|it| (it, "removed"));
        let added = new.iter().filter(|it| !old.contains(it)).map(|it| (it, "added"));
        removed
            .chain(added)
            .try_for_each(|(entry, change)| verdicts(&entry.to_string(), change, None))
    }

    /// Ends the connections that the list no longer allows, and gives a sentence for each.
    pub(super) fn cut_refused(&self) -> Vec<String> {
        let mut permits = Vec::from_iter(self.permits.lock().iter().filter_map(Weak::upgrade));
        permits.retain(|permit| self.judge(permit).is_err());
        permits.iter().for_each(|permit| permit.cut.cancel());
        let said = |permit: &Arc<Permit>| {
            format!("A connection to {} was ended, since the user took it off the list.", permit.to)
        };
        permits.iter().map(said).collect()
    }

    fn judge(&self, Permit { to, addresses, .. }: &Permit) -> Result<(), String> {
        self.rules.check(to)?;
        addresses.iter().try_for_each(|address| self.rules.check_address(to, address.ip()))
    }

    async fn connect(
        &self,
        to: &Destination,
        protocol: &Protocol,
        cut: &CancellationToken,
    ) -> Result<Line, Fault> {
        let found = lookup_host((to.bare_host(), to.port)).await.map(Vec::from_iter);
        let addresses = found.iter().flatten().copied().collect();
        let permit = Arc::new(Permit { to: to.clone(), addresses, cut: cut.clone() });
        {
            // Register the permit before checking it, so that a concurrent change to the list
            // cannot miss it.
            let mut permits = self.permits.lock();
            permits.retain(|other| other.strong_count() > 0);
            permits.push(Arc::downgrade(&permit));
        }
        self.judge(&permit).map_err(DialFailure::Refused)?;
        self.record(&to.to_string(), None)
            .map_err(|why| DialFailure::Refused(format!("{to} is refused, since {why}.")))?;
        let is_loopback =
            found.as_ref().is_ok_and(|all| all.iter().all(|it| it.ip().is_loopback()));
        let scheme = if *protocol == Protocol::Http { "http" } else { "https" };
        // Bypass the host's proxy for loopback addresses, which it would take to mean its own
        // machine.
        let (socket, to_proxy) =
            match self.upstreams.to(&format!("{scheme}://{to}")).filter(|_| !is_loopback) {
                None => (tcp(&found?).await?, None),
                Some(upstream) => {
                    let through = async { self.through(&upstream.parse()?, to, protocol).await };
                    let named = |why: Fault| {
                        format!("the proxy in {} failed: {}", upstream.variable, causes(&*why))
                    };
                    through.await.map_err(named)?
                }
            };
        let Protocol::Https(offered) = protocol else {
            return Ok(Line { socket, is_private: is_loopback, to_proxy, agreed: None, permit });
        };
        let socket = self.secure(socket, to, offered).await?;
        let agreed = socket.get_ref().1.alpn_protocol().map(Vec::from);
        Ok(Line { socket: Box::new(socket), is_private: true, to_proxy, agreed, permit })
    }

    async fn through(
        &self,
        proxy: &Intercept,
        to: &Destination,
        protocol: &Protocol,
    ) -> Result<(Socket, ToProxy), Fault> {
        let uri = proxy.uri();
        let scheme = uri.scheme_str().unwrap_or_default();
        let usual_port = match scheme {
            "http" => 80,
            "https" => 443,
            "socks5" | "socks5h" => 1080,
            _ => return Err("only http, https and socks5 proxies work".into()),
        };
        let at =
            Destination::new(uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(usual_port));
        let at = at.ok_or("its address is invalid")?;
        if scheme.starts_with("socks") {
            let mut connector = HttpConnector::new();
            connector.set_nodelay(true);
            let mut socks = SocksV5::new(format!("http://{at}").parse()?, connector);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            let stream = socks.call(format!("http://{to}").parse()?).await?.into_inner();
            return Ok((socket(stream), None));
        }
        let mut socket =
            tcp(&Vec::from_iter(lookup_host((at.bare_host(), at.port)).await?)).await?;
        if scheme == "https" {
            socket = Box::new(self.secure(socket, &at, &[]).await?);
        }
        if *protocol == Protocol::Http {
            return Ok((socket, Some(proxy.basic_auth().cloned())));
        }
        let mut request = Request::connect(to.to_string()).header(HOST, to.to_string());
        if let Some(credentials) = proxy.basic_auth() {
            request = request.header(PROXY_AUTHORIZATION, credentials);
        }
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        let tunnel = async {
            let response = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
            if !response.status().is_success() {
                return Err(format!("it answered {}", response.status()).into());
            }
            Ok::<_, Fault>(hyper::upgrade::on(response).await?)
        };
        let (tunnel, ()) =
            tokio::try_join!(tunnel, async { Ok(connection.with_upgrades().await?) })?;
        Ok((Box::new(TokioIo::new(tunnel)), None))
    }

    /// Starts TLS, and verifies that the server is `to`.
    async fn secure(
        &self,
        socket: Socket,
        to: &Destination,
        offered: &[Vec<u8>],
    ) -> Result<TlsStream<Socket>, Fault> {
        let config = self.tls.get_or_try_init(async || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.roots().await.iter().cloned());
            let builder = ClientConfig::builder_with_provider(crypto())
                .with_safe_default_protocol_versions()?;
            Ok::<_, Fault>(builder.with_root_certificates(roots).with_no_client_auth())
        });
        let mut config = config.await?.clone();
        config.alpn_protocols = offered.into();
        let name = ServerName::try_from(to.bare_host())?;
        Ok(TlsConnector::from(Arc::new(config)).connect(name, socket).await?)
    }

    async fn roots(&self) -> &[CertificateDer<'static>] {
        let from = self.roots_from.clone();
        let load = move || match from {
            [None, None] => rustls_native_certs::load_native_certs().certs,
            [file, dir] => {
                rustls_native_certs::load_certs_from_paths(file.as_deref(), dir.as_deref()).certs
            }
        };
        self.roots
            .get_or_init(async || tokio::task::spawn_blocking(load).await.unwrap_or_default())
            .await
    }

    pub(super) async fn roots_as_pem(&self) -> String {
        let block =
            |root: &CertificateDer| pem::encode(&pem::Pem::new("CERTIFICATE", root.to_vec()));
        self.roots().await.iter().map(block).collect()
    }
}

fn failed(to: &impl std::fmt::Display, why: &str) -> DialFailure {
    let why = why.trim_end_matches('.');
    DialFailure::Failed(format!("{to} is allowed, but errand could not reach it: {why}."))
}

/// Connects to whichever address answers first.
async fn tcp(addresses: &[SocketAddr]) -> Result<Socket, Fault> {
    let (mut untried, mut attempts) = (addresses.iter().copied(), FuturesUnordered::new());
    let mut failure: Fault = "it has no address".into();
    loop {
        attempts.extend(untried.next().map(TcpStream::connect));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(socket(stream)),
            Ok(Some(Err(why))) => failure = why.into(),
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}
