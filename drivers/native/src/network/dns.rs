//! The DNS server on 127.0.0.1. It knows the published names, and asks no server outside the sandbox.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use errand_contract::network::Lookup;
use errand_contract::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rustix::net::{AddressFamily, SocketType};
use simple_dns::rdata::{PTR, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;
use tokio::sync::mpsc;

use super::names::Names;
use super::neighbours::{MAX_QUERY, QuerySocket};

/// The most names that may wait for a lookup, and the most queries for each name. Further queries
/// are dropped, and their clients retry.
pub(super) const MAX_WAITING: usize = 1024;
const TTL_SECONDS: u32 = 5;
/// Where Docker answers for the services of a Compose project.
const ENGINE: &str = "127.0.0.11";
const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);

/// A client's address on the loopback, and its DNS message.
type Query = (SocketAddr, Vec<u8>);

pub(super) struct Server {
    socket: UdpSocket,
    names: Arc<Mutex<Names>>,
    asked: mpsc::Sender<Lookup>,
    waiting: Mutex<HashMap<String, Vec<Query>>>,
    host_name: String,
    /// Whether clients also ask the container engine's DNS server.
    has_engine: bool,
    /// Set if other sessions may have the same loopback.
    mailbox: Option<QuerySocket>,
}

impl Server {
    pub fn new(
        names: Arc<Mutex<Names>>,
        asked: mpsc::Sender<Lookup>,
        is_shared: bool,
    ) -> Result<Self> {
        let has_engine = check_resolver()?;
        let socket = bind().map_err(|why| Error::io("cannot open port 53", &why))?;
        let mailbox = is_shared.then(QuerySocket::open).transpose();
        let mailbox = mailbox.map_err(|why| Error::io("cannot share the sandbox's DNS", &why))?;
        names.lock().block = mailbox.as_ref().map_or(0, |mailbox| mailbox.block);
        let host_name = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        Ok(Self { socket, names, asked, waiting: Mutex::default(), host_name, has_engine, mailbox })
    }

    pub async fn serve(self: Arc<Self>) {
        let from_clients = async {
            let mut buffer = [0; MAX_QUERY];
            loop {
                let Ok((length, client)) = self.socket.recv_from(&mut buffer).await else {
                    continue;
                };
                let query = (client, buffer[..length].to_vec());
                match &self.mailbox {
                    // musl asks both servers at once and takes the first answer, so stay silent if
                    // the engine knows the name.
                    _ if self.has_engine && engine_answers(&query.1).await => {}
                    Some(mailbox) if mailbox.pass_to_its_session(&query).await => {}
                    _ => self.take(query).await,
                }
            }
        };
        let from_neighbours = async {
            while let Some(mailbox) = &self.mailbox {
                self.take(mailbox.receive().await).await;
            }
        };
        tokio::join!(from_clients, from_neighbours);
    }

    /// Answers the queries that wait for `name`.
    pub async fn settle(&self, name: &str, address: Option<Ipv4Addr>) {
        let address = address.or(self.is_own(name).then_some(Ipv4Addr::LOCALHOST));
        let queries = self.waiting.lock().remove(name).unwrap_or_default();
        for query in queries {
            self.reply(&query, address.map(|address| vec![RData::A(address.into())])).await;
        }
    }

    fn is_own(&self, name: &str) -> bool {
        name == self.host_name || name == "localhost" || name.ends_with(".localhost")
    }

    async fn take(&self, query: Query) {
        let Some((name, kind)) = question(&query.1) else { return };
        let records = match kind {
            // Names have no IPv6 address, but AAAA and A must agree on whether a name exists.
            QTYPE::TYPE(TYPE::A | TYPE::AAAA) | QTYPE::ANY => {
                let known = self.names.lock().address_of(&name);
                let Some(address) = known else { return self.wait(name, query) };
                Some(vec![RData::A(address.into())])
            }
            QTYPE::TYPE(TYPE::PTR) => {
                let names = self.names.lock();
                let found = reversed(&name).and_then(|address| names.name_of(address));
                found.map(|name| vec![RData::PTR(PTR(Name::new_unchecked(name).into_owned()))])
            }
            // Browsers and apt ask for these along with every address, and work without them.
            QTYPE::TYPE(TYPE::HTTPS | TYPE::SVCB | TYPE::CNAME) => Some(Vec::new()),
            QTYPE::TYPE(TYPE::SRV) if name.starts_with("_http") => Some(Vec::new()),
            QTYPE::TYPE(other) => {
                let _ = self.asked.try_send(Lookup::Record(format!("{other:?}"), name));
                Some(Vec::new())
            }
            _ => Some(Vec::new()),
        };
        self.reply(&query, records).await;
    }

    fn wait(&self, name: String, query: Query) {
        let mut waiting = self.waiting.lock();
        let lookup = if self.is_own(&name) { Lookup::OwnName } else { Lookup::Address };
        if let Some(queries) = waiting.get_mut(&name) {
            queries.extend((queries.len() < MAX_WAITING).then_some(query));
        } else if waiting.len() < MAX_WAITING && self.asked.try_send(lookup(name.clone())).is_ok() {
            waiting.insert(name, vec![query]);
        }
    }

    /// Answers a query. `records` is `None` if the name does not exist. Records of a type that was
    /// not asked for are left out.
    async fn reply(&self, (client, message): &Query, records: Option<Vec<RData<'_>>>) {
        let Ok(query) = Packet::parse(message) else { return };
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        if records.is_none() {
            *reply.rcode_mut() = RCODE::NameError;
        }
        reply.questions.extend(query.questions.into_iter().take(1));
        for question in &reply.questions {
            let record = |data: &RData<'_>| {
                let data = data.clone().into_owned();
                ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data)
            };
            let all = records.iter().flatten().map(record);
            reply.answers.extend(all.filter(|record| record.match_qtype(question.qtype)));
        }
        if let Ok(bytes) = reply.build_bytes_vec_compressed() {
            let _ = self.socket.send_to(&bytes, client).await;
        }
    }
}

/// The name, in lower case, and the type that a message asks for.
fn question(message: &[u8]) -> Option<(String, QTYPE)> {
    let packet = Packet::parse(message).ok().filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
    let question = packet.questions.first()?;
    let labels = Vec::from_iter(question.qname.as_bytes().map(String::from_utf8_lossy));
    Some((labels.join(".").to_ascii_lowercase(), question.qtype))
}

fn reversed(name: &str) -> Option<Ipv4Addr> {
    let address: Ipv4Addr = name.strip_suffix(".in-addr.arpa")?.parse().ok()?;
    Some(address.to_bits().swap_bytes().into())
}

async fn engine_answers(query: &[u8]) -> bool {
    let ask = async {
        let (socket, mut reply) =
            (UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await?, [0; MAX_QUERY]);
        socket.send_to(query, (ENGINE, 53)).await?;
        let length = socket.recv(&mut reply).await?;
        io::Result::Ok(Packet::parse(&reply[..length]).is_ok_and(|it| it.rcode() == RCODE::NoError))
    };
    matches!(tokio::time::timeout(ENGINE_TIMEOUT, ask).await, Ok(Ok(true)))
}

/// Checks that `/etc/resolv.conf` sends queries to this server. Resolvers ask its servers in turn,
/// or 127.0.0.1 if it has none. Returns whether the engine's server comes before this one.
fn check_resolver() -> Result<bool> {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    match Vec::from_iter(
        text.lines().filter_map(|line| line.strip_prefix("nameserver")).map(str::trim),
    )[..]
    {
        [] | ["127.0.0.1", ..] => Ok(false),
        [ENGINE, "127.0.0.1", ..] => Ok(true),
        [other, ..] => {
            let why = format!("/etc/resolv.conf names {other:.50}, and not 127.0.0.1");
            Err(Error::new(ErrorKind::Unsupported, why))
        }
    }
}

/// Each session of a container binds the port. The kernel gives the queries to one of them, and
/// to another when that one has ended.
fn bind() -> io::Result<UdpSocket> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    // Enlarge the receive buffer, so that a burst of lookups does not overflow it.
    let _ = rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 1 << 20);
    rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 53)))?;
    UdpSocket::from_std(socket.into())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const QUERY: &[u8] = b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x01A\x04Test\0\0\x01\0\x01";

    #[test]
    fn a_question_has_one_spelling() {
        assert_eq!(question(QUERY), Some(("a.test".into(), QTYPE::TYPE(TYPE::A))));
        assert_eq!(reversed("7.0.64.127.in-addr.arpa"), Some(Ipv4Addr::new(127, 64, 0, 7)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 4096, ..Default::default() })]

        #[test]
        fn a_damaged_query_gives_a_short_name_or_none(
            changes in vec((0..QUERY.len(), any::<u8>()), 1..4),
            rest in vec(any::<u8>(), 0..40),
        ) {
            let mut message = [QUERY, &rest].concat();
            changes.into_iter().for_each(|(at, byte)| message[at] = byte);
            prop_assert!(question(&message).is_none_or(|(name, _)| name.chars().count() < 256));
        }
    }
}
