//! A lock that errand's processes hold on a file or a directory for a moment.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

/// After this long, assume that another program has the lock, or that its holder is stopped.
const TIMEOUT: Duration = Duration::from_secs(2);

/// An exclusive lock on a file. Dropping it unlocks the file.
pub struct BriefLock<'a>(&'a File);

impl<'a> BriefLock<'a> {
    /// `None` if the lock cannot be had in two seconds. The caller then goes on without it.
    pub fn on(file: &'a File) -> Option<Self> {
        let began = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Some(Self(file)),
                Err(TryLockError::WouldBlock) if began.elapsed() < TIMEOUT => {
                    std::thread::sleep(Duration::from_micros(200));
                }
                Err(_) => return None,
            }
        }
    }
}

impl Drop for BriefLock<'_> {
    fn drop(&mut self) {
        // Closing is not enough while a forked child has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}
