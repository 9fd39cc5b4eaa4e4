//! A Jupyter notebook of format 4 as text: each cell, and then its outputs.

use serde::Deserialize;
use serde_json::Value;

use super::document::{CELL_MARK, Document};
use crate::output::rendered;

const PICTURES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/// The first of these that an output has is shown.
const TEXTS: [&str; 4] = ["text/markdown", "text/plain", "text/latex", "text/html"];

#[derive(Deserialize)]
struct Notebook {
    cells: Vec<Cell>,
}

#[derive(Deserialize)]
struct Cell {
    cell_type: String,
    #[serde(default)]
    source: Value,
    execution_count: Option<u64>,
    #[serde(default)]
    outputs: Vec<Value>,
}

#[derive(Default)]
struct Writer {
    document: Document,
    lines: u64,
}

pub(super) fn read(body: &[u8]) -> Result<Document, String> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let notebook: Notebook =
        serde_json::from_slice(body).map_err(|why| format!("{:.200}", why.to_string()))?;
    let mut writer = Writer::default();
    for (number, cell) in (1..).zip(notebook.cells) {
        let run = cell.execution_count.map(|count| format!(" [{count}]")).unwrap_or_default();
        writer.put(&format!("{CELL_MARK}{number}: {}{run} ---", cell.cell_type));
        writer.put(&joined(&cell.source));
        cell.outputs.iter().for_each(|output| writer.output(output));
    }
    writer.document.gap = (writer.lines == 0).then(|| "The notebook has no cells.".into());
    Ok(writer.document)
}

impl Writer {
    fn put(&mut self, text: &str) {
        for line in text.lines() {
            self.document.text.extend([line, "\n"]);
            self.lines += 1;
        }
    }

    fn output(&mut self, output: &Value) {
        let data = &output["data"];
        let (name, text) = match output["output_type"].as_str() {
            Some("stream") => {
                (output["name"].as_str().unwrap_or("stdout"), joined(&output["text"]))
            }
            Some("error") => {
                let frames = output["traceback"].as_array().into_iter().flatten();
                let trace = frames.filter_map(Value::as_str).collect::<Vec<_>>().join("\n");
                let summary =
                    format!("{}: {}", joined(&output["ename"]), joined(&output["evalue"]));
                ("error", if trace.is_empty() { summary } else { trace })
            }
            _ => {
                // IPython gives a rich object's own name as its plain text.
                let texts = TEXTS.iter().filter_map(|kind| data.get(kind)).map(joined);
                (
                    "output",
                    texts.min_by_key(|text| text.starts_with("<IPython.")).unwrap_or_default(),
                )
            }
        };
        self.put(&format!("--- {name} ---"));
        self.put(&rendered(&text));
        if let Some(kind) = PICTURES.iter().find(|kind| data.get(kind).is_some()) {
            self.put(&format!("[{kind}]"));
            self.document
                .pictures
                .push((self.lines, joined(&data[kind]).split_whitespace().collect()));
        } else {
            let kinds = data.as_object().into_iter().flat_map(|data| data.keys());
            for kind in kinds.filter(|kind| !TEXTS.contains(&kind.as_str())) {
                self.put(&format!("[{kind}, left out]"));
            }
        }
    }
}

/// A notebook's texts are strings, or lists of their lines.
fn joined(text: &Value) -> String {
    match text {
        Value::Array(lines) => lines.iter().filter_map(Value::as_str).collect(),
        text => text.as_str().unwrap_or_default().into(),
    }
}
