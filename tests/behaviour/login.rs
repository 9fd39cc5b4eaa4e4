//! The login files.

use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::harness::{Extra, Place, assert_has, bare, capable, on};

pub fn add(suite: &mut Suite) {
    let with_bash = [capable(), bare()].concat();
    on!(
        suite,
        &[&with_bash[..], &[Target::Busybox]].concat(),
        init_files_are_read_once,
        no_login_alias_hides_a_program,
        a_file_that_hands_over_to_another_shell_is_read,
        a_file_that_exits_is_read_that_far,
        a_missing_init_file_is_named,
        slow_files_are_tried_again_at_the_next_command,
        files_that_stay_slow_are_given_up,
    );
    on!(suite, &with_bash, exec_still_redirects_and_replaces_subshells);
    on!(
        suite,
        &[Target::Local],
        login_files_are_read_as_a_login_shell_would,
        a_bashrc_that_execs_if_interactive_is_read
    );
}

/// A session with one init file, which starts in the session's directory.
async fn with_init(target: Target, content: &str, extra: Extra<'_>) -> Place {
    let maker = Place::new(target).await;
    maker.raw("cat >init", format!("cd {}\n{content}\n", maker.dir).as_bytes()).await;
    let own = [
        ("terminal.shell_init_files", json!([format!("{}/init", maker.dir)])),
        ("terminal.cwd", json!(maker.dir)),
    ];
    Place::with(target, &[&own, extra].concat()).await
}

async fn no_login_alias_hides_a_program(target: Target) {
    let aliases = "alias cat='cat -n' cd=false tool='echo alias' two='echo a\nls=b; echo b'";
    let place = with_init(target, aliases, &[]).await;
    assert_eq!(
        place.sh("cat >f <<E\nline\nE\ncd . && head f; tool; { two; }").await,
        "line\nalias\na\nb"
    );

    place.sh("mkdir bin; printf '#!/bin/sh\\necho program' >bin/tool; chmod +x bin/tool").await;
    place.sh("OLD=$PATH; PATH=$PWD/bin:$PATH").await;
    assert_eq!(place.sh("tool; { two; }").await, "program\na\nb");
    place.sh("PATH=$OLD").await;
    assert_eq!(place.sh("tool").await, "alias");

    place.sh("PATH=$PWD/bin:$PATH; alias tool='echo own' head='echo own'").await;
    assert_eq!(place.sh("tool; head").await, "own\nown");
}

async fn a_file_that_hands_over_to_another_shell_is_read(target: Target) {
    let place = with_init(target, "export A=1\nalias cat=false\nexec sh\nexport B=2", &[]).await;
    let result = place.ok("terminal", json!({"command": "echo $A $B | cat"})).await;
    assert_eq!(*result, json!({"output": "1 2", "exit_code": 0, "error": null}));
    assert_eq!(place.sh("exec echo replaced; echo not").await, "replaced");
}

async fn exec_still_redirects_and_replaces_subshells(target: Target) {
    let place = with_init(target, "echo text >f; exec 3<f; read A <&3", &[]).await;
    assert_eq!(place.sh("echo $A").await, "text");
    let place = with_init(target, "A=$(exec echo sub); run() { exec \"$@\"; }; exec sh", &[]).await;
    assert_eq!(place.sh("run echo $A; echo not").await, "sub");
}

async fn a_bashrc_that_execs_if_interactive_is_read(target: Target) {
    let home = Place::new(target).await;
    let bashrc = "case $- in *i*) ;; *) return ;; esac\nexport A=1\n[[ $- == *i* ]] && exec sh\n";
    home.raw("cat >.bashrc", bashrc.as_bytes()).await;
    let extra = [("$HOME", json!(home.dir)), ("terminal.auto_source_bashrc", json!(true))];
    let result =
        Place::with(target, &extra).await.ok("terminal", json!({"command": "echo $A"})).await;
    assert_eq!(*result, json!({"output": "1", "exit_code": 0, "error": null}));
}

async fn a_file_that_exits_is_read_that_far(target: Target) {
    for ending in ["exit", "quit() { exit 1; }; quit"] {
        let content = format!("A=1; PATH=/none; alias cat=false\n{ending}\nB=2");
        let place = with_init(target, &content, &[]).await;
        let result = place.ok("terminal", json!({"command": "echo $A $B | cat"})).await;
        assert_eq!(result["output"], "1");
        assert_has(&result["notice"], "ended the shell");
    }
}

async fn a_missing_init_file_is_named(target: Target) {
    let files = json!(["~/missing", "/dev/null", "/"]);
    let place = Place::with(target, &[("terminal.shell_init_files", files)]).await;
    let result = place.ok("terminal", json!({"command": "true"})).await;
    assert_has(&result["notice"], "cannot be read: ~/missing, /.");
    assert_eq!(place.ok("terminal", json!({"command": "true"})).await.get("notice"), None);
}

async fn slow_files_are_tried_again_at_the_next_command(target: Target) {
    let content = "[ -e quick ] || sleep 600\nexport A=login B=login; PATH=/login:$PATH";
    let place = with_init(target, content, &[("terminal.login_timeout", json!(5))]).await;
    let command = "touch quick; echo ${A-none}; B=own; PATH=/own:$PATH; cd /";
    let result = place.ok("terminal", json!({"command": command})).await;
    assert_eq!(result["output"], "none");
    assert_has(&result["notice"], "over 5 s (terminal.login_timeout)");
    let command = "echo $A $B $PWD; echo $PATH | cut -d: -f1,2";
    let result = place.ok("terminal", json!({"command": command})).await;
    assert_eq!(result["output"], "login own /\n/own:/login");
    assert_has(&result["notice"], "have now been read");
}

async fn files_that_stay_slow_are_given_up(target: Target) {
    let place = with_init(target, "sleep 600", &[("terminal.login_timeout", json!(0.5))]).await;
    let notice = async |command: &str| {
        let result = place.ok("terminal", json!({"command": command})).await;
        assert_eq!(result["exit_code"], 0, "{result}");
        result["notice"].clone()
    };
    assert_has(&notice("A=kept").await, "once more");
    assert_has(&notice("true").await, "commands run without them");
    assert_eq!(notice("[ $A = kept ]").await, json!(null));
}

async fn init_files_are_read_once(target: Target) {
    let maker = Place::new(target).await;
    let path = maker.sh("echo $PATH").await;
    maker
        .raw(
            "cat >init",
            format!("echo noise; echo >>{}/count; PATH=/opt/mine; MINE=1; cd /\n", maker.dir)
                .as_bytes(),
        )
        .await;
    let files = json!([format!("{}/init", maker.dir), "~/missing"]);
    let mut extra = vec![("terminal.shell_init_files", files)];
    extra.extend(
        (target == Target::Confined).then(|| ("terminal.confined_writable", json!([maker.dir]))),
    );
    let place = Place::with(target, &extra).await;
    let (first, second) = tokio::join!(place.sh("echo $MINE; pwd"), place.sh("echo $PATH"));
    assert_eq!(first, format!("1\n{}", place.dir));
    assert!(
        second.starts_with("/opt/mine:")
            && path.split(':').all(|dir| second.split(':').any(|kept| kept == dir))
    );
    assert_eq!(maker.raw("cat count", b"").await, b"\n");
}

async fn login_files_are_read_as_a_login_shell_would(target: Target) {
    let home = Place::new(target).await;
    let bashrc = "case $- in *i*) ;; *) return ;; esac\nexport RC_API_KEY=1 RC=$RC+\nalias rm='rm -i' ll='echo listed'\nnvm() { echo nvm; }\n";
    home.raw("cat >.bashrc; echo '. ~/.bashrc; export FROM=profile' >.profile", bashrc.as_bytes())
        .await;
    let extra = [("$HOME", json!(home.dir)), ("terminal.auto_source_bashrc", json!(true))];
    let place = Place::with(target, &extra).await;
    let command = "echo $FROM $RC ${RC_API_KEY-withheld} $GIT_PAGER; ll; nvm; touch x; rm x; ls";
    assert_eq!(place.sh(command).await, "profile + withheld cat\nlisted\nnvm");
    place.admit_variables(["RC_API_KEY"]);
    assert_eq!(
        place.py("import os; print(os.environ['RC_API_KEY'], 'RC' in os.environ)").await,
        "1 True\n"
    );

    home.raw("echo 'kill -9 $$' >.profile", b"").await;
    let result =
        Place::with(target, &extra).await.ok("terminal", json!({"command": "echo works"})).await;
    assert_eq!(result["output"], "works");
    assert_has(&result["notice"], "auto_source_bashrc");
}
