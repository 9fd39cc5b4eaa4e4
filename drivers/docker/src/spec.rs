//! The container that a set of options asks for, and its name.

use std::collections::BTreeMap;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, ImageInspect, Mount, MountType,
};
use errand_core::internal::DEFAULT_PATH;
use errand_core::{OpenRequest, random_hex};
use sha2::{Digest, Sha256};

use crate::labels::{self, Labels};
use crate::options::{Options, WORKSPACE};
use crate::volumes;

const DEFAULT_HOME: &str = "/root";

const MAX_IDLE_CHECK_SECONDS: u64 = 11;

/// The main program of an unshared container. It exits when errand closes its stdin.
const UNTIL_EOF: &str = "while read -r _; do :; done";

#[derive(Clone)]
pub struct Spec {
    pub name: String,
    pub sandbox: String,
    pub body: ContainerCreateBody,
    /// Whether the container outlives its session, for others to find by name.
    pub shared: bool,
    /// The named volumes of errand's that it mounts.
    pub volumes: Vec<String>,
    /// The mount points of errand's that the container's user should own.
    pub own_dirs: Vec<String>,
}

impl Spec {
    pub fn new(options: &Options, request: &OpenRequest, image: ImageInspect) -> Self {
        let shared = request.persistent && options.reuse;
        let config = image.config.unwrap_or_default();
        let (env, home) = environment(options, config.env);
        let mut marks = container_labels(options, request, shared);
        let user = options.run.user.clone().or(config.user);
        marks.insert(labels::USER.into(), user.unwrap_or_default());
        let host = host_config(options, shared);
        let mut ports: Vec<_> =
            host.port_bindings.iter().flatten().map(|(p, _)| p.clone()).collect();
        ports.sort();
        let unnamed = options.run.mounts.iter().filter(|(_, bind)| bind.is_none());
        let body = ContainerCreateBody {
            image: image.id,
            entrypoint: Some(main_program(options, shared)),
            env: Some(env),
            // Each exec sets the real user. The container's must be root, or no exec would get the
            // capability needed to chown the home directory.
            user: Some("0".into()),
            working_dir: Some(home.clone()),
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
            ..Default::default()
        };
        let mut spec = Self {
            name: String::new(),
            sandbox: request.sandbox.clone(),
            body,
            shared,
            volumes: Vec::new(),
            own_dirs: Vec::new(),
        };
        spec.body.host_config = Some(spec.with_mounts(host, options, request.persistent, &home));
        let suffix = if shared { fingerprint(spec.body.clone(), options) } else { random_hex(12) };
        spec.name = format!("errand-{}-{suffix}", spec.sandbox);
        spec
    }

    /// Adds the writable places, except where the owner mounts something else.
    fn with_mounts(
        &mut self,
        mut host: HostConfig,
        options: &Options,
        persistent: bool,
        home: &str,
    ) -> HostConfig {
        let mount = |typ, source: &str, target: &str| Mount {
            typ: Some(typ),
            source: Some(source.into()),
            target: Some(target.into()),
            ..Default::default()
        };
        let mut mounts = Vec::new();
        let mut taken: Vec<&str> = options.run.mounts.keys().map(String::as_str).collect();
        if let Some(dir) = &options.workspace {
            mounts.push(mount(MountType::BIND, dir, WORKSPACE));
            taken.push(WORKSPACE);
        }
        let mut tmpfs = vec![
            ("/tmp", "exec,mode=1777,size=512m"),
            ("/var/tmp", "noexec,mode=1777,size=256m"),
            ("/run", "noexec,size=64m"),
        ];
        for (target, role, flags) in
            [(WORKSPACE, "workspace", "exec,size=10g"), (home, "home", "exec,size=1g")]
        {
            if taken.contains(&target) || tmpfs.iter().any(|(other, _)| *other == target) {
                continue;
            }
            self.own_dirs.push(target.into());
            if persistent {
                let name = volumes::name(&self.sandbox, role);
                mounts.push(mount(MountType::VOLUME, &name, target));
                self.volumes.push(name);
                taken.push(target);
            } else {
                tmpfs.push((target, flags));
            }
        }
        if !persistent {
            tmpfs.push(("/home", "exec,size=1g"));
        }
        let free = tmpfs.into_iter().filter(|(target, _)| !taken.contains(target));
        host.tmpfs =
            Some(free.map(|(at, flags)| (at.into(), format!("rw,nosuid,nodev,{flags}"))).collect());
        host.binds = Some(options.run.mounts.values().flatten().cloned().collect());
        host.mounts = Some(mounts);
        host
    }
}

fn host_config(options: &Options, shared: bool) -> HostConfig {
    let mut host = options.run.host.clone();
    // Package managers need to own files, and to drop to a user of their own.
    let kept = ["CHOWN", "DAC_OVERRIDE", "FOWNER"].into_iter();
    let kept = kept.chain(["SETUID", "SETGID"].into_iter().filter(|_| !options.host_user));
    host.cap_add.get_or_insert_default().extend(kept.map(String::from));
    host.cap_drop = Some(vec!["ALL".into()]);
    host.security_opt = Some(vec!["no-new-privileges".into()]);
    host.readonly_rootfs = Some(options.read_only_root);
    host.init = Some(true);
    host.auto_remove = Some(!shared);
    options.limits.apply(&mut host);
    host
}

/// The variables to add to the image's, and the home directory.
fn environment(options: &Options, of_image: Option<Vec<String>>) -> (Vec<String>, String) {
    let of_image: BTreeMap<_, _> =
        of_image.iter().flatten().filter_map(|v| v.split_once('=')).collect();
    let mut env = options.run.env.clone();
    let named = env.get("HOME").map(String::as_str).or(of_image.get("HOME").copied());
    let usable = named.map(|home| home.trim_end_matches('/')).filter(|home| home.starts_with('/'));
    let home = usable.unwrap_or(DEFAULT_HOME).to_owned();
    env.insert("HOME".into(), home.clone());
    // With a read-only root, pip installs programs there.
    let path = of_image.get("PATH").unwrap_or(&DEFAULT_PATH);
    env.entry("PATH".into()).or_insert_with(|| format!("{path}:{home}/.local/bin"));
    (env.iter().map(|(name, value)| format!("{name}={value}")).collect(), home)
}

fn main_program(options: &Options, shared: bool) -> Vec<String> {
    if !shared {
        return ["/bin/sh", "-c", UNTIL_EOF].map(String::from).into();
    }
    // The script shows in `ps`, so it goes without its comments. The rest of it, and the name that
    // it runs under, are part of the container's fingerprint: a change would start a new container.
    let lines = include_str!("idle.sh").lines().map(str::trim);
    let script = lines.filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
    let lifetime = options.lifetime.as_secs_f64().ceil() as u64;
    let period = (lifetime / 4).clamp(1, MAX_IDLE_CHECK_SECONDS);
    ["/bin/sh", "-c", &script, "errand-keeper", &lifetime.to_string(), &period.to_string()]
        .map(String::from)
        .into()
}

fn container_labels(options: &Options, request: &OpenRequest, shared: bool) -> Labels {
    let mut all = labels::of_sandbox(&request.sandbox);
    all.insert(labels::IMAGE.into(), options.image.as_str().into());
    let flags = [
        (labels::PERSISTENT, request.persistent),
        (labels::SHARED, shared),
        (labels::WRITABLE_ROOT, !options.read_only_root),
    ];
    all.extend(flags.map(|(name, value)| (name.to_owned(), value.to_string())));
    all
}

/// A hash of the whole create request, including the image's id.
fn fingerprint(mut body: ContainerCreateBody, options: &Options) -> String {
    options.limits.for_naming(body.host_config.get_or_insert_default());
    let mut value = serde_json::json!(body);
    value.sort_all_objects();
    hex::encode(&Sha256::digest(value.to_string())[..6])
}

#[cfg(test)]
mod tests {
    use errand_core::Settings;

    use super::*;

    /// A writable root holds files, and only the container's name leads back to them.
    #[test]
    fn a_released_container_keeps_its_name() {
        let mut settings = Settings::default();
        settings.set("terminal.docker_read_only_root", false, "test");
        let (options, request) = (Options::new(&settings), OpenRequest::new(&settings));
        let image = ImageInspect { id: Some("sha256:1".into()), ..Default::default() };
        let spec = Spec::new(&options.unwrap(), &request.unwrap(), image);
        assert_eq!(spec.body.host_config.unwrap().readonly_rootfs, Some(false));
        assert_eq!(spec.name, "errand-default-a6c42f632cb3");
    }
}
