//! Applies one step of a restore, without following symbolic links.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use errand_contract::disk::{Action, DRAFT, Data, MOVED_ON, Stamp, Step};
use rustix::fs::{self as sys, AtFlags, CWD, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use super::{DIRECTORY, ITSELF, PLAINLY, stamp_of};

const NEW: OFlags = OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::EXCL).union(OFlags::CLOEXEC);

/// The open directory of the previous step, if that step created a file. It is kept because the
/// next file is usually in the same directory.
pub(super) type LastDir<'a> = Option<(&'a [u8], OwnedFd, Stat)>;

pub(super) fn take<'a>(
    root: &[u8],
    step: &'a Step,
    mut content: Data,
    last: &mut LastDir<'a>,
) -> io::Result<()> {
    let mode = Mode::from_raw_mode(step.mode as sys::RawMode);
    if step.path.is_empty() && step.action == Action::MakeDir {
        return fs::create_dir_all(OsStr::from_bytes(root));
    } else if step.path.is_empty() {
        return set_mode(CWD, root, mode, step.modified);
    }
    let mut parts = step.path.split(|byte| *byte == b'/');
    let name = parts.next_back().unwrap_or_default();
    let enter = |dir: OwnedFd, part| sys::openat(dir, part, DIRECTORY, Mode::empty());
    let parent = &step.path[..step.path.len() - name.len()];
    let (mut dir, owner) = match last.take().filter(|it| it.0 == parent) {
        Some((_, dir, owner)) => (dir, Some(owner)),
        None => (parts.try_fold(sys::open(root, DIRECTORY, Mode::empty())?, enter)?, None),
    };
    let keeps_the_file = matches!(step.action, Action::Write | Action::SetMode);
    if keeps_the_file && super::stage::staged_copy_path(dir.as_fd(), name).is_some() {
        dir = enter(dir, super::STAGE.as_bytes())?;
    }
    match step.action {
        Action::Remove => {
            check(&dir, name, step.expected)?;
            return Ok(sys::unlinkat(&dir, name, AtFlags::empty())?);
        }
        Action::RemoveDir => return Ok(sys::unlinkat(&dir, name, AtFlags::REMOVEDIR)?),
        Action::SetMode => return set_mode(dir.as_fd(), name, mode, step.modified),
        Action::Write => return write(&dir, name, mode, step.expected, content),
        Action::Create => {
            let mut file = File::from(sys::openat(&dir, name, NEW, mode)?);
            content.copy_to(&mut file, u64::MAX)?;
            // This runs for each file of a project, so skip system calls that would change nothing.
            let (owner, own) = (owner.map_or_else(|| sys::fstat(&dir), Ok)?, sys::fstat(&file)?);
            if (owner.st_uid, owner.st_gid) != (own.st_uid, own.st_gid) {
                give(&dir, name, &owner);
            }
            if Mode::from_raw_mode(own.st_mode) != mode || step.mode > 0o777 {
                sys::fchmod(&file, mode)?;
            }
            *last = Some((parent, dir, owner));
            return set_time(&file, step.modified);
        }
        Action::MakeDir => sys::mkdirat(&dir, name, mode)?,
        Action::Link => {
            let mut target = Vec::new();
            content.read_to_end(&mut target)?;
            sys::symlinkat(target, &dir, name)?;
        }
    }
    give(&dir, name, &sys::fstat(&dir)?);
    Ok(())
}

/// Checks that `name` still matches `expected`, where `None` means that it must not exist. Returns
/// its metadata, or its directory's if it does not exist.
fn check(dir: &OwnedFd, name: &[u8], expected: Option<Stamp>) -> io::Result<Stat> {
    match (sys::statat(dir, name, ITSELF), expected) {
        (Ok(about), Some(it)) if Stamp { changed: it.changed, ..stamp_of(&about) } == it => {
            Ok(about)
        }
        (Err(Errno::NOENT), None) => Ok(sys::fstat(dir)?),
        (Ok(_) | Err(Errno::NOENT), _) => Err(io::Error::other(MOVED_ON)),
        (Err(why), _) => Err(why.into()),
    }
}

fn write(
    dir: &OwnedFd,
    name: &[u8],
    mode: Mode,
    expected: Option<Stamp>,
    mut content: Data,
) -> io::Result<()> {
    let mut draft = File::from(sys::openat(dir, DRAFT, NEW, Mode::RUSR | Mode::WUSR)?);
    let written = content.copy_to(&mut draft, u64::MAX).and_then(|_| {
        give(dir, DRAFT, &check(dir, name, expected)?);
        sys::fchmod(&draft, mode)?;
        Ok(sys::renameat(dir, DRAFT, dir, name)?)
    });
    if written.is_err() {
        let _ = sys::unlinkat(dir, DRAFT, AtFlags::empty());
    }
    written
}

fn give(dir: &OwnedFd, name: &[u8], owner: &Stat) {
    if rustix::process::geteuid().is_root() {
        let (user, group) = (Uid::from_raw(owner.st_uid), Gid::from_raw(owner.st_gid));
        let _ = sys::chownat(dir, name, Some(user), Some(group), ITSELF);
    }
}

fn set_mode(dir: BorrowedFd, name: &[u8], mode: Mode, modified: Option<i64>) -> io::Result<()> {
    match sys::openat(dir, name, PLAINLY, Mode::empty()) {
        // This is not a link, which would have given another error. So `chmodat` follows none.
        Err(Errno::ACCESS) => Ok(sys::chmodat(dir, name, mode, AtFlags::empty())?),
        opened => {
            let file = File::from(opened?);
            sys::fchmod(&file, mode)?;
            set_time(&file, modified)
        }
    }
}

fn set_time(file: &File, modified: Option<i64>) -> io::Result<()> {
    let since_1970 = modified.map(|it| Duration::from_nanos(it.max(0).unsigned_abs()));
    since_1970.map_or(Ok(()), |it| file.set_modified(SystemTime::UNIX_EPOCH + it))
}
