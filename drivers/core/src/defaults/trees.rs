//! Copies whole trees as tar streams: to a target, from one, or between two.
//!
//! The tree is always unpacked into a stage first, which is a private directory beside its
//! destination. It is renamed into place only once all of it has arrived.

mod entries;
mod pack;
mod place;
mod relay;
mod unpack;

use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::sync::Arc;

use errand_native::{Commit, blocking, committing};
use futures::{StreamExt, stream};
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::sync::mpsc;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use self::place::Stage;
pub use self::relay::Sieve;
use super::Executor;
use super::filter::filter;
use crate::{Error, ErrorKind, Progress, ProgressSink, Reader, Result, quote, validate_path};

const SCRIPT: &str = include_str!("trees/trees.sh");
const CHUNK: usize = 256 << 10;
/// The bits of a mode that are copied: all but set-user-id and set-group-id.
const MODE: u32 = 0o1777;

/// A request to copy a directory's contents between the host and the target.
///
/// The destination and its parents are made if they are missing. Its existing contents stay, except
/// that a file or a link replaces one of the same name. If a name is a directory on only one side,
/// the copy fails with `AlreadyExists` and changes nothing. Modes, times and symlinks are copied,
/// and owners are not. Nothing is written through a symlink below the destination.
#[derive(Clone)]
#[non_exhaustive]
pub struct TreeRequest {
    /// The directory on the host.
    pub host: PathBuf,
    /// The directory on the target.
    pub target: String,
    /// Where to report the bytes of files that have been copied.
    pub progress: ProgressSink,
    /// The point after which the copy is not stopped. It begins once the whole tree has been
    /// transferred.
    pub commit: Commit,
}

impl TreeRequest {
    /// A request with no progress reporting.
    pub fn new(host: impl Into<PathBuf>, target: impl Into<String>) -> Self {
        let (progress, commit) = (Arc::new(|_| {}), Commit::default());
        Self { host: host.into(), target: target.into(), progress, commit }
    }
}

/// What a copy moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[non_exhaustive]
pub struct Copied {
    /// How many files and links.
    pub files: u64,
    /// How many bytes the files hold.
    pub bytes: u64,
    /// How many FIFOs and devices it left out. Sockets are left out and not counted.
    pub skipped: u64,
}

/// Counts what is copied, and reports it now and then.
struct Meter {
    copied: Copied,
    reported: u64,
    total: Option<u64>,
    task: String,
    sink: ProgressSink,
}

impl Meter {
    fn new(request: &TreeRequest) -> Self {
        let (task, sink) = (format!("copying {}", request.target), request.progress.clone());
        Self { copied: Copied::default(), reported: 0, total: None, task, sink }
    }

    fn advance(&mut self, bytes: usize) {
        self.copied.bytes += bytes as u64;
        if self.copied.bytes - self.reported >= CHUNK as u64 {
            self.reported = self.copied.bytes;
            (self.sink)(Progress::new(&self.task, self.reported, self.total));
        }
    }

    fn finish(self) -> Copied {
        (self.sink)(Progress::new(self.task, self.copied.bytes, Some(self.copied.bytes)));
        self.copied
    }
}

/// Runs `trees.sh`. `arguments` are the operation, the directory and what else it takes.
async fn run_script<B: Executor + ?Sized>(
    backend: &B,
    arguments: &[&str],
    input: Option<Reader>,
) -> Result<Reader> {
    let helper = Vec::from_iter(backend.facts().helper.iter().flatten().map(|word| quote(word)));
    let helper = helper.join(" ");
    let words = [&["-c", SCRIPT, "sh", &helper], arguments].concat();
    filter(backend, arguments[1], &words, input).await
}

pub(crate) async fn upload<B: Executor + ?Sized>(
    backend: &B,
    request: TreeRequest,
) -> Result<Copied> {
    let target = request.target.as_str();
    validate_path(target)?;
    let (mut meter, source) = (Meter::new(&request), request.host.clone());
    meter.total = Some(blocking(move || pack::size(&source)).await?);

    let (source, commit) = (request.host.clone(), request.commit.clone());
    send(backend, target, move |archive, stage| {
        pack::pack(&source, stage, archive, &mut meter, &commit).map(|()| meter)
    })
    .await
}

/// Copies the contents of the directory `source` from one backend to another, without storing them
/// on the host.
pub(crate) async fn copy<B: Executor + ?Sized>(
    (from, source): (&B, &str),
    to: &B,
    request: TreeRequest,
    sieve: Sieve,
) -> Result<Copied> {
    validate_path(source)?;
    validate_path(&request.target)?;
    let archive = run_script(from, &["pack", source], None).await?;
    // Pass the archive through a channel, so that dropping this future stops the source. Errors go
    // through it too, since tar may report one after an archive that looks complete.
    let (sink, mut pieces) = mpsc::channel(2);
    let receiving = async move {
        let mut archive = ReaderStream::with_capacity(archive, CHUNK);
        loop {
            let piece = tokio::select! {
                piece = archive.next() => piece?,
                () = sink.closed() => return None,
            };
            let failure = piece.as_ref().err().map(|why| Error::io(source, why));
            if sink.send(piece).await.is_err() || failure.is_some() {
                return failure;
            }
        }
    };
    let input =
        SyncIoBridge::new(StreamReader::new(stream::poll_fn(move |it| pieces.poll_recv(it))));
    let (mut meter, shown, commit) =
        (Meter::new(&request), PathBuf::from(source), request.commit.clone());
    let sending = send(to, &request.target, move |archive, stage| {
        relay::relay(input, archive, &shown, stage, sieve, (&mut meter, &commit)).map(|()| meter)
    });
    let (failure, sent) = tokio::join!(receiving, sending);
    // If the source failed, the destination is unchanged, so clear the "may have started" flag.
    failure.map_or(sent, |why| Err(Error::new(why.kind(), why.to_string())))
}

/// Unpacks at `target` the archive that `pack` writes. `pack` is given the name of the stage.
async fn send<B: Executor + ?Sized>(
    backend: &B,
    target: &str,
    pack: impl FnOnce(BufWriter<SyncIoBridge<DuplexStream>>, &str) -> Result<Meter> + Send + 'static,
) -> Result<Copied> {
    let stage = place::stage_name();
    let (near, far) = tokio::io::duplex(2 * CHUNK);
    let arguments = ["unpack", target, &stage, &backend.facts().scratch_dir];
    let mut answer = run_script(backend, &arguments, Some(Box::pin(far))).await?;
    let archive = BufWriter::with_capacity(CHUNK, SyncIoBridge::new(near));
    let packing = blocking(move || pack(archive, &stage));
    let unpacking = async move {
        let mut clash = Vec::new();
        let read = (&mut answer).take(8192).read_to_end(&mut clash).await;
        read.map_err(|why| match Error::io(target, &why) {
            error if error.kind() == ErrorKind::AlreadyExists && !clash.is_empty() => {
                place::clash(String::from_utf8_lossy(&clash))
            }
            error => error,
        })
    };
    match tokio::join!(packing, unpacking) {
        (Ok(meter), Ok(_)) => Ok(meter.finish()),
        // Prefer the host's error: the target only saw that the archive was cut short.
        (Err(error), _) if error.kind() != ErrorKind::Lost => Err(error),
        (_, Err(error)) | (Err(error), _) => Err(error),
    }
}

pub(crate) async fn download<B: Executor + ?Sized>(
    backend: &B,
    request: TreeRequest,
) -> Result<Copied> {
    let target = request.target.clone();
    validate_path(&target)?;
    let stage = Stage::new(&request.host)?;
    let mut archive = run_script(backend, &["pack", &target], None).await?;

    let (mut near, far) = tokio::io::duplex(2 * CHUNK);
    let (mut meter, tree, far) = (Meter::new(&request), stage.tree(), SyncIoBridge::new(far));
    let shown = request.host.clone();
    let unpacking = blocking(move || {
        let archive = io::BufReader::with_capacity(CHUNK, far);
        unpack::unpack(archive, &tree, &shown, &mut meter).map(|dirs| (dirs, meter))
    });
    let receiving = async move {
        let mut archive = tokio::io::BufReader::with_capacity(CHUNK, &mut archive);
        match tokio::io::copy_buf(&mut archive, &mut near).await {
            Err(why) if why.kind() != io::ErrorKind::BrokenPipe => Err(Error::io(target, &why)),
            _ => Ok(()),
        }
    };
    let (received, unpacked) = tokio::join!(receiving, unpacking);
    request.commit.begin();
    // Use a blocking thread even after a failure, since removing the stage may take long.
    blocking(move || {
        let (dirs, meter) = received.and(unpacked)?;
        committing(|| stage.commit(&dirs)).map(|()| meter.finish())
    })
    .await
}
