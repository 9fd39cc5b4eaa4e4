//! `search_files`.

mod slow;
mod zero;

use errand_fixtures::{Suite, Target};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::harness::{Place, bare, capable, text};

pub fn add(suite: &mut Suite) {
    let all = [capable(), bare(), &[Target::BusyboxBare]].concat();
    suite.on(&all, "search::each_mode_has_one_shape", shapes);
    suite.on(&all, "search::a_bad_pattern_is_an_error_and_a_limit_keeps_the_total", limits);
    suite.on(&all, "search::odd_names_are_found_and_a_fifo_is_skipped", odd_names);
    suite.on(&all, "search::every_backend_agrees_with_a_plain_scan", agreement);
    zero::add(suite, &all);
    slow::add(suite, &[capable(), bare()].concat());
    suite.test("search::what_is_not_honoured_is_named", notices);
    suite.test("search::what_read_file_refuses_is_skipped", guarded);
    suite.test("search::a_page_is_bounded_whatever_the_limit", bounded);
}

async fn search(place: &Place, arguments: Value) -> Value {
    place.ok("search_files", arguments).await.into_json()
}

async fn shapes(target: Target) {
    let place = Place::new(target).await;
    place.raw(r"mkdir s; printf 'a\nfoo 1\nfoo 2\n' >s/f.py; echo foo >s/g.txt", b"").await;
    // The first result carries the notices of the connection.
    search(&place, json!({"pattern": "foo"})).await;
    let cases = [
        (
            json!({"pattern": "foo 1", "context": 1}),
            json!({"total_count": 1, "truncated": false, "matches": [
                {"path": "./s/f.py", "line": 1, "content": "a", "is_context": true},
                {"path": "./s/f.py", "line": 2, "content": "foo 1"},
                {"path": "./s/f.py", "line": 3, "content": "foo 2", "is_context": true},
            ]}),
        ),
        (
            json!({"pattern": "foo", "path": "s/g.txt", "target": "grep"}),
            json!({"total_count": 1, "truncated": false, "matches": [
                {"path": "s/g.txt", "line": 1, "content": "foo"},
            ]}),
        ),
        (
            json!({"pattern": "foo", "path": "s/", "file_glob": "*.py", "output_mode": "files_only"}),
            json!({"total_count": 1, "truncated": false, "files": ["s/f.py"]}),
        ),
        (
            json!({"pattern": "foo", "path": "s", "output_mode": "count"}),
            json!({"total_count": 3, "truncated": false, "counts": {"s/f.py": 2, "s/g.txt": 1}}),
        ),
        (
            json!({"pattern": ".txt", "target": "find"}),
            json!({"total_count": 1, "truncated": false, "files": ["./s/g.txt"]}),
        ),
        (json!({"pattern": "bar"}), json!({"total_count": 0, "truncated": false, "matches": []})),
    ];
    for (arguments, expected) in cases {
        assert_eq!(search(&place, arguments.clone()).await, expected, "{arguments}");
    }
    place.close().await.expect("the session closes");
}

async fn limits(target: Target) {
    let place = Place::new(target).await;
    place.raw("seq 6 >six", b"").await;
    for (arguments, kind, words) in [
        (json!({"pattern": "(oops"}), "invalid_argument", "unclosed group"),
        (json!({"pattern": "a", "path": "none"}), "not_found", "none: no such file"),
    ] {
        let result = place.call("search_files", arguments).await;
        assert_eq!((&result["total_count"], text(&result["error_kind"])), (&json!(0), kind));
        assert!(text(&result["error"]).contains(words), "{result}");
    }
    let page = search(&place, json!({"pattern": r"\d", "limit": 2})).await;
    assert_eq!(page["matches"].as_array().map(Vec::len), Some(2));
    let totals = json!([page["total_count"], page["truncated"], page["next_offset"]]);
    assert_eq!(totals, json!([6, true, 2]));
    place.close().await.expect("the session closes");
}

async fn odd_names(target: Target) {
    let place = Place::new(target).await;
    let names = ["-v", "a b", "a:12:b", "it's", "new\nline"];
    let quoted = names.map(errand::backend::quote).join(" ");
    place.raw(&format!(r#"mkfifo fifo; for f in {quoted}; do echo -x >"$f"; done"#), b"").await;
    let row = |path: &str| json!({"path": path, "line": 1, "content": "-x"});
    let found = search(&place, json!({"pattern": "-x"})).await;
    assert_eq!(found["matches"], json!(names.map(|name| row(&format!("./{name}")))));
    for name in names {
        let found = search(&place, json!({"pattern": "-x", "path": name})).await;
        assert_eq!(found["matches"], json!([row(name)]));
    }
    place.close().await.expect("the session closes");
}

fn draw<T: std::fmt::Debug>(runner: &mut TestRunner, strategy: impl Strategy<Value = T>) -> T {
    strategy.new_tree(runner).expect("a value").current()
}

/// Every backend gets the same seeded tree and searches. Some files are past the sizes at which
/// a target sends lines in place of the file, and reads in more than one piece.
async fn agreement(target: Target) {
    let (place, mut runner) = (Place::new(target).await, TestRunner::deterministic());
    let line = "((foo|Foo|bar|BAR|é|É|[0-9]{1,3}|-|\\.| ){1,4}|[x-z ]{0,60}){1,2}";
    let mut files = Vec::new();
    for (name, count) in [("a", 0), ("b c", 3), ("d.e", 40), ("d/e", 900), ("d/f/g", 4000)] {
        let lines = draw(&mut runner, prop::collection::vec(line, 50));
        let picks = draw(&mut runner, prop::collection::vec(0..400_usize, count));
        let filler = |pick| format!("{:_<30}", pick % 7 * 10_000);
        let pick = |pick: usize| lines.get(pick).cloned().unwrap_or_else(|| filler(pick));
        let content = picks.into_iter().map(pick).collect::<Vec<_>>().join("\n");
        place.raw(&format!("mkdir -p d/f; cat >'{name}'"), content.as_bytes()).await;
        files.push((format!("./{name}"), content));
    }
    let pattern = r"(\(\?i\))?\^?(foo|bar|é|\\d\{2\}|\(Foo\|BAR\)|\\b|\[\.-\]| \?|\.\*){1,2}\$?";
    for _ in 0..8 {
        let (pattern, context) = draw(&mut runner, (pattern, 0..4_usize));
        let regex = regex::Regex::new(&pattern).expect("a valid pattern");
        let (mut expected, mut total) = (Vec::new(), 0);
        for (path, content) in &files {
            let lines: Vec<_> = content.lines().map(|line| (line, regex.is_match(line))).collect();
            for (at, &(line, is_match)) in lines.iter().enumerate() {
                let mut row = json!({"path": path, "line": at + 1, "content": line});
                let near = &lines[at.saturating_sub(context)..lines.len().min(at + context + 1)];
                if !is_match {
                    row["is_context"] = true.into();
                }
                expected.extend(near.iter().any(|(_, is_match)| *is_match).then_some(row));
                total += u64::from(is_match);
            }
        }
        let arguments = json!({"pattern": pattern, "context": context, "limit": 100_000});
        let found = search(&place, arguments.clone()).await;
        assert_eq!(found["total_count"], total, "{arguments}");
        assert!(found["matches"] == json!(expected), "{arguments}");

        let (mut paged, mut offset) = (Vec::new(), json!(0));
        while !offset.is_null() {
            let arguments = json!({"pattern": pattern, "offset": offset, "limit": total / 2 + 1});
            let page = search(&place, arguments).await;
            paged.extend(page["matches"].as_array().expect("rows").iter().cloned());
            offset = page["next_offset"].clone();
        }
        expected.retain(|row| row["is_context"].is_null());
        assert!(paged == expected, "the pages of {pattern}");
    }
    place.close().await.expect("the session closes");
}

async fn notices() {
    let place = Place::new(Target::Local).await;
    place.raw("seq 200000 >numbers", b"").await;
    let arguments =
        json!({"pattern": "*", "target": "files", "output_mode": "count", "context": 1});
    let found = search(&place, arguments).await;
    assert!(
        ["`output_mode`", "`context`"].iter().all(|name| text(&found["notice"]).contains(name))
    );

    let hurried = Place::with(Target::Local, &[("file_search_timeout", json!(1e-9))]).await;
    let found = search(&hurried, json!({"pattern": "1", "path": place.dir})).await;
    assert_eq!(json!([found["truncated"], found["limit_reason"]]), json!([true, "search_timeout"]));
}

async fn bounded() {
    let place = Place::new(Target::Local).await;
    place.raw("cat >wide", format!("{}\n", "w".repeat(600)).repeat(10_000).as_bytes()).await;
    let found = search(&place, json!({"pattern": "w", "limit": u64::MAX})).await;
    let rows = found["matches"].as_array().expect("rows");
    assert!((5000..10_000).contains(&rows.len()), "{}", rows.len());
    assert_eq!(json!([found["total_count"], found["next_offset"]]), json!([10_000, rows.len()]));
    assert_eq!(rows[0]["content"], format!("{}... [truncated]", "w".repeat(500)));

    let deep = vec!["d".repeat(200); 15].join("/");
    place.raw(&format!("mkdir -p {deep}; seq 100000 >{deep}/a"), b"").await;
    for path in [deep.clone(), format!("{}{deep}", "./".repeat(31_000))] {
        let found = search(&place, json!({"pattern": ".", "path": path, "limit": u64::MAX})).await;
        assert!(found.to_string().len() < 5 << 20 && found["truncated"] == true);
    }
    let too_long = json!({"pattern": ".", "path": "./".repeat(100_000)});
    assert_eq!(place.call("search_files", too_long).await["error_kind"], "invalid_argument");
}

async fn guarded() {
    let place = Place::new(Target::Local).await;
    let files =
        "mkdir h; ln -s h door; ln -s .env link; echo hit | tee .env .envy h/auth.json h/notes";
    place.raw(files, b"").await;
    let extra =
        [("$HERMES_HOME", json!(format!("{}/h", place.dir))), ("terminal.cwd", json!(place.dir))];
    let guarded = Place::with(Target::Local, &extra).await;
    for (path, glob, only) in
        [(".", "*", "./h/notes"), ("door", "*", "door/notes"), (".", ".env*", "./.envy")]
    {
        let arguments =
            json!({"pattern": "hit", "path": path, "file_glob": glob, "output_mode": "files_only"});
        assert_eq!(search(&guarded, arguments).await["files"], json!([only]));
    }
    let found = search(&guarded, json!({"pattern": "hit", "file_glob": "auth.json"})).await;
    assert!(text(&found["notice"]).contains("security.unreadable_paths: ./h/auth.json"), "{found}");
    for path in [".env", "link", "door/auth.json"] {
        let result = guarded.call("search_files", json!({"pattern": "hit", "path": path})).await;
        assert_eq!(result["error_kind"], "protected_path", "{result}");
    }
}
