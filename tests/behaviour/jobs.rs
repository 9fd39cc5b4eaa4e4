//! Background jobs, `process`, and their events.

use errand::{Event, ToolResult};
use errand_fixtures::{Suite, Target, eventually};
use futures::StreamExt;
use serde_json::{Value, json};

use crate::harness::{Place, Sleeper, assert_has, bare, capable, on, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    let with_python = [capable(), bare()].concat();
    on!(
        suite,
        &[&with_python[..], &[Target::Busybox]].concat(),
        a_job_has_the_sessions_state_and_reads_its_input,
        a_job_on_a_pty_has_a_screen,
        output_shows_before_a_newline,
        closing_the_session_ends_its_jobs,
    );
    on!(suite, &with_python, a_repl_can_be_driven, a_server_is_waited_for_and_killed);
    on!(
        suite,
        capable(),
        events_reach_the_stream_and_the_next_result,
        sixty_four_jobs_run_in_flat_memory
    );
    on!(
        suite,
        &[Target::Local],
        the_log_pages_and_waits_are_bounded,
        bad_calls_are_refused_at_once
    );
}

pub struct Job<'a> {
    place: &'a Place,
    pub id: Value,
}

impl<'a> Job<'a> {
    pub async fn start(place: &'a Place, command: &str, mut arguments: Value) -> Self {
        arguments["command"] = json!(command);
        arguments["background"] = json!(true);
        let result = place.ok("terminal", arguments).await;
        assert!(result["pid"].as_u64() > Some(1), "{result}");
        Self { place, id: result["session_id"].clone() }
    }

    pub async fn with(&self, action: &str, mut arguments: Value) -> ToolResult {
        arguments["action"] = json!(action);
        arguments["session_id"] = self.id.clone();
        self.place.call("process", arguments).await
    }

    pub async fn act(&self, action: &str) -> ToolResult {
        self.with(action, json!({})).await
    }

    pub async fn expect(&self, pattern: &str) {
        let result = self.with("wait", json!({"pattern": pattern, "timeout": 60})).await;
        assert_eq!(result["status"], "matched", "{pattern}: {result}");
    }
}

async fn a_job_has_the_sessions_state_and_reads_its_input(target: Target) {
    let place = Place::new(target).await;
    place.sh("mkdir sub; label=got").await;
    let job = Job::start(
        &place,
        "read x; echo $label=$x ${PWD##*/}; cat; label=no; exit 4",
        json!({"workdir": "sub"}),
    )
    .await;
    assert_eq!(
        *job.with("submit", json!({"data": "hi"})).await,
        json!({"status": "ok", "bytes_written": 3})
    );
    job.with("write", json!({"data": "rest"})).await;
    assert_eq!(job.act("close").await["status"], "ok");
    let result = job.act("wait").await;
    assert_eq!((&result["output"], &result["exit_code"]), (&json!("got=hi sub\nrest"), &json!(4)));
    assert_eq!(
        (&result["status"], &result["completion_reason"]),
        (&json!("exited"), &json!("exited"))
    );
    assert_eq!(job.with("write", json!({"data": "x"})).await["status"], "already_exited");
    assert_eq!(job.act("kill").await["status"], "already_exited");
    assert_eq!(place.sh("echo $label").await, "got");
}

async fn a_job_on_a_pty_has_a_screen(target: Target) {
    let place = Place::new(target).await;
    let command =
        r"test -t 0 && test -t 1 && printf 'old\n\033[2J\033[2;3Hlow\033[1;1Htop' && read x";
    let job = Job::start(&place, command, json!({"pty": true})).await;
    job.expect("top").await;
    assert_eq!(job.act("poll").await["screen"], "top\n  low");
    job.act("submit").await;
    assert_eq!(job.act("wait").await["exit_code"], 0);
}

async fn a_repl_can_be_driven(target: Target) {
    let place = Place::new(target).await;
    let job = Job::start(&place, "python3 -q", json!({"pty": true})).await;
    job.expect(">>> ").await;
    job.with("submit", json!({"data": "6*7"})).await;
    job.expect("42\n>>> ").await;
    // Python misses an interrupt that comes between its prompt and its read.
    eventually("Ctrl-C is seen", || async {
        job.with("write", json!({"data": "\u{3}"})).await;
        let seen =
            job.with("wait", json!({"pattern": "KeyboardInterrupt\n>>> ", "timeout": 2})).await;
        assert!(seen["status"] == "matched" || seen["status"] == "timeout", "{seen}");
        seen["status"] == "matched"
    })
    .await;
    job.act("close").await;
    let result = job.act("wait").await;
    assert_eq!(
        (&result["status"], &result["exit_code"]),
        (&json!("exited"), &json!(0)),
        "{result}"
    );
}

async fn output_shows_before_a_newline(target: Target) {
    let place = Place::new(target).await;
    let job = Job::start(&place, "printf early; read x; printf late", json!({})).await;
    job.expect("early").await;
    let poll = job.act("poll").await;
    assert_eq!((&poll["status"], &poll["new_output"]), (&json!("running"), &json!("early")));
    job.act("submit").await;
    job.act("wait").await;
    let poll = job.act("poll").await;
    assert_eq!(
        (&poll["output_preview"], &poll["new_output"]),
        (&json!("earlylate"), &json!("late"))
    );
    assert_eq!(job.act("log").await["output"], "earlylate");
}

async fn a_server_is_waited_for_and_killed(target: Target) {
    let place = Place::new(target).await;
    let server = "import socket, time\ns = socket.create_server(('127.0.0.1', 0))\nprint(s.getsockname()[1], 'READY')\ntime.sleep(600)";
    place.raw("cat >server.py", server.as_bytes()).await;
    let job = Job::start(&place, "setsid python3 server.py & wait", json!({})).await;
    job.expect("READY").await;
    job.expect("READY").await;
    let log = job.act("log").await;
    let port = text(&log["output"]).trim_end_matches(" READY");
    let connects =
        format!("python3 -c 'import socket; socket.create_connection((\"127.0.0.1\", {port}))'");
    assert!(place.holds(&connects).await);
    let result = job.act("kill").await;
    assert_eq!((&result["status"], &result["exit_code"]), (&json!("killed"), &json!(-15)));
    assert_eq!(result["termination_source"], "process.kill");
    assert!(!place.holds(&connects).await);
}

async fn closing_the_session_ends_its_jobs(target: Target) {
    let (place, observer, sleep) =
        (Place::new(target).await, Place::new(target).await, Sleeper::new());
    let job = Job::start(&place, &sleep.to_string(), json!({})).await;
    sleep.started(&observer).await;
    let foreign = observer.call("process", json!({"action": "poll", "session_id": job.id})).await;
    assert_eq!(foreign["status"], "not_found");
    place.close().await.expect("it closes");
    assert!(!sleep.runs(&observer).await);
    assert_has(&place.call("terminal", json!({"command": "true"})).await["error"], "closed");
}

async fn events_reach_the_stream_and_the_next_result(target: Target) {
    let place = Place::new(target).await;
    let mut events = place.events();
    let mut next = async || match events.next().await {
        Some(Event::Job(event)) => event,
        other => panic!("{other:?}"),
    };
    let gate = |name: &str| format!("until [ -e {name} ]; do sleep .05; done");
    let watched = Job::start(
        &place,
        &format!("{}; echo fine; echo an ERROR; read x", gate("a")),
        json!({"watch_patterns": ["ERROR"]}),
    )
    .await;
    let notifying = Job::start(
        &place,
        &format!("{}; echo bye; exit 2", gate("b")),
        json!({"notify_on_complete": true}),
    )
    .await;
    let waited = Job::start(&place, "read x", json!({"notify_on_complete": true})).await;
    place.raw("touch a", b"").await;
    let matched = next().await;
    assert_eq!(
        (&matched["type"], &matched["session_id"], &matched["output"]),
        (&json!("watch_match"), &watched.id, &json!("an ERROR"))
    );
    place.raw("touch b", b"").await;
    let ended = next().await;
    assert_eq!((&ended["type"], &ended["session_id"]), (&json!("completion"), &notifying.id));
    assert_eq!((&ended["exit_code"], &ended["output"]), (&json!(2), &json!("bye\n")));

    let code = "from hermes_tools import terminal\nprint('notifications' in terminal('true'))";
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(
        (&result["output"], &result["notifications"]),
        (&json!("False\n"), &json!([matched, ended]))
    );
    let (shown, _) = tokio::join!(waited.act("wait"), waited.act("close"));
    assert!(shown["status"] == "exited" && shown.get("notifications").is_none(), "{shown}");
    assert_eq!(place.ok("terminal", json!({"command": "true"})).await.get("notifications"), None);
}

async fn sixty_four_jobs_run_in_flat_memory(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    errand.call("terminal", json!({"command": "true"})).await;
    let before = errand.peak_mb();
    let mut ids = Vec::new();
    for number in 0..64 {
        let command = format!("yes line | head -c 1500000; echo done {number}.; read x");
        ids.push(errand.call("terminal", json!({"command": command, "background": true})).await["session_id"].take());
    }
    for (number, id) in ids.iter().enumerate() {
        let wait =
            json!({"action": "wait", "session_id": id, "pattern": format!("done {number}.")});
        assert_eq!(errand.call("process", wait).await["status"], "matched");
    }
    let listed = errand.call("process", json!({"action": "list"})).await;
    assert_eq!(
        listed["processes"]
            .as_array()
            .expect("a list")
            .iter()
            .filter(|job| job["status"] == "running")
            .count(),
        64
    );
    // They printed 96 MB.
    assert!(errand.peak_mb() < before + 48, "{before} MB, then {}", errand.peak_mb());
}

async fn the_log_pages_and_waits_are_bounded(target: Target) {
    let place = Place::with(target, &[("terminal.timeout", json!(1))]).await;
    let job = Job::start(&place, "seq 5; read x", json!({})).await;
    eventually("it prints", || async { job.act("log").await["total_lines"] == 5 }).await;
    for (offset, lines) in [(0, "4\n5"), (1, "2\n3"), (-1, "1\n2"), (9, "")] {
        assert_eq!(job.with("log", json!({"offset": offset, "limit": 2})).await["output"], lines);
    }
    let result = job.with("wait", json!({"timeout": 900})).await;
    assert_eq!(result["status"], "timeout");
    assert_has(&result["timeout_note"], "lowered to 1 s");
}

async fn bad_calls_are_refused_at_once(target: Target) {
    let place = Place::new(target).await;
    for (arguments, status, cause) in [
        (json!({"action": "wait", "session_id": "proc_0"}), "not_found", "no job `proc_0`"),
        (json!({"action": "poll"}), "error", "needs a `session_id`"),
        (json!({"action": "stop"}), "error", "`kill`"),
    ] {
        let result = place.call("process", arguments).await;
        assert_eq!(result["status"], status);
        assert_has(&result["error"], cause);
    }
}
