//! The shell that remembers.

use errand_core::{Backend, Result, Settings, keys};

pub(crate) struct Shell {
    start: String,
}

impl Shell {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        Ok(Self { start: settings.get(&keys::CWD)? })
    }

    pub(crate) fn resolve(&self, backend: &dyn Backend, path: &str) -> String {
        let facts = backend.facts();
        absolute(path, &absolute(&self.start, &facts.cwd, &facts.home), &facts.home)
    }
}

fn absolute(path: &str, cwd: &str, home: &str) -> String {
    let (base, rest) = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => (home, rest),
        _ if path.starts_with('/') => ("", path),
        _ => (cwd, path),
    };
    let parts = base.split('/').chain(rest.split('/')).filter(|part| !matches!(*part, "" | "."));
    format!("/{}", parts.collect::<Vec<_>>().join("/"))
}
