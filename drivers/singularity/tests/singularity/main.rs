//! The Singularity driver, against a real Apptainer.

mod hosts;
mod images;
mod lifecycle;
mod settings;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use errand_core::{
    Backend, Error, ExecRequest, OpenRequest, Provider, Settings, Stderr, quote, random_hex,
};
use errand_fixtures::{Config, Suite, Target, apptainer, scratch_dir, settings_from};
use errand_singularity::DRIVER;
use serde_json::Value;
use tokio::io::AsyncReadExt;

/// With this argument and a config, the binary opens a sandbox, runs a command, and waits.
const AS_HOST: &str = "--as-host";

/// Adds tests that need Apptainer.
macro_rules! tests {
    ($suite:ident: $($test:ident),+ $(,)?) => {
        $($suite.test_if(errand_fixtures::Target::Singularity.missing(), stringify!($test), $test);)+
    };
}
use tests;

fn main() -> ExitCode {
    if let [_, flag, config, script] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == AS_HOST
    {
        let host = async {
            let config = serde_json::from_str(config).expect("a config");
            let backend = Site { config, dir: PathBuf::new() }.open().await;
            println!("{}", sh(&*backend, script).await);
            let _ = tokio::io::stdin().read_u8().await;
            backend.close().await.expect("it closes");
        };
        tokio::runtime::Runtime::new().expect("a runtime").block_on(host);
        return ExitCode::SUCCESS;
    }
    let mut suite = Suite::new();
    suite.transport_conformance(&[Target::Singularity, Target::SingularityBare], DRIVER);
    hosts::add(&mut suite);
    images::add(&mut suite);
    lifecycle::add(&mut suite);
    settings::add(&mut suite);
    suite.run()
}

/// A configuration whose data no other test shares.
#[derive(Clone)]
struct Site {
    config: Config,
    dir: PathBuf,
}

impl Site {
    async fn new() -> Self {
        let dir = scratch_dir(&format!("site-{}", random_hex(6)));
        let site = Self { config: Target::Singularity.config().await, dir: dir.clone() };
        site.with("scratch_dir", dir.to_string_lossy())
    }

    /// The same, with a `terminal` setting or a `$VARIABLE` changed. Null restores the default.
    fn with(&self, name: &str, value: impl Into<Value>) -> Self {
        let mut site = self.clone();
        let name = if name.starts_with('$') { name.into() } else { format!("terminal.{name}") };
        site.config.push((name, value.into()));
        site
    }

    /// The same, with Apptainer behind a script that first runs `prelude` on its arguments.
    fn behind(&self, prelude: &str) -> Self {
        let real = quote(&apptainer().expect("Apptainer").to_string_lossy());
        let (script, draft) = (self.dir.join("wrapper"), self.dir.join("wrapper.txt"));
        std::fs::write(
            &draft,
            format!("#!/bin/sh\n{prelude}\nPATH=$PATH:$(dirname {real})\nexec {real} \"$@\"\n"),
        )
        .expect("room");
        // A file that this process wrote may still be open in another test's fork, and so busy.
        let copied = std::process::Command::new("cp").args([&draft, &script]).status();
        assert!(copied.expect("cp runs").success());
        std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).expect("our file");
        self.with("singularity_binary", script.to_string_lossy())
    }

    fn settings(&self) -> Settings {
        settings_from(self.config.clone())
    }

    fn provider(&self) -> Arc<dyn Provider> {
        (DRIVER.build)(&self.settings()).expect("the settings are valid")
    }

    async fn try_open(&self) -> Result<Arc<dyn Backend>, Error> {
        let settings = self.settings();
        (DRIVER.build)(&settings)?.open(&OpenRequest::new(&settings)?).await
    }

    async fn open(&self) -> Arc<dyn Backend> {
        self.try_open().await.expect("it opens")
    }

    async fn refusal(&self) -> Error {
        self.try_open().await.err().expect("it is refused")
    }

    /// The state of each sandbox.
    async fn states(&self) -> Vec<String> {
        let sandboxes = self.provider().list().await.expect("a list");
        sandboxes.into_iter().map(|sandbox| sandbox.state).collect()
    }

    /// Whether nothing is left of any sandbox.
    fn is_empty(&self) -> bool {
        std::fs::read_dir(self.dir.join("sandboxes")).into_iter().flatten().next().is_none()
    }
}

/// What a script prints, without the last newline.
async fn sh(backend: &dyn Backend, script: &str) -> String {
    let mut request = ExecRequest::new(["sh", "-c", script]);
    request.stderr = Stderr::Merged;
    let mut process = backend.exec(request).await.expect("sh starts");
    let mut output = String::new();
    process.stdout.read_to_string(&mut output).await.expect("its output");
    process.control.wait().await;
    output.trim_end().to_owned()
}

#[track_caller]
fn assert_says(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}
