//! The names, arguments and keys of Hermes's releases after 0.19.0.

use std::time::Duration;

use errand::{Event, Session};
use errand_fixtures::{Suite, Target, scratch_dir};
use futures::StreamExt;
use serde_json::{Value, json};

use crate::harness::{Place, assert_has, config_of, on, spine, text};
use crate::jobs::Job;

pub fn add(suite: &mut Suite) {
    suite.allowing(Duration::from_secs(60), |suite| {
        suite.test(
            "model::later_hermes::a_heartbeat_brings_new_output",
            a_heartbeat_brings_new_output,
        );
    });
    on!(suite, spine(), notify_and_process_manage_are_other_names);
    on!(suite, &[spine(), &[Target::Busybox]].concat(), files_can_be_listed_newest_first);
    on!(suite, &[Target::Local], temp_dir_holds_the_scripts);
    on!(suite, &[Target::Docker], shared_memory_has_its_size);
    suite.test("model::later_hermes::the_keys_are_known", the_keys_are_known);
}

async fn next_event(events: &mut (impl futures::Stream<Item = Event> + Unpin)) -> Value {
    loop {
        if let Event::Job(event) = events.next().await.expect("an event") {
            return event;
        }
    }
}

/// The targets share one wait, since a heartbeat takes a minute at least.
async fn a_heartbeat_brings_new_output() {
    let on = async |target: Target| {
        let place = Place::new(target).await;
        let mut events = place.events();
        let started = place
            .ok(
                "terminal",
                json!({"command": "echo one; read x", "background": true, "heartbeat": 1}),
            )
            .await;
        assert_has(&started["notice"], "`heartbeat` is 60 s");
        let beat = next_event(&mut events).await;
        assert_eq!((&beat["type"], &beat["output"]), (&json!("heartbeat"), &json!("one\n")));
        place.ok("process", json!({"action": "submit", "session_id": started["session_id"]})).await;
        assert_eq!(next_event(&mut events).await["type"], "completion");
    };
    futures::future::join_all(spine().iter().copied().filter(|it| it.missing().is_none()).map(on))
        .await;
}

async fn notify_and_process_manage_are_other_names(target: Target) {
    let place = Place::with(target, &[("approvals.deny", json!(["rm *"]))]).await;
    let mut events = place.events();
    for (notify, kind) in [
        (json!(true), "completion"),
        (json!("true"), "completion"),
        (json!(["hit"]), "watch_match"),
    ] {
        let job = Job::start(&place, "read x; echo hit", json!({"notify": notify})).await;
        let submit = |data| json!({"action": "submit", "session_id": job.id, "data": data});
        assert_eq!(place.call("process_manage", submit("rm a")).await["error_kind"], "denied");
        place.ok("process_manage", submit("")).await;
        assert_eq!(next_event(&mut events).await["type"], kind);
    }
    assert_has(
        &place.call("terminal", json!({"command": "true", "notify": {}})).await["error"],
        "`notify` must be",
    );
}

async fn files_can_be_listed_newest_first(target: Target) {
    let place = Place::new(target).await;
    let files = "mkdir d; for f in a:2001 b:2003 d/c:2002; do echo x >${f%:*}; touch -t ${f#*:}01010000 ${f%:*}; done";
    place.raw(files, b"").await;
    for (arguments, expected) in [
        (
            json!({"pattern": "*", "target": "files", "order": "modified"}),
            json!(["./b", "./d/c", "./a"]),
        ),
        (
            json!({"pattern": "*", "target": "files", "order": "discovery"}),
            json!(["./a", "./b", "./d/c"]),
        ),
        (
            json!({"pattern": "x", "output_mode": "files_only", "order": "modified", "offset": 1, "limit": 1}),
            json!(["./d/c"]),
        ),
    ] {
        let found = place.ok("search_files", arguments).await;
        assert_eq!((&found["files"], &found["total_count"]), (&expected, &json!(3)));
    }
    let lines = place.ok("search_files", json!({"pattern": "x", "order": "modified"})).await;
    assert_has(&lines["notice"], "`order` was ignored");
}

async fn temp_dir_holds_the_scripts(target: Target) {
    let dir = scratch_dir("temp-dir");
    let place = Place::with(target, &[("terminal.temp_dir", json!(dir))]).await;
    assert!(place.py("print(__file__)").await.starts_with(text(&json!(dir))));
}

async fn shared_memory_has_its_size(target: Target) {
    let settings = [
        ("terminal.docker_shm_size", json!("96m")),
        ("terminal.container_persistent", json!(false)),
    ];
    assert!(Place::with(target, &settings).await.sh("df -k /dev/shm").await.contains(" 98304 "));
}

async fn the_keys_are_known() {
    let entries = [
        ("terminal.docker_shm_size", json!("1g")),
        ("terminal.temp_dir", json!("")),
        ("terminal.degraded_mode", json!("warn")),
        ("code_execution.kernel_idle_timeout", json!(1800)),
        ("code_execution.max_session_kernels", json!(4)),
        ("toolsets", json!(["process_manage"])),
    ];
    let session = Session::new(config_of(&entries.map(|(key, it)| (key.into(), it)).into()))
        .expect("a session");
    assert_eq!((session.warnings(), &*session.tools()[0].name), (&[][..], "process"));
}
