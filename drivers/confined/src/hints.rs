//! Tells the sandbox's refusals from other failures. It looks at no file, so that a hint says
//! nothing of what the host has.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use errand_core::Refusal;

use crate::layout::{Layout, Mount};

pub const READ_ONLY: &str = "The sandbox can change only the project, less git's hooks and config, and its \
    private $HOME and /tmp. The user can add a path to terminal.confined_writable.";
const ABSENT: &str = "The sandbox does not show that part of the user's machine. If it is needed, the \
    user can add it to terminal.confined_readable.";
const HIDDEN: &str = "The sandbox hides that path. The user can take it out of terminal.confined_hidden, \
    or list it in terminal.confined_readable.";

pub fn refusals(layout: &Layout) -> Refusal {
    let (mounts, home, project) =
        (layout.mounts.clone(), layout.home.clone(), layout.project.clone());
    let of_path = move |word: &str| {
        let path = normal(&project.join(crate::options::expand(word, &home)));
        match path.ancestors().find_map(|ancestor| Some((ancestor, mounts.get(ancestor)?))) {
            Some((_, Mount::Hidden)) => Some(HIDDEN),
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
            if says(&["Device or resource busy", "Read-only file system"]) {
                return Some(READ_ONLY);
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
