//! The isolation that a session requires of its sandbox.

use std::path::PathBuf;

/// The parts of a config that a sandbox must enforce, though they are not a driver's settings.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Boundary {
    /// Set if the sandbox must have no network. It is a digest of what the proxy lets through, so
    /// sessions whose digests differ should not share a loopback.
    pub egress: Option<String>,
    /// The variables whose values must stay on the host.
    pub secrets: Vec<String>,
    /// The config file in use.
    pub config_file: Option<PathBuf>,
    /// The audit log, if there is one.
    pub audit_log: Option<PathBuf>,
    /// Whether the sandbox works in a copy of the project, and so must not get the project itself.
    pub has_a_copy: bool,
}

/// Whether a variable's name suggests a credential.
pub fn is_secret(name: &str) -> bool {
    const HARMLESS: &[&str] = &[
        "SSH_AUTH_SOCK",
        "XAUTHORITY",
        "AUTHOR_",
        "KEYBOARD",
        "KEYMAP",
        "KEYRING_BACKEND",
        "KEYRING_CONTROL",
        "KEYTIMEOUT",
        "TOKENIZERS_",
        "GIT_CONFIG_KEY_",
    ];
    const SECRET_WORDS: &[&str] = &[
        "KEY",
        "TOKEN",
        "SECRET",
        "PASSWORD",
        "PASSWD",
        "PASSPHRASE",
        "CREDENTIAL",
        "CREDS",
        "AUTH",
        "DSN",
        "WEBHOOK",
        "BEARER",
        "_PASS_",
        "_PWD_",
        "TERMINAL_DOCKER_ENV",
    ];
    let mut name = name.to_ascii_uppercase() + "_";
    for word in HARMLESS {
        if name.contains(word) {
            name = name.replace(word, "_");
        }
    }
    SECRET_WORDS.iter().any(|word| name.contains(word))
}
