//! A regular expression for one line, and which lines it matches.

use std::borrow::Cow;
use std::ops::Range;

use encoding_rs::WINDOWS_1252;
use memchr::memmem::Finder;
use memchr::{memchr, memrchr};
use regex_automata::Input;
use regex_automata::meta::Regex;
use regex_syntax::ast::{self, Ast, ClassPerlKind, ClassSetItem};
use regex_syntax::hir::translate::TranslatorBuilder;
use regex_syntax::hir::{Hir, HirKind};

use super::automaton::{Automaton, Runner};
use super::literals::Literals;
use super::stop::Stop;
use super::window;
use errand_contract::{Error, ErrorKind, FoundLine, Result};

/// The most `\w` and `\p` classes in a pattern. Translating each takes kilobytes, and time that
/// cannot be interrupted, before any size limit applies.
const MAX_LARGE_CLASSES: usize = 1000;

pub(super) struct Pattern {
    automaton: Automaton,
    /// A fast prefilter. Only the lines that it finds are given to the automaton.
    prefilter: Option<Regex>,
    /// The strings that a remote target prefilters lines with.
    pub literals: Option<Literals>,
    /// Finds the pattern's own text, taken literally. It is `None` if the pattern is a plain
    /// literal.
    verbatim: Option<Finder<'static>>,
    /// Whether the pattern mentions CR. If so, a CR before a newline is kept as part of the line.
    sees_cr: bool,
    /// Whether it matches only characters, and never bytes that are not UTF-8.
    is_for_text: bool,
    /// Whether the pattern names non-ASCII characters, so that a file's encoding matters.
    pub needs_encoding: bool,
}

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self> {
        let invalid = |why: &dyn std::fmt::Display| {
            let advice = "A pattern is a ripgrep regular expression for one line: \
                          put a backslash before ( ) [ ] { } . * + ? | to find them as they are.";
            Error::new(ErrorKind::Invalid, format!("{why}\n{advice}"))
        };
        let tree = ast::parse::Parser::new().parse(pattern).map_err(|why| invalid(&why))?;
        let spelled = ast::visit(&tree, SpelledOut::default()).map_err(|why| invalid(&why))?;
        let syntax = TranslatorBuilder::new().utf8(false).build().translate(pattern, &tree);
        let syntax = syntax.map_err(|why| invalid(&why))?;
        if needs_newline(&syntax) {
            return Err(invalid(&r#"the literal "\n" is not allowed in a regex"#));
        }
        let automaton = Automaton::new(&syntax).map_err(|why| invalid(&why))?;
        let is_for_text = syntax.properties().is_utf8();
        let required = Literals::of(&syntax);
        let required = required.map(|found| if is_for_text { found.with_latin1() } else { found });
        let is_plain = syntax == Hir::literal(pattern.as_bytes()) || pattern.contains(['\n', '\0']);
        let verbatim = (!is_plain).then(|| Finder::new(pattern).into_owned());
        Ok(Self {
            automaton,
            prefilter: required.as_ref().and_then(Literals::regex),
            literals: required.map(|found| if is_plain { found } else { found.with(pattern) }),
            verbatim,
            sees_cr: spelled.cr,
            is_for_text,
            needs_encoding: is_for_text && spelled.non_ascii,
        })
    }

    pub fn is_large(&self) -> bool {
        self.automaton.is_large()
    }

    /// Whether `text` contains the pattern literally, which suggests that it should have been
    /// escaped.
    pub fn is_verbatim_in(&self, text: &[u8]) -> bool {
        self.verbatim.as_ref().is_some_and(|finder| finder.find(text).is_some())
    }

    pub fn matcher<'a>(&'a self, stop: &'a Stop) -> Matcher<'a> {
        let runner = Runner::new(&self.automaton, stop);
        // A clone has caches of its own, for which no other thread contends.
        Matcher { pattern: self, prefilter: self.prefilter.clone(), runner }
    }
}

fn needs_newline(syntax: &Hir) -> bool {
    match syntax.kind() {
        HirKind::Literal(literal) => literal.0.contains(&b'\n'),
        other => other.subs().iter().any(needs_newline),
    }
}

/// What a pattern names explicitly, as opposed to what its classes happen to contain.
#[derive(Default)]
struct SpelledOut {
    cr: bool,
    non_ascii: bool,
    large_classes: usize,
    /// Whether the bracketed class being read spells a CR, and a newline.
    class: (bool, bool),
}

impl ast::Visitor for SpelledOut {
    type Output = Self;
    type Err = &'static str;

    fn finish(self) -> Result<Self, Self::Err> {
        let is_too_large = self.large_classes > MAX_LARGE_CLASSES;
        if is_too_large { Err(r"the pattern has too many of \w and \p") } else { Ok(self) }
    }

    fn visit_post(&mut self, node: &Ast) -> Result<(), Self::Err> {
        match node {
            Ast::Literal(literal) => {
                self.cr |= literal.c == '\r';
                self.non_ascii |= !literal.c.is_ascii();
            }
            Ast::ClassBracketed(class) => {
                // `[^\r\n]` means any character of the line, whatever ends it.
                let (cr, newline) = std::mem::take(&mut self.class);
                self.cr |= cr && !(class.negated && newline);
            }
            Ast::ClassPerl(class) if class.kind == ClassPerlKind::Word => self.large_classes += 1,
            Ast::ClassUnicode(_) => {
                self.large_classes += 1;
                self.non_ascii = true;
            }
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_post(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        match item {
            ClassSetItem::Literal(literal) => {
                self.class.0 |= literal.c == '\r';
                self.class.1 |= literal.c == '\n';
                self.non_ascii |= !literal.c.is_ascii();
            }
            ClassSetItem::Range(range) => self.non_ascii |= !range.end.c.is_ascii(),
            ClassSetItem::Perl(class) if class.kind == ClassPerlKind::Word => {
                self.large_classes += 1;
            }
            ClassSetItem::Unicode(_) => {
                self.large_classes += 1;
                self.non_ascii = true;
            }
            _ => {}
        }
        Ok(())
    }
}

/// A line that matches.
pub(super) struct Hit<'t> {
    /// The line as it was matched.
    text: Cow<'t, [u8]>,
    /// The first place in it at which a match ends.
    end: usize,
}

/// One thread's state for matching a pattern. Once the search is stopped, nothing matches.
pub(super) struct Matcher<'a> {
    pub pattern: &'a Pattern,
    prefilter: Option<Regex>,
    runner: Runner<'a>,
}

impl Matcher<'_> {
    pub fn is_stopped(&self) -> bool {
        self.runner.is_stopped()
    }

    /// Matches `line`, which has no newline.
    pub fn line<'t>(&mut self, line: &'t [u8]) -> Option<Hit<'t>> {
        let line = if self.pattern.sees_cr { line } else { window::without_cr(line) };
        if let Some(end) = self.runner.first_end(line) {
            return Some(Hit { text: line.into(), end });
        }
        if !self.pattern.is_for_text || !is_legacy(line) {
            return None;
        }
        let text = WINDOWS_1252.decode_without_bom_handling(line).0.into_owned().into_bytes();
        self.runner.first_end(&text).map(|end| Hit { text: text.into(), end })
    }

    /// Returns the first line of `block` that matches, and its byte range, including the newline.
    pub fn next<'t>(&mut self, block: &'t [u8]) -> Option<(Range<usize>, Hit<'t>)> {
        let mut start = 0;
        while !self.is_stopped() {
            if let Some(prefilter) = &self.prefilter {
                let at = prefilter.search_half(&Input::new(block).range(start..).earliest(true))?;
                start += memrchr(b'\n', &block[start..at.offset()]).map_or(0, |end| end + 1);
            }
            let end = start + memchr(b'\n', &block[start..])?;
            if let Some(hit) = self.line(&block[start..end]) {
                return Some((start..end + 1, hit));
            }
            start = end + 1;
        }
        None
    }

    /// How many lines of `block` match.
    pub fn count(&mut self, mut block: &[u8]) -> u64 {
        let mut count = 0;
        while let Some((place, _)) = self.next(block) {
            (block, count) = (&block[place.end..], count + 1);
        }
        count
    }

    /// What to show of a line that matches.
    pub fn row(&mut self, number: u64, hit: &Hit) -> FoundLine {
        let span = |part| self.runner.span(&hit.text, part);
        let literal = || Some(self.prefilter.as_ref()?.find(&*hit.text)?.range());
        window::of_match(number, &hit.text, hit.end, span, literal)
    }
}

/// Whether `text` seems to be in an encoding other than UTF-8. A few stray bytes in text that is
/// otherwise UTF-8 do not count.
pub fn is_legacy(text: &[u8]) -> bool {
    if text.is_ascii() || str::from_utf8(text).is_ok() {
        return false;
    }
    let (mut good, mut bad) = (0, 0);
    for chunk in text.utf8_chunks() {
        good += chunk.valid().bytes().filter(|&byte| byte >= 0xC0).count();
        bad += chunk.invalid().len();
    }
    bad > good
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio_util::sync::CancellationToken;

    use super::super::text::lines;
    use super::*;

    #[test]
    fn counting_a_block_is_matching_each_line() {
        let block = b"ab\n\nb a\r\n\xff\nab ab\nCAF\xc9\n";
        let stop = Stop::new(Duration::MAX, CancellationToken::new());
        let anchored = ["", "^", "$", "^$", r"\Aa", r"b\z", "[^x]$", "(?R)^$", "a$"];
        for pattern in anchored.into_iter().chain([r"\s", r"\bab\b", "(?i)café", "ÿ", r"a\r"]) {
            let compiled = Pattern::new(pattern).unwrap();
            let mut matcher = compiled.matcher(&stop);
            let each = lines(block).filter(|line| matcher.line(line).is_some()).count() as u64;
            assert_eq!((matcher.count(block), each > 0), (each, true), "{pattern}");
        }
    }

    #[test]
    fn a_pattern_that_would_take_long_to_compile_is_refused() {
        for pattern in [r"\w".repeat(30_000), r"(?i)[\pL]".repeat(7000), "a{999}{999}{9}".into()] {
            assert_eq!(Pattern::new(&pattern).err().unwrap().kind(), ErrorKind::Invalid);
        }
    }
}
