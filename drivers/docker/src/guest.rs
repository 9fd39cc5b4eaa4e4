//! Keeps errand's guest in a volume that all containers share, so that it need not be sent to each.

use std::io;
use std::time::{Duration, SystemTime};

use bollard::models::{HostConfig, SystemInfo};
use bollard::query_parameters::UploadToContainerOptions;
use errand_core::host::blocking;
use errand_core::images::plain_user;
use errand_core::network::{HOSTS, RESOLV_CONF};
use errand_core::{Error, Guest, Result, random_hex};

use crate::attachment::SESSION_ENDED;
use crate::engine::{Engine, Force};
use crate::options::Options;
use crate::spec::Spec;
use crate::{copies, labels};

/// Where a container has the volume.
const DIR: &str = "/.errand/guest";

/// Another errand's guest may still be in use, so it is kept for this long after it was made.
const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);

/// Extra files in the volume, which a Podman container with `egress` mounts under `/etc`.
pub const RESOLVER_FILES: [(&str, &str); 2] = [("hosts", HOSTS), ("resolv.conf", RESOLV_CONF)];

/// The path of this errand's guest in a container, if the container's label names that guest.
pub fn path(label: &str) -> Option<String> {
    Guest::all()
        .iter()
        .map(Guest::name)
        .find(|name| name == label)
        .map(|name| format!("{DIR}/{name}"))
}

pub fn volume(guest: &Guest) -> String {
    format!("errand-{}", guest.name())
}

/// Makes sure that the engine holds the guest for its processor. Without it a session still works,
/// since the guest is then sent to it.
pub async fn provide(
    engine: &Engine,
    spec: &Spec,
    options: &Options,
    info: &SystemInfo,
) -> Option<&'static Guest> {
    let guest = Guest::for_machine(info.architecture.as_deref().filter(|_| spec.wants_guest)?)?;
    let fill = async {
        upload(engine, spec, options, guest).await?;
        remove_old_ones(engine).await
    };
    let provided = copies::ensure(engine, &volume(guest), &labels::of_guest(), fill).await;
    provided
        .inspect_err(|error| tracing::info!(%error, "the engine does not hold the guest"))
        .ok()?;
    Some(guest)
}

/// Whether the engine is Docker. Podman reports no init binary.
pub fn is_docker(info: &SystemInfo) -> bool {
    info.init_binary.as_ref().is_some_and(|name| !name.is_empty())
}

/// Mounts the guest in the container that `spec` asks for. Returns whether it has also become the
/// container's first process, which gives the first session its shell with no exec.
pub fn add_to(spec: &mut Spec, guest: &Guest, info: &SystemInfo) -> bool {
    let body = &mut spec.body;
    body.labels.get_or_insert_default().insert(labels::GUEST.into(), guest.name());
    let host = body.host_config.get_or_insert_default();
    host.mounts.get_or_insert_default().push(copies::mount(&volume(guest), DIR, true));
    // A non-root user needs an exec anyway, to be given a home. Podman treats some bytes on a
    // container's stdin as its detach keys.
    if plain_user(&spec.user).is_some() || !is_docker(info) || spec.has_entrypoint {
        return false;
    }
    let init = [format!("{DIR}/{}", guest.name()), "init".into(), SESSION_ENDED.into()];
    let idle = body.entrypoint.take().filter(|_| spec.shared).unwrap_or_default();
    body.entrypoint = Some([&init[..], &idle].concat());
    (body.open_stdin, body.stdin_once, host.init) = (Some(true), Some(true), Some(false));
    // The container's output is now the session's stream, and must reach no log.
    host.log_config.get_or_insert_default().typ = Some("none".into());
    true
}

/// Copies the guest into its volume. The engine writes to a volume only through a container, so
/// this creates one that is never started.
async fn upload(
    engine: &Engine,
    spec: &Spec,
    options: &Options,
    guest: &'static Guest,
) -> Result<()> {
    let archive =
        blocking(|| archive(guest, &guest.program()?).map_err(|why| Error::io("the guest", &why)));
    let archive = bollard::body_full(archive.await?.into());
    let mounts = Some(vec![copies::mount(&volume(guest), DIR, false)]);
    let body = spec.never_started(HostConfig { mounts, ..Default::default() });
    let name = format!("errand-guest-copier-{}", random_hex(12));
    let uploaded = async {
        engine.create(&name, options.platform.as_ref().map(|it| &*it.name), body).await?;
        let place = UploadToContainerOptions { path: DIR.into(), ..Default::default() };
        engine.api.upload_to_container(&name, Some(place), archive).await
    };
    let uploaded = uploaded.await.map_err(|error| engine.failure("copy the guest", &error));
    engine.remove(&name, Force::EvenIfRunning).await.and(uploaded)
}

/// Builds the archive for the volume. The program gets a random name, and the link to it comes
/// last. A container therefore never sees half a program, even if two errands fill the volume at
/// once.
fn archive(guest: &Guest, program: &[u8]) -> io::Result<Vec<u8>> {
    let (mut archive, name) = (tar::Builder::new(Vec::new()), random_hex(12));
    let header = |kind, size| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o555);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header
    };
    for (name, text) in RESOLVER_FILES {
        let mut header = header(tar::EntryType::Regular, text.len() as u64);
        archive.append_data(&mut header, name, text.as_bytes())?;
    }
    archive.append_data(
        &mut header(tar::EntryType::Regular, program.len() as u64),
        &name,
        program,
    )?;
    archive.append_link(&mut header(tar::EntryType::Symlink, 0), guest.name(), &name)?;
    archive.into_inner()
}

/// Removes the volumes of old guests. The engine refuses for those that a container still uses.
async fn remove_old_ones(engine: &Engine) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    for copy in copies::list(engine, labels::GUEST_MADE).await? {
        let made = labels::text(&copy.labels, labels::GUEST_MADE).parse().map(Duration::from_secs);
        if made.is_ok_and(|made| now.saturating_sub(made) > KEPT) {
            let _ = copies::remove(engine, &copy.name).await;
        }
    }
    Ok(())
}
