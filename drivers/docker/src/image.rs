//! Finds an image on the engine, or pulls it with the user's credentials.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::models::{CreateImageInfo, ImageInspect};
use bollard::query_parameters::CreateImageOptions;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use errand_core::{Error, ErrorKind, Key, Progress, ProgressSink, Result, Settings};
use futures::StreamExt;

use crate::discovery::config_dir;
use crate::engine::{Engine, engine_message};
use crate::keys;

/// The name under which `docker login` files the credentials of the default registry.
const DEFAULT_REGISTRY: &str = "https://index.docker.io/v1/";

/// How long a credential helper may take, which may ask the user to unlock a keyring.
const HELPER_CEILING: Duration = Duration::from_secs(60);

/// An image name that is safe to put in a URL's path, and the name of the setting that it came
/// from.
pub struct Reference(String, &'static str);

impl Reference {
    pub fn of(settings: &Settings, key: &Key) -> Result<Self> {
        let text: String = settings.get(key)?;
        Self::parse(&text, key.name).map_err(|why| settings.invalid(key, why))
    }

    pub fn parse(text: &str, setting: &'static str) -> Result<Self, String> {
        let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c));
        let starts_well = |part: &str| part.starts_with(|c: char| c.is_alphanumeric() || c == '[');
        if !plain || text.len() > 512 || !text.split('/').all(starts_well) {
            return Err("write the image as [REGISTRY/]NAME[:TAG], such as python:3.12".into());
        }
        Ok(Self(text.into(), setting))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name with a tag or digest, since the engine would pull every tag of a bare name.
    fn exact(&self) -> String {
        let last = self.0.rsplit('/').next().unwrap_or_default();
        if last.contains([':', '@']) { self.0.clone() } else { format!("{}:latest", self.0) }
    }

    pub fn registry(&self) -> &str {
        match self.0.split_once('/') {
            Some(("docker.io" | "index.docker.io", _)) => DEFAULT_REGISTRY,
            Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
            _ => DEFAULT_REGISTRY,
        }
    }
}

/// `OS/ARCHITECTURE[/VARIANT]`.
pub struct Platform {
    pub name: String,
    /// Whether it comes from the config, and not from the variable of the `docker` CLI.
    pub is_configured: bool,
}

impl Platform {
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        let configured: Option<String> = settings.get(&keys::PLATFORM)?;
        let is_configured = configured.is_some();
        let Some(name) = configured.or_else(|| settings.variable("DOCKER_DEFAULT_PLATFORM")) else {
            return Ok(None);
        };
        let name = name.to_lowercase().replace("x86_64", "amd64").replace("aarch64", "arm64");
        let name = if name.contains('/') { name } else { format!("linux/{name}") };
        let plain = |part: &str| !part.is_empty() && part.chars().all(char::is_alphanumeric);
        if name.split('/').count() > 3 || !name.is_ascii() || !name.split('/').all(plain) {
            let why =
                "write it, or DOCKER_DEFAULT_PLATFORM, as OS/ARCHITECTURE, such as linux/amd64";
            return Err(settings.invalid(&keys::PLATFORM, why));
        }
        Ok(Some(Self { name, is_configured }))
    }

    fn fits(&self, image: &ImageInspect) -> bool {
        let found = [&image.os, &image.architecture, &image.variant];
        let mut pairs = self.name.split('/').zip(found);
        pairs.all(|(wanted, found)| found.as_ref().is_none_or(|it| it.is_empty() || it == wanted))
    }
}

pub async fn obtain(
    engine: &Engine,
    image: &Reference,
    platform: Option<&Platform>,
    settings: &Settings,
    progress: &ProgressSink,
) -> Result<ImageInspect> {
    let doing = format!("use the image {} ({})", image.0, image.1);
    let found = engine.found(&doing, engine.api.inspect_image(&image.0).await)?;
    if let Some(found) = found.filter(|found| platform.is_none_or(|it| it.fits(found))) {
        return Ok(found);
    }
    pull(engine, image, platform, settings, progress).await?;
    engine.api.inspect_image(&image.0).await.map_err(|error| engine.failure(&doing, &error))
}

async fn pull(
    engine: &Engine,
    image: &Reference,
    platform: Option<&Platform>,
    settings: &Settings,
    progress: &ProgressSink,
) -> Result<()> {
    // A public image needs no credentials, so trouble with them matters only if the pull fails.
    let (credentials, trouble) = match credentials(image.registry(), settings).await {
        Ok(credentials) => (credentials, String::new()),
        Err(why) => (None, format!(" (your credentials were not sent: {why})")),
    };
    // bollard writes this header in standard base64, and the engine reads the URL-safe kind.
    let api = engine.api.clone().with_request_modifier(|mut request| {
        if let Some(header) = request.headers_mut().get_mut("x-registry-auth")
            && let Ok(text) = header.to_str()
            && let Ok(mended) = text.replace('+', "-").replace('/', "_").parse()
        {
            *header = mended;
        }
        request
    });
    let task = format!("pulling {}", image.0);
    progress(Progress::new(&task, 0, None));
    let wanted = platform.map(|it| format!(" for {}", it.name)).unwrap_or_default();
    let platform = platform.map(|it| it.name.clone()).unwrap_or_default();
    let options =
        CreateImageOptions { from_image: Some(image.exact()), platform, ..Default::default() };
    let mut events = api.create_image(Some(options), None, credentials);
    let mut layers = Layers::default();
    while let Some(event) = events.next().await {
        let event = event.map_err(|error| {
            let Some(message) = engine_message(&error) else {
                return engine.failure("pull", &error);
            };
            let remedy = if message.contains("no matching manifest") || message.contains("platform")
            {
                "set terminal.docker_platform to one that it is built for, such as linux/amd64"
                    .into()
            } else {
                format!("check {}, and run `docker login` if the image is private", image.1)
            };
            let why = format!(
                "the engine lacks the image {}{wanted} and cannot pull it: {message}{trouble}; \
                 {remedy}",
                image.0
            );
            Error::new(ErrorKind::Unavailable, why)
        })?;
        layers.note(event);
        // Layers are still being unpacked when the last byte arrives.
        if let (done, total) = layers.sum()
            && done < total
        {
            progress(Progress::new(&task, done, Some(total)));
        }
    }
    let (_, total) = layers.sum();
    progress(Progress::new(task, total, Some(total)));
    Ok(())
}

/// The downloaded and total bytes of each layer whose size the engine has reported.
#[derive(Default)]
struct Layers(HashMap<String, (u64, u64)>);

impl Layers {
    fn note(&mut self, event: CreateImageInfo) {
        let (done, total) = self.0.entry(event.id.unwrap_or_default()).or_default();
        let detail = event.progress_detail.unwrap_or_default();
        let bytes = |count: Option<i64>| count.and_then(|count| count.try_into().ok()).unwrap_or(0);
        match event.status.as_deref() {
            Some("Downloading") => (*done, *total) = (bytes(detail.current), bytes(detail.total)),
            Some("Download complete") => *done = *total,
            _ => {}
        }
    }

    fn sum(&self) -> (u64, u64) {
        let add = |sum: (u64, u64), layer: &(u64, u64)| {
            (sum.0.saturating_add(layer.0), sum.1.saturating_add(layer.1))
        };
        self.0.values().fold((0, 0), add)
    }
}

/// What `docker login` or `podman login` stored for a registry.
pub async fn credentials(
    server: &str,
    settings: &Settings,
) -> Result<Option<DockerCredentials>, String> {
    let under = |variable, path| Some(PathBuf::from(settings.variable(variable)?).join(path));
    let files = [
        config_dir(settings).map(|dir| dir.join("config.json")),
        settings.variable("REGISTRY_AUTH_FILE").map(PathBuf::from),
        under("XDG_RUNTIME_DIR", "containers/auth.json"),
        under("HOME", ".config/containers/auth.json"),
    ];
    let mut trouble = None;
    for path in files.into_iter().flatten() {
        let Ok(file) = File::open(&path) else { continue };
        let name = server.to_owned();
        let lookup = move || docker_credential::get_credential_from_reader(file, &name);
        let answer =
            tokio::time::timeout(HELPER_CEILING, tokio::task::spawn_blocking(lookup)).await;
        let mut found =
            DockerCredentials { serveraddress: Some(server.into()), ..Default::default() };
        let why = match answer {
            Ok(Ok(Ok(DockerCredential::IdentityToken(token)))) => {
                found.identitytoken = Some(token);
                return Ok(Some(found));
            }
            Ok(Ok(Ok(DockerCredential::UsernamePassword(user, password)))) => {
                (found.username, found.password) = (Some(user), Some(password));
                return Ok(Some(found));
            }
            Ok(Ok(Err(CredentialRetrievalError::NoCredentialConfigured))) => continue,
            // Leave out the helper's output, which may contain secrets.
            Ok(Ok(Err(CredentialRetrievalError::HelperFailure { helper, .. }))) => {
                format!("the helper {helper} gave none")
            }
            Ok(Ok(Err(error))) => error.to_string(),
            _ => "the credential helper did not answer".to_owned(),
        };
        trouble.get_or_insert(format!("{}: {why}", path.display()));
    }
    trouble.map_or(Ok(None), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_names_one_image_and_its_registry() {
        for (text, exact, registry) in [
            ("python", "python:latest", DEFAULT_REGISTRY),
            ("team/app:1", "team/app:1", DEFAULT_REGISTRY),
            ("localhost:5000/app", "localhost:5000/app:latest", "localhost:5000"),
            ("example.com/a/b@sha256:0f", "example.com/a/b@sha256:0f", "example.com"),
        ] {
            let reference = Reference::parse(text, "").unwrap();
            assert_eq!((reference.exact().as_str(), reference.registry()), (exact, registry));
        }
    }

    #[test]
    fn a_reference_cannot_change_the_url_that_it_goes_into() {
        for text in ["../containers/x", "a/../b", "a?b", "a#b", "a b", "docker://a", "a%2fb"] {
            assert!(Reference::parse(text, "").is_err(), "{text}");
        }
    }
}
