//! Resolves, judges and connects: directly, or through the host's own proxy.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use errand_core::streams::causes;
use errand_core::{Settings, Socket};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http_body_util::Empty;
use hyper::Request;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::SocksV5;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tower_service::Service;

use crate::network::{Destination, Rules, Upstreams};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address gets before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) type Fault = Box<dyn std::error::Error + Send + Sync>;

/// Records a destination, `allowed`, `refused` or `failed`, and the reason. A connection that cannot
/// be recorded is not made.
pub(crate) type Verdicts =
    Arc<dyn Fn(&str, &str, Option<&str>) -> errand_core::Result<()> + Send + Sync>;

/// Why there is no connection, as a sentence for the model.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unreached {
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

/// What will be spoken on a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Speech {
    /// The client's own bytes.
    Opaque,
    Http,
    Https,
}

pub(super) struct Line {
    pub socket: Socket,
    /// Whether no other machine can read what is sent.
    pub is_private: bool,
    /// Set if the other end is the host's proxy, which wants whole URLs and these credentials.
    pub to_proxy: Option<Option<HeaderValue>>,
}

pub(super) struct Dialer {
    rules: Arc<Rules>,
    upstreams: Upstreams,
    verdicts: Option<Verdicts>,
    /// `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    roots_from: [Option<PathBuf>; 2],
    roots: OnceCell<Vec<CertificateDer<'static>>>,
    tls: OnceCell<TlsConnector>,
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
        }
    }

    pub(super) async fn dial(&self, to: &Destination, speech: Speech) -> Result<Line, Unreached> {
        self.rules.check(to).map_err(Unreached::Refused)?;
        let why = match timeout(CONNECT_TIMEOUT, self.connect(to, speech)).await {
            Ok(Ok(line)) => return Ok(line),
            Ok(Err(fault)) => match fault.downcast::<Unreached>() {
                Ok(refusal) => return Err(*refusal),
                Err(fault) => causes(&*fault),
            },
            Err(_) => format!("no answer in {} s", CONNECT_TIMEOUT.as_secs()),
        };
        Err(Unreached::Failed(format!(
            "{to} is allowed, but errand could not reach it: {}.",
            why.trim_end_matches('.')
        )))
    }

    pub(super) fn record(
        &self,
        to: &Destination,
        unreached: Option<&Unreached>,
    ) -> errand_core::Result<()> {
        let Some(verdicts) = &self.verdicts else { return Ok(()) };
        match unreached {
            None => verdicts(&to.to_string(), "allowed", None),
            Some(Unreached::Refused(why)) => verdicts(&to.to_string(), "refused", Some(why)),
            Some(Unreached::Failed(why)) => verdicts(&to.to_string(), "failed", Some(why)),
        }
    }

    async fn connect(&self, to: &Destination, speech: Speech) -> Result<Line, Fault> {
        let found = lookup_host((to.bare_host(), to.port)).await.map(Vec::from_iter);
        for address in found.iter().flatten() {
            self.rules.check_address(to, address.ip()).map_err(Unreached::Refused)?;
        }
        self.record(to, None)
            .map_err(|why| Unreached::Refused(format!("{to} is refused, since {why}.")))?;
        let is_loopback =
            found.as_ref().is_ok_and(|all| all.iter().all(|it| it.ip().is_loopback()));
        let scheme = if speech == Speech::Http { "http" } else { "https" };
        // To the host's proxy, loopback would mean another machine.
        let (socket, to_proxy) =
            match self.upstreams.to(&format!("{scheme}://{to}")).filter(|_| !is_loopback) {
                None => (tcp(&found?).await?, None),
                Some(upstream) => {
                    let through = async { self.through(&upstream.parse()?, to, speech).await };
                    let named = |why: Fault| {
                        format!("the proxy in {} failed: {}", upstream.variable, causes(&*why))
                    };
                    through.await.map_err(named)?
                }
            };
        Ok(match speech {
            Speech::Https => {
                Line { socket: self.secure(socket, to).await?, is_private: true, to_proxy }
            }
            _ => Line { socket, is_private: is_loopback, to_proxy },
        })
    }

    async fn through(
        &self,
        proxy: &Intercept,
        to: &Destination,
        speech: Speech,
    ) -> Result<(Socket, Option<Option<HeaderValue>>), Fault> {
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
            return Ok((
                Box::new(socks.call(format!("http://{to}").parse()?).await?.into_inner()),
                None,
            ));
        }
        let mut socket =
            tcp(&Vec::from_iter(lookup_host((at.bare_host(), at.port)).await?)).await?;
        if scheme == "https" {
            socket = self.secure(socket, &at).await?;
        }
        if speech == Speech::Http {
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
    async fn secure(&self, socket: Socket, to: &Destination) -> Result<Socket, Fault> {
        let connector = self.tls.get_or_try_init(async || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.roots().await.iter().cloned());
            let builder = ClientConfig::builder_with_provider(crypto())
                .with_safe_default_protocol_versions()?;
            Ok::<_, Fault>(
                Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into(),
            )
        });
        Ok(Box::new(connector.await?.connect(ServerName::try_from(to.bare_host())?, socket).await?))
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

/// Connects to whichever address answers first.
async fn tcp(addresses: &[SocketAddr]) -> Result<Socket, Fault> {
    let attempt = |(place, address): (u32, SocketAddr)| async move {
        if place > 0 {
            sleep(HEAD_START * place).await;
        }
        TcpStream::connect(address).await
    };
    let mut attempts =
        FuturesUnordered::from_iter((0..).zip(addresses.iter().copied()).map(attempt));
    let mut failure: Fault = "it has no address".into();
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| Box::new(stream))?),
            Err(why) => failure = why.into(),
        }
    }
    Err(failure)
}
