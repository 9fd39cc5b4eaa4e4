//! Reads the host's frames, starts a task for each stream, and passes later frames to that task.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use errand_contract::{Error, ErrorKind, Result};
use errand_native::disk::ThisDisk;
use errand_native::{Launcher, Role, Setup};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::sockets::Sockets;
use super::stdio::Input;
use super::{calls, disk, process};
use crate::wire::frame::{self, Frame, Kind, Lane, Sender};
use crate::wire::{Hello, Outbox, Request, Stream, decode};

pub(super) struct Router {
    scratch_dir: String,
    outbox: Arc<Outbox>,
    /// This is `None` until the host's first frame arrives.
    machine: Option<Arc<Services>>,
    routes: Arc<Mutex<HashMap<u32, Route>>>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

/// What the streams' tasks share.
struct Services {
    launcher: Launcher,
    sockets: Sockets,
    disk: ThisDisk,
    scratch_dir: String,
    closing: CancellationToken,
}

/// The way to one stream's task.
struct Route {
    stream: Arc<Stream>,
    cancel: CancellationToken,
    /// Carries `Signal` and `Resize` frames to a process's task.
    orders: mpsc::UnboundedSender<Frame>,
}

impl Router {
    pub fn new(scratch_dir: &str, outbox: Arc<Outbox>) -> Self {
        let (tasks, closing) = (TaskTracker::new(), CancellationToken::new());
        let scratch_dir = scratch_dir.into();
        Self { scratch_dir, outbox, machine: None, routes: Arc::default(), tasks, closing }
    }

    /// Handles frames until the connection ends. Returns true if the host says goodbye. Returns
    /// false if it disconnects, breaks the protocol, or is silent for longer than `lease`.
    pub async fn listen(&mut self, mut input: Input, lease: Duration) -> bool {
        let mut buffer = BytesMut::new();
        while let Ok(Ok(1..)) = timeout(lease, input.read(&mut buffer)).await {
            while let Some(frame) = frame::decode(&mut buffer, Sender::Host).transpose() {
                match frame {
                    Ok(frame) if frame.kind == Kind::Bye => return true,
                    Ok(frame) if self.route(&frame).is_some() => {}
                    _ => return false,
                }
            }
            // A large request must not pin its memory for the rest of the connection.
            if buffer.is_empty() {
                buffer = BytesMut::new();
            }
        }
        false
    }

    fn route(&mut self, frame: &Frame) -> Option<()> {
        match frame.kind {
            Kind::Ping => self.outbox.send(0, Kind::Ping, Lane::Main, &[]),
            Kind::Hello => self.machine = Some(self.machine(decode(&frame.payload).ok()?)),
            Kind::Open => self.open(frame.stream, decode(&frame.payload).ok()?)?,
            // Ignore a frame for an unknown stream: the host may not know yet that it has ended.
            kind => match (self.routes.lock().get(&frame.stream), kind) {
                (None, _) => {}
                (Some(route), Kind::Cancel) => route.cancel.cancel(),
                (Some(route), Kind::Signal | Kind::Resize) => _ = route.orders.send(frame.clone()),
                (Some(route), _) => route.stream.accept(frame).ok()?,
            },
        }
        Some(())
    }

    fn machine(&self, hello: Hello) -> Arc<Services> {
        let Hello { environment, cwd, has_memory_limit, is_untraceable } = hello;
        if is_untraceable {
            errand_native::allow_tracing(false);
        }
        let variable = |entry: &[u8]| {
            let (name, value) = entry.split_at(memchr::memchr(b'=', entry)?);
            Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
        };
        let env = environment.split(|byte| *byte == 0).filter_map(variable).collect();
        let (scratch_dir, role) = (self.scratch_dir.clone(), Role::Guest { has_memory_limit });
        Arc::new(Services {
            launcher: Launcher::new(Setup { env, cwd, scratch_dir: scratch_dir.clone(), role }),
            sockets: Sockets::default(),
            disk: ThisDisk::default(),
            scratch_dir,
            closing: self.closing.clone(),
        })
    }

    fn open(&self, id: u32, request: Request) -> Option<()> {
        let (machine, routes) = (self.machine.clone()?, self.routes.clone());
        let stream = Arc::new(Stream::new(id, request.window(), self.outbox.clone()));
        let (cancel, (orders, pending)) = (self.closing.child_token(), mpsc::unbounded_channel());
        routes.lock().insert(id, Route { stream: stream.clone(), cancel: cancel.clone(), orders });
        self.tasks.spawn(async move {
            let result = machine.serve(request, &stream, &cancel, pending).await;
            routes.lock().remove(&id);
            stream.conclude(result);
        });
        Some(())
    }

    /// Ends every process and operation, and waits for them.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        if let Some(machine) = &self.machine {
            machine.launcher.close().await;
        }
    }
}

impl Services {
    async fn serve(
        &self,
        request: Request,
        stream: &Arc<Stream>,
        cancel: &CancellationToken,
        orders: mpsc::UnboundedReceiver<Frame>,
    ) -> Result<()> {
        // Processes and connections handle cancellation themselves: a process still reports its
        // exit, and a connection delivers the bytes that it has.
        match request {
            Request::Exec(request) => {
                let ending = process::Ending { kill: cancel, closing: &self.closing };
                return process::serve(&self.launcher, request, stream, orders, ending).await;
            }
            Request::Dial(_)
            | Request::Listen(_)
            | Request::Arrivals
            | Request::Accept(_)
            | Request::ServeDns
            | Request::NextLookup
            | Request::Publish(..)
            | Request::Mark(_) => return self.sockets.serve(request, stream, cancel).await,
            _ => {}
        }
        let work = async {
            match request {
                Request::RealPath(_)
                | Request::Survey { .. }
                | Request::News { .. }
                | Request::Fetch { .. }
                | Request::Change { .. } => {
                    disk::serve(self.disk.clone(), request, stream, self.launcher.tasks()).await
                }
                _ => calls::serve(request, stream, &self.scratch_dir, self.launcher.tasks()).await,
            }
        };
        let abandoned = || Error::new(ErrorKind::Other, "the call was abandoned").after_start();
        cancel.run_until_cancelled(work).await.ok_or_else(abandoned)?
    }
}
