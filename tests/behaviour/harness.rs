//! Sessions and the real binary, each started in an empty directory of a target.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Stdio;

use errand::backend::{ExecRequest, Exit, Stderr, Stdin, random_hex};
use errand::{Config, Session, SessionBuilder, ToolResult};
use errand_fixtures::{Target, eventually, is_whole_matrix, scratch_dir};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// A target of each driver, with every capability. It is for what a driver or its transport can get
/// wrong.
pub const EVERY_DRIVER: &[Target] = &[
    Target::Local,
    Target::Confined,
    Target::Docker,
    Target::Ssh,
    Target::Singularity,
    Target::Kubernetes,
    Target::ConfinedImage,
];

/// The targets with bash and Python but no resident layer.
pub const EVERY_BARE: &[Target] = &[Target::SshBare, Target::DockerBare];

/// This machine and another, for what depends on whose files a call sees. The whole matrix has one
/// target of each kind.
pub fn spine() -> &'static [Target] {
    const KINDS: &[Target] = &[Target::Local, Target::Docker, Target::Confined, Target::Ssh];
    if is_whole_matrix() { KINDS } else { &KINDS[..2] }
}

/// Each implementation that has every capability: errand's own process, and the guest. The whole
/// matrix adds the other drivers.
pub fn capable() -> &'static [Target] {
    if is_whole_matrix() { EVERY_DRIVER } else { &EVERY_DRIVER[..2] }
}

/// The sh layer, on a target with bash and Python. It starts a program for each call, which costs
/// least over SSH. The whole matrix adds a second transport.
pub fn bare() -> &'static [Target] {
    if is_whole_matrix() { EVERY_BARE } else { &EVERY_BARE[..1] }
}

/// Settings by dotted name; a name that starts with `$` is a variable.
pub type Extra<'a> = &'a [(&'a str, Value)];

/// A session whose working directory is new and empty.
pub struct Place {
    pub session: Session,
    /// That directory, on the target.
    pub dir: String,
    /// What configured the session.
    pub entries: errand_fixtures::Config,
}

impl Deref for Place {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl Place {
    pub async fn new(target: Target) -> Self {
        Self::with(target, &[]).await
    }

    pub async fn with(target: Target, extra: Extra<'_>) -> Self {
        Self::built(target.config().await, extra, |builder| builder).await
    }

    pub async fn built(
        mut entries: errand_fixtures::Config,
        extra: Extra<'_>,
        adjust: impl FnOnce(SessionBuilder) -> SessionBuilder,
    ) -> Self {
        let dir = if is_on_the_host(&entries) {
            scratch_dir(&format!("place/{}", random_hex(8))).to_string_lossy().into_owned()
        } else {
            format!("/tmp/place-{}", random_hex(12))
        };
        entries.push(("terminal.cwd".into(), json!(dir)));
        // The rc files of whoever runs the tests are no part of them.
        entries.push(("terminal.auto_source_bashrc".into(), json!(false)));
        entries.extend(extra.iter().map(|(name, value)| (name.to_string(), value.clone())));
        let session = adjust(Session::builder(config_of(&entries))).build().expect("a session");
        let place = Self { session, dir, entries };
        place.raw("true", b"").await;
        place
    }

    /// Calls a tool that must not fail.
    pub async fn ok(&self, tool: &str, arguments: Value) -> ToolResult {
        let result = self.call(tool, arguments).await;
        assert!(!result.is_error(), "{tool} failed: {result}");
        result
    }

    /// The output of a `terminal` command that must exit with 0.
    pub async fn sh(&self, command: &str) -> String {
        let result = self.ok("terminal", json!({"command": command})).await;
        assert_eq!(result["exit_code"], 0, "{command}: {result}");
        text(&result["output"]).to_owned()
    }

    /// The output of a script that must succeed.
    pub async fn py(&self, code: &str) -> String {
        let result = self.ok("execute_code", json!({"code": code})).await;
        assert_eq!(result["status"], "success", "{result}");
        text(&result["output"]).to_owned()
    }

    /// Runs `script` in the directory with plain `sh`, past the tools, to set up or to inspect.
    /// It must exit with 0. Returns its output.
    pub async fn raw(&self, script: &str, input: &[u8]) -> Vec<u8> {
        let script = format!("mkdir -p \"$1\" && cd \"$1\" || exit\n{script}");
        let mut request = ExecRequest::new(["sh", "-c", &script, "sh", &self.dir]);
        request.stdin = if input.is_empty() { Stdin::Null } else { Stdin::Piped };
        request.stderr = Stderr::Merged;
        let backend = self.backend().await.expect("the backend opens");
        let mut process = backend.exec(request).await.expect("sh starts");
        let stdin = process.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                stdin.write_all(input).await.expect("sh reads its input");
                stdin.shutdown().await.expect("its input closes");
            }
        };
        let mut output = Vec::new();
        tokio::join!(feed, process.stdout.read_to_end(&mut output)).1.expect("its output");
        let exit = process.control.wait().await.exit;
        assert_eq!(exit, Exit::Code(0), "{script}: {}", String::from_utf8_lossy(&output));
        output
    }

    /// Whether the shell condition holds in the directory.
    pub async fn holds(&self, condition: &str) -> bool {
        self.raw(&format!("if {{ {condition}\n}} >/dev/null 2>&1; then echo y; fi"), b"").await
            == b"y\n"
    }

    /// The real binary, configured as this session is, and so with the same directory.
    pub fn errand(&self) -> tokio::process::Command {
        errand(&self.entries)
    }
}

fn is_on_the_host(entries: &errand_fixtures::Config) -> bool {
    let is = |name: &&str| entries.contains(&("terminal.backend".into(), json!(name)));
    ["local", "confined"].iter().any(is)
        && entries.iter().all(|it| it.0 != "terminal.confined_image")
}

/// The built `errand`, or a copy of it for a user who cannot reach that.
pub fn binary() -> String {
    std::env::var("ERRAND_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_errand").into())
}

pub fn config_of(entries: &errand_fixtures::Config) -> Config {
    entries.iter().fold(Config::default(), |config, (name, value)| match name.strip_prefix('$') {
        Some(variable) => config.set_variable(variable, text(value)),
        None => config.set(name, value.clone()),
    })
}

/// Writes `entries` as a config file in a directory of its own, and returns the file's path.
pub fn config_file(entries: &errand_fixtures::Config) -> PathBuf {
    let mut tree = json!({});
    for (name, value) in entries.iter().filter(|(name, _)| !name.starts_with('$')) {
        *name.split('.').fold(&mut tree, |node, part| &mut node[part]) = value.clone();
    }
    let dir = scratch_dir("config").join(random_hex(8));
    std::fs::create_dir_all(&dir).expect("a directory for the config");
    std::fs::write(dir.join("config.yaml"), format!("{tree:#}")).expect("a config file");
    dir.join("config.yaml")
}

/// The real binary with a config file of `entries`, no stdin, and piped output.
pub fn errand(entries: &errand_fixtures::Config) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(binary());
    command.env("ERRAND_CONFIG", config_file(entries));
    for (name, value) in entries {
        if let Some(variable) = name.strip_prefix('$') {
            command.env(variable, text(value));
        }
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// [`errand`], started by a shell that first runs `preparation`.
pub fn errand_after(
    preparation: &str,
    entries: &errand_fixtures::Config,
) -> tokio::process::Command {
    let (errand, mut command) = (errand(entries), tokio::process::Command::new("sh"));
    let errand = errand.as_std();
    command.args(["-ec", &format!(r#"{preparation}; exec "$0" "$@""#)]).arg(errand.get_program());
    command.envs(errand.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.stdout(Stdio::piped()).kill_on_drop(true);
    command
}

/// The exit code, stdout and stderr.
pub async fn finish(
    mut errand: tokio::process::Command,
    arguments: &[&str],
    input: &str,
) -> (i32, String, String) {
    let mut child = errand.args(arguments).stdin(Stdio::piped()).spawn().expect("errand starts");
    // errand need not read its input before it fails.
    let _ = child.stdin.take().expect("its stdin").write_all(input.as_bytes()).await;
    let output = child.wait_with_output().await.expect("errand ends");
    let text = |bytes| String::from_utf8(bytes).expect("UTF-8");
    (output.status.code().expect("a code"), text(output.stdout), text(output.stderr))
}

/// The number in an environment variable by which a test is made longer, or else `usual`.
pub fn dial(variable: &str, usual: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{variable} is no number"));
    std::env::var(variable).map_or(usual, parse)
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

/// A `sleep` that outlasts any test, and that can be told from all others on a target.
pub struct Sleeper(String);

impl Sleeper {
    pub fn new() -> Self {
        let digits = u64::from_str_radix(&random_hex(7), 16).expect("hexadecimal digits");
        Self(format!("600.{digits:09}"))
    }

    /// Whether one runs, on the target of `observer`.
    pub async fn runs(&self, observer: &Place) -> bool {
        let pattern = self.0.replace('.', "[.]");
        let listing = r"{ cat /proc/[0-9]*/cmdline; [ -d /proc ] || ps -Ao args= | tr ' ' '\n'; } | tr '\0' '\n'";
        let condition = format!("{listing} | grep -qx '{pattern}'");
        if !is_on_the_host(&observer.entries) {
            return observer.holds(&condition).await;
        }
        // A confined session sees no other's processes, and the host sees them all.
        let mut shell = tokio::process::Command::new("sh");
        shell.args(["-c", &condition]).output().await.expect("sh runs").status.success()
    }

    pub async fn started(&self, observer: &Place) {
        eventually("the sleep starts", || self.runs(observer)).await;
    }

    pub async fn gone(&self, observer: &Place) {
        eventually("the sleep ends", || async { !self.runs(observer).await }).await;
    }
}

impl std::fmt::Display for Sleeper {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "sleep {}", self.0)
    }
}

/// Asserts that a result's text holds a piece.
#[track_caller]
pub fn assert_has(value: &Value, piece: &str) {
    assert!(value.as_str().is_some_and(|text| text.contains(piece)), "{piece:?} is not in {value}");
}

/// Adds each test function, under its own name, for each target.
macro_rules! on {
    ($suite:expr, $targets:expr, $($test:ident),+ $(,)?) => {{
        let module = module_path!().trim_start_matches("behaviour::");
        $($suite.on($targets, &format!("{module}::{}", stringify!($test)), $test);)+
    }};
}
pub(crate) use on;
