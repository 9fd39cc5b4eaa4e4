//! `search_files` finds what is plainly meant, and says why when it finds nothing.

use errand_fixtures::{Suite, Target};
use serde_json::{Value, json};

use crate::harness::{Place, assert_has, on, text};

pub fn add(suite: &mut Suite, targets: &[Target]) {
    on!(
        suite,
        targets,
        an_empty_result_says_what_was_skipped,
        an_empty_result_says_how_the_pattern_was_read,
        an_empty_result_tells_of_text_that_was_not_all_read,
        a_late_match_is_shown_and_limit_0_is_the_default,
    );
}

/// A place that holds what `script` makes, and whose connection has given its notices.
async fn place_with(target: Target, script: &str) -> Place {
    let place = Place::new(target).await;
    place.ok("search_files", json!({"pattern": "x"})).await;
    place.raw(script, b"").await;
    place
}

/// The notice of a search that must find nothing.
async fn zero(place: &Place, arguments: Value) -> Value {
    let found = place.ok("search_files", arguments.clone()).await.into_json();
    assert_eq!(found["total_count"], 0, "{arguments}: {found}");
    found["notice"].clone()
}

async fn an_empty_result_says_what_was_skipped(target: Target) {
    let files = r"
        mkdir -p .git .ci out plain; echo out >.gitignore; echo hit | tee .ci/a out/a.py >.x
        ln -s out link; printf 'a\0' >b.bin; printf 'hit\n\0' >c.bin; echo other >plain/a
        printf '\377\376a\0' >a.utf16
    ";
    let place = place_with(target, files).await;
    let expected = "Skipped, unless named as `path`: ignored (such as ./out/); hidden (such as \
        ./.ci/, ./.x, ./.git/); symlinks and special files (such as ./link/); binary (such as \
        ./b.bin).";
    for pattern in ["hit", r"^\w{3}$"] {
        assert_eq!(zero(&place, json!({"pattern": pattern})).await, expected);
    }
    let notice = zero(&place, json!({"pattern": "*.py", "target": "files"})).await;
    assert_has(&notice, "ignored (such as ./out/)");
    assert!(!text(&notice).contains(".x") && !text(&notice).contains("binary"), "{notice}");

    for arguments in [
        json!({"pattern": "hit", "path": "plain"}),
        json!({"pattern": r"h(i|o)t\d+ 日本", "path": "plain", "file_glob": "a"}),
        json!({"pattern": "*.py", "path": "plain", "target": "files"}),
    ] {
        assert_eq!(zero(&place, arguments).await, Value::Null);
    }
    let found = place.ok("search_files", json!({"pattern": "other"})).await.into_json();
    assert_eq!(json!([found["total_count"], found["notice"]]), json!([1, null]));
    place.close().await.expect("the session closes");
}

async fn an_empty_result_says_how_the_pattern_was_read(target: Target) {
    let files = r"
        mkdir -p src/config; { seq 9000; echo 'call(x) costs $5'; } >src/Main.py
    ";
    let place = place_with(target, files).await;
    let names = |glob: &str| json!({"pattern": glob, "target": "files"});
    for (arguments, words) in [
        (json!({"pattern": "call(x)"}), "Its plain text is in ./src/Main.py"),
        (json!({"pattern": "costs $5"}), "Its plain text is in ./src/Main.py"),
        (json!({"pattern": r"call\|other"}), "write a|b"),
        (json!({"pattern": r"9000[\s\S]*call"}), "cannot span lines"),
        (json!({"pattern": "call", "file_glob": "py"}), "No file matches the glob `py`"),
        (json!({"pattern": "call", "file_glob": "py,ts"}), "write {a,b}"),
        (json!({"pattern": "call", "path": "src", "file_glob": "src/*.py"}), "below `path`"),
        (json!({"pattern": "call", "path": "src/Main.py", "file_glob": "*.c"}), "No file matches"),
        (names(r".*\.py$"), "not a regular expression"),
        (names("main.py"), "Close: ./src/Main.py."),
        (names("Main"), "Close: ./src/Main.py."),
        (names("config"), "Close: ./src/config/."),
    ] {
        assert_has(&zero(&place, arguments).await, words);
    }
    let past = place.ok("search_files", json!({"pattern": "call", "offset": 1})).await;
    assert_has(&past["notice"], "`offset` is past");
    place.close().await.expect("the session closes");
}

async fn an_empty_result_tells_of_text_that_was_not_all_read(target: Target) {
    let files = r"
        mkdir e l; echo 'é 日記' >e/a; printf '\223\372\0' >e/b; printf 'h\0i\0t\0' >wide
        { seq 9000; printf '\223\372\226\173\n'; } >e/sjis
        { head -c 17000000 /dev/zero | tr '\0' x; echo hit; } >l/long
    ";
    let place = place_with(target, files).await;
    for (path, pattern, words) in [
        ("e", "日本", "not UTF-8, as in e/sjis"),
        ("wide", "hit", "not UTF-8, as in wide"),
        ("l", "hit", "first 16 MiB of a line were searched, as in l/long"),
    ] {
        assert_has(&zero(&place, json!({"pattern": pattern, "path": path})).await, words);
    }
    let notice = zero(&place, json!({"pattern": "hit", "path": "e"})).await;
    assert!(!text(&notice).contains("UTF-8"), "{notice}");
    place.raw("rm l/long", b"").await;
    place.close().await.expect("the session closes");
}

async fn a_late_match_is_shown_and_limit_0_is_the_default(target: Target) {
    let place = place_with(target, "seq 60 >numbers; printf '%0900d hit %0900d' 0 0 >wide").await;
    let found = place.ok("search_files", json!({"pattern": " hit "})).await;
    let (before, after) = ("0".repeat(247), "0".repeat(248));
    let content = format!("[truncated] ...{before} hit {after}... [truncated]");
    assert_eq!(found["matches"][0]["content"], content);

    let page = place.ok("search_files", json!({"pattern": r"^\d+$", "limit": 0})).await;
    assert_eq!(page["matches"].as_array().map(Vec::len), Some(50));
    assert_eq!(page["next_offset"], 50);
    place.close().await.expect("the session closes");
}
