//! Word and PowerPoint files as Markdown, and each sheet of a workbook as a table.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::io::Cursor;

use calamine::{Data, ExcelDateTime, Reader, SheetType, SheetVisible, Sheets};
use undoc::FormatType;
use undoc::render::{RenderOptions, SectionMarkerStyle};

use super::document::Document;

/// A sheet's cells that are not empty, by row and column.
type Cells = BTreeMap<u32, BTreeMap<u32, String>>;

pub(super) fn read(bytes: &[u8]) -> Result<Document, String> {
    match undoc::detect_format_from_bytes(bytes) {
        Ok(FormatType::Docx | FormatType::Pptx) => text_or_slides(bytes).map_err(short),
        _ => {
            let why = |_| "it is damaged, needs a password, or is no docx, pptx or spreadsheet";
            Ok(workbook(calamine::open_workbook_auto_from_rs(Cursor::new(bytes)).map_err(why)?))
        }
    }
}

fn short(why: impl Display) -> String {
    format!("{:.200}", why.to_string())
}

fn text_or_slides(bytes: &[u8]) -> undoc::Result<Document> {
    let file = undoc::parse_bytes(bytes)?;
    let options = RenderOptions {
        escape_special_chars: false,
        include_headers_footers: true,
        max_heading_level: 6,
        preserve_line_breaks: true,
        section_markers: SectionMarkerStyle::Comment,
        ..RenderOptions::default()
    };
    let text = undoc::render::to_markdown(&file, &options)?;
    Ok(Document { title: file.metadata.title.unwrap_or_default(), text, ..Document::default() })
}

fn workbook(mut file: Sheets<Cursor<&[u8]>>) -> Document {
    let mut document = Document::default();
    for (number, sheet) in (1..).zip(file.sheets_metadata().to_vec()) {
        let hidden = if sheet.visible == SheetVisible::Visible { "" } else { " (hidden)" };
        let _ = writeln!(document.text, "--- sheet {number}: {}{hidden} ---", sheet.name);
        match cells(&mut file, &sheet.name) {
            _ if sheet.typ == SheetType::ChartSheet => document.text.push_str("[a chart]\n"),
            Ok(cells) => write_table(&cells, &mut document.text),
            Err(why) => {
                document.gaps.push(format!("Sheet {number} could not be read: {}.", short(why)))
            }
        }
    }
    document
}

fn cells(file: &mut Sheets<Cursor<&[u8]>>, sheet: &str) -> Result<Cells, calamine::Error> {
    let mut cells = Cells::new();
    let mut put = |corner: Option<(u32, u32)>, (row, column): (usize, usize), text: String| {
        let (top, left) = corner.unwrap_or_default();
        if !text.is_empty() {
            cells.entry(top + row as u32).or_default().entry(left + column as u32).or_insert(text);
        }
    };
    let values = file.worksheet_range(sheet)?;
    values
        .used_cells()
        .for_each(|(row, column, value)| put(values.start(), (row, column), shown(value)));
    drop(values);
    // A file that a script wrote has formulas, but not their values.
    let formulas = file.worksheet_formula(sheet).unwrap_or_default();
    for (row, column, formula) in formulas.used_cells() {
        put(formulas.start(), (row, column), format!("={formula}"));
    }
    Ok(cells)
}

/// A number is given as it is stored, and not as its cell's format rounds it.
fn shown(value: &Data) -> String {
    match value {
        Data::DateTime(time) => moment(time),
        other => {
            other.to_string().replace('|', "\\|").replace("\r\n", "<br>").replace('\n', "<br>")
        }
    }
}

fn moment(time: &ExcelDateTime) -> String {
    let seconds = (time.as_f64().abs() * 86_400.0).round() as u64;
    if time.is_duration() || time.as_f64() < 1.0 {
        let sign = if time.as_f64() < 0.0 { "-" } else { "" };
        return format!("{sign}{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    let whole = format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}.{milli:03}");
    whole.trim_end_matches(".000").trim_end_matches(" 00:00:00").into()
}

/// The table has the sheet's own letters and numbers, and none of its empty rows and columns.
fn write_table(cells: &Cells, text: &mut String) {
    let columns = std::collections::BTreeSet::from_iter(cells.values().flat_map(BTreeMap::keys));
    if columns.is_empty() {
        return;
    }
    let letters =
        String::from_iter(columns.iter().map(|column| format!(" {} |", letters(**column))));
    let _ = writeln!(text, "| |{letters}\n|{}", "---|".repeat(columns.len() + 1));
    for (row, cells) in cells {
        let _ = write!(text, "| {} |", u64::from(*row) + 1);
        for column in &columns {
            text.extend([" ", cells.get(column).map_or("", String::as_str), " |"]);
        }
        text.push('\n');
    }
}

/// A column's name: 0 is A, and 26 is AA.
fn letters(column: u32) -> String {
    let mut name = (column / 26).checked_sub(1).map(letters).unwrap_or_default();
    name.push(char::from(b'A' + (column % 26) as u8));
    name
}
