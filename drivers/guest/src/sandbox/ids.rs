//! Enters a new user namespace, as its root.
#![allow(unsafe_code, reason = "only a process outside the namespace can give it several users")]

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use errand_contract::plain_cause;
use rustix::process::{Pid, WaitOptions};

use super::Ids;

/// Returns the child's id, or `None` in the child. The process must have one thread.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, the child may do all that its parent could.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

pub(super) fn unshare(namespaces: libc::c_int) -> io::Result<()> {
    // SAFETY: no caller passes `CLONE_FILES`, so the table of descriptors stays shared.
    if unsafe { libc::unshare(namespaces) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(super) fn enter(ids: &Ids) -> io::Result<()> {
    let own = std::process::id();
    let forbidden = |why: io::Error| {
        io::Error::other(format!("cannot make a user namespace: {}", plain_cause(&why)))
    };
    if !ids.are_several() {
        unshare(libc::CLONE_NEWUSER).map_err(forbidden)?;
        let mapped = fs::write("/proc/self/setgroups", "deny").and_then(|()| map(own, ids));
        return mapped.map_err(forbidden);
    }
    let (mut near, mut far) = UnixStream::pair()?;
    let Some(child) = fork()? else {
        drop(near);
        if let Err(why) = far.read_exact(&mut [0]).and_then(|()| map(own, ids)) {
            let _ = far.write_all(plain_cause(&why).as_bytes());
        }
        std::process::exit(0)
    };
    drop(far);
    unshare(libc::CLONE_NEWUSER).map_err(forbidden)?;
    near.write_all(&[0])?;
    let complaint = io::read_to_string(near)?;
    rustix::process::waitpid(Some(child), WaitOptions::empty())?;
    if complaint.is_empty() { Ok(()) } else { Err(forbidden(io::Error::other(complaint))) }
}

fn map(pid: u32, ids: &Ids) -> io::Result<()> {
    let Some(programs) = &ids.programs else {
        for (file, ranges) in ["uid_map", "gid_map"].iter().zip(&ids.maps) {
            let lines =
                ranges.iter().map(|[inside, outside, n]| format!("{inside} {outside} {n}\n"));
            fs::write(format!("/proc/{pid}/{file}"), String::from_iter(lines))?;
        }
        return Ok(());
    };
    let start = |(program, ranges): (_, &Vec<[u32; 3]>)| {
        let mut command = Command::new(program);
        command.arg(pid.to_string()).args(ranges.iter().flatten().map(u32::to_string));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
    };
    for child in Vec::from_iter(programs.iter().zip(&ids.maps).map(start)) {
        let output = child?.wait_with_output()?;
        if !output.status.success() {
            return Err(io::Error::other(
                String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            ));
        }
    }
    Ok(())
}
