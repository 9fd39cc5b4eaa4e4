//! File operations on this machine. Each gives the same guarantees as the backend's method of the
//! same name.

mod staged;

use std::fs::{self, File, Metadata};
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::ops::ControlFlow::{Break, Continue};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use errand_contract::{
    Condition, Download, Error, LinesRequest, Links, MAX_NAMES, Page, Pager, ReadRequest, Reader,
    Result, Stat, WriteRequest, Written, validate_file_path, validate_path,
};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, BufReader};
use tokio_util::task::TaskTracker;

use self::staged::{NewDirs, Staged};
use crate::blocking::blocking;
use crate::commit::committing;

/// Bytes moved per `spawn_blocking` call. Most files need only one.
const PIECE: usize = 1 << 20;

/// Runs `work` on a blocking thread; its failure names `path`.
async fn run_blocking_on<T: Send + 'static>(
    path: &str,
    work: impl FnOnce(&str) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    validate_path(path)?;
    let path = path.to_owned();
    blocking(move || work(&path).map_err(|error| Error::io(&path, &error))).await
}

fn describe(metadata: &Metadata) -> Stat {
    let mut stat = Stat::new(metadata.mode(), metadata.size(), metadata.mtime());
    stat.inode = Some((metadata.dev(), metadata.ino()));
    stat.owner = Some((metadata.uid(), metadata.gid()));
    stat
}

fn need_regular(path: &str, metadata: &Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::other(Error::not_regular(path))),
    }
}

fn open(path: &str) -> io::Result<(File, Metadata)> {
    // Check first, as opening a device has side effects. Check again in case the path was swapped.
    need_regular(path, &fs::metadata(path)?)?;
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    need_regular(path, &metadata)?;
    Ok((file, metadata))
}

/// Passes the rest of `file` to `take` in pieces, until `take` returns false.
fn each_piece(mut file: File, mut take: impl FnMut(&[u8]) -> bool) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match file.read(&mut buffer) {
            Ok(length) if length == 0 || !take(&buffer[..length]) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}

/// Describes what is at `path`.
pub async fn stat(path: &str, links: Links) -> Result<Stat> {
    let read_metadata = move |path: &str| match links {
        Links::Follow => fs::metadata(path),
        Links::Keep => fs::symlink_metadata(path),
    };
    Ok(describe(&run_blocking_on(path, read_metadata).await?))
}

/// Opens a regular file.
pub async fn read(request: ReadRequest) -> Result<Download> {
    let (offset, length) = (request.offset, request.length.unwrap_or(u64::MAX));
    run_blocking_on(&request.path, move |path| {
        let (mut file, metadata) = open(path)?;
        // A seek fails only past the largest file that the filesystem can have.
        let is_within =
            offset == 0 || (offset < 1 << 62 && file.seek(SeekFrom::Start(offset)).is_ok());
        let wanted = if is_within { length.min(PIECE as u64) } else { 0 };
        let mut first = Vec::with_capacity(wanted.min(metadata.size()) as usize + 1);
        (&file).take(wanted).read_to_end(&mut first)?;
        let data: Reader = if first.len() < PIECE {
            Box::pin(Cursor::new(first))
        } else {
            let rest = tokio::fs::File::from_std(file).take(length - PIECE as u64);
            Box::pin(AsyncReadExt::chain(Cursor::new(first), BufReader::with_capacity(PIECE, rest)))
        };
        Ok(Download::new(describe(&metadata), data))
    })
    .await
}

/// Gives some lines of a regular file, and its totals.
pub async fn read_lines(request: LinesRequest) -> Result<Page> {
    request.validate()?;
    let mut pager = Pager::new(&request);
    let caller = Arc::new(());
    let watch = Arc::downgrade(&caller);
    run_blocking_on(&request.path, move |path| {
        each_piece(open(path)?.0, |piece| {
            pager.feed(piece);
            watch.strong_count() > 0
        })?;
        Ok(pager.finish())
    })
    .await
}

/// Replaces a file's content, whole or not at all. The draft is recorded in `scratch_dir` for the
/// cleaner, and `tasks` tracks the work so that closing waits for it.
pub async fn write(
    request: WriteRequest,
    mut data: Reader,
    scratch_dir: &str,
    tasks: &TaskTracker,
) -> Result<Written> {
    request.validate()?;
    let (path, mut left) = (request.path.clone(), request.length);
    let shared = Arc::new((request, scratch_dir.to_owned()));
    let mut staged = None;
    loop {
        let mut piece = vec![0; left.min(PIECE as u64) as usize];
        data.read_exact(&mut piece).await.map_err(|_| Error::cut_short(&path))?;
        left -= piece.len() as u64;
        let (shared, counted) = (shared.clone(), tasks.token());
        let progress = run_blocking_on(&path, move |_| {
            let _counted = counted;
            let (request, scratch_dir) = &*shared;
            let mut staged = staged.map_or_else(|| Staged::begin(request, scratch_dir), Ok)?;
            staged.append(&piece)?;
            Ok(if left == 0 {
                Break(committing(|| staged.commit(request))?)
            } else {
                Continue(staged)
            })
        });
        match progress.await? {
            Break(written) => return Ok(written),
            Continue(unfinished) => staged = Some(unfinished),
        }
    }
}

/// The names in a directory, sorted.
pub async fn list(path: &str) -> Result<Vec<String>> {
    run_blocking_on(path, |path| {
        let entries = fs::read_dir(path)?.take(MAX_NAMES + 1);
        let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        if names.len() > MAX_NAMES {
            return Err(io::Error::other(Error::too_many_names(path)));
        }
        names.sort();
        Ok(names)
    })
    .await
}

/// Removes a file, a symbolic link or an empty directory.
pub async fn remove(path: &str) -> Result<()> {
    run_blocking_on(path, |path| match fs::symlink_metadata(path)?.is_dir() {
        true => fs::remove_dir(path),
        false => fs::remove_file(path),
    })
    .await
}

/// Moves a regular file or a symbolic link to a name that does not exist yet. `tasks` tracks the
/// work, so that closing waits for it.
pub async fn rename(
    from: &str,
    to: &str,
    scratch_dir: &str,
    tasks: &TaskTracker,
) -> Result<Written> {
    validate_path(from)?;
    validate_file_path(to)?;
    let (subject, from, to) = (format!("{from} -> {to}"), from.to_owned(), to.to_owned());
    let scratch_dir = scratch_dir.to_owned();
    let work = move |subject: &str| {
        let metadata = fs::symlink_metadata(&from)?;
        if !metadata.is_symlink() {
            need_regular(subject, &metadata)?;
        }
        if fs::symlink_metadata(&to).is_ok() {
            return Err(Errno::EXIST.into());
        }
        let dirs = NewDirs::above(Path::new(&to))?;
        match fs::rename(&from, &to) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                copy(&from, &to, &metadata, &scratch_dir)?;
                fs::remove_file(&from).inspect_err(|_| drop(fs::remove_file(&to)))?;
            }
            renamed => renamed?,
        }
        Ok(dirs.keep())
    };
    let counted = tasks.token();
    blocking(move || {
        let _counted = counted;
        committing(|| work(&subject)).map_err(|error| Error::io(&subject, &error))
    })
    .await
}

/// The copy is written as a draft, so that it is whole or absent.
fn copy(from: &str, to: &str, metadata: &Metadata, scratch_dir: &str) -> io::Result<()> {
    if metadata.is_symlink() {
        return std::os::unix::fs::symlink(fs::read_link(from)?, to);
    }
    let mut request = WriteRequest::new(to, metadata.len());
    (request.condition, request.mode) = (Condition::Absent, Some(0o600));
    let mut draft = Staged::begin(&request, scratch_dir)?;
    request.mode = Some(draft.copy_of(&mut File::open(from)?)?);
    draft.commit(&request).map(drop)
}
