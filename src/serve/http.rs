//! `errand serve --http`: sandboxes for E2B's SDKs and for MCP clients.
//!
//! `server` accepts connections, and `routing` checks each request and passes it on: to `api` if it is
//! about sandboxes as a whole, or to one `sandbox`. The `registry` holds the sandboxes, each of which is
//! a session, and ends them on time. `records` keeps on disk what a restarted server must know.

mod api;
mod connect;
mod network;
mod options;
mod records;
mod refusal;
mod registry;
mod routing;
mod sandbox;
mod server;
mod templates;
mod unread;

pub use self::options::Options;
pub use self::server::Server;
