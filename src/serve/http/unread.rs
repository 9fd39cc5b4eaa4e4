//! Reads the rest of a request that was answered without its body.
//!
//! Otherwise hyper closes the connection. The client may then lose the reply, or send its next
//! request into the closed connection.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use tokio::sync::oneshot;

/// For a larger or a slower body, the reply says that the connection will close.
const MAX_DISCARDED: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(1);

/// A body that hands back what is left of it when it is dropped.
struct Returning {
    body: Body,
    back: Option<oneshot::Sender<Body>>,
}

/// Receives the part of a body that its handler did not read.
pub struct Unread(oneshot::Receiver<Body>);

impl Unread {
    pub fn track(body: &mut Body) -> Self {
        let (back, unread) = oneshot::channel();
        *body = Body::new(Returning { body: std::mem::take(body), back: Some(back) });
        Self(unread)
    }

    /// Returns whether the connection can carry another request.
    pub async fn discard(mut self) -> bool {
        let Ok(body) = self.0.try_recv() else { return true };
        if body.size_hint().lower() > MAX_DISCARDED as u64 {
            return false;
        }
        let reading = axum::body::to_bytes(body, MAX_DISCARDED);
        matches!(tokio::time::timeout(PATIENCE, reading).await, Ok(Ok(_)))
    }
}

impl HttpBody for Returning {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            self.back = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Returning {
    fn drop(&mut self) {
        if let Some(back) = self.back.take().filter(|_| !self.body.is_end_stream()) {
            let _ = back.send(std::mem::take(&mut self.body));
        }
    }
}
