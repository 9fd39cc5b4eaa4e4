//! Turns a transport into a backend.

mod probe;
mod user;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use self::probe::{Probe, Report};
pub use self::user::User;
use crate::bare::killing_children_of;
use crate::internal::{tail, unless_closed};
use crate::resident::Resident;
use crate::{Backend, Channel, Error, ErrorKind, OpenRequest, Result, Transport};

/// A target gets at least this long to answer, however short `terminal.silence_seconds` is.
const MIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The most bytes of a target's error output that go into an error.
const MAX_COMPLAINT: usize = 2000;

/// Probes the target, and serves it through the resident layer if the request allows that and
/// the target has Python, or else through POSIX sh alone. On failure it closes the transport.
pub async fn connect(
    transport: Arc<dyn Transport>,
    request: &OpenRequest,
) -> Result<Arc<dyn Backend>> {
    let attached = attach(transport.clone(), request).await;
    if attached.is_err()
        && let Err(also) = transport.close().await
    {
        tracing::warn!("could not let go of the sandbox: {also}");
    }
    attached
}

/// Like [`connect`], but on failure it leaves the transport open.
pub async fn attach(
    transport: Arc<dyn Transport>,
    request: &OpenRequest,
) -> Result<Arc<dyn Backend>> {
    let (mut report, layer, channel) = unless_closed(request, probe(&*transport, request)).await?;
    transport.describe(&mut report.facts);
    let fault = match layer {
        Layer::Resident => {
            let Report { facts, environment, .. } = report;
            return Ok(Arc::new(Resident::new(transport, facts, &environment, request, channel)));
        }
        Layer::Bare => "could not run errand's resident guest",
        Layer::BareSincePythonHung => "hung as it started",
    };
    if let Some(python) = report.facts.python.as_ref().filter(|_| request.resident) {
        report.facts.notices.push(format!(
            "{python} {fault}, so calls are slower: \
             put a working Python 3.6 or later first on the target's PATH"
        ));
    }
    Ok(crate::bare::backend(transport, report.facts, request, channel))
}

enum Layer {
    Resident,
    Bare,
    BareSincePythonHung,
}

async fn probe(
    transport: &dyn Transport,
    request: &OpenRequest,
) -> Result<(Report, Layer, Channel)> {
    let limit = request.patience.max(MIN_TIMEOUT);
    let silent = || {
        let seconds = limit.as_secs();
        let why = format!(
            "the target did not answer within {seconds} s: check that it is up and that its \
             login scripts wait for nothing, or raise terminal.silence_seconds"
        );
        Error::new(ErrorKind::Unavailable, why)
    };
    let probe = Probe::new(request);
    let spawned = timeout(limit, transport.spawn(&Probe::argv())).await;
    let Channel { mut stdin, stdout, stderr, .. } = spawned.map_err(|_| silent())??;
    let log = |piece: &[u8]| tracing::debug!(text = ?String::from_utf8_lossy(piece), "the target's stderr");
    let complaints = tokio::spawn(tail(InspectReader::new(stderr, log), MAX_COMPLAINT));
    let mut stdout = BufReader::new(stdout);
    let mut noise = Vec::new();

    let send = async {
        // Ignore write errors: if the shell has died, its output explains why.
        let _ = stdin.write_all(probe.input.as_bytes()).await;
        let _ = stdin.flush().await;
        Ok(())
    };
    let receive = async {
        let report = timeout(limit, probe.read(&mut stdout, &mut noise)).await??;
        if report.facts.scratch_dir.is_empty() {
            return Ok((report, Layer::Bare));
        }
        let mut greeting = pin!(Probe::read_greeting(&mut stdout));
        let layer = match timeout(limit, &mut greeting).await {
            Ok(is_guest) => {
                if is_guest? {
                    Layer::Resident
                } else {
                    Layer::Bare
                }
            }
            Err(_) => {
                let _ = timeout(limit, kill_python(transport, &report)).await;
                if timeout(limit, greeting).await?? {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Layer::BareSincePythonHung
            }
        };
        io::Result::Ok((report, layer))
    };
    match tokio::try_join!(receive, send).map(|(received, ())| received) {
        Err(cause) if cause.kind() == io::ErrorKind::TimedOut => Err(silent()),
        Ok((report, _)) if report.facts.scratch_dir.is_empty() => Err(Error::new(
            ErrorKind::Unavailable,
            "errand cannot make a directory in the target's TMPDIR or in /tmp: \
             make one of them writable, or free some space there",
        )),
        Ok((report, layer)) => {
            Ok((report, layer, Channel::new(stdin, Box::pin(stdout), Box::pin(tokio::io::empty()))))
        }
        Err(cause) => {
            drop((stdin, stdout));
            let complaints = timeout(Duration::from_secs(1), complaints).await;
            noise.extend(complaints.ok().and_then(Result::ok).unwrap_or_default().text.bytes());
            let said = String::from_utf8_lossy(&noise[noise.len().saturating_sub(MAX_COMPLAINT)..]);
            let said = said.replace(|c: char| c.is_control() && c != '\n', "");
            let said = if said.trim().is_empty() { "nothing" } else { said.trim() };
            let why = format!(
                "could not run `sh` on the target ({cause}): errand needs a POSIX shell on its \
                 PATH. The target said: {said}"
            );
            Err(Error::new(ErrorKind::Unavailable, why))
        }
    }
}

/// The probe's shell goes on without Python once that is dead.
async fn kill_python(transport: &dyn Transport, report: &Report) -> io::Result<()> {
    let shell = transport.spawn(&["sh".into()]).await.map_err(io::Error::other)?;
    let Channel { mut stdin, mut stdout, stderr, .. } = shell;
    drop(stderr);
    stdin.write_all(killing_children_of(report.pid, &report.facts.scratch_dir).as_bytes()).await?;
    stdin.shutdown().await?;
    tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await.map(drop)
}
