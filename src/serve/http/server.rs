//! Listens, and bounds the connections.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::Body;
use errand::backend::random_hex;
use errand::{CancellationToken, Config, Error, ErrorKind};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::options::Options;
use super::registry::Registry;
use super::routing::Router;
use super::sandbox::Connection;
use super::templates::KEY_VARIABLE;

const MIN_KEY: usize = 16;
/// How long a new connection has to show its credentials.
const PROBATION: Duration = Duration::from_secs(5);
/// How long any other may be idle. The SDKs give theirs up sooner.
const IDLE: Duration = Duration::from_secs(600);
const FULL: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n\
    {\"code\": 503, \"message\": \"the server has all the connections that --max-connections allows\"}";

pub struct Server {
    pub address: SocketAddr,
    /// The key, if the owner has set none.
    pub made_key: Option<String>,
    listener: TcpListener,
    router: Arc<Router>,
}

impl Server {
    pub async fn start(
        config: Config,
        mut options: Options,
        warn: fn(String),
    ) -> Result<Self, Error> {
        let given = config.settings(&[]).variable(KEY_VARIABLE).map(|it| it.trim().to_owned());
        let key = given.clone().unwrap_or_else(|| format!("e2b_{}", random_hex(40)));
        if key.len() < MIN_KEY || !key.bytes().all(|it| it.is_ascii_graphic()) {
            let why = format!(
                "{KEY_VARIABLE} needs {MIN_KEY} or more characters of ASCII, with no space"
            );
            return Err(Error::new(ErrorKind::Config, why));
        }
        let wanted = options.http.clone().unwrap_or_default();
        let unusable = |why| {
            Error::new(
                ErrorKind::Config,
                format!("cannot listen on {wanted}: {why}. Give a free HOST:PORT"),
            )
        };
        let listener = TcpListener::bind(&wanted).await.map_err(unusable)?;
        let address = listener.local_addr().map_err(unusable)?;
        options.domain.get_or_insert_with(|| format!("localhost:{}", address.port()));
        let room = Arc::new(Semaphore::new(options.max_connections as usize));
        let registry = Registry::open(&config, options, warn).await?;
        let made_key = given.is_none().then(|| key.clone());
        let router = Arc::new(Router { registry, key, room, statuses: Default::default() });
        Ok(Self { address, made_key, listener, router })
    }

    /// Serves until `interrupt` fires.
    pub async fn serve(self, interrupt: CancellationToken) {
        let registry = self.router.registry.clone();
        let accepting = async {
            loop {
                match self.listener.accept().await {
                    Ok((socket, _)) => {
                        let serving = converse(socket, self.router.clone());
                        tokio::spawn(interrupt.clone().run_until_cancelled_owned(serving));
                    }
                    // This process has run out of descriptors.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        };
        interrupt
            .run_until_cancelled(async {
                tokio::join!(accepting, registry.clone().keep_deadlines())
            })
            .await;
        drop(self.listener);
        registry.close().await;
    }
}

async fn converse(socket: TcpStream, router: Arc<Router>) {
    let Ok(_room) = router.room.clone().try_acquire_owned() else {
        let _ = socket.writable().await.and_then(|()| socket.try_write(FULL));
        return;
    };
    let _ = socket.set_nodelay(true);
    let connection = Arc::new(Connection { is_trusted: false.into(), _room });
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(connection.clone());
        let router = router.clone();
        async move { Ok::<_, Infallible>(router.answer(request.map(Body::new)).await) }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(256 << 10);
    let distrust = async {
        tokio::time::sleep(PROBATION).await;
        if connection.is_trusted.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = http.serve_connection(TokioIo::new(socket), service).with_upgrades() => {}
        () = distrust => {}
    }
}
