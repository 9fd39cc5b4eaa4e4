//! `errand doctor`: tries the configuration for real, and says how to mend what fails.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use errand::backend::{Backend, ExecRequest, Exit, random_hex};
use errand::{Config, Session, ToolResult};
use serde_json::json;

use super::failure::{Outcome, print};

const SCRIPT: &str = include_str!("doctor.py");
const TRIAL_SECONDS: u64 = 30;

/// What a trial found, or why it failed and how to mend that.
type Finding = Result<String, String>;

#[derive(Default)]
struct Report {
    has_failed: bool,
}

impl Report {
    fn line(&self, level: &str, topic: &str, text: impl Display) -> io::Result<()> {
        let text = text.to_string().trim_end().replace('\n', &format!("\n{:16}", ""));
        print(format!("{level:6}{topic:10}{text}"))
    }

    /// Prints the outcome, and gives its value if it has one.
    fn check<T>(&mut self, topic: &str, outcome: Result<T, impl Display>) -> io::Result<Option<T>> {
        if let Err(why) = &outcome {
            self.has_failed = true;
            self.line("FAIL", topic, why)?;
        }
        Ok(outcome.ok())
    }

    async fn trial(&mut self, topic: &str, trial: impl Future<Output = Finding>) -> io::Result<()> {
        let began = Instant::now();
        let Some(text) = self.check(topic, trial.await)? else { return Ok(()) };
        self.line("ok", topic, format!("{text} ({} ms)", began.elapsed().as_millis()))
    }
}

pub async fn run(config: Result<Config, errand::Error>, on: Option<&str>) -> Outcome {
    let mut report = Report::default();
    let Some(config) = report.check("config", config)? else { return Ok(2.into()) };
    match config.path() {
        Some(path) => report.line("ok", "config", path.display())?,
        None => report.line("ok", "config", "no file, so the defaults apply")?,
    }
    let mut doubts = config.left_out();
    let Some(session) = report.check("config", Session::new(config))? else { return Ok(2.into()) };
    doubts.retain(|doubt| !session.warnings().contains(doubt));
    for doubt in session.warnings().iter().chain(&doubts) {
        report.line("warn", "config", doubt)?;
    }
    let names = on.map_or_else(|| session.targets(), |name| vec![name]);
    let targets = names
        .iter()
        .map(|name| Ok((*name, session.on(name)?)))
        .collect::<Result<Vec<_>, errand::Error>>();
    let Some(targets) = report.check("config", targets)? else { return Ok(2.into()) };
    super::progress::show(&session);
    let examined =
        super::interruption()?.run_until_cancelled(examine(&session, &targets, &mut report)).await;
    report.check("close", session.close().await)?;
    Ok(match examined.transpose()? {
        None => 130.into(),
        Some(()) if report.has_failed => ExitCode::FAILURE,
        Some(()) => ExitCode::SUCCESS,
    })
}

async fn examine(
    session: &Session,
    targets: &[(&str, Session)],
    report: &mut Report,
) -> io::Result<()> {
    let mut backend = None;
    for (name, target) in targets {
        if session.targets().len() > 1 {
            report.line("", "target", name)?;
        }
        let Some(opened) = connect(target, report).await? else { continue };
        report.trial("command", command(target)).await?;
        report.trial("transfer", transfer(target, &*opened)).await?;
        if session.why_not_offered("execute_code").is_none() {
            report.trial("script", script(target)).await?;
        }
        backend = backend.or((*name == session.targets()[0]).then_some(opened));
    }
    let offered = Vec::from_iter(session.tools().into_iter().map(|tool| tool.name));
    let names = if offered.is_empty() { "none".into() } else { offered.join(", ") };
    report.line("ok", "tools", names)?;
    let all = session.toolsets().into_iter().filter(|set| set.name == "all");
    for tool in all.flat_map(|set| set.tools) {
        if let Some(why) = session.why_not_offered(&tool) {
            report.line("note", "tools", format!("{tool} is not offered: {why}"))?;
        }
    }
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let mut withheld = Vec::from_iter(names.filter(|name| session.withholds_variable(name)));
    // A variable that the sandbox starts with, as through `docker_forward_env`, is not withheld.
    if let Some(sandbox) = backend.filter(|backend| !backend.capabilities().host) {
        withheld.retain(|name| !sandbox.facts().env.contains_key(name));
    }
    withheld.sort();
    if withheld.is_empty() {
        return report.line("ok", "withheld", "none");
    }
    let advice = "Commands and scripts do not see these; terminal.env_passthrough admits a name.";
    report.line("note", "withheld", format!("{}\n{advice}", withheld.join(", ")))
}

async fn connect(session: &Session, report: &mut Report) -> io::Result<Option<Arc<dyn Backend>>> {
    let provider = session.provider();
    if let Some(caveat) = provider.caveat() {
        report.line("warn", "backend", caveat)?;
    }
    let Some(endpoint) = report.check("endpoint", provider.endpoint().await)? else {
        return Ok(None);
    };
    report.line("ok", "endpoint", endpoint)?;
    let Some(backend) = report.check("backend", session.backend().await)? else { return Ok(None) };
    let (facts, capabilities) = (backend.facts(), backend.capabilities());
    report.line("ok", "backend", format!("{}: {}, home {}", facts.id, facts.os, facts.home))?;
    for notice in &facts.notices {
        report.line("warn", "backend", notice)?;
    }
    if !capabilities.host && !capabilities.resident {
        let why = "calls are slow with no resident guest: leave terminal.resident on, and see any warning above";
        report.line("warn", "backend", why)?;
    }
    if facts.bash.is_none() {
        let why =
            "there is no bash, so commands run in sh and keep no functions: install bash there";
        report.line("warn", "backend", why)?;
    }
    Ok(Some(backend))
}

/// The output of a call that must print `word`.
fn output_with<'a>(result: &'a ToolResult, word: &str) -> Result<&'a str, String> {
    let output = result["output"].as_str().unwrap_or_default();
    match result["error"].as_str() {
        Some(error) => Err(error.into()),
        None if result["exit_code"] == 0 && output.contains(word) => Ok(output),
        None => Err(format!("the answer was {result}\nCheck the shell's start-up files there.")),
    }
}

async fn command(session: &Session) -> Finding {
    if session.why_not_offered("terminal").is_some() {
        let process = session.exec(ExecRequest::new(["true"])).await;
        return match process.map_err(|why| why.to_string())?.control.wait().await.exit {
            Exit::Code(0) => Ok("ran a program".into()),
            exit => Err(format!("`true` ended as {exit:?}: check the system there")),
        };
    }
    let arguments = json!({"command": r#"echo "ran in $PWD""#, "timeout": TRIAL_SECONDS});
    let result = session.call("terminal", arguments).await;
    let output = output_with(&result, "ran in ")?;
    Ok(output.lines().last().unwrap_or(output).into())
}

/// Uploads a tree and downloads its file, in the scratch directory, so that nothing is left behind.
async fn transfer(session: &Session, backend: &dyn Backend) -> Finding {
    let attempt = async {
        let (here, content) = (tempfile::tempdir()?, Vec::from_iter(0..=u8::MAX).repeat(256));
        let there = format!("{}/doctor-{}", backend.facts().scratch_dir, random_hex(8));
        std::fs::write(here.path().join("sent"), &content)?;
        session.upload(here.path(), &there).await.map_err(io::Error::other)?;
        let back = here.path().join("back");
        session.download(&format!("{there}/sent"), &back).await.map_err(io::Error::other)?;
        io::Result::Ok(std::fs::read(back)? == content)
    };
    match attempt.await {
        Ok(true) => Ok("64 KiB went up and came down intact".into()),
        Ok(false) => Err("a file came back changed: the connection must pass all bytes".into()),
        Err(why) => Err(why.to_string()),
    }
}

async fn script(session: &Session) -> Finding {
    let result = session.call("execute_code", json!({"code": SCRIPT})).await;
    Ok(output_with(&result, "Python ")?.trim().into())
}
