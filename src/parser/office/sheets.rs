//! Each sheet of a workbook as a table.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::io::Cursor;

use calamine::{CellType, Data, ExcelDateTime, Range, Reader, SheetType, SheetVisible, Sheets};

use super::short;
use crate::parser::Document;

/// A sheet's cells that are not empty, by row and column.
type Cells = BTreeMap<u32, BTreeMap<u32, String>>;

pub(super) fn read(mut file: Sheets<Cursor<&[u8]>>) -> Document {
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
    // Read cell by cell. A `Range` is dense, so one stray cell in a far corner would make it take
    // gigabytes.
    if let Sheets::Xlsx(file) = file {
        let mut values = file.worksheet_cells_reader(sheet)?;
        while let Some(cell) = values.next_cell()? {
            add_value(&mut cells, cell.get_position(), &cell.get_value().clone().into());
        }
        drop(values);
        let mut formulas = file.worksheet_cells_reader(sheet)?;
        while let Ok(Some(cell)) = formulas.next_formula() {
            add_formula(&mut cells, cell.get_position(), cell.get_value());
        }
    } else {
        placed(&file.worksheet_range(sheet)?)
            .for_each(|(at, value)| add_value(&mut cells, at, value));
        let formulas = file.worksheet_formula(sheet).unwrap_or_default();
        placed(&formulas).for_each(|(at, formula)| add_formula(&mut cells, at, formula));
    }
    Ok(cells)
}

fn placed<T: CellType>(range: &Range<T>) -> impl Iterator<Item = ((u32, u32), &T)> {
    let (top, left) = range.start().unwrap_or_default();
    range.used_cells().map(move |(row, column, it)| ((top + row as u32, left + column as u32), it))
}

/// A number is given as it is stored, and not as its cell's format rounds it.
fn add_value(cells: &mut Cells, (row, column): (u32, u32), value: &Data) {
    let text = match value {
        Data::DateTime(time) => format_time(time),
        other => other.to_string(),
    };
    if !text.is_empty() {
        cells.entry(row).or_default().insert(column, text);
    }
}

/// Shows a formula if its cell has no saved result, or a result of 0. That is how scripts that
/// write formulas leave them.
fn add_formula(cells: &mut Cells, (row, column): (u32, u32), formula: &str) {
    if !formula.is_empty() {
        let cell = cells.entry(row).or_default().entry(column).or_default();
        match cell.as_str() {
            "" => *cell = format!("={formula}"),
            "0" => *cell = format!("={formula} (saved as 0)"),
            _ => {}
        }
    }
}

fn format_time(time: &ExcelDateTime) -> String {
    if time.is_duration() || time.as_f64() < 1.0 {
        let sign = if time.as_f64() < 0.0 { "-" } else { "" };
        let all = (time.as_f64().abs() * 86_400_000.0).round() as u64;
        let (hours, minutes, seconds) = (all / 3_600_000, all / 60_000 % 60, all / 1000 % 60);
        let whole = format!("{sign}{hours}:{minutes:02}:{seconds:02}.{:03}", all % 1000);
        return whole.trim_end_matches(".000").into();
    }
    let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
    let whole = format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}.{milli:03}");
    whole.trim_end_matches(".000").trim_end_matches(" 00:00:00").into()
}

/// Writes a table with the sheet's own column letters and row numbers. Empty rows and columns are
/// left out.
fn write_table(cells: &Cells, text: &mut String) {
    let columns = BTreeSet::from_iter(cells.values().flat_map(BTreeMap::keys));
    if columns.is_empty() {
        return;
    }
    let letters =
        String::from_iter(columns.iter().map(|column| format!(" {} |", letters(**column))));
    let _ = writeln!(text, "| |{letters}\n|{}", "---|".repeat(columns.len() + 1));
    for (row, cells) in cells {
        let _ = write!(text, "| {} |", u64::from(*row) + 1);
        for column in &columns {
            let cell = cells.get(column).map_or("", String::as_str).replace('|', "\\|");
            text.extend([" ", &cell.replace("\r\n", "<br>").replace('\n', "<br>"), " |"]);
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
