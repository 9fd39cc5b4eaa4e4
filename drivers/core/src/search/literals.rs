//! Plain strings that a target can look for in place of a pattern that only Rust reads right.

use std::cmp::Reverse;

use regex_syntax::hir::literal::Extractor;
use regex_syntax::hir::{Hir, HirKind};

/// Each string costs the target one pass over the text.
const MAX_STRINGS: usize = 32;
/// How many places in one sequence are tried as the start of the strings.
const MAX_STARTS: usize = 32;

/// Every line that matches the pattern holds one of these strings.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Literals {
    /// None of them is empty, or holds a NUL or a newline.
    pub strings: Vec<Vec<u8>>,
    /// Whether they are in lower case, and ASCII letters are to be compared without case.
    pub fold: bool,
}

impl Literals {
    /// The most telling strings that `pattern` requires, if it requires any.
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

    fn prefixes(pattern: &Hir) -> Option<Self> {
        let found = Extractor::new().extract(pattern);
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
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::text::Pattern;

    fn strings(pattern: &str) -> Option<(Vec<String>, bool)> {
        let found = Pattern::new(pattern).unwrap().literals()?;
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
            let Some(found) = pattern.literals() else { return Ok(()) };
            for line in lines.iter().filter(|line| pattern.matches(line.as_bytes())) {
                let line = if found.fold { line.to_ascii_lowercase() } else { line.clone() };
                let holds = |s: &Vec<u8>| memchr::memmem::find(line.as_bytes(), s).is_some();
                prop_assert!(found.strings.iter().any(holds), "{line:?} lacks {found:?}");
            }
        }
    }
}
