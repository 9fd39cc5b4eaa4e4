//! The host's side of the spawner. The container sees its directory read-only, so it can
//! use the FIFOs there but cannot replace them.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use errand_core::network::RESOLV_CONF;
use errand_core::{Channel, Error, ErrorKind, Guest, Result, quote, random_hex};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{OpenOptions, Sender};
use tokio::time::{Instant, timeout};

use crate::store::{at, make_dir};

/// Where the container sees the directory.
pub const MOUNT: &str = "/.errand";
pub const SCRIPT: &str = "spawner.sh";
/// The `/etc/resolv.conf` of a container that has `egress`.
pub const RESOLVER: &str = "resolv.conf";

/// How long a running spawner may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Spawner {
    pub dir: PathBuf,
}

impl Spawner {
    /// The directory and its FIFO are named `door` in format 1.
    pub fn of(run_dir: &Path) -> Self {
        Self { dir: run_dir.join("door") }
    }

    pub fn build(&self, scratch_dir: &Path) -> Result<()> {
        make_dir(&self.dir)?;
        let script = self.dir.join(SCRIPT);
        fs::write(&script, include_str!("spawner.sh")).map_err(at(&script))?;
        let resolver = self.dir.join(RESOLVER);
        fs::write(&resolver, RESOLV_CONF).map_err(at(&resolver))?;
        if let Some(guest) = Guest::for_the_host() {
            // On a filesystem that has no hard links, the guest is sent to each session instead.
            let _ = fs::hard_link(guest.on_the_host(scratch_dir)?, self.dir.join(guest.name()));
        }
        make_fifo(&self.dir.join("door")).map_err(at(&self.dir))
    }

    /// Whether a spawner on this host listens.
    pub fn is_listening(&self) -> bool {
        self.open_fifo().is_ok()
    }

    fn open_fifo(&self) -> io::Result<Sender> {
        OpenOptions::new().open_sender(self.dir.join("door"))
    }

    /// Sends the spawner a command that has no reply.
    pub async fn order(&self, order: &str) -> io::Result<()> {
        timeout(ANSWER_TIMEOUT, self.open_fifo()?.write_all(format!("{order}\n").as_bytes()))
            .await?
    }

    /// Starts a program in the container.
    pub async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        let words: Vec<_> = argv.iter().map(|word| quote(word)).collect();
        // One line, so that the shell has read all of it before the host sees the dot.
        let command = format!("printf .; exec {}\n", words.join(" "));
        let called = self.call("run", &command).await.map_err(|error| {
            Error::new(ErrorKind::Lost, format!("the container does not answer: {error}"))
        });
        Ok(called?.1)
    }

    /// Whether a session is attached, or a process that a session started is still running.
    pub async fn is_busy(&self) -> bool {
        self.call("busy", "")
            .await
            .map_or_else(|_| self.is_listening(), |(answer, _)| answer != b'n')
    }

    /// Sends the spawner a command, and waits for the first byte of its output.
    async fn call(&self, order: &str, command: &str) -> io::Result<(u8, Channel)> {
        let name = random_hex(12);
        let files = CallFiles(self.dir.join(&name));
        fs::write(files.path("sh"), command)?;
        ["in", "out", "err"].iter().try_for_each(|end| make_fifo(&files.path(end)))?;
        let options = OpenOptions::new();
        // A FIFO opens for writing only while it has a reader.
        let _stand_in = options.open_receiver(files.path("in"))?;
        let stdin = options.open_sender(files.path("in"))?;
        let mut stdout = options.open_receiver(files.path("out"))?;
        let stderr = options.open_receiver(files.path("err"))?;
        self.order(&format!("{order} {name}")).await?;

        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let first = loop {
            match timeout(Duration::from_millis(100), stdout.read_u8()).await {
                Ok(first) => break first?,
                Err(_) if !self.is_listening() => return Err(io::Error::other("it has stopped")),
                Err(late) if Instant::now() > deadline => return Err(late.into()),
                Err(_) => {}
            }
        };
        Ok((first, Channel::over_pipes(stdin, stdout, stderr)))
    }
}

#[cfg(target_os = "linux")]
fn make_fifo(path: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, Mode, mkfifoat};
    Ok(mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?)
}

#[cfg(not(target_os = "linux"))]
fn make_fifo(_: &Path) -> io::Result<()> {
    Err(io::Error::other("Apptainer runs only on Linux"))
}

/// The files of one call. They are removed on drop, when both sides already have them open.
struct CallFiles(PathBuf);

impl CallFiles {
    fn path(&self, ending: &str) -> PathBuf {
        self.0.with_extension(ending)
    }
}

impl Drop for CallFiles {
    fn drop(&mut self) {
        for ending in ["sh", "in", "out", "err"] {
            let _ = fs::remove_file(self.path(ending));
        }
    }
}
