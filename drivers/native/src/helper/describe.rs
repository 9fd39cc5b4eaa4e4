//! `describe PATH DEPTH`: prints a line of JSON for each entry down to that depth, or with 0 for the
//! path itself.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use errand_contract::{FileInfo, Stat};

use super::usage::{misuse, parse};

const MAX_ENTRIES: usize = 100_000;

/// The names in `/etc/passwd` or `/etc/group`, by id.
struct Names(HashMap<u32, String>);

impl Names {
    fn read(file: &str) -> Self {
        let text = fs::read_to_string(file).unwrap_or_default();
        let entries = text.lines().rev().filter_map(|line| {
            let mut fields = line.split(':');
            let name = fields.next()?.to_owned();
            Some((fields.nth(1)?.parse().ok()?, name))
        });
        Self(entries.collect())
    }

    fn of(&self, id: u32) -> String {
        self.0.get(&id).cloned().unwrap_or_else(|| id.to_string())
    }
}

struct Listing<W> {
    users: Names,
    groups: Names,
    output: W,
    count: usize,
}

impl<W: Write> Listing<W> {
    /// Prints one entry. Returns whether it is a directory; a link to one does not count.
    fn print(&mut self, path: &Path) -> io::Result<bool> {
        let own = fs::symlink_metadata(path)?;
        let link = own.is_symlink().then(|| fs::read_link(path)).transpose()?;
        let is_a_directory = own.is_dir();
        let about = link.as_ref().and_then(|_| fs::metadata(path).ok()).unwrap_or(own);
        let mut stat = Stat::new(about.mode(), about.size(), about.mtime());
        stat.owner = Some((about.uid(), about.gid()));
        let info = FileInfo {
            path: path.to_string_lossy().into(),
            stat,
            modified: about.modified()?.max(SystemTime::UNIX_EPOCH),
            user: self.users.of(about.uid()),
            group: self.groups.of(about.gid()),
            link_target: link.map(|it| it.to_string_lossy().into()),
        };
        serde_json::to_writer(&mut self.output, &info)?;
        writeln!(self.output).map(|()| is_a_directory)
    }

    fn walk(&mut self, directory: &Path, depth: u32) -> io::Result<()> {
        let entries = fs::read_dir(directory)?.take(MAX_ENTRIES + 1);
        let mut paths = entries.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>()?;
        self.count += paths.len();
        if self.count > MAX_ENTRIES {
            let why = format!("there are over {MAX_ENTRIES} entries: list a smaller part");
            return Err(io::Error::other(why));
        }
        paths.sort();
        for path in paths {
            let listed = self.print(&path).and_then(|is_a_directory| match is_a_directory {
                true if depth > 1 => self.walk(&path, depth - 1),
                _ => Ok(()),
            });
            match listed {
                // It has just been removed.
                Err(why) if why.kind() == io::ErrorKind::NotFound => {}
                listed => listed?,
            }
        }
        Ok(())
    }
}

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let [path, depth] = arguments else { return Err(misuse()) };
    let (users, groups) = (Names::read("/etc/passwd"), Names::read("/etc/group"));
    let mut listing = Listing { users, groups, output: BufWriter::new(io::stdout()), count: 0 };
    match parse(depth)? {
        0 => drop(listing.print(path.as_ref())?),
        depth => listing.walk(path.as_ref(), depth)?,
    }
    listing.output.flush()
}
