//! Builds the exec of one command: a fresh shell that restores a state, runs the command as
//! written, and dumps the state again.

use std::sync::LazyLock;

use errand_core::{ExecRequest, Facts, Stderr, quote, quote_into};

use super::aliases::LoginAliases;
use super::state::{Dialect, State, is_identifier};

struct Scripts {
    run: String,
    dump: String,
    /// The EXIT trap, which dumps if the command exits.
    trap: String,
}

static BASH: LazyLock<Scripts> = LazyLock::new(|| {
    let dump = one_line(include_str!("scripts/dump.bash"));
    let exit = one_line(include_str!("scripts/exit.bash")).replace("DUMP", &quote(&dump));
    Scripts {
        run: one_line(include_str!("scripts/run.bash")),
        trap: format!("{exit} {dump}"),
        dump,
    }
});

static POSIX: LazyLock<Scripts> = LazyLock::new(|| {
    let dump = one_line(include_str!("scripts/dump.sh"));
    Scripts { run: one_line(include_str!("scripts/run.sh")), trap: dump.clone(), dump }
});

/// What kind of shell runs the command.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The shell runs a command, and then dumps its state.
    Command,
    /// As `Command`, on a terminal.
    CommandOnTerminal,
    /// The shell runs a background job, and does not dump its state.
    Job,
    /// The shell reads the login files, and dumps its state. It runs as interactive, since rc files
    /// often return early otherwise.
    Login,
}

pub(super) fn request(
    facts: &Facts,
    state: &State,
    login_aliases: &LoginAliases,
    command: &str,
    purpose: Purpose,
) -> ExecRequest {
    let (dialect, scripts, mut argv, name) = match &facts.bash {
        Some(bash) => (Dialect::Bash, &*BASH, vec![bash.as_str(), "--norc"], "bash"),
        None => (Dialect::Posix, &*POSIX, vec!["/bin/sh"], "sh"),
    };
    let mut side = Vec::with_capacity(4096 + command.len());
    let mut line = scripts.run.clone();
    let cwd = String::from_utf8(state.cwd.clone()).ok();
    // An early start enters the directory with `cd`, which resolves `..` textually while the kernel
    // follows symlinks. So a path with `..` must not start early.
    let may_start_early =
        purpose == Purpose::Command && cwd.as_ref().is_some_and(|cwd| !cwd.contains("/.."));
    if may_start_early {
        line.insert_str(0, "read -r _; exec </dev/null; ");
        write_cd(&mut side, state);
        // Make the shell look as if it had only just started in that directory.
        side.extend_from_slice(match dialect {
            Dialect::Bash => b"unset OLDPWD; export OLDPWD; SECONDS=0\n",
            Dialect::Posix => b"unset OLDPWD\n",
        });
    }
    if purpose != Purpose::Job {
        line = format!("{line} {} \\exit \"$__errand_status\"", scripts.dump);
        // `login.sh` has work left to do if a login file exits.
        let first = if purpose == Purpose::Login { "__errand_finish; " } else { "" };
        side.extend_from_slice(b"trap ");
        quote_into(&mut side, [first, &scripts.trap].concat().as_bytes());
        side.extend_from_slice(b" EXIT\n");
    }
    if cwd.is_none() {
        write_cd(&mut side, state);
    }
    state.write_definitions(dialect, &mut side);
    if dialect == Dialect::Posix {
        side.extend_from_slice(b"__errand_command=");
        quote_into(&mut side, command.as_bytes());
        side.push(b'\n');
    }
    state.write_aliases(dialect, &mut side);
    login_aliases.write_removal(state, &mut side);
    if dialect == Dialect::Bash {
        side.extend([&b"\0"[..], command.as_bytes(), b"\0"].concat());
        argv.extend((purpose == Purpose::Login).then_some("-i"));
    }
    argv.extend(["-c", &line, name]);

    let mut request = ExecRequest::new(argv);
    request.clear_env = true;
    request.env = unassignable(facts, purpose).collect();
    // Without these two, bash looks the user up at every start.
    request.env.extend(
        ["HOME", "SHELL"].iter().filter_map(|name| Some((name.to_string(), state.exported(name)?))),
    );
    request.env.extend(cwd.clone().filter(|_| !may_start_early).map(|cwd| ("PWD".into(), cwd)));
    request.cwd = cwd;
    request.stderr = Stderr::Merged;
    request.side = Some(side.into());
    request.may_start_early = may_start_early;
    request
}

fn write_cd(script: &mut Vec<u8>, state: &State) {
    script.extend_from_slice(b"cd ");
    quote_into(script, &state.cwd);
    script.extend_from_slice(b" 2>&1 || exit 126\n");
}

/// The target's variables with names such as `app.mode`. No shell can assign to them, so they are
/// not in the state, but children still get them.
pub(super) fn unassignable(
    facts: &Facts,
    purpose: Purpose,
) -> impl Iterator<Item = (String, String)> {
    // Functions that the target exports enter the state at login.
    let passes = move |name: &str| {
        !is_identifier(name)
            && (purpose == Purpose::Login || !name.starts_with("BASH_FUNC_"))
            && !super::environment::is_secret(name)
    };
    let odd = facts.env.iter().filter(move |(name, _)| passes(name));
    odd.map(|(name, value)| (name.clone(), value.clone()))
}

fn one_line(script: &str) -> String {
    script
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with('#'))
        .collect::<Vec<_>>()
        .join(" ")
}
