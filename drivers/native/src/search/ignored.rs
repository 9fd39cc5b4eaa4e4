//! The directories that git ignores, for a walk that is no search.

use std::sync::Arc;

use super::select::{IgnoreFiles, Rules};
use errand_contract::disk::Ignores;

/// The rules in force in one directory. Paths are absolute, with no slash at the end.
#[derive(Clone, Default)]
pub struct Ignored(Arc<Rules>);

impl Ignored {
    /// What `root` inherits from the directories above it, which come outermost first.
    pub fn above(parents: impl IntoIterator<Item = (Vec<u8>, Ignores)>, root: &[u8]) -> Self {
        let parents = parents.into_iter().map(|(dir, ignores)| (slashed(&dir), files(ignores)));
        Self(Rules::above(parents, &slashed(root)))
    }

    /// The rules inside `dir`, which is directly in the directory that these are for.
    pub fn enter(&self, dir: &[u8], ignores: Ignores) -> Self {
        Self(self.0.clone().enter(&slashed(dir), &files(ignores)))
    }

    /// Whether they ignore the directory `dir`.
    pub fn covers(&self, dir: &[u8]) -> bool {
        self.0.ignore(dir, true)
    }
}

fn slashed(dir: &[u8]) -> Vec<u8> {
    [dir.strip_suffix(b"/").unwrap_or(dir), b"/"].concat()
}

fn files(Ignores { is_repository, texts: [own, excluded] }: Ignores) -> IgnoreFiles {
    IgnoreFiles { is_repository, texts: [Vec::new(), Vec::new(), own, excluded] }
}
