//! Ports of a target, on the host.

use std::net::SocketAddr;

use errand::ErrorKind;
use errand_fixtures::{Suite, Target};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::harness::{EVERY_BARE, EVERY_DRIVER, Place, on, text};

/// Reads to the end, and sends it all back reversed.
const SERVER: &str = r#"import socket, socketserver as s
class Reverse(s.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read()[::-1])
class Server(s.ThreadingTCPServer): request_queue_size = 64
server = Server(("127.0.0.1", 0), Reverse)
print("port", server.server_address[1], "is open")
server.serve_forever()"#;

pub fn add(suite: &mut Suite) {
    on!(suite, EVERY_DRIVER, bytes_and_ends_of_input_pass);
    on!(suite, &[Target::Docker], the_command_prints_its_address_with_the_network_off);
    on!(suite, &[Target::Confined], the_command_can_run_the_server_too);
    on!(suite, EVERY_BARE, a_bare_target_is_refused);
}

async fn start_server(place: &Place) -> u16 {
    let job = place
        .ok("terminal", json!({"command": format!("python3 -c '{SERVER}'"), "background": true}))
        .await;
    let up = place
        .ok(
            "process",
            json!({"action": "wait", "session_id": job["session_id"], "pattern": "is open"}),
        )
        .await;
    text(&up["output"]).split(' ').nth(1).and_then(|port| port.parse().ok()).expect("a port")
}

async fn exchange(address: SocketAddr, data: &[u8]) -> std::io::Result<Vec<u8>> {
    let (mut stream, mut reply) = (TcpStream::connect(address).await?, Vec::new());
    stream.write_all(data).await?;
    stream.shutdown().await?;
    stream.read_to_end(&mut reply).await.map(|_| reply)
}

async fn bytes_and_ends_of_input_pass(target: Target) {
    let place = Place::new(target).await;
    let forward = place.forward(start_server(&place).await).await.expect("a forward");
    let address = forward.address();
    assert!(address.ip().is_loopback());
    let one = async |size: usize| {
        let data = Vec::from_iter((0..size).map(|at| (at % 251) as u8));
        assert!(
            exchange(address, &data).await.expect("a reply").iter().eq(data.iter().rev()),
            "{size}"
        );
    };
    futures::future::join_all((0..23).map(|power| one(1 << power))).await;

    let nowhere = place.forward(9).await.expect("a forward");
    assert!(exchange(nowhere.address(), b"a").await.unwrap_or_default().is_empty());
    let mut open = TcpStream::connect(address).await.expect("a connection");
    forward.close().await;
    assert_eq!(open.read(&mut [0]).await.unwrap_or(0), 0);
    place.close().await.expect("it closes");
    assert_eq!(place.forward(80).await.expect_err("it is closed").kind(), ErrorKind::Unavailable);
}

async fn the_command_prints_its_address_with_the_network_off(target: Target) {
    let own = [
        ("terminal.docker_network", json!(false)),
        ("terminal.sandbox", json!(errand_fixtures::sandbox_name("forward"))),
    ];
    let place = Place::with(target, &own).await;
    let port = start_server(&place).await.to_string();
    let mut errand = place.errand().args(["forward", &port]).spawn().expect("it starts");
    let line = BufReader::new(errand.stdout.take().expect("a pipe")).lines().next_line().await;
    let address = line.expect("output").expect("a line").parse().expect("an address");
    assert_eq!(exchange(address, b"abc").await.expect("a reply"), b"cba");
}

async fn the_command_can_run_the_server_too(target: Target) {
    let (place, server) = (Place::new(target).await, SERVER.replace(", 0)", ", 8000)"));
    let words = ["forward", "8000", "--", "python3", "-uc", &server];
    let mut errand = place.errand().args(words).spawn().expect("it starts");
    let mut lines = BufReader::new(errand.stdout.take().expect("a pipe")).lines();
    let address = lines.next_line().await.expect("output").expect("a line");
    assert_eq!(lines.next_line().await.expect("output").expect("a line"), "port 8000 is open");
    let address = address.parse().expect("an address");
    assert_eq!(exchange(address, b"abc").await.expect("a reply"), b"cba");
}

async fn a_bare_target_is_refused(target: Target) {
    let refusal = Place::new(target).await.forward(80).await.expect_err("a refusal");
    assert_eq!(refusal.kind(), ErrorKind::Unsupported, "{refusal}");
}
