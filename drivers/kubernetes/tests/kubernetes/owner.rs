//! Someone with a namespace and some settings.

use std::sync::Arc;

use errand_core::{Backend, Error, ExecRequest, Exit, OpenRequest, Provider, Result, Stderr};
use errand_fixtures::{Config, Namespace, eventually, settings_from};
use serde_json::Value;
use tokio::io::AsyncReadExt;

#[derive(Clone)]
pub struct Owner {
    pub namespace: Namespace,
    pub config: Config,
}

impl Owner {
    pub async fn new() -> Self {
        let namespace = Namespace::create().await;
        Self { config: namespace.config(), namespace }
    }

    /// `key` is in the section `terminal`, or is a `$VARIABLE`.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let name = if key.starts_with('$') { key.to_owned() } else { format!("terminal.{key}") };
        let mut changed = self.clone();
        changed.config.push((name, value.into()));
        changed
    }

    pub fn with_kubeconfig(&self, kubeconfig: &Value) -> Self {
        Self { config: self.namespace.config_with(kubeconfig), ..self.clone() }
    }

    pub fn provider(&self) -> Arc<dyn Provider> {
        (errand_kubernetes::DRIVER.build)(&settings_from(self.config.clone()))
            .expect("valid settings")
    }

    pub fn request(&self) -> OpenRequest {
        OpenRequest::new(&settings_from(self.config.clone())).expect("valid settings")
    }

    pub async fn open(&self) -> Result<Arc<dyn Backend>> {
        let settings = settings_from(self.config.clone());
        (errand_kubernetes::DRIVER.build)(&settings)?.open(&OpenRequest::new(&settings)?).await
    }

    pub async fn backend(&self) -> Arc<dyn Backend> {
        self.open().await.expect("the pod opens")
    }

    /// Checks that opening fails, with an error that holds each of `parts`.
    pub async fn fails_with(&self, parts: &[&str]) -> Error {
        let error = self.open().await.err().expect("opening fails");
        for part in parts {
            assert!(error.to_string().contains(part), "no {part:?} in: {error}");
        }
        error
    }

    pub async fn has_no_pods(&self) {
        eventually("no pod is left", || async { self.namespace.pods().await.is_empty() }).await;
    }

    /// A field of a backend's pod.
    pub async fn field(&self, backend: &Arc<dyn Backend>, path: &str) -> String {
        let id = &backend.facts().id;
        self.namespace.kubectl(&format!("get pod {id} --output=jsonpath={{{path}}}")).await
    }
}

pub fn sh(command: &str) -> ExecRequest {
    let mut request = ExecRequest::new(["sh", "-c", command]);
    request.stderr = Stderr::Merged;
    request
}

/// The trimmed output of a command that must succeed.
pub async fn output(backend: &Arc<dyn Backend>, command: &str) -> String {
    let mut process = backend.exec(sh(command)).await.expect("the command starts");
    let mut text = String::new();
    process.stdout.read_to_string(&mut text).await.expect("its output is text");
    assert_eq!(process.control.wait().await.exit, Exit::Code(0), "{command}: {text}");
    text.trim().to_owned()
}
