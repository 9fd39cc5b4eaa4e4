//! `java-trust CERTIFICATE STORE...`: adds a certificate, given in hexadecimal, to Java's trust
//! stores.
//!
//! The stores are edited because Java prints a message on stderr whenever a variable sets its
//! certificates. A store that is missing, read-only, a link or encrypted is left as it is. The
//! others are written as JKS, which every Java reads.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use memchr::memmem;
use sha1::{Digest, Sha1};

use super::usage::{misuse, parse};

/// The marker that precedes a certificate in JKS and in PKCS #12, and the number of bytes between
/// the marker and the certificate.
const MARKERS: [(&[u8], usize); 2] =
    [(b"\0\x05X.509", 4), (b"\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01", 8)];
/// Text that appears in the name of every session's certificate.
const OF_A_SESSION: &[u8] = b"errand session ";
/// How many earlier sessions' certificates stay, since those sessions may still run.
const MAX_SESSIONS: usize = 200;
const MAX_STORE: u64 = 16 << 20;

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let (certificate, stores) = arguments.split_first().ok_or_else(misuse)?;
    let certificate = hex::decode(parse::<String>(certificate)?).map_err(|_| misuse())?;
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    stores.iter().flat_map(|path| options.open(path)).try_for_each(|it| add(&it, &certificate))
}

fn add(store: &File, own: &[u8]) -> io::Result<()> {
    let mut old = Vec::new();
    store.lock()?;
    store.take(MAX_STORE).read_to_end(&mut old)?;
    let (sessions, others): (Vec<_>, Vec<_>) =
        certificates(&old).partition(|it| memmem::find(it, OF_A_SESSION).is_some());
    if others.is_empty() || sessions.contains(&own) {
        return Ok(());
    }
    let recent = &sessions[sessions.len().saturating_sub(MAX_SESSIONS)..];
    let new = keystore(&[&others, recent, &[own]].concat());
    // The file may be a mount point, so it cannot be replaced.
    store.write_all_at(&new, 0)?;
    store.set_len(new.len() as u64)
}

fn certificates(store: &[u8]) -> impl Iterator<Item = &[u8]> {
    let ends = MARKERS.into_iter().flat_map(|(marker, gap)| {
        memmem::find_iter(store, marker).map(move |at| at + marker.len() + gap)
    });
    ends.filter_map(|at| match store.get(at..)? {
        rest @ [0x30, 0x82, high, low, ..] => {
            rest.get(..4 + usize::from(u16::from_be_bytes([*high, *low])))
        }
        _ => None,
    })
}

/// Builds a JKS file with Java's default password.
fn keystore(certificates: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes
        .extend([0xfeed_feed, 2, certificates.len() as u32].into_iter().flat_map(u32::to_be_bytes));
    for (number, certificate) in certificates.iter().enumerate() {
        let alias = number.to_string();
        // The type of a trusted certificate's entry, its alias, and its time.
        bytes.extend(2u32.to_be_bytes());
        bytes.extend((alias.len() as u16).to_be_bytes().into_iter().chain(alias.bytes()));
        bytes.extend([0; 8]);
        bytes.extend(MARKERS[0].0);
        bytes.extend((certificate.len() as u32).to_be_bytes());
        bytes.extend(*certificate);
    }
    let password = Vec::from_iter("changeit".encode_utf16().flat_map(u16::to_be_bytes));
    // The format puts these words between the password and the content.
    bytes.extend(Sha1::digest([&password[..], b"Mighty Aphrodite", &bytes].concat()));
    bytes
}
