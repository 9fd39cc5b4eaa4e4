//! Parses the helper's arguments.

use std::ffi::OsStr;
use std::io;
use std::str::FromStr;

/// The error for arguments that errand never sends.
pub(super) fn misuse() -> io::Error {
    io::Error::other("this program is for errand to start, from the same release")
}

pub(super) fn parse<T: FromStr>(word: impl AsRef<OsStr>) -> io::Result<T> {
    word.as_ref().to_str().and_then(|text| text.parse().ok()).ok_or_else(misuse)
}
