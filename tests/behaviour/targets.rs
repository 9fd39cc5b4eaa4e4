//! Several targets in one session.

use std::sync::Arc;

use errand::backend::random_hex;
use errand::{Config, Decision, Session, SessionBuilder};
use errand_fixtures::{Proxy, Sshd, SshdOptions, Suite, Target, scratch_dir};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::{Extra, Place, Sleeper, assert_has, capable, errand, finish, on, text};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Docker],
        one_script_drives_three_machines,
        the_loss_of_one_leaves_the_others
    );
    let all = [capable(), &[Target::Busybox]].concat();
    on!(suite, &all, a_tree_goes_there_and_back);
    on!(suite, &[Target::Confined, Target::Docker], a_sandboxed_script_stays_on_its_target);
    on!(
        suite,
        &[Target::Local],
        each_has_its_own_shell_jobs_and_settings,
        each_has_its_own_checkpoints,
        policies_and_the_log_see_the_target,
        a_wrong_name_runs_nothing,
        only_targets_change_the_schemas,
        a_copy_is_guarded_and_whole_or_nothing,
        a_bad_entry_is_refused,
        the_command_line_chooses_with_on,
    );
}

/// The entry of `targets` that leads where `place` does.
fn entry(place: &Place) -> Value {
    let own = |(name, value): &(String, Value)| {
        Some((name.strip_prefix("terminal.")?.to_owned(), value.clone()))
    };
    place.entries.iter().filter_map(own).collect()
}

/// A session on this machine, with `others` as its targets.
async fn leading(
    others: &[(&str, &Place)],
    extra: Extra<'_>,
    adjust: impl FnOnce(SessionBuilder) -> SessionBuilder,
) -> Place {
    let mut entries = Target::Local.config().await;
    for (name, place) in others {
        entries.extend(place.entries.iter().filter(|it| it.0.starts_with('$')).cloned());
        entries.push((format!("targets.{name}"), entry(place)));
    }
    Place::built(entries, extra, adjust).await
}

async fn pair(target: Target, extra: Extra<'_>) -> (Place, Place) {
    let there = Place::new(target).await;
    (leading(&[("there", &there)], extra, |it| it).await, there)
}

async fn one_script_drives_three_machines(_: Target) {
    let (boxed, remote) = (Place::new(Target::Docker).await, Place::new(Target::Ssh).await);
    let here = leading(&[("box", &boxed), ("gpu", &remote)], &[], |it| it).await;
    // Each command waits for the other, so they can only end if they run at once.
    let script = r#"
from concurrent.futures import ThreadPoolExecutor
from hermes_tools import copy_files, patch, read_file, search_files, terminal, write_file
write_file("src/main.txt", "one\n")
print(copy_files("src", "build", destination_on="box")["files"])
with ThreadPoolExecutor() as pool:
    waiting = pool.submit(terminal, "until [ -e out/main.txt ]; do sleep .05; done; cat out/*", on="gpu")
    patch("build/main.txt", "one", "two", on="box")
    terminal("echo built >build/log", on="box")
    print(copy_files("build", "out", source_on="box", destination_on="gpu")["files"])
    print(waiting.result()["output"])
print(search_files("two", on="gpu")["total_count"], search_files("two")["total_count"])
print("error" in read_file("out/log"), "error" in read_file("out/log", on="gpu"))
"#;
    assert_eq!(here.py(script).await, "1\n2\nbuilt\ntwo\n1 0\nTrue False\n");
    assert_eq!(remote.raw("cat out/main.txt", b"").await, b"two\n");
    assert!(
        boxed.holds("[ -e build/log ] && [ ! -e out ]").await && !here.holds("[ -e build ]").await
    );
}

async fn the_loss_of_one_leaves_the_others(_: Target) {
    let server = Sshd::start(SshdOptions::default()).await;
    let proxy = Proxy::start(server.port).await;
    let remote = Place::built(server.config_through(&proxy), &[], |it| it).await;
    let boxed = Place::new(Target::Docker).await;
    let before = proxy.connections();
    let here = leading(&[("box", &boxed), ("gpu", &remote)], &[], |it| it).await;
    let job = here.ok("terminal", json!({"command": "cat", "background": true, "on": "box"})).await;
    here.ok("process", json!({"action": "list"})).await;
    assert_eq!(proxy.connections(), before, "a target opens at its first use");

    let sleep = Sleeper::new();
    let running = here.call("terminal", json!({"command": sleep.to_string(), "on": "gpu"}));
    let running = tokio::spawn(running.into_future());
    sleep.started(&remote).await;
    proxy.stall();
    assert_eq!(
        here.ok("terminal", json!({"command": "pwd", "on": "box"})).await["output"],
        *boxed.dir
    );
    assert_has(
        &here.ok("process", json!({"action": "list"})).await["notice"],
        "`gpu` may be missing",
    );
    drop(proxy);
    assert_eq!(running.await.expect("a result")["error_kind"], "backend_lost");
    let copy = here
        .call("copy_files", json!({"source": ".", "destination": "x", "source_on": "gpu"}))
        .await;
    assert_eq!(copy["error_kind"], "backend_unavailable");
    assert_has(&copy["error"], "On `gpu`");
    assert_eq!(here.sh("pwd").await, here.dir);
    let listed = here.ok("process", json!({"action": "list"})).await;
    assert_eq!(
        [&listed["processes"][0]["session_id"], &listed["processes"][0]["status"]],
        [&job["session_id"], &json!("running")]
    );
}

async fn a_tree_goes_there_and_back(target: Target) {
    let (here, there) = pair(target, &[]).await;
    let long = "n".repeat(120);
    let make = format!(
        r#"mkdir -p tree/empty 'tree/a b/{long}' tree/sealed; cd tree
        head -c 3000000 /dev/urandom >big; ln big twin; echo run >'a b/{long}/$(é)'; chmod 751 'a b/{long}'/*
        ln -s ../../nowhere/{long} link; echo in >sealed/file; chmod 555 sealed; touch -t 200102030405 big; mkfifo fifo"#
    );
    here.raw(&make, b"").await;
    let sent = here
        .ok(
            "copy_files",
            json!({"source": "tree", "destination": "in/", "destination_on": "there"}),
        )
        .await;
    assert_eq!(
        [&sent["files"], &sent["destination"]],
        [&json!(5), &json!(format!("{}/in/tree", there.dir))]
    );
    assert_has(&sent["notice"], "FIFOs and devices were left out: 1");
    here.ok(
        "copy_files",
        json!({"source": "in/tree/.", "destination": "back", "source_on": "there"}),
    )
    .await;
    let describe = |dir: &str| {
        format!(
            "cd {dir}; rm -f fifo; find . ! -type d -exec ls -ln {{}} + | sort; find . -type d -exec stat -c '%a %n' {{}} + | sort; cksum big"
        )
    };
    let [old, new] =
        [here.raw(&describe("tree"), b"").await, here.raw(&describe("back"), b"").await];
    assert_eq!(String::from_utf8_lossy(&new), String::from_utf8_lossy(&old));

    let one = here
        .ok(
            "copy_files",
            json!({"source": "in/tree/big", "destination": ".", "source_on": "there"}),
        )
        .await;
    assert_eq!(one["bytes"], 3_000_000);
    assert!(here.holds("cmp big tree/big && chmod u+w tree/sealed back/sealed").await);
    here.ok("terminal", json!({"command": "chmod u+w in/tree/sealed", "on": "there"})).await;
}

async fn a_sandboxed_script_stays_on_its_target(target: Target) {
    let (here, there) = pair(target, &[]).await;
    let code = r#"
from hermes_tools import copy_files, terminal
terminal("echo mine >mine")
for result in [
    terminal("touch reached", on="default"),
    copy_files("mine", "copied", destination_on="default"),
    copy_files(".", "taken", source_on="default"),
]:
    print(result.get("error_kind"))
"#;
    let arguments = json!({"code": code, "on": "there"});
    let refused = here.ok("execute_code", arguments.clone()).await;
    assert_eq!(refused["output"], "refused\n".repeat(3));
    assert_has(&refused["notice"], "targets.there.script_targets");
    assert!(there.holds("[ \"$(ls)\" = mine ]").await && here.holds("[ -z \"$(ls)\" ]").await);

    let allowed = leading(
        &[("there", &there)],
        &[("targets.there.script_targets", json!(["default"]))],
        |it| it,
    )
    .await;
    assert_eq!(allowed.ok("execute_code", arguments).await["output"], "None\n".repeat(3));
    assert!(allowed.holds("[ -e reached ] && [ -e copied ]").await);

    let kept_in =
        leading(&[("there", &there)], &[("terminal.script_targets", json!([]))], |it| it).await;
    let code =
        "from hermes_tools import terminal; print(terminal('true', on='there')['error_kind'])";
    assert_eq!(kept_in.py(code).await, "refused\n");
}

async fn each_has_its_own_shell_jobs_and_settings(target: Target) {
    let (here, there) = pair(target, &[("targets.there.max_foreground_timeout", json!(5))]).await;
    here.ok("terminal", json!({"command": "X=1; mkdir d; cd d", "on": "there"})).await;
    assert_eq!(here.sh("echo $X $PWD").await, here.dir);
    let as_text = json!({"command": "echo $X $PWD", "on": "there"}).to_string();
    assert_eq!(here.ok("terminal", as_text.into()).await["output"], format!("1 {}/d", there.dir));
    here.ok("terminal", json!({"command": "true", "timeout": 9, "on": ""})).await;
    assert_has(
        &here.call("terminal", json!({"command": "true", "timeout": 9, "on": "there"})).await["error"],
        "5 s at most",
    );

    let job = |on: &str| {
        let lasts = on == "there";
        json!({"command": "read x; echo $x$X", "background": true, "persist_on_release": lasts, "on": on})
    };
    let (own, other) =
        (here.ok("terminal", job("default")).await, here.ok("terminal", job("there")).await);
    let ids = async |on: Value| {
        let listed = here.ok("process", json!({"action": "list", "on": on})).await;
        Value::from_iter(
            listed["processes"]
                .as_array()
                .expect("a list")
                .iter()
                .map(|it| it["session_id"].clone()),
        )
    };
    assert_eq!(ids(Value::Null).await, json!([own["session_id"], other["session_id"]]));
    assert_eq!(ids(json!("there")).await, json!([other["session_id"]]));
    here.ok("process", json!({"action": "submit", "session_id": other["session_id"], "data": "x"}))
        .await;
    let ended = here
        .ok(
            "process",
            json!({"action": "wait", "session_id": other["session_id"], "on": "default"}),
        )
        .await;
    assert_eq!(ended["output"], "x1\n");

    let view = here.on("there").expect("a target");
    assert_eq!(view.call("terminal", json!({"command": "echo $X"})).await["output"], "1");
    assert_eq!(here.targets(), ["default", "there"]);
}

async fn each_has_its_own_checkpoints(target: Target) {
    let (here, there) =
        pair(target, &[("targets.there.checkpoints", json!({"enabled": true}))]).await;
    here.py(
        "from hermes_tools import write_file as w; w('a', 'here'); w('b', 'there', on='there')",
    )
    .await;
    assert_has(
        &here.call("checkpoint", json!({"action": "undo"})).await["error"],
        "checkpoints are off",
    );
    let copied = here
        .ok("copy_files", json!({"source": "a", "destination": "c", "destination_on": "there"}))
        .await;
    assert_eq!(copied["changes"], json!({"added": ["c"]}));
    here.ok("checkpoint", json!({"action": "undo", "on": "there"})).await;
    assert_eq!(there.raw("ls", b"").await, b"b\n");
    here.on("there").expect("a target").undo().await.expect("the script's write is undone");
    assert!(!there.holds("[ -e b ]").await && here.holds("[ -e a ]").await);
}

async fn policies_and_the_log_see_the_target(target: Target) {
    let (there, seen) = (Place::new(target).await, Arc::new(Mutex::new(Vec::new())));
    let (log, noted) = (scratch_dir("targets").join(random_hex(8)), seen.clone());
    let policy = move |call: errand::CallRequest| {
        noted.lock().push(format!("{} {}", call.tool, call.target));
        let is_closed = call.target == "there" && call.tool == "copy_files";
        std::future::ready(if is_closed { Decision::Deny("no".into()) } else { Decision::Allow })
    };
    let here =
        leading(&[("there", &there)], &[("audit.path", json!(log))], |it| it.policy(policy)).await;
    let code =
        "from hermes_tools import terminal; terminal('touch a'); terminal('true', on='default')";
    here.ok("execute_code", json!({"code": code, "on": "there"})).await;
    let copy = here
        .call("copy_files", json!({"source": "a", "destination": "a", "source_on": "there"}))
        .await;
    assert_eq!(copy["error_kind"], "denied");
    assert_eq!(
        *seen.lock(),
        ["execute_code there", "terminal there", "terminal default", "copy_files there"]
    );
    let lines = std::fs::read_to_string(&log).expect("a log");
    let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).expect("JSON"));
    let starts =
        lines.filter(|it| it["event"] == "start").map(|it| json!([it["target"], it["reads"]]));
    assert_eq!(
        Value::from_iter(starts),
        json!([["there", null], ["there", null], ["default", null], ["default", ["there"]]])
    );
    let (_, timeline, _) = finish(here.errand(), &["log"], "").await;
    assert!(timeline.contains("  terminal on there touch a -> ok"), "{timeline}");
}

async fn a_wrong_name_runs_nothing(target: Target) {
    let (here, alone) = pair(target, &[]).await;
    for (place, names) in [(&here, "use one of default, there"), (&alone, "use one of default")] {
        let refused = place.call("terminal", json!({"command": "touch ran", "on": "gpu"})).await;
        assert!(text(&refused["error"]).ends_with(names), "{refused}");
    }
    for (tool, arguments) in [
        ("terminal", json!({"command": "touch ran", "on": ["there"]})),
        ("copy_files", json!({"source": ".", "destination": "ran", "on": "there"})),
        ("process", json!({"action": "poll", "session_id": "proc_0@gpu"})),
    ] {
        assert_eq!(here.call(tool, arguments).await["error_kind"], "invalid_argument");
    }
    assert!(!here.holds("[ -e ran ]").await && !alone.holds("[ -e ran ]").await);
}

async fn only_targets_change_the_schemas(target: Target) {
    let (here, alone) = pair(target, &[]).await;
    let with_choice = |session: &Session| {
        let tools = session
            .tools()
            .into_iter()
            .filter(|it| json!(it.input_schema).to_string().contains("on\":{"));
        Vec::from_iter(
            tools
                .filter(|it| json!(it.input_schema).to_string().contains("there"))
                .map(|it| it.name),
        )
    };
    let names = [
        "terminal",
        "process",
        "execute_code",
        "read_file",
        "write_file",
        "patch",
        "search_files",
        "copy_files",
    ];
    assert_eq!(with_choice(&here), names);
    assert_eq!(
        here.tools()[0].input_schema["properties"]["on"]["enum"],
        json!(["default", "there"])
    );
    assert!(here.instructions().contains("`there`: Commands run"));
    let empty = Session::new(Config::default().set("targets", json!({}))).expect("a session");
    assert_eq!(json!(empty.tools()), json!(alone.tools()));
    assert!(
        alone
            .tools()
            .iter()
            .all(|it| it.name != "copy_files" && it.input_schema["properties"].get("on").is_none())
    );
}

async fn a_copy_is_guarded_and_whole_or_nothing(target: Target) {
    let (here, there) =
        pair(target, &[("security.unwritable_paths", json!(["authorized_keys"]))]).await;
    here.raw("mkdir tree; echo x >tree/a; echo KEY=1 >tree/.env", b"").await;
    let copy = |source: &str, destination: &str| {
        here.call(
            "copy_files",
            json!({"source": source, "destination": destination, "destination_on": "there"}),
        )
    };
    assert_has(&copy("tree", "one").await["notice"], ".env may hold credentials");
    assert_eq!(copy("tree/.env", "two").await["error_kind"], "protected_path");
    assert_eq!(copy("tree/a", "authorized_keys").await["error_kind"], "protected_path");
    assert_eq!(copy("missing", "two").await["error_kind"], "not_found");
    here.raw("touch tree/authorized_keys", b"").await;
    assert_has(&copy("tree", "two").await["error"], "Nothing was copied");
    assert_eq!(there.raw("find . | sort", b"").await, b".\n./one\n./one/a\n");
}

async fn a_bad_entry_is_refused(_: Target) {
    let file = scratch_dir("targets").join(format!("{}.yaml", random_hex(8)));
    let load = |entries: &str| {
        std::fs::write(&file, format!("terminal:\n  timeout: 9\ntargets:\n{entries}"))
            .expect("a file");
        Session::new(Config::load(&file).expect("YAML"))
    };
    for (entries, wanted) in [
        ("  gpu:\n    ssh_host: a\n", ":4: targets.gpu: it needs a `backend`"),
        ("  gpu:\n  backend: ssh\n", "targets.backend: expected keys"),
        ("  default: {backend: local}\n", ":4: targets.default: that is the name of `terminal`"),
        ("  a@b: {backend: local}\n", "name it with up to 32"),
        ("  gpu:\n    backend: shh\n", ":5: targets.gpu.backend: there is no backend"),
        (
            "  gpu:\n    backend: local\n    timeout: soon\n",
            ":6: targets.gpu.timeout: expected a number",
        ),
        (
            "  gpu: {backend: local, script_targets: [cpu]}\n",
            "no target `cpu`: use one of default, gpu",
        ),
        ("  gpu: {backend: local, egress: {alow: [a.test]}}\n", "could leave the sandbox open"),
        (
            "  gpu: {backend: local, egress: {}}\n",
            "targets.gpu: egress: errand cannot take the network away",
        ),
    ] {
        let error = load(entries).err().expect(entries).to_string();
        assert!(error.contains(wanted), "{error}");
    }
    let doubtful = load("  gpu:\n    backend: local\n    timeuot: 5\n").expect("a session");
    let [warning] = doubtful.warnings() else { panic!("one warning") };
    assert!(
        warning.ends_with(
            ":6: targets.gpu.timeuot: unknown key, ignored; did you mean `targets.gpu.timeout`?"
        ),
        "{warning}"
    );
}

async fn the_command_line_chooses_with_on(target: Target) {
    let (here, there) = pair(target, &[]).await;
    let (code, stdout, _) = finish(here.errand(), &["exec", "--on", "there", "pwd"], "").await;
    assert_eq!((code, stdout.trim()), (0, &*there.dir));
    let (code, _, stderr) = finish(here.errand(), &["--on", "gpu", "exec", "pwd"], "").await;
    assert!(code == 2 && stderr.contains("default, there"), "{stderr}");
    let script = "import os, sys; print(os.getcwd(), *sys.argv[1:])";
    assert_eq!(
        finish(here.errand(), &["run", "-", "--on", "there"], script).await.1.trim(),
        there.dir
    );
    // With no targets, a script keeps the flags that it had before errand knew them.
    let (_, stdout, _) =
        finish(there.errand(), &["run", "-", "--on", "monday", "--session", "a"], script).await;
    assert_eq!(stdout.trim(), format!("{} --on monday --session a", there.dir));

    let mut entries = here.entries.clone();
    entries.push(("targets.broken".into(), json!({"backend": "local", "cwd": "/no/such/place"})));
    let (code, report, _) = finish(errand(&entries), &["doctor"], "").await;
    let parts = Vec::from_iter(
        report.split("target    ").skip(1).map(|it| (it.lines().next(), it.contains("FAIL"))),
    );
    assert_eq!(
        (code, parts),
        (1, vec![(Some("default"), false), (Some("there"), false), (Some("broken"), true)]),
        "{report}"
    );
}
