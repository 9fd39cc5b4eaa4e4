//! Turns a transport into a backend.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use crate::probe::{Probe, Report};
use crate::resident::Resident;
use crate::{Backend, Channel, Error, ErrorKind, OpenRequest, Reader, Result, Transport};

/// A target gets at least this long to answer, however short the request's patience.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);

/// How much of a target's complaints goes into an error.
const MAX_COMPLAINT: usize = 2000;

/// Probes the target, and serves it through the resident layer if the request allows that and
/// the target has Python, or else through POSIX sh alone. On failure it closes the transport.
pub async fn connect(
    transport: Arc<dyn Transport>,
    request: &OpenRequest,
) -> Result<Arc<dyn Backend>> {
    let (mut report, channel) = match probe(&*transport, request).await {
        Ok(answer) => answer,
        Err(error) => {
            if let Err(also) = transport.close().await {
                tracing::warn!("could not let go of the sandbox: {also}");
            }
            return Err(error);
        }
    };
    transport.describe(&mut report.facts);
    if report.guest {
        return Ok(Arc::new(Resident::new(transport, report, request, channel)));
    }
    if let Some(python) = report.facts.python.as_ref().filter(|_| request.resident) {
        report.facts.notices.push(format!(
            "{python} could not run errand's resident guest, so calls are slower: \
             put a working Python 3.6 or later first on the target's PATH"
        ));
    }
    Ok(crate::bare::backend(transport, report.facts, request, channel))
}

async fn probe(transport: &dyn Transport, request: &OpenRequest) -> Result<(Report, Channel)> {
    let patience = request.patience.max(LEAST_PATIENCE);
    let silent = || {
        let seconds = patience.as_secs();
        let why = format!(
            "the target did not answer within {seconds} s: check that it is up and that its \
             login scripts wait for nothing, or raise terminal.silence_seconds"
        );
        Error::new(ErrorKind::Unavailable, why)
    };
    let probe = Probe::new(request);
    let spawned = timeout(patience, transport.spawn(&Probe::argv())).await;
    let Channel { mut stdin, stdout, stderr, .. } = spawned.map_err(|_| silent())??;
    let complaints = tokio::spawn(last_words(stderr));
    let mut stdout = BufReader::new(stdout);
    let mut noise = Vec::new();

    let send = async {
        // If the shell has gone, its output says why better than a broken pipe does.
        let _ = stdin.write_all(probe.input.as_bytes()).await;
        let _ = stdin.flush().await;
        Ok(())
    };
    let exchange = async { tokio::try_join!(probe.read(&mut stdout, &mut noise), send) };
    match timeout(patience, exchange).await.map_err(|_| silent())? {
        Ok((report, ())) if report.facts.scratch_dir.is_empty() => Err(Error::new(
            ErrorKind::Unavailable,
            "errand cannot make a directory in the target's TMPDIR or in /tmp: \
             make one of them writable, or free some space there",
        )),
        Ok((report, ())) => {
            Ok((report, Channel::new(stdin, Box::pin(stdout), Box::pin(tokio::io::empty()))))
        }
        Err(cause) => {
            drop((stdin, stdout));
            let complaints = timeout(Duration::from_secs(1), complaints).await;
            noise.extend(complaints.ok().and_then(Result::ok).unwrap_or_default());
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

/// Drains `stream` into the log, and gives its end.
async fn last_words(mut stream: Reader) -> Vec<u8> {
    let mut tail = Vec::new();
    let mut piece = [0; 1024];
    while let Ok(count @ 1..) = stream.read(&mut piece).await {
        tracing::debug!(text = ?String::from_utf8_lossy(&piece[..count]), "the target's stderr");
        tail.extend(&piece[..count]);
        tail.drain(..tail.len().saturating_sub(MAX_COMPLAINT));
    }
    tail
}
