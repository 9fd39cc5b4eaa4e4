//! The calls and sessions that are in progress in a history. Each has a file that its errand
//! process keeps locked, so an unlocked file means that the process no longer runs it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use errand_core::{Result, random_hex};
use serde::Serialize;

use super::history::name_of;
use super::record::{self, Call};
use super::store::{Lock, at, make_dir, paths_in, private};

/// A call that this process is running. Its file has a line of JSON for the call, and one for each
/// path that it claims. If this is dropped before [`end`](Self::end), the next checkpoint
/// attributes the changes to the call.
pub(super) struct Running {
    pub call: Call,
    pub path: PathBuf,
    lock: Lock,
}

/// An unfinished call of any errand process, as read from its file.
pub(super) struct UnfinishedCall {
    pub call: Call,
    pub path: PathBuf,
    /// The files that it has said it will write.
    pub claims: Vec<String>,
    /// Whether its process has released the lock without ending the call.
    pub is_orphan: bool,
}

impl Running {
    /// The caller must hold the history's lock, so that nobody sees the file before it is locked.
    pub(super) fn begin(history: &Path, call: Call) -> Result<Self> {
        let path = history.join(format!("{:014}-{}.running", record::now(), random_hex(8)));
        let running = Self { lock: Lock::wait(&path, File::try_lock, || false)?, call, path };
        running.add_line(&running.call).map(|()| running)
    }

    pub(super) fn claim(&self, path: &str) -> Result<()> {
        self.add_line(&path)
    }

    fn add_line(&self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value).unwrap_or_default() + "\n";
        (&self.lock.0).write_all(line.as_bytes()).map_err(at(&self.path))
    }

    pub(super) fn end(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The calls that have not ended, oldest first.
pub(super) fn calls(history: &Path) -> Result<Vec<UnfinishedCall>> {
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).ok()?;
        let (mut lines, is_orphan) = (text.lines(), is_unlocked(&path));
        let Some(call) = lines.next().and_then(|line| serde_json::from_str(line).ok()) else {
            // Its process died before the call could begin, or is still writing the file.
            return None;
        };
        let claims = lines.filter_map(|line| serde_json::from_str(line).ok()).collect();
        Some(UnfinishedCall { call, path, claims, is_orphan })
    };
    let paths = paths_in(history)?.into_iter().filter(|path| name_of(path).ends_with(".running"));
    Ok(paths.filter_map(read).collect())
}

fn is_unlocked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| file.try_lock().is_ok_and(|()| file.unlock().is_ok()))
}

/// A live session of this process. Its file is empty until the session ends.
pub(super) struct Run(Lock);

/// What has become of a session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SessionState {
    Alive,
    /// It ended this long ago.
    Closed(Duration),
    /// Its errand was killed, or the machine stopped.
    Died,
}

impl Run {
    /// The lock is shared, since a series of one-command sessions shares one run.
    pub(super) fn begin(history: &Path, run: &str) -> Result<Self> {
        make_dir(&history.join("runs"))?;
        Lock::wait(&path_of(history, run), File::try_lock_shared, || true).map(Self)
    }

    pub(super) fn session_state(history: &Path, run: &str) -> SessionState {
        let path = path_of(history, run);
        match path.metadata() {
            Ok(_) if !is_unlocked(&path) => SessionState::Alive,
            Ok(about) if about.len() == 0 => SessionState::Died,
            about => {
                let ended = about.and_then(|it| it.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
                SessionState::Closed(ended.elapsed().unwrap_or_default())
            }
        }
    }

    pub(super) fn is_any_alive(history: &Path) -> Result<bool> {
        Ok(paths_in(&history.join("runs"))?
            .iter()
            .any(|it| Self::session_state(history, name_of(it)) == SessionState::Alive))
    }

    /// Marks a session that died as closed. The retention period of its `start` begins now.
    pub(super) fn close_for(history: &Path, run: &str) {
        let _ = private().write(true).open(path_of(history, run)).map(|file| Self(Lock(file)));
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = (&self.0.0).write_all(b"closed\n");
    }
}

fn path_of(history: &Path, run: &str) -> PathBuf {
    history.join("runs").join(run)
}
