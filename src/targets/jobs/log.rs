//! The bounded record of a job's output.

use std::num::NonZeroU16;

use crate::output::{Renderer, TERMINAL, Token, last_chars};

/// A log keeps this many of its last characters.
const MAX_CHARS: usize = 200_000;

pub(super) struct Log {
    renderer: Renderer,
    screen: Option<Box<vt100::Parser>>,
    settled: String,
    /// The characters in `settled`.
    held: usize,
    /// The lines, and the unread characters, that have been dropped from the front.
    dropped_lines: usize,
    dropped_unread: usize,
    /// How many bytes have fallen off the front.
    dropped_bytes: usize,
    polled: Mark,
}

/// A position in a log: the length of the settled text, and the unsettled text that followed it.
/// Unsettled text can still be overwritten.
#[derive(Default)]
pub(super) struct Mark {
    settled: usize,
    unsettled: String,
}

impl Log {
    pub(super) fn new(terminal: bool) -> Self {
        let size = |cells| NonZeroU16::new(cells).unwrap_or(NonZeroU16::MIN);
        Self {
            renderer: Renderer::new(terminal),
            screen: terminal
                .then(|| Box::new(vt100::Parser::new(size(TERMINAL.rows), size(TERMINAL.cols), 0))),
            settled: String::new(),
            held: 0,
            dropped_lines: 0,
            dropped_unread: 0,
            dropped_bytes: 0,
            polled: Mark::default(),
        }
    }

    pub(super) fn feed(&mut self, token: Token<'_>) {
        if let Some(screen) = &mut self.screen {
            let (Token::Text(text) | Token::Escape(text)) = token;
            screen.process(text.as_bytes());
        }
        let before = self.settled.len();
        self.renderer.feed(token, &mut self.settled);
        self.held += self.settled[before..].chars().count();
        if self.held > MAX_CHARS + MAX_CHARS / 4 {
            let kept = if self.settled.is_ascii() {
                MAX_CHARS
            } else {
                last_chars(&self.settled, MAX_CHARS).len()
            };
            let cut = self.settled.len() - kept;
            self.dropped_lines +=
                memchr::memchr_iter(b'\n', &self.settled.as_bytes()[..cut]).count();
            self.dropped_unread +=
                self.settled[self.start_of(&self.polled).min(cut)..cut].chars().count();
            self.dropped_bytes += cut;
            self.settled.drain(..cut);
            self.held = MAX_CHARS;
        }
    }

    pub(super) fn text(&self) -> String {
        self.settled.clone() + &self.renderer.unsettled()
    }

    pub(super) fn tail(&self, chars: usize) -> String {
        let text = last_chars(&self.settled, chars).to_owned() + &self.renderer.unsettled();
        last_chars(&text, chars).to_owned()
    }

    pub(super) fn dropped_lines(&self) -> usize {
        self.dropped_lines
    }

    pub(super) fn mark(&self) -> Mark {
        Mark {
            settled: self.dropped_bytes + self.settled.len(),
            unsettled: self.renderer.unsettled(),
        }
    }

    fn start_of(&self, mark: &Mark) -> usize {
        mark.settled.saturating_sub(self.dropped_bytes)
    }

    /// The text from `mark` on, and how many of its leading bytes are unchanged since the mark was
    /// made.
    fn after(&self, mark: &Mark) -> (String, usize) {
        let text = self.settled[self.start_of(mark)..].to_owned() + &self.renderer.unsettled();
        let pairs = text.chars().zip(mark.unsettled.chars());
        let same = pairs.take_while(|(new, old)| new == old).map(|(new, _)| new.len_utf8()).sum();
        (text, same)
    }

    /// The text that came after `mark`. Text that was only redrawn, such as a prompt, is left out.
    pub(super) fn since(&self, mark: &Mark) -> String {
        let (mut text, same) = self.after(mark);
        text.split_off(same)
    }

    /// Like `since`, but a line that was overwritten is returned again in full.
    pub(super) fn lines_since(&self, mark: &Mark) -> String {
        let (mut text, same) = self.after(mark);
        let line_start = || text[..same].rfind('\n').map_or(0, |at| at + 1);
        let start = if same == mark.unsettled.len() { same } else { line_start() };
        text.split_off(start)
    }

    /// The text since the last poll, and how many characters before it were dropped unread.
    pub(super) fn take_unread(&mut self) -> (String, usize) {
        let text = self.lines_since(&self.polled);
        self.polled = self.mark();
        (text, std::mem::take(&mut self.dropped_unread))
    }

    pub(super) fn screen(&self) -> Option<String> {
        Some(self.screen.as_ref()?.screen().contents())
    }

    /// The screen, if a program such as an editor has taken it over. The log then holds only
    /// fragments.
    pub(super) fn full_screen(&self) -> Option<String> {
        self.screen.as_ref().filter(|it| it.screen().alternate_screen()).and_then(|_| self.screen())
    }

    /// Whether a line editor has turned on bracketed paste.
    pub(super) fn takes_pastes(&self) -> bool {
        self.screen
            .as_ref()
            .is_some_and(|it| it.screen().bracketed_paste() && !it.screen().alternate_screen())
    }

    /// What a terminal answers when a program asks where its cursor is.
    pub(super) fn cursor_report(&self) -> Option<String> {
        let (row, column) = self.screen.as_ref()?.screen().cursor_position();
        Some(format!("\x1b[{};{}R", row + 1, column + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unread_text_comes_once_unless_it_is_overwritten() {
        let mut log = Log::new(true);
        let mut after = |text| {
            log.feed(Token::Text(text));
            log.take_unread().0
        };
        assert_eq!(after("one\r\n>>> "), "one\n>>> ");
        assert_eq!(after("6*7\r\n10%"), "6*7\n10%");
        assert_eq!(after("\r20%"), "20%");
        assert_eq!(after(""), "");
    }

    #[test]
    fn a_long_log_counts_what_it_dropped() {
        let mut log = Log::new(false);
        (0..100_000).for_each(|_| log.feed(Token::Text("é234\n")));
        let (text, skipped) = log.take_unread();
        assert_eq!(text.chars().count() + skipped, 500_000);
        assert_eq!(log.dropped_lines() + log.text().lines().count(), 100_000);
        assert!((MAX_CHARS..=MAX_CHARS * 5 / 4).contains(&text.chars().count()));
    }
}
