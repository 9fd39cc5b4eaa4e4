//! The container that a set of options asks for, and its name.

use std::collections::BTreeMap;

use bollard::models::{ContainerCreateBody, HealthConfig, HostConfig, ImageInspect, Mount};
use errand_core::images::{DEFAULT_HOME, Mode, java_stores, plain_user};
use errand_core::{DEFAULT_PATH, OpenRequest, random_hex};
use sha2::{Digest, Sha256};

use crate::labels::{self, Labels};
use crate::mounts::{Layout, Mounts};
use crate::options::Options;
use crate::snapshot_label::Saved;

const MAX_IDLE_CHECK_SECONDS: u64 = 11;

/// The main program of an unshared container. It exits when errand closes its stdin.
const UNTIL_EOF: &str = "while read -r _; do :; done";

/// Describes a container, as far as is possible without looking inside its image. The container's
/// name depends on nothing else.
#[derive(Clone)]
pub struct Spec {
    pub name: String,
    pub sandbox: String,
    pub body: ContainerCreateBody,
    pub mounts: Mounts,
    pub persistent: bool,
    /// Whether the container outlives its session, for others to find by name.
    pub shared: bool,
    /// The user that its programs run as; empty for root.
    pub user: String,
    /// `$HOME`, if the image or the settings set it.
    pub named_home: Option<String>,
    /// Whether the session is to be served by the guest that errand brings.
    pub wants_guest: bool,
    /// Where the image may have a trust store that needs the session's certificate.
    pub java_stores: Vec<String>,
    /// The read-only mounts in a mounted project.
    pub covers: Vec<Mount>,
    /// Whether its first process is the image's entrypoint.
    pub has_entrypoint: bool,
    /// The snapshot that it starts from, if any.
    pub snapshot: Option<Saved>,
    image_path: String,
}

impl Spec {
    /// `python` names the volume of a lent Python.
    pub fn new(
        options: &Options,
        request: &OpenRequest,
        image: ImageInspect,
        python: Option<String>,
    ) -> Self {
        let shared = request.persistent && options.reuse;
        let config = image.config.unwrap_or_default();
        let of_image: BTreeMap<_, _> =
            config.env.iter().flatten().filter_map(|v| v.split_once('=')).collect();
        let named = options.run.env.get("HOME").map(String::as_str);
        let named = named.or(of_image.get("HOME").copied()).map(|it| it.trim_end_matches('/'));
        let java_home = options.run.env.get("JAVA_HOME").map(String::as_str);
        let java_home = java_home.or(of_image.get("JAVA_HOME").copied());
        let user = options.run.user.clone().or(config.user).unwrap_or_default();
        let host = host_config(options, shared);
        let mut ports: Vec<_> =
            host.port_bindings.iter().flatten().map(|(p, _)| p.clone()).collect();
        ports.sort();
        let unnamed = options.run.mounts.iter().filter(|(_, bind)| bind.is_none());
        let mut marks = container_labels(options, request, shared, &user);
        marks.extend(python.map(|volume| (labels::BORROWS.into(), volume)));
        let mut body = ContainerCreateBody {
            image: image.id,
            entrypoint: Some(main_program(options, shared)),
            // Each exec sets the real user. The container's must be root, or no exec would get the
            // capability needed to chown the home directory.
            user: Some("0".into()),
            labels: Some(marks),
            exposed_ports: Some(ports),
            volumes: Some(unnamed.map(|(target, _)| target.clone()).collect()),
            // An image's health check would count as work, and keep the container up for ever.
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            stop_signal: Some("SIGTERM".into()),
            open_stdin: Some(!shared),
            stdin_once: Some(!shared),
            host_config: Some(host),
            ..Default::default()
        };
        let entrypoint = config.entrypoint.filter(|words| options.is_run && words.concat() != "");
        let has_entrypoint = entrypoint.is_some();
        if has_entrypoint {
            // It gets errand's command as its arguments, and is left to start as `docker run`
            // would.
            (body.entrypoint, body.cmd) = (entrypoint, Some(idle_program(options, shared)));
            (body.user, body.working_dir) = (Some(user.clone()), config.working_dir);
            (body.open_stdin, body.stdin_once, body.stop_signal) = (None, None, config.stop_signal);
            body.healthcheck = config.healthcheck.filter(|_| !shared).or(body.healthcheck);
            body.host_config.get_or_insert_default().init = Some(false);
        }
        let mut spec = Self {
            has_entrypoint,
            snapshot: None,
            name: String::new(),
            sandbox: request.sandbox.clone(),
            body,
            mounts: Mounts::of_the_owner(options),
            persistent: request.persistent,
            shared,
            user,
            named_home: named.filter(|home| home.starts_with('/')).map(String::from),
            wants_guest: request.resident && request.guest_path.is_none(),
            java_stores: if options.has_secrets { java_stores(java_home) } else { Vec::new() },
            covers: Vec::new(),
            image_path: of_image.get("PATH").unwrap_or(&DEFAULT_PATH).to_string(),
        };
        spec.lay_out(options, None, &[]);
        let suffix = if shared { spec.fingerprint(options) } else { random_hex(12) };
        spec.name = format!("errand-{}-{suffix}", spec.sandbox);
        if spec.needs_a_sweeper() {
            spec.body
                .labels
                .get_or_insert_default()
                .insert(labels::SWEPT.into(), spec.name.clone());
        }
        spec
    }

    /// Whether the container must end with its session, but has no first process of errand's to end
    /// it.
    pub fn needs_a_sweeper(&self) -> bool {
        self.has_entrypoint && !self.shared
    }

    /// Sets the mounts and the environment, given the home in the image's passwd and the
    /// directories in which the image has files.
    pub fn lay_out(&mut self, options: &Options, home: Option<&str>, filled: &[String]) {
        let mut env = options.run.env.clone();
        if options.mode == Mode::Hardened {
            let named_home = self.named_home.as_deref().unwrap_or(DEFAULT_HOME);
            let home = home.unwrap_or(named_home);
            let sandbox = self.persistent.then_some(&*self.sandbox);
            self.mounts = Mounts::hardened(options, &Layout { sandbox, named_home, home, filled });
            self.body.working_dir = Some(home.into());
            env.insert("HOME".into(), home.into());
            // With a read-only root, pip installs programs there.
            env.entry("PATH".into()).or_insert(format!("{}:{home}/.local/bin", self.image_path));
        }
        self.body.env = Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect());
        self.mounts.apply(options, self.body.host_config.get_or_insert_default());
    }

    /// A container of the same image, used only to access files. If errand dies before removing the
    /// container, the reaper finds it by its labels.
    pub fn never_started(&self, host: HostConfig) -> ContainerCreateBody {
        ContainerCreateBody {
            image: self.body.image.clone(),
            entrypoint: Some(vec!["/bin/sh".into()]),
            user: Some("0".into()),
            labels: Some(labels::of_sandbox(&self.sandbox)),
            host_config: Some(HostConfig { network_mode: Some("none".into()), ..host }),
            ..Default::default()
        }
    }

    /// A hash of the whole create request, including the image's id.
    fn fingerprint(&self, options: &Options) -> String {
        let mut body = self.body.clone();
        let host = body.host_config.get_or_insert_default();
        options.limits.for_naming(host);
        // A container that holds files may have been made by a release that ignored this setting.
        if !options.read_only_root {
            host.shm_size = options.run.host.shm_size;
        }
        let mut value = serde_json::json!(body);
        // The hash without this marker may name an older container that gave this user root's home.
        // With a read-only root that container holds no files, so a new one can replace it.
        if options.read_only_root && plain_user(&self.user).is_some() && self.named_home.is_none() {
            value["Home"] = "passwd".into();
        }
        // Sessions in one container share its egress, so a different allow list needs a different
        // container. One with a writable root is exempt, since changing it would lose its files.
        if let Some(egress) = options.egress.as_deref().filter(|_| options.read_only_root) {
            value["Egress"] = egress.into();
        }
        value.sort_all_objects();
        hex::encode(&Sha256::digest(value.to_string())[..6])
    }
}

fn host_config(options: &Options, shared: bool) -> HostConfig {
    let mut host = options.run.host.clone();
    if !options.is_run {
        // Package managers need to own files, and to drop to a user of their own.
        let kept = ["CHOWN", "DAC_OVERRIDE", "FOWNER"].into_iter();
        let kept = kept.chain(["SETUID", "SETGID"].into_iter().filter(|_| !options.host_user));
        host.cap_add.get_or_insert_default().extend(kept.map(String::from));
        host.cap_drop = Some(vec!["ALL".into()]);
        host.security_opt = Some(vec!["no-new-privileges".into()]);
    }
    host.readonly_rootfs = Some(options.read_only_root);
    host.shm_size = host.shm_size.or(options.shm_size);
    host.init = Some(true);
    host.auto_remove = Some(!shared);
    options.limits.apply(&mut host);
    host
}

fn main_program(options: &Options, shared: bool) -> Vec<String> {
    if shared {
        idle_program(options, shared)
    } else {
        ["/bin/sh", "-c", UNTIL_EOF].map(String::from).into()
    }
}

/// A main program that exits once a shared container is idle. It never exits in an unshared one.
fn idle_program(options: &Options, shared: bool) -> Vec<String> {
    // The script shows in `ps`, so it goes without its comments. The rest of it, and the name that
    // it runs under, are part of the container's fingerprint: a change would start a new container.
    let lines = include_str!("idle.sh").lines().map(str::trim);
    let script = lines.filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
    let lifetime =
        if shared { options.lifetime.as_secs_f64().ceil() as u64 } else { i32::MAX as u64 };
    let period = (lifetime / 4).clamp(1, MAX_IDLE_CHECK_SECONDS);
    ["/bin/sh", "-c", &script, "errand-keeper", &lifetime.to_string(), &period.to_string()]
        .map(String::from)
        .into()
}

fn container_labels(options: &Options, request: &OpenRequest, shared: bool, user: &str) -> Labels {
    let mut all = labels::of_sandbox(&request.sandbox);
    all.insert(
        labels::IMAGE.into(),
        request.snapshot.clone().unwrap_or_else(|| options.image_name()),
    );
    all.insert(labels::USER.into(), user.into());
    let flags = [
        (labels::PERSISTENT, request.persistent && options.mode == Mode::Hardened),
        (labels::SHARED, shared),
        (labels::WRITABLE_ROOT, !options.read_only_root),
    ];
    all.extend(flags.map(|(name, value)| (name.to_owned(), value.to_string())));
    if options.mode == Mode::Image {
        all.insert(labels::MODE.into(), "image".into());
    }
    if let Some(platform) = options.platform.as_ref().filter(|it| it.is_configured) {
        all.insert(labels::PLATFORM.into(), platform.name.clone());
    }
    all
}

#[cfg(test)]
mod tests {
    use errand_core::Settings;

    use super::*;

    /// A container with a writable root holds files, and errand can find it again only by its name.
    #[test]
    fn a_released_container_keeps_its_name() {
        let mut settings = Settings::default();
        settings.set("terminal.docker_read_only_root", false, "test");
        settings.set("terminal.docker_shm_size", "1g", "test");
        let (options, request) = (Options::new(&settings), OpenRequest::new(&settings));
        let image = ImageInspect { id: Some("sha256:1".into()), ..Default::default() };
        let spec = Spec::new(&options.unwrap(), &request.unwrap(), image, None);
        assert_eq!(spec.body.host_config.unwrap().readonly_rootfs, Some(false));
        assert_eq!(spec.name, "errand-default-a6c42f632cb3");
    }
}
