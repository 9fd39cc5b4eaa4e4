//! The whole output of the command line, against the files in `tests/snapshots/`.

use errand_fixtures::{Suite, scratch_dir};
use regex::Regex;
use tokio::process::Command;

/// Each snapshot's name, and the shell commands that it shows.
const SNAPSHOTS: &[(&str, &str)] = &[
    (
        "help",
        "errand --help
        errand run --help
        errand exec --help
        errand call --help
        errand cp --help
        errand tools --help
        errand tools enable --help
        errand tools disable --help
        errand mcp --help
        errand doctor --help
        errand sandbox --help
        errand sandbox list --help
        errand sandbox rm --help
        errand sandbox prune --help
        errand completions --help",
    ),
    (
        "tools",
        "errand tools
        errand --toolsets debugging tools
        errand tools disable web
        cat .config/errand/config.yaml
        errand tools enable web
        errand --toolsets read_file tools --format mcp
        errand --toolsets read_file tools --format openai
        errand --toolsets read_file tools --format anthropic",
    ),
    (
        "work",
        r#"echo 'print(6 * 7)' | errand run -
        echo 'raise SystemExit("no")' | errand run - --json
        errand exec -- sh -c 'echo out; echo err >&2; exit 3'
        errand call write_file '{"path": "a.txt", "content": "one\ntwo\n"}'
        errand call patch '{"path": "a.txt", "old_string": "two", "new_string": "2"}'
        errand call read_file '{"path": "a.txt"}'
        errand call search_files '{"pattern": "one"}'
        errand call terminal '{"command": "grep three a.txt"}'
        errand cp a.txt :b.txt
        errand sandbox list
        errand sandbox list --json
        MY_TOKEN=1 errand doctor"#,
    ),
    (
        "mistakes",
        r#"errand
        errand dokter
        errand --set timeout tools
        errand --backend dokcer tools
        errand --set terminal.timout=5 call terminal '{"command": "true"}'
        errand --set terminal.timeout=soon doctor
        errand --config none.yaml tools
        errand run none.py
        errand exec ./none
        errand call none
        errand call read_file '{"path": 1'
        errand cp a b
        errand tools enable wbe
        errand sandbox rm none"#,
    ),
];

/// What differs from machine to machine or from run to run, and what stands for it.
const MASKS: &[(&str, &str)] = &[
    (r"\(\d+ ms\)", "([N] ms)"),
    (r#""duration_seconds":[\d.]+"#, r#""duration_seconds":[N]"#),
    (r"Python 3\S+ at \S+", "Python [VERSION] at [PATH]"),
    (r"backend   \S+: \w+,", "backend   [HOST]: [OS],"),
];

pub fn add(suite: &mut Suite) {
    for (name, commands) in SNAPSHOTS {
        suite.test(&format!("snapshots::{name}"), || matches_its_file(name, commands));
    }
}

async fn matches_its_file(name: &str, commands: &str) {
    let home = scratch_dir(&format!("snapshot-{name}")).canonicalize().expect("a directory");
    let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_errand")).with_file_name("");
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").expect("a PATH"));
    let mut shown = String::new();
    for command in commands.lines().map(str::trim) {
        let mut shell = Command::new("sh");
        shell.args(["-c", command]).current_dir(&home).env_clear();
        let output = shell.env("PATH", &path).env("HOME", &home).output().await.expect("sh runs");
        shown += &format!("$ {command}\n{}", String::from_utf8_lossy(&output.stdout));
        for line in String::from_utf8_lossy(&output.stderr).lines() {
            shown += &format!("{}\n", format!("! {line}").trim_end());
        }
        shown += &format!("[exit {}]\n\n", output.status.code().expect("a code"));
    }
    shown = shown.replace(&*home.to_string_lossy(), "[HOME]");
    for (pattern, mask) in MASKS {
        shown = Regex::new(pattern).expect("a pattern").replace_all(&shown, *mask).into_owned();
    }
    let file = format!("{}/tests/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    expect_test::expect_file![file].assert_eq(&shown);
}
