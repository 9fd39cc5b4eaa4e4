//! The guest as a [`Disk`]. Each answer is checked, since a restore acts on the paths in it.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use bytes::Bytes;
use errand_guest::wire::frame::MAX_DATA;
use errand_guest::wire::{
    Chunks, FetchedHead, ListingHead, NewsHead, Request, read_record, write_chunks,
};
use errand_native::disk::MAX_THREADS;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::call::{Call, SMALL};
use super::link::Link;
use crate::disk::{
    Content, Data, Disk, Entry, Failures, Fetched, Listing, MAX_NEWS, News, Step, Survey, Take,
};
use crate::{Error, Result};

const SUBJECT: &str = "the target's files";
/// The most bytes of a path, a name or a link's target.
const MAX_PATH: usize = 4096;

/// The target's disk, reached through the guest.
pub(super) struct RemoteDisk {
    pub link: Link,
    pub runtime: Handle,
    pub abandoned: CancellationToken,
    /// File contents that arrived with the last news. They were read after their entries were, so
    /// they can answer a fetch. The next listing may be newer, and clears them.
    pub ahead: Mutex<HashMap<Vec<u8>, Bytes>>,
    /// The request for changed paths that `expect_news` has already sent.
    pub expected: Mutex<Option<Call>>,
}

/// Blocking `Read` and `Write` over an operation's answer and upload.
struct Streams<'a>(&'a RemoteDisk, Call);

impl RemoteDisk {
    fn wait<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let done = self.runtime.block_on(self.abandoned.run_until_cancelled(work));
        done.unwrap_or_else(|| Err(io::Error::other("the work was abandoned")))
    }

    /// Starts an operation, and reads its answer.
    fn ask<T>(
        &self,
        request: Request,
        read: impl FnOnce(&mut dyn BufRead) -> io::Result<T>,
    ) -> Result<T> {
        let is_news = |_: &mut Call| matches!(request, Request::News { .. });
        let expected = self.expected.lock().take_if(is_news);
        let streams = Streams(self, expected.map_or_else(|| self.link.request(&request), Ok)?);
        read(&mut BufReader::with_capacity(MAX_DATA, streams)).map_err(failed)
    }
}

impl Read for Streams<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.wait(self.1.answer.read(buffer))
    }
}

impl Write for Streams<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.wait(self.1.upload.write(data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Disk for RemoteDisk {
    fn real_path(&self, path: &str) -> Result<Vec<u8>> {
        self.ask(Request::RealPath(path.into()), |answer| {
            let real: Vec<u8> = read_record(answer, SMALL + MAX_PATH)?;
            ensure_valid(real.starts_with(b"/") && !real.contains(&0)).map(|()| real)
        })
    }

    fn list(&self, dirs: &[Vec<u8>], most: usize) -> Result<Survey> {
        self.ahead.lock().clear();
        self.ask(Request::Survey { dirs: dirs.into(), most }, |answer| {
            let (began, mut listings) = (read_record(answer, SMALL)?, Vec::new());
            // The guest may pass `most`, since each of its threads can finish one more directory of
            // that size.
            let mut room = most.saturating_add(1).saturating_mul(MAX_THREADS + 1);
            while !answer.fill_buf()?.is_empty() {
                ensure_valid(listings.len() < dirs.len())?;
                listings.push(listing(answer, &mut room)?);
            }
            ensure_valid(listings.len() >= dirs.len().min(1)).map(|()| Survey { began, listings })
        })
    }

    fn news(&self, roots: &[Vec<u8>], since: u64) -> Result<News> {
        self.ask(Request::News { roots: roots.into(), since }, |answer| {
            let NewsHead { began, cursor, paths } = read_record(answer, SMALL)?;
            ensure_valid(paths.is_none_or(|count| count <= MAX_NEWS))?;
            let (mut ahead, mut room) = (HashMap::new(), NewsHead::MAX_AHEAD);
            let next = |_| {
                let (path, entry) = change(answer)?;
                if let Some(content) = read_record::<Option<Bytes>>(answer, SMALL + room)? {
                    room = room.saturating_sub(content.len());
                    ahead.insert(path.clone(), content);
                }
                Ok((path, entry))
            };
            let changed =
                paths.map(|count| (0..count).map(next).collect::<io::Result<_>>()).transpose()?;
            *self.ahead.lock() = ahead;
            Ok(News { began, cursor, changed })
        })
    }

    fn expect_news(&self, roots: &[Vec<u8>], since: u64) {
        // This only sends the request early, so ignore a failure. `Disk::news` then sends the
        // request itself, and reports the error.
        *self.expected.lock() =
            self.link.request(&Request::News { roots: roots.into(), since }).ok();
    }

    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()> {
        let known = |path| self.ahead.lock().remove(path).filter(|it| it.len() as u64 <= most);
        if let Some(all) = files.iter().map(known).collect::<Option<Vec<_>>>() {
            return all
                .iter()
                .try_for_each(|it| take(Fetched::Content(Data::Stream(&mut &it[..]))));
        }
        self.ask(Request::Fetch { files: files.into(), most }, |answer| {
            files.iter().try_for_each(|_| file(answer, most, take))
        })
    }

    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures> {
        let request = Request::Change { root: root.into(), steps: steps.into() };
        let mut streams = Streams(self, self.link.request(&request)?);
        let mut upload = BufWriter::with_capacity(MAX_DATA, &mut streams);
        let mut is_open = true;
        for index in 0..steps.len() {
            content(index, &mut |mut data| {
                is_open = write_chunks(&mut upload, &mut data).is_ok();
                Ok(())
            })?;
            // If a write fails, the answer says why.
            if !is_open {
                break;
            }
        }
        drop(upload);
        let (count, failures): Failures = read_record(&mut streams, MAX_DATA).map_err(failed)?;
        ensure_valid(failures.iter().all(|(index, _)| *index < steps.len())).map_err(failed)?;
        Ok((count, failures))
    }
}

fn failed(why: io::Error) -> Error {
    Error::io(SUBJECT, &why)
}

fn ensure_valid(is_sound: bool) -> io::Result<()> {
    is_sound.then_some(()).ok_or_else(|| io::Error::other("the target's answer makes no sense"))
}

fn listing(answer: &mut dyn Read, room: &mut usize) -> io::Result<Listing> {
    let ListingHead { mode, entries, is_watched } = read_record(answer, SMALL)?;
    ensure_valid(entries.is_none_or(|count| count <= *room))?;
    *room -= entries.unwrap_or(0);
    let entries = entries.map(|count| (0..count).map(|_| entry(answer)).collect());
    Ok(Listing { mode, entries: entries.transpose()?, is_watched })
}

fn entry(answer: &mut dyn Read) -> io::Result<Entry> {
    let entry = read_record(answer, SMALL + 2 * MAX_PATH)?;
    ensure_valid(is_plain(&entry)).map(|()| entry)
}

fn is_plain(Entry { name, link, .. }: &Entry) -> bool {
    let is_path = matches!(&name[..], b"" | b"." | b"..") || name.contains(&b'/');
    !is_path && !name.contains(&0) && !link.contains(&0)
}

fn change(answer: &mut dyn Read) -> io::Result<(Vec<u8>, Option<Entry>)> {
    let (path, entry): (Vec<u8>, Option<Entry>) = read_record(answer, SMALL + 4 * MAX_PATH)?;
    let name = path.rsplit(|byte| *byte == b'/').next();
    ensure_valid(entry.as_ref().is_none_or(|it| is_plain(it) && name == Some(&it.name)))?;
    Ok((path, entry))
}

fn file(answer: &mut dyn Read, most: u64, take: Take) -> io::Result<()> {
    let taken = match read_record(answer, SMALL)? {
        FetchedHead::Gone => take(Fetched::Gone),
        FetchedHead::Unreadable => take(Fetched::Unreadable),
        FetchedHead::Content => {
            let mut chunks = Chunks::new(answer, most);
            take(Fetched::Content(Data::Stream(&mut chunks))).map_err(io::Error::other)?;
            return chunks.skip_the_rest();
        }
    };
    taken.map_err(io::Error::other)
}
