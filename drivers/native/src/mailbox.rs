//! The serving side of a [mailbox](errand_contract::mailbox), as a socket or as files. The caller
//! is not trusted, so the memory that its requests take is limited.

mod files;
mod socket;

use std::io;

use errand_contract::mailbox::{Letter, MAX_REQUEST};
use tokio::net::UnixListener;
use tokio::sync::mpsc;

/// The most bytes of requests that await a reply. Further requests stay unread until there is room.
const MAX_PENDING: usize = 2 * MAX_REQUEST;

pub(crate) enum Mailbox {
    Socket(UnixListener),
    Files(files::Directory),
}

impl Mailbox {
    pub(crate) fn socket(run_dir: &str) -> io::Result<Self> {
        socket::bind(run_dir).map(Self::Socket)
    }

    pub(crate) fn files(run_dir: &str) -> io::Result<Self> {
        files::Directory::create(run_dir).map(Self::Files)
    }

    /// Serves callers until it is dropped.
    pub(crate) async fn serve(self, letters: mpsc::Sender<Letter>) {
        match self {
            Self::Socket(listener) => socket::serve(listener, letters).await,
            Self::Files(directory) => directory.serve(letters).await,
        }
    }
}
