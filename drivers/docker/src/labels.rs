//! What errand records on its containers and volumes. It touches nothing that lacks these.

use std::collections::HashMap;
use std::time::SystemTime;

use errand_core::{Error, ErrorKind, Result};

pub type Labels = HashMap<String, String>;

/// The version of these labels, of the names, and of what the volumes hold.
const FORMAT: &str = "errand.format";
const CURRENT_FORMAT: &str = "1";

/// The value of `terminal.sandbox`.
pub const SANDBOX: &str = "errand.sandbox";
/// The image, as the settings name it. On a volume, the one whose files it started with.
pub const IMAGE: &str = "errand.image";
/// On a volume: the id of that image.
pub const IMAGE_ID: &str = "errand.image-id";
/// On a container: `image` if that is its `terminal.container_mode`.
pub const MODE: &str = "errand.mode";
/// On a container: the value of `terminal.docker_platform`, if it has one.
pub const PLATFORM: &str = "errand.platform";
/// On a container: the mount points that its user should own, as a JSON list. If this is absent,
/// they are those of errand's at `$HOME` and `/workspace`.
pub const OWN_DIRS: &str = "errand.own-dirs";
/// On a container: the user that commands run as; empty for root.
pub const USER: &str = "errand.user";
/// On a container: `true` if it mounts the sandbox's volumes.
pub const PERSISTENT: &str = "errand.persistent";
/// On a container: `true` if it outlives the session that made it.
pub const SHARED: &str = "errand.shared";
/// On a container: `true` if removing it loses what was written to its root.
pub const WRITABLE_ROOT: &str = "errand.writable-root";
/// On a container: the settings whose limits the engine could not apply, with commas between.
pub const UNAPPLIED: &str = "errand.unapplied";
/// On the volumes of a lent Python, which belong to no sandbox: the image that lent it.
pub const PYTHON: &str = "errand.python";
/// On a container: the volume of the Python that is lent to it.
pub const BORROWS: &str = "errand.borrows";

/// On a container that a sweeper is to remove: its own name.
pub const SWEPT: &str = "errand.swept";

/// On a container: the files of a mounted project that are read-only in it, as a JSON list.
pub const COVERS: &str = "errand.covers";

/// On a container: the name of the guest that it has mounted.
pub const GUEST: &str = "errand.guest";
/// On the volumes of a guest, which belong to no sandbox: when they were made, in Unix seconds.
pub const GUEST_MADE: &str = "errand.guest-made";

pub fn of_guest() -> Labels {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string();
    [(FORMAT, CURRENT_FORMAT), (GUEST_MADE, &now)].map(|(k, v)| (k.into(), v.into())).into()
}

pub fn of_python(image: &str) -> Labels {
    [(FORMAT, CURRENT_FORMAT), (PYTHON, image)].map(|(k, v)| (k.into(), v.into())).into()
}

/// The labels that everything of a sandbox has.
pub fn of_sandbox(sandbox: &str) -> Labels {
    [(FORMAT, CURRENT_FORMAT), (SANDBOX, sandbox)].map(|(k, v)| (k.into(), v.into())).into()
}

/// The filter of a list call: for one sandbox, or for all.
pub fn filter(sandbox: Option<&str>) -> HashMap<String, Vec<String>> {
    let sandbox = sandbox.map_or(SANDBOX.to_owned(), |name| format!("{SANDBOX}={name}"));
    [("label".to_owned(), vec![FORMAT.to_owned(), sandbox])].into()
}

pub fn text<'a>(labels: &'a Labels, name: &str) -> &'a str {
    labels.get(name).map_or("", String::as_str)
}

pub fn flag(labels: &Labels, name: &str) -> bool {
    text(labels, name) == "true"
}

/// Refuses a container or a volume that has one of our names, but is not ours to use.
pub fn check(what: &str, labels: &Labels) -> Result<()> {
    let why = match text(labels, FORMAT) {
        CURRENT_FORMAT => return Ok(()),
        "" => "was not made by errand: remove it".to_owned(),
        other => {
            format!("has format {other}, and this errand reads {CURRENT_FORMAT}: upgrade errand")
        }
    };
    Err(Error::new(ErrorKind::Unavailable, format!("{what} {why}, or change terminal.sandbox")))
}
