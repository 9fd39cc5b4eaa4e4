//! A target's connection to its backend. Concurrent requests share one attempt to open it, and it
//! is reopened after a loss.

use std::sync::Arc;

use errand_core::{
    Backend, Error, ErrorKind, OpenRequest, Provider, Result, Transport, unless_closed,
};
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::egress::{Gate, join_without_network};
use super::{Report, Reporter};

type Opening = Shared<BoxFuture<'static, Result<Arc<dyn Backend>>>>;

/// How many times reconnecting to a running sandbox may fail before the sandbox is replaced.
const ATTEMPTS: usize = 3;

pub(crate) struct Connection {
    pub provider: Arc<dyn Provider>,
    pub gate: Option<Arc<Gate>>,
    request: OpenRequest,
    report: Reporter,
    state: Mutex<State>,
    lost_transport: Arc<LostTransport>,
}

/// The transport of a lost backend whose sandbox may still run, and how often it has failed since.
#[derive(Default)]
struct LostTransport(Mutex<Option<(Arc<dyn Transport>, usize)>>);

impl LostTransport {
    /// Connects to the same sandbox again. `None` means that another must be opened.
    async fn rejoin(&self, request: &OpenRequest) -> Result<Option<Arc<dyn Backend>>> {
        let Some((transport, failures)) = self.0.lock().clone() else { return Ok(None) };
        let silent = |_| {
            let why = "the sandbox does not answer: check that its engine or cluster is up";
            Error::new(ErrorKind::Unavailable, why)
        };
        let runs =
            async { timeout(request.patience, transport.can_reconnect()).await.map_err(silent)? };
        if unless_closed(request, runs).await? {
            match errand_core::attach(transport.clone(), request).await {
                Ok(backend) => return Ok(self.0.lock().take().and(Some(backend))),
                Err(error) if failures + 1 < ATTEMPTS => {
                    *self.0.lock() = Some((transport, failures + 1));
                    return Err(error);
                }
                Err(_) => {}
            }
        }
        let _ = timeout(request.patience, self.release()).await;
        Ok(None)
    }

    async fn release(&self) -> Result<()> {
        let Some((transport, _)) = self.0.lock().take() else { return Ok(()) };
        transport.close().await
    }
}

#[derive(Default)]
struct State {
    current: Option<Opening>,
    was_lost: bool,
    closed: bool,
    /// The snapshot to start from.
    snapshot: Option<String>,
}

impl Connection {
    pub(super) fn new(
        provider: Arc<dyn Provider>,
        request: OpenRequest,
        gate: Option<Arc<Gate>>,
        report: Reporter,
    ) -> Self {
        Self {
            provider,
            gate,
            request,
            report,
            state: Mutex::default(),
            lost_transport: Arc::default(),
        }
    }

    pub(crate) async fn backend(&self) -> Result<Arc<dyn Backend>> {
        let opening = {
            let mut state = self.state.lock();
            if state.closed {
                return Err(Error::new(ErrorKind::Unavailable, "the connection is closed"));
            }
            let finished = state.current.clone().and_then(FutureExt::now_or_never);
            let lost = match finished {
                Some(Ok(backend)) if !backend.is_lost() => return Ok(backend),
                Some(outcome) => {
                    state.current = None;
                    outcome.ok()
                }
                None => None,
            };
            state.was_lost |= lost.is_some();
            let (reconnecting, snapshot) = (state.was_lost, state.snapshot.clone());
            state.current.get_or_insert_with(|| self.open(lost, reconnecting, snapshot)).clone()
        };
        opening.await
    }

    pub(super) fn start_from(&self, snapshot: &str) {
        self.state.lock().snapshot = Some(snapshot.into());
    }

    pub(crate) fn sandbox(&self) -> &str {
        &self.request.sandbox
    }

    /// For a throwaway sandbox, the id that distinguishes it from others of the same name. `None`
    /// for a persistent one.
    pub(crate) fn throwaway(&self) -> Option<&str> {
        (!self.request.persistent).then_some(&self.request.owner)
    }

    pub(super) fn keeps_processes(&self) -> bool {
        self.provider.keeps_processes(self.request.persistent)
    }

    /// The backend, if it is open now.
    pub(crate) fn open_backend(&self) -> Option<Arc<dyn Backend>> {
        self.state.lock().current.as_ref()?.peek()?.clone().ok()
    }

    /// Runs in a task, so that a cancelled request cannot leave a sandbox half made.
    fn open(
        &self,
        lost: Option<Arc<dyn Backend>>,
        reconnecting: bool,
        snapshot: Option<String>,
    ) -> Opening {
        let (provider, mut request, report) =
            (self.provider.clone(), self.request.clone(), self.report.clone());
        request.snapshot = snapshot;
        let lost_transport = self.lost_transport.clone();
        let connect = async move {
            if let Some(lost) = lost {
                *lost_transport.0.lock() = lost.take_transport().map(|transport| (transport, 0));
                let _ = timeout(request.patience, lost.close()).await;
            }
            if let Some(backend) = lost_transport.rejoin(&request).await? {
                report(Report::Notice("The backend was lost, and is connected again. Running jobs are gone; the sandbox's files and the shell's directory, variables and functions are kept.".into()));
                return Ok(backend);
            }
            if reconnecting && request.persistent && provider.mounts().is_some() {
                check_it_exists(&*provider, &request).await?;
            }
            let backend = provider.open(&request).await?;
            if reconnecting {
                let files = if request.persistent {
                    "temporary files"
                } else {
                    "a throwaway sandbox's files"
                };
                report(Report::Notice(format!(
                    "The backend was lost, and is connected again. Running jobs and {files} are gone; the shell's directory, variables and functions are kept."
                )));
            }
            backend.facts().notices.iter().cloned().map(Report::Notice).for_each(&*report);
            Ok::<_, Error>(backend)
        };
        let (gate, provider) = (self.gate.clone(), self.provider.clone());
        let is_shared = provider.shares_sandboxes(self.request.persistent);
        let task = tokio::spawn(async move {
            let backend = connect.await?;
            let opened = match gate {
                Some(gate) => gate.open(&*backend, &*provider, is_shared).await,
                None if is_shared => join_without_network(&*backend).await,
                None => Ok(()),
            };
            if let Err(error) = opened {
                let _ = backend.close().await;
                return Err(error);
            }
            Ok(backend)
        });
        let failed =
            |why| Err(Error::new(ErrorKind::Unavailable, format!("the driver failed: {why}")));
        task.map(move |joined| joined.unwrap_or_else(failed)).boxed().shared()
    }

    pub(super) async fn close(&self) -> Result<()> {
        let (was_closed, current) = {
            let mut state = self.state.lock();
            (std::mem::replace(&mut state.closed, true), state.current.take())
        };
        let patience = self.request.patience;
        let closed = match OptionFuture::from(current.map(|it| timeout(patience, it))).await {
            None => Ok(()),
            Some(Ok(Ok(backend))) => backend.close().await,
            Some(_) => timeout(patience, self.lost_transport.release()).await.unwrap_or(Ok(())),
        };
        if was_closed { closed } else { self.provider.close().await.and(closed) }
    }
}

/// Fails if a persistent sandbox has been destroyed by someone else. Reconnecting would otherwise
/// recreate it, empty, under the same name.
async fn check_it_exists(provider: &dyn Provider, request: &OpenRequest) -> Result<()> {
    if !unless_closed(request, provider.list_named(&request.sandbox)).await?.is_empty() {
        return Ok(());
    }
    let why = format!(
        "the sandbox {} was destroyed, and its files with it: open a new session to make another",
        request.sandbox
    );
    Err(Error::new(ErrorKind::Unavailable, why))
}
