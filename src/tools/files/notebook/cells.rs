//! Splits a notebook's edited text into cells, and matches each with the old cell that it came
//! from.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::Hash;
use std::sync::LazyLock;

use regex::Regex;

use super::{CELL_MARK, Cell, Notebook};

/// Replaces each line of output while an edit is matched against the sources alone.
pub(super) const HIDDEN_LINE: &str = "\0\n";

const NEW_CELL: &str = "--- cell new";
static HEADING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^--- cell(?: \w+)?: (code|markdown|raw)(?: \[\d+\])? ---$").expect("it is valid")
});
const OUTPUT_HEADINGS: [&str; 4] =
    ["--- stdout ---", "--- stderr ---", "--- error ---", "--- output ---"];

/// A cell that the notebook is to have.
pub(super) struct Wanted {
    /// The index of the old cell that it came from, or `None` if it is new.
    pub old: Option<usize>,
    pub kind: String,
    pub source: String,
    heading: String,
}

/// Takes each cell's outputs out of an edited text that shows them.
pub(super) fn without_outputs(notebook: &Notebook, edited: &str) -> Result<String, String> {
    let (mut kept, mut rest) = (String::new(), edited);
    let headings =
        HashSet::<_>::from_iter(edited.lines().filter(|line| line.starts_with(CELL_MARK)));
    for (number, cell) in (1..).zip(&notebook.cells).filter(|it| !it.1.outputs.is_empty()) {
        let own = format!("{}\n", cell.heading);
        let start = headings.contains(&*cell.heading).then(|| rest.find(&own)).flatten();
        // If the heading is gone, either the cell was deleted or its remains are refused later.
        let Some(start) = start else { continue };
        let Some(at) = rest[start..].find(&cell.outputs).map(|at| start + at) else {
            return Err(format!(
                "the edit changes the outputs of cell {number}, which only running it can: edit just its source"
            ));
        };
        kept.push_str(&rest[..at]);
        rest = &rest[at + cell.outputs.len()..];
    }
    Ok(kept + rest)
}

/// Parses the cells of an edited text that has no outputs. The error is a clause that says what is
/// wrong and how to fix it.
pub(super) fn read(notebook: &Notebook, edited: &str) -> Result<Vec<Wanted>, String> {
    let mut wanted = split(notebook, edited)?;
    let old = &notebook.cells;
    let shown = |cell: &Cell| cell.source.clone() + cell.missing_line_end();
    let mut taken = vec![false; old.len()];
    // Compare sources too, since a new cell may have been given an old cell's number.
    pair(
        old,
        &mut wanted,
        &mut taken,
        |it| (it.heading.clone(), shown(it)),
        |it| (it.heading.clone(), it.source.clone()),
    );
    let old_headings = HashSet::<_>::from_iter(old.iter().map(|it| &it.heading));
    let has_a_new_number =
        |it: &Wanted| !old_headings.contains(&it.heading) && !it.heading.starts_with(NEW_CELL);
    if wanted.iter().any(has_a_new_number) {
        // The edit may have renumbered the old cells, so trust sources over headings.
        let by_source = |it: &Wanted| {
            (!it.heading.starts_with(NEW_CELL)).then(|| (it.kind.clone(), it.source.clone()))
        };
        pair(old, &mut wanted, &mut taken, |it| Some((it.kind.clone(), shown(it))), by_source);
    }
    let unpaired =
        HashSet::<_>::from_iter(old.iter().zip(&taken).filter(|it| !it.1).map(|it| &it.0.heading));
    let mut claimed = HashSet::new();
    let mut claims = wanted.iter().filter(|it| it.old.is_none() && unpaired.contains(&it.heading));
    if let Some(twin) = claims.find(|it| !claimed.insert(&it.heading)) {
        return Err(format!(
            "two cells have the heading `{}`: give the new one `{NEW_CELL}: {} ---`",
            twin.heading, twin.kind
        ));
    }
    pair(old, &mut wanted, &mut taken, |it| it.heading.clone(), |it| it.heading.clone());
    if let Some(gone) = taken.iter().position(|it| !it)
        && wanted.iter().any(|it| it.old.is_none())
    {
        return Err(format!(
            "the edit changes the heading of cell {}, which would lose its outputs and metadata: keep \
             the heading, or delete the cell and add the new one in two edits",
            gone + 1
        ));
    }
    let has_other_cells = wanted.len() != old.len();
    for cell in &mut wanted {
        match cell.old.map(|index| &old[index]) {
            Some(old) if shown(old) == cell.source => cell.source.clone_from(&old.source),
            // The extra line end is left from a deleted cell or separates a new one. Drop it.
            Some(old) if has_other_cells && shown(old) + "\n" == cell.source => {
                cell.source.clone_from(&old.source)
            }
            Some(old) if old.source.ends_with('\n') => {}
            _ => cell.source.truncate(cell.source.strip_suffix('\n').unwrap_or(&cell.source).len()),
        }
    }
    Ok(wanted)
}

fn split(notebook: &Notebook, edited: &str) -> Result<Vec<Wanted>, String> {
    let is_special = |line: &&str| line.starts_with("--- ");
    let in_sources = HashSet::<_>::from_iter(
        notebook.cells.iter().flat_map(|it| it.source.lines().filter(is_special)),
    );
    let old_kinds =
        HashMap::<_, _>::from_iter(notebook.cells.iter().map(|it| (&*it.heading, &*it.kind)));
    if let Some(line) = in_sources.iter().find(|line| old_kinds.contains_key(**line)) {
        return Err(format!(
            "a cell's source has the line `{line}`, which is also a heading: read and edit it with `raw`"
        ));
    }
    let mut wanted = Vec::<Wanted>::new();
    for line in edited.split_inclusive('\n').filter(|line| *line != HIDDEN_LINE) {
        let text = line.trim_end_matches(['\r', '\n']);
        if is_special(&text) && !in_sources.contains(text) {
            let new_kind = || Some(HEADING.captures(text)?.get(1)?.as_str());
            if let Some(kind) = old_kinds.get(text).copied().or_else(new_kind) {
                wanted.push(Wanted {
                    old: None,
                    kind: kind.into(),
                    source: String::new(),
                    heading: text.into(),
                });
                continue;
            }
            if OUTPUT_HEADINGS.contains(&text) {
                return Err(format!(
                    "`{text}` would become a line of a source: outputs come only from running a cell, so leave them out of the edit"
                ));
            }
        }
        let is_broken_heading = |line: &str| {
            !in_sources.contains(text)
                && (line.contains('\0')
                    || line.starts_with("--- cell")
                    || line.ends_with(" ---")
                        && line.contains(CELL_MARK)
                        && old_kinds.keys().any(|it| line.ends_with(it)))
        };
        match wanted.last_mut() {
            Some(cell) if !is_broken_heading(text) => cell.source.push_str(line),
            _ => {
                return Err(format!(
                    "`{:.80}` is in no cell, or runs into a heading or an output: a cell starts with a line such as `--- cell new: code ---`",
                    text.replace('\0', "")
                ));
            }
        }
    }
    Ok(wanted)
}

/// Pairs the unpaired old and new cells that have the same key, in order.
fn pair<K: Eq + Hash>(
    old: &[Cell],
    new: &mut [Wanted],
    taken: &mut [bool],
    old_key: impl Fn(&Cell) -> K,
    new_key: impl Fn(&Wanted) -> K,
) {
    let mut free = HashMap::<K, VecDeque<usize>>::new();
    for (index, cell) in old.iter().enumerate().filter(|(index, _)| !taken[*index]) {
        free.entry(old_key(cell)).or_default().push_back(index);
    }
    for cell in new.iter_mut().filter(|cell| cell.old.is_none()) {
        cell.old = free.get_mut(&new_key(cell)).and_then(VecDeque::pop_front);
        cell.old.inspect(|index| taken[*index] = true);
    }
}
