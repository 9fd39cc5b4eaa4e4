//! A frame is its kind, three big-endian 32-bit numbers (an id and two lengths), JSON, and bytes.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::Decoder;

const HEADER: usize = 13;
/// The most bytes of a frame that errand reads.
pub const MAX_FRAME: usize = 80 << 20;

/// The id is a request's, except in `Ask`, `Answer` and `Withdraw`.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Request,
    Reply,
    Failure,
    Cancel,
    /// A piece of a request's input or output. Empty input is its end.
    Data,
    Errors,
    /// The receiver has taken pieces, and so has room for more.
    More,
    /// Something that happened apart from the streams, such as a job's event or a terminal's new size.
    Event,
    /// errand calls a tool or a policy of the client's.
    Ask,
    Answer,
    Withdraw,
}

const KINDS: [Kind; 11] = {
    use Kind::*;
    [Request, Reply, Failure, Cancel, Data, Errors, More, Event, Ask, Answer, Withdraw]
};

pub struct Frame {
    pub kind: Kind,
    pub id: u32,
    pub json: Bytes,
    pub data: Bytes,
}

impl Frame {
    /// What a `Failure` says.
    pub fn message(&self) -> String {
        let failure: serde_json::Value = serde_json::from_slice(&self.json).unwrap_or_default();
        failure["message"].as_str().unwrap_or_default().into()
    }

    pub fn encode(self) -> impl Buf {
        let mut header = BytesMut::with_capacity(HEADER);
        header.put_u8(self.kind as u8);
        for number in [self.id, self.json.len() as u32, self.data.len() as u32] {
            header.put_u32(number);
        }
        header.chain(self.json).chain(self.data)
    }
}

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
