//! Distinguishes failures that the sandbox caused from other failures. It reads no file, so that a
//! hint reveals nothing about the host's files.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use errand_core::Refusal;

use crate::layout::{Layout, Mount};
use crate::options::Options;

pub const READ_ONLY: &str = "The sandbox can change only its private $HOME and /tmp, and the project less \
    the files that the user's programs run by themselves: hooks, and the settings of editors and agents. \
    The user can add a path to terminal.confined_writable.";
pub const PROTECTED: &str = "The user can allow a path in terminal.confined_writable.";
pub const FULL: &str = "/dev/shm can hold half of the memory that terminal.container_memory and the machine \
    allow, and all else is on the machine's disk. Remove some files.";
pub const OFFLINE: &str = "The sandbox has no network. The user can list hosts in egress.allow.";
const LENT: &str = "In a copy of the project, a cache such as node_modules or target is a mount, so it \
    can be emptied, but not removed or renamed: delete what it holds instead.";
const DEVICE: &str = "The sandbox has no devices, such as GPUs, but those that the user lists in \
    terminal.confined_devices.";
pub const FILTERED: &str = "The sandbox refuses some system calls, such as those for mounts, perf, io_uring and \
    32-bit programs. No setting lifts that: run a tool that has a sandbox of its own without that one.";
const SNAP: &str =
    "A snap's launcher cannot run in the sandbox. Run the program from /snap/NAME/current.";
const UNSIGNED: &str = "The sandbox does not have the user's signing key. Commit with --no-gpg-sign, or the \
    user can list the key in terminal.confined_readable.";
const NO_ROOT: &str =
    "The sandbox has one user, and cannot install system packages. Ask the user to.";

/// Error messages that point to the sandbox's other restrictions, each with its hint.
const SIGNS: &[(&str, &str)] = &[
    ("Device or resource busy", READ_ONLY),
    ("Read-only file system", READ_ONLY),
    ("EROFS", READ_ONLY),
    ("EBUSY", READ_ONLY),
    ("NVIDIA driver", DEVICE),
    ("No CUDA GPUs", DEVICE),
    ("no CUDA-capable device", DEVICE),
    ("Bad system call", FILTERED),
    ("bwrap: ", FILTERED),
    ("Access to performance monitoring", FILTERED),
    ("snap-confine", SNAP),
    ("snapd.socket", SNAP),
    ("failed to sign the data", UNSIGNED),
    ("Couldn't load public key", UNSIGNED),
    ("\"no new privileges\" flag", NO_ROOT),
];
const ABSENT: &str = "The sandbox does not show that part of the user's machine. If it is needed, the \
    user can add it to terminal.confined_readable.";
const HIDDEN: &str = "The sandbox hides that path. The user can take it out of terminal.confined_hidden, \
    or list it in terminal.confined_readable.";

pub fn refusals(layout: &Layout, options: &Options) -> Refusal {
    let (mut mounts, home, project) =
        (layout.mounts.clone(), layout.home.clone(), layout.project.clone());
    mounts.extend(layout.hidden().map(|path| (path.clone(), Mount::Hidden)));
    let has_a_copy = layout.stand_in.is_some();
    let patterns = std::panic::AssertUnwindSafe(options.hidden_patterns.clone());
    let of_path = move |word: &str| {
        let path = normal(&project.join(crate::options::expand(word, &home)));
        match path.ancestors().find_map(|ancestor| Some((ancestor, mounts.get(ancestor)?))) {
            _ if path.ancestors().any(|it| patterns.iter().any(|pattern| pattern.matches(it))) => {
                Some(HIDDEN)
            }
            Some((_, Mount::Hidden)) => Some(HIDDEN),
            None if path.starts_with("/dev")
                && !path.starts_with("/dev/fd")
                && !path.starts_with("/dev/tcp") =>
            {
                Some(DEVICE)
            }
            Some((place, Mount::Private(_))) if place == home || project.starts_with(place) => {
                Some(ABSENT)
            }
            None if !path.starts_with("/proc") && !path.starts_with("/dev") => Some(ABSENT),
            _ => None,
        }
    };
    Refusal(Arc::new(move |text| {
        let hint = text.lines().find_map(|line| {
            let says = |signs: &[&str]| signs.iter().any(|sign| line.contains(sign));
            if has_a_copy && says(&["Device or resource busy", "EBUSY"]) {
                return Some(LENT);
            } else if let Some((_, hint)) = SIGNS.iter().find(|(sign, _)| line.contains(sign)) {
                return Some(*hint);
            }
            let is_about_a_path =
                says(&["No such file", "not found", "Permission denied", "not a regular file"]);
            let mut words = line.split(|c: char| c.is_whitespace() || "'\"`:,‘’".contains(c));
            words.find_map(|word| of_path(word.trim_end_matches('.')).filter(|_| is_about_a_path))
        });
        hint.map(String::from)
    }))
}

fn normal(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, part| {
        if part == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(part);
        }
        normal
    })
}
