//! Which variables commands and scripts may see, judged by name alone.

pub(crate) use errand_core::is_secret;

/// Whether a strict script gets this variable of the host by default.
pub(super) fn is_basic(name: &str) -> bool {
    const PREFIXES: &[&str] = &[
        "PATH",
        "HOME",
        "USER",
        "LANG",
        "LC_",
        "TERM",
        "TMP",
        "TEMP",
        "SHELL",
        "LOGNAME",
        "XDG_",
        "PYTHONPATH",
        "VIRTUAL_ENV",
        "CONDA",
    ];
    const NAMES: &str = "HERMES_HOME HERMES_PROFILE HERMES_CONFIG HERMES_ENV HERMES_REAL_HOME TZ TZDIR \
        SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE HTTP_PROXY HTTPS_PROXY ALL_PROXY \
        NO_PROXY http_proxy https_proxy all_proxy no_proxy";
    let by_prefix =
        PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !name.starts_with("TERMINAL_");
    by_prefix || NAMES.split(' ').any(|basic| basic == name)
}

pub(super) const NO_EDITOR: (&str, &str) = ("GIT_EDITOR", "true");

/// The variables that keep pagers, git's editor and credential prompts from waiting for a person.
pub(super) const UNATTENDED: &[(&str, &str)] = &[
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("MANPAGER", "cat"),
    ("SYSTEMD_PAGER", "cat"),
    ("GH_PAGER", "cat"),
    ("AWS_PAGER", ""),
    NO_EDITOR,
    ("GIT_TERMINAL_PROMPT", "0"),
    ("GCM_INTERACTIVE", "never"),
    ("SSH_ASKPASS_REQUIRE", "never"),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_from_names_that_only_look_like_them() {
        for name in [
            "DEMO_API_KEY",
            "my_token",
            "PGPASSWORD",
            "MYSQL_PWD",
            "DB_PASS",
            "AUTHORIZATION",
            "GIT_AUTHOR_TOKEN",
        ] {
            assert!(is_secret(name), "{name}");
        }
        for name in [
            "SSH_AUTH_SOCK",
            "GIT_AUTHOR_NAME",
            "XAUTHORITY",
            "TOKENIZERS_PARALLELISM",
            "OLDPWD",
            "PWD",
        ] {
            assert!(!is_secret(name), "{name}");
        }
    }

    #[test]
    fn errands_own_settings_are_not_taken_for_the_terminals_type() {
        assert!(
            is_basic("TERM")
                && is_basic("LC_ALL")
                && !is_basic("TERMINAL_ENV")
                && is_basic("HTTPS_PROXY")
                && !is_basic("DATABASE_URL")
        );
    }
}
