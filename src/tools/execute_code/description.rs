//! Builds the description of `execute_code`. It names only the tools that a script can call now.

use crate::targets::scripts::{Mode, Options};
use crate::tool::{Registry, stubs};

const PURPOSE: &str = "Run a Python script that calls tools. Only what it prints comes back. Use it for \
three or more tool calls, for loops or branches, and to filter large results; else call the tool directly.";

const IMPORT: &str = "Import these from `hermes_tools`. Each returns a dict, as the tool of that name does; a \
failure is returned with an `error`, not raised. Calls from threads run in parallel.";

const HELPERS: &str = "Built in, with no import: json_parse(text), shell_quote(s), retry(fn, max_attempts=3, delay=2), \
show_image(path_or_bytes). You see what show_image and matplotlib's show() show.";

/// Some clients cut a longer description.
const MAX_CHARS: usize = 2048;

/// Pairs of the tools that an example needs and the example's code.
const EXAMPLES: &[(&[&str], &str)] = &[
    (&["search_files", "patch"], include_str!("rename.py")),
    (&["terminal"], include_str!("parallel.py")),
];

/// `place` says where commands run. If the description is too long, examples are dropped first, and
/// then signatures.
pub(super) fn describe(options: &Options, place: &str, registry: &dyn Registry) -> String {
    let tools: Vec<_> = registry.offered().into_iter().filter(|tool| tool.in_scripts).collect();
    let directory = match options.mode {
        Mode::Project => {
            "Scripts run there, in the session's directory and active Python environment."
        }
        Mode::Strict | Mode::Confined => {
            "Scripts run there, in a temp dir: reach the project's files through tools, not open()."
        }
    };
    let memory = match (options.persistent, options.echo) {
        (true, true) => {
            "As in a notebook, variables last until `reset`, a last expression and figures are shown, and `!command` works."
        }
        (true, false) => "Variables and imports survive to the next script, until `reset`.",
        (false, _) => "Each script is a fresh process.",
    };
    let rest = format!(
        "{HELPERS}{}\n\n{place} {directory} {memory} Limits: {} s, {} tool calls, {} bytes of output, no background jobs.",
        registry.describe_servers(),
        options.timeout.as_secs_f64(),
        options.max_calls,
        options.max_stdout,
    );
    let with = |listing: String| match tools.len() {
        0 => format!("{PURPOSE}\n\n{rest}"),
        _ => format!("{PURPOSE}\n\n{IMPORT}\n{listing}\n{rest}"),
    };
    let fits = |text: &String| text.chars().count() <= MAX_CHARS;
    let outlines = |count: usize| {
        let lines = tools[..count].iter().map(|tool| format!("  {}", stubs::outline(tool)));
        let more = (count < tools.len()).then(|| {
            format!(
                "  and {} more, with the names and arguments of your other tools",
                tools.len() - count
            )
        });
        with(lines.chain(more).collect::<Vec<_>>().join("\n"))
    };
    let mut text = (1..=tools.len()).rev().map(outlines).find(fits).unwrap_or_else(|| outlines(0));
    for (needed, example) in EXAMPLES {
        let longer = format!("{text}\n\nExample:\n```python\n{example}```");
        if fits(&longer)
            && needed.iter().all(|name| tools.iter().any(|tool| tool.spec.name == *name))
        {
            text = longer;
        }
    }
    text
}
