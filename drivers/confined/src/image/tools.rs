//! Starts the guest's sandbox subcommands, with the user and group ids that errand may map.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use errand_core::host::detached;
use errand_core::{DEFAULT_PATH, Error, ErrorKind, Guest, Result, Settings};
use errand_guest::sandbox::Ids;
use rustix::process::{getegid, geteuid};
use tokio::process::Command;

use crate::preparation::unavailable;

#[derive(Clone)]
pub struct Tools {
    pub guest: PathBuf,
    pub ids: Ids,
}

impl Tools {
    pub fn new(settings: &Settings) -> Result<Self> {
        if !cfg!(target_os = "linux") {
            return Err(unavailable(
                "the confined backend needs Linux: on this system, use docker",
            ));
        }
        let why = "terminal.confined_image needs errand's guest for this processor, and this build has none";
        let guest = Guest::for_the_host().ok_or_else(|| unavailable(why))?;
        Ok(Self { guest: guest.on_the_host(&settings.state_dir()?)?, ids: ids(settings) })
    }

    /// The guest's arguments for one of the programs.
    pub fn words(&self, program: &str) -> [String; 3] {
        ["sandbox".into(), serde_json::to_string(&self.ids).unwrap_or_default(), program.into()]
    }

    pub fn command(&self, program: &str, paths: &[PathBuf]) -> Command {
        let mut command = detached(&self.guest);
        command.args(self.words(program)).args(paths);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Gives what the program printed. `doing` completes "cannot …".
    pub async fn run(&self, program: &str, paths: &[PathBuf], doing: &str) -> Result<String> {
        let output = self.command(program, paths).output().await;
        self.judge(output.map_err(|why| Error::io(self.guest.display(), &why))?, doing)
    }

    pub fn judge(&self, output: std::process::Output, doing: &str) -> Result<String> {
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        Err(self.failure(doing, said.trim().trim_start_matches("errand-guest: ")))
    }

    /// Adds the remedy to what a program has said.
    pub fn failure(&self, doing: &str, said: &str) -> Error {
        let remedy = if said.contains("user namespace") {
            format!(
                ".\nOn Ubuntu 24.04 and later, save this AppArmor profile as /etc/apparmor.d/errand, and run \
                 `sudo apparmor_parser -r /etc/apparmor.d/errand`:\n  \
                 abi <abi/4.0>,\n  profile errand \"{}*\" flags=(unconfined) {{\n    userns,\n  }}\n\
                 Elsewhere, raise the sysctl user.max_user_namespaces. Inside a container, use another backend",
                self.guest.with_file_name("guest-").display()
            )
        } else if said.contains("overlayfs") {
            ". It takes Linux 5.12, and a terminal.sandbox_dir on a local filesystem such as ext4, XFS or Btrfs".into()
        } else {
            String::new()
        };
        let kind = if said.contains("No space left") {
            ErrorKind::NoSpace
        } else {
            ErrorKind::Unavailable
        };
        Error::new(kind, format!("cannot {doing}: {said:.1500}{remedy}"))
    }
}

/// Builds the id maps. For root, every id maps to itself. Any other user is mapped to root,
/// followed by that user's subordinate ids.
fn ids(settings: &Settings) -> Ids {
    let own = [geteuid().as_raw(), getegid().as_raw()];
    let read = |file: &str| fs::read_to_string(file).unwrap_or_default();
    if own[0] == 0 {
        let same = |line: &str| {
            let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u32>));
            Some([*numbers.first()?, numbers[0], *numbers.get(2)?])
        };
        let maps = ["uid_map", "gid_map"]
            .map(|it| read(&format!("/proc/self/{it}")).lines().filter_map(same).collect());
        return Ids { maps, programs: None };
    }
    let number = own[0].to_string();
    let accounts = read("/etc/passwd");
    let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&number));
    let name =
        account.and_then(|it| Some(it.split_once(':')?.0.to_owned())).or(settings.variable("USER"));
    let range = |file| {
        read(file).lines().find_map(|line| match Vec::from_iter(line.trim().split(':'))[..] {
            // Images have ids up to 65534, which is `nobody`.
            [owner, first, count] if owner == number || Some(owner) == name.as_deref() => {
                Some([1, first.parse().ok()?, count.parse().ok().filter(|it| *it >= 65534)?])
            }
            _ => None,
        })
    };
    let program = |name| {
        let mut directories =
            std::env::split_paths(DEFAULT_PATH).chain(["/run/wrappers/bin".into()]);
        directories.find_map(|it| Some(it.join(name)).filter(|it| Path::is_file(it)))
    };
    let [users, groups] = own.map(|id| [0, id, 1]);
    match (
        range("/etc/subuid").zip(range("/etc/subgid")),
        program("newuidmap").zip(program("newgidmap")),
    ) {
        (Some((more_users, more_groups)), Some(programs)) => Ids {
            maps: [vec![users, more_users], vec![groups, more_groups]],
            programs: Some(programs.into()),
        },
        _ => Ids { maps: [vec![users], vec![groups]], programs: None },
    }
}
