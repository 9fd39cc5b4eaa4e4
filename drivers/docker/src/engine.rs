//! The client for one engine, and the conversion of its errors to ours.

use std::io;

use bollard::errors::Error as ApiError;
use bollard::models::{ContainerCreateBody, ContainerState, Health, HealthStatusEnum};
use bollard::query_parameters::{CreateContainerOptions, LogsOptions, RemoveContainerOptions};
use bollard::{API_DEFAULT_VERSION, Docker};
use errand_core::{Error, ErrorKind, Result};
use futures::StreamExt;

use crate::attachment::MAX_FINAL_OUTPUT;
use crate::discovery::Endpoint;

/// How long the engine may take to start an answer.
const TIMEOUT_SECONDS: u64 = 120;

pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;

#[derive(Clone)]
pub struct Engine {
    pub api: Docker,
    pub endpoint: Endpoint,
}

/// Whether a removal may take a container that runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Force {
    EvenIfRunning,
    OnlyIfStopped,
}

impl Engine {
    /// Makes no call: bollard's paths carry no API version, so there is none to negotiate.
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let (address, version) = (endpoint.address.as_str(), API_DEFAULT_VERSION);
        let api = match (address.split_once("://"), &endpoint.certificates) {
            (Some(("unix", _)), _) => Docker::connect_with_unix(address, TIMEOUT_SECONDS, version),
            (Some(("tcp" | "https", _)) | None, Some(dir)) => {
                // This fails only if the embedding program already chose one, which is fine.
                #[allow(deprecated, reason = "ring is the one provider in the build")]
                let _ = rustls::crypto::ring::default_provider().install_default();
                let [key, cert, ca] = ["key.pem", "cert.pem", "ca.pem"].map(|name| dir.join(name));
                Docker::connect_with_ssl(address, &key, &cert, &ca, TIMEOUT_SECONDS, version)
            }
            (Some(("tcp" | "http", _)) | None, None) => {
                Docker::connect_with_http(address, TIMEOUT_SECONDS, version)
            }
            _ => {
                let why = format!(
                    "cannot use the engine at {endpoint}: give a unix:// or tcp:// address in \
                     DOCKER_HOST (`ssh -L` can forward a remote engine's socket)"
                );
                return Err(Error::new(ErrorKind::Config, why));
            }
        };
        let api = api.map_err(|error| unreachable(&endpoint, &error))?;
        Ok(Self { api, endpoint })
    }

    /// A client with a long timeout, for calls that return only after copying a whole filesystem.
    pub fn long_timeout_client(&self) -> Docker {
        self.api.clone().with_timeout(std::time::Duration::from_secs(24 * 3600))
    }

    /// The error for a failed call. `doing` completes "cannot …".
    pub fn failure(&self, doing: &str, error: &ApiError) -> Error {
        match engine_message(error) {
            Some(message) => {
                Error::new(ErrorKind::Unavailable, format!("cannot {doing}: {message}"))
            }
            None => unreachable(&self.endpoint, error),
        }
    }

    /// The answer of a call, or `None` if there is no such thing.
    pub fn found<T>(&self, doing: &str, answer: Result<T, ApiError>) -> Result<Option<T>> {
        match answer {
            Ok(value) => Ok(Some(value)),
            Err(error) if status(&error) == Some(NOT_FOUND) => Ok(None),
            Err(error) => Err(self.failure(doing, &error)),
        }
    }

    pub async fn create(
        &self,
        name: &str,
        platform: Option<&str>,
        body: ContainerCreateBody,
    ) -> Result<(), ApiError> {
        let platform = platform.unwrap_or_default().into();
        let options = CreateContainerOptions { name: Some(name.into()), platform };
        self.api.create_container(Some(options), body).await.map(drop)
    }

    /// Waits until a container passes its health check, if it has one. An exit with code 0 also
    /// passes.
    pub async fn await_health(&self, id: &str, what: &str) -> Result<()> {
        loop {
            let found = self.api.inspect_container(id, None).await;
            let state = found.map_err(|why| self.failure("inspect the container", &why))?.state;
            let ContainerState { running, exit_code, health, .. } = state.unwrap_or_default();
            let Health { status, log, .. } = health.unwrap_or_default();
            let why = match (running, exit_code, status) {
                (Some(false), Some(0), _) => return Ok(()),
                (Some(false), code, _) => {
                    format!(
                        "has ended with code {}: {}",
                        code.unwrap_or(1),
                        self.wait_for_log_tail(id).await
                    )
                }
                (_, _, Some(HealthStatusEnum::STARTING)) => {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                    continue;
                }
                (_, _, Some(HealthStatusEnum::UNHEALTHY)) => {
                    let said = log.and_then(|mut it| it.pop()?.output).unwrap_or_default();
                    format!("fails its health check: {:.500}", said.trim())
                }
                _ => return Ok(()),
            };
            return Err(Error::new(ErrorKind::Unavailable, format!("{what} {why}")));
        }
    }

    /// Waits until a container has ended, and gives the end of what it printed.
    pub async fn wait_for_log_tail(&self, id: &str) -> String {
        let (follow, stdout, stderr, tail) = (true, true, true, "5".into());
        let options = LogsOptions { follow, stdout, stderr, tail, ..Default::default() };
        let (mut log, mut words) = (self.api.logs(id, Some(options)), String::new());
        while let Some(Ok(chunk)) = log.next().await {
            words += &chunk.to_string();
            words.drain(..words.floor_char_boundary(words.len().saturating_sub(MAX_FINAL_OUTPUT)));
        }
        words.trim().into()
    }

    /// Removes a container and its unnamed volumes, and returns once it is gone.
    pub async fn remove(&self, id: &str, force: Force) -> Result<()> {
        let force = force == Force::EvenIfRunning;
        let options = RemoveContainerOptions { force, v: true, ..Default::default() };
        let mut pauses = 0..600;
        loop {
            match self.api.remove_container(id, Some(options.clone())).await {
                // For a forced removal, a conflict means that another removal is under way.
                Err(error)
                    if force && status(&error) == Some(CONFLICT) && pauses.next().is_some() =>
                {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                }
                answer => return self.found("remove the container", answer).map(drop),
            }
        }
    }
}

pub fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// What the engine said, if it answered at all.
pub fn engine_message(error: &ApiError) -> Option<&str> {
    match error {
        ApiError::DockerResponseServerError { message, .. }
        | ApiError::DockerStreamError { error: message }
        | ApiError::JsonDataError { message, .. } => Some(message.trim()),
        _ => None,
    }
}

fn unreachable(endpoint: &Endpoint, error: &ApiError) -> Error {
    let mut cause: &dyn std::error::Error = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    let remedy = match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::PermissionDenied) => {
            "join the `docker` group, or use a rootless engine"
        }
        _ => "start it, or point DOCKER_HOST at one that runs",
    };
    let why = format!("cannot reach the Docker engine at {endpoint}: {cause}; {remedy}");
    Error::new(ErrorKind::Unavailable, why)
}
