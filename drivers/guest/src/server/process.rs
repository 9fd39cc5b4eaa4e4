//! Carries one process's streams, letters, signals and end between it and the host.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use errand_contract::mailbox::Letter;
use errand_contract::{
    Control, ExecRequest, Exit, Outcome, Process, PtySize, Reader, Result, Signal, Stderr, Writer,
};
use errand_native::Launcher;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::wire::frame::{Frame, Kind, Lane, MAX_DATA};
use crate::wire::{Download, Stream, Upload, pump};

/// What ends a process early.
pub(super) struct Ending<'a> {
    /// Fires when the process tree is to be killed.
    pub kill: &'a CancellationToken,
    /// The guest is shutting down, so its output is no longer wanted.
    pub closing: &'a CancellationToken,
}

pub(super) async fn serve(
    launcher: &Launcher,
    request: ExecRequest,
    stream: &Arc<Stream>,
    orders: mpsc::UnboundedReceiver<Frame>,
    Ending { kill, closing }: Ending<'_>,
) -> Result<()> {
    let has_errors = request.pty.is_none() && request.stderr == Stderr::Separate;
    let Process { pid, stdin, stdout, stderr, letters, control, .. } =
        launcher.start(request).await?;
    stream.send(Kind::Started, Lane::Main, &pid.to_be_bytes());
    let output = async |from: Reader, lane| {
        // If the host drops the lane, the pump ends and drops `from`, which discards the remaining
        // output.
        closing.run_until_cancelled(pump(from, Upload::new(stream.clone(), lane))).await
    };
    let errors = async { if has_errors { output(stderr, Lane::Errors).await } else { None } };
    let attend = async {
        let killing = async {
            kill.cancelled().await;
            control.kill_tree();
        };
        let _ = tokio::join!(
            killing,
            feed(stream, stdin),
            relay_mailbox(stream, letters),
            apply_control_frames(&*control, orders)
        );
        std::future::pending().await
    };
    let life = async {
        let outcome = tokio::select! {
            outcome = control.wait() => outcome,
            never = attend => never,
        };
        report(stream, &outcome);
    };
    let _ = tokio::join!(output(stdout, Lane::Main), errors, life);
    Ok(())
}

fn report(stream: &Stream, outcome: &Outcome) {
    outcome.side.chunks(MAX_DATA).for_each(|piece| stream.send(Kind::Data, Lane::Side, piece));
    let (is_signal, number) = match outcome.exit {
        Exit::Code(code) => (false, code),
        Exit::Signal(signal) => (true, signal),
        Exit::Lost => return,
    };
    let payload = [is_signal.into(), number as u8, outcome.timed_out.into()];
    stream.send(Kind::Exited, Lane::Main, &payload);
}

async fn feed(stream: &Arc<Stream>, stdin: Option<Writer>) -> io::Result<()> {
    let Some(stdin) = stdin else { return Ok(()) };
    pump(Download::new(stream.clone(), Lane::Main), stdin).await
}

async fn apply_control_frames(control: &dyn Control, mut orders: mpsc::UnboundedReceiver<Frame>) {
    while let Some(order) = orders.recv().await {
        let _ = match (order.kind, &order.payload[..]) {
            (Kind::Signal, &[number]) if let Some(signal) = Signal::from_number(number.into()) => {
                control.signal(signal).await
            }
            (Kind::Resize, &[a, b, c, d]) => {
                let (rows, cols) = (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
                control.resize(PtySize { rows, cols }).await
            }
            _ => Ok(()),
        };
    }
}

/// On the lane, each letter and each reply is a ticket, a length and that many bytes.
async fn relay_mailbox(
    stream: &Arc<Stream>,
    letters: Option<mpsc::Receiver<Letter>>,
) -> io::Result<()> {
    let Some(mut letters) = letters else { return Ok(()) };
    // A ticket is an index into this list. The mailbox bounds how many letters await a reply.
    let waiting = Mutex::new(Vec::<Option<oneshot::Sender<Bytes>>>::new());
    let requests = async {
        let mut lane = Upload::new(stream.clone(), Lane::Mail);
        while let Some(Letter { request, reply, .. }) = letters.recv().await {
            let ticket = {
                let mut waiting = waiting.lock();
                let free = waiting.iter().position(Option::is_none).unwrap_or_else(|| {
                    waiting.push(None);
                    waiting.len() - 1
                });
                waiting[free] = Some(reply);
                free as u32
            };
            lane.write_all([ticket, request.len() as u32].map(u32::to_be_bytes).as_flattened())
                .await?;
            lane.write_all(&request).await?;
        }
        Ok(())
    };
    let replies = async {
        let mut lane = Download::new(stream.clone(), Lane::Mail);
        loop {
            let ticket = lane.read_u32().await? as usize;
            let mut reply = vec![0; lane.read_u32().await? as usize];
            lane.read_exact(&mut reply).await?;
            if let Some(caller) = waiting.lock().get_mut(ticket).and_then(Option::take) {
                let _ = caller.send(reply.into());
            }
        }
    };
    tokio::select! {
        ended = requests => ended,
        ended = replies => ended,
    }
}
