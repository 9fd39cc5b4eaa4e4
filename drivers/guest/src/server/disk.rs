//! The bulk operations of checkpoints. Each blocks a thread, which stops when its stream ends.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::sync::Arc;

use bytes::Bytes;
use errand_contract::disk::{Data, Disk, Entry, Fetched, Listing, News};
use errand_contract::{Error, FileKind, Result, Stat};
use errand_native::blocking;
use errand_native::disk::ThisDisk;
use tokio_util::io::SyncIoBridge;
use tokio_util::task::TaskTracker;

use crate::wire::frame::{Lane, MAX_DATA};
use crate::wire::{
    Chunks, Download, FetchedHead, ListingHead, NewsHead, Request, Stream, Upload, write_chunks,
    write_record,
};

/// If more paths than this have changed, no file's content is sent with their list.
const FEW: usize = 32;

pub(super) async fn serve(
    disk: ThisDisk,
    request: Request,
    stream: &Arc<Stream>,
    tasks: &TaskTracker,
) -> Result<()> {
    // This request comes before and after every call. When there is little to report, answer it
    // here, since handing it to a thread would take longer than the work.
    if matches!(request, Request::News { .. }) && disk.has_few_changes() {
        let mut bytes = Vec::new();
        answer(&disk, request, &mut io::empty(), &mut bytes).map_err(failed)?;
        let mut output = Upload::new(stream.clone(), Lane::Main);
        return tokio::io::AsyncWriteExt::write_all(&mut output, &bytes).await.map_err(failed);
    }
    let input = SyncIoBridge::new(Download::new(stream.clone(), Lane::Main));
    let output = SyncIoBridge::new(Upload::new(stream.clone(), Lane::Main));
    let counted = tasks.token();
    blocking(move || {
        let (_counted, mut output) = (counted, BufWriter::with_capacity(MAX_DATA, output));
        let mut input = BufReader::with_capacity(MAX_DATA, input);
        answer(&disk, request, &mut input, &mut output)
            .and_then(|()| output.flush())
            .map_err(failed)
    })
    .await
}

fn failed(why: io::Error) -> Error {
    Error::io("the target's files", &why)
}

fn read_ahead(
    disk: &ThisDisk,
    (path, entry): &(Vec<u8>, Option<Entry>),
    room: &mut usize,
) -> Option<Bytes> {
    let is_file = |it: &&Entry| Stat::new(it.mode, 0, 0).kind == FileKind::File;
    let size =
        entry.as_ref().filter(is_file).map(|it| it.stamp.size).filter(|it| *it < *room as u64)?;
    let mut content = None;
    let mut keep = |fetched: Fetched| {
        if let Fetched::Content(mut data) = fetched {
            let mut bytes = Vec::with_capacity(size as usize + 1);
            // If the size has changed since the file was described, leave the file to a later
            // fetch.
            content =
                data.read_to_end(&mut bytes).ok().filter(|it| *it as u64 == size).map(|_| bytes);
        }
        Ok(())
    };
    disk.fetch(std::slice::from_ref(path), size + 1, &mut keep).ok()?;
    *room -= size as usize;
    content.map(Bytes::from)
}

fn answer(
    disk: &ThisDisk,
    request: Request,
    input: &mut impl Read,
    output: &mut impl Write,
) -> io::Result<()> {
    match request {
        Request::RealPath(path) => {
            write_record(output, &disk.real_path(&path).map_err(io::Error::other)?)
        }
        Request::Survey { dirs, most } => {
            let survey = disk.list(&dirs, most).map_err(io::Error::other)?;
            write_record(output, &survey.began)?;
            survey.listings.into_iter().try_for_each(|Listing { mode, entries, is_watched }| {
                let count = entries.as_ref().map(Vec::len);
                write_record(output, &ListingHead { mode, entries: count, is_watched })?;
                entries.iter().flatten().try_for_each(|entry| write_record(output, entry))
            })
        }
        Request::News { roots, since } => {
            let News { began, cursor, changed } =
                disk.news(&roots, since).map_err(io::Error::other)?;
            let paths = changed.as_ref().map(Vec::len);
            write_record(output, &NewsHead { began, cursor, paths })?;
            let mut room = if paths.is_some_and(|it| it <= FEW) { NewsHead::MAX_AHEAD } else { 0 };
            changed.iter().flatten().try_for_each(|change| {
                write_record(output, change)?;
                write_record(output, &read_ahead(disk, change, &mut room))
            })
        }
        Request::Fetch { files, most } => {
            let mut send = |file: Fetched| {
                let sent = match file {
                    Fetched::Content(mut data) => write_record(output, &FetchedHead::Content)
                        .and_then(|()| write_chunks(output, &mut data)),
                    Fetched::Gone => write_record(output, &FetchedHead::Gone),
                    Fetched::Unreadable => write_record(output, &FetchedHead::Unreadable),
                };
                sent.map_err(failed)
            };
            disk.fetch(&files, most, &mut send).map_err(io::Error::other)
        }
        Request::Change { root, steps } => {
            let failures = disk.change(&root, &steps, &mut |_, take| {
                let mut chunks = Chunks::new(input, u64::MAX);
                take(Data::Stream(&mut chunks))?;
                chunks.skip_the_rest().map_err(failed)
            });
            write_record(output, &failures.map_err(io::Error::other)?)
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}
