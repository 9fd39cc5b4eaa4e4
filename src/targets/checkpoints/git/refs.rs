//! The refs and the reflogs of a stored git directory.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use errand_core::Result;
use gix_hash::{Kind, ObjectId};
use gix_ref::file::{log, loose};
use gix_ref::{FullName, packed};

use super::super::store::Store;
use super::super::tree::{Node, split_first};

pub(in super::super) const PACKED: &[u8] = b"packed-refs";
pub(in super::super) const STASH: &[u8] = b"refs/stash";

/// SHA-256 comes first, since the start of a SHA-256 id would also parse as a SHA-1 id.
const KINDS: [Kind; 2] = [Kind::Sha256, Kind::Sha1];

/// What a ref holds.
#[derive(Clone, PartialEq, Eq)]
pub(in super::super) enum Value {
    Object(ObjectId),
    Symbolic(Vec<u8>),
    /// The stored node of a ref that git cannot parse. An unreadable `packed-refs` is recorded this
    /// way too.
    Broken(Node),
}

/// A repository's refs, loose or packed, keyed by their paths in the common directory, such as
/// `refs/heads/main` or `worktrees/fix/HEAD`.
#[derive(Clone, Default)]
pub(in super::super) struct Refs(pub BTreeMap<Vec<u8>, Value>);

impl Refs {
    /// `worktrees` are the prefixes of the worktrees' own files: empty, or like `worktrees/fix/`.
    pub fn read(store: &Store, dir: &Option<Node>, worktrees: &[&[u8]]) -> Result<Self> {
        let mut refs = BTreeMap::new();
        if let Some(node) = store.at(dir, PACKED)? {
            match store.content(dir, PACKED)?.as_deref().and_then(unpack) {
                Some(all) => refs.extend(
                    all.iter().map(|it| (it.name.as_bstr().to_vec(), Value::Object(it.target()))),
                ),
                None => drop(refs.insert(PACKED.into(), Value::Broken(node))),
            }
        }
        for prefix in worktrees {
            let own = |name: &[u8]| [*prefix, name].concat();
            let loose = store.leaves(&store.at(dir, &own(b"refs"))?)?.into_iter();
            let loose = loose.map(|(name, node)| ([&own(b"refs/"), &name[..]].concat(), node));
            let head = store.at(dir, &own(b"HEAD"))?.map(|node| (own(b"HEAD"), node));
            for (name, node) in loose.chain(head).filter(|it| !it.0.ends_with(b".lock")) {
                let content = store.content(&Some(node.clone()), b"")?;
                refs.insert(
                    name,
                    content.as_deref().and_then(parse).unwrap_or(Value::Broken(node)),
                );
            }
        }
        Ok(Self(refs))
    }

    /// The branch that the `HEAD` with this prefix names.
    pub fn branch(&self, worktree: &[u8]) -> Option<&[u8]> {
        match self.0.get(&[worktree, b"HEAD"].concat())? {
            Value::Symbolic(name) => Some(name),
            _ => None,
        }
    }

    /// The object that a ref leads to.
    pub fn resolve(&self, name: &[u8]) -> Option<ObjectId> {
        let mut name = name;
        // git follows at most this many symbolic refs too.
        for _ in 0..5 {
            match self.0.get(name)? {
                Value::Object(id) => return Some(*id),
                Value::Symbolic(next) => name = next,
                Value::Broken(_) => break,
            }
        }
        None
    }
}

impl Value {
    /// The content of a loose ref that holds this.
    pub fn text(&self) -> Option<Vec<u8>> {
        match self {
            Self::Object(id) => Some(format!("{id}\n").into()),
            Self::Symbolic(name) => Some([b"ref: ", &name[..], b"\n"].concat()),
            Self::Broken(_) => None,
        }
    }
}

fn parse(content: &[u8]) -> Option<Value> {
    let name = FullName::try_from("HEAD").ok()?;
    let read = |kind| loose::Reference::try_from_path(name.clone(), content, kind).ok();
    Some(match KINDS.into_iter().find_map(read)?.target {
        gix_ref::Target::Object(id) => Value::Object(id),
        gix_ref::Target::Symbolic(name) => Value::Symbolic(name.as_bstr().to_vec()),
    })
}

fn unpack(file: &[u8]) -> Option<Vec<packed::Reference<'_>>> {
    KINDS.into_iter().find_map(|kind| packed::Iter::new(file, kind).ok()?.map(Result::ok).collect())
}

/// `packed-refs` without the refs of these names. `None` if it has none of them.
pub(in super::super) fn packed_without(file: &[u8], names: &BTreeSet<Vec<u8>>) -> Option<Vec<u8>> {
    let (gone, rest): (Vec<_>, Vec<_>) =
        unpack(file)?.into_iter().partition(|it| names.contains(&**it.name.as_bstr()));
    let header =
        file.split_inclusive(|byte| *byte == b'\n').next().filter(|it| it.starts_with(b"#"));
    let mut text = header.unwrap_or_default().to_vec();
    for packed::Reference { name, target, object } in rest {
        text.extend([&**target, b" ", &**name.as_bstr(), b"\n"].concat());
        text.extend(object.map(|peeled| [b"^", &**peeled, b"\n"].concat()).unwrap_or_default());
    }
    (!gone.is_empty()).then_some(text)
}

/// Where the reflog of a ref is.
pub(in super::super) fn log_of(name: &[u8]) -> Vec<u8> {
    match split_first(name) {
        (b"worktrees", rest) => {
            let (worktree, name) = split_first(rest);
            [b"worktrees/", worktree, b"/logs/", name].concat()
        }
        _ => [b"logs/", name].concat(),
    }
}

/// The lines of a reflog, oldest first, each with its newline.
pub(in super::super) fn lines(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    log.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"))
}

/// The object that a line of a reflog moved its ref to.
pub(in super::super) fn moved_to(line: &[u8]) -> Option<ObjectId> {
    Some(log::iter::forward(line).next()?.ok()?.new_oid()).filter(|id| !id.is_null())
}

/// A line for a reflog, which says that errand moved the ref.
pub(in super::super) fn line(from: Option<ObjectId>, to: ObjectId, message: &str) -> Vec<u8> {
    let from = from.unwrap_or(to.kind().null());
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let message = message.replace(char::is_control, " ");
    format!("{from} {to} errand <errand@localhost> {time} +0000\terrand: {message}\n").into()
}
