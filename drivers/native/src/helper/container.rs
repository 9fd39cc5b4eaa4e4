//! The helper's programs that act on a whole container.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use errand_contract::Usage;
use rustix::process::{Pid, Signal, kill_process};

use super::usage::{misuse, parse};
use crate::layers;
use crate::lineage::{lineage, processes};

/// The inode number of Linux's initial PID namespace.
const MACHINES_NAMESPACE: u64 = 0xEFFF_FFFC;
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How many checks in a row must find an entrypoint's processes asleep.
const QUIET_LOOKS: u32 = 6;
/// How many times new processes are looked for, while the others are being stopped.
const MAX_ROUNDS: usize = 100;

fn read(pid: i32, file: &str) -> io::Result<String> {
    fs::read(format!("/proc/{pid}/{file}")).map(|it| String::from_utf8_lossy(&it).into())
}

/// Lists the processes that are not errand's own, each with its state letter from `/proc`.
fn others() -> impl Iterator<Item = (i32, char)> {
    let own = std::process::id() as i32;
    processes().filter(move |pid| *pid != own).filter_map(|pid| {
        let stat = read(pid, "stat").ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        rest.chars().next().filter(|_| !name.starts_with("errand-")).map(|state| (pid, state))
    })
}

/// `pause NAMESPACE`: stops the container's processes until stdin ends, so that its files can be
/// copied in a consistent state. `NAMESPACE` is errand's own PID namespace. This refuses to run in
/// that one or in the machine's.
///
/// Once the processes are stopped, it prints `quiet`. It prints `mapped` instead if a process may
/// write to a file through a shared memory map.
pub(super) fn pause(arguments: &[OsString]) -> io::Result<()> {
    let [errands] = arguments else { return Err(misuse()) };
    if [parse(errands)?, MACHINES_NAMESPACE].contains(&fs::metadata("/proc/self/ns/pid")?.ino()) {
        return Err(io::Error::other("the sandbox shares its processes with the host"));
    }
    // A name that starts with `errand-` keeps another snapshot's `pause` from stopping this
    // process.
    let _ = rustix::thread::set_name(c"errand-pause");
    let signal =
        |pid, signal| Pid::from_raw(pid).is_some_and(|it| kill_process(it, signal).is_ok());
    let (mut seen, mut stopped) = (BTreeSet::new(), Vec::new());
    for _ in 0..MAX_ROUNDS {
        let mut new = Vec::from_iter(others().filter(|(pid, _)| seen.insert(*pid)));
        if new.is_empty() {
            break;
        }
        // Stop parents first and resume them last, so that a shell does not see its job stop.
        new.sort_by_cached_key(|(pid, _)| lineage(*pid).count());
        new.retain(|(pid, state)| !"Tt".contains(*state) && signal(*pid, Signal::STOP));
        stopped.extend(new.into_iter().map(|it| it.0));
    }
    let has_a_map = |pid: &i32| match read(*pid, "maps") {
        Ok(maps) => maps.contains(" rw-s ") || maps.contains(" rwxs "),
        Err(why) => why.kind() == io::ErrorKind::PermissionDenied,
    };
    let word = if seen.iter().any(has_a_map) { "mapped" } else { "quiet" };
    let waited = writeln!(io::stdout(), "{word}").and_then(|()| io::stdin().read(&mut [0]));
    stopped.into_iter().rev().for_each(|pid| _ = signal(pid, Signal::CONT));
    waited.map(drop)
}

/// `usage`: prints what the container's processes use, as JSON.
pub(super) fn usage() -> io::Result<()> {
    const SAMPLE: Duration = Duration::from_millis(100);
    // For each process, the ticks that it has run and the pages that it holds.
    let sample = || -> BTreeMap<i32, (u64, u64)> {
        let of = |pid| {
            let stat = read(pid, "stat").ok()?;
            let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
            let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
            Some((pid, (number(11)? + number(12)?, number(21)?)))
        };
        processes().filter_map(of).collect()
    };
    let (before, began) = (sample(), Instant::now());
    thread::sleep(SAMPLE);
    let (after, disk) = (sample(), rustix::fs::statvfs("/")?);
    let ticks =
        after.iter().map(|(pid, it)| it.0.saturating_sub(before.get(pid).map_or(0, |it| it.0)));
    let seconds = ticks.sum::<u64>() as f64 / rustix::param::clock_ticks_per_second() as f64;
    let usage = Usage {
        cores: seconds / began.elapsed().as_secs_f64(),
        memory: after.values().map(|it| it.1).sum::<u64>() * rustix::param::page_size() as u64,
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
        disk_total: disk.f_blocks * disk.f_frsize,
    };
    writeln!(io::stdout(), "{}", serde_json::to_string(&usage)?)
}

/// `settle MILLISECONDS`: waits until the entrypoint has started errand's command, and the services
/// that it started are asleep, as they are once they listen. It gives up after `MILLISECONDS`.
pub(super) fn settle(arguments: &[OsString]) -> io::Result<()> {
    let [most] = arguments else { return Err(misuse()) };
    let deadline = Instant::now() + Duration::from_millis(parse(most)?);
    // The command is `sh -c SCRIPT errand-NAME …`. The entrypoint's command line has the same
    // words, but at later positions.
    let is_the_command = |pid| {
        let line = read(pid, "cmdline").unwrap_or_default();
        let words = Vec::from_iter(line.split('\0').take(4));
        matches!(words[..], [_, "-c", _, "errand-keeper" | "errand-init"])
    };
    while !processes().any(is_the_command) && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
    }
    let mut quiet = 0;
    while quiet < QUIET_LOOKS && Instant::now() < deadline {
        quiet = if others().any(|(_, state)| "RD".contains(state)) { 0 } else { quiet + 1 };
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// `pack PREFIX DIRECTORY...`: prints an archive that has the directories under `PREFIX`.
pub(super) fn pack(arguments: &[OsString]) -> io::Result<()> {
    let (prefix, directories) = arguments.split_first().ok_or_else(misuse)?;
    let output = fs::File::from(rustix::io::dup(io::stdout())?);
    let directories = Vec::from_iter(directories.iter().map(Path::new));
    layers::pack(BufWriter::with_capacity(256 << 10, output), prefix.as_ref(), &directories)
}

/// `refill PREFIX DIRECTORY...`: replaces each directory's contents with those of the same path
/// under `PREFIX`.
pub(super) fn refill(arguments: &[OsString]) -> io::Result<()> {
    let (prefix, directories) = arguments.split_first().ok_or_else(misuse)?;
    for directory in directories.iter().map(Path::new) {
        layers::empty(directory)?;
        let twin = Path::new(prefix).join(directory.strip_prefix("/").unwrap_or(directory));
        layers::copy(&twin, directory)?;
    }
    Ok(())
}
