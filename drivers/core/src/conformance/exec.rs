//! How a process starts: its arguments, environment, directory and descriptors.

use bytes::Bytes;
use tokio::io::AsyncWriteExt;

use super::site::{Site, adjusted, finish, noise, read_through};
use crate::{ErrorKind, ExecRequest, Exit, RunDir, Stdin, quote};

cases!("exec":
    facts_describe_the_target,
    arguments_arrive_as_given,
    variables_arrive_as_given,
    a_cleared_environment_holds_only_what_was_asked,
    the_environment_is_the_targets_plus_what_was_asked,
    a_program_is_found_on_its_own_path,
    a_script_with_no_interpreter_line_runs_in_sh,
    a_program_that_cannot_run_is_an_error,
    a_process_on_pipes_cannot_be_resized,
    a_bad_directory_starts_nothing,
    a_nul_is_refused,
    an_oversized_argument_is_refused,
    no_command_line_shows_a_variable,
    a_process_has_its_own_session_and_no_stray_descriptor,
    a_run_dir_lives_as_long_as_its_process,
    a_run_dir_stays_in_the_scratch_dir,
    the_side_channel_carries_bytes_both_ways,
    the_side_channel_is_capped,
    parallel_processes_keep_their_own_results,
);

const ODD: [&str; 10] = [
    "",
    " two  words ",
    "it's \"quoted\"",
    "$HOME `id` $(id) !1",
    "line\nbreaks\n\n",
    "back\\slash\\n\\",
    "-n",
    "* ? [a] ~ %s",
    "日本語 é \u{81}\u{88}",
    "\u{1}\u{3}\u{4}\r\t\u{1b}\u{7f}",
];

async fn facts_describe_the_target(site: &Site) {
    let facts = site.backend.facts();
    assert_eq!(site.sh("uname -s").await.trim_end(), facts.os);
    assert!(facts.home.starts_with('/'), "{}", facts.home);
    let listed = site.sh(&format!("ls -ld {}", quote(&facts.scratch_dir))).await;
    assert!(listed.starts_with("drwx------"), "{listed}");
    let default = site.check(ExecRequest::new(["sh", "-c", "pwd -P"])).await;
    assert_eq!(default, site.sh(&format!("cd {} && pwd -P", quote(&facts.cwd))).await);
    assert_eq!(facts.bash.is_some(), site.holds("command -v bash").await);
}

async fn arguments_arrive_as_given(site: &Site) {
    let long = "x'".repeat(30_000);
    let words = [&ODD[..], &[&long]].concat();
    let request = site.command(&[&["printf", "<%s>"], &words[..]].concat());
    let expected: String = words.iter().map(|word| format!("<{word}>")).collect();
    assert_eq!(site.check(request).await, expected);
}

async fn variables_arrive_as_given(site: &Site) {
    let words: String = (0..ODD.len()).map(|n| format!(r#" "${{V{n}-unset}}""#)).collect();
    let mut request = site.script(&format!("printf '<%s>'{words}"));
    request.env = ODD.iter().enumerate().map(|(n, v)| (format!("V{n}"), (*v).to_owned())).collect();
    assert_eq!(site.check(request).await, ODD.map(|word| format!("<{word}>")).concat());
}

async fn a_cleared_environment_holds_only_what_was_asked(site: &Site) {
    let mut request = site.command(&["env"]);
    request.clear_env = true;
    let pairs = [("A", "first"), ("PATH", "/usr/bin:/bin"), ("A", "b=c")];
    request.env = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let listed = site.check(request).await;
    let mut lines: Vec<_> = listed.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["A=b=c", "PATH=/usr/bin:/bin"]);
}

async fn the_environment_is_the_targets_plus_what_was_asked(site: &Site) {
    let mut request = site.script(r#"printf '%s|%s' "$PATH" "$HOME""#);
    request.env = vec![("HOME".into(), "/elsewhere".into())];
    let path = &site.backend.facts().env["PATH"];
    assert_eq!(site.check(request).await, format!("{path}|/elsewhere"));
}

async fn a_program_is_found_on_its_own_path(site: &Site) {
    site.sh("ln -s loop loop; mkdir -p a b c/own; : >a/own; printf '#!/bin/sh\\necho mine' >b/own; chmod +x b/own").await;
    let mut request = site.command(&["own"]);
    request.env = vec![("PATH".into(), format!("/none:{0}/loop:{0}/c:{0}/a:{0}/b", site.dir))];
    assert_eq!(site.check(request).await, "mine\n");
    assert_eq!(site.check(site.command(&["b/own"])).await, "mine\n");
}

async fn a_script_with_no_interpreter_line_runs_in_sh(site: &Site) {
    site.sh(r#"echo 'echo "$0 $# $1"' >script; chmod +x script"#).await;
    assert_eq!(site.check(site.command(&["./script", "a b", ""])).await, "./script 2 a b\n");
}

async fn a_process_on_pipes_cannot_be_resized(site: &Site) {
    let process = site.start(site.command(&["sleep", "60"])).await;
    let resized = process.control.resize(crate::PtySize { rows: 9, cols: 9 }).await;
    assert_eq!(resized.map_err(|error| error.kind()), Err(ErrorKind::Invalid));
}

async fn refusal(site: &Site, request: ExecRequest) -> ErrorKind {
    let error = site.backend.exec(request).await.err().expect("the request is refused");
    assert!(!error.may_have_started(), "{error}");
    error.kind()
}

async fn a_program_that_cannot_run_is_an_error(site: &Site) {
    site.sh(": >plain; ln -s loop loop").await;
    for missing in ["errand-no-such-program", "./none", "/none/at/all", "./plain/x", "./loop"] {
        assert_eq!(refusal(site, site.command(&[missing])).await, ErrorKind::NotFound, "{missing}");
    }
    assert_eq!(refusal(site, site.command(&["./plain"])).await, ErrorKind::Permission);
    assert_eq!(site.run(site.script("exit 127")).await.outcome.exit, Exit::Code(127));
}

async fn a_bad_directory_starts_nothing(site: &Site) {
    site.sh(": >plain; ln -s loop loop; mkdir \"it's a dír\"").await;
    let run_dir = RunDir::new(&site.backend.facts().scratch_dir);
    for bad in ["none", "plain", "plain/below", "loop"] {
        let mut request = site.command(&["touch", &site.path("ran")]);
        (request.cwd, request.run_dir) = (Some(site.path(bad)), Some(run_dir.clone()));
        assert_eq!(refusal(site, request).await, ErrorKind::NotDirectory, "{bad}");
    }
    assert!(!site.exists("ran").await && !site.exists(&run_dir.path).await);
    let mut request = site.script("pwd");
    request.cwd = Some(site.path("it's a dír"));
    assert!(site.check(request).await.ends_with("/it's a dír\n"));
}

async fn a_nul_is_refused(site: &Site) {
    assert_eq!(refusal(site, site.command(&["echo", "a\0b"])).await, ErrorKind::Invalid);
    assert_eq!(refusal(site, site.command(&[])).await, ErrorKind::Invalid);
}

async fn an_oversized_argument_is_refused(site: &Site) {
    let request = site.command(&["true", &"x".repeat(3 << 20)]);
    assert_eq!(refusal(site, request).await, ErrorKind::TooLarge);
}

async fn no_command_line_shows_a_variable(site: &Site) {
    let secret = crate::random_hex(20);
    let mut request = site.script("cat /proc/[0-9]*/cmdline 2>/dev/null; ps -A -o args 2>&1; :");
    request.env = vec![("SECRET".into(), secret.clone())];
    let lines = site.check(request).await;
    assert!(lines.contains("ps -A -o args") && !lines.contains(&secret));
}

async fn a_process_has_its_own_session_and_no_stray_descriptor(site: &Site) {
    let script = "echo $$; for n in 3 4 5 6 7 8 9; do (: <&$n) 2>/dev/null && echo open $n; done
        if [ -r /proc/$$/stat ]; then cut -d' ' -f6 /proc/$$/stat; else echo $$; fi";
    let process = site.start(site.script(script)).await;
    let pid = process.pid;
    assert_eq!(finish(process).await.text(), format!("{pid}\n{pid}\n"));
}

async fn a_run_dir_lives_as_long_as_its_process(site: &Site) {
    let content = noise(200_000);
    let mut run_dir = RunDir::new(&site.backend.facts().scratch_dir);
    run_dir.files = vec![("it's data".into(), content.clone().into()), ("-e".into(), Bytes::new())];
    let path = run_dir.path.clone();
    let script = r#"ls -ld . | cut -c1-10; ls -A; echo .; read -r go
        cat ./-e "it's data"; mkdir locked; : >locked/in; chmod 500 locked"#;
    let mut request = site.command(&["sh", "-c", script]);
    request.cwd = Some(path.clone());
    request.env = vec![("LC_ALL".into(), "C".into())];
    (request.run_dir, request.stdin) = (Some(run_dir), Stdin::Piped);
    let mut process = site.start(request).await;
    assert_eq!(read_through(&mut process.stdout, ".\n").await, "drwx------\n-e\nit's data\n.\n");
    process.stdin.as_mut().expect("stdin").shutdown().await.expect("stdin closes");
    assert!(finish(process).await.stdout == content, "the file's content differs");
    assert!(!site.exists(&path).await);
}

async fn a_run_dir_stays_in_the_scratch_dir(site: &Site) {
    site.sh(": >precious").await;
    let fresh = RunDir::new(&site.backend.facts().scratch_dir);
    let astray = adjusted(fresh.clone(), |it| it.path = site.path("below"));
    let escaping = adjusted(fresh.clone(), |it| it.files = vec![("../out".into(), Bytes::new())]);
    let taken = adjusted(fresh, |it| it.path = site.dir.clone());
    for (run_dir, kind) in [
        (astray, ErrorKind::Invalid),
        (escaping, ErrorKind::Invalid),
        (taken, ErrorKind::AlreadyExists),
    ] {
        let request = adjusted(site.command(&["true"]), |it| it.run_dir = Some(run_dir));
        assert_eq!(refusal(site, request).await, kind);
    }
    assert!(site.exists("precious").await);
}

async fn the_side_channel_carries_bytes_both_ways(site: &Site) {
    for content in [noise(300_000), Vec::new()] {
        let mut request = site.script("cat <&8 >&9; printf end >&9; echo out; exit 3");
        request.side = Some(content.clone().into());
        let ran = site.run(request).await;
        assert_eq!((ran.text().as_str(), ran.outcome.exit), ("out\n", Exit::Code(3)));
        assert!(ran.outcome.side == [&content[..], b"end"].concat(), "the side channel differs");
    }
}

async fn the_side_channel_is_capped(site: &Site) {
    let mut request = site.script(&format!("head -c {} /dev/zero >&9", ExecRequest::MAX_SIDE + 9));
    request.side = Some(Bytes::new());
    assert_eq!(site.run(request).await.outcome.side.len(), ExecRequest::MAX_SIDE);
}

async fn parallel_processes_keep_their_own_results(site: &Site) {
    let one = |n: i32| async move {
        let ran = site.run(site.script(&format!("echo out{n}; echo err{n} >&2; exit {n}"))).await;
        assert_eq!(ran.text(), format!("out{n}\n"));
        assert_eq!(ran.stderr, format!("err{n}\n").as_bytes());
        assert_eq!(ran.outcome.exit, Exit::Code(n));
    };
    futures::future::join_all((0..16).map(one)).await;
}
