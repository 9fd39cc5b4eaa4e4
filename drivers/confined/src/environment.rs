//! The variables that enter the sandbox, where any process can read them in `/proc`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use errand_core::{DEFAULT_PATH, is_secret};

use crate::options::Options;

/// Variables that refer to things which the sandbox lacks: the host's sockets, temporary files and
/// proxies.
const OF_THE_HOST: &str = "SSH_AUTH_SOCK SSH_AGENT_PID GPG_AGENT_INFO DBUS_SESSION_BUS_ADDRESS DISPLAY \
    WAYLAND_DISPLAY XAUTHORITY XDG_RUNTIME_DIR TMUX STY DOCKER_HOST \
    TMPDIR TMP TEMP HTTP_PROXY HTTPS_PROXY ALL_PROXY FTP_PROXY NO_PROXY GIT_CONFIG_GLOBAL ERRAND_CONFIG";

/// Whether the text has a URL with something before an `@`, other than a bare name for SSH.
pub fn has_a_password(text: &str) -> bool {
    text.match_indices("://").any(|(at, _)| {
        let authority = text[at + 3..].split(['/', ' ']).next().unwrap_or_default();
        authority
            .split_once('@')
            .is_some_and(|(user, _)| user.contains(':') || !text[..at].ends_with("ssh"))
    })
}

/// `programs` are the directories that `PATH` must have.
pub fn variables(
    options: &Options,
    home: &Path,
    programs: Vec<PathBuf>,
) -> BTreeMap<OsString, OsString> {
    let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
    variables.retain(|name, value| {
        let name = name.to_string_lossy();
        !is_secret(&name)
            && !name.is_empty()
            && !name.contains('=')
            && !OF_THE_HOST.split_whitespace().any(|it| it.eq_ignore_ascii_case(&name))
            && !options.settings.boundary.secrets.iter().any(|it| *it == name)
            && !has_a_password(&value.to_string_lossy())
    });
    // git fails if `GIT_CONFIG_COUNT` includes a missing entry, and an entry with a credential has
    // just been removed. So remove them all.
    let is_gits = |name: &OsString| name.to_string_lossy().starts_with("GIT_CONFIG_");
    variables.retain(|name, _| !is_gits(name));
    variables.insert("HOME".into(), home.into());
    variables.insert("ENV".into(), home.join(".shrc").into());
    // Hard links from a cache to the project are impossible, and uv would warn about it each time.
    variables.entry("UV_LINK_MODE".into()).or_insert("copy".into());
    let path =
        std::env::join_paths(path(options, programs)).unwrap_or_else(|_| DEFAULT_PATH.into());
    variables.extend(["PATH", "ERRAND_PATH"].map(|name| (name.into(), path.clone())));
    variables
}

pub fn path_of_the_host(options: &Options) -> Vec<PathBuf> {
    std::env::split_paths(&options.settings.variable("PATH").unwrap_or_else(|| DEFAULT_PATH.into()))
        .collect()
}

/// Toolchains go ahead of the system's directories, and behind an activated environment.
fn path(options: &Options, mut missing: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut path = path_of_the_host(options);
    let is_system = |dir: &PathBuf| {
        dir.ends_with("snap/bin") || std::env::split_paths(DEFAULT_PATH).any(|it| it == *dir)
    };
    let place = path.iter().position(is_system).unwrap_or(path.len());
    missing.retain(|dir| !path.contains(dir));
    path.splice(place..place, missing);
    path
}
