//! Logs in with keys and certificates, from files and the agent. It never prompts.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use errand_core::host::blocking;
use russh::MethodKind;
use russh::client::{AuthResult, Handle};
use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Certificate, PrivateKey, PrivateKeyWithHashAlg, PublicKey};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::known_hosts::Checker;
use crate::route::{Hop, Identities};

/// The private keys read so far, since decrypting one is slow by design.
#[derive(Default)]
pub(crate) struct Keyring(Mutex<HashMap<PathBuf, Arc<PrivateKey>>>);

impl Keyring {
    /// Reads and caches a key. The error says why the file cannot be used.
    async fn load(
        &self,
        path: &Path,
        passphrase: Option<String>,
    ) -> Result<Arc<PrivateKey>, String> {
        let mut keys = self.0.lock().await;
        if let Some(key) = keys.get(path) {
            return Ok(key.clone());
        }
        let text =
            tokio::fs::read_to_string(path).await.map_err(|e| format!("cannot be read: {e}"))?;
        let key = blocking(move || Ok(decode(&text, passphrase.as_deref()))).await;
        let key = Arc::new(key.map_err(|why| why.to_string())??);
        keys.insert(path.to_owned(), key.clone());
        Ok(key)
    }
}

fn decode(text: &str, passphrase: Option<&str>) -> Result<PrivateKey, String> {
    let key = match russh::keys::decode_secret_key(text, None) {
        Ok(key) => key,
        Err(why)
            if matches!(why, russh::keys::Error::KeyIsEncrypted) || text.contains("ENCRYPTED") =>
        {
            let locked =
                "is encrypted: add it to the agent with ssh-add, or set SSH_KEY_PASSPHRASE";
            russh::keys::decode_secret_key(text, Some(passphrase.ok_or(locked)?))
                .map_err(|_| "is encrypted, and SSH_KEY_PASSPHRASE does not open it")?
        }
        Err(why) => return Err(format!("is not a private key that errand can read ({why})")),
    };
    if key.algorithm().as_str().starts_with("sk-") {
        return Err("is on a security key: add it to the agent with ssh-add".into());
    }
    Ok(key)
}

/// One way to log in.
enum LoginMethod {
    File(PathBuf, Option<Certificate>),
    Agent(AgentIdentity),
}

impl LoginMethod {
    fn label(&self) -> String {
        match self {
            Self::File(path, None) => path.display().to_string(),
            Self::File(path, Some(_)) => format!("the certificate of {}", path.display()),
            Self::Agent(identity) => format!("the agent's key {:?}", identity.comment()),
        }
    }
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// The public half of a key file, where that can be had without a passphrase.
fn public_half(path: &Path) -> Option<KeyData> {
    let text = fs::read_to_string(path).unwrap_or_default();
    let public = |text: &str| Some(PublicKey::from_openssh(text.trim()).ok()?.key_data().clone());
    let private =
        PrivateKey::from_openssh(&text).or_else(|_| russh::keys::decode_secret_key(&text, None));
    let inside = private.ok().map(|key| key.public_key().key_data().clone());
    inside
        .or_else(|| public(&text))
        .or_else(|| public(&fs::read_to_string(beside(path, ".pub")).ok()?))
}

/// Explicitly configured keys go first, since a server disconnects after a few refusals.
fn offers(identities: &Identities, mut in_agent: Vec<AgentIdentity>) -> Vec<LoginMethod> {
    let implied = identities.files.iter().map(|file| beside(file, "-cert.pub"));
    let paths = identities.certificates.iter().cloned().chain(implied);
    let mut certificates: Vec<_> =
        paths.filter_map(|path| Certificate::read_file(&path).ok()).collect();
    let mut certified = |key: &KeyData| -> Vec<Certificate> {
        certificates.extract_if(.., |certificate| certificate.public_key() == key).collect()
    };
    let with_certificates = |identity: AgentIdentity, certificates: Vec<Certificate>| {
        let comment = identity.comment().to_owned();
        let signed =
            move |certificate| AgentIdentity::Certificate { certificate, comment: comment.clone() };
        certificates.into_iter().map(signed).chain([identity]).map(LoginMethod::Agent)
    };
    let (mut first, mut last) = (Vec::new(), Vec::new());
    for (index, file) in identities.files.iter().enumerate() {
        if identities.files[..index].contains(file) || !identities.named && !file.exists() {
            continue;
        }
        let public = public_half(file);
        let mut signed = public.as_ref().map(&mut certified).unwrap_or_default();
        let same = |held: &mut AgentIdentity| Some(held.public_key().key_data()) == public.as_ref();
        let held: Vec<_> = in_agent.extract_if(.., same).collect();
        if held.is_empty() {
            let list = if identities.named { &mut first } else { &mut last };
            list.extend(
                signed
                    .drain(..)
                    .map(Some)
                    .chain([None])
                    .map(|c| LoginMethod::File(file.clone(), c)),
            );
        }
        for identity in held {
            first.extend(with_certificates(identity, std::mem::take(&mut signed)));
        }
    }
    for identity in in_agent {
        let signed = certified(identity.public_key().key_data());
        if !identities.only_files || !signed.is_empty() {
            first.extend(with_certificates(identity, signed));
        }
    }
    first.extend(last);
    first
}

struct Login<'a> {
    handle: &'a mut Handle<Checker>,
    hop: &'a Hop,
    keyring: &'a Keyring,
    agent: Option<AgentClient<UnixStream>>,
}

impl Login<'_> {
    async fn ask_agent(&mut self, socket: &Path) -> Result<Vec<AgentIdentity>, russh::keys::Error> {
        let agent = self.agent.insert(AgentClient::connect_uds(socket).await?);
        agent.request_identities().await
    }

    /// Tries one identity. The error says why it could not be offered.
    async fn offer(&mut self, offer: LoginMethod) -> Result<AuthResult, String> {
        let user = &self.hop.user;
        match offer {
            LoginMethod::File(path, certificate) => {
                let key = self.keyring.load(&path, self.hop.identities.passphrase.clone()).await?;
                let hash = self.hash(key.public_key().key_data()).await;
                let key = PrivateKeyWithHashAlg::new(key, hash);
                let answer = match certificate {
                    Some(signed) => self.handle.authenticate_openssh_cert(user, key, signed).await,
                    None => self.handle.authenticate_publickey(user, key).await,
                };
                answer.map_err(|why| format!("could not be offered ({why})"))
            }
            LoginMethod::Agent(identity) => {
                let hash = self.hash(identity.public_key().key_data()).await;
                let agent = self.agent.as_mut().ok_or("has no agent")?;
                let answer = match identity {
                    AgentIdentity::PublicKey { key, .. } => {
                        self.handle.authenticate_publickey_with(user, key, hash, agent).await
                    }
                    AgentIdentity::Certificate { certificate, .. } => {
                        self.handle
                            .authenticate_certificate_with(user, certificate, hash, agent)
                            .await
                    }
                };
                answer.map_err(|why| format!("could not sign ({why})"))
            }
        }
    }

    async fn hash(&mut self, key: &KeyData) -> Option<russh::keys::HashAlg> {
        if !key.is_rsa() {
            return None;
        }
        let best = self.handle.best_supported_rsa_hash().await.ok().flatten();
        best.unwrap_or(Some(russh::keys::HashAlg::Sha256))
    }
}

/// Offers each identity in turn. The error lists why each one failed.
pub(crate) async fn log_in(
    handle: &mut Handle<Checker>,
    hop: &Hop,
    keyring: &Keyring,
) -> Result<(), String> {
    let mut login = Login { handle, hop, keyring, agent: None };
    let mut remarks = Vec::new();
    let mut in_agent = Vec::new();
    if let Some(socket) = &hop.identities.agent {
        match login.ask_agent(socket).await {
            Ok(identities) => in_agent = identities,
            Err(why) => remarks.push(format!("the agent at {} failed ({why})", socket.display())),
        }
    }
    let mut remedy = "Set terminal.ssh_user and terminal.ssh_key, or add your public key to the account's authorized_keys";
    let offers = offers(&hop.identities, in_agent);
    if offers.is_empty() {
        // Some servers trust the client's network, and need no authentication.
        if login.handle.authenticate_none(&hop.user).await.is_ok_and(|answer| answer.success()) {
            return Ok(());
        }
        remarks.push("there is no key in ~/.ssh or in an agent".into());
    }
    for offer in offers {
        let label = offer.label();
        match login.offer(offer).await {
            Ok(AuthResult::Success) => return Ok(()),
            Ok(AuthResult::Failure { remaining_methods, partial_success }) => {
                let fate = if partial_success { "was not enough" } else { "was refused" };
                remarks.push(format!("{label} {fate}"));
                if remaining_methods.is_empty() {
                    remedy = "The server hung up, as it does after too many keys: name the right one in terminal.ssh_key";
                    break;
                }
                if !remaining_methods.contains(&MethodKind::PublicKey) {
                    remedy = "The server wants a password or a code, which the built-in client never asks for";
                    break;
                }
            }
            Err(remark) => remarks.push(format!("{label} {remark}")),
        }
    }
    Err(format!("cannot log in to {hop}: {}. {remedy}", remarks.join("; ")))
}
