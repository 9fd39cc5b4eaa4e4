//! Where a named session is: a socket and a lock, in a directory that only its user can enter.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use errand::{Error, ErrorKind};
use tokio::net::UnixListener;

use crate::serve::sockets::{VARIABLE, directory};

const MAX_NAME: usize = 40;
/// The longest path of a socket on macOS. Linux takes four more bytes.
const MAX_PATH: usize = 103;

pub struct Address {
    pub name: String,
    pub(super) socket: PathBuf,
}

/// The lock on a session's name. Its holder may start the server, which then keeps it until it
/// exits.
pub struct Lock(pub File);

impl Address {
    pub fn of(name: &str) -> Result<Self, Error> {
        let refuse = |why: String| Err(Error::new(ErrorKind::Config, why));
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !is_plain || name.len() > MAX_NAME {
            return refuse(format!(
                "name a session with up to {MAX_NAME} letters, digits, '.', '_' and '-', and start with a letter or a digit"
            ));
        }
        let socket = directory()?.join(format!("{name}.sock"));
        if socket.as_os_str().len() > MAX_PATH {
            return refuse(format!(
                "{} is too long for a socket: shorten {VARIABLE}",
                socket.display()
            ));
        }
        Ok(Self { name: name.into(), socket })
    }

    /// The addresses of all sessions, sorted by name. Some may be stale.
    pub fn all() -> Result<Vec<Self>, Error> {
        let dir = directory()?;
        let entries = fs::read_dir(&dir).map_err(|why| Error::io(dir.display(), &why))?;
        let address = |entry: fs::DirEntry| {
            Some(Self {
                name: entry.file_name().to_str()?.strip_suffix(".sock")?.into(),
                socket: entry.path(),
            })
        };
        let mut all = Vec::from_iter(entries.flatten().filter_map(address));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    fn lock_file(&self) -> PathBuf {
        self.socket.with_extension("lock")
    }

    /// Takes the lock. Returns `None` while a server is starting, running or closing.
    pub fn lock(&self) -> Result<Option<Lock>, Error> {
        let path = self.lock_file();
        let attempt = || {
            let file = File::options().create(true).append(true).mode(0o600).open(&path)?;
            match file.try_lock() {
                // Its last holder may have removed this file.
                Ok(()) => Ok(is_at(&file, &path).then_some(Lock(file))),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(why)) => Err(why),
            }
        };
        attempt().map_err(|why: io::Error| Error::io(path.display(), &why))
    }

    pub fn listen(&self, _: &Lock) -> Result<UnixListener, Error> {
        // We hold the lock, so any existing socket is stale.
        let _ = fs::remove_file(&self.socket);
        UnixListener::bind(&self.socket).map_err(|why| Error::io(self.socket.display(), &why))
    }

    /// Listens again if the socket or the lock file has been deleted, for example by a periodic
    /// cleanup of `/tmp`. It fails if another server has taken the name since.
    pub fn listen_again(&self, lock: &mut Lock) -> Result<Option<UnixListener>, Error> {
        if !is_at(&lock.0, &self.lock_file()) {
            directory()?;
            let taken = || Error::new(ErrorKind::AlreadyExists, "another session has the name");
            *lock = self.lock()?.ok_or_else(taken)?;
        } else if self.socket.exists() {
            return Ok(None);
        }
        self.listen(lock).map(Some)
    }

    /// Removes the socket and the lock, unless they have since become another server's.
    pub fn clear(&self, lock: Lock) {
        if is_at(&lock.0, &self.lock_file()) {
            drop([&self.socket, &self.lock_file()].map(fs::remove_file));
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    file.metadata().is_ok_and(|own| path.metadata().is_ok_and(|there| own.ino() == there.ino()))
}
