//! The user's own toolchains, without their credentials.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use errand_core::internal::is_secret;

use crate::environment::has_a_password;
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
const ACTIVATED: &[&str] = &["VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT"];
/// What cargo has downloaded, and how deep in each directory one download is.
const DOWNLOADS: &[(&str, u8)] = &[
    ("registry/index", 1),
    ("registry/cache", 2),
    ("registry/src", 2),
    ("git/db", 1),
    ("git/checkouts", 1),
];
/// Where the sandbox sees those, if it can add to them.
const SHARED: &str = "/dev/.errand/cargo";

/// `home` is the private one, on the host.
pub fn offer(layout: &mut Layout, options: &Options, home: &Path) -> io::Result<()> {
    let usual = DIRECTORIES.split_whitespace().map(|name| options.home.join(name));
    let movable = MOVABLE.iter().map(|(variable, usual)| options.directory(variable, usual));
    let activated =
        ACTIVATED.iter().filter_map(|name| options.settings.variable(name)).map(PathBuf::from);
    let condas = CONDAS.iter().map(|name| options.home.join(name));
    for path in usual.chain(movable).chain(activated).chain(condas).filter(|it| it.is_absolute()) {
        if layout.offer(&path, options) {
            layout.protect(&path.join(".condarc"), Mount::Hidden);
        }
    }
    copy_shims(layout, options, &home.with_file_name("shims"))?;

    let cargo = options.directory("CARGO_HOME", ".cargo");
    let is_private = matches!(layout.at(&layout.home), Some(Mount::Private(_)));
    let Some(own) =
        cargo.strip_prefix(&options.home).ok().filter(|_| is_private).map(|it| home.join(it))
    else {
        layout.offer(&cargo, options);
        return Ok(());
    };
    if !layout.offer(&cargo.join("bin"), options) && !cargo.exists() {
        return Ok(());
    }
    fs::create_dir_all(&own)?;
    let is_open =
        |path: &Path| !options.hidden.iter().any(|hidden| real(path).starts_with(real(hidden)));
    for name in
        ["config", "config.toml", "env"].into_iter().filter(|name| is_open(&cargo.join(name)))
    {
        if let Ok(text) = fs::read_to_string(cargo.join(name)) {
            fs::write(own.join(name), without_credentials(&text))?;
        }
    }
    for &(name, depth) in DOWNLOADS {
        let (source, shared) = (cargo.join(name), Path::new(SHARED).join(name));
        if options.settings.boundary.egress.is_none() {
            layout.offer(&source, options);
        } else if source.is_dir()
            && is_open(&source)
            && !layout.passes_a_writable_directory(&source)
        {
            link_each(&source, &shared, &own.join(name), depth)?;
            layout.mounts.insert(shared, Mount::Elsewhere(source));
        }
    }
    Ok(())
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

fn without_credentials(config: &str) -> String {
    let is_harmless = |line: &&str| {
        let sets_a_secret = line.rsplit_once('=').is_some_and(|(names, _)| is_secret(names));
        !sets_a_secret && !has_a_password(line)
    };
    config.lines().filter(is_harmless).flat_map(|line| [line, "\n"]).collect()
}

/// Fills `own` with links to what `source` holds, as the sandbox will see that at `shared`.
fn link_each(source: &Path, shared: &Path, own: &Path, depth: u8) -> io::Result<()> {
    if depth == 0 {
        return symlink(shared, own);
    }
    fs::create_dir_all(own)?;
    for name in fs::read_dir(source).into_iter().flatten().flatten().map(|it| it.file_name()) {
        link_each(&source.join(&name), &shared.join(&name), &own.join(&name), depth - 1)?;
    }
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
