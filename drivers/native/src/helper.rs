//! The helper: small programs that errand starts on a target as it would any other process.
//!
//! [`Facts::helper`](errand_contract::Facts::helper) says how to start it. On the local backend it
//! is errand itself, and elsewhere it is the guest's file. Its first argument names the program:
//!
//! | Name | Does |
//! |---|---|
//! | `job` | starts, lists, follows, feeds and kills [lasting jobs](jobs) |
//! | `confine` | runs a script's Python under Landlock |
//! | `become` | runs a program as another user |
//! | `foreground` | runs a program on a terminal so that Ctrl-Z can stop it |
//! | `tar` | stands in for `tar` on a target that has none |
//! | `java-trust` | adds the session's certificate to Java's trust stores |
//! | `settle` | waits for a container's entrypoint |
//! | `describe`, `watch` | list files with their owners, and report changes to them |
//! | `pause`, `usage` | stop a container's processes, and measure them |
//! | `pack`, `refill` | carry a container's mounts into a snapshot, and out of it |

mod archive;
mod confine;
#[cfg(target_os = "linux")]
mod container;
mod describe;
mod foreground;
mod java;
pub mod jobs;
mod usage;
mod user;
#[cfg(target_os = "linux")]
mod watch;

use std::ffi::OsString;
use std::io::{self, Write};

use errand_contract::plain_cause;

use self::usage::misuse;

/// Runs the program that `arguments` name, and returns its exit code. A failure is one line on
/// stderr. The process must be new, and have no other thread.
pub fn run(arguments: &[OsString]) -> u8 {
    let outcome = match arguments {
        [name, rest @ ..] if name == "job" => jobs::run(rest),
        [name, rest @ ..] if name == "confine" => confine::run(rest),
        [name, rest @ ..] if name == "become" => user::run(rest),
        [name, rest @ ..] if name == "foreground" => foreground::run(rest),
        [name, rest @ ..] if name == "tar" => archive::run(rest),
        [name, rest @ ..] if name == "java-trust" => java::run(rest),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "settle" => container::settle(rest),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "pause" => container::pause(rest),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "pack" => container::pack(rest),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "refill" => container::refill(rest),
        #[cfg(target_os = "linux")]
        [name] if name == "usage" => container::usage(),
        #[cfg(target_os = "linux")]
        [name, rest @ ..] if name == "watch" => watch::run(rest),
        [name, rest @ ..] if name == "describe" => describe::run(rest),
        _ => Err(misuse()),
    };
    let Err(why) = outcome else { return 0 };
    let _ = writeln!(io::stderr(), "{}", plain_cause(&why));
    1
}
