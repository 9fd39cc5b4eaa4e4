//! The environment variables, and the files that they name, that direct a sandbox's programs to
//! errand's proxy and certificates.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use errand_core::{
    Backend, Error, ErrorKind, ExecRequest, Exit, ReadRequest, Result, Stdin, quote,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Egress;
use super::secrets::Secret;
use crate::network::{Pattern, Rules, parse_host};

pub(crate) type Variables = BTreeMap<String, String>;

const PROXY: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
/// Connections to the sandbox's own loopback bypass the proxy.
const NO_PROXY: &str = "localhost,127.0.0.1,::1,0.0.0.0";
/// How much of `/etc/hosts` is read. A longer file is probably a blocklist.
const MAX_HOSTS_FILE: u64 = 4096;
const CERTIFICATES: &str = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO \
    CARGO_HTTP_CAINFO NODE_EXTRA_CA_CERTS AWS_CA_BUNDLE NIX_SSL_CERT_FILE npm_config_cafile \
    GRPC_DEFAULT_SSL_ROOTS_FILE_PATH HTTPLIB2_CA_CERTS CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE DENO_CERT \
    CONDA_SSL_VERIFY BUNDLE_SSL_CA_CERT HEX_CACERTS_PATH";
const NODE_USES_THE_PROXY: &str = "NODE_USE_ENV_PROXY";

/// Writes the certificate files, adds the session's certificate to `java_stores`, and returns the
/// variables.
pub(super) async fn place(
    egress: &Egress,
    backend: &dyn Backend,
    port: u16,
    password: Option<&str>,
    java_stores: Vec<String>,
) -> Result<Variables> {
    let credentials = password.map(|password| format!("errand:{password}@")).unwrap_or_default();
    let mut variables = Variables::new();
    let mut set = |name: &str, value: &str| drop(variables.insert(name.into(), value.into()));
    for name in PROXY {
        set(name, &format!("http://{credentials}127.0.0.1:{port}"));
    }
    let aliases = loopback_aliases(backend, &egress.rules).await;
    let direct = [&[NO_PROXY.to_owned()], &backend.facts().neighbours[..], &aliases].concat();
    let direct = direct.join(",");
    set("no_proxy", &direct);
    set("NO_PROXY", &direct);
    let Some(authority) = &egress.authority else { return Ok(variables) };

    let (facts, roots) = (backend.facts(), egress.dialer.roots_as_pem().await);
    let bundle = format!("{}/ca.pem", facts.scratch_dir);
    let script = ["sh", "-c", include_str!("bundle.sh"), "sh", &bundle, authority.pem()];
    // The script reads the host's certificates only if the target has none.
    let bundling = run(backend, script.map(String::from).into(), &roots, &bundle);
    let trusting = async {
        let Some(helper) = facts.helper.clone().filter(|_| !java_stores.is_empty()) else {
            return Ok(());
        };
        let job = vec!["java-trust".into(), hex::encode(authority.der())];
        run(backend, [helper, job, java_stores].concat(), "", "Java's trust store").await
    };
    tokio::try_join!(bundling, trusting)?;
    CERTIFICATES.split_whitespace().for_each(|name| set(name, &bundle));
    set("WGETRC", &format!("{bundle}.wgetrc"));
    set("APT_CONFIG", &format!("{bundle}.apt"));
    let of_git = facts.env.get("GIT_CONFIG_PARAMETERS").cloned().into_iter();
    let of_git = of_git.chain(egress.secrets.iter().flat_map(git_settings));
    set("GIT_CONFIG_PARAMETERS", &Vec::from_iter(of_git).join(" "));
    set(
        "ERRAND_PLACEHOLDERS",
        &Vec::from_iter(egress.secrets.iter().map(Secret::description)).join(", "),
    );
    egress.secrets.iter().for_each(|secret| set(&secret.name, &secret.placeholder));
    Ok(variables)
}

/// The names that the sandbox's `/etc/hosts` maps to its own loopback, for example one that an
/// entrypoint added for a service. They must bypass the proxy, which would refuse them.
async fn loopback_aliases(backend: &dyn Backend, rules: &Rules) -> Vec<String> {
    let (mut request, mut text) = (ReadRequest::new("/etc/hosts"), String::new());
    request.length = Some(MAX_HOSTS_FILE);
    if let Ok(mut file) = backend.read(request).await {
        let _ = file.data.read_to_string(&mut text).await;
    }
    let entries = text.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next()?.parse::<IpAddr>().ok()?.is_loopback().then_some(words)
    });
    let is_unlisted =
        |name: &&str| parse_host(name).is_some_and(|it| rules.ports_of(&it, true).is_err());
    let is_new = |name: &&str| !name.contains("localhost") && !name.starts_with("ip6-");
    entries.flatten().filter(is_new).filter(is_unlisted).map(String::from).collect()
}

/// Tells Node to use the proxy, but only if some allowed host cannot be reached by its name. Some
/// versions of Node print a warning at every start when this is set.
pub(super) fn set_node_proxy(variables: &mut Arc<Variables>, rules: &Rules, has_names: bool) {
    if !variables.is_empty()
        && !variables.contains_key(NODE_USES_THE_PROXY)
        && (!has_names || rules.allows(Pattern::is_an_address))
    {
        Arc::make_mut(variables).insert(NODE_USES_THE_PROXY.into(), "1".into());
    }
}

/// Git settings that add a credential helper for each of the secret's hosts. The helper gives the
/// placeholder as the password. Unless git already has a user name, it also gives the one that the
/// host expects with a token.
fn git_settings(secret: &Secret) -> impl Iterator<Item = String> {
    let urls =
        secret.hosts.iter().flat_map(|host| ["https", "http"].map(|it| format!("{it}://{host}")));
    urls.map(|url| {
        let user = match () {
            () if url.contains("github") => "x-access-token",
            () if url.contains("bitbucket") => "x-token-auth",
            () => "oauth2",
        };
        quote(&format!(
            "credential.{url}.helper=!grep -q ^username= || echo username={user}; echo password={}; :",
            secret.placeholder
        ))
    })
}

async fn run(backend: &dyn Backend, argv: Vec<String>, input: &str, file: &str) -> Result<()> {
    let mut request = ExecRequest::new(argv);
    (request.stdin, request.cwd) = (Stdin::Piped, Some("/".into()));
    request.timeout = Some(Duration::from_secs(60));
    let mut process = backend.exec(request).await?;
    if let Some(mut stdin) = process.stdin.take() {
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    if process.control.wait().await.exit == Exit::Code(0) {
        return Ok(());
    }
    let why = format!("egress: cannot write {file}: free some space there");
    Err(Error::new(ErrorKind::Unavailable, why))
}
