//! `execute_code`.

mod description;
pub(super) mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::{Error, ErrorKind, ExecRequest, Result, Settings};
use futures::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::targets::offload::offload;
use crate::targets::scripts::{Cell, DISPLAY, DispatchResult, Mode, Options, Run, SHOW, Script};
use crate::targets::{Ending, checkpoints};
use crate::tool::{Seconds, stubs};
use crate::{Call, Output, Tool, ToolError};

/// The size limit of a script, in bytes.
const MAX_CODE: usize = 4 << 20;

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The Python script. Print what you want to see.
    code: String,
    /// Forget the variables and imports of earlier scripts first.
    #[serde(default)]
    reset: bool,
    /// If the script fails, times out or is interrupted, put the checkpointed files back as it found
    /// them. This covers files only: what it sent, started or changed elsewhere stays.
    #[serde(default)]
    #[expect(dead_code, reason = "the session takes the checkpoints round a call")]
    rollback_on_error: bool,
    /// What follows the script's name in `sys.argv`. `errand run` sets it.
    #[serde(default)]
    #[schemars(extend("x-hidden" = true))]
    argv: Vec<String>,
    /// The seconds that this script gets, if they are fewer than the limit.
    #[schemars(extend("x-hidden" = true))]
    timeout: Option<Seconds>,
    /// The name of a persistent interpreter of its own, which runs beside the others.
    #[serde(default)]
    #[schemars(extend("x-hidden" = true))]
    context: String,
    /// The directory of the persistent interpreter, in place of the shell's.
    #[schemars(extend("x-hidden" = true))]
    cwd: Option<String>,
    /// Variables that the persistent interpreter has for this script.
    #[serde(default)]
    #[schemars(extend("x-hidden" = true))]
    env: BTreeMap<String, String>,
    /// Whether the persistent interpreter's values and exceptions go to the reader of its live output.
    #[serde(default)]
    #[schemars(extend("x-hidden" = true))]
    rich: bool,
}

#[derive(Serialize)]
struct Reply {
    status: &'static str,
    output: String,
    stderr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_kind: Option<&'static str>,
    exit_code: i32,
    tool_calls_made: usize,
    #[serde(skip_serializing_if = "is_zero")]
    tool_calls_refused: usize,
    #[serde(skip_serializing_if = "is_zero")]
    tool_results_cut: usize,
    #[serde(skip_serializing_if = "is_zero")]
    images_shown: usize,
    tool_bytes_saved: usize,
    duration_seconds: f64,
    stdout_truncated: bool,
    stdout_bytes_captured: u64,
    stdout_bytes_total: u64,
    stdout_bytes_omitted: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    confinement: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<&'static str>,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

pub(super) fn tool(settings: &Settings, place: &str) -> Result<Tool> {
    let options = Arc::new(settings::options(settings)?);
    let handling = options.clone();
    let mut tool = Tool::new("execute_code", "", move |arguments, call| {
        run(handling.clone(), arguments, call)
    })
    .toolset("code_execution")
    .direct_only()
    .needs_backend()
    .advice("For many calls or large results, `execute_code` runs a Python script there, and only what it prints or shows comes back.")
    .stops_itself()
    .failure_keys(|error| {
        let status = if error.kind() == "interrupted" { "interrupted" } else { "error" };
        json!({"status": status, "tool_calls_made": 0, "duration_seconds": 0.0})
    });
    (tool.spec.programmatic, tool.behaviour.runs_code) = (true, true);
    if let Some(Value::Object(properties)) = tool.spec.input_schema.get_mut("properties") {
        let has_checkpoints: bool = settings.get(&checkpoints::ENABLED)?;
        properties.retain(|name, _| name != "reset" || options.persistent);
        properties.retain(|name, _| name != "rollback_on_error" || has_checkpoints);
    }
    let place = place.to_owned();
    tool.describe =
        Some(Arc::new(move |registry| description::describe(&options, &place, registry)));
    Ok(tool)
}

async fn run(options: Arc<Options>, arguments: Arguments, call: Call) -> Result<Reply, ToolError> {
    let started = Instant::now();
    let code = arguments.code.trim_start_matches('\u{feff}');
    if code.trim().is_empty() && !(arguments.reset && options.persistent) {
        return Err(ToolError::invalid("`code` is blank. Give a Python script."));
    }
    if code.len() > MAX_CODE {
        let message = format!(
            "`code` is over {MAX_CODE} bytes. Put the data in a file, and read it from a shorter script."
        );
        return Err(ToolError::new(ErrorKind::TooLarge.as_str(), message));
    }
    if arguments.argv.iter().any(|word| word.contains('\0')) {
        return Err(ToolError::invalid("An argument of the script holds a NUL. Remove it."));
    }
    let is_rich = arguments.rich && call.context.live.is_some();
    let cell = Cell { context: arguments.context, cwd: arguments.cwd, env: arguments.env, is_rich };
    let is_for_a_cell = !cell.context.is_empty() || cell.cwd.is_some() || !cell.env.is_empty();
    if (is_for_a_cell || is_rich) && !options.persistent {
        return Err(ToolError::invalid(
            "`context`, `cwd`, `env` and `rich` need code_execution.persistent. Leave them out.",
        ));
    }
    let mut variables = ExecRequest::new(["python"]);
    variables.env = cell.env.clone().into_iter().collect();
    variables.validate()?;
    let timeout = arguments.timeout.and_then(Seconds::duration);
    let timeout = timeout.map_or(options.timeout, |it| it.min(options.timeout));
    let (caller, count) = (call.clone(), AtomicUsize::new(1));
    let dispatch = move |tool: &str, arguments: Value, stop: &CancellationToken| {
        let id = format!("{}.{}", caller.id, count.fetch_add(1, Ordering::Relaxed));
        serve(caller.clone(), id, tool.to_owned(), arguments, stop.clone()).boxed()
    };
    let tools = call.registry.offered().into_iter().filter(|tool| tool.in_scripts);
    let read_only = tools
        .clone()
        .filter(|tool| tool.spec.read_only)
        .map(|tool| tool.spec.name.clone())
        .collect();
    let module = stubs::module(tools) + &call.registry.server_stubs();
    let script = Script {
        code,
        options: &options,
        module,
        dispatch: &dispatch,
        read_only,
        reset: arguments.reset,
        argv: &arguments.argv,
        timeout,
        cell: &cell,
    };
    let run = call.target.run_script(&call.context, &script).await?;
    let was_stopped = !matches!(run.ending, Ending::Code(_));
    run.tally.shortfall.notices(was_stopped).into_iter().for_each(|notice| call.notice(notice));
    let images_shown = call.images.lock().len();
    Ok(Reply { images_shown, ..reply(&run, &script, started) })
}

/// Serves one request from a script. Any pictures are attached to the script's own result.
async fn serve(
    call: Call,
    id: String,
    tool: String,
    arguments: Value,
    stop: CancellationToken,
) -> DispatchResult {
    if tool == DISPLAY {
        let output = match arguments.get("traceback") {
            Some(_) => Output::Exception(arguments),
            None => Output::Display(arguments),
        };
        stop.run_until_cancelled(call.context.stream(|| output)).await;
        return DispatchResult { result: json!({"success": true}), turned_away: false };
    } else if tool == SHOW {
        let shown = stop.run_until_cancelled(show(&call, arguments)).await;
        let result = match shown.unwrap_or_else(|| Err(ToolError::interrupted())) {
            Ok(()) => json!({"success": true}),
            Err(why) => {
                call.context.notice_once(why.to_string());
                why.into_object(json!({"success": false})).into()
            }
        };
        return DispatchResult { result, turned_away: false };
    }
    let result =
        call.registry.clone().serve_script(&call.target.name, id, &tool, arguments, &stop).await;
    for why in result.images().iter().filter_map(|image| call.attach(image.clone()).err()) {
        call.context.notice_once(why.to_string());
    }
    let kind = result["error_kind"].as_str();
    let turned_away = matches!(kind, Some("refused" | "unknown_tool" | "tool_disabled"));
    DispatchResult { result: result.into_json(), turned_away }
}

async fn show(call: &Call, mut arguments: Value) -> Result<(), ToolError> {
    let Some(Value::String(text)) = arguments.get_mut("data").map(Value::take) else {
        return Err(ToolError::invalid("show_image got no picture. Give a path or bytes."));
    };
    let data = offload(text.len(), move || BASE64_STANDARD.decode(text)).await;
    call.show_image(&data.unwrap_or_default()).await
}

fn reply(run: &Run, script: &Script<'_>, started: Instant) -> Reply {
    let (mut output, omitted) = run.stdout.text();
    let (stderr, _) = run.stderr.text();
    let tool_bytes_saved = run.tally.result_bytes.saturating_sub(output.len() + stderr.len());
    let mut end_with = |line: &str| {
        let gap = if output.is_empty() || output.ends_with('\n') { "" } else { "\n" };
        output += &format!("{gap}[{line}]");
    };
    let (status, exit_code, failure) = match run.ending {
        Ending::Code(0) => ("success", 0, None),
        Ending::Code(code) if stderr.trim().is_empty() => {
            ("error", code, Some(("script_failed", format!("The script exited with code {code}."))))
        }
        Ending::Code(code) => {
            output += &format!("\n--- stderr ---\n{stderr}");
            ("error", code, Some(("script_failed", stderr.clone())))
        }
        Ending::TimedOut => {
            let seconds = script.timeout.as_secs_f64();
            let error = format!(
                "The script timed out after {seconds}s and was stopped. Split the work, or run it as a background job."
            );
            end_with(&error);
            ("timeout", -15, Some(("timeout", error)))
        }
        Ending::Interrupted => {
            end_with("The script was interrupted.");
            ("interrupted", -1, None)
        }
        Ending::Lost => {
            let lost = Error::new(ErrorKind::Lost, "The backend was lost while the script ran")
                .after_start();
            ("error", -1, Some((ErrorKind::Lost.as_str(), ToolError::from(lost).to_string())))
        }
    };
    let (error_kind, error) = failure.unzip();
    Reply {
        status,
        output,
        stderr,
        error,
        error_kind,
        exit_code,
        tool_calls_made: run.tally.calls,
        tool_calls_refused: run.tally.shortfall.refused(),
        tool_results_cut: run.tally.shortfall.cut().values().sum(),
        images_shown: 0,
        tool_bytes_saved,
        duration_seconds: started.elapsed().as_millis() as f64 / 1000.0,
        stdout_truncated: omitted > 0,
        stdout_bytes_captured: run.stdout.received() - omitted,
        stdout_bytes_total: run.stdout.received(),
        stdout_bytes_omitted: omitted,
        warning: (omitted > 0)
            .then_some("The middle of the output was cut. Print less, or write it to a file."),
        confinement: (script.options.mode != Mode::Project).then_some(if run.confined {
            "file_contents"
        } else {
            "none"
        }),
        state: run.state_kept.map(|kept| if kept { "kept" } else { "lost" }),
    }
}
