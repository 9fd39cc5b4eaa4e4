//! A user with a home directory of their own, and the server that most tests share.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use errand_core::{Backend, ErrorKind, ExecRequest, Exit, OpenRequest, Result, quote, random_hex};
use errand_fixtures::{Config, Sshd, SshdOptions, scratch_dir, settings_from};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::OnceCell;

/// It has three kinds of host key, a host certificate from `/ca`, and trusts `/users.pub` to
/// sign users' keys.
pub async fn server() -> &'static Sshd {
    static SERVER: OnceCell<Sshd> = OnceCell::const_new();
    let start = || async {
        let sshd = Sshd::start(SshdOptions::default()).await;
        assert_eq!(sshd.run(include_str!("enrich.sh")).await, "ready\n");
        sshd
    };
    SERVER.get_or_init(start).await
}

pub struct Client {
    pub home: PathBuf,
    pub config: Config,
}

impl Client {
    /// A client whose settings name the server, the account and the key.
    pub fn of(sshd: &Sshd) -> Self {
        let home = scratch_dir(&format!("home-{}", random_hex(6)));
        fs::create_dir(home.join(".ssh")).expect("a writable home");
        let mut client = Self { config: sshd.config(), home: home.clone() };
        client.set("$HOME", &home.to_string_lossy()).set("$SSH_KEY_PASSPHRASE", "");
        client
    }

    /// A client whose only setting is `ssh_host: box`.
    pub fn of_alias(sshd: &Sshd) -> Self {
        let mut client = Self::of(sshd);
        client.config.retain(|(name, _)| name.starts_with('$'));
        client.set("terminal.ssh_host", "box");
        client
    }

    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.config.push((name.into(), value.into()));
        self
    }

    /// Writes a file in `~/.ssh`.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.home.join(".ssh").join(name), text).expect("a writable home");
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.home.join(".ssh").join(name)).unwrap_or_default()
    }

    /// Runs a command on the host, in `~/.ssh`.
    pub async fn sh(&self, command: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", command]).current_dir(self.home.join(".ssh")).stdin(Stdio::null());
        shell.env("HOME", &self.home).env("SSH_AUTH_SOCK", self.home.join("agent"));
        let output = shell.output().await.expect("sh runs");
        assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Makes a key in `~/.ssh` that `sshd` accepts.
    pub async fn authorized_key(&self, sshd: &Sshd, name: &str, options: &str) {
        self.sh(&format!("ssh-keygen -q -a 1 -N '' {options} -f {name}")).await;
        let line = quote(self.read(&format!("{name}.pub")).trim());
        sshd.run(&format!("echo {line} >>/home/agent/.ssh/authorized_keys")).await;
    }

    pub async fn open(&self) -> Result<Arc<dyn Backend>> {
        let settings = settings_from(self.config.clone());
        (errand_ssh::DRIVER.build)(&settings)?.open(&OpenRequest::new(&settings)?).await
    }

    pub async fn backend(&self) -> Arc<dyn Backend> {
        self.open().await.expect("the login works")
    }

    /// Checks that it can run a command as the account, and gives the notices of the login.
    pub async fn logs_in(&self) -> Vec<String> {
        let backend = self.backend().await;
        assert_eq!(output(&backend, "id -un").await, "agent\n");
        backend.close().await.expect("it closes");
        backend.facts().notices.clone()
    }

    /// Checks that the login fails, with an error that holds each of `parts`.
    pub async fn fails_with(&self, parts: &[&str]) -> String {
        let error = self.open().await.err().expect("the login fails");
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        for part in parts {
            assert!(error.to_string().contains(part), "no {part:?} in: {error}");
        }
        error.to_string()
    }
}

pub fn sh(command: &str) -> ExecRequest {
    ExecRequest::new(["sh", "-c", command])
}

/// The output of a command that must succeed.
pub async fn output(backend: &Arc<dyn Backend>, command: &str) -> String {
    let mut process = backend.exec(sh(command)).await.expect("the command starts");
    let (mut out, mut errors) = (String::new(), String::new());
    let read = tokio::try_join!(
        process.stdout.read_to_string(&mut out),
        process.stderr.read_to_string(&mut errors)
    );
    read.expect("its output is text");
    assert_eq!((process.control.wait().await.exit, &*errors), (Exit::Code(0), ""), "{command}");
    out
}
