//! `~/.ssh/config`, jump hosts and proxy commands.

use errand_fixtures::{Sshd, settings_from};

use crate::client::{Client, output, server};

crate::tests![
    an_alias_is_enough,
    settings_beat_the_ssh_config,
    jump_hosts_are_passed_in_order,
    a_jump_host_that_cannot_forward_is_named,
    a_proxy_command_carries_the_connection,
    a_proxy_command_that_fails_is_quoted,
    the_documented_config_works_as_printed,
];

/// `gate` is the server as the host sees it. Port 22 on loopback is the server as it sees itself.
fn gate(sshd: &Sshd) -> String {
    let (port, key) = (sshd.port, sshd.key.display());
    format!(
        "Host gate\n Port {port}\nHost *\n HostName 127.0.0.1\n User agent\n IdentityFile {key}\n"
    )
}

async fn an_alias_is_enough() {
    let sshd = server().await;
    let client = Client::of_alias(sshd);
    client.write("config", "Include *.conf\nHost *\n User nobody");
    client.write("a.conf", &gate(sshd).replace("Host gate", "Host b?x !gate"));
    client.logs_in().await;
    let provider = (errand_ssh::DRIVER.build)(&settings_from(client.config)).expect("valid");
    assert_eq!(
        provider.endpoint().await.expect("a route"),
        format!("agent@127.0.0.1:{}", sshd.port)
    );
}

async fn settings_beat_the_ssh_config() {
    let client = Client::of(server().await);
    client.write("config", "User nobody\nIdentityFile ~/.ssh/absent");
    client.logs_in().await;
}

async fn jump_hosts_are_passed_in_order() {
    let sshd = server().await;
    let client = Client::of_alias(sshd);
    client.write("config", &format!("Host box\n ProxyJump gate,agent@inner:22\n{}", gate(sshd)));
    let backend = client.backend().await;
    assert!(output(&backend, "echo $SSH_CONNECTION").await.ends_with(" 127.0.0.1 22\n"));
    assert_eq!(output(&backend, "yes | head -c 20000000").await.len(), 20_000_000);
    assert_eq!(client.read("known_hosts").lines().count(), 2, "one for each port");
}

async fn a_jump_host_that_cannot_forward_is_named() {
    let sshd = server().await;
    let client = Client::of_alias(sshd);
    client.write("config", &format!("Host box\n ProxyJump gate\n Port 23\n{}", gate(sshd)));
    client.fails_with(&["cannot reach agent@127.0.0.1:23", "jump host could not forward"]).await;
}

async fn a_proxy_command_carries_the_connection() {
    let sshd = server().await;
    let client = Client::of_alias(sshd);
    let command = "ssh -F %d/.ssh/config -o UserKnownHostsFile=%d/seen -o StrictHostKeyChecking=accept-new -o IdentityAgent=none -W %h:%p gate";
    client.write("config", &format!("Host box\n ProxyCommand {command}\n{}", gate(sshd)));
    let backend = client.backend().await;
    assert!(output(&backend, "echo $SSH_CONNECTION").await.ends_with(" 127.0.0.1 22\n"));
}

async fn a_proxy_command_that_fails_is_quoted() {
    let client = Client::of(server().await);
    client.write("config", "ProxyCommand sh -c 'echo token expired for %r >&2'");
    client.fails_with(&["ProxyCommand", "token expired for agent"]).await;
}

async fn the_documented_config_works_as_printed() {
    let page = include_str!("../../../../docs/backends/ssh.md");
    let block = |language: &str| {
        let (_, rest) = page.split_once(&format!("```{language}\n")).expect("an example");
        rest.split_once("```").expect("its end").0
    };
    let sshd = server().await;
    let mut client = Client::of_alias(sshd);
    for (name, value) in block("yaml").lines().filter_map(|line| line.trim().split_once(": ")) {
        client.set(&format!("terminal.{name}"), value);
    }
    // Only the places change: both hosts are the test server.
    let places =
        format!("Host gate.example.org\n Port {}\nHost *\n HostName 127.0.0.1\n", sshd.port);
    client.write("config", &(places + block("ssh-config")));
    client.write("id_ed25519", &sshd.run("cat /client_key").await);
    client.logs_in().await;
}
