//! What a model is told of `execute_code`. It names only the tools that a script can call now.

use crate::target::scripts::{Mode, Options};
use crate::tool::{Registry, stubs};

const PURPOSE: &str = "Run a Python script that calls tools. Only what it prints comes back, so it saves turns and \
context. Use it for three or more tool calls, for loops, branches or retries, and to filter large results. For a \
single call, or when you must read a whole result, call the tool directly.";

const HELPERS: &str = "Built in, with no import: json_parse(text), shell_quote(s), retry(fn, max_attempts=3, delay=2).";

/// Each example, after the tools that it needs.
const EXAMPLES: &[(&[&str], &str)] = &[
    (&["search_files", "patch"], include_str!("rename.py")),
    (&["terminal"], include_str!("parallel.py")),
];

pub(super) fn describe(options: &Options, registry: &dyn Registry) -> String {
    let tools: Vec<_> = registry.offered().into_iter().filter(|tool| tool.in_scripts).collect();
    let mut text = format!("{PURPOSE}\n\n");
    if !tools.is_empty() {
        text += "Import these from `hermes_tools`. Each returns a dict, as the tool of that name does; a failure is \
            returned with an `error`, not raised. Calls from threads run in parallel.\n";
    }
    for tool in &tools {
        text += &format!("  {}\n", stubs::outline(tool));
    }
    let place = match options.mode {
        Mode::Project => "It runs in the session's directory and active Python environment.",
        Mode::Strict | Mode::Confined => {
            "It runs in a temp dir: reach the project's files through tools, not open()."
        }
    };
    let memory = if options.persistent {
        "Variables and imports survive to the next script, until `reset`."
    } else {
        "Each script is a fresh process."
    };
    text += &format!(
        "{HELPERS}{}\n\n{place} {memory} Limits: {} s, {} tool calls, {} bytes of output. It cannot start background jobs.\n",
        registry.describe_servers(),
        options.timeout.as_secs_f64(),
        options.max_calls,
        options.max_stdout,
    );
    for (needed, example) in EXAMPLES {
        if needed.iter().all(|name| tools.iter().any(|tool| tool.spec.name == *name)) {
            text += &format!("\nExample:\n```python\n{example}```\n");
        }
    }
    text.trim_end().to_owned()
}
