//! A target's background jobs.

mod input;
mod job;
mod log;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) use self::job::{End, Job, Progress, Reason, Scope};
pub(crate) use self::watch::Alerts;
use self::watch::Flood;
use super::shell::Command;
use super::{Context, Failure, Target};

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

impl Target {
    pub(crate) async fn start_job(
        &self,
        context: &Context,
        command: &Command<'_>,
        alerts: Alerts,
    ) -> Result<Arc<Job>, Failure> {
        let slot = self.jobs.slots.clone().try_acquire_owned();
        let slot = slot.map_err(|_| Failure::TooManyJobs(MAX_RUNNING))?;
        let backend = self.backend(context).await?;
        let (mut process, state) = self.shell.start(context, &backend, command, None).await?;
        let cwd = String::from_utf8_lossy(&state.cwd).into_owned();
        let job = Arc::new(Job::new(
            command,
            cwd,
            &backend.facts().os,
            &mut process,
            alerts,
            self.report.clone(),
        ));
        let following = job.clone().follow(process, self.jobs.flood.clone(), self.closing.clone());
        self.tasks.spawn(async move {
            following.await;
            drop(slot);
        });
        let mut table = self.jobs.table.lock();
        forget_old(&mut table);
        table.push(job.clone());
        Ok(job)
    }
}

impl Jobs {
    pub(crate) fn list(&self) -> Vec<Arc<Job>> {
        let mut table = self.table.lock();
        forget_old(&mut table);
        table.clone()
    }

    pub(super) fn ran_since(&self, moment: Instant) -> bool {
        self.table.lock().iter().any(|job| job.end().is_none_or(|end| end.at >= moment))
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<Job>> {
        self.table.lock().iter().find(|job| job.id == id).cloned()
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
