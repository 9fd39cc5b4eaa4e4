//! The directory of the sockets at which sessions are reached, and who may use them.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use errand::{Error, ErrorKind};
use tokio::net::UnixStream;

pub const VARIABLE: &str = "ERRAND_SESSIONS_DIR";

/// The directory of the sockets, which is created if need be. Its default path depends on no
/// config, and on no variable that an MCP client would strip. It is not in the home directory,
/// which several hosts may share.
pub fn directory() -> Result<PathBuf, Error> {
    let user = rustix::process::geteuid().as_raw();
    let named = std::env::var_os(VARIABLE).filter(|dir| !dir.is_empty());
    let dir = named.map_or_else(|| format!("/tmp/errand.{user}").into(), PathBuf::from);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
    let about = dir.symlink_metadata().or_else(|why| made.and(Err(why)));
    let about = about.map_err(|why| Error::io(dir.display(), &why))?;
    if !about.is_dir() || about.uid() != user || about.mode() & 0o077 != 0 {
        let why = format!(
            "{} must be a directory of your own with the mode 700: mend that, or name another in {VARIABLE}",
            dir.display()
        );
        return Err(Error::new(ErrorKind::Config, why));
    }
    Ok(dir)
}

/// The pid of the peer, if it has the same user and the same mount and PID namespaces. A sandbox
/// therefore gains nothing if the directory is mounted in it.
pub fn trusted_peer(socket: &UnixStream) -> Option<i32> {
    let peer =
        socket.peer_cred().ok().filter(|it| it.uid() == rustix::process::geteuid().as_raw())?;
    let pid = peer.pid().filter(|pid| *pid > 0)?;
    let namespaces = |process: &str| {
        ["mnt", "pid"].map(|it| fs::read_link(format!("/proc/{process}/ns/{it}")).ok())
    };
    (namespaces(&pid.to_string()) == namespaces("self")).then_some(pid)
}
