//! The compact results of `process`, and jobs' events.

use super::text::Text;
use crate::output::without_whitespace;

pub(super) fn process(text: &mut Text) {
    if text.has("processes") {
        let jobs = text.list("processes");
        text.remark(if jobs.is_empty() { "no jobs" } else { "" });
        return jobs.into_iter().for_each(|job| text.part(job, listed));
    }
    let is_poll = text.has("new_output");
    let output = text.string("output") + &text.string("new_output");
    let (preview, screen) = (text.string("output_preview"), text.string("screen"));
    // The screen adds nothing to the output of a program that only prints lines.
    if ends_alike(if is_poll { &preview } else { &output }, &screen) {
        text.body(&output);
    } else {
        let shown = without_whitespace(&screen);
        let gone = output.lines().filter(|line| !shown.contains(&without_whitespace(line)));
        text.body(&gone.collect::<Vec<_>>().join("\n"));
        text.remark("screen");
        text.body(&screen);
    }
    text.skip(&["session_id", "command", "pid", "uptime_seconds"]);
    if text.has("error") {
        return text.skip(&["status"]);
    }
    let mut remarks = vec![state(text)];
    if is_poll && output.is_empty() {
        remarks.push("no new output".into());
    }
    if text.has("showing") {
        remarks.push(format!("{} of {}", text.string("showing"), text.take("total_lines")));
    }
    remarks.extend(["timeout_note", "note", "message"].map(|key| text.string(key)));
    remarks.retain(|remark| !remark.is_empty());
    text.skip(&["bytes_written"]);
    text.remark(&remarks.join("; "));
}

/// Whether one text ends with the other, however their lines are broken.
fn ends_alike(log: &str, screen: &str) -> bool {
    let [log, screen] = [log, screen].map(without_whitespace);
    screen.is_empty() || log.ends_with(&screen) || !log.is_empty() && screen.ends_with(&log)
}

/// Describes a job's state, such as `running` or `exited with code 1`.
fn state(text: &mut Text) -> String {
    let (mut state, code) = (text.string("status"), text.take("exit_code"));
    let reason = text.string("completion_reason");
    text.skip(&["termination_source"]);
    if !reason.is_empty() && reason != state {
        state =
            if matches!(&*state, "" | "exited") { reason } else { format!("{state}, {reason}") };
    }
    if code.is_null() { state } else { format!("{state} with code {code}") }
}

fn listed(text: &mut Text) {
    let (id, state, command) = (text.string("session_id"), state(text), text.string("command"));
    let (pid, seconds, cwd) = (text.take("pid"), text.take("uptime_seconds"), text.string("cwd"));
    text.remark(&format!("{id} {state}, pid {pid}, {seconds} s, in {cwd}: {command}"));
    let preview = text.string("output_preview");
    text.body(&preview);
    text.skip(&["started_at"]);
}

pub(super) fn event(text: &mut Text) {
    let (id, kind, command) =
        (text.string("session_id"), text.string("type"), text.string("command"));
    let what = if kind == "completion" { state(text) } else { kind };
    text.remark(&format!("job {id} {what}: {command:.100}"));
    let output = text.string("output");
    text.body(&output);
    text.skip(&["started_at"]);
    if text.peek("suppressed") == 0 {
        text.skip(&["suppressed"]);
    }
}
