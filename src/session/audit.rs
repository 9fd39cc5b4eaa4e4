//! The audit log. It has a line of JSON before and after each call, and one for each egress
//! decision.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use errand_core::{Error, Result, Settings};
use serde_json::{Value, json};

use super::masking::Mask;
use crate::targets::Verdicts;
use crate::targets::checkpoints::SessionId;
use crate::tool::Object;
use crate::{Checkpoint, Config};

errand_core::define_keys! { KEYS:
    PATH = "audit.path", Path, "",
        "A file on the host to which every call and every egress decision is appended, as lines of JSON. A call that cannot be logged does not run.";
}

const FORMAT: u32 = 1;
const MAX_ERROR: usize = 500;

pub(super) struct Audit {
    pub path: PathBuf,
    party: SessionId,
    project: String,
}

/// A call whose start has been logged.
pub(super) struct Entry {
    audit: Arc<Audit>,
    mask: Mask,
    call: Value,
    began: Instant,
}

impl Audit {
    pub(super) fn new(
        settings: &Settings,
        party: &SessionId,
        config: &Config,
    ) -> Result<Option<Arc<Self>>> {
        let Some(path) = settings.get::<Option<PathBuf>>(&PATH)? else { return Ok(None) };
        let path = std::path::absolute(path).map_err(|why| settings.invalid(&PATH, why))?;
        let audit =
            Self { path, party: party.clone(), project: config.project().to_string_lossy().into() };
        // Create the file now, because a sandbox can hide only a file that exists. An error can be
        // ignored here, since every call will report it.
        let _ = audit.open();
        Ok(Some(Arc::new(audit)))
    }

    /// Logs the start of a call. `call` holds its `target`, `backend`, `id`, `origin`, `tool` and
    /// `arguments`, already masked.
    pub(super) fn begin(self: &Arc<Self>, mask: Mask, call: Value) -> Result<Entry> {
        let refusal = |why: Error| Error::new(why.kind(), format!("nothing ran, since {why}"));
        self.write("start", [&call]).map_err(refusal)?;
        Ok(Entry { audit: self.clone(), mask, call, began: Instant::now() })
    }

    pub(super) fn verdicts(self: &Arc<Self>, mask: Mask, target: &str, backend: &str) -> Verdicts {
        let (audit, place) = (self.clone(), json!({"target": target, "backend": backend}));
        Arc::new(move |to, decision, reason| {
            let (to, reason) =
                (mask.text(to, MAX_ERROR), reason.map(|it| mask.text(it, MAX_ERROR)));
            audit.write(
                "egress",
                [&place, &json!({"to": to, "decision": decision, "reason": reason})],
            )
        })
    }

    /// Returns a callback that logs checkpoint steps. It skips those caused by a call or an `exec`,
    /// whose own lines already list the changes.
    pub(super) fn steps(
        self: &Arc<Self>,
        mask: Mask,
        target: &str,
        backend: &str,
    ) -> Arc<dyn Fn(&Checkpoint) + Send + Sync> {
        let (audit, place) = (self.clone(), json!({"target": target, "backend": backend}));
        Arc::new(move |Checkpoint { id, cause, changes, .. }| {
            if cause.as_deref().is_some_and(|cause| cause != "call" && cause != "exec") {
                let step = json!({"checkpoint": id, "cause": cause, "changes": mask.value(&json!(changes))});
                // If the log cannot be written, the next call says so.
                let _ = audit.write("step", [&place, &step]);
            }
        })
    }

    /// Opens the log. This is done for every line, so that the log can be rotated. `O_NONBLOCK`
    /// keeps a FIFO from blocking errand.
    fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        options.create(true).read(true).append(true).mode(0o600).custom_flags(libc::O_NONBLOCK);
        options.open(&self.path).or_else(|_| {
            DirBuilder::new().recursive(true).mode(0o700).create(self.path.with_file_name(""))?;
            options.open(&self.path)
        })
    }

    /// Appends a line in a single write, so that lines from several errand processes do not
    /// interleave.
    fn write<const N: usize>(&self, event: &str, parts: [&Value; N]) -> Result<()> {
        let mut line = json!({
            "format": FORMAT,
            "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            "event": event,
            "session": self.party.run,
            "project": self.project,
        });
        if let Some(name) = &self.party.name {
            line["name"] = name.as_str().into();
        }
        let fields = parts.into_iter().filter_map(Value::as_object).flatten();
        for (name, value) in fields.filter(|(_, value)| !value.is_null()) {
            line[name] = value.clone();
        }
        let written = self.open().and_then(|file| {
            // If a full disk cut the last line short, start a new line first. The lock keeps a line
            // that another process is still writing from being mistaken for a truncated one.
            let _lock = errand_native::BriefLock::on(&file);
            let mut last = *b"\n";
            if let Some(end) = file.metadata()?.len().checked_sub(1) {
                file.read_at(&mut last, end)?;
            }
            (&file)
                .write_all(format!("{}{line}\n", if last == *b"\n" { "" } else { "\n" }).as_bytes())
        });
        written.map_err(|why| {
            let why = Error::io(self.path.display(), &why);
            let text =
                format!("the audit log cannot be written ({why}): mend that, or change audit.path");
            Error::new(errand_core::ErrorKind::Config, text)
        })
    }
}

impl Entry {
    pub(super) fn end(self, result: &Object) -> Result<()> {
        let get = |key| result.get(key).unwrap_or(&Value::Null);
        let outcome = match (get("error_kind").as_str(), get("status").as_str()) {
            (_, Some(status @ ("interrupted" | "timeout"))) => status,
            _ if get("timed_out") == true => "timeout",
            (Some(kind), _) => kind,
            _ if get("complete") == false && !get("previous").is_null() => "incomplete",
            _ if get("error").is_null() => "ok",
            _ => "failed",
        };
        let end = json!({
            "outcome": self.mask.text(outcome, 64),
            "exit_code": get("exit_code").as_i64(),
            "error": get("error").as_str().map(|error| self.mask.text(error, MAX_ERROR)),
            "duration_ms": self.began.elapsed().as_micros() as f64 / 1000.0,
            "changes": self.mask.value(get("changes")),
            "rolled_back": get("rolled_back").as_bool(),
        });
        self.audit.write("end", [&self.call, &end])
    }
}
