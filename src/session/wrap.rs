//! Derives the config in which a whole agent runs in a sandbox, using that agent's profile.

mod reach;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use errand_autorun::files::real;
use errand_core::host::blocking;
use errand_core::{Error, ErrorKind, ExecRequest, Leftovers, OpenRequest, Result, Settings, keys};
use serde_json::Value;

use self::reach::ProfileAccess;
use super::Session;
use super::builder::all_keys;
use super::profiles::Profile;
use crate::Config;
use crate::network::{ALLOW, ENFORCE, PRIVATE_HOSTS, Pattern, SECRETS};
use crate::targets::checkpoints::ENABLED;
use crate::targets::checkpoints::workspaces::{WORKSPACE, Workspaces};
use crate::targets::drivers::{self, BACKEND};

const READABLE: &str = "terminal.confined_readable";
/// The default lease, in seconds. It is how long a program suspended by Ctrl-Z waits for its user.
const LEASE: u32 = 7 * 86_400;

/// What to wrap, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WrapOptions {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// The name of its workspace and its home. The default is the program's name, with a number
    /// added if another wrapped program is using that name.
    pub name: Option<String>,
    /// The profile to use, if not the one of the program's name.
    pub profile: Option<String>,
    /// More hosts that it may reach.
    pub allow: Vec<String>,
    /// Whether it works directly in the project instead of in a copy.
    pub direct: bool,
}

/// A program that is ready to run in a sandbox, as `errand wrap` runs it.
#[non_exhaustive]
pub struct Wrapped {
    /// The config from which to build its session.
    pub config: Config,
    /// The name of its workspace.
    pub name: String,
    /// Whether errand has a profile for it.
    pub has_a_profile: bool,
    /// The hosts that it may reach.
    pub hosts: Vec<String>,
    /// Whether the sandbox is prevented from reaching any other host.
    pub is_enforced: bool,
    /// The variables whose values stay on the host.
    pub keys: Vec<String>,
    argv: Vec<String>,
    /// A value that starts with `~/` is in the sandbox's home.
    env: BTreeMap<String, String>,
    /// The user's settings: each path on the host, with its path relative to the sandbox's home.
    sources: Vec<(PathBuf, String)>,
    files: BTreeMap<String, String>,
    _claim: Option<File>,
}

impl Wrapped {
    /// Uses the configured backend, except that `confined` replaces `local`. It does not open the
    /// backend.
    pub fn new(mut config: Config, options: WrapOptions) -> Result<Self> {
        let program = options.command.first().filter(|it| !it.is_empty());
        let program = program.ok_or_else(|| {
            Error::new(ErrorKind::Invalid, "there is no program to wrap: name one")
        })?;
        let own_name = program.rsplit('/').next().unwrap_or_default();
        let profile_name = options.profile.as_deref().unwrap_or(own_name);
        let known = all_keys(drivers::BUILT_IN);
        if config.backend().is_none_or(|it| it == errand_local::DRIVER.name) {
            // A misspelt backend must be refused here too.
            config.check(&known, drivers::OPTIONAL)?;
            config = config.set(BACKEND.name, "confined");
        }
        let mut config = super::targets::without_other_targets(&config);
        let (settings, _) = config.check(&known, drivers::OPTIONAL)?;
        let provider = (drivers::select(drivers::BUILT_IN, &settings)?.build)(&settings)?;
        let found = Profile::find(profile_name, &settings)?;
        if let (None, Some(name)) = (&found, &options.profile) {
            let why = format!("there is no profile `{name:.64}`: add one to wrap.profiles");
            return Err(Error::new(ErrorKind::Config, why));
        }
        let (has_a_profile, mut profile) = (found.is_some(), found.unwrap_or_default());
        let (name, claim) = choose_a_name(&config, &settings, &options, profile_name)?;
        if !options.direct || options.name.is_some() || provider.shows_copies() {
            config = config.set(keys::SANDBOX.name, &*name);
        }
        config = config
            .set(WORKSPACE.name, if options.direct { "direct" } else { "copy" })
            .set(ENABLED.name, true);
        config = config.set_default(keys::LEASE.name, LEASE);

        let home = settings
            .variable("HOME")
            .map(PathBuf::from)
            .or_else(std::env::home_dir)
            .unwrap_or_default();
        let on_the_host = |path: &String| {
            let mut moves = profile.moved_by.iter();
            let moved = moves.find_map(|(variable, usual)| {
                Some(
                    Path::new(&settings.variable(variable)?)
                        .join(Path::new(path).strip_prefix(usual).ok()?),
                )
            });
            moved.unwrap_or_else(|| home.join(path)).components().collect::<PathBuf>()
        };
        let ProfileAccess { mut allow, secrets, private, env: addresses, values } =
            ProfileAccess::of(&profile, &settings, &on_the_host)?;
        Pattern::list(&options.allow)
            .map_err(|why| Error::new(ErrorKind::Config, format!("--allow: {why}")))?;
        allow.extend(options.allow.clone());
        config =
            values.iter().fold(config, |config, (name, value)| config.set_variable(name, value));
        let of_secrets = secrets
            .values()
            .flat_map(|it| it["hosts"].as_array())
            .flatten()
            .filter_map(Value::as_str);
        let hosts = BTreeSet::from_iter(of_secrets.map(String::from).chain(allow.clone()));
        let (keys, is_enforced) = (
            secrets.keys().cloned().collect(),
            provider.can_close_network() && settings.get(&ENFORCE)?,
        );
        if !provider.can_close_network() && !config.has_egress() {
            config = config.set(ENFORCE.name, false);
        }
        config = config
            .set(ALLOW.name, allow)
            .set(SECRETS.name, secrets)
            .set(PRIVATE_HOSTS.name, private);

        if provider.shows_copies() {
            let project = config.project();
            let installed =
                profile.installed.iter().map(on_the_host).chain(installation(program, &settings));
            let is_fit = |it: &PathBuf| {
                it.exists() && !home.starts_with(real(it)) && !project.starts_with(real(it))
            };
            let is_apart = |it: &PathBuf| !it.ancestors().any(|it| real(it).starts_with(&project));
            let paths = installed
                .filter(is_fit)
                .filter(is_apart)
                .filter_map(|it| Some(it.to_str()?.to_owned()));
            let listed = known.into_iter().find(|it| it.name == READABLE);
            let listed: Vec<String> =
                listed.map(|key| settings.get(key)).transpose()?.unwrap_or_default();
            config = config.set(READABLE, Vec::from_iter(listed.into_iter().chain(paths)));
        }
        // On other backends the home belongs to a real account, whose settings must be left alone.
        let has_a_private_home = provider.shows_copies() || provider.mounts().is_some();
        let sources = profile
            .settings
            .iter()
            .filter(|_| has_a_private_home)
            .map(|it| (on_the_host(it), it.clone()))
            .collect();
        let moved = profile
            .moved_by
            .iter()
            .filter(|it| provider.shows_copies() && settings.variable(it.0).is_some());
        let env = moved
            .map(|(variable, usual)| (variable.clone(), format!("~/{usual}")))
            .chain(profile.env.clone())
            .chain(addresses.clone());
        let filled = profile.arguments.iter().map(|word| {
            addresses
                .iter()
                .fold(word.clone(), |word, (name, url)| word.replace(&format!("${{{name}}}"), url))
        });
        let mut argv = options.command.clone();
        argv.splice(1..1, filled.filter(|word| !word.contains("${")));
        let env = env.collect();
        profile.files.retain(|_, _| has_a_private_home);
        let (hosts, files) = (hosts.into_iter().collect(), profile.files);
        Ok(Self {
            config,
            name,
            has_a_profile,
            hosts,
            is_enforced,
            keys,
            argv,
            env,
            sources,
            files,
            _claim: claim,
        })
    }

    /// Opens the session's sandbox, gives its home the user's settings, and returns what to run
    /// there.
    pub async fn prepare(&self, session: &Session) -> Result<ExecRequest> {
        let (sources, secrets) = (self.sources.clone(), self.config.secrets());
        let (backend, mut files) = tokio::try_join!(
            session.backend(),
            blocking(move || settings::read(&sources, &secrets))
        )?;
        files.extend(
            self.files.iter().map(|(path, text)| (path.into(), false, text.clone().into())),
        );
        if !files.is_empty() {
            let failed = |why: Error| {
                Error::new(
                    why.kind(),
                    format!("cannot give the sandbox's home your settings: {why}"),
                )
            };
            settings::give(&*backend, files).await.map_err(failed)?;
        }
        let at_home = |value: &String| {
            value
                .strip_prefix("~/")
                .map_or(value.clone(), |it| format!("{}/{it}", backend.facts().home))
        };
        let mut request = ExecRequest::new(self.argv.clone());
        request.env = self.env.iter().map(|(name, value)| (name.clone(), at_home(value))).collect();
        // A process that the program left running could change the copy while the owner reads the
        // diff.
        request.leftovers = Leftovers::End;
        Ok(request)
    }
}

fn choose_a_name(
    config: &Config,
    settings: &Settings,
    options: &WrapOptions,
    program: &str,
) -> Result<(String, Option<File>)> {
    let workspaces = Workspaces::new(
        config.project(),
        settings,
        (Default::default(), Arc::new(|_| {})),
        Vec::new(),
    )?;
    if let Some(name) = &options.name {
        let mut settings = settings.clone();
        // An empty setting would select the default. A space is rejected as an invalid name
        // instead.
        settings.set(keys::SANDBOX.name, if name.is_empty() { " " } else { name }, "--name");
        return Ok((OpenRequest::new(&settings)?.sandbox, workspaces.claim(name)?));
    }
    let plain = program.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-");
    let plain = format!("{:.32}", plain.trim_start_matches(['.', '_', '-']));
    let plain = if plain.is_empty() { "wrap".into() } else { plain };
    let (mut name, mut number) = (plain.clone(), 1);
    loop {
        match workspaces.claim(&name)? {
            None => number += 1,
            claim => return Ok((name, claim)),
        }
        name = format!("{plain}-{number}");
    }
}

/// The program's file, and the package or the environment that it needs.
fn installation(program: &str, settings: &Settings) -> Vec<PathBuf> {
    let path = settings.variable("PATH").unwrap_or_default();
    let runs = |file: &PathBuf| {
        file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    let found = match program.contains('/') {
        true => std::path::absolute(program).ok().filter(runs),
        false => std::env::split_paths(&path)
            .filter(|it| it.is_absolute())
            .map(|it| it.join(program))
            .find(runs),
    };
    let Some(file) = found else { return Vec::new() };
    let target = real(&file);
    let package = target
        .ancestors()
        .filter(|it| it.ends_with("node_modules") || it.join("pyvenv.cfg").exists())
        .last();
    let python = package
        .map(|it| real(&it.join("bin/python")))
        .filter(|it| it.is_file() && !it.starts_with("/usr"));
    let base = python
        .and_then(|it| Some(it.parent()?.parent()?.to_owned()))
        .filter(|it| !it.ends_with(".local"));
    package.map(Path::to_owned).into_iter().chain(base).chain([file]).collect()
}
