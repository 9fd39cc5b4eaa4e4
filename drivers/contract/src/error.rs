//! The one error type of backends and drivers.

use std::fmt::{self, Display};
use std::io;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The result of a backend's or a driver's operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file, directory, program or sandbox does not exist.
    NotFound,
    /// The target refused.
    Permission,
    /// The filesystem is mounted read-only.
    ReadOnly,
    /// A file was wanted, and the path is a directory.
    IsDirectory,
    /// A directory was wanted, and the path is something else.
    NotDirectory,
    /// The path is a FIFO, a socket or a device.
    NotRegular,
    /// The path is taken.
    AlreadyExists,
    /// The file is no longer what the caller last read.
    Changed,
    /// The disk or the quota is full.
    NoSpace,
    /// The input is past a stated limit.
    TooLarge,
    /// The request makes no sense.
    Invalid,
    /// A setting is wrong or missing.
    Config,
    /// The backend cannot be reached or started.
    Unavailable,
    /// This backend cannot do that.
    Unsupported,
    /// The backend went away.
    Lost,
    /// Anything else.
    Other,
}

impl ErrorKind {
    /// The kind that has this [word](Self::as_str), or else `Other`.
    pub fn from_word(word: &str) -> Self {
        use ErrorKind::*;
        let of_files = [NotFound, Permission, ReadOnly, IsDirectory, NotDirectory, NotRegular];
        let others = [AlreadyExists, Changed, NoSpace, TooLarge, Invalid, Config];
        let all = [&of_files[..], &others, &[Unavailable, Unsupported, Lost]].concat();
        all.into_iter().find(|kind| kind.as_str() == word).unwrap_or(Other)
    }

    /// The stable word that tool results give as `error_kind`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotFound => "not_found",
            Self::Permission => "permission_denied",
            Self::ReadOnly => "read_only",
            Self::IsDirectory => "is_directory",
            Self::NotDirectory => "not_directory",
            Self::NotRegular => "not_regular_file",
            Self::AlreadyExists => "already_exists",
            Self::Changed => "changed",
            Self::NoSpace => "no_space",
            Self::TooLarge => "too_large",
            Self::Invalid => "invalid_argument",
            Self::Config => "invalid_config",
            Self::Unavailable => "backend_unavailable",
            Self::Unsupported => "unsupported",
            Self::Lost => "backend_lost",
            Self::Other => "failed",
        }
    }
}

/// A failure whose message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    started: bool,
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// A system error's text, without its number.
pub fn plain_cause(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).into()
}

impl Error {
    /// A failure of an operation that had no effect.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), started: false }
    }

    /// A failed system call; `subject` is the path or the action.
    pub fn io(subject: impl Display, error: &io::Error) -> Self {
        // A backend's streams wrap this type in an `io::Error`, so unwrap it.
        if let Some(own) = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
            return own.clone();
        }
        let kind = match Errno::from_io_error(error) {
            Some(Errno::NOENT) => ErrorKind::NotFound,
            Some(Errno::ACCESS | Errno::PERM) => ErrorKind::Permission,
            Some(Errno::ROFS) => ErrorKind::ReadOnly,
            Some(Errno::ISDIR) => ErrorKind::IsDirectory,
            Some(Errno::NOTDIR) => ErrorKind::NotDirectory,
            Some(Errno::EXIST) => ErrorKind::AlreadyExists,
            Some(Errno::NOSPC | Errno::DQUOT) => ErrorKind::NoSpace,
            Some(Errno::NAMETOOLONG | Errno::LOOP) => ErrorKind::Invalid,
            Some(Errno::TOOBIG | Errno::FBIG) => ErrorKind::TooLarge,
            _ => ErrorKind::Other,
        };
        Self::new(kind, format!("{subject}: {}", plain_cause(error)))
    }

    /// Marks that the operation may have taken effect, so that it must not be replayed.
    #[must_use]
    pub fn after_start(mut self) -> Self {
        self.started = true;
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the operation may have taken effect. If not, it is safe to try again.
    pub fn may_have_started(&self) -> bool {
        self.started
    }
}
