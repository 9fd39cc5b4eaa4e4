//! Adapts the system's files so that they work in the sandbox as they do outside. Also hides
//! secrets and admits devices.

use std::collections::BTreeSet;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, io};

use errand_core::host::detached;
use errand_core::{Error, ErrorKind, Result};
use rustix::process::{getegid, geteuid};

use crate::layout::{Layout, Mount, real};
use crate::options::{DEVICES, HIDDEN, Options};

/// Credential files under the home. They need hiding only if the user has made the home visible.
const CREDENTIALS: &str = ".ssh .gnupg .aws .azure .kube .docker .netrc .pgpass .npmrc .pypirc \
    .git-credentials .config/gh .config/gcloud .config/git/credentials";
/// The most paths that patterns may hide. bubblewrap needs some milliseconds for each hundred
/// mounts, and accepts at most three thousand.
const MAX_MATCHES: usize = 1000;

/// Adds the user's account to copies of `/etc/passwd` and `/etc/group`. An account from LDAP or
/// systemd-homed is looked up through a socket, which the sandbox lacks. `private` is the session's
/// directory.
pub fn name_the_account(layout: &mut Layout, private: &Path) -> io::Result<()> {
    let groups = || {
        rustix::process::getgroups()
            .unwrap_or_default()
            .into_iter()
            .chain([getegid()])
            .map(|it| it.as_raw())
    };
    for (name, ids) in [("passwd", vec![geteuid().as_raw()]), ("group", groups().collect())] {
        let file = real(&Path::new("/etc").join(name));
        let Ok(mut text) = fs::read(&file) else { continue };
        let listed = BTreeSet::from_iter(
            text.split(|it| *it == b'\n').filter_map(|line| line.split(|it| *it == b':').nth(2)),
        );
        let missing = BTreeSet::from_iter(
            ids.iter().map(u32::to_string).filter(|id| !listed.contains(id.as_bytes())),
        );
        if missing.is_empty() {
            continue;
        }
        let mut getent = detached("getent");
        let found = getent
            .arg(name)
            .args(missing)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .as_std_mut()
            .output();
        // The second field may hold the hash of a password.
        for line in String::from_utf8_lossy(&found.map(|it| it.stdout).unwrap_or_default()).lines()
        {
            if let [account, _, rest] = Vec::from_iter(line.splitn(3, ':'))[..] {
                text.extend(
                    format!(
                        "{}{account}:x:{rest}\n",
                        if text.ends_with(b"\n") { "" } else { "\n" }
                    )
                    .bytes(),
                );
            }
        }
        fs::write(private.join(name), text)?;
        layout.mounts.insert(file, Mount::Elsewhere(private.join(name)));
    }
    Ok(())
}

/// Replaces the system's included ssh config files with copies that the user owns. In an
/// unprivileged sandbox root's files appear to belong to nobody, and ssh refuses to include them.
pub fn copy_ssh_config(layout: &mut Layout, private: &Path) -> io::Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    for (index, dir) in
        ["/etc/ssh/ssh_config.d", "/usr/etc/ssh/ssh_config.d"].map(Path::new).iter().enumerate()
    {
        let files = Vec::from_iter(fs::read_dir(dir).into_iter().flatten().flatten());
        if !files.is_empty() && layout.is_visible(&real(dir)) {
            let own = private.join(format!("ssh-{index}"));
            fs::create_dir(&own)?;
            files.iter().try_for_each(|file| copy(&file.path(), &own.join(file.file_name())))?;
            layout.mounts.insert(real(dir), Mount::Elsewhere(own));
        }
    }
    // Fedora's files include this one.
    let policy = real("/etc/crypto-policies/back-ends/openssh.config".as_ref());
    if policy.is_file() && layout.is_visible(&policy) {
        copy(&policy, &private.join("ssh-policy"))?;
        layout.mounts.insert(policy, Mount::Elsewhere(private.join("ssh-policy")));
    }
    Ok(())
}

/// Copies a file with a fixed mode, whatever the umask, since ssh refuses a group-writable file.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    errand_autorun::files::replace(to, &fs::read(from).unwrap_or_default())
}

pub fn admit_devices(layout: &mut Layout, options: &Options) {
    let listed = options
        .devices
        .iter()
        .map(|it| (it.display().to_string(), Vec::from_iter(it.exists().then(|| it.clone()))));
    for (entry, found) in
        listed.chain(options.device_patterns.iter().map(|it| (it.text.clone(), it.find())))
    {
        if found.is_empty() {
            layout
                .notices
                .push(format!("{entry} in {} does not exist, so it was left out.", DEVICES.name));
        }
        for path in found {
            // The sandbox's own `/dev` holds errand's files, so the host's is shown piece by piece.
            let pieces = match path == Path::new("/dev") {
                true => fs::read_dir(&path)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|it| it.path())
                    .collect(),
                false => vec![path],
            };
            let is_own = |it: &PathBuf| {
                ["pts", "ptmx", "shm", "fd", "stdin", "stdout", "stderr", "core", "log"]
                    .iter()
                    .any(|name| it.ends_with(name))
            };
            layout.mounts.extend(
                pieces
                    .into_iter()
                    .filter(|it| it.exists() && !is_own(it))
                    .map(|it| (it, Mount::Device)),
            );
        }
    }
}

/// The directories from which errand takes its settings, or in which it keeps its state.
pub fn errands_directories(options: &Options) -> Result<[PathBuf; 3]> {
    let config = options.directory("XDG_CONFIG_HOME", ".config").join("errand");
    Ok([options.settings.state_dir()?, config, options.directory("HERMES_HOME", ".hermes")])
}

/// Hides what must not be read, wherever it is visible.
pub fn hide_secrets(layout: &mut Layout, options: &Options) -> Result<()> {
    let mut secret = Vec::from(errands_directories(options)?);
    let cargo = options.directory("CARGO_HOME", ".cargo");
    secret.extend(["credentials", "credentials.toml"].map(|name| cargo.join(name)));
    secret.extend(CREDENTIALS.split_whitespace().map(|name| layout.home.join(name)));
    secret.extend(options.settings.boundary.config_file.clone());
    secret.extend(options.settings.boundary.audit_log.clone());
    secret.extend(dotenv(options));
    secret
        .extend(sockets_of_the_host().into_iter().filter(|it| it.is_absolute() && is_a_socket(it)));
    if geteuid().is_root() {
        closed_to_others("/etc".as_ref(), &mut secret);
    }
    for path in secret {
        layout.protect(&path, Mount::Hidden);
    }
    for path in &options.hidden {
        if !path.exists() {
            layout.notices.push(format!(
                "{} in {} does not exist yet.",
                path.display(),
                HIDDEN.name
            ));
        }
        layout.cover(path, Mount::Hidden);
    }
    for pattern in &options.hidden_patterns {
        let found = pattern.find();
        if found.len() > MAX_MATCHES {
            let why = format!(
                "{} in {} matches {} paths, and errand hides up to {MAX_MATCHES}: name their directory",
                pattern.text,
                HIDDEN.name,
                found.len()
            );
            return Err(Error::new(ErrorKind::Config, why));
        }
        for path in found.iter().map(|it| real(it)) {
            // A name pattern still matches if the directory is moved, so the directory need not be
            // pinned.
            if pattern.is_a_name && layout.is_visible(&path) && !layout.mounts.contains_key(&path) {
                layout.covers.insert(path, Mount::Hidden);
            } else {
                layout.cover(&path, Mount::Hidden);
            }
        }
    }
    Ok(())
}

/// The file beside errand's config from which it takes variables. A directory of that name is a
/// venv.
pub fn dotenv(options: &Options) -> Option<PathBuf> {
    let file = options.settings.boundary.config_file.as_ref()?.with_file_name(".env");
    (!file.is_dir()).then_some(file)
}

pub fn is_a_socket(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket())
}

/// The paths, as their programs gave them, of the sockets that listen outside the sandbox. A
/// read-only mount does not stop a connection to one.
pub fn sockets_of_the_host() -> BTreeSet<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    // The path is the eighth column, and those before it are padded with blanks.
    let path_in = |line: &str| {
        Some((0..7).try_fold(line, |rest, _| Some(rest.trim_start().split_once(' ')?.1))?.into())
    };
    String::from_utf8_lossy(&table).lines().skip(1).filter_map(path_in).collect()
}

/// Collects the paths that other users cannot read. Root owns the system's secrets, so it could
/// read them even without capabilities.
fn closed_to_others(directory: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        match entry
            .file_type()
            .ok()
            .filter(|kind| !kind.is_symlink())
            .and_then(|_| entry.metadata().ok())
        {
            Some(about) if about.mode() & 0o004 == 0 => found.push(entry.path()),
            Some(about) if about.is_dir() => closed_to_others(&entry.path(), found),
            _ => {}
        }
    }
}
