//! Files that `read_file` does not give as their own text: pictures, PDFs and notebooks.

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::{Backend, ErrorKind, Page};

use super::content::get;
use super::explain;
use super::work::offload_large;
use crate::parser::{CELL_MARK, Document, Format, Image, PAGE_MARK, is_picture};
use crate::targets::seen::{Version, Whole};
use crate::{Call, ToolError};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Picture,
    Pdf,
    Notebook,
}

pub(super) enum Extracted {
    Picture(Image),
    Text(Document),
    /// With a clause that says why.
    Unreadable(String),
}

impl Kind {
    /// Text may start as a GIF does, so a picture must also have a byte that text has not.
    pub(super) fn of(path: &str, head: &[u8]) -> Option<Self> {
        if is_picture(head) && (!head.starts_with(b"GIF") || head.contains(&0)) {
            Some(Self::Picture)
        } else if head.starts_with(b"%PDF-") {
            Some(Self::Pdf)
        } else {
            has_ending(path, "ipynb").then_some(Self::Notebook)
        }
    }

    /// Reads the file of which `page` is a part.
    pub(super) async fn read(
        self,
        call: &Call,
        backend: &dyn Backend,
        path: &str,
        page: &Page,
    ) -> Result<Extracted, ToolError> {
        let parser = call.parser;
        if page.size > parser.max_bytes as u64 {
            return Ok(Extracted::Unreadable(parser.too_large()));
        }
        let bytes = match get(backend, path, parser.max_bytes, true).await {
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                return Ok(Extracted::Unreadable(parser.too_large()));
            }
            bytes => bytes.map_err(|error| explain(backend, error))?,
        };
        let extracted = match self {
            Self::Picture => parser.picture(&bytes).await.map(Extracted::Picture),
            Self::Pdf => {
                let format = Format::Pdf { with_headings: true };
                parser.document(format, &bytes).await.map(Extracted::Text)
            }
            Self::Notebook => parser.document(Format::Notebook, &bytes).await.map(Extracted::Text),
        };
        if extracted.is_ok() {
            let whole = offload_large(bytes.len(), move || Whole::of(&bytes)).await;
            call.target.seen.record(path, Version::Whole(whole));
        }
        Ok(extracted.unwrap_or_else(Extracted::Unreadable))
    }
}

pub(super) fn has_ending(path: &str, ending: &str) -> bool {
    path.rsplit_once('.').is_some_and(|(_, own)| own.eq_ignore_ascii_case(ending))
}

/// Shows a notebook's picture, which is in base64.
pub(super) async fn show(call: &Call, picture: &str) {
    let data = BASE64_STANDARD.decode(picture).unwrap_or_default();
    if let Err(why) = call.show_image(&data).await {
        call.context.notice_once(why.to_string());
    }
}

/// Whether `content` is what `read_file` made of a file like `path`, and would destroy it.
pub(super) fn is_extracted(path: &str, content: &str) -> bool {
    let marks = [("pdf", PAGE_MARK), ("ipynb", CELL_MARK)];
    let mark = marks.into_iter().find(|(ending, _)| has_ending(path, ending));
    mark.is_some_and(|(_, mark)| content.lines().any(|line| line.starts_with(mark)))
}
