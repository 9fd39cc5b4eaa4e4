//! What the container drivers share, to show an image as it was built.

use crate::{Facts, Key, Result, Settings, keys};

/// The home directory of root, and of a user whose own home is unusable.
pub const DEFAULT_HOME: &str = "/root";

/// Home directories that mean that an account has no real home.
pub const NO_HOMES: &[&str] = &["/", "/nonexistent", "/dev", "/dev/null", "/proc", "/sys"];

/// The state that a list of sandboxes shows for an image that a driver has unpacked.
pub const UNPACKED: &str = "image";

/// Defines the shell function `errand_seed`.
pub const SEED: &str = include_str!("images/seed.sh");

/// The lent Python, which is copied from `terminal.guest_python_image` for sandboxes that have
/// none.
pub mod lent {
    /// Its directory in a sandbox. The probe looks there.
    pub const DIR: &str = "/.errand/python";
    /// The path of its interpreter.
    pub const PROGRAM: &str = "/.errand/python/bin/python3";
    /// The last line that [`COPY`] prints if it succeeds.
    pub const DONE: &str = "errand: the Python is lent";
    /// The command that fills [`DIR`]. Run it in the image that lends its Python.
    pub const COPY: [&str; 5] = ["python3", "-I", "-c", include_str!("images/lend.py"), DIR];
    /// The state of a copy in a list of sandboxes.
    pub const STATE: &str = "lent";
    /// What to do if the copy fails.
    pub const REMEDY: &str = "set terminal.guest_python_image to an image with Python 3.6 or \
        later as python3, and with musl or glibc 2.33 or later, such as python:3.12-slim";
}

/// The paths at which Java's trust store may be: those that distributions use, and those under each
/// of the Java installations in `homes`.
pub fn java_stores<'a>(homes: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let of_the_system = ["ssl/certs/java", "ssl/certs/adoptium", "pki/ca-trust/extracted/java"];
    let homes = homes.into_iter().filter(|home| home.starts_with('/'));
    let of_homes = homes.flat_map(|home| {
        ["lib", "jre/lib"].map(|lib| format!("{}/{lib}/security", home.trim_end_matches('/')))
    });
    let dirs = of_the_system.into_iter().map(|dir| format!("/etc/{dir}")).chain(of_homes);
    dirs.map(|dir| dir + "/cacerts").collect()
}

/// The value of `terminal.container_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// errand chooses what can be written, and sessions start in the home directory.
    Hardened,
    /// The sandbox shows the image as `docker run` would.
    Image,
}

impl Mode {
    /// The mode that `settings` ask for.
    pub fn of(settings: &Settings) -> Result<Self> {
        let name: String = settings.get(&keys::MODE)?;
        Ok(if name == "hardened" { Self::Hardened } else { Self::Image })
    }

    /// Whether `settings` ask for `run`: the [image mode](Self::Image), with the image's entrypoint
    /// and the privileges that `docker run` gives.
    pub fn is_run(settings: &Settings) -> Result<bool> {
        Ok(settings.get::<String>(&keys::MODE)? == "run")
    }

    /// Reads a driver's setting for a read-only root. In image mode the root is always writable: a
    /// default of true is ignored, and an explicit true is an error.
    pub fn has_read_only_root(self, settings: &Settings, key: &Key) -> Result<bool> {
        match (self, settings.get(key)?) {
            (Self::Image, true) if settings.is_set(key) => Err(settings.invalid(
                key,
                "terminal.container_mode is image or run, which makes the root writable: drop one of them",
            )),
            (mode, wanted) => Ok(wanted && mode == Self::Hardened),
        }
    }
}

/// The start of a provider's description. `what` is a phrase such as "a Docker container".
pub fn describe_sandbox(
    settings: &Settings,
    what: &str,
    image: &str,
    is_read_only: bool,
) -> Result<String> {
    let mut text = format!("Commands run in {what} of the image {image:.100}.");
    if is_read_only {
        text += " Its root is read-only, so apt fails: write under $HOME, /workspace or /tmp.";
    }
    if !settings.get::<bool>(&keys::PERSISTENT)? {
        text += " It is thrown away when the session ends.";
    }
    Ok(text)
}

/// The name or the id in an image's `USER[:GROUP]`, unless that is root.
pub fn plain_user(user: &str) -> Option<&str> {
    user.split(':').next().filter(|user| !matches!(*user, "" | "0" | "root"))
}

/// Lets git work on the repository at `directory`, or with `*` on any, whoever owns it.
pub fn trust_repositories(facts: &mut Facts, directory: &str) {
    let env = &mut facts.env;
    let count: u16 = env.get("GIT_CONFIG_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0);
    env.insert(format!("GIT_CONFIG_KEY_{count}"), "safe.directory".into());
    env.insert(format!("GIT_CONFIG_VALUE_{count}"), directory.into());
    env.insert("GIT_CONFIG_COUNT".into(), (u32::from(count) + 1).to_string());
}
