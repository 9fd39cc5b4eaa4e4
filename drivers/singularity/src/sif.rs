//! Reads the config that a SIF file keeps of the OCI image from which it was built. Apptainer
//! itself applies only the environment variables.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;

/// The positions in the header of the number of descriptors, and of their table's offset.
const COUNT_AT: usize = 88;
const TABLE_AT: usize = 96;
const DESCRIPTOR: usize = 585;
/// The positions in a descriptor of its object's offset, size and name.
const OFFSET_AT: usize = 17;
const SIZE_AT: usize = 25;
const NAME_AT: usize = 73;

const MAX_DESCRIPTORS: u64 = 1024;
const MAX_CONFIG: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct OciConfig {
    pub user: String,
    pub working_dir: String,
    pub entrypoint: Option<Vec<String>>,
    env: Option<Vec<String>>,
}

impl OciConfig {
    /// Reads the config. Returns `None` for a directory, or a SIF built only from a definition
    /// file.
    pub fn of(image: &Path) -> Option<Self> {
        let file = File::open(image).ok()?;
        let read = |offset: u64, size: usize| {
            let mut bytes = vec![0; size];
            file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
        };
        let number =
            |bytes: &[u8], at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let header = read(0, 128).filter(|header| header[32..].starts_with(b"SIF_MAGIC"))?;
        let count = number(&header, COUNT_AT)?.min(MAX_DESCRIPTORS) as usize;
        let table = read(number(&header, TABLE_AT)?, count * DESCRIPTOR)?;
        let mut descriptors = table.chunks_exact(DESCRIPTOR);
        let found = descriptors.find(|it| it[NAME_AT..].starts_with(b"oci-config.json\0"))?;
        let size = number(found, SIZE_AT)?.min(MAX_CONFIG) as usize;
        serde_json::from_slice(&read(number(found, OFFSET_AT)?, size)?).ok()
    }

    /// The name or the id of the image's user, unless that is root.
    pub fn plain_user(&self) -> Option<&str> {
        errand_core::images::plain_user(&self.user)
    }

    pub fn home(&self) -> Option<&str> {
        self.env.iter().flatten().find_map(|variable| variable.strip_prefix("HOME="))
    }
}
