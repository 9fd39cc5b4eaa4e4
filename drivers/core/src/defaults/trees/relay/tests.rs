use EntryType::{Directory, Link, Regular, Symlink};

use super::*;
use crate::TreeRequest;
use crate::defaults::trees::unpack::tests::{Item, ROOT, archive};

/// The kind, the name and the link of each entry that is passed on, or `None` if there is no `whole`.
fn passed(input: &[u8]) -> Option<Vec<String>> {
    let (mut output, mut meter) = (Vec::new(), Meter::new(&TreeRequest::new("", "")));
    let sieve = Box::new(|name: &Path| Ok(!name.ends_with("secret")));
    let outcome =
        relay(input, &mut output, "".as_ref(), "stage", sieve, (&mut meter, &Commit::default()));
    let describe = |entry: Entry<'_, _>| {
        let (name, link) = (entry.path().unwrap(), entry.link_name().unwrap().unwrap_or_default());
        format!("{:?} {} {}", entry.header().entry_type(), name.display(), link.display())
    };
    let mut archive = tar::Archive::new(output.as_slice());
    let mut entries = Vec::from_iter(archive.entries().unwrap().flatten().map(describe));
    assert_eq!(entries.pop_if(|last| last == "Regular whole ").is_some(), outcome.is_ok());
    outcome.ok().map(|()| entries)
}

#[test]
fn an_archive_that_reaches_outside_its_tree_is_never_completed() {
    let door = (Symlink, "door", "../outside");
    let archives: &[&[Item]] = &[
        &[ROOT, (Regular, "../whole", "x")],
        &[ROOT, (Regular, "/etc/new", "x")],
        &[ROOT, door, (Regular, "door/new", "x")],
        &[ROOT, door, (Directory, "door", ""), (Regular, "door/new", "x")],
        &[ROOT, (Link, "link", "../outside/kept")],
        &[ROOT, door, (Link, "link", "door/kept")],
        &[(Symlink, ".", "outside"), (Regular, "new", "x")],
        &[ROOT, (Directory, "stage", "")],
    ];
    for items in archives {
        assert_eq!(passed(&archive(items)), None, "{items:?}");
    }
    let whole = archive(&[ROOT, (Regular, "a", "text")]);
    assert!((0..whole.len()).step_by(128).all(|end| passed(&whole[..end]).is_none()));
}

#[test]
fn symlinks_go_last_and_what_is_left_out_takes_its_other_names_along() {
    let items = [
        ROOT,
        (Symlink, "A", "/outside"),
        (Directory, "a", ""),
        (Symlink, "a/deep", "x"),
        (Link, "twin", "A"),
        (Regular, "secret", "x"),
        (Link, "alias", "secret"),
        (Directory, "a/secret", ""),
        (Regular, "a/secret/inner", "x"),
        (Regular, "a/file", "x"),
        (Link, "second", "a/file"),
    ];
    let wanted = [
        "Directory tree/ ",
        "Directory tree/a ",
        "Regular tree/a/file ",
        "Link tree/second tree/a/file",
        "Symlink tree/a/deep x",
        "Symlink tree/A /outside",
        "Symlink tree/twin /outside",
    ];
    assert_eq!(passed(&archive(&items)).unwrap(), wanted);
}
