//! Scripts on the oldest and the newest Pythons, through both forms of the mailbox.

use errand_fixtures::{Suite, Target, cache_dir};
use serde_json::json;

use crate::harness::{Extra, Place, assert_has, text};

/// conda-forge's oldest Python 3, the oldest that errand supports, and conda-forge's newest.
const TOO_OLD: &str = "python34";
const SUPPORTED: [&str; 2] = ["python36", "python315"];

pub fn add(suite: &mut Suite) {
    for target in [Target::Local, Target::Docker] {
        macro_rules! with {
            ($python:expr, $($test:ident),+) => {$({
                let python = $python;
                let absent = !cache_dir().join(python).join("bin").exists();
                let missing = absent.then(|| format!("{python}: scripts/test gets it with micromamba"));
                let name = format!("pythons::{}::{python}::{}", stringify!($test), target.name());
                suite.test_if(missing.or(target.missing()), &name, move || $test(target, python));
            })+};
        }
        with!(TOO_OLD, an_older_python_is_named);
        for python in SUPPORTED {
            with!(
                python,
                scripts_work_in_each_mode,
                a_process_pool_runs_the_scripts_calls_once,
                a_spawned_worker_repeats_only_calls_that_change_nothing
            );
        }
    }
}

async fn place_with(target: Target, python: &str, extra: Extra<'_>) -> Place {
    let prefix = cache_dir().join(python).display().to_string();
    let mut own = vec![("code_execution.python", json!(format!("{prefix}/bin/python3")))];
    if target == Target::Docker {
        own.push(("terminal.docker_volumes", json!([format!("{prefix}:{prefix}:ro")])));
        own.push(("terminal.container_persistent", json!(false)));
    }
    Place::with(target, &[&own, extra].concat()).await
}

async fn an_older_python_is_named(target: Target, python: &str) {
    for persistent in [false, true] {
        let extra = [("code_execution.persistent", json!(persistent))];
        let place = place_with(target, python, &extra).await;
        let result = place.call("execute_code", json!({"code": "print(1)"})).await;
        assert_has(&result["error"], "Nothing ran: scripts need Python 3.6 or later");
        assert_has(&result["error"], "python3 is 3.4.");
        place.close().await.expect("it closes");
    }
}

async fn scripts_work_in_each_mode(target: Target, python: &str) {
    let code = r#"
import pathlib, sys
from concurrent.futures import ThreadPoolExecutor
from hermes_tools import patch, read_file, search_files, terminal, write_file
print("python%d%d" % sys.version_info[:2])
write_file(pathlib.Path("a"), "é 日 \U0001f600 old\n")
patch("a", "old", "new")
print(read_file("a")["content"], search_files("new")["total_count"], json_parse("[1.5]"))
print(*(result["output"] for result in ThreadPoolExecutor(4).map(terminal, ["echo a", "echo b"])))
None.nope
"#;
    for (mode, persistent) in
        [("project", false), ("project", true), ("strict", false), ("strict", true)]
    {
        let extra = [
            ("code_execution.mode", json!(mode)),
            ("code_execution.persistent", json!(persistent)),
        ];
        let place = place_with(target, python, &extra).await;
        let result = place.call("execute_code", json!({"code": code})).await;
        let wanted = format!("{python}\n1|é 日 😀 new 1 [1.5]\na b\n\n--- stderr ---\nTraceback");
        assert!(text(&result["output"]).starts_with(&wanted), "{mode}: {result}");
        assert_has(&result["error"], "line 10, in <module>\n    None.nope");
        assert_eq!(text(&result["error"]).matches("File ").count(), 1, "{result}");
        place.close().await.expect("it closes");
    }
}

async fn a_process_pool_runs_the_scripts_calls_once(target: Target, python: &str) {
    let code = r#"
from hermes_tools import terminal
terminal("echo once >>log")
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
def square(n):
    return int(terminal(f"echo $(({n} * {n}))")["output"])
with ProcessPoolExecutor(3) as pool:
    print(list(pool.map(square, range(4))))
with multiprocessing.Pool(2) as pool:
    print(pool.map(square, range(3)))
"#;
    for persistent in [false, true] {
        let extra = [("code_execution.persistent", json!(persistent))];
        let place = place_with(target, python, &extra).await;
        let result = place.ok("execute_code", json!({"code": code})).await;
        assert_eq!(
            (&result["output"], &result["stderr"]),
            (&json!("[0, 1, 4, 9]\n[0, 1, 4]\n"), &json!(""))
        );
        assert_eq!(place.sh("cat log").await, "once");
        place.close().await.expect("it closes");
    }
}

async fn a_spawned_worker_repeats_only_calls_that_change_nothing(target: Target, python: &str) {
    let code = r#"
import multiprocessing
from hermes_tools import read_file, terminal
terminal("echo once >>log")
line = read_file("log")["content"]
def work(word):
    return line + terminal("echo " + word)["output"]
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    with multiprocessing.Pool(1) as pool:
        print(pool.map(work, "ab"))
"#;
    let place = place_with(target, python, &[]).await;
    let result = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(result["output"], "['1|oncea', '1|onceb']\n");
    assert_has(&result["notice"], "if __name__");
    assert_eq!(place.sh("cat log").await, "once");
    place.close().await.expect("it closes");
}
