//! What checkpoints need of a target: to list directories, and to read and change many files at once.
//!
//! Paths are bytes, since a name need not be UTF-8. Every method blocks.

use std::fs::File;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::Result;

/// The name under which [`Action::Write`] prepares a file. A killed restore can leave one.
pub const DRAFT: &[u8] = b".errand-restore.tmp";

/// The most failures that [`Disk::change`] describes.
pub const MAX_FAILURES: usize = 20;

/// The most paths in one [`News`]. With more, it is quicker to list everything.
pub const MAX_NEWS: usize = 100_000;

/// The error message of a step whose path no longer matches [`Step::expected`].
pub const MOVED_ON: &str = "it changed meanwhile";

/// The target's files, in bulk.
pub trait Disk: Send + Sync {
    /// `path` with the links resolved in as much of it as exists.
    fn real_path(&self, path: &str) -> Result<Vec<u8>>;

    /// Lists `dirs` in order, and stops early once it has seen more than `most` entries. A
    /// directory's listing is truncated only if that directory alone has more than `most`.
    fn list(&self, dirs: &[Vec<u8>], most: usize) -> Result<Survey>;

    /// Returns what has changed in the watched directories since the answer whose cursor was
    /// `since`. `roots` are the outermost watched directories. A disk that cannot watch keeps this
    /// default, and is listed in full each time.
    fn news(&self, roots: &[Vec<u8>], since: u64) -> Result<News> {
        let _ = (roots, since);
        Ok(News::default())
    }

    /// Hints that the next call is [`news`](Self::news), with these arguments. A remote disk may
    /// send the request now, and the answer then dates from this call. This is the only method that
    /// does not block.
    fn expect_news(&self, roots: &[Vec<u8>], since: u64) {
        let _ = (roots, since);
    }

    /// Calls `take` with the first `most` bytes of each file, in order.
    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()>;

    /// Applies the steps in order. It continues after a failed step, unless that step has
    /// `is_needed` set. It follows no link from `root` down.
    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures>;
}

/// The callback that receives each file of [`Disk::fetch`].
pub type Take<'a> = &'a mut dyn FnMut(Fetched) -> Result<()>;

/// Supplies the data of each step. Given a step's index and a callback, it passes the callback a
/// file's content, a link's target, or no bytes. [`Disk::change`] calls it once for each step, in
/// order.
pub type Content<'a> = &'a mut dyn FnMut(usize, &mut dyn FnMut(Data) -> Result<()>) -> Result<()>;

/// A source of bytes, of any length.
pub enum Data<'a> {
    /// The start of a file on this machine, which the filesystem may be able to clone.
    File(io::Take<File>),
    /// Anything else.
    Stream(&'a mut dyn Read),
}

impl Data<'_> {
    /// Appends up to `most` bytes to `file`, and returns how many there were.
    pub fn copy_to(&mut self, file: &mut File, most: u64) -> io::Result<u64> {
        match self {
            // Between two files this is `copy_file_range`, which clones where it can.
            Self::File(from) => io::copy(&mut from.take(most), file),
            Self::Stream(from) => {
                io::copy(&mut io::BufReader::with_capacity(1 << 16, from.take(most)), file)
            }
        }
    }
}

impl Read for Data<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::File(file) => file.read(buffer),
            Self::Stream(stream) => stream.read(buffer),
        }
    }
}

/// How many steps failed, and the index and the cause of the first few.
pub type Failures = (usize, Vec<(usize, String)>);

/// Some directories' listings.
pub struct Survey {
    /// The target's clock before the first listing, in nanoseconds since 1970.
    pub began: i64,
    /// One for each directory that was reached.
    pub listings: Vec<Listing>,
}

/// One directory.
#[derive(Default, Deserialize, Serialize)]
pub struct Listing {
    /// Its own `st_mode`, which may be a file's or a link's; 0 if nothing is there.
    pub mode: u32,
    /// `None` if it is no directory, or cannot be read.
    pub entries: Option<Vec<Entry>>,
    /// Whether [`Disk::news`] will report each later change to its entries.
    pub is_watched: bool,
}

/// What has changed since the previous request for news.
#[derive(Default)]
pub struct News {
    /// The target's clock before the paths were described, in nanoseconds since 1970.
    pub began: i64,
    /// What to give as `since` the next time. It is never 0 if `changed` can be known.
    pub cursor: u64,
    /// Each path that may have changed, in order, with what is there now. `None` if that is not
    /// known, as after a lost event.
    pub changed: Option<Vec<(Vec<u8>, Option<Entry>)>>,
}

/// What a directory holds under one name.
#[derive(Deserialize, Serialize)]
pub struct Entry {
    /// The name.
    pub name: Vec<u8>,
    /// Its `st_mode`.
    pub mode: u32,
    /// The metadata that tells one version of the file from another.
    pub stamp: Stamp,
    /// A link's target.
    pub link: Vec<u8>,
    /// Whether it is a file with other hard links, through which it may change too.
    pub is_shared: bool,
}

/// The fields of `struct stat` that change with a file. Times are nanoseconds since 1970.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stamp {
    /// `st_ino`.
    pub inode: u64,
    /// `st_size`.
    pub size: u64,
    /// `st_mtime`.
    pub modified: i64,
    /// `st_ctime`, which no program can set.
    pub changed: i64,
}

/// One file of [`Disk::fetch`].
pub enum Fetched<'a> {
    /// The file's content. The callback must read all of it.
    Content(Data<'a>),
    /// Nothing has the name any more.
    Gone,
    /// It cannot be read as a regular file.
    Unreadable,
}

/// One change to one path.
#[derive(Clone, Deserialize, Serialize)]
pub struct Step {
    /// The path relative to the root. It is empty for the root itself.
    pub path: Vec<u8>,
    /// What to do.
    pub action: Action,
    /// The permission bits that the path gets.
    pub mode: u32,
    /// The stamp that the file or link must have for the step to remove or replace it. Its
    /// `changed` is not compared, since removing another hard link updates that time.
    pub expected: Option<Stamp>,
    /// Whether later steps depend on this one, so that all are skipped if it fails.
    pub is_needed: bool,
    /// The time that [`Action::Create`] or [`Action::SetMode`] gives the path, as in [`Stamp::modified`].
    pub modified: Option<i64>,
}

/// What a step does. When running as root, a new entry gets the owner of the one that it replaces,
/// or else of its directory.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub enum Action {
    /// Removes a file or a link.
    Remove,
    /// Removes a directory that is empty.
    RemoveDir,
    /// Makes a directory, and for the root its parents too.
    MakeDir,
    /// Sets the mode.
    SetMode,
    /// Makes or replaces a file, whole or not at all.
    Write,
    /// Makes a link.
    Link,
    /// Makes a new file in place. It is quicker than `Write`, but a failure can leave a partial
    /// file.
    Create,
}
