//! Turns what a server sent into text.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::time::Duration;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::fetch::Fetched;
use super::html;
use super::isolate::isolated;
use crate::ToolError;

/// How far into a page its charset may be declared.
const PROLOGUE: usize = 16 << 10;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Document {
    pub title: String,
    pub text: String,
    /// What the reader should know is missing.
    pub gap: Option<String>,
}

pub(super) async fn read(page: Fetched, limit: Duration) -> Result<Document, ToolError> {
    let media = page.content_type.split(';').next().unwrap_or_default().trim();
    let start = &page.body[..page.body.len().min(1024)];
    let opens = |mark: &str| {
        let start = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
        start.get(..mark.len()).is_some_and(|start| start.eq_ignore_ascii_case(mark.as_bytes()))
    };
    let vague = matches!(media, "" | "application/octet-stream");
    let unreadable = |what: &str, why: String| {
        ToolError::new(
            "unreadable",
            format!("The {what} cannot be read: {why}. Try another source."),
        )
    };
    if opens("%pdf-") || (media == "application/pdf" && !opens("<") && !start.is_empty()) {
        let read = isolated(limit, move || pdf(&page.body)).await;
        return read
            .unwrap_or_else(|why| Err(why.to_string()))
            .map_err(|why| unreadable("PDF", why));
    }
    let wide = Encoding::for_bom(start).is_some() || page.content_type.contains("utf-16");
    let is_media =
        ["image/", "audio/", "video/", "font/"].iter().any(|kind| media.starts_with(kind));
    if (is_media && !media.ends_with("+xml")) || (start.contains(&0) && !wide) {
        let why = format!("It is not text ({media:.60}). Download it in the terminal.");
        return Err(ToolError::new("unsupported", why));
    }
    if media.contains("html") || (vague && (opens("<!doctype html") || opens("<html"))) {
        let charset = declared(&page, true);
        let read = isolated(limit, move || html::read(&decode(&page, charset), &page.url)).await;
        return read.map_err(|why| unreadable("page", why.to_string()));
    }
    let charset = declared(&page, media.ends_with("xml"));
    let text = tokio::task::spawn_blocking(move || decode(&page, charset)).await;
    Ok(Document {
        text: text.map_err(|why| unreadable("text", why.to_string()))?,
        ..Document::default()
    })
}

/// The charset that the header names, or else the markup.
fn declared(page: &Fetched, markup: bool) -> Option<&'static Encoding> {
    static INSIDE: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r#"(?is-u)<!--.*?-->|<(?:meta\s[^>]*?charset|\?xml\s[^>]*?encoding)\s*=\s*["']?\s*([\w:.-]+)"#;
        Regex::new(pattern).expect("the pattern is valid")
    });
    let label = page.content_type.split(';').find_map(|part| part.trim().strip_prefix("charset="));
    let by_header =
        label.and_then(|label| Encoding::for_label(label.trim_matches(['"', '\'']).as_bytes()));
    if by_header.is_some() || !markup {
        return by_header;
    }
    let mut labels = INSIDE.captures_iter(&page.body[..page.body.len().min(PROLOGUE)]);
    // A label that could be read as ASCII is not in UTF-16, whatever it says.
    labels
        .find_map(|found| Encoding::for_label(found.get(1)?.as_bytes()))
        .map(Encoding::output_encoding)
}

/// A byte order mark beats `declared`; with neither, the bytes decide.
fn decode(page: &Fetched, declared: Option<&'static Encoding>) -> String {
    let encoding = declared.unwrap_or_else(|| {
        let Err(fault) = str::from_utf8(&page.body) else { return UTF_8 };
        let sample = &page.body[..page.body.len().min(fault.valid_up_to() + (64 << 10))];
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(sample, false);
        detector.guess(None, Utf8Detection::Deny)
    });
    encoding.decode(&page.body).0.into_owned()
}

fn pdf(bytes: &[u8]) -> Result<Document, String> {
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
            Ok(Ok(())) => pages.push(text.trim().to_owned()),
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
    let gap = format!("These pages of the PDF could not be decoded: {:.200}.", failed.join(", "));
    Ok(Document {
        title: title().unwrap_or_default(),
        text: pages.join("\n\n"),
        gap: (!failed.is_empty()).then_some(gap),
    })
}
