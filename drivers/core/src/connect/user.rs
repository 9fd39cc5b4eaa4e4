//! A second connection to an open sandbox, as another user.

use std::sync::Arc;

use async_trait::async_trait;

use super::attach;
use crate::streams::tail;
use crate::{
    Backend, Channel, Delivery, Error, ErrorKind, ExecRequest, Exit, Facts, OpenRequest, PtySize,
    Result, Transport,
};

/// A user of a target, with the ids that the target gives it.
#[derive(Clone)]
pub struct User {
    /// The name as the caller wrote it.
    name: String,
    uid: u32,
    /// The user's groups, with the primary one first.
    groups: Vec<u32>,
    /// The user and the group that the backend runs as.
    own: (u32, u32),
}

impl User {
    /// Looks up `NAME` or `UID`, with an optional `:GID`.
    pub async fn find(backend: &dyn Backend, name: &str) -> Result<Self> {
        let (account, group) = name.split_once(':').map_or((name, None), |(a, b)| (a, Some(b)));
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-@$".contains(c);
        let is_plain = (1..=256).contains(&account.len()) && account.chars().all(plain);
        let group = group.map(str::parse::<u32>).transpose().ok();
        let Some(group) = group.filter(|_| is_plain && !account.starts_with('-')) else {
            let why = format!("{name:.80} is no user: write NAME, UID, NAME:GID or UID:GID");
            return Err(Error::new(ErrorKind::Invalid, why));
        };
        let mut request = ExecRequest::new(["sh", "-c", include_str!("user.sh"), "sh", account]);
        request.cwd = Some("/".into());
        request.timeout = Some(super::MIN_TIMEOUT);
        let process = backend.exec(request).await?;
        let ids = tail(process.stdout, 64 << 10).await.text;
        let ids: Result<Vec<u32>, _> =
            ids.split_terminator([':', ' ', '\n']).map(str::parse).collect();
        match (process.control.wait().await.exit, ids.as_deref()) {
            (Exit::Code(0), Ok([own_uid, own_gid, uid, groups @ ..])) if !groups.is_empty() => {
                let groups = group.map_or(groups.to_vec(), |group| vec![group]);
                Ok(Self { name: name.into(), uid: *uid, groups, own: (*own_uid, *own_gid) })
            }
            (Exit::Lost, _) => Err(Error::new(ErrorKind::Lost, "the backend was lost")),
            _ => {
                let why = format!("the target has no user {account}: name one in its /etc/passwd");
                Err(Error::new(ErrorKind::Invalid, why))
            }
        }
    }

    /// Whether the backend runs as this user already.
    pub fn is_current(&self) -> bool {
        self.uid == self.own.0 && (!self.name.contains(':') || self.groups[0] == self.own.1)
    }

    /// Connects to the sandbox of `backend`, which must outlive the result.
    pub async fn connect(
        &self,
        backend: &dyn Backend,
        request: &OpenRequest,
    ) -> Result<Arc<dyn Backend>> {
        let refuse = |why: &str| {
            Error::new(ErrorKind::Unsupported, format!("cannot run as {}: {why}", self.name))
        };
        let transport = backend.transport().ok_or_else(|| {
            refuse("this backend has only errand's own user. Start errand as that user")
        })?;
        let borrowed = match transport.as_user(&self.name) {
            Some(transport) => Borrowed { transport, prefix: Vec::new() },
            None if self.own.0 != 0 => {
                return Err(refuse(
                    "only root can change users on this backend. Configure it to run as that user",
                ));
            }
            None => {
                let mut prefix = backend.helper().await.map_err(|why| refuse(&why.to_string()))?;
                let groups = Vec::from_iter(self.groups.iter().map(u32::to_string));
                prefix.extend(["become".into(), self.uid.to_string(), groups.join(",")]);
                Borrowed { transport, prefix }
            }
        };
        attach(Arc::new(borrowed), request).await.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => refuse(error.to_string().lines().last().unwrap_or_default()),
            _ => error,
        })
    }
}

/// A transport that another backend owns, and so will close.
struct Borrowed {
    transport: Arc<dyn Transport>,
    prefix: Vec<String>,
}

#[async_trait]
impl Transport for Borrowed {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        self.transport.spawn(&[&self.prefix, argv].concat()).await
    }

    fn buffers_output(&self) -> bool {
        self.transport.buffers_output()
    }

    fn has_pty(&self) -> bool {
        self.transport.has_pty()
    }

    async fn spawn_on_pty(&self, argv: &[String], size: PtySize) -> Result<Channel> {
        self.transport.spawn_on_pty(&[&self.prefix, argv].concat(), size).await
    }

    fn delivery(&self) -> Delivery {
        self.transport.delivery()
    }

    fn observer(&self) -> Option<Arc<dyn crate::Observer>> {
        self.transport.observer()
    }

    fn describe(&self, facts: &mut Facts) {
        self.transport.describe(facts);
        facts.notices.clear();
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
