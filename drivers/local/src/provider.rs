//! The provider whose one sandbox is this machine.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use errand_core::{Backend, OpenRequest, Provider, Result, Settings};

use crate::backend::Local;

errand_core::define_keys! { KEYS:
    TEMP_DIR = "terminal.temp_dir", Path, "",
        "On the local backend, an existing directory that stands in for `TMPDIR`: for scripts, saved output and commands.";
}

pub(crate) fn build(settings: &Settings) -> Result<Arc<dyn Provider>> {
    let temp_dir: Option<String> = settings.get(&TEMP_DIR)?;
    // A directory that cannot be used is ignored, as it is for `TMPDIR`.
    let temp_dir = temp_dir.filter(|dir| dir.starts_with('/') && Path::new(dir).is_dir());
    let (home, temp_dir) =
        (settings.variable("HOME"), temp_dir.or_else(|| settings.variable("TMPDIR")));
    Ok(Arc::new(ThisMachine { home, temp_dir }))
}

struct ThisMachine {
    home: Option<String>,
    temp_dir: Option<String>,
}

#[async_trait]
impl Provider for ThisMachine {
    async fn open(&self, _request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Local::open(self.home.as_deref(), self.temp_dir.as_deref())?))
    }

    fn description(&self) -> Option<String> {
        let system = if cfg!(target_os = "macos") { "macOS" } else { "Linux" };
        Some(format!(
            "Commands run on the user's own {system} machine, as the user, with no sandbox."
        ))
    }

    fn keeps_processes(&self, _persistent: bool) -> bool {
        true
    }

    async fn endpoint(&self) -> Result<String> {
        Ok("this machine".to_owned())
    }

    fn caveat(&self) -> Option<String> {
        Some("local is not a sandbox: commands and scripts can do all that your account can".into())
    }
}
