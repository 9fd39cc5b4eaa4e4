//! Where a case runs, and the steps that cases share.

use std::fmt::Debug;
use std::io::Cursor;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;

use crate::{
    Backend, ErrorKind, ExecRequest, Exit, Outcome, Process, ReadRequest, Reader, Result,
    WriteRequest, Written, quote, random_hex,
};

/// Long enough for a slow target under load.
const CEILING: Duration = Duration::from_secs(60);

pub(super) const AS_ROOT: &str = "modes do not bind this user";

/// A backend, and an empty directory on it.
pub(super) struct Site {
    pub backend: Arc<dyn Backend>,
    pub dir: String,
    skipped: OnceLock<&'static str>,
}

/// The output and the outcome of a finished process.
pub(super) struct Ran {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub outcome: Outcome,
}

impl Ran {
    /// Its output, as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }
}

impl Site {
    /// Runs `case` in a new directory, and gives the reason if it was skipped.
    pub async fn visit(
        backend: Arc<dyn Backend>,
        case: impl AsyncFn(&Self),
    ) -> Option<&'static str> {
        let dir = format!("{}/case-{}", backend.facts().scratch_dir, random_hex(8));
        let site = Self { backend, dir, skipped: OnceLock::new() };
        site.check(ExecRequest::new(["mkdir", &site.dir])).await;
        case(&site).await;
        let remove = ["sh", "-c", r#"chmod -R u+rwx "$0"; rm -rf "$0""#, &site.dir];
        site.check(ExecRequest::new(remove)).await;
        site.skipped.into_inner()
    }

    /// Records that what the case is named for cannot be checked on this backend.
    pub fn skip(&self, why: &'static str) {
        let _ = self.skipped.set(why);
    }

    /// The absolute path of `name` in the directory.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.dir)
    }

    /// A request that runs `argv` in the directory.
    pub fn command(&self, argv: &[&str]) -> ExecRequest {
        adjusted(ExecRequest::new(argv.iter().copied()), |it| it.cwd = Some(self.dir.clone()))
    }

    /// A request that runs `script` with `sh` in the directory.
    pub fn script(&self, script: &str) -> ExecRequest {
        self.command(&["sh", "-c", script])
    }

    pub async fn start(&self, request: ExecRequest) -> Process {
        soon("the start", self.backend.exec(request)).await.expect("the process starts")
    }

    pub async fn run(&self, request: ExecRequest) -> Ran {
        finish(self.start(request).await).await
    }

    /// Runs a script that must succeed, and gives its output.
    pub async fn sh(&self, script: &str) -> String {
        self.check(self.script(script)).await
    }

    /// Runs a request that must succeed, and gives its output.
    pub async fn check(&self, request: ExecRequest) -> String {
        let argv = request.argv.clone();
        let ran = self.run(request).await;
        let errors = String::from_utf8_lossy(&ran.stderr);
        assert_eq!(ran.outcome.exit, Exit::Code(0), "{argv:?} said {errors:?}");
        ran.text()
    }

    /// Whether a script succeeds.
    pub async fn holds(&self, script: &str) -> bool {
        self.run(self.script(script)).await.outcome.exit == Exit::Code(0)
    }

    pub async fn exists(&self, path: &str) -> bool {
        self.holds(&format!("test -e {}", quote(path))).await
    }

    /// Waits until a script succeeds.
    pub async fn until(&self, script: &str) {
        let began = Instant::now();
        while !self.holds(script).await {
            assert!(began.elapsed() < CEILING, "this never held: {script}");
            tokio::time::sleep(Duration::from_millis(30) + began.elapsed() / 8).await;
        }
    }
}

/// Closes a process's input, reads its output and waits for it.
pub(super) async fn finish(mut process: Process) -> Ran {
    process.stdin = None;
    let (stdout, stderr) = tokio::join!(read_all(process.stdout), read_all(process.stderr));
    Ran { stdout, stderr, outcome: soon("the exit", process.control.wait()).await }
}

pub(super) async fn read_all(mut reader: Reader) -> Vec<u8> {
    let mut all = Vec::new();
    soon("the end of the output", reader.read_to_end(&mut all)).await.expect("output is read");
    all
}

/// Reads up to and including `end`, and no further.
pub(super) async fn read_through(reader: &mut Reader, end: &str) -> String {
    let mut seen = Vec::new();
    while !seen.ends_with(end.as_bytes()) {
        match tokio::time::timeout(CEILING, reader.read_u8()).await {
            Ok(Ok(byte)) => seen.push(byte),
            _ => panic!("{end:?} never came, after {:?}", String::from_utf8_lossy(&seen)),
        }
    }
    String::from_utf8_lossy(&seen).into_owned()
}

/// Awaits `future`, and panics if it hangs.
pub(super) async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(CEILING, future).await;
    result.unwrap_or_else(|_| panic!("waited {CEILING:?} in vain for {what}"))
}

/// `length` bytes of every value, in an order that shows a lost or repeated block.
pub(super) fn noise(length: usize) -> Vec<u8> {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut bytes = Vec::with_capacity(length + 8);
    while bytes.len() < length {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

pub(super) async fn fails<T: Debug>(call: impl Future<Output = Result<T>>) -> ErrorKind {
    let error = soon("the refusal", call).await.expect_err("a refusal");
    assert!(!error.may_have_started(), "{error}");
    error.kind()
}

pub(super) async fn get(site: &Site, name: &str) -> Vec<u8> {
    read_all(site.backend.read(ReadRequest::new(site.path(name))).await.expect("it opens").data)
        .await
}

pub(super) async fn put(
    site: &Site,
    name: &str,
    content: &[u8],
    adjust: impl FnOnce(&mut WriteRequest),
) -> Result<Written> {
    let mut request = WriteRequest::new(site.path(name), content.len() as u64);
    adjust(&mut request);
    soon("the write", site.backend.write(request, Box::pin(Cursor::new(content.to_vec())))).await
}

/// A request, after `change` has set some of its fields.
pub(super) fn adjusted<T>(mut request: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut request);
    request
}
