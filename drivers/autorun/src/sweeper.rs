//! Finishes the watch's work if errand is killed: it disarms what the sandbox wrote in its last
//! moments, and removes the placeholders.
#![allow(unsafe_code, reason = "a constructor takes the program over before its `main`")]

use std::fs::{self, DirBuilder};
use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use errand_native::ThisProgram;

use crate::aside;
use crate::events::Events;
use crate::files;
use crate::inspector::{Inspector, Mode};
use crate::known::ProjectState;
use crate::placeholder::Placeholder;

/// The environment variable that gives the sweeper's process the path of the record.
const VARIABLE: &str = "ERRAND_INTERNAL_SWEEP";
/// The first byte of a record. Only the program that wrote one reads it.
const FORMAT: u8 = 1;
/// How long a container's guest takes to end its processes.
const TIME_TO_END: Duration = Duration::from_secs(2);
const MAX_WAIT: Duration = Duration::from_secs(20);

/// The loader calls this before `main`, in every program that holds this crate.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static BEFORE_MAIN: extern "C" fn() = sweep_if_asked;

/// A shell that waits for this value to be dropped, and sweeps unless it was dismissed.
pub struct Sweeper {
    record: PathBuf,
    _lifeline: PipeWriter,
}

impl Sweeper {
    /// Starts the sweeper. Its shell also holds the inotify `queue` open, because the last close of
    /// an inotify descriptor takes many milliseconds, and errand would otherwise wait for that.
    pub fn start(record: PathBuf, queue: Option<&OwnedFd>) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(record.with_file_name(""))?;
        let (watched, lifeline) = io::pipe()?;
        match ThisProgram::find(&BEFORE_MAIN) {
            Ok(program) => {
                let mut shell = program.sweeper(VARIABLE, &record);
                shell.stdin(watched);
                if let Some(queue) = queue {
                    shell.stdout(queue.try_clone()?);
                }
                shell.spawn()?;
            }
            Err(why) => {
                tracing::warn!("if errand is killed, the project is not checked again: {why}")
            }
        }
        Ok(Self { record, _lifeline: lifeline })
    }

    pub fn store(&self, known: &ProjectState) -> io::Result<()> {
        files::replace(
            &self.record,
            &postcard::to_stdvec(&(FORMAT, known)).map_err(io::Error::other)?,
        )
    }

    pub fn dismiss(self) {
        let _ = fs::remove_file(&self.record);
    }
}

extern "C" fn sweep_if_asked() {
    let Some(record) = std::env::var_os(VARIABLE).filter(|_| !ThisProgram::is_privileged()) else {
        return;
    };
    let stored = fs::read(&record).unwrap_or_default();
    if let Ok((FORMAT, known)) = postcard::from_bytes::<(u8, ProjectState)>(&stored) {
        sweep(known);
    }
    let _ = fs::remove_file(record);
    // SAFETY: it ends the process without the exit handlers of a program that never started.
    unsafe { libc::_exit(0) }
}

fn sweep(known: ProjectState) {
    let (began, private) = (Instant::now(), known.private.clone());
    let has_ended = || match &private {
        Some(dir) => !Path::new(dir).exists() || began.elapsed() > MAX_WAIT,
        None => began.elapsed() > TIME_TO_END,
    };
    let mut inspector = Inspector::new(known, Events::default(), Mode::Sweep);
    // The last walk begins after the sandbox's end.
    while inspector.known.is_complete {
        let is_last = has_ended();
        inspector.walk();
        if is_last {
            break;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    inspector.judge_work_in_progress();
    let notices = inspector.take_notices();
    aside::leave_notices(inspector.known.pending.as_ref(), &notices);
    inspector
        .known
        .placeholders
        .iter()
        .filter_map(|it| Placeholder::find(it.as_ref()))
        .for_each(Placeholder::release);
}
