//! Keys, certificates and the agent.

use std::process::Stdio;

use errand_fixtures::{Sshd, SshdOptions, eventually};
use tokio::process::{Child, Command};

use crate::client::{Client, server};

crate::tests![
    each_kind_of_default_key_works,
    a_refused_key_is_named_with_the_remedy,
    an_encrypted_key_takes_its_passphrase_from_a_variable,
    the_agent_signs_for_an_encrypted_key,
    a_named_key_goes_before_a_crowded_agent,
    a_certificate_works_from_a_file_and_from_the_agent,
    a_server_that_wants_a_second_factor_is_an_error_and_no_prompt,
];

async fn keyless() -> Client {
    let mut client = Client::of(server().await);
    client.set("terminal.ssh_key", "");
    client
}

async fn start_agent(client: &mut Client) -> Child {
    let socket = client.home.join("agent");
    let mut agent = Command::new("ssh-agent");
    agent.arg("-D").arg("-a").arg(&socket).stdout(Stdio::null()).kill_on_drop(true);
    let agent = agent.spawn().expect("ssh-agent starts");
    eventually("the agent listens", || async {
        tokio::net::UnixStream::connect(&socket).await.is_ok()
    })
    .await;
    client.set("$SSH_AUTH_SOCK", &socket.to_string_lossy());
    agent
}

async fn each_kind_of_default_key_works() {
    for (name, options) in [
        ("id_ed25519", "-t ed25519"),
        ("id_ecdsa", "-t ecdsa"),
        ("id_rsa", "-t rsa -b 2048 -m PEM"),
    ] {
        let mut client = keyless().await;
        client.set("$SSH_AUTH_SOCK", "/an/agent/that/is/gone");
        client.authorized_key(server().await, name, options).await;
        client.logs_in().await;
    }
}

async fn a_refused_key_is_named_with_the_remedy() {
    let client = keyless().await;
    client.fails_with(&["there is no key", "terminal.ssh_key"]).await;
    client.sh("ssh-keygen -q -N '' -t ed25519 -f id_ed25519; echo junk >id_rsa").await;
    let parts = [
        "agent@127.0.0.1",
        "id_ed25519 was refused",
        "id_rsa is not a private key",
        "authorized_keys",
    ];
    client.fails_with(&parts).await;
}

async fn an_encrypted_key_takes_its_passphrase_from_a_variable() {
    for format in ["-t ed25519", "-t rsa -b 2048 -m PEM", "-t ecdsa -m PKCS8"] {
        let mut client = keyless().await;
        client
            .authorized_key(server().await, "locked", &format!("{format} -N 'open sesame'"))
            .await;
        client.set("terminal.ssh_key", "~/.ssh/locked");
        client.fails_with(&["is encrypted", "ssh-add", "SSH_KEY_PASSPHRASE"]).await;
        let error = client
            .set("$SSH_KEY_PASSPHRASE", "open barley")
            .fails_with(&["does not open it"])
            .await;
        assert!(!error.contains("barley"));
        client.set("$SSH_KEY_PASSPHRASE", "open sesame").logs_in().await;
    }
}

async fn the_agent_signs_for_an_encrypted_key() {
    let mut client = keyless().await;
    let _agent = start_agent(&mut client).await;
    client.authorized_key(server().await, "work", "-t rsa -b 2048").await;
    client.sh("ssh-add work; ssh-keygen -p -a 1 -P '' -N secret -f work").await;
    client.logs_in().await;
    client.write("config", "IdentitiesOnly yes");
    client.fails_with(&["there is no key"]).await;
    for file in ["work", "work.pub"] {
        client.write("config", &format!("IdentitiesOnly yes\nIdentityFile ~/.ssh/{file}"));
        client.logs_in().await;
    }
    client.write("config", "IdentityAgent ~/agent");
    client.set("$SSH_AUTH_SOCK", "").logs_in().await;
}

async fn a_named_key_goes_before_a_crowded_agent() {
    let mut client = Client::of(server().await);
    let _agent = start_agent(&mut client).await;
    client
        .sh("for k in a b c d e f g h; do ssh-keygen -q -N '' -t ed25519 -f $k; ssh-add $k; done")
        .await;
    client.logs_in().await;
    client.set("terminal.ssh_key", "").fails_with(&["too many keys", "terminal.ssh_key"]).await;
}

async fn a_certificate_works_from_a_file_and_from_the_agent() {
    let mut client = keyless().await;
    client.write("ca", &server().await.run("cat /users").await);
    client.sh("chmod 600 ca; ssh-keygen -q -N '' -t ed25519 -f id_ed25519").await;
    client.fails_with(&["was refused"]).await;
    client.sh("ssh-keygen -q -s ca -I me -n agent id_ed25519.pub").await;
    client.logs_in().await;

    client
        .sh("ssh-keygen -q -N '' -t rsa -b 2048 -f rsa; ssh-keygen -q -s ca -I me -n agent rsa.pub")
        .await;
    client.sh("mv rsa-cert.pub signed").await;
    client.write("config", "IdentityFile ~/.ssh/rsa\nCertificateFile ~/.ssh/signed");
    client.logs_in().await;

    let _agent = start_agent(&mut client).await;
    client.sh("ssh-add id_ed25519; rm config id_ed25519*").await;
    client.logs_in().await;
}

async fn a_server_that_wants_a_second_factor_is_an_error_and_no_prompt() {
    let config = ["PasswordAuthentication yes", "AuthenticationMethods publickey,password"];
    let sshd =
        Sshd::start(SshdOptions { config: config.map(Into::into).into(), shell: None }).await;
    Client::of(&sshd).fails_with(&["was not enough", "a password or a code"]).await;
}
