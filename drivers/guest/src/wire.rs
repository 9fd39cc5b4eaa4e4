//! The protocol between the host and the guest. Both sides use this one implementation of it.
//!
//! [`frame`] is the format, and an [`Outbox`] holds the frames that wait to be written. A [`Stream`]
//! is one conversation, with its flow control, and [`Request`] lists what can start one. The
//! protocol is private to errand, and may change in any release.

mod chunks;
pub mod frame;
mod lanes;
mod messages;
mod outbox;
mod stream;

pub use self::chunks::{Chunks, write_chunks};
pub use self::lanes::{Download, Upload, pump};
pub use self::messages::{
    FetchedHead, Hello, Lines, ListingHead, NewsHead, Request, VERSION, decode, encode,
    read_record, write_record,
};
pub use self::outbox::Outbox;
pub use self::stream::{CancelOnDrop, Stream};
