//! `terminal.guest_python_image`: a volume that holds a copy of an image's Python.
//!
//! The labels of a volume cannot be changed, so a second, empty one says that the copy is whole.

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, ImageInspect, Mount, MountType,
};
use bollard::query_parameters::{AttachContainerOptions, ListVolumesOptions};
use errand_core::internal::lent;
use errand_core::{
    Error, ErrorKind, OpenRequest, Progress, Result, SandboxInfo, Settings, random_hex,
};
use futures::StreamExt;
use tokio::sync::Mutex;

use crate::engine::{Engine, Force, refusal};
use crate::image::{self, Reference};
use crate::options::Options;
use crate::{labels, volumes};

/// The name under which `errand sandbox` shows a copy. No sandbox can have that name.
pub const NAME: &str = "(python)";
const WHOLE: &str = "-whole";
/// The most bytes of the copier's output that are kept.
const MAX_OUTPUT: usize = 64 << 10;

/// The sessions of one process start one copier. Those of several take turns inside the volume.
static TURN: Mutex<()> = Mutex::const_new(());

/// Gives the name of the volume, filled for a sandbox of the image `borrower`.
pub async fn prepare(
    engine: &Engine,
    (options, settings): (&Options, &Settings),
    borrower: &ImageInspect,
    request: &OpenRequest,
) -> Result<Option<String>> {
    let Some(name) = &options.lender else { return Ok(None) };
    let image =
        image::obtain(engine, name, options.platform.as_ref(), settings, &request.progress).await?;
    if let Some((own, theirs)) = image.architecture.as_ref().zip(borrower.architecture.as_ref())
        && own != theirs
    {
        let why = format!(
            "the image {} is built for {own}, and {} for {theirs}: set terminal.docker_platform",
            name.as_str(),
            options.image.as_str()
        );
        return Err(Error::new(ErrorKind::Unavailable, why));
    }
    let id = image.id.unwrap_or_default();
    let volume = format!("errand-python-{:.12}", id.trim_start_matches("sha256:"));
    let mark = format!("{volume}{WHOLE}");
    let is_whole = async || {
        tokio::try_join!(volumes::exists(engine, &volume), volumes::exists(engine, &mark))
            .map(|both| both == (true, true))
    };
    if is_whole().await? {
        return Ok(Some(volume));
    }
    let _turn = TURN.lock().await;
    if is_whole().await? {
        return Ok(Some(volume));
    }
    let (task, marks) =
        (format!("copying the Python of {}", name.as_str()), labels::of_python(name.as_str()));
    (request.progress)(Progress::new(&task, 0, None));
    volumes::remove(engine, &mark).await?;
    volumes::ensure(engine, &volume, &marks).await?;
    if let Err(error) = copy(engine, options, name, id, &volume, &request.sandbox).await {
        // The engine refuses while another errand's copier has it.
        let _ = volumes::remove(engine, &volume).await;
        return Err(error);
    }
    volumes::ensure(engine, &mark, &marks).await?;
    (request.progress)(Progress::new(task, 1, Some(1)));
    Ok(Some(volume))
}

pub fn mount(volume: &str, read_only: bool) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(volume.into()),
        target: Some(lent::DIR.into()),
        read_only: Some(read_only),
        ..Default::default()
    }
}

/// If errand dies meanwhile, the copier finishes and removes itself.
async fn copy(
    engine: &Engine,
    options: &Options,
    name: &Reference,
    id: String,
    volume: &str,
    sandbox: &str,
) -> Result<()> {
    let body = ContainerCreateBody {
        image: Some(id),
        entrypoint: Some(lent::COPY.map(String::from).into()),
        user: Some("0".into()),
        labels: Some(labels::of_sandbox(sandbox)),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        host_config: Some(HostConfig {
            mounts: Some(vec![mount(volume, false)]),
            network_mode: Some("none".into()),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(vec!["DAC_OVERRIDE".into()]),
            security_opt: Some(vec!["no-new-privileges".into()]),
            auto_remove: Some(true),
            ..Default::default()
        }),
        ..Default::default()
    };
    let copier = format!("errand-python-copier-{}", random_hex(12));
    let run = async {
        engine.create(&copier, options.platform.as_ref().map(|it| &*it.name), body).await?;
        let (stream, stdout, stderr) = (true, true, true);
        let streams = AttachContainerOptions { stream, stdout, stderr, ..Default::default() };
        let mut attached = engine.api.attach_container(&copier, Some(streams)).await?;
        engine.api.start_container(&copier, None).await?;
        let mut said = Vec::new();
        while let Some(chunk) = attached.output.next().await {
            said.extend(chunk?.into_bytes());
            said.drain(..said.len().saturating_sub(MAX_OUTPUT));
        }
        Ok(String::from_utf8_lossy(&said).into_owned())
    };
    let said = run.await;
    engine.remove(&copier, Force::EvenIfRunning).await?;
    let cause = match &said {
        Ok(said) if said.lines().any(|line| line == lent::DONE) => return Ok(()),
        Ok(said) => said.trim().lines().last().unwrap_or("the copy was stopped"),
        Err(error) => refusal(error).ok_or_else(|| engine.failure("copy a Python", error))?,
    };
    let why =
        format!("the image {} cannot lend a Python: {cause:.500}; {}", name.as_str(), lent::REMEDY);
    Err(Error::new(ErrorKind::Unavailable, why))
}

/// The copies, not yet marked as in use.
pub async fn list(engine: &Engine) -> Result<Vec<SandboxInfo>> {
    let filters = Some([("label".to_owned(), vec![labels::PYTHON.to_owned()])].into());
    let answer = engine.api.list_volumes(Some(ListVolumesOptions { filters })).await;
    let found = answer.map_err(|error| engine.failure("list volumes", &error))?.volumes;
    let mut copies = Vec::new();
    for volume in found.into_iter().flatten() {
        let mut info = SandboxInfo::default();
        info.id = volume.name.trim_end_matches(WHOLE).into();
        (info.name, info.state) = (NAME.into(), lent::STATE.into());
        info.image = labels::text(&volume.labels, labels::PYTHON).into();
        copies.push(info);
    }
    copies.sort_by(|a, b| a.id.cmp(&b.id));
    copies.dedup_by(|a, b| a.id == b.id);
    Ok(copies)
}

/// The engine refuses while a container has the copy.
pub async fn remove(engine: &Engine, volume: &str) -> Result<()> {
    volumes::remove(engine, volume).await?;
    volumes::remove(engine, &format!("{volume}{WHOLE}")).await
}
