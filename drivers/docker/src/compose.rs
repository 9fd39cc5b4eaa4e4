//! `terminal.docker_compose`: the user's Compose starts a project for each session, and errand
//! enters its containers as they are.

mod project;
mod reading;

use std::sync::Arc;

use async_trait::async_trait;
use bollard::models::ImageInspect;
use errand_core::keys::{BUILD, COMPOSE, GUEST_PYTHON_IMAGE, MODE, PERSISTENT, SNAPSHOT};
use errand_core::{
    Backend, Key, Mount, OpenRequest, Provider, Removal, Result, SandboxInfo, Settings,
    unless_closed,
};

use self::project::Project;
use crate::connection::{connect, plan};
use crate::container::Container;
use crate::options::Options;
use crate::spec::Spec;
use crate::transport::Exec;
use crate::{inventory, keys};

/// Settings that configure a container. With Compose, the Compose file does that instead.
const NOT_WITH_COMPOSE: [&Key; 7] = [
    &BUILD,
    &SNAPSHOT,
    &GUEST_PYTHON_IMAGE,
    &keys::VOLUMES,
    &keys::EXTRA_ARGS,
    &keys::MOUNT_CWD,
    &keys::HOST_USER,
];

/// One service of a session's project.
struct Service {
    project: Arc<Project>,
    name: String,
    options: Arc<Options>,
}

pub fn provider(settings: &Settings) -> Result<Arc<dyn Provider>> {
    let default = Settings::default();
    for key in NOT_WITH_COMPOSE {
        if settings.get::<serde_json::Value>(key)? != default.get::<serde_json::Value>(key)? {
            let why = "the Compose file describes the containers: put this there, or drop terminal.docker_compose";
            return Err(settings.invalid(key, why));
        }
    }
    if settings.is_set(&PERSISTENT) && settings.get(&PERSISTENT)? {
        return Err(settings
            .invalid(&PERSISTENT, "a Compose project ends with its session: set this to false"));
    }
    let mut settings = settings.clone();
    settings.set(MODE.name, "run", COMPOSE.name);
    settings.set(PERSISTENT.name, false, COMPOSE.name);
    let mut options = Options::new(&settings)?;
    options.run.forwarded.extend(options.run.env.clone());
    let project = Project::read(settings, &options)?;
    Ok(Service::of(&Arc::new(project), None, &Arc::new(options)))
}

impl Service {
    /// The provider for the named service, or for the main one if `name` is `None`.
    fn of(project: &Arc<Project>, name: Option<&str>, options: &Arc<Options>) -> Arc<dyn Provider> {
        project.hold();
        let name = name.unwrap_or(&project.file.main).into();
        Arc::new(Self { project: project.clone(), name, options: options.clone() })
    }
}

#[async_trait]
impl Provider for Service {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let Project { engine, settings, file, .. } = &*self.project;
        let found =
            unless_closed(request, self.project.container(&self.name, &request.progress)).await?;
        let mut request = request.clone();
        request.mode = self.options.mode;
        let spec = Spec::new(&self.options, &request, ImageInspect::default(), None);
        let container = Arc::new(Container::of_a_service(engine.clone(), spec, found));
        let mut exec = Exec::new(container.clone(), self.options.clone(), settings);
        exec.services = Some(file.host_names());
        if self.options.egress.is_some() {
            // The guest serves DNS for the allowed names. If this fails, the session is told.
            let add = "echo nameserver 127.0.0.1 >>/etc/resolv.conf";
            let channel = exec.start(&["/bin/sh", "-c", add].map(String::from), "0", false).await?;
            drop((channel.stdin, channel.stdout));
            errand_core::streams::tail(channel.stderr, 0).await;
        }
        connect(&container, exec, &request, plan(engine, settings, self.mounts()).await?).await
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(self.project.engine.endpoint.to_string())
    }

    fn description(&self) -> Option<String> {
        Some(format!(
            "Commands run in the container of the Compose service {}. It is thrown away when the session ends.",
            self.name
        ))
    }

    fn can_close_network(&self) -> bool {
        true
    }

    fn takes(&self, key: &Key) -> bool {
        key.name == COMPOSE.name
    }

    fn mounts(&self) -> Option<Vec<Mount>> {
        Some(self.project.file.mounts(&self.name))
    }

    fn service(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn services(&self) -> Vec<(String, Arc<dyn Provider>)> {
        let names = self.project.file.services.keys().filter(|name| **name != self.name);
        names
            .map(|name| (name.clone(), Self::of(&self.project, Some(name), &self.options)))
            .collect()
    }

    async fn close(&self) -> Result<()> {
        self.project.release(&self.name).await
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        inventory::list(&self.project.engine).await
    }

    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        inventory::destroy(&self.project.engine, sandbox, removal).await
    }
}
