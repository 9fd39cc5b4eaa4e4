//! What a script finds when it starts, under each Python and wrapper.

use errand_fixtures::{Suite, Target, cache_dir};
use serde_json::json;

use crate::harness::{Place, bare, capable, on, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[capable(), bare()].concat(),
        errands_modules_come_before_the_projects,
        a_file_that_a_script_leaves_open_is_flushed,
        a_script_gets_what_a_command_gets,
    );
    on!(
        suite,
        &[Target::Local],
        a_wrapper_that_closes_descriptors_still_runs_scripts,
        a_script_gets_the_hosts_variables
    );
    on!(suite, &[Target::Docker, Target::DockerBare], a_script_gets_the_containers_variables);
    let missing = (!cache_dir().join("python36/bin").exists())
        .then(|| "Python 3.6: scripts/test gets it with micromamba".to_owned());
    let name = "script_start::a_change_of_python_is_followed::local";
    suite.test_if(missing, name, || a_change_of_python_is_followed(Target::Local));
}

async fn errands_modules_come_before_the_projects(target: Target) {
    let code = r#"
import inspect, os, subprocess, sys
print([fd for fd in (8, 9) if os.path.exists(f"/proc/self/fd/{fd}")])
import hermes_tools as t
print(t.read_file("f")["content"], inspect.getsource(t.read_file).startswith("def read_file("))
print(t.read_file.__code__.co_filename == t.__file__ == os.path.dirname(__file__) + "/hermes_tools.py")
child = "import hermes_tools as t; print(t.read_file('f')['content'])"
subprocess.run([sys.executable, "-c", child], cwd="/", check=True)
"#;
    let place = Place::new(target).await;
    place.sh("echo text >f; echo 'raise SystemExit(7)' >hermes_tools.py; mkdir in; cp hermes_tools.py in/select.py").await;
    assert_eq!(place.py(code).await, "[]\n1|text True\nTrue\n1|text\n");
    place.sh("cd in").await;
    assert_eq!(
        place.py("import hermes_tools as t; print(t.read_file('../f')['content'])").await,
        "1|text\n"
    );
}

async fn a_file_that_a_script_leaves_open_is_flushed(target: Target) {
    let place = Place::new(target).await;
    let endings = ["", "def g(): pass", "import os; os.getcwd = lambda: 1", "raise SystemExit"];
    for ending in endings {
        place.py(&format!("f = open('out', 'a')\nf.write('x')\n{ending}")).await;
    }
    assert_eq!(place.sh("cat out").await, "x".repeat(endings.len()));
}

async fn a_change_of_python_is_followed(target: Target) {
    let place = Place::new(target).await;
    let code = "import sys\nfrom hermes_tools import terminal\n\
         print(sys.version_info < (3, 7), terminal.__doc__ is None, terminal('echo hi')['output'])";
    let old = format!("export VIRTUAL_ENV='{}'", cache_dir().join("python36").display());
    for (change, wanted) in [
        ("true", "False False hi"),
        (&old, "True False hi"),
        ("unset VIRTUAL_ENV", "False False hi"),
        ("export PYTHONOPTIMIZE=2", "False True hi"),
        ("unset PYTHONOPTIMIZE", "False False hi"),
    ] {
        place.sh(change).await;
        assert_eq!(place.py(code).await, format!("{wanted}\n"), "{change}");
    }
}

async fn a_wrapper_that_closes_descriptors_still_runs_scripts(target: Target) {
    let place = Place::new(target).await;
    place.py("pass").await;
    let wrapper = r#"printf '#!/bin/sh\nexec python3 "$@" 8<&- 9>&-\n' >v/bin/python"#;
    place
        .sh(&format!("mkdir -p v/bin; {wrapper}; chmod +x v/bin/*; export VIRTUAL_ENV=$PWD/v"))
        .await;
    let code = "import hermes_tools as t\nprint(t.terminal('echo hi')['output'])";
    assert_eq!(place.py(code).await, "hi\n");
}

async fn a_script_gets_what_a_command_gets(target: Target) {
    let code = r#"
import os
from hermes_tools import terminal
theirs = dict(pair.split("=", 1) for pair in terminal("env -0", raw=True)["output"].split("\0")[:-1])
# A version manager's shim adds to PATH.
differs = {name for name, value in theirs.items() if os.environ.get(name) != value}
assert os.environ["PATH"].endswith(theirs["PATH"])
print(sorted(name for name in differs - {"_", "SHLVL", "PATH"} if not name.startswith(("PYTHON", "BASH_FUNC_"))))
"#;
    assert_eq!(Place::new(target).await.py(code).await, "[]\n");
}

/// What a script in `mode` gets of each of errand's `variables` and of the `others`.
async fn seen(place: &Place, mode: &str, variables: &[&str], others: &[&str]) -> String {
    let mut command = place.errand();
    command.args(["--set", &format!("code_execution.mode={mode}")]);
    command.envs(variables.iter().map(|name| (name, "host")));
    let names = [variables, others].concat();
    let code = format!("import os; print(*map(os.environ.get, {names:?}), end='')");
    let mut errand = Served::start(command).await;
    let result = errand.call("execute_code", json!({"code": code})).await;
    errand.hang_up().await;
    text(&result["output"]).to_owned()
}

async fn a_script_gets_the_hosts_variables(target: Target) {
    let place = Place::new(target).await;
    let names =
        ["TZ", "ftp_proxy", "no_proxy", "SSL_CERT_FILE", "DATABASE_URL", "app.mode", "MY_TOKEN"];
    assert_eq!(seen(&place, "project", &names, &[]).await, "host host host host host host None");
    assert_eq!(seen(&place, "strict", &names, &[]).await, "host None host host None None None");
}

async fn a_script_gets_the_containers_variables(target: Target) {
    let extra = [
        (
            "terminal.docker_env",
            json!({"GREETING": "hi", "LD_LIBRARY_PATH": "/opt/lib", "MY_TOKEN": "1"}),
        ),
        ("terminal.docker_forward_env", json!(["FORWARDED"])),
        ("terminal.container_persistent", json!(false)),
        ("terminal.cwd", json!("/")),
    ];
    let place = Place::with(target, &extra).await;
    for mode in ["project", "strict"] {
        let others = ["GREETING", "LD_LIBRARY_PATH", "MY_TOKEN"];
        let seen = seen(&place, mode, &["FORWARDED", "UNLISTED"], &others).await;
        assert_eq!(seen, "host None hi /opt/lib None", "{mode}");
    }
    place.close().await.expect("it closes");
}
