//! HTML as Markdown: the article if the page has one, or else all that it shows.

use dom_smoothie::{Config, Readability, TextMode};
use url::Url;

use super::document::Document;

const UNSEEN: &str = "script, style, template, svg, [hidden], img[src^='data:']";

pub(super) fn read(html: &str, url: &Url) -> Document {
    let parse = || {
        let config =
            Config { text_mode: TextMode::Markdown, keep_classes: true, ..Config::default() };
        let page = Readability::new(html, Some(url.as_str()), Some(config)).ok()?;
        page.doc.select(UNSEEN).remove();
        Some(page)
    };
    let Some(mut page) = parse() else { return Document::default() };
    let title = page.doc.select_single("head > title").text();
    let title = title.split_whitespace().collect::<Vec<_>>().join(" ");
    // Use Readability only on articles: it would discard an index or a table of results.
    let text = if page.is_probably_readable() {
        let article = page.parse().ok().map(|article| article.text_content.to_string());
        article.filter(|text| !text.trim().is_empty()).or_else(|| Some(whole(&parse()?, url)))
    } else {
        Some(whole(&page, url))
    };
    Document { title, text: unescape_names(text.unwrap_or_default().trim()), ..Document::default() }
}

fn whole(page: &Readability, url: &Url) -> String {
    let base =
        page.doc.select_single("base[href]").attr("href").and_then(|base| url.join(&base).ok());
    for (selector, attribute) in [("a[href]", "href"), ("img[src]", "src")] {
        for node in page.doc.select(selector).iter() {
            let link =
                node.attr(attribute).and_then(|link| base.as_ref().unwrap_or(url).join(&link).ok());
            link.inspect(|link| node.set_attr(attribute, link.as_str()));
        }
    }
    page.doc.md(Some(&["head", "noscript"])).to_string()
}

/// Turns `snake\_case` back into what a script would search for; Markdown reads both alike.
fn unescape_names(markdown: &str) -> String {
    let (mut text, mut in_code) = (String::with_capacity(markdown.len()), false);
    for line in markdown.split_inclusive('\n') {
        in_code ^= line.trim_start().starts_with("```");
        let mut pieces = line.split("\\_");
        text.extend(pieces.next());
        for piece in pieces {
            let within =
                text.ends_with(char::is_alphanumeric) && piece.starts_with(char::is_alphanumeric);
            text.extend([if within && !in_code { "_" } else { "\\_" }, piece]);
        }
    }
    text
}
