//! A session's later scripts start from the bytecode of its first, and must not be able to tell.

use errand_fixtures::{Suite, Target, cache_dir};
use serde_json::json;

use crate::harness::{BARE, FULL, Place, on};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[FULL, BARE].concat(),
        only_the_first_script_compiles_and_all_see_the_same,
        a_file_that_a_script_leaves_open_is_flushed,
    );
    on!(
        suite,
        &[Target::Local],
        another_python_compiles_for_itself,
        a_wrapper_that_closes_descriptors_still_runs_scripts,
        a_confined_script_runs_no_bytecode_from_the_target,
    );
}

/// Only a start that compiles imports the module.
const COMPILED: &str = "import sys\nprint('_errand_run' in sys.modules)\n";

async fn only_the_first_script_compiles_and_all_see_the_same(target: Target) {
    let code = r#"
import inspect, os, subprocess
print([fd for fd in (8, 9) if os.path.exists(f"/proc/self/fd/{fd}")])
import hermes_tools as t
print(t.read_file("f")["content"], inspect.getsource(t.read_file).startswith("def read_file("))
print(t.read_file.__code__.co_filename == t.__file__ == os.path.dirname(__file__) + "/hermes_tools.py")
child = "import hermes_tools as t; print(t.read_file('f')['content'])"
subprocess.run([sys.executable, "-c", child], cwd="/", check=True)
"#;
    let place = Place::new(target).await;
    place.sh("echo text >f; echo 'raise SystemExit(7)' >hermes_tools.py").await;
    for compiled in ["True", "False", "False"] {
        let output = place.py(&format!("{COMPILED}{code}")).await;
        assert_eq!(output, format!("{compiled}\n[]\n1|text True\nTrue\n1|text\n"));
    }
}

async fn a_file_that_a_script_leaves_open_is_flushed(target: Target) {
    let place = Place::new(target).await;
    let endings = ["", "def g(): pass", "import os; os.getcwd = lambda: 1", "raise SystemExit"];
    for ending in endings {
        place.py(&format!("f = open('out', 'a')\nf.write('x')\n{ending}")).await;
    }
    assert_eq!(place.sh("cat out").await, "x".repeat(endings.len()));
}

async fn another_python_compiles_for_itself(target: Target) {
    let place = Place::new(target).await;
    let code = format!(
        "{COMPILED}from hermes_tools import terminal\n\
         print(sys.version_info < (3, 7), terminal.__doc__ is None, terminal('echo hi')['output'])"
    );
    let old = format!("export VIRTUAL_ENV='{}'", cache_dir().join("python36").display());
    for (change, wanted) in [
        ("true", "False False hi"),
        (&old, "True False hi"),
        ("unset VIRTUAL_ENV", "False False hi"),
        ("export PYTHONOPTIMIZE=2", "False True hi"),
        ("unset PYTHONOPTIMIZE", "False False hi"),
    ] {
        place.sh(change).await;
        for compiled in ["True", "False"] {
            assert_eq!(place.py(&code).await, format!("{compiled}\n{wanted}\n"), "{change}");
        }
    }
}

async fn a_wrapper_that_closes_descriptors_still_runs_scripts(target: Target) {
    let place = Place::new(target).await;
    place.py("pass").await;
    let wrapper = r#"printf '#!/bin/sh\nexec python3 "$@" 8<&- 9>&-\n' >v/bin/python"#;
    place
        .sh(&format!("mkdir -p v/bin; {wrapper}; chmod +x v/bin/*; export VIRTUAL_ENV=$PWD/v"))
        .await;
    let code =
        format!("{COMPILED}import hermes_tools as t\nprint(t.terminal('echo hi')['output'])");
    assert_eq!(place.py(&code).await, "True\nhi\n");
}

async fn a_confined_script_runs_no_bytecode_from_the_target(target: Target) {
    let code = "import os, sys\nframe = sys._getframe()\nwhile frame.f_back: frame = frame.f_back\n\
                print(os.path.basename(frame.f_code.co_filename))";
    for (confine, first) in [(true, "_errand_run.py\n"), (false, "_errand_start.py\n")] {
        let settings =
            [("code_execution.mode", json!("strict")), ("code_execution.confine", json!(confine))];
        let place = Place::with(target, &settings).await;
        for _ in 0..2 {
            assert_eq!(place.py(code).await, first);
        }
    }
}
