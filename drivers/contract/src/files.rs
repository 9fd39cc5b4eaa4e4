//! The requests and answers of file operations.

mod pager;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::pager::{LinePicker, Pager};

use crate::{Error, ErrorKind, Reader, Result};

/// The most names that a listing of a directory gives.
pub const MAX_NAMES: usize = 20_000;

/// The longest path, in bytes.
const MAX_PATH: usize = 4095;

/// Refuses a path that no target can have. Every file operation calls this first.
pub fn validate_path(path: &str) -> Result<()> {
    let why = if path.len() > MAX_PATH {
        format!("the path is longer than {MAX_PATH} bytes: shorten it")
    } else if path.contains('\0') {
        "the path holds a NUL: remove it".to_owned()
    } else if !path.starts_with('/') {
        format!("{path}: give an absolute path")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Invalid, why))
}

impl Error {
    /// The refusal of a FIFO, a socket or a device.
    pub fn not_regular(path: &str) -> Self {
        Self::new(ErrorKind::NotRegular, format!("{path}: not a regular file"))
    }

    /// The refusal of a write whose [`Condition`] on the content does not hold.
    pub fn changed(path: &str) -> Self {
        Self::new(ErrorKind::Changed, format!("{path}: the file has changed: read it again"))
    }

    /// The refusal of a directory with more than [`MAX_NAMES`] names.
    pub fn too_many_names(path: &str) -> Self {
        Self::new(ErrorKind::TooLarge, format!("{path}: more than {MAX_NAMES} names"))
    }

    /// The refusal of a write whose data is shorter than announced.
    pub fn cut_short(path: &str) -> Self {
        Self::new(ErrorKind::Other, format!("{path}: the data ended early, so nothing was written"))
    }

    /// The failure of a write in place that could not be undone.
    pub fn half_written(path: &str, recovery: &str) -> Self {
        let why = format!("{path}: the write failed part way: the old content is in {recovery}");
        Self::new(ErrorKind::Other, why).after_start()
    }
}

/// What a path names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A FIFO, a socket or a device.
    Other,
}

/// What to do when a path's last part is a symbolic link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Links {
    /// Look at what it leads to.
    Follow,
    /// Look at the link itself.
    Keep,
}

/// What is known of a file without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Stat {
    /// What it is.
    pub kind: FileKind,
    /// Its permission bits, up to `0o7777`.
    pub mode: u32,
    /// Its size in bytes. Files under `/proc` claim 0.
    pub size: u64,
    /// When it last changed, in seconds since 1970.
    pub modified: i64,
    /// Its device and inode numbers, which are the same under each of its names, if they are known.
    pub inode: Option<(u64, u64)>,
    /// The ids of its user and its group, if they are known.
    pub owner: Option<(u32, u32)>,
}

impl Stat {
    /// From the fields of `struct stat`; `st_mode` includes the type.
    pub fn new(st_mode: u32, size: u64, modified: i64) -> Self {
        let kind = match st_mode & 0o170_000 {
            0o100_000 => FileKind::File,
            0o040_000 => FileKind::Directory,
            0o120_000 => FileKind::Symlink,
            _ => FileKind::Other,
        };
        Self { kind, mode: st_mode & 0o7777, size, modified, inode: None, owner: None }
    }
}

/// A range of a regular file's bytes. What lies past the end is left out.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct ReadRequest {
    /// The file.
    pub path: String,
    /// How many bytes to skip.
    pub offset: u64,
    /// The most bytes to give.
    pub length: Option<u64>,
}

impl ReadRequest {
    /// The whole file.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), offset: 0, length: None }
    }
}

/// An open file.
#[non_exhaustive]
pub struct Download {
    /// The file as it was when opened.
    pub stat: Stat,
    /// The bytes asked for. A broken transfer is an error, never an early end.
    pub data: Reader,
}

impl Download {
    /// Pairs a file's bytes with its description.
    pub fn new(stat: Stat, data: Reader) -> Self {
        Self { stat, data }
    }
}

/// A range of a regular file's lines.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct LinesRequest {
    /// The file.
    pub path: String,
    /// How many lines to skip.
    pub skip: u64,
    /// The most lines to give.
    pub count: usize,
    /// The most bytes to give of each line, its end included.
    pub line_bytes: usize,
    /// The page ends with the line that brings it to this many bytes.
    pub page_bytes: usize,
}

impl LinesRequest {
    /// The ceiling of `line_bytes` and of `page_bytes`.
    pub const MAX_BYTES: usize = 16 << 20;

    /// The first 500 lines, up to 8 KiB each and 1 MiB in all.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), skip: 0, count: 500, line_bytes: 8 << 10, page_bytes: 1 << 20 }
    }

    /// Refuses a bad path, and limits that are out of range. Every backend calls this first.
    pub fn validate(&self) -> Result<()> {
        let allowed = 1..=Self::MAX_BYTES;
        if !allowed.contains(&self.line_bytes) || !allowed.contains(&self.page_bytes) {
            let why = format!("a page and a line hold from 1 to {} bytes", Self::MAX_BYTES);
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        validate_path(&self.path)
    }
}

/// Some lines of a file, and its totals.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// The lines, each with its `\n` unless it was cut or the file ends without one. They are the
    /// file's own bytes, except that UTF-16 with a byte order mark comes as UTF-8.
    pub lines: Vec<Bytes>,
    /// How many lines the file has. A last line counts whether or not it ends in `\n`.
    pub total_lines: u64,
    /// How many bytes the file has.
    pub size: u64,
    /// The file's first [`HEAD`](Self::HEAD) bytes, which are used to detect its type.
    pub head: Bytes,
}

impl Page {
    /// The most bytes of [`head`](Self::head).
    pub const HEAD: usize = 1024;

    /// A page with these fields.
    pub fn new(lines: Vec<Bytes>, total_lines: u64, size: u64, head: Bytes) -> Self {
        Self { lines, total_lines, size, head }
    }
}

/// What must be true of a file for a write to happen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub enum Condition {
    /// No condition.
    #[default]
    Always,
    /// Nothing may exist at the path, not even a broken link. Otherwise the write fails with
    /// `AlreadyExists`.
    Absent,
    /// The file must exist, and its content must have this SHA-256. Otherwise the write fails with
    /// `Changed`.
    Unchanged([u8; 32]),
    /// The file must be missing, or its start must be [plain](Self::is_plain). Otherwise the write
    /// fails with `Changed`.
    Plain,
}

impl Condition {
    /// How much of a file [`Plain`](Self::Plain) looks at.
    pub const PLAIN_BYTES: usize = 1 << 20;

    /// The condition that the file still holds `content`.
    pub fn unchanged(content: &[u8]) -> Self {
        Self::Unchanged(Sha256::digest(content).into())
    }

    /// Whether a file's first [`PLAIN_BYTES`](Self::PLAIN_BYTES) are UTF-8 with no byte order mark
    /// and no CR. New text can then be written without converting its encoding or line ends.
    pub fn is_plain(start: &[u8]) -> bool {
        let is_cut = start.len() == Self::PLAIN_BYTES;
        let is_utf8 = match std::str::from_utf8(start) {
            Ok(_) => true,
            Err(error) => is_cut && error.error_len().is_none(),
        };
        is_utf8
            && !start.starts_with("\u{feff}".as_bytes())
            && memchr::memchr(b'\r', start).is_none()
    }
}

/// New content for a regular file, which is made, with its parents, if it is missing.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct WriteRequest {
    /// The file. A symbolic link is followed.
    pub path: String,
    /// How many bytes to take from the data. If it has fewer, nothing is written.
    pub length: u64,
    /// The permission bits. By default a file keeps its own, and a new one follows the umask.
    pub mode: Option<u32>,
    /// What must be true of the file.
    pub condition: Condition,
}

impl WriteRequest {
    /// A write with no condition.
    pub fn new(path: impl Into<String>, length: u64) -> Self {
        Self { path: path.into(), length, mode: None, condition: Condition::Always }
    }

    /// Refuses a path that cannot name a file. Every backend calls this first.
    pub fn validate(&self) -> Result<()> {
        validate_file_path(&self.path)
    }
}

/// Like [`validate_path`], for the name of a file that is to be made.
pub fn validate_file_path(path: &str) -> Result<()> {
    validate_path(path)?;
    if matches!(path.rsplit('/').next(), Some("" | "." | "..")) {
        return Err(Error::io(path, &rustix::io::Errno::ISDIR.into()));
    }
    Ok(())
}

/// The side effects of a write or a rename.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Written {
    /// How many missing parent directories were created.
    pub new_dirs: usize,
}

impl Written {
    /// Says that `new_dirs` parents were made.
    pub fn new(new_dirs: usize) -> Self {
        Self { new_dirs }
    }
}
