//! The settings that several drivers share.

/// Defines a [`Key`](crate::Key) for each entry, and the list of them all under the name that comes
/// first. An entry gives a setting's name, its [kind](crate::KeyKind), its default and its help.
///
/// ```
/// errand_contract::define_keys! { KEYS:
///     JAIL = "terminal.jail", Path, "/srv/jail", "The directory that is the sandbox's root.";
/// }
/// assert_eq!(KEYS[0].name, JAIL.name);
/// ```
#[macro_export]
macro_rules! define_keys {
    ($all:ident: $($constant:ident =
        $name:literal, $kind:ident $(($words:expr))?, $default:literal, $help:literal;)*) => {
        $(#[doc = $help] pub const $constant: $crate::Key =
            $crate::Key::new($name, $crate::KeyKind::$kind $(($words))?, $default, $help);)*

        /// All of this module's keys.
        pub const $all: &[&$crate::Key] = &[$(&$constant),*];
    };
}

define_keys! { ALL:
    CWD = "terminal.cwd", Text, ".",
        "Where a session starts. `.` is the launch directory on the local and confined backends, and the home directory elsewhere.";
    SANDBOX = "terminal.sandbox", Text, "default",
        "The sandbox's name. With `container_persistent`, sessions that use one name share its files.";
    SANDBOX_DIR = "terminal.sandbox_dir", Path, "",
        "Where state on the host lives; by default `$XDG_STATE_HOME/errand`.";
    PERSISTENT = "terminal.container_persistent", Flag, "true",
        "Whether the sandbox's files outlive the session. If not, the sandbox is the session's alone.";
    MODE = "terminal.container_mode", Choice(&["hardened", "image", "run"]), "hardened",
        "`image` runs the image as it was built: sessions start in its WORKDIR, its root is writable, and no mount of errand's covers its files. `run` adds the image's entrypoint, and the privileges that `docker run` gives, so that `sudo` works.";
    ENTRYPOINT_TIMEOUT = "terminal.entrypoint_timeout", Number, "10",
        "The most seconds that the first command waits for an entrypoint to start errand's own command; 0 for no wait.";
    BUILD = "terminal.docker_build", Path, "",
        "A Dockerfile, or its directory. The engine builds it, and the Docker or the confined backend runs the result in place of its image.";
    COMPOSE = "terminal.docker_compose", List, "",
        "A Compose file, or several. Your own Compose starts it for each session, and each service is a target.";
    SNAPSHOT = "terminal.snapshot", Text, "",
        "The id of a snapshot, from which the sandbox starts in place of its image.";
    CPU = "terminal.container_cpu", Number, "1", "The sandbox's CPU limit, in cores; 0 for none.";
    MEMORY = "terminal.container_memory", Integer, "5120", "The sandbox's memory limit, in MB; 0 for none.";
    DISK = "terminal.container_disk", Integer, "51200",
        "The sandbox's disk limit, in MB, where the backend can apply one; 0 for none.";
    LIFETIME = "terminal.lifetime_seconds", Number, "300",
        "How long a sandbox runs on with no errand attached and nothing left running.";
    RESIDENT = "terminal.resident", Flag, "true",
        "Whether errand's guest serves the target. If not, POSIX sh does, and calls are slower.";
    GUEST_PATH = "terminal.guest_path", Text, "",
        "The path of an `errand-guest` that is already on the target, such as one built there for macOS. By default errand brings its own.";
    GUEST_PYTHON_IMAGE = "terminal.guest_python_image", Text, "",
        "On Docker and Kubernetes, an image whose Python is lent to the scripts of a sandbox that has none, such as `python:3.12-slim`.";
    LEASE = "terminal.lease_seconds", Number, "3600",
        "How long the resident guest keeps its processes when it hears nothing from errand.";
    PATIENCE = "terminal.silence_seconds", Number, "30",
        "How long errand hears nothing from the resident guest before it reports the backend as lost.";
}
