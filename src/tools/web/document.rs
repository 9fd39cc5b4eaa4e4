//! Turns what a server sent into text.

use std::sync::LazyLock;

use encoding_rs::Encoding;
use regex::bytes::Regex;

use super::fetch::Fetched;
use crate::ToolError;
use crate::parser::{Document, Format, Parser, decode};

/// How far into a page its charset may be declared.
const PROLOGUE: usize = 16 << 10;

pub(super) async fn read(page: Fetched, parser: Parser) -> Result<Document, ToolError> {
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
        return parser
            .document(Format::Pdf { with_headings: false }, &page.body)
            .await
            .map_err(|why| unreadable("PDF", why));
    }
    let is_office = ["officedocument", "ms-excel", "opendocument.spreadsheet"]
        .iter()
        .any(|it| media.contains(it))
        || vague && Format::is_office_name(page.url.path());
    // Some servers label a CSV file with Excel's media type, so require binary content too.
    if is_office && start.contains(&0) {
        return parser
            .document(Format::Office, &page.body)
            .await
            .map_err(|why| unreadable("file", why));
    }
    let wide = Encoding::for_bom(start).is_some() || page.content_type.contains("utf-16");
    let is_media =
        ["image/", "audio/", "video/", "font/"].iter().any(|kind| media.starts_with(kind));
    if (is_media && !media.ends_with("+xml")) || (start.contains(&0) && !wide) {
        let why = format!("It is not text ({media:.60}). Download it in the terminal.");
        return Err(ToolError::new("unsupported", why));
    }
    if media.contains("html") || (vague && (opens("<!doctype html") || opens("<html"))) {
        let charset = declared(&page, true).map(|charset| charset.name().to_owned());
        let format = Format::Html { url: page.url.into(), charset };
        return parser.document(format, &page.body).await.map_err(|why| unreadable("page", why));
    }
    let charset = declared(&page, media.ends_with("xml"));
    let text = tokio::task::spawn_blocking(move || decode(&page.body, charset)).await;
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
    // If the label was readable as ASCII, the page cannot be UTF-16, whatever it claims.
    labels
        .find_map(|found| Encoding::for_label(found.get(1)?.as_bytes()))
        .map(Encoding::output_encoding)
}
