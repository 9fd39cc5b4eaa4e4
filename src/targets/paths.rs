//! Paths of the target, as text or as bytes.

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

pub(super) fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    [dir, b"/", name].concat()
}

/// What follows `dir` and a slash in `path`: empty for `dir` itself, and `None` outside it.
pub(super) fn inside<'a>(path: &'a [u8], dir: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(dir.strip_suffix(b"/").unwrap_or(dir))?;
    rest.strip_prefix(b"/").or(rest.is_empty().then_some(rest))
}

/// Where `path` is if the directory `from` is at `to`. `None` if it lies outside that.
pub(super) fn moved(path: &[u8], from: &[u8], to: &[u8]) -> Option<Vec<u8>> {
    inside(path, from).map(|rest| if rest.is_empty() { to.into() } else { join(to, rest) })
}
