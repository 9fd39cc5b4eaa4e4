//! `errand serve`: any number of sessions for one client, the Python package, over a socket.
//!
//! The protocol is private, since the two come in one wheel. `python/errand/_link.py` is the other end.

mod callbacks;
mod files;
mod frames;
mod open;
mod peer;
mod requests;

use std::collections::HashMap;
use std::sync::Arc;

use errand::CancellationToken;
use futures::StreamExt;
use tokio::net::UnixStream;
use tokio_util::codec::FramedRead;
use tokio_util::task::TaskTracker;

use self::frames::{Frames, Kind};
use self::peer::Peer;
use self::requests::Sessions;

/// It changes with the frames or the requests.
pub const PROTOCOL: u32 = 1;

/// Serves until the client leaves or `interrupt` fires, and then closes every session.
pub async fn serve(socket: UnixStream, interrupt: CancellationToken) {
    let (input, output) = socket.into_split();
    let (peer, sessions) = (Peer::start(output), Arc::new(Sessions::new(HashMap::new())));
    let (mut frames, tasks) = (FramedRead::new(input, Frames), TaskTracker::new());
    while let Some(Some(Ok(frame))) = interrupt.run_until_cancelled(frames.next()).await {
        if frame.kind != Kind::Request {
            peer.receive(frame);
            continue;
        }
        let (exchange, sessions) = (peer.begin(frame.id), sessions.clone());
        let (id, peer) = (frame.id, peer.clone());
        // In a task of its own, so that even a panic is answered.
        let work = tasks.spawn(requests::run(sessions, exchange, frame));
        tasks.spawn(async move { peer.end(id, work.await.unwrap_or_else(|why| Err(why.into()))) });
    }
    peer.cancel_all();
    tasks.close();
    tasks.wait().await;
}
