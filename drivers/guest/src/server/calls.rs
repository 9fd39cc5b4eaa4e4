//! File operations and searches.

use std::sync::Arc;

use bytes::Bytes;
use errand_contract::{Error, ErrorKind, Page, Result};
use errand_native::{files, search};
use tokio::io::AsyncReadExt;
use tokio_util::task::TaskTracker;

use crate::wire::frame::Lane;
use crate::wire::{Download, Lines, Request, Stream, Upload, encode, pump, write_record};

pub(super) async fn serve(
    request: Request,
    stream: &Arc<Stream>,
    scratch_dir: &str,
    tasks: &TaskTracker,
) -> Result<()> {
    let mut answer = Upload::new(stream.clone(), Lane::Main);
    let value = match request {
        Request::Stat(path, links) => encode(&files::stat(&path, links).await?),
        Request::Read(request) => {
            let path = request.path.clone();
            let (file, mut head) = (files::read(request).await?, Vec::new());
            write_record(&mut head, &file.stat).map_err(|why| Error::io(&path, &why))?;
            let sent = pump(head.as_slice().chain(file.data), answer).await;
            return sent.map_err(|why| Error::io(path, &why));
        }
        Request::ReadLines(request) => {
            let Page { lines, total_lines, size, head, .. } = files::read_lines(request).await?;
            encode(&Lines { total_lines, size, head, text: lines.concat().into() })
        }
        Request::Write(request) => {
            let data = Box::pin(Download::new(stream.clone(), Lane::Main));
            encode(&files::write(request, data, scratch_dir, tasks).await?)
        }
        Request::List(path) => encode(&Bytes::from(files::list(&path).await?.join("\0"))),
        Request::Remove(path) => encode(&files::remove(&path).await?),
        Request::Rename(from, to) => encode(&files::rename(&from, &to, scratch_dir, tasks).await?),
        Request::Search(request) => encode(&search::search_host(request).await?),
        _ => Err(Error::new(ErrorKind::Invalid, "that is no file operation")),
    }?;
    // If this fails, the host no longer wants the answer.
    let _ = tokio::io::AsyncWriteExt::write_all(&mut answer, &value).await;
    Ok(())
}
