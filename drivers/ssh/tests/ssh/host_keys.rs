//! `known_hosts`.

use errand_fixtures::{Sshd, SshdOptions};

use crate::client::{Client, server};

crate::tests![
    a_new_host_is_recorded_once_where_openssh_finds_it,
    a_changed_key_is_refused_and_the_remedy_works,
    strict_checking_refuses_a_new_host,
    every_form_of_entry_is_recognised,
    a_revoked_key_is_refused,
    a_file_of_revoked_keys_is_honoured_or_refused,
    the_configs_limits_on_trust_hold,
    an_authority_vouches_only_for_the_names_that_it_signed,
    an_expired_host_certificate_is_refused,
];

async fn host_key(kind: &str) -> String {
    server().await.run(&format!("cat /etc/ssh/ssh_host_{kind}_key.pub")).await
}

async fn strict_client() -> (Client, String) {
    let sshd = server().await;
    let mut client = Client::of(sshd);
    client.set("terminal.ssh_host_key_checking", "strict");
    (client, format!("[127.0.0.1]:{}", sshd.port))
}

async fn a_new_host_is_recorded_once_where_openssh_finds_it() {
    let sshd = server().await;
    for hash in ["yes", "no"] {
        let client = Client::of(sshd);
        client.write("config", &format!("HashKnownHosts {hash}"));
        client.write("known_hosts", "# no newline");
        let (first, second) = tokio::join!(client.logs_in(), client.logs_in());
        assert!([first, second].concat().concat().contains("is a new host"));
        let recorded = client.read("known_hosts");
        assert_eq!(recorded.lines().count(), 2, "{recorded}");
        assert_eq!(recorded.contains("|1|"), hash == "yes");
        let found =
            client.sh(&format!("ssh-keygen -f known_hosts -F [127.0.0.1]:{}", sshd.port)).await;
        assert!(found.contains(host_key("ed25519").await.split(' ').nth(1).expect("a key")));
        assert_eq!(client.logs_in().await, [""; 0]);
    }
}

async fn a_changed_key_is_refused_and_the_remedy_works() {
    let sshd = server().await;
    let client = Client::of(sshd);
    client.write("config", "StrictHostKeyChecking no");
    let other = sshd.run("cat /users.pub").await;
    let known = format!("\n[127.0.0.1]:{} {other}", sshd.port);
    client.write("known_hosts", &known);
    let error = client.fails_with(&["has changed", "known_hosts:2"]).await;
    assert_eq!(client.read("known_hosts"), known);
    client.sh(error.split_once("run: ").expect("a remedy").1).await;
    client.logs_in().await;
}

async fn strict_checking_refuses_a_new_host() {
    let (by_setting, _) = strict_client().await;
    let by_config = Client::of(server().await);
    by_config.write("config", "StrictHostKeyChecking yes");
    for client in [by_setting, by_config] {
        client.fails_with(&["not a known host", "SHA256:", "accept-new"]).await;
        assert_eq!(client.read("known_hosts"), "");
    }
}

async fn every_form_of_entry_is_recognised() {
    let (client, name) = strict_client().await;
    let (ed25519, other) = (host_key("ed25519").await, server().await.run("cat /users.pub").await);
    for known in [
        format!("{name} {}", host_key("ecdsa").await),
        format!("{name} {}", host_key("rsa").await),
        format!("junk\n{name} {other}elsewhere,[127.0.0.?]:* {ed25519}"),
        format!("127.0.0.1 {ed25519}"),
    ] {
        client.write("known_hosts", &known);
        client.logs_in().await;
    }
    client.write("known_hosts", &format!("{name} {ed25519}"));
    client.sh("ssh-keygen -H -f known_hosts").await;
    client.logs_in().await;

    client.write("known_hosts", &format!("[127.*]:*,!{name} {ed25519}127.0.0.1 {other}"));
    client.fails_with(&["not a known host"]).await;
    client.write("config", "HostKeyAlias pet\nUserKnownHostsFile ~/.ssh/none %d/.ssh/pets");
    client.write("pets", &format!("pet {ed25519}"));
    client.logs_in().await;
}

async fn a_revoked_key_is_refused() {
    let (client, name) = strict_client().await;
    let (key, ca) = (host_key("ed25519").await, server().await.run("cat /ca.pub").await);
    for known in
        [format!("{name} {key}@revoked * {key}"), format!("@cert-authority * {ca}@revoked * {ca}")]
    {
        client.write("known_hosts", &known);
        client.fails_with(&["is revoked", "known_hosts:2"]).await;
    }
}

async fn a_file_of_revoked_keys_is_honoured_or_refused() {
    let client = Client::of(server().await);
    client.write("config", "RevokedHostKeys ~/.ssh/revoked");
    let refusal = async || client.open().await.err().expect("a refusal").to_string();
    assert!(refusal().await.contains("make it readable"));
    client.write("revoked", &server().await.run("cat /users.pub").await);
    client.logs_in().await;
    client.write("revoked", &format!("# stolen\n{}", host_key("ed25519").await));
    client.fails_with(&["is revoked", "revoked:2"]).await;
    client.sh("mv revoked keys; ssh-keygen -q -k -f revoked keys").await;
    assert!(refusal().await.contains("terminal.ssh_client"));
}

async fn the_configs_limits_on_trust_hold() {
    let client = Client::of(server().await);
    client.write("config", "HostKeyAlgorithms rsa-sha2-*\nRequiredRSASize 3072");
    client.fails_with(&["RequiredRSASize"]).await;
    client.write("config", "HostKeyAlgorithms ecdsa-sha2-nistp256");
    client.logs_in().await;
    assert!(client.read("known_hosts").contains(" ecdsa-sha2-nistp256 "));
    client.write("config", "AddressFamily inet6");
    client.fails_with(&["AddressFamily"]).await;

    let authority = server().await.run("cat /ca.pub").await;
    client.write("known_hosts", &format!("@cert-authority * {authority}"));
    client.write("config", "CASignatureAlgorithms -ssh-ed25519");
    client.fails_with(&["CASignatureAlgorithms"]).await;
}

async fn an_authority_vouches_only_for_the_names_that_it_signed() {
    let (client, _) = strict_client().await;
    let sshd = server().await;
    client.write("known_hosts", &format!("@cert-authority * {}", sshd.run("cat /users.pub").await));
    client.fails_with(&["not signed by a known authority"]).await;
    client.write("known_hosts", &format!("@cert-authority * {}", sshd.run("cat /ca.pub").await));
    client.logs_in().await;
    client.write("config", "HostKeyAlias another");
    client.fails_with(&["is for another name"]).await;
}

async fn an_expired_host_certificate_is_refused() {
    let sshd = Sshd::start(SshdOptions::default()).await;
    let expired = include_str!("enrich.sh").replace("-I host", "-I host -V 20200101:20200102");
    sshd.run(&expired).await;
    let client = Client::of(&sshd);
    client.write("known_hosts", &format!("@cert-authority * {}", sshd.run("cat /ca.pub").await));
    client.fails_with(&["has expired"]).await;
}
