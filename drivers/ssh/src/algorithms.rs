//! Chooses the algorithms to offer, and applies the SSH config's lists of host key and certificate
//! algorithms.

use russh::keys::Algorithm;
use russh::{Preferred, cipher, kex};

use crate::pattern::matches_list;

/// An option such as `HostKeyAlgorithms`: a list that replaces the default, or that starts with `+`
/// or `^` to add to it, or with `-` to take from it.
#[derive(Clone, Default)]
pub(crate) struct Allowed(pub Option<String>);

impl Allowed {
    /// Whether the list allows this algorithm. By default, all are allowed except those that use
    /// SHA-1.
    pub fn admits(&self, name: &str) -> bool {
        let by_default = !name.starts_with("ssh-rsa") && !name.starts_with("ssh-dss");
        let Some(list) = &self.0 else { return by_default };
        let is_listed = matches_list(list.trim_start_matches(['+', '^', '-']).split(','), name);
        match list.chars().next() {
            Some('+' | '^') => by_default || is_listed,
            Some('-') => by_default && !is_listed,
            _ => is_listed,
        }
    }
}

/// `rank` orders the kinds of host key.
pub(crate) fn preferred(
    host_keys: &Allowed,
    wants_certificate: bool,
    rank: impl Fn(&Algorithm) -> u8,
) -> Preferred {
    let usual = Preferred::default();
    let mut keys = usual.key.to_vec();
    keys.sort_by_key(rank);
    let mut certificates = keys.clone();
    keys.retain(|key| host_keys.admits(key.as_str()));
    certificates.retain(|key| {
        wants_certificate && host_keys.admits(&format!("{key}-cert-v01@openssh.com"))
    });

    // Processors have instructions for AES-GCM, which makes it the quickest at both ends.
    let mut ciphers = vec![cipher::AES_256_GCM, cipher::AES_128_GCM];
    ciphers.extend(usual.cipher.iter().filter(|name| **name != cipher::AES_256_GCM));
    // sntrup761 is far slower than the others, so it comes last, for servers that require it.
    let is_slow = |name: &kex::Name| name.as_ref().starts_with("sntrup");
    let mut exchanges = usual.kex.to_vec();
    exchanges.extend([kex::ECDH_SHA2_NISTP256, kex::ECDH_SHA2_NISTP384, kex::ECDH_SHA2_NISTP521]);
    exchanges.sort_by_key(is_slow);
    Preferred {
        kex: exchanges.into(),
        key: keys.into(),
        host_key_certificates: certificates.into(),
        cipher: ciphers.into(),
        ..usual
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_replaces_extends_or_trims_the_default() {
        let admitted = |list: Option<&str>| {
            let allowed = Allowed(list.map(String::from));
            ["ssh-ed25519", "rsa-sha2-512", "ssh-rsa"].map(|name| allowed.admits(name))
        };
        assert_eq!(admitted(None), [true, true, false]);
        assert_eq!(admitted(Some("+ssh-rsa")), [true, true, true]);
        assert_eq!(admitted(Some("-rsa-*")), [true, false, false]);
        assert_eq!(admitted(Some("ssh-rsa,rsa-sha2-512")), [false, true, true]);
    }
}
