//! The text of each kind of document.

use std::time::Duration;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};

use super::document::Document;

#[derive(Serialize, Deserialize)]
pub(crate) enum Format {
    Pdf {
        with_headings: bool,
    },
    /// A Word document, a PowerPoint presentation or a spreadsheet.
    Office,
    Html {
        url: String,
        charset: Option<String>,
    },
}

impl Format {
    pub(crate) fn is_office_name(name: &str) -> bool {
        const ENDINGS: [&str; 9] =
            ["docx", "docm", "pptx", "pptm", "xlsx", "xlsm", "xlsb", "xls", "ods"];
        name.rsplit_once('.')
            .is_some_and(|(_, own)| ENDINGS.iter().any(|it| own.eq_ignore_ascii_case(it)))
    }
}

#[cfg(feature = "documents")]
pub(super) fn parse(format: Format, body: &[u8], limit: Duration) -> Result<Document, String> {
    match format {
        Format::Pdf { with_headings } => super::pdf::read(body, with_headings, limit),
        Format::Office => super::office::read(body),
        Format::Html { url, charset } => {
            let charset = charset.and_then(|name| Encoding::for_label(name.as_bytes()));
            super::html::read(
                &decode(body, charset),
                &url.parse().map_err(|_| "its URL is broken")?,
            )
        }
    }
}

#[cfg(not(feature = "documents"))]
pub(super) fn parse(_: Format, _: &[u8], _: Duration) -> Result<Document, String> {
    Err("this errand was built without its cargo feature `documents`".into())
}

/// Decodes by the byte order mark, or else by `declared`, or else by guessing from the bytes.
pub(crate) fn decode(body: &[u8], declared: Option<&'static Encoding>) -> String {
    let encoding = declared.unwrap_or_else(|| {
        let Err(fault) = str::from_utf8(body) else { return UTF_8 };
        let sample = &body[..body.len().min(fault.valid_up_to() + (64 << 10))];
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(sample, false);
        detector.guess(None, Utf8Detection::Deny)
    });
    encoding.decode(body).0.into_owned()
}
