//! This machine, as a backend.

use async_trait::async_trait;
use errand_core::{
    Backend, Capabilities, ExecRequest, Facts, Process, Result, SearchRequest, SearchResult,
};

use crate::facts::{self, Environment};
use crate::process::Launcher;
use crate::scratch::Scratch;

pub(crate) struct Local {
    facts: Facts,
    launcher: Launcher,
}

impl Local {
    pub(crate) fn open(home: Option<&str>, temp_dir: Option<&str>) -> Result<Self> {
        let mut env: Environment = std::env::vars_os().collect();
        for (name, value) in [("HOME", home), ("TMPDIR", temp_dir)] {
            env.extend(value.map(|value| (name.into(), value.into())));
        }
        let scratch = Scratch::create(temp_dir)?;
        let facts = facts::gather(&env, scratch.path());
        let launcher = Launcher::new(env, facts.cwd.clone(), scratch);
        Ok(Self { facts, launcher })
    }
}

#[async_trait]
impl Backend for Local {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.host = true;
        capabilities.pty = true;
        capabilities
    }

    async fn exec(&self, request: ExecRequest) -> Result<Process> {
        self.launcher.start(request)
    }

    async fn search(&self, request: SearchRequest) -> Result<SearchResult> {
        errand_core::search_host(request).await
    }

    async fn close(&self) -> Result<()> {
        self.launcher.close().await
    }
}
