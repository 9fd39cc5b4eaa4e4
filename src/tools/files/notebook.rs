//! A Jupyter notebook of format 4 as text: each cell, and then its outputs.
//!
//! Only the JSON that is shown gets parsed. The rest stays a slice of the file, which bounds the
//! memory, and lets an edit keep every other byte.

mod cells;
mod edit;
mod json;
mod shape;

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Deserialize;
use serde_json::value::RawValue;

pub(super) use self::edit::{Form, edit};
use super::encoding::BOM;
use crate::output::rendered;
use crate::parser::Document;

/// How the heading of a cell starts.
const CELL_MARK: &str = "--- cell ";

const PICTURES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/// The first of these that an output has is shown.
const TEXTS: [&str; 4] = ["text/markdown", "text/plain", "text/latex", "text/html"];
/// How many of the first and of the last lines of a cell's outputs are shown.
const HEAD_LINES: usize = 60;
const TAIL_LINES: usize = 40;

pub(super) struct Notebook<'a> {
    /// The whole file, of which each `RawValue` is a slice.
    file: &'a str,
    list: &'a RawValue,
    has_cell_ids: bool,
    cells: Vec<Cell<'a>>,
}

struct Cell<'a> {
    json: &'a RawValue,
    kind: String,
    /// The cell's heading in the rendered text, with no line end.
    heading: String,
    source_json: &'a RawValue,
    source: String,
    /// The lines of its outputs, each with its end.
    outputs: String,
    /// For each picture, the index of its line in `outputs` and its data in base64.
    pictures: Vec<(usize, &'a RawValue)>,
}

#[derive(Deserialize)]
struct StoredNotebook<'a> {
    #[serde(borrow)]
    cells: &'a RawValue,
    nbformat_minor: Option<u64>,
}

#[derive(Deserialize)]
struct StoredCell<'a> {
    cell_type: String,
    #[serde(borrow)]
    source: &'a RawValue,
    execution_count: Option<u64>,
    outputs: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredOutput<'a> {
    output_type: String,
    name: Option<String>,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    traceback: Option<&'a RawValue>,
    ename: Option<&'a RawValue>,
    evalue: Option<&'a RawValue>,
    data: BTreeMap<String, &'a RawValue>,
}

impl<'a> Notebook<'a> {
    /// The error is a clause that says why `file` is no notebook.
    pub(super) fn parse(file: &'a str) -> Result<Self, String> {
        let short = |why: serde_json::Error| format!("{:.200}", why.to_string());
        let stored: StoredNotebook =
            serde_json::from_str(file.trim_start_matches(BOM)).map_err(short)?;
        let cells: Vec<&RawValue> = serde_json::from_str(stored.cells.get()).map_err(short)?;
        let cell = |(number, json)| {
            Cell::parse(number, json).map_err(|why| format!("in cell {number}, {}", short(why)))
        };
        let cells = (1..).zip(cells).map(cell).collect::<Result<_, _>>()?;
        Ok(Self { file, list: stored.cells, has_cell_ids: stored.nbformat_minor >= Some(5), cells })
    }

    pub(super) fn document(&self) -> Document {
        let (mut pictures, mut lines) = (Vec::new(), 0);
        for cell in &self.cells {
            lines += 1 + cell.source.lines().count();
            let picture = |(line, data): &(usize, &RawValue)| {
                ((lines + line + 1) as u64, json::text(data).split_whitespace().collect())
            };
            pictures.extend(cell.pictures.iter().map(picture));
            lines += cell.outputs.lines().count();
        }
        let gaps =
            Vec::from_iter(self.cells.is_empty().then(|| "The notebook has no cells.".into()));
        Document { text: self.text(), gaps, pictures, ..Document::default() }
    }

    /// What `read_file` shows.
    fn text(&self) -> String {
        self.text_with(|cell| cell.outputs.clone())
    }

    fn text_with(&self, outputs: impl Fn(&Cell) -> String) -> String {
        let mut text = String::new();
        for cell in &self.cells {
            text.extend([
                &cell.heading,
                "\n",
                &cell.source,
                cell.missing_line_end(),
                &outputs(cell),
            ]);
        }
        text
    }
}

impl<'a> Cell<'a> {
    fn parse(number: usize, json: &'a RawValue) -> serde_json::Result<Self> {
        let stored: StoredCell = serde_json::from_str(json.get())?;
        let run = stored.execution_count.map(|count| format!(" [{count}]")).unwrap_or_default();
        let mut cell = Self {
            json,
            heading: format!("{CELL_MARK}{number}: {}{run} ---", stored.cell_type.escape_debug()),
            kind: stored.cell_type,
            source_json: stored.source,
            source: json::text(stored.source),
            outputs: String::new(),
            pictures: Vec::new(),
        };
        let mut lines = 0;
        for output in stored.outputs.unwrap_or_default() {
            let (text, picture) = serde_json::from_str::<StoredOutput>(output.get())?.shown();
            for line in text.lines() {
                cell.outputs.extend([line, "\n"]);
                lines += 1;
            }
            cell.pictures.extend(picture.map(|data| (lines - 1, data)));
        }
        if lines > HEAD_LINES + TAIL_LINES + 1 {
            cell.cut_outputs(lines);
        }
        Ok(cell)
    }

    /// The line end to add after the source, or "" if it needs none.
    fn missing_line_end(&self) -> &'static str {
        if self.source.is_empty() || self.source.ends_with('\n') { "" } else { "\n" }
    }

    /// Removes the middle lines of the outputs, except those that stand for pictures.
    fn cut_outputs(&mut self, lines: usize) {
        let middle = HEAD_LINES..lines - TAIL_LINES;
        let left_out =
            middle.len() - self.pictures.iter().filter(|it| middle.contains(&it.0)).count();
        let (mut kept, mut count, mut pictures) =
            (String::new(), 0, self.pictures.iter_mut().peekable());
        for (index, line) in self.outputs.split_inclusive('\n').enumerate() {
            if index == middle.start {
                let _ = writeln!(
                    kept,
                    "[{left_out} lines of output are left out here; `raw` has them]"
                );
                count += 1;
            }
            let picture = pictures.next_if(|it| it.0 == index).map(|it| it.0 = count);
            if picture.is_some() || !middle.contains(&index) {
                kept.push_str(line);
                count += 1;
            }
        }
        self.outputs = kept;
    }
}

impl<'a> StoredOutput<'a> {
    /// Renders the output as lines. If it has a picture, the last line is a placeholder for it, and
    /// the picture is returned too.
    fn shown(self) -> (String, Option<&'a RawValue>) {
        let text_of = |json: Option<&RawValue>| json.map(json::text).unwrap_or_default();
        let (name, text) = match self.output_type.as_str() {
            "stream" if self.name.as_deref() == Some("stderr") => ("stderr", text_of(self.text)),
            "stream" => ("stdout", text_of(self.text)),
            "error" => {
                let frames = self.traceback.map(json::strings).unwrap_or_default();
                let trace = Vec::from_iter(frames.into_iter().map(|it| it.1)).join("\n");
                let summary = || format!("{}: {}", text_of(self.ename), text_of(self.evalue));
                ("error", if trace.is_empty() { summary() } else { trace })
            }
            _ => {
                // The plain text of a rich IPython object is only its name, so prefer another form.
                let texts =
                    TEXTS.iter().filter_map(|kind| self.data.get(*kind)).map(|it| json::text(it));
                (
                    "output",
                    texts.min_by_key(|text| text.starts_with("<IPython.")).unwrap_or_default(),
                )
            }
        };
        let mut shown = format!("--- {name} ---\n");
        shown.extend(rendered(&text).lines().flat_map(|line| [line, "\n"]));
        if let Some((kind, data)) = PICTURES.iter().find_map(|kind| self.data.get_key_value(*kind))
        {
            return (format!("{shown}[{kind}]\n"), Some(data));
        }
        for kind in self.data.keys().filter(|kind| !TEXTS.contains(&kind.as_str())) {
            let _ = writeln!(shown, "[{kind}, left out]");
        }
        (shown, None)
    }
}
