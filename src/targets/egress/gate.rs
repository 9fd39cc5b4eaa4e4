//! Sets up egress in a sandbox, and keeps it up to date with the allow list.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use errand_core::images::java_stores;
use errand_core::network::{Arrival, Arrivals, Network};
use errand_core::streams::causes;
use errand_core::{Backend, Error, ErrorKind, Listener, Provider, Result, Socket, random_hex};
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::client_context::ClientContext;
use super::names::Names;
use super::peek::Peeked;
use super::tunnel::Tunnel;
use super::variables::{self, Variables};
use super::{Egress, proxy};
use crate::network::{Destination, Pattern};
use crate::targets::{Report, Reporter, sockets};

/// How long to wait for a sandbox to apply a change to the list. The host enforces the change even
/// if this times out.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(10);
const OWN_SANDBOX: &str = "give each its own terminal.sandbox";

/// Provides egress for one connection to a sandbox, and for the connections that replace it after a
/// loss.
pub(crate) struct Gate {
    pub egress: Arc<Egress>,
    /// The proxy's password. It is set when egress is not enforced, since other users may then be
    /// able to reach the proxy's port.
    password: Option<String>,
    /// If this gate is for another user, the gate of the sandbox's own user, which serves DNS.
    first: Option<Arc<Gate>>,
    state: Mutex<State>,
    /// Held while the gate opens or the list changes.
    turn: tokio::sync::Mutex<()>,
    report: Reporter,
    closing: CancellationToken,
}

#[derive(Clone, Default)]
struct State {
    /// The proxy keeps its port across a reconnection if it can, since tools write its address into
    /// their settings.
    port: u16,
    variables: Arc<Variables>,
    names: Option<Arc<Names>>,
    /// Set if other sessions may use the sandbox.
    shared: Option<Arc<dyn Network>>,
    /// Set if the sandbox has no network, and its backend cannot serve the proxy.
    is_bare: bool,
}

impl Gate {
    pub fn new(egress: Arc<Egress>, report: Reporter, closing: CancellationToken) -> Self {
        let password = (!egress.is_enforced).then(|| random_hex(32));
        let (state, turn) = Default::default();
        Self { egress, password, first: None, state, turn, report, closing }
    }

    pub fn for_another_user(self: &Arc<Self>) -> Self {
        let new = Self::new(self.egress.clone(), self.report.clone(), self.closing.clone());
        Self { first: Some(self.clone()), ..new }
    }

    /// The environment variables that commands and scripts need in order to use the gate.
    pub fn variables(&self) -> Arc<Variables> {
        let has_names = self.names().is_some_and(|names| names.are_served());
        let variables = &mut self.state.lock().variables;
        variables::set_node_proxy(variables, &self.egress.rules, has_names);
        variables.clone()
    }

    /// Whether other sessions may use the sandbox, and so must have the same list.
    pub fn is_shared(&self) -> bool {
        self.state.lock().shared.is_some()
    }

    fn names(&self) -> Option<Arc<Names>> {
        self.first.as_deref().unwrap_or(self).state.lock().names.clone()
    }

    /// A hint for a failure's output, if it shows a network restriction of the sandbox that no
    /// notice has reported.
    pub fn explain(&self, text: &str, is_offline: bool) -> Option<String> {
        let Some(names) = self.names().filter(|names| names.are_served()) else {
            let hint = "The sandbox has no DNS and no direct network. Only a program that uses \
                $HTTPS_PROXY gets out, to the hosts in egress.allow.";
            return (is_offline && self.egress.is_enforced).then(|| hint.into());
        };
        names.explain(text)
    }

    /// Serves egress for `backend` until the backend ends. `is_shared` says whether other sessions
    /// may use its sandbox.
    pub async fn open(
        &self,
        backend: &dyn Backend,
        provider: &dyn Provider,
        is_shared: bool,
    ) -> Result<()> {
        let (egress, _turn) = (&self.egress, self.turn.lock().await);
        egress.check_secrets_stay_out(backend).await?;
        let named = |why: Error| Error::new(why.kind(), format!("egress: {why}"));
        let last_port = self.state.lock().port;
        let (port, mut arrivals) = match listen(backend, last_port).await {
            Err(why)
                if why.kind() == ErrorKind::Unsupported
                    && egress.rules.allowed().is_empty()
                    && egress.is_enforced =>
            {
                self.state.lock().is_bare = true;
                return Ok(());
            }
            listening => listening.map_err(named)?,
        };
        let mut state = State { port, ..State::default() };
        let owns_the_loopback = egress.is_enforced && self.first.is_none();
        if let Some(network) = backend.network().ok().filter(|_| owns_the_loopback) {
            if is_shared {
                join(&*network, &egress.mark(&egress.rules.listed()), backend).await?;
                state.shared = Some(network.clone());
            }
            let names = Names::start(network.clone(), egress.clone(), self.report.clone());
            let (named_arrivals, names) = tokio::join!(network.arrivals(), names);
            arrivals = futures::stream::select(arrivals, named_arrivals.map_err(named)?).boxed();
            state.names = Some(names);
        }
        let stores =
            if owns_the_loopback { own_java_stores(backend, provider) } else { Vec::new() };
        let password = self.password.as_deref();
        state.variables = variables::place(egress, backend, port, password, stores).await?.into();
        egress.notice.iter().cloned().map(Report::Notice).for_each(&*self.report);

        let (report, names) = (self.report.clone(), state.names.clone());
        *self.state.lock() = state;
        let (egress, password) = (egress.clone(), self.password.clone());
        tokio::spawn(self.closing.clone().run_until_cancelled_owned(async move {
            let visit = |socket, destination| {
                serve(
                    ClientContext::new(egress.clone(), report.clone()),
                    socket,
                    destination,
                    password.clone(),
                )
            };
            let lookups = OptionFuture::from(names.as_deref().map(Names::serve));
            tokio::join!(sockets::serve(arrivals, "The egress proxy", &report, visit), lookups);
        }));
        Ok(())
    }

    /// Replaces `egress.allow`. `sessions` is how many of the sandbox's sessions get the same list.
    pub async fn set_list(&self, mut wanted: Vec<Pattern>, sessions: usize) -> Result<()> {
        let (egress, _turn) = (&self.egress, self.turn.lock().await);
        let (State { shared, is_bare, .. }, old) =
            (self.state.lock().clone(), egress.rules.listed());
        if is_bare && !wanted.is_empty() {
            return Err(errand_core::no_sockets());
        }
        let mut outcome = Ok(());
        if let Some(network) = shared {
            let mark = egress.mark(&wanted);
            let differing = match timeout(FOLLOW_TIMEOUT, network.mark(&mark)).await {
                Ok(Ok(others)) => others.iter().filter(|other| **other != mark).count(),
                // A lost backend shares nothing. The check is repeated when it reconnects.
                Ok(Err(why)) if why.kind() == ErrorKind::Lost => 0,
                _ => usize::MAX,
            };
            if differing >= sessions {
                // Still apply the removals. A program in the sandbox can pose as another session,
                // and must not be able to keep a host allowed that way.
                wanted.retain(|entry| old.contains(entry));
                let _ = timeout(FOLLOW_TIMEOUT, network.mark(&egress.mark(&wanted))).await;
                let why = format!(
                    "another session uses this sandbox, and programs there can go out through \
                     either. No host was added, and the other session keeps its own list: close it \
                     first, or {OWN_SANDBOX}"
                );
                outcome = Err(Error::new(ErrorKind::Config, why));
            }
        }
        if wanted != old {
            // A host that cannot be logged is not added.
            let recorded = egress.dialer.record_change(&old, &wanted);
            wanted.retain(|entry| recorded.is_ok() || old.contains(entry));
            outcome = outcome.and(recorded);
            egress.rules.set_listed(wanted);
            let notice = format!("The user has changed the sandbox's network. {}", egress.reach());
            (self.report)(Report::Notice(notice));
            self.enforce_rules().await;
        }
        outcome
    }

    /// Ends the connections that are no longer allowed, and closes the ports of such names.
    pub async fn enforce_rules(&self) {
        self.egress.dialer.cut_refused().into_iter().map(Report::Refusal).for_each(&*self.report);
        let names = self.state.lock().names.clone();
        if let Some(names) = names {
            let _ = timeout(FOLLOW_TIMEOUT, names.republish_all()).await;
        }
    }
}

/// Serves one connection. With no `destination`, the client has connected to the proxy's port. If
/// serving fails, the client's connection is reset.
async fn serve(
    visit: ClientContext,
    client: Socket,
    destination: Option<(String, u16)>,
    password: Option<String>,
) {
    let work = async {
        let Some((name, port)) = destination else {
            return proxy::serve(&visit, client, password.as_deref()).await;
        };
        let to = Destination::new(&name, port).ok_or("the sandbox names no host")?;
        Tunnel::open(&visit, to).await?.carry(&visit, Peeked::new(client)).await
    };
    if let Some(Err(why)) = visit.cut.run_until_cancelled(work).await {
        tracing::debug!("a connection from the sandbox ended: {}", causes(&*why));
    }
}

/// A backend that has no [`Network`] may still have a port for the proxy.
async fn listen(backend: &dyn Backend, wanted_port: u16) -> Result<(u16, Arrivals)> {
    if let Ok(network) = backend.network() {
        return network.listen(wanted_port).await;
    }
    let Listener { port, connections } = backend.listen(wanted_port).await?;
    let arrival =
        |socket| Arrival { socket, destination: None, gone: std::future::pending().boxed() };
    Ok((port, connections.map(arrival).boxed()))
}

/// Fails if a session with a different mark is using the sandbox. Each session publishes its own
/// mark before it reads the others, so if two join at once, at least one sees the other.
async fn join(network: &dyn Network, mark: &str, backend: &dyn Backend) -> Result<()> {
    if network.mark(mark).await?.iter().all(|other| other == mark) {
        return Ok(());
    }
    let why = format!(
        "the sandbox {} is in use by a session with other egress lists or secrets, and programs \
         there could go out through either: close that session, give both the same (`errand allow \
         --save` keeps a change), or {OWN_SANDBOX}",
        backend.facts().id
    );
    Err(Error::new(ErrorKind::Unavailable, why))
}

/// Stops a session that should have no network from joining a sandbox to which another session has
/// given egress.
pub(in crate::targets) async fn join_without_network(backend: &dyn Backend) -> Result<()> {
    match backend.network() {
        Ok(network) if backend.facts().limits.network.is_some() => {
            join(&*network, "closed", backend).await
        }
        _ => Ok(()),
    }
}

/// The trust stores that are the sandbox's own, and not files of the host.
fn own_java_stores(backend: &dyn Backend, provider: &dyn Provider) -> Vec<String> {
    let facts = backend.facts();
    let Some(mounts) = provider.mounts() else { return facts.java_stores.clone() };
    let mut stores = java_stores(facts.env.get("JAVA_HOME").map(String::as_str));
    stores.retain(|store| mounts.iter().all(|it| !Path::new(store).starts_with(&it.target)));
    stores
}
