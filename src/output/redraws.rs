//! Keeps only the last state of a line that a program redraws with carriage returns, on a pipe.

/// Once an unfinished line is longer than this, what has arrived of it is treated as final.
const MAX_LINE: usize = 16 << 10;

/// The notice that a result carries if earlier states of a line were dropped.
pub(crate) const REDRAWN: &str =
    "Lines that were redrawn after a carriage return show only their last state.";

#[derive(Default)]
pub(crate) struct Redraws {
    /// The unfinished line, with any carriage returns that follow it. Those are kept if a newline
    /// comes next.
    line: Vec<u8>,
    has_dropped: bool,
}

impl Redraws {
    /// Emits the text that can no longer be redrawn. Pieces end only at a line end, or where the
    /// `bytes` of a call ended.
    pub(crate) fn feed(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&[u8])) {
        while let [first, ..] = bytes {
            // Skip a colour or erase sequence after a CR. It does not redraw the line with text,
            // and would be dropped later anyway.
            if self.line.ends_with(b"\r")
                && let Some(rest) = bytes.strip_prefix(b"\x1b[")
                && let Some(end) =
                    rest.iter().take(32).position(|byte| !(b' '..b'@').contains(byte))
                && rest[end].is_ascii_alphabetic()
            {
                bytes = &rest[end + 1..];
                continue;
            }
            if self.line.ends_with(b"\r") && !matches!(first, b'\r' | b'\n') {
                self.has_dropped |= self.line[0] != b'\r';
                self.line.clear();
            }
            let piece;
            let end = memchr::memchr(b'\r', bytes).map_or(bytes.len(), |at| at + 1);
            (piece, bytes) = bytes.split_at(end);
            let (ended, open) =
                piece.split_at(memchr::memrchr(b'\n', piece).map_or(0, |at| at + 1));
            if !ended.is_empty() {
                self.finish(&mut emit);
                emit(ended);
            }
            self.line.extend_from_slice(open);
            if self.line.len() > MAX_LINE {
                self.finish(&mut emit);
            }
        }
    }

    /// Passes the unfinished line on.
    pub(crate) fn finish(&mut self, mut emit: impl FnMut(&[u8])) {
        emit(&self.line);
        self.line.clear();
    }

    pub(super) fn unfinished(&self) -> &[u8] {
        &self.line
    }

    pub(crate) fn has_dropped(&self) -> bool {
        self.has_dropped
    }
}
