//! git's index.

use std::time::SystemTime;

use gix_hash::Kind;
use gix_index::{State, decode};
use sha2::{Digest, Sha256};

/// Parses an untrusted index. Returns `None` if it is not a valid index.
pub fn read_index(index: &[u8]) -> Option<State> {
    let read = |kind| {
        let options = decode::Options {
            thread_limit: Some(1),
            // An index may claim any number of entries.
            alloc_limit_bytes: Some(index.len().saturating_mul(16) + (1 << 20)),
            ..Default::default()
        };
        State::from_bytes(index, SystemTime::UNIX_EPOCH.into(), kind, options).ok()
    };
    // The trailing checksum is the only sign of which hash function an index uses. With
    // `index.skipHash`, the checksum is zero.
    let (body, sum) = index.split_last_chunk::<32>()?;
    let may_be_long = *sum == [0; 32] || Sha256::digest(body)[..] == *sum;
    let long = may_be_long.then(|| read(Kind::Sha256)).flatten();
    long.or_else(|| read(Kind::Sha1)).map(|(state, _)| state)
}

/// Whether git itself would put this path in an index.
pub(crate) fn is_safe_path(path: &[u8]) -> bool {
    !path.starts_with(b"/")
        && path
            .split(|byte| *byte == b'/')
            .all(|name| name != b".." && !name.eq_ignore_ascii_case(b".git"))
}
