//! The provider whose one sandbox is this machine.

use std::sync::Arc;

use async_trait::async_trait;
use errand_core::{Backend, OpenRequest, Provider, Result, Settings};

use crate::backend::Local;

pub(crate) fn build(settings: &Settings) -> Result<Arc<dyn Provider>> {
    let (home, temp_dir) = (settings.variable("HOME"), settings.variable("TMPDIR"));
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

    async fn endpoint(&self) -> Result<String> {
        Ok("this machine".to_owned())
    }

    fn caveat(&self) -> Option<String> {
        Some("local is not a sandbox: commands and scripts can do all that your account can".into())
    }
}
