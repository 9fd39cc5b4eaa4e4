//! What results say when a process's output stream fails, and the process does not.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use errand::backend::{
    Backend, Capabilities, Driver, ExecRequest, Facts, OpenRequest, Process, Provider, Reader,
    Result,
};
use errand_fixtures::{Suite, Target};
use futures::StreamExt;
use serde_json::json;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::harness::{Extra, Place, assert_has, on};

pub fn add(suite: &mut Suite) {
    on!(suite, &[Target::Local], a_command_says_so, a_job_says_so, a_script_says_so);
}

/// The local driver, with streams that fail at their first `!`.
const DRIVER: Driver = Driver::new("breaking", &[], |settings| {
    Ok(Arc::new(Breaking((errand_local::DRIVER.build)(settings)?)))
});

struct Breaking<T>(T);

#[async_trait]
impl Provider for Breaking<Arc<dyn Provider>> {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Breaking(self.0.open(request).await?)))
    }

    async fn endpoint(&self) -> Result<String> {
        self.0.endpoint().await
    }
}

#[async_trait]
impl Backend for Breaking<Arc<dyn Backend>> {
    fn facts(&self) -> &Facts {
        self.0.facts()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn exec(&self, request: ExecRequest) -> Result<Process> {
        let mut process = self.0.exec(request).await?;
        (process.stdout, process.stderr) = (breaking(process.stdout), breaking(process.stderr));
        Ok(process)
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

fn breaking(reader: Reader) -> Reader {
    let split = |chunk: io::Result<Bytes>| {
        let chunk = chunk.expect("a local stream does not fail");
        futures::stream::iter(match chunk.iter().position(|byte| *byte == b'!') {
            Some(index) => vec![Ok(chunk.slice(..index)), Err(io::Error::other("a bad cable"))],
            None => vec![Ok(chunk)],
        })
    };
    Box::pin(StreamReader::new(ReaderStream::new(reader).flat_map(split)))
}

async fn place(target: Target, extra: Extra<'_>) -> Place {
    let extra = [&[("terminal.backend", json!("breaking"))], extra].concat();
    Place::built(target.config().await, &extra, |builder| builder.driver(DRIVER)).await
}

/// It writes more than a pipe holds after the failure, and must not block on that.
const COMMAND: &str = "printf 'start!'; seq 300000";

async fn a_command_says_so(target: Target) {
    let result = place(target, &[]).await.ok("terminal", json!({"command": COMMAND})).await;
    assert_eq!((&result["output"], &result["exit_code"]), (&json!("start"), &json!(0)));
    assert_eq!(result["output_incomplete"], true);
    assert_has(
        &result["notice"],
        "end of the output is missing, since its stream failed: a bad cable",
    );
}

async fn a_job_says_so(target: Target) {
    let place = place(target, &[]).await;
    let mut events = place.events();
    let job = json!({"command": COMMAND, "background": true, "notify_on_complete": true});
    let job = place.ok("terminal", job).await;
    let event = events.next().await;
    assert!(format!("{event:?}").contains("a bad cable"), "{event:?}");
    for action in ["wait", "poll", "log", "kill"] {
        let result =
            place.ok("process", json!({"action": action, "session_id": job["session_id"]})).await;
        assert_has(&result["notice"], "end of the job's output is missing");
    }
}

async fn a_script_says_so(target: Target) {
    for persistent in [false, true] {
        let place = place(target, &[("code_execution.persistent", json!(persistent))]).await;
        for (stream, name) in [("stdout", "the output"), ("stderr", "stderr")] {
            let code = format!("import sys; sys.{stream}.write('start!' + 'x' * 2000000)");
            let result = place.call("execute_code", json!({"code": code})).await;
            assert_has(&result["notice"], &format!("end of {name} is missing"));
        }
    }
}
