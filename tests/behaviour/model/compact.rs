//! The compact rendering.

use errand::{Compact, Tool, ToolError};
use errand_fixtures::{Suite, Target};
use futures::StreamExt;
use serde_json::{Map, Value, json};

use super::{through_the_sdk, with_the_sdk};
use crate::harness::{Place, assert_has, on, spine, text};
use crate::jobs::Job;
use crate::web::{Site, reply, sealed};

pub fn add(suite: &mut Suite) {
    with_the_sdk(
        suite,
        "compact::a_coding_task_takes_half_the_bytes",
        a_coding_task_takes_half_the_bytes,
    );
    with_the_sdk(suite, "compact::only_a_fault_is_an_error", only_a_fault_is_an_error);
    on!(suite, spine(), nothing_needed_is_lost, jobs_and_their_events_are_told);
    on!(suite, &[Target::Local], web_tools_and_an_embedders_are_rendered);
}

/// What the commands printed and the files hold, once, and with no line numbers, paths or diffs.
fn own_text(result: &Value) -> Vec<&str> {
    let of = |key: &str| result[key].as_str();
    let output = of("output").filter(|output| *output != "Background process started");
    let output = output.and_then(|output| output.split("\n--- stderr ---\n").next());
    let lines = of("content").into_iter().flat_map(|it| it.split_inclusive('\n'));
    let rows = result["matches"].as_array().into_iter().flatten();
    let texts = [output, of("stderr"), of("new_output")].into_iter().flatten();
    texts
        .chain(lines.filter_map(|line| Some(line.split_once('|')?.1)))
        .chain(rows.map(|row| text(&row["content"])))
        .collect()
}

async fn a_coding_task_takes_half_the_bytes(target: Target) {
    let place = Place::new(target).await;
    let task: Value = serde_json::from_str(include_str!("task.json")).expect("JSON");
    let run = async |flags: &[&str]| {
        place.raw(include_str!("task.sh"), b"").await;
        let results = through_the_sdk(&place, flags, &task).await["results"].take();
        serde_json::from_value::<Vec<Value>>(results).expect("a list")
    };
    let (full, compact) = (run(&[]).await, run(&["--compact"]).await);
    let mut own = 0;
    for (call, result) in task.as_array().expect("calls").iter().zip(&full) {
        let result = &result["structuredContent"];
        let rendered = Compact::of(text(&call[0]), result).text;
        for piece in own_text(result) {
            assert!(rendered.contains(piece), "{piece:?} is not in {rendered}");
            own += piece.len();
        }
    }
    let texts: Vec<_> = compact.iter().map(|result| text(&result["content"][0]["text"])).collect();
    assert!(texts[3].ends_with("[exit 1]") && texts[19].ends_with("OK"), "{texts:#?}");
    assert_eq!(texts[9].matches("Traceback").count(), 1);
    assert_eq!(texts[14].matches("Collapse and truncate").count(), 1);
    for result in &compact {
        assert!(
            result["isError"] == false
                && result["content"][1].is_null()
                && result["structuredContent"].is_null()
        );
    }
    let (before, after) = (json!(full).to_string().len(), json!(compact).to_string().len());
    let shown = texts.concat().len();
    println!(
        "compact on {}: {after} of {before} bytes sent; {shown} of text for {own} own",
        target.name()
    );
    assert!(after * 100 <= before * 55 && shown * 100 <= own * 115, "{texts:#?}");
}

async fn only_a_fault_is_an_error(target: Target) {
    let mut place = Place::new(target).await;
    let calls = json!([
        ["read_file", {"path": "none"}],
        ["patch", {}],
        ["execute_code", {"code": "1 / 0"}],
        ["terminal", {"command": "false"}],
    ]);
    let seen = through_the_sdk(&place, &["--compact"], &calls).await;
    assert!((0..4).all(|call| seen["results"][call]["isError"] == false), "{seen}");
    place.entries = vec![
        ("terminal.backend".into(), json!("docker")),
        ("$DOCKER_HOST".into(), json!("unix:///none")),
    ];
    let seen = through_the_sdk(&place, &["--compact"], &calls).await;
    assert_eq!(seen["results"][3]["isError"], true);
    assert_has(&seen["results"][3]["content"][0]["text"], "[error backend_unavailable: ");
}

async fn compact(place: &Place, tool: &str, arguments: Value) -> String {
    Compact::of(tool, &*place.call(tool, arguments).await).text
}

async fn nothing_needed_is_lost(target: Target) {
    let settings =
        [("code_execution.timeout", json!(8)), ("code_execution.max_tool_calls", json!(0))];
    let place = Place::with(target, &settings).await;
    place.raw("seq 30 >n; : >empty", b"").await;
    for (tool, arguments, expected) in [
        ("terminal", json!({"command": "true"}), "[no output]"),
        ("terminal", json!({"command": "echo '\"a\"'; exit 3"}), "\"a\"\n[exit 3]"),
        (
            "terminal",
            json!({"command": "grep x n"}),
            "[exit 1. No line matched; this is not a failure]",
        ),
        (
            "terminal",
            json!({"command": "echo a", "hue": 1}),
            "a\n[Ignored arguments that terminal does not have: hue.]",
        ),
        (
            "read_file",
            json!({"path": "n", "limit": 2}),
            "1|1\n2|2\n[Lines 1-2 of 30. Use offset=3 to go on.]",
        ),
        ("read_file", json!({"path": "empty"}), "[the file is empty]"),
        (
            "search_files",
            json!({"pattern": "^2", "limit": 1, "context": 1}),
            "./n\n1-1\n2:2\n3-3\n[11 in all. Use offset=1 to go on.]",
        ),
        ("search_files", json!({"pattern": "^2", "output_mode": "count"}), "./n:11"),
        ("search_files", json!({"pattern": "zebra"}), "[0 found]"),
        (
            "execute_code",
            json!({"code": "print(1); raise SystemExit('no')"}),
            "1\n[stderr]\nno\n[exit 1]",
        ),
        ("execute_code", json!({"code": "raise SystemExit(4)"}), "[exit 4]"),
        (
            "execute_code",
            json!({"code": " "}),
            "[error invalid_argument: `code` is blank. Give a Python script.]",
        ),
        ("process", json!({"action": "list"}), "[no jobs]"),
    ] {
        assert_eq!(compact(&place, tool, arguments).await, expected);
    }
    for (tool, arguments, pieces) in [
        (
            "terminal",
            json!({"command": "seq 99999"}),
            &["characters omitted", "[full_output_path: /"][..],
        ),
        (
            "terminal",
            json!({"command": "sleep 600", "timeout": 0.2}),
            &["timed out after 0.2s", "[exit 124]"],
        ),
        ("read_file", json!({"path": "emtpy"}), &["[error not_found: ", "[similar_files: "]),
        ("write_file", json!({"path": "w", "content": "a b\n"}), &["[wrote 4 bytes to /"]),
        (
            "patch",
            json!({"path": "w", "old_string": "a  b", "new_string": "c"}),
            &["\n+c\n", "[patched /", "strategy: "],
        ),
        (
            "patch",
            json!({"path": "w", "old_string": "zz", "new_string": "c"}),
            &["[error no_match: "],
        ),
        ("execute_code", json!({"code": "print('a' * 99999)"}), &["bytes omitted", "Print less"]),
        (
            "execute_code",
            json!({"code": "import hermes_tools as t; t.terminal('true')"}),
            &["[no output]", "call_limit"],
        ),
        ("execute_code", json!({"code": "import time; time.sleep(600)"}), &["timed out after 8s"]),
    ] {
        let rendered = compact(&place, tool, arguments).await;
        for piece in pieces {
            assert_eq!(rendered.matches(piece).count(), 1, "{piece:?} in {rendered:.2000}");
        }
    }
}

async fn jobs_and_their_events_are_told(target: Target) {
    let place = Place::new(target).await;
    let mut events = place.events();
    let command = "until [ -e go ]; do sleep .1; done; echo built; exit 2";
    let job = Job::start(&place, command, json!({"notify_on_complete": true})).await;
    let (id, process) =
        (text(&job.id), |result: errand::ToolResult| Compact::of("process", &result).text);
    assert_eq!(process(job.act("poll").await), "[running; no new output]");
    assert_eq!(
        process(job.with("wait", json!({"timeout": 0.1})).await),
        "[timeout; The job still runs after 0.1 s.]"
    );
    assert!(process(job.act("list").await).starts_with(&format!("[{id} running, pid ")));
    place.raw("touch go", b"").await;
    events.next().await;
    let next = compact(&place, "terminal", json!({"command": "echo on"})).await;
    assert_eq!(next, format!("on\n[job {id} exited with code 2: {command}]\nbuilt\n"));
    assert_eq!(process(job.act("log").await), "built\n[exited with code 2; 1 lines of 1]");

    let draws = r"printf 'old\n\033[2J\033[2;3Hlow\033[1;1Htop'; read x";
    let job = Job::start(&place, draws, json!({"pty": true})).await;
    job.expect("top").await;
    assert_eq!(process(job.act("poll").await), "old\n[screen]\ntop\n  low\n[running]");
    assert!(process(job.act("kill").await).ends_with("[killed with code -15]"));
}

async fn web_tools_and_an_embedders_are_rendered(target: Target) {
    let hits = json!({"results": [{"title": "T", "url": "http://example.com/", "content": "C"}]});
    let site = Site::start(move |request, _| {
        std::future::ready(match request.uri.path() {
            "/search" => reply(200, &[], hits.to_string()),
            "/page" => reply(200, &[], "words"),
            _ => reply(404, &[], ""),
        })
    })
    .await;
    let open = [("$SEARXNG_URL", json!(site.url)), ("security.allow_private_urls", json!(true))];
    let own = Tool::new("own", "", async |_: Map<String, Value>, _| {
        Ok::<_, ToolError>(json!({"paid": false}))
    });
    let place =
        Place::built(target.config().await, &sealed(&open), |builder| builder.tool(own)).await;
    assert_eq!(
        compact(&place, "web_search", json!({"query": "a", "limit": 1})).await,
        "1. T\nhttp://example.com/\nC"
    );
    let (page, none) = (site.at("/page"), site.at("/none"));
    let pages = compact(&place, "web_extract", json!({"urls": [page, none]})).await;
    assert!(
        pages.starts_with(&format!("[{page}]\nwords\n[{none}]\n[error http_error: ")),
        "{pages}"
    );
    assert_eq!(compact(&place, "own", json!({})).await, r#"{"paid":false}"#);
}
