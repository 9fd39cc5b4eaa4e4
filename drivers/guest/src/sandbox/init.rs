//! `sandbox-init SETUP`: a sandbox's first process. It starts the entrypoint and the programs that the
//! monitor passes on its stdin, and collects orphans.
#![allow(unsafe_code, reason = "a child changes its user between the fork and the exec")]

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chown, fchown};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use errand_contract::plain_cause;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, WaitOptions};

use super::{Launch, Message};
use crate::init::{is_told_to_stop, signals, start};

/// How many of the entrypoint's last bytes are kept, to explain its end.
const MAX_LAST_WORDS: usize = 1000;

pub(crate) fn run(arguments: &[OsString]) -> io::Result<u8> {
    let _ = rustix::thread::set_name(c"errand-init");
    // This keeps commands from tracing this process or taking its socket.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    if let Err(why) = serve(arguments) {
        Message::Failed(plain_cause(&why)).send(io::stdin(), &[])?;
    }
    Ok(0)
}

fn serve(arguments: &[OsString]) -> io::Result<()> {
    let setup = arguments.first().ok_or(io::ErrorKind::InvalidInput)?.as_encoded_bytes();
    let (entrypoint, directories): (Launch, Vec<String>) = serde_json::from_slice(setup)?;
    let (account, mut signals, monitor) =
        (Account::find(&entrypoint.user)?, signals()?, io::stdin());
    for directory in directories.iter().filter(|it| fs::create_dir(it).is_ok()) {
        chown(directory, Some(account.user), Some(account.groups[0]))?;
    }
    // Keep the write end open here, so that the pipe never reaches EOF.
    let ((mut said, output), mut last_words) = (io::pipe()?, Vec::new());
    let streams =
        [File::open("/dev/null")?.into(), output.try_clone()?.into(), output.try_clone()?.into()];
    let main = (!entrypoint.argv.is_empty()).then(|| launch(&entrypoint, streams)).transpose()?;
    Message::Ready(1, String::new()).send(&monitor, &[])?;
    let mut runs = 0;
    loop {
        let mut ended = None;
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((dead, status))) if Some(dead) == main => ended = Some(status),
                Ok(Some(_)) => {}
                Err(Errno::CHILD) => break Message::Idle(runs).send(&monitor, &[])?,
                _ => break,
            }
        }
        if let Some(status) = ended {
            let waiting = rustix::io::ioctl_fionread(&said)?;
            (&mut said).take(waiting).read_to_end(&mut last_words)?;
            let code = status.exit_status().or(status.terminating_signal().map(|it| 128 + it));
            let words = &last_words[last_words.len().saturating_sub(MAX_LAST_WORDS)..];
            let (code, words) = (code.unwrap_or(1), String::from_utf8_lossy(words));
            let why = format!("the entrypoint has ended with code {code}: {}", words.trim());
            return Err(io::Error::other(why));
        }
        let mut watched = [
            PollFd::new(&signals, PollFlags::IN),
            PollFd::new(&said, PollFlags::IN),
            PollFd::new(&monitor, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let [has_signal, has_output, has_message] = watched.map(|it| !it.revents().is_empty());
        if has_signal && is_told_to_stop(&mut signals)? {
            return Ok(());
        }
        if has_output {
            let mut piece = [0; 4096];
            let length = said.read(&mut piece)?;
            last_words.drain(..last_words.len().saturating_sub(MAX_LAST_WORDS));
            last_words.extend(&piece[..length]);
        }
        if has_message {
            let Some((Message::Run(program), streams)) = Message::receive(&monitor)? else {
                return Ok(());
            };
            runs += 1;
            if let Ok(streams) = <[OwnedFd; 3]>::try_from(streams)
                && let Ok(errors) = streams[2].try_clone()
                && let Err(why) = launch(&program, streams)
            {
                let _ = writeln!(File::from(errors), "{}", plain_cause(&why));
            }
        }
    }
}

fn launch(Launch { user, argv }: &Launch, streams: [OwnedFd; 3]) -> io::Result<Pid> {
    let Account { user, groups, home } = Account::find(user)?;
    let (program, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    if user != 0 {
        // The user must own the streams, or the program could not open /dev/stdout.
        streams.iter().for_each(|stream| _ = fchown(stream, Some(user), None));
    }
    if std::env::var_os("HOME").is_none() {
        command.env("HOME", home);
    }
    let [stdin, stdout, stderr] = streams.map(Stdio::from);
    command.args(arguments).stdin(stdin).stdout(stdout).stderr(stderr);
    // SAFETY: these are plain system calls, on memory that the closure owns.
    unsafe {
        command.pre_exec(move || {
            libc::setsid();
            // `setgroups` fails in a namespace with one user. That user is root, so ignore it for
            // root.
            let has_groups = libc::setgroups(groups.len(), groups.as_ptr()) == 0 || user == 0;
            let is_done = has_groups && libc::setgid(groups[0]) == 0 && libc::setuid(user) == 0;
            if is_done { Ok(()) } else { Err(io::Error::last_os_error()) }
        });
    }
    start(&mut command)
}

/// A user of the image, with its groups and home directory.
struct Account {
    user: u32,
    /// The user's groups, with the primary one first.
    groups: Vec<u32>,
    home: String,
}

impl Account {
    /// Looks up `NAME` or `UID`, with an optional `:GROUP`, as Docker does. A numeric id needs no
    /// entry in `/etc/passwd` or `/etc/group`.
    fn find(name: &str) -> io::Result<Self> {
        let read = |file| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
        let (name, group) = name.split_once(':').map_or((name, None), |it| (it.0, Some(it.1)));
        let name = if name.is_empty() || name == "root" { "0" } else { name };
        let (users, groups) = (read("/etc/passwd"), read("/etc/group"));
        let lacks = |what| io::Error::other(format!("the image has no user or group {what}"));
        let account = find(&users, name);
        let user = account.as_ref().map_or(name, |it| it[2]).parse().map_err(|_| lacks(name))?;
        let field = |index| account.as_ref().and_then(|it| it.get(index).copied());
        let mut ids = vec![match group {
            Some(group) => find(&groups, group).map_or(group, |it| it[2]),
            None => field(3).unwrap_or("0"),
        }];
        if let Some(own) = field(0).filter(|_| group.is_none()) {
            let has_it = |entry: &Vec<&str>| entry[3].split(',').any(|member| member == own);
            ids.extend(entries(&groups).filter(has_it).map(|entry| entry[2]));
        }
        let groups =
            ids.iter().map(|id| id.parse().map_err(|_| lacks(id))).collect::<Result<_, _>>()?;
        Ok(Self { user, groups, home: field(5).unwrap_or("/").into() })
    }
}

fn entries(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| Vec::from_iter(line.split(':'))).filter(|fields| fields.len() >= 4)
}

fn find<'a>(table: &'a str, name_or_id: &str) -> Option<Vec<&'a str>> {
    entries(table).find(|fields| fields[0] == name_or_id || fields[2] == name_or_id)
}
