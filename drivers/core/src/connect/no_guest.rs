//! Why the guest does not run on a target, and what the owner can do about it.

use std::fmt;

use crate::{Error, ErrorKind};

const OWN_BUILD: &str = "build errand-guest on the target, and name it in terminal.guest_path";

pub(super) enum NoGuest {
    /// `terminal.resident` is off.
    Disabled,
    /// The program in `terminal.guest_path` did not start.
    GuestPathFails,
    /// The target has this system, which is not Linux.
    System(String),
    /// This errand has no build for this processor.
    Machine(String),
    /// The target has no directory in which a program can be both written and run.
    NoUsableDirectory,
    /// The guest was sent to the target, but did not start.
    Fails,
}

impl NoGuest {
    /// Parses the reason that `probe.sh` prints.
    pub fn parse(reason: &str) -> Self {
        let (word, detail) = reason.split_once(' ').unwrap_or((reason, ""));
        let detail = detail.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(32);
        match word {
            "unwanted" => Self::Disabled,
            "named" => Self::GuestPathFails,
            "system" => Self::System(detail.collect()),
            "machine" => Self::Machine(detail.collect()),
            "place" => Self::NoUsableDirectory,
            _ => Self::Fails,
        }
    }
}

impl fmt::Display for NoGuest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&match self {
            Self::Disabled => "errand's guest is switched off: turn terminal.resident on".into(),
            Self::GuestPathFails => "the program in terminal.guest_path does not start on the \
                target: build errand-guest there from this errand's release, or drop the setting"
                .into(),
            Self::System(os) => {
                format!("errand's own guest is for Linux, and not for {os}: {OWN_BUILD}")
            }
            Self::Machine(machine) if matches!(&**machine, "x86_64" | "aarch64") => format!(
                "this build of errand has no guest for {machine}: run `rustup target add \
                 {machine}-unknown-linux-musl`, and build errand again"
            ),
            Self::Machine(machine) => format!("errand has no guest for {machine}: {OWN_BUILD}"),
            Self::NoUsableDirectory => {
                "errand's guest needs a directory that can be written and is not \
                mounted noexec, and neither TMPDIR nor the home is one: make one of them so, or \
                install errand-guest and name it in terminal.guest_path"
                    .into()
            }
            Self::Fails => format!(
                "errand's guest did not start: check that the target has `head`, and 5 MB free in \
                 TMPDIR, or {OWN_BUILD}"
            ),
        })
    }
}

impl From<NoGuest> for Error {
    fn from(why: NoGuest) -> Self {
        Self::new(ErrorKind::Unsupported, why.to_string())
    }
}
