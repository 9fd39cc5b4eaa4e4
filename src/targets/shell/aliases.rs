//! Keeps the login files' aliases from shadowing programs. `login.sh` drops those that already do
//! so at login. The others are removed, for one command at a time, if they shadow a program in a
//! directory that has been added to `PATH` since, such as a venv's.

use std::collections::BTreeMap;

use bytes::Bytes;
use errand_core::quote_into;

use super::state::State;

/// How many new directories are looked in.
const MAX_DIRECTORIES: usize = 16;

#[derive(Default)]
pub(super) struct LoginAliases {
    aliases: BTreeMap<Vec<u8>, Bytes>,
    path: String,
}

impl LoginAliases {
    pub(super) fn of(login: &State) -> Self {
        Self { aliases: login.aliases.clone(), path: login.exported("PATH").unwrap_or_default() }
    }

    /// Shell code that removes the aliases that would hide a program, and notes their names.
    pub(super) fn write_removal(&self, state: &State, script: &mut Vec<u8>) {
        let path = state.exported("PATH").unwrap_or_default();
        let is_new = |dir: &&str| !dir.is_empty() && !self.path.split(':').any(|old| old == *dir);
        let added: Vec<_> = path.split(':').filter(is_new).take(MAX_DIRECTORIES).collect();
        let unchanged =
            self.aliases.iter().filter(|(name, value)| state.aliases.get(*name) == Some(value));
        for (name, _) in unchanged {
            for dir in &added {
                script.extend_from_slice(br"\command test -x ");
                quote_into(script, &[dir.as_bytes(), b"/", name].concat());
                script.extend_from_slice(br" && \unalias -- ");
                quote_into(script, name);
                script.extend_from_slice(br#" && __errand_note="${__errand_note-} ""#);
                quote_into(script, name);
                script.push(b'\n');
            }
        }
    }
}

/// Puts back into `after` the aliases that were removed for one command.
pub(super) fn put_back(before: &State, after: &mut State) {
    for name in after.note.split(|byte| *byte == b' ') {
        if let Some(value) = before.aliases.get(name) {
            after.aliases.entry(name.to_vec()).or_insert_with(|| value.clone());
        }
    }
}
