//! Starts a process under a supervisor, and follows it to its outcome.

mod spare;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use errand_contract::{
    Control, Error, ErrorKind, ExecRequest, Exit, Outcome, Process, PtySize, Result, Signal,
};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::spare::Spare;
use crate::mailbox::Mailbox;
use crate::pty;
use crate::scratch::MadeDir;
use crate::setup::{Role, Setup};
use crate::streams::{self, End, Ends};
use crate::supervisor::{Order, Plan, Supervisor};

/// Starts the processes of one backend. Dropping it ends them.
pub struct Launcher {
    starter: Starter,
    /// A process that is started early. Only the guest keeps one: its supervisor is a fork, which
    /// on the host would pin the memory of a large program.
    spare: Option<Arc<Spare>>,
}

impl Launcher {
    /// A launcher with no processes yet.
    pub fn new(setup: Setup) -> Self {
        let spare = matches!(setup.role, Role::Guest { .. }).then(Arc::default);
        let (closing, tasks) = (CancellationToken::new(), TaskTracker::new());
        Self { starter: Starter { setup: Arc::new(setup), closing, tasks }, spare }
    }

    /// What [`close`](Self::close) waits for.
    pub fn tasks(&self) -> &TaskTracker {
        &self.starter.tasks
    }

    /// Starts a process, and returns once it runs.
    pub async fn start(&self, request: ExecRequest) -> Result<Process> {
        request.validate()?;
        match &self.spare {
            Some(spare) => spare.start(&self.starter, &request).await,
            None => Ok(self.starter.start(&request).await?.process),
        }
    }

    /// Ends every process, and waits until their trees are dead.
    pub async fn close(&self) {
        self.starter.closing.cancel();
        self.starter.tasks.close();
        self.starter.tasks.wait().await;
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.starter.closing.cancel();
    }
}

/// The part of a launcher that its tasks share.
#[derive(Clone)]
struct Starter {
    setup: Arc<Setup>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

struct Started {
    process: Process,
    handle: Arc<Handle>,
    /// The file that the process reads as descriptor 8.
    given: Option<File>,
}

impl Starter {
    async fn start(&self, request: &ExecRequest) -> Result<Started> {
        let _counted = self.tasks.token();
        if self.closing.is_cancelled() {
            return Err(Error::new(ErrorKind::Lost, "the backend is closed"));
        }
        let run_dir = request.run_dir.as_ref();
        let made = run_dir.map(|dir| MadeDir::new(&self.setup.scratch_dir, dir)).transpose()?;
        let open_mailbox = match self.setup.role {
            Role::Host { .. } => Mailbox::socket,
            Role::Guest { .. } => Mailbox::files,
        };
        let mailbox = run_dir
            .filter(|dir| dir.mailbox)
            .map(|dir| open_mailbox(&dir.path).map_err(|why| Error::io(&dir.path, &why)))
            .transpose()?;
        let unprepared = |why| Error::io("cannot open a process's streams", &why);
        let (ours, theirs) =
            Ends::open(request.pty, request.stdin, request.stderr).map_err(unprepared)?;
        let side = request.side.as_deref().map(side_files).transpose().map_err(unprepared)?;
        let plan = Plan::new(request, &self.setup, side.as_ref())?;
        let supervisor = Supervisor::start(plan, theirs).await?;

        let exited = CancellationToken::new();
        let (orders, pending) = mpsc::unbounded_channel();
        let (publish, outcome) = watch::channel(None);
        let terminal = request.pty.map(|_| Arc::downgrade(&ours.stdout));
        let stdout = streams::output(ours.stdout, exited.clone(), &self.tasks);
        let handle = Arc::new(Handle { orders, outcome, terminal });
        let mut process = Process::new(supervisor.pid(), stdout, handle.clone());
        process.stdin = ours.stdin.map(|end| streams::input(end, exited.clone()));
        if let Some(end) = ours.stderr {
            process.stderr = streams::output(end, exited.clone(), &self.tasks);
        }
        if let Some(mailbox) = mailbox {
            let (sender, letters) = mpsc::channel(16);
            tokio::spawn(exited.clone().run_until_cancelled_owned(mailbox.serve(sender)));
            process.letters = Some(letters);
        }
        let (given, side) = side.map(|[given, written]| (given, written)).unzip();
        let running = Running { supervisor, made, side, exited, publish };
        self.tasks.spawn(running.supervise(pending, self.closing.clone()));
        Ok(Started { process, handle, given })
    }
}

/// The files behind descriptors 8 and 9.
fn side_files(content: &[u8]) -> io::Result<[File; 2]> {
    let read = nameless_file()?;
    read.write_all_at(content, 0)?;
    Ok([read, nameless_file()?])
}

fn nameless_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    if let Ok(fd) = rustix::fs::memfd_create("side", rustix::fs::MemfdFlags::CLOEXEC) {
        return Ok(fd.into());
    }
    tempfile::tempfile()
}

fn read_side(file: &File) -> io::Result<Bytes> {
    let mut content = vec![0; file.metadata()?.len().min(ExecRequest::MAX_SIDE as u64) as usize];
    file.read_exact_at(&mut content, 0)?;
    Ok(content.into())
}

/// The state of the task that follows one process to its outcome.
struct Running {
    supervisor: Supervisor,
    made: Option<MadeDir>,
    side: Option<File>,
    exited: CancellationToken,
    publish: watch::Sender<Option<Outcome>>,
}

impl Running {
    async fn supervise(
        mut self,
        mut orders: mpsc::UnboundedReceiver<Order>,
        closing: CancellationToken,
    ) {
        let obey = async {
            while let Some(Some(order)) = closing.run_until_cancelled(orders.recv()).await {
                self.supervisor.order(order).await;
            }
            self.supervisor.order(Order::EndTree).await;
            std::future::pending().await
        };
        let mut outcome = tokio::select! {
            outcome = self.supervisor.outcome() => outcome,
            never = obey => never,
        };
        self.exited.cancel();
        outcome.side = self.side.and_then(|file| read_side(&file).ok()).unwrap_or_default();
        if let Some(made) = self.made {
            let _ = tokio::task::spawn_blocking(move || drop(made)).await;
        }
        self.publish.send_replace(Some(outcome));
        self.supervisor.reap().await;
    }
}

/// Dropping this closes `orders`, which ends the tree.
struct Handle {
    orders: mpsc::UnboundedSender<Order>,
    outcome: watch::Receiver<Option<Outcome>>,
    terminal: Option<Weak<End>>,
}

#[async_trait]
impl Control for Handle {
    async fn signal(&self, signal: Signal) -> Result<()> {
        let _ = self.orders.send(Order::Signal(signal));
        Ok(())
    }

    fn kill_tree(&self) {
        let _ = self.orders.send(Order::EndTree);
    }

    async fn resize(&self, size: PtySize) -> Result<()> {
        let Some(terminal) = &self.terminal else {
            return Err(Error::new(ErrorKind::Invalid, "the process has no terminal to resize"));
        };
        let Some(master) = terminal.upgrade() else { return Ok(()) };
        pty::resize(master.fd(), size).map_err(|why| Error::io("cannot resize the terminal", &why))
    }

    async fn wait(&self) -> Outcome {
        let mut outcome = self.outcome.clone();
        let ended = outcome.wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
        ended.unwrap_or_else(|| Outcome::new(Exit::Lost))
    }
}
