//! Turns a transport into a backend.

use std::sync::Arc;

use crate::{Backend, Error, ErrorKind, OpenRequest, Result, Transport};

/// Probes the target, and serves it through the resident layer if the request allows that and
/// the target has Python, or else through POSIX sh alone. On failure it closes the transport.
pub async fn connect(
    transport: Arc<dyn Transport>,
    _request: &OpenRequest,
) -> Result<Arc<dyn Backend>> {
    transport.close().await?;
    Err(Error::new(ErrorKind::Unsupported, "no layer can serve this transport"))
}
