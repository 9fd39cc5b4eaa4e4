//! Decides which names exist in the sandbox, and on which ports.

use std::collections::VecDeque;
use std::sync::Arc;

use errand_core::network::{Lookup, Network};
use futures::StreamExt;
use parking_lot::Mutex;
use regex::Regex;
use url::Host;

use super::Egress;
use crate::network::{Destination, parse_host};
use crate::targets::{Report, Reporter};

/// The most names that are published at once, since each holds a listener for each of its ports.
/// Beyond this, the oldest name is withdrawn until it is looked up again.
const MAX_NAMES: usize = 1024;
const PARALLEL_LOOKUPS: usize = 32;
const LOCALHOST: &str = "localhost";

pub(super) struct Names {
    network: Arc<dyn Network>,
    egress: Arc<Egress>,
    report: Reporter,
    are_served: bool,
    /// Oldest first, and without `localhost`.
    published: Mutex<VecDeque<Name>>,
    /// Held from reading the list until the sandbox has the answer, so that a stale answer cannot
    /// arrive after a change to the list.
    turn: tokio::sync::RwLock<()>,
}

#[derive(Clone)]
struct Name {
    text: String,
    /// Whether the name also refers to the sandbox itself, as `localhost` does.
    is_own: bool,
}

impl Names {
    /// Starts serving DNS. If the sandbox does not permit that, the session is told, and programs
    /// can use only the proxy.
    pub async fn start(
        network: Arc<dyn Network>,
        egress: Arc<Egress>,
        report: Reporter,
    ) -> Arc<Self> {
        let served = network.serve_dns().await;
        if let Some(why) = served.as_ref().err().filter(|_| !egress.rules.allowed().is_empty()) {
            report(Report::Refusal(format!(
                "Only programs that use $HTTPS_PROXY reach the allowed hosts, since errand cannot \
                 serve DNS in this sandbox ({why}). A container from an older errand needs \
                 removing, and a setuid Apptainer needs --userns in terminal.singularity_extra_args."
            )));
        }
        let (published, turn) = Default::default();
        let names = Self { network, egress, report, are_served: served.is_ok(), published, turn };
        if !names.ports_of(&localhost()).is_empty() {
            names.publish(&localhost()).await;
        }
        Arc::new(names)
    }

    pub fn are_served(&self) -> bool {
        self.are_served
    }

    /// Answers lookups until the backend ends.
    pub async fn serve(&self) {
        let next = |()| async { Some((self.network.next_lookup().await.ok()?, ())) };
        let lookups = futures::stream::unfold((), next);
        lookups.for_each_concurrent(PARALLEL_LOOKUPS, |lookup| self.answer(lookup)).await;
    }

    pub async fn republish_all(&self) {
        let _turn = self.turn.write().await;
        let names = Vec::from_iter(self.published.lock().iter().cloned().chain([localhost()]));
        futures::future::join_all(names.iter().map(|name| self.publish(name))).await;
    }

    async fn answer(&self, lookup: Lookup) {
        let name = match lookup {
            Lookup::Address(text) => Name { text, is_own: false },
            Lookup::OwnName(text) => Name { text, is_own: true },
            Lookup::Record(kind, name) => {
                return (self.report)(Report::Refusal(format!(
                    "The {:.10} record of {:.100} was not looked up: the sandbox's DNS has only \
                     addresses.",
                    kind.escape_default(),
                    name.escape_default()
                )));
            }
        };
        let verdict = match host_of(&name) {
            Some(host) => self.egress.dialer.check_name(&host, name.is_own).await.map_err(Some),
            None => Err(None),
        };
        if let Err(why) = verdict {
            if let Some(why) = why.filter(|_| !name.is_own) {
                self.egress.report_dial_failure(&name.text, &why, &self.report);
            }
            let _ = self.network.publish(&name.text, &[]).await;
            return;
        }
        let _turn = self.turn.read().await;
        let oldest = {
            let mut published = self.published.lock();
            published.retain(|other| other.text != name.text);
            published.extend(Some(name.clone()).filter(|name| name.text != LOCALHOST));
            if published.len() > MAX_NAMES { published.pop_front() } else { None }
        };
        if let Some(oldest) = oldest {
            let _ = self.network.publish(&oldest.text, &[]).await;
        }
        self.publish(&name).await;
    }

    fn ports_of(&self, name: &Name) -> Vec<u16> {
        let ports = |host| self.egress.rules.ports_of(&host, name.is_own).ok();
        host_of(name).and_then(ports).unwrap_or_default()
    }

    async fn publish(&self, name: &Name) {
        let busy = self.network.publish(&name.text, &self.ports_of(name)).await;
        if let Some(port) = busy.unwrap_or_default().first() {
            (self.report)(Report::Refusal(format!(
                "{}:{port} is allowed, but errand cannot listen for it in the sandbox. If a server \
                 there has port {port} on all addresses, it gets those connections: bind it to \
                 127.0.0.1, or to another port.",
                name.text
            )));
        }
    }

    /// A hint for a failure that the sandbox's kernel caused, and that errand therefore never saw.
    pub fn explain(&self, text: &str) -> Option<String> {
        let shows = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
        let published = self.published.lock();
        if shows(&["ENETUNREACH", "etwork is unreachable"]) {
            return Some(
                "The sandbox has no route to any address. It reaches the hosts in egress.allow by \
                 their names, and addresses only through $HTTPS_PROXY."
                    .into(),
            );
        } else if shows(&["EADDRINUSE", "ddress already in use", "ddress in use"]) {
            let held = published.iter().rev().cloned().chain([localhost()]).flat_map(|name| {
                self.ports_of(&name).into_iter().map(move |port| format!("{}:{port}", name.text))
            });
            let held = Some(super::listed(held, 120, "and more")).filter(|it| !it.is_empty())?;
            return Some(format!(
                "errand listens on the sandbox's loopback for {held}. If a server wanted one of \
                 those ports, bind it to 127.0.0.1 alone, or give it another port."
            ));
        } else if !shows(&["ECONNREFUSED", "onnection refused", "onnect to server"]) {
            return None;
        }
        // If the text has only one of errand's loopback addresses, assume that it belongs to the
        // name that was looked up last.
        let named = published.iter().rfind(|name| text.contains(&name.text));
        let name = named.or(published.back())?;
        let pattern = format!(
            r#"(?:{}|127\.(?:6[4-9]|[7-9]\d|\d\d\d)\.\d+\.\d+)[\])'"]*(?::|,? port[ =]|, )(\d+)"#,
            regex::escape(&name.text)
        );
        let port = Regex::new(&pattern).ok()?.captures(text).and_then(|it| it[1].parse().ok());
        match port {
            Some(port) => self.egress.rules.check(&Destination::new(&name.text, port)?).err(),
            None => Some(format!(
                "If that was a connection to {}, it is open only on the ports {:?} of egress.allow.",
                name.text,
                self.ports_of(name)
            ))
            .filter(|_| !text.contains(LOCALHOST) && !text.contains("127.0.0.1")),
        }
    }
}

fn localhost() -> Name {
    Name { text: LOCALHOST.into(), is_own: true }
}

/// Parses a name. Returns `None` unless it is already in the normalised form that the lists are
/// checked against.
fn host_of(name: &Name) -> Option<Host> {
    parse_host(&name.text).filter(|host| matches!(host, Host::Domain(text) if *text == name.text))
}
