//! The text of each kind of document.

use std::panic::{AssertUnwindSafe, catch_unwind};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};

use super::document::{Document, PAGE_MARK};
use super::{html, notebook};

#[derive(Serialize, Deserialize)]
pub(crate) enum Format {
    Pdf { with_headings: bool },
    Notebook,
    Html { url: String, charset: Option<String> },
}

pub(super) fn parse(format: Format, body: &[u8]) -> Result<Document, String> {
    match format {
        Format::Pdf { with_headings } => pdf(body, with_headings),
        Format::Notebook => notebook::read(body),
        Format::Html { url, charset } => {
            let charset = charset.and_then(|name| Encoding::for_label(name.as_bytes()));
            Ok(html::read(&decode(body, charset), &url.parse().map_err(|_| "its URL is broken")?))
        }
    }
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

fn pdf(bytes: &[u8], with_headings: bool) -> Result<Document, String> {
    let mut file = pdf_extract::Document::load_mem(bytes).map_err(|why| why.to_string())?;
    if file.is_encrypted() && file.decrypt("").is_err() {
        return Err("it needs a password".into());
    }
    let (mut pages, mut failed) = (Vec::new(), Vec::new());
    for number in file.get_pages().into_keys() {
        let mut text = String::new();
        // The crate panics on a font that it does not know, which should cost only that page.
        let read = catch_unwind(AssertUnwindSafe(|| {
            pdf_extract::output_doc_page(
                &file,
                &mut pdf_extract::PlainTextOutput::new(&mut text),
                number,
            )
        }));
        match read {
            Ok(Ok(())) => pages.push((number, text.trim().to_owned())),
            _ => failed.push(number.to_string()),
        }
    }
    if pages.is_empty() {
        return Err("none of its pages could be decoded".into());
    }
    let title = || {
        let info = file.trailer.get_deref(b"Info", &file).ok()?.as_dict().ok()?;
        pdf_extract::decode_text_string(info.get_deref(b"Title", &file).ok()?).ok()
    };
    let gap = if !failed.is_empty() {
        Some(format!("These pages of the PDF could not be decoded: {:.200}.", failed.join(", ")))
    } else {
        let advice = "The PDF has no text. If it is a scan, make pictures of its pages, as with \
            `pdftoppm -png`, and read those.";
        pages.iter().all(|(_, text)| text.is_empty()).then(|| advice.into())
    };
    let headed = |(number, text)| match with_headings {
        true => format!("{PAGE_MARK}{number} ---\n{text}"),
        false => text,
    };
    Ok(Document {
        title: title().unwrap_or_default(),
        text: pages.into_iter().map(headed).collect::<Vec<_>>().join("\n\n"),
        gap,
        ..Document::default()
    })
}
