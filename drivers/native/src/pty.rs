//! Pseudo-terminals.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use errand_contract::PtySize;
use rustix::fs::{Mode, OFlags};
use rustix::termios::{self, InputModes, OptionalActions, SpecialCodeIndex, Winsize};

/// A new terminal: the side that errand holds, and the side that a process gets.
pub(crate) fn open(size: PtySize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/ptmx", flags, Mode::empty())?;
    rustix::pty::grantpt(&master)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::fs::open(rustix::pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, size)?;
    Ok((master, slave))
}

pub(crate) fn resize(master: impl AsFd, size: PtySize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(master, size)?)
}

/// The byte that means the end of input on this terminal.
pub(crate) fn eof_key(master: impl AsFd) -> u8 {
    const CTRL_D: u8 = 4;
    let key = termios::tcgetattr(master).map(|modes| modes.special_codes[SpecialCodeIndex::VEOF]);
    key.ok().filter(|key| *key != 0).unwrap_or(CTRL_D)
}
