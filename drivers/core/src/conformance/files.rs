//! Looking at files and reading them.

use super::site::{Site, adjusted, fails, get, noise, put, read_all};
use crate::{ErrorKind, FileKind, LinesRequest, Links, Page, Pager, ReadRequest};

cases!("files":
    stat_describes_a_link_or_its_target,
    a_read_gives_the_range_asked_for,
    a_file_that_claims_no_size_is_read_whole,
    pages_are_those_of_the_pager,
    overlong_lines_are_cut_and_counted,
    lines_of_about_the_limit_stay_apart,
    what_cannot_be_read_says_why,
    odd_names_are_only_names,
    remove_takes_a_file_a_link_or_an_empty_directory,
    rename_makes_parents_and_replaces_nothing,
    rename_crosses_filesystems,
);

async fn stat_describes_a_link_or_its_target(site: &Site) {
    site.sh("printf abc >f; chmod 2750 f; TZ=UTC0 touch -t 200109090146.40 f; ln -s f l; mkfifo p")
        .await;
    let stat =
        async |name: &str, links| site.backend.stat(&site.path(name), links).await.expect(name);
    let file = stat("l", Links::Follow).await;
    assert_eq!((file.kind, file.size, file.modified), (FileKind::File, 3, 1_000_000_000));
    assert_eq!(file.mode & 0o777, 0o750);
    assert_eq!(stat("l", Links::Keep).await.kind, FileKind::Symlink);
    assert_eq!(stat("p", Links::Keep).await.kind, FileKind::Other);
    assert_eq!(stat(".", Links::Keep).await.kind, FileKind::Directory);
}

async fn a_read_gives_the_range_asked_for(site: &Site) {
    let content = noise(3_000_000);
    put(site, "f", &content, |_| {}).await.expect("a write");
    for (offset, length) in [
        (0, None),
        (0, Some(0)),
        (7, Some(5)),
        (1, Some(1_500_000)),
        (2_999_990, Some(u64::MAX)),
        (3_000_001, None),
        (u64::MAX, Some(1)),
    ] {
        let request = adjusted(ReadRequest::new(site.path("f")), |it| {
            (it.offset, it.length) = (offset, length)
        });
        let download = site.backend.read(request).await.expect("it opens");
        assert_eq!(download.stat.size, 3_000_000);
        let rest = content.get(offset as usize..).unwrap_or_default();
        let expected = &rest[..length.map_or(rest.len(), |length| rest.len().min(length as usize))];
        assert!(read_all(download.data).await == expected, "{offset} and {length:?}");
    }
}

async fn a_file_that_claims_no_size_is_read_whole(site: &Site) {
    if site.backend.facts().os != "Linux" {
        return site.skip("the target has no /proc");
    }
    let expected = site.sh("cat /proc/version; ln -s /proc/version v").await;
    assert_eq!(get(site, "v").await, expected.as_bytes());
    let page = site.backend.read_lines(LinesRequest::new(site.path("v"))).await.expect("a page");
    assert_eq!((page.total_lines, page.size), (1, expected.len() as u64));
    assert_eq!(page.lines, [expected]);
}

fn paged(content: &[u8], request: &LinesRequest) -> Page {
    let mut pager = Pager::new(request);
    pager.feed(content);
    pager.finish()
}

async fn pages_are_those_of_the_pager(site: &Site) {
    let utf16 = |order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        "\u{feff}\u{10a}a\n\u{a00}😀\r\n\nz".repeat(200).encode_utf16().flat_map(order).collect()
    };
    let broken_utf16 = [&utf16(u16::to_le_bytes)[..], b"\x00\xd8a\x00\x0a"].concat();
    let files = [
        &b""[..],
        b"\n",
        b"n\ne\0\xff\n\nw",
        &noise(600_000),
        &utf16(u16::to_be_bytes),
        &broken_utf16,
    ];
    let ranges =
        [(0, 500, 999, 1 << 20), (1, 2, 3, 99), (3, usize::MAX, 70, 900), (598, 900, 999, 1 << 20)];
    for (index, content) in files.into_iter().enumerate() {
        put(site, "f", content, |_| {}).await.expect("a write");
        let extreme = [(0, 0, 1, 1), (u64::MAX, 1, 1, 1)].into_iter().filter(|_| index == 2);
        for (skip, count, line_bytes, page_bytes) in ranges.into_iter().chain(extreme) {
            let request = lines_of(site, (skip, count), (line_bytes, page_bytes));
            let page = site.backend.read_lines(request.clone()).await.expect("a page");
            assert!(page == paged(content, &request), "file {index}, {request:?}");
        }
    }
}

async fn overlong_lines_are_cut_and_counted(site: &Site) {
    site.sh("{ echo a; head -c 5000000 /dev/zero; printf '\\nbcdefg\\nh'; } >f").await;
    let request = adjusted(LinesRequest::new(site.path("f")), |it| {
        it.line_bytes = 4;
        it.page_bytes = 99;
    });
    let page = site.backend.read_lines(request).await.expect("a page");
    assert_eq!(page.lines, ["a\n", "\0\0\0\0", "bcde", "h"]);
    assert_eq!((page.total_lines, page.size, page.head.len()), (4, 5_000_011, Page::HEAD));
}

async fn lines_of_about_the_limit_stay_apart(site: &Site) {
    let content = b"ab\nabc\n\nabcd\n\nabcde\nabcd\nabc\nabcd";
    put(site, "f", content, |_| {}).await.expect("a write");
    for (skip, count, page_bytes) in
        [(0, 99, 99), (0, 3, 7), (0, 3, 8), (3, 2, 99), (7, 9, 4), (8, 1, 1)]
    {
        let request = lines_of(site, (skip, count), (4, page_bytes));
        let page = site.backend.read_lines(request.clone()).await.expect("a page");
        assert_eq!(page, paged(content, &request), "{request:?}");
    }
}

async fn what_cannot_be_read_says_why(site: &Site) {
    site.sh("mkdir d; mkfifo p; : >f; ln -s loop loop; ln -s gone broken; : >shut; chmod 0 shut")
        .await;
    let is_shut = !site.holds("test -r shut").await;
    // Some filesystems, such as fuse-overlayfs, look up a name that they could not hold.
    let long = "n".repeat(300);
    let is_refused = site.holds(&format!("LC_ALL=C ls {long} 2>&1 | grep -q 'too long'")).await;
    let rows = [
        (site.path("none"), ErrorKind::NotFound),
        (site.path("broken"), ErrorKind::NotFound),
        (site.path("d"), ErrorKind::IsDirectory),
        (site.path("p"), ErrorKind::NotRegular),
        ("/dev/zero".into(), ErrorKind::NotRegular),
        (site.path("f/x"), ErrorKind::NotDirectory),
        (site.path("loop"), ErrorKind::Invalid),
        (site.path(&long), if is_refused { ErrorKind::Invalid } else { ErrorKind::NotFound }),
        (site.path("a\0b"), ErrorKind::Invalid),
        ("f".into(), ErrorKind::Invalid),
    ];
    for (path, kind) in
        rows.into_iter().chain(is_shut.then(|| (site.path("shut"), ErrorKind::Permission)))
    {
        let read = async { site.backend.read(ReadRequest::new(&path)).await.map(|file| file.stat) };
        assert_eq!(fails(read).await, kind, "{path}");
        assert_eq!(fails(site.backend.read_lines(LinesRequest::new(&path))).await, kind, "{path}");
    }
    let error = site.backend.stat(&site.path("none"), Links::Keep).await.expect_err("no file");
    assert_eq!(error.to_string(), format!("{}/none: No such file or directory", site.dir));
    assert_eq!(fails(site.backend.list(&site.path("f"))).await, ErrorKind::NotDirectory);
    assert_eq!(fails(site.backend.list(&site.path("none"))).await, ErrorKind::NotFound);
    assert_eq!(site.backend.list(&site.path("d")).await.expect("a list"), [""; 0]);
}

async fn odd_names_are_only_names(site: &Site) {
    // The longest name that this filesystem holds: 255 bytes on most.
    let shorten = r#"until mkdir "$n"; do n=${n%n}; : "${n:?}"; done; rmdir "$n"; printf %s "$n""#;
    let longest = site.sh(&format!("n={}; {shorten}", "n".repeat(255))).await;
    let mut names =
        ["-n", "a b'\"", "$(x)*\\", "end\n", "..é:12:", ".h", &longest].map(String::from);
    for name in &names {
        put(site, &format!("{name}/{name}"), name.as_bytes(), |_| {}).await.expect(name);
        assert_eq!(get(site, &format!("{name}/{name}")).await, name.as_bytes());
    }
    names.sort();
    assert_eq!(site.backend.list(&site.dir).await.expect("a list"), names);
}

async fn remove_takes_a_file_a_link_or_an_empty_directory(site: &Site) {
    site.sh("mkdir empty full; : >full/f; : >f; ln -s full l").await;
    assert_eq!(fails(site.backend.remove(&site.path("l/"))).await, ErrorKind::NotDirectory);
    for name in ["empty", "f", "l"] {
        site.backend.remove(&site.path(name)).await.expect(name);
    }
    assert_eq!(fails(site.backend.remove(&site.path("f"))).await, ErrorKind::NotFound);
    assert_eq!(fails(site.backend.remove(&site.path("full"))).await, ErrorKind::Other);
    assert_eq!(site.sh("find . | sort").await, ".\n./full\n./full/f\n");
}

async fn rename_makes_parents_and_replaces_nothing(site: &Site) {
    site.sh("echo a >a; ln a same; echo b >b; mkdir d; ln -s d l; ln -s gone broken").await;
    let rename =
        async |from: &str, to: &str| site.backend.rename(&site.path(from), &site.path(to)).await;
    for (from, to, kind) in [
        ("a", "b", ErrorKind::AlreadyExists),
        ("a", "d", ErrorKind::AlreadyExists),
        ("a", "broken", ErrorKind::AlreadyExists),
        ("a", "b/x", ErrorKind::NotDirectory),
        ("none", "x/y", ErrorKind::NotFound),
        ("d", "x", ErrorKind::IsDirectory),
    ] {
        assert_eq!(fails(rename(from, to)).await, kind, "{from} to {to}");
    }
    assert_eq!(rename("a", "x/y/a").await.expect("a move").new_dirs, 2);
    assert_eq!(rename("l", "m").await.expect("a move").new_dirs, 0);
    site.sh("test x/y/a -ef same && test ! -e a && test -L m && grep -q b b").await;
}

/// `/dev/shm` is a filesystem of its own wherever it exists.
async fn rename_crosses_filesystems(site: &Site) {
    if !site.holds("test -w /dev/shm").await {
        return site.skip("the target has no writable /dev/shm");
    }
    site.sh("echo a >a; chmod 751 a").await;
    let away = format!("/dev/shm/errand-{}", crate::random_hex(12));
    site.backend.rename(&site.path("a"), &away).await.expect("a move");
    site.backend.rename(&away, &site.path("b")).await.expect("a move back");
    assert_eq!(
        site.sh(&format!("test ! -e {away} && ls && ls -l b | cut -c-10")).await,
        "b\n-rwxr-x--x\n"
    );
    assert_eq!(get(site, "b").await, b"a\n");
}

/// A request for lines of the file `f`.
fn lines_of(site: &Site, range: (u64, usize), bytes: (usize, usize)) -> LinesRequest {
    let mut request = LinesRequest::new(site.path("f"));
    ((request.skip, request.count), (request.line_bytes, request.page_bytes)) = (range, bytes);
    request
}
