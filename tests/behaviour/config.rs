//! Config files, variables and their mistakes.

use std::path::PathBuf;
use std::sync::Arc;

use errand::backend::{Driver, Key, KeyKind, Provider, Settings, random_hex};
use errand::{Config, Error, ErrorKind, Session};
use errand_fixtures::{Suite, scratch_dir};
use serde_json::{Value, json};

use crate::harness::errand;

pub fn add(suite: &mut Suite) {
    suite
        .test("config::files_as_people_save_them_read_alike", files_as_people_save_them_read_alike);
    suite.test("config::an_unmarked_encoding_is_not_guessed", an_unmarked_encoding_is_not_guessed);
    suite.test("config::a_mistake_names_its_line_and_cause", a_mistake_names_its_line_and_cause);
    suite.test("config::a_bad_entry_is_named_with_its_line", a_bad_entry_is_named_with_its_line);
    suite
        .test("config::a_slip_never_means_the_local_backend", a_slip_never_means_the_local_backend);
    suite.test("config::unknown_keys_warn_with_the_nearest", unknown_keys_warn_with_the_nearest);
    suite.test(
        "config::protection_that_errand_does_not_give_is_a_warning",
        protection_that_errand_does_not_give_is_a_warning,
    );
    suite.test("config::a_hermes_config_loads_in_silence", a_hermes_config_loads_in_silence);
    suite.test("config::the_dotenv_lies_under_the_file", the_dotenv_lies_under_the_file);
    suite.test("config::oversized_files_are_refused", oversized_files_are_refused);
    suite.test("config::flags_beat_variables_beat_the_file", flags_beat_variables_beat_the_file);
    suite.test("config::the_first_file_found_is_used", the_first_file_found_is_used);
    suite.test("config::the_dotenv_is_not_exported", the_dotenv_is_not_exported);
}

const PROBE_KEYS: &[&Key] = &[
    &Key::new("terminal.probe_port", KeyKind::Integer, "22", ""),
    &Key::new("terminal.probe_on", KeyKind::Flag, "false", ""),
    &Key::new("terminal.probe_key", KeyKind::Path, "", ""),
    &Key::new("terminal.probe_env", KeyKind::Map, "", ""),
];

/// A driver that refuses to start, with the values that it was given as the message.
fn probe(settings: &Settings) -> Result<Arc<dyn Provider>, Error> {
    let values: Result<Value, _> =
        PROBE_KEYS.iter().map(|key| settings.get::<Value>(key)).collect();
    Err(Error::new(ErrorKind::Other, values?.to_string()))
}

#[track_caller]
fn seen(config: Config) -> Value {
    let built = Session::builder(config).driver(Driver::new("probe", PROBE_KEYS, probe)).build();
    let message = built.err().expect("the probe is chosen").to_string();
    serde_json::from_str(&message).unwrap_or_else(|_| panic!("{message}"))
}

pub fn saved(bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = scratch_dir(&format!("config/{}", random_hex(8))).join("config.yaml");
    std::fs::write(&path, bytes).expect("a config file");
    path
}

pub fn session(text: &str) -> Result<Session, Error> {
    Session::new(Config::load(saved(text))?)
}

#[track_caller]
fn refused(text: &str, line: usize, cause: &str) {
    let error = session(text).err().unwrap_or_else(|| panic!("accepted: {text}"));
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Config, "{message}");
    assert!(message.contains(&format!("config.yaml:{line}: ")), "{text}\n{message}");
    assert!(message.contains(cause), "{text}\n{message}");
}

async fn files_as_people_save_them_read_alike() {
    let clean = "terminal:\n  backend: probe\n  probe_port: 2222\n  probe_on: true\n  \
                 probe_key: /home/é/id\n  probe_env: {MODE: 010, V: 1.10, OK: no}\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect::<Vec<u8>>()
    };
    let texts = [
        clean.to_owned(),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "  # why\n\n"),
        format!("---\n{clean}...\n---\n"),
        clean.replace("2222", "\"2222\""),
        clean.replace("true", "yes"),
        clean.replace("true", "On"),
        clean.replace("d: probe", "d: Probe"),
        clean.replace("backend", "env_type"),
        clean.replace("2222", "${PORT}").replace("/home/é", "~"),
        clean.replace("2222", "${ERRAND_TEST_UNSET:-2222}"),
        format!("web:\ncode_execution: {{}}\n{clean}  timeout:\nother: 1\nother: 2\n"),
        format!("{}terminal.backend: probe\n", clean.replace("  backend: probe\n", "")),
        format!("{}terminal:\n  <<: *base\n", clean.replace("terminal:", "base: &base")),
    ];
    let latin1 = [b"# caf\xe9\n", clean.replace("/home/é", "~").as_bytes()].concat();
    let others = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1];
    for bytes in texts.into_iter().map(String::into_bytes).chain(others) {
        let path = saved(&bytes);
        std::fs::write(path.with_file_name(".env"), "\u{feff}PORT=2222\r\nHOME=/home/é\r\n")
            .expect("a .env");
        let wanted = json!([2222, true, "/home/é/id", {"MODE": "010", "V": "1.10", "OK": "no"}]);
        let config = Config::load(path).expect("it loads");
        assert_eq!(seen(config), wanted, "{}", String::from_utf8_lossy(&bytes));
    }
    for empty in ["", "# nothing\n", "---\n", "terminal:\n"] {
        assert_eq!(session(empty).expect("it loads").warnings(), [""; 0]);
    }
}

async fn an_unmarked_encoding_is_not_guessed() {
    let text = "terminal:\n  backend: probe\n  probe_key: /日/${WORD}\n";
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let path = saved(text.encode_utf16().flat_map(unit).collect::<Vec<_>>());
        let refusal = Config::load(path).expect_err("a refusal").to_string();
        assert!(refusal.contains("save it as UTF-8"), "{refusal}");
    }
    let path = saved(text);
    std::fs::write(path.with_file_name(".env"), b"# caf\xe9\nWORD=caf\xe9\n").expect("a .env");
    let refusal = Config::load(path).expect_err("a refusal").to_string();
    assert!(refusal.contains(".env:2: WORD is not valid UTF-8"), "{refusal}");
}

async fn a_mistake_names_its_line_and_cause() {
    refused("terminal:\n  container_memory: 5GB\n", 2, "expected a whole number");
    refused("terminal:\n\n  resident: maybe\n", 3, "expected true or false");
    refused("terminal:\n\tbackend: docker\n", 2, "not valid YAML");
    refused("```yaml\nterminal:\n  cwd: a\n```\n", 1, "Markdown fence");
    refused("terminal:\n  timeout:\u{a0}5\n  cwd: a\n", 2, "no-break space");
    refused("terminal:\n  backend: dokcer\n", 2, "choose one of local");
    refused("terminal:\n  cwd: ${ERRAND_TEST_UNSET}/a\n", 2, "ERRAND_TEST_UNSET is not set");
    refused("terminal:\n  cwd: a\n  cwd: b\n", 3, "also set on line 2");
    refused("web: {}\n---\nterminal: {backend: docker}\n", 3, "second YAML document");
    refused("platform_toolsets:\n  cli: {web: true}\n", 1, "expected a list of names");
    let latin1 = Config::load(saved(b"terminal:\n  cwd: /caf\xe9\n")).and_then(Session::new);
    assert!(
        latin1
            .err()
            .expect("an error")
            .to_string()
            .contains(":2: terminal.cwd: it is not valid UTF-8")
    );
    let missing = Config::load("/no/such.yaml").expect_err("an error").to_string();
    assert_eq!(missing, "cannot read /no/such.yaml: No such file or directory");
}

async fn a_bad_entry_is_named_with_its_line() {
    for (entries, line, cause) in [
        ("docker_env: {GREETING: }", 2, "docker_env: `GREETING` has no value"),
        ("docker_env:\n    A: a\n    GREETING:\n    B: b", 4, "`GREETING` has no value"),
        ("docker_env: {A=1}", 2, "`A=1` has no value; write one after a colon and a space"),
        ("docker_env:\n    A: a\n    a.b: [1, 2]", 4, "`a.b` is a list, and must be text"),
        ("docker_env:\n    A: {{ name }}", 3, "`A` is a map, and must be text"),
        ("docker_env:\n    - A=1", 2, "such as {NAME: value}, found a list"),
        ("docker_volumes:\n    - /a:/a\n    - /b: /b", 4, "item 2 is a map, and must be text"),
        ("shell_init_files:\n    - a\n    - ~\n    - b", 4, "item 2 is empty"),
        ("env_passthrough:\n    - A\n    -\n  cwd: .", 4, "item 2 is empty"),
    ] {
        refused(&format!("terminal:\n  {entries}\n"), line, cause);
    }
    let path = saved("terminal:\n  backend: probe\n  probe_env:\n    A:\n    B: ''\n");
    let config = Config::load(path).expect("it loads").set("terminal.probe_env.A", "a");
    assert_eq!(seen(config)[3], json!({"A": "a", "B": ""}));
}

async fn a_slip_never_means_the_local_backend() {
    for section in ["Terminal", "termnial", "terminals", "'terminal '"] {
        refused(&format!("{section}:\n  backend: docker\n"), 1, "did you mean `terminal`?");
    }
    for key in ["Backend", "backed", "back_end", "env-type", "driver"] {
        refused(&format!("terminal:\n  {key}: docker\n"), 2, "did you mean `terminal.backend`?");
    }
    refused("terminal:\nbackend: docker\n", 2, "indented under `terminal:`");
    refused("terminal:\n\u{a0}\u{a0}backend: docker\n", 2, "indented under `terminal:`");
    refused("terminal:\n  backend:\n  docker_image: a\n", 2, "it is empty");
    refused("terminal: docker\n", 1, "expected a section");
    refused("terminal:\n  backend:docker\n", 1, "expected a section");
    refused("terminal:\n  - backend: docker\n", 1, "expected a section");
    refused("agent:\n  terminal:\n    backend: docker\n", 3, "left margin");
    refused("terminal:\n  backend: docker\nterminal:\n  cwd: .\n", 3, "also set on line 1");
    refused("terminal:\n  backend: ${ERRAND_TEST_UNSET}\n", 2, "is not set");
    for (name, value) in
        [("terminal.backend", ""), ("backend", "docker"), ("terminal.bakend", "ssh")]
    {
        assert!(Session::new(Config::default().set(name, value)).is_err(), "{name}={value}");
    }
}

async fn unknown_keys_warn_with_the_nearest() {
    let text = "terminal:\n  container_memry: 1\n  zzz: {a: 1}\naprovals:\n  deny: []\n\
                container_cpu: 2\nagent:\n  max_turns: 3\n  disabled_toolset: [web]\n\
                security:\n  website_blocklist: {enabled: true}\ntoolsets: [fle, memory]\n";
    let config = Config::load(saved(text)).expect("it loads").set("termnl_x.cwd", "a");
    let session = Session::new(config).expect("it only warns");
    let found: Vec<_> =
        session.warnings().iter().filter_map(|w| w.rsplit(".yaml:").next()).collect();
    let wanted = [
        "2: terminal.container_memry: unknown key, ignored; did you mean `terminal.container_memory`?",
        "3: terminal.zzz: unknown key, ignored",
        "4: aprovals: unknown key, ignored; did you mean `approvals`?",
        "6: container_cpu: unknown key, ignored; did you mean `terminal.container_cpu`?",
        "9: agent.disabled_toolset: unknown key, ignored; did you mean `agent.disabled_toolsets`?",
        "--set: termnl_x.cwd: unknown key, ignored; did you mean `terminal.cwd`?",
        "11: security.website_blocklist: errand does not enforce it, so the web tools can reach those sites",
        "12: toolsets: there is no toolset `fle`; did you mean `file`?",
    ];
    assert_eq!(found, wanted);
}

async fn protection_that_errand_does_not_give_is_a_warning() {
    let warnings = |text: &str| {
        let config = Config::load(saved(text)).expect("it loads");
        Session::new(config).expect("it only warns").warnings().join("\n")
    };
    for (section, on, off) in [
        ("proxy", "enabled: true", "enabled: false"),
        ("approvals", "mode: manual", "mode: off"),
        ("security", "tirith_fail_open: false", "tirith_fail_open: true"),
    ] {
        let (said, key) = (warnings(&format!("{section}:\n  {on}\n")), on.split(':').next());
        let wanted = format!(":2: {section}.{}: errand does not enforce it", key.expect("a key"));
        assert!(said.contains(&wanted), "{said}");
        assert_eq!(warnings(&format!("{section}:\n  {off}\n")), "");
    }
}

async fn a_hermes_config_loads_in_silence() {
    let config =
        Config::load(saved(include_str!("../../fixtures/configs/hermes.yaml"))).expect("it loads");
    let left_out = config.left_out().join("\n");
    assert!(left_out.contains("approvals.mode has no effect"), "{left_out}");
    assert!(!left_out.contains("blocklist") && !left_out.contains("allowlist"), "{left_out}");
    assert_eq!(Session::new(config).expect("a session").warnings(), [""; 0]);
}

async fn the_dotenv_lies_under_the_file() {
    let path = saved("terminal:\n  probe_port: 1\n  probe_env: {A: a, B: b}\n");
    let dotenv = "TERMINAL_ENV=probe\nTERMINAL_PROBE_PORT=2\nTERMINAL_PROBE_ON=1\n";
    std::fs::write(path.with_file_name(".env"), dotenv).expect("a .env");
    let config = Config::load(&path).expect("it loads");
    assert_eq!(config.path(), Some(path.as_path()));
    let config = config.set("terminal.probe_env.B", "set");
    assert_eq!(seen(config), json!([1, true, null, {"A": "a", "B": "set"}]));
}

async fn oversized_files_are_refused() {
    let doubling = |n: usize| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1);
    let aliases = format!("a0: &a0 x\n{}", (1..40).map(doubling).collect::<String>());
    let nested = format!("a: {}{}", "[".repeat(100), "]".repeat(100));
    for (text, cause) in [(aliases, "too large"), (nested, "nested"), ("#".repeat(2 << 20), "1 MB")]
    {
        let message = Config::load(saved(text)).expect_err("an error").to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// The backend that the binary chose, from its complaint that there is no such one.
async fn chosen(command: &mut tokio::process::Command) -> String {
    let output = command.arg("tools").output().await.expect("errand runs");
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(!output.status.success(), "{message}");
    message.split('"').nth(1).map_or(message.clone(), str::to_owned)
}

async fn flags_beat_variables_beat_the_file() {
    let errand = || errand(&vec![("terminal.backend".into(), json!("file"))]);
    assert_eq!(
        chosen(errand().env("TERMINAL_ENV", "").env("TERMINAL_EMULATOR", "x")).await,
        "file"
    );
    assert_eq!(chosen(errand().env("TERMINAL_ENV", "variable")).await, "variable");
    assert_eq!(chosen(errand().env("TERMINAL_BACKEND", "variable")).await, "variable");
    assert_eq!(
        chosen(errand().env("TERMINAL_ENV", "variable").args(["--backend", "flag"])).await,
        "flag"
    );
    let message = chosen(errand().env("TERMINAL_CONTAINER_CPU", "-1")).await;
    assert_eq!(message, "-1");
}

async fn the_first_file_found_is_used() {
    let home = scratch_dir(&format!("home-{}", random_hex(8)));
    let errand = || {
        let mut command = errand(&Vec::new());
        for variable in ["ERRAND_CONFIG", "XDG_CONFIG_HOME", "HERMES_HOME"] {
            command.env_remove(variable);
        }
        command.env("HOME", &home).current_dir(&home);
        command
    };
    let write = |file: &str, backend: &str| {
        std::fs::create_dir_all(home.join(file).with_file_name("")).expect("a directory");
        std::fs::write(home.join(file), format!("terminal: {{backend: {backend}}}"))
            .expect("a file");
    };
    write("config.yaml", "cwd");
    write("errand/config.yaml", "cwd");
    assert!(
        errand()
            .env("XDG_CONFIG_HOME", ".")
            .arg("tools")
            .output()
            .await
            .expect("it runs")
            .status
            .success()
    );
    write(".hermes/config.yaml", "hermes");
    assert_eq!(chosen(&mut errand()).await, "hermes");
    write(".config/errand/config.yml", "misnamed");
    assert!(chosen(&mut errand()).await.contains("rename it to config.yaml"));
    write(".config/errand/config.yaml", "own");
    assert_eq!(chosen(&mut errand()).await, "own");
    write("named.yaml", "named");
    assert_eq!(chosen(errand().env("ERRAND_CONFIG", "named.yaml")).await, "named");
    assert_eq!(
        chosen(errand().env("ERRAND_CONFIG", "named.yaml").args(["--config", "config.yaml"])).await,
        "cwd"
    );
    assert!(
        chosen(errand().env("ERRAND_CONFIG", "gone.yaml")).await.contains("cannot read gone.yaml")
    );
}

async fn the_dotenv_is_not_exported() {
    let path = saved("terminal:\n  auto_source_bashrc: false\n");
    std::fs::write(path.with_file_name(".env"), "FROM_DOTENV=1\n").expect("a .env");
    let session = Config::load(path).and_then(Session::new).expect("a session");
    let result = session.call("terminal", json!({"command": "echo ${FROM_DOTENV-unset}"})).await;
    assert_eq!(result["output"], "unset", "{result}");
}
