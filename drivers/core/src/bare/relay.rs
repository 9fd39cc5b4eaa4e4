//! The host's end of a mailbox's relay, which is a Python program on a channel of its own.

use std::io;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::{Semaphore, mpsc};

use super::{Shell, Target, lost};
use crate::mailbox::{Letter, MAX_REQUEST};
use crate::{Error, ErrorKind, Reader, Result, Writer, quote};

const RELAY: &str = include_str!("../contract/mailbox/relay.py");
const MAIN: &str = include_str!("../contract/mailbox/relay_main.py");

/// The most bytes of requests that await a reply.
const MAX_PENDING: usize = 2 * MAX_REQUEST;

/// The least that a request is charged against `MAX_PENDING`. This bounds their number.
const LEAST_CHARGE: u32 = 64 << 10;

pub(super) struct Relay {
    up: Reader,
    down: Writer,
}

impl Relay {
    pub async fn start(target: &Target, run_dir: &str, nonce: &str) -> Result<Self> {
        let python = target.facts.python.as_deref().unwrap_or("python3");
        // The two files run as one program, so the second has nothing to import.
        let source = [RELAY, &MAIN.replace("from relay import Relay\n", "")].concat();
        let (python, source, run_dir) = (quote(python), quote(&source), quote(run_dir));
        let script = format!("exec {python} -I -S -c {source} {run_dir} {nonce}ready\n");
        let ready = async {
            let Shell { stdin, mut stdout, .. } = target.shell(&script, nonce).await?;
            target.answer(&mut stdout).await?;
            Ok(Self { up: stdout.into_rest(), down: stdin })
        };
        let outcome: Result<Self> = ready.await;
        if !outcome.as_ref().is_err_and(Error::may_have_started) {
            return outcome;
        }
        // The channel ended with no answer. Check whether the connection failed, or only Python.
        target.suspect_loss().await;
        if target.lost.is_cancelled() {
            return Err(lost());
        }
        let why =
            format!("{python} did not start on the target: install Python 3.6 or later there");
        Err(Error::new(ErrorKind::Unsupported, why))
    }

    /// Serves until the relay fails or breaks the protocol.
    pub async fn serve(self, letters: mpsc::Sender<Letter>) -> io::Result<()> {
        let (mut up, mut down) = (BufReader::new(self.up), BufWriter::new(self.down));
        let budget = Arc::new(Semaphore::new(MAX_PENDING));
        let (expect, mut expected) = mpsc::unbounded_channel();
        let requests = async {
            loop {
                let (ticket, length) = (up.read_u32().await?, up.read_u32().await?);
                if length as usize > MAX_REQUEST {
                    return Err(io::Error::other("the relay sent an oversized request"));
                }
                let share = budget.clone().acquire_many_owned(length.max(LEAST_CHARGE)).await;
                let mut request = vec![0; length as usize];
                up.read_exact(&mut request).await?;
                let (letter, answer) = Letter::new(request.into());
                let _ =
                    expect.send(async move { (ticket, answer.await.unwrap_or_default(), share) });
                let _ = letters.send(letter).await;
            }
        };
        let replies = async {
            let mut pending = FuturesUnordered::new();
            loop {
                tokio::select! {
                    Some(answer) = expected.recv() => pending.push(answer),
                    Some((ticket, reply, _share)) = pending.next() => {
                        down.write_u32(ticket).await?;
                        down.write_u32(reply.len().try_into().map_err(io::Error::other)?).await?;
                        down.write_all(&reply).await?;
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
