//! Finds the engine as the `docker` CLI does, and then where other engines keep their sockets.

use std::fmt;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use errand_core::{Error, ErrorKind, Result, Settings};
use serde_json::Value;
use sha2::{Digest, Sha256};

/// The sockets to try, in order, each under the directory that a variable names, if any.
const SOCKETS: &[(Option<&str>, &str, &str)] = &[
    (None, "/var/run/docker.sock", "the default socket"),
    (Some("XDG_RUNTIME_DIR"), "/docker.sock", "rootless Docker"),
    (Some("HOME"), "/.docker/run/docker.sock", "Docker Desktop"),
    (Some("HOME"), "/.docker/desktop/docker.sock", "Docker Desktop"),
    (Some("XDG_RUNTIME_DIR"), "/podman/podman.sock", "rootless Podman"),
    (None, "/run/podman/podman.sock", "Podman"),
    (Some("TMPDIR"), "/podman/podman-machine-default-api.sock", "Podman machine"),
    (Some("HOME"), "/.local/share/containers/podman/machine/podman.sock", "Podman machine"),
];

/// Where an engine listens.
#[derive(Clone, Debug, serde::Deserialize, serde::Serialize)]
pub struct Endpoint {
    pub address: String,
    /// The directory with `ca.pem`, `cert.pem` and `key.pem`, if the engine speaks TLS.
    pub certificates: Option<PathBuf>,
    origin: String,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.address, self.origin)
    }
}

/// The directory of the `docker` CLI's configuration.
pub fn config_dir(settings: &Settings) -> Option<PathBuf> {
    let in_home = || Some(PathBuf::from(settings.variable("HOME")?).join(".docker"));
    settings.variable("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home)
}

/// Finds the engine. If the owner named one, only that one is used, even if it does not answer.
pub fn find(settings: &Settings) -> Result<Endpoint> {
    let config = config_dir(settings);
    if let Some(address) = settings.variable("DOCKER_HOST") {
        let directory = settings.variable("DOCKER_CERT_PATH").map(PathBuf::from).or(config);
        let tls =
            settings.variable("DOCKER_TLS_VERIFY").or_else(|| settings.variable("DOCKER_TLS"));
        let certificates = tls.map(|_| directory.unwrap_or_default());
        return Ok(Endpoint { address, certificates, origin: "from DOCKER_HOST".into() });
    }
    let config = config.unwrap_or_else(|| "/.docker".into());
    let context = match settings.variable("DOCKER_CONTEXT") {
        Some(name) => Some(name),
        None => read_json(&config.join("config.json"))?["currentContext"].as_str().map(Into::into),
    };
    if let Some(name) = context.filter(|name| !["", "default"].contains(&name.as_str())) {
        return of_context(&config, &name);
    }
    if let Some(address) = settings.variable("CONTAINER_HOST") {
        return Ok(Endpoint { address, certificates: None, origin: "from CONTAINER_HOST".into() });
    }
    first_socket(SOCKETS, settings)
}

/// The variables for the `proxies` that the CLI's configuration gives the containers of an engine.
pub fn proxies(settings: &Settings, endpoint: &Endpoint) -> Vec<(String, String)> {
    // Like the CLI, this does without a file that cannot be read.
    let file = config_dir(settings).and_then(|dir| read_json(&dir.join("config.json")).ok());
    let all = &file.unwrap_or_default()["proxies"];
    let chosen = all.get(&endpoint.address).unwrap_or(&all["default"]);
    let mut variables = Vec::new();
    for kind in ["http", "https", "ftp", "no", "all"] {
        let value = chosen[format!("{kind}Proxy")].as_str().filter(|value| !value.is_empty());
        for name in [format!("{kind}_proxy"), format!("{kind}_proxy").to_uppercase()] {
            variables.extend(value.map(|value| (name, value.to_owned())));
        }
    }
    variables
}

fn of_context(config: &Path, name: &str) -> Result<Endpoint> {
    let id = hex::encode(Sha256::digest(name));
    let meta = read_json(&config.join("contexts/meta").join(&id).join("meta.json"))?;
    let Some(address) = meta["Endpoints"]["docker"]["Host"].as_str() else {
        let why =
            format!("there is no Docker context {name:?}: choose one from `docker context ls`");
        return Err(Error::new(ErrorKind::Config, why));
    };
    let tls = config.join("contexts/tls").join(&id).join("docker");
    Ok(Endpoint {
        address: address.into(),
        certificates: tls.is_dir().then_some(tls),
        origin: format!("from the Docker context {name}"),
    })
}

/// The first socket that answers; failing that, the first that refuses this user.
fn first_socket(sockets: &[(Option<&str>, &str, &str)], settings: &Settings) -> Result<Endpoint> {
    let (mut tried, mut forbidden) = (Vec::new(), None);
    for &(variable, path, origin) in sockets {
        let Some(base) = variable.map_or(Some(String::new()), |name| settings.variable(name))
        else {
            continue;
        };
        let path = base + path;
        let address = format!("unix://{path}");
        let endpoint = Endpoint { address, certificates: None, origin: origin.into() };
        match UnixStream::connect(&path) {
            Ok(_) => return Ok(endpoint),
            Err(error) if error.kind() == PermissionDenied => {
                forbidden = forbidden.or(Some(endpoint))
            }
            Err(_) => tried.push(path),
        }
    }
    forbidden.ok_or_else(|| {
        let tried = tried.join(", ");
        let why =
            format!("no engine answers at {tried}: start Docker or Podman, or set DOCKER_HOST");
        Error::new(ErrorKind::Unavailable, why)
    })
}

/// A missing or empty file reads as null.
fn read_json(path: &Path) -> Result<Value> {
    let bytes = std::fs::read(path).unwrap_or_default();
    if bytes.trim_ascii().is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_slice(&bytes).map_err(|why| {
        let why =
            format!("{} is not valid JSON ({why}): mend it, or set DOCKER_HOST", path.display());
        Error::new(ErrorKind::Config, why)
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn the_first_of_a_users_sockets_that_answers_is_chosen() {
        let dir = tempfile::tempdir().unwrap();
        let mut settings = Settings::default();
        settings.set_variable("HOME", dir.path().to_str().unwrap());
        settings.set_variable("XDG_RUNTIME_DIR", dir.path().to_str().unwrap());
        settings.set_variable("TMPDIR", dir.path().to_str().unwrap());
        let own: Vec<_> = SOCKETS.iter().copied().filter(|(base, ..)| base.is_some()).collect();
        let listen = |name: &str| {
            let path = dir.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            UnixListener::bind(path).unwrap()
        };
        let chosen = || first_socket(&own, &settings).map(|endpoint| endpoint.origin);

        assert!(chosen().unwrap_err().to_string().contains("start Docker or Podman"));
        let _machine = listen("podman/podman-machine-default-api.sock");
        assert_eq!(chosen().unwrap(), "Podman machine");
        let _podman = listen("podman/podman.sock");
        assert_eq!(chosen().unwrap(), "rootless Podman");
        let _desktop = listen(".docker/run/docker.sock");
        assert_eq!(chosen().unwrap(), "Docker Desktop");
        let rootless = listen("docker.sock");
        assert_eq!(chosen().unwrap(), "rootless Docker");
        drop(rootless);
        assert_eq!(chosen().unwrap(), "Docker Desktop", "a stale socket is passed over");
    }
}
