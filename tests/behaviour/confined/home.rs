//! A user's home, with a project, another project, a key, and a config that says `confined`.

use errand::Session;
use errand::backend::random_hex;
use errand_fixtures::{Config, Target, scratch_dir};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{binary, config_of, text};

pub const REPOSITORY: &str = "git init -q; echo a >a; git add a; git commit -qm First";

const SETUP: &str = r#"cd; mkdir -p .ssh .config/errand other; echo 'private words' | tee .ssh/id >other/file
    echo 'terminal: {backend: confined} # private words' >.config/errand/config.yaml
    git config --global user.name 'A "Test" User'; git config --global user.email test@example.com
    git config --global http.extraHeader 'private words'; cd project"#;

pub struct Home {
    pub path: String,
    settings: Config,
}

impl Home {
    /// `setup` runs in the project.
    pub async fn new(setup: &str) -> Self {
        let project = scratch_dir(&format!("{}/project", random_hex(6)));
        let home = Self {
            path: project.parent().expect("a parent").display().to_string(),
            settings: Vec::new(),
        };
        home.outside(&format!("{SETUP}\n{setup}")).await;
        home
    }

    /// With the project shared with a sandbox of this target, and errand's state in `state`.
    pub async fn on(target: Target, setup: &str) -> Self {
        let mut home = Self::new(setup).await;
        if target != Target::Confined {
            home.settings = target.config().await;
            home.set("terminal.container_persistent", json!(false));
            home.set("terminal.cwd", json!("/project"));
            home.allow(&[]);
        }
        home.set("terminal.sandbox_dir", json!(format!("{}/state", home.path)));
        home
    }

    /// Lets the sandbox write these paths of the project, in the way of its backend.
    pub fn allow(&mut self, paths: &[&str]) {
        let backend = self.settings.iter().find(|it| it.0 == "terminal.backend");
        let mount = |path: &&str| {
            format!("{}/project/{path}:/project/{path}", self.path)
                .replace("/:/project/", ":/project")
        };
        let mounts = json!(Vec::from_iter([""].iter().chain(paths).map(mount)));
        match backend.map(|it| text(&it.1)) {
            Some("docker") => self.set("terminal.docker_volumes", mounts),
            Some(_) => self.set("terminal.singularity_binds", mounts),
            None => self.set("terminal.confined_writable", json!(paths)),
        }
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.settings.retain(|it| it.0 != name);
        self.settings.push((name.into(), value));
    }

    /// A session in this process, with the same settings.
    pub fn session(&self) -> Session {
        let usual = [
            ("terminal.backend", "confined".into()),
            ("terminal.cwd", format!("{}/project", self.path)),
            ("terminal.sandbox_dir", format!("{}/.local/state/errand", self.path)),
            ("$HOME", self.path.clone()),
            ("$CARGO_HOME", format!("{}/.cargo", self.path)),
        ];
        let usual = usual.into_iter().filter(|it| self.settings.iter().all(|own| own.0 != it.0));
        let all =
            usual.map(|(name, value)| (name.into(), value.into())).chain(self.settings.clone());
        Session::new(config_of(&all.collect())).expect("a session")
    }

    pub fn errand(&self) -> Command {
        let mut errand = self.command(&binary());
        for (name, value) in &self.settings {
            let value = value.as_str().map_or(value.to_string(), String::from);
            match name.strip_prefix('$') {
                Some(variable) => errand.env(variable, value),
                None => errand.arg(format!("--set={name}={value}")),
            };
        }
        errand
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
        let output = self
            .errand()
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
