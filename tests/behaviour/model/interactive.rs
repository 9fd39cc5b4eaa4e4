//! Programs on a terminal, driven as a model drives them, and lines that are redrawn.

use errand::{Compact, ToolResult};
use errand_fixtures::{Suite, Target, cache_dir};
use serde_json::json;

use crate::harness::{Place, assert_has, on, spine, text};
use crate::jobs::Job;

pub fn add(suite: &mut Suite) {
    let targets = [spine(), &[Target::DockerBare]].concat();
    on!(
        suite,
        &targets,
        a_wait_can_skip_what_came_before_the_input,
        pdb_can_be_driven,
        enter_is_a_carriage_return,
        a_long_line_gets_a_notice,
        redraws_collapse_before_the_cut,
        a_terminal_shows_any_name,
        a_hint_is_true_of_its_command,
    );
    let no_python = (!cache_dir().join("python315/bin").exists())
        .then(|| "python315: scripts/test gets it with micromamba".into());
    suite.test_if(
        no_python,
        "model::interactive::the_newest_repl_takes_long_and_indented_lines",
        the_newest_repl_takes_long_and_indented_lines,
    );
    let has_nano = std::process::Command::new("nano")
        .arg("--version")
        .output()
        .is_ok_and(|it| it.stdout.starts_with(b" GNU"));
    for target in targets {
        let no_nano = (matches!(target, Target::Local | Target::Confined) && !has_nano)
            .then(|| "GNU nano is not installed".into());
        let name = format!("model::interactive::a_rebase_is_edited_in_nano::{}", target.name());
        suite.test_if(target.missing().or(no_nano), &name, move || {
            a_rebase_is_edited_in_nano(target)
        });
    }
}

async fn on_a_pty<'a>(place: &'a Place, command: &str) -> Job<'a> {
    Job::start(place, command, json!({"pty": true})).await
}

/// Sends `data`, and waits for `pattern` in the answer.
async fn ask(job: &Job<'_>, action: &str, data: &str, pattern: &str) -> ToolResult {
    assert_eq!(job.with(action, json!({"data": data})).await["status"], "ok");
    let answer =
        job.with("wait", json!({"pattern": pattern, "since_input": true, "timeout": 60})).await;
    assert_eq!(answer["status"], "matched", "{pattern}: {answer}");
    answer
}

async fn a_wait_can_skip_what_came_before_the_input(target: Target) {
    let place = Place::new(target).await;
    let job = on_a_pty(&place, "python3 -q").await;
    job.expect(">>> ").await;
    let answer =
        ask(&job, "submit", "import time; time.sleep(1); print(6 * 7)  # >>> ", ">>> ").await;
    assert_eq!(answer["output"], "42\n>>> ");
    assert_eq!(Compact::of("process", &answer).text, "42\n>>> \n[matched]");

    let job =
        Job::start(&place, "echo ok; while read x; do sleep .3; echo $x ok; done", json!({})).await;
    job.expect("ok\n").await;
    assert_eq!(ask(&job, "submit", "a", "ok\n").await["output"], "a ok\n");
}

async fn the_newest_repl_takes_long_and_indented_lines() {
    let place = Place::new(Target::Local).await;
    let python = cache_dir().join("python315/bin/python3");
    let job = on_a_pty(&place, &format!("PYTHON_HISTORY=history '{}' -q", python.display())).await;
    job.expect(">>> ").await;
    let long =
        format!("import time; x = '{}'; time.sleep(1); print('DONE', len(x))", "a".repeat(150));
    assert_has(&ask(&job, "submit", &long, "DONE").await["output"], "DONE");
    assert!(
        !text(&job.with("wait", json!({"pattern": ">>> ", "since_input": true})).await["output"])
            .contains("aaa")
    );
    ask(&job, "submit", "def f():\n    a = 6\n    return a * 7\n", ">>> ").await;
    ask(&job, "submit", "f()", "42\n").await;
}

async fn pdb_can_be_driven(target: Target) {
    let place = Place::new(target).await;
    place.raw("cat >a.py", b"total = 6\ntotal *= 7\nprint(total)\n").await;
    let job = on_a_pty(&place, "python3 -m pdb a.py").await;
    job.expect("(Pdb) ").await;
    for (command, answer) in
        [("next", "-> total *= 7"), ("next", "-> print(total)"), ("p total", "42\n")]
    {
        assert_has(&ask(&job, "submit", command, "(Pdb) ").await["output"], answer);
    }
}

async fn enter_is_a_carriage_return(target: Target) {
    let place = Place::new(target).await;
    let command = r#"python3 -c 'import sys, tty; tty.setraw(0); print("up"); print(sys.stdin.buffer.read(7))'"#;
    let job = on_a_pty(&place, command).await;
    job.expect("up").await;
    job.with("write", json!({"data": "\n"})).await;
    ask(&job, "submit", "ab\nok", r"b'\nab\rok\r'").await;
}

async fn a_long_line_gets_a_notice(target: Target) {
    let place = Place::new(target).await;
    for (length, pty, is_whole) in [(1000, true, true), (6000, true, false), (6000, false, true)] {
        let job = Job::start(&place, "echo up; read x; echo got ${#x}.", json!({"pty": pty})).await;
        job.expect("up").await;
        let sent = job.with("submit", json!({"data": "x".repeat(length)})).await;
        if is_whole {
            assert_eq!(sent.get("notice"), None);
            job.expect(&format!("got {length}.")).await;
        } else {
            assert_has(&sent["notice"], "A line had 6000 bytes");
        }
    }
}

const REPOSITORY: &str = "export GIT_CONFIG_GLOBAL=/dev/null; git init -q; git config user.name t; git config user.email t@test";

async fn a_rebase_is_edited_in_nano(target: Target) {
    let place = Place::new(target).await;
    place.sh(REPOSITORY).await;
    place.sh("git config core.editor nano; for n in one two three; do touch $n; git add .; git commit -qm $n; done").await;
    let job = on_a_pty(&place, "git rebase -i HEAD~2").await;
    job.expect("three").await;
    // Cut the first line, type one, save, and leave.
    job.with("write", json!({"data": "\u{b}"})).await;
    job.with("submit", json!({"data": "exec touch typed\nexec touch twice"})).await;
    let asked = ask(&job, "write", "\u{f}", "Write").await;
    assert_has(&asked["screen"], "exec touch typed\nexec touch twice\npick ");
    ask(&job, "submit", "", "Wrote").await;
    ask(&job, "write", "\u{18}", "Successfully rebased").await;
    assert_eq!(job.act("wait").await["exit_code"], 0);
    assert_eq!(place.sh("git log --format=%s; ls t*").await, "three\none\nthree\ntwice\ntyped");
    assert_eq!(place.sh("echo $GIT_EDITOR").await, "true");
}

async fn redraws_collapse_before_the_cut(target: Target) {
    let place = Place::new(target).await;
    let code = r#"print("go"); [print("\rstep", n, "=" * 40, end="") for n in range(3000)]; print("\nend")"#;
    let (command, last) =
        (format!("python3 -c '{code}'"), format!("go\nstep 2999 {}\nend", "=".repeat(40)));
    let result = place.ok("terminal", json!({"command": command})).await;
    assert_eq!((text(&result["output"]), result.get("full_output_path")), (&*last, None));
    assert_has(&result["notice"], "only their last state");
    assert_eq!(place.py(code).await.trim_end(), last);
    assert_eq!(place.py(r#"print("kept", end="\r\x1b[0m\n")"#).await, "kept\r\n");
    let job = Job::start(&place, &command, json!({})).await;
    assert_eq!(text(&job.act("wait").await["output"]).trim_end(), last);

    let raw = place.ok("terminal", json!({"command": r"printf 'a\rb'", "raw": true})).await;
    let crlf = place.ok("terminal", json!({"command": r"printf 'a\r\nb'"})).await;
    assert_eq!(
        (text(&raw["output"]), text(&crlf["output"]), crlf.get("notice")),
        ("a\rb", "a\r\nb", None)
    );
}

async fn a_terminal_shows_any_name(target: Target) {
    let place = Place::new(target).await;
    place.sh("unset LANG LC_ALL LC_CTYPE; touch 日記.txt").await;
    assert_eq!(
        place.ok("terminal", json!({"command": "ls", "pty": true})).await["output"],
        "日記.txt"
    );
    assert_eq!(place.sh("echo ${LANG-none}; export LANG=C").await, "none");
    assert_eq!(
        place.ok("terminal", json!({"command": "echo $LANG", "pty": true})).await["output"],
        "C"
    );
}

async fn a_hint_is_true_of_its_command(target: Target) {
    let place = Place::new(target).await;
    place.sh(&format!("{REPOSITORY}; touch a; git add a")).await;
    for (command, has_hint) in [("git commit", false), ("git diff --cached --quiet", true)] {
        let result = place.ok("terminal", json!({"command": command})).await;
        assert_eq!(
            (&result["exit_code"], result["exit_code_meaning"].is_string()),
            (&json!(1), has_hint)
        );
    }
}
