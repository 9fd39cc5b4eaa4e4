//! Lists the records of one sandbox's lasting jobs, and removes those that are old.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use serde_json::Value;

use super::messages::Found;
use super::record::{self, END, FORMAT, RECORD, Record, SEEN};
use crate::scratch;

/// How many ended jobs are kept. The next two are for how long, with the end reported and without.
const MAX_ENDED: usize = 64;
const KEPT_IF_SEEN: Duration = Duration::from_secs(30 * 60);
const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);

enum State {
    /// The record has a later format or is damaged, and is left alone.
    Unknown,
    /// The record is still being made, or belongs to another host. It expires once it has been
    /// untouched for `KEPT`.
    Unlisted,
    Expired,
    Listed(Found),
}

/// Returns the jobs by name, and removes expired records. A job whose record has a later format
/// maps to `None`.
pub(super) fn survey(root: &Path) -> io::Result<BTreeMap<String, Option<Found>>> {
    let (mut jobs, mut ended, mut expired) = (BTreeMap::new(), Vec::new(), Vec::new());
    for entry in fs::read_dir(root)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        // Another errand may be removing it.
        match std::env::set_current_dir(root.join(&name)).and_then(|()| examine()) {
            Ok(State::Unknown) => _ = jobs.insert(name, None),
            Ok(State::Expired) => expired.push(name),
            Ok(State::Listed(found)) => {
                if found.ended {
                    ended.push((Path::new(SEEN).exists(), age(END), name.clone()));
                }
                jobs.insert(name, Some(found));
            }
            Ok(State::Unlisted) | Err(_) => {}
        }
    }
    std::env::set_current_dir("/")?;
    ended.sort();
    for name in expired.into_iter().chain(ended.into_iter().skip(MAX_ENDED).map(|it| it.2)) {
        jobs.remove(&name);
        if name.starts_with("proc_") {
            let _ = scratch::remove_tree(&root.join(name));
        }
    }
    Ok(jobs)
}

/// Looks at the record that is the working directory.
fn examine() -> io::Result<State> {
    let unlisted = || if age(".") > KEPT { State::Expired } else { State::Unlisted };
    let Some(record) = record::load::<Value>(RECORD) else { return Ok(unlisted()) };
    let Some(record) = Record::load().filter(|_| record["format"] == FORMAT) else {
        return Ok(State::Unknown);
    };
    let ended = record.find_end()?.is_some();
    Ok(if !ended && record.is_elsewhere() {
        unlisted()
    } else if ended && (age(END) > KEPT || age(SEEN) > KEPT_IF_SEEN) {
        State::Expired
    } else {
        let age = (record::seconds(SystemTime::now()) - record.started).max(0.0);
        let (pid, started) = (record.pid.unsigned_abs(), record.started);
        State::Listed(Found { about: record.about, pid, started, age, ended })
    })
}

/// The time since `name` last changed, or zero if it is not there.
fn age(name: &str) -> Duration {
    let modified = fs::metadata(name).and_then(|about| about.modified()).ok();
    modified.and_then(|time| time.elapsed().ok()).unwrap_or_default()
}
