//! Literal strings that a target can prefilter by, since it cannot run Rust's regex syntax.

use std::cmp::Reverse;

use encoding_rs::WINDOWS_1252;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_syntax::hir::literal::Extractor;
use regex_syntax::hir::{Hir, HirKind};

/// Each string costs the target one pass over the text.
const MAX_STRINGS: usize = 32;
/// The most bytes of one string.
const MAX_LENGTH: usize = 100;
/// How many places in one sequence are tried as the start of the strings.
const MAX_STARTS: usize = 32;

/// Every line that matches the pattern holds one of these strings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Literals {
    /// None of them is empty, or holds a NUL or a newline.
    pub strings: Vec<Vec<u8>>,
    /// Whether they are in lower case, and ASCII letters are to be compared without case.
    pub fold: bool,
}

impl Literals {
    /// The most selective strings of which every match must contain one, if there are any.
    pub(super) fn of(pattern: &Hir) -> Option<Self> {
        match pattern.kind() {
            HirKind::Capture(group) => Self::of(&group.sub),
            HirKind::Repetition(repeat) if repeat.min > 0 => {
                Self::best([Self::prefixes(pattern), Self::of(&repeat.sub)])
            }
            HirKind::Concat(parts) => {
                let tails = (0..parts.len().min(MAX_STARTS)).map(|start| {
                    let tail = parts[start..].iter().take(MAX_STARTS).cloned().collect();
                    Self::prefixes(&Hir::concat(tail))
                });
                Self::best(tails.chain(parts.iter().map(Self::of)))
            }
            HirKind::Alternation(choices) => {
                let mut all = Self::default();
                for choice in choices {
                    let one = Self::of(choice)?;
                    all.strings.extend(one.strings);
                    all = Self::new(all.strings, all.fold || one.fold)?;
                }
                Some(all)
            }
            _ => Self::prefixes(pattern),
        }
    }

    /// Adds each string as Windows-1252 spells it.
    pub(super) fn with_latin1(mut self) -> Self {
        let strings = self.strings.iter().filter(|string| !string.is_ascii());
        // A long string may be cut inside a character.
        let texts = strings.filter_map(|string| Some(string.utf8_chunks().next()?.valid()));
        let encoded = texts.map(|text| WINDOWS_1252.encode(text));
        let encoded = encoded.filter(|(bytes, _, is_lossy)| !is_lossy && !bytes.is_empty());
        let encoded = Vec::from_iter(encoded.map(|(bytes, ..)| bytes.into_owned()));
        self.strings.extend(encoded);
        self
    }

    /// Also lets through the lines that hold `text`, which has no NUL or newline.
    pub(super) fn with(mut self, text: &str) -> Self {
        let mut string = text.as_bytes()[..text.len().min(MAX_LENGTH)].to_vec();
        if self.fold {
            string.make_ascii_lowercase();
        }
        if !self.strings.iter().any(|held| memchr::memmem::find(&string, held).is_some()) {
            self.strings.push(string);
        }
        self
    }

    /// A regex that finds the strings.
    pub(super) fn regex(&self) -> Option<Regex> {
        let escaped =
            |bytes: &Vec<u8>| String::from_iter(bytes.iter().map(|b| format!(r"\x{b:02x}")));
        let choices = Vec::from_iter(self.strings.iter().map(escaped)).join("|");
        let syntax = syntax::Config::new().unicode(false).utf8(false).case_insensitive(self.fold);
        Regex::builder().syntax(syntax).build(&choices).ok()
    }

    fn prefixes(pattern: &Hir) -> Option<Self> {
        let found = Extractor::new().limit_literal_len(MAX_LENGTH).extract(pattern);
        let strings: Vec<_> = found.literals()?.iter().map(|one| one.as_bytes().to_vec()).collect();
        let exact = Self::new(strings.clone(), false);
        Self::best([Self::new(strings, true), exact])
    }

    fn new(mut strings: Vec<Vec<u8>>, fold: bool) -> Option<Self> {
        if fold {
            strings.iter_mut().for_each(|string| string.make_ascii_lowercase());
        }
        strings.sort();
        strings.dedup_by(|longer, shorter| longer.starts_with(shorter));
        let plain = |s: &Vec<u8>| !s.is_empty() && !s.contains(&0) && !s.contains(&b'\n');
        let usable = (1..=MAX_STRINGS).contains(&strings.len()) && strings.iter().all(plain);
        usable.then_some(Self { strings, fold })
    }

    fn best(options: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        options.into_iter().flatten().max_by_key(|option| {
            let shortest = option.strings.iter().map(Vec::len).min().unwrap_or(0);
            // Past a few bytes, fewer passes are worth more than rarer strings.
            (shortest.min(5), Reverse(option.strings.len()), shortest, !option.fold)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio_util::sync::CancellationToken;

    use super::super::pattern::Pattern;
    use super::super::stop::Stop;
    use super::*;

    fn strings(pattern: &str) -> Option<(Vec<String>, bool)> {
        let found = Literals::of(&regex_syntax::parse(pattern).unwrap())?;
        let strings = found.strings.iter().map(|s| String::from_utf8_lossy(s).into_owned());
        Some((strings.collect(), found.fold))
    }

    #[test]
    fn the_telling_part_of_a_pattern_is_found() {
        assert_eq!(strings(r"\w+\s*= old_api\("), Some((vec!["= old_api(".into()], false)));
        assert_eq!(
            strings(r"^\s*(def|class)\b"),
            Some((vec!["class".into(), "def".into()], false))
        );
        assert_eq!(strings(r"(?i)Todo"), Some((vec!["todo".into()], true)));
        assert_eq!(strings(r"\w+|name"), None);
        assert_eq!(strings(r"(name)?"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_line_that_matches_holds_a_literal(
            pattern in r"(\(\?i\))?(([abkKé.]|\[ab\]|\(a\|bk\)|\(k\|\)|\\b)([*+?]|\{2\})?\|?){1,5}",
            lines in prop::collection::vec("[abABkK\u{212a}éÉ ]{0,8}", 40),
        ) {
            let pattern = Pattern::new(&pattern).unwrap();
            let Some(found) = &pattern.literals else { return Ok(()) };
            let stop = Stop::new(Duration::MAX, CancellationToken::new());
            let mut matcher = pattern.matcher(&stop);
            let both = |line: &String| [line.as_bytes().to_vec(), WINDOWS_1252.encode(line).0.into()];
            for line in lines.iter().flat_map(both).filter(|line| matcher.line(line).is_some()) {
                prop_assert_eq!(pattern.matcher(&stop).count(&[&line[..], b"\n"].concat()), 1);
                let line = if found.fold { line.to_ascii_lowercase() } else { line };
                let holds = |s: &Vec<u8>| memchr::memmem::find(&line, s).is_some();
                prop_assert!(found.strings.iter().any(holds), "{line:?} lacks {found:?}");
            }
        }
    }
}
