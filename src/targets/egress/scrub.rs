//! Replaces secrets in a reply, even where one is split across chunks.

use std::io;

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response, StatusCode};
use memchr::memmem;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

pub(super) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// A body up to this size is read whole, so that its length can change. In a larger
/// one, each replacement is cut or padded to the length of what it replaces.
const MAX_WHOLE: u64 = 64 << 10;

/// Replaces secrets' values with their placeholders in a stream of bytes.
#[derive(Clone, Default)]
pub(super) struct Scrubber {
    pairs: Vec<(Bytes, Bytes)>,
    /// The tail of the data so far, held back because it may be the start of a text to replace.
    held: Vec<u8>,
}

/// Replaces each `old` in `text` with `new`. `None` if there is no match.
pub(super) fn replaced(text: &[u8], old: &[u8], new: &[u8]) -> Option<Vec<u8>> {
    let (mut changed, mut from) = (None::<Vec<u8>>, 0);
    for at in memmem::find_iter(text, old) {
        changed.get_or_insert_default().extend(text[from..at].iter().chain(new));
        from = at + old.len();
    }
    changed.map(|start| [&start, &text[from..]].concat())
}

fn is_an_early_end(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<io::Error>());
    cause.is_some_and(|it| it.kind() == io::ErrorKind::UnexpectedEof)
}

impl Scrubber {
    pub(super) fn add(&mut self, old: &str, new: &str) {
        if self.pairs.iter().all(|(known, _)| known != old.as_bytes()) {
            self.pairs.push((old.to_owned().into(), new.to_owned().into()));
        }
    }

    pub(super) fn extend(&mut self, other: &Self) {
        self.pairs.extend_from_slice(&other.pairs);
    }

    /// A copy whose replacements are cut or padded to the length of what they replace.
    fn fitted(&self) -> Self {
        let fit = |(old, new): &(Bytes, Bytes)| {
            (
                old.clone(),
                new.iter().copied().chain(std::iter::repeat(b'_')).take(old.len()).collect(),
            )
        };
        Self { pairs: self.pairs.iter().map(fit).collect(), held: Vec::new() }
    }

    fn clean(&self, text: Bytes) -> Bytes {
        let step = |text: Bytes, (old, new): &(Bytes, Bytes)| {
            replaced(&text, old, new).map_or(text, Bytes::from)
        };
        self.pairs.iter().fold(text, step)
    }

    fn push(&mut self, piece: Bytes) -> Bytes {
        let held = std::mem::take(&mut self.held);
        let mut text =
            self.clean(if held.is_empty() { piece } else { [&held, &*piece].concat().into() });
        let open_at = |(old, _): &(Bytes, _)| {
            (text.len().saturating_sub(old.len())..text.len())
                .find(|&at| old.starts_with(&text[at..]))
        };
        let first_open = self.pairs.iter().filter_map(open_at).min();
        self.held = text.split_off(first_open.unwrap_or(text.len())).into();
        text
    }

    fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.held).into()
    }

    fn headers(&self, headers: &mut HeaderMap) {
        let is_telling = |name: &str| {
            let has = |(old, _): &(Bytes, _)| {
                old.len() <= name.len()
                    && memmem::find(name.as_bytes(), &old.to_ascii_lowercase()).is_some()
            };
            self.pairs.iter().any(has)
        };
        for name in Vec::from_iter(headers.keys().filter(|name| is_telling(name.as_str())).cloned())
        {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            let text = self.clean(Bytes::copy_from_slice(value.as_bytes()));
            *value = HeaderValue::from_maybe_shared(text).unwrap_or(HeaderValue::from_static(""));
        }
    }

    pub(super) async fn reply(self, reply: Response<Incoming>) -> hyper::Result<Response<Body>> {
        let (mut head, body) = reply.into_parts();
        // The extensions hold the server's reason phrase and its spelling of header names, which
        // are not scrubbed.
        head.extensions.clear();
        self.headers(&mut head.headers);
        let kind = head.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        let messages = kind.starts_with(b"application/grpc").then(Messages::default);
        let may_resize = messages.is_none() && head.status != StatusCode::PARTIAL_CONTENT;
        let has_length = head.headers.contains_key(CONTENT_LENGTH);
        let is_framed = has_length || head.headers.contains_key(TRANSFER_ENCODING);
        let body = match body.size_hint().exact() {
            _ if body.is_end_stream() => body.boxed_unsync(),
            Some(..=MAX_WHOLE) if may_resize && has_length => {
                let whole = body.collect().await?;
                let mut trailers = whole.trailers().cloned();
                trailers.iter_mut().for_each(|trailers| self.headers(trailers));
                let text = self.clean(whole.to_bytes());
                head.headers.insert(CONTENT_LENGTH, text.len().into());
                let body = Full::new(text).map_err(|never| match never {});
                body.with_trailers(std::future::ready(trailers.map(Ok))).boxed_unsync()
            }
            _ if may_resize && !has_length => self.stream(body, None, is_framed),
            _ => self.fitted().stream(body, messages, is_framed),
        };
        Ok(Response::from_parts(head, body))
    }

    /// Scrubs a body as it streams. If the body is not framed, an early EOF counts as its end,
    /// since many servers close without a TLS `close_notify`.
    fn stream(self, body: Incoming, messages: Option<Messages>, is_framed: bool) -> Body {
        let step = move |state: Option<(Self, Incoming, Option<Messages>)>| async move {
            let Some((mut scrubber, mut body, mut messages)) = state else { return Ok(None) };
            let (frames, goes_on) =
                match body.frame().await.map(|frame| frame.map(Frame::into_data)) {
                    Some(Ok(Ok(piece))) => {
                        // Hold nothing back at the end of a gRPC message, since the peer may be
                        // waiting for the answer to it.
                        let ends = messages.as_mut().is_some_and(|it| it.end_with(&piece));
                        let pieces = [Some(scrubber.push(piece)), ends.then(|| scrubber.finish())];
                        (Vec::from_iter(pieces.into_iter().flatten().map(Frame::data)), true)
                    }
                    Some(Ok(Err(other))) => {
                        let mut trailers = other.into_trailers().unwrap_or_default();
                        scrubber.headers(&mut trailers);
                        (vec![Frame::data(scrubber.finish()), Frame::trailers(trailers)], false)
                    }
                    Some(Err(why)) if is_framed || !is_an_early_end(&why) => return Err(why),
                    _ => (vec![Frame::data(scrubber.finish())], false),
                };
            let frames =
                frames.into_iter().filter(|it| it.data_ref().is_none_or(|it| !it.is_empty()));
            let frames = futures::stream::iter(Vec::from_iter(frames.map(Ok)));
            Ok(Some((frames, goes_on.then_some((scrubber, body, messages)))))
        };
        let frames = futures::stream::try_unfold(Some((self, body, messages)), step).try_flatten();
        StreamBody::new(frames).boxed_unsync()
    }

    /// Copies and scrubs a WebSocket server's frames. Nothing is held back past the end of a
    /// message.
    pub(super) async fn frames(
        mut self,
        from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        const FINAL: u8 = 0x80;
        const CONTROL: u8 = 8;
        let (mut from, mut head) = (BufReader::with_capacity(64 << 10, from), [0; 10]);
        loop {
            match from.read_exact(&mut head[..2]).await {
                Err(why) if why.kind() == io::ErrorKind::UnexpectedEof => break,
                read => read?,
            };
            let (head_length, short) = match head[1] {
                126 => (4, 0),
                127 => (10, 0),
                length @ ..126 => (2, u64::from(length)),
                _ => return Err(io::Error::other("a server's frame is masked")),
            };
            from.read_exact(&mut head[2..head_length]).await?;
            let length =
                head[2..head_length].iter().fold(short, |sum, byte| sum << 8 | u64::from(*byte));
            // A large frame is split into several, of which all but the first are continuations.
            let (mut left, mut kind) = (length, head[0] & !FINAL);
            loop {
                let mut payload = vec![0; left.min(MAX_WHOLE) as usize];
                left -= from.read_exact(&mut payload).await? as u64;
                let end = if left == 0 { head[0] & FINAL } else { 0 };
                let payload = match (kind & CONTROL, end) {
                    (0, 0) => self.push(payload.into()),
                    (0, _) => [self.push(payload.into()), self.finish()].concat().into(),
                    // A control frame must stay short, and may come in the middle of a message.
                    _ => self.fitted().clean(payload.into()),
                };
                to.write_all(&[&[end | kind][..], &frame_length(payload.len()), &payload].concat())
                    .await?;
                to.flush().await?;
                if left == 0 {
                    break;
                }
                kind = 0;
            }
        }
        to.shutdown().await
    }
}

/// How a WebSocket frame states the length of its payload.
fn frame_length(length: usize) -> Vec<u8> {
    match u16::try_from(length) {
        Ok(short @ ..126) => vec![short as u8],
        Ok(medium) => [&[126][..], &medium.to_be_bytes()].concat(),
        Err(_) => [&[127][..], &(length as u64).to_be_bytes()].concat(),
    }
}

/// Tracks the boundaries of gRPC messages, each of which starts with a flag and a length.
#[derive(Default)]
struct Messages {
    head: Vec<u8>,
    /// How many bytes of the current message are still to come.
    left: usize,
}

impl Messages {
    /// Takes the next piece, and says whether a message ends with it.
    fn end_with(&mut self, mut piece: &[u8]) -> bool {
        loop {
            let skipped = self.left.min(piece.len());
            (self.left, piece) = (self.left - skipped, &piece[skipped..]);
            let Some(byte) = piece.split_off_first() else {
                return self.left == 0 && self.head.is_empty();
            };
            self.head.push(*byte);
            if let [_, a, b, c, d] = self.head[..] {
                (self.left, self.head) = (u32::from_be_bytes([a, b, c, d]) as usize, Vec::new());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn a_text_is_replaced_however_the_stream_is_cut(parts in vec("a|ab|abab|ababc|c|-", 0..30), step in 1..9usize) {
            let (mut scrubber, text) = (Scrubber::default(), parts.concat());
            scrubber.add("ababc", "XYZ");
            for (mut scrubber, new) in [(scrubber.fitted(), "XYZ__"), (scrubber, "XYZ")] {
                let pieces = text.as_bytes().chunks(step).map(Bytes::copy_from_slice);
                let mut cleaned = Vec::from_iter(pieces.flat_map(|piece| scrubber.push(piece)));
                cleaned.extend(scrubber.finish());
                prop_assert_eq!(String::from_utf8(cleaned).unwrap(), text.replace("ababc", new));
            }
        }
    }
}
