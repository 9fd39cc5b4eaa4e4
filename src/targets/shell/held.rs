//! The shell state that the host holds between commands, and how logins and commands change it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::aliases::LoginAliases;
use super::environment::is_secret;
use super::state::{State, Variable, is_remembered};

#[derive(Default)]
pub(super) struct ShellStore {
    /// The shell state. Its `cwd` is empty until the login files have been read.
    pub state: Arc<State>,
    /// The state that the login gave.
    pub login: Arc<State>,
    pub login_aliases: Arc<LoginAliases>,
    /// How many times the login files have been tried.
    pub logins: usize,
    /// The initial state, if the login files timed out and will be tried again.
    pub provisional: Option<Arc<State>>,
    /// The host's secret-named variables, kept in case one is admitted later.
    withheld: BTreeMap<String, Variable>,
    pub admitted: BTreeSet<String>,
    /// Admitted names whose values the state does not have yet.
    newly_admitted: Vec<String>,
    /// The egress proxy's variables and the secrets' placeholders, as they were last exported.
    pub given: Arc<BTreeMap<String, String>>,
    /// The names of the variables that commands have set.
    pub assigned: BTreeSet<String>,
    /// The changes from a snapshot's shell. They are held here until the login applies them.
    pub inherited: Option<Vec<u8>>,
}

impl ShellStore {
    pub(super) fn admit(&mut self, names: Vec<String>) {
        for name in names.into_iter().filter(|name| is_remembered(name)) {
            if self.admitted.insert(name.clone()) {
                self.newly_admitted.push(name);
            }
        }
    }

    /// Exports those of `variables` that have changed, overriding what the login or a command set.
    pub(super) fn give(&mut self, variables: Arc<BTreeMap<String, String>>) {
        for (name, value) in variables.iter().filter(|it| self.given.get(it.0) != Some(it.1)) {
            Arc::make_mut(&mut self.state).export(name, value);
        }
        self.given = variables;
    }

    /// The current state, after adding any newly admitted variables.
    pub(super) fn current(&mut self) -> Arc<State> {
        for name in self.newly_admitted.drain(..) {
            let of_host = || Some(Variable::exported(&std::env::var(&name).ok()?));
            if let Some(variable) = self.withheld.remove(&name).or_else(of_host) {
                Arc::make_mut(&mut self.state).variables.entry(name).or_insert(variable);
            }
        }
        self.state.clone()
    }

    /// Adopts the shell state that the login files produced. Changes that commands made since an
    /// earlier login attempt are applied on top of it.
    pub(super) fn log_in(&mut self, mut login: State, on_host: bool, will_retry: bool) {
        if on_host {
            let secret = |name: &String, variable: &mut Variable| {
                variable.flags.contains('x') && is_secret(name)
            };
            self.withheld = login.variables.extract_if(.., secret).collect();
            let admitted = self.admitted.iter().filter(|name| self.withheld.contains_key(*name));
            self.newly_admitted.extend(admitted.cloned());
        }
        self.login = Arc::new(login.clone());
        self.login_aliases = Arc::new(LoginAliases::of(&login));
        if let Some(first) = self.provisional.take() {
            let paths = [&login, &first, &self.state].map(|state| state.exported("PATH"));
            login.cwd.clone_from(&first.cwd);
            login.merge(&first, State::clone(&self.state));
            // A command that only added to PATH keeps the login's directories too.
            if let [Some(login_path), Some(first_path), Some(path)] = paths {
                login.export("PATH", &path.replacen(&first_path, &login_path, 1));
            }
        }
        self.state = Arc::new(login);
        self.provisional = will_retry.then(|| self.state.clone());
        self.given = Arc::default();
        self.logins += 1;
    }

    /// Merges one command's changes into the state.
    pub(super) fn absorb(&mut self, before: &State, after: State) {
        let changed = after
            .variables
            .iter()
            .filter(|(name, variable)| before.variables.get(*name) != Some(variable));
        self.assigned.extend(changed.map(|(name, _)| name.clone()));
        Arc::make_mut(&mut self.state).merge(before, after);
        self.assigned.retain(|name| self.state.variables.contains_key(name));
    }
}
