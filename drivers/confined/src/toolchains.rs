//! The user's own toolchains and package caches, without their credentials.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::environment::path_of_the_host;
use crate::home::{Home, WithNoLayer};
use crate::layout::{Layout, Mount, real};
use crate::options::Options;

/// The variables that move a tool's directory, each with the usual place. `$NAME` at the start of a
/// path, here and below, stands for such a directory, and any other path starts at the home.
const MOVABLE: &[(&str, &str)] = &[
    ("XDG_CACHE_HOME", ".cache"),
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("XDG_STATE_HOME", ".local/state"),
    ("CARGO_HOME", ".cargo"),
    ("GOPATH", "go"),
    ("GRADLE_USER_HOME", ".gradle"),
    ("BUN_INSTALL", ".bun"),
    ("npm_config_cache", ".npm"),
    ("NPM_CONFIG_CACHE", ".npm"),
    ("GOCACHE", "$XDG_CACHE_HOME/go-build"),
    ("CARGO_TARGET_DIR", ""),
    ("CCACHE_DIR", ""),
];

/// Toolchains, and downloads that their tools can use without writing. `NAME=` before a path names
/// a variable that may give another.
const TOOLCHAINS: &str = "\
    $CARGO_HOME/bin $CARGO_HOME/env $CARGO_HOME/registry $CARGO_HOME/git RUSTUP_HOME=.rustup \
    .local/bin .local/lib PYENV_ROOT=.pyenv .local/pipx PIPX_HOME=$XDG_DATA_HOME/pipx \
    UV_PYTHON_INSTALL_DIR=$XDG_DATA_HOME/uv/python $XDG_DATA_HOME/virtualenvs WORKON_HOME=.virtualenvs \
    UV_TOOL_DIR=$XDG_DATA_HOME/uv/tools POETRY_HOME=$XDG_DATA_HOME/pypoetry \
    $XDG_CONFIG_HOME/pypoetry/config.toml $XDG_CACHE_HOME/pypoetry/virtualenvs .conda/envs miniconda3 \
    anaconda3 miniforge3 mambaforge MAMBA_ROOT_PREFIX=micromamba .pixi/bin .pixi/envs \
    NVM_DIR=.nvm FNM_DIR=$XDG_DATA_HOME/fnm .fnm VOLTA_HOME=.volta PNPM_HOME=$XDG_DATA_HOME/pnpm \
    $BUN_INSTALL/bin $BUN_INSTALL/install/global .deno/bin .yarn/bin $XDG_CONFIG_HOME/yarn/global \
    COREPACK_HOME=$XDG_CACHE_HOME/node/corepack PLAYWRIGHT_BROWSERS_PATH=$XDG_CACHE_HOME/ms-playwright \
    $XDG_CACHE_HOME/puppeteer GOBIN=$GOPATH/bin $GOPATH/pkg/sumdb GOMODCACHE=$GOPATH/pkg/mod sdk \
    .m2/repository .m2/wrapper .sdkman/candidates $GRADLE_USER_HOME/jdks RBENV_ROOT=.rbenv .rubies \
    .gem/ruby $XDG_DATA_HOME/gem/ruby GEM_HOME= MISE_DATA_DIR=$XDG_DATA_HOME/mise \
    $XDG_STATE_HOME/mise/trusted-configs ASDF_DATA_DIR=.asdf .tool-versions .nix-profile \
    $XDG_STATE_HOME/nix/profile .guix-profile DOTNET_ROOT= .dotnet/tools NUGET_PACKAGES=.nuget/packages \
    .ghcup .opam .juliaup VIRTUAL_ENV= CONDA_PREFIX= JAVA_HOME= GOROOT= \
    SSL_CERT_FILE= CURL_CA_BUNDLE= REQUESTS_CA_BUNDLE= PIP_CERT= GIT_SSL_CAINFO= CARGO_HTTP_CAINFO= \
    NODE_EXTRA_CA_CERTS=";

/// Caches whose tools must be able to write there.
const CACHES: &str = "\
    UV_CACHE_DIR=$XDG_CACHE_HOME/uv PIP_CACHE_DIR=$XDG_CACHE_HOME/pip $XDG_CACHE_HOME/pypoetry/artifacts \
    $XDG_CACHE_HOME/pypoetry/cache PRE_COMMIT_HOME=$XDG_CACHE_HOME/pre-commit \
    $npm_config_cache/_cacache $npm_config_cache/_npx $NPM_CONFIG_CACHE/_cacache $XDG_CACHE_HOME/pnpm \
    YARN_CACHE_FOLDER=$XDG_CACHE_HOME/yarn .yarn/berry/cache $BUN_INSTALL/install/cache \
    DENO_DIR=$XDG_CACHE_HOME/deno $GRADLE_USER_HOME/caches/modules-2 $GRADLE_USER_HOME/wrapper \
    $XDG_CACHE_HOME/composer";

/// The path that an entry of the lists stands for.
pub fn locate(entry: &str, options: &Options) -> Option<PathBuf> {
    let (variable, usual) = entry.split_once('=').unwrap_or(("", entry));
    let named =
        Some(variable).filter(|it| !it.is_empty()).and_then(|it| options.settings.variable(it));
    // GOPATH is a list, whose first directory gets the downloads.
    let named =
        named.and_then(|it| std::env::split_paths(&it).next()).filter(|it| it.is_absolute());
    named.or_else(|| {
        match usual.strip_prefix('$').map(|it| it.split_once('/').unwrap_or((it, ""))) {
            Some((variable, rest)) => {
                let usual = MOVABLE.iter().find(|it| it.0 == variable)?.1;
                Some(locate(&format!("{variable}={usual}"), options)?.join(rest))
            }
            None => (!usual.is_empty()).then(|| options.home.join(usual)),
        }
    })
}

/// Shows the toolchains, the caches and `more`. Returns the directories that need a writable layer.
pub fn offer(
    layout: &mut Layout,
    options: &Options,
    home: &Home,
    more: Vec<PathBuf>,
) -> io::Result<Vec<(PathBuf, WithNoLayer)>> {
    for (variable, _) in MOVABLE {
        if let Some(dir) = locate(&format!("{variable}="), options) {
            home.mount_private_dir(layout, &dir)?;
        }
    }
    // A parent comes first, so that what lies in it needs no mount of its own.
    let mut all = BTreeMap::new();
    for (list, with_no_layer) in
        [(TOOLCHAINS, WithNoLayer::ReadOnly), (CACHES, WithNoLayer::Absent)]
    {
        for entry in list.split_whitespace() {
            let Some(path) = locate(entry, options) else { continue };
            if path.exists() {
                all.insert((real(&path), path), with_no_layer);
            } else if with_no_layer == WithNoLayer::Absent || entry.starts_with("GOMODCACHE") {
                home.mount_private_dir(layout, &path)?;
            }
        }
    }
    let on_the_path = path_of_the_host(options);
    // `rustup toolchain link` makes a link to a toolchain that lies elsewhere.
    let linked = fs::read_dir(options.directory("RUSTUP_HOME", ".rustup").join("toolchains"))
        .into_iter()
        .flatten()
        .flatten();
    let linked = linked
        .map(|it| it.path())
        .filter(|it| !layout.passes_a_writable_directory(it))
        .map(|it| real(&it));
    let linked = Vec::from_iter(linked);
    let others =
        more.into_iter().chain(linked).chain(on_the_path.iter().filter_map(|it| installation(it)));
    all.extend(others.filter(|it| it.exists()).map(|it| ((real(&it), it), WithNoLayer::ReadOnly)));
    let mut layered = BTreeMap::new();
    for ((target, path), with_no_layer) in all {
        let is_the_systems = layout.is_visible(&target);
        if layout.offer(&path, options) {
            let settings = path.join(".condarc");
            if settings.exists() {
                layout.protect(&settings, Mount::Hidden);
            }
            layered.extend((!is_the_systems).then_some((target, with_no_layer)));
        }
    }
    // fnm and Nix put a link on `PATH`, which leads to what is visible now.
    for dir in on_the_path.iter().filter(|it| it.is_absolute()) {
        if real(dir) != *dir && layout.at(&real(dir)) == Some(&Mount::ReadOnly) {
            layout.offer(dir, options);
        }
    }
    Ok(layered.into_iter().collect())
}

/// What the programs in a directory of `PATH` need: their environment, or else only that directory.
fn installation(dir: &Path) -> Option<PathBuf> {
    let is_for_programs =
        dir.is_absolute() && ["bin", "sbin", "shims"].iter().any(|name| dir.ends_with(name));
    let prefix = dir.parent().filter(|_| is_for_programs)?;
    let is_an_environment =
        ["pyvenv.cfg", "conda-meta", "lib/node_modules", "pkg/tool", "lib/jrt-fs.jar"]
            .iter()
            .any(|sign| prefix.join(sign).exists());
    // Never show all of `.local`, which also holds the user's data.
    Some(if is_an_environment && !prefix.ends_with(".local") { prefix } else { dir }.into())
}

/// The directories that the user's login files would add to `PATH`. The sandbox does not get those
/// files, since they hold secrets.
pub fn programs(options: &Options) -> Vec<PathBuf> {
    let pyenv = options.directory("PYENV_ROOT", ".pyenv");
    let usual = [pyenv.join("shims"), pyenv.join("bin")]
        .into_iter()
        .chain(default_node(options))
        .filter(|it| it.is_dir());
    // The sandbox may install into these two.
    let cargo = options.directory("CARGO_HOME", ".cargo").join("bin");
    [cargo]
        .into_iter()
        .chain(usual)
        .chain([options.home.join(".local/bin")])
        .chain(snaps(options))
        .collect()
}

/// The `bin` directories of classic snaps. A snap's launcher needs privileges, but the programs of
/// a toolchain snap can run directly from their own directory.
fn snaps(options: &Options) -> Vec<PathBuf> {
    let launchers = path_of_the_host(options).into_iter().find(|it| it.ends_with("snap/bin"));
    let all =
        launchers.iter().flat_map(|it| fs::read_dir(it.with_file_name(""))).flatten().flatten();
    let is_classic = |snap: &PathBuf| {
        fs::read_to_string(snap.join("meta/snap.yaml"))
            .is_ok_and(|it| it.lines().any(|line| line == "confinement: classic"))
    };
    let is_launched = |dir: &PathBuf| {
        let mut programs = fs::read_dir(dir).into_iter().flatten().flatten();
        programs.any(|program| launchers.iter().any(|it| it.join(program.file_name()).is_symlink()))
    };
    all.map(|snap| snap.path().join("current"))
        .filter(is_classic)
        .map(|it| it.join("bin"))
        .filter(is_launched)
        .collect()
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
