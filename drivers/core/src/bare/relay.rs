//! The host's end of a mailbox, through which scripts call the host. On the target, `relay.sh`
//! serves the mailbox's files over a separate channel.

use std::io;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, mpsc};

use super::records::{Item, Records};
use super::script::{Script, write_file};
use super::{Shell, Target};
use crate::mailbox::{Letter, MAX_REQUEST};
use crate::{Error, ErrorKind, Result, Writer, quote};

const SCRIPT: &str = include_str!("relay.sh");

/// The most bytes of requests that await a reply.
const MAX_PENDING: usize = 2 * MAX_REQUEST;

/// The least that a request is charged against `MAX_PENDING`. This bounds their number to 64.
const LEAST_CHARGE: usize = MAX_PENDING / 64;

pub(super) struct Relay {
    up: Records,
    down: Writer,
}

impl Relay {
    pub async fn start(target: &Target, run_dir: &str, script: &Script) -> Result<Self> {
        let (run_dir, own, most) =
            (quote(run_dir), quote(&format!("{}/relay", script.dir)), MAX_REQUEST + 1);
        let nonce = &script.nonce;
        let text = format!("nonce={nonce} run_dir={run_dir} own={own} most={most}\n{SCRIPT}main\n");
        let Shell { stdin, mut stdout, .. } = target.shell(&text, nonce).await?;
        // Clear the error's "may have started" flag, since the caller's own process has not
        // started.
        let unstarted = |why: Error| Error::new(ErrorKind::Unavailable, why.to_string());
        target.answer(&mut stdout).await.map_err(unstarted)?;
        Ok(Self { up: stdout, down: stdin })
    }

    /// Serves until the relay fails or breaks the protocol.
    pub async fn serve(self, letters: mpsc::Sender<Letter>) -> io::Result<()> {
        let Self { mut up, mut down } = self;
        let budget = Arc::new(Semaphore::new(MAX_PENDING));
        let (expect, mut expected) = mpsc::unbounded_channel();
        let requests = async {
            while let Some((caller, request)) = next_request(&mut up).await {
                let charge = request.len().clamp(LEAST_CHARGE, MAX_REQUEST) as u32;
                let share = budget.clone().acquire_many_owned(charge).await;
                let is_refused = request.len() > MAX_REQUEST || !caller.sent_a_file;
                let (letter, answer) = Letter::new(request.into());
                let _ =
                    expect.send(async move { (caller, answer.await.unwrap_or_default(), share) });
                if !is_refused {
                    let _ = letters.send(letter).await;
                }
            }
            Err(io::Error::other("the relay has stopped"))
        };
        let replies = async {
            let mut pending = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(answer) = expected.recv() => pending.push(answer),
                    Some((Caller { name, holder, .. }, reply, _share)) = pending.next() => {
                        let (mut steps, file) = (Vec::new(), format!("\"$own/{name}.res\""));
                        write_file(&mut steps, &file, &reply);
                        // On a full disk the empty reply may still fit.
                        let steps = steps.join(" && ");
                        let line = format!("{steps} || true >{file}; give {name} {holder}\n");
                        down.write_all(line.as_bytes()).await?;
                        down.flush().await?;
                    }
                }
            }
        };
        tokio::select! {
            failed = requests => failed,
            failed = replies => failed,
        }
    }
}

/// What `relay.sh` reports about a request. The strings are checked to be safe in a shell command.
struct Caller {
    name: String,
    sent_a_file: bool,
    /// The pid of the process that holds the caller's FIFO open, or an empty string.
    holder: String,
}

async fn next_request(up: &mut Records) -> Option<(Caller, Vec<u8>)> {
    let mut request = Vec::new();
    loop {
        match up.next().await? {
            Item::Output(bytes) if request.len() <= MAX_REQUEST => {
                request.extend_from_slice(&bytes)
            }
            Item::Output(_) => {}
            Item::Record(record) => {
                let mut words = record.split(' ').map(String::from);
                let (name, kind, holder) =
                    (words.next()?, words.next()?, words.next().unwrap_or_default());
                let is_plain = name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
                    && holder.bytes().all(|byte| byte.is_ascii_digit());
                let caller = Caller { name, sent_a_file: kind == "regular", holder };
                return is_plain.then_some((caller, request));
            }
        }
    }
}
