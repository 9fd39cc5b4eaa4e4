//! Host keys, in the files and the format that OpenSSH uses.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::{Error, ErrorKind, Result, quote};
use hmac::{Hmac, KeyInit, Mac};
use russh::client;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use crate::algorithms::Allowed;
use crate::banner::Banner;
use crate::config::is_absent;
use crate::keys::USE_SYSTEM;
use crate::pattern::matches_list;

/// Where one host's keys are kept, and what to do about a new one.
#[derive(Clone)]
pub(crate) struct KnownHosts {
    pub host: String,
    pub port: u16,
    pub files: Vec<PathBuf>,
    pub record_in: Option<PathBuf>,
    pub strict: bool,
    pub hash: bool,
    /// The file of `RevokedHostKeys`.
    pub revoked: Option<PathBuf>,
    /// The algorithms that a certificate authority may sign with.
    pub authority_algorithms: Allowed,
    pub least_rsa_bits: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Marker {
    Plain,
    Authority,
    Revoked,
}

struct Entry {
    marker: Marker,
    key: KeyData,
    file: PathBuf,
    line: usize,
    /// Whether the entry has no port while we use one other than 22. Such an entry can confirm a
    /// key, but a mismatch proves nothing: it may describe another server on that host.
    portless: bool,
}

/// The `known_hosts` entries for one host.
pub(crate) struct HostEntries {
    hosts: KnownHosts,
    entries: Vec<Entry>,
}

impl KnownHosts {
    fn name(&self) -> String {
        match self.port {
            22 => self.host.clone(),
            port => format!("[{}]:{port}", self.host),
        }
    }

    pub fn load(self) -> Result<HostEntries> {
        let mut entries = Vec::new();
        for file in &self.files {
            match fs::read(file) {
                Ok(bytes) => entries.extend(self.entries(file, &bytes)),
                Err(why) if is_absent(&why) => {}
                Err(why) => {
                    let why = format!("cannot check host keys in {}: {why}", file.display());
                    return Err(Error::new(ErrorKind::Config, format!("{why}; make it readable")));
                }
            }
        }
        entries.extend(self.revoked.as_deref().map(revoked_in).transpose()?.unwrap_or_default());
        Ok(HostEntries { hosts: self, entries })
    }

    fn entries(&self, file: &Path, bytes: &[u8]) -> Vec<Entry> {
        let name = self.name();
        let entry = |(index, line): (usize, &str)| {
            let mut words = line.split_whitespace();
            let (marker, names) = match words.next()? {
                "@cert-authority" => (Marker::Authority, words.next()?),
                "@revoked" => (Marker::Revoked, words.next()?),
                word if word.starts_with(['#', '@']) => return None,
                names => (Marker::Plain, names),
            };
            let portless = !names_host(names, &name);
            if portless && (self.port == 22 || !names_host(names, &self.host)) {
                return None;
            }
            let key = PublicKey::from_bytes(&BASE64_STANDARD.decode(words.nth(1)?).ok()?).ok()?;
            let key = key.key_data().clone();
            Some(Entry { marker, key, file: file.to_owned(), line: index + 1, portless })
        };
        String::from_utf8_lossy(bytes).lines().enumerate().filter_map(entry).collect()
    }

    /// Appends `key`, unless another process has just done so.
    pub fn record(&self, key: &KeyData) -> io::Result<()> {
        let Some(path) = &self.record_in else { return Ok(()) };
        if let Some(dir) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        }
        let mut file =
            OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)?;
        // Some network filesystems have no locks. The worst that follows is a line written twice.
        let _ = file.lock();
        let mut old = Vec::new();
        file.read_to_end(&mut old)?;
        if self.entries(path, &old).iter().any(|entry| entry.key == *key) {
            return Ok(());
        }
        let mut name = self.name();
        if self.hash {
            let mut salt = [0; 20];
            getrandom::fill(&mut salt).map_err(io::Error::other)?;
            let digest = digest(&salt, &name).unwrap_or_default();
            name =
                format!("|1|{}|{}", BASE64_STANDARD.encode(salt), BASE64_STANDARD.encode(digest));
        }
        let start = if old.last().is_none_or(|&byte| byte == b'\n') { "" } else { "\n" };
        let key = PublicKey::from(key.clone()).to_openssh().map_err(io::Error::other)?;
        file.write_all(format!("{start}{name} {key}\n").as_bytes())
    }
}

/// Reads the revoked keys. As in OpenSSH, every host is refused if the file cannot be read.
fn revoked_in(file: &Path) -> Result<Vec<Entry>> {
    let refuse = |why: String| {
        Error::new(ErrorKind::Config, format!("RevokedHostKeys {}: {why}", file.display()))
    };
    let bytes = fs::read(file).map_err(|why| refuse(format!("{why}; make it readable")))?;
    if bytes.starts_with(b"SSHKRL\n") {
        return Err(refuse(format!("errand reads a list of keys, and no KRL: {USE_SYSTEM}")));
    }
    let text = String::from_utf8_lossy(&bytes);
    let lines = (1..).zip(text.lines().map(str::trim));
    let entry = |(line, text): (usize, &str)| {
        let certified = || Certificate::from_openssh(text).map(|it| it.public_key().clone());
        let key = PublicKey::from_openssh(text).map(|it| it.key_data().clone());
        let key = certified().or(key);
        let key = key.map_err(|_| refuse(format!("line {line} is no public key: mend it")))?;
        Ok(Entry { marker: Marker::Revoked, key, file: file.to_owned(), line, portless: false })
    };
    lines.filter(|(_, text)| !text.is_empty() && !text.starts_with('#')).map(entry).collect()
}

fn digest(salt: &[u8], name: &str) -> Option<Vec<u8>> {
    let mac = Hmac::<sha1::Sha1>::new_from_slice(salt).ok()?;
    Some(mac.chain_update(name).finalize().into_bytes().to_vec())
}

fn names_host(names: &str, name: &str) -> bool {
    let Some((salt, hash)) = names.strip_prefix("|1|").and_then(|rest| rest.split_once('|')) else {
        return matches_list(names.to_lowercase().split(','), &name.to_lowercase());
    };
    let expected = BASE64_STANDARD.decode(salt).ok().and_then(|salt| digest(&salt, name));
    expected.is_some_and(|expected| BASE64_STANDARD.encode(expected) == hash)
}

impl HostEntries {
    fn marked(&self, marker: Marker) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.marker == marker)
    }

    /// Whether to ask the host for a certificate.
    pub fn has_authority(&self) -> bool {
        self.marked(Marker::Authority).next().is_some()
    }

    /// A sort key that puts first the key algorithms for which this host has a known key.
    pub fn rank(&self, algorithm: &Algorithm) -> u8 {
        let same = |entry: &&Entry| match algorithm {
            Algorithm::Rsa { .. } => entry.key.is_rsa(),
            other => entry.key.algorithm() == *other,
        };
        self.marked(Marker::Plain).filter(same).map(|e| u8::from(e.portless)).min().unwrap_or(2)
    }

    /// Accepts or refuses the host's key. Returns the key if it is new and should be recorded.
    pub fn check(&self, shown: &PublicKeyOrCertificate) -> Result<Option<KeyData>> {
        let (key, certificate) = match shown {
            PublicKeyOrCertificate::PublicKey { key, .. } => (key.key_data(), None),
            PublicKeyOrCertificate::Certificate(signed) => (signed.public_key(), Some(signed)),
        };
        let name = self.hosts.name();
        let print = format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256));
        let refuse = |why: String| Err(Error::new(ErrorKind::Unavailable, why));
        let signer = certificate.map(Certificate::signature_key);
        let revokes = |entry: &&Entry| entry.key == *key || Some(&entry.key) == signer;
        if let Some(Entry { file, line, .. }) = self.marked(Marker::Revoked).find(revokes) {
            return refuse(format!(
                "the host key of {name} ({print}) is revoked in {}:{line}: ask the host's administrator for a new one",
                file.display()
            ));
        }
        let least = self.hosts.least_rsa_bits;
        if key.rsa().is_some_and(|rsa| (rsa.key_size() as usize) < least) {
            return refuse(format!(
                "the host key of {name} ({print}) has under the {least} bits of RequiredRSASize: ask the host's administrator for a new one"
            ));
        }
        let flaw = certificate.map(|certificate| self.certificate_problem(certificate));
        if flaw == Some(None) || self.marked(Marker::Plain).any(|entry| entry.key == *key) {
            return Ok(None);
        }
        if let Some(Entry { file, line, .. }) = self.marked(Marker::Plain).find(|e| !e.portless) {
            let file = file.display().to_string();
            return refuse(format!(
                "the host key of {name} has changed: it is now {print}, which is not the one in {file}:{line}. \
                 Someone may be intercepting the connection. If you know that the key was replaced, run: ssh-keygen -f {} -R {}",
                quote(&file),
                quote(&name)
            ));
        }
        if let Some(Some(flaw)) = flaw {
            return refuse(format!(
                "the host certificate of {name} {flaw}: ask the host's administrator for a new one"
            ));
        }
        if self.hosts.strict {
            return refuse(format!(
                "{name} is not a known host, and host key checking is strict. Its key is {print}: \
                 if that is right, log in once with ssh to record it, or set terminal.ssh_host_key_checking to accept-new"
            ));
        }
        Ok(Some(key.clone()))
    }

    fn certificate_problem(&self, certificate: &Certificate) -> Option<&'static str> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let principals = certificate.valid_principals();
        let ours = |principal: &String| crate::pattern::matches(principal, &self.hosts.host);
        let trusted = self.marked(Marker::Authority).any(|e| e.key == *certificate.signature_key());
        if !trusted || certificate.verify_signature().is_err() {
            Some("is not signed by a known authority")
        } else if !self
            .hosts
            .authority_algorithms
            .admits(certificate.signature().algorithm().as_str())
        {
            Some("is signed in a way that CASignatureAlgorithms does not allow")
        } else if !certificate.cert_type().is_host() || !certificate.critical_options().is_empty() {
            Some("is not made for a host")
        } else if !(certificate.valid_after()..certificate.valid_before()).contains(&now) {
            Some("has expired or is not yet valid")
        } else if !principals.is_empty() && !principals.iter().any(ours) {
            Some("is for another name")
        } else {
            None
        }
    }
}

/// russh's handler. It checks the host's key, and records why it refused one.
pub(crate) struct Checker {
    pub trust: HostEntries,
    pub verdict: Arc<OnceLock<Result<Option<KeyData>>>>,
    pub banner: Banner,
}

impl client::Handler for Checker {
    type Error = russh::Error;

    async fn check_server_key(
        &mut self,
        shown: &PublicKeyOrCertificate,
    ) -> Result<bool, Self::Error> {
        let verdict = self.trust.check(shown);
        let accepted = verdict.is_ok();
        let _ = self.verdict.set(verdict);
        Ok(accepted)
    }

    async fn auth_banner(
        &mut self,
        text: &str,
        _: &mut client::Session,
    ) -> Result<(), Self::Error> {
        self.banner.add(text);
        Ok(())
    }
}
