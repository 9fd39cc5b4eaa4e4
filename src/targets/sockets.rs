//! Serves the connections of a port, within bounds on their number and their silence.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use errand_core::{Duplex, Listener, Socket};
use futures::StreamExt;
use tokio::task::JoinSet;
use tokio_util::io::{InspectReader, InspectWriter};

use super::{Report, Reporter};

const MAX_CONNECTIONS: usize = 256;
/// A connection ends once a whole such period has passed with no byte in either direction.
const IDLE_PERIOD: Duration = Duration::from_secs(15 * 60);
const BUFFER: usize = 64 << 10;

/// Runs until the listener ends. Dropping the future ends every connection. `name` is for a notice.
pub(super) async fn serve<F: Future<Output = ()> + Send + 'static>(
    mut listener: Listener,
    name: &str,
    report: &Reporter,
    handle: impl Fn(Socket) -> F,
) {
    let mut open = JoinSet::new();
    while let Some(socket) = listener.connections.next().await {
        while open.try_join_next().is_some() {}
        if open.len() == MAX_CONNECTIONS {
            let text = format!(
                "{name} carries its limit of {MAX_CONNECTIONS} connections, so more must wait."
            );
            report(Report::Notice(text));
            open.join_next().await;
        }
        let has_moved = Arc::new(AtomicBool::new(false));
        let note = || {
            let has_moved = has_moved.clone();
            move |_: &[u8]| has_moved.store(true, Ordering::Relaxed)
        };
        let work = handle(Box::new(InspectWriter::new(InspectReader::new(socket, note()), note())));
        open.spawn(async move {
            let mut work = Box::pin(work);
            while tokio::time::timeout(IDLE_PERIOD, &mut work).await.is_err()
                && has_moved.swap(false, Ordering::Relaxed)
            {}
        });
    }
}

/// Carries bytes and ends of input both ways, until both have ended or one side fails.
pub(super) async fn splice(mut one: impl Duplex, mut other: impl Duplex) {
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut one, &mut other, BUFFER, BUFFER).await;
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_silent_connection_is_ended() {
        let (mut client, server) = tokio::io::duplex(64);
        let connections = futures::stream::iter([Box::new(server) as Socket]);
        let listener = Listener {
            port: 1,
            connections: connections.chain(futures::stream::pending()).boxed(),
        };
        tokio::spawn(async {
            let drain = |mut socket: Socket| async move {
                drop(tokio::io::copy(&mut socket, &mut tokio::io::sink()).await);
            };
            serve(listener, "", &(Arc::new(drop) as Reporter), drain).await;
        });
        for _ in 0..10 {
            sleep(IDLE_PERIOD * 9 / 10).await;
            client.write_all(b".").await.unwrap();
        }
        let last = Instant::now();
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        assert!((IDLE_PERIOD..=IDLE_PERIOD * 2).contains(&last.elapsed()));
    }
}
