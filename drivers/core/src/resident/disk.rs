//! The guest as a [`Disk`]. Its side, and the layout of each record, is `guest/disk.py`.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use bytes::{Buf, BufMut};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::call::{Call, terminated};
use super::frame::MAX_DATA;
use super::link::Link;
use crate::contract::disk::{
    Content, DRAFT, Disk, Entry, Failures, Fetched, Ignores, Listing, MAX_FAILURES, MOVED_ON,
    Stamp, Step, Survey, Take,
};
use crate::{Error, Result};

const SUBJECT: &str = "the target's files";
/// The most bytes of a path, a name or a link's target.
const MAX_PATH: usize = 4096;

pub(super) struct Remote {
    pub link: Link,
    pub runtime: Handle,
    pub abandoned: CancellationToken,
}

/// An operation's two streams, for a thread that may block.
struct Streams<'a>(&'a Remote, Call);

impl Remote {
    fn wait<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let done = self.runtime.block_on(self.abandoned.run_until_cancelled(work));
        done.unwrap_or_else(|| Err(io::Error::other("the work was abandoned")))
    }

    /// Starts an operation on `paths`, and reads its answer.
    fn ask<T>(
        &self,
        (operation, args): (&str, Value),
        paths: &[Vec<u8>],
        read: impl FnOnce(&mut dyn BufRead) -> io::Result<T>,
    ) -> Result<T> {
        let mut call = self.link.request(operation, &args)?;
        // If the operation has failed, reading its answer says why.
        let _ = self.wait(async {
            call.upload.write_all(&terminated(paths)).await?;
            call.upload.shutdown().await
        });
        read(&mut BufReader::with_capacity(MAX_DATA, Streams(self, call))).map_err(failed)
    }
}

impl Read for Streams<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.wait(self.1.download.read(buffer))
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

impl Disk for Remote {
    fn real_path(&self, path: &str) -> Result<Vec<u8>> {
        self.ask(("disk.real_path", path.into()), &[], |answer| {
            let mut real = Vec::new();
            answer.take(MAX_PATH as u64).read_to_end(&mut real)?;
            sound(real.starts_with(b"/") && !real.contains(&0)).map(|()| real)
        })
    }

    fn list(&self, dirs: &[Vec<u8>], above: usize, most: usize) -> Result<Survey> {
        let args = json!({
            "above": above,
            "most": most,
            "ignore_files": Ignores::FILES,
            "ignore_bytes": Ignores::MAX_BYTES,
        });
        self.ask(("disk.list", args), dirs, |answer| {
            let (began, mut listings) = (i64::from_be_bytes(fixed(answer)?), Vec::new());
            // The last directory may have as many entries as all before it.
            let mut room = most.saturating_mul(2).saturating_add(1);
            while !answer.fill_buf()?.is_empty() {
                sound(listings.len() < dirs.len())?;
                listings.push(listing(answer, &mut room)?);
            }
            sound(listings.len() >= dirs.len().min(above + 1)).map(|()| Survey { began, listings })
        })
    }

    fn fetch(&self, files: &[Vec<u8>], most: u64, take: Take) -> Result<()> {
        self.ask(("disk.fetch", most.into()), files, |answer| {
            files.iter().try_for_each(|_| take(file(answer, most)?).map_err(io::Error::other))
        })
    }

    fn change(&self, root: &[u8], steps: &[Step], content: Content) -> Result<Failures> {
        let args = json!({
            "root_bytes": root.len(),
            "steps": steps.len(),
            "draft": String::from_utf8_lossy(DRAFT),
            "moved_on": MOVED_ON,
            "max_failures": MAX_FAILURES,
        });
        let mut streams = Streams(self, self.link.request("disk.change", &args)?);
        let mut upload = BufWriter::with_capacity(MAX_DATA, &mut streams);
        // If a write fails, the reply says why.
        let mut sent = upload.write_all(root);
        for (index, step) in steps.iter().enumerate() {
            if sent.is_ok() {
                let data = content(index)?;
                sent = upload.write_all(&head(step, &data)).and_then(|()| upload.write_all(&data));
            }
        }
        drop(upload);
        let reply = self.wait(async { Ok(streams.1.reply.get::<Failures>().await) });
        let (count, failures) = reply.map_err(failed)??;
        sound(failures.iter().all(|(index, _)| *index < steps.len())).map_err(failed)?;
        Ok((count, failures))
    }
}

fn failed(why: io::Error) -> Error {
    Error::io(SUBJECT, &why)
}

fn sound(is_sound: bool) -> io::Result<()> {
    is_sound.then_some(()).ok_or_else(|| io::Error::other("the target's answer makes no sense"))
}

fn fixed<const N: usize>(answer: &mut dyn Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    answer.read_exact(&mut bytes).map(|()| bytes)
}

fn bytes(answer: &mut dyn Read, length: usize, most: usize) -> io::Result<Vec<u8>> {
    sound(length <= most)?;
    let mut bytes = vec![0; length];
    answer.read_exact(&mut bytes).map(|()| bytes)
}

fn listing(answer: &mut dyn BufRead, room: &mut usize) -> io::Result<Listing> {
    let head = &mut &fixed::<21>(answer)?[..];
    let (mode, length, is_repository) = (head.get_u32(), head.get_i64(), head.get_u8() != 0);
    let mut text = || bytes(answer, head.get_u32() as usize, Ignores::MAX_BYTES);
    let ignores = Ignores { is_repository, texts: [text()?, text()?] };
    let Ok(length) = u64::try_from(length) else {
        return Ok(Listing { mode, entries: None, ignores });
    };
    let (mut block, mut entries) = (answer.take(length), Vec::new());
    while block.limit() > 0 {
        sound(*room > 0)?;
        *room -= 1;
        entries.push(entry(&mut block)?);
    }
    Ok(Listing { mode, entries: Some(entries), ignores })
}

fn entry(block: &mut dyn Read) -> io::Result<Entry> {
    let head = &mut &fixed::<40>(block)?[..];
    let (mode, inode, size) = (head.get_u32(), head.get_u64(), head.get_u64());
    let stamp = Stamp { inode, size, modified: head.get_i64(), changed: head.get_i64() };
    let name = bytes(block, head.get_u16().into(), 1024)?;
    let link = bytes(block, head.get_u16().into(), MAX_PATH)?;
    let is_path = matches!(&name[..], b"" | b"." | b"..") || name.contains(&b'/');
    sound(!is_path && !name.contains(&0) && !link.contains(&0))?;
    Ok(Entry { name, mode, stamp, link })
}

fn file(answer: &mut dyn BufRead, most: u64) -> io::Result<Fetched> {
    let mut content = Vec::new();
    loop {
        match i32::from_be_bytes(fixed(answer)?) {
            0 => return Ok(Fetched::Content(content)),
            -1 => return Ok(Fetched::Gone),
            ..0 => return Ok(Fetched::Unreadable),
            length => {
                let room = usize::try_from(most).unwrap_or(usize::MAX) - content.len();
                content.append(&mut bytes(answer, length as usize, room)?);
            }
        }
    }
}

/// All of a step but its content.
fn head(step: &Step, content: &[u8]) -> Vec<u8> {
    let mut head = vec![step.action as u8];
    head.put_u32(step.mode);
    head.put_u8(step.expected.is_some().into());
    let expected = step.expected.map(|it| [it.inode, it.size, it.modified as u64]);
    expected.unwrap_or_default().into_iter().for_each(|number| head.put_u64(number));
    head.put_u32(step.path.len() as u32);
    head.put_u64(content.len() as u64);
    head.put_slice(&step.path);
    head
}
