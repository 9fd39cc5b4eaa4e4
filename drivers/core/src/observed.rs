//! A backend whose calls return only when its [`Observer`] has seen what they wrote.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::disk::{Content, Disk, Failures, News, Step, Survey, Take};
use crate::network::Network;
use crate::{
    Backend, Capabilities, Control, Copied, Download, ExecRequest, Facts, LinesRequest, Links,
    Observer, Outcome, Page, Process, PtySize, ReadRequest, Reader, Result, SearchRequest,
    SearchResult, Signal, Socket, Stat, Transport, TreeRequest, UnderWay, WriteRequest, Written,
};

/// Wraps `backend` so that its transport's observer sees its changes. Without an observer, it
/// returns the backend unchanged.
pub(crate) fn observed(backend: Arc<dyn Backend>) -> Arc<dyn Backend> {
    match backend.transport().and_then(|transport| transport.observer()) {
        Some(observer) => Arc::new(Observed { inner: backend, observer }),
        None => backend,
    }
}

/// Wraps a backend, a process's control or a disk, and tells an observer of its changes.
struct Observed<T> {
    inner: T,
    observer: Arc<dyn Observer>,
}

impl<T> Observed<T> {
    async fn changing<R>(&self, work: impl Future<Output = R>) -> R {
        let _work = self.observer.clone().begin();
        let outcome = work.await;
        self.observer.clone().settle().await;
        outcome
    }
}

#[async_trait]
impl Backend for Observed<Arc<dyn Backend>> {
    async fn exec(&self, request: ExecRequest) -> Result<Process> {
        let work = self.observer.clone().begin();
        let mut process = self.inner.exec(request).await?;
        // If the observer cannot see processes itself, keep the request under way until the process
        // ends.
        let work = Mutex::new((!self.observer.sees_processes()).then_some(work));
        process.control =
            Arc::new(Observed { inner: (process.control, work), observer: self.observer.clone() });
        Ok(process)
    }

    async fn write(&self, request: WriteRequest, data: Reader) -> Result<Written> {
        self.observer.clone().admit(&request.path).await?;
        self.changing(self.inner.write(request, data)).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<Written> {
        self.observer.clone().admit(to).await?;
        self.changing(self.inner.rename(from, to)).await
    }

    async fn upload_tree(&self, request: TreeRequest) -> Result<Copied> {
        self.changing(self.inner.upload_tree(request)).await
    }

    fn disk(&self, abandoned: CancellationToken) -> Result<Box<dyn Disk>> {
        Ok(Box::new(Observed {
            inner: self.inner.disk(abandoned)?,
            observer: self.observer.clone(),
        }))
    }

    fn facts(&self) -> &Facts {
        self.inner.facts()
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn is_lost(&self) -> bool {
        self.inner.is_lost()
    }

    async fn stat(&self, path: &str, links: Links) -> Result<Stat> {
        self.inner.stat(path, links).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Download> {
        self.inner.read(request).await
    }

    async fn read_lines(&self, request: LinesRequest) -> Result<Page> {
        self.inner.read_lines(request).await
    }

    async fn list(&self, path: &str) -> Result<Vec<String>> {
        self.inner.list(path).await
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.inner.remove(path).await
    }

    async fn search(&self, request: SearchRequest) -> Result<SearchResult> {
        self.inner.search(request).await
    }

    async fn download_tree(&self, request: TreeRequest) -> Result<Copied> {
        self.inner.download_tree(request).await
    }

    async fn dial(&self, port: u16) -> Result<Socket> {
        self.inner.dial(port).await
    }

    fn network(&self) -> Result<Arc<dyn Network>> {
        self.inner.network()
    }

    async fn helper(&self) -> Result<Vec<String>> {
        self.inner.helper().await
    }

    fn transport(&self) -> Option<Arc<dyn Transport>> {
        self.inner.transport()
    }

    fn take_transport(&self) -> Option<Arc<dyn Transport>> {
        self.inner.take_transport()
    }

    async fn close(&self) -> Result<()> {
        self.inner.close().await
    }
}

#[async_trait]
impl Control for Observed<(Arc<dyn Control>, Mutex<Option<UnderWay>>)> {
    async fn wait(&self) -> Outcome {
        let outcome = self.inner.0.wait().await;
        self.changing(async {}).await;
        self.inner.1.lock().take();
        outcome
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        self.inner.0.signal(signal).await
    }

    fn kill_tree(&self) {
        self.inner.0.kill_tree();
    }

    async fn resize(&self, size: PtySize) -> Result<()> {
        self.inner.0.resize(size).await
    }
}

impl Disk for Observed<Box<dyn Disk>> {
    /// Tells the observer of a restore, since a checkpoint may hold a protected file from just
    /// before it was disarmed.
    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures> {
        let _work = self.observer.clone().begin();
        self.inner.change(root, steps, content)
    }

    fn real_path(&self, path: &str) -> Result<Vec<u8>> {
        self.inner.real_path(path)
    }

    fn list(&self, dirs: &[Vec<u8>], most: usize) -> Result<Survey> {
        self.inner.list(dirs, most)
    }

    fn news(&self, roots: &[Vec<u8>], since: u64) -> Result<News> {
        self.inner.news(roots, since)
    }

    fn expect_news(&self, roots: &[Vec<u8>], since: u64) {
        self.inner.expect_news(roots, since);
    }

    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()> {
        self.inner.fetch(files, most, take)
    }
}
