//! Linux's tables of sockets, in `/proc/net`.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

/// How long the TCP table is cached. Reading it takes milliseconds.
const FRESH: Duration = Duration::from_millis(250);

/// A socket's own port, its peer's port, and its inode, which is 0 once no process holds it.
type Row = (u16, u16, u64);
type Ports = HashSet<(u16, u16)>;

/// The rows for both versions of IP, since a client may reach 127.0.0.1 from either.
fn rows(protocol: &str) -> Option<Vec<Row>> {
    let read = |version| std::fs::read_to_string(format!("/proc/net/{protocol}{version}"));
    let text = read("").ok()? + &read("6").unwrap_or_default();
    let row = |line: &str| {
        let mut fields = line.split_whitespace().skip(1);
        let mut port = || u16::from_str_radix(fields.next()?.split_once(':')?.1, 16).ok();
        Some((port()?, port()?, fields.nth(6)?.parse().ok()?))
    };
    Some(text.lines().filter_map(row).collect())
}

/// Whether a process holds the TCP socket with these ports. `None` if this system does not tell.
pub(super) async fn is_held(own_port: u16, peer_port: u16) -> Option<bool> {
    static LAST: Mutex<Option<(Instant, Option<Ports>)>> = Mutex::const_new(None);
    let mut last = LAST.lock().await;
    if last.as_ref().is_none_or(|(at, _)| at.elapsed() > FRESH) {
        let held = |rows: Vec<Row>| {
            rows.into_iter().filter(|row| row.2 != 0).map(|row| (row.0, row.1)).collect()
        };
        let ports = tokio::task::spawn_blocking(move || rows("tcp").map(held)).await;
        *last = Some((Instant::now(), ports.ok()?));
    }
    Some(last.as_ref()?.1.as_ref()?.contains(&(own_port, peer_port)))
}

/// The inode of the UDP socket that has this port.
pub(crate) fn udp_socket_at(port: u16) -> Option<u64> {
    rows("udp")?.into_iter().find(|row| row.0 == port).map(|row| row.2)
}
