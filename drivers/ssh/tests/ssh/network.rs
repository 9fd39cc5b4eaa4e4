//! Connections that are refused, slow, silent or cut.

use std::time::Duration;

use errand_core::{ErrorKind, Exit, Stdin};
use errand_fixtures::{Proxy, eventually};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::{Client, output, server, sh};

crate::tests![
    a_closed_port_is_one_clear_error,
    a_server_that_never_greets_times_out,
    the_resident_layer_uses_one_connection,
    an_unread_process_stalls_no_other,
    a_cut_is_a_loss_and_a_new_open_works,
    keep_alives_hold_an_idle_connection_and_find_a_dead_one,
];

async fn proxied(resident: &str) -> (Client, Proxy) {
    let sshd = server().await;
    let proxy = Proxy::start(sshd.port).await;
    let mut client = Client::of(sshd);
    client.set("terminal.ssh_port", &proxy.port.to_string()).set("terminal.resident", resident);
    (client, proxy)
}

async fn a_closed_port_is_one_clear_error() {
    // Bound and not listening, so that nothing else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let port = socket.local_addr().expect("a bound socket").port().to_string();
    let mut client = Client::of(server().await);
    client
        .set("terminal.ssh_port", &port)
        .fails_with(&["cannot reach", &port, "refused", "terminal.ssh_host"])
        .await;
}

async fn a_server_that_never_greets_times_out() {
    let (client, proxy) = proxied("true").await;
    proxy.stall();
    client.write("config", "ConnectTimeout 1");
    client.fails_with(&["no answer in 1 s"]).await;
}

async fn the_resident_layer_uses_one_connection() {
    let (client, proxy) = proxied("true").await;
    proxy.set_round_trip(Duration::from_millis(40));
    let backend = client.backend().await;
    assert_eq!(join_all((0..20).map(|_| output(&backend, "echo x"))).await, ["x\n"; 20]);
    assert_eq!(proxy.connections(), 1);
}

async fn an_unread_process_stalls_no_other() {
    for resident in ["true", "false"] {
        let backend = proxied(resident).await;
        let (backend, _proxy) = (backend.0.backend().await, backend.1);
        let mut request = sh("read line; echo $line");
        request.stdin = Stdin::Piped;
        let mut earlier = backend.exec(request).await.expect("it starts");
        let done = format!("{}/done", backend.facts().scratch_dir);
        let flood = sh(&format!("head -c 60000000 /dev/zero; : >{done}"));
        let mut flood = backend.exec(flood).await.expect("it starts");
        assert_eq!(
            output(&backend, &format!("sleep 2; test -e {done} || echo held")).await,
            "held\n"
        );

        earlier.stdin.as_mut().expect("a pipe").write_all(b"heard\n").await.expect("it reads");
        let mut line = [0; 6];
        earlier.stdout.read_exact(&mut line).await.expect("it answers");
        assert_eq!(&line, b"heard\n");
        let all = tokio::io::copy(&mut flood.stdout, &mut tokio::io::sink()).await;
        assert_eq!(all.expect("nothing was lost"), 60_000_000);
    }
}

async fn a_cut_is_a_loss_and_a_new_open_works() {
    for resident in ["true", "false"] {
        let (client, proxy) = proxied(resident).await;
        let backend = client.backend().await;
        let sleeper = backend.exec(sh("exec sleep 987")).await.expect("it starts");
        proxy.cut();
        assert_eq!(sleeper.control.wait().await.exit, Exit::Lost);
        eventually("the backend knows", || async { backend.is_lost() }).await;
        assert_eq!(backend.exec(sh("true")).await.err().map(|e| e.kind()), Some(ErrorKind::Lost));

        let again = client.backend().await;
        let scratch = &backend.facts().scratch_dir;
        let left = format!("kill -0 {} 2>/dev/null || test -e {scratch} || echo gone", sleeper.pid);
        eventually("nothing is left", || async { output(&again, &left).await == "gone\n" }).await;
    }
}

/// The bare layer has no heartbeat of its own, so this is the driver's doing.
async fn keep_alives_hold_an_idle_connection_and_find_a_dead_one() {
    let (client, proxy) = proxied("false").await;
    client.write("config", "ServerAliveInterval 1\nServerAliveCountMax 4");
    let backend = client.backend().await;
    let sleeper = backend.exec(sh("sleep 600")).await.expect("it starts");
    assert_eq!(output(&backend, "sleep 8; echo awake").await, "awake\n");
    proxy.stall();
    assert_eq!(sleeper.control.wait().await.exit, Exit::Lost);
}
