//! The tools of MCP servers, called from scripts.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use errand::backend::random_hex;
use errand::{CancellationToken, Decision, Origin, Tool, ToolError};
use errand_fixtures::{Suite, Target, cache_dir, eventually, scratch_dir};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::config::{saved, session};
use crate::harness::{Extra, Place, capable, errand, text};

pub fn add(suite: &mut Suite) {
    let missing = (!installed("mcp-server-git").exists())
        .then(|| "the MCP servers are not installed; run scripts/test".to_owned());
    for &target in capable().iter().chain(&[Target::DockerBare]) {
        let name = format!("mcp_servers::real_servers_answer_scripts::{}", target.name());
        suite.test_if(missing.clone().or(target.missing()), &name, move || {
            real_servers_answer_scripts(target)
        });
    }
    suite.test_if(
        missing.clone().or(Target::Docker.missing()),
        "mcp_servers::one_offline_script_uses_every_kind_of_tool",
        one_offline_script_uses_every_kind_of_tool,
    );
    suite.test_if(missing, "mcp_servers::a_url_gets_its_headers", a_url_gets_its_headers);
    suite.test("mcp_servers::nothing_starts_before_its_use", nothing_starts_before_its_use);
    suite.test("mcp_servers::names_and_pages_are_handled", names_and_pages_are_handled);
    suite.test("mcp_servers::the_host_enforces_the_filters", the_host_enforces_the_filters);
    suite.test(
        "mcp_servers::calls_pass_the_policy_and_the_budget",
        calls_pass_the_policy_and_the_budget,
    );
    suite.on(capable(), "mcp_servers::a_dead_server_starts_again", a_dead_server_starts_again);
    suite.on(capable(), "mcp_servers::a_stopped_call_is_cancelled", a_stopped_call_is_cancelled);
    suite.test("mcp_servers::a_start_can_be_interrupted", a_start_can_be_interrupted);
    suite.test("mcp_servers::switches_reach_a_kept_interpreter", switches_reach_a_kept_interpreter);
    suite.test(
        "mcp_servers::the_cli_lists_and_switches_servers",
        the_cli_lists_and_switches_servers,
    );
    suite.test("mcp_servers::a_server_dies_with_errand", a_server_dies_with_errand);
    suite.test("mcp_servers::a_broken_server_says_why", a_broken_server_says_why);
    suite.test("mcp_servers::a_server_may_lack_initialize", a_server_may_lack_initialize);
}

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/behaviour/mcp_servers");

fn installed(program: &str) -> PathBuf {
    cache_dir().join("mcp-servers/bin").join(program)
}

/// A repository on the host with one commit.
fn repository() -> PathBuf {
    let dir = scratch_dir(&format!("repository-{}", random_hex(8)));
    let script = "git init -q && git -c user.name=t -c user.email=t@test -c commit.gpgsign=false commit -q --allow-empty -m 'Release 4.2'";
    assert!(
        std::process::Command::new("sh")
            .args(["-c", script])
            .current_dir(&dir)
            .status()
            .expect("sh runs")
            .success()
    );
    dir
}

fn real_servers() -> (&'static str, Value) {
    let time =
        json!({"command": installed("mcp-server-time"), "args": ["--local-timezone", "UTC"]});
    ("mcp_servers", json!({"git": {"command": installed("mcp-server-git")}, "time": time}))
}

async fn real_servers_answer_scripts(target: Target) {
    let admitted = ("code_execution.mcp_tools", json!(["git.git_log", "time.*"]));
    let place = Place::with(target, &[real_servers(), admitted]).await;
    let script = format!(
        "from hermes_tools import find_tools, git, time\n\
         print(find_tools('convert')[0].split('  #')[0], dir(git))\n\
         print('Release 4.2' in git.git_log({:?}, max_count=1)['text'])\n\
         print(time.convert_time('UTC', '12:00', target_timezone='Asia/Tokyo')['data']['target']['datetime'][11:])\n\
         print(time.get_current_time(timezone='No/Where')['error_kind'])",
        repository()
    );
    let result = place.ok("execute_code", json!({"code": script})).await;
    let wanted = "time.convert_time(source_timezone: str, time: str, target_timezone: str) ['git_log']\n\
                  True\n21:00:00+09:00\nmcp_error\n";
    assert_eq!([&result["output"], &result["tool_calls_made"]], [&json!(wanted), &json!(3)]);
    place.close().await.expect("it closes");
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Release {
    version: String,
}

async fn one_offline_script_uses_every_kind_of_tool() {
    let extra = [
        real_servers(),
        ("code_execution.mcp_tools", json!(["git.git_log"])),
        ("terminal.docker_network", json!(false)),
        ("terminal.container_persistent", json!(false)),
    ];
    let ticket =
        Tool::new("ticket", "Finds a release's ticket.", |release: Release, _| async move {
            Ok::<_, ToolError>(json!({"id": format!("REL-{}", release.version)}))
        });
    let place =
        Place::built(Target::Docker.config().await, &extra, |builder| builder.tool(ticket)).await;
    place.raw("echo 'ticket: none' > notes", b"").await;
    let script = format!(
        "import os, re\nfrom hermes_tools import git, patch, ticket\n\
         version = re.search('Release ([0-9.]+)', git.git_log({:?})['text']).group(1)\n\
         print(patch('notes', 'none', ticket(version)['id'])['success'], os.listdir('/sys/class/net'))",
        repository()
    );
    assert_eq!(place.py(&script).await, "True ['lo']\n");
    assert_eq!(place.raw("cat notes", b"").await, b"ticket: REL-4.2\n");
    place.close().await.expect("it closes");
}

async fn a_url_gets_its_headers() {
    let mut command = tokio::process::Command::new(installed("python"));
    command.arg(format!("{FILES}/over_http.py")).stdout(Stdio::piped()).kill_on_drop(true);
    let mut server = command.spawn().expect("it starts");
    let mut lines = BufReader::new(server.stdout.take().expect("its output")).lines();
    let port = lines.next_line().await.expect("a line").expect("its port");
    let url = format!("http://127.0.0.1:{port}/mcp?k=url-secret");
    let entry = json!({"web": {"url": url, "headers": {"X-Team": "blue"}}});
    let place = Place::with(
        Target::Local,
        &[
            ("mcp_servers", entry),
            ("code_execution.mcp_tools", json!("web")),
            ("$no_proxy", json!("*")),
        ],
    )
    .await;
    let script =
        "from hermes_tools import web\nr = web.header('x-team')\nprint(r.get('text') or r)";
    assert_eq!(place.py(script).await, "blue\n");
    server.kill().await.expect("it dies");
    let failure = place.py(script).await;
    assert!(
        failure.contains("'error_kind': 'mcp_") && !failure.contains("url-secret"),
        "{failure}"
    );
    place.close().await.expect("it closes");
}

/// The server in `awkward.py`, as `my-api`, which Python calls `my_api`.
struct Awkward(PathBuf);

impl Awkward {
    fn new() -> Self {
        Self(scratch_dir("awkward").join(random_hex(8)))
    }

    fn settings<'a>(&self, extra: &[(&'a str, Value)]) -> Vec<(&'a str, Value)> {
        let env = json!({"LOG": self.0, "SERVER_TOKEN": "the-server-token"});
        let entry =
            json!({"command": "python3", "args": [format!("{FILES}/awkward.py")], "env": env});
        [&[("mcp_servers.my-api", entry), ("code_execution.mcp_tools", json!(["my-api.*"]))], extra]
            .concat()
    }

    async fn place(&self, extra: Extra<'_>) -> Place {
        Place::with(Target::Local, &self.settings(extra)).await
    }

    fn lines(&self) -> Vec<String> {
        std::fs::read_to_string(&self.0).unwrap_or_default().lines().map(Into::into).collect()
    }

    fn events(&self) -> String {
        self.lines().iter().filter_map(|line| line.split(' ').next()).collect::<Vec<_>>().join(" ")
    }

    async fn has_noted(&self, events: &str) {
        eventually(events, || async { self.events() == events }).await;
    }

    fn is_running(&self) -> bool {
        let pid =
            self.lines().iter().rev().find_map(|line| line.strip_prefix("started ")?.parse().ok());
        let pid = pid.and_then(rustix::process::Pid::from_raw).expect("it has started");
        rustix::process::test_kill_process(pid).is_ok()
    }
}

fn using(code: &str) -> String {
    format!("from hermes_tools import *\n{code}")
}

fn description(place: &Place) -> String {
    place
        .tools()
        .into_iter()
        .find(|tool| tool.name == "execute_code")
        .expect("it is offered")
        .description
}

async fn nothing_starts_before_its_use() {
    let server = Awkward::new();
    let probe = "import sys\nbefore = set(sys.modules)\nimport hermes_tools as t\n\
                 print(hasattr(t, 'my_api'), set(sys.modules) - before - {'hermes_tools'})";
    for off in [
        ("code_execution.mcp_tools", json!([])),
        ("mcp_servers.my-api.enabled", json!("no")),
        ("agent.disabled_toolsets", json!(["mcp-my-api"])),
    ] {
        let place = server.place(&[off]).await;
        assert_eq!(place.py(probe).await, "False set()\n");
        assert!(!description(&place).contains("my_api"));
    }
    let place = server.place(&[]).await;
    assert_eq!(place.py(probe).await, "True set()\n");
    assert!(description(&place).contains("my_api") && !description(&place).contains("bulk_1"));
    assert_eq!(place.call("my-api.env", json!({})).await["error_kind"], "unknown_tool");
    assert_eq!(server.events(), "");

    let parallel = "from concurrent.futures import ThreadPoolExecutor as P\n\
                    print([r['data']['from'] for r in P(4).map(lambda n: my_api.bulk_0(n), 'abcd')])";
    assert_eq!(place.py(&using(parallel)).await, "['a', 'b', 'c', 'd']\n");
    let names = place.py(&using("print(*my_api.env('')['data']['names'])")).await;
    assert!(
        names.contains("SERVER_TOKEN") && names.contains("PATH") && !names.contains("CARGO"),
        "{names}"
    );
    assert_eq!(server.events(), "started bulk_0 bulk_0 bulk_0 bulk_0 env");
    place.close().await.expect("it closes");
    assert!(!server.is_running());
}

async fn names_and_pages_are_handled() {
    let place = Awkward::new().place(&[]).await;
    for (code, wanted) in [
        (
            "print(*(f('')['text'] for f in (my_api.get_item, my_api.get_item_, my_api.import_, my_api._2fa, my_api.bulk_29)))",
            "get_item get-item import 2fa bulk_29\n",
        ),
        (
            "print(my_api.bulk_1(from_='é', per_page=2, extra=[1])['data'])",
            "{'from': 'é', 'per-page': 2, 'extra': [1]}\n",
        ),
        (
            "print(my_api.bulk_1('a', per_page=None, note=None)['data'])",
            "{'from': 'a', 'note': None}\n",
        ),
        ("print(my_api.bulk_1('a')['attachments'][0]['mimeType'])", "image/png\n"),
        (
            "print(find_tools('2FA'))",
            "['my_api._2fa(from_: str, per_page: int = None, note: str | None = None)  # Does 2fa.']\n",
        ),
        ("print(find_tools('bulk')[20:])", "['# 10 more match; use a rarer word']\n"),
        (
            "print(my_api.bulk_1('flood')['error_kind'], my_api.bulk_1('')['text'])",
            "too_large bulk_1\n",
        ),
        ("help(my_api)", "my_api.bulk_29(from_: str"),
        ("help(my_api.env)", "from_: Where to start."),
        ("try: my_api.get_itme\nexcept AttributeError as e: print(e)", "did you mean get_item"),
        (
            "try: my_api.env('a', from_='b')\nexcept TypeError as e: print(e)",
            "do not fit my_api.env(",
        ),
        (
            "my_api.grow('')\nimport time\nwhile not hasattr(my_api, 'grown'): time.sleep(0.01)\nprint(my_api.grown('')['text'])",
            "grown\n",
        ),
    ] {
        let output = place.py(&using(code)).await;
        assert!(output.contains(wanted), "{code}\n{output}");
    }
    place.close().await.expect("it closes");
}

async fn the_host_enforces_the_filters() {
    let tried = "import hermes_tools as t\nnames = ['get-item', 'bulk_1', 'bulk_2', 'execute_code']\n\
                 print([n for n in names if 'text' in t._call('my-api.' + n, {})], len(dir(t.my_api)))";
    let (tools, admitted) = ("mcp_servers.my-api.tools", "code_execution.mcp_tools");
    for (setting, wanted) in [
        ((admitted, json!("*")), "['get-item', 'bulk_1', 'bulk_2'] 38\n"),
        ((admitted, json!(["my_api.get_*", "*.bulk_2"])), "['get-item', 'bulk_2'] 3\n"),
        ((tools, json!({"exclude": ["bulk_*"]})), "['get-item'] 8\n"),
        (
            (tools, json!({"include": ["bulk_1", "execute_code"], "exclude": "bulk_1"})),
            "['bulk_1'] 1\n",
        ),
    ] {
        let place = Awkward::new().place(&[setting]).await;
        assert_eq!(place.py(tried).await, wanted);
        place.close().await.expect("it closes");
    }
}

async fn calls_pass_the_policy_and_the_budget() {
    let (server, seen) = (Awkward::new(), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    let policy = move |request: errand::CallRequest| {
        if request.origin == Origin::Script {
            log.lock().expect("the log").push(json!([request.tool, request.arguments]));
        }
        let denied = request.tool == "my-api.import";
        std::future::ready(if denied { Decision::Deny("no".into()) } else { Decision::Allow })
    };
    let settings = server.settings(&[("code_execution.max_tool_calls", json!(2))]);
    let place =
        Place::built(Target::Local.config().await, &settings, |builder| builder.policy(policy))
            .await;
    let script = "calls = [my_api.import_('a'), my_api.bulk_1('b'), my_api.bulk_2('c')]\n\
                  print([call.get('error_kind') for call in calls], len(find_tools('2fa')))";
    assert_eq!(place.py(&using(script)).await, "['denied', None, 'call_limit'] 1\n");
    assert_eq!(
        *seen.lock().expect("the log"),
        [json!(["my-api.import", {"from": "a"}]), json!(["my-api.bulk_1", {"from": "b"}])]
    );
    assert_eq!(server.events(), "started bulk_1");
    place.close().await.expect("it closes");
}

async fn a_dead_server_starts_again(target: Target) {
    let server = Awkward::new();
    let place = Place::with(target, &server.settings(&[])).await;
    let script = "lost = my_api.die('')\nprint(lost['error_kind'], my_api.bulk_1('')['text'], lost['error'])";
    let result = place.ok("execute_code", json!({"code": using(script)})).await;
    let output = text(&result["output"]);
    assert!(
        output.starts_with("mcp_lost bulk_1 ") && output.contains("giving up on [hidden]"),
        "{result}"
    );
    assert!(text(&result["notice"]).contains("my-api had stopped"), "{result}");
    assert_eq!(server.events(), "started die started bulk_1");
    place.close().await.expect("it closes");
}

async fn a_stopped_call_is_cancelled(target: Target) {
    let (server, cancel) = (Awkward::new(), CancellationToken::new());
    let place = Place::with(target, &server.settings(&[])).await;
    let call =
        place.call("execute_code", json!({"code": using("my_api.hang('')")})).cancel_on(&cancel);
    let interrupt = async {
        server.has_noted("started hang").await;
        cancel.cancel();
    };
    assert_eq!(tokio::join!(call.into_future(), interrupt).0["status"], "interrupted");
    server.has_noted("started hang cancelled").await;
    assert_eq!(place.py(&using("print(my_api.bulk_1('')['text'])")).await, "bulk_1\n");
    assert_eq!(server.events(), "started hang cancelled bulk_1");
    place.close().await.expect("it closes");

    let server = Awkward::new();
    let place =
        Place::with(target, &server.settings(&[("mcp_servers.my-api.timeout", json!(0.2))])).await;
    assert_eq!(place.py(&using("print(my_api.hang('')['error_kind'])")).await, "timeout\n");
    server.has_noted("started hang cancelled").await;
    place.close().await.expect("it closes");
}

async fn a_start_can_be_interrupted() {
    let (server, cancel) = (Awkward::new(), CancellationToken::new());
    let mute = json!(["-c", "echo started $$ > \"$LOG\"; exec sleep 600"]);
    let place = server
        .place(&[("mcp_servers.my-api.command", json!("sh")), ("mcp_servers.my-api.args", mute)])
        .await;
    let call =
        place.call("execute_code", json!({"code": using("help(my_api)")})).cancel_on(&cancel);
    let interrupt = async {
        server.has_noted("started").await;
        cancel.cancel();
    };
    assert_eq!(tokio::join!(call.into_future(), interrupt).0["status"], "interrupted");
    eventually("the server is gone", || async { !server.is_running() }).await;
}

/// The host tool has the name of a builtin that the servers' code needs.
async fn switches_reach_a_kept_interpreter() {
    let server = Awkward::new();
    let settings = server.settings(&[("code_execution.persistent", json!(true))]);
    let exec =
        Tool::new("exec", "", |release: Release, _| async { Ok::<_, ToolError>(release.version) });
    let place =
        Place::built(Target::Local.config().await, &settings, |builder| builder.tool(exec)).await;
    let probe = "import hermes_tools as t\nprint(hasattr(t, 'my_api'), kept('').get('error_kind'))";
    place.py("from hermes_tools import my_api\nkept = my_api.bulk_1").await;
    place.disable_toolset("mcp-my-api").expect("a known server");
    assert_eq!(place.py(probe).await, "False tool_disabled\n");
    place.enable_toolset("my-api").expect("a known server");
    assert_eq!(place.py(probe).await, "True None\n");
    drop(place);
    eventually("the server ends with its session", || async { !server.is_running() }).await;
}

async fn the_cli_lists_and_switches_servers() {
    let path = saved(
        "code_execution:\n  mcp_tools: [Git.log, idle, file]\nmcp_servers:\n  Git: {command: x}\n  \
         idle: {command: x, enabled: no}\n  other: {command: x}\n  file: {command: x}\n",
    );
    let run = async |arguments: &str| {
        let mut command = errand(&Vec::new());
        let output = command
            .env("ERRAND_CONFIG", &path)
            .args(arguments.split(' '))
            .output()
            .await
            .expect("it runs");
        assert!(output.status.success(), "{output:?}");
        let said = String::from_utf8([output.stdout, output.stderr].concat()).expect("text");
        said.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    run("tools disable mcp-git").await;
    run("tools disable file").await;
    let listing = run("tools").await;
    let wanted = "MCP SERVER STATE REASON mcp-git off `mcp-git` is in agent.disabled_toolsets mcp-file on \
                  mcp-idle off mcp_servers.idle.enabled is false mcp-other off it is not in code_execution.mcp_tools";
    assert!(listing.ends_with(wanted), "{listing}");
    run("tools enable mcp-git").await;
    assert!(run("tools").await.contains("mcp-git on"));
    assert!(
        run("--toolsets all,no_mcp tools").await.contains("mcp-git off `no_mcp` is in toolsets")
    );
    assert!(run("tools enable mcp-other").await.contains("mcp-other is still not offered"));
}

async fn a_server_dies_with_errand() {
    let server = Awkward::new();
    // Unlike most servers, it does not end when its input closes.
    let stubborn = format!(
        "echo started $$ > \"$LOG\"; LOG=/dev/null python3 '{FILES}/awkward.py'; sleep 600"
    );
    let extra = [
        ("mcp_servers.my-api.command", json!("sh")),
        ("mcp_servers.my-api.args", json!(["-c", stubborn])),
    ];
    let arguments = json!({"code": using("my_api.hang('')")}).to_string();
    let mut errand = server
        .place(&extra)
        .await
        .errand()
        .args(["call", "execute_code", &arguments])
        .spawn()
        .expect("it starts");
    server.has_noted("started").await;
    assert!(server.is_running());
    errand.kill().await.expect("it dies");
    eventually("the server is gone", || async { !server.is_running() }).await;
}

async fn a_broken_server_says_why() {
    let servers = json!({
        "absent": {"command": "no-such-program"},
        "crash": {"command": "sh", "args": ["-c", "echo no licence >&2; exit 3"]},
        "mute": {"command": "sleep", "args": [600], "connect_timeout": 0.2},
    });
    let place = Place::with(
        Target::Local,
        &[("mcp_servers", servers), ("code_execution.mcp_tools", json!("*"))],
    )
    .await;
    for (name, cause) in
        [("absent", "no-such-program"), ("crash", "no licence"), ("mute", "connect_timeout")]
    {
        let output = place
            .py(&using(&format!("r = {name}.anything(a=1)\nprint(r['error_kind'], r['error'])")))
            .await;
        assert!(output.starts_with("mcp_unavailable") && output.contains(cause), "{output}");
    }
    place.close().await.expect("it closes");

    let yaml = "code_execution:\n  mcp_tools: [a, b, c, typo.*]\nmcp_servers:\n  a: {args: [], comand: x}\n  \
                b:\n    command: x\n    env: {T: '${ERRAND_TEST_UNSET}'}\n  c: {url: 'http://a.test', transport: sse}\n  \
                unused: {url: '${ERRAND_TEST_UNSET}'}\n";
    let session = session(yaml).expect("the other tools still work");
    let wanted = [
        ":2: code_execution.mcp_tools: `typo.*` matches nothing",
        ":4: mcp_servers.a: comand: unknown key",
        ":4: mcp_servers.a: give it a `command` or a `url`",
        ":7: mcp_servers.b.env.T: the variable ERRAND_TEST_UNSET is not set",
        ":8: mcp_servers.c: transport: expected one of",
    ];
    let warnings = session.warnings();
    assert!(
        warnings.len() == wanted.len()
            && warnings.iter().zip(wanted).all(|(found, part)| found.contains(part)),
        "{warnings:#?}"
    );
}

async fn a_server_may_lack_initialize() {
    let server = json!({"command": "python3", "args": [format!("{FILES}/newest.py")]});
    let extra =
        [("mcp_servers", json!({"new": server})), ("code_execution.mcp_tools", json!(["new.*"]))];
    let place = Place::with(Target::Local, &extra).await;
    assert_eq!(
        place.py("from hermes_tools import new\nprint(new.greet()['text'])").await,
        "hello\n"
    );
}
