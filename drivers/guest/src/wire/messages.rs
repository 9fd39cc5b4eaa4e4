//! What the host asks for, and how each answer is laid out. Values are encoded with postcard.

use std::io::{self, Read, Write};

use bytes::Bytes;
use errand_contract::disk::Step;
use errand_contract::{
    Error, ErrorKind, ExecRequest, LinesRequest, Links, ReadRequest, Result, SearchRequest,
    WriteRequest,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::frame::{BULK_WINDOW, PROCESS_WINDOW, SOCKET_WINDOW};

/// A guest serves only a host that has the same version. The last number counts the changes to the
/// protocol within a release.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "-4");

/// The host's first frame.
#[derive(Deserialize, Serialize)]
pub struct Hello {
    /// The variables that processes inherit, each as `NAME=VALUE` and a NUL.
    pub environment: Bytes,
    /// Where a process starts if its request names no directory.
    pub cwd: String,
    /// Whether the sandbox's memory is limited.
    pub has_memory_limit: bool,
    /// Whether commands must be kept from tracing the guest. The host assumes that the guest is
    /// idle between requests, so a command must not be able to act through it.
    pub is_untraceable: bool,
}

/// What opens a stream. Unless a variant says otherwise, the answer is the value that the backend's
/// method of the same name returns, on the main lane.
#[derive(Deserialize, Serialize)]
pub enum Request {
    /// The lanes are the process's streams. Its start and its exit have frames of their own.
    Exec(ExecRequest),
    /// Describes a path.
    Stat(String, Links),
    /// The answer is a record with the file's `Stat`, and then its bytes.
    Read(ReadRequest),
    /// The answer is a [`Lines`].
    ReadLines(LinesRequest),
    /// The content follows on the main lane.
    Write(WriteRequest),
    /// The answer is bytes: the names, with a NUL between each two.
    List(String),
    /// Removes a path.
    Remove(String),
    /// Moves the first path to the second.
    Rename(String, String),
    /// Searches a tree.
    Search(SearchRequest),
    /// Connects to this port. The main lane is the connection.
    Dial(u16),
    /// Opens this port, or another. The `Started` frame tells which.
    Listen(u16),
    /// Stands for the listeners of all published names, as `Listen` does for one port.
    Arrivals,
    /// Accepts the next connection from the listener whose stream has this id. The main lane is the
    /// connection, as for `Dial`. The mail lane holds its destination, and the errors lane ends
    /// once its client has gone.
    Accept(u32),
    /// Starts the DNS server.
    ServeDns,
    /// Waits for the DNS server's next question.
    NextLookup,
    /// Publishes this name with these ports.
    Publish(String, Vec<u16>),
    /// Shows this mark to the other guests.
    Mark(String),
    /// The answer is a record with this path, after its links are resolved.
    RealPath(String),
    /// The answer is records: the time, and for each directory a [`ListingHead`] and its entries.
    Survey {
        /// The directories.
        dirs: Vec<Vec<u8>>,
        /// How many entries may be listed.
        most: usize,
    },
    /// The answer is a [`NewsHead`] record, and then two records for each path. The first holds the
    /// path and its entry. The second holds its content, if that is [sent
    /// ahead](NewsHead::MAX_AHEAD).
    News {
        /// The outermost directories.
        roots: Vec<Vec<u8>>,
        /// The cursor of the last answer.
        since: u64,
    },
    /// The answer, for each file, is a record with a [`FetchedHead`], and then the content.
    Fetch {
        /// The files.
        files: Vec<Vec<u8>>,
        /// The most bytes of each.
        most: u64,
    },
    /// Each step's content follows, in chunks. The answer is a record with the failures.
    Change {
        /// The directory that the steps' paths start from.
        root: Vec<u8>,
        /// The steps.
        steps: Vec<Step>,
    },
}

impl Request {
    /// How far a sender may be ahead of its receiver on each of the stream's lanes, in bytes.
    pub fn window(&self) -> usize {
        match self {
            Self::Exec(_) => PROCESS_WINDOW,
            Self::Dial(_) | Self::Accept(_) => SOCKET_WINDOW,
            Self::Listen(_) | Self::Arrivals => 0,
            _ => BULK_WINDOW,
        }
    }
}

/// A page of a file, with its lines joined.
#[derive(Deserialize, Serialize)]
pub struct Lines {
    /// How many lines the file has.
    pub total_lines: u64,
    /// How many bytes the file has.
    pub size: u64,
    /// The file's first bytes.
    pub head: Bytes,
    /// The lines. One that was cut has no newline, but is as long as a line may be.
    pub text: Bytes,
}

/// The start of a directory's listing. Its entries follow as separate records.
#[derive(Deserialize, Serialize)]
pub struct ListingHead {
    /// The directory's own mode.
    pub mode: u32,
    /// How many entries follow. `None` if it cannot be listed.
    pub entries: Option<usize>,
    /// Whether its changes will be reported.
    pub is_watched: bool,
}

/// The start of the answer to `News`. The changed paths follow as separate records.
#[derive(Deserialize, Serialize)]
pub struct NewsHead {
    /// The target's clock before the paths were described, in nanoseconds since 1970.
    pub began: i64,
    /// The value that the next request passes as `since`.
    pub cursor: u64,
    /// How many paths follow. `None` if what has changed is not known.
    pub paths: Option<usize>,
}

impl NewsHead {
    /// The most bytes of file content that are sent along with the list of changes. Sending a few
    /// small files saves the round trip of fetching them.
    pub const MAX_AHEAD: usize = 128 << 10;
}

/// The start of the answer for one fetched file.
#[derive(Deserialize, Serialize)]
pub enum FetchedHead {
    /// Its bytes follow, in chunks.
    Content,
    /// Nothing has the name any more.
    Gone,
    /// It cannot be read as a regular file.
    Unreadable,
}

/// The bytes of `value`.
pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|why| Error::new(ErrorKind::Invalid, why.to_string()))
}

/// The value that `bytes` hold.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|why| {
        let why = format!("the target's reply makes no sense: {why}");
        Error::new(ErrorKind::Other, why).after_start()
    })
}

/// Writes a record: a length, followed by the encoded value.
pub fn write_record(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let bytes = encode(value).map_err(io::Error::other)?;
    to.write_all(&(bytes.len() as u32).to_be_bytes())?;
    to.write_all(&bytes)
}

/// Reads a record of up to `most` bytes.
pub fn read_record<T: DeserializeOwned>(from: &mut dyn Read, most: usize) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    // A record longer than `most` is truncated here, and then fails to decode.
    let mut bytes = vec![0; most.min(u32::from_be_bytes(length) as usize)];
    from.read_exact(&mut bytes)?;
    decode(&bytes).map_err(io::Error::other)
}
