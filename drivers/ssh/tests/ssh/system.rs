//! `terminal.ssh_client: system`, and the failures of the built-in client that point to it.

use std::sync::{Arc, Mutex};

use errand_core::{Exit, OpenRequest};
use errand_fixtures::{Sshd, SshdOptions, Target, eventually, settings_from};

use crate::client::{Client, output, server, sh};

crate::tests![
    a_second_factor_is_asked_for_once,
    a_failed_login_gives_what_ssh_said,
    options_for_a_persons_session_do_not_get_in_the_way,
    closing_leaves_the_users_master_and_no_ssh,
    a_server_that_stops_is_lost,
    the_ssh_that_carries_the_calls_is_out_of_ctrl_cs_reach,
    a_banner_shows_while_a_login_waits,
];

fn through_ssh(sshd: &Sshd) -> Client {
    Client { config: sshd.config_for_system_ssh(), home: sshd.home.clone() }
}

async fn with_config(lines: &[&str]) -> Sshd {
    let config = lines.iter().map(|line| line.to_string()).collect();
    Sshd::start(SshdOptions { config, shell: None }).await
}

async fn a_second_factor_is_asked_for_once() {
    let both = ["AuthenticationMethods publickey,password", "PasswordAuthentication yes"];
    let sshd = with_config(&both).await;
    let askpass = sshd.set_password().await;
    Client::of(&sshd).fails_with(&["was not enough", "terminal.ssh_client to system"]).await;

    let mut client = through_ssh(&sshd);
    client.set("$SSH_ASKPASS", &askpass.to_string_lossy()).set("$SSH_ASKPASS_REQUIRE", "force");
    let backend = client.set("terminal.resident", "false").backend().await;
    for _ in 0..3 {
        assert_eq!(output(&backend, "id -un").await, "agent\n");
    }
    assert_eq!(std::fs::read(sshd.home.join("asked")).expect("it was asked"), b"\n");

    // A path for a master is no master.
    std::fs::write(sshd.home.join("ssh_config"), "ControlPath /tmp/errand-test-no-master-%C\n")
        .expect("a writable home");
    assert_eq!(output(&client.backend().await, "id -un").await, "agent\n");
    assert_eq!(std::fs::read(sshd.home.join("asked")).expect("it was asked"), b"\n\n");
}

async fn a_failed_login_gives_what_ssh_said() {
    let mut client = through_ssh(server().await);
    client.set("terminal.ssh_user", "nobody");
    client.fails_with(&["nobody@127.0.0.1", "Permission denied", "ControlMaster"]).await;
    client.set("$PATH", "/nonexistent").fails_with(&["Install OpenSSH's client"]).await;
}

async fn options_for_a_persons_session_do_not_get_in_the_way() {
    let sshd = with_config(&[]).await;
    let config = "RequestTTY force\nRemoteCommand tmux\nExitOnForwardFailure yes\n\
                  LocalForward /nonexistent/socket 127.0.0.1:1\nControlMaster auto\n";
    std::fs::write(sshd.home.join("ssh_config"), config).expect("a writable home");
    through_ssh(&sshd).logs_in().await;
    assert!(sshd.home.join("known 100%").exists());
}

async fn closing_leaves_the_users_master_and_no_ssh() {
    let client = Client { config: Target::SshMaster.config().await, home: Default::default() };
    client.logs_in().await;
    client.logs_in().await;

    let sshd = with_config(&[]).await;
    through_ssh(&sshd).logs_in().await;
    let is_over = || async { sshd.run("pgrep -u agent").await.is_empty() };
    eventually("the login ends", is_over).await;
}

/// The client of a control socket ends at SIGINT, whatever it was started with.
async fn the_ssh_that_carries_the_calls_is_out_of_ctrl_cs_reach() {
    let sshd = with_config(&[]).await;
    let _backend = through_ssh(&sshd).backend().await;
    let listing = std::process::Command::new("ps")
        .args(["-ww", "-eo", "pid=,sid=,args="])
        .output()
        .expect("ps runs");
    let (listing, home) = (String::from_utf8_lossy(&listing.stdout), sshd.home.to_string_lossy());
    let client = listing.lines().find(|it| it.contains(&*home) && it.contains("ControlMaster=no"));
    let ids = Vec::from_iter(client.expect("it runs").split_whitespace().take(2));
    assert_eq!(ids[0], ids[1], "it leads no session of its own");
}

async fn a_server_that_stops_is_lost() {
    let sshd = with_config(&[]).await;
    let backend = through_ssh(&sshd).backend().await;
    let sleeper = backend.exec(sh("sleep 600")).await.expect("it starts");
    sshd.stop().await;
    assert_eq!(sleeper.control.wait().await.exit, Exit::Lost);
}

async fn a_banner_shows_while_a_login_waits() {
    let wait = "AuthorizedKeysCommand /bin/sleep 3";
    let lines =
        ["Banner /banner", "AuthorizedKeysFile none", wait, "AuthorizedKeysCommandUser nobody"];
    let sshd = with_config(&lines).await;
    sshd.run("echo To log in, visit https://login.example/a1 >/banner").await;
    // OpenSSH sends the banner with its first refusal, so the wait comes with a second key.
    let built_in = Client::of(&sshd);
    built_in
        .sh("ssh-keygen -q -N '' -t ed25519 -f second; echo IdentityFile ~/.ssh/second >config")
        .await;
    for client in [built_in, through_ssh(&sshd)] {
        let (settings, shown) = (settings_from(client.config), Arc::new(Mutex::new(String::new())));
        let (mut request, sink) = (OpenRequest::new(&settings).expect("valid"), shown.clone());
        request.progress = Arc::new(move |step| *sink.lock().expect("no panic") += &step.task);
        let provider = (errand_ssh::DRIVER.build)(&settings).expect("valid");
        let error = provider.open(&request).await.err().expect("no key is known").to_string();
        for text in [error, shown.lock().expect("no panic").clone()] {
            assert!(text.contains("visit https://login.example/a1"), "{text}");
        }
    }
}
