//! Gets an answer to a request that is JSON to its sender but not to us, such as one with half a
//! surrogate pair in a string. rmcp would drop it, and the client would wait for ever.

use std::io;

use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;

/// The method of the request that stands in for one that cannot be read. Its `why` is the cause.
pub const METHOD: &str = "errand/unreadable";

/// rmcp refuses a longer line by itself.
const MAX_LINE: usize = 16 << 20;

pub fn replaced(input: impl AsyncRead + Unpin) -> impl AsyncRead + Unpin {
    StreamReader::new(FramedRead::new(input, Lines::default()))
}

#[derive(Default)]
struct Lines {
    searched: usize,
    oversized: bool,
}

impl Decoder for Lines {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if let Some(offset) = memchr::memchr(b'\n', &buffer[self.searched..]) {
            let line = buffer.split_to(self.searched + offset + 1).freeze();
            let whole = !std::mem::take(self).oversized;
            return Ok(Some(whole.then(|| stand_in(&line)).flatten().unwrap_or(line)));
        }
        self.oversized |= buffer.len() > MAX_LINE;
        let piece = (self.oversized && !buffer.is_empty()).then(|| buffer.split().freeze());
        self.searched = buffer.len();
        Ok(piece)
    }
}

#[derive(Deserialize)]
struct Envelope {
    id: Value,
    #[serde(rename = "method")]
    _method: IgnoredAny,
}

fn stand_in(line: &[u8]) -> Option<Bytes> {
    let why = serde_json::from_slice::<Value>(line).err()?;
    // What serde skips, it does not judge.
    let Envelope { id, .. } = serde_json::from_slice(line).ok()?;
    let params = json!({"why": why.to_string()});
    let request = json!({"jsonrpc": "2.0", "id": id, "method": METHOD, "params": params});
    Some(format!("{request}\n").into())
}
