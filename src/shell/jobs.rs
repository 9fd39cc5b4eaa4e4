//! A session's background jobs.

mod job;
mod log;
mod watch;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use errand_core::ErrorKind;
use tokio::sync::Semaphore;

pub(crate) use self::job::{End, Job, Progress, Reason};
pub(crate) use self::watch::Alerts;
use self::watch::Flood;
use super::Command;
use crate::session::locked;
use crate::{Call, ToolError};

const MAX_RUNNING: usize = 128;

/// How many finished jobs stay listed, and for how long.
const MAX_FINISHED: usize = 64;
const FINISHED_FOR: Duration = Duration::from_secs(30 * 60);

pub(crate) struct Jobs {
    table: Mutex<Vec<Arc<Job>>>,
    slots: Arc<Semaphore>,
    flood: Arc<Mutex<Flood>>,
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            table: Mutex::default(),
            slots: Arc::new(Semaphore::new(MAX_RUNNING)),
            flood: Arc::default(),
        }
    }
}

impl Jobs {
    pub(crate) async fn start(
        &self,
        call: &Call,
        command: &Command<'_>,
        alerts: Alerts,
    ) -> Result<Arc<Job>, ToolError> {
        let Ok(slot) = self.slots.clone().try_acquire_owned() else {
            let message = format!(
                "{MAX_RUNNING} jobs are running, which is the limit. Kill one, or wait for one, with `process`."
            );
            return Err(ToolError::new(ErrorKind::TooLarge.as_str(), message));
        };
        let backend = call.backend().await?;
        let (mut process, state) = call.session.shell.start(call, &*backend, command, None).await?;
        let cwd = String::from_utf8_lossy(&state.cwd).into_owned();
        let job =
            Arc::new(Job::new(command, cwd, &mut process, alerts, call.session.events.clone()));
        let following =
            job.clone().follow(process, self.flood.clone(), call.session.closing.clone());
        call.session.tasks.spawn(async move {
            following.await;
            drop(slot);
        });
        let mut table = locked(&self.table);
        forget_old(&mut table);
        table.push(job.clone());
        Ok(job)
    }

    pub(crate) fn list(&self) -> Vec<Arc<Job>> {
        let mut table = locked(&self.table);
        forget_old(&mut table);
        table.clone()
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<Job>> {
        locked(&self.table).iter().find(|job| job.id == id).cloned()
    }
}

fn forget_old(table: &mut Vec<Arc<Job>>) {
    let mut ages: Vec<Duration> =
        table.iter().filter_map(|job| Some(job.end()?.at.elapsed())).collect();
    ages.sort_unstable();
    let mut excess = ages.len().saturating_sub(MAX_FINISHED);
    let too_old = ages.get(MAX_FINISHED).copied().unwrap_or(FINISHED_FOR);
    table.retain(|job| match job.end().map(|end| end.at.elapsed()) {
        Some(age) if age > FINISHED_FOR || (excess > 0 && age >= too_old) => {
            excess = excess.saturating_sub(1);
            false
        }
        _ => true,
    });
}
