//! What a model is told of the session as a whole.

use errand_core::Provider;

use crate::Tool;

/// The most characters that a driver's description adds to a tool's.
const MAX_PLACE: usize = 450;

const CHOICE: &str = "There are several targets, each with its own files, shell and jobs. `on` chooses one for a call.";

/// Where commands run, in a few sentences.
pub(super) fn place(provider: &dyn Provider, backend: &str) -> String {
    let text = provider.description();
    let text = text.unwrap_or_else(|| format!("Commands run on the backend `{backend}`."));
    match text.char_indices().nth(MAX_PLACE) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// Writes the instructions. Each target is given as its name and its [`place`].
pub(super) fn write(targets: &[(&str, &str)], offered: &[&Tool]) -> String {
    let place = match targets {
        [(_, only)] => (*only).to_owned(),
        _ => targets
            .iter()
            .fold(CHOICE.into(), |text, (name, place)| format!("{text} `{name}`: {place}")),
    };
    let advice = offered.iter().filter_map(|tool| tool.behaviour.advice);
    [&*place].into_iter().chain(advice).collect::<Vec<_>>().join(" ")
}
