//! Turns a request into the script that a bare `sh` reads from its stdin.

use std::fmt::Write;

use errand_native::UNDO_DRAFTS;

use crate::{
    DEFAULT_PATH, Error, ErrorKind, ExecRequest, Facts, Leftovers, Result, Stderr, Stdin, quote,
    random_hex,
};

const LAUNCH: &str = include_str!("launch.sh");
const TREE: &str = include_str!("tree.sh");
const SUPERVISOR: &str = include_str!("supervisor.sh");
const FEED: &str = include_str!("feed.sh");

/// Linux refuses an argument or variable of this size or more. It is checked here, since sh would
/// report only an exit code.
const MAX_STRING: usize = 128 << 10;

/// Bytes per `printf`. Small enough for the argument limit, in case `printf` is not a builtin.
const PIECE: usize = 16 << 10;

/// The scripts of one process.
pub(super) struct Script {
    /// The random string that marks the scripts' records.
    pub nonce: String,
    /// The supervisor's script.
    pub text: String,
    /// The supervisor's private directory.
    pub dir: String,
}

impl Script {
    pub fn new(request: &ExecRequest, facts: &Facts) -> Result<Self> {
        check(request, facts)?;
        let nonce = random_hex(24);
        let dir = format!("{}/exec-{}", facts.scratch_dir, random_hex(12));
        let mut text = variables(request, facts, &nonce, &dir) + LAUNCH + &execute(request, facts);
        let mut steps = vec![":".to_owned()];
        if request.pty.is_some() {
            write_file(&mut steps, "\"$dir/launch\"", format!("{text}on_terminal\n").as_bytes());
        }
        if let Some(given) = &request.side {
            write_file(&mut steps, "\"$dir/given\"", given);
            write_file(&mut steps, "\"$dir/written\"", b"");
        }
        if let Some(run_dir) = &request.run_dir {
            for (name, content) in &run_dir.files {
                write_file(&mut steps, &format!("\"$run_dir\"/{}", quote(name)), content);
            }
        }
        // Nothing runs before the last line, so a script that is cut short does nothing.
        let steps = steps.join(" || return\n");
        let _ =
            write!(text, "{UNDO_DRAFTS}{TREE}{SUPERVISOR}place_files() {{\n{steps}\n}}\nmain\n");
        Ok(Self { nonce, text, dir })
    }

    /// The script of the channel that carries the process's input.
    pub fn feed(&self) -> String {
        format!("nonce={} link={}/link\n{FEED}", self.nonce, quote(&self.dir))
    }

    /// The command of the terminal's channel, in printable ASCII as transports require.
    pub fn terminal_argv(&self) -> Vec<String> {
        let path = format!("{}/launch", self.dir);
        if path.bytes().all(|byte| byte.is_ascii_graphic()) {
            return vec!["sh".into(), path];
        }
        let script = format!("exec sh \"$(printf '{}')\"", escape(path.as_bytes()));
        vec!["sh".into(), "-c".into(), script]
    }
}

fn check(request: &ExecRequest, facts: &Facts) -> Result<()> {
    request.validate()?;
    if let Some(run_dir) = &request.run_dir {
        run_dir.validate(&facts.scratch_dir)?;
    }
    let variables = request.env.iter().map(|(name, value)| name.len() + 1 + value.len());
    let mut lengths = request.argv.iter().map(String::len).chain(variables);
    if lengths.any(|length| length >= MAX_STRING) {
        let why = "an argument or a variable has 128 KiB or more: pass it in a file";
        return Err(Error::new(ErrorKind::TooLarge, why));
    }
    let is_new = |name: &String, value| facts.env.get(name) != Some(value);
    match request.env.iter().find(|(name, value)| !is_identifier(name) && is_new(name, value)) {
        None => Ok(()),
        Some((name, _)) => {
            let why = format!("sh cannot set {name:?}: rename it, or use the resident layer");
            Err(Error::new(ErrorKind::Unsupported, why))
        }
    }
}

/// Returns shell assignments for all the variables that the scripts read. A flag is empty or `1`.
fn variables(request: &ExecRequest, facts: &Facts, nonce: &str, dir: &str) -> String {
    let flag = |on: bool| if on { "1" } else { "" };
    let on_pipes = request.pty.is_none();
    let asked = request.env.iter().rev().find(|(name, _)| name == "PATH").map(|(_, path)| path);
    let path = asked.or(facts.env.get("PATH").filter(|_| !request.clear_env));
    // The RSS limit that tags the tree (see launch.sh): in KiB, and far above any real limit.
    let tag = (1 << 44) + u64::from_str_radix(&random_hex(10), 16).unwrap_or(0);
    // `unset` cannot remove variables whose names are not identifiers, so `env -u` does.
    let unwanted: String = (facts.env.keys())
        .filter(|name| request.clear_env && !is_identifier(name))
        .filter(|name| request.env.iter().all(|(wanted, _)| wanted != *name))
        .map(|name| format!("-u {} ", quote(name)))
        .collect();
    let all: [(&str, &str); 19] = [
        ("nonce", nonce),
        ("scratch", &facts.scratch_dir),
        ("dir", dir),
        ("run_dir", request.run_dir.as_ref().map_or("", |run_dir| &run_dir.path)),
        ("mailbox", flag(request.run_dir.as_ref().is_some_and(|run_dir| run_dir.mailbox))),
        ("cwd", request.cwd.as_ref().unwrap_or(&facts.cwd)),
        ("program", &request.argv[0]),
        ("search", path.map_or(DEFAULT_PATH, String::as_str)),
        ("by_path", flag(path.is_none())),
        ("unwanted", &unwanted),
        ("terminal", flag(!on_pipes)),
        ("piped", flag(on_pipes && request.stdin == Stdin::Piped)),
        ("separate", flag(on_pipes && request.stderr == Stderr::Separate)),
        ("side", flag(request.side.is_some())),
        ("max_side", &ExecRequest::MAX_SIDE.to_string()),
        ("end_leftovers", flag(request.leftovers == Leftovers::End)),
        ("expendable", flag(facts.limits.memory.is_some())),
        ("tag", &tag.to_string()),
        ("tag_bytes", &(tag << 10).to_string()),
    ];
    all.map(|(name, value)| format!("{name}={}\n", quote(value))).concat()
}

/// Defines `execute`. Variables are set by builtins, so no command line shows their values.
fn execute(request: &ExecRequest, facts: &Facts) -> String {
    // The scripts' own variables have lower-case names, and may have overwritten the target's.
    let at_risk = |name: &str| name.starts_with(|first: char| first.is_ascii_lowercase());
    let restored = facts.env.iter().filter(|(name, _)| !request.clear_env && at_risk(name));
    let exports: String = restored
        .chain(request.env.iter().map(|(name, value)| (name, value)))
        .filter(|(name, _)| is_identifier(name))
        .map(|(name, value)| format!("command export {name}={}\n", quote(value)))
        .collect();
    let clear = if request.clear_env { "forget" } else { "unset OLDPWD" };
    let arguments: Vec<_> = request.argv[1..].iter().map(|word| quote(word)).collect();
    let arguments = arguments.join(" ");
    format!("execute() {{\n{{\n{clear}\n{exports}}} 2>/dev/null\nexec \"$@\" {arguments}\n}}\n")
}

fn is_identifier(name: &str) -> bool {
    !name.starts_with(|first: char| first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Adds the commands that write `content` to the file that the shell word `target` names.
pub(super) fn write_file(steps: &mut Vec<String>, target: &str, content: &[u8]) {
    steps.push(format!("true >{target}"));
    steps.extend(
        content.chunks(PIECE).map(|piece| format!("printf '{}' >>{target}", escape(piece))),
    );
}

/// The `printf` format that prints `bytes`, in printable ASCII and fit for single quotes.
fn escape(bytes: &[u8]) -> String {
    let mut format = String::with_capacity(bytes.len() * 2);
    for &byte in bytes {
        match byte {
            b'%' => format.push_str("%%"),
            b'-' if format.is_empty() => format.push_str("\\055"),
            b' '..=b'~' if byte != b'\\' && byte != b'\'' => format.push(byte.into()),
            _ => _ = write!(format, "\\{byte:03o}"),
        }
    }
    format
}
