//! `patch`.

use errand_fixtures::{Suite, Target};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{everywhere, get, in_places, put, refused, run, utf16};
use crate::harness::{Place, text};

pub fn add(suite: &mut Suite) {
    in_places!(suite, everywhere();
        a_patch_leaves_all_other_bytes,
        different_words_do_not_match_and_the_nearest_text_is_shown,
        parallel_patches_to_one_file_all_land,
        v4a_adds_updates_moves_and_deletes,
        v4a_that_cannot_apply_writes_nothing,
        an_indented_v4a_header_is_applied,
        escapes_are_decoded_alike_in_both_strings,
        v4a_that_fails_part_way_is_rolled_back,
        one_file_is_edited_under_several_names,
    );
    in_places!(suite, &[Target::Local];
        a_replacement_gives_its_diff_and_strategy,
        a_bad_replacement_says_what_to_do,
        v4a_sections_build_on_each_other,
        context_that_looks_like_a_header_is_context_if_the_file_has_it,
    );
}

fn replace(path: &str, old: &str, new: &str) -> Value {
    json!({"path": path, "old_string": old, "new_string": new})
}

fn v4a(body: &str) -> Value {
    json!({"mode": "patch", "patch": format!("*** Begin Patch\n{body}\n*** End Patch\n")})
}

async fn a_patch_leaves_all_other_bytes(place: &Place) {
    let files: [fn(&str) -> Vec<u8>; 4] = [
        |word| [b"caf\xe9 ", word.as_bytes(), b" \x81\xff\n"].concat(),
        |word| format!("a\r\nb\n{word}\rc\r\nd").into(),
        |word| utf16(&format!("é\r\n{word} 😀\r\n")),
        |word| ["日本 ".as_bytes(), b"\xff ", word.as_bytes()].concat(),
    ];
    for file in files {
        put(place, "f", file("old")).await;
        place.ok("patch", replace("f", "old", "newer")).await;
        assert_eq!(get(place, "f").await, file("newer"));
    }
    put(place, "f", "\u{feff}up\r\ndown\r\n").await;
    place.ok("patch", replace("f", "up\ndown", "up\nmid\ndown")).await;
    assert_eq!(get(place, "f").await, "\u{feff}up\r\nmid\r\ndown\r\n".as_bytes());
}

async fn different_words_do_not_match_and_the_nearest_text_is_shown(place: &Place) {
    let content = "# tax\ndef tax():\n    rate = 15\n    return rate\n";
    put(place, "f", content).await;
    let arguments = replace("f", "def tax():\n    rate = 75\n    return rate", "pass");
    let nearest = "2|def tax():\n3|    rate = 15\n4|    return rate";
    assert_eq!(refused(place, "patch", arguments, "no_match", nearest).await["success"], false);
    assert_eq!(get(place, "f").await, content.as_bytes());
}

async fn parallel_patches_to_one_file_all_land(place: &Place) {
    run(place, r"printf 'a0\na1\na2\na3\na4\na5\n' >f; ln -s f link; ln -s . dir").await;
    // Under different names, the patches cannot simply take turns.
    let patches = ["f", "link", "dir/f", "f", "link", "f"].into_iter().enumerate();
    let patch = |(n, path)| place.ok("patch", replace(path, &format!("a{n}"), &format!("b{n}")));
    join_all(patches.map(patch)).await;
    assert_eq!(get(place, "f").await, b"b0\nb1\nb2\nb3\nb4\nb5\n");
}

async fn v4a_adds_updates_moves_and_deletes(place: &Place) {
    run(place, r"printf 'x\r\ny\r\n' >a; echo b >b; echo c >c; echo d >d; chmod 751 b").await;
    let patch = "*** Update File: a\n@@ x\n-y\n+z\n*** Add File: n/new\n+one\n+two\n\
        *** Update File: b\n*** Move to: m/b\n@@\n-b\n+B\n*** End of File\n\
        *** Delete File: c\n*** Move File: d -> e";
    let result = place.ok("patch", v4a(patch)).await;
    let all = ["a", "n/new", "b", "m/b", "c", "d", "e"].map(|name| format!("{}/{name}", place.dir));
    assert_eq!(result["files_modified"], json!(all));
    assert_eq!(
        (&result["files_created"], &result["files_deleted"]),
        (&json!(["n/new"]), &json!(["c"]))
    );
    assert_eq!(
        run(place, "find . -type f | sort | xargs; cat a n/new m/b e; stat -c %a m/b").await,
        "./a ./e ./m/b ./n/new\nx\r\nz\r\none\ntwo\nB\nd\n751\n"
    );
}

async fn an_indented_v4a_header_is_applied(place: &Place) {
    for patch in [
        "*** Begin Patch\n  *** Delete File: two\n*** Update File: one\n-a\n+A\n*** End Patch",
        "*** Update File: one\n-a\n+A\n *** Delete File: two\n\t*** End Patch",
        "  *** Update File: one\n-a\n+A\n  *** End of File\n  *** Delete File: two",
        "*** Delete File: two\n\u{a0}*** Update File: one\n-a\n+A",
        "*** Update File: two\n  *** Move to: x\n  *** Delete File: x\n*** Update File: one\n-a\n+A",
        "*** Begin Patch\n    *** Update File: one\n    -a\n    +A\n    *** Delete File: two\n  ",
    ] {
        run(place, "echo a >one; echo b >two").await;
        place.ok("patch", json!({"mode": "patch", "patch": patch})).await;
        assert_eq!(run(place, "ls -A; cat one").await, "one\nA\n", "{patch}");
    }
}

async fn context_that_looks_like_a_header_is_context_if_the_file_has_it(place: &Place) {
    run(place, r"printf 'a\n*** Delete File: two\n  *** End Patch\n' >doc; echo b >two").await;
    place
        .ok("patch", v4a("*** Update File: doc\n-a\n+A\n *** Delete File: two\n   *** End Patch"))
        .await;
    assert_eq!(run(place, "cat doc two").await, "A\n*** Delete File: two\n  *** End Patch\nb\n");
}

async fn escapes_are_decoded_alike_in_both_strings(place: &Place) {
    put(place, "f", "all:\n\techo a\\b\n").await;
    place.ok("patch", replace("f", "all:\n\\techo a\\\\b", "all:\n\\techo c\\\\d\n\\ttrue")).await;
    let unclear = replace("f", "\\ttrue\n", "\\tprintf 'a\\n'\n");
    refused(place, "patch", unclear, "invalid_argument", "real tabs and line breaks").await;
    assert_eq!(get(place, "f").await, b"all:\n\techo c\\d\n\ttrue\n");
}

async fn v4a_that_cannot_apply_writes_nothing(place: &Place) {
    run(place, r"printf 'a\nb\n' >f; echo g >g").await;
    for (rest, kind, words) in [
        ("*** Update File: f\n-a\n+A\n@@\n-c\n+C", "no_match", "/f, hunk 2 was not found"),
        ("*** Add File: f\n+x", "already_exists", "/f already exists"),
        ("*** Move File: f -> g", "already_exists", "/g already exists"),
        ("*** Delete File: none", "not_found", "/none"),
        ("*** Delete File: ../f", "invalid_argument", "'..'"),
    ] {
        refused(place, "patch", v4a(&format!("*** Add File: d/new\n+x\n{rest}")), kind, words)
            .await;
    }
    assert_eq!(run(place, "ls -A; cat f g").await, "f\ng\na\nb\ng\n");
}

async fn v4a_that_fails_part_way_is_rolled_back(place: &Place) {
    run(place, "echo a >a; echo b >b; echo c >c; chmod 700 b; ln b hard; ln -s gone broken").await;
    let look = || run(place, "find . | sort; cat a b c; stat -c '%a %h' b");
    let before = look().await;
    // Nothing is at broken/x, so only the write finds that nothing can be.
    let patch = "*** Update File: a\n-a\n+A\n*** Delete File: b\n*** Add File: b\n+new\n\
        *** Move File: c -> x/y/c\n*** Add File: x/z\n+z\n*** Add File: broken/x\n+x";
    refused(place, "patch", v4a(patch), "not_directory", "rolled back").await;
    assert_eq!(look().await, before);
}

async fn a_replacement_gives_its_diff_and_strategy(place: &Place) {
    put(place, "f", "a\n\tb\n").await;
    let path = format!("{}/f", place.dir);
    let expected = json!({
        "success": true,
        "diff": format!("--- a/{path}\n+++ b/{path}\n@@ -1,2 +1,2 @@\n a\n-\tb\n+\tc\n"),
        "files_modified": [path], "resolved_path": path,
        "strategy": "line_trimmed", "replacements": 1,
    });
    assert_eq!(*place.ok("patch", replace("f", "  b", "  c")).await, expected);
    put(place, "f", "some line\n".repeat(6000)).await;
    let arguments =
        json!({"path": "f", "old_string": "some", "new_string": "a", "replace_all": true});
    let result = place.ok("patch", arguments).await;
    assert!(result["replacements"] == 6000 && text(&result["diff"]).contains("DIFF TRUNCATED"));
}

async fn a_bad_replacement_says_what_to_do(place: &Place) {
    run(
        place,
        r"printf 'a\nb\na\n' >f; printf '\0\0\0a' >bin; dd of=big bs=1 seek=70000000 count=0",
    )
    .await;
    for (arguments, kind, words) in [
        (replace("f", "a", "c"), "ambiguous_match", "2 matches (lines 1, 3)"),
        (replace("f", "", "c"), "invalid_argument", "write_file"),
        (replace("f", "b", "b"), "invalid_argument", "the same"),
        (replace("f", " b", "b"), "invalid_argument", "changes nothing"),
        (replace("none", "a", "c"), "not_found", "none"),
        (replace("bin", "a", "c"), "binary_file", "not text"),
        (replace("big", "a", "c"), "too_large", "64 MiB"),
        (json!({"path": "f"}), "invalid_argument", "old_string"),
        (json!({"mode": "patch"}), "invalid_argument", "`patch`"),
    ] {
        refused(place, "patch", arguments, kind, words).await;
    }
    assert_eq!(get(place, "f").await, b"a\nb\na\n");
}

async fn v4a_sections_build_on_each_other(place: &Place) {
    run(place, "echo a >a; echo b >b").await;
    let patch = "*** Move File: a -> t\n*** Move File: b -> a\n*** Move File: t -> b\n\
        *** Update File: b\n-a\n+x\n*** Update File: b\n-x\n+y\n\
        *** Add File: c\n+c\n*** Update File: c\n+d";
    place.ok("patch", v4a(patch)).await;
    assert_eq!(run(place, "ls -A | xargs; cat a b c").await, "a b c\nb\ny\nc\nd\n");
}

async fn one_file_is_edited_under_several_names(place: &Place) {
    run(place, "seq 3 >AGENTS.md; ln -s AGENTS.md CLAUDE.md; ln AGENTS.md hard; seq 3 >copy").await;
    let edits = [("CLAUDE.md", 1), ("AGENTS.md", 2), ("hard", 3), ("copy", 1)];
    let sections = edits.map(|(name, line)| format!("*** Update File: {name}\n-{line}\n+{name}"));
    place.ok("patch", v4a(&sections.join("\n"))).await;
    let after = run(place, "readlink CLAUDE.md; cat AGENTS.md hard copy | xargs").await;
    assert_eq!(after, "AGENTS.md\nCLAUDE.md AGENTS.md hard CLAUDE.md AGENTS.md hard copy 2 3\n");
}
