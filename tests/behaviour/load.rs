//! Many sessions, many calls at once, and many calls in a row.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use errand_fixtures::{Suite, Target, eventually};
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::harness::{EVERY_DRIVER, Place, capable, dial, on, text};
use crate::served::Served;

const GAUGE: &str = include_str!("load/gauge.py");

const PARALLEL: usize = 64;

/// How many calls a `lap` makes, those of its script included.
const LAP: u64 = 100;

fn calls() -> u64 {
    dial("ERRAND_TEST_CALLS", 1000)
}

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        EVERY_DRIVER,
        sessions_in_one_process_keep_apart,
        parallel_calls_get_their_own_replies
    );
    suite.allowing(Duration::from_millis(50 * calls()), |suite| {
        on!(suite, capable(), nothing_grows_with_the_calls);
    });
}

async fn sessions_in_one_process_keep_apart(target: Target) {
    // Each remote session starts a guest of its own.
    let count = dial("ERRAND_TEST_SESSIONS", if target == Target::Local { 100 } else { 12 });
    let opening = stream::iter(0..count).map(|n| async move {
        let place = Place::new(target).await;
        place.sh(&format!("export MINE={n}")).await;
        place.ok("write_file", json!({"path": "f", "content": format!("file {n}\n")})).await;
        let command = "read word; echo $word $MINE";
        let job = place.ok("terminal", json!({"command": command, "background": true})).await;
        (n, place, job["session_id"].clone())
    });
    let sessions: Vec<_> = opening.buffered(8).collect().await;
    join_all(sessions.iter().map(|(n, place, job)| async move {
        assert_eq!(place.sh("echo $MINE; cat f").await, format!("{n}\nfile {n}"));
        let code = "from hermes_tools import read_file\nprint(read_file('f')['content'])";
        assert_eq!(place.py(code).await, format!("1|file {n}\n"));
        let listed = place.ok("process", json!({"action": "list"})).await;
        assert_eq!(listed["processes"].as_array().map(Vec::len), Some(1), "{listed}");
        place.ok("process", json!({"action": "submit", "session_id": job, "data": "job"})).await;
        let ended = place.ok("process", json!({"action": "wait", "session_id": job})).await;
        assert_eq!(text(&ended["output"]).trim(), format!("job {n}"));
    }))
    .await;
    let mut scratch_dirs = Vec::new();
    for (_, place, _) in &sessions {
        scratch_dirs.push(place.backend().await.expect("a backend").facts().scratch_dir.clone());
    }
    for closed in join_all(sessions.iter().map(|(_, place, _)| place.close())).await {
        closed.expect("it closes");
    }
    let any_is_left = format!("ls -d {} 2>/dev/null | grep .", scratch_dirs.join(" "));
    assert!(!Place::new(target).await.holds(&any_is_left).await);
}

async fn parallel_calls_get_their_own_replies(target: Target) {
    let place = &Place::with(target, &[("code_execution.max_tool_calls", json!(PARALLEL))]).await;
    place.raw("mkfifo gate", b"").await;
    // No command ends before all have started.
    let held = "exec 3<>gate; echo >>waiting; read -n 1 -u 3; echo";
    let release = async || {
        let all_wait = format!("[ $(wc -l <waiting) = {PARALLEL} ]");
        eventually("all the commands run at once", || place.holds(&all_wait)).await;
        join_all((0..PARALLEL).map(|n| async move {
            let (path, content) = (format!("f{n}"), format!("file {n}\n").repeat(10 + n * 20));
            place.ok("write_file", json!({"path": path, "content": content})).await;
            let read = json!({"path": path, "raw": true, "limit": 2000});
            assert_eq!(place.ok("read_file", read).await["content"], content);
        }))
        .await;
        place.raw("rm waiting; cat >gate", &[b'!'; PARALLEL]).await;
    };
    let wanted: Vec<_> = (0..PARALLEL).map(|n| n.to_string()).collect();

    let commands = (0..PARALLEL).map(|n| async move { place.sh(&format!("{held} {n}")).await });
    assert_eq!(tokio::join!(join_all(commands), release()).0, wanted);

    let code = format!(
        "from concurrent.futures import ThreadPoolExecutor\nfrom hermes_tools import terminal\n\
         call = lambda n: terminal(f'{held} {{n}}')['output']\n\
         print(*ThreadPoolExecutor({PARALLEL}).map(call, range({PARALLEL})))"
    );
    assert_eq!(tokio::join!(place.py(&code), release()).0, wanted.join(" ") + "\n");
}

type Gauges = BTreeMap<String, u64>;

async fn nothing_grows_with_the_calls(target: Target) {
    let place = Place::with(target, &[("tool_output.max_bytes", json!(2000))]).await;
    let errand = &mut Served::start(place.errand()).await;
    // The lists of finished jobs and of spilled outputs are bounded, and start out empty.
    for n in 0..70 {
        run_a_job(errand, n).await;
        spill(errand).await;
    }
    for n in 0..3 {
        lap(errand, n).await;
    }
    let before = gauges(errand, target).await;
    let began = Instant::now();
    for n in 0..calls().div_ceil(LAP) {
        lap(errand, n).await;
    }
    let took = began.elapsed();
    // Helpers and threads that have just finished take a moment to go.
    let mut after = gauges(errand, target).await;
    while grown(&before, &after).is_some() && began.elapsed() < took + Duration::from_secs(30) {
        tokio::time::sleep(Duration::from_millis(500)).await;
        after = gauges(errand, target).await;
    }
    let changes = before.iter().map(|(name, was)| format!("{name} {was} -> {}", after[name]));
    let changes = changes.collect::<Vec<_>>().join(", ");
    println!("{}: {} calls in {took:.0?}: {changes}", target.name(), calls());
    assert_eq!(grown(&before, &after), None, "{changes}");
}

/// The name of a gauge that has risen by more than an allocator or a pool of spares explains.
fn grown<'a>(before: &Gauges, after: &'a Gauges) -> Option<&'a String> {
    let most = |name: &str| match name.split_once(' ').expect("two words").1 {
        "zombies" => 0,
        "memory_kb" | "helper_memory_kb" => before[name] + 3072,
        "descriptors" | "threads" | "helpers" => before[name] + 4,
        _ => before[name],
    };
    after.iter().find(|(name, value)| **value > most(name)).map(|(name, _)| name)
}

async fn gauges(errand: &mut Served, target: Target) -> Gauges {
    let named = |owner: &str, json: &[u8]| -> Gauges {
        let gauges: Gauges = serde_json::from_slice(json).expect("the gauges");
        gauges.into_iter().map(|(name, value)| (format!("{owner} {name}"), value)).collect()
    };
    let result = succeed(errand, "execute_code", json!({"code": GAUGE})).await;
    let inside = text(&result["output"]).as_bytes();
    if target == Target::Local {
        return named("errand", inside);
    }
    let pid = errand.child.id().expect("it runs").to_string();
    let host = tokio::process::Command::new("python3").args(["-c", GAUGE, &pid]).output().await;
    let mut gauges = named("errand", &host.expect("python3 runs").stdout);
    gauges.extend(named("guest", inside));
    gauges
}

async fn succeed(errand: &mut Served, tool: &str, arguments: Value) -> Value {
    let result = errand.call(tool, arguments).await;
    assert!(result.is_object() && result["error"].is_null(), "{tool} failed: {result}");
    result
}

/// Two calls.
async fn run_a_job(errand: &mut Served, n: u64) {
    let command = format!("echo job {n}");
    let start = json!({"command": command, "background": true, "pty": n.is_multiple_of(2)});
    let job = succeed(errand, "terminal", start).await;
    let wait = json!({"action": "wait", "session_id": job["session_id"]});
    assert_eq!(text(&succeed(errand, "process", wait).await["output"]).trim(), format!("job {n}"));
}

async fn spill(errand: &mut Served) {
    let result = succeed(errand, "terminal", json!({"command": "printf '%03000d' 0"})).await;
    assert!(result["full_output_path"].is_string(), "{result}");
}

/// Every tool of the target, on paths that succeed and on paths that fail.
async fn lap(errand: &mut Served, lap: u64) {
    for n in lap * 10..lap * 10 + 10 {
        let (old, new) = (format!("old{n}"), format!("new{n}"));
        succeed(errand, "write_file", json!({"path": "f", "content": format!("{old}\n")})).await;
        succeed(errand, "patch", json!({"path": "f", "old_string": old, "new_string": new})).await;
        let read = succeed(errand, "read_file", json!({"path": "f"})).await;
        assert_eq!(read["content"], format!("1|{new}"));
        let ran = succeed(errand, "terminal", json!({"command": format!("N={n}; echo $N")})).await;
        assert_eq!(ran["output"], n.to_string());
        let missing = errand.call("read_file", json!({"path": format!("no/{n}")})).await;
        assert_eq!(missing["error_kind"], "not_found");
    }
    run_a_job(errand, lap).await;
    spill(errand).await;
    let job = succeed(errand, "terminal", json!({"command": "read x", "background": true})).await;
    succeed(errand, "process", json!({"action": "kill", "session_id": job["session_id"]})).await;
    let refused = errand.call("terminal", json!({"command": "true", "workdir": "no"})).await;
    assert_eq!(refused["error_kind"], "not_found");
    assert_eq!(succeed(errand, "search_files", json!({"pattern": "new"})).await["total_count"], 1);
    let code = "from hermes_tools import read_file\n\
                print(*{read_file('f')['content'] for _ in range(42)})";
    let result = succeed(errand, "execute_code", json!({"code": code})).await;
    assert_eq!(result["output"], format!("1|new{}\n", lap * 10 + 9));
}
