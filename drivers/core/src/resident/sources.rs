//! The guest's source code, and the bundle in which it is sent to the target.

/// What `python3 -c` runs. It shows in the target's process list, so it is short.
pub(crate) const BOOT: &str = include_str!("guest/boot.py");

const LOADER: &str = include_str!("guest/loader.py");

/// The guest's modules that start and end a process tree. The keeper of a job uses them too.
pub const SUPERVISOR_MODULES: [(&str, &str); 3] = [
    ("supervisor", include_str!("guest/supervisor.py")),
    ("process_tree", include_str!("guest/process_tree.py")),
    ("scratch", include_str!("guest/scratch.py")),
];

/// The other modules that the guest can import, by name.
const MODULES: &[(&str, &str)] = &[
    ("calls", include_str!("guest/calls.py")),
    ("codec", include_str!("guest/codec.py")),
    ("disk", include_str!("guest/disk.py")),
    ("events", include_str!("guest/events.py")),
    ("files", include_str!("guest/files.py")),
    ("lanes", include_str!("guest/lanes.py")),
    ("fork_server", include_str!("guest/fork_server.py")),
    ("process", include_str!("guest/process.py")),
    ("relay", include_str!("../contract/mailbox/relay.py")),
    ("search", include_str!("guest/search.py")),
    ("server", include_str!("guest/server.py")),
    ("sockets", include_str!("guest/sockets.py")),
    ("staged", include_str!("guest/staged.py")),
    ("wire", include_str!("guest/wire.py")),
];

/// What [`BOOT`] reads: the loader, and then the modules that the loader reads.
pub(crate) fn bundle() -> String {
    let mut bundle = format!("{}\n{LOADER}", LOADER.len());
    for (name, source) in MODULES.iter().chain(&SUPERVISOR_MODULES) {
        bundle += &format!("{name} {}\n{source}", source.len());
    }
    bundle + "\n"
}
