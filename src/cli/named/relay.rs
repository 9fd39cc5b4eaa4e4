//! Connects this process's console to a command that runs in a named session.

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::{Bytes, BytesMut};
use errand::backend::{Progress, Reader, Writer};
use futures::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};

use super::{ConsoleRequest, Invocation};
use crate::cli::args::Command;
use crate::cli::console::{Console, ProcessConsole, Stream, terminal_size, unreadable_input};
use crate::cli::failure::{Failure, Outcome};
use crate::cli::progress::Display;
use crate::serve::named::{Client, Request};
use crate::serve::rpc::{BATCH, Frame, Kind, PIECE, Peer, WINDOW};

pub(super) async fn run(mut client: Client, command: Command, on: Option<String>) -> Outcome {
    let (size, failure_code) = (terminal_size(), command.failure_code());
    let interrupt = ProcessConsole.interruption()?;
    client.request(&Request::Run(Invocation {
        command,
        on,
        screen: ProcessConsole.screen(),
        size: (size.rows, size.cols),
    }))?;
    let (peer, room) = (client.peer.clone(), Arc::new(Semaphore::new(WINDOW)));
    tokio::spawn(async move {
        interrupt.cancelled().await;
        peer.send(Kind::Cancel, 0, &(), Bytes::new());
    });
    // Read frames in a separate task, so that input keeps flowing while output is blocked.
    let (sender, mut frames) = mpsc::unbounded_channel();
    let input_room = room.clone();
    tokio::spawn(async move {
        while let Some(Ok(frame)) = client.frames.next().await {
            match frame.kind {
                Kind::More => input_room.add_permits(BATCH),
                _ => drop(sender.send(frame)),
            }
        }
    });
    let mut relay = Relay {
        peer: client.peer,
        room,
        broken_input: Arc::default(),
        pipe: None,
        raw_mode: None,
        progress: Display::default(),
        pieces: 0,
    };
    let mut written = Ok(());
    while let Some(frame) = frames.recv().await {
        match frame.kind {
            Kind::Reply => {
                written?;
                if let Some(why) = relay.broken_input.get() {
                    return Err(unreadable_input(why).with_code(failure_code));
                }
                let outcome: Result<u8, Failure> =
                    serde_json::from_slice(&frame.json).map_err(Failure::new)?;
                return outcome.map(Into::into);
            }
            Kind::Failure => return Err(Failure::new(frame.message()).with_code(failure_code)),
            _ if written.is_err() => {}
            _ => {
                written = relay
                    .take(frame)
                    .await
                    .inspect_err(|_| relay.peer.send(Kind::Cancel, 0, &(), Bytes::new()))
            }
        }
    }
    let why = format!(
        "the session {} ended while the command ran, which may have taken effect",
        client.about.name
    );
    Err(Failure::new(why).with_code(failure_code))
}

struct Relay {
    peer: Arc<Peer>,
    room: Arc<Semaphore>,
    broken_input: Arc<OnceLock<io::Error>>,
    /// stdout, once the server has asked for it with `UsePipes`.
    pipe: Option<Writer>,
    raw_mode: Option<Box<dyn Send>>,
    progress: Display,
    pieces: usize,
}

impl Relay {
    async fn take(&mut self, frame: Frame) -> io::Result<()> {
        match (frame.kind, &mut self.pipe) {
            (Kind::Event, _) => return self.obey(serde_json::from_slice(&frame.json)?),
            (Kind::Data, Some(pipe)) => {
                pipe.write_all(&frame.data).await.and(pipe.flush().await)?
            }
            (Kind::Data, None) => ProcessConsole.write_chunk(Stream::Out, frame.data).await?,
            _ => ProcessConsole.write_chunk(Stream::Errors, frame.data).await?,
        }
        self.pieces += 1;
        if self.pieces.is_multiple_of(BATCH) {
            self.peer.send(Kind::More, 0, &(), Bytes::new());
        }
        Ok(())
    }

    fn obey(&mut self, request: ConsoleRequest) -> io::Result<()> {
        let peer = self.peer.clone();
        match request {
            ConsoleRequest::ReadInput => self.feed(ProcessConsole.input()),
            ConsoleRequest::UsePipes => {
                let (input, output) = ProcessConsole.pipes();
                self.pipe = Some(output);
                self.feed(input);
            }
            ConsoleRequest::RawMode(is_on) => {
                self.raw_mode = is_on.then(|| ProcessConsole.raw_mode())
            }
            ConsoleRequest::FollowSize => {
                let send_size = move |size: errand::backend::PtySize| {
                    peer.send(Kind::Event, 0, &(size.rows, size.cols), Bytes::new());
                    std::future::ready(())
                };
                tokio::spawn(ProcessConsole.sizes()?.for_each(send_size));
            }
            ConsoleRequest::Progress(task, done, total) => {
                self.progress.show(Progress::new(task, done, total))
            }
        }
        Ok(())
    }

    /// Sends `input` to the server, with an empty piece for EOF. If reading fails, the command is
    /// cancelled instead.
    fn feed(&self, mut input: Reader) {
        let (peer, room, broken) =
            (self.peer.clone(), self.room.clone(), self.broken_input.clone());
        tokio::spawn(async move {
            let mut buffer = BytesMut::new();
            while let Ok(turn) = room.acquire().await {
                turn.forget();
                buffer.reserve(PIECE / 4);
                if let Err(why) = (&mut input).take(PIECE as u64).read_buf(&mut buffer).await {
                    broken.get_or_init(|| why);
                    return peer.send(Kind::Cancel, 0, &(), Bytes::new());
                }
                let is_the_end = buffer.is_empty();
                peer.send(Kind::Data, 0, &(), buffer.split().freeze());
                if is_the_end {
                    return;
                }
            }
        });
    }
}
