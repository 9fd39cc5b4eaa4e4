//! A harmless file that stands where a command must not make one, since only what exists can be
//! mounted over. Sessions share it under a lock, and the last one removes it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Placeholder {
    pub path: PathBuf,
    content: &'static str,
    file: File,
}

impl Placeholder {
    /// `None` if a file of the user's is there, or if none can be made, which binds commands too.
    pub fn hold(path: &Path, content: &'static str) -> Option<Self> {
        loop {
            let file = match File::create_new(path) {
                Ok(mut file) => file.write_all(content.as_bytes()).map(|()| file).ok()?,
                Err(_) if is_ours(path, content) => File::open(path).ok()?,
                Err(_) => return None,
            };
            // Another session may hold it alone, for as long as a removal takes.
            for _ in 0..100 {
                if file.try_lock_shared().is_ok() {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            if file.metadata().ok()?.nlink() > 0 {
                return Some(Self { path: path.into(), content, file });
            }
        }
    }

    /// Only once the sandbox has ended, since a removal also lifts the mount.
    pub fn release(self) {
        if self.file.try_lock().is_ok() && is_ours(&self.path, self.content) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn is_ours(path: &Path, content: &str) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= content.len() as u64)
        && fs::read(path).is_ok_and(|found| found == content.as_bytes())
}
