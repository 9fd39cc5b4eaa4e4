//! Steps that act on all the processes of a container, through errand's helper.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::streams::tail;
use crate::{
    Backend, Channel, Error, ErrorKind, ExecRequest, Reader, Result, Settings, Transport, Writer,
    keys,
};

/// How long the helper may take to stop the processes, or to let them go on.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Waits until the image's entrypoint has started the driver's own command, for at most
/// `terminal.entrypoint_timeout`. That command must be `sh -c SCRIPT errand-keeper …` or
/// `errand-init …`. It fails if the sandbox ends.
pub async fn await_entrypoint(backend: &dyn Backend, settings: &Settings) -> Result<()> {
    let most = settings.get::<f64>(&keys::ENTRYPOINT_TIMEOUT)?.min(86_400.0);
    let Ok(mut argv) = backend.helper().await else {
        tokio::time::sleep(Duration::from_secs_f64(most)).await;
        return Ok(());
    };
    argv.extend(["settle".into(), ((most * 1000.0) as u64).to_string()]);
    let mut request = ExecRequest::new(argv);
    request.cwd = Some("/".into());
    backend.exec(request).await?.output().await.map(drop)
}

/// A guard that keeps a container's processes stopped, except errand's own, so that its files can
/// be copied in a consistent state. The processes resume even if errand is killed.
pub struct Pause {
    stdin: Writer,
    stdout: BufReader<Reader>,
    /// Whether a process may have written to a file through a memory map, which need not update the
    /// file's timestamps.
    pub has_mapped_files: bool,
}

impl Pause {
    /// Stops the processes. `transport` must start programs as a user who can signal every process.
    pub async fn begin(backend: &dyn Backend, transport: &dyn Transport) -> Result<Self> {
        let own = std::fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino());
        let argv = [backend.helper().await?, vec!["pause".into(), own.to_string()]].concat();
        let Channel { stdin, stdout, stderr, .. } = transport.spawn(&argv).await?;
        let (mut stdout, mut word) = (BufReader::new(stdout), String::new());
        let _ = tokio::time::timeout(TIMEOUT, (&mut stdout).take(100).read_line(&mut word)).await;
        if !matches!(&*word, "quiet\n" | "mapped\n") {
            drop(stdin);
            let said = tokio::time::timeout(TIMEOUT, tail(stderr, 500)).await.unwrap_or_default();
            let why = format!("cannot pause the sandbox: {}", said.text.trim());
            return Err(Error::new(ErrorKind::Other, why));
        }
        Ok(Self { stdin, stdout, has_mapped_files: word != "quiet\n" })
    }

    /// Resumes the processes, and returns once they run again.
    pub async fn end(mut self) {
        let _ = self.stdin.shutdown().await;
        let _ = tokio::time::timeout(TIMEOUT, tail(self.stdout, 0)).await;
    }
}
