//! Files that change between a read and a write.

use errand_fixtures::Suite;
use serde_json::{Value, json};

use super::{everywhere, get, in_places, put, run, utf16};
use crate::harness::{Place, assert_has};

pub fn add(suite: &mut Suite) {
    in_places!(suite, everywhere();
        a_write_over_unseen_changes_says_so,
        a_change_on_any_page_that_was_read_is_noticed,
        a_patch_or_a_deletion_of_a_changed_file_says_so,
    );
}

async fn write(place: &Place) -> Value {
    place.ok("write_file", json!({"path": "f", "content": "mine\n"})).await["notice"].clone()
}

async fn patch(place: &Place, body: &str) -> Value {
    place.ok("patch", json!({"mode": "patch", "patch": body})).await["notice"].clone()
}

async fn a_write_over_unseen_changes_says_so(place: &Place) {
    let files: [fn(&str) -> Vec<u8>; 3] =
        [|text| text.into(), |text| text.replace('\n', "\r\n").into(), utf16];
    for file in files {
        for theirs in ["one\ntheirs\n", "two\n"] {
            put(place, "f", file("one\n")).await;
            place.ok("read_file", json!({"path": "f"})).await;
            put(place, "f", file(theirs)).await;
            assert_has(&write(place).await, "/f had changed since last read");
            assert_eq!(get(place, "f").await, file("mine\n"));
        }
        run(place, "touch f").await;
        assert_eq!(write(place).await, Value::Null);
    }
    put(place, "f", "after a write\n").await;
    assert_has(&write(place).await, "had changed");
    put(place, "f", "then read\n").await;
    place.ok("read_file", json!({"path": "f"})).await;
    assert_eq!(write(place).await, Value::Null);
    run(place, "rm f").await;
    assert_eq!(write(place).await, Value::Null);
}

async fn a_change_on_any_page_that_was_read_is_noticed(place: &Place) {
    let read =
        async |offset: u64| place.ok("read_file", json!({"path": "f", "offset": offset})).await;
    for (change, is_noticed) in
        [("sed -i s/^300$/303/ f", true), ("echo more >>f", true), ("touch f", false)]
    {
        run(place, "seq 1100 >f").await;
        read(1).await;
        read(501).await;
        run(place, change).await;
        assert_eq!(write(place).await.is_string(), is_noticed, "{change}");
    }
    run(place, "seq 1100 >f").await;
    read(1).await;
    run(place, "sed -i s/^300$/303/ f").await;
    read(290).await;
    assert_eq!(write(place).await, Value::Null);
}

async fn a_patch_or_a_deletion_of_a_changed_file_says_so(place: &Place) {
    for lines in [3, 1100] {
        run(place, &format!("seq {lines} >f")).await;
        place.ok("read_file", json!({"path": "f"})).await;
        assert_eq!(patch(place, "*** Update File: f\n-1\n+one").await, Value::Null);
        place.ok("read_file", json!({"path": "f"})).await;
        run(place, "echo theirs >>f").await;
        assert_has(&patch(place, "*** Update File: f\n-2\n+two").await, "kept those changes");
        assert_eq!(patch(place, "*** Update File: f\n*** Move to: g\n-3\n+x").await, Value::Null);
        run(place, "echo theirs >>g").await;
        assert_has(&patch(place, "*** Delete File: g").await, "/g had changed");
    }
}
