//! What a strict script may open, as Landlock's rules.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    path_beneath_rules,
};

/// The last version of Landlock whose rights are all about the contents and names of files.
const VERSION: ABI = ABI::V3;

/// Only these parts of a prefix are readable, since projects may live in `/usr/src`.
const IN_A_PREFIX: &str = "bin sbin lib lib32 lib64 libexec share ssl pyvenv.cfg";
const IN_ETC: &str = "alternatives ca-certificates fonts gai.conf group host.conf hosts \
    ld.so.cache ld-musl-x86_64.path ld-musl-aarch64.path locale.alias localtime mime.types \
    nsswitch.conf os-release passwd pki/ca-trust pki/tls/certs protocols python3 resolv.conf \
    services ssl/cert.pem ssl/certs ssl/openssl.cnf timezone";
const OF_THE_SYSTEM: &str = "dev/random dev/urandom nix/store proc/cpuinfo proc/meminfo proc/self \
    proc/stat sys/devices/system/cpu";

/// Restricts this process and its children. Returns false if the kernel has no Landlock.
pub(super) fn confine(
    run_dir: &Path,
    hidden: &[OsString],
    prefixes: &[OsString],
    imports: &[OsString],
) -> bool {
    use AccessFs::{MakeReg, ReadFile, RemoveFile, Truncate, WriteFile};

    let hidden = Vec::from_iter(real(hidden));
    let (read, all) = (AccessFs::from_read(VERSION), AccessFs::from_all(VERSION));
    let (of_files, devices) = (ReadFile | WriteFile | Truncate, ["null", "zero", "full"]);
    let rules = [
        (readable(&hidden, prefixes, imports), read),
        (devices.map(|name| Path::new("/dev").join(name)).into(), of_files),
        // multiprocessing keeps its semaphores here.
        (around("/dev/shm".into(), &hidden), of_files | MakeReg | RemoveFile),
        (vec![run_dir.into()], all),
        // These are the certificates of the egress proxy.
        (vec![run_dir.with_file_name("ca.pem")], ReadFile.into()),
    ];
    let restrict = || -> Result<_, RulesetError> {
        let rules = rules.into_iter().flat_map(|(paths, access)| path_beneath_rules(paths, access));
        Ruleset::default().handle_access(all)?.create()?.add_rules(rules)?.restrict_self()
    };
    restrict().is_ok_and(|status| status.ruleset != RulesetStatus::NotEnforced)
}

/// Returns the paths that Python must be able to read in order to run.
fn readable(hidden: &[PathBuf], prefixes: &[OsString], imports: &[OsString]) -> Vec<PathBuf> {
    fn under<'a>(dir: &'a Path, names: &'a str) -> impl Iterator<Item = PathBuf> {
        names.split_whitespace().map(|name| dir.join(name))
    }
    let usual = ["/", "/usr", "/usr/local"].into_iter().map(Path::new);
    let prefixes = usual.chain(prefixes.iter().map(Path::new));
    let system = under("/etc".as_ref(), IN_ETC).chain(under("/".as_ref(), OF_THE_SYSTEM));
    let mut paths = BTreeSet::from_iter(real(prefixes.flat_map(|it| under(it, IN_A_PREFIX))));
    paths.extend(real(system));
    // An editable install puts a project on the import path. Leave out what is in a hidden
    // directory.
    let is_private =
        |path: &PathBuf| hidden.iter().any(|dir| dir.parent().is_some() && path.starts_with(dir));
    paths.extend(real(imports).filter(|path| !is_private(path)));
    paths.into_iter().flat_map(|path| around(path, hidden)).collect()
}

/// Those of `paths` that exist, with their links resolved.
fn real(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> impl Iterator<Item = PathBuf> {
    paths.into_iter().filter_map(|path| path.as_ref().canonicalize().ok())
}

/// Returns paths that cover all of `path` except the hidden directories in it.
fn around(path: PathBuf, hidden: &[PathBuf]) -> Vec<PathBuf> {
    if hidden.contains(&path) {
        return Vec::new();
    }
    if !hidden.iter().any(|dir| dir.starts_with(&path)) {
        return vec![path];
    }
    let entries = path.read_dir().into_iter().flatten().flatten();
    let beside = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
    beside.flat_map(|entry| around(entry.path(), hidden)).collect()
}
