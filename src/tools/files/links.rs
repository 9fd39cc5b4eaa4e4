//! Resolves the symbolic links in paths of the host.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

/// More links than this in one path are a loop.
const MAX_LINKS: usize = 40;

/// Bounds the cache, whose size would otherwise be quadratic in a path's number of components.
const MAX_REMEMBERED: usize = 64;

#[derive(Clone)]
enum Found {
    Link(PathBuf),
    Nothing,
    Other,
}

/// Resolves links, and caches each lookup. Use a new one for each check, since links change.
#[derive(Default)]
pub(super) struct Resolver(HashMap<OsString, Found>);

impl Resolver {
    /// `path` with only its parent's links resolved, and `path` with all links resolved.
    pub(super) fn spellings(&mut self, path: &str) -> [PathBuf; 2] {
        let path = Path::new(path);
        let name = path.parent().zip(path.file_name());
        let name = name.map(|(parent, name)| self.real(parent).join(name));
        let target = self.real(path);
        [name.unwrap_or_else(|| target.clone()), target]
    }

    /// `path` with every link resolved. Unlike `canonicalize`, it accepts missing paths.
    pub(super) fn real(&mut self, path: &Path) -> PathBuf {
        let mut resolved = PathBuf::with_capacity(path.as_os_str().len());
        self.walk(&mut resolved, std::path::absolute(path).as_deref().unwrap_or(path), &mut 0);
        resolved
    }

    fn walk(&mut self, resolved: &mut PathBuf, path: &Path, links: &mut usize) {
        let mut is_missing = false;
        for part in path.components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => {
                    resolved.pop();
                    is_missing = false;
                }
                Component::Normal(name) if !is_missing => {
                    resolved.push(name);
                    match self.read_link_cached(resolved) {
                        Found::Link(target) if *links < MAX_LINKS => {
                            *links += 1;
                            resolved.pop();
                            self.walk(resolved, &target, links);
                        }
                        Found::Nothing => is_missing = true,
                        _ => {}
                    }
                }
                part => resolved.push(part),
            }
        }
    }

    fn read_link_cached(&mut self, path: &Path) -> Found {
        if let Some(found) = self.0.get(path.as_os_str()) {
            return found.clone();
        }
        let found = match path.read_link() {
            Ok(target) => Found::Link(target),
            Err(why) if why.kind() == ErrorKind::NotFound => Found::Nothing,
            Err(_) => Found::Other,
        };
        if self.0.len() < MAX_REMEMBERED {
            self.0.insert(path.into(), found.clone());
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_counts_after_a_way_back_from_what_is_missing() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        symlink("/elsewhere", root.join("link")).unwrap();
        symlink("gone/../link", root.join("detour")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        let mut links = Resolver::default();
        for path in ["link/f", "gone/deeper/../../link/f", "detour/f", "link/f"] {
            assert_eq!(links.real(&root.join(path)), Path::new("/elsewhere/f"), "{path}");
        }
        for path in ["gone/link", "loop/f"] {
            assert_eq!(links.real(&root.join(path)), root.join(path));
        }
    }
}
