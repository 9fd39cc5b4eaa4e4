//! Saves to the config file whether a toolset is enabled.

use std::path::PathBuf;

use errand_core::{Error, ErrorKind, Result};

use super::{DEFAULT_PLATFORM, DISABLED, Toolsets};
use crate::config::ListEdit;
use crate::{Config, Session, Tool};

impl Config {
    /// Edits the config file so that the toolset is on, or off, in later sessions of the `cli`
    /// platform. The rest of the file stays as it is. With no file, it starts
    /// `$XDG_CONFIG_HOME/errand/config.yaml`. Returns the file's path.
    pub fn save_toolset(&self, name: &str, on: bool) -> Result<PathBuf> {
        let session = Session::new(self.clone())?;
        let name = session.shared.toolsets.known(name, &session.shared.tools)?;
        self.edit(|saved| {
            Toolsets::new(saved, DEFAULT_PLATFORM)?.edits(&name, on, &session.shared.tools)
        })
    }
}

impl Toolsets {
    fn edits(&self, name: &str, on: bool, tools: &[Tool]) -> Result<Vec<ListEdit>> {
        let edit = |setting: &str, item: &str, present| ListEdit {
            setting: setting.into(),
            item: item.into(),
            present,
        };
        let mut edits = vec![edit(DISABLED.name, name, !on)];
        if !on {
            return Ok(edits);
        }
        let held = |set: &str| -> Vec<&str> {
            let held = tools.iter().filter(|tool| self.catalogue.holds(set, tool));
            held.map(|tool| tool.spec.name.as_str()).collect()
        };
        let wanted = held(name);
        for other in &self.disabled.names {
            let (inside, outside): (Vec<_>, Vec<_>) =
                held(other).into_iter().partition(|tool| wanted.contains(tool));
            match (inside.first(), outside.is_empty()) {
                (None, _) => {}
                (Some(_), true) => edits.push(edit(DISABLED.name, other, false)),
                // Removing `other` from the disabled list would enable more than was asked.
                (Some(tool), false) => {
                    let why = format!(
                        "`{other}` is in {} and also holds {tool}; enable `{other}` first",
                        DISABLED.name
                    );
                    return Err(Error::new(ErrorKind::Invalid, why));
                }
            }
        }
        let chosen: Vec<_> = self.chosen.names.iter().flat_map(|set| held(set)).collect();
        if !wanted.iter().all(|tool| chosen.contains(tool)) {
            edits.push(edit(&self.chosen.setting, name, true));
        }
        Ok(edits)
    }
}
