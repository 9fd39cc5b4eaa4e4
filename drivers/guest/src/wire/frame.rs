//! The frames between host and guest: `[length: u32][stream: u32][kind: u8][lane: u8][payload]`,
//! big-endian.
//!
//! Stream 0 is the connection itself. Any other begins with the host's `Open`, and ends with the
//! guest's `Done` or `Fail`. Each of its lanes carries bytes in both directions, and a sender
//! may be at most one window ahead of the receiver's `Credit`.

use bytes::{Buf, BufMut, Bytes, BytesMut};

const HEADER: usize = 10;

/// The most bytes in one `Data` frame. This bounds how long one stream can delay another.
pub const MAX_DATA: usize = 64 << 10;

/// The most bytes of an error.
const MAX_FAILURE: usize = 1 << 20;

/// The most bytes of a request, with its variables and files.
pub const MAX_REQUEST: usize = 256 << 20;

/// The flow-control window of each lane of a process, in bytes.
pub const PROCESS_WINDOW: usize = 256 << 10;

/// The flow-control window of a connection, in bytes.
pub const SOCKET_WINDOW: usize = 1 << 20;

/// The flow-control window of an operation, in bytes.
pub const BULK_WINDOW: usize = 2 << 20;

/// What a frame means. The guest sends only those up to `Bye`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes of a lane.
    Data = 1,
    /// A lane has no more bytes.
    End,
    /// The sender of a lane may send this many more bytes.
    Credit,
    /// Nobody reads this lane any more.
    Unwanted,
    /// A heartbeat. The guest answers each one with its own.
    Ping,
    /// The process runs, with this pid; or the socket is open, with a listener's port.
    Started,
    /// Three bytes: whether a signal ended the process, its code or signal, whether it timed out.
    Exited,
    /// The stream has ended successfully.
    Done,
    /// The stream has ended with this error.
    Fail,
    /// The host asks the guest to end everything and to exit. The guest says when it has.
    Bye,
    /// The environment for processes.
    Hello,
    /// A request, which starts a stream.
    Open,
    /// Abandon the operation, or end the process's tree.
    Cancel,
    /// Send this signal.
    Signal,
    /// The terminal's rows and columns.
    Resize,
}

/// One of a stream's byte channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Stdin and stdout, or an operation's upload and download.
    Main,
    /// Stderr.
    Errors,
    /// What the process wrote to its side channel.
    Side,
    /// A script's requests to the host, and their replies.
    Mail,
}

impl Lane {
    /// Every lane, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::Main, Self::Errors, Self::Side, Self::Mail];
}

/// Which side a frame comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    /// The host, which may send every kind.
    Host,
    /// The guest, which the host does not trust.
    Guest,
}

/// A frame that has arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The id of its stream.
    pub stream: u32,
    /// What it means.
    pub kind: Kind,
    /// The lane that it is about, if its kind is about one.
    pub lane: Lane,
    /// What it carries.
    pub payload: Bytes,
}

/// How the other side broke the protocol.
pub type Violation = &'static str;

/// The bytes of a frame.
pub fn encode(stream: u32, kind: Kind, lane: Lane, payload: &[u8]) -> Vec<u8> {
    encode_in(Vec::new(), stream, kind, lane, payload)
}

/// Like `encode`, but reuses the allocation of `frame`.
pub(super) fn encode_in(
    mut frame: Vec<u8>,
    stream: u32,
    kind: Kind,
    lane: Lane,
    payload: &[u8],
) -> Vec<u8> {
    frame.clear();
    frame.reserve(HEADER + payload.len());
    frame.put_u32(payload.len() as u32);
    frame.put_u32(stream);
    frame.put_slice(&[kind as u8, lane as u8]);
    frame.put_slice(payload);
    frame
}

/// Takes the first frame off `buffer`, if all of it is there. A bad header is refused at once.
pub fn decode(buffer: &mut BytesMut, sender: Sender) -> Result<Option<Frame>, Violation> {
    let Some(mut header) = buffer.get(..HEADER) else { return Ok(None) };
    let (length, stream) = (header.get_u32() as usize, header.get_u32());
    let (kind, lengths) = match header.get_u8() {
        1 => (Kind::Data, 1..=MAX_DATA),
        2 => (Kind::End, 0..=0),
        3 => (Kind::Credit, 4..=4),
        4 => (Kind::Unwanted, 0..=0),
        5 => (Kind::Ping, 0..=0),
        6 => (Kind::Started, 4..=4),
        7 => (Kind::Exited, 3..=3),
        8 => (Kind::Done, 0..=0),
        9 => (Kind::Fail, 1..=MAX_FAILURE),
        10 => (Kind::Bye, 0..=0),
        11 if sender == Sender::Host => (Kind::Hello, 1..=MAX_REQUEST),
        12 if sender == Sender::Host => (Kind::Open, 1..=MAX_REQUEST),
        13 if sender == Sender::Host => (Kind::Cancel, 0..=0),
        14 if sender == Sender::Host => (Kind::Signal, 1..=1),
        15 if sender == Sender::Host => (Kind::Resize, 4..=4),
        _ => return Err("a frame of an unknown kind"),
    };
    let lane = *Lane::ALL.get(usize::from(header.get_u8())).ok_or("a frame on an unknown lane")?;
    if !lengths.contains(&length) {
        return Err("a frame of an impossible size");
    }
    if buffer.len() < HEADER + length {
        return Ok(None);
    }
    buffer.advance(HEADER);
    Ok(Some(Frame { stream, kind, lane, payload: buffer.split_to(length).freeze() }))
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
        fn frames_survive_any_split(payloads in vec(vec(any::<u8>(), 1..40), 1..8), step in 1..50usize) {
            let frames = payloads.iter().map(|payload| encode(3, Kind::Data, Lane::Mail, payload));
            let (mut buffer, mut decoded) = (BytesMut::new(), Vec::new());
            for piece in frames.collect::<Vec<_>>().concat().chunks(step) {
                buffer.extend_from_slice(piece);
                while let Some(frame) = decode(&mut buffer, Sender::Guest).unwrap() {
                    prop_assert_eq!((frame.stream, frame.kind, frame.lane), (3, Kind::Data, Lane::Mail));
                    decoded.push(frame.payload.to_vec());
                }
            }
            prop_assert_eq!(decoded, payloads);
        }

        #[test]
        fn an_oversized_frame_is_refused_by_its_header(length in (1u32 << 20) + 1.., kind: u8) {
            let header = [&length.to_be_bytes()[..], &[0, 0, 0, 1, kind, 0]].concat();
            prop_assert!(decode(&mut BytesMut::from(&header[..]), Sender::Guest).is_err());
        }
    }
}
