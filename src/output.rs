//! Turns the bytes of a process into the bounded text that a model reads.

mod excerpt;
mod overwrite;
mod redraws;
mod tokens;
mod transcript;

pub(crate) use self::excerpt::{ByteExcerpt, TextExcerpt, last_chars};
use self::overwrite::Rows;
pub(crate) use self::redraws::REDRAWN;
use self::redraws::Redraws;
pub(crate) use self::tokens::{Token, Tokenizer};
pub(crate) use self::transcript::{Form, Transcript};

/// The size of the terminal that `pty` gives.
pub(crate) const TERMINAL: errand_core::PtySize = errand_core::PtySize { rows: 30, cols: 120 };

/// Drops escape sequences, and what was overwritten, so that a progress bar leaves one line.
pub(crate) enum Renderer {
    Terminal(Rows),
    Pipe(Redraws),
}

impl Renderer {
    pub(crate) fn new(terminal: bool) -> Self {
        if terminal { Self::Terminal(Rows::default()) } else { Self::Pipe(Redraws::default()) }
    }

    /// Renders `token`, and appends to `settled` the text that can no longer be overwritten.
    pub(crate) fn feed(&mut self, token: Token<'_>, settled: &mut String) {
        match (self, token) {
            (Self::Terminal(rows), token) => rows.feed(token, settled),
            (Self::Pipe(redraws), Token::Text(text)) => {
                redraws.feed(text.as_bytes(), |piece| {
                    *settled += str::from_utf8(piece).unwrap_or_default()
                });
            }
            (Self::Pipe(_), Token::Escape(_)) => {}
        }
    }

    /// The text that follows the settled text, and may still be overwritten.
    pub(crate) fn unsettled(&self) -> String {
        match self {
            Self::Terminal(rows) => rows.text(),
            Self::Pipe(redraws) => String::from_utf8_lossy(redraws.unfinished()).into(),
        }
    }

    /// Whether text was dropped from a pipe, where a carriage return may have been data.
    pub(crate) fn has_dropped(&self) -> bool {
        matches!(self, Self::Pipe(redraws) if redraws.has_dropped())
    }
}

/// Renders text that was written to a pipe, without escape sequences or overwritten lines.
pub(crate) fn rendered(text: &str) -> String {
    let (mut renderer, mut settled) = (Renderer::new(false), String::new());
    Tokenizer::default().feed(text.as_bytes(), |token| renderer.feed(token, &mut settled));
    settled + &renderer.unsettled()
}

/// Removes all white space, so that texts can be compared regardless of line wrapping.
pub(crate) fn without_whitespace(text: &str) -> String {
    text.split_whitespace().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn render(terminal: bool, chunks: &[&[u8]]) -> String {
        let (mut tokenizer, mut renderer) = (Tokenizer::default(), Renderer::new(terminal));
        let mut text = String::new();
        for chunk in chunks {
            tokenizer.feed(chunk, |token| renderer.feed(token, &mut text));
        }
        tokenizer.finish(|token| renderer.feed(token, &mut text));
        text + &renderer.unsettled()
    }

    #[test]
    fn a_pipe_loses_its_escapes_and_nothing_else() {
        let text = render(false, &[b"\x1b[1;31mred\x1b[0m\r\n\x1b]0;title\x07a\tb\x1b(B\0"]);
        assert_eq!(text, "red\r\na\tb\0");
    }

    #[test]
    fn a_pipe_keeps_the_last_state_of_a_line() {
        assert_eq!(render(false, &[b"a\n1%\r50%\r", b"done\r", b"\r\nb\r"]), "a\ndone\r\r\nb\r");
    }

    #[test]
    fn a_character_may_span_chunks() {
        assert_eq!(render(false, &[b"a\xffb \xe6\x97", b"\xa5 \xe6"]), "a\u{fffd}b 日 \u{fffd}");
    }

    #[test]
    fn an_unfinished_sequence_hides_one_line_at_most() {
        assert_eq!(render(false, &[b"a\x1b]0;never ended\nb\x1b[12\nc"]), "a\nb\nc");
    }

    #[test]
    fn a_progress_bar_leaves_its_last_state() {
        assert_eq!(render(true, &[b" 10% #\r 50% ##\r100% ###\r\ndone\r\n"]), "100% ###\ndone\n");
        assert_eq!(render(true, &[b"a long line\r\x1b[Kok\r\nab\x08c"]), "ok\nac");
        assert_eq!(render(true, &[b"a 1\r\nb 1\r\n\x1b[2Aa 2\r\nb 2\r\n"]), "a 2\nb 2\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn the_text_does_not_depend_on_the_chunks(
            bytes in prop::collection::vec(prop::sample::select(b"\x1b[]\x07\\AKJHP9;a\r\n\x08\xe6\x97\xa5".to_vec()), 0..80),
            cut in 0..80usize,
            terminal: bool,
        ) {
            let (first, second) = bytes.split_at(cut.min(bytes.len()));
            prop_assert_eq!(render(terminal, &[first, second]), render(terminal, &[&bytes]));
        }
    }
}
