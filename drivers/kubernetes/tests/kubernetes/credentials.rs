//! Finding the cluster, and being a good client of it.

use std::time::{Duration, Instant};

use errand_core::ErrorKind;
use errand_fixtures::{Proxy, scratch_dir};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket};

use crate::owner::Owner;

crate::tests![
    kubeconfigs_are_found_and_merged_as_kubectl_does,
    a_credential_plugin_is_run,
    bad_credentials_and_a_dead_server_are_clear_errors,
    sessions_share_one_client,
    a_request_to_slow_down_is_obeyed,
    a_create_that_conflicts_on_a_quota_is_made_again,
];

fn served_at(owner: &Owner, server: String) -> Owner {
    let mut kubeconfig = owner.namespace.kubeconfig();
    kubeconfig["clusters"][0]["cluster"]["server"] = server.into();
    owner.with_kubeconfig(&kubeconfig)
}

async fn kubeconfigs_are_found_and_merged_as_kubectl_does() {
    let owner = Owner::new().await;
    let (name, home) = (&owner.namespace.name, scratch_dir(&owner.namespace.name));
    let write = |file: &str, config: Value| {
        std::fs::create_dir_all(home.join(".kube")).expect("a writable home");
        std::fs::write(home.join(file), config.to_string()).expect("a writable home");
        home.join(file).to_string_lossy().into_owned()
    };
    let plain = owner.with("kubernetes_kubeconfig", "").with("$HOME", home.to_string_lossy());
    let plain = plain.with("$KUBECONFIG", "").with("$KUBERNETES_SERVICE_HOST", "");
    plain.fails_with(&["there is no kubeconfig", ".kube/config"]).await;

    let usual = write(".kube/config", owner.namespace.kubeconfig());
    let endpoint = async |owner: &Owner| owner.provider().endpoint().await.expect("an endpoint");
    assert_eq!(
        endpoint(&plain).await,
        format!("namespace {name} of https://127.0.0.1:{}", owner.namespace.port)
    );

    let context = json!({"name": "other", "context": {"cluster": "test", "user": "errand", "namespace": "far"}});
    let extra = write("extra", json!({"contexts": [context]}));
    let merged = plain.with("$KUBECONFIG", format!("{extra}:/absent:{usual}"));
    merged.provider().list().await.expect("the merged files work");
    assert!(
        endpoint(&merged.with("kubernetes_context", "other")).await.starts_with("namespace far ")
    );
    merged.with("kubernetes_context", "typo").fails_with(&["typo", "kubernetes_context"]).await;
}

async fn a_credential_plugin_is_run() {
    let owner = Owner::new().await;
    let version = "client.authentication.k8s.io/v1";
    let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": owner.namespace.token}});
    let mut kubeconfig = owner.namespace.kubeconfig();
    let plugin =
        json!({"apiVersion": version, "command": "printf", "args": ["%s", answer.to_string()]});
    kubeconfig["users"][0]["user"] = json!({"exec": plugin});
    owner.with_kubeconfig(&kubeconfig).provider().list().await.expect("the plugin's token works");
}

async fn bad_credentials_and_a_dead_server_are_clear_errors() {
    let owner = Owner::new().await;
    let mut kubeconfig = owner.namespace.kubeconfig();
    kubeconfig["users"][0]["user"]["token"] = "stale".into();
    owner.with_kubeconfig(&kubeconfig).fails_with(&["Unauthorized", "Renew"]).await;

    // Bound and not listening, so that nothing else can take the port.
    let socket = TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let server = format!("https://{}", socket.local_addr().expect("a bound socket"));
    let error =
        served_at(&owner, server.clone()).fails_with(&[&server, "refused", "kubectl"]).await;
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}

async fn sessions_share_one_client() {
    let owner = Owner::new().await;
    let proxy = Proxy::start(owner.namespace.port).await;
    let owner = served_at(&owner, format!("https://127.0.0.1:{}", proxy.port));
    let providers: Vec<_> = (0..20).map(|_| owner.provider()).collect();
    for provider in &providers {
        provider.list().await.expect("a list");
    }
    // A request may come before the last one's connection is back in the pool.
    assert!(proxy.connections() < 5, "{} connections", proxy.connections());
}

/// A stand-in, since a real server says 429 only under a load that would starve the other tests.
async fn a_request_to_slow_down_is_obeyed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let server = format!("http://{}", listener.local_addr().expect("a bound socket"));
    let provider = served_at(&Owner::new().await, server).provider();
    let serve = async {
        let mut arrivals = Vec::new();
        for status in ["429 Too Many Requests\r\nRetry-After: 2", "200 OK", "200 OK"] {
            let mut stream = BufReader::new(listener.accept().await.expect("a client").0);
            let mut head = String::new();
            while stream.read_line(&mut head).await.expect("a request") > 2 {}
            arrivals.push(Instant::now());
            let answer = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{{\"items\": []}}");
            stream.write_all(answer.as_bytes()).await.expect("the client listens");
        }
        arrivals
    };
    let (listed, arrivals) = tokio::join!(async { provider.list().await.expect("a list") }, serve);
    assert!(listed.is_empty() && arrivals[1] - arrivals[0] >= Duration::from_secs(2));
}

/// A stand-in, since it takes several API servers to conflict on a quota.
async fn a_create_that_conflicts_on_a_quota_is_made_again() {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let server = format!("http://{}", listener.local_addr().expect("a bound socket"));
    let owner = served_at(&Owner::new().await, server).with("container_persistent", false);
    let conflict = (409, "Conflict", "Operation cannot be fulfilled on resourcequotas \"errand\"");
    let mut refusals = [conflict; 6].into_iter().chain([(403, "Forbidden", "the last reply")]);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while stream.read_line(&mut head).await.expect("a request") > 2 {}
            let refusal = head.starts_with("POST").then(|| refusals.next()).flatten();
            let (code, reason, message) = refusal.unwrap_or((404, "NotFound", "nothing"));
            let status = json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message});
            let answer = format!("HTTP/1.1 {code} \r\nConnection: close\r\n\r\n{status}");
            stream.write_all(answer.as_bytes()).await.expect("the client listens");
            stream.shutdown().await.expect("the client listens");
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
        }
    });
    owner.fails_with(&["the last reply"]).await;
}
