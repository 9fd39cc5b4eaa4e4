//! The calls and the sessions that are under way in a history. Each is a file that its errand keeps
//! locked, so whoever finds one unlocked knows that its errand has gone.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use errand_core::{Result, random_hex};
use serde::Serialize;

use super::history::name_of;
use super::record::{self, Call};
use super::store::{Lock, at, make_dir, paths_in, private};

/// A call of this errand's. Its file has a line of JSON with the call, and one for each path that it
/// claims. Should this be dropped before its [`end`](Self::end), the next checkpoint gives the call
/// what has changed.
pub(super) struct Running {
    pub call: Call,
    pub path: PathBuf,
    lock: Lock,
}

/// A call of any errand's.
pub(super) struct Found {
    pub call: Call,
    pub path: PathBuf,
    /// The files that it has said it will write.
    pub claims: Vec<String>,
    /// Whether its errand has let go of it.
    pub is_orphan: bool,
}

impl Running {
    /// Hold the history's lock, so that nobody sees the file before it is locked.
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
pub(super) fn calls(history: &Path) -> Result<Vec<Found>> {
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).ok()?;
        let (mut lines, is_orphan) = (text.lines(), is_unlocked(&path));
        let Some(call) = lines.next().and_then(|line| serde_json::from_str(line).ok()) else {
            // Its errand died before the call could begin, or is just writing the file.
            return None;
        };
        let claims = lines.filter_map(|line| serde_json::from_str(line).ok()).collect();
        Some(Found { call, path, claims, is_orphan })
    };
    let paths = paths_in(history)?.into_iter().filter(|path| name_of(path).ends_with(".running"));
    Ok(paths.filter_map(read).collect())
}

fn is_unlocked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| file.try_lock().is_ok_and(|()| file.unlock().is_ok()))
}

/// A session of this errand's. Its file is empty until the session ends.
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
    /// The commands of one row share a run, and so the lock.
    pub(super) fn begin(history: &Path, run: &str) -> Result<Self> {
        make_dir(&history.join("runs"))?;
        Lock::wait(&path_of(history, run), File::try_lock_shared, || true).map(Self)
    }

    pub(super) fn fate(history: &Path, run: &str) -> SessionState {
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
            .any(|it| Self::fate(history, name_of(it)) == SessionState::Alive))
    }

    /// Notes that a session which died is over. Its `start` is kept for a while from now.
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
