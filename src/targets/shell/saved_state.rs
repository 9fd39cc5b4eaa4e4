//! What commands have changed in a shell, as a checkpoint stores it. A fork applies these changes
//! on top of its own login state.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::environment::is_secret;
use super::held::ShellStore;
use super::state::{State, Variable};

/// Changes by name. `None` means that the name was unset.
type Edits<K, V> = Vec<(K, Option<V>)>;

/// A shell's changes since login. This struct is serialised to disk, so its layout is a stored
/// format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedShell {
    pub cwd: Vec<u8>,
    umask: Option<u32>,
    extglob: bool,
    /// What `PATH` was before commands added to it.
    login_path: Option<String>,
    /// The flags and the value of each.
    variables: Edits<String, (String, Option<Vec<u8>>)>,
    aliases: Edits<Vec<u8>, Vec<u8>>,
    functions: Edits<Vec<u8>, Vec<u8>>,
}

impl SavedShell {
    /// Collects the changes. Secret-named variables are left out, so that they are never written to
    /// disk.
    pub(super) fn of(held: &ShellStore) -> Self {
        let (login, now) = (&held.login, &held.state);
        let stored = |it: &Variable| (it.flags.clone(), it.value.as_deref().map(Vec::from));
        let mut variables = edits(&login.variables, &now.variables, stored);
        variables.retain(|(name, value)| {
            !is_secret(name)
                && !held.given.contains_key(name)
                && (value.is_none() || held.assigned.contains(name))
        });
        Self {
            cwd: now.cwd.clone(),
            umask: now.umask.filter(|_| now.umask != login.umask),
            extglob: now.extglob,
            login_path: login.exported("PATH"),
            variables,
            aliases: edits(&login.aliases, &now.aliases, |text| text.to_vec()),
            functions: edits(&login.functions, &now.functions, |text| text.to_vec()),
        }
    }

    pub(super) fn lay_over(self, login: &State, has_bash: bool) -> State {
        let mut state = login.clone();
        if !self.cwd.is_empty() {
            state.cwd = self.cwd;
        }
        state.umask = self.umask.or(state.umask);
        state.extglob |= self.extglob;
        let sets_path = self.variables.iter().any(|(name, _)| name == "PATH");
        apply(&mut state.variables, self.variables, |(flags, value)| Variable {
            flags,
            value: value.map(Bytes::from),
        });
        state.variables.retain(|_, variable| has_bash || !variable.is_array());
        apply(&mut state.aliases, self.aliases, Bytes::from);
        apply(&mut state.functions, self.functions, Bytes::from);
        let paths = [self.login_path, login.exported("PATH"), state.exported("PATH")];
        if let ([Some(theirs), Some(own), Some(path)], true) = (paths, sets_path) {
            state.export("PATH", &path.replacen(&theirs, &own, 1));
        }
        state
    }
}

fn edits<K: Ord + Clone, V: PartialEq, S>(
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
    store: impl Fn(&V) -> S,
) -> Edits<K, S> {
    let unset = old.keys().filter(|name| !new.contains_key(name)).map(|name| (name.clone(), None));
    let set = new.iter().filter(|(name, value)| old.get(name) != Some(value));
    unset.chain(set.map(|(name, value)| (name.clone(), Some(store(value))))).collect()
}

fn apply<K: Ord, V, S>(map: &mut BTreeMap<K, V>, edits: Edits<K, S>, load: impl Fn(S) -> V) {
    for (name, value) in edits {
        match value {
            Some(value) => map.insert(name, load(value)),
            None => map.remove(&name),
        };
    }
}
