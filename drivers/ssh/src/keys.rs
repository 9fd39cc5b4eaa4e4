//! The driver's settings.

errand_core::define_keys! { KEYS:
    HOST = "terminal.ssh_host", Text, "",
        "The host to log in to: an alias from `~/.ssh/config`, or `[user@]host[:port]`.";
    CLIENT = "terminal.ssh_client", Choice(&["builtin", "system"]), "builtin",
        "`system` runs your own `ssh`, for what errand's client lacks: ControlMaster, passwords, second factors, Kerberos.";
    USER = "terminal.ssh_user", Text, "",
        "The account to log in as; by default the SSH config's `User`, or your own name.";
    PORT = "terminal.ssh_port", Integer, "",
        "The server's port; by default the SSH config's `Port`, or 22.";
    KEY = "terminal.ssh_key", Path, "",
        "A private key to offer first. If it is encrypted, add it to the agent or set `SSH_KEY_PASSPHRASE`.";
    CONFIG = "terminal.ssh_config", Path, "",
        "An SSH config file to read in place of `~/.ssh/config` and `/etc/ssh/ssh_config`.";
    KNOWN_HOSTS = "terminal.ssh_known_hosts", Path, "",
        "The file of host keys; by default the SSH config's `UserKnownHostsFile`, or `~/.ssh/known_hosts`.";
    HOST_KEY_CHECKING = "terminal.ssh_host_key_checking", Choice(&["accept-new", "strict"]), "",
        "`accept-new` records the key of a new host, and `strict` refuses it. By default the SSH config's `StrictHostKeyChecking` decides, or else `accept-new`. A changed key is always refused.";
}

/// The remedy for whatever the built-in client cannot do.
pub(crate) const USE_SYSTEM: &str = "set terminal.ssh_client to system, which runs your own ssh";
