//! The mailbox as files. The caller shares the directory, and may plant anything in it.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use errand_contract::mailbox::{Letter, MAX_REQUEST};
use rustix::fs::{self as sys, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use super::MAX_PENDING;
use crate::scratch::make_fifo;
use crate::streams::End;

/// The least that a request is charged against `MAX_PENDING`. This bounds their number to 64.
const LEAST_CHARGE: usize = MAX_PENDING / 64;
const MAX_NAME: usize = 64;

/// `rpc/` in a run directory.
pub(crate) struct Directory {
    files: Arc<Files>,
    bell: Arc<End>,
}

/// Every name is looked up from this handle, so swapping the directory redirects nothing.
struct Files(OwnedFd);

impl Directory {
    pub(super) fn create(run_dir: &str) -> io::Result<Self> {
        let path = format!("{run_dir}/rpc");
        sys::mkdir(&path, Mode::RWXU)?;
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let files = Files(sys::open(&path, flags, Mode::empty())?);
        make_fifo(&CString::new(path + "/bell")?)?;
        let bell = End::new(files.open("bell", OFlags::RDWR, FileType::Fifo)?)?;
        Ok(Self { files: Arc::new(files), bell })
    }

    pub(super) async fn serve(self, letters: mpsc::Sender<Letter>) {
        let budget = Arc::new(Semaphore::new(MAX_PENDING));
        let (mut rung, mut calls) = (Vec::new(), JoinSet::new());
        while self.bell.read(&mut rung).await {
            let whole = memchr::memrchr(b'\n', &rung).map_or(0, |end| end + 1);
            for name in rung[..whole].split(|byte| *byte == b'\n').filter_map(as_name) {
                while calls.try_join_next().is_some() {}
                if let Some(call) = self.take(name, &budget, &letters).await {
                    calls.spawn(call);
                }
            }
            rung.drain(..whole);
            rung.truncate(MAX_NAME + 1);
            tokio::task::yield_now().await;
        }
    }

    /// Posts the request of this name, and returns the task that publishes its reply.
    async fn take(
        &self,
        name: &str,
        budget: &Arc<Semaphore>,
        letters: &mpsc::Sender<Letter>,
    ) -> Option<impl Future<Output = ()> + use<>> {
        tokio::task::consume_budget().await;
        let (files, name) = (self.files.clone(), name.to_owned());
        let (request, size) = match files.take_request(&name) {
            Ok(found) => found,
            Err(why) if why.kind() == io::ErrorKind::NotFound => return None,
            Err(_) => {
                files.publish(&name, None, b"");
                return None;
            }
        };
        // Open the FIFO now, since the call itself may remove it.
        let wake = files.open_wake(&name);
        let share = budget.clone().acquire_many_owned(size.max(LEAST_CHARGE) as u32).await.ok()?;
        let mut content = Vec::with_capacity(size);
        let is_read = request.take(size as u64).read_to_end(&mut content).is_ok();
        let (letter, answer) = Letter::new(content.into());
        if is_read {
            let _ = letters.send(letter).await;
        }
        Some(async move {
            files.publish(&name, wake, &answer.await.unwrap_or_default());
            drop(share);
        })
    }
}

fn as_name(line: &[u8]) -> Option<&str> {
    let is_plain = line.iter().all(|byte| byte.is_ascii_digit() || *byte == b'-');
    str::from_utf8(line).ok().filter(|_| is_plain && (1..=MAX_NAME).contains(&line.len()))
}

impl Files {
    fn open(&self, name: &str, access: OFlags, kind: FileType) -> io::Result<File> {
        let check = |about: sys::Stat| {
            (FileType::from_raw_mode(about.st_mode) == kind).then_some(()).ok_or(Errno::INVAL)
        };
        // Check the type first, since opening a device can have side effects.
        check(sys::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW)?)?;
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = sys::openat(&self.0, name, access | flags, Mode::empty())?;
        check(sys::fstat(&file)?)?;
        Ok(file.into())
    }

    fn open_wake(&self, name: &str) -> Option<File> {
        self.open(&format!("{name}.wake"), OFlags::WRONLY, FileType::Fifo).ok()
    }

    fn remove(&self, name: &str) {
        let _ = sys::unlinkat(&self.0, name, AtFlags::empty());
    }

    /// Opens a request's file and unlinks it. Returns the file and its size.
    fn take_request(&self, name: &str) -> io::Result<(File, usize)> {
        let name = format!("{name}.req");
        let opened = self.open(&name, OFlags::RDONLY, FileType::RegularFile);
        if !opened.as_ref().is_err_and(|why| why.kind() == io::ErrorKind::NotFound) {
            self.remove(&name);
        }
        let file = opened?;
        match usize::try_from(file.metadata()?.len()) {
            Ok(size @ ..=MAX_REQUEST) => Ok((file, size)),
            _ => Err(Errno::FBIG.into()),
        }
    }

    fn publish(&self, name: &str, wake: Option<File>, reply: &[u8]) {
        // On a full disk the empty reply may still fit, and the caller is woken in any case.
        let _ = self.place(name, reply).or_else(|_| self.place(name, b""));
        if let Some(mut wake) = wake.or_else(|| self.open_wake(name)) {
            let _ = wake.write(b"!");
        }
    }

    fn place(&self, name: &str, reply: &[u8]) -> io::Result<()> {
        let draft = format!("{name}.tmp");
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let write = || {
            File::from(sys::openat(&self.0, &draft, flags, Mode::RUSR | Mode::WUSR)?)
                .write_all(reply)?;
            Ok(sys::renameat(&self.0, &draft, &self.0, format!("{name}.res"))?)
        };
        write().inspect_err(|_| self.remove(&draft))
    }
}
