//! Snapshots, as images of the engine that are tagged `errand-snapshot:ID`.
//!
//! A commit leaves out what is mounted. So the files of errand's own volumes and of its temporary
//! directories go into the image under `/.errand-snapshot/ID`, and a new container copies them
//! back. The label [`LABEL`] has the rest.

use bollard::models::{ContainerConfig, HostConfig, ImageConfig, ImageInspect};
use bollard::query_parameters::{
    CommitContainerOptions, CreateImageOptions, RemoveImageOptions, UploadToContainerOptions,
};
use errand_core::container::Pause;
use errand_core::streams::tail;
use errand_core::{Backend, Channel, Error, ErrorKind, ExecRequest, Result, Transport, random_hex};
use errand_native::scratch::is_a_scratch_directory;
use futures::TryStreamExt;
use tokio_util::io::ReaderStream;

use crate::container::Container;
use crate::engine::{CONFLICT, Engine, Force, status};
use crate::labels::{self, Labels};
use crate::options::Options;
use crate::snapshot_label::{FORMAT, LABEL, Saved};
use crate::transport::Exec;

const REPOSITORY: &str = "errand-snapshot";

impl Saved {
    /// Copies the snapshot's files into the container's new mounts, before any session enters it.
    pub async fn refill(
        &self,
        container: &Container,
        exec: &Exec,
        options: &Options,
    ) -> Result<()> {
        let fresh = Vec::from_iter(
            self.mounts.iter().filter(|it| container.has_new(it) && !options.shares(it)).cloned(),
        );
        if fresh.is_empty() {
            return Ok(());
        }
        let why = "this snapshot needs errand's guest to start: turn terminal.resident on";
        let guest =
            container.guest.clone().ok_or_else(|| Error::new(ErrorKind::Unsupported, why))?;
        let argv = [vec![guest, "refill".into(), format!("/{}", self.prefix())], fresh].concat();
        let Channel { stdin, stdout, stderr, .. } = exec.start(&argv, "0", false).await?;
        drop((stdin, stdout));
        fail_on_stderr(stderr, "copy the snapshot's files").await
    }

    pub async fn remove_scratch(&self, backend: &dyn Backend) -> Result<()> {
        let words = ["rm", "-rf", "--"].map(String::from);
        let mut request = ExecRequest::new([&words[..], &self.scratch].concat());
        request.cwd = Some("/".into());
        backend.exec(request).await?.output().await.map(drop)
    }
}

/// Fails if the helper printed anything on stderr, since an exec's channel gives no exit code.
async fn fail_on_stderr(stderr: errand_core::Reader, doing: &str) -> Result<()> {
    match tail(stderr, 500).await.text.trim() {
        "" => Ok(()),
        said => Err(Error::new(ErrorKind::Other, format!("cannot {doing}: {said}"))),
    }
}

/// The snapshot's image, with the config of the image that it came from.
pub async fn find(engine: &Engine, id: &str) -> Result<(ImageInspect, Saved)> {
    let answer = engine.api.inspect_image(&format!("{REPOSITORY}:{id}")).await;
    let refuse = |why: String| Error::new(ErrorKind::Unavailable, why);
    let mut image = engine.found("inspect the snapshot", answer)?.ok_or_else(|| {
        refuse(format!("the engine at {} has no image {REPOSITORY}:{id}", engine.endpoint))
    })?;
    let saved = Saved::of(&image)
        .ok_or_else(|| refuse(format!("the snapshot {id} is of a later format: upgrade errand")))?;
    image.config = Some(saved.config.clone());
    Ok((image, saved))
}

pub async fn save(
    engine: &Engine,
    options: &Options,
    backend: &dyn Backend,
    id: &str,
) -> Result<()> {
    let (facts, failed) = (backend.facts(), |why| engine.failure("take the snapshot", &why));
    let container = engine.api.inspect_container(&facts.id, None).await.map_err(failed)?;
    let base =
        engine.api.inspect_image(&container.image.unwrap_or_default()).await.map_err(failed)?;
    let volumes = container.mounts.into_iter().flatten();
    let volumes = volumes.filter(|it| it.typ.as_deref() == Some("volume") && it.rw == Some(true));
    let temporary = container.host_config.and_then(|it| it.tmpfs).unwrap_or_default().into_keys();
    let mut mounts = Vec::from_iter(volumes.filter_map(|it| it.destination).chain(temporary));
    mounts.retain(|it| !options.shares(it));
    mounts.sort();
    let parent = facts.scratch_dir.rsplit_once('/').map_or("", |it| it.0);
    let mut scratch = backend.list(&format!("{parent}/")).await.unwrap_or_default();
    scratch.retain(|name| is_a_scratch_directory(name.as_ref()));
    let saved = Saved {
        format: FORMAT,
        id: id.into(),
        config: Saved::of(&base).map(|it| it.config).or(base.config).unwrap_or_default(),
        mounts,
        scratch: scratch.iter().map(|name| format!("{parent}/{name}")).collect(),
    };
    // A container inherits its image's labels, and a commit can only blank one.
    let own = container.config.and_then(|it| it.labels).unwrap_or_default().into_keys();
    let mut marks: Labels =
        own.filter(|it| it.starts_with("errand.")).map(|it| (it, String::new())).collect();
    marks.insert(LABEL.into(), hex::encode(serde_json::to_vec(&saved).unwrap_or_default()));

    let lost = || Error::new(ErrorKind::Lost, "the backend was lost");
    let transport = backend.transport().ok_or_else(lost)?;
    let root = transport.as_user("0").ok_or_else(lost)?;
    // When commands run as the host's user, there is no other user, and root cannot signal that
    // one.
    let signaller = if options.host_user { &transport } else { &root };
    let pause = Pause::begin(backend, &**signaller).await?;
    let commit = Commit { engine, marks, config: &saved.config };
    let outcome = async {
        // To find deleted files, a commit looks up the image's paths in the container. In a
        // directory that was recreated, that makes fuse-overlayfs bring the old files back.
        let is_exported = container.driver.as_deref() == Some("fuse-overlayfs");
        match is_exported {
            true => commit.export(&facts.id, id).await?,
            false => commit.of(&facts.id, id).await?,
        }
        match is_exported || !saved.mounts.is_empty() {
            true => commit.complete(&saved, backend, &*root).await,
            false => Ok(()),
        }
    };
    let outcome = outcome.await;
    pause.end().await;
    outcome
}

struct Commit<'a> {
    engine: &'a Engine,
    marks: Labels,
    config: &'a ImageConfig,
}

impl Commit<'_> {
    async fn of(&self, container: &str, tag: &str) -> Result<()> {
        let label = |(name, value)| format!("LABEL {name}=\"{value}\"");
        let options = CommitContainerOptions {
            container: Some(container.into()),
            repo: Some(REPOSITORY.into()),
            tag: Some(tag.into()),
            pause: false,
            // Podman reads no config from the request's body.
            changes: Some(Vec::from_iter(self.marks.iter().map(label)).join("\n")),
            ..Default::default()
        };
        let config = ContainerConfig { env: self.config.env.clone(), ..Default::default() };
        let answer = self.engine.long_timeout_client().commit_container(options, config).await;
        answer.map(drop).map_err(|why| self.engine.failure("commit the container", &why))
    }

    /// Makes an image of one layer, with no config.
    async fn export(&self, container: &str, tag: &str) -> Result<()> {
        let options = CreateImageOptions {
            from_src: Some("-".into()),
            repo: Some(REPOSITORY.into()),
            tag: Some(tag.into()),
            ..Default::default()
        };
        let api = self.engine.long_timeout_client();
        let files = bollard::body_try_stream(
            api.export_container(container).map_err(std::io::Error::other),
        );
        let imported =
            api.create_image(Some(options), Some(files), None).try_for_each(async |_| Ok(()));
        imported.await.map_err(|why| self.engine.failure("export the container", &why))
    }

    /// Adds the config and the mounts' files to the snapshot's image, and moves the tag to the
    /// result. The engine can do that only through a container, so this creates one that is never
    /// started.
    async fn complete(
        &self,
        saved: &Saved,
        backend: &dyn Backend,
        root: &dyn Transport,
    ) -> Result<()> {
        let (engine, name) = (self.engine, format!("errand-snapshot-copier-{}", random_hex(12)));
        let failed = |why| engine.failure("add the mounts to the snapshot", &why);
        let body = bollard::models::ContainerCreateBody {
            image: Some(format!("{REPOSITORY}:{}", saved.id)),
            working_dir: self.config.working_dir.clone(),
            volumes: self.config.volumes.clone(),
            entrypoint: Some(vec!["/bin/sh".into()]),
            user: Some("0".into()),
            labels: Some(labels::of_sandbox(&saved.id)),
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        engine.create(&name, None, body).await.map_err(failed)?;
        let outcome = async {
            if saved.mounts.is_empty() {
                return self.of(&name, &saved.id).await;
            }
            let words = vec!["pack".into(), saved.prefix()];
            let argv = [backend.helper().await?, words, saved.mounts.clone()].concat();
            let Channel { stdout, stderr, stdin: _stdin, .. } = root.spawn(&argv).await?;
            let archive = bollard::body_try_stream(ReaderStream::with_capacity(stdout, 256 << 10));
            let place = UploadToContainerOptions { path: "/".into(), ..Default::default() };
            let api = engine.long_timeout_client();
            let upload = async {
                api.upload_to_container(&name, Some(place), archive).await.map_err(failed)
            };
            tokio::try_join!(fail_on_stderr(stderr, "read the sandbox's files"), upload)?;
            self.of(&name, &saved.id).await
        };
        let outcome = outcome.await;
        engine.remove(&name, Force::EvenIfRunning).await.and(outcome)
    }
}

pub async fn remove(engine: &Engine, id: &str) -> Result<()> {
    // An errand that was killed may have left the copier.
    for copier in crate::inventory::containers(engine, Some(id)).await? {
        if copier.name.starts_with("errand-snapshot-copier-") {
            engine.remove(&copier.name, Force::EvenIfRunning).await?;
        }
    }
    let tag = format!("{REPOSITORY}:{id}");
    match engine.api.remove_image(&tag, None::<RemoveImageOptions>, None).await {
        Err(why) if status(&why) == Some(CONFLICT) => {
            let why = format!(
                "a sandbox that was started from {id} still exists: remove it with `errand sandbox rm --data`"
            );
            Err(Error::new(ErrorKind::Invalid, why))
        }
        answer => match engine.found("remove the snapshot", answer)? {
            Some(_) => Ok(()),
            None => Err(Error::new(ErrorKind::NotFound, format!("the engine has no image {tag}"))),
        },
    }
}
