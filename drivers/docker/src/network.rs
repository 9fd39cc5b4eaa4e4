//! What a container with `egress` needs, so that its programs find errand's DNS and certificate.

use std::path::Path;

use bollard::models::{HostConfig, SystemInfo};
use errand_core::{Guest, Result};

use crate::engine::Engine;
use crate::guest;
use crate::options::{Options, WORKSPACE};
use crate::spec::Spec;

/// Whether a container needs what [`set_resolver`] gives, and was made without it.
pub fn is_unprepared(host: &HostConfig, options: &Options) -> bool {
    let names_the_resolver = |it: &Vec<String>| {
        it.iter().any(|it| it == "127.0.0.1" || it.contains(":/etc/resolv.conf"))
    };
    options.egress.is_some() && !host.dns.iter().chain(&host.binds).any(names_the_resolver)
}

/// Points the container's resolver at its loopback, and lets any user listen on low ports there.
pub async fn set_resolver(
    guest: Option<&Guest>,
    engine: &Engine,
    spec: &mut Spec,
    info: &SystemInfo,
) -> Result<()> {
    let host = spec.body.host_config.get_or_insert_default();
    host.sysctls = Some([("net.ipv4.ip_unprivileged_port_start".into(), "0".into())].into());
    if guest::is_docker(info) {
        (host.dns, host.dns_search) = (Some(vec!["127.0.0.1".into()]), Some(vec![".".into()]));
    } else if let Some(guest) = guest {
        // With no network, Podman ignores those options. It also copies its host's /etc/hosts. The
        // engine may be on another machine, so the files come from a volume.
        let volume = engine.api.inspect_volume(&guest::volume(guest)).await;
        let dir = volume.map_err(|why| engine.failure("find the guest", &why))?.mountpoint;
        let binds = host.binds.get_or_insert_default();
        for (name, _) in guest::RESOLVER_FILES {
            if binds.iter().all(|bind| bind.split(':').nth(1) != Some(&format!("/etc/{name}"))) {
                binds.push(format!("{dir}/{name}:/etc/{name}:ro"));
            }
        }
    }
    Ok(())
}

/// Lets the container's user change the trust stores that the image has.
pub fn open_java_stores(spec: &mut Spec, options: &Options, stores: &[String]) {
    let is_the_owners = |store: &String| {
        let targets = options.run.mounts.keys().map(String::as_str);
        let mut targets = targets.chain(options.workspace.as_ref().map(|_| WORKSPACE));
        targets.any(|target| Path::new(store).starts_with(target))
    };
    for store in stores.iter().filter(|store| !is_the_owners(store)) {
        if let Some((dir, _)) = store.rsplit_once('/').filter(|_| options.read_only_root) {
            spec.mounts.make_writable(options, dir);
        }
        spec.mounts.own_dirs.push(store.clone());
    }
    spec.mounts.apply(options, spec.body.host_config.get_or_insert_default());
}
