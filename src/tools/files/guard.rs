//! Keeps the file tools away from the host's credentials and from errand's own configuration.
//!
//! This prevents accidents. It is no sandbox: a command or a script can open the same files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use errand_core::{Backend, Error, ErrorKind, Key, Places, Result, Settings, Sieve};

use super::links::Resolver;
use super::work::offload;
use crate::ToolError;
use crate::targets::{Context, End, checkpoints};

errand_core::define_keys! { KEYS:
    UNREADABLE = "security.unreadable_paths", List, r#"[".env", ".env.*", "!.env*.example", "!.env*.sample", "!.env*.template", "!.env*.dist", ".envrc", "~/.ssh/id_*", "!id_*.pub", "~/.aws/credentials", "~/.gnupg", "~/.kube/config", "~/.docker/config.json", "~/.config/gh/hosts.yml", "~/.netrc", "~/.pgpass", "~/.pypirc", "~/.git-credentials", "$HERMES_HOME/auth.*", "$HERMES_HOME/auth", "$HERMES_HOME/*oauth*", "$HERMES_HOME/*token*", "/proc/*/environ", "/proc/*/cmdline", "/proc/*/maps", "/proc/*/mem", "/proc/*/task/*/environ", "/proc/*/task/*/cmdline", "/proc/*/task/*/maps", "/proc/*/task/*/mem"]"#,
        "What the file tools refuse to read on the local and confined backends. A bare name stands for a file of that name anywhere, and a path for itself and all under it. `*` matches within a name; a path may start with `~` or `$HERMES_HOME`. A bare name after `!` is an exception to the entries before it.";
    UNWRITABLE = "security.unwritable_paths", List, r#"["~/.ssh", "~/.aws", "~/.gnupg", "~/.kube", "~/.docker", "~/.azure", "~/.config/gh", "~/.config/gcloud", "~/.netrc", "~/.pgpass", "~/.npmrc", "~/.pypirc", "~/.git-credentials", "~/.config/errand/config.yaml", "$HERMES_HOME/config.yaml", "$HERMES_HOME/.env", "/etc", "/boot", "/usr/lib/systemd"]"#,
        "What the file tools refuse to change on the local and confined backends, written as in `security.unreadable_paths`. The config file in use and the `.env` beside it are always refused.";
    SAFE_ROOT = "security.write_safe_root", Path, "",
        "If set, the file tools change nothing outside this directory on the local and confined backends. By default `$HERMES_WRITE_SAFE_ROOT`.";
}

/// The user's deny lists. They apply only to a backend that uses the host's files.
pub(crate) struct Guard {
    unreadable: Vec<PathBuf>,
    unwritable: Vec<PathBuf>,
    safe_root: Option<PathBuf>,
    config_file: Option<PathBuf>,
    /// The audit log and the checkpoint store.
    records: Vec<PathBuf>,
}

/// What a tool wants to do with a path.
pub(crate) enum Access {
    Read,
    Write,
}

impl Guard {
    pub(crate) fn new(settings: &Settings, config_file: Option<&Path>) -> Result<Self> {
        let home = settings.variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let hermes_home = settings.variable("HERMES_HOME").unwrap_or_else(|| "~/.hermes".into());
        let expand = |entry: &str| {
            let entry = match entry.strip_prefix("$HERMES_HOME") {
                Some(rest) => PathBuf::from(format!("{hermes_home}{rest}")),
                None => PathBuf::from(entry),
            };
            match entry.strip_prefix("~") {
                Ok(rest) => home.as_ref().map(|home| home.join(rest)),
                Err(_) => Some(entry),
            }
        };
        let list = |key| -> Result<Vec<PathBuf>> {
            let entries: Vec<String> = settings.get(key)?;
            let is_relative =
                |entry: &&String| !entry.starts_with(['/', '~', '$']) && entry.contains('/');
            if let Some(entry) = entries.iter().find(is_relative) {
                let why = format!("write {entry:?} as a bare name, or as a path from / or ~");
                return Err(settings.invalid(key, why));
            }
            Ok(entries.iter().filter_map(|entry| expand(entry)).collect())
        };
        let from_variable = || expand(&settings.variable("HERMES_WRITE_SAFE_ROOT")?);
        let safe_root = settings.get::<Option<PathBuf>>(&SAFE_ROOT)?.or_else(from_variable);
        let (unreadable, unwritable) = (list(&UNREADABLE)?, list(&UNWRITABLE)?);
        let store =
            settings.get::<bool>(&checkpoints::ENABLED)?.then(|| checkpoints::store_dir(settings));
        let records =
            store.transpose()?.into_iter().chain(settings.boundary.audit_log.clone()).collect();
        Ok(Self {
            unreadable,
            unwritable,
            safe_root,
            config_file: config_file.map(Into::into),
            records,
        })
    }

    /// The paths that may not be read on `backend`, resolved once so that many paths can be tested.
    pub(crate) fn unreadable(&self, backend: &dyn Backend) -> Places {
        let entries =
            if backend.capabilities().has_host_paths() { &self.unreadable[..] } else { &[] };
        places(entries, &mut Resolver::default())
    }

    /// Checks access to each absolute path. This runs off the async threads, because it looks at
    /// the host's files.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        backend: &Arc<dyn Backend>,
        paths: Vec<(Access, String)>,
    ) -> Result<(), ToolError> {
        if !backend.capabilities().has_host_paths() {
            return Ok(());
        }
        let (guard, backend) = (self.clone(), backend.clone());
        offload(move |stop| {
            paths.iter().take_while(|_| !stop()).try_for_each(|(access, path)| match access {
                Access::Read => guard.check_read(&*backend, path),
                Access::Write => guard.check_write(path),
            })
        })
        .await?
    }

    /// Builds the filter for copying a tree. It skips an unreadable file with a notice, and fails
    /// the copy at a destination that may not be changed.
    pub(crate) fn sieve(self: &Arc<Self>, from: &End, to: &End, context: Context) -> Sieve {
        let (guard, unreadable) = (self.clone(), self.unreadable(&*from.backend));
        let source = Resolver::default().real(from.path.as_ref());
        let destination =
            to.backend.capabilities().has_host_paths().then(|| PathBuf::from(&to.path));
        Box::new(move |name| {
            if unreadable.covers(&source.join(name)) {
                let (name, key) = (name.display(), UNREADABLE.name);
                context
                    .notice_once(format!("{name} may hold credentials ({key}), and was left out."));
                return Ok(false);
            }
            let checked = destination
                .as_ref()
                .map(|dir| guard.check_write(&dir.join(name).to_string_lossy()));
            let refused =
                |why| Error::new(ErrorKind::Permission, format!("Nothing was copied: {why}"));
            checked.transpose().map(|_| true).map_err(refused)
        })
    }

    /// Refuses a read of the absolute `path`, also through a link.
    pub(crate) fn check_read(&self, backend: &dyn Backend, path: &str) -> Result<(), ToolError> {
        if !backend.capabilities().has_host_paths() {
            return Ok(());
        }
        let mut links = Resolver::default();
        let places = places(&self.unreadable, &mut links);
        if links.spellings(path).iter().any(|path| places.covers(path)) {
            return Err(refusal(path, "may hold credentials, so it is not read", &UNREADABLE));
        }
        Ok(())
    }

    /// Refuses a change to the absolute `path`, also through a link.
    fn check_write(&self, path: &str) -> Result<(), ToolError> {
        let mut links = Resolver::default();
        let spellings = links.spellings(path);
        if let Some(config) = &self.config_file {
            let own = [links.real(config), links.real(&config.with_file_name(".env"))];
            if spellings.iter().any(|path| own.contains(path)) {
                let why =
                    format!("{path} is errand's own configuration. Ask the user to change it.");
                return Err(ToolError::new("protected_path", why));
            }
        }
        if self
            .records
            .iter()
            .map(|it| links.real(it))
            .any(|own| spellings.iter().any(|it| it.starts_with(&own)))
        {
            let why = format!("{path} is errand's record of this work, so it is not changed.");
            return Err(ToolError::new("protected_path", why));
        }
        let places = places(&self.unwritable, &mut links);
        if spellings.iter().any(|path| places.covers(path)) {
            return Err(refusal(path, "is protected, so it is not changed", &UNWRITABLE));
        }
        match self.safe_root.as_deref().map(|root| links.real(root)) {
            Some(root) if !spellings.iter().all(|path| path.starts_with(&root)) => {
                let why = format!("is outside {}, so it is not changed", root.display());
                Err(refusal(path, &why, &SAFE_ROOT))
            }
            _ => Ok(()),
        }
    }
}

fn refusal(path: &str, why: &str, key: &Key) -> ToolError {
    let message = format!("{path} {why}. Ask the user, who can lift this with {}.", key.name);
    ToolError::new("protected_path", message)
}

/// The entries of a list, with their links resolved as they are now.
fn places(entries: &[PathBuf], links: &mut Resolver) -> Places {
    let is_bare = |entry: &Path| entry.components().count() == 1 && entry.is_relative();
    entries
        .iter()
        .map(|entry| if is_bare(entry) { entry.clone() } else { links.real(entry) })
        .collect()
}
