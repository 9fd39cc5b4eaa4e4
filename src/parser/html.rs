//! Converts HTML to Markdown. The whole page is kept, except what its markup declares to be
//! navigation or the like. Nothing is dropped for its class or its length, since such guesses
//! delete content.

mod tidy;

use html_to_markdown_rs::{ConversionOptions, HiddenContent, InlineDataMedia};
use url::Url;

use super::document::Document;

/// A meta refresh is followed only if the page has at most this many characters of text, and the
/// delay is at most `STUB_SECONDS`.
const STUB_CHARS: usize = 500;
const STUB_SECONDS: f64 = 10.0;

pub(super) fn read(html: &str, url: &Url) -> Result<Document, String> {
    let page = dom_query::Document::from(html);
    let title = page.select_single("title:not(svg *)").text();
    let title = title.split_whitespace().collect::<Vec<_>>().join(" ");
    let base = page.select_single("base[href]").attr("href").and_then(|base| url.join(&base).ok());
    let base = base.as_ref().unwrap_or(url);
    let refresh = page.select_single("meta[http-equiv='refresh' i]").attr("content");
    let refresh = refresh.and_then(|content| base.join(target_of(&content)?).ok());
    let body = page.select_single("body, frameset");
    let Some(body) = body.nodes().first() else { return Ok(Document::default()) };
    tidy::tidy(body);
    let is_stub = || body.text().split_whitespace().flat_map(str::chars).count() <= STUB_CHARS;
    let is_elsewhere =
        |to: &Url| to[..url::Position::AfterQuery] != url[..url::Position::AfterQuery];
    let moved_to = refresh.filter(|to| is_elsewhere(to) && is_stub()).map(String::from);
    let html = body.inner_html();
    drop(page);
    let converted = html_to_markdown_rs::convert_with_accessible_names(&html, false, options(base));
    let converted = converted.map_err(|why| format!("{:.200}", why.to_string()))?;
    let gap = |warning: &html_to_markdown_rs::ProcessingWarning| {
        format!(
            "A part of the page may be missing: {:.200}.",
            warning.message.trim_end_matches('.')
        )
    };
    let gaps = converted.warnings.first().map(gap).into_iter().collect();
    let text = converted.content.unwrap_or_default().trim().to_owned();
    Ok(Document { title, text, gaps, moved_to, ..Document::default() })
}

fn options(base: &Url) -> ConversionOptions {
    let mut options = ConversionOptions {
        base_url: Some(base.to_string()),
        br_in_tables: true,
        compact_tables: true,
        extract_metadata: false,
        // Keep hidden content: a closed tab is hidden, and so is a whole streamed page until its
        // script has run.
        hidden_content: HiddenContent::Reachable,
        inline_data_media: InlineDataMedia::AltTextOnly,
        // Without these, ten to the sixth would read as 106.
        sub_symbol: "~".into(),
        sup_symbol: "^".into(),
        ..ConversionOptions::default()
    };
    // The converter's own cleanup guesses from class names, so turn it off.
    options.preprocessing.enabled = false;
    options
}

/// The URL in a refresh such as `0; url='next.html'`, if the delay is short enough.
fn target_of(refresh: &str) -> Option<&str> {
    let (seconds, rest) = refresh.trim().split_once([';', ',', ' '])?;
    seconds.parse().ok().filter(|seconds| (0.0..=STUB_SECONDS).contains(seconds))?;
    let rest = rest.trim_start_matches([';', ',', ' ']);
    let named = rest.split_once('=').filter(|(name, _)| name.trim().eq_ignore_ascii_case("url"));
    Some(named.map_or(rest, |(_, target)| target).trim().trim_matches(['"', '\'']))
}
