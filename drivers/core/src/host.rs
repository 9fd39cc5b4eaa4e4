//! What a driver needs for its work on the host: blocking calls, processes that clean up after
//! errand, changes that must not be left half made, and a way into a sandbox's namespaces.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

pub use errand_native::{
    Cleaner, Commit, blocking, detached, finish_commits, is_supervised, keep_a_thread,
    keep_descriptors_from, original_descriptor_limit,
};
#[cfg(target_os = "linux")]
pub use errand_native::{open_low_ports, within_namespace};
use serde::de::DeserializeOwned;

/// Waits for `take`, which is [`File::try_lock`] or [`File::try_lock_shared`], to lock a file. The file
/// and its directory are made if need be. The lock lasts until every copy of the file is closed.
pub async fn lock(path: &Path, take: fn(&File) -> Result<(), TryLockError>) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    loop {
        match take(&file) {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(10)).await,
            Err(TryLockError::Error(why)) => return Err(why),
        }
    }
}

/// Parses a stored JSON record whose field `format` may be at most `format`. The error is a clause
/// that says what is wrong with the record, and what to do.
pub fn parse_record<T: DeserializeOwned>(json: &[u8], format: u32) -> Result<T, String> {
    let value: serde_json::Value = serde_json::from_slice(json).unwrap_or_default();
    match (value["format"].as_u64(), T::deserialize(&value)) {
        (Some(found), _) if found > format.into() => {
            Err(format!("is in format {found}, from a newer errand: upgrade errand"))
        }
        (Some(_), Ok(record)) => Ok(record),
        _ => Err("is damaged: delete that record".into()),
    }
}
