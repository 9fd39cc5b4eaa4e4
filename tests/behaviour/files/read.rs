//! `read_file`.

use errand_fixtures::{Suite, Target};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::json;

use super::{everywhere, in_places, put, refused, run, utf16};
use crate::harness::{Place, assert_has, bare, capable, text};

pub fn add(suite: &mut Suite) {
    in_places!(suite, everywhere();
        a_last_line_without_an_end_is_counted_and_read,
        what_is_not_a_text_file_is_refused,
        encodings_are_read_as_text,
        paging_returns_every_line_once,
        a_limit_of_0_is_the_default,
        a_name_that_only_looks_the_same_is_spelled_out,
    );
    in_places!(suite, &[capable(), bare()].concat(); a_raw_read_in_a_script_is_whole_or_an_error);
    in_places!(suite, &[Target::Local]; limits_cut_and_say_so);
}

async fn a_last_line_without_an_end_is_counted_and_read(place: &Place) {
    put(place, "f", "n\ne\ns\nw").await;
    let first = place.ok("read_file", json!({"path": "f", "limit": 3})).await;
    let expected = json!({
        "content": "1|n\n2|e\n3|s", "total_lines": 4, "file_size": 7, "truncated": true,
        "is_binary": false, "is_image": false, "next_offset": 4,
        "hint": "Lines 1-3 of 4. Use offset=4 to go on.",
    });
    assert_eq!(*first, expected);
    let last = place.ok("read_file", json!({"path": "f", "offset": 4})).await;
    assert_eq!((&last["content"], &last["truncated"]), (&json!("4|w"), &json!(false)));
    let past = place.ok("read_file", json!({"path": "f", "offset": i64::MAX})).await;
    assert!(past["content"] == "" && text(&past["hint"]).contains("4 lines"), "{past}");
}

async fn what_is_not_a_text_file_is_refused(place: &Place) {
    run(place, "mkfifo fifo; mkdir dir; : >config.yaml; : >other.yaml; : >Confgi.yml").await;
    put(place, "a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR").await;
    let read = |path, kind, words| refused(place, "read_file", json!({"path": path}), kind, words);
    read("fifo", "not_regular_file", "not a regular file").await;
    read("dir", "is_directory", "search_files").await;
    let image = read("a.png", "binary_file", "not text").await;
    assert!(image["is_binary"] == true && image["is_image"] == true && image["file_size"] == 16);
    let missing = read("config.yml", "not_found", "config.yml").await;
    let near = ["config.yaml", "Confgi.yml"].map(|name| format!("{}/{name}", place.dir));
    assert_eq!((&missing["similar_files"], &missing["content"]), (&json!(near), &json!("")));
}

async fn encodings_are_read_as_text(place: &Place) {
    for (bytes, shown, raw) in [
        (b"caf\xe9\nb\n".to_vec(), "1|café\n2|b", "café\nb\n"),
        (b"\xef\xbb\xbfa\r\nb".to_vec(), "1|a\r\n2|b", "\u{feff}a\r\nb"),
        (utf16("\u{10a}\n😀\n"), "1|\u{10a}\n2|😀", "\u{feff}\u{10a}\n😀\n"),
        (Vec::new(), "", ""),
    ] {
        put(place, "f", bytes).await;
        assert_eq!(place.ok("read_file", json!({"path": "f"})).await["content"], shown);
        assert_eq!(place.ok("read_file", json!({"path": "f", "raw": true})).await["content"], raw);
    }
}

async fn paging_returns_every_line_once(place: &Place) {
    let mut runner = TestRunner::deterministic();
    for _ in 0..3 {
        let case = ("([aé日 \r]{0,9}\n){5,20}b?", 3..8).new_tree(&mut runner).expect("a case");
        let (content, limit): (String, i32) = case.current();
        put(place, "f", &content).await;
        let (mut joined, mut offset) = (String::new(), json!(1));
        while !offset.is_null() {
            let arguments = json!({"path": "f", "offset": offset, "limit": limit, "raw": true});
            let page = place.ok("read_file", arguments).await;
            assert_eq!(page["total_lines"], content.split_inclusive('\n').count());
            joined += text(&page["content"]);
            offset = page["next_offset"].clone();
        }
        assert_eq!(joined, content);
    }
}

async fn a_limit_of_0_is_the_default(place: &Place) {
    run(place, "seq 600 >f").await;
    for raw in [false, true] {
        let page = place.ok("read_file", json!({"path": "f", "limit": 0, "raw": raw})).await;
        assert_eq!(page["next_offset"], 501);
        assert_eq!(page, place.ok("read_file", json!({"path": "f", "raw": raw})).await);
    }
}

async fn a_name_that_only_looks_the_same_is_spelled_out(place: &Place) {
    run(place, "mkdir 'cafe\u{301}'").await;
    for (on_disk, asked, spelled) in [
        ("re\u{301}sume\u{301}.txt", "résumé.txt", r"/re\u0301sume\u0301.txt"),
        ("한", "\u{1112}\u{1161}\u{11ab}", r"/\ud55c"),
        ("cafe\u{301}/menu", "café/menu", r"/cafe\u0301/menu"),
        ("at 9\u{202f}AM.txt", "at 9 AM.txt", r"/at 9\u202fAM.txt"),
    ] {
        put(place, on_disk, "a\n").await;
        let edit = json!({"path": asked, "old_string": "a", "new_string": "b"});
        for (tool, arguments) in [("read_file", json!({"path": asked})), ("patch", edit)] {
            let missing = refused(place, tool, arguments, "not_found", spelled).await;
            assert_eq!(missing["similar_files"][0], format!("{}/{on_disk}", place.dir));
        }
    }
    let write = async || place.ok("write_file", json!({"path": "résumé.txt", "content": ""})).await;
    assert_has(&write().await["notice"], r"/re\u0301sume\u0301.txt");
    assert!(write().await["notice"].is_null());
}

async fn a_raw_read_in_a_script_is_whole_or_an_error(place: &Place) {
    run(place, "seq 1100 >short; seq 99999 >many; tr -d '\\n' <many >long; seq 2000000 >huge")
        .await;
    put(place, "wide", utf16(&"é\r\n".repeat(600))).await;
    put(place, "stray", b"caf\xc3\xa9 \xff\n").await;
    let sums = "md5sum short many long wide";
    let before = run(place, sums).await;
    let script = r#"
from hermes_tools import read_file, write_file
for path in "short", "many", "long", "wide":
    whole = read_file(path, raw=True)
    print(whole["total_lines"], whole["truncated"], write_file(path, whole["content"]).get("notice"))
print(read_file("short", 101, raw=True)["content"].count("\n"))
print(read_file("short", 1, 500, True)["next_offset"], read_file("short")["next_offset"])
print(read_file("huge", raw=True)["error_kind"], read_file("none", raw=True)["error_kind"])
print("U+FFFD" in read_file("stray", raw=True)["notice"])
"#;
    assert_eq!(
        place.py(script).await.trim_end(),
        "1100 False None\n99999 False None\n1 False None\n600 False None\n\
         1000\n501 501\ntoo_large not_found\nTrue"
    );
    assert_eq!(run(place, &format!("rm huge; {sums}")).await, before);
}

async fn limits_cut_and_say_so(place: &Place) {
    let long = "日".repeat(3000);
    put(place, "f", format!("{long}\n").repeat(60)).await;
    let page = place.ok("read_file", json!({"path": "f", "limit": 9999})).await;
    let content = text(&page["content"]);
    assert!(content.starts_with(&format!("1|{}... [truncated]\n2|", "日".repeat(2000))));
    assert_eq!((&page["truncated_by"], &page["next_offset"]), (&json!("bytes"), &json!(50)));
    assert_eq!(content.lines().count(), 49);
    let notice = text(&page["notice"]);
    assert!(notice.contains("2000 was used") && notice.contains("characters: 49"), "{notice}");
    let raw = place.ok("read_file", json!({"path": "f", "limit": 1, "raw": true})).await;
    assert_eq!(raw["content"], format!("{long}\n"));
    put(place, "f", "a\rb\r").await;
    let old_mac = place.ok("read_file", json!({"path": "f"})).await;
    assert!(text(&old_mac["notice"]).contains("as one line"), "{old_mac}");
    put(place, "f", "x".repeat(100_001)).await;
    assert_eq!(place.ok("read_file", json!({"path": "f", "raw": true})).await["truncated"], true);
}
