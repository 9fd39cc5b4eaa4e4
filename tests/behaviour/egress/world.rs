//! The small internet of `world/world.py`, and programs that run in it, with a sandbox or without.

use std::path::PathBuf;
use std::process::Stdio;

use errand::backend::random_hex;
use errand_fixtures::{Config, Target, cache_dir, sandbox_name};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::outside::{certified_directory, seen_in};
use crate::harness::{Extra, binary, config_file, finish};

pub const NOBODY: &str = "65534";
const FILES: [(&str, &str); 6] = [
    ("servers.py", include_str!("servers.py")),
    ("world.py", include_str!("world/world.py")),
    ("clients.sh", include_str!("world/clients.sh")),
    ("Fetch.java", include_str!("world/Fetch.java")),
    ("pipe.py", include_str!("world/pipe.py")),
    ("ways.py", include_str!("world/ways.py")),
];
/// The variables by which a user would have each client trust the world's CA.
const TRUST: &str = "SSL_CERT_FILE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO CARGO_HTTP_CAINFO \
    NODE_EXTRA_CA_CERTS GRPC_DEFAULT_SSL_ROOTS_FILE_PATH";

pub struct World {
    pub dir: PathBuf,
    pub token: String,
    process: Child,
}

pub fn missing(target: Target) -> Option<String> {
    let is_ready = cache_dir().join("network-clients.recipe").exists()
        && cache_dir().join("debian.dir.recipe").exists()
        && rustix::process::geteuid().is_root();
    let why = errand_fixtures::left_to_the_full_run().or_else(|| target.missing());
    why.or(
        (!is_ready).then(|| "the network's real clients need root, and scripts/test --all".into())
    )
}

pub fn tools() -> PathBuf {
    cache_dir().join("network-clients")
}

impl World {
    pub async fn start() -> Self {
        let (dir, token) = (certified_directory(), format!("ghp_{}", random_hex(44)));
        for (name, text) in FILES {
            std::fs::write(dir.join(name), text).expect("a file");
        }
        // A plain user cannot reach the build directory.
        let copy = dir.join("errand");
        std::fs::hard_link(binary(), &copy)
            .or_else(|_| std::fs::copy(binary(), &copy).map(drop))
            .expect("a copy");
        let mut command = Command::new("unshare");
        command
            .args(["--net", "--mount"])
            .arg(tools().join("bin/python3"))
            .arg(dir.join("world.py"));
        command.arg(&dir).arg(&token).arg(cache_dir()).kill_on_drop(true);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("unshare");
        let mut lines = BufReader::new(process.stdout.take().expect("a pipe")).lines();
        lines.next_line().await.expect("output").expect("the world starts");
        Self { dir, token, process }
    }

    pub fn seen(&self, server: &str) -> Vec<String> {
        seen_in(&self.dir, server)
    }

    pub fn path(&self, name: &str) -> String {
        self.dir.join(name).to_string_lossy().into()
    }

    /// The variables that a user of the clients has.
    pub fn variables(&self) -> Vec<(String, String)> {
        let path =
            format!("{}/bin:{}:/usr/local/bin:/usr/bin:/bin", tools().display(), self.path("bin"));
        let trust = TRUST.split_whitespace().map(|name| (name.into(), self.path("ca.pem")));
        trust.chain([("PATH".into(), path)]).collect()
    }

    /// A command that runs in the world as this user, with the token and a home of that user's.
    pub fn command(&self, user: &str) -> Command {
        let home = self.dir.join(format!("home-{user}"));
        for dir in [&home, &home.join("project")] {
            std::fs::create_dir_all(dir).expect("a directory");
            std::os::unix::fs::chown(dir, user.parse().ok(), user.parse().ok()).expect("root may");
        }
        let mut command = Command::new("nsenter");
        command.args([
            "--net",
            "--mount",
            "--target",
            &self.process.id().expect("it runs").to_string(),
        ]);
        command.args([
            "--setuid",
            user,
            "--setgid",
            user,
            &format!("--wd={}/project", home.display()),
        ]);
        command.env_clear().envs(self.variables()).env("API_TOKEN", &self.token).env("HOME", &home);
        command.env("ERRAND_SESSIONS_DIR", home.join("s"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command
    }

    /// The settings of a sandbox that reaches `site.test`, and `secret.test` with the token.
    pub async fn config(&self, target: Target, extra: Extra<'_>) -> Config {
        let mut entries = target.config().await;
        entries.retain(|(name, _)| !["terminal.cwd", "terminal.sandbox_dir"].contains(&&**name));
        let ports = ["", ":22", ":8443", ":9000", ":9443", ":50051"];
        let mut allow = Vec::from(ports.map(|port| format!("site.test{port}")));
        allow.extend(["pinned.example", "*.under.test"].map(String::from));
        let hosts = ["", ":8443", ":9443", ":50051"].map(|port| format!("secret.test{port}"));
        let dir = self.dir.display();
        let usual = [
            ("egress.allow", json!(allow)),
            ("egress.deny", json!(["no.under.test"])),
            ("egress.secrets", json!({"API_TOKEN": {"hosts": hosts}})),
            ("web.private_hosts", json!(["192.0.2.0/24"])),
            ("terminal.container_persistent", json!(false)),
            ("terminal.auto_source_bashrc", json!(false)),
            ("terminal.sandbox", json!(sandbox_name(&format!("world-{}", &self.token[4..12])))),
            match target {
                Target::Confined => ("terminal.confined_readable", json!([self.dir])),
                Target::Singularity => {
                    ("terminal.singularity_binds", json!([format!("{dir}:{dir}:ro")]))
                }
                _ => ("terminal.docker_volumes", json!([format!("{dir}:{dir}:ro")])),
            },
        ];
        entries
            .extend(usual.iter().chain(extra).map(|(name, value)| ((*name).into(), value.clone())));
        entries
    }

    pub fn errand(&self, user: &str, entries: &Config) -> Command {
        let mut command = self.command(user);
        command.arg(self.path("errand")).env("ERRAND_CONFIG", config_file(entries));
        let variables = entries.iter().filter_map(|it| it.0.strip_prefix('$').zip(it.1.as_str()));
        command.envs(variables);
        command
    }
}

/// The stdout and the stderr of a command that must succeed.
pub async fn output(command: Command, arguments: &[&str]) -> (String, String) {
    let (code, stdout, stderr) = finish(command, arguments, "").await;
    assert_eq!(code, 0, "{arguments:?}: {stdout}{stderr}");
    (stdout, stderr)
}
