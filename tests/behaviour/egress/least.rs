//! The least of sandboxes: BusyBox, with no Python, a read-only root and a plain user.

use errand_fixtures::{Suite, Target, eventually};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::outside::Outside;
use crate::harness::{Place, assert_has, config_of, on};

pub fn add(suite: &mut Suite) {
    on!(suite, &[Target::Busybox], it_has_checkpoints_egress_ports_and_lasting_jobs);
}

async fn it_has_checkpoints_egress_ports_and_lasting_jobs(target: Target) {
    let outside = Outside::start().await;
    let settings = [
        ("terminal.docker_extra_args", json!(["--user", "4321"])),
        ("terminal.container_persistent", json!(true)),
        ("checkpoints.enabled", json!(true)),
    ];
    let place = outside.place(target, &settings).await;
    let poor = "id -u; command -v python3 python; awk '$2 == \"/\" { print substr($4, 1, 3) }' /proc/mounts";
    assert_eq!(place.sh(poor).await, "4321\nro,");

    place.sh(&outside.fill("wget -qO index.html http://<plain>/")).await;
    let refused = json!({"command": outside.fill("wget -qO- http://<closed>/")});
    assert_has(&place.call("terminal", refused).await["output"], "403");
    assert_eq!(outside.seen("closed"), [""; 0]);

    place.sh("rm index.html; touch stray").await;
    place.undo().await.expect("it is undone");
    assert_eq!(place.sh("ls; cat index.html").await, "client.py\nindex.html\nhello");

    let command = "httpd -f -vv -p 127.0.0.1:8000";
    let server = json!({"command": command, "background": true, "persist_on_release": true});
    let id = place.ok("terminal", server).await["session_id"].clone();
    place.close().await.expect("it closes");

    let session = errand::Session::new(config_of(&place.entries)).expect("a session");
    let place = Place { session, ..place };
    let forward = place.forward(8000).await.expect("a forward");
    eventually("the lasting server answers", async || {
        let mut stream = TcpStream::connect(forward.address()).await.expect("a connection");
        let mut page = String::new();
        let _ = stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await;
        stream.read_to_string(&mut page).await.is_ok() && page.ends_with("hello")
    })
    .await;
    let killed = place.ok("process", json!({"action": "kill", "session_id": id})).await;
    assert_eq!(killed["status"], "killed");
    assert_has(&killed["output"], "response:200");
}
