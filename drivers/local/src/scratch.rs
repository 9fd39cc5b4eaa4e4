//! The backend's private directory.

use std::io::PipeWriter;
use std::sync::Arc;

use errand_core::{Error, ErrorKind, Result, random_hex};
use errand_native::scratch::{make_private, remove_tree};
use errand_native::{Cleaner, blocking};
use parking_lot::Mutex;

/// A directory that a cleaner process removes when this value is dropped, or errand dies.
pub(crate) struct Scratch {
    pub path: String,
    cleaner: Mutex<Option<Cleaner>>,
}

impl Scratch {
    /// Creates the directory. Also returns a pipe, which keeps the cleaner waiting while any
    /// process has it open.
    pub(crate) fn create(temp_dir: Option<&str>) -> Result<(Self, Arc<PipeWriter>)> {
        let name = format!("errand-{}", random_hex(12));
        let make = |base: &str| {
            let path = format!("{}/{name}", base.trim_end_matches('/'));
            make_private(&path).map(|()| path)
        };
        let preferred = temp_dir.filter(|dir| dir.starts_with('/')).and_then(|dir| make(dir).ok());
        let path = preferred.map_or_else(|| make("/tmp"), Ok).map_err(|why| {
            let remedy = "set TMPDIR to a directory that you can write";
            Error::new(ErrorKind::Unavailable, format!("cannot write in /tmp ({why}): {remedy}"))
        })?;
        let cleaner = Cleaner::start(path.as_ref()).map_err(|why| {
            let _ = std::fs::remove_dir(&path);
            Error::new(ErrorKind::Unavailable, format!("cannot start /bin/sh: {why}"))
        })?;
        let hold = cleaner.hold.clone();
        Ok((Self { path, cleaner: Mutex::new(Some(cleaner)) }, hold))
    }

    pub(crate) async fn remove(&self) -> Result<()> {
        let (cleaner, path) = (self.cleaner.lock().take(), self.path.clone());
        let Some(cleaner) = cleaner else { return Ok(()) };
        let remove = move || remove_tree(path.as_ref()).map_err(|why| Error::io(&path, &why));
        let removed = blocking(remove).await;
        cleaner.dismiss().await;
        removed
    }
}
