//! Parses a V4A patch. It depends on the standard library alone, so a fuzz target can include it.

/// What a patch does to one file.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Operation<'a> {
    Add {
        path: &'a str,
        lines: Vec<&'a str>,
    },
    Delete {
        path: &'a str,
    },
    /// A move is an update with no hunks.
    Update {
        path: &'a str,
        to: Option<&'a str>,
        hunks: Vec<Hunk<'a>>,
    },
}

/// One change to a file.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Hunk<'a> {
    /// Lines of the file that lead to the place, outermost first.
    pub(crate) hints: Vec<&'a str>,
    pub(crate) lines: Vec<Line<'a>>,
    /// Whether it says that it belongs at the end of the file.
    pub(crate) at_end: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Line<'a> {
    Context(&'a str),
    Removed(&'a str),
    Added(&'a str),
    /// A line with nothing on it: an empty line of context, or only spacing in the patch.
    Empty,
}

/// The operations of `patch`, in order, or what is wrong with it.
pub(crate) fn parse(patch: &str) -> Result<Vec<Operation<'_>>, String> {
    let patch = patch.strip_prefix('\u{feff}').unwrap_or(patch);
    let mut parser = Parser::default();
    for (index, line) in patch.lines().enumerate() {
        parser.line(line).map_err(|why| format!("line {} of the patch: {why}", index + 1))?;
    }
    parser.close()?;
    if parser.operations.is_empty() {
        return Err(format!("the patch names no file: {HEADERS}"));
    }
    Ok(parser.operations)
}

const HEADERS: &str = "start each file with '*** Update File: PATH', '*** Add File: PATH', \
                       '*** Delete File: PATH' or '*** Move File: FROM -> TO'";

#[derive(Default)]
struct Parser<'a> {
    operations: Vec<Operation<'a>>,
    current: Option<Operation<'a>>,
    /// Empty lines that count only if more of the same hunk or file follows.
    empties: usize,
}

impl<'a> Parser<'a> {
    fn line(&mut self, line: &'a str) -> Result<(), String> {
        if line.is_empty() {
            self.empties += 1;
            return Ok(());
        }
        let empties = std::mem::take(&mut self.empties);
        if let Some(marker) = line.strip_prefix("***").filter(|rest| is_marker(rest)) {
            return self.marker(marker.trim());
        }
        match &mut self.current {
            Some(Operation::Update { hunks, .. }) => {
                hunk_line(hunks, line, empties);
                Ok(())
            }
            Some(Operation::Add { lines, .. }) => match line.strip_prefix('+') {
                Some(text) => {
                    lines.extend(std::iter::repeat_n(
                        "",
                        if lines.is_empty() { 0 } else { empties },
                    ));
                    lines.push(text);
                    Ok(())
                }
                None if line.trim().is_empty() => {
                    self.empties = empties + 1;
                    Ok(())
                }
                None if is_decoration(line) || (lines.is_empty() && line.starts_with("@@")) => {
                    Ok(())
                }
                None => Err("start each line of a new file with '+'".into()),
            },
            // Some models list the lines of the file that they delete.
            Some(Operation::Delete { .. }) if !line.starts_with('+') => Ok(()),
            // Prose and fences around the patch do no harm, but a lost change would.
            None if !line.starts_with(['+', '-', '@']) => Ok(()),
            _ => Err(format!("this change belongs to no file: {HEADERS}")),
        }
    }

    fn marker(&mut self, marker: &'a str) -> Result<(), String> {
        let (name, path) = marker.split_once(':').unwrap_or((marker, ""));
        let named = |path: &'a str| match path.trim() {
            "" => Err(format!("'*** {name}' needs a path")),
            path => Ok(path),
        };
        let next = match (marker_name(name).as_str(), &mut self.current) {
            ("begin patch" | "end patch", _) => None,
            ("add file", _) => Some(Operation::Add { path: named(path)?, lines: Vec::new() }),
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
            _ => return Err(format!("'*** {name}' is not part of the format: {HEADERS}")),
        };
        self.close()?;
        self.current = next;
        Ok(())
    }

    fn close(&mut self) -> Result<(), String> {
        let mut operation = self.current.take();
        if let Some(Operation::Update { path, to, hunks }) = &mut operation {
            hunks.retain(|hunk| !hunk.lines.is_empty());
            let mut lines = hunks.iter().flat_map(|hunk| &hunk.lines);
            if to.is_none() && !lines.any(|line| matches!(line, Line::Added(_) | Line::Removed(_)))
            {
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

fn is_decoration(line: &str) -> bool {
    line.starts_with("\\ No newline")
}

fn hunk_line<'a>(hunks: &mut Vec<Hunk<'a>>, line: &'a str, empties: usize) {
    let header = line.strip_prefix("@@");
    let is_over = |hunk: &Hunk| hunk.at_end || (header.is_some() && !hunk.lines.is_empty());
    if hunks.last().is_none_or(is_over) {
        hunks.push(Hunk::default());
    }
    let Some(hunk) = hunks.last_mut().filter(|_| !is_decoration(line)) else { return };
    if let Some(header) = header {
        hunk.hints.extend(Some(hint(header)).filter(|hint| !hint.is_empty()));
        return;
    }
    if !hunk.lines.is_empty() {
        hunk.lines.extend(std::iter::repeat_n(Line::Empty, empties));
    }
    hunk.lines.push(match line.split_at_checked(1) {
        Some(("+", text)) => Line::Added(text),
        Some(("-", text)) => Line::Removed(text),
        Some((" ", text)) => Line::Context(text),
        _ => Line::Context(line),
    });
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
