//! `terminal.guest_python_image`: a volume that holds a copy of an image's Python.

use bollard::models::{ContainerCreateBody, HealthConfig, HostConfig, ImageInspect, Volume};
use bollard::query_parameters::AttachContainerOptions;
use errand_core::images::lent;
use errand_core::{
    Error, ErrorKind, OpenRequest, Progress, Result, SandboxInfo, Settings, random_hex,
};
use futures::StreamExt;

use crate::engine::{Engine, Force, engine_message};
use crate::image::{self, Reference};
use crate::options::Options;
use crate::{copies, labels};

/// The name under which `errand sandbox` shows a copy. No sandbox can have that name.
pub const NAME: &str = "(python)";
/// The most bytes of the copier's output that are kept.
const MAX_OUTPUT: usize = 64 << 10;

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
    let fill = async {
        let task = format!("copying the Python of {}", name.as_str());
        (request.progress)(Progress::new(&task, 0, None));
        copy(engine, options, name, id, &volume, &request.sandbox).await?;
        (request.progress)(Progress::new(task, 1, Some(1)));
        Ok(())
    };
    copies::ensure(engine, &volume, &labels::of_python(name.as_str()), fill).await?;
    Ok(Some(volume))
}

/// Copies the image's Python into the volume. If errand dies meanwhile, the copying container
/// finishes and removes itself.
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
            mounts: Some(vec![copies::mount(volume, lent::DIR, false)]),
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
        Err(error) => {
            engine_message(error).ok_or_else(|| engine.failure("copy a Python", error))?
        }
    };
    let why =
        format!("the image {} cannot lend a Python: {cause:.500}; {}", name.as_str(), lent::REMEDY);
    Err(Error::new(ErrorKind::Unavailable, why))
}

/// The copies, not yet marked as in use.
pub async fn list(engine: &Engine) -> Result<Vec<SandboxInfo>> {
    let describe = |volume: Volume| {
        let mut info = SandboxInfo::default();
        info.image = labels::text(&volume.labels, labels::PYTHON).into();
        (info.id, info.name, info.state) = (volume.name, NAME.into(), lent::STATE.into());
        info
    };
    Ok(copies::list(engine, labels::PYTHON).await?.into_iter().map(describe).collect())
}
