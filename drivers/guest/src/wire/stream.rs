//! One conversation between the host and the guest: its lanes, with their flow control, and its result.

use std::sync::Arc;
use std::task::Waker;

use bytes::{Buf, BytesMut};
use errand_contract::{Error, ErrorKind, ExecRequest, Exit, Outcome, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::frame::{Frame, Kind, Lane, Violation};
use super::messages::{decode, encode};
use super::outbox::Outbox;

/// One process, operation or connection, as either side holds it.
pub struct Stream {
    pub(super) id: u32,
    pub(super) window: usize,
    pub(super) outbox: Arc<Outbox>,
    pub(super) state: Mutex<State>,
    /// Notified when the pid, the outcome or the result arrives.
    progressed: Notify,
}

#[derive(Default)]
pub(super) struct State {
    pub incoming: [Incoming; Lane::ALL.len()],
    pub outgoing: [Outgoing; Lane::ALL.len()],
    pid: Option<u32>,
    outcome: Option<Outcome>,
    pub result: Option<Result<()>>,
}

#[derive(Default)]
pub(super) struct Incoming {
    pub unread: BytesMut,
    /// Bytes received for which no credit has been returned yet.
    pub debt: usize,
    pub ended: bool,
    pub unwanted: bool,
    pub reader: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// Bytes sent for which the other side has returned no credit yet.
    pub debt: usize,
    pub unwanted: bool,
    pub writer: Option<Waker>,
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

impl Stream {
    /// A stream whose lanes each have a flow-control window of `window` bytes.
    pub fn new(id: u32, window: usize, outbox: Arc<Outbox>) -> Self {
        Self { id, window, outbox, state: Mutex::default(), progressed: Notify::new() }
    }

    /// Its id on the connection.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Sends a frame, unless the stream has ended.
    pub fn send(&self, kind: Kind, lane: Lane, payload: &[u8]) {
        if let State { result: None, .. } = &*self.state.lock() {
            self.outbox.send(self.id, kind, lane, payload);
        }
    }

    /// Handles a frame from the other side. Each kind is limited in size or count, which bounds memory.
    pub fn accept(&self, frame: &Frame) -> Result<(), Violation> {
        let mut payload = &frame.payload[..];
        match frame.kind {
            Kind::Done => self.finish(Ok(())),
            Kind::Fail => self.finish(Err(decode(payload).unwrap_or_else(|garbled| garbled))),
            Kind::Started | Kind::Exited => {
                let mut state = self.state.lock();
                match (frame.kind, state.pid, &state.outcome) {
                    (Kind::Started, None, _) => state.pid = Some(payload.get_u32()),
                    (Kind::Exited, Some(_), None) => {
                        let ending = if payload[0] == 0 { Exit::Code } else { Exit::Signal };
                        let side = state.incoming[Lane::Side as usize].unread.split().freeze();
                        let outcome = state.outcome.insert(Outcome::new(ending(payload[1].into())));
                        (outcome.timed_out, outcome.side) = (payload[2] != 0, side);
                    }
                    _ => return Err("a process's events out of order"),
                }
                self.progressed.notify_waiters();
            }
            _ => return self.accept_on_lane(frame),
        }
        Ok(())
    }

    fn accept_on_lane(&self, frame: &Frame) -> Result<(), Violation> {
        let State { incoming, outgoing, .. } = &mut *self.state.lock();
        let incoming = &mut incoming[frame.lane as usize];
        let outgoing = &mut outgoing[frame.lane as usize];
        let mut payload = &frame.payload[..];
        match frame.kind {
            Kind::Data if !incoming.ended => {
                let side = frame.lane == Lane::Side;
                incoming.debt += payload.len();
                if incoming.debt > if side { ExecRequest::MAX_SIDE } else { self.window } {
                    return Err("more than it had credit for");
                }
                if !incoming.unwanted {
                    incoming.unread.extend_from_slice(payload);
                }
                wake(&mut incoming.reader);
            }
            Kind::End if !incoming.ended => {
                incoming.ended = true;
                wake(&mut incoming.reader);
            }
            Kind::Credit => {
                let count = Some(payload.get_u32() as usize).filter(|count| *count > 0);
                let debt = count.and_then(|count| outgoing.debt.checked_sub(count));
                outgoing.debt = debt.ok_or("credit for bytes that it never got")?;
                wake(&mut outgoing.writer);
            }
            Kind::Unwanted if !outgoing.unwanted => {
                outgoing.unwanted = true;
                wake(&mut outgoing.writer);
            }
            _ => return Err("a frame out of place"),
        }
        Ok(())
    }

    /// Ends the stream on the guest's side, and sends its last frame.
    pub fn conclude(&self, result: Result<()>) {
        self.finish(result.clone());
        match result.map_err(|error| encode(&error).unwrap_or_default()) {
            Ok(()) => self.outbox.send(self.id, Kind::Done, Lane::Main, &[]),
            Err(error) => self.outbox.send(self.id, Kind::Fail, Lane::Main, &error),
        }
    }

    /// Ends the stream on this side, and wakes all that waits on it.
    pub fn finish(&self, result: Result<()>) {
        let mut state = self.state.lock();
        state.result = Some(result);
        state.incoming.iter_mut().for_each(|lane| wake(&mut lane.reader));
        state.outgoing.iter_mut().for_each(|lane| wake(&mut lane.writer));
        self.progressed.notify_waiters();
    }

    /// Waits for the last frame.
    pub async fn ended(&self) -> Result<()> {
        self.until(|state| state.result.clone()).await
    }

    /// Waits for the process's id.
    pub async fn started(&self) -> Result<u32> {
        let odd = || Error::new(ErrorKind::Other, "the target gave no process").after_start();
        self.until(|state| match (state.pid, &state.result) {
            (Some(pid), _) => Some(Ok(pid)),
            (None, result) => Some(Err(result.clone()?.err().unwrap_or_else(odd))),
        })
        .await
    }

    /// Waits for the process's end.
    pub async fn exited(&self) -> Outcome {
        let lost = |state: &State| state.result.as_ref().map(|_| Outcome::new(Exit::Lost));
        self.until(|state| state.outcome.clone().or_else(|| lost(state))).await
    }

    async fn until<T>(&self, check: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let progressed = self.progressed.notified();
            if let Some(found) = check(&self.state.lock()) {
                return found;
            }
            progressed.await;
        }
    }
}

/// Abandons an operation, or ends a process's tree, when dropped.
pub struct CancelOnDrop(pub Arc<Stream>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.send(Kind::Cancel, Lane::Main, &[]);
    }
}
