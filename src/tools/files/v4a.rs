//! Parses a V4A patch. It depends on the standard library alone, so a fuzz target can include it.

use std::collections::BTreeSet;

/// The most files and the most hunks in one patch.
pub(crate) const MAX_PARTS: usize = 1000;

/// What a patch does to one file.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Operation<'a> {
    Add {
        path: &'a str,
        text: String,
    },
    Delete {
        path: &'a str,
    },
    /// A move is an update with no hunks.
    Update {
        path: &'a str,
        to: Option<&'a str>,
        hunks: Vec<Hunk>,
    },
}

/// One change to a file.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Hunk {
    /// The text of the `@@` lines that locate the hunk in the file, outermost first.
    pub(crate) hints: String,
    /// The hunk's text, with the patch's empty lines read as empty lines of context.
    pub(crate) spaced: Sides,
    /// The hunk's text, with the patch's empty lines ignored.
    pub(crate) tight: Sides,
    /// Whether the hunk is marked as belonging at the end of the file.
    pub(crate) at_end: bool,
    /// The lines of context that could also be indented headers, trimmed, with their numbers.
    pub(crate) lookalikes: Vec<(usize, String)>,
}

/// Whole lines, before and after a change.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Sides {
    pub(crate) old: String,
    pub(crate) new: String,
}

impl Hunk {
    fn is_empty(&self) -> bool {
        self.tight == Sides::default()
    }
}

/// Why a patch cannot be read.
#[derive(Debug)]
pub(crate) enum Fault {
    Malformed(String),
    TooManyParts,
}

/// The operations of `patch`, in order.
///
/// In an update, an indented line that looks like a header may be a context line, and only the file
/// can show which. Such a line is parsed as context and listed in [`Hunk::lookalikes`], unless its
/// line's number is in `headers`.
pub(crate) fn parse<'a>(
    patch: &'a str,
    headers: &BTreeSet<usize>,
) -> Result<Vec<Operation<'a>>, Fault> {
    let patch = patch.strip_prefix('\u{feff}').unwrap_or(patch);
    let margin = margin(patch);
    let mut parser = Parser::default();
    for (number, line) in (1..).zip(patch.lines()) {
        let line = line.strip_prefix(margin).unwrap_or_else(|| line.trim_start());
        parser
            .line(line, number, headers.contains(&number))
            .map_err(|why| Fault::Malformed(format!("line {number} of the patch: {why}")))?;
        let files = parser.operations.len() + usize::from(parser.current.is_some());
        if files.max(parser.hunks) > MAX_PARTS {
            return Err(Fault::TooManyParts);
        }
    }
    parser.close().map_err(Fault::Malformed)?;
    if parser.operations.is_empty() {
        return Err(Fault::Malformed(format!("the patch names no file: {HEADERS}")));
    }
    Ok(parser.operations)
}

/// The indentation that all lines share, as when the patch is a string in a script's function.
fn margin(patch: &str) -> &str {
    let body = patch.strip_prefix("*** Begin Patch").unwrap_or(patch);
    let lines = body.lines().filter(|line| !line.trim().is_empty());
    let indents = lines.map(|line| line.strip_suffix(line.trim_start_matches([' ', '\t'])));
    let shared = indents.flatten().reduce(|margin, indent| {
        &margin[..margin.bytes().zip(indent.bytes()).take_while(|(a, b)| a == b).count()]
    });
    shared.unwrap_or_default()
}

const HEADERS: &str = "start each file with '*** Update File: PATH', '*** Add File: PATH', \
                       '*** Delete File: PATH' or '*** Move File: FROM -> TO'";

#[derive(Default)]
struct Parser<'a> {
    operations: Vec<Operation<'a>>,
    current: Option<Operation<'a>>,
    /// Whether the current update has a line that is, or may be, something other than context.
    may_change: bool,
    /// The number of pending empty lines. They count only if the same hunk or file continues.
    empties: usize,
    hunks: usize,
}

impl<'a> Parser<'a> {
    fn line(&mut self, line: &'a str, number: usize, is_header: bool) -> Result<(), String> {
        if line.is_empty() {
            self.empties += 1;
            return Ok(());
        }
        let empties = std::mem::take(&mut self.empties);
        let marker = line.trim_start().strip_prefix("***").filter(|rest| is_marker(rest));
        let may_be_context =
            matches!(self.current, Some(Operation::Update { .. })) && !line.starts_with('*');
        if let Some(marker) = marker.filter(|_| is_header || !may_be_context) {
            return self.marker(marker.trim());
        }
        match &mut self.current {
            Some(Operation::Update { hunks, .. }) => {
                self.may_change |= marker.is_some() || line.starts_with(['+', '-']);
                self.hunks += usize::from(hunk_line(hunks, line, empties));
                if let Some(hunk) = hunks.last_mut().filter(|_| marker.is_some()) {
                    hunk.lookalikes.push((number, line.trim().to_owned()));
                }
                Ok(())
            }
            Some(Operation::Add { text, .. }) => match line.strip_prefix('+') {
                Some(added) => {
                    text.push_str(&"\n".repeat(if text.is_empty() { 0 } else { empties }));
                    text.extend([added, "\n"]);
                    Ok(())
                }
                None if line.trim().is_empty() => {
                    self.empties = empties + 1;
                    Ok(())
                }
                None if is_decoration(line) || (text.is_empty() && line.starts_with("@@")) => {
                    Ok(())
                }
                None => Err("start each line of a new file with '+'".into()),
            },
            // Some models list the lines of the file that they delete.
            Some(Operation::Delete { .. }) if line.starts_with('-') => Ok(()),
            _ if resembles_header(line) => Err(format!("this is not quite a header: {HEADERS}")),
            Some(Operation::Delete { .. }) if !line.starts_with('+') => Ok(()),
            // Ignore prose and fences around the patch, but never a line that looks like a change.
            None if !line.starts_with(['+', '-', '@']) => Ok(()),
            _ => Err(format!("this change belongs to no file: {HEADERS}")),
        }
    }

    fn marker(&mut self, marker: &'a str) -> Result<(), String> {
        let (name, path) = marker.split_once(':').unwrap_or((marker, ""));
        let named = |path: &'a str| match path.trim() {
            "" => Err(format!("'*** {name:.80}' needs a path")),
            path => Ok(path),
        };
        let next = match (marker_name(name).as_str(), &mut self.current) {
            ("begin patch" | "end patch", _) => None,
            ("add file", _) => Some(Operation::Add { path: named(path)?, text: String::new() }),
            ("delete file", _) => Some(Operation::Delete { path: named(path)? }),
            ("update file", _) => {
                Some(Operation::Update { path: named(path)?, to: None, hunks: Vec::new() })
            }
            ("move file", _) => {
                let arrow = path.split_once(" -> ").or_else(|| path.split_once("->"));
                let (from, to) = arrow.ok_or("write a move as '*** Move File: FROM -> TO'")?;
                Some(Operation::Update {
                    path: named(from)?,
                    to: Some(named(to)?),
                    hunks: Vec::new(),
                })
            }
            ("move to", Some(Operation::Update { to: to @ None, .. })) => {
                *to = Some(named(path)?);
                return Ok(());
            }
            ("move to", _) => return Err("put one '*** Move to:' after '*** Update File:'".into()),
            ("end of file", current) => {
                if let Some(Operation::Update { hunks, .. }) = current
                    && let Some(hunk) = hunks.last_mut()
                {
                    hunk.at_end = true;
                }
                return Ok(());
            }
            _ => return Err(format!("'*** {name:.80}' is not part of the format: {HEADERS}")),
        };
        self.close()?;
        self.current = next;
        Ok(())
    }

    fn close(&mut self) -> Result<(), String> {
        let mut operation = self.current.take();
        let may_change = std::mem::take(&mut self.may_change);
        if let Some(Operation::Update { path, to, hunks }) = &mut operation {
            hunks.retain(|hunk| !hunk.is_empty());
            if to.is_none() && !may_change {
                return Err(format!(
                    "the update of {path} changes nothing: give it '-' or '+' lines"
                ));
            }
        }
        self.operations.extend(operation);
        Ok(())
    }
}

fn marker_name(name: &str) -> String {
    name.trim_matches(['*', ' ', '\t']).to_ascii_lowercase()
}

/// Whether what follows `***` is meant as a marker, and is not Markdown given as context.
fn is_marker(rest: &str) -> bool {
    let name = marker_name(rest.split(':').next().unwrap_or(rest));
    name == "move to" || name.ends_with(" file") || name.ends_with(" patch")
}

/// Whether `line` is a mistyped header, such as `** Delete File: a` or `*** Delete a`.
fn resembles_header(line: &str) -> bool {
    const VERBS: [&str; 9] =
        ["add", "create", "delete", "edit", "modify", "move", "remove", "rename", "update"];
    let words = line.trim_start_matches(|c: char| !c.is_alphabetic());
    let is_starred = line[..line.len() - words.len()].contains("***");
    let name = words.split_once(':').map_or(words, |(name, _)| name);
    let letters = name.chars().filter(char::is_ascii_alphabetic).take(16);
    let letters = letters.collect::<String>().to_ascii_lowercase();
    let mut objects = VERBS.iter().filter_map(|verb| letters.strip_prefix(verb));
    let has_colon = name.len() < words.len();
    objects.any(|object| is_starred || (has_colon && (object == "file" || letters == "moveto")))
}

fn is_decoration(line: &str) -> bool {
    line.starts_with("\\ No newline")
}

/// Adds a line to an update, and says whether it is the first of a hunk's text.
fn hunk_line(hunks: &mut Vec<Hunk>, line: &str, empties: usize) -> bool {
    let header = line.strip_prefix("@@");
    let is_over = |hunk: &Hunk| hunk.at_end || (header.is_some() && !hunk.is_empty());
    if hunks.last().is_none_or(is_over) {
        hunks.pop_if(|hunk| hunk.is_empty());
        hunks.push(Hunk::default());
    }
    let Some(hunk) = hunks.last_mut().filter(|_| !is_decoration(line)) else { return false };
    if let Some(hint) = header.map(hint) {
        if !hint.is_empty() {
            hunk.hints.extend([hint, "\n"]);
        }
        return false;
    }
    let is_first = hunk.is_empty();
    if !is_first {
        hunk.spaced.old.push_str(&"\n".repeat(empties));
        hunk.spaced.new.push_str(&"\n".repeat(empties));
    }
    let text = line.strip_prefix(['+', '-', ' ']).unwrap_or(line);
    for sides in [&mut hunk.spaced, &mut hunk.tight] {
        if !line.starts_with('+') {
            sides.old.extend([text, "\n"]);
        }
        if !line.starts_with('-') {
            sides.new.extend([text, "\n"]);
        }
    }
    is_first
}

/// The text of a hunk's header, without a closing `@@` or a unified diff's line numbers.
fn hint(header: &str) -> &str {
    let is_numbers = |text: &str| {
        text.trim_start().starts_with('-') && text.chars().all(|c| "-+, 0123456789".contains(c))
    };
    match header.split_once("@@") {
        Some((numbers, rest)) if is_numbers(numbers) => rest.trim(),
        _ => header.trim_end().trim_end_matches("@@").trim(),
    }
}
