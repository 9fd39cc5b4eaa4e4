//! Validates a search request, and builds its errors.

use errand_contract::{Error, ErrorKind, Result, SearchMode, SearchRequest};

pub(super) fn context(request: &SearchRequest) -> usize {
    match request.mode {
        SearchMode::Lines { context } => context,
        _ => 0,
    }
}

pub(super) fn validate(request: &SearchRequest) -> Result<()> {
    let longest = request.pattern.len().max(request.glob.as_ref().map_or(0, String::len));
    if longest > SearchRequest::MAX_PATTERN {
        let why =
            format!("a pattern or a glob is over {} bytes: shorten it", SearchRequest::MAX_PATTERN);
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    if context(request) > SearchRequest::MAX_CONTEXT {
        let why = format!("the context is over {} lines: ask for less", SearchRequest::MAX_CONTEXT);
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    if !request.path.starts_with('/') || request.path.contains('\0') {
        let why = "the path to search is relative or holds a NUL: give another";
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    Ok(())
}

/// The error for a `path` that cannot be searched, in the same words on every backend.
pub(super) fn refusal(request: &SearchRequest, kind: ErrorKind) -> Error {
    let why = match kind {
        ErrorKind::NotFound => "no such file or directory",
        ErrorKind::Permission => "permission denied",
        _ => "not a regular file or a directory",
    };
    Error::new(kind, format!("{}: {why}", request.path))
}
