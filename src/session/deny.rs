//! `approvals.deny`, as a policy.

use std::sync::Arc;

use errand_core::{Result, Settings};
use futures::FutureExt;
use globset::{GlobBuilder, GlobMatcher};

use super::{CallRequest, Decision, Policy};

errand_core::define_keys! { KEYS:
    DENY = "approvals.deny", List, "",
        "Patterns such as `git push*` for commands that are refused, from scripts too. Case is ignored.";
}

pub(super) fn policy(settings: &Settings) -> Result<Option<Policy>> {
    let mut rules = Vec::new();
    for pattern in settings.get::<Vec<String>>(&DENY)? {
        let matcher = wildcard(&plain(&pattern)).map_err(|why| settings.invalid(&DENY, why))?;
        rules.extend((!pattern.trim().is_empty()).then_some((pattern, matcher)));
    }
    if rules.is_empty() {
        return Ok(None);
    }
    Ok(Some(Arc::new(move |request| std::future::ready(decide(&rules, &request)).boxed())))
}

fn decide(rules: &[(String, GlobMatcher)], request: &CallRequest) -> Decision {
    let text = request.command.as_deref().unwrap_or_default();
    let parts = text.split([';', '&', '|', '\n', '\r', '(', ')', '`']);
    for part in [text].into_iter().chain(parts).map(plain).filter(|part| !part.is_empty()) {
        if let Some((pattern, _)) = rules.iter().find(|(_, matcher)| matcher.is_match(&part)) {
            return Decision::Deny(format!(
                "The owner forbids this command: it matches `{pattern}` in {}. \
                 Do not try it in another form; ask the owner.",
                DENY.name
            ));
        }
    }
    Decision::Allow
}

/// Converts text to lower case, and collapses its whitespace to single spaces.
fn plain(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase()
}

/// A pattern in which only `*`, `?` and `[…]` are special, and `*` matches anything.
pub(super) fn wildcard(pattern: &str) -> Result<GlobMatcher, globset::Error> {
    let (mut glob, mut in_class) = (String::new(), false);
    for (at, c) in pattern.char_indices() {
        match c {
            '*' if !in_class && glob.ends_with('*') => {}
            '[' if !in_class && pattern[at..].contains(']') => {
                in_class = true;
                glob.push(c);
            }
            '{' | '}' | '[' if !in_class => glob.extend(['[', c, ']']),
            _ => {
                in_class &= c != ']';
                glob.push(c);
            }
        }
    }
    Ok(GlobBuilder::new(&glob).backslash_escape(false).build()?.compile_matcher())
}
