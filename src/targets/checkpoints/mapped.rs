//! Presents a host directory under the path that it has in a sandbox.

use errand_core::Result;
use errand_core::disk::{Content, Disk, Failures, News, Step, Survey, Take};
use errand_native::disk::ThisDisk;

use crate::targets::paths::moved;

/// A disk that translates paths. It follows no links, since the sandbox can create one anywhere at
/// any time.
#[derive(Clone)]
pub(super) struct Mapped {
    disk: ThisDisk,
    shown: Vec<u8>,
    real: Vec<u8>,
}

impl Mapped {
    pub(super) fn new(shown: &[u8], real: &[u8]) -> Self {
        Self { disk: ThisDisk::refusing_links(), shown: shown.into(), real: real.into() }
    }

    /// Translates a sandbox path to a host path. One outside the directory becomes the empty path,
    /// which names nothing.
    fn to_host_path(&self, path: &[u8]) -> Vec<u8> {
        moved(path, &self.shown, &self.real).unwrap_or_default()
    }

    fn to_host_paths(&self, paths: &[Vec<u8>]) -> Vec<Vec<u8>> {
        paths.iter().map(|path| self.to_host_path(path)).collect()
    }

    fn to_sandbox_path(&self, path: Vec<u8>) -> Vec<u8> {
        moved(&path, &self.real, &self.shown).unwrap_or(path)
    }
}

impl Disk for Mapped {
    fn real_path(&self, path: &str) -> Result<Vec<u8>> {
        let Some(real) = moved(path.as_bytes(), &self.shown, &self.real) else {
            return Ok(path.into());
        };
        self.disk.real_path(&String::from_utf8_lossy(&real)).map(|it| self.to_sandbox_path(it))
    }

    fn list(&self, dirs: &[Vec<u8>], most: usize) -> Result<Survey> {
        self.disk.list(&self.to_host_paths(dirs), most)
    }

    fn news(&self, roots: &[Vec<u8>], since: u64) -> Result<News> {
        let mut news = self.disk.news(&self.to_host_paths(roots), since)?;
        for (path, _) in news.changed.iter_mut().flatten() {
            *path = self.to_sandbox_path(std::mem::take(path));
        }
        Ok(news)
    }

    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()> {
        self.disk.fetch(&self.to_host_paths(files), most, take)
    }

    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures> {
        self.disk.change(&self.to_host_path(root), steps, content)
    }
}
