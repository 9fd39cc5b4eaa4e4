//! Handles HTTP/2 requests that the server answers before it has read their whole body.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::scrub;

/// How long to keep draining a request body that the server no longer wants.
const GRACE: Duration = Duration::from_secs(5);
/// The longest time, and the most frames, for which an error reply is buffered while waiting for
/// its end.
const PATIENCE: Duration = Duration::from_millis(500);
const MAX_HELD: usize = 16;

/// Buffers an error reply, so that its head and its body reach the client together. A client that
/// sees an error status stops uploading short of the length that it announced. That resets the
/// stream, and the client loses whatever part of the reply it has not yet received.
pub(super) async fn in_one_piece(refusal: scrub::Body) -> scrub::Body {
    if refusal.size_hint().exact().is_some() {
        return refusal;
    }
    let mut frames = StreamExt::fuse(BodyStream::new(refusal));
    let start = frames.by_ref().take(MAX_HELD).take_until(tokio::time::sleep(PATIENCE));
    let start: Vec<_> = start.collect().await;
    BodyExt::boxed_unsync(StreamBody::new(futures::stream::iter(start).chain(frames)))
}

/// A request body that keeps draining for a while after it is dropped. Dropping a plain body resets
/// its stream as soon as the reply has been sent, and some clients, such as curl 7, then lose the
/// reply.
pub(super) struct Upload(Option<Incoming>);

impl Upload {
    pub fn new(body: Incoming) -> Self {
        Self(Some(body))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.0.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take().filter(|body| !body.is_end_stream())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { tokio::time::timeout(GRACE, drain).await });
        }
    }
}
