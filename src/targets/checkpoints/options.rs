//! The `checkpoints` section.

use std::path::PathBuf;

use errand_core::{Result, Settings};

errand_core::define_keys! { KEYS:
    ENABLED = "checkpoints.enabled", Flag, "false",
        "Whether to take checkpoints round each call that can change files, and to offer the `checkpoint` tool.";
    PATHS = "checkpoints.paths", List, r#"["."]"#,
        "The directories on the backend that checkpoints hold. `.` is the directory in which the session starts.";
    EXCLUDE = "checkpoints.exclude", List, "",
        "More directories to leave out, each written as a line of a `.gitignore` at the top of a path.";
    MAX_SNAPSHOTS = "checkpoints.max_snapshots", Integer, "20",
        "The most checkpoints that are kept of one set of paths.";
    MAX_TOTAL = "checkpoints.max_total_size_mb", Number, "500",
        "The most that the store holds, for all projects, and so the largest tree that gets a checkpoint; 0 for no limit.";
    MAX_FILE = "checkpoints.max_file_size_mb", Number, "10",
        "A larger file is left out; 0 stands for the ceiling, 1024.";
    MAX_ENTRIES = "checkpoints.max_files", Integer, "200000",
        "A tree with more files and directories gets no checkpoint.";
}

const MAX_PATHS: usize = 64;
/// A file is held in memory on its way to the store.
const LARGEST_FILE: u64 = 1 << 30;

pub(super) struct Options {
    pub store: PathBuf,
    pub paths: Vec<String>,
    pub exclude: String,
    pub max_snapshots: usize,
    pub max_total: u64,
    pub max_file: u64,
    pub max_entries: usize,
    /// The host's paths that no checkpoint holds, so that no restore can wind them back.
    pub own: Vec<PathBuf>,
}

impl Options {
    /// `None` if checkpoints are off.
    pub(super) fn new(settings: &Settings) -> Result<Option<Self>> {
        if !settings.get::<bool>(&ENABLED)? {
            return Ok(None);
        }
        let paths: Vec<String> = settings.get(&PATHS)?;
        let is_odd = |path: &String| path.is_empty() || path.contains('\0');
        if !(1..=MAX_PATHS).contains(&paths.len()) || paths.iter().any(is_odd) {
            return Err(settings.invalid(&PATHS, format!("give 1 to {MAX_PATHS} directories")));
        }
        let bytes = |key| {
            let megabytes: f64 = settings.get(key)?;
            Ok::<_, errand_core::Error>(if megabytes > 0.0 {
                (megabytes * 1_048_576.0) as u64
            } else {
                u64::MAX
            })
        };
        let store = store_dir(settings)?;
        Ok(Some(Self {
            paths,
            exclude: settings.get::<Vec<String>>(&EXCLUDE)?.join("\n"),
            max_snapshots: settings.get::<usize>(&MAX_SNAPSHOTS)?.max(1),
            max_total: bytes(&MAX_TOTAL)?,
            max_file: bytes(&MAX_FILE)?.min(LARGEST_FILE),
            max_entries: settings.get::<usize>(&MAX_ENTRIES)?.min(u32::MAX as usize),
            own: store
                .parent()
                .map(Into::into)
                .into_iter()
                .chain(settings.boundary.audit_log.clone())
                .collect(),
            store,
        }))
    }
}

pub(crate) fn store_dir(settings: &Settings) -> Result<PathBuf> {
    let dir = settings.state_dir()?.join("checkpoints");
    Ok(std::path::absolute(&dir).unwrap_or(dir))
}
