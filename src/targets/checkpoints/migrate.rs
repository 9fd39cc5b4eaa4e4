//! Brings a store of format 1 to format 2. The objects stay as they are. Each checkpoint had a file
//! of its own, and becomes a line of its history's journal.

use std::path::{Path, PathBuf};

use errand_core::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::history::{History, name_of};
use super::record::{Call, Keep, Record, SessionId, Step};
use super::running::Running;
use super::store::{self, Hash, Store, paths_in};
use super::summary::Changes;

#[derive(Deserialize)]
struct OldRecord {
    id: String,
    number: u64,
    time: u64,
    label: String,
    is_named: bool,
    driver: String,
    paths: Vec<String>,
    #[serde(with = "hex")]
    tree: Hash,
    #[serde(with = "hex")]
    shell: Hash,
    left_out: Vec<String>,
    call: Option<OldCall>,
    changes: Changes,
    is_cut: bool,
}

#[derive(Deserialize)]
struct OldCall {
    label: String,
    #[serde(with = "hex")]
    before: Hash,
    previous: (String, u64),
    restores: Option<String>,
    undoes: Option<String>,
    is_inner: bool,
}

/// Returns the old files, which can be deleted once the store is marked with the new format. Until
/// then it is safe to run this again.
pub(super) fn run(store: &Store) -> Result<Vec<PathBuf>> {
    let mut spent = Vec::new();
    for dir in History::all(store, "")? {
        let (mut history, mut steps) = (History::new(dir.clone()), 0);
        let paths = paths_in(&dir)?;
        for path in paths.iter().filter(|path| name_of(path).ends_with(".checkpoint")) {
            if let Some(old) = parse::<OldRecord>(path)? {
                let record = old.convert(steps);
                steps = record.steps;
                history.records.push(record);
                spent.push(path.clone());
            }
        }
        for path in paths.iter().filter(|path| name_of(path).ends_with(".call")) {
            // The call's file is left unlocked, so the next checkpoint attributes the changes to
            // it.
            if let Some(old) = parse::<OldCall>(path)? {
                Running::begin(&dir, old.convert(name_of(path), steps))?;
            }
            spent.push(path.clone());
        }
        history.compact(store)?;
        spent.push(dir.join("known"));
    }
    Ok(spent)
}

fn parse<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    Ok(store::read(path)?.and_then(|json| serde_json::from_slice(&json).ok()))
}

impl OldRecord {
    fn convert(self, steps_before: u64) -> Record {
        let Self {
            id,
            number,
            time,
            label,
            driver,
            paths,
            tree,
            shell,
            left_out,
            changes,
            is_cut,
            ..
        } = self;
        // A script's own restore was also a part of the script's step.
        let step = self.call.filter(|call| !call.is_inner).map(|call| {
            let before = call.before;
            Step {
                call: call.convert(&id, steps_before),
                before,
                changes,
                rivals: Vec::new(),
                is_cut,
                shares_git: false,
            }
        });
        Record {
            id,
            number,
            steps: steps_before + u64::from(step.is_some()),
            time,
            label,
            keep: if self.is_named { Keep::Always } else { Keep::Step },
            by: SessionId::default(),
            alone_since: None,
            driver,
            paths,
            outer: Vec::new(),
            tree,
            shell,
            left_out,
            step,
            precedes_a_gap: false,
        }
    }
}

impl OldCall {
    fn convert(self, id: &str, steps_before: u64) -> Call {
        let Self { label, previous: (previous, _), restores, undoes, .. } = self;
        let undoes = Vec::from_iter(undoes);
        Call { id: id.into(), label, previous, steps_before, restores, undoes, ..Call::default() }
    }
}
