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

/// `path`, resolved against `dir` if it is relative, with no empty, `.` or `..` parts. Symlinks are
/// not considered.
pub(super) fn tidied(dir: &[u8], path: &[u8]) -> Vec<u8> {
    let dir = if path.starts_with(b"/") { &[][..] } else { dir };
    let mut parts = Vec::new();
    for part in [dir, path].into_iter().flat_map(|it| it.split(|byte| *byte == b'/')) {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    [&b"/"[..], &parts.join(&b'/')].concat()
}

/// The directory that holds `path`, and its name there.
pub(super) fn split_last(path: &[u8]) -> (&[u8], &[u8]) {
    memchr::memrchr(b'/', path).map_or((b"", path), |slash| (&path[..slash], &path[slash + 1..]))
}

/// `path` and its ancestors, nearest first, without `/`.
pub(super) fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |it| Some(split_last(it).0)).take_while(|it| !it.is_empty())
}

pub(super) fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    [dir, b"/", name].concat()
}

/// What follows `dir` and a slash in `path`: empty for `dir` itself, and `None` outside it.
pub(super) fn inside<'a>(path: &'a [u8], dir: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(dir.strip_suffix(b"/").unwrap_or(dir))?;
    rest.strip_prefix(b"/").or(rest.is_empty().then_some(rest))
}

/// Whether the two paths are the same, or one lies below the other.
pub(super) fn overlap(a: &[u8], b: &[u8]) -> bool {
    inside(a, b).or(inside(b, a)).is_some()
}

/// Where `path` ends up if the directory `from` is moved to `to`. `None` if it is outside `from`.
pub(super) fn moved(path: &[u8], from: &[u8], to: &[u8]) -> Option<Vec<u8>> {
    inside(path, from).map(|rest| if rest.is_empty() { to.into() } else { join(to, rest) })
}
