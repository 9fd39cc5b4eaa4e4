//! Chooses what this run of the program is for, by its first argument.

use std::io::{self, Write};
use std::process::ExitCode;

use errand_contract::plain_cause;

use crate::server;

/// Runs `serve`, which serves one connection; `init`, which is a container's first process; one of
/// [a sandbox's programs](crate::sandbox); or else [the helper](errand_native::helper).
pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let outcome = match &arguments[..] {
        [name, rest @ ..] if name == "serve" => server::run(rest),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "init" => crate::init::run(rest),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "sandbox" => crate::sandbox::run(rest),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "sandbox-init" => crate::sandbox::run_init(rest),
        _ => Ok(errand_native::helper::run(&arguments)),
    };
    ExitCode::from(outcome.unwrap_or_else(|why| {
        let _ = writeln!(io::stderr(), "errand-guest: {}", plain_cause(&why));
        1
    }))
}
