//! Tracks a script's calls that did less than was asked. The script may ignore what they return,
//! and the model sees only the script's result, so that result has to report them.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

/// The error kinds with which errand refuses a call. Other errors, such as a missing file, are
/// ordinary answers.
const REFUSALS: &[&str] = &[
    "call_limit",
    "denied",
    "invalid_argument",
    "protected_path",
    "refused",
    "too_large",
    "tool_disabled",
    "unknown_tool",
];

/// How much of an error is repeated.
const MAX_CHARS: usize = 300;

/// What is noted of a call before it runs.
pub(super) struct CallSummary {
    tool: String,
    /// A hash of the tool and its arguments, without `offset` and `limit`.
    query: u64,
    offset: Option<u64>,
    limit: Option<u64>,
}

impl CallSummary {
    pub(super) fn of(tool: &str, arguments: &Value) -> Self {
        let mut hasher = DefaultHasher::new();
        tool.hash(&mut hasher);
        let offset = arguments["offset"].as_u64();
        for (name, value) in
            arguments.as_object().filter(|_| offset.is_some()).into_iter().flatten()
        {
            if name != "offset" && name != "limit" {
                (name, value).hash(&mut hasher);
            }
        }
        let limit = arguments["limit"].as_u64();
        Self { tool: tool.to_owned(), query: hasher.finish(), offset, limit }
    }
}

struct Page {
    tool: String,
    limit: Option<u64>,
    /// Where the rest starts, if there is more.
    next: Option<u64>,
}

#[derive(Default)]
pub(crate) struct IncompleteCalls {
    /// For each kind of refusal, how many there were and the first one's error.
    refused: BTreeMap<&'static str, (usize, String)>,
    /// The longest page that was asked for, by query and offset.
    pages: HashMap<(u64, u64), Page>,
    /// For each tool, how many results were cut with no next page to ask for.
    cut: BTreeMap<String, usize>,
    timed_out: usize,
    abandoned: usize,
    /// The modules whose old code a persistent interpreter still runs.
    pub(super) changed_modules: Option<String>,
}

impl IncompleteCalls {
    pub(super) fn refuse(&mut self, kind: &str, why: &str) {
        if let Some(kind) = REFUSALS.iter().find(|known| **known == kind) {
            let first = || (0, why.chars().take(MAX_CHARS).collect());
            self.refused.entry(kind).or_insert_with(first).0 += 1;
        }
    }

    pub(super) fn note(&mut self, asked: CallSummary, result: &Value) {
        if let (Some(kind), Some(why)) = (result["error_kind"].as_str(), result["error"].as_str()) {
            return self.refuse(kind, why);
        }
        self.timed_out += usize::from(result["timed_out"] == true);
        let next = result["next_offset"].as_u64();
        let mut parts =
            [result].into_iter().chain(result["results"].as_array().into_iter().flatten());
        if (next.is_none() || asked.offset.is_none()) && parts.any(is_cut) {
            *self.cut.entry(asked.tool.clone()).or_default() += 1;
        }
        let Some(offset) = asked.offset else { return };
        let key = (asked.query, offset);
        // If the same page is requested again and now comes whole, the content has changed in
        // between. The first result still counts as cut.
        let replaces =
            |old: &Page| asked.limit > old.limit || old.next.is_none() && asked.limit == old.limit;
        if self.pages.get(&key).is_none_or(replaces) {
            self.pages.insert(key, Page { tool: asked.tool, limit: asked.limit, next });
        }
    }

    /// Notes a call that was still running when its script ended.
    pub(super) fn abandon(&mut self) {
        self.abandoned += 1;
    }

    pub(crate) fn refused(&self) -> usize {
        self.refused.values().map(|(count, _)| count).sum()
    }

    /// For each tool, how many results were cut. A page does not count if the next one was fetched.
    pub(crate) fn cut(&self) -> BTreeMap<&str, usize> {
        let mut cut: BTreeMap<_, _> =
            self.cut.iter().map(|(tool, count)| (&**tool, *count)).collect();
        for ((query, _), page) in &self.pages {
            if page.next.is_some_and(|next| !self.pages.contains_key(&(*query, next))) {
                *cut.entry(&page.tool).or_default() += 1;
            }
        }
        cut
    }

    /// `was_stopped` says that the script's own status explains why calls were abandoned.
    pub(crate) fn notices(&self, was_stopped: bool) -> Vec<String> {
        let mut notices = Vec::new();
        for (kind, (count, first)) in &self.refused {
            let first = first.trim_end_matches('.');
            notices.push(format!(
                "{count} of the script's calls {} refused ({kind}): {first}.",
                was_or_were(*count)
            ));
        }
        for (tool, count) in self.cut() {
            notices.push(format!(
                "{count} of its {tool} results {} cut (truncated), and the script saw only a part.",
                was_or_were(count)
            ));
        }
        if self.timed_out > 0 {
            notices.push(format!("{} of its commands timed out.", self.timed_out));
        }
        if self.abandoned > 0 && !was_stopped {
            let count = self.abandoned;
            notices.push(format!(
                "{count} of its calls {} cut short when the script ended.",
                was_or_were(count)
            ));
        }
        notices.extend(self.changed_modules.iter().map(|names| {
            format!(
                "These modules have changed since the interpreter imported them, and it still runs \
                 their old code: {names}. Use importlib.reload, or set `reset`."
            )
        }));
        notices
    }
}

fn is_cut(result: &Value) -> bool {
    ["truncated", "output_incomplete"].iter().any(|key| result[key] == true)
        || ["full_output_path", "full_content_path"].iter().any(|key| result[key].is_string())
}

fn was_or_were(count: usize) -> &'static str {
    if count == 1 { "was" } else { "were" }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each page is an offset, a limit and the next offset.
    fn cut(pages: &[(u64, u64, Option<u64>)]) -> usize {
        let mut shortfall = IncompleteCalls::default();
        for (offset, limit, next) in pages {
            let asked = CallSummary::of(
                "read_file",
                &json!({"path": "a", "offset": offset, "limit": limit}),
            );
            shortfall.note(asked, &json!({"truncated": next.is_some(), "next_offset": next}));
        }
        shortfall.cut().values().sum()
    }

    #[test]
    fn a_page_is_cut_unless_the_rest_is_fetched() {
        assert_eq!(cut(&[(1, 5, Some(6)), (6, 5, Some(11))]), 1);
        assert_eq!(cut(&[(6, 5, None), (1, 5, Some(6))]), 0);
        assert_eq!(cut(&[(1, 5, Some(6)), (1, 50, None)]), 0);
        assert_eq!(cut(&[(1, 50, None), (1, 5, Some(6))]), 0);
        // The script wrote the first page back, and read the shorter file.
        assert_eq!(cut(&[(1, 5, Some(6)), (1, 5, None)]), 1);
    }
}
