//! Converts an edit's indentation to the file's.

use std::collections::BTreeMap;

use super::fold::is_wide_blank;

/// The width of an indentation level, if the text does not reveal it.
const USUAL_LEVEL: usize = 4;

/// If the file's indentation step is more than this many times the edit's, it is taken as alignment
/// rather than a level.
const MAX_WIDENING: usize = 16;

/// A line's indentation, and the rest of it.
pub(super) fn split(line: &str) -> (&str, &str) {
    line.split_at(line.len() - line.trim_start_matches(is_wide_blank).len())
}

/// Translates indentation, from the lines that an edit and the file have in common.
pub(super) struct Indenter<'a> {
    /// The file's indentation for each of the edit's.
    known: BTreeMap<&'a str, &'a str>,
    /// How many characters make a level, in the edit and in the file.
    level: (usize, usize),
    /// What the file indents with.
    fill: char,
}

impl<'a> Indenter<'a> {
    /// `pairs` holds the edit's and the file's indentation of each common line; `new` holds the
    /// indentation of each line that the edit writes.
    pub(super) fn new(pairs: &[(&'a str, &'a str)], new: impl Iterator<Item = &'a str>) -> Self {
        let known: BTreeMap<_, _> = pairs.iter().rev().copied().collect();
        let edits: Vec<&str> = known.keys().copied().chain(new).collect();
        let fill_of = |indents: &[&str]| indents.iter().find_map(|indent| indent.chars().next());
        let edit_fill = fill_of(&edits).unwrap_or(' ');
        let fill = fill_of(&known.values().copied().collect::<Vec<_>>()).unwrap_or(edit_fill);
        let steps = known.iter().zip(known.iter().skip(1));
        let measured = steps
            .map(|(a, b)| {
                (b.0.len().saturating_sub(a.0.len()), b.1.len().saturating_sub(a.1.len()))
            })
            .find(|&(edit, file)| edit > 0 && (1..=edit * MAX_WIDENING).contains(&file));
        let level = measured.unwrap_or_else(|| match (edit_fill, fill) {
            (' ', '\t') => {
                let widths = edits.iter().map(|indent| indent.len());
                let first = widths.clone().min().unwrap_or(0);
                let step = widths.map(|width| width - first).filter(|&step| step > 0).min();
                (step.unwrap_or(USUAL_LEVEL), 1)
            }
            ('\t', ' ') => (1, USUAL_LEVEL),
            _ => (1, 1),
        });
        Self { known, level, fill }
    }

    /// Records a pair again, so that the nearest line wins if the edit indents inconsistently.
    pub(super) fn record_nearest(&mut self, edit: &'a str, file: &'a str) {
        self.known.insert(edit, file);
    }

    /// Converts `indent` from the edit's style to the file's.
    pub(super) fn translate(&self, indent: &str) -> String {
        let (edit_level, file_level) = self.level;
        let outer = self.known.iter().rev().find(|(edit, _)| indent.starts_with(**edit));
        if let Some((edit, file)) = outer {
            let deeper = indent.len() - edit.len();
            // With tabs, a remainder of less than one level is alignment, and stays as spaces.
            let (levels, alignment) = match self.fill {
                '\t' => (deeper / edit_level * file_level, deeper % edit_level),
                _ => (deeper * file_level / edit_level, 0),
            };
            return match self.level {
                (1, 1) => format!("{file}{}", &indent[edit.len()..]),
                _ => format!(
                    "{file}{}{}",
                    self.fill.to_string().repeat(levels),
                    " ".repeat(alignment)
                ),
            };
        }
        let Some((edit, file)) = self.known.iter().min_by_key(|(edit, _)| edit.len()) else {
            return indent.to_owned();
        };
        let shallower = edit.len().saturating_sub(indent.len()) * file_level / edit_level;
        file.chars().take(file.chars().count().saturating_sub(shallower)).collect()
    }
}
