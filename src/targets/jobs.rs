//! A target's background jobs.

mod handle;
mod input;
mod job;
mod lasting;
mod log;
mod own;
mod recorder;
mod watch;

use std::sync::Arc;
use std::time::{Duration, Instant};

use errand_core::random_hex;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::handle::{Handle, Own};
use self::job::JobDetails;
pub(crate) use self::job::{End, Job, Progress, Reason, Scope};
pub(crate) use self::lasting::RECORDS;
use self::recorder::Recorder;
pub(crate) use self::watch::Alerts;
use self::watch::MatchRateLimit;
use super::shell::Command;
use super::{Context, Failure, Target};
use crate::config::targets::DEFAULT;

const MAX_RUNNING: usize = 128;

/// How many finished jobs stay listed, and for how long.
const MAX_FINISHED: usize = 64;
const FINISHED_FOR: Duration = Duration::from_secs(30 * 60);

pub(crate) struct Jobs {
    table: Mutex<Vec<Arc<Job>>>,
    slots: Arc<Semaphore>,
    flood: Arc<Mutex<MatchRateLimit>>,
    /// Held while a lasting job is started or searched for, so that none is added twice.
    finding: tokio::sync::Mutex<()>,
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            table: Mutex::default(),
            slots: Arc::new(Semaphore::new(MAX_RUNNING)),
            flood: Arc::default(),
            finding: tokio::sync::Mutex::default(),
        }
    }
}

/// Whether a job ends with the session.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lifetime {
    Session,
    Lasting,
}

impl Target {
    pub(crate) async fn start_job(
        self: &Arc<Self>,
        context: &Context,
        command: &Command<'_>,
        alerts: Alerts,
        lifetime: Lifetime,
    ) -> Result<Arc<Job>, Failure> {
        let slot = self.jobs.slots.clone().try_acquire_owned();
        let slot = slot.map_err(|_| Failure::TooManyJobs(MAX_RUNNING))?;
        if lifetime == Lifetime::Lasting {
            return self.start_lasting_job(context, command, alerts, slot).await;
        }
        let backend = self.backend(context).await?;
        let (mut process, state) = self.shell.start(context, &backend, command, None).await?;
        let id = self.job_id(&format!("proc_{}", random_hex(12)));
        let about =
            JobDetails::of(id, command, String::from_utf8_lossy(&state.cwd).into(), process.pid);
        let own = Arc::new(Own::new(&mut process));
        let handle = Handle::Own(own.clone());
        let job =
            Arc::new(Job::new(about, &backend.facts().os, handle, alerts, self.report.clone()));
        let (recorder, closing) =
            (Recorder::new(job.clone(), self.jobs.flood.clone()), self.closing.clone());
        Ok(self.add_job(job.clone(), async move {
            own::record_until_exit(&own, &job, process, recorder, closing).await;
            drop(slot);
        }))
    }

    fn add_job(
        &self,
        job: Arc<Job>,
        following: impl Future<Output = ()> + Send + 'static,
    ) -> Arc<Job> {
        self.tasks.spawn(following);
        let mut table = self.jobs.table.lock();
        forget_old(&mut table);
        table.push(job.clone());
        job
    }

    /// A job's id includes the target's name, so that any session can route it to that target.
    fn job_id(&self, name: &str) -> String {
        if self.name == DEFAULT { name.into() } else { format!("{name}@{}", self.name) }
    }
}

/// The name of the target that has the job `id`.
pub(crate) fn target_in(id: &str) -> &str {
    id.split_once('@').map_or(DEFAULT, |(_, name)| name)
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
