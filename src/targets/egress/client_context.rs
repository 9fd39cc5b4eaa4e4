//! The context of one connection from the sandbox. It dials the destination, and reports failures
//! to the model.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::Egress;
use super::dial::{DialFailure, Line, Protocol};
use crate::network::Destination;
use crate::targets::{Report, Reporter};

/// The context of one connection from the sandbox.
#[derive(Clone)]
pub(super) struct ClientContext {
    pub egress: Arc<Egress>,
    report: Reporter,
    /// Cancelled when the owner disallows a host that this is connected to.
    pub cut: CancellationToken,
}

impl ClientContext {
    pub fn new(egress: Arc<Egress>, report: Reporter) -> Self {
        Self { egress, report, cut: CancellationToken::new() }
    }

    pub fn has_a_secret_for(&self, to: &Destination) -> bool {
        self.egress.secrets.iter().any(|secret| secret.is_for(to))
    }

    /// Connects to `to`. A failure is reported to the model and the audit log before it is
    /// returned.
    pub async fn dial(&self, to: &Destination, protocol: &Protocol) -> Result<Line, DialFailure> {
        let line = self.egress.dialer.dial(to, protocol, &self.cut).await;
        line.inspect(|_| tracing::info!(%to, "egress allowed"))
            .map_err(|why| self.report_failure(to, why))
    }

    /// Reports a failure to the model and the audit log, and returns it.
    pub fn report_failure(&self, to: &Destination, why: DialFailure) -> DialFailure {
        self.egress.report_dial_failure(&to.to_string(), &why, &self.report);
        why
    }

    /// Reports to the model only.
    pub fn notify_model(&self, text: String) {
        tracing::info!("egress: {text}");
        (self.report)(Report::Refusal(text));
    }
}
