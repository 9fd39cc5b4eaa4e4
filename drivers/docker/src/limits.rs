//! Resource limits, and what happens when the engine cannot apply one.

use bollard::models::{
    HostConfig, SystemInfo, SystemInfoCgroupDriverEnum as CgroupDriver,
    SystemInfoCgroupVersionEnum as CgroupVersion,
};
use errand_core::keys::{CPU, DISK, MEMORY};
use errand_core::{Error, Key, Result, Settings};

use crate::keys::PIDS;

const MEGABYTE: i64 = 1 << 20;

/// The value that a container's fingerprint uses for the default process limit, as in format 1.
const NAMING_PIDS: i64 = 256;

/// The memory that files in a tmpfs must leave to processes, besides a sixteenth of the limit.
const RESERVE_MB: i64 = 48;

pub struct Limits {
    cores: f64,
    memory_mb: i64,
    disk_mb: i64,
    pids: i64,
    disk_was_set: bool,
    pids_was_set: bool,
    /// For each limit that the owner set, the error to give if it cannot be applied.
    demanded: Vec<(&'static str, Error)>,
}

impl Limits {
    pub fn new(settings: &Settings) -> Result<Self> {
        let at_least = |key: &Key, least: f64| match settings.get::<f64>(key)? {
            value if value == 0.0 || (least..1e9).contains(&value) => Ok(value),
            _ => {
                Err(settings.invalid(key, format!("give 0 for no limit, or {least} to 999999999")))
            }
        };
        let why = "the engine cannot apply this limit, since it lacks the cgroup controller: \
            enable that, or set this to 0";
        let set = [&CPU, &MEMORY, &PIDS].into_iter().filter(|key| settings.is_set(key));
        Ok(Self {
            cores: at_least(&CPU, 0.01)?,
            memory_mb: at_least(&MEMORY, 16.0)? as i64,
            disk_mb: at_least(&DISK, 1.0)? as i64,
            pids: at_least(&PIDS, 16.0)? as i64,
            disk_was_set: settings.is_set(&DISK),
            pids_was_set: settings.is_set(&PIDS),
            demanded: set.map(|key| (key.name, settings.invalid(key, why))).collect(),
        })
    }

    /// Asks for every limit.
    pub fn apply(&self, host: &mut HostConfig) {
        let limit = |value: i64| (value > 0).then_some(value);
        host.nano_cpus = limit((self.cores * 1e9) as i64);
        host.memory = limit(self.memory_mb * MEGABYTE);
        host.memory_swap = host.memory;
        host.pids_limit = limit(self.pids);
        // A quota limits the container's writable layer, which a read-only root does not use.
        if self.disk_mb > 0 && host.readonly_rootfs != Some(true) {
            host.storage_opt = Some([("size".into(), format!("{}M", self.disk_mb))].into());
        }
    }

    /// Changes `host` to the form from which the container's name is derived.
    pub fn for_naming(&self, host: &mut HostConfig) {
        if !self.pids_was_set {
            host.pids_limit = Some(NAMING_PIDS);
        }
    }

    /// Notices about the limits that were not applied. Fails if the user set one explicitly.
    pub fn notices(&self, unapplied: &[&str], has_quota: bool) -> Result<Vec<String>> {
        if let Some((_, error)) = self.demanded.iter().find(|(name, _)| unapplied.contains(name)) {
            return Err(error.clone());
        }
        let notice =
            |name| format!("{name} is not applied: the engine lacks the cgroup controller");
        let mut notices: Vec<String> = unapplied.iter().map(notice).collect();
        if self.disk_was_set && self.disk_mb > 0 && !has_quota {
            notices.push(format!(
                "{} is not applied: Docker limits only a writable root, on storage with quotas",
                DISK.name
            ));
        }
        Ok(notices)
    }
}

/// Returns the engine's description with the CPU and swap limits marked as supported, if the engine
/// may be wrong to deny them. Podman looks for both only where cgroup v1 has them.
pub fn assume_limits_supported(engine: &SystemInfo) -> Option<SystemInfo> {
    let denies = [engine.cpu_cfs_quota, engine.swap_limit].contains(&Some(false));
    let has_v2 = engine.cgroup_version == Some(CgroupVersion::_2)
        && engine.cgroup_driver != Some(CgroupDriver::NONE);
    (denies && has_v2).then(|| SystemInfo {
        cpu_cfs_quota: Some(true),
        swap_limit: Some(true),
        ..engine.clone()
    })
}

/// Takes out the limits that the engine says it cannot apply, and names their settings.
pub fn fit(host: &mut HostConfig, engine: &SystemInfo) -> Vec<&'static str> {
    // The engine refuses a limit above its core count, so lower the limit to that count.
    if let (Some(asked), Some(cores @ 1..)) = (&mut host.nano_cpus, engine.ncpu) {
        *asked = cores.saturating_mul(1_000_000_000).min(*asked);
    }
    if engine.swap_limit == Some(false) || engine.memory_limit == Some(false) {
        host.memory_swap = None;
    }
    // The containerd image store accepts a quota, and applies none.
    if engine
        .driver_status
        .iter()
        .flatten()
        .flatten()
        .any(|it| it.contains("containerd.snapshotter"))
    {
        host.storage_opt = None;
    }
    let limits = [
        (CPU.name, &mut host.nano_cpus, engine.cpu_cfs_quota),
        (MEMORY.name, &mut host.memory, engine.memory_limit),
        (PIDS.name, &mut host.pids_limit, engine.pids_limit),
    ];
    let refused = limits.into_iter().filter(|(_, _, supported)| *supported == Some(false));
    let unapplied = refused.filter_map(|(name, limit, _)| limit.take().map(|_| name)).collect();
    if let Some(memory) = host.memory {
        host.tmpfs.iter_mut().flatten().for_each(|(_, flags)| fit_tmpfs(flags, memory / MEGABYTE));
    }
    unapplied
}

/// Shrinks a tmpfs to fit the memory limit. Its files count as memory, and if they used all of it,
/// the kernel would kill the container.
fn fit_tmpfs(flags: &mut String, memory_mb: i64) {
    let most = (memory_mb - RESERVE_MB - memory_mb / 16).max(memory_mb / 4);
    let Some((others, size)) = flags.rsplit_once("size=") else { return };
    let unit = if size.ends_with('g') { 1024 } else { 1 };
    if size.trim_end_matches(['m', 'g']).parse().is_ok_and(|size: i64| size * unit > most) {
        *flags = format!("{others}size={most}m");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_an_engine_without_a_memory_controller(settings: &Settings) -> Result<Vec<String>> {
        let limits = Limits::new(settings)?;
        let mut host = HostConfig::default();
        limits.apply(&mut host);
        let unapplied =
            fit(&mut host, &SystemInfo { memory_limit: Some(false), ..Default::default() });
        assert_eq!((host.memory, host.memory_swap, host.pids_limit), (None, None, Some(2048)));
        limits.notices(&unapplied, false)
    }

    #[test]
    fn a_default_limit_that_cannot_be_applied_is_a_notice_and_a_chosen_one_an_error() {
        let mut settings = Settings::default();
        let notices = on_an_engine_without_a_memory_controller(&settings).unwrap();
        assert!(matches!(&notices[..], [only] if only.contains("container_memory")));

        settings.set(MEMORY.name, 512, "config.yaml:3");
        let error = on_an_engine_without_a_memory_controller(&settings).unwrap_err().to_string();
        assert!(error.starts_with("config.yaml:3: terminal.container_memory"), "{error}");

        settings.set(MEMORY.name, 0, "config.yaml:3");
        assert!(on_an_engine_without_a_memory_controller(&settings).unwrap().is_empty());
    }
}
