//! The user's own toolchains, without their credentials.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::layout::{Layout, Mount, real};
use crate::options::Options;

/// Under the home.
const DIRECTORIES: &str = ".local/bin .local/lib .local/pipx .local/share/pipx .local/share/uv/python \
    .local/share/uv/tools .local/share/virtualenvs .virtualenvs .cache/pypoetry/virtualenvs \
    .local/share/mise .local/share/fnm .volta .asdf .tool-versions .rbenv .sdkman/candidates \
    .bun/bin .deno/bin go/bin .conda/envs";
/// Each has its variable, and its usual place under the home.
const MOVABLE: &[(&str, &str)] =
    &[("RUSTUP_HOME", ".rustup"), ("PYENV_ROOT", ".pyenv"), ("NVM_DIR", ".nvm")];
const CONDAS: &[&str] = &["miniconda3", "anaconda3", "miniforge3", "mambaforge"];
/// Variables that name an active environment, or the certificates that clients trust.
const NAMING: &str = "VIRTUAL_ENV CONDA_PREFIX JAVA_HOME GOROOT SSL_CERT_FILE CURL_CA_BUNDLE \
    REQUESTS_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO CARGO_HTTP_CAINFO NODE_EXTRA_CA_CERTS";

/// `private` is the session's directory on the host.
pub fn offer(layout: &mut Layout, options: &Options, private: &Path) -> io::Result<()> {
    let usual = DIRECTORIES.split_whitespace().map(|name| options.home.join(name));
    let movable = MOVABLE.iter().map(|(variable, usual)| options.directory(variable, usual));
    let activated = NAMING
        .split_whitespace()
        .filter_map(|name| options.settings.variable(name))
        .map(PathBuf::from);
    let condas = CONDAS.iter().map(|name| options.home.join(name));
    for path in usual.chain(movable).chain(activated).chain(condas).filter(|it| it.is_absolute()) {
        if layout.offer(&path, options) {
            layout.protect(&path.join(".condarc"), Mount::Hidden);
        }
    }
    copy_shims(layout, options, &private.join("shims"))?;
    crate::cargo::offer(layout, options, &private.join("cargo"))
}

/// pyenv rewrites its shims after each `pip install`, and makes that fail if it cannot.
fn copy_shims(layout: &mut Layout, options: &Options, own: &Path) -> io::Result<()> {
    let shims = real(&options.directory("PYENV_ROOT", ".pyenv").join("shims"));
    if !shims.is_dir() || layout.at(&shims) != Some(&Mount::ReadOnly) {
        return Ok(());
    }
    fs::create_dir(own)?;
    for shim in fs::read_dir(&shims)?.flatten() {
        // A name with a dot is the lock of a rewrite that is under way.
        if !shim.file_name().to_string_lossy().starts_with('.') && shim.file_type()?.is_file() {
            let _ = fs::copy(shim.path(), own.join(shim.file_name()));
        }
    }
    layout.mounts.insert(shims, Mount::Private(own.into()));
    Ok(())
}

/// What the user's login files would put on `PATH`. The sandbox lacks those, since they hold secrets.
pub fn programs(options: &Options) -> Vec<PathBuf> {
    let pyenv = options.directory("PYENV_ROOT", ".pyenv");
    let usual = [
        options.directory("CARGO_HOME", ".cargo").join("bin"),
        pyenv.join("shims"),
        pyenv.join("bin"),
        options.home.join(".local/bin"),
    ];
    usual.into_iter().chain(default_node(options)).filter(|it| it.is_dir()).collect()
}

/// nvm's default, or else its newest.
fn default_node(options: &Options) -> Option<PathBuf> {
    let nvm = options.directory("NVM_DIR", ".nvm");
    let numbers = |text: &str| {
        Vec::from_iter(
            text.trim().trim_start_matches('v').split('.').map_while(|it| it.parse::<u32>().ok()),
        )
    };
    let wanted = numbers(&fs::read_to_string(nvm.join("alias/default")).unwrap_or_default());
    let newest = fs::read_dir(nvm.join("versions/node")).ok()?.flatten().max_by_key(|entry| {
        let version = numbers(&entry.file_name().to_string_lossy());
        (version.starts_with(&wanted), version)
    });
    Some(newest?.path().join("bin"))
}
