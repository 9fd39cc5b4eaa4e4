//! Lists and removes what errand has labelled.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use bollard::errors::Error as ApiError;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State};
use bollard::query_parameters::ListContainersOptions;
use errand_core::{Error, ErrorKind, Removal, Result, SandboxInfo};

use crate::engine::{CONFLICT, Engine, Force, NOT_FOUND, status};
use crate::labels::{self, Labels};
use crate::spec::Spec;
use crate::{copies, lending, volumes};

/// What runs in a shared container that nobody uses: init, `idle.sh` and its `sleep`.
const IDLE_PROCESSES: usize = 3;

/// A container this old that was never started is assumed abandoned by the errand that made it.
const ABANDONED: Duration = Duration::from_secs(600);

const DATA_ONLY: &str = "data only";

pub struct Entry {
    id: String,
    pub name: String,
    pub image_id: String,
    state: State,
    age: Duration,
    pub labels: Labels,
}

impl Entry {
    fn new(summary: ContainerSummary) -> Self {
        let name =
            summary.names.iter().flatten().next().map_or("", |name| name.trim_start_matches('/'));
        let created = Duration::from_secs(summary.created.unwrap_or(0).unsigned_abs());
        Self {
            name: name.to_owned(),
            id: summary.id.unwrap_or_default(),
            image_id: summary.image_id.unwrap_or_default(),
            state: summary.state.unwrap_or(State::EMPTY),
            age: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(created),
            labels: summary.labels.unwrap_or_default(),
        }
    }

    /// Whether removing it loses what sessions wrote to its root.
    pub fn holds_files(&self) -> bool {
        [labels::SHARED, labels::WRITABLE_ROOT].iter().all(|name| labels::flag(&self.labels, name))
    }

    /// Whether the container's root filesystem is its only persistent data.
    fn is_the_data(&self) -> bool {
        self.holds_files() && labels::text(&self.labels, labels::MODE) == "image"
    }

    fn is_stopped(&self) -> bool {
        match self.state {
            State::CREATED => self.age > ABANDONED,
            state => matches!(state, State::EXITED | State::DEAD),
        }
    }

    async fn is_in_use(&self, engine: &Engine) -> bool {
        if self.state == State::RUNNING && labels::flag(&self.labels, labels::SHARED) {
            return is_busy(engine, &self.id).await;
        }
        !self.is_stopped()
    }
}

pub async fn containers(engine: &Engine, sandbox: Option<&str>) -> Result<Vec<Entry>> {
    let filters = Some(labels::filter(sandbox));
    let options = ListContainersOptions { all: true, filters, ..Default::default() };
    let mut pauses = 0..30;
    loop {
        match engine.api.list_containers(Some(options.clone())).await {
            Ok(found) => {
                // A container that another program starts from a snapshot has errand's labels, but
                // they are blank.
                let is_ours = |it: &Entry| !labels::text(&it.labels, labels::SANDBOX).is_empty();
                return Ok(found.into_iter().map(Entry::new).filter(is_ours).collect());
            }
            // A Podman container in a transient state makes the whole list fail to parse.
            Err(ApiError::JsonDataError { .. }) if pauses.next().is_some() => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Err(error) => return Err(engine.failure("list containers", &error)),
        }
    }
}

/// Whether a shared container is running a session or its leftovers. True if unsure.
pub async fn is_busy(engine: &Engine, id: &str) -> bool {
    match engine.api.top_processes(id, None).await {
        Ok(top) => top.processes.unwrap_or_default().len() > IDLE_PROCESSES,
        Err(error) if matches!(status(&error), Some(NOT_FOUND | CONFLICT)) => false,
        Err(_) => {
            let state =
                engine.api.inspect_container(id, None).await.ok().and_then(|found| found.state);
            state.and_then(|state| state.running).unwrap_or(true)
        }
    }
}

pub async fn list(engine: &Engine) -> Result<Vec<SandboxInfo>> {
    let (containers, volumes) =
        tokio::try_join!(containers(engine, None), volumes::list(engine, None))?;
    let with_data: BTreeSet<_> =
        volumes.iter().map(|volume| labels::text(&volume.labels, labels::SANDBOX)).collect();
    let describe = async |entry: &Entry| {
        let mut info = SandboxInfo::default();
        info.id = entry.name.clone();
        info.name = labels::text(&entry.labels, labels::SANDBOX).into();
        info.state = match (entry.is_stopped(), entry.is_the_data()) {
            (true, true) => DATA_ONLY.into(),
            (true, false) => "stopped".into(),
            (false, _) => entry.state.to_string(),
        };
        info.image = labels::text(&entry.labels, labels::IMAGE).into();
        info.in_use = entry.is_in_use(engine).await;
        info.has_data = entry.is_the_data()
            || labels::flag(&entry.labels, labels::PERSISTENT) && with_data.contains(&*info.name);
        info
    };
    let mut all = Vec::new();
    for entry in &containers {
        all.push(describe(entry).await);
    }
    for &name in &with_data {
        let mounts_it = |entry: &Entry| {
            labels::flag(&entry.labels, labels::PERSISTENT)
                && labels::text(&entry.labels, labels::SANDBOX) == name
        };
        if !containers.iter().any(mounts_it) {
            let mut info = SandboxInfo::default();
            (info.id, info.name) = (format!("errand-{name}"), name.into());
            (info.state, info.has_data) = (DATA_ONLY.into(), true);
            all.push(info);
        }
    }
    // A prune leaves these containers, and the engine keeps any volume that they use.
    let stay = containers.iter().zip(&all).filter(|(it, info)| info.in_use || it.is_the_data());
    let borrowed =
        BTreeSet::from_iter(stay.map(|(it, _)| labels::text(&it.labels, labels::BORROWS)));
    all.sort_by(|a, b| (&a.name, &a.id).cmp(&(&b.name, &b.id)));
    // List the Python copies last, so that a prune removes the containers that use them first.
    for mut copy in lending::list(engine).await? {
        copy.in_use = borrowed.contains(&*copy.id);
        all.push(copy);
    }
    Ok(all)
}

/// Removing the volumes means removing every container that mounts them, so none may be in use.
pub async fn destroy(engine: &Engine, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
    if sandbox.name == lending::NAME {
        let all = containers(engine, None).await?;
        let borrows = |it: &&Entry| labels::text(&it.labels, labels::BORROWS) == sandbox.id;
        let Some(borrower) = all.iter().find(borrows) else {
            return copies::remove(engine, &sandbox.id).await;
        };
        let why = format!("{} has this Python: remove that first", borrower.name);
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    let with_data = removal == Removal::WithData && sandbox.has_data;
    let mut to_remove = containers(engine, Some(&sandbox.name)).await?;
    if let Some(entry) = to_remove.iter().find(|it| it.name == sandbox.id && it.is_the_data()) {
        if with_data {
            return engine.remove(&entry.id, Force::EvenIfRunning).await;
        }
        let answer = engine.api.stop_container(&entry.id, None).await;
        return engine.found("stop the container", answer).map(drop);
    }
    to_remove.retain(|entry| {
        entry.name == sandbox.id || (with_data && labels::flag(&entry.labels, labels::PERSISTENT))
    });
    for other in to_remove.iter().filter(|entry| entry.name != sandbox.id) {
        if other.is_in_use(engine).await {
            let why = format!(
                "{} is using the same data: end its sessions, or remove it first",
                other.name
            );
            return Err(Error::new(ErrorKind::Invalid, why));
        }
    }
    for entry in &to_remove {
        engine.remove(&entry.id, Force::EvenIfRunning).await?;
    }
    if with_data {
        for volume in volumes::list(engine, Some(&sandbox.name)).await? {
            volumes::remove(engine, &volume.name).await?;
        }
    }
    Ok(())
}

/// Removes the sandbox's other containers that have stopped and hold no files of their own.
pub async fn reap(engine: &Engine, current: &Spec) {
    for entry in containers(engine, Some(&current.sandbox)).await.unwrap_or_default() {
        if entry.name != current.name
            && entry.is_stopped()
            && !entry.holds_files()
            && let Err(error) = engine.remove(&entry.id, Force::OnlyIfStopped).await
        {
            tracing::debug!(container = entry.name, %error, "a stopped container stays");
        }
    }
}
