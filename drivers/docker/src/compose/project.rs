//! One session's run of a Compose file.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use bollard::models::ContainerInspectResponse;
use bollard::query_parameters::ListContainersOptions;
use errand_core::keys::{COMPOSE, SANDBOX};
use errand_core::{Error, ErrorKind, Progress, ProgressSink, Result, Settings, random_hex};
use futures::future::try_join_all;
use serde_json::Value;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::reading::File;
use crate::engine::Engine;
use crate::keys::{COMPOSE_DIRECTORY, COMPOSE_ENV};
use crate::options::Options;
use crate::sweeper::Sweeper;
use crate::{cli, discovery};

const PROJECT_LABEL: &str = "com.docker.compose.project";
const SERVICE_LABEL: &str = "com.docker.compose.service";

pub struct Project {
    pub engine: Engine,
    pub settings: Settings,
    pub file: File,
    name: String,
    /// The Compose command, with the arguments that name the project and its files.
    words: Vec<OsString>,
    amendments: Value,
    state: Mutex<State>,
    /// How many targets have yet to close.
    holders: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Set as soon as anything may have been created.
    sweeper: Option<Sweeper>,
    is_up: bool,
}

impl Project {
    /// Has Compose check and resolve the files. It starts nothing.
    pub fn read(settings: Settings, options: &Options) -> Result<Self> {
        let engine = Engine::new(discovery::find(&settings)?)?;
        let sandbox = settings.get::<String>(&SANDBOX)?.to_lowercase().replace(['.', '_'], "-");
        let name = format!("errand-{sandbox}-{}", random_hex(12));
        let mut flags = Vec::from(["--ansi", "never", "--project-name", &name].map(OsString::from));
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path).into_os_string();
        if let Some(directory) = settings.get(&COMPOSE_DIRECTORY)? {
            flags.extend(["--project-directory".into(), absolute(directory)]);
        }
        for file in settings.get::<Vec<String>>(&COMPOSE)? {
            let in_home = file.strip_prefix("~/").zip(settings.variable("HOME"));
            let path =
                in_home.map_or(PathBuf::from(&file), |(rest, home)| PathBuf::from(home).join(rest));
            if !path.is_file() {
                return Err(settings.invalid(&COMPOSE, format!("there is no file {file:.300}")));
            }
            flags.extend(["--file".into(), absolute(path)]);
        }
        let ask = |words: &[OsString], question: &[&str]| {
            let mut command = command(words, &settings, &engine)?;
            let output = command.args(question).as_std_mut().output();
            let output = output.map_err(|why| Error::io("Compose", &why))?;
            let said = String::from_utf8_lossy(&output.stderr);
            let refusal =
                || settings.invalid(&COMPOSE, format!("Compose says: {:.2000}", said.trim()));
            if output.status.success() { Ok(output.stdout) } else { Err(refusal()) }
        };
        let plug_in = cli::find(&settings, "docker").map(|it| vec![it.into(), "compose".into()]);
        let alone = cli::find(&settings, "docker-compose").map(|it| vec![it.into()]);
        let is_recent = |words: &Vec<OsString>| {
            ask(words, &["version", "--short"]).is_ok_and(|it| !it.starts_with(b"1."))
        };
        let why = "it takes Docker Compose 2 or later, as `docker compose` or `docker-compose`: install that";
        let program = plug_in.into_iter().chain(alone).find(is_recent);
        let words = [program.ok_or_else(|| settings.invalid(&COMPOSE, why))?, flags].concat();
        let mut file: File = serde_json::from_slice(&ask(&words, &["config", "--format", "json"])?)
            .map_err(|why| {
                settings.invalid(&COMPOSE, format!("cannot read Compose's answer: {why}"))
            })?;
        // Compose leaves a service's `x-` keys out of its JSON, so search its YAML, which is always
        // indented the same way.
        let yaml = if file.services.len() > 1 { ask(&words, &["config"])? } else { Vec::new() };
        let yaml = String::from_utf8_lossy(&yaml);
        let before = yaml.split_once("\n    x-default: true\n").map_or("", |it| it.0);
        let heading = |line: &str| {
            Some(line.strip_prefix("  ")?.strip_suffix(':')?.trim_matches('"').to_owned())
        };
        let marked = before.lines().rev().filter_map(heading).find(|it| !it.starts_with(' '));
        file.choose_main(&settings, marked.filter(|it| file.services.contains_key(it)))?;
        let is_closed = options.run.host.network_mode.as_deref() == Some("none");
        let amendments = file.amendments(&settings, is_closed)?;
        let (state, holders) = Default::default();
        Ok(Self { engine, settings, file, name, words, amendments, state, holders })
    }

    pub fn hold(&self) {
        self.holders.fetch_add(1, Ordering::Relaxed);
    }

    /// Stops the service of a target that has closed. After the last, it removes the project.
    pub async fn release(&self, service: &str) -> Result<()> {
        if self.holders.fetch_sub(1, Ordering::Relaxed) == 1 {
            let State { sweeper, .. } = std::mem::take(&mut *self.state.lock().await);
            return match sweeper {
                Some(sweeper) => sweeper.sweep().await,
                None => Ok(()),
            };
        }
        if self.state.lock().await.is_up {
            for (id, _) in self.containers().await?.iter().filter(|it| it.1 == service) {
                // If the whole session is closing, the removal cuts this short.
                let _ = self.engine.api.stop_container(id, None).await;
            }
        }
        Ok(())
    }

    /// The container of a service, once the whole project is up.
    pub async fn container(
        &self,
        service: &str,
        progress: &ProgressSink,
    ) -> Result<ContainerInspectResponse> {
        self.start(progress).await?;
        let id =
            self.containers().await?.into_iter().find(|it| it.1 == service).unwrap_or_default().0;
        let found = self.engine.api.inspect_container(&id, None).await.ok();
        found.filter(|it| it.state.as_ref().and_then(|it| it.running) == Some(true)).ok_or_else(|| {
            let why = format!("the service {service} is not running: give it a command that lasts, such as `tail -f /dev/null`");
            Error::new(ErrorKind::Unavailable, why)
        })
    }

    async fn start(&self, progress: &ProgressSink) -> Result<()> {
        let mut state = self.state.lock().await;
        if state.is_up {
            return Ok(());
        }
        let sweeper =
            state.sweeper.insert(Sweeper::start(&self.engine, (PROJECT_LABEL, &self.name))?);
        let task = "starting the Compose project";
        progress(Progress::new(task, 0, None));
        if let Err(why) = self.up(sweeper).await {
            if sweeper.sweep().await.is_ok() {
                state.sweeper = None;
            }
            return Err(why);
        }
        progress(Progress::new(task, 0, Some(0)));
        state.is_up = true;
        Ok(())
    }

    async fn up(&self, sweeper: &Sweeper) -> Result<()> {
        let amendments = sweeper.directory.join("errand.json");
        let failed = |why| Error::io(amendments.display(), &why);
        std::fs::write(&amendments, self.amendments.to_string().replace('$', "$$"))
            .map_err(failed)?;
        let mut command = command(&self.words, &self.settings, &self.engine)?;
        command.arg("--file").arg(&amendments).args(["up", "--detach", "--build", "--quiet-pull"]);
        // If errand is killed, this makes the sweeper wait until Compose has finished creating
        // things.
        command.stdin(sweeper.lifeline.try_clone().map_err(failed)?);
        let started = cli::run(command, "start the Compose project").await;
        let containers = self.containers().await?;
        let checks = containers.iter().map(async |(id, service)| {
            self.engine.await_health(id, &format!("the service {service}")).await
        });
        // Compose says only that a dependency failed. The engine's health check says why.
        match started {
            Err(why) if !why.to_string().contains("dependency failed") => Err(why),
            started => try_join_all(checks).await.and(started),
        }
    }

    /// The id and the service of each container.
    async fn containers(&self) -> Result<Vec<(String, String)>> {
        let filters =
            HashMap::from([("label".into(), vec![format!("{PROJECT_LABEL}={}", self.name)])]);
        let all = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let found = self.engine.api.list_containers(Some(all)).await;
        let found = found.map_err(|why| self.engine.failure("list containers", &why))?;
        Ok(found
            .into_iter()
            .filter_map(|it| Some((it.id?, it.labels?.remove(SERVICE_LABEL)?)))
            .collect())
    }
}

fn command(words: &[OsString], settings: &Settings, engine: &Engine) -> Result<Command> {
    let mut command = cli::command(words[0].as_ref(), settings, &engine.endpoint);
    command.args(&words[1..]).envs(settings.get::<BTreeMap<String, String>>(&COMPOSE_ENV)?);
    Ok(command)
}
