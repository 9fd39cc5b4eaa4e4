//! What `errand serve` and its clients send each other: the Python package, the library's
//! `NamedSession`, and a named session's commands.
//!
//! A frame is its kind, three big-endian 32-bit numbers (an id and two lengths), JSON, and bytes.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::Decoder;

/// The protocol's version. Raise it whenever the frames or the requests change.
pub const PROTOCOL: u32 = 3;
/// The most bytes in one piece of a stream.
pub const PIECE: usize = 256 << 10;
/// How many pieces may be sent before the receiver acknowledges any.
pub const WINDOW: usize = 8;
/// How many pieces one `More` acknowledges.
pub const BATCH: usize = 4;
const HEADER: usize = 13;
/// The most bytes of a frame that errand reads.
pub const MAX_FRAME: usize = 80 << 20;

/// The type of a frame. A frame's id is that of a request, except in `Ask`, `Answer` and
/// `Withdraw`.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Starts a request.
    Request,
    /// Ends a request with its result.
    Reply,
    /// Ends a request with an error.
    Failure,
    /// Asks that a request be cancelled.
    Cancel,
    /// A piece of a request's input or output. An empty piece of input marks the end of the input.
    Data,
    /// A piece of a program's stderr.
    Errors,
    /// The receiver has taken pieces, and so has room for more.
    More,
    /// Something that happened apart from the streams, such as a job's event or a terminal's new size.
    Event,
    /// errand calls a tool or a policy of the client's.
    Ask,
    /// The client's answer to an `Ask`.
    Answer,
    /// errand no longer waits for the answer to an `Ask`.
    Withdraw,
}

const KINDS: [Kind; 11] = {
    use Kind::*;
    [Request, Reply, Failure, Cancel, Data, Errors, More, Event, Ask, Answer, Withdraw]
};

/// One message.
pub struct Frame {
    /// The type of the frame.
    pub kind: Kind,
    /// The request or `Ask` that the frame belongs to.
    pub id: u32,
    /// The JSON part.
    pub json: Bytes,
    /// The binary part, which follows the JSON.
    pub data: Bytes,
}

impl Frame {
    /// Returns the error message of a `Failure` frame.
    pub fn message(&self) -> String {
        let failure: serde_json::Value = serde_json::from_slice(&self.json).unwrap_or_default();
        failure["message"].as_str().unwrap_or_default().into()
    }

    /// Encodes the frame as it is sent on the socket.
    pub fn encode(self) -> impl Buf {
        let mut header = BytesMut::with_capacity(HEADER);
        header.put_u8(self.kind as u8);
        for number in [self.id, self.json.len() as u32, self.data.len() as u32] {
            header.put_u32(number);
        }
        header.chain(self.json).chain(self.data)
    }
}

/// Reads frames.
pub struct Frames;

impl Decoder for Frames {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        let Some(mut header) = input.get(..HEADER) else { return Ok(None) };
        let (kind, id) = (header.get_u8(), header.get_u32());
        let (json, data) = (header.get_u32() as usize, header.get_u32() as usize);
        let kind = KINDS.into_iter().find(|known| *known as u8 == kind);
        let kind = kind.filter(|_| json + data <= MAX_FRAME).ok_or(io::ErrorKind::InvalidData)?;
        if let Some(missing @ 1..) = (HEADER + json + data).checked_sub(input.len()) {
            input.reserve(missing);
            return Ok(None);
        }
        input.advance(HEADER);
        let (json, data) = (input.split_to(json).freeze(), input.split_to(data).freeze());
        Ok(Some(Frame { kind, id, json, data }))
    }
}
