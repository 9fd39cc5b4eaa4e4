//! Runs the host's git in the owner's repository, with no hook and no upkeep.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use errand_core::{Error, ErrorKind, Result};

use super::project::Project;

const SETTINGS: &str = "core.hooksPath=/dev/null core.fsmonitor=false gc.auto=0 maintenance.auto=false \
    fetch.fsckObjects=true fetch.writeCommitGraph=false fetch.prune=false protocol.file.allow=always";

/// git's output, less the last line's end. It runs at the project's top.
pub(super) fn git<'a>(
    project: &Project,
    words: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Vec<u8>> {
    let mut git = Command::new("git");
    // Such variables name another repository, as they do in a hook.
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
