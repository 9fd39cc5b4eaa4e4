//! Replaces texts in a stream with others of the same length.

use std::io;

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Frame, Incoming};
use hyper::header::HeaderValue;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

pub(super) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

#[derive(Default)]
pub(super) struct Scrubber {
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The end of what came so far, if it may be the start of a text.
    held: Vec<u8>,
}

/// Says whether it found any. `old` and `new` have one length.
pub(super) fn replace(text: &mut [u8], old: &[u8], new: &[u8]) -> bool {
    let places = Vec::from_iter(memchr::memmem::find_iter(text, old));
    places.iter().for_each(|&at| text[at..at + new.len()].copy_from_slice(new));
    !places.is_empty()
}

fn is_an_early_end(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<io::Error>());
    cause.is_some_and(|it| it.kind() == io::ErrorKind::UnexpectedEof)
}

impl Scrubber {
    /// `new` is cut or padded to the length of `old`.
    pub(super) fn add(&mut self, old: &str, new: &str) {
        if self.pairs.iter().all(|(known, _)| known != old.as_bytes()) {
            let new = new.bytes().chain(std::iter::repeat(b'_')).take(old.len()).collect();
            self.pairs.push((old.into(), new));
        }
    }

    fn clean(&self, text: &mut [u8]) {
        for (old, new) in &self.pairs {
            replace(text, old, new);
        }
    }

    fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut text = std::mem::take(&mut self.held);
        text.extend_from_slice(piece);
        self.clean(&mut text);
        let open_at = |(old, _): &(Vec<u8>, _)| {
            (text.len().saturating_sub(old.len())..text.len())
                .find(|&at| old.starts_with(&text[at..]))
        };
        let first_open = self.pairs.iter().filter_map(open_at).min();
        self.held = text.split_off(first_open.unwrap_or(text.len()));
        text
    }

    fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    pub(super) fn headers(&self, headers: &mut HeaderMap) {
        let is_telling = |name: &str| {
            let has = |(old, _): &(Vec<u8>, _)| {
                memchr::memmem::find(name.as_bytes(), &old.to_ascii_lowercase()).is_some()
            };
            self.pairs.iter().any(has)
        };
        for name in Vec::from_iter(headers.keys().filter(|name| is_telling(name.as_str())).cloned())
        {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            let mut text = value.as_bytes().to_vec();
            self.clean(&mut text);
            *value = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static(""));
        }
    }

    /// Trailers are dropped. Many servers end a body that has no length with no goodbye in TLS.
    pub(super) fn body(self, body: Incoming, has_length: bool) -> Body {
        let pieces = futures::stream::try_unfold(
            Some((self, body.into_data_stream())),
            move |state| async move {
                let Some((mut scrubber, mut body)) = state else { return Ok(None) };
                Ok(Some(match body.try_next().await {
                    Ok(Some(piece)) => (scrubber.push(&piece), Some((scrubber, body))),
                    Err(why) if has_length || !is_an_early_end(&why) => return Err(why),
                    _ => (scrubber.finish(), None),
                }))
            },
        );
        StreamBody::new(pieces.map_ok(|piece| Frame::data(Bytes::from(piece)))).boxed_unsync()
    }

    /// Copies a WebSocket server's frames. Nothing is held past the end of one.
    pub(super) async fn frames(
        mut self,
        from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (mut from, mut head) = (BufReader::with_capacity(64 << 10, from), [0; 10]);
        while from.read_exact(&mut head[..2]).await.is_ok() {
            let (head_length, short) = match head[1] {
                126 => (4, 0),
                127 => (10, 0),
                length @ ..126 => (2, u64::from(length)),
                _ => return Err(io::Error::other("a server's frame is masked")),
            };
            from.read_exact(&mut head[2..head_length]).await?;
            let length =
                head[2..head_length].iter().fold(short, |sum, byte| sum << 8 | u64::from(*byte));
            let (mut payload, mut piece) = ((&mut from).take(length), Vec::with_capacity(16 << 10));
            to.write_all(&head[..head_length]).await?;
            while payload.read_buf(&mut piece).await? > 0 {
                to.write_all(&self.push(&piece)).await?;
                piece.clear();
            }
            to.write_all(&self.finish()).await?;
            to.flush().await?;
        }
        to.shutdown().await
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
            let mut cleaned = Vec::from_iter(text.as_bytes().chunks(step).flat_map(|piece| scrubber.push(piece)));
            cleaned.extend(scrubber.finish());
            prop_assert_eq!(String::from_utf8(cleaned).unwrap(), text.replace("ababc", "XYZ__"));
        }
    }
}
