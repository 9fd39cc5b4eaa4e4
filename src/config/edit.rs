//! Adds a name to a list in the config file, or removes one. All other bytes stay unchanged.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use errand_core::{Error, ErrorKind, Result, random_hex};
use serde_json::Value;

use super::text::TextFile;
use super::yaml::{self, Content, Entry, Node};
use super::{Config, load};

/// One change to the list of a setting.
pub(crate) struct ListEdit {
    pub setting: String,
    pub item: String,
    /// Whether the list is to hold the item afterwards.
    pub present: bool,
}

/// Bytes to replace, and their replacement.
type Splice = (Range<usize>, String);

impl Config {
    /// Rereads the config file, passes it to `plan`, and makes the edits that `plan` returns. If
    /// there is no file, this creates errand's own. Returns the file's path.
    pub(crate) fn edit(
        &self,
        plan: impl FnOnce(&Self) -> Result<Vec<ListEdit>>,
    ) -> Result<PathBuf> {
        let refuse = |why: String| Error::new(ErrorKind::Config, why);
        let Some(path) = self.path.clone().or_else(load::own_path) else {
            return Err(refuse("there is no HOME to keep a config in; give --config FILE".into()));
        };
        let failed = |why| Error::io(format_args!("cannot write {}", path.display()), &why);
        let real = path.canonicalize().unwrap_or_else(|_| path.clone());
        let dir = real.parent().unwrap_or(Path::new("/"));
        let lock = fs::create_dir_all(dir).and_then(|()| File::open(dir)).map_err(failed)?;
        // Some network filesystems have no locks. Edit the file anyway.
        let _ = lock.lock();
        let (file, saved) = if real.exists() {
            (TextFile::read(&real)?, Self::load(&path)?)
        } else {
            (TextFile::default(), Self::default())
        };
        let edits = plan(&saved)?;
        let apply_one = |text: String, edit| {
            apply(&text, &edit).ok_or_else(|| {
                let (path, ListEdit { setting, item, present }) = (path.display(), &edit);
                let change = if *present { "add it to" } else { "remove it from" };
                refuse(format!(
                    "{path}: cannot save `{item}` without changing more of the file; \
                     {change} `{setting}` by hand"
                ))
            })
        };
        if let Some(bytes) = file.edited(|text| edits.into_iter().try_fold(text, apply_one))? {
            replace(&real, &bytes).map_err(failed)?;
        }
        Ok(path)
    }
}

/// Replaces the file by rename if that keeps its owner and links, or else overwrites it.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    let old = file.metadata()?;
    let draft = path.with_file_name(format!(".errand-{}", random_hex(8)));
    if old.nlink() == 1
        && let Ok(mut new) = File::options().write(true).create_new(true).mode(0o600).open(&draft)
    {
        let written = new.write_all(bytes).and_then(|()| new.sync_all());
        let renamed = written.is_ok()
            && fchown(&new, Some(old.uid()), Some(old.gid())).is_ok()
            && new.set_permissions(old.permissions()).is_ok()
            && fs::rename(&draft, path).is_ok();
        if renamed {
            return Ok(());
        }
        let _ = fs::remove_file(&draft);
        written?;
    }
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)
}

/// Returns the edited text, or `None` unless parsing it again shows this change and no other.
fn apply(text: &str, edit: &ListEdit) -> Option<String> {
    let root = yaml::parse(text).ok()?;
    let mut wanted = root.as_ref().map(Node::to_value).unwrap_or_default();
    let dotted = wanted.get(&edit.setting).is_some();
    let path: Vec<&str> =
        if dotted { vec![&edit.setting] } else { edit.setting.split('.').collect() };
    let list = path.iter().try_fold(&mut wanted, |value, key| {
        (value.is_object() || value.is_null()).then(|| &mut value[*key])
    })?;
    let mut items = match list.take() {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        Value::String(names) => names.split(',').map(|name| name.trim().into()).collect(),
        _ => return None,
    };
    let found = items.iter().position(|item| {
        item.as_str().is_some_and(|item| item.trim().eq_ignore_ascii_case(&edit.item))
    });
    match (found, edit.present) {
        (None, true) => items.push(edit.item.as_str().into()),
        (Some(index), false) => drop(items.remove(index)),
        _ => return Some(text.to_owned()),
    }
    let editor = Editor { text, items: &items, json: root.as_ref().is_some_and(|root| root.flow) };
    let mut edited = text.to_owned();
    for (range, new) in editor.splices(root.as_ref(), None, &path, found)? {
        edited.get(range.clone())?;
        edited.replace_range(range, &new);
    }
    *list = items.into();
    (yaml::parse(&edited).ok()??.to_value() == wanted).then_some(())?;
    // The item may be listed twice.
    apply(&edited, edit)
}

struct Editor<'a> {
    text: &'a str,
    /// What the list is to hold.
    items: &'a [Value],
    /// Whether the file may be JSON, and so needs quotes.
    json: bool,
}

impl Editor<'_> {
    /// The splices that make the edit, from the end of the text to its start. `node` is the value
    /// of the entry `owner`.
    fn splices(
        &self,
        node: Option<&Node>,
        owner: Option<&Entry>,
        path: &[&str],
        removed: Option<usize>,
    ) -> Option<Vec<Splice>> {
        let Some(node) = node else { return Some(vec![self.lines_at(self.text.len(), 0, path)]) };
        let splice = match (&node.content, path) {
            (Content::Map(entries), [key, rest @ ..]) => {
                if let Some(entry) = entries.iter().rfind(|entry| entry.key == *key) {
                    return self.splices(Some(&entry.value), Some(entry), rest, removed);
                }
                if node.flow {
                    let comma = if entries.is_empty() { "" } else { ", " };
                    insertion(node.span.start + 1, format!("{}{comma}", self.entry(path)))
                } else {
                    let indent = self.column(entries.iter().find(|e| !e.merged)?.key_span.start);
                    let at = owner.map_or(self.text.len(), |o| self.next_line(o.key_span.end));
                    self.lines_at(at, indent, path)
                }
            }
            (Content::List(old), []) => return self.in_list(node, old, owner?, removed),
            (Content::Scalar(Value::Null), _) if !self.is_written(node) => {
                let key = &owner?.key_span;
                if path.is_empty() {
                    insertion(self.after_colon(owner?)?, format!(" {}", self.value(path)))
                } else {
                    self.lines_at(self.next_line(key.end), self.column(key.start) + 2, path)
                }
            }
            _ => (node.span.clone(), self.value(path)),
        };
        Some(vec![splice])
    }

    fn in_list(
        &self,
        list: &Node,
        old: &[Node],
        owner: &Entry,
        removed: Option<usize>,
    ) -> Option<Vec<Splice>> {
        let Some(index) = removed else {
            let word = self.word(self.items.last()?);
            return Some(vec![match old.last() {
                None => insertion(list.span.start + 1, word),
                Some(last) if list.flow => insertion(last.span.end, format!(", {word}")),
                Some(last) => {
                    let dash = &self.text[self.line_start(last.span.start)..last.span.start];
                    self.line_at(self.next_line(last.span.end), &format!("{dash}{word}"))
                }
            }]);
        };
        let span = old.get(index)?.span.clone();
        let line = self.line_start(span.start)..self.next_line(span.end);
        if !list.flow {
            let emptied = insertion(self.after_colon(owner)?, " []".into());
            let emptied = Some(emptied).filter(|_| self.items.is_empty());
            return Some([(line, String::new())].into_iter().chain(emptied).collect());
        }
        let after = &self.text[span.end..];
        let range = match (after.trim_start().strip_prefix(','), old[..index].last()) {
            (Some(rest), _) => span.start..self.text.len() - rest.trim_start_matches(' ').len(),
            (None, Some(previous)) => previous.span.end..span.end,
            (None, None) => span,
        };
        Some(vec![(range, String::new())])
    }

    /// Whether a null is written out, as `~` or `null`, rather than left empty.
    fn is_written(&self, null: &Node) -> bool {
        matches!(self.text.get(null.span.clone()), Some("~" | "null" | "Null" | "NULL"))
    }

    fn word(&self, item: &Value) -> String {
        let plain = |name: &&str| {
            name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let plain = item.as_str().filter(plain).filter(|_| !self.json);
        plain.map_or_else(|| item.to_string(), str::to_owned)
    }

    /// Formats the list on one line, nested in a map for each key in `path`.
    fn value(&self, path: &[&str]) -> String {
        if path.is_empty() {
            let words: Vec<_> = self.items.iter().map(|item| self.word(item)).collect();
            return format!("[{}]", words.join(", "));
        }
        format!("{{{}}}", self.entry(path))
    }

    fn entry(&self, path: &[&str]) -> String {
        format!("{}: {}", self.word(&path[0].into()), self.value(&path[1..]))
    }

    fn lines_at(&self, at: usize, indent: usize, path: &[&str]) -> Splice {
        let line = |(depth, key)| format!("{}{key}:", " ".repeat(indent + 2 * depth));
        let keys: Vec<_> = path.iter().enumerate().map(line).collect();
        self.line_at(at, &format!("{} {}", keys.join(self.newline()), self.value(&[])))
    }

    fn line_at(&self, at: usize, line: &str) -> Splice {
        let unended = self.line_start(at) < at;
        insertion(
            at,
            format!("{}{line}{}", if unended { self.newline() } else { "" }, self.newline()),
        )
    }

    fn newline(&self) -> &'static str {
        ["\r\n", "\r"].into_iter().find(|end| self.text.contains(end)).unwrap_or("\n")
    }

    fn after_colon(&self, entry: &Entry) -> Option<usize> {
        Some(entry.key_span.end + self.text[entry.key_span.end..].find(':')? + 1)
    }

    fn line_start(&self, at: usize) -> usize {
        self.text[..at].rfind(['\n', '\r']).map_or(0, |end| end + 1)
    }

    fn next_line(&self, at: usize) -> usize {
        let rest = &self.text[at..];
        let end = rest.find(['\n', '\r']);
        at + end.map_or(rest.len(), |end| end + if rest[end..].starts_with("\r\n") { 2 } else { 1 })
    }

    fn column(&self, at: usize) -> usize {
        at - self.line_start(at)
    }
}

fn insertion(at: usize, text: String) -> Splice {
    (at..at, text)
}
