//! The output of one command, from its bytes to the text of its result.

use super::tokens::Decoder;
use super::{Renderer, TextExcerpt, Tokenizer};

/// How a command's output is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// With no escape sequences, no earlier states of a redrawn line, and no line ends at its start
    /// or its end.
    Plain,
    /// Like `Plain`, but also without anything else that a terminal would overwrite.
    Terminal,
    /// The output is kept as it was written.
    Raw,
}

pub(crate) struct Transcript {
    filter: Filter,
    excerpt: TextExcerpt,
}

enum Filter {
    Rendered(Tokenizer, Renderer),
    Raw(Decoder),
}

pub(crate) struct Text {
    pub shown: String,
    /// If `shown` is truncated, the longer text that was retained.
    pub full: Option<String>,
    /// Whether raw output had invalid UTF-8, which was replaced with U+FFFD.
    pub is_inexact: bool,
    /// Whether lines on a pipe lost their earlier states.
    pub was_redrawn: bool,
}

impl Transcript {
    pub(crate) fn new(form: Form, excerpt: TextExcerpt) -> Self {
        let filter = match form {
            Form::Raw => Filter::Raw(Decoder::default()),
            _ => Filter::Rendered(Tokenizer::default(), Renderer::new(form == Form::Terminal)),
        };
        Self { filter, excerpt }
    }

    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        let mut text = String::with_capacity(bytes.len());
        match &mut self.filter {
            Filter::Rendered(tokenizer, renderer) => {
                tokenizer.feed(bytes, |token| renderer.feed(token, &mut text));
            }
            Filter::Raw(decoder) => decoder.feed(bytes, |piece| text.push_str(piece)),
        }
        self.excerpt.push(&text);
    }

    /// How many bytes it holds.
    pub(crate) fn size(&self) -> usize {
        self.excerpt.size()
    }

    pub(crate) fn finish(self) -> Text {
        let Self { filter, mut excerpt } = self;
        let mut was_redrawn = false;
        let (shown, is_inexact) = match filter {
            Filter::Rendered(mut tokenizer, mut renderer) => {
                let mut rest = String::new();
                tokenizer.finish(|token| renderer.feed(token, &mut rest));
                was_redrawn = renderer.has_dropped();
                excerpt.push(&(rest + &renderer.unsettled()));
                (excerpt.text().trim_matches(['\n', '\r']).to_owned(), false)
            }
            Filter::Raw(mut decoder) => {
                decoder.finish(|piece| excerpt.push(piece));
                (excerpt.text(), decoder.has_replaced)
            }
        };
        Text { shown, full: excerpt.is_cut().then(|| excerpt.kept()), is_inexact, was_redrawn }
    }
}
