//! `errand serve`: any number of sessions for one client, such as the Python package, over a socket.
//!
//! The protocol is private, since the two come in one wheel. `python/errand/_link.py` is the other end.
//! A [named session](super::named) serves its clients with the same frames.

mod callbacks;
mod files;
mod open;
mod peer;
mod programs;
mod requests;

use std::sync::Arc;

use errand::CancellationToken;
use futures::StreamExt;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio_util::codec::FramedRead;
use tokio_util::task::TaskTracker;

pub use errand_native::frames::{BATCH, Frame, Frames, Kind, MAX_FRAME, PIECE, PROTOCOL, WINDOW};

pub use self::open::Source;
pub use self::peer::{Exchange, Outcome, Peer};
pub use self::requests::{Sessions, run};

/// Serves until the client leaves or `interrupt` fires, and then closes every session.
pub async fn serve(socket: UnixStream, interrupt: CancellationToken) {
    let (input, output) = socket.into_split();
    let sessions = Arc::new(Sessions::default());
    let answer = move |exchange, frame| requests::run(sessions.clone(), exchange, frame);
    converse(input, Peer::start(output), interrupt, answer).await;
}

/// Gives each request to `answer`. When the client leaves or `interrupt` fires, it cancels them all.
pub async fn converse<F: Future<Output = Outcome> + Send + 'static>(
    input: OwnedReadHalf,
    peer: Arc<Peer>,
    interrupt: CancellationToken,
    answer: impl Fn(Exchange, Frame) -> F,
) {
    let (mut frames, tasks) = (FramedRead::new(input, Frames), TaskTracker::new());
    while let Some(Some(Ok(frame))) = interrupt.run_until_cancelled(frames.next()).await {
        if frame.kind != Kind::Request {
            peer.receive(frame);
            continue;
        }
        let (id, peer) = (frame.id, peer.clone());
        // In a task of its own, so that even a panic is answered.
        let work = tasks.spawn(answer(peer.begin(id), frame));
        tasks.spawn(async move { peer.end(id, work.await.unwrap_or_else(|why| Err(why.into()))) });
    }
    peer.cancel_all();
    tasks.close();
    tasks.wait().await;
}
