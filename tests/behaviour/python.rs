//! The Python package: runs the files of `tests/python/` with pytest, on the targets.

use std::time::Duration;

use errand_fixtures::{Config, Sshd, SshdOptions, Suite, Target, cache_dir, scratch_dir};
use serde_json::json;

use crate::harness::{Place, capable, errand, spine};
use crate::images;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Each framework's file, and how its run must end on Docker and on SSH, where no test can add an account.
const FRAMEWORKS: &[(&str, &str, &str)] = &[
    ("inspect_suite", "50 passed", "47 passed, 3 deselected"),
    ("deepagents_suite", "86 passed", "86 passed"),
    ("pydantic_suite", "47 passed, 1 skipped", "47 passed, 1 skipped"),
];

/// The tests of `test_guides.py`, and what each needs.
const GUIDES: [(&str, Target); 10] = [
    ("readme", Target::Confined),
    ("sessions", Target::Local),
    ("coding_agent", Target::Confined),
    ("python_agent", Target::Docker),
    ("evaluations_on_docker", Target::Docker),
    ("evaluations_on_kubernetes", Target::Kubernetes),
    ("remote_host_over_ssh", Target::Ssh),
    ("remote_host_in_apptainer", Target::Singularity),
    ("inside_hermes", Target::Local),
    ("code_interpreter", Target::Docker),
];

/// The service's files, each with a target and the tests to run there.
const SERVICE: [(&str, Target, &str); 6] = [
    ("e2b", Target::ConfinedImage, ""),
    ("e2b", Target::Docker, ""),
    ("service", Target::ConfinedImage, ""),
    ("service", Target::Docker, "restarted or without_the_key"),
    ("service", Target::Kubernetes, "short_flow"),
    ("service_load", Target::ConfinedImage, ""),
];

pub fn add(suite: &mut Suite) {
    let lacks = |name: &str| {
        let is_there = [name, "package-metadata"]
            .iter()
            .all(|it| cache_dir().join(format!("{it}.recipe")).exists());
        (!is_there).then(|| format!("the venv {name}: run scripts/test --all"))
    };
    let own: [(&str, &[Target]); 9] = [
        ("checkpoints", &[Target::Docker]),
        ("session", spine()),
        ("tools", &[capable(), &[Target::DockerBare]].concat()),
        ("spawn", &[Target::Local, Target::ConfinedImage, Target::SshBare]),
        ("named", &[Target::Local, Target::Docker]),
        ("schemas", &[Target::Local]),
        ("targets", &[Target::Local]),
        ("values", &[Target::Local, Target::Docker]),
        ("process", &[Target::Local, Target::Docker]),
    ];
    suite.test_if(lacks("pytest"), "python::the_released_api_stays", the_released_api_stays);
    suite.allowing(Duration::from_secs(600), |suite| {
        for (file, targets) in own {
            for &target in targets {
                let name = format!("python::{file}::{}", target.name());
                suite.test_if(target.missing().or(lacks("pytest")), &name, move || async move {
                    // A fork pauses its whole sandbox, which other tests must then not share.
                    let own = [("terminal.sandbox", errand_fixtures::sandbox_name(file).into())];
                    let place =
                        Place::with(target, if file == "checkpoints" { &own } else { &[] }).await;
                    pytest("pytest", file, &place.entries, &[]).await;
                });
            }
        }
        for file in ["pdfs", "office_files", "notebooks"] {
            suite.test_if(lacks("documents"), &format!("python::{file}"), move || async move {
                pytest("documents", file, &Target::Local.config().await, &[]).await;
            });
        }
        suite.test_if(lacks("documents").or(lacks("manuals")), "python::manuals", || async {
            pytest("documents", "manuals", &Target::Local.config().await, &[]).await;
        });
        for (guide, target) in GUIDES {
            let missing =
                target.missing().or(lacks("hermes")).or(lacks("mcp-client")).or(lacks("template"));
            suite.test_if(missing, &format!("python::guides::{guide}"), move || async move {
                let mut config = target.config().await;
                let sandbox = errand_fixtures::sandbox_name("guide");
                config.push(("terminal.sandbox".into(), sandbox.into()));
                let only = ["-k", &format!("test_{guide}")];
                assert!(pytest("pytest", "guides", &config, &only).await.starts_with("1 passed"));
            });
        }
        let no_image = || images::missing(Target::Docker, "dev");
        for &(file, on_docker, on_ssh) in FRAMEWORKS {
            suite.test_if(
                no_image().or(lacks("frameworks")),
                &format!("python::{file}::docker"),
                move || async move {
                    let mut config = images::config(Target::Docker, "dev").await;
                    config.push(("terminal.container_mode".into(), json!("image")));
                    assert_eq!(pytest("frameworks", file, &config, &[]).await, on_docker);
                },
            );
            if !errand_fixtures::is_whole_matrix() {
                continue;
            }
            suite.test_if(
                Target::Ssh.missing().or(lacks("frameworks")),
                &format!("python::{file}::ssh"),
                move || async move {
                    let server = Sshd::start(SshdOptions::default()).await;
                    server.run("ln -s /usr/bin/python3 /usr/local/bin/python").await;
                    let flags = ["-k", "not _as_user"];
                    assert_eq!(pytest("frameworks", file, &server.config(), &flags).await, on_ssh);
                },
            );
        }
        suite.test_if(no_image().or(lacks("frameworks")), "python::agents", || async {
            pytest("frameworks", "agents", &images::config(Target::Docker, "dev").await, &[]).await;
        });
        for (venv, file) in
            [("tasks", "harbor"), ("tasks", "openai_agents"), ("frameworks", "inspect_tasks")]
        {
            let missing = Target::Docker.missing().or(lacks(venv)).or(lacks("compose"));
            suite.test_if(missing, &format!("python::{file}"), move || async move {
                let mut config = Target::Docker.config().await;
                config.retain(|it| it.0 != "terminal.container_cpu");
                config
                    .push(("terminal.sandbox".into(), errand_fixtures::sandbox_name(file).into()));
                config.push(("$DOCKER_CONFIG".into(), json!(cache_dir().join("compose/config"))));
                pytest(venv, file, &config, &[]).await;
            });
        }
        for (file, target, only) in SERVICE {
            let missing = target.missing().or(lacks("template"));
            let name = format!("python::{file}::{}", target.name());
            suite.test_if(missing, &name, move || async move {
                let mut config = target.config().await;
                config.retain(|it| it.0 != "terminal.container_cpu");
                let images = ["terminal.docker_image", "terminal.confined_image"];
                let template = |it: &&mut (String, _)| images.contains(&&*it.0);
                config
                    .iter_mut()
                    .filter(template)
                    .for_each(|it| it.1 = json!("errand-test:template"));
                pytest("e2b", file, &config, &["-k", only]).await;
            });
        }
        let missing = Target::Confined.missing().or(lacks("frameworks"));
        suite.test_if(missing, "python::adapters_on_confined", || async {
            let mut config = Target::Confined.config().await;
            config.push(("$HOME".into(), scratch_dir("adapters-home").to_string_lossy().into()));
            pytest("frameworks", "confined", &config, &[]).await;
        });
        suite.test_if(Target::Docker.missing().or(lacks("hermes")), "python::hermes", || async {
            let mut config = Target::Docker.config().await;
            config
                .push(("terminal.sandbox".into(), errand_fixtures::sandbox_name("hermes").into()));
            pytest("pytest", "hermes", &config, &[]).await;
        });
    });
}

async fn the_released_api_stays() {
    let mut python = tokio::process::Command::new(cache_dir().join("pytest/bin/python"));
    python
        .args(["-B", &format!("{ROOT}/tests/python/released.py")])
        .env("PYTHONPATH", format!("{ROOT}/python"));
    let output = python.output().await.expect("it runs");
    assert!(output.status.success(), "{output:?}");
    errand_fixtures::assert_released(
        "python",
        String::from_utf8_lossy(&output.stdout).lines().map(String::from),
    );
}

/// Gives the counts of its last line. The config is the one that a session finds by itself.
async fn pytest(venv: &str, file: &str, config: &Config, flags: &[&str]) -> String {
    let errand = errand(config);
    let scratch = scratch_dir(&format!("pytest-{}", errand::backend::random_hex(8)));
    let metadata = cache_dir().join("package-metadata");
    let output = tokio::process::Command::new(cache_dir().join(venv).join("bin/python"))
        .args([
            "-B",
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "--show-capture=no",
            "-p",
            "no:cacheprovider",
            "--basetemp=temp",
        ])
        .arg(format!("{ROOT}/tests/python/test_{file}.py"))
        .args(flags)
        .current_dir(&scratch)
        .envs(errand.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("ERRAND_BINARY", errand.as_std().get_program())
        .env("ERRAND_TEST_CACHE", cache_dir())
        .env("PYTHONPATH", format!("{ROOT}/python:{}", metadata.display()))
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        .kill_on_drop(true)
        .output()
        .await
        .expect("pytest runs");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stderr));
    let counts = said.lines().last().and_then(|line| line.split(" in ").next()).expect("a summary");
    counts.split(", ").filter(|count| !count.contains("warning")).collect::<Vec<_>>().join(", ")
}
