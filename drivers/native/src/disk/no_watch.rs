//! A watcher that does nothing, for systems without inotify. There, every scan lists all files.

use errand_contract::disk::Entry;

#[derive(Default)]
pub(super) struct Watcher;

impl Watcher {
    pub(super) fn watch_dir(&self, _: &[u8]) -> bool {
        false
    }

    pub(super) fn watch_files<'a>(&self, _: &[u8], _: impl IntoIterator<Item = &'a Entry>) {}

    pub(super) fn has_few_changes(&self) -> bool {
        false
    }

    pub(super) fn changed_paths(&self, _: &[Vec<u8>], _: u64) -> (u64, Option<Vec<Vec<u8>>>) {
        (0, None)
    }
}
