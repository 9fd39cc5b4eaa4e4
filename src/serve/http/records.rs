//! What the server keeps on disk, in `served/NAME` of errand's state: a file for each sandbox and for
//! each snapshot. Format 1 is [`Record`] and [`Saved`], as JSON with a `format`.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use errand::{Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::network::Network;

const FORMAT: u32 = 1;
/// The endings of the files' names.
pub const SANDBOX: &str = "sandbox";
pub const SNAPSHOT: &str = "snapshot";

/// A sandbox. It is written before that is made, and removed after that is gone.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Record {
    pub id: String,
    /// The template as the client named it, and the target that this stands for.
    pub template: String,
    pub target: String,
    pub snapshot: Option<String>,
    /// The name in the URL, if it is for MCP.
    pub mcp_name: Option<String>,
    pub idempotency_key: Option<String>,
    pub access_token: String,
    pub traffic_token: String,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub cores: Option<u32>,
    pub megabytes: Option<u32>,
    pub network: Network,
    pub allows_internet: Option<bool>,
    pub started: DateTime<Utc>,
    /// The last timeout that the client gave, and when that runs out.
    pub timeout: u32,
    pub deadline: DateTime<Utc>,
    /// The end of its hard lifetime.
    pub last_moment: DateTime<Utc>,
    pub pauses_itself: bool,
    pub resumes_itself: bool,
    pub paused: Option<DateTime<Utc>>,
    pub paused_seconds: Option<u32>,
    /// The directory of each of the interpreter's contexts, by id.
    pub contexts: BTreeMap<String, String>,
    /// Whether its removal has begun.
    pub is_killed: bool,
}

impl Record {
    pub fn set_timeout(&mut self, seconds: u32) {
        self.timeout = seconds;
        self.deadline = after(Utc::now(), seconds).min(self.last_moment);
    }

    /// Whether it is time to pause or to remove it.
    pub fn is_due(&self, now: DateTime<Utc>) -> bool {
        self.is_killed || self.end_of_pause().unwrap_or(self.deadline) <= now
    }

    /// When it is removed, if it is paused.
    pub fn end_of_pause(&self) -> Option<DateTime<Utc>> {
        let since = self.paused?;
        Some(
            self.paused_seconds
                .map_or(self.last_moment, |it| after(since, it).min(self.last_moment)),
        )
    }
}

pub fn after(time: DateTime<Utc>, seconds: u32) -> DateTime<Utc> {
    time + chrono::TimeDelta::seconds(seconds.into())
}

/// A snapshot that was taken through the service.
#[derive(Clone, Deserialize, Serialize)]
pub struct Saved {
    pub id: String,
    pub time: DateTime<Utc>,
    pub name: Option<String>,
    pub sandbox: String,
    pub target: String,
    pub env: BTreeMap<String, String>,
    /// If not, it was for forks or has been deleted, and goes with the last sandbox that started from it.
    pub is_kept: bool,
}

pub struct Store {
    directory: PathBuf,
    _lock: File,
}

impl Store {
    pub fn open(directory: PathBuf) -> Result<Self, Error> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        let lock = made.and_then(|()| File::create(directory.join("lock")));
        let lock = lock.map_err(|why| Error::io(directory.display(), &why))?;
        if lock.try_lock().is_err() {
            let why = format!(
                "another server keeps its sandboxes in {}: stop it, or give this one another terminal.sandbox",
                directory.display()
            );
            return Err(Error::new(ErrorKind::Config, why));
        }
        Ok(Self { directory, _lock: lock })
    }

    fn path(&self, kind: &str, id: &str) -> PathBuf {
        self.directory.join(format!("{id}.{kind}"))
    }

    pub fn save(&self, kind: &str, id: &str, record: &impl Serialize) -> Result<(), Error> {
        let (path, draft, mut json) = (self.path(kind, id), self.path("tmp", id), json!(record));
        json["format"] = FORMAT.into();
        let saved = fs::write(&draft, json.to_string()).and_then(|()| fs::rename(draft, &path));
        saved.map_err(|why| Error::io(path.display(), &why))
    }

    pub fn remove(&self, kind: &str, id: &str) {
        let _ = fs::remove_file(self.path(kind, id));
    }

    /// Each record of a kind, or why it cannot be read.
    pub fn load<T: DeserializeOwned>(&self, kind: &str) -> Vec<Result<T, String>> {
        let read = |path: &Path| {
            let json = fs::read(path).map_err(|why| why.to_string())?;
            errand::backend::host::parse_record(&json, FORMAT).map_err(|why| format!("it {why}"))
        };
        let paths =
            fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|it| it.path());
        let paths = paths.filter(|it| it.extension().is_some_and(|it| it == kind));
        paths
            .map(|path| {
                read(&path).map_err(|why| format!("{} is left alone: {why}", path.display()))
            })
            .collect()
    }
}
