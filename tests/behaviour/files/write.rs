//! `write_file`.

use errand_fixtures::{Suite, Target};
use serde_json::json;

use super::{everywhere, get, in_places, put, refused, run, utf16};
use crate::harness::{Place, text};

pub fn add(suite: &mut Suite) {
    in_places!(suite, everywhere();
        a_write_keeps_links_and_modes_and_leaves_no_stray_file,
        a_write_keeps_the_encoding_and_line_ends_unless_raw,
        odd_names_work_in_every_tool,
    );
    in_places!(suite, &[Target::Ssh, Target::SshBare]; a_tilde_is_the_remote_home);
    in_places!(suite, &[Target::Local]; numbered_lines_are_refused_unless_raw, plain_text_replaces_no_document);
}

async fn a_write_keeps_links_and_modes_and_leaves_no_stray_file(place: &Place) {
    run(place, "echo old >tool; chmod 755 tool; ln -s tool link; mkdir dir").await;
    let written = place.ok("write_file", json!({"path": "link", "content": "é\n"})).await;
    let path = format!("{}/link", place.dir);
    let expected = json!({
        "bytes_written": 3, "dirs_created": false, "resolved_path": path, "files_modified": [path],
    });
    assert_eq!(*written, expected);
    assert_eq!(run(place, "readlink link; stat -c %a tool; cat tool").await, "tool\n755\né\n");

    let written = place.ok("write_file", json!({"path": "new/f", "content": ""})).await;
    assert_eq!(written["dirs_created"], true);
    let usual = run(place, r"printf '%o\n' $((0666 & ~$(umask)))").await;
    assert_eq!(run(place, "stat -c %a new/f").await, usual);

    for path in ["dir", "fresh/"] {
        let arguments = json!({"path": path, "content": "x"});
        let failure = refused(place, "write_file", arguments, "is_directory", "directory").await;
        assert_eq!(failure["bytes_written"], 0);
    }
    assert_eq!(run(place, "find . | sort | xargs").await, ". ./dir ./link ./new ./new/f ./tool\n");
}

async fn a_write_keeps_the_encoding_and_line_ends_unless_raw(place: &Place) {
    for (old, new) in [
        (b"\xef\xbb\xbfa\r\n".to_vec(), "\u{feff}é\r\nb\r\n".into()),
        (utf16("a\r\n"), utf16("é\r\nb\r\n")),
        (b"\0\x01\x02\xff\r\n".to_vec(), "é\nb\n".into()),
        (b"a\rb\r".to_vec(), "é\rb\r".into()),
        (b"a\rb\n".to_vec(), "é\nb\n".into()),
        (b"\xe0\n".to_vec(), b"\xe9\nb\n".to_vec()),
    ] {
        put(place, "f", old).await;
        let written = place.ok("write_file", json!({"path": "f", "content": "é\nb\n"})).await;
        assert_eq!((&written["bytes_written"], get(place, "f").await), (&json!(new.len()), new));
    }
    let arguments = json!({"path": "f", "content": "日"});
    refused(place, "write_file", arguments, "invalid_argument", "windows-1252").await;
    put(place, "f", utf16("a\r\n")).await;
    place.ok("write_file", json!({"path": "f", "content": "日\n", "raw": true})).await;
    assert_eq!(get(place, "f").await, "日\n".as_bytes());
}

async fn plain_text_replaces_no_document(place: &Place) {
    let write = |path, content| json!({"path": path, "content": content});
    let workbook = b"\xd0\xcf\x11\xe0\0\0";
    for (path, old) in [("a.pdf", &b"%PDF-1.4"[..]), ("a.ipynb", b"{}"), ("a.xls", workbook)] {
        put(place, path, old).await;
        refused(place, "write_file", write(path, "x = 1"), "invalid_argument", "destroy").await;
        assert_eq!(get(place, path).await, old);
    }
    for (path, content) in [("a.pdf", "%PDF-1.7"), ("a.ipynb", "\n{ }"), ("new.xls", "a\tb")] {
        place.ok("write_file", write(path, content)).await;
        assert_eq!(get(place, path).await, content.as_bytes());
    }
}

async fn odd_names_work_in_every_tool(place: &Place) {
    for path in ["a b", "it's \"x\"", "f:12:g", "two\nlines", "-rf"] {
        place.ok("write_file", json!({"path": path, "content": "one\n"})).await;
        place.ok("patch", json!({"path": path, "old_string": "one", "new_string": "two"})).await;
        assert_eq!(place.ok("read_file", json!({"path": path})).await["content"], "1|two");
        assert_eq!(get(place, path).await, b"two\n");
    }
}

async fn a_tilde_is_the_remote_home(place: &Place) {
    let name = format!("n-{}.txt", errand::backend::random_hex(8));
    let written =
        place.ok("write_file", json!({"path": format!("~/{name}"), "content": "x"})).await;
    let path = text(&written["resolved_path"]);
    assert_eq!(run(place, &format!("echo ~/{name}; cat ~/{name}")).await, format!("{path}\nx"));
    assert!(!std::path::Path::new(path).exists());
}

async fn numbered_lines_are_refused_unless_raw(place: &Place) {
    put(place, "f", "a\nb\nc\n").await;
    let numbered = place.ok("read_file", json!({"path": "f"})).await["content"].clone();
    let kind = "invalid_argument";
    refused(place, "write_file", json!({"path": "f", "content": numbered}), kind, "raw").await;
    let arguments = json!({"path": "f", "old_string": "a", "new_string": numbered});
    refused(place, "patch", arguments, kind, "raw").await;
    assert_eq!(get(place, "f").await, b"a\nb\nc\n");
    place.ok("write_file", json!({"path": "f", "content": numbered, "raw": true})).await;
    assert_eq!(get(place, "f").await, b"1|a\n2|b\n3|c");
}
