//! Reads an image that is a file: what `docker save` writes, an OCI layout as an archive or as a
//! directory, or a plain archive of a root filesystem. All of this blocks.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use errand_core::Result;
use serde_json::Value;

use super::store::Image;
use super::unpack::{Unpacker, architecture, decompressed};

const MAX_JSON: u64 = 16 << 20;
/// How many links, or indexes inside indexes, are followed.
const MAX_DEPTH: usize = 8;

enum Member {
    /// Its offset and its size.
    File(u64, u64),
    Link(PathBuf),
}

struct Archive {
    path: PathBuf,
    /// `None` for a directory.
    members: Option<HashMap<PathBuf, Member>>,
}

/// Normalizes a path, so that it has no `.`, no `..` and no leading slash.
fn normal(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

impl Archive {
    fn new(path: &Path) -> io::Result<Self> {
        if path.is_dir() {
            return Ok(Self { path: path.into(), members: None });
        }
        let (mut archive, mut members) = (tar::Archive::new(File::open(path)?), HashMap::new());
        for entry in archive.entries_with_seek()? {
            let entry = entry?;
            let name = normal(&entry.path()?);
            let member = match entry.link_name()? {
                Some(target) => Member::Link(normal(&name.with_file_name(&*target))),
                None => Member::File(entry.raw_file_position(), entry.size()),
            };
            members.insert(name, member);
        }
        Ok(Self { path: path.into(), members: Some(members) })
    }

    fn open(&self, name: &str) -> io::Result<io::Take<File>> {
        let mut path = normal(name.as_ref());
        let Some(members) = &self.members else {
            return Ok(File::open(self.path.join(path))?.take(u64::MAX));
        };
        for _ in 0..MAX_DEPTH {
            match members.get(&path) {
                Some(Member::Link(target)) => path.clone_from(target),
                Some(Member::File(offset, size)) => {
                    let mut file = File::open(&self.path)?;
                    return file.seek(SeekFrom::Start(*offset)).map(|_| file.take(*size));
                }
                None => break,
            }
        }
        Err(io::Error::other(format!("it lacks {name:.200}")))
    }

    fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(name)?.take(MAX_JSON).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn json(&self, name: &str) -> io::Result<Value> {
        Ok(serde_json::from_slice(&self.read(name)?)?)
    }

    /// The names of the config file and of the layers. `None` for a root filesystem.
    fn contents(&self) -> io::Result<Option<(String, Vec<String>)>> {
        let several = || io::Error::other("it holds several images: save just one");
        let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        if let Ok(saved) = self.json("manifest.json")
            && saved[0]["Config"].is_string()
        {
            let layers = items(&saved[0]["Layers"]).iter().map(text).collect();
            return if saved[1].is_null() {
                Ok(Some((text(&saved[0]["Config"]), layers)))
            } else {
                Err(several())
            };
        } else if self.open("oci-layout").is_err() {
            return Ok(None);
        }
        let blob =
            |descriptor: &Value| format!("blobs/{}", text(&descriptor["digest"]).replace(':', "/"));
        let mut manifest = self.json("index.json")?;
        for _ in 0..MAX_DEPTH {
            if manifest["layers"].is_array() {
                return Ok(Some((
                    blob(&manifest["config"]),
                    items(&manifest["layers"]).iter().map(blob).collect(),
                )));
            }
            let mut fitting = items(&manifest["manifests"]);
            fitting.retain(|it| {
                it["platform"]["architecture"].as_str().is_none_or(|it| it == architecture())
            });
            fitting.dedup_by_key(|it| text(&it["digest"]));
            manifest = match &fitting[..] {
                [one] => self.json(&blob(one))?,
                [] => break,
                _ => return Err(several()),
            };
        }
        Err(io::Error::other(format!("it has no image for {}", architecture())))
    }
}

pub fn unpack(unpacker: &Unpacker, path: &Path) -> Result<Image> {
    let draft = unpacker.store.draft()?;
    let outcome = match open(path, &draft) {
        Ok(archive) => unpack_layers(unpacker, &archive),
        Err(why) => Err(unpacker.refuse(format!(
            "it is no tar archive, plain or compressed with gzip or zstd ({:.100})",
            why.to_string().escape_debug().to_string()
        ))),
    };
    let _ = std::fs::remove_file(draft);
    outcome
}

/// Opens an archive. A compressed one has no random access, so it is first decompressed to `draft`.
fn open(path: &Path, draft: &Path) -> io::Result<Archive> {
    Archive::new(path).or_else(|_| {
        io::copy(&mut decompressed(File::open(path)?)?, &mut File::create(draft)?)?;
        Archive::new(draft)
    })
}

fn unpack_layers(unpacker: &Unpacker, archive: &Archive) -> Result<Image> {
    let refuse = |why| unpacker.refuse(why);
    let Some((config, layers)) = archive.contents().map_err(refuse)? else {
        let digest = unpacker.layer(File::open(&archive.path).map_err(refuse)?, None)?;
        return Ok(unpacker.finish(&[digest], None));
    };
    let description = unpacker.describe(&archive.read(&config).map_err(refuse)?, layers.len())?;
    for (name, digest) in layers.iter().zip(description.digests()) {
        if !unpacker.has(digest) {
            unpacker.layer(archive.open(name).map_err(refuse)?, Some(digest))?;
        }
    }
    Ok(unpacker.finish(description.digests(), Some(&description)))
}
