//! `tar pack` writes the working directory to stdout as an archive, and `tar unpack` unpacks the
//! host's archive from stdin into it, with its modes and without its owners.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use errand_contract::plain_cause;

use super::usage::misuse;

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let outcome = match arguments {
        [operation] if operation == "pack" => pack(),
        [operation] if operation == "unpack" => unpack(),
        _ => return Err(misuse()),
    };
    // The host reads the kind of a failure from the C library's words at the end of the line.
    outcome.map_err(|why| {
        let causes = std::iter::successors(Some(&why as &dyn Error), |it| (*it).source());
        let cause = causes.skip(1).last().map(|cause| format!(": {cause}")).unwrap_or_default();
        io::Error::other(format!("tar: {}{cause}", plain_cause(&why)))
    })
}

fn pack() -> io::Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(256 << 10, io::stdout().lock()));
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut pending = vec![PathBuf::from(".")];
    while let Some(path) = pending.pop() {
        let mut add = || {
            let kind = path.symlink_metadata()?.file_type();
            if kind.is_dir() {
                for entry in path.read_dir()? {
                    pending.push(entry?.path());
                }
            }
            if kind.is_socket() { Ok(()) } else { archive.append_path(&path) }
        };
        add().map_err(|why| io::Error::other(format!("{}: {why}", path.display())))?;
    }
    archive.into_inner()?.flush()
}

fn unpack() -> io::Result<()> {
    let mut archive = tar::Archive::new(io::stdin().lock());
    archive.set_preserve_permissions(true);
    archive.unpack(".")
}
