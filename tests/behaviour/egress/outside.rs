//! The servers of `servers.py`, and sessions whose proxy leads to some of them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use errand::backend::random_hex;
use errand_fixtures::{Target, sandbox_name, scratch_dir};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::harness::{Extra, Place};

pub struct Outside {
    pub token: String,
    pub dir: PathBuf,
    ports: HashMap<String, u16>,
    _servers: Child,
}

/// A new directory with a CA in `ca.pem`, and a certificate of its in `server.pem`.
pub fn certified_directory() -> PathBuf {
    let dir = scratch_dir(&format!("outside-{}", random_hex(8)));
    let key = || KeyPair::generate().expect("a key");
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.distinguished_name.push(DnType::CommonName, "The test's CA");
    let (issuer, own) = (CertifiedIssuer::self_signed(params, key()).expect("a CA"), key());
    let names = ["127.0.0.2", "192.0.2.1", "site.test", "secret.test", "front.test"];
    let params = CertificateParams::new(names.map(String::from)).expect("names");
    let certificate = params.signed_by(&own, &issuer).expect("a certificate");
    std::fs::write(dir.join("ca.pem"), issuer.pem()).expect("a file");
    std::fs::write(dir.join("server.pem"), certificate.pem() + &own.serialize_pem())
        .expect("a file");
    dir
}

/// What reached the server of this name in that directory, a line each.
pub fn seen_in(dir: &Path, server: &str) -> Vec<String> {
    let all = std::fs::read_to_string(dir.join("seen")).expect("the record");
    all.lines()
        .filter_map(|line| line.strip_prefix(server)?.strip_prefix(' '))
        .map(Into::into)
        .collect()
}

impl Outside {
    pub async fn start() -> Self {
        let (dir, token) = (certified_directory(), format!("to+/{}", random_hex(30)));
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("servers.py")]).arg(&dir).arg(&token).kill_on_drop(true);
        let mut servers =
            python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("python3");
        let mut lines = BufReader::new(servers.stdout.take().expect("a pipe")).lines();
        let ports = lines.next_line().await.expect("output").expect("the ports");
        Self { token, dir, ports: serde_json::from_str(&ports).expect("JSON"), _servers: servers }
    }

    /// Puts each server's address in place of its name in angle brackets.
    pub fn fill(&self, text: &str) -> String {
        self.ports.iter().fold(text.into(), |text, (name, port)| {
            let text = text.replace(&format!("<{name}>"), &format!("127.0.0.2:{port}"));
            text.replace(&format!("<{name} port>"), &port.to_string())
        })
    }

    /// What reached the server of this name, a line each.
    pub fn seen(&self, server: &str) -> Vec<String> {
        seen_in(&self.dir, server)
    }

    /// `tls` gets the secret, `closed` is not allowed, and the rest are. `extra` is filled.
    pub async fn place(&self, target: Target, extra: Extra<'_>) -> Place {
        let usual = [
            ("egress.allow", json!(["<plain>", "<other>", "<other_tls>"])),
            ("egress.secrets", json!({"API_TOKEN": {"hosts": ["<tls>"]}})),
            ("$API_TOKEN", json!(self.token)),
            ("$SSL_CERT_FILE", json!(self.dir.join("ca.pem"))),
            ("terminal.container_persistent", json!(false)),
            ("terminal.sandbox", json!(sandbox_name(&format!("egress-{}", &self.token[4..12])))),
        ];
        let fill =
            |value: &Value| serde_json::from_str(&self.fill(&value.to_string())).expect("JSON");
        let entries =
            Vec::from_iter(usual.iter().chain(extra).map(|(name, value)| (*name, fill(value))));
        let place = Place::with(target, &entries).await;
        place.raw("cat >client.py", include_bytes!("client.py")).await;
        place
    }

    /// Runs a script that has all of `client.py`.
    pub async fn run(&self, place: &Place, code: &str) -> errand::ToolResult {
        let code = format!("exec(open('client.py').read())\n{}", self.fill(code));
        let result = place.call("execute_code", json!({"code": code})).await;
        assert_eq!(result["status"], "success", "{result}");
        result
    }
}
