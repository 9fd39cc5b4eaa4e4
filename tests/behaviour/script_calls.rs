//! What the model is told of a script's calls that were refused, cut or cut off.

use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::harness::{Place, Sleeper, assert_has, bare, capable, on, text};

pub fn add(suite: &mut Suite) {
    on!(suite, capable(), a_rename_of_too_many_files_says_what_was_left);
    on!(
        suite,
        &[capable(), bare()].concat(),
        each_kind_of_shortfall_is_told,
        a_script_that_fetches_every_page_gets_no_notice,
        a_script_whose_temp_dir_is_removed_ends_and_says_why,
        an_interpreter_whose_temp_dir_is_removed_is_replaced,
    );
    on!(
        suite,
        &[Target::Docker, Target::DockerBare],
        emptying_tmp_ends_the_script_and_not_the_session
    );
    on!(suite, &[Target::Docker], a_request_that_is_removed_unread_does_not_hang);
}

async fn a_rename_of_too_many_files_says_what_was_left(target: Target) {
    let place = Place::new(target).await;
    place.raw("for n in $(seq 70); do echo 'old_name(1)' >$n.py; done", b"").await;
    let code = include_str!("../../src/tools/execute_code/rename.py");
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(
        (&result["tool_calls_refused"], &result["tool_results_cut"]),
        (&json!(1), &json!(1))
    );
    assert_has(&result["notice"], "1 of the script's calls was refused (call_limit)");
    assert_has(&result["notice"], "code_execution.max_tool_calls");
    assert_has(&result["notice"], "1 of its search_files results was cut");
}

async fn each_kind_of_shortfall_is_told(target: Target) {
    for persistent in [false, true] {
        let extra =
            [("approvals.deny", json!(["rm *"])), ("code_execution.persistent", json!(persistent))];
        let place = Place::with(target, &extra).await;
        let code = format!(
            r#"
import os, threading, time
from hermes_tools import read_file, terminal, write_file
terminal("rm a"), terminal("rm b")
assert write_file("big", "x" * (17 << 20))["error_kind"] == "too_large"
terminal("seq 20000 | tee long")
read_file("long"), read_file("missing")
terminal("sleep 600", timeout=0.1)
threading.Thread(target=terminal, args=["touch up; {}"], daemon=True).start()
while not os.path.exists("up"):
    time.sleep(0.05)
"#,
            Sleeper::new()
        );
        let result = place.ok("execute_code", json!({"code": code})).await;
        for piece in [
            "2 of the script's calls were refused (denied)",
            "1 of the script's calls was refused (too_large)",
            "1 of its read_file results was cut",
            "1 of its terminal results was cut",
            "1 of its commands timed out",
            "1 of its calls was cut short",
        ] {
            assert_has(&result["notice"], piece);
        }
        assert_eq!(result["tool_calls_refused"], 3);
        assert_eq!(place.ok("execute_code", json!({"code": "pass"})).await.get("notice"), None);
    }
}

async fn a_script_that_fetches_every_page_gets_no_notice(target: Target) {
    let place = Place::new(target).await;
    place.raw("seq 1100 >long", b"").await;
    let code = r#"
from hermes_tools import read_file, search_files
for fetch in (lambda **page: read_file("long", **page), lambda **page: search_files("99", limit=9, **page)):
    page = fetch()
    assert page["truncated"]
    while page["truncated"]:
        page = fetch(offset=page["next_offset"])
read_file("missing")
"#;
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!((result.get("notice"), result.get("tool_results_cut")), (None, None), "{result}");
}

async fn a_script_whose_temp_dir_is_removed_ends_and_says_why(target: Target) {
    let place = Place::new(target).await;
    let remove = "import os, shutil\nshutil.rmtree(os.path.dirname(__file__))";
    let import = "from hermes_tools import terminal";
    // A call from a second process needs a new connection.
    let forked = "if os.fork(): os._exit(os.WEXITSTATUS(os.wait()[1]))";
    for code in [
        format!("{remove}\n{import}"),
        format!("{import}\n{remove}\nterminal('true')"),
        format!("{import}\nterminal('true')\n{remove}\n{forked}\nterminal('true')"),
    ] {
        let result = place.call("execute_code", json!({"code": code})).await;
        assert_eq!(result["status"], "error", "{result}");
        assert_has(&result["error"], "temp dir, /");
        assert_has(&result["error"], "was removed");
    }
}

async fn an_interpreter_whose_temp_dir_is_removed_is_replaced(target: Target) {
    let place = Place::with(target, &[("code_execution.persistent", json!(true))]).await;
    let dir = place.py("import os; print(os.path.dirname(__file__))").await;
    place.sh(&format!("rm -r {dir}")).await;
    let code = "import os, shutil; shutil.rmtree(os.path.dirname(__file__)); print('ran')";
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!((&result["output"], &result["state"]), (&json!("ran\n"), &json!("lost")));
    assert_has(&result["notice"], "temp dir had been removed");
    assert_eq!(place.py("print('again')").await, "again\n");
}

async fn emptying_tmp_ends_the_script_and_not_the_session(target: Target) {
    for persistent in [false, true] {
        let extra = [
            ("terminal.container_persistent", json!(false)),
            ("terminal.cwd", json!("/workspace")),
            ("code_execution.persistent", json!(persistent)),
        ];
        let place = Place::with(target, &extra).await;
        let code =
            "from hermes_tools import terminal\nterminal('rm -rf /tmp/*; sleep 1; touch done')";
        let result = place.call("execute_code", json!({"code": code})).await;
        assert_eq!(result["status"], "error", "{result}");
        assert_has(&result["error"], "was removed");
        assert_eq!(place.sh("ls").await, "done");
        let long = place.ok("terminal", json!({"command": "seq 30000"})).await;
        assert_eq!(place.sh(&format!("wc -l <{}", text(&long["full_output_path"]))).await, "30000");
        let code = "from hermes_tools import terminal\nprint(terminal('ls')['output'])";
        assert_eq!(place.py(code).await, "done\n");
        place.close().await.expect("it closes");
    }
}

async fn a_request_that_is_removed_unread_does_not_hang(target: Target) {
    let code = r#"
import os, shutil
from hermes_tools import terminal
rename = os.rename
def rename_and_remove(*names, **directories):
    rename(*names, **directories)
    shutil.rmtree(os.path.dirname(__file__))
os.rename = rename_and_remove
terminal("true")
"#;
    let result = Place::new(target).await.call("execute_code", json!({"code": code})).await;
    assert_has(&result["error"], "was removed");
}
