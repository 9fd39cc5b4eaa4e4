//! Many sessions in one process, each with a pod of its own, and errand inside a cluster.

#[expect(dead_code, reason = "the example's main is not called")]
#[path = "../../examples/fleet.rs"]
mod example;

use std::collections::HashSet;

use errand::{CancellationToken, Session};
use errand_fixtures::{Namespace, Suite, Target, eventually};
use futures::StreamExt;
use futures::future::join_all;
use serde_json::json;

use crate::harness::{config_file, config_of, errand, text};

pub fn add(suite: &mut Suite) {
    let on = &[Target::Kubernetes];
    suite.on(on, "fleet::thirty_sessions_each_have_a_pod_and_leave_none", |_| thirty_sessions());
    suite.on(on, "fleet::the_example_bounds_its_sessions_and_cleans_up_when_stopped", |_| stopped());
    suite.on(on, "fleet::the_pod_of_a_killed_errand_ends_and_is_swept", |_| killed());
    suite.on(on, "fleet::inside_a_pod_the_service_account_serves", |_| in_cluster());
}

async fn thirty_sessions() {
    let namespace = Namespace::create().await;
    let config = config_of(&namespace.config())
        .set("terminal.container_persistent", false)
        .set("terminal.silence_seconds", 120);
    let sessions: Vec<_> = (0..30).map(|_| Session::new(config.clone()).expect("a session")).collect();
    let each = async |script: fn(usize) -> String| {
        let run = async |(n, session): (usize, &Session)| {
            let result = session.call("execute_code", json!({"code": script(n)})).await;
            assert_eq!(result["status"], "success", "{result}");
            text(&result["output"]).trim().to_owned()
        };
        join_all(sessions.iter().enumerate().map(run)).await
    };

    let hosts = each(|n| {
        format!("import hermes_tools as t, os\nt.write_file('/workspace/{n}', '')\nprint(os.uname()[1])")
    });
    let hosts: HashSet<_> = hosts.await.into_iter().collect();
    assert_eq!(hosts.len(), 30);
    assert_eq!(hosts, namespace.pods().await.into_iter().collect());
    let seen = each(|_| "import hermes_tools as t\nprint(t.terminal('ls /workspace')['output'])".into());
    assert_eq!(seen.await, (0..30).map(|n| n.to_string()).collect::<Vec<_>>());

    let job = json!({"command": "sleep 600", "background": true});
    assert!(!sessions[0].call("terminal", job).await.is_error());
    let others = sessions[1].call("process", json!({"action": "list"})).await;
    assert_eq!(others["processes"], json!([]));

    for closed in join_all(sessions.iter().map(Session::close)).await {
        closed.expect("a session closes");
    }
    eventually("no pod is left", || async { namespace.pods().await.is_empty() }).await;
}

async fn stopped() {
    let namespace = Namespace::create().await;
    let task = |n| {
        let code = if n == 0 { "print('quick')" } else { "import time; time.sleep(600)" };
        example::Task { name: format!("task {n}"), code: code.into() }
    };
    let stop = CancellationToken::new();
    let run = example::run(config_of(&namespace.config()), (0..9).map(task).collect(), 2, stop.clone());
    let mut run = std::pin::pin!(run);
    let first = run.next().await.expect("a result");
    assert_eq!((&first["task"], &first["result"]["output"]), (&json!("task 0"), &json!("quick\n")));

    // This starts the third task, whose pod is then still starting.
    assert!(futures::poll!(run.next()).is_pending());
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    stop.cancel();
    let rest: Vec<_> = run.collect().await;
    assert_eq!(rest.len(), 2, "{rest:?}");
    assert!(rest.iter().all(|line| line["result"]["status"] != "success"), "{rest:?}");
    eventually("no pod is left", || async { namespace.pods().await.is_empty() }).await;
}

async fn killed() {
    let namespace = Namespace::create().await;
    let mut entries = namespace.config();
    entries.push(("terminal.container_persistent".into(), json!(false)));
    entries.push(("terminal.lifetime_seconds".into(), json!(2)));
    let command = "nohup sleep 600 >/dev/null 2>&1 & echo up; sleep 600";
    let mut child = errand(&entries).args(["exec", "--", "sh", "-c", command]).spawn().expect("errand");
    let mut stdout = child.stdout.take().expect("a pipe");
    tokio::io::AsyncReadExt::read_u8(&mut stdout).await.expect("the command runs");
    child.kill().await.expect("errand dies");

    let phases = || namespace.kubectl("get pods --output=jsonpath={.items[*].status.phase}");
    eventually("the pod ends itself", || async { phases().await == "Succeeded" }).await;
    let next = errand(&entries).args(["exec", "--", "true"]).output().await.expect("errand");
    assert!(next.status.success(), "{next:?}");
    eventually("no pod is left", || async { namespace.pods().await.is_empty() }).await;
}

/// A private mount stands for the pod, with the real account's files where the kubelet puts them.
async fn in_cluster() {
    let namespace = Namespace::create().await;
    let mut entries = namespace.config();
    entries.retain(|(name, _)| name != "terminal.kubernetes_kubeconfig");
    let config = config_file(&entries);
    let script = r#"mount -t tmpfs tmpfs /var/run; dir=/var/run/secrets/kubernetes.io/serviceaccount
        mkdir -p $dir; cp "$2/ca.crt" $dir; printf %s "$TOKEN" >$dir/token; printf %s "$3" >$dir/namespace
        exec "$1" exec -- uname -n"#;
    let mut command = tokio::process::Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, "sh", env!("CARGO_BIN_EXE_errand")]);
    command.arg(&namespace.cluster_dir).arg(&namespace.name).env("TOKEN", &namespace.token);
    command.env("ERRAND_CONFIG", &config).env("HOME", config.parent().expect("a directory"));
    command.env_remove("KUBECONFIG").env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.env("KUBERNETES_SERVICE_PORT", namespace.port.to_string());
    let output = command.stdin(std::process::Stdio::null()).output().await.expect("unshare runs");
    assert_eq!([String::from_utf8_lossy(&output.stdout).trim()], *namespace.pods().await, "{output:?}");
}
