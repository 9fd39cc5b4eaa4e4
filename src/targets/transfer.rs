//! Copies between the host and the backend, or from another target. Destinations are interpreted as
//! `cp -R` interprets them.

use std::fs::Permissions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use errand_core::host::{Cleaner, Commit};
use errand_core::{
    Backend, Copied, Error, ErrorKind, FileKind, Links, Progress, ProgressSink, ReadRequest,
    Reader, Result, Sieve, TreeRequest, WriteRequest, copy_tree,
};
use parking_lot::Mutex;
use tokio::fs::{self, File};
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio_util::io::InspectReader;

use super::{Context, Failure, Report, Target};

const BUFFER: usize = 1 << 20;
/// The least time between progress reports, which share a queue with job events and could fill it.
const BETWEEN_STEPS: Duration = Duration::from_millis(100);

/// One side of a copy between targets.
pub(crate) struct End {
    pub backend: Arc<dyn Backend>,
    /// The absolute path.
    pub path: String,
    /// The path as the caller wrote it.
    pub given: String,
}

impl End {
    /// If this destination is a directory, appends the source's name to it.
    pub(crate) async fn take_name_of(&mut self, source: &Self) -> Result<()> {
        if let Some(name) = name_on_a_target(&source.given)
            && (self.given.ends_with('/') || is_dir(&*self.backend, &self.path).await?)
        {
            self.path =
                format!("{}/{}", self.path.trim_end_matches('/'), String::from_utf8_lossy(name));
        }
        Ok(())
    }
}

impl Target {
    /// Streams a file or a tree to this target. Once all of it is sent, it cannot be interrupted.
    pub(crate) async fn copy(
        &self,
        context: &Context,
        from: &End,
        to: &End,
        sieve: Sieve,
    ) -> Result<Copied, Failure> {
        let commit = Commit::default();
        let copy = async {
            if from.backend.stat(&from.path, Links::Follow).await?.kind == FileKind::Directory {
                let request = self.tree_request(PathBuf::new(), to.path.clone(), &commit);
                return copy_tree((&*from.backend, &from.path), &*to.backend, request, sieve).await;
            }
            let file = from.backend.read(ReadRequest::new(&from.path)).await?;
            self.write(&*to.backend, &to.path, file.data, (file.stat.size, file.stat.mode), &commit)
                .await
        };
        Ok(commit.unless_stopped(&context.cancel, copy).await.ok_or(Failure::Interrupted)??)
    }

    async fn write(
        &self,
        backend: &dyn Backend,
        path: &str,
        data: Reader,
        (size, mode): (u64, u32),
        commit: &Commit,
    ) -> Result<Copied> {
        let mut request = WriteRequest::new(path, size);
        request.mode = Some(mode & 0o777);
        backend
            .write(request, committed_at_the_end(self.metered(data, path, size), size, commit))
            .await?;
        Ok(self.copied_file(path, size))
    }

    pub(crate) async fn upload(&self, from: &Path, to: &str, commit: &Commit) -> Result<Copied> {
        let failed = |why| Error::io(from.display(), &why);
        let about = fs::metadata(from).await.map_err(failed)?;
        if !about.is_dir() && !about.is_file() {
            return Err(Error::not_regular(&from.to_string_lossy()));
        }
        let (backend, mut target) = self.locate(to).await?;
        if let Some(name) = name_of(from.as_os_str().as_bytes())
            && (to.ends_with('/') || is_dir(&*backend, &target).await?)
        {
            let why = format!("{}: the name is not UTF-8: give the copy one", from.display());
            let name = str::from_utf8(name).map_err(|_| Error::new(ErrorKind::Invalid, why))?;
            target = format!("{}/{name}", target.trim_end_matches('/'));
        }
        if about.is_dir() {
            return backend.upload_tree(self.tree_request(from.into(), target, commit)).await;
        }
        let file = File::open(from).await.map_err(failed)?;
        let data = Box::pin(BufReader::with_capacity(BUFFER, file));
        self.write(&*backend, &target, data, (about.len(), about.permissions().mode()), commit)
            .await
    }

    pub(crate) async fn download(&self, from: &str, to: &Path, commit: &Commit) -> Result<Copied> {
        let (backend, source) = self.locate(from).await?;
        let mut to = to.to_owned();
        // Take the name from the caller's path, so the backend cannot choose where the copy goes.
        if let Some(name) = name_on_a_target(from)
            && (to.as_os_str().as_bytes().ends_with(b"/") || to.is_dir())
        {
            to.push(std::ffi::OsStr::from_bytes(name));
        }
        if backend.stat(&source, Links::Follow).await?.kind == FileKind::Directory {
            return backend.download_tree(self.tree_request(to, source, commit)).await;
        }
        let file = backend.read(ReadRequest::new(&source)).await?;
        let data = self.metered(file.data, &source, file.stat.size);
        let bytes = save(data, &to, file.stat.mode & 0o777).await?;
        Ok(self.copied_file(&source, bytes))
    }

    pub(crate) async fn locate(&self, path: &str) -> Result<(Arc<dyn Backend>, String)> {
        let backend = self.connection.backend().await?;
        let path = self.shell.resolve(&*backend, if path.is_empty() { "." } else { path });
        Ok((backend, path))
    }

    fn tree_request(&self, host: PathBuf, target: String, commit: &Commit) -> TreeRequest {
        let mut request = TreeRequest::new(host, target);
        request.progress = self.reporter();
        request.commit = commit.clone();
        request
    }

    fn reporter(&self) -> ProgressSink {
        let (report, last) = (self.report.clone(), Mutex::new(Instant::now()));
        Arc::new(move |step| {
            let mut last = last.lock();
            if last.elapsed() >= BETWEEN_STEPS || step.total == Some(step.done) {
                *last = Instant::now();
                report(Report::Progress(step));
            }
        })
    }

    fn metered(&self, data: Reader, path: &str, size: u64) -> Reader {
        let (report, task, mut done) = (self.reporter(), task(path), 0);
        Box::pin(InspectReader::new(data, move |bytes| {
            done += bytes.len() as u64;
            if done < size {
                report(Progress::new(&task, done, Some(size)));
            }
        }))
    }

    fn copied_file(&self, path: &str, bytes: u64) -> Copied {
        self.reporter()(Progress::new(task(path), bytes, Some(bytes)));
        let mut copied = Copied::default();
        (copied.files, copied.bytes) = (1, bytes);
        copied
    }
}

/// Wraps `data` so that `commit` begins when the last byte is read. A backend commits a write as
/// soon as it has that byte.
fn committed_at_the_end(data: Reader, mut left: u64, commit: &Commit) -> Reader {
    let commit = commit.clone();
    let mut count = move |bytes: &[u8]| {
        left = left.saturating_sub(bytes.len() as u64);
        if left == 0 {
            commit.begin();
        }
    };
    count(&[]);
    Box::pin(InspectReader::new(data, count))
}

fn task(path: &str) -> String {
    format!("copying {path}")
}

/// The last component of a source path, unless it is `.` or `..`.
fn name_of(path: &[u8]) -> Option<&[u8]> {
    let name = path.rsplit(|byte| *byte == b'/').find(|name| !name.is_empty());
    name.filter(|name| !matches!(*name, b"." | b".."))
}

fn name_on_a_target(path: &str) -> Option<&[u8]> {
    name_of(path.as_bytes()).filter(|_| path != "~" && path != "~/")
}

async fn is_dir(backend: &dyn Backend, path: &str) -> Result<bool> {
    match backend.stat(path, Links::Follow).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        about => Ok(about?.kind == FileKind::Directory),
    }
}

/// Writes `data` to a temporary file beside `path` on the host, and renames it once it is complete.
async fn save(mut data: Reader, path: &Path, mode: u32) -> Result<u64> {
    let failed = |why| Error::io(path.display(), &why);
    match fs::metadata(path).await {
        Ok(about) if about.is_dir() => return Err(failed(rustix::io::Errno::ISDIR.into())),
        Ok(about) if !about.is_file() => return Err(Error::not_regular(&path.to_string_lossy())),
        _ => {}
    }
    let path = std::path::absolute(path).map_err(failed)?;
    let dir = path.parent().unwrap_or(&path);
    fs::create_dir_all(dir).await.map_err(failed)?;
    let stage = tempfile::Builder::new().prefix(".errand-").tempfile_in(dir).map_err(failed)?;
    let (file, stage) = stage.into_parts();
    let _if_errand_dies = Cleaner::start(&stage).map_err(failed)?;
    let mut file = BufWriter::with_capacity(BUFFER, File::from_std(file));
    let mut data = BufReader::with_capacity(BUFFER / 4, &mut data);
    let bytes = tokio::io::copy_buf(&mut data, &mut file).await.map_err(failed)?;
    file.flush().await.map_err(failed)?;
    file.get_ref().set_permissions(Permissions::from_mode(mode)).await.map_err(failed)?;
    stage.persist(&path).map_err(|why| failed(why.error))?;
    Ok(bytes)
}
