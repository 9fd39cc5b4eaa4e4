//! What a shell remembers between commands, and the script that restores it.

use std::collections::BTreeMap;

use bytes::Bytes;
use errand_core::quote_into;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    Bash,
    Posix,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Variable {
    /// The letters of `declare`'s options.
    pub flags: String,
    /// For an array, its literal as bash printed it.
    pub value: Option<Bytes>,
}

impl Variable {
    pub(super) fn exported(value: &str) -> Self {
        Self { flags: "x".into(), value: Some(Bytes::copy_from_slice(value.as_bytes())) }
    }

    pub(super) fn is_array(&self) -> bool {
        self.flags.contains(['a', 'A'])
    }

    /// The value that a child process gets.
    pub(super) fn in_environment(&self) -> Option<String> {
        let value = self.value.as_ref().filter(|_| self.flags.contains('x') && !self.is_array());
        value.map(|value| String::from_utf8_lossy(value).into_owned())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct State {
    pub cwd: Vec<u8>,
    pub umask: Option<u32>,
    pub variables: BTreeMap<String, Variable>,
    pub aliases: BTreeMap<Vec<u8>, Bytes>,
    /// Each definition as bash printed it.
    pub functions: BTreeMap<Vec<u8>, Bytes>,
    /// The only shell option that is kept, since a function that was defined with it needs it to
    /// run.
    pub extglob: bool,
    /// The words that errand's own shell code left in `__errand_note`. They are not restored.
    pub note: Vec<u8>,
}

impl State {
    pub(super) fn exported(&self, name: &str) -> Option<String> {
        self.variables.get(name)?.in_environment()
    }

    pub(super) fn export(&mut self, name: &str, value: &str) {
        self.variables.insert(name.to_owned(), Variable::exported(value));
    }

    /// What a child process gets.
    pub(super) fn environment(&self) -> BTreeMap<String, String> {
        let variables = self.variables.iter();
        variables.filter_map(|(name, it)| Some((name.clone(), it.in_environment()?))).collect()
    }

    /// The approximate size of the state, in bytes.
    pub(super) fn size(&self) -> usize {
        const ENTRY: usize = 128;
        let variables = self.variables.iter();
        let variables =
            variables.map(|(name, it)| name.len() + it.value.as_ref().map_or(0, Bytes::len));
        let others = self.aliases.iter().chain(&self.functions);
        variables
            .chain(others.map(|(name, text)| name.len() + text.len()))
            .map(|size| size + ENTRY)
            .sum()
    }

    /// Applies what a command changed from `before` to `after`, and nothing else, so that
    /// parallel commands do not undo each other.
    pub(super) fn merge(&mut self, before: &Self, after: Self) {
        if after.cwd != before.cwd {
            self.cwd = after.cwd;
        }
        if after.umask != before.umask {
            self.umask = after.umask;
        }
        if after.extglob != before.extglob {
            self.extglob = after.extglob;
        }
        merge_map(&mut self.variables, &before.variables, after.variables);
        merge_map(&mut self.aliases, &before.aliases, after.aliases);
        merge_map(&mut self.functions, &before.functions, after.functions);
    }

    /// Shell code that restores all but the directory and the aliases.
    pub(super) fn write_definitions(&self, dialect: Dialect, script: &mut Vec<u8>) {
        if let Some(umask) = self.umask {
            script.extend_from_slice(format!("umask {umask:03o}\n").as_bytes());
        }
        for (name, variable) in &self.variables {
            let keyword = match (dialect, variable.flags.as_str()) {
                (_, "") if variable.value.is_some() => String::new(),
                (Dialect::Bash, "") => "declare ".into(),
                (Dialect::Bash, flags) => format!("declare -{flags} "),
                (Dialect::Posix, _) => "export ".into(),
            };
            script.extend_from_slice(keyword.as_bytes());
            script.extend_from_slice(name.as_bytes());
            if let Some(value) = &variable.value {
                script.push(b'=');
                if variable.is_array() {
                    script.extend_from_slice(value);
                } else {
                    quote_into(script, value);
                }
            }
            script.push(b'\n');
        }
        if dialect == Dialect::Bash {
            for definition in self.functions.values() {
                script.extend_from_slice(definition);
            }
            if !self.extglob {
                script.extend_from_slice(b"builtin shopt -u extglob\n");
            }
        }
    }

    /// Writes shell code that restores the aliases. It must come last, so that no alias is expanded
    /// in the rest of the state.
    pub(super) fn write_aliases(&self, dialect: Dialect, script: &mut Vec<u8>) {
        if self.aliases.is_empty() {
            return;
        }
        script.extend_from_slice(if dialect == Dialect::Bash {
            b"builtin alias --"
        } else {
            b"alias"
        });
        for (name, value) in &self.aliases {
            script.push(b' ');
            quote_into(script, &[name, &b"="[..], value].concat());
        }
        script.push(b'\n');
    }
}

fn merge_map<K: Ord, V: PartialEq>(
    into: &mut BTreeMap<K, V>,
    before: &BTreeMap<K, V>,
    after: BTreeMap<K, V>,
) {
    for name in before.keys().filter(|name| !after.contains_key(name)) {
        into.remove(name);
    }
    into.extend(after.into_iter().filter(|(name, value)| before.get(name) != Some(value)));
}

/// Whether the name is a variable's, and not one that the shell or errand keeps for itself.
pub(super) fn is_remembered(name: &str) -> bool {
    // Assigning to the two history variables would truncate the user's history file.
    const OWN: &str = "_ BASH BASHOPTS BASHPID COMP_WORDBREAKS DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID \
        FUNCNAME GROUPS HISTCMD HISTFILE HISTFILESIZE HOSTTYPE LINENO MACHTYPE OPTERR OPTIND OSTYPE \
        PIPESTATUS PPID PWD RANDOM SECONDS SHELLOPTS SHLVL SRANDOM UID";
    let own = OWN.split(' ').any(|own| own == name)
        || name.starts_with("__errand_")
        || (name.starts_with("BASH_") && name != "BASH_ENV");
    is_identifier(name) && !own
}

pub(super) fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
}
