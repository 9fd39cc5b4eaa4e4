//! `watch DIRECTORY RECURSIVE`: prints an empty line once it watches, and then a line of JSON for each
//! change, until it is killed or the directory is gone.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use errand_contract::{FileChange, FileEvent};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::usage::{misuse, parse};

struct Watch<'a> {
    inotify: &'a OwnedFd,
    top: &'a Path,
    is_recursive: bool,
    /// The path of each watched directory, relative to `top`.
    directories: HashMap<i32, PathBuf>,
    /// The paths that are known to exist.
    known: HashSet<PathBuf>,
    /// The inotify cookie of the last rename of a draft. It pairs `MOVED_FROM` with `MOVED_TO`.
    draft_cookie: Option<u32>,
    is_ready: bool,
}

impl Watch<'_> {
    fn add(&mut self, directory: &Path) -> io::Result<()> {
        let flags = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ATTRIB
            | WatchFlags::ONLYDIR;
        let path = self.top.join(directory);
        let id = inotify::add_watch(self.inotify, &path, flags).map_err(|why| match why {
            Errno::NOSPC => io::Error::other("no watch is left: raise fs.inotify.max_user_watches"),
            why => why.into(),
        })?;
        self.directories.insert(id, directory.into());
        // Entries of a new directory may have been created before its watch, and caused no event.
        for entry in fs::read_dir(path)?.flatten() {
            let is_a_directory = entry.file_type().is_ok_and(|it| it.is_dir());
            self.on_created(directory.join(entry.file_name()), is_a_directory)?;
        }
        Ok(())
    }

    fn on_created(&mut self, path: PathBuf, is_a_directory: bool) -> io::Result<()> {
        if path.file_name().is_some_and(is_a_draft) || !self.known.insert(path.clone()) {
            return Ok(());
        }
        self.print(&path, FileChange::Create)?;
        match (is_a_directory && self.is_recursive).then(|| self.add(&path)) {
            // Ignore errors from the OS: the directory is gone or unreadable. Report only errand's
            // own error, that no watch is left.
            Some(Err(why)) if why.raw_os_error().is_none() => Err(why),
            _ => Ok(()),
        }
    }

    fn on_removed(
        &mut self,
        path: &Path,
        change: FileChange,
        is_a_directory: bool,
    ) -> io::Result<()> {
        self.known.remove(path);
        if is_a_directory && change == FileChange::Rename {
            self.known.retain(|it| !it.starts_with(path));
            for (id, _) in self.directories.extract_if(|_, it| it.starts_with(path)) {
                let _ = inotify::remove_watch(self.inotify, id);
            }
        }
        self.print(path, change)
    }

    fn print(&self, path: &Path, change: FileChange) -> io::Result<()> {
        if !self.is_ready {
            return Ok(());
        }
        let event = FileEvent { name: path.to_string_lossy().into(), change };
        writeln!(io::stdout(), "{}", serde_json::to_string(&event)?)
    }

    fn take(&mut self, event: &inotify::Event<'_>) -> io::Result<()> {
        let has = |flag| event.events().contains(flag);
        if has(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("the changes came too fast, and some are lost"));
        } else if has(ReadFlags::IGNORED) {
            let is_the_top = self.directories.remove(&event.wd()).is_some_and(|it| it == *"");
            return if is_the_top { Err(Errno::NOENT.into()) } else { Ok(()) };
        }
        let name = event.file_name().map(|it| OsStr::from_bytes(it.to_bytes()));
        let Some((directory, name)) = self.directories.get(&event.wd()).zip(name) else {
            return Ok(());
        };
        let (path, is_a_directory) = (directory.join(name), has(ReadFlags::ISDIR));
        if is_a_draft(name) {
            if has(ReadFlags::MOVED_FROM) {
                self.draft_cookie = Some(event.cookie());
            }
            Ok(())
        } else if has(ReadFlags::MOVED_TO) && self.draft_cookie == Some(event.cookie()) {
            self.on_created(path.clone(), false).and_then(|()| self.print(&path, FileChange::Write))
        } else if has(ReadFlags::MOVED_TO) {
            self.known.remove(&path);
            self.on_created(path, is_a_directory)
        } else if has(ReadFlags::CREATE) {
            self.on_created(path, is_a_directory)
        } else if has(ReadFlags::MOVED_FROM) {
            self.on_removed(&path, FileChange::Rename, is_a_directory)
        } else if has(ReadFlags::DELETE) {
            self.on_removed(&path, FileChange::Remove, is_a_directory)
        } else if has(ReadFlags::MODIFY) {
            self.print(&path, FileChange::Write)
        } else {
            self.print(&path, FileChange::Attributes)
        }
    }
}

/// errand writes a file under such a name, and then renames it. That is reported as a write.
fn is_a_draft(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".errand-") && name.as_bytes().ends_with(b".tmp")
}

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let [top, is_recursive] = arguments else { return Err(misuse()) };
    let inotify = inotify::init(CreateFlags::CLOEXEC).map_err(|why| match why {
        Errno::MFILE => io::Error::other("no watch is left: raise fs.inotify.max_user_instances"),
        why => why.into(),
    })?;
    let mut watch = Watch {
        inotify: &inotify,
        top: top.as_ref(),
        is_recursive: parse(is_recursive)?,
        directories: HashMap::new(),
        known: HashSet::new(),
        draft_cookie: None,
        is_ready: false,
    };
    watch.add("".as_ref())?;
    watch.is_ready = true;
    writeln!(io::stdout())?;
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut events = inotify::Reader::new(&inotify, &mut buffer);
    loop {
        match events.next() {
            Err(Errno::INTR) => {}
            event => watch.take(&event?)?,
        }
    }
}
