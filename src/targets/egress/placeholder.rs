//! The placeholders that stand in for secrets' values in the sandbox.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use errand_core::{Error, Result, Settings, random_hex};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// The key's file, under the state directory. The suffix is the version of the format. Version 1 is
/// 64 hexadecimal digits.
const FILE: &str = "egress/placeholder-key-1";
const DIGITS: usize = 64;

/// The fixed prefixes of well-known kinds of token. A placeholder keeps the prefix, because some
/// clients check it.
const PUBLIC_PREFIXES: &str = "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- gldt- glrt- glsa_ glc_ \
    xoxb- xoxp- xoxa- xoxe- xapp- sk- sk-proj- sk-svcacct- sk-admin- sk-ant- sk-ant-api03- \
    sk-ant-admin01- sk-ant-oat01- sk-or-v1- sk_live_ sk_test_ rk_live_ rk_test_ hf_ gsk_ xai- pplx- \
    r8_ nvapi- tvly- AIza ya29. npm_ pypi- rubygems_ dckr_pat_ dop_v1_ hvs. lin_api_ ntn_ secret_ \
    shpat_ sbp_ sntrys_ SG. ATATT ATCTT ATBB e2b_";

/// The key from which placeholders are derived. Each machine has its own, so a placeholder means
/// nothing to errand on another machine.
pub(super) struct PlaceholderKey(String);

impl PlaceholderKey {
    pub fn of_this_machine(settings: &Settings) -> Result<Self> {
        let file = settings.state_dir()?.join(FILE);
        read_or_make(&file).map(Self).map_err(|why| Error::io(file.display(), &why))
    }

    pub fn for_one_session() -> Self {
        Self(random_hex(DIGITS))
    }

    /// The placeholder for a secret. Only its public prefix depends on the value, so it stays the
    /// same when a token is rotated.
    pub fn placeholder(&self, name: &str, value: &str) -> String {
        let prefixes = PUBLIC_PREFIXES.split_whitespace().filter(|it| value.starts_with(it));
        let start = match prefixes.max_by_key(|prefix| prefix.len()) {
            // Some tokens may hold only letters and digits after their prefix.
            Some(prefix) => format!("{prefix}errand"),
            None => "errand_".into(),
        };
        start + &self.digest(&format!("name {name}"))[..30]
    }

    /// A keyed digest that tells two values apart. Nobody without the key can use it to test a
    /// guess.
    pub fn fingerprint(&self, value: &str) -> String {
        self.digest(&format!("value {value}"))
    }

    fn digest(&self, text: &str) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("any length is a key");
        hex::encode(mac.chain_update(text).finalize().into_bytes())
    }
}

fn read_or_make(file: &Path) -> io::Result<String> {
    if !file.exists() {
        let dir = file.with_file_name("");
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        draft.write_all(random_hex(DIGITS).as_bytes())?;
        draft.as_file().sync_all()?;
        // If another errand process created the file first, use its key.
        let _ = draft.persist_noclobber(file);
    }
    let key = fs::read_to_string(file)?.trim().to_owned();
    let damaged = || io::Error::other("it is damaged, and removing it gives new placeholders");
    Some(key).filter(|key| key.len() == DIGITS).ok_or_else(damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_shows_only_a_public_prefix() {
        let seal = PlaceholderKey("0".repeat(DIGITS));
        let of = |value| seal.placeholder("TOKEN", value);
        assert_eq!(of("hunter2-and-more"), of("a much longer password than the other"));
        assert_eq!(of("xoxb-1234-5678"), of("xoxb-9"));
        assert!(of("xoxb-1234").starts_with("xoxb-errand") && of("my_pass").starts_with("errand_"));
        assert!(of("sk-ant-api03-abc").starts_with("sk-ant-api03-errand"));
        assert_eq!(of("ghp_a").len(), 40);
        assert_ne!(of("value"), seal.placeholder("OTHER", "value"));
        assert_ne!(of("value"), PlaceholderKey::for_one_session().placeholder("TOKEN", "value"));
    }
}
