//! A session's hold on its backend: opened once however many calls ask, and again after a loss.

use std::sync::{Arc, Mutex};

use errand_core::{Backend, Error, ErrorKind, OpenRequest, Provider, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};

use super::{Events, locked};

type Opening = Shared<BoxFuture<'static, Result<Arc<dyn Backend>>>>;

pub(crate) struct Link {
    pub provider: Arc<dyn Provider>,
    request: OpenRequest,
    events: Events,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    current: Option<Opening>,
    was_lost: bool,
    closed: bool,
}

impl Link {
    pub(super) fn new(provider: Arc<dyn Provider>, request: OpenRequest, events: Events) -> Self {
        Self { provider, request, events, state: Mutex::default() }
    }

    pub(crate) async fn backend(&self) -> Result<Arc<dyn Backend>> {
        let opening = {
            let mut state = locked(&self.state);
            if state.closed {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "the session is closed; open a new one",
                ));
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
            let reconnecting = state.was_lost;
            state.current.get_or_insert_with(|| self.open(lost, reconnecting)).clone()
        };
        opening.await
    }

    /// Runs in a task, so that a cancelled call cannot leave a sandbox half made.
    fn open(&self, lost: Option<Arc<dyn Backend>>, reconnecting: bool) -> Opening {
        let (provider, request, events) =
            (self.provider.clone(), self.request.clone(), self.events.clone());
        let task = tokio::spawn(async move {
            if let Some(lost) = lost {
                let _ = tokio::time::timeout(request.patience, lost.close()).await;
            }
            let backend = provider.open(&request).await?;
            if reconnecting {
                let files = if request.persistent {
                    "temporary files"
                } else {
                    "a throwaway sandbox's files"
                };
                events.notice(format!(
                    "The backend was lost, and is connected again. Running jobs and {files} are gone; the shell's directory, variables and functions are kept."
                ));
            }
            backend.facts().notices.iter().for_each(|notice| events.notice(notice.clone()));
            Ok(backend)
        });
        let failed =
            |why| Err(Error::new(ErrorKind::Unavailable, format!("the driver failed: {why}")));
        task.map(move |joined| joined.unwrap_or_else(failed)).boxed().shared()
    }

    pub(super) async fn close(&self) -> Result<()> {
        let current = {
            let mut state = locked(&self.state);
            state.closed = true;
            state.current.take()
        };
        let Some(opening) = current else { return Ok(()) };
        match tokio::time::timeout(self.request.patience, opening).await {
            Ok(Ok(backend)) => backend.close().await,
            _ => Ok(()),
        }
    }
}
