//! Many sessions in one process, each with a pod of its own, and errand inside a cluster.

#[expect(dead_code, reason = "the example's main is not called")]
#[path = "../../examples/fleet.rs"]
mod example;

use std::collections::HashSet;

use errand::{CancellationToken, Event, Session};
use errand_fixtures::{Namespace, Suite, Target, eventually};
use futures::StreamExt;
use futures::future::join_all;
use serde_json::json;

use crate::harness::{config_of, errand, text};

pub fn add(suite: &mut Suite) {
    let on = &[Target::Kubernetes];
    suite.on(on, "fleet::thirty_sessions_each_have_a_pod_and_leave_none", |_| thirty_sessions());
    suite
        .on(on, "fleet::the_example_bounds_its_sessions_and_cleans_up_when_stopped", |_| stopped());
    suite.on(on, "fleet::the_pod_of_a_killed_errand_ends_and_is_swept", |_| killed());
    suite.on(on, "fleet::inside_a_pod_the_service_account_serves", |_| in_cluster());
}

async fn thirty_sessions() {
    let namespace = Namespace::create().await;
    let config = config_of(&namespace.config())
        .set("terminal.container_persistent", false)
        .set("terminal.silence_seconds", 120);
    let sessions: Vec<_> =
        (0..30).map(|_| Session::new(config.clone()).expect("a session")).collect();
    let each = async |script: fn(usize) -> String| {
        let run = async |(n, session): (usize, &Session)| {
            let result = session.call("execute_code", json!({"code": script(n)})).await;
            assert_eq!(result["status"], "success", "{result}");
            text(&result["output"]).trim().to_owned()
        };
        join_all(sessions.iter().enumerate().map(run)).await
    };

    let hosts = each(|n| {
        format!(
            "import hermes_tools as t, os\nt.write_file('/workspace/{n}', '')\nprint(os.uname()[1])"
        )
    });
    let hosts: HashSet<_> = hosts.await.into_iter().collect();
    assert_eq!(hosts.len(), 30);
    assert_eq!(hosts, namespace.pods().await.into_iter().collect());
    let seen =
        each(|_| "import hermes_tools as t\nprint(t.terminal('ls /workspace')['output'])".into());
    assert_eq!(seen.await, (0..30).map(|n| n.to_string()).collect::<Vec<_>>());

    let (mut own, mut others) = (sessions[0].events(), sessions[1].events());
    let job = json!({"command": "true", "background": true, "notify_on_complete": true});
    let job = sessions[0].call("terminal", job).await;
    assert!(
        matches!(own.next().await, Some(Event::Job(it)) if it["session_id"] == job["session_id"])
    );
    let listed = sessions[1].call("process", json!({"action": "list"})).await;
    assert_eq!((&listed["processes"], &listed["notifications"]), (&json!([]), &json!(null)));
    assert!(futures::poll!(others.next()).is_pending());

    for closed in join_all(sessions.iter().map(Session::close)).await {
        closed.expect("a session closes");
    }
    eventually("no pod is left", || async { namespace.pods().await.is_empty() }).await;
    // Four requests a session, whatever it runs, and one sweep for all.
    let expected = [
        ("create pods", 30),
        ("watch pods", 30),
        ("get pods/exec", 30),
        ("delete pods", 30),
        ("list pods", 1),
    ];
    assert_eq!(namespace.requests(), expected.map(|(kind, count)| (kind.to_owned(), count)).into());
}

async fn stopped() {
    let namespace = Namespace::create().await;
    let task = |n| {
        let code = if n == 0 { "print('quick')" } else { "import time; time.sleep(600)" };
        example::Task { name: format!("task {n}"), code: code.into() }
    };
    let stop = CancellationToken::new();
    let run =
        example::run(config_of(&namespace.config()), (0..9).map(task).collect(), 2, stop.clone());
    let mut run = std::pin::pin!(run);
    let first = run.next().await.expect("a result");
    assert_eq!((&first["task"], &first["result"]["output"]), (&json!("task 0"), &json!("quick\n")));

    let interrupt = async {
        let made = || async { namespace.requests()["create pods"] == 3 };
        eventually("the third pod is starting", made).await;
        stop.cancel();
    };
    let (rest, ()) = tokio::join!(run.collect::<Vec<_>>(), interrupt);
    assert_eq!(rest.len(), 2, "{rest:?}");
    assert!(rest.iter().all(|line| line["result"]["status"] == "interrupted"), "{rest:?}");
    // The program may exit here, so every pod must have been deleted already.
    assert_eq!(namespace.requests()["delete pods"], 3);
    eventually("no pod is left", || async { namespace.pods().await.is_empty() }).await;
}

async fn killed() {
    let namespace = Namespace::create().await;
    let mut entries = namespace.config();
    entries.push(("terminal.container_persistent".into(), json!(false)));
    entries.push(("terminal.lifetime_seconds".into(), json!(2)));
    let command = "nohup sleep 600 >/dev/null 2>&1 & echo up; sleep 600";
    let mut child =
        errand(&entries).args(["exec", "--", "sh", "-c", command]).spawn().expect("errand");
    let mut stdout = child.stdout.take().expect("a pipe");
    tokio::io::AsyncReadExt::read_u8(&mut stdout).await.expect("the command runs");
    child.kill().await.expect("errand dies");

    let phases = || namespace.kubectl("get pods --output=jsonpath={.items[*].status.phase}");
    eventually("the pod ends itself", || async { phases().await == "Succeeded" }).await;
    let next = errand(&entries).args(["exec", "--", "true"]).output().await.expect("errand");
    assert!(next.status.success(), "{next:?}");
    eventually("no pod is left", || async { namespace.pods().await.is_empty() }).await;
}

/// The cluster has no service proxy, so the pod shares the node's network to reach the server.
async fn in_cluster() {
    let namespace = Namespace::create().await;
    let image = "localhost/errand-test:debian";
    let line = format!(
        "/errand --backend kubernetes --set terminal.kubernetes_image={image} exec -- uname -n"
    );
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"}, "spec": {
        "serviceAccountName": "errand",
        "restartPolicy": "Never",
        "hostNetwork": true,
        "volumes": [{"name": "errand", "hostPath": {"path": env!("CARGO_BIN_EXE_errand")}}],
        "containers": [{
            "name": "agent",
            "image": image,
            "command": Vec::from_iter(line.split(' ')),
            "volumeMounts": [{"name": "errand", "mountPath": "/errand", "readOnly": true}],
            "env": [
                {"name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1"},
                {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
            ],
        }],
    }});
    namespace.apply(&pod.to_string()).await;
    let phase = || namespace.kubectl("get pod agent --output=jsonpath={.status.phase}");
    // Two pods start in turn, perhaps behind thirty others, so only the suite's ceiling applies.
    while !matches!(&*phase().await, "Succeeded" | "Failed") {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    let (log, pods) = (namespace.kubectl("logs agent").await, namespace.pods().await);
    assert_eq!((&*phase().await, pods.len()), ("Succeeded", 2), "{log}");
    assert!(log.lines().any(|line| line == pods[1]), "{log}");
}
