//! The limits on the sandbox's memory, processes and CPU.

use std::fs;
use std::path::{Path, PathBuf};

use errand_core::keys::{CPU, MEMORY};
use errand_core::{Key, Result, Settings, random_hex};
use rustix::fs::{Access, access};

use crate::options::PIDS;

const TOP: &str = "/sys/fs/cgroup";
/// The period of a CPU quota, in microseconds.
const PERIOD: u64 = 100_000;

/// One limit that the settings ask for.
#[derive(Clone, Copy)]
pub struct Limit {
    pub key: &'static Key,
    controller: &'static str,
    /// Bytes, processes, or microseconds in each period.
    pub amount: u64,
}

/// Reads the limits from the settings. The CPU limit applies only if it is set explicitly: its
/// default of one core is meant for containers, and would cripple a build.
pub fn limits(settings: &Settings) -> Result<Vec<Limit>> {
    let mut limits = Vec::new();
    let all =
        [(&MEMORY, "memory", 16.0, 1 << 20), (&PIDS, "pids", 16.0, 1), (&CPU, "cpu", 0.01, PERIOD)];
    for (key, controller, least, unit) in all {
        let value: f64 = settings.get(key)?;
        if value != 0.0 && !(least..1e9).contains(&value) {
            return Err(
                settings.invalid(key, format!("give 0 for no limit, or {least} to 999999999"))
            );
        } else if value != 0.0 && (controller != "cpu" || settings.is_set(key)) {
            limits.push(Limit { key, controller, amount: (value * unit as f64) as u64 });
        }
    }
    Ok(limits)
}

/// Fails if the owner has set a limit that is not among those `applied`.
pub fn check(limits: &[Limit], applied: &[&str], settings: &Settings) -> Result<()> {
    let why = "this user may have no cgroup with that controller here: run errand under \
        `systemd-run --user --scope`, or set this to 0";
    let missing =
        limits.iter().find(|it| settings.is_set(it.key) && !applied.contains(&it.key.name));
    missing.map_or(Ok(()), |limit| Err(settings.invalid(limit.key, why)))
}

/// Returns a warning that names the limits which cannot be applied for this user.
pub fn caveat(limits: &[Limit]) -> Option<String> {
    let groups = Groups::new(limits);
    groups.remove();
    let missing =
        Vec::from_iter(limits.iter().map(|it| it.key.name).filter(|it| !groups.plans(it)));
    (!missing.is_empty()).then(|| {
        format!(
            "{} cannot be applied, since this user may have no cgroup here",
            missing.join(" and ")
        )
    })
}

/// errand's own group for a controller, and whether it is of version 2.
fn own_group(controller: &str) -> Option<(PathBuf, bool)> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let lines =
        Vec::from_iter(groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')));
    let (names, path) = lines
        .iter()
        .find(|it| it.0.split(',').any(|it| it == controller))
        .or_else(|| lines.iter().find(|it| it.0.is_empty()))?;
    let top = Path::new(TOP).join(names);
    // A container may have its own group mounted at the top.
    let own = Some(top.join(path.trim_start_matches('/'))).filter(|it| it.exists()).unwrap_or(top);
    Some((own.components().collect(), names.is_empty()))
}

/// The lowest number that a group, or one above it, has in a file.
fn lowest(group: &Path, file: &str) -> Option<u64> {
    let groups = group.ancestors().take_while(|it| it.starts_with(TOP));
    groups.filter_map(|it| fs::read_to_string(it.join(file)).ok()?.trim().parse().ok()).min()
}

fn lists(file: &Path, controller: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|it| it == controller))
}

/// The most memory that the sandbox can have, in bytes, given errand's own limit and the machine.
pub fn most_memory(limits: &[Limit]) -> u64 {
    let own = own_group("memory").and_then(|(group, is_v2)| {
        lowest(&group, if is_v2 { "memory.max" } else { "memory.limit_in_bytes" })
    });
    let asked = limits.iter().find(|it| it.controller == "memory").map(|it| it.amount);
    own.into_iter().chain(asked).fold(crate::kernel::memory(), u64::min)
}

/// How a sandbox gets its limits.
#[derive(Default)]
pub struct Groups {
    name: String,
    /// The files to which the wrapper writes, to enter each group. It removes their directories.
    pub entries: Vec<PathBuf>,
    /// The options of `systemd-run`, if that is to make the group.
    pub properties: Vec<String>,
    planned: Vec<Limit>,
}

impl Groups {
    /// Makes the groups that this user may have.
    pub fn new(limits: &[Limit]) -> Self {
        let mut groups = Self { name: format!("errand-{}", random_hex(12)), ..Self::default() };
        let places = limits.iter().filter_map(|limit| Some((*limit, own_group(limit.controller)?)));
        let (of_v2, of_v1): (Vec<_>, Vec<_>) = places.partition(|it| it.1.1);
        for (limit, (own, _)) in of_v1 {
            let group = own.join(&groups.name);
            // Writing to `tasks` moves one thread, which spares the kernel a wait of many
            // milliseconds.
            groups.fill(
                &group,
                "tasks",
                limit,
                &match limit.controller {
                    "memory" => [
                        ("memory.limit_in_bytes", limit.amount),
                        ("memory.memsw.limit_in_bytes", limit.amount),
                    ]
                    .to_vec(),
                    "pids" => [("pids.max", limit.amount)].to_vec(),
                    _ => [("cpu.cfs_quota_us", limit.amount)].to_vec(),
                },
            );
        }
        if let Some((_, (own, _))) = of_v2.first() {
            groups.add_version_2(own, &Vec::from_iter(of_v2.iter().map(|it| it.0)));
        }
        groups
    }

    /// Applies limits with cgroup v2, where a group that has processes cannot limit its children.
    /// The sandbox's group is therefore a sibling of errand's, and copies that group's limits.
    fn add_version_2(&mut self, own: &Path, limits: &[Limit]) {
        let may_write = |path: &Path| access(path, Access::WRITE_OK).is_ok();
        let mut above = own.ancestors().take(2).filter(|it| it.starts_with(TOP));
        let parent = above.find(|it| {
            lists(&it.join("cgroup.subtree_control"), "memory")
                && may_write(it)
                && may_write(&it.join("cgroup.procs"))
        });
        // An SSH login is in a cgroup that root owns, so the user's systemd must create the group.
        let user = rustix::process::getuid().as_raw();
        let slice = Path::new(TOP).join(format!("user.slice/user-{user}.slice"));
        let offered = slice.join(format!("user@{user}.service/cgroup.controllers"));
        for limit in limits {
            let amount = lowest(own, &format!("{}.max", limit.controller))
                .map_or(limit.amount, |own| own.min(limit.amount));
            let (files, properties) = match limit.controller {
                "memory" => (
                    vec![("memory.max", amount), ("memory.swap.max", 0)],
                    format!("MemoryMax={amount} MemorySwapMax=0"),
                ),
                "pids" => (vec![("pids.max", amount)], format!("TasksMax={amount}")),
                _ => (vec![("cpu.max", amount)], format!("CPUQuota={}%", amount * 100 / PERIOD)),
            };
            if let Some(parent) = parent {
                let lacks = |it: &&Path| {
                    it.starts_with(TOP)
                        && !lists(&it.join("cgroup.subtree_control"), limit.controller)
                };
                for group in Vec::from_iter(parent.ancestors().take_while(lacks)).iter().rev() {
                    let _ = fs::write(
                        group.join("cgroup.subtree_control"),
                        format!("+{}", limit.controller),
                    );
                }
                self.fill(&parent.join(&self.name), "cgroup.procs", *limit, &files);
            } else if own.starts_with(&slice) && lists(&offered, limit.controller) {
                self.properties.extend(properties.split(' ').map(|it| format!("--property={it}")));
                self.planned.push(*limit);
            }
        }
        if !self.properties.is_empty() {
            // systemd ends a whole group once the kernel has killed one process, unless it is
            // delegated.
            self.properties
                .extend(["--property=Delegate=yes".into(), format!("--unit={}", self.name)]);
        }
    }

    /// Creates a group and writes its limit. The first of `files` is the limit itself. Any other is
    /// for swap, which not every kernel accounts for, so it may fail.
    fn fill(&mut self, group: &Path, entry: &str, limit: Limit, files: &[(&str, u64)]) {
        if fs::create_dir(group).is_ok() {
            self.entries.push(group.join(entry));
        }
        let written = Vec::from_iter(
            files.iter().map(|(file, amount)| fs::write(group.join(file), amount.to_string())),
        );
        self.planned.extend(written[0].is_ok().then_some(limit));
    }

    fn plans(&self, key: &str) -> bool {
        self.planned.iter().any(|it| it.key.name == key)
    }

    /// The limits that hold for this process of the sandbox.
    pub fn applied(&self, pid: i32) -> Vec<&'static str> {
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let is_in = |limit: &&Limit| {
            let own = groups.lines().filter(|line| line.contains(&self.name));
            own.into_iter().any(|line| {
                line.starts_with("0::") || line.split([':', ',']).any(|it| it == limit.controller)
            })
        };
        self.planned.iter().filter(is_in).map(|it| it.key.name).collect()
    }

    /// Removes the groups of a sandbox that never started.
    pub fn remove(&self) {
        self.entries
            .iter()
            .filter_map(|it| it.parent())
            .for_each(|group| _ = fs::remove_dir(group));
    }
}
