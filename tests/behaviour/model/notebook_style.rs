//! A script's last expression, `await` at its top level, and its arguments.

use errand::CancellationToken;
use errand_fixtures::{Suite, Target, scratch_dir};
use serde_json::json;

use crate::harness::{Place, on, spine, text};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        spine(),
        a_last_expression_is_printed_if_asked,
        a_script_may_await,
        an_interrupted_await_does_not_resume,
        run_passes_arguments,
    );
}

async fn persistent(target: Target, echo: bool) -> Place {
    Place::with(
        target,
        &[("code_execution.persistent", json!(true)), ("code_execution.echo", json!(echo))],
    )
    .await
}

async fn a_last_expression_is_printed_if_asked(target: Target) {
    assert_eq!(persistent(target, false).await.py("6 * 7").await, "");
    let place = persistent(target, true).await;
    for (code, printed) in [
        ("x = 'a'; 1\nx * 2", "'aa'\n"),
        ("print(x)", "a\n"),
        ("x;  # quiet", ""),
        ("6  # a;", "6\n"),
        ("if x:\n    x", ""),
        ("import asyncio\nawait asyncio.sleep(0, 7)", "7\n"),
        ("# nothing", ""),
    ] {
        assert_eq!(place.py(code).await, printed, "{code}");
    }
    let failed = place.call("execute_code", json!({"code": "x\n1 / 0"})).await;
    assert!(
        text(&failed["stderr"]).contains("line 2") && !text(&failed["stderr"]).contains("_errand"),
        "{failed}"
    );
}

async fn a_script_may_await(target: Target) {
    let code = "import asyncio\nprint(await asyncio.sleep(0, 'up'))";
    assert_eq!(Place::new(target).await.py(code).await, "up\n");
    let place = persistent(target, false).await;
    place.py("import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.create_task(asyncio.sleep(.2, 5))").await;
    assert_eq!(place.py("print(asyncio.run(asyncio.sleep(0, 4)))").await, "4\n");
    assert_eq!(place.py("print(await task)").await, "5\n");
    let failed = place.call("execute_code", json!({"code": "await asyncio.sleep(0)\n1 / 0"})).await;
    assert_eq!(text(&failed["stderr"]).matches("File ").count(), 1, "{failed}");
    let left = place
        .call("execute_code", json!({"code": "await asyncio.sleep(0)\nraise SystemExit(3)"}))
        .await;
    assert_eq!((&left["exit_code"], &left["stderr"]), (&json!(3), &json!("")));
    place.py("asyncio.get_event_loop().close()").await;
    assert_eq!(place.py("print(await asyncio.sleep(0, 6))").await, "6\n");
}

async fn an_interrupted_await_does_not_resume(target: Target) {
    let place = persistent(target, false).await;
    let code =
        "import asyncio\ngo = asyncio.Event()\nprint('up')\nawait go.wait()\nprint('resumed')";
    let (stop, (sender, mut live)) = (CancellationToken::new(), tokio::sync::mpsc::channel(9));
    let call = place.call("execute_code", json!({"code": code})).cancel_on(&stop).stream_to(sender);
    let (result, _) =
        tokio::join!(call.into_future(), async { live.recv().await.map(|_| stop.cancel()) });
    assert_eq!((&result["status"], &result["state"]), (&json!("interrupted"), &json!("kept")));
    assert_eq!(place.py("go.set()\nawait asyncio.sleep(.1)").await, "");
}

async fn run_passes_arguments(target: Target) {
    let script = scratch_dir(&format!("arguments-{}", target.name())).join("a.py");
    std::fs::write(&script, "import sys; print(sys.argv[1:])").expect("a file");
    for place in [Place::new(target).await, persistent(target, false).await] {
        for (arguments, printed) in [
            (&["-n", "é $x", ""][..], "['-n', 'é $x', '']\n"),
            (&["--", "--json"], "['--json']\n"),
            (&["--json"], r#""output":"[]\n""#),
        ] {
            let output = place
                .errand()
                .arg("run")
                .arg(&script)
                .args(arguments)
                .output()
                .await
                .expect("it runs");
            assert!(String::from_utf8_lossy(&output.stdout).contains(printed), "{output:?}");
        }
    }
}
