//! Copies between the host and the backend, with the manners of `cp -R`.

use std::fs::Permissions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use errand_core::{
    Backend, Copied, Error, ErrorKind, FileKind, Links, Progress, ProgressSink, ReadRequest,
    Reader, Result, TreeRequest, WriteRequest,
};
use tokio::fs::{self, File};
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio_util::io::InspectReader;

use super::{Event, Session, locked};

const BUFFER: usize = 1 << 20;
/// Steps share a queue with the events of jobs, and must not crowd them out.
const BETWEEN_STEPS: Duration = Duration::from_millis(100);

impl Session {
    /// Copies a file or a tree from the host to the backend, and reports as [`Event::Progress`].
    ///
    /// If `to` is a directory or ends with a slash, the copy goes into it under the source's name.
    /// A source that ends with `/.` stands for what it holds. Modes and the symlinks in a tree are
    /// kept. If the transfer breaks or the future is dropped, no file is left half written.
    /// No policy sees the copy.
    pub async fn upload(&self, from: impl AsRef<Path>, to: &str) -> Result<Copied> {
        self.unless_closed(async {
            let from = from.as_ref();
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
                return backend.upload_tree(self.tree_request(from.into(), target)).await;
            }
            let file = File::open(from).await.map_err(failed)?;
            let data = Box::pin(BufReader::with_capacity(BUFFER, file));
            let data = self.metered(data, &target, about.len());
            let mut request = WriteRequest::new(&target, about.len());
            request.mode = Some(about.permissions().mode() & 0o777);
            backend.write(request, data).await?;
            Ok(self.copied_file(&target, about.len()))
        })
        .await
    }

    /// Copies a file or a tree from the backend to the host, as [`upload`](Self::upload) does the
    /// other way. Whatever the backend sends, nothing is written outside the destination.
    pub async fn download(&self, from: &str, to: impl AsRef<Path>) -> Result<Copied> {
        self.unless_closed(async {
            let (backend, source) = self.locate(from).await?;
            let mut to = to.as_ref().to_owned();
            // The name is the caller's own: the backend has no say in where the copy goes.
            if let Some(name) = name_of(from.as_bytes()).filter(|_| from != "~" && from != "~/")
                && (to.as_os_str().as_bytes().ends_with(b"/") || to.is_dir())
            {
                to.push(std::ffi::OsStr::from_bytes(name));
            }
            if backend.stat(&source, Links::Follow).await?.kind == FileKind::Directory {
                return backend.download_tree(self.tree_request(to, source)).await;
            }
            let file = backend.read(ReadRequest::new(&source)).await?;
            let data = self.metered(file.data, &source, file.stat.size);
            let bytes = save(data, &to, file.stat.mode & 0o777).await?;
            Ok(self.copied_file(&source, bytes))
        })
        .await
    }

    async fn unless_closed(&self, copy: impl Future<Output = Result<Copied>>) -> Result<Copied> {
        let closed = || Err(Error::new(ErrorKind::Unavailable, "the session is closed"));
        let copy = self.shared.closing.run_until_cancelled(copy);
        self.shared.tasks.track_future(copy).await.unwrap_or_else(closed)
    }

    async fn locate(&self, path: &str) -> Result<(Arc<dyn Backend>, String)> {
        let backend = self.backend().await?;
        let path = self.shared.shell.resolve(&*backend, if path.is_empty() { "." } else { path });
        Ok((backend, path))
    }

    fn tree_request(&self, host: PathBuf, target: String) -> TreeRequest {
        let mut request = TreeRequest::new(host, target);
        request.progress = self.reporter();
        request
    }

    fn reporter(&self) -> ProgressSink {
        let (events, last) = (self.shared.events.clone(), Mutex::new(Instant::now()));
        Arc::new(move |step| {
            let mut last = locked(&last);
            if last.elapsed() >= BETWEEN_STEPS || step.total == Some(step.done) {
                *last = Instant::now();
                events.send(Event::Progress(step));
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

fn task(path: &str) -> String {
    format!("copying {path}")
}

/// The last component of a source, unless that only stands for a directory.
fn name_of(path: &[u8]) -> Option<&[u8]> {
    let name = path.rsplit(|byte| *byte == b'/').find(|name| !name.is_empty());
    name.filter(|name| !matches!(*name, b"." | b".."))
}

async fn is_dir(backend: &dyn Backend, path: &str) -> Result<bool> {
    match backend.stat(path, Links::Follow).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        about => Ok(about?.kind == FileKind::Directory),
    }
}

/// Writes a file of the host beside `path`, and gives it that name once it is whole.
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
    let mut file = BufWriter::with_capacity(BUFFER, File::from_std(file));
    let mut data = BufReader::with_capacity(BUFFER / 4, &mut data);
    let bytes = tokio::io::copy_buf(&mut data, &mut file).await.map_err(failed)?;
    file.flush().await.map_err(failed)?;
    file.get_ref().set_permissions(Permissions::from_mode(mode)).await.map_err(failed)?;
    stage.persist(&path).map_err(|why| failed(why.error))?;
    Ok(bytes)
}
