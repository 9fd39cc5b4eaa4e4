//! `errand --session NAME`.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;

use errand::backend::{ExecRequest, Exit, Stdin, random_hex};
use errand::{Config, ErrorKind, NamedSession};
use errand_fixtures::{Suite, Target, cache_dir, eventually, scratch_dir};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::harness::{
    Extra, Place, Sleeper, binary, capable, config_file, finish, on, spine, text,
};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    let python = cache_dir().join("mcp-client/bin/python");
    for &target in spine() {
        let no_sdk = || (!python.exists()).then(|| "the MCP SDK: run scripts/test".into());
        let name = format!("named::a_restarted_sdk_continues_the_session::{}", target.name());
        suite.test_if(target.missing().or_else(no_sdk), &name, move || with_the_sdk(target));
    }
    on!(suite, capable(), every_command_reaches_the_one_session);
    on!(
        suite,
        &[Target::Local, Target::Docker],
        a_client_takes_its_command_with_it,
        the_library_joins_the_same_session,
        the_owner_steps_in_on_a_terminal
    );
    on!(suite, &[Target::Confined, Target::Docker], a_sandbox_cannot_use_the_socket);
    on!(
        suite,
        &[Target::Local],
        first_commands_at_once_make_one_server,
        a_server_whose_socket_is_deleted_listens_again,
        a_failure_of_stdin_is_not_its_end,
        a_killed_server_ends_its_work_and_is_replaced,
        another_config_or_build_runs_nothing,
        an_idle_session_waits_for_its_job_and_then_closes,
        news_for_a_dead_client_reaches_the_next,
        an_end_that_a_dead_client_waited_for_reaches_the_next,
        streams_flow_both_ways_in_bounded_steps,
        the_server_keeps_nothing_of_its_starter,
        a_bad_name_directory_or_config_starts_nothing,
    );
}

/// A place whose named sessions are its own, and are ended with it.
struct Named {
    place: Place,
    sockets: PathBuf,
}

impl Named {
    async fn new(target: Target, extra: Extra<'_>) -> Self {
        let sockets = scratch_dir("named").join(random_hex(6));
        let mut place = Place::with(target, extra).await;
        place.entries.push(("$ERRAND_SESSIONS_DIR".into(), json!(sockets)));
        Self { place, sockets }
    }

    fn errand(&self) -> Command {
        let mut errand = self.place.errand();
        errand.args(["--session", "work"]);
        errand
    }

    async fn ok(&self, arguments: &[&str], input: &str) -> String {
        let (code, stdout, stderr) = finish(self.errand(), arguments, input).await;
        assert_eq!(code, 0, "{arguments:?}: {stdout}{stderr}");
        stdout
    }

    async fn call(&self, tool: &str, arguments: Value) -> Value {
        serde_json::from_str(&self.ok(&["call", tool, "-"], &arguments.to_string()).await)
            .expect("JSON")
    }

    async fn sh(&self, command: &str) -> String {
        text(&self.call("terminal", json!({"command": command})).await["output"]).into()
    }

    async fn list(&self) -> Vec<Value> {
        serde_json::from_str(
            &finish(self.place.errand(), &["session", "list", "--json"], "").await.1,
        )
        .expect("JSON")
    }

    async fn close(&self) {
        assert_eq!(
            finish(self.place.errand(), &["session", "close", "work"], "").await,
            (0, "".into(), "".into())
        );
    }

    /// `program` with errand's variables, and the binary as its first argument.
    fn through(&self, program: impl AsRef<std::ffi::OsStr>, script: &str) -> Command {
        let (errand, mut command) = (self.place.errand(), Command::new(program));
        let variables = Vec::from_iter(
            errand.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))),
        );
        command
            .env("PASSED", Value::from_iter(variables.iter().map(|it| it.0.to_str())).to_string());
        command
            .envs(variables)
            .args(["-c", script, &binary()])
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        command
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        let _ = self.place.errand().args(["session", "close", "work"]).as_std_mut().output();
    }
}

async fn the_library_joins_the_same_session(target: Target) {
    let named = Named::new(target, &[("checkpoints.enabled", json!(true))]).await;
    let config = Config::load(config_file(&named.place.entries)).expect("a config");
    let variables =
        named.place.entries.iter().filter_map(|it| Some((it.0.strip_prefix('$')?, text(&it.1))));
    let config = variables.fold(config, |config, (name, value)| config.set_variable(name, value));
    let config = config.set_variable("ERRAND_BINARY", &binary());
    named.sh("export COLOUR=red").await;
    let session = NamedSession::join("work", &config).await.expect("it joins");
    let result = session.call("terminal", json!({"command": "echo $COLOUR | tee a; SIZE=9"})).await;
    assert_eq!(result["output"], "red");
    assert_eq!(session.undo().await.expect("an undo").changes.deleted, ["a"]);
    assert_eq!(session.read("a").await.expect_err("it is gone").kind(), ErrorKind::NotFound);

    let large = random_hex(32).repeat(100_000).into_bytes();
    session.write("b", &large).await.expect("a write");
    assert!(session.read("b").await.expect("a read") == large);
    let id = session.checkpoint("mine").await.expect("a checkpoint").id;
    assert_eq!(session.checkpoints().await.expect("a list")[0].id, id);
    let mut request = ExecRequest::new(["sh", "-c", "cat - b; echo $COLOUR >&2; exit 3"]);
    request.stdin = Stdin::Piped;
    let mut process = session.exec(request).await.expect("it starts");
    process.stdin.take().expect("its input").write_all(b">").await.expect("it reads");
    let output = process.output().await.expect("it ends");
    assert!(
        output.exit == Exit::Code(3) && output.stderr == b"red\n" && output.stdout[1..] == large
    );
    let sleep = session.exec(ExecRequest::new(["sleep", "600"])).await.expect("it starts");
    sleep.control.kill_tree();
    assert_eq!(sleep.control.wait().await.exit, Exit::Signal(15));

    let other = NamedSession::join("work", &config.clone().set("terminal.timeout", 7)).await;
    assert!(other.err().is_some_and(|it| it.to_string().contains("differs in terminal.timeout")));
    drop((session, sleep));
    assert_eq!(named.sh("echo $SIZE").await, "9");
    let again = NamedSession::join("work", &config).await.expect("it joins");
    again.end().await.expect("it ends");
    assert!(again.call("terminal", json!({"command": "true"})).await.is_error());
    eventually("it has gone", async || named.list().await.is_empty()).await;
}

fn signal(pid: impl TryInto<i32>, signal: Signal) {
    kill_process(pid.try_into().ok().and_then(Pid::from_raw).expect("a pid"), signal)
        .expect("it runs");
}

async fn with_the_sdk(target: Target) {
    let named = Named::new(target, &[("code_execution.persistent", json!(true))]).await;
    let life = async |calls: Value, results: usize| -> (Child, Vec<Value>) {
        let mut client = named
            .through(cache_dir().join("mcp-client/bin/python"), include_str!("mcp_restart.py"));
        let mut client = client.arg(calls.to_string()).spawn().expect("the client starts");
        let (mut lines, mut all) =
            (BufReader::new(client.stdout.take().expect("a pipe")).lines(), Vec::new());
        while all.len() < results {
            let line = lines.next_line().await.expect("a line").expect("a result");
            all.push(serde_json::from_str(&line).expect("JSON"));
        }
        (client, all)
    };
    let foreground = Sleeper::new();
    let short = "until [ -e ../go ]; do sleep .05; done; echo missed";
    let calls = json!([
        ["terminal", {"command": "mkdir inner; cd inner; WORD=kept"}],
        ["execute_code", {"code": "number = 42"}],
        ["terminal", {"command": "read line; echo got $line", "background": true}],
        ["terminal", {"command": short, "background": true, "notify_on_complete": true}],
        ["terminal", {"command": foreground.to_string()}],
    ]);
    let (mut client, first) = life(calls, 4).await;
    foreground.started(&named.place).await;
    client.kill().await.expect("the client dies");
    foreground.gone(&named.place).await;
    named.place.raw("touch go", b"").await;
    eventually("one job ends", async || named.list().await[0]["jobs"] == 1).await;

    let job = &first[2]["session_id"];
    let calls = json!([
        ["terminal", {"command": "echo $WORD ${PWD##*/}"}],
        ["execute_code", {"code": "print(number)"}],
        ["process", {"action": "submit", "session_id": job, "data": "it"}],
        ["process", {"action": "wait", "session_id": job}],
    ]);
    let (_client, second) = life(calls, 4).await;
    assert_eq!(
        [0, 1, 3].map(|index| &second[index]["output"]),
        ["kept inner", "42\n", "got it\n"],
        "{second:?}"
    );
    assert_eq!(second[0]["notifications"][0]["output"], "missed\n");
}

async fn every_command_reaches_the_one_session(target: Target) {
    let extra =
        [("checkpoints.enabled", json!(true)), ("terminal.container_persistent", json!(false))];
    let mut named = Named::new(target, &extra).await;
    if !matches!(target, Target::Local | Target::Confined | Target::Ssh) {
        // A throwaway sandbox has no directory that another session made.
        named.place.entries.push(("terminal.cwd".into(), json!("/workspace")));
    }
    named.sh("mkdir inner; cd inner; export WORD=kept").await;
    let here = scratch_dir("named-cp").join(random_hex(6));
    std::fs::create_dir(&here).expect("a directory");
    std::fs::write(
        here.join("script.py"),
        "import os; open('made', 'w').write(os.environ['WORD'])",
    )
    .expect("a file");
    for arguments in [&["run", "script.py"][..], &["cp", ":made", "."], &["cp", "made", ":again"]] {
        let mut errand = named.errand();
        errand.current_dir(&here);
        assert_eq!(finish(errand, arguments, "").await.0, 0, "{arguments:?}");
    }
    let arguments = ["exec", "sh", "-c", "cat - again; echo oops >&2; exit 3"];
    let (code, stdout, stderr) = finish(named.errand(), &arguments, "$WORD ").await;
    assert!(
        (code, &*stdout) == (3, "$WORD kept") && stderr.ends_with("oops\n"),
        "{code} {stdout} {stderr}"
    );

    named.sh("echo changed >made").await;
    assert!(named.ok(&["checkpoint", "diff"], "").await.contains("+changed"));
    assert!(named.ok(&["undo"], "").await.starts_with("Undid"));
    let server = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], '.'); \
        exec('while 1: s.accept()[0].send(b\"hello\")')";
    let job = named.call("terminal", json!({"command": format!("python3 -c {}", errand::backend::quote(server)), "background": true})).await;
    let said = named
        .call("process", json!({"action": "wait", "session_id": job["session_id"], "pattern": "."}))
        .await;
    let port = text(&said["output"]).split(' ').next().expect("a port");
    let mut forward = named.errand().args(["forward", port]).spawn().expect("errand starts");
    let address = BufReader::new(forward.stdout.take().expect("a pipe")).lines().next_line().await;
    let address = address.expect("a line").expect("an address");
    let mut greeting = String::new();
    tokio::net::TcpStream::connect(&address)
        .await
        .expect("a port")
        .read_to_string(&mut greeting)
        .await
        .expect("text");
    assert_eq!(greeting, "hello");
    let listed = named.list().await;
    assert_eq!(
        [&listed[0]["name"], &listed[0]["clients"], &listed[0]["jobs"]],
        [&json!("work"), &json!(1), &json!(1)]
    );
    signal(forward.id().expect("it runs"), Signal::INT);
    assert!(forward.wait().await.expect("it ends").success());
    eventually("the port closes", async || tokio::net::TcpStream::connect(&address).await.is_err())
        .await;

    assert_eq!(named.sh("cat made").await, "kept");
    named.close().await;
    assert!(named.list().await.is_empty());
    assert_eq!(named.sh("echo [$WORD]").await, "[]");
}

async fn a_client_takes_its_command_with_it(target: Target) {
    let named = Named::new(target, &[]).await;
    let job = Sleeper::new();
    named.call("terminal", json!({"command": job.to_string(), "background": true})).await;
    for (how, code) in [(Signal::KILL, None), (Signal::INT, Some(130))] {
        let sleep = Sleeper::new();
        let command = format!("setsid {sleep} & wait");
        let script = format!("import os; os.system('{command}')");
        let file = scratch_dir("named-cp").join(random_hex(6));
        std::fs::write(&file, script).expect("a file");
        let call = json!({"command": command}).to_string();
        for arguments in [
            &["exec", "sh", "-c", &command][..],
            &["run", &file.to_string_lossy()],
            &["call", "terminal", &call],
        ] {
            let mut client = named.errand().args(arguments).spawn().expect("errand starts");
            sleep.started(&named.place).await;
            signal(client.id().expect("it runs"), how);
            let status = client.wait().await.expect("it ends");
            assert!(status.code() == code || arguments[0] == "call", "{arguments:?}: {status}");
            sleep.gone(&named.place).await;
        }
    }
    assert!(job.runs(&named.place).await);
    named.close().await;
    assert!(!job.runs(&named.place).await);
}

async fn the_owner_steps_in_on_a_terminal(target: Target) {
    let named = Named::new(target, &[]).await;
    let output = named
        .through("python3", include_str!("tty_user.py"))
        .args(["--session", "work"])
        .output()
        .await;
    let output = output.expect("Python runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(named.list().await.len(), 1);
}

async fn a_sandbox_cannot_use_the_socket(target: Target) {
    let named = Named::new(Target::Local, &[]).await;
    named.sh("true").await;
    let dir = named.sockets.to_string_lossy();
    assert_eq!(named.sockets.metadata().expect("a directory").permissions().mode() & 0o777, 0o700);
    let code = format!(
        "import socket\ns = socket.socket(socket.AF_UNIX)\ntry:\n s.connect('{dir}/work.sock'); print(len(s.recv(1)))\n\
         except OSError as why:\n print(type(why).__name__)"
    );
    assert_eq!(named.place.py(&code).await, "1\n");
    assert_eq!(Place::new(target).await.py(&code).await, "FileNotFoundError\n");
    let mounted = [
        ("terminal.confined_writable", json!([dir])),
        ("terminal.docker_volumes", json!([format!("{dir}:{dir}")])),
        ("terminal.container_persistent", json!(false)),
    ];
    let seen = Place::with(target, &mounted).await.py(&code).await;
    // The confined backend covers sockets. A container's root is not this user, unless that is root.
    let refusals: &[&str] = match target {
        Target::Confined => &["ConnectionRefusedError\n"],
        _ => &["0\n", "PermissionError\n"],
    };
    assert!(refusals.contains(&&*seen), "{seen}");
}

async fn first_commands_at_once_make_one_server(target: Target) {
    let named = Named::new(target, &[]).await;
    let commands = Vec::from_iter((0..8).map(|number| format!("V{number}={number}")));
    futures::future::join_all(commands.iter().map(|command| named.sh(command))).await;
    assert_eq!(named.sh("echo $V0$V1$V2$V3$V4$V5$V6$V7").await, "01234567");
}

async fn a_killed_server_ends_its_work_and_is_replaced(target: Target) {
    let (named, sleep) = (Named::new(target, &[]).await, Sleeper::new());
    named.sh("WORD=old").await;
    let client = named
        .errand()
        .args(["exec", "sh", "-c", &sleep.to_string()])
        .spawn()
        .expect("errand starts");
    sleep.started(&named.place).await;
    signal(named.list().await[0]["pid"].as_u64().expect("a pid"), Signal::KILL);
    let output = client.wait_with_output().await.expect("it ends");
    assert_eq!(output.status.code(), Some(125));
    assert!(String::from_utf8_lossy(&output.stderr).contains("ended while the command ran"));
    sleep.gone(&named.place).await;
    assert!(named.sockets.join("work.sock").exists());
    assert_eq!(named.sh("echo [$WORD]").await, "[]");

    signal(named.list().await[0]["pid"].as_u64().expect("a pid"), Signal::KILL);
    let is_cleared = async || {
        named.list().await.is_empty() && named.sockets.read_dir().expect("a directory").count() == 0
    };
    eventually("a listing clears what is stale", is_cleared).await;
}

async fn another_config_or_build_runs_nothing(target: Target) {
    let named = Named::new(target, &[("terminal.timeout", json!(60))]).await;
    named.ok(&["--set", "terminal.timeout=60.0", "exec", "true"], "").await;
    named.sh("true").await;
    for (flags, wanted) in [
        (["--backend", "confined"], "differs in terminal.backend: give the same config"),
        (["--set", "approvals.deny=touch*"], "differs in approvals.deny"),
        (["--set", "terminal.backned=confined"], "could run commands on this machine"),
    ] {
        let (code, _, stderr) =
            finish(named.errand(), &[&flags[..], &["exec", "touch", "ran"]].concat(), "").await;
        assert!(code == 2 && stderr.contains(wanted), "{stderr}");
    }
    let script = r#"cp "$0" "$1"; echo >>"$1"; "$1" --session work exec touch ran 2>&1; echo $?; "$1" session close work; rm "$1""#;
    let output = named
        .through("sh", script)
        .arg(scratch_dir("named-cp").join(random_hex(6)))
        .output()
        .await
        .expect("sh runs");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("use that errand") && said.ends_with("\n2\n"), "{said}");
    assert!(named.list().await.is_empty() && !named.place.holds("[ -e ran ]").await);
}

async fn an_idle_session_waits_for_its_job_and_then_closes(target: Target) {
    let named = Named::new(target, &[("session_idle_seconds", json!(0.2))]).await;
    let command = "sleep 2; touch done; until [ -e go ]; do sleep .05; done";
    named.call("terminal", json!({"command": command, "background": true})).await;
    eventually("the job goes on", || named.place.holds("[ -e done ]")).await;
    let attached = Served::start(named.errand()).await;
    named.place.raw("touch go; sleep 2", b"").await;
    assert_eq!(named.list().await[0]["clients"], 1);
    assert!(attached.hang_up().await.success());
    eventually("it closes", async || named.sockets.read_dir().expect("a directory").count() == 0)
        .await;
}

async fn news_for_a_dead_client_reaches_the_next(target: Target) {
    let named = Named::new(target, &[]).await;
    for is_mcp in [false, true] {
        let (sleep, job) =
            (Sleeper::new(), "until [ -e go ]; do sleep .05; done; rm go; echo news");
        named
            .call(
                "terminal",
                json!({"command": job, "background": true, "notify_on_complete": true}),
            )
            .await;
        let arguments = json!({"command": format!("touch go; {sleep}")});
        let (mut served, mut plain);
        let client = if is_mcp {
            served = Served::start(named.errand()).await;
            served.begin("terminal", arguments).await;
            &mut served.child
        } else {
            let call = ["call", "terminal", &arguments.to_string()];
            plain = named.errand().args(call).spawn().expect("errand starts");
            &mut plain
        };
        sleep.started(&named.place).await;
        eventually("the job ends", async || named.list().await[0]["jobs"] == 0).await;
        client.kill().await.expect("it dies");
        let is_told = async || {
            named.call("process", json!({"action": "list"})).await["notifications"][0]["output"]
                == "news\n"
        };
        sleep.gone(&named.place).await;
        eventually("the news arrives", is_told).await;
    }
}

async fn an_end_that_a_dead_client_waited_for_reaches_the_next(target: Target) {
    let named = Named::new(target, &[]).await;
    let mut served = Served::start(named.errand()).await;
    let job = "until [ -e go ]; do sleep .05; done; echo news";
    let job = json!({"command": job, "background": true, "notify_on_complete": true});
    let id = served.call("terminal", job).await["session_id"].take();
    served.begin("process", json!({"action": "wait", "session_id": id})).await;
    served.call("terminal", json!({"command": "(sleep .5; touch go) &"})).await;
    served.hang_up().await;
    let is_told = async || {
        let listed = named.call("process", json!({"action": "list"})).await;
        listed["notifications"][0]["output"] == "news\n"
    };
    eventually("the news arrives", is_told).await;
}

async fn streams_flow_both_ways_in_bounded_steps(target: Target) {
    let named = Named::new(target, &[]).await;
    let script = r#"e() { "$0" --session work "$@"; }
        head -c 30000000 /dev/zero | e exec cat | wc -c
        exec 3>&1; { e exec yes; echo $? >&3; } | head -1 >/dev/null
        echo unread | { e call process '{"action": "list"}' >/dev/null; cat; }"#;
    let output = named.through("sh", script).output().await.expect("sh runs");
    assert_eq!(
        Vec::from_iter(String::from_utf8_lossy(&output.stdout).split_whitespace()),
        ["30000000", "141", "unread"]
    );

    // A client that does not read holds up its own program, and nothing else.
    let writer = "head -c 100000000 /dev/zero; touch finished";
    let mut stuck =
        named.errand().args(["exec", "sh", "-c", writer]).spawn().expect("errand starts");
    stuck.stdout.as_mut().expect("a pipe").read_u8().await.expect("a byte");
    assert_eq!(named.sh("sleep 1; ls").await, "");
    assert_eq!(stuck.wait_with_output().await.expect("it ends").stdout.len(), 99_999_999);
}

async fn the_server_keeps_nothing_of_its_starter(target: Target) {
    let named = Named::new(target, &[]).await;
    // `output` returns only once nobody holds the pipe.
    let script = r#""$0" --session work --set terminal.sudo_password=hunter2 exec true 7>&1"#;
    assert!(named.through("sh", script).output().await.expect("sh runs").status.success());
    let pid = named.list().await[0]["pid"].to_string();
    let shown = Command::new("ps")
        .args(["-o", "args=", "-p", &pid])
        .output()
        .await
        .expect("ps runs")
        .stdout;
    assert!(
        String::from_utf8_lossy(&shown).trim().ends_with(" work")
            && !String::from_utf8_lossy(&shown).contains("hunter2")
    );
}

async fn a_bad_name_directory_or_config_starts_nothing(target: Target) {
    let named = Named::new(target, &[]).await;
    for (arguments, wanted) in [
        (&["--session", "../a", "exec", "true"][..], "name a session with up to 40"),
        (&["--session", "a", "--backend", "shh", "exec", "true"], "there is no backend"),
        (&["--session", "a", "doctor"], "--session goes with"),
    ] {
        let (code, _, stderr) = finish(named.place.errand(), arguments, "").await;
        assert!(code == 2 && stderr.contains(wanted), "{stderr}");
    }
    let (code, _, stderr) = finish(named.place.errand(), &["session", "close", "a"], "").await;
    assert!(
        code == 1 && stderr.contains("there is no session a") && named.list().await.is_empty(),
        "{stderr}"
    );
    std::fs::set_permissions(&named.sockets, PermissionsExt::from_mode(0o755)).expect("a mode");
    let (code, _, stderr) = finish(named.errand(), &["exec", "true"], "").await;
    assert!(code == 2 && stderr.contains("mode 700"), "{stderr}");
}

async fn a_server_whose_socket_is_deleted_listens_again(target: Target) {
    let named = Named::new(target, &[]).await;
    named.sh("A=kept").await;
    let socket = named.sockets.join("work.sock");
    for doomed in [&socket, &named.sockets] {
        named.place.raw(&format!("rm -r {}", doomed.display()), b"").await;
        eventually("it listens", async || socket.exists()).await;
        assert_eq!(named.list().await.len(), 1);
        assert_eq!(named.sh("echo $A").await, "kept");
    }
    named.close().await;
}

async fn a_failure_of_stdin_is_not_its_end(target: Target) {
    let named = Named::new(target, &[]).await;
    for errand in [|it: &Named| it.place.errand(), Named::errand] {
        let copying = |input: Stdio| {
            let mut errand = errand(&named);
            errand.args(["exec", "--", "sh", "-c", "echo up; cat && touch whole"]).stdin(input);
            errand.spawn().expect("errand starts")
        };
        let directory = std::fs::File::open("/").expect("it opens");
        let failed = copying(directory.into()).wait_with_output().await.expect("errand ends");
        assert_eq!(failed.status.code(), Some(125), "{failed:?}");
        assert!(
            String::from_utf8_lossy(&failed.stderr).contains("cannot read stdin: Is a directory")
        );
        assert!(named.place.holds("[ ! -e whole ]").await);

        // Input that has yet to come is no failure, also where a read does not wait for it.
        let (theirs, mut ours) = std::io::pipe().expect("a pipe");
        rustix::io::ioctl_fionbio(&theirs, true).expect("it is set");
        let mut errand = copying(theirs.into());
        let mut lines = BufReader::new(errand.stdout.take().expect("its stdout")).lines();
        for (heard, said) in [("up", "one\n"), ("one", "two\n"), ("two", "")] {
            assert_eq!(lines.next_line().await.expect("a line").as_deref(), Some(heard));
            std::io::Write::write_all(&mut ours, said.as_bytes()).expect("errand reads");
        }
        drop(ours);
        assert!(errand.wait().await.expect("errand ends").success());
        named.place.raw("rm whole", b"").await;
    }
}
