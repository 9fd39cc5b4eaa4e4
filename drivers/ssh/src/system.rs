//! The user's own `ssh` as the transport.
//!
//! One `ssh` logs in and stays for the whole session. Each program runs through another `ssh`,
//! which shares that connection through a control socket. That is the user's socket if it has a
//! master or is configured to get one, and otherwise errand's own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use errand_core::host::Cleaner;
use errand_core::{
    Backend, Channel, Delivery, Error, ErrorKind, Facts, OpenRequest, Provider, Result, Transport,
    random_hex, unless_closed,
};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::banner::Banner;
use crate::destination::Destination;
use crate::keys::KNOWN_HOSTS;
use crate::transport::command_line;

/// Long enough for the user to fetch a phone for a second factor.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(180);
const CONFIG_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for the error output of a failed `ssh`.
const GRACE: Duration = Duration::from_secs(2);
/// The most that login scripts may print.
const MAX_NOISE: u64 = 4 << 20;

/// Turns off the options that suit only an interactive session, as `scp` does.
const FIXED: &str = "-T -x -e none -o RemoteCommand=none -o PermitLocalCommand=no \
    -o ClearAllForwardings=yes";

/// The environment variables that `ssh` reads. They may also come from the `.env` file.
const VARIABLES: &[&str] =
    &["PATH", "HOME", "SSH_AUTH_SOCK", "SSH_ASKPASS", "SSH_ASKPASS_REQUIRE", "KRB5CCNAME"];

/// How an `ssh` may ask for a password or a second factor.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prompts {
    OnTheTerminal,
    ByAskpass,
}

impl Prompts {
    /// Prompts on the terminal only if stdin or stderr is one. Under an MCP client, any terminal
    /// belongs to that client.
    fn of_a_login() -> Self {
        match io::stdin().is_terminal() || io::stderr().is_terminal() {
            true => Self::OnTheTerminal,
            false => Self::ByAskpass,
        }
    }
}

#[allow(unsafe_code, reason = "it must happen between the fork and the exec")]
fn leave_the_terminal(command: &mut Command) {
    // SAFETY: this is a plain system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

#[derive(Clone)]
pub(crate) struct System {
    arguments: Vec<OsString>,
    host: String,
    env: Vec<(&'static str, Option<String>)>,
}

impl System {
    pub fn new(destination: Destination) -> Result<Self> {
        let Destination { settings, config, address, key, known_hosts, strict, .. } = destination;
        let mut arguments = Vec::from_iter(FIXED.split(' ').map(OsString::from));
        let mut add = |flag: &str, value: Option<OsString>| {
            arguments.extend(value.into_iter().flat_map(|value| [flag.into(), value]));
        };
        add("-F", config.map(Into::into));
        add("-l", address.user.map(Into::into));
        add("-p", address.port.map(|port| port.to_string().into()));
        add("-i", key.map(Into::into));
        if let Some(file) = known_hosts {
            let plain = file.to_str().filter(|path| !path.contains(['"', '\\', '$', '\n']));
            let why = "ssh cannot be given this path: use one with no quote, backslash or $";
            let path = plain.ok_or_else(|| settings.invalid(&KNOWN_HOSTS, why))?;
            add("-o", Some(format!("UserKnownHostsFile=\"{}\"", path.replace('%', "%%")).into()));
        }
        let checking = strict.map(|strict| if strict { "yes" } else { "accept-new" });
        add("-o", checking.map(|how| format!("StrictHostKeyChecking={how}").into()));

        let env = Vec::from_iter(VARIABLES.iter().map(|&name| (name, settings.variable(name))));
        Ok(Self { arguments, host: address.host, env })
    }

    /// Builds an `ssh` command. One that may prompt on the terminal stays in errand's process
    /// group. It ignores a Ctrl-C that is meant for errand, which still needs the connection to end
    /// its commands. A client of the control socket cannot ignore Ctrl-C, so it must have no
    /// terminal.
    fn command(&self, options: &[OsString], prompts: Prompts) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"trap '' INT; exec ssh "$@""#, "errand"]);
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if prompts == Prompts::ByAskpass {
            leave_the_terminal(&mut command);
            command.env("SSH_ASKPASS_REQUIRE", "force");
            // OpenSSH before 8.4 ignores that variable. It uses askpass if it has no terminal and
            // `DISPLAY` is set.
            command.env("DISPLAY", std::env::var_os("DISPLAY").unwrap_or_default());
            if !self.env.iter().any(|(name, value)| *name == "SSH_ASKPASS" && value.is_some()) {
                // The ssh that reaches a jump host does not get `BatchMode`, so make its askpass
                // fail.
                command.arg("-oBatchMode=yes").env("SSH_ASKPASS", "false");
            }
        }
        command.args(&self.arguments).args(options).args(["--", &self.host]);
        command
    }

    /// Whether the first `ssh` would find a control master of the user's, or become one.
    async fn has_a_master(&self, configured: &HashMap<String, String>) -> bool {
        let is_set =
            |name, unset: &[&str]| configured.get(name).is_some_and(|it| !unset.contains(&&**it));
        let check = async {
            let mut check = self.command(&["-O".into(), "check".into()], Prompts::ByAskpass);
            timeout(CONFIG_TIMEOUT, check.stdin(Stdio::null()).kill_on_drop(true).output()).await
        };
        is_set("controlpath", &["none"])
            && (is_set("controlmaster", &["false", "no"])
                || matches!(check.await, Ok(Ok(it)) if it.status.success()))
    }

    /// The options that `ssh` would use, by lower-case name.
    async fn options(&self) -> Result<HashMap<String, String>> {
        let mut asking = self.command(&["-G".into()], Prompts::of_a_login());
        let answer =
            timeout(CONFIG_TIMEOUT, asking.stdin(Stdio::null()).kill_on_drop(true).output());
        let why = match answer.await {
            Ok(Ok(output)) if output.status.success() => {
                let text = String::from_utf8_lossy(&output.stdout);
                let pairs = text.lines().filter_map(|line| line.split_once(' '));
                return Ok(pairs.map(|(name, value)| (name.into(), value.into())).collect());
            }
            Ok(Ok(output)) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Ok(Err(why)) => why.to_string(),
            Err(_) => "it did not answer".into(),
        };
        let why = format!(
            "`ssh -G {}` failed: {why}. Install OpenSSH's client, or mend your SSH config",
            self.host
        );
        Err(Error::new(ErrorKind::Unavailable, why))
    }

    /// Starts an `ssh` that runs `argv`, and that is ended when `stop` fires.
    fn start(
        &self,
        (options, prompts): (&[OsString], Prompts),
        argv: &[String],
        stop: CancellationToken,
    ) -> Result<Channel> {
        let failed = |why| Error::new(ErrorKind::Unavailable, format!("cannot run ssh: {why}"));
        let mut command = self.command(options, prompts);
        command.arg(command_line(argv));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(failed)?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(failed(io::ErrorKind::BrokenPipe.into()));
        };
        tokio::spawn(async move {
            if stop.run_until_cancelled(child.wait()).await.is_none()
                && let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?))
            {
                // After KILL, an ssh that was asking for a password would leave the echo off.
                let _ = kill_process(pid, Signal::TERM);
                let _ = child.wait().await;
            }
        });
        Ok(Channel::over_pipes(stdin, stdout, stderr))
    }

    async fn log_in(&self, request: &OpenRequest) -> Result<Login> {
        let configured = self.options().await?;
        let is_unset = |name| configured.get(name).is_none_or(|it| it == "none" || it == "0");
        let mut options: Vec<OsString> = Vec::new();
        if is_unset("serveraliveinterval") {
            let seconds = (request.patience.as_secs() / 3).max(1);
            options.push(format!("-oServerAliveInterval={seconds}").into());
        }
        if is_unset("connecttimeout") {
            options.push(format!("-oConnectTimeout={}", request.patience.as_secs().max(10)).into());
        }
        let mut first = options.clone();
        let mut socket_dir = None;
        if !self.has_a_master(&configured).await {
            // Use `/tmp`, since a socket's path must be short and a Mac's TMPDIR is long.
            let failed = |why| Error::io("cannot make a directory in /tmp for ssh's socket", &why);
            let dir = TempDir::with_prefix_in("errand-ssh-", "/tmp").map_err(failed)?;
            options.extend(["-S".into(), dir.path().join("control").into()]);
            first = [&options[..], &["-oControlMaster=yes".into(), "-oControlPersist=no".into()]]
                .concat();
            socket_dir = Some((Cleaner::start(dir.path()).map_err(failed)?, dir));
        }
        options.push("-oControlMaster=no".into());

        let (marker, stop) = (random_hex(16), CancellationToken::new());
        let stop_unless_logged_in = stop.clone().drop_guard();
        let stay = ["sh", "-c", "echo; echo $0; exec cat", &marker].map(String::from);
        let Channel { stdin, stdout, mut stderr, .. } =
            self.start((&first, Prompts::of_a_login()), &stay, stop)?;
        let banner = Banner::default();
        let said = banner.clone();
        let listening = tokio::spawn(async move {
            let mut piece = [0; 1024];
            while let Ok(size @ 1..) = stderr.read(&mut piece).await {
                said.add(&String::from_utf8_lossy(&piece[..size]));
            }
        });
        let mut lines = BufReader::new(stdout.take(MAX_NOISE)).split(b'\n');
        let greeted = timeout(LOGIN_TIMEOUT, async {
            while let Ok(Some(line)) = lines.next_segment().await {
                if line == marker.as_bytes() {
                    return true;
                }
            }
            false
        });
        let id = describe(&configured);
        let fate = match banner.shown_during(&request.progress, greeted).await {
            Ok(true) => {
                // From now on this ssh ends when its input closes. If it is the master of the
                // user's other connections, it stays until they end.
                stop_unless_logged_in.disarm();
                let closing = CancellationToken::new();
                let held = LoginGuard {
                    _stdin: stdin,
                    _stop: closing.clone().drop_guard(),
                    _socket_dir: socket_dir,
                };
                let held = Mutex::new(Some(held));
                return Ok(Login { system: self.clone(), options, id, closing, held });
            }
            Ok(false) => "failed",
            Err(_) => "did not end in 180 s",
        };
        let _ = timeout(GRACE, listening).await;
        let why = format!(
            "ssh's login to {id} {fate}: {}\nIf it needs an answer from you, log in first with a \
             ControlMaster, or set SSH_ASKPASS",
            banner.text()
        );
        Err(Error::new(ErrorKind::Unavailable, why))
    }
}

fn describe(options: &HashMap<String, String>) -> String {
    let [user, host, port] =
        ["user", "hostname", "port"].map(|name| options.get(name).map_or("", String::as_str));
    format!("{user}@{host}:{port}")
}

#[async_trait]
impl Provider for System {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let login = unless_closed(request, self.log_in(request)).await?;
        errand_core::connect(Arc::new(login), request).await
    }

    fn description(&self) -> Option<String> {
        Some(crate::destination::describe(&self.host))
    }

    fn keeps_processes(&self, _persistent: bool) -> bool {
        true
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(format!("{}, through ssh", describe(&self.options().await?)))
    }
}

struct Login {
    system: System,
    /// The options that make an `ssh` share the connection.
    options: Vec<OsString>,
    id: String,
    closing: CancellationToken,
    held: Mutex<Option<LoginGuard>>,
}

/// Dropping it ends every `ssh` of a login.
struct LoginGuard {
    _stdin: errand_core::Writer,
    _stop: DropGuard,
    _socket_dir: Option<(Cleaner, TempDir)>,
}

#[async_trait]
impl Transport for Login {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        if self.closing.is_cancelled() {
            return Err(Error::new(
                ErrorKind::Lost,
                format!("the connection to {} is closed", self.id),
            ));
        }
        self.system.start((&self.options, Prompts::ByAskpass), argv, self.closing.clone())
    }

    fn delivery(&self) -> Delivery {
        Delivery::Cached
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id.clone_from(&self.id);
    }

    async fn close(&self) -> Result<()> {
        self.held.lock().take();
        Ok(())
    }
}
