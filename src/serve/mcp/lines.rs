//! Reads the client's messages. A request that cannot be read gets an error, since its client would
//! otherwise wait for ever.

use std::io;
use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};
use regex::bytes::Regex;
use rmcp::ErrorData;
use rmcp::model::{ClientJsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::async_rw::{JsonRpcMessageCodec, JsonRpcMessageCodecError};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio_util::codec::Decoder;

const MAX_LINE: usize = 16 << 20;
/// A longer line is parsed on another thread.
const SHORT_LINE: usize = 64 << 10;
/// How much of each end of a line is searched for its id.
const END: usize = 1024;

pub enum Line {
    /// With its size in bytes.
    Message(ClientJsonRpcMessage, usize),
    /// The error reply to send for a request that cannot be read.
    Refused(ServerJsonRpcMessage),
    /// Neither a message nor anything that can be answered.
    Noise,
}

/// The next line, or `None` at the end of the input.
pub async fn read(input: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Line>> {
    let (mut line, mut oversized) = (Vec::new(), false);
    while !line.ends_with(b"\n") {
        if line.len() == MAX_LINE {
            oversized = true;
            line.drain(END..MAX_LINE - END);
        }
        let room = (MAX_LINE - line.len()) as u64;
        if input.take(room).read_until(b'\n', &mut line).await? == 0 {
            return Ok(None);
        }
    }
    Ok(Some(if oversized {
        let why = "Nothing ran: the request is larger than 16 MiB. Send its content in parts.";
        refusal(&line, ErrorData::invalid_request(why, None)).unwrap_or(Line::Noise)
    } else if line.len() <= SHORT_LINE {
        parse(line)
    } else {
        tokio::task::spawn_blocking(move || parse(line)).await?
    }))
}

fn parse(line: Vec<u8>) -> Line {
    let ends = [&line[..line.len().min(END)], &line[line.len().saturating_sub(END)..]].concat();
    let (size, numbers) = (line.len(), errand::check_numbers(&line));
    match JsonRpcMessageCodec::default().decode(&mut BytesMut::from(Bytes::from(line))) {
        Ok(Some(message)) => match (message, numbers) {
            (ClientJsonRpcMessage::Request(request), Err(why)) => {
                let error = ErrorData::invalid_params(format!("Nothing ran: {why}."), None);
                Line::Refused(ServerJsonRpcMessage::error(error, Some(request.id)))
            }
            (message, _) => Line::Message(message, size),
        },
        Err(JsonRpcMessageCodecError::Serde(why)) if why.is_data() => {
            let error = ErrorData::invalid_request("Invalid request", None);
            Line::Refused(ServerJsonRpcMessage::error(error, id_of(&ends)))
        }
        Err(JsonRpcMessageCodecError::Serde(why)) => {
            let why = numbers.err().unwrap_or(format!(
                "the request cannot be read ({why}). Send valid Unicode, and JSON that is nested less than 128 deep"
            ));
            let why = format!("Nothing ran: {why}.");
            refusal(&ends, ErrorData::parse_error(why, None)).unwrap_or(Line::Noise)
        }
        Ok(None) | Err(_) => Line::Noise,
    }
}

fn refusal(line: &[u8], error: ErrorData) -> Option<Line> {
    Some(Line::Refused(ServerJsonRpcMessage::error(error, Some(id_of(line)?))))
}

/// The id of a request, whether it stands before `params` or after.
fn id_of(line: &[u8]) -> Option<RequestId> {
    static ID: LazyLock<Regex> = LazyLock::new(|| {
        let (other, id) = (r#""\w+"\s*:\s*"[^"]*""#, r#""id"\s*:\s*(-?\d+|"(?:[^"\\]|\\.)*")"#);
        let (first, last) = (
            format!(r"^\s*\{{\s*(?:{other}\s*,\s*)*{id}\s*,"),
            format!(r"{id}\s*(?:,\s*{other}\s*)*\}}\s*$"),
        );
        Regex::new(&format!("(?-u){first}|{last}")).expect("a valid pattern")
    });
    serde_json::from_slice(ID.captures(line)?.extract::<1>().1[0]).ok()
}
