//! Runs a compiled pattern over one line, a piece at a time, so that a search can stop inside it.
//!
//! A regex's own `find` cannot be interrupted, and its time is the product of the pattern's size
//! and the line's. So this drives the same automata by hand: the lazy DFA, and the NFA where the
//! DFA does not apply or does not pay.

use std::ops::Range;

use regex_automata::Input;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::pikevm::{self, PikeVM};
use regex_automata::nfa::thompson::{self, NFA, State, WhichCaptures};
use regex_automata::util::primitives::StateID;
use regex_syntax::hir::Hir;

use super::stop::Stop;

const MAX_NFA: usize = 20 << 20;
/// The bytes of DFA states that one thread keeps.
const CACHE: usize = 4 << 20;
/// The most work between two checks of the deadline, as bytes times the NFA's states.
const STRIDE: usize = 1 << 22;
/// The DFA is slower than the NFA if it fills its cache within this many bytes, again and again.
const MIN_BYTES_PER_CACHE: usize = 32 << 10;

pub(super) struct Automaton {
    dfa: DFA,
    spans: PikeVM,
    /// How many bytes may be matched between two checks of the deadline.
    stride: usize,
}

impl Automaton {
    pub fn new(syntax: &Hir) -> Result<Self, String> {
        let config = NFA::config()
            .utf8(false)
            .which_captures(WhichCaptures::Implicit)
            .nfa_size_limit(Some(MAX_NFA));
        let nfa = thompson::Compiler::new().configure(config).build_from_hir(syntax);
        let nfa = nfa.map_err(|why| why.to_string())?;
        let config = DFA::config()
            .unicode_word_boundary(true)
            .cache_capacity(CACHE)
            .skip_cache_capacity_check(true);
        let dfa = DFA::builder().configure(config).build_from_nfa(nfa.clone());
        Ok(Self {
            stride: (STRIDE / nfa.states().len().max(1)).max(1),
            dfa: dfa.map_err(|why| why.to_string())?,
            spans: PikeVM::new_from_nfa(nfa).map_err(|why| why.to_string())?,
        })
    }

    /// Whether each thread that runs it needs much more memory than [`CACHE`].
    pub fn is_large(&self) -> bool {
        self.dfa.get_nfa().memory_usage() > CACHE / 2
    }
}

/// One thread's state for running an automaton. Once the search is stopped, nothing matches.
pub(super) struct Runner<'a> {
    automaton: &'a Automaton,
    stop: &'a Stop,
    /// How many bytes have been matched since the last check of the deadline.
    unchecked: usize,
    cache: Cache,
    span_cache: Option<pikevm::Cache>,
    /// For each state of the NFA, the last step that reached it.
    reached: Vec<u64>,
    step: u64,
}

/// The DFA cannot decide: it met a Unicode word boundary beside a byte that is not ASCII, or it
/// spends its time on making states.
struct Undecided;

impl<'a> Runner<'a> {
    pub fn new(automaton: &'a Automaton, stop: &'a Stop) -> Self {
        let cache = automaton.dfa.create_cache();
        let reached = Vec::new();
        Self { automaton, stop, unchecked: 0, cache, span_cache: None, reached, step: 0 }
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.has_cut()
    }

    /// The first place in `line` at which a match ends.
    pub fn first_end(&mut self, line: &[u8]) -> Option<usize> {
        self.may_pass(1).then_some(())?;
        self.by_dfa(line).unwrap_or_else(|Undecided| self.by_nfa(line))
    }

    /// The first match that lies within `part` of `line`, unless that could take long to find.
    pub fn span(&mut self, line: &[u8], part: Range<usize>) -> Option<Range<usize>> {
        if part.len() > self.automaton.stride * 8 || !self.may_pass(part.len()) {
            return None;
        }
        let spans = &self.automaton.spans;
        let cache = self.span_cache.get_or_insert_with(|| spans.create_cache());
        spans.find(cache, Input::new(line).range(part)).map(|found| found.range())
    }

    fn may_pass(&mut self, bytes: usize) -> bool {
        self.unchecked += bytes;
        if self.unchecked < self.automaton.stride {
            return !self.is_stopped();
        }
        self.unchecked = 0;
        !self.stop.is_due()
    }

    fn by_dfa(&mut self, line: &[u8]) -> Result<Option<usize>, Undecided> {
        let Automaton { dfa, stride, .. } = self.automaton;
        let start = dfa.start_state_forward(&mut self.cache, &Input::new(line));
        let mut state = start.map_err(|_| Undecided)?;
        let (mut at, clears) = (0, self.cache.clear_count());
        for piece in line.chunks(*stride) {
            if !self.may_pass(piece.len()) {
                return Ok(None);
            }
            if self.cache.clear_count() - clears > 2 + at / MIN_BYTES_PER_CACHE {
                return Err(Undecided);
            }
            for &byte in piece {
                state = dfa.next_state(&mut self.cache, state, byte).map_err(|_| Undecided)?;
                if state.is_tagged() {
                    // The DFA reports a match one byte after its end.
                    if state.is_match() || state.is_dead() {
                        return Ok(state.is_match().then_some(at));
                    } else if state.is_quit() {
                        return Err(Undecided);
                    }
                }
                at += 1;
            }
        }
        let state = dfa.next_eoi_state(&mut self.cache, state).map_err(|_| Undecided)?;
        Ok(state.is_match().then_some(at))
    }

    fn by_nfa(&mut self, line: &[u8]) -> Option<usize> {
        let nfa = self.automaton.dfa.get_nfa();
        self.reached.resize(nfa.states().len(), 0);
        let (mut current, mut following) = (Vec::<StateID>::new(), Vec::new());
        for at in 0..=line.len() {
            self.may_pass(1).then_some(())?;
            self.step += 1;
            current.push(nfa.start_anchored());
            let byte = line.get(at).copied();
            while let Some(id) = current.pop() {
                if std::mem::replace(&mut self.reached[id], self.step) == self.step {
                    continue;
                }
                match nfa.state(id) {
                    State::Match { .. } => return Some(at),
                    State::ByteRange { trans } if byte.is_some_and(|b| trans.matches_byte(b)) => {
                        following.push(trans.next);
                    }
                    State::Sparse(all) => following.extend(byte.and_then(|b| all.matches_byte(b))),
                    State::Dense(all) => following.extend(byte.and_then(|b| all.matches_byte(b))),
                    State::Look { look, next } if nfa.look_matcher().matches(*look, line, at) => {
                        current.push(*next);
                    }
                    State::Union { alternates } => current.extend_from_slice(alternates),
                    State::BinaryUnion { alt1, alt2 } => current.extend([*alt1, *alt2]),
                    State::Capture { next, .. } => current.push(*next),
                    State::ByteRange { .. } | State::Look { .. } | State::Fail => {}
                }
            }
            std::mem::swap(&mut current, &mut following);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use regex_automata::meta::Regex;
    use tokio_util::sync::CancellationToken;

    use super::*;

    fn automaton(pattern: &str) -> Automaton {
        Automaton::new(&regex_syntax::parse(pattern).unwrap()).unwrap()
    }

    #[test]
    fn both_automata_stop_inside_a_line() {
        let (automaton, line) = (automaton("a.{0,200}b"), format!("{}ab", "x".repeat(100_000)));
        for (limit, expected) in [(Duration::MAX, Some(line.len())), (Duration::ZERO, None)] {
            let stops = [(); 2].map(|()| Stop::new(limit, CancellationToken::new()));
            let by_dfa = Runner::new(&automaton, &stops[0]).by_dfa(line.as_bytes());
            assert_eq!(by_dfa.ok(), Some(expected));
            assert_eq!(Runner::new(&automaton, &stops[1]).by_nfa(line.as_bytes()), expected);
            assert!(stops.iter().all(|stop| stop.has_cut() == expected.is_none()));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn both_automata_agree_with_the_regex_crate(
            pattern in r"(\(\?i\))?(([abé.^$]|\[\^a\]|\(a\|bk\)|\(k\|\)|\\b|\\s)([*+?]|\{2\})?\|?){1,5}",
            lines in prop::collection::vec("[abAkéÉ ]{0,8}", 40),
        ) {
            let (automaton, regex) = (automaton(&pattern), Regex::new(&pattern).unwrap());
            let stop = Stop::new(Duration::MAX, CancellationToken::new());
            let mut runner = Runner::new(&automaton, &stop);
            for line in lines {
                let end = runner.first_end(line.as_bytes());
                prop_assert_eq!(end.is_some(), regex.is_match(&line), "{:?}", line);
                prop_assert_eq!(end, runner.by_nfa(line.as_bytes()), "{:?}", line);
            }
        }
    }
}
