//! What a model is told of the session as a whole.

use errand_core::Provider;

use crate::Tool;

/// The most characters that a driver's description adds to a tool's.
const MAX_PLACE: usize = 450;

const CHOICE: &str = "There are several targets, each with its own files, shell and jobs. `on` chooses one for a call.";

/// Each piece of advice, after the tool that it needs.
const ADVICE: &[(&str, &str)] = &[
    (
        "terminal",
        "The shell keeps its directory and variables from call to call. By default, background jobs end with the session.",
    ),
    (
        "read_file",
        "`read_file` reads files of that same place, and also pictures, PDFs and notebooks.",
    ),
    (
        "execute_code",
        "For many calls or large results, `execute_code` runs a Python script there, and only what it prints or shows comes back.",
    ),
    ("web_extract", "The web tools run on errand's own machine, and use its network."),
];

/// Where commands run, in a few sentences.
pub(super) fn place(provider: &dyn Provider, backend: &str) -> String {
    let text = provider.description();
    let text = text.unwrap_or_else(|| format!("Commands run on the backend `{backend}`."));
    match text.char_indices().nth(MAX_PLACE) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// Each target comes as its name and its [`place`].
pub(super) fn write(targets: &[(&str, &str)], offered: &[&Tool]) -> String {
    let place = match targets {
        [(_, only)] => (*only).to_owned(),
        _ => targets
            .iter()
            .fold(CHOICE.into(), |text, (name, place)| format!("{text} `{name}`: {place}")),
    };
    let applies = |name: &str| offered.iter().any(|tool| tool.spec.name == name);
    let advice = ADVICE.iter().filter(|(tool, _)| applies(tool)).map(|(_, text)| *text);
    [&*place].into_iter().chain(advice).collect::<Vec<_>>().join(" ")
}
