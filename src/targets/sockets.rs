//! Serves the connections of a port, within a bound on their number.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use errand_core::Socket;
use errand_core::network::{Arrival, Arrivals};
use futures::StreamExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::io::{InspectReader, InspectWriter};

use super::{Report, Reporter};

const MAX_CONNECTIONS: usize = 256;
/// A connection whose client has gone may still have bytes for the server. It stops counting
/// against the limit, and is ended once no bytes have moved for this long.
const LINGER: Duration = Duration::from_secs(30);
const MAX_LINGERING: usize = 256;

/// Serves connections until the arrivals end. Dropping the future ends every connection. `name`
/// identifies the listener in a notice.
pub(super) async fn serve<F: Future<Output = ()> + Send + 'static>(
    mut arrivals: Arrivals,
    name: &str,
    report: &Reporter,
    handle: impl Fn(Socket, Option<(String, u16)>) -> F,
) {
    let [slots, lingering] =
        [MAX_CONNECTIONS, MAX_LINGERING].map(|it| Arc::new(Semaphore::new(it)));
    let mut open = JoinSet::new();
    while let Some(Arrival { socket, destination, gone }) = arrivals.next().await {
        while open.try_join_next().is_some() {}
        if slots.available_permits() == 0 {
            let text = format!(
                "{name} carries its limit of {MAX_CONNECTIONS} connections, so more must wait."
            );
            report(Report::Notice(text));
        }
        let (slot, lingering) = (slots.clone().acquire_owned().await, lingering.clone());
        let has_moved = Arc::new(AtomicBool::new(false));
        let note = || {
            let has_moved = has_moved.clone();
            move |_: &[u8]| has_moved.store(true, Ordering::Relaxed)
        };
        let socket = InspectWriter::new(InspectReader::new(socket, note()), note());
        let mut work = Box::pin(handle(Box::new(socket), destination));
        open.spawn(async move {
            tokio::select! {
                biased;
                () = &mut work => return,
                () = gone => drop(slot),
            }
            let Ok(_place) = lingering.try_acquire() else { return };
            has_moved.store(false, Ordering::Relaxed);
            while tokio::time::timeout(LINGER, &mut work).await.is_err()
                && has_moved.swap(false, Ordering::Relaxed)
            {}
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_ended_only_when_it_is_silent_and_its_client_has_gone() {
        let ((mut client, server), day) = (tokio::io::duplex(64), Duration::from_secs(86_400));
        let arrival =
            Arrival { socket: Box::new(server), destination: None, gone: sleep(day).boxed() };
        let arrivals = futures::stream::iter([arrival]).chain(futures::stream::pending()).boxed();
        tokio::spawn(async {
            let drain = |mut socket: Socket, _| async move {
                drop(tokio::io::copy(&mut socket, &mut tokio::io::sink()).await);
            };
            serve(arrivals, "", &(Arc::new(drop) as Reporter), drain).await;
        });
        sleep(day).await;
        for _ in 0..10 {
            sleep(LINGER * 9 / 10).await;
            client.write_all(b".").await.unwrap();
        }
        let last = Instant::now();
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
        assert!((LINGER..=LINGER * 2).contains(&last.elapsed()));
    }
}
