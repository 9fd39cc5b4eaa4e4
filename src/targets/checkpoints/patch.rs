//! The difference between two trees, as a patch that `git apply` takes.

use std::fmt::Write as _;
use std::io::Write as _;
use std::time::{Duration, Instant};

use errand_core::Result;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::git;
use super::site::Site;
use super::store::Store;
use super::summary::brief;
use super::tree::{Node, Row};
use crate::targets::paths::inside;

/// After this long, the rest of a file is shown as replaced.
const DIFF_TIME: Duration = Duration::from_secs(1);
const LINK: u32 = 0o120_000;

/// How much of a difference to show.
pub(crate) struct View {
    /// An absolute path, outside which nothing is shown.
    pub only: Option<String>,
    pub max_bytes: usize,
    /// The most bytes of one binary file's patch.
    pub max_binary: usize,
    /// Whether the content of the file at this path must not be shown.
    pub withholds: Box<dyn Fn(&str) -> bool + Send>,
}

impl View {
    pub(crate) fn whole() -> Self {
        Self {
            only: None,
            max_bytes: usize::MAX,
            max_binary: usize::MAX,
            withholds: Box::new(|_| false),
        }
    }
}

/// A file's mode, as git has it, and its content.
type Side = Option<(u32, Vec<u8>)>;

/// What the patch cannot hold is named in comments at its top.
pub(super) fn write(
    store: &Store,
    site: &Site,
    differences: Vec<Row<2>>,
    view: &View,
    only: Option<&[u8]>,
) -> Result<String> {
    let (mut patch, mut omitted, mut is_full) = (String::new(), Vec::new(), false);
    for (path, nodes) in differences {
        if git::dir_of(&path).is_some() || only.is_some_and(|only| inside(&path, only).is_none()) {
            continue;
        }
        let mut omit =
            |why: &str| omitted.push(format!("{} ({why})", quoted("", site.relative(&path))));
        let out = nodes
            .iter()
            .find_map(|node| if let Some(Node::Out(why)) = node { Some(why) } else { None });
        if let Some(why) = out {
            why.reason().into_iter().for_each(omit);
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

/// For git only `\n` ends a line.
fn hunks(old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let deadline = Some(Instant::now() + DIFF_TIME);
    let mut text = String::new();
    let mut starts = [0, 0];
    let ops = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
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

/// Deflated, in git's base 85. A letter at the start of each line gives its length.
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

/// In C's quotes, unless it is plain.
fn quoted(prefix: &str, name: &[u8]) -> String {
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
