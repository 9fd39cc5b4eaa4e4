//! The formats of `files.sh`'s requests and replies. The guest's client shares some of them.

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::{Condition, Error, ErrorKind, MAX_NAMES, Reader, Result, Stat};

/// The most bytes of a listing. It has room for over `MAX_NAMES` names, so an excess is detected.
pub(crate) const MAX_LISTING: usize = (MAX_NAMES + 2) * 256;

pub(crate) fn garbled(path: &str) -> Error {
    Error::new(ErrorKind::Other, format!("{path}: the target's answer makes no sense"))
}

pub(crate) fn condition_word(condition: Condition) -> String {
    match condition {
        Condition::Absent => "absent".into(),
        Condition::Plain => "plain".into(),
        Condition::Unchanged(sum) => hex::encode(sum),
        _ => "always".into(),
    }
}

/// Reads a mode in hexadecimal, a size, a time, a count of links, an inode and an owner.
pub(crate) fn parse_stat(path: &str, line: &str) -> Result<Stat> {
    let mut fields = line.split_whitespace();
    let mut parse = || {
        let mode = u32::from_str_radix(fields.next()?, 16).ok()?;
        let mut stat = Stat::new(mode, fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let inode = fields.nth(1).and_then(|both| both.split_once(':'));
        stat.inode = inode.and_then(|(device, inode)| device.parse().ok().zip(inode.parse().ok()));
        let owner = fields.next().and_then(|both| both.split_once(':'));
        stat.owner = owner.and_then(|(user, group)| user.parse().ok().zip(group.parse().ok()));
        Some(stat)
    };
    parse().ok_or_else(|| garbled(path))
}

/// Reads names that each end in a NUL.
pub(crate) fn parse_names(path: &str, listing: &[u8]) -> Result<Vec<String>> {
    let names = listing.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    let mut names: Vec<String> =
        names.take(MAX_NAMES + 1).map(|name| String::from_utf8_lossy(name).into()).collect();
    if names.len() > MAX_NAMES {
        return Err(Error::too_many_names(path));
    }
    names.sort();
    Ok(names)
}

/// Sends `length` bytes of `data`, and stops early if `answer` arrives.
///
/// Errors of the copy are ignored. The target counts the bytes that it got, so its answer reports a
/// failure on either side.
pub(crate) async fn send<T>(
    data: Reader,
    length: u64,
    mut target: impl AsyncWrite + Unpin,
    answer: impl Future<Output = T>,
) -> T {
    let copy = async {
        let mut data =
            BufReader::with_capacity(length.clamp(1, 256 << 10) as usize, data.take(length));
        let _ = tokio::io::copy_buf(&mut data, &mut target).await;
        let _ = target.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        answer = answer => answer,
        never = copy => never,
    }
}
