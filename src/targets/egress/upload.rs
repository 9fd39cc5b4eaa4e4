//! The body of a request in HTTP/2, which a server may answer before it has read all of it.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::scrub;

/// How long the rest of a body that nobody wants is still taken.
const GRACE: Duration = Duration::from_secs(5);
/// How long a refusal is held back for its end, and for how many frames.
const PATIENCE: Duration = Duration::from_millis(500);
const MAX_HELD: usize = 16;

/// A client that sees a refusal's head ends its upload short of the length that it announced. That
/// resets the stream, and what the client has not yet got of the reply is lost. So the head waits
/// until the whole reply can go at once.
pub(super) async fn in_one_piece(refusal: scrub::Body) -> scrub::Body {
    if refusal.size_hint().exact().is_some() {
        return refusal;
    }
    let mut frames = StreamExt::fuse(BodyStream::new(refusal));
    let start = frames.by_ref().take(MAX_HELD).take_until(tokio::time::sleep(PATIENCE));
    let start: Vec<_> = start.collect().await;
    BodyExt::boxed_unsync(StreamBody::new(futures::stream::iter(start).chain(frames)))
}

/// Dropping a body resets its stream as soon as the reply has gone. Some clients, such as curl 7,
/// then lose that reply. So this one reads on for a while.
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
