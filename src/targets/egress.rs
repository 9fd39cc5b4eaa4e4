//! A sandbox's way out: a port on its loopback, whose connections reach a proxy in errand.

mod authority;
mod dial;
mod proxy;
mod scrub;
mod secrets;

use std::collections::BTreeMap;
use std::sync::Arc;

use errand_core::{
    Backend, Error, ErrorKind, ExecRequest, Exit, Provider, ReadRequest, Result, Settings, Stdin,
    keys, random_hex,
};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::sync::CancellationToken;

use self::authority::Authority;
use self::dial::Dialer;
pub(crate) use self::dial::Verdicts;
use self::proxy::Proxy;
use self::secrets::Secret;
use super::paths::absolute;
use super::{Reporter, sockets};
use crate::network::{ENFORCE, Rules, SECRETS};

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
/// The sandbox's loopback stays its own.
const NO_PROXY: &str = "localhost,127.0.0.1,::1,0.0.0.0";
const CA_VARIABLES: &str = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO \
    CARGO_HTTP_CAINFO NODE_EXTRA_CA_CERTS AWS_CA_BUNDLE NIX_SSL_CERT_FILE npm_config_cafile";
/// The most characters of a list in a description.
const MAX_LISTED: usize = 80;

/// What a session's `egress` section asks for.
pub(crate) struct Egress {
    pub rules: Arc<Rules>,
    pub(super) is_enforced: bool,
    secrets: Vec<Secret>,
    dialer: Dialer,
    /// Only a session with secrets ends TLS.
    authority: Option<Authority>,
    /// `terminal.cwd`.
    start: String,
}

impl Egress {
    /// Also tells drivers, through `settings`, what their sandboxes must keep out.
    pub(crate) fn new(settings: &mut Settings, verdicts: Option<Verdicts>) -> Result<Self> {
        let (rules, is_enforced) = (Arc::new(Rules::new(settings)?), settings.get(&ENFORCE)?);
        let secrets = rules.secrets.iter().map(|(name, hosts)| Secret::new(settings, name, hosts));
        let secrets = secrets.collect::<Result<Vec<_>>>()?;
        let digest = hex::encode(Sha256::digest(rules.summary()));
        settings.boundary.egress = Some(digest).filter(|_| is_enforced);
        settings.boundary.secrets = rules.secrets.keys().cloned().collect();
        let authority = (!secrets.is_empty()).then(Authority::new).transpose();
        let authority = authority.map_err(|why| settings.invalid(&SECRETS, why))?;
        Ok(Self {
            dialer: Dialer::new(settings, rules.clone(), verdicts),
            rules,
            is_enforced,
            secrets,
            authority,
            start: settings.get(&keys::CWD)?,
        })
    }

    pub(crate) fn check(&self, provider: &dyn Provider, backend: &str) -> Result<()> {
        if !self.is_enforced || provider.can_close_network() {
            return Ok(());
        }
        let why = format!(
            "egress: errand cannot take the network away on the {backend} backend. Use confined, \
             docker or singularity, or set egress.enforce to false to offer the proxy beside it"
        );
        Err(Error::new(ErrorKind::Config, why))
    }

    /// For a model.
    pub(crate) fn description(&self) -> String {
        let hosts = self.rules.allow.iter().map(ToString::to_string);
        let mut text = match (listed(hosts), self.is_enforced) {
            (hosts, true) if hosts.is_empty() => "It has no network.".into(),
            (hosts, true) => format!("Its only network is a preset HTTP proxy, to: {hosts}."),
            (hosts, false) => format!("A preset HTTP proxy reaches only: {hosts}."),
        };
        if !self.secrets.is_empty() {
            let names = listed(self.secrets.iter().map(|secret| format!("${}", secret.name)));
            text += &format!(" Placeholders that work in request headers: {names}.");
        }
        text
    }

    /// The name of a secret whose value the text holds.
    pub(super) fn secret_in(&self, text: &str) -> Option<&str> {
        self.secrets.iter().find(|secret| secret.is_in(text)).map(|secret| &*secret.name)
    }

    async fn check_secrets_stay_out(&self, backend: &dyn Backend) -> Result<()> {
        let refuse = |why| Err(Error::new(ErrorKind::Config, format!("{}: {why}", SECRETS.name)));
        if self.secrets.is_empty() {
            return Ok(());
        } else if backend.capabilities().has_all_host_files() {
            return refuse(
                "commands on this backend can read all that errand can: use confined".into(),
            );
        }
        let facts = backend.facts();
        for (name, value) in &facts.env {
            if let Some(secret) = self.secret_in(value) {
                return refuse(format!(
                    "the sandbox's variable {name} holds the value of {secret}: stop passing it in"
                ));
            }
        }
        let path = absolute(&self.start, &facts.cwd, &facts.home) + "/.env";
        let mut text = Vec::new();
        if let Ok(file) = backend.read(ReadRequest::new(&path)).await {
            let _ = file.data.take(1 << 20).read_to_end(&mut text).await;
        }
        self.secret_in(&String::from_utf8_lossy(&text)).map_or(Ok(()), |secret| {
            refuse(format!(
                "the sandbox can read {path}, which holds the value of {secret}: take it out, or \
                 on the confined backend list that file in terminal.confined_hidden"
            ))
        })
    }
}

fn listed(items: impl Iterator<Item = String>) -> String {
    let mut kept = Vec::new();
    for item in items {
        if kept.iter().map(String::len).sum::<usize>() + 2 * kept.len() + item.len() > MAX_LISTED {
            kept.push("and more".into());
            break;
        }
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept.join(", ")
}

pub(super) type Variables = Arc<BTreeMap<String, String>>;

/// One connection's port to the proxy. It keeps its number across a reconnection if it can, since
/// tools write the proxy's address into their settings.
pub(super) struct Gate {
    pub egress: Arc<Egress>,
    /// What makes the port useless to a process that was not given it.
    password: String,
    state: Mutex<(u16, Variables)>,
    report: Reporter,
    closing: CancellationToken,
}

impl Gate {
    pub(super) fn new(egress: Arc<Egress>, report: Reporter, closing: CancellationToken) -> Self {
        Self { egress, password: random_hex(32), state: Mutex::default(), report, closing }
    }

    /// What commands and scripts need, to use it.
    pub(super) fn variables(&self) -> Variables {
        self.state.lock().1.clone()
    }

    /// Serves `backend` for as long as that lasts.
    pub(super) async fn open(&self, backend: &dyn Backend) -> Result<()> {
        let egress = &self.egress;
        egress.check_secrets_stay_out(backend).await?;
        let last_port = self.state.lock().0;
        let listener = match backend.listen(last_port).await {
            Err(why)
                if why.kind() == ErrorKind::Unsupported
                    && egress.rules.allow.is_empty()
                    && egress.is_enforced =>
            {
                return Ok(());
            }
            listener => listener.map_err(|why| Error::new(why.kind(), format!("egress: {why}")))?,
        };
        let credentials = format!("errand:{}", self.password);
        let url = format!("http://{credentials}@127.0.0.1:{}", listener.port);
        let mut variables = BTreeMap::new();
        let mut set = |name: &str, value: &str| variables.insert(name.to_owned(), value.to_owned());
        for name in PROXY_VARIABLES {
            set(name, &url);
        }
        set("no_proxy", NO_PROXY);
        set("NO_PROXY", NO_PROXY);
        set("NODE_USE_ENV_PROXY", "1");
        if let Some(authority) = &egress.authority {
            let bundle =
                place_bundle(backend, authority.pem(), egress.dialer.roots_as_pem().await).await?;
            for name in CA_VARIABLES.split_whitespace() {
                set(name, &bundle);
            }
            set("WGETRC", &format!("{bundle}.wgetrc"));
        }
        for secret in &egress.secrets {
            set(&secret.name, &secret.placeholder);
        }
        *self.state.lock() = (listener.port, Arc::new(variables));

        let (report, closing) = (self.report.clone(), self.closing.clone());
        let proxy = Arc::new(Proxy::new(egress.clone(), &credentials, report.clone()));
        tokio::spawn(async move {
            let serve = |client| proxy.clone().serve(client);
            closing
                .run_until_cancelled(sockets::serve(listener, "The egress proxy", &report, serve))
                .await
        });
        Ok(())
    }
}

/// Writes the certificates that the sandbox's clients trust, and gives the file's path.
async fn place_bundle(backend: &dyn Backend, own: &str, of_host: String) -> Result<String> {
    let path = format!("{}/ca.pem", backend.facts().scratch_dir);
    let mut request =
        ExecRequest::new(["sh", "-c", include_str!("egress/bundle.sh"), "sh", &path, own]);
    (request.stdin, request.cwd) = (Stdin::Piped, Some("/".into()));
    request.timeout = Some(std::time::Duration::from_secs(60));
    let mut process = backend.exec(request).await?;
    if let Some(mut stdin) = process.stdin.take() {
        // It reads them only if the target has none.
        let _ = stdin.write_all(of_host.as_bytes()).await;
    }
    if process.control.wait().await.exit == Exit::Code(0) {
        return Ok(path);
    }
    Err(Error::new(
        ErrorKind::Unavailable,
        format!("egress: cannot write {path}: free some space there"),
    ))
}
