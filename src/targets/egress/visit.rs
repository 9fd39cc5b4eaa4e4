//! One connection from the sandbox. Once its destination is known, all ways in are treated alike.

use std::sync::Arc;

use errand_core::Socket;
use errand_core::streams::causes;
use errand_native::sockets::splice;
use tokio_util::sync::CancellationToken;

use super::dial::{Fault, Line, Protocol, Unreached};
use super::peek::{Hello, Peeked};
use super::{Egress, intercept, proxy};
use crate::network::Destination;
use crate::targets::{Report, Reporter};

#[derive(Clone)]
pub(super) struct Visit {
    pub egress: Arc<Egress>,
    report: Reporter,
    /// Fires when the owner takes away a host that it is connected to.
    pub cut: CancellationToken,
}

/// A connection whose bytes are the client's own, before any has passed.
pub(super) enum Tunnel {
    Open(Destination, Line),
    /// errand will read it, and connects once it knows what the client speaks.
    ToASecretsHost(Destination),
}

impl Visit {
    pub fn new(egress: Arc<Egress>, report: Reporter) -> Self {
        Self { egress, report, cut: CancellationToken::new() }
    }

    /// With no `destination`, the client has come to the proxy. If it fails, the client is reset.
    pub async fn serve(
        self,
        client: Socket,
        destination: Option<(String, u16)>,
        password: Option<String>,
    ) {
        let work = async {
            let Some((name, port)) = destination else {
                return proxy::serve(&self, client, password.as_deref()).await;
            };
            let to = Destination::new(&name, port).ok_or("the sandbox names no host")?;
            self.carry(self.tunnel(to).await?, Peeked::new(client)).await
        };
        if let Some(Err(why)) = self.cut.run_until_cancelled(work).await {
            tracing::debug!("a connection from the sandbox ended: {}", causes(&*why));
        }
    }

    pub fn has_a_secret_for(&self, to: &Destination) -> bool {
        self.egress.secrets.iter().any(|secret| secret.is_for(to))
    }

    /// A failure has been told.
    pub async fn dial(&self, to: &Destination, protocol: &Protocol) -> Result<Line, Unreached> {
        let line = self.egress.dialer.dial(to, protocol, &self.cut).await;
        line.inspect(|_| tracing::info!(%to, "egress allowed")).map_err(|why| self.told(to, why))
    }

    /// Tells the model and the audit log.
    pub fn told(&self, to: &Destination, why: Unreached) -> Unreached {
        // The refusal stands, recorded or not.
        let _ = self.egress.dialer.record(&to.to_string(), Some(&why));
        self.tell(why.to_string());
        why
    }

    /// Tells the model alone.
    pub fn tell(&self, text: String) {
        tracing::info!("egress: {text}");
        (self.report)(Report::Refusal(text));
    }

    pub async fn tunnel(&self, to: Destination) -> Result<Tunnel, Unreached> {
        if !self.has_a_secret_for(&to) {
            return self.dial(&to, &Protocol::Opaque).await.map(|line| Tunnel::Open(to, line));
        }
        self.egress.rules.check(&to).map_err(|why| self.told(&to, Unreached::Refused(why)))?;
        Ok(Tunnel::ToASecretsHost(to))
    }

    pub async fn carry(&self, tunnel: Tunnel, mut client: Peeked) -> Result<(), Fault> {
        match tunnel {
            Tunnel::ToASecretsHost(to) => {
                let hello = self.checked_hello(&mut client, &to).await?;
                intercept::serve_tunnel(self, client, to, hello).await
            }
            Tunnel::Open(to, Line { socket, permit: _permit, .. }) => {
                let mut server = Peeked::new(socket);
                // A server that speaks first, as those of SSH and mail do, waits for no TLS hello.
                tokio::select! {
                    biased;
                    checked = self.checked_hello(&mut client, &to) => drop(checked?),
                    spoken = server.look_further() => drop(spoken?),
                }
                splice(client, server).await;
                Ok(())
            }
        }
    }

    /// Many sites share one server, which goes by the name in the client's hello.
    async fn checked_hello(
        &self,
        client: &mut Peeked,
        to: &Destination,
    ) -> Result<Option<Hello>, Fault> {
        let refuse = |why: String| {
            let why = format!("A connection to {to} is refused, since its TLS handshake {why}");
            self.told(to, Unreached::Refused(why))
        };
        let hello = client.hello(to.port).await?;
        let hello = hello.map_err(|why| refuse(format!("cannot be read: {why}.")))?;
        if let Some(site) = hello.as_ref().and_then(|hello| hello.site.as_ref()) {
            let site =
                Destination::new(site, to.port).ok_or_else(|| refuse("names no host.".into()))?;
            let checked = self.egress.rules.check(&site);
            checked.map_err(|why| refuse(format!("names another site: {why}")))?;
        }
        Ok(hello)
    }
}
