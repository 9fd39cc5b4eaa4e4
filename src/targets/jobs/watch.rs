//! Watches a job's lines for patterns, and limits how often that is reported.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

/// A job reports at most one match per window, and only counts the rest.
const WINDOW: Duration = Duration::from_secs(15);
/// After this many windows in a row with suppressed matches, the job's watch is turned off.
const MAX_STRIKES: u32 = 3;

/// More matches than this in `FLOOD_WINDOW`, from all jobs, silence them all for `SILENCE`.
const FLOOD: usize = 15;
const FLOOD_WINDOW: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(30);

/// The most lines and characters in one report.
const MAX_LINES: usize = 20;
const MAX_CHARS: usize = 2000;

/// The notifications that the caller wants for a job.
#[derive(Clone, Default)]
pub(crate) struct Alerts {
    pub on_complete: bool,
    pub patterns: Vec<String>,
    /// How often to report new output.
    pub heartbeat: Option<Duration>,
}

pub(super) struct Watch {
    patterns: Vec<String>,
    /// The unfinished last line, and whether it has matched already.
    line: String,
    line_matched: bool,
    window: Option<Instant>,
    dropped_in_window: bool,
    strikes: u32,
    suppressed: usize,
}

impl Watch {
    pub(super) fn new(patterns: Vec<String>) -> Self {
        Self {
            patterns,
            line: String::new(),
            line_matched: false,
            window: None,
            dropped_in_window: false,
            strikes: 0,
            suppressed: 0,
        }
    }

    pub(super) fn is_on(&self) -> bool {
        !self.patterns.is_empty()
    }

    pub(super) fn pattern_count(&self) -> usize {
        self.patterns.len()
    }

    /// Reads more text, and returns the event that it causes, if any.
    pub(super) fn feed(
        &mut self,
        text: &str,
        flood: &Mutex<MatchRateLimit>,
        now: Instant,
    ) -> Option<Value> {
        let (pattern, lines) = self.matches(text)?;
        if self.window.is_some_and(|start| now - start < WINDOW) {
            self.suppressed += lines.len();
            self.strikes += u32::from(!std::mem::replace(&mut self.dropped_in_window, true));
            if self.strikes < MAX_STRIKES {
                return None;
            }
            self.patterns.clear();
            let message = "The patterns match too often, so watching has stopped. You will be told when the job ends.";
            return Some(
                json!({"type": "watch_disabled", "suppressed": self.suppressed, "message": message}),
            );
        }
        let follows_drops =
            self.dropped_in_window && self.window.is_some_and(|start| now - start < 2 * WINDOW);
        self.strikes *= u32::from(follows_drops);
        self.dropped_in_window = false;
        self.window = Some(now);
        if let Err(tripped) = flood.lock().admit(now) {
            self.suppressed += lines.len();
            return tripped;
        }
        let output: String =
            lines[..lines.len().min(MAX_LINES)].join("\n").chars().take(MAX_CHARS).collect();
        let suppressed =
            std::mem::take(&mut self.suppressed) + lines.len().saturating_sub(MAX_LINES);
        Some(
            json!({"type": "watch_match", "pattern": pattern, "output": output, "suppressed": suppressed}),
        )
    }

    /// The first pattern that matched, and the lines that did. A prompt with no newline counts.
    fn matches(&mut self, text: &str) -> Option<(String, Vec<String>)> {
        let mut found: Option<(String, Vec<String>)> = None;
        for piece in text.split_inclusive(['\n', '\r']) {
            self.line.push_str(piece);
            let pattern = self.patterns.iter().find(|pattern| self.line.contains(*pattern));
            if let Some(pattern) = pattern.filter(|_| !self.line_matched) {
                self.line_matched = true;
                found
                    .get_or_insert_with(|| (pattern.clone(), Vec::new()))
                    .1
                    .push(self.line.trim_end_matches(['\n', '\r']).to_owned());
            }
            if piece.ends_with(['\n', '\r']) {
                self.line.clear();
                self.line_matched = false;
            }
        }
        self.line.drain(..self.line.floor_char_boundary(self.line.len().saturating_sub(MAX_CHARS)));
        found
    }
}

/// The rate limit on matches across all of a target's jobs.
#[derive(Default)]
pub(super) struct MatchRateLimit {
    recent: VecDeque<Instant>,
    silent_until: Option<Instant>,
}

impl MatchRateLimit {
    /// Counts a match, or suppresses it. The suppression that starts a silent period carries an
    /// event to report.
    fn admit(&mut self, now: Instant) -> Result<(), Option<Value>> {
        if self.silent_until.is_some_and(|end| now < end) {
            return Err(None);
        }
        self.recent.retain(|time| now - *time < FLOOD_WINDOW);
        if self.recent.len() < FLOOD {
            self.recent.push_back(now);
            return Ok(());
        }
        self.silent_until = Some(now + SILENCE);
        let message = format!(
            "Too many watch matches from all jobs: none is reported for {} s.",
            SILENCE.as_secs()
        );
        Err(Some(json!({"type": "watch_overflow_tripped", "message": message})))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(lines: &[(u64, &str)]) -> Vec<Value> {
        let (mut watch, flood, start) =
            (Watch::new(vec!["ERR".into()]), Mutex::default(), Instant::now());
        lines
            .iter()
            .filter_map(|(second, text)| {
                watch.feed(text, &flood, start + Duration::from_secs(*second))
            })
            .collect()
    }

    #[test]
    fn a_line_matches_once_however_it_is_cut() {
        let events = events(&[(0, "ok\nan E"), (0, "RR"), (20, " here\nfine\n")]);
        assert_eq!(
            events,
            [json!({"type": "watch_match", "pattern": "ERR", "output": "an ERR", "suppressed": 0})]
        );
    }

    #[test]
    fn matches_within_a_window_are_counted_for_the_next() {
        let events = events(&[(0, "ERR\n"), (1, "ERR\n"), (14, "ERR\n"), (15, "ERR 4\n")]);
        assert_eq!(
            (events.len(), &events[1]["suppressed"], &events[1]["output"]),
            (2, &json!(2), &json!("ERR 4"))
        );
    }

    #[test]
    fn three_noisy_windows_in_a_row_end_the_watch() {
        let kinds = |seconds: &[u64]| -> Vec<Value> {
            let lines: Vec<_> = seconds.iter().map(|second| (*second, "ERR\n")).collect();
            events(&lines).into_iter().map(|event| event["type"].clone()).collect()
        };
        assert_eq!(
            kinds(&[0, 1, 15, 16, 30, 31, 60]),
            ["watch_match", "watch_match", "watch_match", "watch_disabled"]
        );
        assert_eq!(kinds(&[0, 1, 15, 16, 30, 45, 46]), ["watch_match"; 4]);
    }

    #[test]
    fn a_flood_silences_every_job_for_a_while() {
        let (mut flood, now) = (MatchRateLimit::default(), Instant::now());
        assert!((0..FLOOD).all(|_| flood.admit(now).is_ok()));
        assert_eq!(flood.admit(now).unwrap_err().unwrap()["type"], "watch_overflow_tripped");
        assert_eq!(flood.admit(now + SILENCE / 2), Err(None));
        assert_eq!(flood.admit(now + SILENCE), Ok(()));
    }
}
