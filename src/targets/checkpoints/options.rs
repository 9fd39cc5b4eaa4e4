//! The `checkpoints` section.

use std::path::PathBuf;
use std::time::Duration;

use errand_core::{Result, Settings};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

errand_core::define_keys! { KEYS:
    ENABLED = "checkpoints.enabled", Flag, "false",
        "Whether to take checkpoints round each call that can change files, and to offer the `checkpoint` tool.";
    PATHS = "checkpoints.paths", List, r#"["."]"#,
        "The directories on the backend that checkpoints hold. `.` is the directory in which the session starts.";
    EXCLUDE = "checkpoints.exclude", List, "",
        "More to leave out, each written as a line of a `.gitignore` at the top of a path.";
    MAX_SNAPSHOTS = "checkpoints.max_snapshots", Integer, "0",
        "The most steps that are kept of one set of paths; 0 for no limit.";
    RETENTION = "checkpoints.retention_days", Number, "30",
        "An older step is pruned; 0 for no limit.";
    MAX_TOTAL = "checkpoints.max_total_size_mb", Number, "5120",
        "The size to which the store is pruned, for all projects, and the most that one checkpoint holds; 0 for no limit.";
    MAX_FILE = "checkpoints.max_file_size_mb", Number, "0",
        "A larger file is left out, unless it is git's own; 0 for no limit.";
    MAX_ENTRIES = "checkpoints.max_files", Integer, "1000000",
        "The most files and directories that errand looks at, past which directories are left out; 0 for no limit.";
}

const MAX_PATHS: usize = 64;

pub(super) struct Options {
    pub store: PathBuf,
    pub paths: Vec<String>,
    pub exclude: Gitignore,
    pub max_steps: usize,
    pub retention: Duration,
    pub max_total: u64,
    pub max_file: u64,
    pub max_entries: usize,
    /// The host paths of errand's own state. No checkpoint holds them, so no restore can revert
    /// them.
    pub own: Vec<PathBuf>,
}

impl Options {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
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
        let count =
            |key| settings.get::<usize>(key).map(|it| if it == 0 { usize::MAX } else { it });
        let mut exclude = GitignoreBuilder::new("");
        for line in settings.get::<Vec<String>>(&EXCLUDE)?.iter().flat_map(|it| it.lines()) {
            exclude.add_line(None, line).map_err(|why| settings.invalid(&EXCLUDE, why))?;
        }
        let retention = Duration::try_from_secs_f64(settings.get::<f64>(&RETENTION)? * 86_400.0);
        let store = store_dir(settings)?;
        Ok(Self {
            paths,
            exclude: exclude.build().map_err(|why| settings.invalid(&EXCLUDE, why))?,
            max_steps: count(&MAX_SNAPSHOTS)?,
            retention: retention.ok().filter(|it| !it.is_zero()).unwrap_or(Duration::MAX),
            max_total: bytes(&MAX_TOTAL)?,
            max_file: bytes(&MAX_FILE)?,
            max_entries: count(&MAX_ENTRIES)?.min(u32::MAX as usize),
            own: store
                .parent()
                .map(Into::into)
                .into_iter()
                .chain(settings.boundary.audit_log.clone())
                .collect(),
            store,
        })
    }
}

pub(crate) fn store_dir(settings: &Settings) -> Result<PathBuf> {
    let dir = settings.state_dir()?.join("checkpoints");
    Ok(std::path::absolute(&dir).unwrap_or(dir))
}
