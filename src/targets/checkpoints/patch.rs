//! The difference between two trees, as a patch that `git apply` takes.

use std::fmt::Write as _;
use std::io::Write as _;
use std::time::{Duration, Instant};

use errand_core::Result;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::compare::Difference;
use super::site::Site;
use super::store::Store;
use super::summary::brief;
use super::tree::{Node, why_out};
use crate::targets::paths::overlap;

/// After this long, the rest of a file is shown as replaced.
const DIFF_TIME: Duration = Duration::from_secs(1);
/// A larger file is only named, since a diff holds both of its versions in memory.
pub(super) const MAX_FILE: u64 = 32 << 20;
const LINK: u32 = 0o120_000;

/// How much of a difference to show.
pub(crate) struct View {
    /// If this is not empty, only changes within these paths are shown.
    pub paths: Vec<String>,
    pub form: Form,
    pub max_bytes: usize,
    /// The most bytes of one binary file's patch.
    pub max_binary: usize,
    /// Whether the content of the file at this path must not be shown.
    pub withholds: Box<dyn Fn(&str) -> bool + Send>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Patch,
    /// A line for each path, with the number of lines added and removed.
    Stat,
}

impl View {
    pub(crate) fn whole(paths: &[&str], form: Form) -> Self {
        Self {
            paths: paths.iter().map(|path| (*path).into()).collect(),
            form,
            max_bytes: usize::MAX,
            max_binary: usize::MAX,
            withholds: Box::new(|_| false),
        }
    }
}

/// A file's mode, as git has it, and its content.
type Side = Option<(u32, Vec<u8>)>;

/// Formats the differences. Changes that the patch cannot include are listed in comments at its
/// top.
pub(super) fn write(
    store: &Store,
    site: &Site,
    mut differences: Vec<Difference>,
    view: &View,
) -> Result<String> {
    let only = site.locate(&view.paths)?;
    let is_wanted = |it: &Difference| only.iter().any(|path| overlap(&it.path, path));
    differences.retain(|it| only.is_empty() || is_wanted(it));
    if view.form == Form::Stat {
        return stat(store, site, differences, view);
    }
    let (mut patch, mut omitted, mut is_full) = (String::new(), Vec::new(), false);
    for Difference { path, nodes, .. } in differences.into_iter().filter(|it| !it.is_git) {
        if let Some(why) = nodes.iter().find_map(why_out).and_then(|why| why.reason()) {
            let inner = store.changed_inside(&path, nodes.each_ref());
            omitted.extend(
                inner
                    .iter()
                    .map(|it| format!("{} (not held: {why})", quoted("", site.relative(it)))),
            );
            continue;
        }
        let mut omit =
            |why: &str| omitted.push(format!("{} ({why})", quoted("", site.relative(&path))));
        if nodes.iter().any(|node| size_of(node) > MAX_FILE) {
            omit("too large for a patch");
            continue;
        } else if (view.withholds)(&String::from_utf8_lossy(&path)) {
            omit("it may hold credentials");
            continue;
        } else if is_full {
            omit("no room: ask for it by `path`");
            continue;
        }
        let [old, new] = nodes.map(|node| side(store, node));
        let (name, old, new) = (site.relative(&path), old?, new?);
        let is_binary = [&old, &new].into_iter().flatten().any(|(_, it)| as_text(it).is_none());
        let text = match (&old, &new) {
            (Some((from, _)), Some((to, _))) if (*from == LINK) != (*to == LINK) => {
                file(name, &old, &None) + &file(name, &None, &new)
            }
            _ => file(name, &old, &new),
        };
        if text.is_empty() {
            omit(if old.is_none() { "a directory" } else { "a mode that git does not keep" });
        } else if is_binary && text.len() > view.max_binary {
            omit("binary");
        } else if text.len() > view.max_bytes {
            omit("too long: read the file");
        } else if patch.len() + text.len() > view.max_bytes {
            is_full = true;
            omit("no room: ask for it by `path`");
        } else {
            patch += &text;
        }
    }
    Ok(brief(omitted).iter().map(|it| format!("# Not shown: {it}\n")).collect::<String>() + &patch)
}

fn stat(store: &Store, site: &Site, differences: Vec<Difference>, view: &View) -> Result<String> {
    let (mut text, mut totals, mut unshown) = (String::new(), [0, 0], 0);
    let count = differences.len();
    for Difference { path, nodes, is_git } in differences {
        let (mut names, sizes) = (vec![path.clone()], nodes.each_ref().map(size_of));
        let in_bytes = format!("{} -> {} bytes", sizes[0], sizes[1]);
        let what = if let Some(why) = nodes.iter().find_map(why_out).and_then(|why| why.reason()) {
            names = store.changed_inside(&path, nodes.each_ref());
            format!("not held: {why}")
        } else if is_git {
            "git's own files".into()
        } else if sizes.iter().any(|size| *size > MAX_FILE) {
            in_bytes
        } else {
            let [old, new] = nodes.map(|node| side(store, node));
            let sides = [old?, new?];
            match sides.each_ref().map(|side| side.as_ref().map_or(Some(""), |it| as_text(&it.1))) {
                _ if sides == [None, None] => "a directory".into(),
                [Some(old), Some(new)] => {
                    let [added, removed] = count_lines(old, new);
                    totals = [totals[0] + added, totals[1] + removed];
                    format!("+{added} -{removed}")
                }
                _ => in_bytes,
            }
        };
        for line in names.iter().map(|it| format!("{} | {what}\n", quoted("", site.relative(it)))) {
            if unshown > 0 || text.len() + line.len() > view.max_bytes {
                unshown += 1;
            } else {
                text += &line;
            }
        }
    }
    if unshown > 0 {
        let _ = writeln!(text, "{unshown} more: ask for them by `path`");
    }
    if count > 0 {
        let _ = writeln!(text, "{count} changed, +{} -{}", totals[0], totals[1]);
    }
    Ok(text)
}

fn size_of(node: &Option<Node>) -> u64 {
    if let Some(Node::File { size, .. }) = node { *size } else { 0 }
}

/// How many lines were added, and how many removed.
fn count_lines(old: &str, new: &str) -> [usize; 2] {
    let changes = compare(old, new).1.into_iter().filter(|op| op.tag() != DiffTag::Equal);
    changes.fold([0, 0], |[added, removed], op| {
        [added + op.new_range().len(), removed + op.old_range().len()]
    })
}

/// The lines of both texts, and the edits between them. As in git, only `\n` ends a line.
fn compare<'a>(old: &'a str, new: &'a str) -> ([Vec<&'a str>; 2], Vec<DiffOp>) {
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let deadline = Some(Instant::now() + DIFF_TIME);
    let ops = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    ([old, new], ops)
}

fn side(store: &Store, node: Option<Node>) -> Result<Side> {
    Ok(match node {
        Some(Node::File { mode, hash, .. }) => {
            Some((if mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 }, store.get(&hash)?))
        }
        Some(Node::Link(target)) => Some((LINK, target)),
        _ => None,
    })
}

fn as_text(content: &[u8]) -> Option<&str> {
    std::str::from_utf8(content).ok().filter(|text| !text.contains('\0'))
}

fn file(name: &[u8], old: &Side, new: &Side) -> String {
    if old == new {
        return String::new();
    }
    let names = [quoted("a/", name), quoted("b/", name)];
    let mut text = format!("diff --git {} {}\n", names[0], names[1]);
    let mut kept_mode = String::new();
    match [old, new].map(|side| side.as_ref().map(|it| it.0)) {
        [None, Some(mode)] => text += &format!("new file mode {mode:o}\n"),
        [Some(mode), None] => text += &format!("deleted file mode {mode:o}\n"),
        [Some(from), Some(to)] if from != to => {
            text += &format!("old mode {from:o}\nnew mode {to:o}\n")
        }
        [mode, _] => kept_mode = format!(" {:o}", mode.unwrap_or_default()),
    }
    let [from, to] = [old, new].map(|side| side.as_ref().map_or(&[][..], |it| &it.1));
    if from == to {
        return text;
    }
    let ids = [old, new].map(blob_id);
    let (Some(from), Some(to)) = (as_text(from), as_text(to)) else {
        return text
            + &format!(
                "index {}..{}{kept_mode}\nGIT binary patch\n{}",
                ids[0],
                ids[1],
                literal(to)
            );
    };
    let [a, b] = [(old, &names[0]), (new, &names[1])]
        .map(|(side, name)| side.as_ref().map_or("/dev/null", |_| name));
    text + &format!(
        "index {:.7}..{:.7}{kept_mode}\n--- {a}\n+++ {b}\n{}",
        ids[0],
        ids[1],
        hunks(from, to)
    )
}

fn blob_id(side: &Side) -> String {
    let Some((_, content)) = side else { return "0".repeat(40) };
    hex::encode(
        Sha1::new_with_prefix(format!("blob {}\0", content.len())).chain_update(content).finalize(),
    )
}

fn hunks(old: &str, new: &str) -> String {
    let ([old, new], ops) = compare(old, new);
    let (mut text, mut starts) = (String::new(), [0, 0]);
    for group in group_diff_ops(ops, 3) {
        let (mut body, mut counts) = (String::new(), [0, 0]);
        if let Some(first) = group.first().filter(|first| first.tag() == DiffTag::Equal) {
            starts = [first.old_range().start, first.new_range().start];
        }
        for op in group {
            let (from, to) = (&old[op.old_range()], &new[op.new_range()]);
            counts = [counts[0] + from.len(), counts[1] + to.len()];
            let parts = if op.tag() == DiffTag::Equal {
                [(' ', from), (' ', &[])]
            } else {
                [('-', from), ('+', to)]
            };
            for (mark, line) in
                parts.into_iter().flat_map(|(mark, lines)| lines.iter().map(move |it| (mark, it)))
            {
                let end =
                    if line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
                let _ = write!(body, "{mark}{line}{end}");
            }
        }
        let [from, to] = [0, 1].map(|side| {
            format!("{},{}", starts[side] + usize::from(counts[side] > 0), counts[side])
        });
        let _ = write!(text, "@@ -{from} +{to} @@\n{body}");
    }
    text
}

/// Encodes content for a git binary patch: deflated, then in base 85. A letter at the start of each
/// line gives its length.
fn literal(content: &[u8]) -> String {
    const DIGITS: &[u8; 85] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    let mut encoder = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    let packed = encoder.write_all(content).and_then(|()| encoder.finish()).unwrap_or_default();
    let mut text = format!("literal {}\n", content.len());
    for line in packed.chunks(52) {
        text.push(DIGITS[9 + line.len()].into());
        for group in line.chunks(4) {
            let number =
                (0..4).fold(0, |sum, at| sum << 8 | u32::from(*group.get(at).unwrap_or(&0)));
            let digit = |place| char::from(DIGITS[(number / 85u32.pow(place) % 85) as usize]);
            text.extend((0..5).rev().map(digit));
        }
        text.push('\n');
    }
    text + "\n"
}

/// A path for a patch header, with C-style quoting if it needs any.
pub(super) fn quoted(prefix: &str, name: &[u8]) -> String {
    let mut inner = String::new();
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\\' => inner.extend(['\\', c]),
                _ if c.is_control() => {
                    inner.extend(c.to_string().bytes().map(|it| format!("\\{it:03o}")))
                }
                _ => inner.push(c),
            }
        }
        inner.extend(chunk.invalid().iter().map(|byte| format!("\\{byte:03o}")));
    }
    if inner.contains([' ', '\\']) {
        format!("\"{prefix}{inner}\"")
    } else {
        format!("{prefix}{inner}")
    }
}
