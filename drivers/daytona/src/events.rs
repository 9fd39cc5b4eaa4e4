//! Reads the server-sent events that carry a process's output.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Deserialize;

/// The most bytes of one event.
const MAX_EVENT: usize = 16 << 20;

#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// Some output. A stream that is resumed at `cursor` goes on after it.
    Output { is_stderr: bool, data: Bytes, cursor: String },
    /// Output was dropped before we read it.
    Evicted,
    /// The stream failed on Daytona's side.
    Failed(String),
    /// There is no more output.
    End,
}

/// Turns one connection's bytes into events. An event that is cut short is never given.
#[derive(Default)]
pub(crate) struct Parser {
    line: Vec<u8>,
    name: Vec<u8>,
    data: Vec<u8>,
}

impl Parser {
    /// The events that `chunk` completes, or why the stream cannot be trusted.
    pub fn feed(&mut self, mut chunk: &[u8]) -> Result<Vec<Event>, String> {
        let mut events = Vec::new();
        while !chunk.is_empty() {
            let end = memchr::memchr(b'\n', chunk);
            let (part, rest) = chunk.split_at(end.map_or(chunk.len(), |end| end + 1));
            if self.line.len() + self.data.len() + part.len() > MAX_EVENT {
                return Err(format!("an event is over {MAX_EVENT} bytes"));
            }
            self.line.extend_from_slice(part);
            if end.is_some() {
                events.extend(self.end_line()?);
                self.line.clear();
            }
            chunk = rest;
        }
        Ok(events)
    }

    fn end_line(&mut self) -> Result<Option<Event>, String> {
        if let Some(name) = self.line.strip_prefix(b"event:") {
            self.name = name.trim_ascii().to_vec();
        } else if let Some(data) = self.line.strip_prefix(b"data:") {
            self.data.extend_from_slice(data);
        } else if self.line.trim_ascii().is_empty() {
            return decode(&std::mem::take(&mut self.name), &std::mem::take(&mut self.data));
        }
        Ok(None)
    }
}

fn decode(name: &[u8], data: &[u8]) -> Result<Option<Event>, String> {
    #[derive(Deserialize)]
    struct Frame {
        channel: String,
        cursor: String,
        data: String,
    }
    #[derive(Default, Deserialize)]
    struct StreamFailure {
        message: String,
    }
    Ok(match name {
        b"log" => {
            let frame: Frame = serde_json::from_slice(data).map_err(|_| "a frame is malformed")?;
            let data = BASE64_STANDARD.decode(frame.data).map_err(|_| "a frame is not base64")?;
            let is_stderr = !matches!(frame.channel.as_str(), "stdout" | "pty");
            Some(Event::Output { is_stderr, data: data.into(), cursor: frame.cursor })
        }
        b"warning" => Some(Event::Evicted),
        b"error" => Some(Event::Failed(
            serde_json::from_slice::<StreamFailure>(data).unwrap_or_default().message,
        )),
        b"eof" => Some(Event::End),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: &[u8] = b": ping\n\nid: 1\r\nevent: log\r\ndata: {\"channel\":\"stdout\",\r\n\
        data: \"cursor\":\"c1\",\"data\":\"AP8K\"}\r\n\r\nevent:state\ndata:{}\n\nevent:eof\ndata:{}\n\n";

    #[test]
    fn events_are_the_same_wherever_the_stream_is_split() {
        for size in 1..=STREAM.len() {
            let mut parser = Parser::default();
            let events: Vec<_> =
                STREAM.chunks(size).flat_map(|c| parser.feed(c).unwrap()).collect();
            let data = Bytes::from_static(b"\0\xff\n");
            let output = Event::Output { is_stderr: false, data, cursor: "c1".into() };
            assert_eq!(events, [output, Event::End], "in chunks of {size}");
        }
    }

    #[test]
    fn an_event_that_is_cut_short_is_not_given() {
        assert_eq!(Parser::default().feed(b"event: eof\ndata: {}\n").unwrap(), []);
    }

    #[test]
    fn a_frame_that_cannot_be_read_fails_the_stream() {
        assert!(Parser::default().feed(b"event: log\ndata: {}\n\n").is_err());
        assert!(Parser::default().feed(&vec![b'x'; MAX_EVENT + 1]).is_err());
    }
}
