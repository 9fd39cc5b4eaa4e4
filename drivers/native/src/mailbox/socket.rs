//! The mailbox as a Unix socket.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use errand_contract::mailbox::{Letter, MAX_REQUEST};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use super::MAX_PENDING;

/// The most connections at once. Further ones are accepted and closed immediately.
const MAX_CONNECTIONS: usize = 512;

/// The longest path that fits a socket's address on every system.
const MAX_ADDRESS: usize = 99;

pub(super) fn bind(run_dir: &str) -> io::Result<UnixListener> {
    let path = format!("{run_dir}/rpc.sock");
    if path.len() <= MAX_ADDRESS {
        return UnixListener::bind(path);
    }
    if !cfg!(target_os = "linux") {
        return Err(io::Error::other("the path is too long for a socket: set a shorter TMPDIR"));
    }
    let dir = File::open(run_dir)?;
    UnixListener::bind(format!("/proc/self/fd/{}/rpc.sock", dir.as_raw_fd()))
}

/// Serves callers until it is dropped, which closes their connections.
pub(super) async fn serve(listener: UnixListener, letters: mpsc::Sender<Letter>) {
    let budget = Arc::new(Semaphore::new(MAX_PENDING));
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(serve_connection(stream, letters.clone(), budget.clone()));
            }
            Ok(_) => {}
            // Descriptors have run out, and the caller waits in the backlog until some are free.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn serve_connection(
    stream: UnixStream,
    letters: mpsc::Sender<Letter>,
    budget: Arc<Semaphore>,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let length = stream.read_u32().await?;
        if length as usize > MAX_REQUEST {
            // Refuse, and discard the body: a client reads the reply only after sending it all.
            stream.write_u32(0).await?;
            tokio::io::copy(&mut (&mut stream).take(length.into()), &mut tokio::io::sink()).await?;
            continue;
        }
        let _share = budget.acquire_many(length).await.map_err(io::Error::other)?;
        let mut request = vec![0; length as usize];
        stream.read_exact(&mut request).await?;
        let (letter, answer) = Letter::new(request.into());
        let _ = letters.send(letter).await;
        let reply = answer.await.unwrap_or_default();
        let header = u32::try_from(reply.len()).map_err(io::Error::other)?.to_be_bytes();
        stream.write_all_buf(&mut bytes::Buf::chain(&header[..], reply)).await?;
    }
}
