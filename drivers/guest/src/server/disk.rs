//! The bulk operations of checkpoints. Each blocks a thread, which stops when its stream ends.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::sync::Arc;

use errand_contract::disk::{Disk, Fetched, Listing};
use errand_contract::{Error, Result};
use errand_native::blocking;
use errand_native::disk::ThisDisk;
use tokio_util::io::SyncIoBridge;
use tokio_util::task::TaskTracker;

use crate::wire::frame::{Lane, MAX_DATA};
use crate::wire::{
    Download, FetchedHead, ListingHead, Request, Stream, Upload, read_record, write_record,
};

pub(super) async fn serve(
    request: Request,
    stream: &Arc<Stream>,
    tasks: &TaskTracker,
) -> Result<()> {
    let input = SyncIoBridge::new(Download::new(stream.clone(), Lane::Main));
    let output = SyncIoBridge::new(Upload::new(stream.clone(), Lane::Main));
    let counted = tasks.token();
    blocking(move || {
        let (_counted, mut output) = (counted, BufWriter::with_capacity(MAX_DATA, output));
        let mut input = BufReader::with_capacity(MAX_DATA, input);
        answer(request, &mut input, &mut output).and_then(|()| output.flush()).map_err(failed)
    })
    .await
}

fn failed(why: io::Error) -> Error {
    Error::io("the target's files", &why)
}

fn answer(request: Request, input: &mut impl Read, output: &mut impl Write) -> io::Result<()> {
    match request {
        Request::RealPath(path) => {
            write_record(output, &ThisDisk.real_path(&path).map_err(io::Error::other)?)
        }
        Request::Survey { dirs, above, most } => {
            let survey = ThisDisk.list(&dirs, above, most).map_err(io::Error::other)?;
            write_record(output, &survey.began)?;
            survey.listings.into_iter().try_for_each(|Listing { mode, entries, ignores }| {
                let count = entries.as_ref().map(Vec::len);
                write_record(output, &ListingHead { mode, entries: count, ignores })?;
                entries.iter().flatten().try_for_each(|entry| write_record(output, entry))
            })
        }
        Request::Fetch { files, most } => {
            let mut send = |file| {
                let (head, content) = match file {
                    Fetched::Content(bytes) => (FetchedHead::Content(bytes.len() as u64), bytes),
                    Fetched::Gone => (FetchedHead::Gone, Vec::new()),
                    Fetched::Unreadable => (FetchedHead::Unreadable, Vec::new()),
                };
                write_record(output, &head)
                    .and_then(|()| output.write_all(&content))
                    .map_err(failed)
            };
            ThisDisk.fetch(&files, most, &mut send).map_err(io::Error::other)
        }
        Request::Change { root, steps } => {
            let mut content = |_| {
                let mut bytes = vec![0; read_record(input, 16).map_err(failed)?];
                input.read_exact(&mut bytes).map(|()| bytes).map_err(failed)
            };
            let failures =
                ThisDisk.change(&root, &steps, &mut content).map_err(io::Error::other)?;
            write_record(output, &failures)
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}
