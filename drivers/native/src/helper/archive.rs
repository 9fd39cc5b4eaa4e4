//! `tar pack` writes the working directory to stdout as an archive, and `tar unpack` unpacks the
//! host's archive from stdin into it, with its modes and without its owners.

use std::collections::HashMap;
use std::error::Error;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use errand_contract::plain_cause;
use tar::{Builder, EntryType, Header};

use super::usage::misuse;
use crate::append_link;

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let outcome = match arguments {
        [operation] if operation == "pack" => pack(),
        [operation] if operation == "unpack" => unpack(),
        _ => return Err(misuse()),
    };
    // The host infers the error's kind from the C library's message, so put that at the line's end.
    outcome.map_err(|why| {
        let causes = std::iter::successors(Some(&why as &dyn Error), |it| (*it).source());
        let cause = causes.skip(1).last().map(|cause| format!(": {cause}")).unwrap_or_default();
        io::Error::other(format!("tar: {}{cause}", plain_cause(&why)))
    })
}

fn pack() -> io::Result<()> {
    let mut archive = Builder::new(BufWriter::with_capacity(256 << 10, io::stdout().lock()));
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut pending = vec![PathBuf::from(".")];
    // Maps each file with several hard links to the name under which the archive holds its content.
    let mut first_names = HashMap::new();
    while let Some(path) = pending.pop() {
        let mut add = || {
            let about = path.symlink_metadata()?;
            let kind = about.file_type();
            let mut header = Header::new_gnu();
            header.set_metadata(&about);
            if kind.is_symlink() {
                let text = path.read_link()?;
                return append_link(&mut archive, header, &path, text.as_os_str().as_bytes());
            } else if kind.is_dir() {
                for entry in path.read_dir()? {
                    pending.push(entry?.path());
                }
            } else if kind.is_file() && about.nlink() > 1 {
                let first = first_names.entry((about.dev(), about.ino())).or_insert(path.clone());
                if *first != path {
                    header.set_entry_type(EntryType::Link);
                    header.set_size(0);
                    return append_link(&mut archive, header, &path, first.as_os_str().as_bytes());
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
