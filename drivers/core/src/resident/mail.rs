//! A process's mailbox. On its lane, each letter and each reply is a ticket, a length and that
//! many bytes.

use std::io;
use std::sync::Arc;

use errand_guest::wire::frame::Lane;
use errand_guest::wire::{Download, Stream, Upload};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::link::Link;
use crate::mailbox::{Letter, MAX_REQUEST};

/// The most bytes of letters that await their replies.
const BUDGET: usize = 2 * MAX_REQUEST;

/// The least that a letter is charged against the budget. This bounds the number of letters.
const LEAST_COST: usize = BUDGET / 128;

/// Delivers the letters of `stream` until its process exits.
pub(super) fn serve(link: Link, stream: Arc<Stream>) -> mpsc::Receiver<Letter> {
    let (letters, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        tokio::select! {
            biased;
            _ = deliver(&link, &stream, letters) => {}
            _ = stream.exited() => {}
        }
    });
    receiver
}

async fn deliver(link: &Link, stream: &Arc<Stream>, to: mpsc::Sender<Letter>) -> io::Result<()> {
    let mut lane = Download::new(stream.clone(), Lane::Mail);
    let replies = Arc::new(Mutex::new(Upload::new(stream.clone(), Lane::Mail)));
    let budget = Arc::new(Semaphore::new(BUDGET));
    let mut in_flight = JoinSet::new();
    loop {
        let (ticket, length) = (lane.read_u32().await?, lane.read_u32().await? as usize);
        if length > MAX_REQUEST {
            link.refuse("a letter past the limit");
            return Ok(());
        }
        let cost = length.max(LEAST_COST) as u32;
        let share = budget.clone().acquire_many_owned(cost).await.map_err(io::Error::other)?;
        let mut request = vec![0; length];
        lane.read_exact(&mut request).await?;
        let (letter, answer) = Letter::new(request.into());
        // If the receiver is gone, the letter is dropped, which sends an empty reply: a refusal.
        let _ = to.send(letter).await;

        while in_flight.try_join_next().is_some() {}
        let replies = replies.clone();
        in_flight.spawn(async move {
            let _share = share;
            let reply = answer.await.unwrap_or_default();
            let length = u32::try_from(reply.len()).unwrap_or(0);
            let (ticket, body) = (ticket.to_be_bytes(), &reply[..length as usize]);
            let message = [&ticket, &length.to_be_bytes(), body].concat();
            replies.lock().await.write_all(&message).await
        });
    }
}
