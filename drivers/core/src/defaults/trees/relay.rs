//! Turns one target's archive, which may be hostile, into an archive for another's `trees.sh`.
//!
//! An entry is accepted only if its directory came before it. Symlinks are written last, deepest
//! first. So nothing is created through a symlink, whichever `tar` unpacks the archive and however
//! its filesystem compares names.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use tar::{Entry, EntryType};

use super::entries::{self, MAX_NAMES};
use super::pack::{Packer, failure};
use super::{MODE, Meter};
use crate::{Error, ErrorKind, Result};
use errand_native::Commit;

/// A filter that gets the relative path of each entry of a tree, and returns whether to copy it.
pub type Sieve = Box<dyn FnMut(&Path) -> Result<bool> + Send>;

struct Symlink {
    name: PathBuf,
    text: Vec<u8>,
    modified: u64,
}

struct Relay<'a, W: Write> {
    packer: Packer<'a, W>,
    dirs: HashSet<PathBuf>,
    left_out: HashSet<PathBuf>,
    symlinks: Vec<Symlink>,
    /// The memory that `dirs`, `left_out` and `symlinks` take, in bytes.
    held: usize,
}

/// Copies the archive from `input` to `output`. `shown` is the source's path, for error messages.
/// It fails with `Lost` if the target stops reading `output`.
pub(super) fn relay(
    input: impl Read,
    output: impl Write,
    shown: &Path,
    stage: &str,
    mut sieve: Sieve,
    (meter, commit): (&mut Meter, &Commit),
) -> Result<()> {
    let mut relay = Relay {
        packer: Packer::new(output, meter),
        dirs: HashSet::new(),
        left_out: HashSet::new(),
        symlinks: Vec::new(),
        held: 0,
    };
    entries::each(input, |entry| {
        let admit =
            |given: &[u8]| entries::admit(given, stage.as_ref(), |dir| relay.dirs.contains(dir));
        let (name, source) = entries::names(entry, admit)?;
        let is_wanted =
            !name.ancestors().chain(source.as_deref()).any(|it| relay.left_out.contains(it))
                && sieve(&name)?;
        relay.add(entry, &name, source, is_wanted).map_err(|why| failure(&shown.join(&name), &why))
    })?;
    relay.finish(commit).map_err(|why| failure(shown, &why))
}

impl<W: Write> Relay<'_, W> {
    fn add(
        &mut self,
        entry: &mut Entry<'_, impl Read>,
        name: &Path,
        source: Option<PathBuf>,
        is_wanted: bool,
    ) -> io::Result<()> {
        let (header, kind) = (entry.header(), entry.header().entry_type());
        let (mode, modified) = (header.mode()? & MODE, header.mtime().unwrap_or(0));
        if kind == EntryType::Directory {
            self.hold(name.as_os_str().len())?;
            self.dirs.insert(name.into());
        } else if name.as_os_str().is_empty() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        if !is_wanted {
            self.hold(name.as_os_str().len())?;
            self.left_out.insert(name.into());
            return io::copy(entry, &mut io::sink()).map(drop);
        }
        // A hard link to a symlink becomes a symlink itself, since its source is not written until
        // the end.
        let twin =
            source.as_ref().and_then(|it| self.symlinks.iter().find(|link| link.name == *it));
        let text = match twin {
            Some(twin) => Some(twin.text.clone()),
            None => entry.link_name_bytes().filter(|_| kind == EntryType::Symlink).map(Into::into),
        };
        match (kind, text, source) {
            (EntryType::Directory, ..) => self.packer.directory(name, mode, modified),
            (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, ..) => {
                self.packer.file(name, mode, modified, entry.size(), entry)
            }
            (_, Some(text), _) => {
                self.hold(name.as_os_str().len() + text.len())?;
                self.symlinks.push(Symlink { name: name.into(), text, modified });
                Ok(())
            }
            (_, _, Some(source)) => self.packer.hard_link(name, mode, modified, &source),
            _ => {
                self.packer.meter.copied.skipped += 1;
                Ok(())
            }
        }
    }

    fn hold(&mut self, bytes: usize) -> io::Result<()> {
        self.held += bytes + size_of::<Symlink>();
        if self.held > MAX_NAMES {
            return Err(io::Error::other("too many directories and links: copy the tree in parts"));
        }
        Ok(())
    }

    fn finish(mut self, commit: &Commit) -> io::Result<()> {
        self.symlinks.sort_by_key(|link| Reverse(link.name.components().count()));
        for Symlink { name, text, modified } in &self.symlinks {
            if self.dirs.contains(name) {
                let why = format!("the target sent {name:?} twice: nothing was copied");
                return Err(io::Error::other(Error::new(ErrorKind::Invalid, why)));
            }
            self.packer.symlink(name, *modified, text)?;
        }
        self.packer.finish(commit)
    }
}

#[cfg(test)]
mod tests;
