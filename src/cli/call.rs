//! `errand call`.

use std::io::Read;
use std::process::ExitCode;

use errand::{Compact, Session, ToolResult};

use super::console::Console;
use super::failure::{Failure, Outcome};

/// The most bytes that are read as a script or as a call's arguments.
const MAX_INPUT: u64 = 64 << 20;

#[derive(clap::Args, serde::Deserialize, serde::Serialize)]
pub struct Options {
    /// The tool's name; `errand tools` lists them
    tool: String,
    /// Its arguments as a JSON object, or - to read them from stdin
    #[arg(value_name = "JSON", default_value = "{}")]
    arguments: String,
    /// Print the plain text that `errand mcp --compact` gives a model
    #[arg(long)]
    compact: bool,
}

impl Options {
    pub fn read_input(&mut self) -> Result<(), Failure> {
        if self.arguments == "-" {
            self.arguments = read_text("-")?;
        }
        Ok(())
    }
}

pub async fn run(session: &Session, options: Options, console: &dyn Console) -> Outcome {
    let result =
        session.call(&options.tool, options.arguments).cancel_on(&console.interruption()?).await;
    if options.compact {
        console.print(Compact::of(&options.tool, &result).text)?;
    } else {
        console.print(&result)?;
    }
    after_printing(session, &result, console);
    Ok(if result.is_error() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Warns of pictures that were not printed. If the reader is gone, this also queues the result's
/// notices and notifications for the session's next result.
pub fn after_printing(session: &Session, result: &ToolResult, console: &dyn Console) {
    if console.is_gone() {
        session.tell_later(
            Vec::from_iter(result["notice"].as_str().map(Into::into)),
            notifications(result),
        );
    }
    warn_of_images(result, console);
}

pub fn notifications(result: &ToolResult) -> Vec<serde_json::Value> {
    result["notifications"].as_array().cloned().unwrap_or_default()
}

pub fn warn_of_images(result: &ToolResult, console: &dyn Console) {
    if let count @ 1.. = result.images().len() {
        console.warn(format!("pictures that a model would see are not printed: {count}"));
    }
}

/// The text of a file of the host, or of stdin for `-`.
pub fn read_text(path: &str) -> Result<String, Failure> {
    let name = if path == "-" { "stdin" } else { path };
    let failed = |why: &dyn std::fmt::Display| {
        Failure::new(format!("cannot read {name}: {why}")).with_code(2)
    };
    let source: Box<dyn Read> = match path {
        "-" => Box::new(std::io::stdin()),
        _ => Box::new(std::fs::File::open(path).map_err(|why| failed(&why))?),
    };
    let mut bytes = Vec::new();
    source.take(MAX_INPUT + 1).read_to_end(&mut bytes).map_err(|why| failed(&why))?;
    if bytes.len() as u64 > MAX_INPUT {
        return Err(failed(&"it is over 64 MiB"));
    }
    String::from_utf8(bytes).map_err(|_| failed(&"it is not UTF-8; save it as UTF-8"))
}
