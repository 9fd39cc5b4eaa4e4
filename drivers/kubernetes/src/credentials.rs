//! Finds the cluster and the credentials, as `kubectl` does, and makes a client of them.

use std::path::PathBuf;
use std::time::Duration;

use errand_core::streams::causes;
use errand_core::{Error, ErrorKind, Result, Settings};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::config::{ExecInteractiveMode, KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use crate::keys;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(15);
/// How often to retry when the server answers 429, 503 or 504. Its `Retry-After` lengthens a pause.
const RETRIES: u32 = 8;
const PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(8));

/// Where the credentials come from.
#[derive(Clone, PartialEq)]
pub(crate) struct Source {
    /// Kubeconfig files to merge, of which some may be missing.
    places: Vec<PathBuf>,
    context: Option<String>,
    /// Whether to use the pod's service account if all of those files are missing.
    has_account: bool,
}

impl Source {
    pub fn new(settings: &Settings) -> Result<Self> {
        let context: Option<String> = settings.get(&keys::CONTEXT)?;
        let named: Option<PathBuf> = settings.get(&keys::KUBECONFIG)?;
        let listed = settings.variable("KUBECONFIG");
        // If credentials were named but are missing, do not fall back to another cluster's.
        let asked = named.is_some() || listed.is_some() || context.is_some();
        let usual = settings.variable("HOME").map(|home| PathBuf::from(home).join(".kube/config"));
        let places: Vec<_> = match (named, listed) {
            (Some(file), _) => vec![file],
            (None, Some(list)) => std::env::split_paths(&list).collect(),
            (None, None) => usual.into_iter().collect(),
        };
        let has_account = !asked && settings.variable("KUBERNETES_SERVICE_HOST").is_some();
        Ok(Self { places, context, has_account })
    }

    /// A client, and the address of its server.
    pub async fn client(&self) -> Result<(Client, String)> {
        let mut config = self.config().await?;
        if let Some(plugin) = &mut config.auth_info.exec {
            // A plugin must not read our stdin, which may carry a protocol such as MCP.
            plugin.interactive_mode = Some(ExecInteractiveMode::Never);
        }
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        // A credential plugin runs while the client is made, and blocks.
        let made = tokio::task::spawn_blocking(move || client(&config)).await;
        let client = made.unwrap_or_else(|why| Err(why.into())).map_err(|why| {
            let why = format!("cannot use the credentials for {server}: {}", causes(&*why));
            Error::new(ErrorKind::Config, format!("{why}. See whether kubectl works with them"))
        })?;
        Ok((client, server))
    }

    async fn config(&self) -> Result<Config> {
        let files: Vec<_> = self.places.iter().filter(|file| file.exists()).collect();
        if files.is_empty() && !self.has_account {
            let (places, key) = (&self.places, keys::KUBECONFIG.name);
            let why =
                format!("there is no kubeconfig in {places:?}: name one in {key} or KUBECONFIG");
            return Err(Error::new(ErrorKind::Config, why));
        }
        if files.is_empty() {
            return Config::incluster().map_err(|why| {
                let why = format!("cannot use this pod's service account: {}", causes(&why));
                Error::new(ErrorKind::Config, format!("{why}. Mount its token, or set KUBECONFIG"))
            });
        }
        let unusable = |why: &dyn std::fmt::Display| {
            let key = keys::CONTEXT.name;
            let why = format!("cannot use the kubeconfig {files:?}: {why}. Mend it, or set {key}");
            Error::new(ErrorKind::Config, why)
        };
        // A parser's own message may quote the file, which holds secrets.
        let first_line = |why: kube::config::KubeconfigError| {
            unusable(&why.to_string().lines().next().unwrap_or_default())
        };
        let merge = |all: Kubeconfig, file| all.merge(Kubeconfig::read_from(file)?);
        let merged = files.iter().try_fold(Kubeconfig::default(), merge).map_err(first_line)?;
        let name = self.context.as_ref().or(merged.current_context.as_ref());
        let context = merged.contexts.iter().find(|context| Some(&context.name) == name);
        let name = context.and_then(|context| Some(&context.context.as_ref()?.cluster));
        let cluster = merged.clusters.iter().find(|cluster| Some(&cluster.name) == name);
        if cluster.is_some_and(|named| named.cluster.iter().any(|it| it.proxy_url.is_some())) {
            return Err(unusable(&"errand cannot reach a cluster through a proxy-url"));
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        Config::from_custom_kubeconfig(merged, &options).await.map_err(first_line)
    }
}

/// Builds a client with Nagle's algorithm off. kube's own leaves it on, which delays an exec's
/// small writes.
fn client(config: &Config) -> Result<Client, BoxError> {
    // This fails only if the embedding program already chose a provider, which is fine.
    #[allow(deprecated, reason = "ring is the one provider in the build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .retry(RetryPolicy::new(PAUSES.0, PAUSES.1, RETRIES, true)?)
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}
