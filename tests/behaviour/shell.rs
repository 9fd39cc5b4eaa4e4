//! `terminal` in the foreground.

use errand::{CancellationToken, Output};
use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::harness::{Place, Sleeper, assert_has, bare, capable, on, text};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    let with_bash = [capable(), bare()].concat();
    let all = [&with_bash[..], &[Target::Busybox]].concat();
    on!(
        suite,
        &all,
        odd_values_aliases_and_the_umask_are_kept,
        a_lost_directory_stops_the_next_command,
        a_workdir_is_for_one_call,
        set_options_last_one_command,
        an_exit_keeps_the_changes_before_it,
        the_command_runs_as_written,
        parallel_commands_merge_only_their_changes,
        a_command_that_leaves_no_dump_keeps_the_old_state,
        a_leftover_does_not_hold_the_call_and_lives_on,
        a_timeout_ends_the_whole_tree,
        an_interrupt_ends_the_command,
        bytes_become_text_across_reads,
        a_pty_is_a_terminal,
        only_line_ends_are_trimmed,
        raw_output_is_exact,
        a_timeout_may_be_zero_or_a_fraction,
        an_exit_inside_a_function_keeps_the_changes_before_it,
    );
    on!(
        suite,
        &with_bash,
        a_venv_goes_on_and_off,
        functions_and_arrays_are_kept,
        what_an_old_bash_lists_oddly_is_kept,
        an_exit_keeps_no_local_variable
    );
    on!(
        suite,
        capable(),
        the_profiles_home_is_everywhere,
        git_waits_for_no_pager_editor_or_password,
        huge_output_is_cut_and_stays_reachable,
        output_streams_as_it_comes
    );
    on!(suite, &[Target::Local], bad_calls_are_refused_at_once, a_large_state_is_kept);
}

async fn a_venv_goes_on_and_off(target: Target) {
    let place = Place::new(target).await;
    let before = place.sh("python3 -m venv --without-pip v; echo $PATH").await;
    place.sh(". v/bin/activate").await;
    assert_eq!(place.sh("command -v python").await, format!("{}/v/bin/python", place.dir));
    place.sh("deactivate").await;
    assert_eq!(place.sh("echo $PATH${VIRTUAL_ENV-}; ! declare -F deactivate").await, before);
}

async fn odd_values_aliases_and_the_umask_are_kept(target: Target) {
    let place = Place::new(target).await;
    let set = r#"export A="$(printf 'it'\''s\n"$x"\\ \377日')"; b='two  words'; alias hi='echo "hi there"'; umask 027"#;
    place.sh(&format!("{set}; printf %s \"$A\" >first; unset PAGER")).await;
    let shown = place.sh("sh -c 'printf %s \"$A\"' | cmp - first; echo \"$b\" ${PAGER-none}; sh -c 'echo ${b-plain}'; hi; umask").await;
    assert_eq!(shown, "two  words none\nplain\nhi there\n0027");
    place.sh("unalias hi; unset A").await;
    assert_eq!(place.sh("echo ${A-gone}; hi 2>/dev/null || echo gone").await, "gone\ngone");
}

async fn functions_and_arrays_are_kept(target: Target) {
    let place = Place::new(target).await;
    let function =
        "shopt -s extglob\nf() { case $1 in @(a|b)) cat <<E\n}\nE\n;; esac; }; export -f f";
    place.sh(&format!("{function}; g() {{ :; }}; a=(1 $'2\\n3'); declare -A m=(['k y']=v)")).await;
    assert_eq!(
        place.sh("f a; echo \"${a[1]}\" ${m['k y']}; unset -f g; bash -O extglob -c 'f b'").await,
        "}\n2\n3 v\n}"
    );
    assert_eq!(place.sh("declare -F; compgen -v __errand || :").await, "declare -fx f");
    place.sh("shopt -u extglob").await;
    assert_eq!(place.sh("! shopt -q extglob && declare -F").await, "declare -fx f");
}

async fn what_an_old_bash_lists_oddly_is_kept(target: Target) {
    let place = Place::new(target).await;
    place.sh(r"A=$'\001\177\001\001'; export LATER; exec() { echo own; }").await;
    place.sh("exit").await;
    let command = "printf %s \"$A\" | od -An -tx1 | xargs; LATER=1; printenv LATER; exec";
    assert_eq!(place.sh(command).await, "01 7f 01 01\n1\nown");
}

async fn a_lost_directory_stops_the_next_command(target: Target) {
    let place = Place::new(target).await;
    place.sh("mkdir gone; cd gone").await;
    place.sh("rmdir ../gone").await;
    let result = place.call("terminal", json!({"command": "touch x"})).await;
    assert_has(&result["error"], &format!("{}/gone is gone", place.dir));
    assert_has(&result["error"], &format!("now in {};", place.dir));
    assert_eq!(place.sh("pwd; ls").await, place.dir);
}

async fn a_workdir_is_for_one_call(target: Target) {
    let place = Place::new(target).await;
    place.sh("mkdir 'sub dír'").await;
    let result =
        place.ok("terminal", json!({"command": "pwd; cd /; A=1", "workdir": "sub dír"})).await;
    assert_eq!(result["output"], format!("{}/sub dír", place.dir));
    assert_eq!(place.sh("echo $A; pwd").await, format!("1\n{}", place.dir));
    let result = place
        .call("terminal", json!({"command": format!("touch {}/x", place.dir), "workdir": "none"}))
        .await;
    assert_eq!((&result["exit_code"], &result["error_kind"]), (&json!(126), &json!("not_found")));
    assert!(!place.holds("[ -e x ]").await);
}

async fn set_options_last_one_command(target: Target) {
    let place = Place::new(target).await;
    let result =
        place.ok("terminal", json!({"command": "set -euo pipefail; ls none; echo far"})).await;
    assert!(result["exit_code"] != 0 && !text(&result["output"]).contains("far"), "{result}");
    assert_eq!(place.sh("false; echo \"ok$UNSET\"").await, "ok");
}

async fn an_exit_keeps_the_changes_before_it(target: Target) {
    let place = Place::new(target).await;
    let result =
        place.ok("terminal", json!({"command": "mkdir sub; cd sub; export A=1; exit 3"})).await;
    assert_eq!(*result, json!({"output": "", "exit_code": 3, "error": null}));
    assert_eq!(place.sh("echo $A; pwd").await, format!("1\n{}/sub", place.dir));
    let result = place.ok("terminal", json!({"command": "exit 124"})).await;
    assert_eq!(*result, json!({"output": "", "exit_code": 124, "error": null}));
}

async fn an_exit_inside_a_function_keeps_the_changes_before_it(target: Target) {
    let place = Place::new(target).await;
    for (value, function) in [
        ("1", "f() { exit 3; }"),
        ("2", "g() { exit 3; }; f() { g >/dev/null || :; }"),
        ("3", "f() { exec 9>lock; exit 3; }"),
        ("4", "set -e; f() { (exit 3); }"),
        ("5", "set -e; exec >>lock; f() { (exit 3); }"),
        ("6", "g() { exit 3; }; f() { g 9>>lock </dev/null; }"),
    ] {
        let command = format!("{function}; export Q={value}; f");
        let result = place.ok("terminal", json!({"command": command})).await;
        assert_eq!(*result, json!({"output": "", "exit_code": 3, "error": null}), "{command}");
        assert_eq!(place.sh("echo $Q").await, value);
    }
    assert!(!place.holds("[ -s lock ]").await);
}

async fn an_exit_keeps_no_local_variable(target: Target) {
    let place = Place::new(target).await;
    let functions =
        "g() { local A=inner PATH=/none; C=set; exit; }; f() { local -r A=outer B=own; g; }";
    place.sh(&format!("{functions}; A=global; D=once f")).await;
    assert_eq!(place.sh("echo $A ${B-none} $C ${D-none} | cat").await, "global none set none");
    let command = "f() { exit; }; A=lost; f 10>ten";
    let result = place.ok("terminal", json!({"command": command})).await;
    assert!(!place.holds("[ -s ten ]").await);
    assert_eq!(place.sh("echo $A").await == "global", result.get("notice").is_some(), "{result}");
}

async fn only_line_ends_are_trimmed(target: Target) {
    let place = Place::new(target).await;
    assert_eq!(place.sh(r"printf ' M a\n M b\n'").await, " M a\n M b");
    assert_eq!(place.sh(r"printf '\n\r\n\t-a\n+b \n \n\n'").await, "\t-a\n+b \n ");
    let on_terminal = json!({"command": r"printf ' M a \n'", "pty": true});
    assert_eq!(place.ok("terminal", on_terminal).await["output"], " M a ");
    let job = json!({"command": r"printf ' a \r\n b\r\n'", "background": true});
    let id = &place.ok("terminal", job).await["session_id"];
    place.ok("process", json!({"action": "wait", "session_id": id})).await;
    let log = place.ok("process", json!({"action": "log", "session_id": id, "limit": 0})).await;
    assert_eq!(log["output"], " a \r\n b\r");
}

async fn raw_output_is_exact(target: Target) {
    let place = Place::new(target).await;
    let raw = |command: &str| place.ok("terminal", json!({"command": command, "raw": true}));
    let result = raw(r"printf '\n a\033[1m\033]0;t\007\r\n\n'").await;
    let output = "\n a\x1b[1m\x1b]0;t\x07\r\n\n";
    assert_eq!(*result, json!({"output": output, "exit_code": 0, "error": null}));
    let result = raw(r"printf 'a\377'").await;
    assert_eq!(result["output"], "a\u{fffd}");
    assert_has(&result["notice"], "not UTF-8");
}

async fn a_timeout_may_be_zero_or_a_fraction(target: Target) {
    let place = Place::with(target, &[("terminal.timeout", json!(77))]).await;
    let result =
        place.ok("terminal", json!({"command": "sleep .2; echo done", "timeout": 0})).await;
    assert_eq!(*result, json!({"output": "done", "exit_code": 0, "error": null}));
    for (timeout, shown) in [(json!(0.5), "0.5"), (json!("0.25"), "0.25"), (json!(1e-30), "0.001")]
    {
        let result =
            place.ok("terminal", json!({"command": "sleep 600", "timeout": timeout})).await;
        assert_eq!(result["timed_out"], true, "{result}");
        assert_has(&result["output"], &format!("[Command timed out after {shown}s]"));
    }
    let job =
        place.ok("terminal", json!({"command": "read x", "background": true, "timeout": 0})).await;
    assert_eq!(job.get("notice"), None);
    let act = |action: &str, timeout: f64| {
        place.ok(
            "process",
            json!({"action": action, "session_id": job["session_id"], "timeout": timeout}),
        )
    };
    assert_eq!(act("wait", 0.5).await["timeout_note"], "The job still runs after 0.5 s.");
    act("close", 0.0).await;
    assert_eq!(act("wait", 0.0).await["status"], "exited");
    assert_has(&act("wait", 1e300).await["timeout_note"], "lowered to 77 s");
}

async fn a_large_state_is_kept(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    let set = "for n in $(seq 5000); do declare v$n=$n; done; export LAST=$v5000";
    errand.call("terminal", json!({"command": set})).await;
    assert_eq!(errand.call("terminal", json!({"command": "echo $v77"})).await["output"], "77");
    let code = "import os; print(os.environ['LAST'])";
    assert_eq!(errand.call("execute_code", json!({"code": code})).await["output"], "5000\n");
}

async fn the_command_runs_as_written(target: Target) {
    let place = Place::new(target).await;
    assert_eq!(place.sh("cat <<'END'\n$a & 'b'\nEND").await, "$a & 'b'");
    assert_eq!(place.sh("echo a; echo b >&2; echo c # comment").await, "a\nb\nc");
    assert_eq!(place.sh("cat; echo end").await, "end");
    assert_eq!(place.sh("exec 9>f 8>g; echo own >&9; cat f; A=kept").await, "own");
    assert_eq!(place.sh("echo $A; cat f g").await, "kept\nown");
    assert!(place.sh("set -x; echo a").await.ends_with("+ echo a\na"));
    assert_eq!(place.sh(&format!("echo {} | wc -c", "x".repeat(300_000))).await, "300001");
    let result = place.ok("terminal", json!({"command": "echo \"open"})).await;
    if target != Target::Busybox && place.sh("echo $((BASH_VERSINFO < 5))").await == "1" {
        // An old bash has its own exit code and line number for this.
        let own = place.sh("bash -c 'echo \"open' 2>/dev/null || echo $?").await;
        assert_eq!(result["exit_code"].to_string(), own);
        assert_has(&result["output"], "unexpected EOF");
    } else {
        assert_eq!(result["exit_code"], 2);
        assert_has(
            &result["output"],
            if target == Target::Busybox { "unterminated" } else { "line 1: unexpected EOF" },
        );
    }
    if target != Target::Busybox {
        assert_eq!(place.sh("echo $LINENO").await, place.sh("bash -c 'echo $LINENO'").await);
    }
}

async fn parallel_commands_merge_only_their_changes(target: Target) {
    let place = Place::new(target).await;
    place.sh("mkdir sub; export A=0 B=0 C=0").await;
    let meet =
        |me: &str, other: &str| format!("touch {me}; until [ -e {other} ]; do sleep .05; done");
    let (first, second) = (meet("1", "2") + "; A=1; cd sub", meet("2", "1") + "; B=2; unset C");
    tokio::join!(place.sh(&first), place.sh(&second));
    assert_eq!(place.sh("echo $A $B ${C-none} ${PWD##*/}").await, "1 2 none sub");
}

async fn a_command_that_leaves_no_dump_keeps_the_old_state(target: Target) {
    let place = Place::new(target).await;
    place.sh("A=old").await;
    for (command, code) in [("A=new; exec true", 0), ("A=new; kill -9 $$", -9)] {
        let result = place.ok("terminal", json!({"command": command})).await;
        assert_eq!((&result["exit_code"], &result["output"]), (&json!(code), &json!("")));
        assert_has(&result["notice"], "as before this command");
        assert_eq!(place.sh("echo $A").await, "old");
    }
}

async fn the_profiles_home_is_everywhere(target: Target) {
    let place = Place::with(target, &[("terminal.home_mode", json!("profile"))]).await;
    let mut errand = Served::start(place.errand()).await;
    let result = errand
        .call("terminal", json!({"command": "cd && [ ~ != \"$HERMES_REAL_HOME\" ] && pwd"}))
        .await;
    let home = text(&result["output"]);
    assert!(home.ends_with("/home") && result["exit_code"] == 0, "{result}");
    let job = errand
        .call("terminal", json!({"command": "printf %s \"$HOME\"", "background": true}))
        .await;
    assert_eq!(
        errand.call("process", json!({"action": "wait", "session_id": job["session_id"]})).await["output"],
        home
    );
    let code = "import os; print(os.environ['HOME'], end='')";
    assert_eq!(errand.call("execute_code", json!({"code": code})).await["output"], home);
    let own = std::fs::read(format!("/proc/{}/environ", errand.child.id().expect("it runs")))
        .expect("its environment");
    assert!(!String::from_utf8_lossy(&own).contains(&format!("HOME={home}")));
}

async fn a_leftover_does_not_hold_the_call_and_lives_on(target: Target) {
    let place = Place::new(target).await;
    let ticking =
        "(until [ -e stop ]; do echo tick; sleep .1; done; echo last && touch survived) & echo up";
    assert!(place.sh(ticking).await.lines().any(|line| line == "up"));
    place.sh("touch stop; until [ -e survived ]; do sleep .05; done").await;
}

async fn a_timeout_ends_the_whole_tree(target: Target) {
    let place = Place::new(target).await;
    let sleep = Sleeper::new();
    let command = format!(
        "echo so far; (trap '' TERM; {sleep}; touch late) & setsid sh -c '{sleep}; touch late' & wait"
    );
    let result = place.ok("terminal", json!({"command": command, "timeout": 2})).await;
    assert_eq!((&result["exit_code"], &result["timed_out"]), (&json!(124), &json!(true)));
    assert!(
        text(&result["output"]).starts_with("so far\n")
            && text(&result["output"]).ends_with("after 2s]"),
        "{result}"
    );
    assert!(!sleep.runs(&place).await && !place.holds("[ -e late ]").await);
}

async fn an_interrupt_ends_the_command(target: Target) {
    let place = Place::new(target).await;
    let (sleep, token) = (Sleeper::new(), CancellationToken::new());
    let call = place
        .call("terminal", json!({"command": format!("echo so far; {sleep}")}))
        .cancel_on(&token);
    let (result, ()) = tokio::join!(call.into_future(), async {
        sleep.started(&place).await;
        token.cancel();
    });
    assert_eq!(result["exit_code"], 130);
    assert_has(&result["output"], "so far\n");
    assert!(!sleep.runs(&place).await);

    // Dropping the call does as much.
    let call = place.call("terminal", json!({"command": sleep.to_string()})).into_future();
    tokio::select! {
        result = call => panic!("{result}"),
        () = sleep.started(&place) => sleep.gone(&place).await,
    }
}

async fn bytes_become_text_across_reads(target: Target) {
    let place = Place::new(target).await;
    assert_eq!(
        place.sh(r"printf 'a\377b \346\227'; sleep .3; printf '\245'").await,
        "a\u{fffd}b 日"
    );
    assert_eq!(place.sh(r"printf '\033[31mred\033[0m'").await, "red");
}

async fn huge_output_is_cut_and_stays_reachable(target: Target) {
    let place = Place::new(target).await;
    let mut errand = Served::start(place.errand()).await;
    errand.call("terminal", json!({"command": "true"})).await;
    let before = errand.peak_mb();
    let result = errand
        .call(
            "terminal",
            json!({"command": r"printf A; head -c 200000000 /dev/zero | tr '\0' x; printf Z"}),
        )
        .await;
    let output = text(&result["output"]);
    assert!(output.starts_with("Axx") && output.ends_with("xxZ") && output.len() <= 50_000);
    assert_has(&result["output"], "of 200000002 characters");
    assert!(errand.peak_mb() < before + 32, "{before} MB, then {}", errand.peak_mb());
    let page =
        errand.call("read_file", json!({"path": result["full_output_path"], "limit": 1})).await;
    assert!(text(&page["content"]).starts_with("1|Axx"), "{page}");
    assert!((8 << 20..9 << 20).contains(&page["file_size"].as_u64().expect("a size")));

    let result = place.ok("terminal", json!({"command": "seq 30000"})).await;
    let path = text(&result["full_output_path"]);
    assert!(place.holds(&format!("seq 30000 | cmp - {path}")).await);
    place.close().await.expect("it closes");
    assert!(!Place::new(target).await.holds(&format!("[ -e {path} ]")).await);
}

async fn a_pty_is_a_terminal(target: Target) {
    let place = Place::new(target).await;
    let command = r"test -t 0 && test -t 1 && stty size && cat && printf '10%%\r100%%\n' && A=kept";
    let result = place.ok("terminal", json!({"command": command, "pty": true})).await;
    assert_eq!(*result, json!({"output": "30 120\n100%", "exit_code": 0, "error": null}));
    assert_eq!(place.sh("echo $A; ! test -t 1").await, "kept");
}

async fn git_waits_for_no_pager_editor_or_password(target: Target) {
    let place = Place::new(target).await;
    let command = r"git init -q; git config user.name a; git config user.email a@example.com
        git config core.pager 'sleep 600'; git config core.editor 'sleep 600 #'
        git commit -q --allow-empty -m first; git commit -q --allow-empty --amend; git log --format=%s
        printf 'protocol=https\nhost=localhost\n' | git -c credential.helper= credential fill";
    let result = place.ok("terminal", json!({"command": command, "pty": true})).await;
    assert_has(&result["output"], "first\n");
    assert_has(&result["output"], "terminal prompts disabled");
}

async fn output_streams_as_it_comes(target: Target) {
    let place = Place::new(target).await;
    let shell = json!({"command": "printf early; until [ -e go ]; do sleep .05; done; rm go"});
    let script = json!({"code": "import os, time\nprint(end='early')\nwhile not os.path.exists('go'): time.sleep(.05)"});
    for (tool, arguments) in [("terminal", shell), ("execute_code", script)] {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(8);
        let (result, ()) =
            tokio::join!(place.call(tool, arguments).stream_to(sender).into_future(), async {
                assert_eq!(receiver.recv().await, Some(Output::Stdout("early".into())));
                place.raw("touch go", b"").await;
            });
        assert_eq!(result["output"], "early");
    }
}

async fn bad_calls_are_refused_at_once(target: Target) {
    let place = Place::new(target).await;
    for (arguments, cause) in [
        (json!({"command": "touch x\u{0}"}), "NUL"),
        (json!({"command": "touch x", "timeout": 601}), "600 s at most"),
        (json!({"command": "touch x", "timeout": "soon"}), "`timeout` must be a number"),
        (json!({"command": "touch x", "timeout": -0.5}), "`timeout` must be 0 or more"),
        (json!({"command": "touch x", "timeout": 1e300}), "600 s at most"),
        (json!({"command": "touch x", "workdir": "./".repeat(40_000)}), "path is over"),
        (json!({"cmd": "touch x"}), "needs the argument `command`"),
    ] {
        let result = place.call("terminal", arguments).await;
        assert_has(&result["error"], cause);
        assert_eq!((&result["exit_code"], &result["status"]), (&json!(-1), &json!("error")));
    }
    let result =
        place.ok("terminal", json!({"command": "ls", "timeout": "5", "colour": true})).await;
    assert_eq!(result["output"], "");
    assert_has(&result["notice"], "colour");
}
