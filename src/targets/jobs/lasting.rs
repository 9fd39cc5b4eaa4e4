//! Jobs that outlive errand. On the target each has a keeper and a record, so any session can
//! find it and follow its log.

mod follow;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use errand_core::{Backend, Error, ErrorKind, Result, random_hex};
use errand_native::helper::jobs::{Found, JobInfo as Record, Order};
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};

use super::handle::{Handle, JobVisibility, Lasting, program};
use super::job::JobDetails;
use super::{Alerts, Job};
use crate::targets::shell::Command;
use crate::targets::{Context, Failure, Target};

/// Where the records are under the home of a target other than the host.
pub(crate) const RECORDS: &str = ".local/state/errand/jobs";
/// The most jobs that are taken from one listing.
const MAX_FOUND: usize = 256;

impl Target {
    pub(super) async fn start_lasting_job(
        self: &Arc<Self>,
        context: &Context,
        command: &Command<'_>,
        alerts: Alerts,
        slot: OwnedSemaphorePermit,
    ) -> Result<Arc<Job>, Failure> {
        if !self.connection.keeps_processes() {
            let why = "Nothing ran: this sandbox ends with the session, so `persist_on_release` cannot be honoured. \
                It works on local, ssh, and persistent Docker and Kubernetes sandboxes. Leave it out.";
            return Err(Error::new(ErrorKind::Unsupported, why).into());
        }
        let backend = self.backend(context).await?;
        let _alone = context.unless_cancelled(self.jobs.finding.lock()).await?;
        let (root, name) = (self.records(&*backend), format!("proc_{}", random_hex(12)));
        let (shell, state) = self.shell.prepare(context, &backend, command, None).await?;
        let about = JobDetails::of(
            self.job_id(&name),
            command,
            String::from_utf8_lossy(&state.cwd).into(),
            0,
        );
        let record = Record {
            command: about.command.clone(),
            cwd: about.cwd.clone(),
            pty: command.pty,
            notify_on_complete: alerts.on_complete,
        };
        let order = Order { argv: shell.argv, env: shell.env, size: shell.pty, about: record };
        let order = serde_json::json!(order);
        let mut request = context
            .unless_cancelled(program::request(&*backend, &["start", &root, &name]))
            .await??;
        (request.cwd, request.side) = (shell.cwd, shell.side);
        let starter = self.shell.launch(context, &*backend, command, request).await?;
        let pid = context
            .unless_cancelled(program::answer(starter, order.to_string().as_bytes()))
            .await??;
        Ok(self.follow_lasting(&*backend, name, JobDetails { pid, ..about }, alerts, Some(slot)))
    }

    /// Adds the lasting jobs that other sessions started to this target's jobs.
    pub(crate) async fn find_lasting_jobs(
        self: &Arc<Self>,
        context: &Context,
    ) -> Result<(), Failure> {
        if self.connection.keeps_processes() {
            context.unless_cancelled(self.adopt(context)).await??;
        }
        Ok(())
    }

    async fn adopt(self: &Arc<Self>, context: &Context) -> Result<()> {
        // A sandbox that does not exist has no jobs, so do not create it just to look.
        let (provider, name) = (&self.connection.provider, self.connection.sandbox());
        if self.connection.open_backend().is_none() && !provider.has_sandbox(name).await? {
            return Ok(());
        }
        let backend = self.connection.backend().await?;
        let (_alone, root) = (self.jobs.finding.lock().await, self.records(&*backend));
        let is_new = |name: &String| is_name(name) && self.jobs.find(&self.job_id(name)).is_none();
        match backend.list(&root).await {
            Ok(names) if names.iter().any(is_new) => {}
            Err(why) if why.kind() == ErrorKind::Lost => return Err(why),
            _ => return Ok(()),
        }
        let all: BTreeMap<String, Option<Found>> =
            program::ask(&*backend, &["list", &root], b"").await?;
        let mut found = Vec::new();
        for (name, about) in all.into_iter().filter(|(name, _)| is_new(name)).take(MAX_FOUND) {
            match about {
                Some(about) => found.push((name, about)),
                None => context.notice_once(format!("The job {name} is left out: a later errand made its record, or that is damaged.")),
            }
        }
        found.sort_by(|a, b| b.1.age.total_cmp(&a.1.age));
        for (name, Found { about: record, pid, started, age, ended }) in found {
            let (id, Record { command, cwd, pty, notify_on_complete }) =
                (self.job_id(&name), record);
            let (started_at, age) = (SystemTime::UNIX_EPOCH + seconds(started), seconds(age));
            let about = JobDetails { id, command, cwd, pid, terminal: pty, started_at, age };
            let alerts = Alerts { on_complete: notify_on_complete && !ended, ..Alerts::default() };
            self.follow_lasting(&*backend, name, about, alerts, None);
        }
        Ok(())
    }

    fn follow_lasting(
        self: &Arc<Self>,
        backend: &dyn Backend,
        name: String,
        about: JobDetails,
        alerts: Alerts,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Arc<Job> {
        let lasting = Arc::new(Lasting {
            target: Arc::downgrade(self),
            root: self.records(backend),
            name,
            contact: watch::Sender::new(JobVisibility::Connecting),
            wanted: Notify::new(),
        });
        let handle = Handle::Lasting(lasting.clone());
        let job =
            Arc::new(Job::new(about, &backend.facts().os, handle, alerts, self.report.clone()));
        let following = follow::run(self.clone(), lasting, job.clone(), slot.is_none());
        let following = self.closing.clone().run_until_cancelled_owned(following);
        self.add_job(job, async move { drop((following.await, slot)) })
    }

    fn records(&self, backend: &dyn Backend) -> String {
        let own =
            self.settings.state_dir().ok().filter(|_| backend.capabilities().has_all_host_files());
        let own =
            own.and_then(|dir| std::path::absolute(dir).ok()?.into_os_string().into_string().ok());
        let in_home = || format!("{}/{RECORDS}", backend.facts().home);
        format!("{}/{}", own.map_or_else(in_home, |dir| dir + "/jobs"), self.connection.sandbox())
    }
}

fn is_name(name: &str) -> bool {
    name.strip_prefix("proc_")
        .is_some_and(|digits| digits.len() == 12 && digits.bytes().all(|it| it.is_ascii_hexdigit()))
}

/// Converts a number of seconds that the target reported. The value is untrusted, so it is clamped.
fn seconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count.clamp(0.0, 1e10)).unwrap_or_default()
}
