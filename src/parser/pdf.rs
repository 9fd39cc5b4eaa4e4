//! A PDF as text, page by page. hayro interprets each page as it would to draw it, and says which
//! character each glyph is and where it goes.

mod annotations;
mod glyphs;
mod lines;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use hayro_interpret::hayro_syntax::page::Page;
use hayro_interpret::hayro_syntax::{DecryptionError, LoadPdfError, Pdf};
use hayro_interpret::{
    Context, InterpreterCache, InterpreterSettings, RectExt, RenderContent, TransformExt,
    interpret_page,
};

use self::glyphs::{Collector, text_string};
use super::document::Document;

/// A page with a picture and fewer bytes of text than this is assumed to be a scan, whose only text
/// is a stamp.
const STAMP: usize = 40;
/// How many runs of pages one notice names.
const MAX_NAMED: usize = 40;

/// Why the text of a page is not all that the page shows.
#[derive(Clone, Copy, PartialEq)]
enum MissingText {
    NoText,
    MostlyPicture,
    UnnamedGlyphs,
    Malformed,
    OutOfTime,
}

const LACKS: [(MissingText, &str); 5] = [
    (
        MissingText::NoText,
        "have no text. If they are scans, make pictures of them, as with `pdftoppm -png`, and read those",
    ),
    (MissingText::MostlyPicture, "have pictures and hardly any text, and may be scans"),
    (
        MissingText::UnnamedGlyphs,
        "have characters that their fonts do not name, which are guessed or shown as \u{fffd}",
    ),
    (MissingText::Malformed, "could not be decoded"),
    (
        MissingText::OutOfTime,
        "were not reached within web.timeout. Split the file, or use `pdftotext`",
    ),
];

pub(super) fn read(bytes: &[u8], with_headings: bool, limit: Duration) -> Result<Document, String> {
    // The rest of the time is for the last page and the reply.
    let (began, allowed) = (Instant::now(), limit.mul_f32(0.8));
    let file = Pdf::new(bytes.to_vec()).map_err(|why| match why {
        LoadPdfError::Decryption(DecryptionError::PasswordProtected) => {
            "it needs a password".into()
        }
        LoadPdfError::Decryption(why) => format!("it has {why}"),
        _ => "it is malformed or cut short".to_owned(),
    })?;
    let (cache, mut text, mut lacks) = (InterpreterCache::new(), String::new(), Vec::new());
    for (number, page) in (1..).zip(file.pages().iter()) {
        let (own, lack) = match began.elapsed() < allowed {
            // A panic should cost only that page.
            true => catch_unwind(AssertUnwindSafe(|| read_page(page, &cache)))
                .unwrap_or((String::new(), Some(MissingText::Malformed))),
            false => (String::new(), Some(MissingText::OutOfTime)),
        };
        lacks.extend(lack.map(|lack| (number, lack)));
        let heading = with_headings.then(|| format!("--- page {number} ---"));
        let parts = Vec::from_iter(heading.into_iter().chain((!own.is_empty()).then_some(own)));
        if !parts.is_empty() {
            text.extend([if text.is_empty() { "" } else { "\n\n" }, &parts.join("\n")]);
        }
    }
    let gap = |(kind, words): (MissingText, &str)| {
        let pages = runs(lacks.iter().filter(|it| it.1 == kind).map(|it| it.0))?;
        Some(format!("These pages of the PDF ({pages}) {words}."))
    };
    let mut gaps = Vec::from_iter(LACKS.into_iter().filter_map(gap));
    if memchr::memmem::find(&bytes[bytes.len().saturating_sub(2048)..], b"%%EOF").is_none() {
        gaps.push("The PDF has no end mark, so it may be cut short and lack pages.".into());
    }
    let title = file.metadata().title.as_deref().map(text_string).unwrap_or_default();
    Ok(Document { title, text, gaps, ..Document::default() })
}

fn read_page<'a>(
    page: &'a Page<'a>,
    cache: &InterpreterCache<'a>,
) -> (String, Option<MissingText>) {
    // Draw only the page's content. Form values are listed below with their fields' names, which
    // drawing them would not give.
    let settings = InterpreterSettings {
        render_content: RenderContent::PAGE,
        ..InterpreterSettings::default()
    };
    let (upright, area) = (page.initial_transform(false).to_kurbo(), page.media_box().to_kurbo());
    let mut context =
        Context::new(upright, upright.transform_rect_bbox(area), cache, page.xref(), settings);
    let mut collector = Collector::default();
    interpret_page(page, &mut context, &mut collector);
    let mut text = collector.lines.finish();
    let lack = match text.len() {
        0 => Some(MissingText::NoText),
        _ if collector.has_unnamed_glyphs => Some(MissingText::UnnamedGlyphs),
        length => (length < STAMP && collector.has_picture).then_some(MissingText::MostlyPicture),
    };
    for line in annotations::lines(page) {
        text.extend([if text.is_empty() { "" } else { "\n" }, &line]);
    }
    (text, lack)
}

/// Formats ascending numbers as ranges, as in `1-3, 7`. `None` if there are none.
fn runs(numbers: impl Iterator<Item = usize>) -> Option<String> {
    let numbers = Vec::from_iter(numbers);
    let mut runs = numbers.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let named = Vec::from_iter(runs.by_ref().take(MAX_NAMED)).join(", ");
    (!named.is_empty()).then(|| named + runs.next().map_or("", |_| " and more"))
}
