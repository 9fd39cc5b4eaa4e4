//! What was last sent to a job, and what a terminal does with it.

use super::log::{Log, Mark};
use crate::output::without_whitespace;

/// The bracketed-paste markers, which a terminal puts around pasted text if the program has asked
/// for them.
pub(super) const PASTE: [&str; 2] = ["\x1b[200~", "\x1b[201~"];

/// The longest line, in bytes, that a terminal keeps in line mode, on Linux and on macOS.
const LINE_LIMIT: usize = 4095;
const LINE_LIMIT_ON_MACOS: usize = 1023;

/// The echo is looked for only if the input is at most this long.
const MAX_ECHO: usize = 64 << 10;

#[derive(Default)]
pub(super) struct LastInput {
    /// The position of the log when the input was sent.
    mark: Mark,
    /// What a full-screen program showed when the input was sent.
    screen: String,
    /// The echo that the terminal is expected to print, normalised by [`bare`].
    echo: String,
    /// How many bytes have been typed since the last line end.
    column: usize,
}

impl LastInput {
    /// Records that input is being sent. `typed` is the input if the job has a terminal, and is
    /// otherwise empty. Returns the length of its longest line.
    pub(super) fn note(&mut self, log: &Log, typed: &str) -> usize {
        (self.mark, self.screen) = (log.mark(), log.full_screen().unwrap_or_default());
        let is_entered = typed.ends_with(['\r', '\n']) && typed.len() <= MAX_ECHO;
        let entered = typed.replace(PASTE[0], "").replace(PASTE[1], "");
        self.echo = if is_entered { bare(&entered) } else { String::new() };
        let mut longest = 0;
        for byte in typed.bytes() {
            let ends_the_line = matches!(byte, b'\r' | b'\n' | 3 | 4 | 21);
            self.column = if ends_the_line { 0 } else { self.column + 1 };
            longest = longest.max(self.column);
        }
        longest
    }

    /// The rows of a full screen that have changed since the input.
    pub(super) fn changed_rows(&self, screen: &str) -> String {
        let old = self.screen.lines().chain(std::iter::repeat(""));
        let changed = screen.lines().zip(old).filter(|(new, old)| new != old);
        changed.map(|(new, _)| new).collect::<Vec<_>>().join("\n")
    }

    /// The output since the input, less the input's echo.
    pub(super) fn answer(&self, log: &Log) -> String {
        let mut text = log.since(&self.mark);
        let (mut start, mut expected) = (0, self.echo.as_str());
        for line in text.split_inclusive('\n') {
            // Python prints its continuation prompt before the echo of each further line.
            let shown = bare(line.strip_prefix("... ").filter(|_| start > 0).unwrap_or(line));
            match expected.strip_prefix(&shown).filter(|_| !expected.is_empty()) {
                Some(rest) => (start, expected) = (start + line.len(), rest),
                None => break,
            }
        }
        text.split_off(start)
    }
}

/// Removes the characters that a line editor adds when it wraps a line.
fn bare(text: &str) -> String {
    without_whitespace(text).replace('\\', "")
}

/// A notice, if a terminal may have cut a line of this length.
pub(super) fn too_long(length: usize, os: &str) -> Option<String> {
    let limit = if os == "Darwin" { LINE_LIMIT_ON_MACOS } else { LINE_LIMIT };
    (length > limit).then(|| {
        format!(
            "A line had {length} bytes, and a terminal drops what is past {limit} unless the program \
             reads single keys, as editors and most REPLs do. If it was cut, put the text in a file, \
             or run the job without `pty`."
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::Token;

    #[test]
    fn an_old_prompt_its_redrawing_and_the_echo_are_no_answer() {
        let (mut log, mut input) = (Log::new(true), LastInput::default());
        log.feed(Token::Text("hello\r\n>>> "));
        input.note(&log, "print('>>> ')\r");
        for (output, answer) in
            [("", ""), ("\r>>> print('>>> ", ""), ("')\r\n", ""), ("42\r\n>>> ", "42\n>>> ")]
        {
            log.feed(Token::Text(output));
            assert_eq!(input.answer(&log), answer);
        }
    }

    #[test]
    fn a_line_is_counted_over_several_writes() {
        let (log, mut input) = (Log::new(true), LastInput::default());
        assert_eq!(["abc", "de\rf", "\x03g"].map(|typed| input.note(&log, typed)), [3, 5, 1]);
    }
}
