//! What a target holds of one lasting job, in format 1. The record's directory is the working
//! directory, since its path may be too long for a socket's address.
//!
//! | File | Holds |
//! |---|---|
//! | `record.json` | what the job is; written once |
//! | `end` | spaces, over which the end is written, so that a full disk cannot lose it |
//! | `log.N` | the output from its byte N on; the last two are kept |
//! | `input` | a FIFO, until the input is closed |
//! | `control` | the keeper's socket, while the job runs |
//! | `killed` | nothing; made before a job that has lost its keeper is killed |
//! | `seen` | nothing; made by errand once it has reported the end |

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::messages::{End, JobInfo};

pub(super) const FORMAT: u64 = 1;

pub(super) const RECORD: &str = "record.json";
pub(super) const END: &str = "end";
pub(super) const INPUT: &str = "input";
pub(super) const CONTROL: &str = "control";
pub(super) const KILLED: &str = "killed";
pub(super) const SEEN: &str = "seen";

/// The orders that the keeper's socket takes.
pub(super) const KILL: u8 = b'k';
pub(super) const CLOSE_INPUT: u8 = b'c';

const END_SIZE: usize = 200;

/// The contents of `record.json`.
#[derive(Deserialize, Serialize)]
pub(super) struct Record {
    #[serde(flatten)]
    pub about: JobInfo,
    format: u64,
    pub pid: i32,
    /// In seconds since 1970.
    pub started: f64,
    /// Tells the job's process from a later one that reuses its pid.
    identity: String,
    boot: String,
    host: String,
}

impl Record {
    pub fn new(about: JobInfo, pid: i32) -> Self {
        let (started, identity) = (seconds(SystemTime::now()), identity(pid).unwrap_or_default());
        Self { about, format: FORMAT, pid, started, identity, boot: boot(), host: host() }
    }

    pub fn load() -> Option<Self> {
        load(RECORD)
    }

    pub fn save(&self) -> io::Result<()> {
        create("draft", serde_json::to_string_pretty(self)?.replace('\n', "").as_bytes())?;
        fs::rename("draft", RECORD)
    }

    pub fn leader_lives(&self) -> bool {
        identity(self.pid).is_some_and(|now| now == self.identity)
    }

    /// Whether the job was started on another host that has the same home directory.
    pub fn is_elsewhere(&self) -> bool {
        self.boot != boot() && self.host != host()
    }

    /// Returns how the job ended, or `None` if it runs or may be running on another host. If both
    /// the job and its keeper died without recording the end, this records it.
    pub fn find_end(&self) -> io::Result<Option<End>> {
        let has_keeper = connect()?.is_some();
        let end = load_end();
        if end.is_some() || has_keeper || self.leader_lives() || self.is_elsewhere() {
            return Ok(end);
        }
        let seconds = (seconds(fs::metadata(".")?.modified()?) - self.started).max(0.0);
        let end = End { code: None, killed: Path::new(KILLED).exists(), seconds, printed: 0 };
        save_end(&end).map(|()| Some(end))
    }
}

pub(super) fn seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

pub(super) fn create(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(name)?;
    file.write_all(content).map(|()| file)
}

/// Reads and parses a file. Returns `None` if it is missing, blank or damaged.
pub(super) fn load<T: DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_slice(&fs::read(name).ok()?).ok()
}

pub(super) fn load_end() -> Option<End> {
    load(END)
}

/// Reserves the disk space that [`save_end`] needs.
pub(super) fn reserve_end() -> io::Result<()> {
    create(END, &[b' '; END_SIZE]).map(drop)
}

pub(super) fn save_end(end: &End) -> io::Result<()> {
    let text = format!("{:END_SIZE$}", serde_json::to_string(end)?);
    File::options().write(true).open(END)?.write_all(text.as_bytes())
}

/// Connects to the job's keeper, which is its parent process. Returns `None` if none listens.
pub(super) fn connect() -> io::Result<Option<UnixStream>> {
    use io::ErrorKind::{ConnectionRefused, NotFound};

    match UnixStream::connect(CONTROL) {
        Err(why) if matches!(why.kind(), NotFound | ConnectionRefused) => Ok(None),
        connected => connected.map(Some),
    }
}

/// The kernel's boot id, which differs between machines and after a restart. It is empty where
/// there is no `/proc`.
fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Identifies a process by its start time. Returns `None` if no live process has this pid.
fn identity(pid: i32) -> Option<String> {
    if !Path::new("/proc/self/stat").exists() {
        let mut ps = Command::new("/bin/ps");
        let listed =
            ps.args(["-o", "lstart=", "-p", &pid.to_string()]).env_clear().env("TZ", "UTC");
        let output = listed.output().ok().filter(|output| output.status.success())?;
        return Some(String::from_utf8_lossy(&output.stdout).trim().into());
    }
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|state| *state != "Z")?;
    let (started, namespace) = (fields.nth(18)?, fs::read_link("/proc/self/ns/pid").ok()?);
    Some(format!("{} {} {started}", boot(), namespace.display()))
}
