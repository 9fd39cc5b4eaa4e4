//! The frames between host and guest: `[length: u32][stream: u32][kind: u8][lane: u8][payload]`,
//! big-endian. The format is private, since each host brings its own guest.
//!
//! Stream 0 is the connection itself. Any other begins with the host's `Open`, and ends with the
//! guest's `Reply` or `Fail`. Each of its lanes carries bytes in both directions, and a sender
//! may be at most one window ahead of the receiver's `Credit`.

use bytes::{Buf, BufMut, Bytes, BytesMut};

const HEADER: usize = 10;

/// The most bytes in one `Data` frame. This bounds how long one stream can delay another.
pub(crate) const MAX_DATA: usize = 64 << 10;

/// The most bytes in any frame from the guest.
const MAX_PAYLOAD: usize = 1 << 20;

/// The flow-control window of each lane of a process, in bytes.
pub(crate) const PROCESS_WINDOW: usize = 256 << 10;

/// The flow-control window of an operation, in bytes.
pub(crate) const BULK_WINDOW: usize = 2 << 20;

/// What a frame means. The guest sends only those up to `Fail`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Bytes of a lane.
    Data = 1,
    /// A lane has no more bytes. Any payload says that it was cut short.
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
    /// The stream's result, as JSON.
    Reply,
    /// The stream's error, as a JSON pair of kind and message.
    Fail,
    /// The environment for processes.
    Hello,
    /// An operation's name, its JSON arguments and any attachments, each after its length.
    Open,
    /// Abandon the operation, or end the process's tree.
    Cancel,
    /// Send this signal.
    Signal,
    /// The terminal's rows and columns.
    Resize,
    /// End everything, and exit.
    Bye,
}

/// One of a stream's byte channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Stdin and stdout, or an operation's upload and download.
    Main,
    /// Stderr.
    Errors,
    /// What the process wrote to its side channel.
    Side,
    /// Letters and their replies.
    Mail,
}

impl Lane {
    pub const ALL: [Self; 4] = [Self::Main, Self::Errors, Self::Side, Self::Mail];
}

/// A frame from the guest.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub stream: u32,
    pub kind: Kind,
    pub lane: Lane,
    pub payload: Bytes,
}

/// How the guest broke the protocol.
pub(crate) type Violation = &'static str;

pub(crate) fn encode(stream: u32, kind: Kind, lane: Lane, payload: &[u8]) -> Bytes {
    let mut frame = BytesMut::with_capacity(HEADER + payload.len());
    frame.put_u32(payload.len() as u32);
    frame.put_u32(stream);
    frame.put_slice(&[kind as u8, lane as u8]);
    frame.put_slice(payload);
    frame.freeze()
}

/// Takes the first frame off `buffer`, if all of it is there. A bad header is refused at once.
pub(crate) fn decode(buffer: &mut BytesMut) -> Result<Option<Frame>, Violation> {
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
        8 => (Kind::Reply, 1..=MAX_PAYLOAD),
        9 => (Kind::Fail, 1..=MAX_PAYLOAD),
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
                while let Some(frame) = decode(&mut buffer).unwrap() {
                    prop_assert_eq!((frame.stream, frame.kind, frame.lane), (3, Kind::Data, Lane::Mail));
                    decoded.push(frame.payload.to_vec());
                }
            }
            prop_assert_eq!(decoded, payloads);
        }

        #[test]
        fn an_oversized_frame_is_refused_by_its_header(length in (1u32 << 20) + 1.., kind: u8) {
            let header = [&length.to_be_bytes()[..], &[0, 0, 0, 1, kind, 0]].concat();
            prop_assert!(decode(&mut BytesMut::from(&header[..])).is_err());
        }
    }
}
