//! Keeps disarmed files in errand's state directory, so that the owner can read or restore them.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::files::{self, Version};

const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
/// Once a session has kept this many files, each new one replaces the previous one.
const MAX_FILES: usize = 1000;

/// One session's directory, which is made when it is first needed.
pub struct Quarantine {
    pub dir: PathBuf,
    count: usize,
}

impl Quarantine {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, count: 0 }
    }

    /// Picks where to keep a file. If that name is free, it ends with the file's whole path.
    fn place_for(&mut self, path: &Path) -> PathBuf {
        if self.count == 0 {
            remove_old(&self.dir.with_file_name(""));
        }
        self.count += 1;
        let mut place = self.dir.join(path.strip_prefix("/").unwrap_or(path));
        if self.count > MAX_FILES {
            place = self.dir.join("last");
        } else if place.symlink_metadata().is_ok()
            || place.ancestors().any(|it| it.starts_with(&self.dir) && it.is_symlink())
        {
            place = self.dir.join(self.count.to_string());
        }
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(place.with_file_name(""));
        place
    }

    /// Moves a file here, and returns its new path.
    pub fn take(&mut self, path: &Path, found: &Version) -> io::Result<PathBuf> {
        let place = self.place_for(path);
        if !files::move_or_remove(path, &place)? {
            // Ignore a failure: a full disk must not stop the file from being disarmed.
            let _ = files::put(&place, found);
        }
        Ok(place)
    }

    /// Keeps a copy of a file, and returns the copy's path.
    pub fn copy(&mut self, path: &Path, found: &Version) -> PathBuf {
        let place = self.place_for(path);
        let _ = files::put(&place, found);
        place
    }
}

fn remove_old(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        if age.is_some_and(|age| age > KEPT_FOR) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Keeps notices that came after a session's last result, for the next session in its project.
pub fn leave_notices(file: &Path, notices: &[String]) {
    let open = || File::options().append(true).create(true).open(file);
    for notice in notices {
        let _ = open().and_then(|mut it| writeln!(it, "As an earlier session ended: {notice}"));
    }
}

/// Returns the first few notices that [`leave_notices`] saved, and removes their file.
pub fn take_notices(file: &Path) -> Vec<String> {
    let Ok(text) = fs::read_to_string(file) else { return Vec::new() };
    let _ = fs::remove_file(file);
    text.lines().take(8).map(String::from).collect()
}
