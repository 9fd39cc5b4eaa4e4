//! The fallback for systems without inotify. It reports no events, so each pass checks the ctime of
//! every directory.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub struct Event {
    pub path: PathBuf,
    pub is_dir: bool,
    pub is_new: bool,
}

#[derive(Default)]
pub struct Events {
    pub queue: Option<Arc<OwnedFd>>,
}

impl Events {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn watch_dir(&mut self, _: &Path) -> bool {
        false
    }

    pub fn watch_trees(
        &mut self,
        tops: Vec<PathBuf>,
        _: impl Fn(&Path) -> bool,
        _: fn(&OsStr) -> bool,
    ) -> (Vec<PathBuf>, Vec<PathBuf>) {
        (Vec::new(), tops)
    }

    pub fn watch_file(&mut self, _: &Path) -> bool {
        false
    }

    pub fn watch_finished_writes(&mut self, _: &Path) {}

    pub fn backlog(&self) -> u64 {
        0
    }

    pub fn take(&mut self) -> Option<Vec<Event>> {
        Some(Vec::new())
    }
}
