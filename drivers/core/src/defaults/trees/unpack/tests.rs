use tar::{Builder, Header};

use super::*;
use crate::TreeRequest;

/// A type, a name, and the content or the link's text.
pub type Item<'a> = (EntryType, &'a str, &'a str);

pub const ROOT: Item = (EntryType::Directory, "./", "");

pub fn archive(items: &[Item]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, name, text) in items {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o4755);
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let content = if is_link { "" } else { text };
        header.set_link_name_literal(if is_link { text } else { "" }).unwrap();
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn run(archive: impl Read, tree: &Path) -> Result<Dirs> {
    unpack(archive, tree, Path::new("shown"), &mut Meter::new(&TreeRequest::new("", "")))
}

#[test]
fn no_archive_reaches_outside_its_tree() {
    use EntryType::{Directory, Link, Regular, Symlink};
    let base = tempfile::tempdir().unwrap();
    let outside = base.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("kept"), "kept").unwrap();
    let absolute = outside.join("new").to_string_lossy().into_owned();
    let door = (Symlink, "door", "../outside");
    let archives: &[&[Item]] = &[
        &[ROOT, (Regular, "../outside/new", "x")],
        &[ROOT, (Regular, &absolute, "x")],
        &[ROOT, (Directory, "a", ""), (Regular, "a/../../outside/new", "x")],
        &[ROOT, door, (Regular, "door/new", "x")],
        &[ROOT, door, (Directory, "door", ""), (Regular, "door/new", "x")],
        &[ROOT, (Directory, "door", ""), door, (Regular, "door/new", "x")],
        &[ROOT, (Symlink, "link", "../outside/kept"), (Regular, "link", "x")],
        &[ROOT, (Link, "link", "../outside/kept")],
        &[ROOT, door, (Link, "link", "door/kept")],
        &[(Symlink, ".", "outside"), (Regular, "new", "x")],
    ];
    for (index, items) in archives.iter().enumerate() {
        let tree = base.path().join(index.to_string());
        assert!(run(archive(items).as_slice(), &tree).is_err(), "{items:?}");
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 1, "{items:?}");
        assert_eq!(fs::read(outside.join("kept")).unwrap(), b"kept", "{items:?}");
    }
}

#[test]
fn an_archive_that_is_cut_anywhere_is_refused() {
    let base = tempfile::tempdir().unwrap();
    let bytes = archive(&[ROOT, (EntryType::Regular, "a", "text"), (EntryType::Link, "b", "a")]);
    for end in (0..bytes.len()).step_by(128) {
        assert!(run(&bytes[..end], &base.path().join(end.to_string())).is_err(), "{end}");
    }
    let tree = base.path().join("whole");
    run(bytes.as_slice(), &tree).unwrap();
    assert_eq!(fs::read(tree.join("b")).unwrap(), b"text");
    assert_eq!(fs::metadata(tree.join("a")).unwrap().permissions().mode() & 0o7777, 0o755);
}

#[test]
fn an_endless_name_is_refused() {
    let base = tempfile::tempdir().unwrap();
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let endless = header.as_bytes().chain(io::repeat(b'a'));
    let error = run(endless, &base.path().join("tree")).err().unwrap();
    assert_eq!(error.to_string(), "the target's archive is broken: a header is too long");
}
