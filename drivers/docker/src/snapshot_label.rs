//! The label of a snapshot's image. Format 1 is [`Saved`], as JSON in hexadecimal, since the
//! engines read a quoted label in different ways.

use bollard::models::{ImageConfig, ImageInspect};
use serde::{Deserialize, Serialize};

pub const LABEL: &str = "errand.snapshot";
pub const FORMAT: u32 = 1;

#[derive(Clone, Deserialize, Serialize)]
pub struct Saved {
    pub format: u32,
    pub id: String,
    /// The config of the original image. A commit replaces it with errand's own.
    pub config: ImageConfig,
    /// The directories that were mounts.
    pub mounts: Vec<String>,
    /// The scratch directories of the connections that were open.
    pub scratch: Vec<String>,
}

impl Saved {
    pub fn of(image: &ImageInspect) -> Option<Self> {
        let label = image.config.as_ref()?.labels.as_ref()?.get(LABEL)?;
        serde_json::from_slice(&hex::decode(label).ok()?)
            .ok()
            .filter(|it: &Self| it.format == FORMAT)
    }

    pub fn prefix(&self) -> String {
        format!(".errand-snapshot/{}", self.id)
    }
}
