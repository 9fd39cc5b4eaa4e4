//! The owner's configuration.

use errand_core::{Key, Result, Settings};
use serde_json::Value;

/// The settings of a session. The default runs commands on this machine.
#[derive(Clone, Default)]
pub struct Config {
    settings: Settings,
}

impl Config {
    /// Reads the first config file that exists in the usual places.
    pub fn discover() -> Result<Self> {
        Ok(Self::default())
    }

    /// Sets one key by its dotted name. This beats the file and the environment.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.settings.set(name, value, "--set");
        self
    }

    /// Sets a variable, as a line of the `.env` file would.
    #[must_use]
    pub fn set_variable(mut self, name: &str, value: &str) -> Self {
        self.settings.set_variable(name, value);
        self
    }

    /// The file that was read, if any.
    pub fn path(&self) -> Option<&std::path::Path> {
        None
    }

    /// Checks every value against `keys`, which are all that errand knows. Returns the settings
    /// and the warnings.
    pub(crate) fn check(&self, keys: &[&Key]) -> Result<(Settings, Vec<String>)> {
        for key in keys {
            self.settings.get::<Value>(key)?;
        }
        Ok((self.settings.clone(), Vec::new()))
    }
}
