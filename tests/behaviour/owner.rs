//! `errand doctor` and `errand sandbox`, through the real binary.

use std::path::Path;

use errand::Session;
use errand_fixtures::{Config, Suite, Target, eventually, sandbox_name, scratch_dir};
use serde_json::{Value, json};

use crate::harness::{Extra, config_of, errand};

pub fn add(suite: &mut Suite) {
    let containers = [Target::Docker, Target::Singularity, Target::Kubernetes];
    let drivers = [&containers[..], &[Target::Local, Target::Ssh]].concat();
    suite.on(&drivers, "owner::doctor_tries_a_command_a_transfer_and_a_script", healthy);
    suite.on(&[Target::Docker], "owner::doctor_does_not_call_a_forwarded_name_withheld", forwarded);
    suite.test("owner::doctor_says_why_web_search_is_absent", no_search);
    suite.test("owner::the_configs_on_the_drivers_pages_load_without_a_warning", documented);
    suite.on(&[Target::Busybox], "owner::doctor_names_what_the_target_lacks", lacking);
    suite.test("owner::doctor_explains_the_config_and_the_tools", explains);
    suite.test("owner::doctor_fails_on_a_bad_config_or_a_dead_endpoint", failing);
    suite.test("owner::a_backend_without_sandboxes_lists_none", no_sandboxes);
    suite.on(&containers, "owner::rm_needs_flags_for_what_is_in_use_and_for_data", removal);
    suite.on(&containers, "owner::prune_spares_what_is_in_use_and_its_data", pruning);
}

async fn configured(target: Target, extra: Extra<'_>) -> Config {
    let mut entries = target.config().await;
    entries.extend(extra.iter().map(|(name, value)| (name.to_string(), value.clone())));
    entries
}

/// Runs errand, which must exit with `code`. Gives stdout and then stderr.
pub async fn run(entries: &Config, arguments: &[&str], code: i32) -> String {
    let output = errand(entries).args(arguments).output().await.expect("errand runs");
    assert_eq!(output.status.code(), Some(code), "{arguments:?}: {output:?}");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

/// Each row is the first two words of a line, and some of the rest of it.
#[track_caller]
pub fn assert_says(report: &str, rows: &[(&str, &str)]) {
    for (start, words) in rows {
        let starts = |line: &str| line.split_whitespace().take(2).eq(start.split(' '));
        let is_there = report.lines().any(|line| starts(line) && line.contains(words));
        assert!(is_there, "no line {start:?} with {words:?} in:\n{report}");
    }
}

async fn healthy(target: Target) {
    let extra = [
        ("$DEMO_API_KEY", json!("swordfish")),
        ("$ADMITTED_TOKEN", json!("1")),
        ("terminal.env_passthrough", json!(["ADMITTED_TOKEN"])),
    ];
    let report = run(&configured(target, &extra).await, &["doctor"], 0).await;
    let rows = [
        ("ok config", "config.yaml"),
        ("ok endpoint", ""),
        ("ok command", "ran in /"),
        ("ok transfer", "intact"),
        ("ok script", "called a tool"),
        ("ok tools", "terminal"),
        ("note withheld", "DEMO_API_KEY"),
    ];
    assert_says(&report, &rows);
    assert!(!report.contains("swordfish") && !report.contains("ADMITTED_TOKEN"), "{report}");
}

async fn forwarded(target: Target) {
    let extra = [
        ("$KEPT_TOKEN", json!("1")),
        ("$SENT_TOKEN", json!("1")),
        ("terminal.docker_forward_env", json!(["SENT_TOKEN"])),
    ];
    let entries = configured(target, &extra).await;
    let seen = run(&entries, &["call", "terminal", r#"{"command": "env"}"#], 0).await;
    assert!(seen.contains("SENT_TOKEN=1") && !seen.contains("KEPT_TOKEN"), "{seen}");
    let report = run(&entries, &["doctor"], 0).await;
    assert_says(&report, &[("note withheld", "KEPT_TOKEN")]);
    assert!(!report.contains("SENT_TOKEN"), "{report}");
}

async fn no_search() {
    let mut doctor = errand(&Target::Local.config().await);
    // Whoever runs the tests may have a provider's key.
    for (name, _) in std::env::vars_os() {
        if ["_KEY", "_URL"].iter().any(|end| name.to_string_lossy().ends_with(end)) {
            doctor.env_remove(name);
        }
    }
    let output = doctor.arg("doctor").output().await.expect("errand runs");
    let rows = [
        ("note tools", "web_search is not offered: it has no provider"),
        ("note tools", "SEARXNG_URL"),
        ("ok tools", "web_extract"),
    ];
    assert_says(&String::from_utf8_lossy(&output.stdout), &rows);
}

/// Each driver's own tests run these configs.
async fn documented() {
    let (pages, file) = (Path::new("docs/backends"), scratch_dir("pages").join("config.yaml"));
    for driver in ["local", "docker", "ssh", "singularity", "kubernetes"] {
        let page = std::fs::read_to_string(pages.join(format!("{driver}.md"))).expect("a page");
        assert!(page.contains("```yaml\n"), "{driver} has no config");
        for block in page.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next()) {
            assert!(block.contains(&format!("backend: {driver}\n")), "{block}");
            std::fs::write(&file, block).expect("a config file");
            let session = errand::Config::load(&file).and_then(Session::new).expect(block);
            assert_eq!(session.warnings(), [""; 0], "{block}");
        }
    }
}

async fn lacking(target: Target) {
    let report = run(&target.config().await, &["doctor"], 1).await;
    let rows = [
        ("warn backend", "install bash"),
        ("ok command", ""),
        ("ok transfer", ""),
        ("FAIL script", "Python 3"),
    ];
    assert_says(&report, &rows);
}

async fn explains() {
    let extra = [
        ("terminal.timeuot", json!(5)),
        ("terminal.sudo_password", json!("swordfish")),
        ("toolsets", json!(["file"])),
    ];
    let report = run(&configured(Target::Local, &extra).await, &["doctor"], 0).await;
    let rows = [
        ("warn config", "timeout"),
        ("warn config", "sudo_password has no effect"),
        ("ok command", "ran a program"),
        ("note tools", "execute_code is not offered: "),
    ];
    assert_says(&report, &rows);
    assert!(!report.contains("swordfish"), "{report}");
}

async fn failing() {
    let report = run(&Config::new(), &["--backend", "dokcer", "doctor"], 2).await;
    assert_says(&report, &[("FAIL config", "dokcer")]);

    let socket = format!("unix://{}/none.sock", scratch_dir("doctor").display());
    let extra = [("terminal.backend", json!("docker")), ("$DOCKER_HOST", json!(socket))];
    let report = run(&configured(Target::Local, &extra).await, &["doctor"], 1).await;
    assert!(
        report.lines().any(|line| line.starts_with("FAIL") && line.contains("none.sock")),
        "{report}"
    );
    assert!(!report.contains("ran in"), "{report}");
}

async fn no_sandboxes() {
    let entries = Target::Local.config().await;
    assert_eq!(run(&entries, &["sandbox", "list", "--json"], 0).await, "[]\n");
    assert_eq!(run(&entries, &["sandbox", "prune", "--data"], 0).await, "");
    assert!(run(&entries, &["sandbox", "rm", "a"], 1).await.contains("no sandbox \"a\""));
}

/// A sandbox of one test's own, with a session in it and a file in its persistent home.
struct Owned {
    name: String,
    entries: Config,
    session: Session,
}

impl Owned {
    async fn new(target: Target, tag: &str) -> Self {
        let name = sandbox_name(tag);
        let mut entries = configured(target, &[("terminal.sandbox", json!(name))]).await;
        if target == Target::Kubernetes {
            // A pod counts as in use until it has ended itself.
            entries.push(("terminal.lifetime_seconds".into(), json!(2)));
        }
        let session = Session::new(config_of(&entries)).expect("a session");
        let written =
            session.call("write_file", json!({"path": "~/kept", "content": "kept"})).await;
        assert!(!written.is_error(), "{written}");
        Self { name, entries, session }
    }

    async fn sandbox(&self, arguments: &[&str], code: i32) -> String {
        run(&self.entries, &[&["sandbox"], arguments, &[&self.name]].concat(), code).await
    }

    /// The state, whether it is in use, and whether it has data, of each entry with its name.
    async fn listed(&self) -> Value {
        let all = run(&self.entries, &["sandbox", "list", "--json"], 0).await;
        let all: Vec<Value> = serde_json::from_str(&all).expect("a JSON array");
        let own = all.iter().filter(|entry| entry["name"] == self.name);
        own.map(|entry| json!([entry["state"], entry["in_use"], entry["has_data"]])).collect()
    }
}

async fn removal(target: Target) {
    let owned = Owned::new(target, "rm").await;
    let table = run(&owned.entries, &["sandbox", "list"], 0).await;
    assert!(table.starts_with("NAME") && table.contains(&owned.name), "{table}");
    assert!(owned.sandbox(&["rm"], 1).await.contains("--force"));
    assert!(owned.sandbox(&["rm", "--force", "no-such-name"], 1).await.contains("no-such-name"));
    assert_eq!(owned.listed().await, json!([["running", true, true]]));

    assert!(owned.sandbox(&["rm", "--force"], 0).await.contains("but not its data"));
    assert_eq!(owned.listed().await, json!([["data only", false, true]]));
    assert!(owned.sandbox(&["rm"], 1).await.contains("--data"));
    assert!(run(&owned.entries, &["exec", "--", "cat", "kept"], 0).await.starts_with("kept"));

    owned.sandbox(&["rm", "--force", "--data"], 0).await;
    assert_eq!(owned.listed().await, json!([]));
}

/// Every prune is given a name: the engine also holds the sandboxes of whoever runs the tests.
async fn pruning(target: Target) {
    let owned = Owned::new(target, "prune").await;
    assert_eq!(owned.sandbox(&["prune", "--data"], 0).await, "");
    owned.session.close().await.expect("the session closes");
    eventually("the sandbox to be idle", async || owned.listed().await[0][1] == false).await;

    let plan = owned.sandbox(&["prune", "--dry-run", "--data"], 0).await;
    assert!(plan.starts_with("would remove ") && plan.ends_with(" and its data\n"), "{plan}");
    assert_ne!(owned.listed().await[0][0], "data only");
    owned.sandbox(&["prune"], 0).await;
    assert_eq!(owned.sandbox(&["prune"], 0).await, "");
    assert_eq!(owned.listed().await, json!([["data only", false, true]]));
    owned.sandbox(&["prune", "--data"], 0).await;
    assert_eq!(owned.listed().await, json!([]));
}
