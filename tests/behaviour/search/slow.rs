//! A search that is slow within one line still stops, and holds up nothing else.

use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::harness::{Place, on};
use crate::served::Served;

/// Makes a line of 4 MB that keeps the DFA making new states.
const LINE: &str =
    r#"awk 'BEGIN { for (n = 0; n < 500000; n++) printf "token%d ", rand() * 999 }' >line"#;
/// No machine gets through that line with this in the time that a test may take.
const SLOW: &str = r"(?-u).{0,200}token.{0,60000}\d{9}";

pub fn add(suite: &mut Suite, targets: &[Target]) {
    on!(suite, targets, a_slow_line_holds_up_no_other_call, the_time_limit_holds_inside_a_line);
}

/// The binary has one async thread. If the search ran on it, the command would never be answered.
async fn a_slow_line_holds_up_no_other_call(target: Target) {
    let place = Place::with(target, &[("file_search_timeout", json!(3600))]).await;
    let mut errand = Served::start(place.errand()).await;
    assert_eq!(errand.call("terminal", json!({"command": LINE})).await["exit_code"], 0);
    let id = errand.begin("search_files", json!({"pattern": SLOW})).await;
    for _ in 0..5 {
        let command = errand.begin("terminal", json!({"command": "sleep 0.2"})).await;
        assert_eq!(errand.next().await["id"], command);
    }
    errand.notify("notifications/cancelled", json!({"requestId": id})).await;
    assert!(errand.hang_up().await.success());
    place.close().await.expect("the session closes");
}

async fn the_time_limit_holds_inside_a_line(target: Target) {
    let place = Place::with(target, &[("file_search_timeout", json!(1))]).await;
    let mut errand = Served::start(place.errand()).await;
    assert_eq!(errand.call("terminal", json!({"command": LINE})).await["exit_code"], 0);
    for pattern in [SLOW, r".{0,200}token.{0,200}\d{9}"] {
        let found = errand.call("search_files", json!({"pattern": pattern})).await;
        assert!(pattern != SLOW || found["limit_reason"] == "search_timeout", "{found}");
        assert_eq!(found["total_count"], 0, "{found}");
    }
    assert!(errand.peak_mb() < 200, "{} MB", errand.peak_mb());
    errand.hang_up().await;
    place.close().await.expect("the session closes");
}
