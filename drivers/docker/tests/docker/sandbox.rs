//! A sandbox of one test's own, and ways to look at it from inside and from outside.

use std::process::{ExitCode, Stdio};
use std::sync::Arc;

use errand_core::{Backend, ExecRequest, Exit, OpenRequest, Provider, Result, Stderr};
use errand_docker::DRIVER;
use errand_fixtures::{Config, DEBIAN_IMAGE, Target, sandbox_name, scratch_dir, settings_from};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

/// The variable that makes this binary another errand process, with its value as the config.
pub const CHILD: &str = "ERRAND_TEST_CHILD";

pub fn no_engine() -> Option<String> {
    Target::Docker.missing().map(|why| format!("docker: {why}"))
}

/// Settings that are the defaults, but for the image and the name.
#[derive(Clone)]
pub struct Sandbox {
    pub name: String,
    config: Config,
}

impl Sandbox {
    pub fn new(tag: &str) -> Self {
        let name = sandbox_name(tag);
        Self { name: name.clone(), config: Vec::new() }
            .with("sandbox", name)
            .with("sandbox_dir", scratch_dir("state").to_string_lossy())
            .with("docker_image", DEBIAN_IMAGE)
    }

    /// Sets `terminal.KEY`, or the variable `$KEY`.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Self {
        let key = if key.starts_with('$') { key.into() } else { format!("terminal.{key}") };
        let mut changed = self.clone();
        changed.config.push((key, value.into()));
        changed
    }

    pub fn build(&self) -> Result<Arc<dyn Provider>> {
        (DRIVER.build)(&settings_from(self.config.clone()))
    }

    pub fn provider(&self) -> Arc<dyn Provider> {
        self.build().expect("valid settings")
    }

    pub fn request(&self) -> OpenRequest {
        OpenRequest::new(&settings_from(self.config.clone())).expect("valid settings")
    }

    pub async fn open(&self) -> Arc<dyn Backend> {
        self.provider().open(&self.request()).await.expect("the sandbox opens")
    }

    /// The message with which opening fails.
    pub async fn refusal(&self) -> String {
        self.provider().open(&self.request()).await.err().expect("a refusal").to_string()
    }

    /// Opens it in another process, which holds it until killed. Gives the container's name too.
    pub async fn open_elsewhere(&self) -> (Child, String) {
        let variables = self.config.iter();
        let variables =
            variables.filter_map(|(name, value)| Some((name.strip_prefix('$')?, value.as_str()?)));
        let mut child = Command::new(std::env::current_exe().expect("this binary"))
            .envs(variables)
            .env(CHILD, serde_json::json!(self.config).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("a child");
        let mut lines = BufReader::new(child.stdout.take().expect("piped")).lines();
        let id = lines.next_line().await.expect("a pipe").expect("the child opens the sandbox");
        (child, id)
    }

    /// Its containers, as the `docker` CLI sees them: `NAME STATE`.
    pub async fn containers(&self) -> Vec<String> {
        self.listed(&["ps", "--all", "--format", "{{.Names}} {{.State}}"]).await
    }

    pub async fn volumes(&self) -> Vec<String> {
        self.listed(&["volume", "ls", "--quiet"]).await
    }

    pub async fn assert_nothing_is_left(&self) {
        assert_eq!([self.containers().await, self.volumes().await].concat(), [""; 0]);
    }

    async fn listed(&self, command: &[&str]) -> Vec<String> {
        let filter = format!("--filter=label=errand.sandbox={}", self.name);
        docker(&[command, &[&filter]].concat()).await.lines().map(String::from).collect()
    }
}

pub fn be_the_child(config: &str) -> ExitCode {
    let config = serde_json::from_str(config).expect("a config");
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    let backend = runtime.block_on(Sandbox { name: String::new(), config }.open());
    let _running = runtime.block_on(backend.exec(ExecRequest::new(["sleep", "600"])));
    println!("{}", backend.facts().id);
    let _ = std::io::stdin().read_line(&mut String::new());
    ExitCode::SUCCESS
}

/// Runs a script that must succeed, and gives its trimmed output.
pub async fn sh(backend: &Arc<dyn Backend>, script: &str) -> String {
    let (exit, output) = attempt(backend, script).await;
    assert_eq!(exit, Exit::Code(0), "{script}: {output}");
    output
}

/// Runs a script that must fail, and gives its trimmed output.
pub async fn fails(backend: &Arc<dyn Backend>, script: &str) -> String {
    let (exit, output) = attempt(backend, script).await;
    assert!(matches!(exit, Exit::Code(1..)), "{script}: {exit:?}: {output}");
    output
}

async fn attempt(backend: &Arc<dyn Backend>, script: &str) -> (Exit, String) {
    let mut request = ExecRequest::new(["sh", "-ec", script]);
    request.stderr = Stderr::Merged;
    let mut process = backend.exec(request).await.expect("sh starts");
    let mut output = String::new();
    process.stdout.read_to_string(&mut output).await.expect("text");
    (process.control.wait().await.exit, output.trim().to_owned())
}

/// Runs a command on the host that must succeed, and gives its trimmed output.
pub async fn host(command: &mut Command) -> String {
    let output = command.output().await.expect("the program is installed");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

pub async fn docker(arguments: &[&str]) -> String {
    host(Command::new("docker").args(arguments)).await
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
