//! Searching.

use std::sync::Arc;
use std::time::Duration;

use super::site::{Site, soon};
use crate::{ErrorKind, Miss, Result, SearchMode, SearchRequest, SearchResult};

cases!("search":
    lines_come_in_path_order_with_true_totals,
    pages_hold_each_match_once,
    rusts_engine_decides,
    encodings_and_binary_files_are_told_apart,
    long_lines_and_large_files_keep_their_numbers,
    odd_names_work_and_special_files_are_skipped,
    ignore_files_apply,
    a_named_path_is_searched,
    globs_choose_files,
    a_glob_is_read_as_it_was_meant,
    line_ends_and_latin1_hide_no_match,
    a_long_line_shows_its_match,
    an_empty_result_has_examples_of_what_was_left_out,
    a_tree_past_one_budget_is_whole,
    bad_requests_are_errors,
    what_cannot_be_read_is_counted,
    time_running_out_is_flagged,
);

const LINES: SearchMode = SearchMode::Lines { context: 0 };

async fn attempt(
    site: &Site,
    (path, pattern, mode): (&str, &str, SearchMode),
    adjust: impl FnOnce(&mut SearchRequest),
) -> Result<SearchResult> {
    let mut request = SearchRequest::new(site.path(path), pattern, mode);
    adjust(&mut request);
    soon("the search", site.backend.search(request)).await
}

async fn search(site: &Site, path: &str, pattern: &str, mode: SearchMode) -> SearchResult {
    attempt(site, (path, pattern, mode), |_| {}).await.expect("the search works")
}

/// The lines as grep would print them.
fn rows(found: &SearchResult) -> Vec<String> {
    let lines = found.files.iter().flat_map(|file| file.lines.iter().map(move |line| (file, line)));
    let row = lines.map(|(file, line)| {
        let mark = if line.is_context { '-' } else { ':' };
        format!("{}{mark}{}{mark}{}", file.path, line.number, line.text)
    });
    row.collect()
}

fn paths(found: &SearchResult) -> Vec<&str> {
    found.files.iter().map(|file| file.path.as_str()).collect()
}

/// Makes files that hold `hit`.
async fn plant(site: &Site, names: &str) {
    site.sh(&format!(r#"for f in {names}; do mkdir -p "$(dirname $f)"; echo hit >$f; done"#)).await;
}

async fn lines_come_in_path_order_with_true_totals(site: &Site) {
    site.sh(
        r"mkdir a; printf 'x\nhit hit\nhit' >a/z; echo hit >a.b; echo hit >B; echo no >c; : >d",
    )
    .await;
    let found = search(site, "", "hit", LINES).await;
    assert_eq!(rows(&found), ["B:1:hit", "a.b:1:hit", "a/z:2:hit hit", "a/z:3:hit"]);
    assert_eq!((found.total_files, found.total_lines, found.timed_out), (3, 4, false));

    let page = |request: &mut SearchRequest| (request.offset, request.limit) = (2, 1);
    let found = attempt(site, ("", "hit", SearchMode::Files), page).await.expect("a page");
    assert_eq!((paths(&found), found.files[0].count), (vec!["a/z"], 2));
    assert_eq!((found.total_files, found.total_lines), (3, 4));
    assert_eq!(rows(&search(site, "a/z", "t h", LINES).await), [":2:hit hit"]);
}

async fn pages_hold_each_match_once(site: &Site) {
    site.sh(r"printf '%s\n' a b hit c hit hit d e f g hit >one; printf '%s\n' hit h i >two").await;
    let expected: [&[&str]; 4] = [
        &["one-2-b", "one:3:hit", "one-4-c", "one:5:hit"],
        &["one:6:hit", "one-7-d", "one-10-g", "one:11:hit"],
        &["two:1:hit", "two-2-h"],
        &[],
    ];
    for (offset, expected) in (0..).step_by(2).zip(expected) {
        let page = |request: &mut SearchRequest| (request.offset, request.limit) = (offset, 2);
        let found = attempt(site, ("", "hit", SearchMode::Lines { context: 1 }), page).await;
        let found = found.expect("a page");
        assert_eq!(rows(&found), expected);
        assert_eq!(found.total_lines, 5);
    }
}

/// BusyBox's grep or Python's `re` would interpret each of these patterns differently.
async fn rusts_engine_decides(site: &Site) {
    site.sh(r"printf '%s\n' 'ÉCOLE 42' '-v $(x) a\b' 'αβγ' '' 'Kelvin' >small; cp small large; seq 9000 | tr 0-9 _ >>large")
        .await;
    let cases: [(&str, &[u64]); 8] = [
        (r"(?i)école \d+", &[1]),
        (r"-v \$\(x\) a\\b", &[2]),
        (r"^\p{Greek}{3}$", &[3]),
        ("^$", &[4]),
        ("(?i)KELVIN", &[5]),
        (r"[[:digit:]]{2}\z", &[1]),
        (r"[a-z&&[^a-u]]i|\x{3b2}", &[3, 5]),
        ("école", &[]),
    ];
    for (pattern, expected) in cases {
        let found = search(site, "", pattern, LINES).await;
        let lines = found.files.iter().flat_map(|file| &file.lines);
        assert_eq!(Vec::from_iter(lines.map(|line| line.number)), expected.repeat(2), "{pattern}");
    }
}

async fn encodings_and_binary_files_are_told_apart(site: &Site) {
    site.sh(r"
        printf '\357\273\277hit\r\n' >bom; printf 'hit \351\n' >latin
        printf '\377\376x\0\n\0h\0i\0t\0\351\0' >le; printf '\376\377\0h\0i\0t' >be
        printf 'hit\n\0' >binary; { echo hit; seq 300000; printf '\0'; } >binary-late
        { cat bom; seq 9000; } >bom-large; { cat le; printf '\n\0'; seq 9000; } >le-large
    ")
        .await;
    let expected = [
        "be:1:hit",
        "bom:1:hit",
        "bom-large:1:hit",
        "latin:1:hit \u{fffd}",
        "le:2:hité",
        "le-large:2:hité",
    ];
    for pattern in ["^hit", r"^\p{L}{3}"] {
        let found = search(site, "", pattern, LINES).await;
        let early = rows(&found).into_iter().filter(|row| !row.starts_with("le-large:3"));
        assert_eq!(Vec::from_iter(early), expected, "{pattern}");
    }
}

async fn long_lines_and_large_files_keep_their_numbers(site: &Site) {
    site.sh(r"{ seq 200000 | tr -d '\n'; echo ' hit'; seq 2 300000; printf 'last hit'; } >log")
        .await;
    let found = search(site, "", r"hit$|^(150000|15000[3]x?)$", SearchMode::Lines { context: 1 });
    let found = found.await;
    let lines = &found.files[0].lines;
    let numbers = Vec::from_iter(lines.iter().map(|line| line.number));
    let middle = Vec::from_iter(149_999..=150_004);
    assert_eq!(numbers, [&[1, 2], middle.as_slice(), &[300_000, 300_001]].concat());
    assert_eq!((lines[0].text.len(), lines[0].is_cut), (SearchRequest::MAX_SHOWN, true));
    assert!(lines[1..9].iter().all(|line| line.text == line.number.to_string()), "{lines:?}");
    assert_eq!(found.total_lines, 4);
}

async fn odd_names_work_and_special_files_are_skipped(site: &Site) {
    let names =
        ["$(x) *", "-v", "a b", "a:12:b", "back\\slash", "end\n", "it's \"x\"", "n\nl", "é"];
    for name in names.map(crate::quote) {
        site.sh(&format!("mkdir ./{name}; echo hit >./{name}/{name}")).await;
    }
    site.sh("mkfifo fifo .gitignore; ln -s 'a b' link; ln -s 'a b/a b' file; ln -s none broken")
        .await;
    let expected = names.map(|name| format!("{name}/{name}"));
    assert_eq!(paths(&search(site, "", "hit", LINES).await), expected);
    assert_eq!(paths(&search(site, "", "*", SearchMode::Names).await), expected);
    assert_eq!(paths(&search(site, "end\n", "hit", LINES).await), ["end\n"]);
    assert_eq!(paths(&search(site, "link", "hit", LINES).await), ["a b"]);
    assert_eq!(search(site, "file", "hit", LINES).await.total_lines, 1);
    // Some filesystems take only UTF-8.
    if site.holds(r#"echo hit >"é/$(printf 'z\201\377')""#).await {
        assert_eq!(paths(&search(site, "é", "hit", LINES).await), ["z\u{fffd}\u{fffd}", "é"]);
    }
}

async fn ignore_files_apply(site: &Site) {
    plant(site, "r/a r/a.log r/keep.log r/top r/out/a r/local r/.hidden/a r/s/top r/s/b.log").await;
    plant(site, "r/s/c.log r/s/d.log r/s/gen/a r/s/nested/a.log r/s/nested/own r/.dot").await;
    site.sh(r"
        echo '*' >.gitignore; cd r; mkdir -p .git/info; echo local >.git/info/exclude
        printf '\357\273\277*.log\r\n!keep.log\n# a\n/top\nout/\ns/gen\n[\n' >.gitignore
        printf '!b.log\n!c.log' >s/.gitignore; echo c.log >.ignore; echo '!d.log' >.rgignore
        : >s/nested/.git; echo own >s/nested/.gitignore
    ")
        .await;
    let inner = ["b.log", "d.log", "nested/a.log", "top"];
    let all = [vec!["a".into(), "keep.log".into()], inner.map(|name| format!("s/{name}")).into()];
    assert_eq!(paths(&search(site, "r", "hit", LINES).await), all.concat());
    assert_eq!(paths(&search(site, "r/s", "*", SearchMode::Names).await), inner);
    for named in ["r/out", "r/.hidden", "r/a.log"] {
        assert_eq!(search(site, named, "hit", LINES).await.total_files, 1, "{named}");
    }
}

async fn globs_choose_files(site: &Site) {
    plant(site, "a.py b.c src/c.py src/deep/d.py lib/src/e.py .ci/f.py .g.py").await;
    let cases: [(&str, &[&str]); 7] = [
        ("*.py", &["a.py", "lib/src/e.py", "src/c.py", "src/deep/d.py"]),
        ("src/*.py", &["src/c.py"]),
        ("./src/", &["src/c.py", "src/deep/d.py"]),
        ("**/src/*.{py,c}", &["lib/src/e.py", "src/c.py"]),
        ("!src", &["a.py", "b.c"]),
        (".ci/**", &[".ci/f.py"]),
        (".*.py", &[".g.py"]),
    ];
    for (glob, expected) in cases {
        let found = attempt(site, ("", "hit", LINES), |request| request.glob = Some(glob.into()));
        assert_eq!(paths(&found.await.expect("a search")), expected, "{glob}");
    }
    assert_eq!(paths(&search(site, "", ".c", SearchMode::Names).await), ["b.c"]);
    let found = attempt(site, ("src", "*", SearchMode::Names), |request| {
        request.skip = Some(Arc::new(|path| path.starts_with('/') && path.ends_with("/src/c.py")));
    });
    assert_eq!(paths(&found.await.expect("a search")), ["deep/d.py"]);
    let found = attempt(site, ("src", "*", SearchMode::Names), |request| {
        request.excluded = ["C.p*"].into_iter().collect();
    });
    assert_eq!(paths(&found.await.expect("a search")), ["deep/d.py"]);
}

async fn a_named_path_is_searched(site: &Site) {
    plant(site, "r/venv/lib/pkg/a r/build/a r/dep/p/dist/a r/only/a.py r/only/b r/src/a.log").await;
    site.sh(r"
        cd r; mkdir .git; echo '*' >venv/.gitignore; printf '*\n!*.py\n' >only/.gitignore
        printf '%s\n' 'build/*' dep/ dist '*.log' >.gitignore
        { echo hit; seq 30000; printf 'a\0b hit\nhit\n'; } >late; printf '\0\0\nhit' >early
    ")
        .await;
    let cases: [(&str, &[&str]); 7] = [
        ("r", &["only/a.py"]),
        ("r/venv/lib/pkg", &["a"]),
        ("r/venv", &["lib/pkg/a"]),
        ("r/build", &["a"]),
        ("r/dep/p", &["dist/a"]),
        ("r/only", &["a.py"]),
        ("r/src", &[]),
    ];
    for (path, expected) in cases {
        assert_eq!(paths(&search(site, path, "hit", LINES).await), expected, "{path}");
    }
    for pattern in ["hit", r"\pL{3}"] {
        let expected = [":1:hit", ":30002:a\0b hit", ":30003:hit"];
        assert_eq!(rows(&search(site, "r/late", pattern, LINES).await), expected);
        assert_eq!(rows(&search(site, "r/early", pattern, LINES).await), [":2:hit"]);
    }
}

async fn a_glob_is_read_as_it_was_meant(site: &Site) {
    site.sh(r#"
        for f in 'app/[id]/a.ts' 'app/[user-id]/b.tsx' app/i/c.js '{{name}}/d' 'e, f' "$(printf 'e\314\201.md')"; do
            mkdir -p "$(dirname "$f")"; echo hit >"$f"
        done
    "#)
        .await;
    let typescript = &["app/[id]/a.ts", "app/[user-id]/b.tsx"];
    let cases: [(&str, &[&str]); 9] = [
        ("app/[id]/*.ts", &typescript[..1]),
        ("app/[id]/*.js", &["app/i/c.js"]),
        ("**/[user-id]/*", &typescript[1..]),
        ("{{name}}/*", &["{{name}}/d"]),
        ("*.ts,*.tsx", typescript),
        ("*.{c,ts} *.tsx", typescript),
        ("!*.ts, !*.tsx, *.js, *.md", &["e, f", "{{name}}/d"]),
        ("*, *", &["e, f"]),
        ("\u{e9}.md", &["e\u{301}.md"]),
    ];
    for (glob, expected) in cases {
        assert_eq!(paths(&search(site, "", glob, SearchMode::Names).await), expected, "{glob}");
        let found = attempt(site, ("", "hit", LINES), |request| request.glob = Some(glob.into()));
        assert_eq!(paths(&found.await.expect("a search")), expected, "{glob}");
    }
}

async fn line_ends_and_latin1_hide_no_match(site: &Site) {
    site.sh(r"printf 'is 15\r\n\r\ncaf\351 \200\nblank \r\n' >small; cp small large; seq 20000 29000 | tr 0-9 _ >>large")
        .await;
    let cases: [(&str, &[u64]); 10] = [
        ("15$", &[1]),
        (r"is[^\r\n]*$", &[1]),
        (r"15\r?$", &[1]),
        (r"\r$", &[1, 2, 4]),
        ("^$", &[2]),
        (r"\s+$", &[4]),
        ("café €", &[3]),
        (r"(?i)\bCAFÉ\b", &[3]),
        ("^caf. .$", &[3]),
        (r"(?-u:\xE9)", &[3]),
    ];
    for (pattern, expected) in cases {
        let found = search(site, "", pattern, LINES).await;
        let lines = found.files.iter().flat_map(|file| &file.lines);
        assert_eq!(Vec::from_iter(lines.map(|line| line.number)), expected.repeat(2), "{pattern}");
    }
    assert_eq!(rows(&search(site, "large", "café", LINES).await), [":3:café €"]);
}

async fn a_long_line_shows_its_match(site: &Site) {
    site.sh(r"
        pad() { printf %0$1d 0 | sed s/0/é/g; }
        { pad 495; printf edge12345; pad 40000; printf middle; pad 900; printf 'last\r\n'; } >line
    ")
        .await;
    for (pattern, shown, cuts) in [
        ("^é", "éé", (false, true)),
        (r"edge\d+", "éedge12345é", (true, true)),
        ("middle", "émiddleé", (true, true)),
        (r"^.*middle.*$", "émiddleé", (true, true)),
        ("middleé{400}", &format!("middle{}", "é".repeat(400)), (true, true)),
        (r"last\b", "élast", (true, false)),
    ] {
        let found = search(site, "", pattern, LINES).await;
        let line = &found.files[0].lines[0];
        assert!(
            line.text.contains(shown) && !line.text.contains('\u{fffd}'),
            "{pattern}: {line:?}"
        );
        assert_eq!(line.text.chars().count(), SearchRequest::MAX_SHOWN, "{pattern}");
        assert_eq!((line.starts_late, line.ends_early), cuts, "{pattern}");
    }
}

async fn an_empty_result_has_examples_of_what_was_left_out(site: &Site) {
    plant(site, "out/a .a .b s/.c .d").await;
    site.sh(r"
        echo out >.gitignore; ln -s s link; mkfifo fifo; printf '\377\376a\0' >b-utf16
        { seq 30000; printf '\351\0'; } >c-late; printf '\0' >d; printf '\223\372\n' >e-legacy
        { seq 9000; echo 'é(x)'; } >verbatim
    ")
        .await;
    let expected = [
        (Miss::Ignored, "out/"),
        (Miss::Hidden, ".a"),
        (Miss::Hidden, ".b"),
        (Miss::Hidden, ".d"),
        (Miss::NotRegular, "fifo"),
        (Miss::NotRegular, "link/"),
        (Miss::Binary, "c-late"),
        (Miss::Encoding, "e-legacy"),
        (Miss::Verbatim, "verbatim"),
    ];
    let found = search(site, "", "é(x)", LINES).await;
    assert_eq!(found.misses, expected.map(|(miss, path)| (miss, path.to_owned())));
    assert_eq!(search(site, "", "9000", LINES).await.misses, []);
}

async fn a_tree_past_one_budget_is_whole(site: &Site) {
    site.sh(r"
        mkdir -p a/deep b/deep/er c/deep; echo a/ >.gitignore; echo 7 >b/deep/.gitignore
        for n in $(seq 1100); do : >a/$n; : >b/$n; done
        for f in a/deep/x b/1100 b/deep/er/7 b/deep/er/8 c/deep/7 z; do echo hit >$f; done
    ")
        .await;
    let found = search(site, "", "hit", LINES).await;
    assert_eq!(paths(&found), ["b/1100", "b/deep/er/8", "c/deep/7", "z"]);
    assert_eq!(search(site, "", "*", SearchMode::Names).await.total_files, 1103);
}

async fn bad_requests_are_errors(site: &Site) {
    site.sh("mkfifo fifo; : >file").await;
    let long = "a".repeat(SearchRequest::MAX_PATTERN + 1);
    let cases = [
        (("none", "a", LINES), ErrorKind::NotFound),
        (("file/below", "a", LINES), ErrorKind::NotFound),
        (("fifo", "a", LINES), ErrorKind::NotRegular),
        (("", "(oops", LINES), ErrorKind::Invalid),
        (("", r"a\nb", LINES), ErrorKind::Invalid),
        (("", "[a", SearchMode::Names), ErrorKind::Invalid),
        (("", "a", SearchMode::Lines { context: usize::MAX }), ErrorKind::Invalid),
        (("", &long, LINES), ErrorKind::TooLarge),
    ];
    for (index, (request, kind)) in cases.into_iter().enumerate() {
        let error = attempt(site, request, |_| {}).await.expect_err("a refusal");
        assert_eq!(error.kind(), kind, "case {index}: {error}");
    }
}

async fn what_cannot_be_read_is_counted(site: &Site) {
    plant(site, "open shut locked/a").await;
    site.sh("chmod 0 shut locked").await;
    let found = search(site, "", "hit", LINES).await;
    if site.holds("cat shut").await {
        assert_eq!((found.total_files, found.unreadable), (3, 0));
        return site.skip(super::site::AS_ROOT);
    }
    assert_eq!((paths(&found), found.unreadable), (vec!["open"], 2));
    for path in ["shut", "locked", "locked/a"] {
        let error = attempt(site, (path, "hit", LINES), |_| {}).await.expect_err("a refusal");
        assert_eq!(error.kind(), ErrorKind::Permission, "{path}");
    }
}

async fn time_running_out_is_flagged(site: &Site) {
    site.sh("seq 500000 >numbers").await;
    let found = attempt(site, ("", r"\d", LINES), |request| request.timeout = Duration::ZERO);
    let found = found.await.expect("a partial answer");
    assert!(found.timed_out && found.total_lines < 500_000, "{}", found.total_lines);
}
