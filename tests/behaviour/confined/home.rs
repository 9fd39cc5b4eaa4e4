//! A user's home, with a project, another project, a key, and a config that says `confined`.

use errand::backend::random_hex;
use errand_fixtures::scratch_dir;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{binary, text};

const SETUP: &str = r#"cd; mkdir -p .ssh .config/errand other; echo 'private words' | tee .ssh/id >other/file
    echo 'terminal: {backend: confined} # private words' >.config/errand/config.yaml
    git config --global user.name 'A "Test" User'; git config --global user.email test@example.com
    git config --global http.extraHeader 'private words'; cd project"#;

pub struct Home {
    pub path: String,
    flags: Vec<String>,
}

impl Home {
    /// `setup` runs in the project.
    pub async fn new(setup: &str) -> Self {
        let project = scratch_dir(&format!("{}/project", random_hex(6)));
        let home = Self {
            path: project.parent().expect("a parent").display().to_string(),
            flags: Vec::new(),
        };
        home.outside(&format!("{SETUP}\n{setup}")).await;
        home
    }

    pub fn set(&mut self, name: &str, value: Value) {
        let value = value.as_str().map_or(value.to_string(), String::from);
        self.flags.push(format!("--set={name}={value}"));
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("HOME", &self.path)
            .env("PATH", "/usr/local/bin:/usr/bin:/bin")
            .env("ERRAND", binary());
        command
            .current_dir(format!("{}/project", self.path))
            .stdin(std::process::Stdio::null())
            .kill_on_drop(true);
        command
    }

    /// Runs a script as the user, which must succeed, and gives its output.
    pub async fn outside(&self, script: &str) -> String {
        let output = self.command("sh").args(["-ec", script]).output().await.expect("sh runs");
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8_lossy(&output.stdout).trim_end().into()
    }

    /// Calls a tool in a new session.
    pub async fn call(&self, tool: &str, arguments: Value) -> Value {
        let mut errand = self.command(&binary());
        let output = errand
            .args(&self.flags)
            .args(["call", tool, &arguments.to_string()])
            .output()
            .await
            .expect("it runs");
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    pub async fn sh(&self, command: &str) -> Value {
        self.call("terminal", json!({"command": command})).await
    }

    pub async fn ok(&self, command: &str) -> String {
        let result = self.sh(command).await;
        assert_eq!(result["exit_code"], 0, "{command}: {result}");
        text(&result["output"]).into()
    }
}
