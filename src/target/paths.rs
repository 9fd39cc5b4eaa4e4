//! Paths of the target, as text.

/// `path` made absolute, without empty and `.` parts. `..` stays, since it depends on symlinks.
pub(super) fn absolute(path: &str, cwd: &str, home: &str) -> String {
    let (base, rest) = match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => (home, rest),
        _ if path.starts_with('/') => ("", path),
        _ => (cwd, path),
    };
    let parts = base.split('/').chain(rest.split('/')).filter(|part| !matches!(*part, "" | "."));
    format!("/{}", parts.collect::<Vec<_>>().join("/"))
}
