//! What happens when errand, the sandbox or the network goes away.

use errand_fixtures::{
    Config, Namespace, Proxy, Sshd, SshdOptions, Suite, Target, eventually, sandbox_name,
};
use serde_json::json;

use crate::harness::{EVERY_BARE, EVERY_DRIVER, Place, Sleeper, assert_has, config_of, on, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[EVERY_DRIVER, EVERY_BARE].concat(),
        errands_sigkill_ends_a_command_a_job_and_a_script
    );
    on!(suite, EVERY_DRIVER, five_first_calls_open_one_sandbox);
    on!(
        suite,
        &[Target::Docker, Target::DockerBare, Target::Kubernetes],
        a_removed_container_is_lost_and_then_replaced
    );
    on!(suite, &[Target::Docker], an_image_that_cannot_start_leaves_no_container);
    on!(
        suite,
        &[Target::Ssh],
        a_stopped_sshd_is_lost_and_nothing_runs_on_the_host,
        a_silent_network_is_lost
    );
}

async fn errands_sigkill_ends_a_command_a_job_and_a_script(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let sleeps = [Sleeper::new(), Sleeper::new(), Sleeper::new()];
    let stubborn = |sleep| format!("trap '' TERM; setsid {sleep} & wait");
    let job = json!({"command": stubborn(&sleeps[0]), "background": true});
    assert_eq!(errand.call("terminal", job).await["error"], json!(null));
    errand.begin("terminal", json!({"command": stubborn(&sleeps[1])})).await;
    let code = format!(
        "import os\nos.symlink(os.path.dirname(__file__), 'temp')\nos.system(\"{}\")",
        stubborn(&sleeps[2])
    );
    errand.begin("execute_code", json!({"code": code})).await;
    for sleep in &sleeps {
        tokio::select! {
            () = sleep.started(&place) => {}
            reply = errand.next() => panic!("a call ended early: {reply}"),
        }
    }
    let scratch_exists = "[ -e \"$(dirname \"$(readlink temp)\")\" ]";
    // A confined session has a /tmp of its own, whose removal `confined.rs` checks.
    assert_eq!(place.holds(scratch_exists).await, target != Target::Confined);
    errand.child.kill().await.expect("errand dies");
    for sleep in &sleeps {
        sleep.gone(&place).await;
    }
    eventually("the temp dirs go", || async { !place.holds(scratch_exists).await }).await;
}

async fn five_first_calls_open_one_sandbox(target: Target) {
    let mut entries = target.config().await;
    entries.push(("terminal.container_persistent".into(), json!(false)));
    entries.push(("terminal.auto_source_bashrc".into(), json!(false)));
    let session = errand::Session::new(config_of(&entries)).expect("a session");
    let code = "import os; print(os.uname()[1], os.path.dirname(os.path.dirname(__file__)))";
    let calls = (0..5).map(|_| session.call("execute_code", json!({"code": code})).into_future());
    let results = futures::future::join_all(calls).await;
    assert!(results.iter().all(|result| result["status"] == "success" && result["output"] == results[0]["output"]), "{results:?}");
    session.close().await.expect("it closes");
}

async fn own_sandbox(target: Target, tag: &str) -> Config {
    let name = sandbox_name(&format!("{tag}-{}", target.name().replace('_', "-")));
    [target.config().await, vec![("terminal.sandbox".into(), json!(name))]].concat()
}

/// Starts a command and a job, lets `lose` take the backend away, and checks how both end.
async fn lose_during_a_command(place: &Place, sleep: &Sleeper, lose: impl Future<Output = ()>) {
    let job = place.ok("terminal", json!({"command": "read x", "background": true})).await;
    let command = format!("echo once >>~/{}; echo so far; {sleep}", place.dir.replace('/', "-"));
    let (result, ()) =
        tokio::join!(place.call("terminal", json!({"command": command})).into_future(), async {
            sleep.started(place).await;
            lose.await;
        });
    assert_eq!(
        (&result["error_kind"], &result["output"]),
        (&json!("backend_lost"), &json!("so far")),
        "{result}"
    );
    assert_has(&result["error"], "not repeated");
    let ended =
        place.ok("process", json!({"action": "wait", "session_id": job["session_id"]})).await;
    assert_eq!(ended["completion_reason"], "lost");
}

/// The next call reconnects with a notice, the state is kept, and the command ran once.
async fn carries_on(place: &Place) {
    let command = format!("echo $KEPT; cat ~/{}", place.dir.replace('/', "-"));
    let result = place.ok("terminal", json!({"command": command})).await;
    assert_eq!(result["output"], "yes\nonce");
    assert_has(&result["notice"], "connected again");
}

async fn a_removed_container_is_lost_and_then_replaced(target: Target) {
    let place = Place::built(own_sandbox(target, "lost").await, &[], |builder| builder).await;
    place.sh("KEPT=yes; cd").await;
    let id = place.backend().await.expect("a backend").facts().id.clone();
    lose_during_a_command(&place, &Sleeper::new(), async {
        if target == Target::Kubernetes {
            Namespace::shared().await.kubectl(&format!("delete pod {id} --wait=false")).await;
            return;
        }
        let removal =
            tokio::process::Command::new("docker").args(["rm", "--force", &id]).output().await;
        assert!(removal.expect("docker runs").status.success());
    })
    .await;
    carries_on(&place).await;
}

async fn an_image_that_cannot_start_leaves_no_container(target: Target) {
    let mut entries = own_sandbox(target, "broken").await;
    entries.push(("terminal.docker_extra_args".into(), json!(["--user", "nobody-of-this-name"])));
    let session = errand::Session::new(config_of(&entries)).expect("a session");
    let result = session.call("terminal", json!({"command": "true"})).await;
    assert_has(&result["error"], "nobody-of-this-name");
    let mut sandboxes = session.provider().list().await.expect("a list");
    sandboxes.retain(|sandbox| {
        sandbox.name.contains("broken") && sandbox.name.contains(errand_fixtures::run_id())
    });
    assert!(sandboxes.iter().all(|sandbox| sandbox.state == "data only"), "{sandboxes:?}");
}

async fn a_stopped_sshd_is_lost_and_nothing_runs_on_the_host(target: Target) {
    let server = Sshd::start(SshdOptions::default()).await;
    let place =
        Place::built([target.config().await, server.config()].concat(), &[], |builder| builder)
            .await;
    lose_during_a_command(&place, &Sleeper::new(), server.stop()).await;
    let mark = errand_fixtures::scratch_dir("host").join("ran");
    let result =
        place.call("terminal", json!({"command": format!("touch {}", mark.display())})).await;
    assert_eq!(result["error_kind"], "backend_unavailable", "{result}");
    assert!(text(&result["error"]).contains("127.0.0.1") && !mark.exists());
}

async fn a_silent_network_is_lost(target: Target) {
    let server = Sshd::start(SshdOptions::default()).await;
    let proxy = Proxy::start(server.port).await;
    let entries = [target.config().await, server.config_through(&proxy)].concat();
    let place =
        Place::built(entries, &[("terminal.silence_seconds", json!(4))], |builder| builder).await;
    place.sh("KEPT=yes").await;
    let sleep = Sleeper::new();
    lose_during_a_command(&place, &sleep, async { proxy.stall() }).await;
    proxy.resume();
    carries_on(&place).await;
    sleep.gone(&place).await;
}
