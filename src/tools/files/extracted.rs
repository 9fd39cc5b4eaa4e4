//! Files that `read_file` converts before it returns them: pictures, PDFs, office files and
//! notebooks.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::{Backend, ErrorKind, Page};

use super::content::get;
use super::encoding::{BOM, decode};
use super::explain;
use super::notebook::Notebook;
use super::work::offload_large;
use crate::parser::{Document, Format, Image, is_picture};
use crate::targets::seen::{Fingerprint, Version};
use crate::{Call, ToolError};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Picture,
    Pdf,
    Office,
    Notebook,
}

pub(super) enum Extracted {
    Picture(Image),
    Text(Arc<Document>),
    /// The file could not be converted. The string is a clause that says why.
    Unreadable(String),
}

impl Kind {
    /// Detects a file's kind. Plain text can start with `GIF`, so a GIF must also contain a NUL.
    pub(super) fn of(path: &str, head: &[u8]) -> Option<Self> {
        if is_picture(head) && (!head.starts_with(b"GIF") || head.contains(&0)) {
            Some(Self::Picture)
        } else if head.starts_with(b"%PDF-") {
            Some(Self::Pdf)
        } else if Format::is_office_name(path) && head.contains(&0) {
            Some(Self::Office)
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
        let (whole, bytes) =
            offload_large(bytes.len(), move || (Fingerprint::of(&bytes), bytes)).await;
        let keep = |document| {
            let document = Arc::new(document);
            call.target.documents.keep(whole, Arc::clone(&document));
            Extracted::Text(document)
        };
        let extracted = match (call.target.documents.text_of(whole), self) {
            (Some(document), _) => Ok(Extracted::Text(document)),
            (_, Self::Picture) => parser.picture(&bytes).await.map(Extracted::Picture),
            (_, Self::Pdf) => {
                parser.document(Format::Pdf { with_headings: true }, &bytes).await.map(keep)
            }
            (_, Self::Office) => parser.document(Format::Office, &bytes).await.map(keep),
            (_, Self::Notebook) => {
                let read = move || Ok(Notebook::parse(&decode(&bytes).0)?.document());
                offload_large(whole.size, read).await.map(keep)
            }
        };
        if extracted.is_ok() {
            call.target.seen.record(path, Version::Whole(whole));
            call.target.documents.note_cells_read(path);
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

/// Whether `content` cannot be a file of the kind that `path` names. That is so for the text that
/// `read_file` extracts, edited or not, so writing such text back would destroy the file.
pub(super) fn is_text_for_a_document(path: &str, content: &str) -> bool {
    let content = content.trim_start_matches(BOM).trim_start();
    let lacks = |(ending, start)| has_ending(path, ending) && !content.starts_with(start);
    // Excel opens a text file named .xls, but text is never valid for the other office formats.
    let is_office = Format::is_office_name(path) && !has_ending(path, "xls");
    !content.is_empty() && (is_office || [("pdf", "%PDF-"), ("ipynb", "{")].into_iter().any(lacks))
}
