//! What checkpoints need of a target: to list directories, and to read and change many files at once.
//!
//! Paths are bytes, since a name need not be UTF-8. Every method blocks.

use crate::Result;
use serde::{Deserialize, Serialize};

/// The name under which [`Action::Write`] prepares a file. A killed restore can leave one.
pub const DRAFT: &[u8] = b".errand-restore.tmp";

/// The most failures that [`Disk::change`] describes.
pub const MAX_FAILURES: usize = 20;

/// Why a step did nothing to a path that is not as [`Step::expected`] says.
pub const MOVED_ON: &str = "it changed meanwhile";

/// The target's files, in bulk.
pub trait Disk: Send {
    /// `path` with the links resolved in as much of it as exists.
    fn real_path(&self, path: &str) -> Result<Vec<u8>>;

    /// Lists `dirs` in order, and stops early once it has seen more than `most` entries. It cuts a
    /// directory only if that alone has more. Of the first `above` it reads just the ignore files.
    fn list(&self, dirs: &[Vec<u8>], above: usize, most: usize) -> Result<Survey>;

    /// Hands over the first `most` bytes of each file, in order.
    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()>;

    /// Takes the steps in order, and goes on after one that fails. It follows no link from `root`
    /// down. `content` gives the bytes for the step with that index, if it needs any.
    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures>;
}

/// Takes one file of [`Disk::fetch`].
pub type Take<'a> = &'a mut dyn FnMut(Fetched) -> Result<()>;

/// Gives a file's content or a link's target to [`Disk::change`].
pub type Content<'a> = &'a mut dyn FnMut(usize) -> Result<Vec<u8>>;

/// How many steps failed, and the index and the cause of the first few.
pub type Failures = (usize, Vec<(usize, String)>);

/// Some directories' listings.
pub struct Survey {
    /// The target's clock before the first, in nanoseconds since 1970.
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
    /// What it tells git to ignore.
    pub ignores: Ignores,
}

/// A directory's ignore files.
#[derive(Default, Deserialize, Serialize)]
pub struct Ignores {
    /// Whether it holds a `.git`.
    pub is_repository: bool,
    /// The start of each of [`FILES`](Self::FILES).
    pub texts: [Vec<u8>; 2],
}

impl Ignores {
    /// Their names.
    pub const FILES: [&str; 2] = [".gitignore", ".git/info/exclude"];
    /// How many bytes of each are read.
    pub const MAX_BYTES: usize = 1 << 20;
}

/// What a directory holds under one name.
#[derive(Deserialize, Serialize)]
pub struct Entry {
    /// The name.
    pub name: Vec<u8>,
    /// Its `st_mode`.
    pub mode: u32,
    /// What tells one version from another.
    pub stamp: Stamp,
    /// A link's target.
    pub link: Vec<u8>,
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
pub enum Fetched {
    /// Its bytes.
    Content(Vec<u8>),
    /// Nothing has the name any more.
    Gone,
    /// It cannot be read as a regular file.
    Unreadable,
}

/// One change to one path.
#[derive(Clone, Deserialize, Serialize)]
pub struct Step {
    /// From the root. Empty for the root itself.
    pub path: Vec<u8>,
    /// What to do.
    pub action: Action,
    /// The permission bits that the path gets.
    pub mode: u32,
    /// The file or link that the step removes or replaces. Its `changed` is not compared, since the
    /// removal of another hard link moves that.
    pub expected: Option<Stamp>,
}

/// What a step does. What root makes gets the owner of what it replaces, or else of its directory.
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
}
