//! Jobs with `persist_on_release`.

use errand::backend::random_hex;
use errand_fixtures::{Config, Proxy, Sshd, SshdOptions, Suite, Target, eventually, sandbox_name};
use serde_json::{Value, json};

use crate::harness::{Place, Sleeper, assert_has, config_of, on, text};
use crate::served::Served;

const KEEPING: &[Target] = &[Target::Local, Target::Docker, Target::Ssh];

pub fn add(suite: &mut Suite) {
    let all = [KEEPING, &[Target::Kubernetes, Target::SshBare, Target::SshSystem]].concat();
    on!(suite, &all, a_later_session_finds_drives_and_reaps_it);
    on!(suite, KEEPING, a_later_session_kills_its_whole_tree, a_terminal_is_taken_over);
    on!(
        suite,
        &[Target::Ssh],
        it_survives_a_cut_and_a_sigkill,
        an_unreachable_job_is_not_called_ended
    );
    on!(
        suite,
        &[Target::Local, Target::Docker],
        its_record_is_private_bounded_and_cleaned_up,
        without_its_keeper_only_its_own_pid_is_signalled,
        output_that_the_log_could_not_take_is_counted,
        a_job_that_prints_dies_with_its_keeper_and_one_that_logs_lives,
    );
    on!(suite, &[Target::Local], its_input_can_be_opened_again_and_is_passed_whole);
    on!(suite, &[Target::Local, Target::Busybox], a_record_of_format_1_gives_its_log_and_code);
    on!(suite, &[Target::Docker], an_undo_spares_its_record);
    on!(suite, &[Target::Docker, Target::Kubernetes], a_list_makes_no_sandbox);
    let ending = [Target::Confined, Target::Singularity, Target::Docker, Target::Modal];
    on!(suite, &ending, it_is_refused_where_it_cannot_be_honoured);
}

/// Sessions see the lasting jobs of their sandbox's name, so each test has its own.
async fn own_place(mut entries: Config) -> Place {
    entries.push(("terminal.sandbox".into(), json!(sandbox_name(&random_hex(6)))));
    entries.push(("terminal.container_persistent".into(), json!(true)));
    Place::built(entries, &[], |builder| builder).await
}

async fn later(place: Place) -> Place {
    place.close().await.expect("it closes");
    Place { session: errand::Session::new(config_of(&place.entries)).expect("a session"), ..place }
}

fn lasting(command: &str) -> Value {
    json!({"command": command, "background": true, "persist_on_release": true})
}

async fn start(place: &Place, arguments: Value) -> String {
    let started = place.ok("terminal", arguments).await;
    assert_eq!(started["persist_on_release"], true);
    text(&started["session_id"]).into()
}

async fn act(place: &Place, id: &str, action: &str, mut more: Value) -> Value {
    (more["action"], more["session_id"]) = (json!(action), json!(id));
    place.call("process", more).await.into_json()
}

async fn listed(place: &Place) -> Vec<Value> {
    place.ok("process", json!({"action": "list"})).await["processes"]
        .as_array()
        .expect("a list")
        .clone()
}

/// The directory of a job's record, on the target.
async fn record(place: &Place, id: &str) -> String {
    let value =
        |key: &str| text(&place.entries.iter().rfind(|it| it.0 == key).expect("a setting").1);
    let backend = place.backend().await.expect("it opens");
    let state = match backend.capabilities().host {
        true => value("terminal.sandbox_dir").into(),
        false => format!("{}/.local/state/errand", backend.facts().home),
    };
    format!("{state}/jobs/{}/{id}", value("terminal.sandbox"))
}

async fn a_later_session_finds_drives_and_reaps_it(target: Target) {
    let place = own_place(target.config().await).await;
    place.sh("mkdir inner; cd inner; export WORD=é; greet() { echo \"$WORD $1\"; }").await;
    let command = "greet \"${PWD##*/}\"; yes | head -1; while read -r line; do greet \"$line\" >&2; done; exit 7";
    let id = start(&place, lasting(command)).await;
    let sleep = Sleeper::new();
    place.ok("terminal", json!({"command": sleep.to_string(), "background": true})).await;
    sleep.started(&place).await;

    let place = later(place).await;
    sleep.gone(&place).await;
    let [job] = &listed(&place).await[..] else { panic!("one job") };
    assert_eq!([&job["session_id"], &job["status"], &job["command"]], [&id, "running", command]);
    assert_eq!(
        (&job["persist_on_release"], text(&job["cwd"])),
        (&json!(true), &*format!("{}/inner", place.dir))
    );
    assert_eq!(act(&place, &id, "submit", json!({"data": "again"})).await["status"], "ok");
    assert_eq!(act(&place, &id, "wait", json!({"pattern": "again"})).await["status"], "matched");
    assert_eq!(act(&place, &id, "close", json!({})).await["status"], "ok");

    let place = later(place).await;
    let ended = act(&place, &id, "wait", json!({})).await;
    assert_eq!(
        [&ended["exit_code"], &ended["output"]],
        [&json!(7), &json!("é inner\ny\né again\n")],
        "{ended}"
    );
    assert_eq!(act(&place, &id, "write", json!({"data": "x"})).await["status"], "already_exited");
}

async fn a_later_session_kills_its_whole_tree(target: Target) {
    let place = own_place(target.config().await).await;
    let (orphan, deaf) = (Sleeper::new(), Sleeper::new());
    let id = start(&place, lasting(&format!("(setsid {orphan} &); trap '' TERM; {deaf}"))).await;
    let place = later(place).await;
    tokio::join!(orphan.started(&place), deaf.started(&place));
    let killed = act(&place, &id, "kill", json!({})).await;
    assert_eq!(
        [&killed["status"], &killed["termination_source"]],
        ["killed", "process.kill"],
        "{killed}"
    );
    assert!(!orphan.runs(&place).await && !deaf.runs(&place).await);
    assert_eq!(listed(&later(place).await).await[0]["completion_reason"], "killed");
}

async fn a_terminal_is_taken_over(target: Target) {
    let place = own_place(target.config().await).await;
    let mut arguments = lasting("stty size; python3 -qi");
    (arguments["pty"], arguments["notify_on_complete"]) = (json!(true), json!(true));
    let id = start(&place, arguments).await;
    act(&place, &id, "wait", json!({"pattern": ">>> "})).await;
    act(&place, &id, "submit", json!({"data": "x = 6"})).await;

    let place = later(place).await;
    act(&place, &id, "submit", json!({"data": "x * 7"})).await;
    let answer = act(&place, &id, "wait", json!({"pattern": "42", "since_input": true})).await;
    assert_eq!(answer["status"], "matched", "{answer}");
    assert!(!text(&answer["screen"]).starts_with("0 0"), "{answer}");
    let mut events = place.events();
    act(&place, &id, "close", json!({})).await;
    let Some(errand::Event::Job(end)) = futures::StreamExt::next(&mut events).await else {
        panic!("an event")
    };
    assert_eq!([&end["session_id"], &end["exit_code"]], [&json!(id), &json!(0)]);
}

async fn it_survives_a_cut_and_a_sigkill(_: Target) {
    let server = Sshd::start(SshdOptions::default()).await;
    let proxy = Proxy::start(server.port).await;
    let (observer, place) =
        (own_place(server.config()).await, own_place(server.config_through(&proxy)).await);
    let step =
        async |name: &str| drop(observer.raw(&format!("touch {}/{name}", place.dir), b"").await);
    let mut errand = Served::start(place.errand()).await;
    let command =
        "for step in a b c; do until [ -e $step ]; do sleep .05; done; echo $step; done; exit 3";
    let id = errand.call("terminal", lasting(command)).await["session_id"].take();
    let sleep = Sleeper::new();
    errand.call("terminal", json!({"command": sleep.to_string(), "background": true})).await;
    let wait = |pattern: &str| json!({"action": "wait", "session_id": id, "pattern": pattern});
    step("a").await;
    assert_eq!(errand.call("process", wait("a\n")).await["status"], "matched");

    proxy.cut();
    sleep.gone(&observer).await;
    step("b").await;
    let after = errand.call("process", wait("b\n")).await;
    assert_eq!([&after["status"], &after["output"]], ["matched", "a\nb\n"], "{after}");
    assert_has(&after["notice"], "runs on");

    errand.child.kill().await.expect("errand dies");
    step("c").await;
    let ended = Served::start(place.errand()).await.call("process", wait("")).await;
    assert_eq!(
        [&ended["exit_code"], &ended["output"]],
        [&json!(3), &json!("a\nb\nc\n")],
        "{ended}"
    );
}

async fn an_unreachable_job_is_not_called_ended(_: Target) {
    let server = Sshd::start(SshdOptions::default()).await;
    let proxy = Proxy::start(server.port).await;
    let place = own_place(server.config_through(&proxy)).await;
    let id = start(&place, lasting("echo up; sleep 600")).await;
    act(&place, &id, "wait", json!({"pattern": "up"})).await;
    drop(proxy);
    eventually("the loss shows", async || {
        let polled = act(&place, &id, "poll", json!({})).await;
        assert_eq!(polled["status"], "running");
        polled["notice"].as_str().is_some_and(|it| it.contains("as it was last seen"))
    })
    .await;
    assert_eq!(act(&place, &id, "kill", json!({})).await["error_kind"], "backend_unavailable");
    assert_eq!(listed(&place).await[0]["status"], "running");
}

async fn its_record_is_private_bounded_and_cleaned_up(target: Target) {
    let place = own_place(target.config().await).await;
    place.sh("export MY_TOKEN=hunter2hunter2").await;
    let id = start(&place, lasting("until [ -e go ]; do sleep .05; done; seq 1500000")).await;
    let (unseen, newer) =
        (start(&place, lasting("true")).await, start(&place, lasting("true")).await);
    let place = later(place).await;
    let dir = record(&place, &id).await;
    place.raw(&format!("touch go; until grep -q code {dir}/end; do sleep .05; done"), b"").await;
    let checks =
        format!("cd {dir}; stat -c %a . .. record.json; cat log.* | wc -c; ! grep -r hunter2 .");
    let facts = String::from_utf8(place.raw(&checks, b"").await).expect("text");
    let size: usize =
        facts.strip_prefix("700\n700\n600\n").expect(&facts).trim().parse().expect("a size");
    assert!((1 << 20..=17 << 17).contains(&size), "{size}");
    let newer_dir = record(&place, &newer).await;
    place
        .raw(&format!("sed -i 's/\"format\": 1/\"format\": 2/' {newer_dir}/record.json"), b"")
        .await;
    let log = act(&place, &id, "log", json!({"limit": 1})).await;
    assert_eq!([&log["output"], &log["exit_code"]], [&json!("1500000"), &json!(0)]);
    assert_has(&log["notice"], "had left the target's log");
    assert_has(&log["notice"], &format!("{newer} is left out"));

    // An end that was reported goes after half an hour, and any other after a week.
    let (place, unseen_dir) = (later(place).await, record_beside(&dir, &unseen));
    place
        .raw(&format!("touch -c -d '1 hour ago' {dir}/seen {dir}/end {unseen_dir}/end"), b"")
        .await;
    assert_eq!(
        Vec::from_iter(listed(&place).await.iter().map(|it| it["session_id"].clone())),
        [json!(unseen)]
    );
    place
        .raw(&format!("touch -d '8 days ago' {unseen_dir}/end {newer_dir}/end {newer_dir}"), b"")
        .await;
    let place = later(place).await;
    assert_eq!(listed(&place).await, [] as [Value; 0]);
    assert!(
        place
            .holds(&format!("[ ! -e {dir} ] && [ ! -e {unseen_dir} ] && [ -e {newer_dir} ]"))
            .await
    );
}

fn record_beside(dir: &str, id: &str) -> String {
    format!("{}/{id}", dir.rsplit_once('/').expect("a parent").0)
}

async fn without_its_keeper_only_its_own_pid_is_signalled(target: Target) {
    let place = own_place(target.config().await).await;
    let (first, second, bystander) = (Sleeper::new(), Sleeper::new(), Sleeper::new());
    let mut ids = Vec::new();
    for sleep in [&first, &second] {
        let id = start(&place, lasting(&format!("read go; kill -9 $PPID; exec {sleep}"))).await;
        act(&place, &id, "submit", json!({"data": ""})).await;
        ids.push(id);
        sleep.started(&place).await;
    }
    let place = later(place).await;
    let polled = act(&place, &ids[0], "poll", json!({})).await;
    assert_eq!(polled["status"], "running");
    assert_has(&polled["notice"], "keeper was killed");
    assert_eq!(act(&place, &ids[0], "kill", json!({})).await["status"], "killed");
    assert!(!first.runs(&place).await);

    // The job ends, and another process gets its number.
    let place = later(place).await;
    let record = record(&place, &ids[1]).await + "/record.json";
    let reuse = format!(
        r#"kill $(sed 's/.*"pid": \([0-9]*\).*/\1/' {record}); setsid {bystander} >/dev/null 2>&1 &
        sed -i "s/\"pid\": [0-9]*/\"pid\": $!/" {record}; echo $! >pid"#
    );
    place.raw(&reuse, b"").await;
    bystander.started(&place).await;
    let gone = act(&place, &ids[1], "kill", json!({})).await;
    assert_eq!([&gone["status"], &gone["completion_reason"]], ["already_exited", "lost"], "{gone}");
    assert!(bystander.runs(&place).await);
    place.raw("kill $(cat pid)", b"").await;
}

async fn its_input_can_be_opened_again_and_is_passed_whole(target: Target) {
    let place = own_place(target.config().await).await;
    let slow = "until [ -e go ]; do sleep .05; done; wc -c </dev/stdin";
    let id = start(&place, lasting(slow)).await;
    act(&place, &id, "write", json!({"data": "x".repeat(100_000)})).await;
    act(&place, &id, "close", json!({})).await;
    place.raw("touch go", b"").await;
    assert_eq!(text(&act(&place, &id, "wait", json!({})).await["output"]).trim(), "100000");

    let id = start(&place, lasting("exec <&-; echo deaf; sleep 600")).await;
    act(&place, &id, "wait", json!({"pattern": "deaf"})).await;
    let write = async || act(&place, &id, "write", json!({"data": "x"})).await;
    eventually("it is told", async || write().await["error_kind"] == "stdin_closed").await;
    assert_eq!(act(&place, &id, "kill", json!({})).await["status"], "killed");
}

/// These are the bytes that a keeper written in Python left.
async fn a_record_of_format_1_gives_its_log_and_code(target: Target) {
    let (place, id) = (own_place(target.config().await).await, "proc_54133d079b29");
    let about = r#"{"command": "echo h\u00e9llo; echo two >&2; exit 7", "cwd": "/srv", "pty": false, "notify_on_complete": false, "format": 1, "pid": 28397, "started": 1798788205.9797354, "identity": "6fb0ec67-5c50-47ac-9525-b4cbf381dec5 pid:[4026531836] 313768", "boot": "6fb0ec67-5c50-47ac-9525-b4cbf381dec5", "host": "build"}"#;
    let end = r#"{"code": 7, "killed": false, "seconds": 0.010121822357177734}"#;
    let dir = record(&place, id).await;
    let files = format!(
        "umask 077; mkdir -p {dir}; cd {dir}; cat >record.json; printf %-200s '{end}' >end
        echo héllo >log.0; echo two >log.7; mkfifo input"
    );
    place.raw(&files, about.as_bytes()).await;

    let place = later(place).await;
    let [job] = &listed(&place).await[..] else { panic!("one job") };
    assert_eq!(
        [&job["command"], &job["cwd"], &job["started_at"]],
        ["echo héllo; echo two >&2; exit 7", "/srv", "2027-01-01T07:23:25Z"]
    );
    let ended = act(&place, id, "wait", json!({})).await;
    assert_eq!([&ended["exit_code"], &ended["output"]], [&json!(7), &json!("héllo\ntwo\n")]);
}

async fn an_undo_spares_its_record(target: Target) {
    let mut entries = target.config().await;
    entries.push(("checkpoints".into(), json!({"enabled": true, "paths": ["~"]})));
    let place = own_place(entries).await;
    let before = place.checkpoint("").await.expect("a checkpoint");
    let id = start(&place, lasting("echo up; sleep 600")).await;
    place.sh("touch ~/made").await;
    place.restore(&before.id).await.expect("it is restored");
    assert!(!place.holds("[ -e ~/made ]").await);
    let place = later(place).await;
    let killed = act(&place, &id, "kill", json!({})).await;
    assert_eq!([&killed["status"], &killed["output"]], ["killed", "up\n"], "{killed}");
}

async fn a_list_makes_no_sandbox(target: Target) {
    let name = sandbox_name(&random_hex(6));
    let config = config_of(&target.config().await).set("terminal.sandbox", &*name);
    let session = errand::Session::new(config).expect("a session");
    assert_eq!(
        session.call("process", json!({"action": "list"})).await.into_json(),
        json!({"processes": []})
    );
    assert!(session.provider().list().await.expect("a list").iter().all(|it| it.name != name));
}

async fn it_is_refused_where_it_cannot_be_honoured(target: Target) {
    let place =
        Place::with(target, &[("terminal.container_persistent", json!(target != Target::Docker))])
            .await;
    let refused = place.call("terminal", lasting("touch ran")).await;
    assert_eq!(refused["error_kind"], "unsupported", "{refused}");
    assert_has(&refused["error"], "persist_on_release");
    assert!(!place.holds("[ -e ran ]").await && listed(&place).await.is_empty());
}

async fn output_that_the_log_could_not_take_is_counted(target: Target) {
    let place = own_place(target.config().await).await;
    // A limit on the size of the keeper's files fails its writes as a full disk does.
    let limit = "import os, resource; resource.prlimit(int(os.environ['KEEPER']), resource.RLIMIT_FSIZE, (1000, 1000))";
    let job = format!("KEEPER=$PPID python3 -c \"{limit}\"; printf %3000s x");
    let id = start(&place, lasting(&job)).await;
    let ended = act(&place, &id, "wait", json!({})).await;
    assert_eq!(ended["exit_code"], 0, "{ended}");
    assert_has(&ended["notice"], "2000 bytes of the output are missing");
}

async fn a_job_that_prints_dies_with_its_keeper_and_one_that_logs_lives(target: Target) {
    let place = own_place(target.config().await).await;
    let mut ids = Vec::new();
    for redirection in ["", ">log"] {
        let job =
            format!("read go; kill -9 $PPID; while :; do echo on; sleep .1; done {redirection}");
        ids.push(start(&place, lasting(&job)).await);
        act(&place, &ids[ids.len() - 1], "submit", json!({"data": ""})).await;
    }
    let ended = act(&place, &ids[0], "wait", json!({})).await;
    assert_has(&ended["notice"], "a job that prints does not outlive its keeper");
    eventually("it goes on", async || place.holds("[ $(wc -l <log) -gt 5 ]").await).await;
    assert_eq!(act(&place, &ids[1], "kill", json!({})).await["status"], "killed");
}
