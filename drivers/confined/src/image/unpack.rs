//! Unpacks archives into layers, and checks each against its digest. Everything here blocks.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use errand_core::{Error, OpenRequest, Progress, ProgressSink, Result};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::store::{Config, FORMAT, Image, Store, at, digest};
use crate::preparation::unavailable;

/// Docker's own limit. Snapshots need room above it.
const MAX_LAYERS: usize = 127;
const PIECE: usize = 256 << 10;

/// An OCI image's config file.
#[derive(Deserialize)]
pub struct Description {
    #[serde(default)]
    config: Option<Config>,
    rootfs: Filesystem,
    architecture: Option<String>,
}

#[derive(Deserialize)]
struct Filesystem {
    /// The digest of each layer's archive, once that is decompressed.
    diff_ids: Vec<String>,
}

impl Description {
    pub fn digests(&self) -> &[String] {
        &self.rootfs.diff_ids
    }
}

/// What images call this machine's processor.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

#[derive(Clone)]
pub struct Unpacker {
    pub store: Store,
    name: String,
    progress: ProgressSink,
    closing: CancellationToken,
    bytes: Arc<AtomicU64>,
}

/// Takes gzip or zstd off a stream, if it has one.
pub fn decompressed<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut input = BufReader::with_capacity(PIECE, input);
    Ok(match input.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(input)?),
        _ => Box::new(input),
    })
}

impl Unpacker {
    pub fn new(store: &Store, name: String, request: &OpenRequest) -> Self {
        let (progress, closing) = (request.progress.clone(), request.closing.clone());
        Self { store: store.clone(), name, progress, closing, bytes: Arc::default() }
    }

    pub fn refuse(&self, why: impl std::fmt::Display) -> Error {
        unavailable(format!("cannot unpack the image {}: {why}", self.name))
    }

    pub fn describe(&self, config_file: &[u8], layers: usize) -> Result<Description> {
        let found: Description = serde_json::from_slice(config_file)
            .map_err(|why| self.refuse(format!("its config is damaged: {why}")))?;
        let processor =
            found.architecture.as_deref().filter(|it| !it.is_empty() && *it != architecture());
        match found.digests().len() {
            _ if let Some(other) = processor => Err(self.refuse(format!(
                "it is built for {other:.20}, and this machine is {}",
                architecture()
            ))),
            count if count != layers => {
                Err(self.refuse("its config and its manifest list different layers"))
            }
            1..=MAX_LAYERS => Ok(found),
            count => {
                Err(self
                    .refuse(format!("it has {count} layers, and errand takes 1 to {MAX_LAYERS}")))
            }
        }
    }

    fn layer_name(&self, digest_of_archive: &str) -> String {
        digest((digest_of_archive, &self.store.tools.ids.maps))
    }

    pub fn has(&self, digest_of_archive: &str) -> bool {
        self.store.layers().join(self.layer_name(digest_of_archive)).exists()
    }

    /// Unpacks one layer and returns its archive's digest, which must match `expected` if given.
    pub fn layer(&self, archive: impl Read, expected: Option<&str>) -> Result<String> {
        let (draft, tools) = (self.store.draft()?, &self.store.tools);
        let mut command = tools.command("unpack", std::slice::from_ref(&draft));
        let mut child =
            command.as_std_mut().stdin(Stdio::piped()).spawn().map_err(at(&tools.guest))?;
        let fed = child.stdin.take().map(|stdin| self.feed(archive, stdin));
        let output = child.wait_with_output().map_err(at(&tools.guest))?;
        let unpacked = tools.judge(output, &format!("unpack the image {}", self.name));
        let outcome = match (fed, unpacked) {
            (Some(Err(why)), _) if why.kind() != io::ErrorKind::BrokenPipe => Err(self.refuse(why)),
            (_, Err(why)) => Err(why),
            (Some(Ok(found)), _) if expected.is_none_or(|it| it == found) => {
                // Sync before the rename, so that a published layer is complete even after a crash.
                #[cfg(target_os = "linux")]
                let _ = std::fs::File::open(self.store.layers()).map(rustix::fs::syncfs);
                self.store.publish(&draft, &self.layer_name(&found)).map(|()| found)
            }
            _ => Err(self.refuse("a layer does not match its digest, so the image is damaged")),
        };
        if draft.exists() {
            let _ = tools.command("remove", &[draft]).as_std_mut().output();
        }
        outcome
    }

    fn feed(&self, archive: impl Read, mut to: impl Write) -> io::Result<String> {
        let (mut archive, mut hash, mut piece) =
            (decompressed(archive)?, Sha256::new(), vec![0; PIECE]);
        loop {
            let length = archive.read(&mut piece)?;
            if self.closing.is_cancelled() {
                return Err(io::Error::other("the session closed"));
            } else if length == 0 {
                return Ok(format!("sha256:{}", hex::encode(hash.finalize())));
            }
            hash.update(&piece[..length]);
            to.write_all(&piece[..length])?;
            let before = self.bytes.fetch_add(length as u64, Ordering::Relaxed);
            if before >> 22 != (before + length as u64) >> 22 || before == 0 {
                self.report(None);
            }
        }
    }

    fn report(&self, total: Option<u64>) {
        let done = self.bytes.load(Ordering::Relaxed);
        (self.progress)(Progress::new(format!("unpacking {}", self.name), done, total));
    }

    pub fn finish(&self, digests: &[String], description: Option<&Description>) -> Image {
        self.report(Some(self.bytes.load(Ordering::Relaxed)));
        // overlayfs refuses a layer twice. The higher of the two hides all of the lower.
        let last =
            digests.iter().enumerate().filter(|(index, it)| !digests[index + 1..].contains(it));
        Image {
            format: FORMAT,
            name: self.name.clone(),
            layers: last.map(|(_, it)| self.layer_name(it)).collect(),
            snapshots: 0,
            config: description.and_then(|it| it.config.clone()).unwrap_or_default(),
        }
    }
}
