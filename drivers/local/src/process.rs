//! Starts a process under a supervisor, and follows it to its outcome.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use errand_core::{
    Control, Error, ErrorKind, ExecRequest, Exit, Outcome, Process, PtySize, Result, Signal,
    Stderr, Stdin,
};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::facts::Environment;
use crate::scratch::{MadeDir, Scratch};
use crate::streams::{self, End};
use crate::supervisor::{Order, Plan, Supervisor};
use crate::{mailbox, pty};

/// Owns the processes of one backend. Dropping it ends them.
pub(crate) struct Launcher {
    env: Environment,
    cwd: String,
    scratch: Scratch,
    closing: CancellationToken,
    /// What `close` waits for.
    pub(crate) tasks: TaskTracker,
}

impl Launcher {
    pub(crate) fn new(env: Environment, cwd: String, scratch: Scratch) -> Self {
        Self { env, cwd, scratch, closing: CancellationToken::new(), tasks: TaskTracker::new() }
    }

    pub(crate) fn start(&self, request: ExecRequest) -> Result<Process> {
        request.validate()?;
        let _counted = self.tasks.token();
        let hold = self.scratch.hold().filter(|_| !self.closing.is_cancelled());
        let hold = hold.ok_or_else(|| Error::new(ErrorKind::Lost, "the backend is closed"))?;
        let run_dir = request.run_dir.as_ref();
        let made = run_dir.map(|dir| self.scratch.make_run_dir(dir)).transpose()?;
        let listener = run_dir
            .filter(|dir| dir.mailbox)
            .map(|dir| mailbox::bind(&dir.path).map_err(|why| Error::io(&dir.path, &why)))
            .transpose()?;
        let unprepared = |why| Error::io("cannot open a process's streams", &why);
        let (ours, theirs) = open_streams(&request).map_err(unprepared)?;
        let side = request.side.as_deref().map(side_files).transpose().map_err(unprepared)?;
        let plan = Plan::new(&request, &self.env, &self.cwd, side.as_ref(), &hold)?;
        let supervisor = Supervisor::start(plan, theirs)?;

        let exited = CancellationToken::new();
        let (orders, pending) = mpsc::unbounded_channel();
        let (publish, outcome) = watch::channel(None);
        let terminal = request.pty.map(|_| Arc::downgrade(&ours.stdout));
        let stdout = streams::output(ours.stdout, exited.clone(), &self.tasks);
        let handle = Arc::new(Handle { orders, outcome, terminal });
        let mut process = Process::new(supervisor.pid(), stdout, handle);
        process.stdin = ours.stdin.map(|end| streams::input(end, exited.clone()));
        if let Some(end) = ours.stderr {
            process.stderr = streams::output(end, exited.clone(), &self.tasks);
        }
        if let Some(listener) = listener {
            let (sender, letters) = mpsc::channel(16);
            let serving = mailbox::serve(listener, sender);
            tokio::spawn(exited.clone().run_until_cancelled_owned(serving));
            process.letters = Some(letters);
        }
        let side = side.map(|[_, written]| written);
        let running = Running { supervisor, made, side, exited, publish };
        self.tasks.spawn(running.follow(pending, self.closing.clone()));
        Ok(process)
    }

    pub(crate) async fn close(&self) -> Result<()> {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.scratch.remove().await
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

/// Errand's ends of the standard streams.
struct Ends {
    stdin: Option<Arc<End>>,
    stdout: Arc<End>,
    stderr: Option<Arc<End>>,
}

fn open_streams(request: &ExecRequest) -> io::Result<(Ends, [OwnedFd; 3])> {
    if let Some(size) = request.pty {
        let (master, slave) = pty::open(size)?;
        let master = End::new(master)?;
        let ours = Ends { stdin: Some(master.clone()), stdout: master, stderr: None };
        return Ok((ours, [slave.try_clone()?, slave.try_clone()?, slave]));
    }
    let (stdin, input) = match request.stdin {
        Stdin::Null => (None, File::open("/dev/null")?.into()),
        Stdin::Piped => {
            let (theirs, ours) = io::pipe()?;
            (Some(End::new(ours)?), theirs.into())
        }
    };
    let (stdout, output) = io::pipe()?;
    let (stderr, errors) = match request.stderr {
        Stderr::Merged => (None, output.try_clone()?),
        Stderr::Separate => {
            let (ours, theirs) = io::pipe()?;
            (Some(End::new(ours)?), theirs)
        }
    };
    Ok((Ends { stdin, stdout: End::new(stdout)?, stderr }, [input, output.into(), errors.into()]))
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

struct Running {
    supervisor: Supervisor,
    made: Option<MadeDir>,
    side: Option<File>,
    exited: CancellationToken,
    publish: watch::Sender<Option<Outcome>>,
}

impl Running {
    async fn follow(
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
