//! Word and PowerPoint files as Markdown. A workbook goes to `sheets`.

mod sheets;

use std::fmt::Display;
use std::io::{Cursor, Read};

use office_oxide::DocumentFormat;
use zip::ZipArchive;

use super::document::Document;

type Package<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// Content that the converter changes with no warning. Each entry is a tag, and the notice for a
/// file that has it.
const LOSSES: [(&str, &str); 2] = [
    ("<m:oMath", "Its equations have lost their layout, so ½ may read as 12. `pandoc` keeps them."),
    (
        "<w:gridBefore",
        "A table has a row that starts after the first column, and its cells show too far left.",
    ),
];

pub(super) fn read(bytes: &[u8]) -> Result<Document, String> {
    let formats = [("word/", DocumentFormat::Docx), ("ppt/", DocumentFormat::Pptx)];
    if let Ok(package) = ZipArchive::new(Cursor::new(bytes)) {
        for (folder, format) in formats {
            let is_a_part = |index: &usize| {
                let name = package.name_for_index(*index).and_then(Result::ok);
                name.is_some_and(|name| name.starts_with(folder) && name.ends_with(".xml"))
            };
            let parts = Vec::from_iter((0..package.len()).filter(is_a_part));
            if !parts.is_empty() {
                let mut document = text_or_slides(bytes, format).map_err(short)?;
                document.gaps.extend(losses(package, &parts));
                return Ok(document);
            }
        }
    }
    let why = |_| "it is damaged, needs a password, or is no docx, pptx or spreadsheet";
    Ok(sheets::read(calamine::open_workbook_auto_from_rs(Cursor::new(bytes)).map_err(why)?))
}

fn short(why: impl Display) -> String {
    format!("{:.200}", why.to_string())
}

fn text_or_slides(bytes: &[u8], format: DocumentFormat) -> office_oxide::Result<Document> {
    let file = office_oxide::Document::from_reader(Cursor::new(bytes.to_vec()), format)?;
    let text = file.to_markdown();
    let damage = file.damage().into_iter().find(|it| it.is_loss());
    let gaps =
        Vec::from_iter(damage.map(|it| format!("A part of it could not be read: {}.", short(it))));
    Ok(Document { text, gaps, ..Document::default() })
}

fn losses(mut package: Package, parts: &[usize]) -> Vec<String> {
    let (mut found, mut xml) = ([false; LOSSES.len()], Vec::new());
    for index in parts {
        xml.clear();
        // Ignore read errors, since a damaged part has already been reported.
        let _ = package.by_index(*index).map(|mut part| part.read_to_end(&mut xml));
        for (is_found, (tag, _)) in found.iter_mut().zip(LOSSES) {
            *is_found |= memchr::memmem::find(&xml, tag.as_bytes()).is_some();
        }
    }
    LOSSES.into_iter().zip(found).filter(|it| it.1).map(|((_, notice), _)| notice.into()).collect()
}
