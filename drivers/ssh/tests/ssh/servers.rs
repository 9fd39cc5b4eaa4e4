//! Servers and accounts that differ from the usual.

use std::sync::Arc;

use errand_core::{Backend, Exit, PtySize, Stdin};
use errand_fixtures::{Sshd, SshdOptions};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::{Client, output, sh};

crate::tests![
    the_login_shell_may_be_fish,
    the_login_shell_may_be_csh,
    rc_files_may_print,
    dropbear_serves,
    a_server_may_insist_on_one_algorithm,
    two_sessions_serve_fifty_parallel_calls,
    a_server_with_no_sessions_is_an_error,
];

async fn both_layers(sshd: &Sshd) -> [Arc<dyn Backend>; 2] {
    let resident = Client::of(sshd).backend().await;
    let bare = Client::of(sshd).set("terminal.resident", "false").backend().await;
    assert!(resident.capabilities().resident && !bare.capabilities().resident);
    [resident, bare]
}

/// Awkward text, every byte and a terminal all get through, with nothing added.
async fn works(sshd: &Sshd) {
    for backend in both_layers(sshd).await {
        assert_eq!(
            output(&backend, r#"printf '%s\n' 'a!b \\ "$c" (d)' "it's""#).await,
            "a!b \\\\ \"$c\" (d)\nit's\n"
        );

        let mut request = sh("cat");
        request.stdin = Stdin::Piped;
        let mut cat = backend.exec(request).await.expect("cat starts");
        let sent: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
        let (mut stdin, mut back) = (cat.stdin.take().expect("a pipe"), Vec::new());
        let send = async {
            stdin.write_all(&sent).await?;
            stdin.shutdown().await
        };
        tokio::try_join!(send, cat.stdout.read_to_end(&mut back)).expect("the bytes flow");
        assert!(back == sent);

        let mut request = sh("test -t 0 && stty size");
        request.pty = Some(PtySize { rows: 31, cols: 99 });
        let mut stty = backend.exec(request).await.expect("a terminal");
        let mut size = String::new();
        stty.stdout.read_to_string(&mut size).await.expect("text");
        assert_eq!((&*size, stty.control.wait().await.exit), ("31 99\r\n", Exit::Code(0)));
        backend.close().await.expect("it closes");
    }
}

async fn with_shell(shell: &str, rc_file: &str) {
    let sshd = Sshd::start(SshdOptions { shell: Some(shell.into()), config: Vec::new() }).await;
    let rc = r#"printf 'Welcome\nand no newline'; sh -c 'echo warning >&2'"#;
    let rc = errand_core::quote(rc);
    sshd.run(&format!(
        "cd /home/agent; mkdir -p .config/fish; printf '%s\\n' {rc} >{rc_file}; chown -R agent ."
    ))
    .await;
    works(&sshd).await;
}

async fn the_login_shell_may_be_fish() {
    with_shell("/usr/bin/fish", ".config/fish/config.fish").await;
}

async fn the_login_shell_may_be_csh() {
    with_shell("/usr/bin/tcsh", ".cshrc").await;
}

async fn rc_files_may_print() {
    with_shell("/bin/bash", ".bashrc").await;
}

async fn dropbear_serves() {
    works(&Sshd::start_dropbear().await).await;
}

async fn a_server_may_insist_on_one_algorithm() {
    for kex in [
        "ecdh-sha2-nistp256",
        "ecdh-sha2-nistp384",
        "ecdh-sha2-nistp521",
        "sntrup761x25519-sha512@openssh.com",
    ] {
        let config = vec![format!("KexAlgorithms {kex}"), "Ciphers aes128-gcm@openssh.com".into()];
        Client::of(&Sshd::start(SshdOptions { config, shell: None }).await).logs_in().await;
    }
}

async fn two_sessions_serve_fifty_parallel_calls() {
    let sshd = Sshd::start(SshdOptions { config: vec!["MaxSessions 2".into()], shell: None }).await;
    for backend in both_layers(&sshd).await {
        // None ends before all have begun, so to queue them would deadlock.
        let dir = &backend.facts().scratch_dir;
        let meet = |n| {
            format!(
                "cd {dir}; : >here.{n}; until set -- here.*; [ $# = 50 ]; do sleep 1; done; echo {n}"
            )
        };
        let commands: Vec<_> = (0..50).map(meet).collect();
        let answers = join_all(commands.iter().map(|command| output(&backend, command))).await;
        assert_eq!(answers, (0..50).map(|n| format!("{n}\n")).collect::<Vec<_>>());
    }
}

async fn a_server_with_no_sessions_is_an_error() {
    let sshd = Sshd::start(SshdOptions { config: vec!["MaxSessions 0".into()], shell: None }).await;
    Client::of(&sshd).fails_with(&["allows no sessions"]).await;
}
