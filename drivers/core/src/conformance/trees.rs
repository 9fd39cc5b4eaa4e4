//! Uploading and downloading whole trees.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;

use tempfile::TempDir;
use tokio::sync::Notify;

use super::site::{Site, noise, soon};
use crate::{Copied, ErrorKind, Result, TreeRequest};

cases!("trees":
    a_tree_goes_up_and_comes_down_as_it_was,
    hard_links_come_down_and_fifos_do_not,
    a_copy_merges_and_follows_no_link,
    a_clash_changes_nothing,
    a_missing_source_makes_nothing,
    an_unreadable_file_is_named,
    a_broken_upload_leaves_nothing,
    an_abandoned_download_leaves_nothing,
);

async fn up(site: &Site, from: &Path, to: &str) -> Result<Copied> {
    soon("the upload", site.backend.upload_tree(TreeRequest::new(from, site.path(to)))).await
}

async fn down(site: &Site, from: &str, to: &Path) -> Result<Copied> {
    soon("the download", site.backend.download_tree(TreeRequest::new(to, site.path(from)))).await
}

/// A directory on the host with these files; a content of `-> TEXT` makes a symlink.
fn host(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().expect("a directory");
    for (name, content) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().expect("a parent")).expect("its parents");
        match content.strip_prefix("-> ") {
            Some(link) => symlink(link, path).expect("a link"),
            None => fs::write(path, content).expect("a file"),
        }
    }
    dir
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).expect("a mode");
}

/// A line for all that is under `dir`.
fn listing(dir: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(dir).expect("a directory") {
        let path = entry.expect("an entry").path();
        let name = path.file_name().expect("a name").to_string_lossy();
        let about = path.symlink_metadata().expect("an entry");
        let mode = about.mode() & 0o7777;
        if about.is_dir() {
            lines.push(format!("{name}/ {mode:o}"));
            lines.extend(listing(&path).iter().map(|line| format!("{name}/{line}")));
        } else if let Ok(link) = fs::read_link(&path) {
            lines.push(format!("{name} -> {}", link.display()));
        } else {
            lines.push(format!("{name} {mode:o} {} {}", about.len(), about.mtime()));
        }
    }
    lines.sort();
    lines
}

async fn a_tree_goes_up_and_comes_down_as_it_was(site: &Site) {
    let long = format!("{}/{}", "d".repeat(120), "é".repeat(100));
    let long_link = format!("-> .//{long}/");
    let source = host(&[
        ("run", "#!/bin/sh\n"),
        ("empty", ""),
        ("sealed/.key", "secret"),
        ("-n 'a' \"b\"\\\nc", "odd"),
        (&long, "long"),
        ("near", "-> ./sealed//.key"),
        ("broken", "-> /no/such/file"),
        ("far", &long_link),
    ]);
    let (root, big) = (source.path(), noise(3 << 20));
    fs::write(root.join("big"), &big).expect("a file");
    fs::create_dir(root.join("hollow")).expect("a directory");
    for (name, mode) in [("run", 0o777), ("sealed/.key", 0o400), ("sealed", 0o555), ("", 0o750)] {
        set_mode(&root.join(name), mode);
    }

    let sent = up(site, root, "new/tree").await.expect("an upload");
    assert_eq!((sent.files, sent.bytes, sent.skipped), (9, (3 << 20) + 23, 0));
    let seen = site.sh("cd new; ls -A; ls -ld tree tree/run | cut -c1-10; cat tree/near").await;
    assert_eq!(seen, "tree\ndrwxr-x---\n-rwxrwxrwx\nsecret");
    assert!(site.holds("test -O new/tree/run && test -L new/tree/far").await);

    let back = host(&[]);
    let copy = back.path().join("new/tree");
    assert_eq!(down(site, "new/tree", &copy).await.expect("a download"), sent);
    assert_eq!(listing(&copy), listing(root));
    assert!(fs::read(copy.join("big")).expect("the file") == big);
    assert_eq!(fs::read_dir(back.path()).expect("a directory").count(), 1);
    [root, &copy].iter().for_each(|root| set_mode(&root.join("sealed"), 0o755));
}

async fn hard_links_come_down_and_fifos_do_not(site: &Site) {
    site.sh("echo one >a; ln a b; chmod 4755 a; mkfifo fifo").await;
    let back = host(&[]);
    let copied = down(site, "", back.path()).await.expect("a download");
    assert_eq!((copied.files, copied.skipped), (2, 1));
    let about = fs::metadata(back.path().join("b")).expect("a file");
    assert_eq!((about.nlink(), about.len(), about.mode() & 0o7777), (2, 4, 0o755));
    assert_eq!(listing(back.path()).len(), 2);
}

async fn a_copy_merges_and_follows_no_link(site: &Site) {
    let source = host(&[("d/same", "new"), ("d/e/added", "new"), ("file", "new"), ("dir", "new")]);
    site.sh("mkdir -p t/d out; for f in t/d/same t/d/kept out/file; do printf old >$f; done
             ln -s ../out/file t/file; ln -s ../out t/dir; chmod 711 t/d")
        .await;
    up(site, source.path(), "t/").await.expect("an upload");
    let seen =
        site.sh("cd t; cat d/same d/e/added file dir d/kept ../out/*; ls -A; ls -ld d").await;
    assert!(seen.starts_with("newnewnewnewoldoldd\ndir\nfile\ndrwx--x--x"), "{seen}");

    let back = host(&[
        ("t/d/same", "old"),
        ("t/d/mine", "old"),
        ("out/file", "old"),
        ("t/file", "-> ../out/file"),
        ("t/dir", "-> ../out"),
    ]);
    down(site, "t", &back.path().join("t")).await.expect("a download");
    let read = |name| fs::read_to_string(back.path().join(name)).expect("a file");
    assert_eq!(["t/d/same", "t/d/e/added", "t/file", "t/dir"].map(read), ["new"; 4]);
    assert_eq!(["t/d/mine", "t/d/kept", "out/file"].map(read), ["old"; 3]);
    assert_eq!(listing(back.path()).len(), 11);
}

async fn a_clash_changes_nothing(site: &Site) {
    let source = host(&[("a", "new"), ("d/door/inside", "new")]);
    site.sh("mkdir -p t/d out; ln -s ../../out t/d/door").await;
    let error = up(site, source.path(), "t").await.expect_err("a refusal");
    assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{error}");
    assert!(error.to_string().starts_with(&site.path("t/d/door: ")), "{error}");
    assert_eq!(site.sh("find . | sort").await, ".\n./out\n./t\n./t/d\n./t/d/door\n");

    site.sh("mkdir -p s/d/door; echo new >s/a; echo new >s/d/door/inside").await;
    let back = host(&[("out/kept", ""), ("t/d/door", "-> ../../out")]);
    let before = listing(back.path());
    let error = down(site, "s", &back.path().join("t")).await.expect_err("a refusal");
    assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{error}");
    assert_eq!(listing(back.path()), before);
}

async fn a_missing_source_makes_nothing(site: &Site) {
    let dir = host(&[("file", "")]);
    let (root, new) = (dir.path(), dir.path().join("new/tree"));
    site.sh(": >file").await;
    let outcomes = [
        (up(site, &root.join("none"), "new/tree").await, ErrorKind::NotFound),
        (up(site, root, "file").await, ErrorKind::NotDirectory),
        (down(site, "none", &new).await, ErrorKind::NotFound),
        (down(site, "file", &new).await, ErrorKind::NotDirectory),
        (down(site, "", &root.join("file")).await, ErrorKind::NotDirectory),
    ];
    for (outcome, kind) in outcomes {
        let error = outcome.expect_err("a refusal");
        assert_eq!(error.kind(), kind, "{error}");
    }
    assert_eq!((site.sh("ls -A").await.as_str(), listing(root).len()), ("file\n", 1));
}

async fn an_unreadable_file_is_named(site: &Site) {
    site.sh("echo a >open; echo b >shut; chmod 0 shut").await;
    let back = host(&[]);
    let outcome = down(site, "", back.path()).await;
    if site.holds("cat shut").await {
        assert_eq!(outcome.expect("root's download").files, 2);
        return site.skip(super::site::AS_ROOT);
    }
    let error = outcome.expect_err("a refusal");
    assert!(error.kind() == ErrorKind::Permission && error.to_string().contains("shut"), "{error}");
    assert_eq!(listing(back.path()), [""; 0]);
}

async fn a_broken_upload_leaves_nothing(site: &Site) {
    let source = host(&[("first", "whole"), ("d/big", &"x".repeat(2 << 20))]);
    let big = source.path().join("d/big");
    let mut request = TreeRequest::new(source.path(), &site.dir);
    request.progress = Arc::new(move |_| fs::write(&big, "").expect("the file shrinks"));
    let error = soon("the upload", site.backend.upload_tree(request)).await.expect_err("a failure");
    assert!(error.to_string().contains("d/big: the file shrank"), "{error}");
    assert_eq!(site.sh("ls -A").await, "");
}

async fn an_abandoned_download_leaves_nothing(site: &Site) {
    site.sh("dd if=/dev/null of=big bs=1 seek=200000000").await;
    let (back, begun) = (host(&[]), Arc::new(Notify::new()));
    let mut request = TreeRequest::new(back.path(), &site.dir);
    let bell = begun.clone();
    request.progress = Arc::new(move |_| bell.notify_one());
    tokio::select! {
        biased;
        () = soon("the first bytes", begun.notified()) => {}
        outcome = site.backend.download_tree(request) => panic!("it ended first: {outcome:?}"),
    }
    assert_eq!(listing(back.path()), [""; 0]);
}
