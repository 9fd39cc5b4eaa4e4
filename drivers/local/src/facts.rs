//! The facts of this machine, found without starting a process, except on a Mac.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use errand_core::{DEFAULT_PATH, Facts};
use errand_native::Environment;
use rustix::fs::Access;

pub(crate) fn gather(env: &Environment, scratch_dir: &str) -> Facts {
    let text = |path: PathBuf| path.into_os_string().into_string().ok();
    let system = rustix::system::uname();
    let mut facts = Facts::default();
    facts.id = system.nodename().to_string_lossy().into_owned();
    facts.os = system.sysname().to_string_lossy().into_owned();
    facts.env = env
        .iter()
        .filter_map(|(name, value)| Some((name.to_str()?.to_owned(), value.to_str()?.to_owned())))
        .collect();
    let home = facts.env.get("HOME").filter(|home| !home.is_empty()).cloned();
    facts.home = home.or_else(|| text(std::env::home_dir()?)).unwrap_or_else(|| "/".to_owned());
    facts.cwd = std::env::current_dir().ok().and_then(text).unwrap_or_else(|| {
        let why = "the launch directory is gone or its name is not UTF-8";
        facts.notices.push(format!("{why}, so commands start in {}", facts.home));
        facts.home.clone()
    });
    let path = facts.env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
    facts.bash = find("bash", path).or_else(|| find("bash", DEFAULT_PATH));
    facts.python = find("python3", path).filter(|python| !is_apples_stub(python));
    facts.helper = crate::helper::command();
    facts.scratch_dir = scratch_dir.to_owned();
    facts
}

fn find(program: &str, path: &str) -> Option<String> {
    path.split(':')
        .filter(|dir| dir.starts_with('/'))
        .map(|dir| format!("{}/{program}", dir.trim_end_matches('/')))
        .find(|file| Path::new(file).is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok())
}

/// Whether this is Apple's stub python3. Without the developer tools, it only opens a dialog that
/// offers to install them.
fn is_apples_stub(python: &str) -> bool {
    let selector = Path::new(python).with_file_name("xcode-select");
    let ask = || Command::new(&selector).arg("-p").stdin(Stdio::null()).output();
    selector.exists() && ask().is_ok_and(|answer| !answer.status.success())
}
