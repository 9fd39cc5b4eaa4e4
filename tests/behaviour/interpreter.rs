//! The interpreter that remembers, and the strict mode that confines.

use errand::CancellationToken;
use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::harness::{Place, Sleeper, assert_has, capable, on, text};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[capable(), &[Target::DockerBare]].concat(),
        variables_survive_until_a_reset,
        contexts_run_side_by_side_as_notebooks_do,
        limits_apply_to_each_script,
        an_interrupt_keeps_the_state_and_ends_the_work,
        a_lost_state_is_reported,
        a_module_that_has_changed_is_named,
        a_strict_script_reaches_the_project_through_tools_alone,
    );
    on!(
        suite,
        &[Target::Local],
        the_default_is_a_fresh_process,
        a_pause_loses_no_output,
        an_interrupt_between_two_scripts_keeps_the_state,
        confinement_can_be_turned_off,
        packages_that_are_installed_later_are_found,
        the_interpreter_follows_the_session
    );
}

async fn persistent(target: Target) -> Place {
    Place::with(target, &[("code_execution.persistent", json!(true))]).await
}

async fn the_default_is_a_fresh_process(target: Target) {
    let place = Place::new(target).await;
    place.py("x = 1").await;
    assert_eq!(place.py("print('x' in globals())").await, "False\n");
}

/// The first script delays the interpreter's request for the second, as a busy machine would.
async fn an_interrupt_between_two_scripts_keeps_the_state(target: Target) {
    let place = persistent(target).await;
    let delaying = "import hermes_tools, time
send, x = hermes_tools._send, 6
def late(request):
    hermes_tools._send = send
    time.sleep(0.7)
    return send(request)
hermes_tools._send = late";
    place.py(delaying).await;
    let token = CancellationToken::new();
    let call = place.call("execute_code", json!({"code": "while True: pass"})).cancel_on(&token);
    let cancel = async {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        token.cancel();
    };
    tokio::join!(call.into_future(), cancel);
    assert_eq!(place.py("print(x)").await, "6\n");
}

async fn a_pause_loses_no_output(target: Target) {
    let code = "import os, subprocess
loop = f'while [ ! -e done ]; do kill -STOP {os.getpid()}; kill -CONT {os.getpid()}; done'
pausing = subprocess.Popen(loop, shell=True)
for _ in range(10): print(end='x' * 2_000_000)
open('done', 'w').close(); pausing.wait()";
    let result = Place::new(target).await.ok("execute_code", json!({"code": code})).await;
    assert_eq!(result["stdout_bytes_total"], 20_000_000);
}

async fn contexts_run_side_by_side_as_notebooks_do(target: Target) {
    let place = persistent(target).await;
    let run = async |context: &str, code: &str, timeout: f64| {
        place
            .call("execute_code", json!({"code": code, "context": context, "timeout": timeout}))
            .await
    };
    let waiting =
        "import os, time\nx = 'one'\nwhile not os.path.exists('go'): time.sleep(0.01)\ndisplay(x)";
    let (one, two) =
        tokio::join!(run("one", waiting, 0.0), run("two", "x = 2\n!echo {x + 1} | tee go", 0.0));
    assert_eq!((text(&one["output"]), text(&two["output"])), ("'one'\n", "3\n"));
    let late = run("two", "while True: pass", 0.3).await;
    assert_eq!((text(&late["status"]), text(&late["state"])), ("timeout", "kept"));
    assert_eq!(run("two", "print(x)", 0.0).await["output"], "2\n");
    assert_has(&run("", "%timeit x", 0.0).await["error"], "needs IPython");
}

async fn variables_survive_until_a_reset(target: Target) {
    let place = persistent(target).await;
    assert_eq!(
        place
            .py("import math\nfrom hermes_tools import terminal\nx = 2\nprint(end='no newline')")
            .await,
        "no newline"
    );
    let failed = place.call("execute_code", json!({"code": "x += 2\nx.nope"})).await;
    assert_eq!((&failed["exit_code"], &failed["state"]), (&json!(1), &json!("kept")));
    assert_has(&failed["error"], "line 2, in <module>\n    x.nope");
    assert_eq!(text(&failed["error"]).matches("File ").count(), 1, "{failed}");
    assert_eq!(
        place.call("execute_code", json!({"code": "raise SystemExit(7)"})).await["exit_code"],
        7
    );
    assert_eq!(place.py("print(math.sqrt(x), terminal('echo hi')['output'])").await, "2.0 hi\n");
    let reset =
        place.ok("execute_code", json!({"code": "print('x' in globals())", "reset": true})).await;
    assert_eq!((&reset["output"], reset.get("notice")), (&json!("False\n"), None));
}

async fn limits_apply_to_each_script(target: Target) {
    let limits = [
        ("code_execution.persistent", json!(true)),
        ("code_execution.max_tool_calls", json!(2)),
        ("code_execution.max_stdout_bytes", json!(100)),
    ];
    let place = Place::with(target, &limits).await;
    let code = "from hermes_tools import terminal\nprint('x' * 500, [terminal('true')['error'] is None for _ in range(3)])";
    for _ in 0..2 {
        let result = place.ok("execute_code", json!({"code": code})).await;
        assert_eq!(
            (&result["tool_calls_made"], &result["stdout_bytes_total"]),
            (&json!(2), &json!(521))
        );
        assert!(
            text(&result["output"]).ends_with("[True, True, False]\n")
                && result["stdout_truncated"] == true
        );
    }
    let place =
        Place::with(target, &[limits[0].clone(), ("code_execution.timeout", json!(6))]).await;
    let result = place
        .call("execute_code", json!({"code": "kept = 1\nwhile True: __import__('time').sleep(.1)"}))
        .await;
    assert_eq!(
        (&result["status"], &result["state"]),
        (&json!("timeout"), &json!("kept")),
        "{result}"
    );
    assert!(!text(&result["stderr"]).contains("_errand"), "{result}");
    assert_eq!(place.py("print(kept)").await, "1\n");
}

async fn an_interrupt_keeps_the_state_and_ends_the_work(target: Target) {
    let place = persistent(target).await;
    let (child, command, token) = (Sleeper::new(), Sleeper::new(), CancellationToken::new());
    let code = format!(
        "import os\nfrom hermes_tools import terminal\nx = 1\nos.system('setsid env -i {child} &')\nterminal('{command}')\nx = 2"
    );
    let call = place.call("execute_code", json!({"code": code})).cancel_on(&token).into_future();
    let (result, ()) = tokio::join!(call, async {
        command.started(&place).await;
        token.cancel();
    });
    assert_eq!(
        (&result["status"], &result["state"]),
        (&json!("interrupted"), &json!("kept")),
        "{result}"
    );
    assert!(!child.runs(&place).await && !command.runs(&place).await);
    assert_eq!(place.py("print(x, terminal('echo again')['output'])").await, "1 again\n");
}

async fn a_lost_state_is_reported(target: Target) {
    let place = persistent(target).await;
    let (sleep, token) = (Sleeper::new(), CancellationToken::new());
    let code = format!(
        "import os, signal, time\nx = 1\nsignal.signal(2, signal.SIG_IGN)\nos.system('{sleep}')\ntime.sleep(600)"
    );
    let call = place.call("execute_code", json!({"code": code})).cancel_on(&token).into_future();
    let (result, ()) = tokio::join!(call, async {
        sleep.started(&place).await;
        token.cancel();
    });
    assert_eq!(
        (&result["status"], &result["state"]),
        (&json!("interrupted"), &json!("lost")),
        "{result}"
    );
    assert_has(&result["notice"], "variables are gone");
    assert!(!sleep.runs(&place).await);
    let result = place
        .call("execute_code", json!({"code": "import os\nprint('x' in globals())\nos._exit(3)"}))
        .await;
    assert_eq!(
        (&result["output"], &result["exit_code"], &result["state"]),
        (&json!("False\n"), &json!(3), &json!("lost"))
    );
}

async fn the_interpreter_follows_the_session(target: Target) {
    let place = persistent(target).await;
    place.sh("export A=1").await;
    place.py("import os\nos.environ['OWN'] = 'own'").await;
    place.sh("mkdir sub; cd sub; echo y=5 >m.py; export B=2; unset A").await;
    assert_eq!(
        place.py("import m\nprint(m.y, *map(os.environ.get, ['A', 'B', 'OWN']))").await,
        "5 None 2 own\n"
    );
    place.sh("python3 -m venv --without-pip v && . v/bin/activate").await;
    let result = place
        .ok("execute_code", json!({"code": "import sys\nprint(sys.prefix[-6:], 'm' in globals())"}))
        .await;
    assert_eq!(result["output"], "/sub/v False\n");
    assert_has(&result["notice"], "new Python environment");
}

const PROBE: &str = r#"
import multiprocessing, os, subprocess, tempfile
from hermes_tools import read_file, terminal
def can(action):
    try:
        action()
    except (PermissionError, subprocess.CalledProcessError):
        return "no"
    return "yes"
project, home = terminal("pwd; echo ~")["output"].split("\n")
print(read_file("plan")["content"])
print("read", can(lambda: open(project + "/plan")), "write", can(lambda: open(project + "/new", "w")))
print("child", can(lambda: subprocess.check_output(["cat", project + "/plan"])), "home", can(lambda: os.listdir(home)))
print("parent", can(lambda: open(f"/proc/{os.getppid()}/cmdline").read()))
print("own", can(lambda: open("mine", "w")), can(tempfile.mkdtemp), can(multiprocessing.Lock))
print("python", can(lambda: subprocess.check_output(["python3", "-c", "import json, ssl"])))
"#;

async fn a_strict_script_reaches_the_project_through_tools_alone(target: Target) {
    for persistent in [false, true] {
        let settings = [
            ("code_execution.mode", json!("strict")),
            ("code_execution.persistent", json!(persistent)),
        ];
        let place = Place::with(target, &settings).await;
        place.sh("echo text >plan; echo 'raise SystemExit(9)' >sitecustomize.py; export PYTHONPATH=$PWD").await;
        let result = place.ok("execute_code", json!({"code": PROBE})).await;
        assert_eq!(result["confinement"], "file_contents");
        assert_eq!(
            result["output"],
            "1|text\nread no write no\nchild no home no\nparent no\nown yes yes yes\npython yes\n"
        );
    }
}

async fn confinement_can_be_turned_off(target: Target) {
    let place = Place::with(
        target,
        &[("code_execution.mode", json!("strict")), ("code_execution.confine", json!(false))],
    )
    .await;
    place.sh("echo text >plan").await;
    let result = place.ok("execute_code", json!({"code": PROBE})).await;
    assert_eq!(result["confinement"], "none");
    assert_has(&result["output"], "read yes write yes\nchild yes home yes\nparent yes\n");
}

async fn a_module_that_has_changed_is_named(target: Target) {
    let place = persistent(target).await;
    let run = async |code: &str| {
        let result = place.ok("execute_code", json!({"code": code})).await;
        (text(&result["output"]).to_owned(), result["notice"].clone())
    };
    place.raw("echo 'rate = 1' >tax.py", b"").await;
    assert_eq!(run("import tax, json; print(tax.rate)").await, ("1\n".into(), json!(null)));
    place.ok("patch", json!({"path": "tax.py", "old_string": "1", "new_string": "20"})).await;
    assert_has(&run("import tax").await.1, "still runs their old code: tax.");
    place.ok("patch", json!({"path": "tax.py", "old_string": "20", "new_string": "300"})).await;
    let reload = "import importlib; print(importlib.reload(tax).rate)";
    assert_eq!(run(reload).await, ("300\n".into(), json!(null)));
}

async fn packages_that_are_installed_later_are_found(target: Target) {
    let place = persistent(target).await;
    place.sh("export PYTHONUSERBASE=$PWD/user").await;
    let site = place.py("import site; print(site.getusersitepackages(), end='')").await;
    assert!(site.starts_with(&place.dir), "{site}");
    // These are what `pip install --user` and `pip install -e` leave.
    place
        .sh(&format!("mkdir -p {site} src; echo 'x = 1' | tee {site}/first.py >src/second.py"))
        .await;
    assert_eq!(place.py("import first; print(first.x)").await, "1\n");
    place.sh(&format!("echo $PWD/src >{site}/second.pth")).await;
    assert_eq!(place.py("import second; print(first.x + second.x)").await, "2\n");
}
