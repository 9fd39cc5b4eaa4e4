//! Writing files: whole or not at all, and with nothing changed but the content.

use tokio::io::AsyncWriteExt;

use super::site::{AS_ROOT, Site, fails, get, noise, put};
use crate::{Condition, ErrorKind, WriteRequest};

cases!("writes":
    a_new_file_gets_its_parents_and_the_usual_mode,
    a_file_keeps_its_mode_owner_and_links,
    a_broken_link_gets_its_target,
    what_cannot_be_written_says_why_and_leaves_nothing,
    the_modes_of_a_file_and_its_directory_are_respected,
    short_data_changes_nothing,
    an_abandoned_write_leaves_nothing,
    a_condition_that_fails_changes_nothing,
    of_racing_conditional_writes_one_wins,
);

async fn tree(site: &Site) -> String {
    site.sh("find . | sort").await
}

async fn a_new_file_gets_its_parents_and_the_usual_mode(site: &Site) {
    assert_eq!(put(site, "a/b/f", b"x", |_| {}).await.expect("a write").new_dirs, 2);
    assert_eq!(put(site, "a/empty", b"", |_| {}).await.expect("a write").new_dirs, 0);
    put(site, "c/run", b"xyz", |write| (write.mode, write.length) = (Some(0o751), 2))
        .await
        .expect("a write");
    assert_eq!(get(site, "c/run").await, b"xy");
    site.sh("mkdir d; : >d/f").await;
    let modes = async |names: &str| site.sh(&format!("ls -ld {names} | cut -c-10")).await;
    assert_eq!(modes("a/b a/b/f").await, modes("d d/f").await);
    assert_eq!(modes("c c/run").await, modes("d").await + "-rwxr-x--x\n");
    assert_eq!(site.sh("ls -A a; wc -c <a/empty | tr -d ' '").await, "b\nempty\n0\n");
}

async fn a_file_keeps_its_mode_owner_and_links(site: &Site) {
    site.sh("mkdir d; echo old old >d/f; echo old old >g; ln g hard; ln -s d/f l1; ln -s l1 l2")
        .await;
    // Only root can change a file's owner. Root with few capabilities must still be able to write
    // the file.
    site.sh("chmod 757 d/f; chmod 646 g; chown 12:34 d/f g 2>/dev/null || :").await;
    let look =
        async || site.sh("ls -ln d/f g l1 l2 | awk '{print $1, $2, $3, $4}'; find . | sort").await;
    let before = look().await;
    for content in [&b"new"[..], &noise(1_200_000)] {
        put(site, "l2", content, |_| {}).await.expect("a write through links");
        put(site, "g", content, |_| {}).await.expect("a write in place");
        assert!(get(site, "d/f").await == content && get(site, "hard").await == content);
        assert_eq!(look().await, before);
    }
}

async fn a_broken_link_gets_its_target(site: &Site) {
    site.sh("mkdir d; ln -s ../target d/l").await;
    put(site, "d/l", b"x", |_| {}).await.expect("a write");
    assert_eq!(site.sh("test -L d/l && cat target").await, "x");
}

async fn what_cannot_be_written_says_why_and_leaves_nothing(site: &Site) {
    site.sh("mkdir d; mkfifo p; : >f; ln -s loop loop; ln -s /dev/null null; ln -s no/x far").await;
    let before = tree(site).await;
    for (name, kind) in [
        ("d", ErrorKind::IsDirectory),
        ("new/", ErrorKind::IsDirectory),
        ("p", ErrorKind::NotRegular),
        ("null", ErrorKind::NotRegular),
        ("f/x/y", ErrorKind::NotDirectory),
        ("far", ErrorKind::NotFound),
        ("far/x", ErrorKind::NotDirectory),
        ("loop", ErrorKind::Invalid),
        (&format!("new/{}", "n".repeat(300)), ErrorKind::Invalid),
    ] {
        assert_eq!(fails(put(site, name, &noise(300_000), |_| {})).await, kind, "{name}");
    }
    assert_eq!(tree(site).await, before);
}

async fn the_modes_of_a_file_and_its_directory_are_respected(site: &Site) {
    site.sh("mkdir d; echo old >d/f; echo old >fixed; chmod 555 d; chmod 444 fixed").await;
    put(site, "d/f", b"new", |_| {}).await.expect("a write in place");
    assert_eq!(site.sh("ls -A d; cat d/f").await, "f\nnew");
    if site.holds(": >>fixed").await {
        site.skip(AS_ROOT);
        put(site, "fixed", b"new", |_| {}).await.expect("root writes any file");
    } else {
        assert_eq!(fails(put(site, "fixed", b"new", |_| {})).await, ErrorKind::Permission);
        assert_eq!(fails(put(site, "d/g", b"new", |_| {})).await, ErrorKind::Permission);
    }
    assert_eq!(site.sh("ls -l fixed | cut -c-10").await, "-r--r--r--\n");
}

async fn short_data_changes_nothing(site: &Site) {
    site.sh("echo old >f").await;
    let content = noise(1_200_000);
    for name in ["f", "new/f"] {
        let write = put(site, name, &content, |write| write.length += 1);
        assert_eq!(fails(write).await, ErrorKind::Other);
    }
    assert_eq!(site.sh("ls -A; cat f").await, "f\nold\n");
}

async fn an_abandoned_write_leaves_nothing(site: &Site) {
    let (mut sender, data) = tokio::io::duplex(1 << 16);
    let write = site.backend.write(WriteRequest::new(site.path("new/f"), 9 << 20), Box::pin(data));
    tokio::select! {
        written = write => panic!("the write ended without its data: {written:?}"),
        () = async {
            sender.write_all(&noise(1_200_000)).await.expect("the write takes data");
            site.until("ls -A new | grep -q errand && test ! -e new/f").await;
        } => {}
    }
    site.until("test ! -e new").await;
}

async fn a_condition_that_fails_changes_nothing(site: &Site) {
    site.sh(r"printf é >f; ln -s gone broken; printf 'a\r\n' >crlf; printf '\357\273\277' >bom; printf 'a\351' >latin").await;
    for (name, condition, kind) in [
        ("f", Condition::Absent, ErrorKind::AlreadyExists),
        ("broken", Condition::Absent, ErrorKind::AlreadyExists),
        ("f", Condition::unchanged(b"e"), ErrorKind::Changed),
        ("new/f", Condition::unchanged(b""), ErrorKind::Changed),
        ("crlf", Condition::Plain, ErrorKind::Changed),
        ("bom", Condition::Plain, ErrorKind::Changed),
        ("latin", Condition::Plain, ErrorKind::Changed),
    ] {
        let write = put(site, name, b"new", |write| write.condition = condition);
        assert_eq!(fails(write).await, kind, "{name}: {condition:?}");
    }
    assert_eq!(site.sh("ls -A; cat f crlf").await, "bom\nbroken\ncrlf\nf\nlatin\néa\r\n");
    // The end of what `Plain` looks at falls inside a character.
    let long = format!("a{}", "é".repeat(Condition::PLAIN_BYTES / 2));
    for (name, condition, content) in [
        ("f", Condition::unchanged("é".as_bytes()), &*long),
        ("f", Condition::Plain, "1"),
        ("g", Condition::Plain, "2"),
        ("h", Condition::Absent, "3"),
    ] {
        put(site, name, content.as_bytes(), |write| write.condition = condition).await.expect(name);
    }
    assert_eq!(site.sh("cat f g h").await, "123");
}

async fn of_racing_conditional_writes_one_wins(site: &Site) {
    let old = noise(200_000);
    put(site, "f", &old, |_| {}).await.expect("a write");
    let unchanged = Condition::unchanged(&old);
    let race = |content: &'static str| async move {
        let write = put(site, "f", content.as_bytes(), |write| write.condition = unchanged).await;
        write.map(|_| content).map_err(|error| error.kind())
    };
    let results = futures::future::join_all(["a", "b", "c", "d"].map(race)).await;
    let losses = results.iter().filter(|result| **result == Err(ErrorKind::Changed)).count();
    assert_eq!(losses, 3, "{results:?}");
    assert!(results.contains(&Ok(&site.sh("cat f").await)), "{results:?}");
}
