//! The thread that watches the project while a sandbox runs, and the calls that wait for that
//! thread.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use errand_core::host::blocking;
use errand_core::{Error, ErrorKind, NoticeSink, Observer, Result, UnderWay};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio_util::sync::CancellationToken;

use crate::activity::Activity;
use crate::aside;
use crate::inspector::{Inspector, Mode};
use crate::known::{Cover, Kind};
use crate::plan::{Plan, SandboxResources, add_files};
use crate::project::{Root, Sandbox};

/// The sandbox's activity is sampled this soon after a request, and then ever less often. A change
/// is known to be the owner's only if nothing has run since the sample before it.
const FIRST_PAUSE: Duration = Duration::from_millis(8);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Watches the project while a sandbox runs.
pub struct Watch {
    /// `None` once the sandbox has ended.
    state: Mutex<Option<State>>,
    activity: Arc<Activity>,
    roots: Vec<Root>,
    surveyed: CancellationToken,
    /// A write to this socket wakes the thread, and closing it ends the thread.
    bell: UnixStream,
    notices: NoticeSink,
}

struct State {
    inspector: Inspector,
    held: SandboxResources,
}

/// A request that may change a file, for as long as it is under way.
struct Work(Arc<Watch>);

impl Drop for Work {
    fn drop(&mut self) {
        self.0.activity.ended.fetch_add(1, SeqCst);
        self.0.wake_thread();
    }
}

impl Watch {
    /// Begins to read the project, which can go on while the sandbox starts. The plan's covers must
    /// be those that the sandbox has.
    pub fn start(plan: Plan, notices: NoticeSink) -> Result<Arc<Self>> {
        let Plan { covers, project, events, stages, mut held, mut known } = plan;
        let failed =
            |why| Error::new(ErrorKind::Unavailable, format!("cannot watch the project: {why}"));
        let (bell, rung) = UnixStream::pair().map_err(failed)?;
        bell.set_nonblocking(true).map_err(failed)?;
        known.covers = covers
            .into_iter()
            .filter(Cover::is_in_place)
            .map(|it| (it.path().into(), it))
            .collect();
        let (queue, mut inspector) =
            (events.queue.clone(), Inspector::new(known, events, Mode::Survey));
        add_files(&mut inspector, &project);
        (inspector.stages, inspector.also_watched, inspector.remedy) =
            (stages, project.also_watched, project.remedy);
        held.is_in_use = true;
        let watch = Arc::new(Self {
            activity: inspector.activity.clone(),
            state: Mutex::new(Some(State { inspector, held })),
            roots: project.roots,
            surveyed: CancellationToken::new(),
            bell,
            notices,
        });
        let (weak, surveyed) = (Arc::downgrade(&watch), watch.surveyed.clone().drop_guard());
        let work = move || {
            weak.upgrade().inspect(|watch| {
                watch.with_inspector(|inspector| {
                    inspector.walk();
                    (inspector.known.is_complete, inspector.has_unsaved_state) = (true, true);
                })
            });
            drop(surveyed);
            run_event_loop(&weak, rung, queue.as_deref());
        };
        std::thread::Builder::new().name("errand-watch".into()).spawn(work).map_err(failed)?;
        Ok(watch)
    }

    /// Waits until all of the project has been read. No command may run before that.
    pub async fn attach(self: &Arc<Self>, sandbox: Arc<dyn Sandbox>) -> Result<()> {
        self.surveyed.cancelled().await;
        let watch = self.clone();
        blocking(move || {
            watch.activity.attach(sandbox.members());
            watch.with_inspector(|inspector| {
                aside::take_notices(inspector.known.pending.as_ref())
                    .into_iter()
                    .for_each(&*watch.notices);
                inspector.sandbox = Some(sandbox);
                inspector.cover_the_rest();
                inspector.handle_events();
                inspector.mode = Mode::Watch;
            });
            watch.wake_thread();
            Ok(())
        })
        .await
    }

    /// Checks the project one last time and removes the placeholders. It is called once the sandbox
    /// has ended or errand has detached from it.
    pub async fn finish(self: &Arc<Self>) {
        let watch = self.clone();
        let _ = blocking(move || {
            let Some(State { mut inspector, mut held }) = watch.state.lock().take() else {
                return Ok(());
            };
            if inspector.mode == Mode::Watch {
                inspector.handle_events();
                inspector.poll(true);
                inspector.judge_work_in_progress();
                inspector.sandbox = None;
                let notices = inspector.take_notices();
                aside::leave_notices(inspector.known.pending.as_ref(), &notices);
            }
            held.is_in_use = false;
            drop((inspector, held));
            let _ = watch.bell.shutdown(std::net::Shutdown::Both);
            Ok(())
        })
        .await;
    }

    /// Runs `work` on the inspector, then delivers its notices and saves its state for the sweeper.
    fn with_inspector(&self, work: impl FnOnce(&mut Inspector)) {
        let Some(State { inspector, held }) = &mut *self.state.lock() else { return };
        work(inspector);
        inspector.take_notices().into_iter().for_each(&*self.notices);
        if std::mem::take(&mut inspector.has_unsaved_state)
            && let Some(Err(why)) = held.sweeper.as_ref().map(|it| it.store(&inspector.known))
        {
            tracing::warn!(
                "cannot note what the project holds, for the case that errand is killed: {why}"
            );
        }
    }

    fn wake_thread(&self) {
        // If the socket is full, the thread is about to wake.
        let _ = (&self.bell).write(b"!");
    }
}

#[async_trait]
impl Observer for Watch {
    fn begin(self: Arc<Self>) -> UnderWay {
        self.activity.begun.fetch_add(1, SeqCst);
        Box::new(Work(self))
    }

    fn sees_processes(&self) -> bool {
        self.activity.sees_processes()
    }

    async fn settle(self: Arc<Self>) {
        let is_done =
            |state: &Option<State>| state.as_ref().is_none_or(|it| it.inspector.is_up_to_date());
        if !self.state.try_lock().is_some_and(|state| is_done(&state)) {
            let watch = self.clone();
            let inspect = |inspector: &mut Inspector| {
                inspector.handle_events();
                inspector.poll(false);
                inspector.judge_work_in_progress();
            };
            let _ = tokio::task::spawn_blocking(move || watch.with_inspector(inspect)).await;
        }
    }

    async fn admit(self: Arc<Self>, path: &str) -> Result<()> {
        let roots = self.roots.iter().filter_map(|root| {
            Some(root.host.join(Path::new(path).strip_prefix(&root.inside).ok()?))
        });
        let Some(file) = roots.into_iter().next_back() else { return Ok(()) };
        let is_refused = move |state: &Option<State>| {
            state.as_ref().is_some_and(|it| {
                it.inspector.known.kind(&file, false).is_some_and(|kind| kind != Kind::Pointer)
            })
        };
        let at_once = self.state.try_lock().map(|state| is_refused(&state));
        let watch = self.clone();
        let is_refused = match at_once {
            Some(answer) => answer,
            None => blocking(move || Ok(is_refused(&watch.state.lock()))).await?,
        };
        if !is_refused {
            return Ok(());
        }
        let why = format!("{path}: a program on the user's machine would run that by itself");
        Err(Error::new(ErrorKind::ReadOnly, why))
    }
}

fn run_event_loop(watch: &Weak<Watch>, mut rung: UnixStream, queue: Option<&OwnedFd>) {
    // Leave events queued until the sandbox is attached, which sends the first wake-up.
    let mut rings = [0; 256];
    if !matches!(rung.read(&mut rings), Ok(1..)) {
        return;
    }
    let (mut pause, mut due) = (FIRST_PAUSE, Instant::now());
    loop {
        let sources = [Some(rung.as_fd()), queue.map(AsFd::as_fd)];
        let mut sources =
            Vec::from_iter(sources.iter().flatten().map(|it| PollFd::new(it, PollFlags::IN)));
        let left = Timespec::try_from(due.saturating_duration_since(Instant::now())).ok();
        let _ = poll(&mut sources, left.as_ref());
        let [has_rung, has_events] =
            [0, 1].map(|index| sources.get(index).is_some_and(|it| !it.revents().is_empty()));
        if has_rung && matches!(rung.read(&mut rings), Ok(0)) {
            return;
        }
        let Some(watch) = watch.upgrade().filter(|it| it.state.lock().is_some()) else { return };
        if has_rung {
            (pause, due) = (FIRST_PAUSE, Instant::now() + FIRST_PAUSE);
        }
        if Instant::now() >= due {
            // Judge every change made before this sample, and only then store it as `earlier`.
            let sample = watch.activity.sample();
            watch.with_inspector(|inspector| {
                let has_run = sample.is_none() || sample != *watch.activity.earlier.lock();
                inspector.handle_events();
                inspector.poll(has_run);
                *watch.activity.earlier.lock() = sample;
            });
            pause = LONGEST_PAUSE.min(pause * 2);
            due = Instant::now() + pause;
        } else if has_events {
            watch.with_inspector(Inspector::handle_events);
        }
    }
}
