//! The audit log, and `errand log`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use errand::Decision;
use errand::backend::{ExecRequest, random_hex};
use errand_fixtures::{Suite, Target, scratch_dir};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::{Place, Sleeper, assert_has, errand, on, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    on!(suite, &[Target::Local, Target::Docker], every_call_is_logged);
    on!(
        suite,
        &[Target::Local],
        known_secrets_are_masked,
        errands_that_share_a_log_write_only_json_lines,
        a_command_is_logged_before_it_starts,
        a_call_that_cannot_be_logged_does_not_run,
        the_timeline_shows_calls_and_follows_them,
    );
    on!(suite, &[Target::Confined], a_confined_agent_cannot_touch_a_log_in_its_project);
}

pub struct Log {
    pub path: PathBuf,
}

impl Log {
    pub fn new() -> Self {
        Self { path: scratch_dir("audit").join(random_hex(8)).join("log.jsonl") }
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        let text = fs::read_to_string(&self.path).expect("a log");
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).expect("JSON"));
        lines.filter(|line| line["event"] == kind).collect()
    }

    async fn place(&self, target: Target) -> Place {
        Place::with(target, &[("audit.path", json!(self.path))]).await
    }
}

async fn every_call_is_logged(target: Target) {
    let log = Log::new();
    let extra = [("audit.path", json!(log.path)), ("checkpoints.enabled", json!(true))];
    let policy = async |call: errand::CallRequest| match &*call.tool {
        "patch" => Decision::Deny("no".into()),
        _ => Decision::Allow,
    };
    let place = Place::built(target.config().await, &extra, |it| it.policy(policy)).await;
    let code = "from hermes_tools import *\nwrite_file('a', 'x' * 1000000)\nterminal('exit 3')";
    place.call("execute_code", json!({"code": code}).to_string()).id("mine").await;
    place.call("patch", json!({"path": "a"})).await;
    place.call("nothing", "{").await;
    place.exec(ExecRequest::new(["false"])).await.expect("it starts").control.wait().await;
    place.undo().await.expect("it is undone");

    let (starts, ends) = (log.events("start"), log.events("end"));
    let tools = Vec::from_iter(
        starts.iter().map(|it| format!("{} {}", text(&it["origin"]), text(&it["tool"]))),
    );
    assert_eq!(
        tools.join(", "),
        "direct execute_code, script write_file, script terminal, direct patch, direct nothing, owner exec, owner checkpoint"
    );
    let outcomes = Vec::from_iter(ends.iter().map(|it| text(&it["outcome"])));
    assert_eq!(outcomes, ["ok", "ok", "ok", "denied", "unknown_tool", "ok", "ok"]);
    assert_eq!((text(&ends[5]["tool"]), &ends[5]["exit_code"]), ("exec", &json!(1)));
    assert_eq!((&ends[1]["script"], &ends[1]["exit_code"]), (&json!("mine"), &json!(3)));
    assert_has(&ends[0]["arguments"]["content"], "more bytes]");
    assert_eq!(
        (&ends[2]["arguments"]["code"], &ends[2]["changes"]),
        (&json!(code), &json!({"added": ["a"]}))
    );
    assert_eq!(ends[6]["changes"], json!({"deleted": ["a"]}));
    for end in &ends {
        assert_eq!(
            (&end["session"], text(&end["backend"])),
            (&starts[0]["session"], target.name())
        );
        assert!(
            end["duration_ms"].is_f64() && humantime::parse_rfc3339(text(&end["time"])).is_ok()
        );
    }
    let about = fs::metadata(&log.path).expect("a log");
    assert!(about.len() < 50_000 && about.permissions().mode() & 0o077 == 0);
}

async fn known_secrets_are_masked(target: Target) {
    let log = Log::new();
    let extra = [
        ("audit.path", json!(log.path)),
        ("$SOME_API_KEY", json!("from-dotenv")),
        ("terminal.docker_env", json!({"DB_PASSWORD": "from-config"})),
    ];
    let place = Place::with(target, &extra).await;
    place.sh("export MY_TOKEN=from-command").await;
    place
        .call(
            "read_file",
            json!({"path": "from-dotenv from-config from-command", "password": "from-argument"}),
        )
        .await;
    let all = fs::read_to_string(&log.path).expect("a log");
    assert!(!all.contains("from-") && all.contains("export MY_TOKEN=[hidden]"), "{all}");
}

async fn a_command_is_logged_before_it_starts(target: Target) {
    let (log, sleeper) = (Log::new(), Sleeper::new());
    let place = log.place(target).await;
    let mut served = Served::start(place.errand()).await;
    served.begin("terminal", json!({"command": sleeper.to_string()})).await;
    sleeper.started(&place).await;
    served.child.kill().await.expect("errand dies");
    assert_eq!(log.events("start")[0]["arguments"]["command"], sleeper.to_string());
    assert_eq!(log.events("end").len(), 0);
}

async fn a_call_that_cannot_be_logged_does_not_run(target: Target) {
    let blocked = scratch_dir("audit");
    for path in [blocked.to_string_lossy().as_ref(), "/dev/full", "/dev/null/log"] {
        let place = Place::with(target, &[("audit.path", json!(path))]).await;
        let result = place.call("terminal", json!({"command": "touch ran"})).await;
        assert_has(&result["error"], "nothing ran, since the audit log cannot be written");
        assert!(place.exec(ExecRequest::new(["touch", "ran"])).await.is_err());
        assert!(place.holds("! test -e ran").await);
    }
}

async fn a_confined_agent_cannot_touch_a_log_in_its_project(target: Target) {
    let mut entries = target.config().await;
    let project = scratch_dir(&format!("audit/{}", random_hex(8)));
    let log = Log { path: project.join("logs/log.jsonl") };
    entries
        .extend([("terminal.cwd".into(), json!(project)), ("audit.path".into(), json!(log.path))]);
    let command = json!({"command": "cat logs/*; : >logs/log.jsonl; rm -r logs; mv logs gone"});
    let output = errand(&entries).args(["call", "terminal", &command.to_string()]).output().await;
    assert!(!String::from_utf8_lossy(&output.expect("it runs").stdout).contains("session"));
    assert_eq!([log.events("start").len(), log.events("end").len()], [1, 1]);
}

async fn the_timeline_shows_calls_and_follows_them(target: Target) {
    let log = Log::new();
    let place = log.place(target).await;
    place.py("from hermes_tools import *; terminal('exit 3 # \\x1b[2J')").await;
    let write = json!({"path": log.path, "content": ""});
    let mut follower = place.errand().args(["log", "--follow"]).spawn().expect("it starts");
    let mut lines = BufReader::new(follower.stdout.take().expect("its output")).lines();
    let mut expect = async |piece: &str| {
        while let Some(line) = lines.next_line().await.expect("a line") {
            if line.contains(piece) {
                return;
            }
        }
        panic!("the timeline ended before {piece}");
    };
    expect(") -> started").await;
    expect("   terminal exit 3 # \\u{1b}[2J -> exit 3, ").await;
    expect(") -> ok, ").await;
    place.call("write_file", write).await;
    expect("log.jsonl -> protected_path").await;
    fs::rename(&log.path, log.path.with_extension("old")).expect("it is rotated");
    place.sh("echo again").await;
    expect("terminal echo again -> ok").await;
    let last =
        place.errand().args(["log", "-n1", "--json"]).output().await.expect("it runs").stdout;
    assert_eq!(serde_json::from_slice::<Value>(&last).expect("one line"), log.events("end")[0]);
}

async fn errands_that_share_a_log_write_only_json_lines(target: Target) {
    let log = Log::new();
    let place = log.place(target).await;
    let arguments = json!({"a": "x".repeat(9000)});
    let errands = [(); 4].map(async |()| {
        let mut errand = Served::start(place.errand()).await;
        for _ in 0..300 {
            errand.call("absent", arguments.clone()).await;
        }
    });
    futures::future::join_all(errands).await;
    assert_eq!(log.events("end").len(), 1200);
}
