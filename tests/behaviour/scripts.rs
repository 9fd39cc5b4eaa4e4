//! `execute_code`.

use errand::CancellationToken;
use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::cloud;
use crate::harness::{Place, Sleeper, assert_has, bare, capable, on, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    let driven = [capable(), &cloud::targets()].concat();
    on!(
        suite,
        &[&driven, bare()].concat(),
        a_search_and_patches_rename_every_call,
        a_large_write_is_one_call,
        a_timeout_keeps_the_output_and_ends_the_call_in_flight,
    );
    let full = if errand_fixtures::is_whole_matrix() { driven } else { capable().to_vec() };
    on!(
        suite,
        &[&full, bare()].concat(),
        calls_from_threads_and_asyncio_run_in_parallel,
        forked_processes_each_get_their_own_answers,
        a_repeated_read_gives_the_content_and_none_reaches_the_model,
        calls_past_the_budget_return_an_error,
        the_host_refuses_what_is_sent_past_the_stubs,
        an_interrupt_keeps_the_output,
        what_a_finished_script_left_running_is_ended,
        blank_code_long_stderr_and_the_helpers,
        an_exit_with_124_is_no_timeout,
        a_traceback_has_the_scripts_own_lines_only,
        only_project_mode_sees_the_working_directory,
        only_project_mode_follows_the_active_environment,
        secret_names_reach_a_script_only_if_admitted,
    );
    on!(suite, &full, huge_output_is_cut_in_flat_memory);
    on!(
        suite,
        &[capable(), &[Target::DockerBare]].concat(),
        the_temp_dir_follows_the_targets_tmpdir
    );
    on!(suite, &[Target::Busybox], a_missing_python_is_named_and_the_rest_works);
    on!(
        suite,
        cloud::STAND_INS,
        the_temp_dir_follows_the_targets_tmpdir,
        a_missing_python_is_named_and_the_rest_works
    );
    on!(
        suite,
        &[Target::Local],
        every_stub_agrees_with_its_schema,
        every_example_in_the_description_runs
    );
}

/// At a real cloud service the binary gets a sandbox of its own, which lacks the place's directory.
fn errand_in_tmp(place: &Place) -> tokio::process::Command {
    let mut command = place.errand();
    // A confined session would take all of /tmp for its project.
    if !place.entries.contains(&("terminal.backend".into(), json!("confined"))) {
        command.args(["--set", "terminal.cwd=/tmp"]);
    }
    command
}

async fn a_search_and_patches_rename_every_call(target: Target) {
    let place = Place::new(target).await;
    let make = "mkdir src; for n in 1 2 3 4 5 6 7 8 9 10 11 12; do printf 'x = old_api_call(%s)\\r\\n' $n >src/f$n.py; done";
    place.raw(&format!("{make}; printf '    old_api_call,' >>src/f7.py"), b"").await;
    let before = place.raw("cat src/*", b"").await;
    let code = r#"
from hermes_tools import search_files, patch
for m in search_files("old_api_call", path="src/", file_glob="*.py")["matches"]:
    patch(path=m["path"], old_string="old_api_call(", new_string="new_api_call(", replace_all=True)
"#;
    place.py(code).await;
    let wanted = String::from_utf8_lossy(&before).replace("old_api_call(", "new_api_call(");
    assert_eq!(String::from_utf8_lossy(&place.raw("cat src/*", b"").await), wanted);
    assert_eq!(wanted.matches("new_api_call").count(), 12);
}

async fn calls_from_threads_and_asyncio_run_in_parallel(target: Target) {
    // No command ends before all have started. A bare SSH target has ten channels in all.
    let count = if target == Target::SshBare { 4 } else { 8 };
    let code = format!(
        r#"
import asyncio
from concurrent.futures import ThreadPoolExecutor
from hermes_tools import terminal
def meet(n, at="a"):
    wait = f"until [ $(ls {{at}}? | wc -l) = {count} ]; do sleep .1; done"
    return terminal(f"touch {{at}}{{n}}; {{wait}}; echo {{n}}")["output"]
async def main():
    return await asyncio.gather(*(asyncio.to_thread(meet, n, "b") for n in range({count})))
print(*ThreadPoolExecutor(8).map(meet, range({count})))
loop = asyncio.new_event_loop()
loop.set_default_executor(ThreadPoolExecutor(8))
print(*loop.run_until_complete(main()))
"#
    );
    let line = (0..count).map(|n| n.to_string()).collect::<Vec<_>>().join(" ");
    assert_eq!(Place::new(target).await.py(&code).await, format!("{line}\n{line}\n"));
}

async fn forked_processes_each_get_their_own_answers(target: Target) {
    let code = r#"
import multiprocessing
from hermes_tools import terminal
def square(n):
    return int(terminal(f"echo $(({n} * {n}))")["output"])
print(square(20))
with multiprocessing.get_context("fork").Pool(4) as pool:
    print(pool.map(square, range(12)) == [n * n for n in range(12)])
"#;
    assert_eq!(Place::new(target).await.py(code).await, "400\nTrue\n");
}

async fn a_repeated_read_gives_the_content_and_none_reaches_the_model(target: Target) {
    let place = Place::new(target).await;
    place.raw("echo private-words >a", b"").await;
    let code = "from hermes_tools import read_file\nprint([len(read_file('a')['content']) for _ in range(3)])";
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(
        (&result["output"], &result["tool_calls_made"]),
        (&json!("[15, 15, 15]\n"), &json!(3))
    );
    assert!(!result.to_string().contains("private"));
    let one = place.ok("read_file", json!({"path": "a"})).await.to_string().len();
    assert_eq!(result["tool_bytes_saved"], 3 * one - "[15, 15, 15]\n".len());
}

async fn a_large_write_is_one_call(target: Target) {
    let code = "from hermes_tools import write_file\nwrite_file('a', 'z' * 300000)\nprint(len(open('a').read()))";
    let result = Place::new(target).await.ok("execute_code", json!({"code": code})).await;
    assert_eq!((&result["output"], &result["tool_calls_made"]), (&json!("300000\n"), &json!(1)));
}

async fn calls_past_the_budget_return_an_error(target: Target) {
    // Each call of a bare target costs an exec.
    let limit = if target.is_bare() { 5 } else { 50 };
    let extra = [("code_execution.max_tool_calls", json!(limit))];
    let place = Place::with(target, if limit == 50 { &[] } else { &extra }).await;
    let code = format!(
        "from hermes_tools import terminal\nall = [terminal('echo >>log') for _ in range({limit} + 5)]\n\
         print(sum('limit of {limit}' in (one['error'] or '') for one in all), len(open('log').read()))"
    );
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(
        (&result["output"], &result["tool_calls_made"]),
        (&json!(format!("5 {limit}\n")), &json!(limit))
    );
}

async fn the_host_refuses_what_is_sent_past_the_stubs(target: Target) {
    let code = r#"
import hermes_tools as h
print(h._call("execute_code", {"code": "open('ran', 'w')"})["error_kind"])
print(h._call("process", {"action": "list"})["error_kind"])
for name, value in [("background", "true"), ("pty", 1), ("notify_on_complete", True), ("watch_patterns", ["x"])]:
    print(h._call("terminal", {"command": "touch ran", name: value})["error_kind"])
try:
    h.terminal("touch ran", background=True)
except TypeError:
    print("TypeError")
print(b"invalid_argument" in h._mailbox.call(b"\xff{"))
h._token = "guess"
print(h.terminal("touch ran")["error_kind"])
"#;
    let place = Place::new(target).await;
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(result["output"], "refused\n".repeat(6) + "TypeError\nTrue\nrefused\n");
    assert_eq!(result["tool_calls_made"], 0);
    assert!(!place.holds("[ -e ran ]").await);
}

async fn a_timeout_keeps_the_output_and_ends_the_call_in_flight(target: Target) {
    let place = Place::with(target, &[("code_execution.timeout", json!(6))]).await;
    let sleep = Sleeper::new();
    let code = format!(
        "from hermes_tools import terminal\nprint('step 1')\nterminal('{sleep}; touch late')\nopen('late', 'w')"
    );
    let result = place.call("execute_code", json!({"code": code})).await;
    assert_eq!(
        (&result["status"], &result["exit_code"]),
        (&json!("timeout"), &json!(-15)),
        "{result}"
    );
    assert!(text(&result["output"]).starts_with("step 1\n"));
    assert_has(&result["output"], text(&result["error"]));
    assert!(!sleep.runs(&place).await && !place.holds("[ -e late ]").await);
}

async fn an_interrupt_keeps_the_output(target: Target) {
    let place = Place::new(target).await;
    let (sleep, token) = (Sleeper::new(), CancellationToken::new());
    let code = format!("import os\nprint('step 1')\nos.system('setsid {sleep}')");
    let call = place.call("execute_code", json!({"code": code})).cancel_on(&token).into_future();
    let (result, ()) = tokio::join!(call, async {
        sleep.started(&place).await;
        token.cancel();
    });
    assert_eq!(result["status"], "interrupted");
    assert!(text(&result["output"]).starts_with("step 1\n[") && !result.is_error(), "{result}");
    assert!(!sleep.runs(&place).await);
}

async fn what_a_finished_script_left_running_is_ended(target: Target) {
    let place = Place::new(target).await;
    let sleep = Sleeper::new();
    let code = format!(
        "import subprocess\nsubprocess.Popen('{sleep}'.split(), start_new_session=True)\nprint('up')"
    );
    assert_eq!(place.py(&code).await, "up\n");
    assert!(!sleep.runs(&place).await);
}

async fn blank_code_long_stderr_and_the_helpers(target: Target) {
    let place = Place::new(target).await;
    assert_eq!(
        place.call("execute_code", json!({"code": " \n"})).await["error_kind"],
        "invalid_argument"
    );

    let code = "import sys\nsys.stderr.write('e' * 1000000)\nraise ValueError('the end')";
    let result = place.call("execute_code", json!({"code": code})).await;
    let error = text(&result["error"]);
    assert!(
        (10_000..10_100).contains(&error.len()) && error.ends_with("ValueError: the end\n"),
        "{}",
        error.len()
    );
    assert_eq!(result["output"], format!("\n--- stderr ---\n{error}"));

    let code = r#"
import sys
tries = iter([None, None, "ok"])
print(json_parse('{"a": "x\ty"}'), shell_quote("it's"), retry(lambda: next(tries).upper(), delay=0))
from hermes_tools import json_parse, retry, shell_quote
try:
    retry(lambda: 1 / 0, max_attempts=2, delay=0)
except ZeroDivisionError:
    print("raised", file=sys.stderr)
"#;
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(result["output"], "{'a': 'x\\ty'} 'it'\"'\"'s' OK\n");
    assert_eq!(result["stderr"], "raised\n");
}

async fn an_exit_with_124_is_no_timeout(target: Target) {
    let result = Place::new(target)
        .await
        .call("execute_code", json!({"code": "import sys\nsys.exit(124)"}))
        .await;
    assert_eq!((&result["status"], &result["exit_code"]), (&json!("error"), &json!(124)));
    assert_has(&result["error"], "124");
}

async fn huge_output_is_cut_in_flat_memory(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(errand_in_tmp(&place)).await;
    let long = format!("x = '{}'\nprint(len(x))", "y".repeat(150_000));
    assert_eq!(errand.call("execute_code", json!({"code": long})).await["output"], "150000\n");
    let before = errand.peak_mb();
    let code = "import sys\nprint('first')\nfor _ in range(200):\n    sys.stdout.write('x' * 1000000)\nprint('last')";
    let result = errand.call("execute_code", json!({"code": code})).await;
    let output = text(&result["output"]);
    assert!(
        output.starts_with("first\nx")
            && output.ends_with("xlast\n")
            && output.contains("OUTPUT TRUNCATED")
    );
    assert_eq!(
        (&result["stdout_bytes_total"], &result["stdout_bytes_captured"]),
        (&json!(200_000_011), &json!(50_000))
    );
    assert_eq!(
        (&result["stdout_bytes_omitted"], &result["stdout_truncated"]),
        (&json!(199_950_011), &json!(true))
    );
    assert!(errand.peak_mb() < before + 16, "{before} MB, then {}", errand.peak_mb());
}

async fn a_traceback_has_the_scripts_own_lines_only(target: Target) {
    let place = Place::new(target).await;
    let result = place.call("execute_code", json!({"code": "x = 1\nif x\n"})).await;
    assert_has(&result["error"], "script.py\", line 2");
    assert_has(&result["error"], "SyntaxError");
    assert!(!text(&result["error"]).contains("_errand"), "{result}");
    let result = place.call("execute_code", json!({"code": "x = 1\nprint('é')\nx.nope\n"})).await;
    assert_has(&result["error"], "script.py\", line 3, in <module>\n    x.nope");
    assert_eq!(text(&result["error"]).matches("File ").count(), 1, "{result}");
    assert!(text(&result["output"]).starts_with("é\n"));
    let code = "import hermes_tools as t\nretry(lambda: t.read_file(object()), max_attempts=1)";
    let result = place.call("execute_code", json!({"code": code})).await;
    assert_has(&result["error"], "must be JSON");
    let frames = |file| text(&result["error"]).matches(file).count();
    assert_eq!((frames("File "), frames("script.py")), (2, 2), "{result}");
}

async fn only_project_mode_sees_the_working_directory(target: Target) {
    let code = r#"
import importlib.util, os
from hermes_tools import read_file
print(os.path.exists("m.py"), importlib.util.find_spec("m") is not None, read_file("m.py")["content"])
"#;
    for (mode, wanted) in [("project", "True True 1|x=1\n"), ("strict", "False False 1|x=1\n")] {
        let place = Place::with(target, &[("code_execution.mode", json!(mode))]).await;
        place.sh("mkdir in; cd in; echo x=1 > m.py").await;
        assert_eq!(place.py(code).await, wanted);
    }
}

async fn only_project_mode_follows_the_active_environment(target: Target) {
    for mode in ["project", "strict"] {
        let place = Place::with(target, &[("code_execution.mode", json!(mode))]).await;
        let prefix_is_v = async || {
            place.py("import sys; print(sys.prefix)").await == format!("{}/v\n", place.dir)
        };
        place.sh("python3 -m venv --without-pip v && . v/bin/activate").await;
        assert_eq!(prefix_is_v().await, mode == "project");
        place.sh("deactivate; export CONDA_PREFIX=$PWD/v").await;
        assert_eq!(prefix_is_v().await, mode == "project");
    }
}

async fn the_temp_dir_follows_the_targets_tmpdir(target: Target) {
    // /proc is unwritable for root too.
    for (tmpdir, wanted) in [("/var/tmp", "/var/tmp/"), ("/proc", "/tmp/")] {
        let mut entries = target.config().await;
        let mut _server = None;
        // The host's TMPDIR is not a confined sandbox's.
        let wanted = if target == Target::Confined { "/tmp/" } else { wanted };
        match target {
            Target::Local | Target::Confined => entries.push(("$TMPDIR".into(), json!(tmpdir))),
            Target::Ssh => {
                let config = vec![format!("SetEnv TMPDIR={tmpdir}")];
                let server = errand_fixtures::Sshd::start(errand_fixtures::SshdOptions {
                    config,
                    shell: None,
                })
                .await;
                entries.extend(_server.insert(server).config());
            }
            Target::Daytona | Target::Modal => {
                let account = cloud::account(target);
                account.order(json!({"environment": {"TMPDIR": tmpdir}}));
                entries = account.config();
            }
            Target::Singularity => {
                let flags = json!(["--env", format!("TMPDIR={tmpdir}")]);
                entries.push(("terminal.singularity_extra_args".into(), flags));
                entries.push(("terminal.container_persistent".into(), json!(false)));
            }
            Target::Kubernetes => {
                let env = json!([{"name": "TMPDIR", "value": tmpdir}]);
                let template = json!({"spec": {"containers": [{"name": "sandbox", "env": env}]}});
                entries.push(("terminal.kubernetes_pod_template".into(), template));
                entries.push(("terminal.container_persistent".into(), json!(false)));
            }
            _ => {
                entries.push(("terminal.docker_env".into(), json!({"TMPDIR": tmpdir})));
                entries.push(("terminal.container_persistent".into(), json!(false)));
            }
        }
        let place = Place::built(entries, &[], |builder| builder).await;
        let output = place.py("import os; d = os.path.dirname(__file__); print(d, oct(os.stat(d).st_mode & 0o777))").await;
        let (dir, mode) = output.trim().split_once(' ').expect("two words");
        assert!(dir.starts_with(wanted) && mode == "0o700", "{output}");
        assert!(!place.holds(&format!("[ -e {dir} ]")).await);
        place.close().await.expect("it closes");
    }
}

async fn secret_names_reach_a_script_only_if_admitted(target: Target) {
    let code = r#"
import os
from hermes_tools import terminal
listing = terminal("env")["output"]
for name in ["DEMO_API_KEY", "MY_TOKEN", "MINE"]:
    print(name in os.environ, f"{name}=" in listing)
"#;
    for (admitted, secrets) in
        [(json!([]), "False False\n"), (json!(["DEMO_API_KEY", "MY_TOKEN"]), "True True\n")]
    {
        let place = Place::with(target, &[("terminal.env_passthrough", admitted)]).await;
        let mut command = errand_in_tmp(&place);
        command.env("DEMO_API_KEY", "hush");
        let mut errand = Served::start(command).await;
        errand.call("terminal", json!({"command": "export MY_TOKEN=1 MINE=2"})).await;
        let result = errand.call("execute_code", json!({"code": code})).await;
        assert_eq!(result["output"], secrets.repeat(2) + "True True\n", "{result}");
        let direct =
            errand.call("terminal", json!({"command": "echo $MY_TOKEN $DEMO_API_KEY"})).await;
        assert_eq!(direct["output"], if secrets.starts_with("True") { "1 hush" } else { "1" });
    }
}

async fn a_missing_python_is_named_and_the_rest_works(target: Target) {
    let place = if target == Target::Busybox {
        Place::new(target).await
    } else {
        let image = format!("terminal.{}_image", target.name());
        let entries = cloud::account(target).config();
        Place::built(entries, &[(&image, json!("busybox"))], |builder| builder).await
    };
    place.ok("write_file", json!({"path": "a", "content": "one\n"})).await;
    place.ok("patch", json!({"path": "a", "old_string": "one", "new_string": "two"})).await;
    assert_eq!(place.ok("search_files", json!({"pattern": "tw."})).await["total_count"], 1);
    assert_eq!(place.ok("read_file", json!({"path": "a"})).await["content"], "1|two");
    assert_eq!(place.sh("cat a").await, "two");
    let result = place.call("execute_code", json!({"code": "print(1)"})).await;
    assert_eq!(
        (&result["status"], &result["error_kind"]),
        (&json!("error"), &json!("python_missing"))
    );
    assert_has(&result["error"], "Python 3 is missing");
    assert_has(&result["error"], "Install it");
}

async fn every_stub_agrees_with_its_schema(target: Target) {
    let place = Place::with(target, &[("$SEARXNG_URL", json!("http://127.0.0.1:1"))]).await;
    let code = r#"
import hermes_tools, inspect, json
def parameters(name):
    all = inspect.signature(getattr(hermes_tools, name)).parameters.values()
    return {p.name: "required" if p.default is p.empty else p.default for p in all}
print(json.dumps({name: parameters(name) for name in hermes_tools.__all__}))
"#;
    let stubs: serde_json::Value = serde_json::from_str(&place.py(code).await).expect("JSON");
    let direct = [
        "background",
        "pty",
        "notify_on_complete",
        "watch_patterns",
        "heartbeat",
        "persist_on_release",
    ];
    for spec in
        place.tools().iter().filter(|spec| !["execute_code", "process"].contains(&&*spec.name))
    {
        let required = spec.input_schema.get("required").and_then(|names| names.as_array());
        for (name, schema) in spec.input_schema["properties"].as_object().expect("properties") {
            let is_required = required.is_some_and(|names| names.contains(&json!(name)));
            let wanted = if is_required { json!("required") } else { schema["default"].clone() };
            let wanted = (!direct.contains(&&**name)).then_some(&wanted);
            assert_eq!(stubs[&spec.name].get(name), wanted, "{}: {name}", spec.name);
        }
    }
    // Scripts written for Hermes pass these by position.
    for (tool, leading) in [
        ("web_search", "query limit"),
        ("web_extract", "urls char_limit"),
        ("read_file", "path offset limit"),
        ("write_file", "path content cross_profile"),
        ("search_files", "pattern target path file_glob limit offset output_mode context"),
        ("patch", "path old_string new_string replace_all mode patch cross_profile"),
        ("terminal", "command timeout workdir"),
    ] {
        let names: Vec<_> =
            stubs[tool].as_object().expect(tool).keys().map(String::as_str).collect();
        assert!(names.join(" ").starts_with(leading), "{tool}: {names:?}");
    }
}

async fn every_example_in_the_description_runs(target: Target) {
    let place = Place::new(target).await;
    place.raw("echo 'old_name(1)' >a.py", b"").await;
    let spec = place.tools().into_iter().find(|spec| spec.programmatic).expect("execute_code");
    let mut outputs = Vec::new();
    for example in spec.description.split("```python\n").skip(1) {
        outputs.push(place.py(example.split("```").next().expect("code")).await);
    }
    assert_eq!(outputs, ["./a.py ok\n", "0 Linux\n0 1\n"]);
    assert_eq!(place.raw("cat a.py", b"").await, b"new_name(1)\n");
}
