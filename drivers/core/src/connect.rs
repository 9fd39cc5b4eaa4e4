//! Turns a transport into a backend.

mod no_guest;
mod probe;
mod user;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use self::no_guest::NoGuest;
use self::probe::{Probe, ProbeMessage, Report};
pub use self::user::User;
use crate::bare::{self, Helper};
use crate::host::blocking;
use crate::observed::observed;
use crate::resident::Resident;
use crate::streams::tail;
use crate::{
    Backend, Channel, Error, ErrorKind, OpenRequest, Reader, Result, Transport, Writer, random_hex,
    unless_closed,
};

/// A target gets at least this long to answer, however short `terminal.silence_seconds` is.
const MIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The most bytes of a target's error output that go into an error.
const MAX_COMPLAINT: usize = 2000;

/// The target must take this many bytes of the guest within each timeout.
const PIECE: usize = 64 << 10;

/// Probes the target, and serves it through errand's guest if the request allows that and the guest
/// can run there, or else through POSIX sh alone. On failure it closes the transport.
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
    let Probed { mut report, guest, channel } =
        unless_closed(request, probe(&*transport, request)).await?;
    transport.describe(&mut report.facts);
    let Report { mut facts, environment } = report;
    let helper = match guest {
        Ok(path) => {
            facts.helper = Some(vec![path]);
            let resident = Resident::new(transport, facts, environment, request, channel);
            return Ok(observed(Arc::new(resident)));
        }
        Err(NoGuest::Disabled) => {
            let (transport, request) = (transport.clone(), request.clone());
            Helper::Later(Box::new(move || lend_guest(transport.clone(), request.clone()).boxed()))
        }
        Err(why) => {
            facts.notices.push(format!(
                "Calls are slower on this target, and it has no checkpoints, egress or lasting jobs: {why}"
            ));
            Helper::Never(why.into())
        }
    };
    Ok(observed(bare::backend(transport, facts, request, channel, helper)))
}

/// Sends the guest's file to a bare target, for use as the helper. An idle guest keeps the file
/// available for as long as the channel is open.
async fn lend_guest(
    transport: Arc<dyn Transport>,
    mut request: OpenRequest,
) -> Result<(String, Channel)> {
    (request.resident, request.owner, request.lease) = (true, random_hex(12), Duration::MAX);
    let Probed { guest, channel, .. } = probe(&*transport, &request).await?;
    Ok((guest?, channel))
}

/// The result of probing a target.
struct Probed {
    report: Report,
    /// The path of the guest that now serves the channel, or why there is none. Without a guest,
    /// the shell waits for EOF.
    guest: Result<String, NoGuest>,
    channel: Channel,
}

async fn probe(transport: &dyn Transport, request: &OpenRequest) -> Result<Probed> {
    let limit = request.patience.max(MIN_TIMEOUT);
    let silent = || {
        let seconds = limit.as_secs();
        let why = format!(
            "the target did not answer within {seconds} s: check that it is up and that its \
             login scripts wait for nothing, or raise terminal.silence_seconds"
        );
        Error::new(ErrorKind::Unavailable, why)
    };
    let probe = Probe::new(request, &transport.delivery());
    let spawned = timeout(limit, transport.spawn(&["sh".into()])).await;
    let Channel { mut stdin, stdout, stderr, .. } = spawned.map_err(|_| silent())??;
    let log = |piece: &[u8]| tracing::debug!(text = ?String::from_utf8_lossy(piece), "the target's stderr");
    let complaints = tokio::spawn(tail(InspectReader::new(stderr, log), MAX_COMPLAINT));
    let (mut stdout, mut noise) = (BufReader::new(stdout), Vec::new());

    let conversed = run_probe(&probe, (&mut stdin, &mut stdout), &mut noise, limit).await;
    let cause = match conversed {
        Err(cause) if cause.kind() == io::ErrorKind::TimedOut => return Err(silent()),
        Ok(None) => {
            let why = "errand cannot make a directory in the target's TMPDIR or in /tmp: \
                       make one of them writable, or free some space there";
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        Ok(Some((_, Err(NoGuest::GuestPathFails)))) => NoGuest::GuestPathFails.to_string(),
        Ok(Some((report, guest))) => {
            let channel = Channel::new(stdin, Box::pin(stdout), Box::pin(tokio::io::empty()));
            return Ok(Probed { report, guest, channel });
        }
        Err(cause) => format!(
            "could not run `sh` on the target ({cause}): errand needs a POSIX shell on its PATH"
        ),
    };
    drop((stdin, stdout));
    let complaints = timeout(Duration::from_secs(1), complaints).await;
    noise.extend(complaints.ok().and_then(Result::ok).unwrap_or_default().text.bytes());
    let said = String::from_utf8_lossy(&noise[noise.len().saturating_sub(MAX_COMPLAINT)..]);
    let said = said.replace(|c: char| c.is_control() && c != '\n', "");
    let said = if said.trim().is_empty() { "nothing" } else { said.trim() };
    Err(Error::new(ErrorKind::Unavailable, format!("{cause}. The target said: {said}")))
}

/// Sends the probe, and then the guest if the probe asks for it. Returns `None` if the probe could
/// not make a scratch directory.
async fn run_probe(
    probe: &Probe,
    (stdin, stdout): (&mut Writer, &mut BufReader<Reader>),
    noise: &mut Vec<u8>,
    limit: Duration,
) -> io::Result<Option<(Report, Result<String, NoGuest>)>> {
    let receive = async { timeout(limit, probe.read(&mut *stdout, noise)).await? };
    let (report, ()) = tokio::try_join!(receive, send(stdin, probe.input.as_bytes(), limit))?;
    if report.facts.scratch_dir.is_empty() {
        return Ok(None);
    }
    let mut word = timeout(limit, Probe::read_word(&mut *stdout)).await??;
    if let ProbeMessage::Send(guest) = word {
        let program = blocking(|| guest.program()).await.map_err(io::Error::other)?;
        send(stdin, &program, limit).await?;
        word = timeout(limit, Probe::read_word(stdout)).await??;
    }
    match word {
        ProbeMessage::Guest(path) => Ok(Some((report, Ok(path)))),
        ProbeMessage::Shell(why) => Ok(Some((report, Err(why)))),
        ProbeMessage::Send(_) => Err(io::Error::other("it asked for the guest twice")),
    }
}

/// Writes `bytes` to the probe. Only a timeout is an error: if the shell has died, its output
/// explains why.
async fn send(stdin: &mut Writer, bytes: &[u8], limit: Duration) -> io::Result<()> {
    for piece in bytes.chunks(PIECE) {
        if timeout(limit, stdin.write_all(piece)).await?.is_err() {
            return Ok(());
        }
    }
    timeout(limit, stdin.flush()).await.map(drop).map_err(io::Error::from)
}
