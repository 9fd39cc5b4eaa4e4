//! Reads and writes the parts of a notebook's JSON, in the layout that the file has.

use std::collections::HashMap;
use std::ops::Range;

use errand_core::random_hex;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Notebook;
use super::cells::Wanted;

/// A notebook stores text as a string or as a list of lines. Returns each string as raw JSON and as
/// decoded text.
pub(super) fn strings(json: &RawValue) -> Vec<(&str, String)> {
    let items: Vec<&RawValue> = serde_json::from_str(json.get()).unwrap_or_else(|_| vec![json]);
    // Python can write a lone surrogate, which a Rust string cannot hold. Leave it escaped.
    let decoded = |json: &str| {
        serde_json::from_str::<Option<String>>(json)
            .map_or_else(|_| json.trim_matches('"').replace("\\n", "\n"), Option::unwrap_or_default)
    };
    items.into_iter().map(|item| (item.get(), decoded(item.get()))).collect()
}

pub(super) fn text(json: &RawValue) -> String {
    strings(json).into_iter().map(|(_, line)| line).collect()
}

/// Where `part`, which is a slice of `whole`, lies in it.
fn range_in(whole: &str, part: &RawValue) -> Range<usize> {
    let start = part.get().as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.get().len()
}

/// The white space after the first character of `json`.
fn space_after_bracket(json: &str) -> &str {
    let inside = json.get(1..).unwrap_or_default();
    &inside[..inside.len() - inside.trim_start().len()]
}

/// How the file breaks and indents its lines.
struct Layout<'a> {
    line_end: &'a str,
    indentation: &'a str,
    /// The separator between items. It includes a space if the file is on one line and uses them.
    comma: &'a str,
}

impl Layout<'_> {
    fn new_line(&self, depth: usize) -> String {
        self.line_end.to_owned() + &self.indentation.repeat(depth)
    }

    /// Joins `items` inside brackets. `depth` is the indentation level of the opening bracket's
    /// line.
    fn enclose(&self, [open, close]: [char; 2], items: &[String], depth: usize) -> String {
        if items.is_empty() {
            return format!("{open}{close}");
        }
        let before = self.new_line(depth + 1);
        format!(
            "{open}{before}{}{}{close}",
            items.join(&format!("{}{before}", self.comma)),
            self.new_line(depth)
        )
    }

    /// Encodes `source` as JSON: a string if `old` is one, and otherwise a list of lines. A line
    /// that is also in `old` keeps its original escapes.
    fn source(&self, source: &str, old: Option<&RawValue>) -> String {
        if old.is_some_and(|old| old.get().starts_with('"')) {
            return Value::from(source).to_string();
        }
        let known = old.map(strings).unwrap_or_default();
        let known: HashMap<&str, &str> =
            known.iter().map(|(json, line)| (&**line, *json)).collect();
        let spelled =
            |line| known.get(line).map_or_else(|| Value::from(line).to_string(), |it| (*it).into());
        self.enclose(['[', ']'], &Vec::from_iter(source.split_inclusive('\n').map(spelled)), 3)
    }

    /// A cell with the members that Jupyter gives a new one, in its order.
    fn new_cell(&self, kind: &str, source: &str, has_id: bool) -> String {
        let members = [
            Some(format!("\"cell_type\": {}", Value::from(kind))),
            (kind == "code").then(|| "\"execution_count\": null".into()),
            has_id.then(|| format!("\"id\": \"{}\"", random_hex(8))),
            Some("\"metadata\": {}".into()),
            (kind == "code").then(|| "\"outputs\": []".into()),
            Some(format!("\"source\": {}", self.source(source, None))),
        ];
        self.enclose(['{', '}'], &Vec::from_iter(members.into_iter().flatten()), 2)
    }
}

/// Returns the notebook's file with `wanted` as its cells. Existing cells keep their bytes, except
/// for sources that changed.
pub(super) fn with_cells(notebook: &Notebook, wanted: &[Wanted]) -> String {
    let Notebook { file, cells, .. } = notebook;
    let first_space = space_after_bracket(&file[file.find('{').unwrap_or_default()..]);
    let layout = match first_space.rfind('\n') {
        Some(end) => Layout {
            line_end: if first_space.contains('\r') { "\r\n" } else { "\n" },
            indentation: &first_space[end + 1..],
            comma: ",",
        },
        None => {
            let has_spaces = file[..range_in(file, notebook.list).start].ends_with(' ');
            Layout { line_end: "", indentation: "", comma: if has_spaces { ", " } else { "," } }
        }
    };
    let written = |cell: &Wanted| match cell.old.map(|index| &cells[index]) {
        None => layout.new_cell(&cell.kind, &cell.source, notebook.has_cell_ids),
        Some(old) if old.source == cell.source => old.json.get().to_owned(),
        Some(old) => {
            let mut json = old.json.get().to_owned();
            let source = layout.source(&cell.source, Some(old.source_json));
            json.replace_range(range_in(old.json.get(), old.source_json), &source);
            json
        }
    };
    let written = Vec::from_iter(wanted.iter().map(written));
    let places = Vec::from_iter(cells.iter().map(|cell| range_in(file, cell.json)));
    let Some((first, last)) = places.first().zip(places.last()).filter(|_| !written.is_empty())
    else {
        let list = range_in(file, notebook.list);
        return [&file[..list.start], &layout.enclose(['[', ']'], &written, 1), &file[list.end..]]
            .concat();
    };
    let (mut new, usual) =
        (file[..first.start].to_owned(), layout.comma.to_owned() + &layout.new_line(2));
    for (index, (cell, json)) in wanted.iter().zip(&written).enumerate() {
        let own = cell
            .old
            .filter(|old| *old > 0)
            .map(|old| &file[places[old - 1].end..places[old].start]);
        new.extend([if index == 0 { "" } else { own.unwrap_or(&usual) }, json]);
    }
    new + &file[last.end..]
}
