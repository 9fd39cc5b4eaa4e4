//! This machine, as a backend.

use std::sync::Arc;

use async_trait::async_trait;
use errand_core::disk::Disk;
use errand_core::network::Network;
use errand_core::{
    Backend, Capabilities, Download, ExecRequest, Facts, LinesRequest, Links, Page, Process,
    ReadRequest, Reader, Result, SearchRequest, SearchResult, Socket, Stat, WriteRequest, Written,
};
use errand_native::disk::ThisDisk;
use errand_native::network::ThisNetwork;
use errand_native::{Environment, Launcher, Role, Setup, files, sockets};
use tokio_util::sync::CancellationToken;

use crate::facts;
use crate::scratch::Scratch;

pub(crate) struct Local {
    facts: Facts,
    launcher: Launcher,
    scratch: Scratch,
    disk: ThisDisk,
    network: Arc<ThisNetwork>,
}

impl Local {
    pub(crate) fn open(home: Option<&str>, temp_dir: Option<&str>) -> Result<Self> {
        let mut env: Environment = std::env::vars_os().collect();
        for (name, value) in [("HOME", home), ("TMPDIR", temp_dir)] {
            env.extend(value.map(|value| (name.into(), value.into())));
        }
        let (scratch, hold) = Scratch::create(temp_dir)?;
        let facts = facts::gather(&env, &scratch.path);
        let (cwd, scratch_dir) = (facts.cwd.clone(), scratch.path.clone());
        let launcher = Launcher::new(Setup { env, cwd, scratch_dir, role: Role::Host { hold } });
        Ok(Self { facts, launcher, scratch, disk: ThisDisk::default(), network: Arc::default() })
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
        self.launcher.start(request).await
    }

    async fn dial(&self, port: u16) -> Result<Socket> {
        sockets::dial(port).await
    }

    fn network(&self) -> Result<Arc<dyn Network>> {
        Ok(self.network.clone())
    }

    async fn stat(&self, path: &str, links: Links) -> Result<Stat> {
        files::stat(path, links).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Download> {
        files::read(request).await
    }

    async fn read_lines(&self, request: LinesRequest) -> Result<Page> {
        files::read_lines(request).await
    }

    async fn write(&self, request: WriteRequest, data: Reader) -> Result<Written> {
        files::write(request, data, &self.facts.scratch_dir, self.launcher.tasks()).await
    }

    async fn list(&self, path: &str) -> Result<Vec<String>> {
        files::list(path).await
    }

    async fn remove(&self, path: &str) -> Result<()> {
        files::remove(path).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<Written> {
        files::rename(from, to, &self.facts.scratch_dir, self.launcher.tasks()).await
    }

    async fn search(&self, request: SearchRequest) -> Result<SearchResult> {
        errand_core::search_host(request).await
    }

    fn disk(&self, _abandoned: CancellationToken) -> Result<Box<dyn Disk>> {
        Ok(Box::new(self.disk.clone()))
    }

    async fn close(&self) -> Result<()> {
        self.launcher.close().await;
        self.scratch.remove().await
    }
}
