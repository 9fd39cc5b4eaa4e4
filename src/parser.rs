//! Parses web pages, PDFs, office files and pictures. The input controls how deep a parser recurses
//! and how much it allocates, so each input is parsed in a separate process.

mod document;
mod formats;
#[cfg(feature = "documents")]
mod html;
mod isolate;
#[cfg(feature = "documents")]
mod office;
#[cfg(feature = "documents")]
mod pdf;
mod picture;

use std::time::Duration;

use errand_core::Settings;

pub(crate) use self::document::Document;
pub(crate) use self::formats::{Format, decode};
pub use self::picture::Image;
pub(crate) use self::picture::is_picture;

errand_core::define_keys! { KEYS:
    MAX_BYTES = "web.max_bytes", Integer, "20000000",
        "The largest page that `web_extract` takes, after decompression, and the largest picture, PDF, office file or notebook.";
    TIMEOUT = "web.timeout", Number, "30",
        "The seconds allowed for a search, for fetching a page, and for converting a page, a picture, a PDF or an office file.";
}

/// Parses documents and pictures, with limits on each input's size and parsing time.
#[derive(Clone, Copy)]
pub(crate) struct Parser {
    pub max_bytes: usize,
    pub timeout: Duration,
}

impl Parser {
    pub(crate) fn new(settings: &Settings) -> errand_core::Result<Self> {
        Ok(Self { max_bytes: settings.get(&MAX_BYTES)?, timeout: settings.seconds(&TIMEOUT)? })
    }

    /// The error is a clause that says why `body` cannot be read. Dropping the future stops the work.
    pub(crate) async fn document(self, format: Format, body: &[u8]) -> Result<Document, String> {
        isolate::parse(isolate::Task::Document(format, self.timeout), body, self.timeout).await
    }

    /// Like `document`, for a picture. It is returned in a form that model APIs accept.
    pub(crate) async fn picture(self, body: &[u8]) -> Result<Image, String> {
        if body.len() > self.max_bytes {
            return Err(self.too_large());
        }
        if !is_picture(body) {
            return Err("it is not a PNG, JPEG, GIF or WebP".into());
        }
        let fitted: picture::EncodedImage =
            isolate::parse(isolate::Task::Picture, body, self.timeout).await?;
        fitted.try_into()
    }

    pub(crate) fn too_large(self) -> String {
        format!("it is over {} bytes ({})", self.max_bytes, MAX_BYTES.name)
    }
}
