//! `job ACTION ROOT [NAME [OFFSET]]`: errand's requests about the jobs that outlive it.
//!
//! Each such job has a record, which is a directory in `ROOT`, and a keeper, which is its parent.
//! Each answer is a line of JSON on stdout.
//!
//! | Action | Stdin | Answer |
//! |---|---|---|
//! | `start` | an [`Order`] | the job's pid |
//! | `list` | | a map from each name to its [`Found`], or to null if a later errand made it |
//! | `follow` | | [`Message`]s, from byte `OFFSET` of the log to the job's end |
//! | `write` | bytes for the job | an [`Input`] |
//! | `close`, `kill` | | null, once the input is closed or the tree is dead |

mod keeper;
mod log;
mod messages;
mod record;
mod survey;

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use serde::Serialize;

pub use self::messages::{End, Found, Input, JobInfo, MAX_PIECE, Message, Order};
use self::record::Record;
use super::usage::{misuse, parse};
use crate::supervisor::Tree;
use crate::{scratch, streams};

/// How long a job may leave its input unread before a write gives up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a job that has lost its keeper is checked for its end.
const RECHECK: Duration = Duration::from_millis(200);

pub(super) fn run(arguments: &[OsString]) -> io::Result<()> {
    let words = Vec::from_iter(arguments.iter().map(|word| word.to_str().unwrap_or_default()));
    let open = |root: &str, name| {
        let record = std::env::set_current_dir(Path::new(root).join(name)).ok();
        record.and_then(|()| Record::load())
    };
    let removed = || io::Error::other("the job's record has been removed");
    keeper::ignore_signals(&[libc::SIGPIPE]);
    match words[..] {
        ["list", root] => print_reply(&survey::survey(root.as_ref())?),
        ["start", root, name] => start(root.as_ref(), name),
        ["follow", root, name, offset] => match open(root, name) {
            Some(record) => follow(&record, parse(offset)?),
            None => print_reply(&Message::End(End::default())),
        },
        [action, root, name] => match (action, open(root, name).ok_or_else(removed)?) {
            ("write", _) => print_reply(&write(&read_stdin()?)?),
            ("close", _) => print_reply(&send_to_keeper(record::CLOSE_INPUT)?),
            ("kill", record) => print_reply(&kill(&record)?),
            _ => Err(misuse()),
        },
        _ => Err(misuse()),
    }
}

fn read_stdin() -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).map(|_| bytes)
}

fn print_reply(answer: &impl Serialize) -> io::Result<()> {
    print_reply_with_data(answer, b"")
}

fn print_reply_with_data(answer: &impl Serialize, data: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(&[&serde_json::to_vec(answer)?, &b"\n"[..], data].concat())?;
    stdout.flush()
}

fn start(root: &Path, name: &str) -> io::Result<()> {
    let side = keeper::side_channel();
    let (order, cwd) = (serde_json::from_slice(&read_stdin()?)?, std::env::current_dir()?);
    DirBuilder::new().recursive(true).mode(0o700).create(root)?;
    survey::survey(root)?;
    let directory = root.join(name);
    DirBuilder::new().mode(0o700).create(&directory)?;
    let started =
        std::env::set_current_dir(&directory).and_then(|()| keeper::start(order, &cwd, side));
    print_reply(&started.inspect_err(|_| _ = scratch::remove_tree(&directory))?)
}

fn follow(record: &Record, offset: u64) -> io::Result<()> {
    let send = |offset| {
        log::read(offset, |at, data: &[u8]| {
            print_reply_with_data(&Message::Output(at, data.len()), data)
        })
    };
    let mut offset = offset;
    if let Some(mut keeper) = record::connect()? {
        offset = send(offset)?;
        print_reply(&Message::Current)?;
        // The keeper sends a byte whenever the log has grown, and hangs up after the end.
        while let Ok(1..) = keeper.read(&mut [0; 4096]) {
            offset = send(offset)?;
        }
    }
    send(offset)?;
    let mut end = record.find_end()?;
    if end.is_none() {
        print_reply(&Message::Unkept)?;
        print_reply(&Message::Current)?;
    }
    loop {
        if let Some(end) = end {
            return print_reply(&Message::End(end));
        }
        std::thread::sleep(RECHECK);
        end = record.find_end()?;
    }
}

fn write(data: &[u8]) -> io::Result<Input> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut written = 0;
    let outcome = runtime.block_on(async {
        let fifo =
            File::options().write(true).custom_flags(libc::O_NONBLOCK).open(record::INPUT)?;
        let fifo = streams::End::new(fifo)?;
        while written < data.len() {
            written += tokio::time::timeout(WRITE_TIMEOUT, fifo.write(&data[written..])).await??;
        }
        io::Result::Ok(())
    });
    let Err(why) = outcome else { return Ok(Input::Written) };
    let has_no_reader = Errno::from_io_error(&why) == Some(Errno::NXIO);
    match why.kind() {
        io::ErrorKind::TimedOut => Ok(Input::Full(written)),
        kind if has_no_reader
            || matches!(kind, io::ErrorKind::NotFound | io::ErrorKind::BrokenPipe) =>
        {
            Ok(Input::Closed((written > 0).then_some(written)))
        }
        _ => Err(why),
    }
}

/// Sends an order to the keeper, if there is one, and waits until it has been carried out.
fn send_to_keeper(order: u8) -> io::Result<()> {
    if let Some(mut keeper) = record::connect()? {
        // Ignore errors: the keeper hangs up early only if the job has ended.
        let _ = keeper.write_all(&[order]).and_then(|()| io::copy(&mut keeper, &mut io::sink()));
    }
    Ok(())
}

fn kill(record: &Record) -> io::Result<()> {
    send_to_keeper(record::KILL)?;
    // The keeper is gone, so kill the job directly, but only if its pid has not been reused.
    if record::load_end().is_none() && record.leader_lives() {
        let _ = record::create(record::KILLED, b"");
        Tree::of_orphan(record.pid).end(std::thread::sleep);
    }
    Ok(())
}
