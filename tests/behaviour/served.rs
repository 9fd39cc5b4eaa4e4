//! `errand mcp` as a child process, for tests that watch or kill errand itself.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

pub struct Served {
    pub child: Child,
    pub input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
    last_id: u64,
}

impl Served {
    /// `errand` is the binary with its global options.
    pub async fn start(errand: Command) -> Self {
        Self::with(errand, &[]).await
    }

    /// With these options of `mcp`.
    pub async fn with(mut errand: Command, options: &[&str]) -> Self {
        let mut child = errand
            .arg("mcp")
            .args(options)
            .stdin(Stdio::piped())
            .stderr(Stdio::inherit())
            .spawn()
            .expect("errand starts");
        let input = child.stdin.take().expect("its stdin");
        let output = BufReader::new(child.stdout.take().expect("its stdout")).lines();
        let mut served = Self { child, input, output, last_id: 0 };
        let client = json!({"name": "test", "version": "0"});
        let hello =
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
        served.request("initialize", hello).await;
        served.next().await;
        served.notify("notifications/initialized", json!({})).await;
        served
    }

    pub async fn notify(&mut self, method: &str, params: Value) {
        self.write(json!({"jsonrpc": "2.0", "method": method, "params": params})).await;
    }

    /// Sends a request without waiting, and returns its id.
    pub async fn request(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.write(
            json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}),
        )
        .await;
        self.last_id
    }

    /// Starts a call without waiting, and returns its id.
    pub async fn begin(&mut self, tool: &str, arguments: Value) -> u64 {
        self.request("tools/call", json!({"name": tool, "arguments": arguments})).await
    }

    /// Makes a call, and returns the tool's object. Other messages are passed over.
    pub async fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let id = self.begin(tool, arguments).await;
        loop {
            let mut message = self.next().await;
            if message["id"] == id {
                return message["result"]["structuredContent"].take();
            }
        }
    }

    /// The next message. Every line must be one.
    pub async fn next(&mut self) -> Value {
        let line = self.output.next_line().await.expect("a line").expect("errand still runs");
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("this is not JSON-RPC: {line}"))
    }

    /// The most memory that errand has had, in MB.
    pub fn peak_mb(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.child.id().expect("it runs")));
        let status = status.expect("its status");
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("a peak");
        line.trim_end_matches("kB").trim().parse::<u64>().expect("a number") / 1024
    }

    /// Closes errand's stdin, and waits for its end.
    pub async fn hang_up(self) -> std::process::ExitStatus {
        let Self { mut child, input, output: _still_open, .. } = self;
        drop(input);
        child.wait().await.expect("errand ends")
    }

    /// Closes errand's stdin, and reads one more message.
    pub async fn last_message(self) -> Value {
        let Self { child: _still_running, input, mut output, .. } = self;
        drop(input);
        serde_json::from_str(&output.next_line().await.expect("a line").expect("one more"))
            .expect("JSON")
    }

    /// Sends one line.
    pub async fn write(&mut self, message: impl std::fmt::Display) {
        self.input.write_all(format!("{message}\n").as_bytes()).await.expect("errand reads");
    }
}
