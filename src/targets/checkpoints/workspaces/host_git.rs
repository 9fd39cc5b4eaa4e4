//! Runs the host's git in the owner's repository, with hooks and automatic maintenance disabled.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use errand_core::{Error, ErrorKind, Result};

use super::project::Project;

const SETTINGS: &str = "core.hooksPath=/dev/null core.fsmonitor=false gc.auto=0 maintenance.auto=false \
    fetch.fsckObjects=true fetch.writeCommitGraph=false fetch.prune=false protocol.file.allow=always";

/// Runs git at the project's top, and returns its output without the final newline.
pub(super) fn git<'a>(
    project: &Project,
    words: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Vec<u8>> {
    let mut git = Command::new("git");
    // `GIT_*` variables may point to another repository, as they do when errand runs in a hook.
    for (name, _) in std::env::vars_os() {
        let is_kept =
            ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH"]
                .iter()
                .any(|it| name == *it);
        if name.as_bytes().starts_with(b"GIT_") && !is_kept {
            git.env_remove(name);
        }
    }
    git.args(SETTINGS.split_whitespace().flat_map(|it| ["-c", it]))
        .args(words.into_iter().map(OsStr::from_bytes));
    git.current_dir(&project.top)
        .env("HOME", project.home())
        .env("GIT_NO_LAZY_FETCH", "1")
        .process_group(0);
    let mut output = git.output().map_err(|why| Error::io("git", &why))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr).trim().replace(char::is_control, " ");
        return Err(Error::new(ErrorKind::Other, format!("git says: {said:.600}")));
    }
    output.stdout.pop_if(|byte| *byte == b'\n');
    Ok(output.stdout)
}
