//! The same machine as another user: a second target, whose connection goes through the first's.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use errand_core::{Backend, Error, ErrorKind, OpenRequest, Provider, Result, User};

use super::Target;

impl Target {
    /// The target for `name`, connected, with its shell in this one's directory.
    pub(crate) async fn for_user(self: &Arc<Self>, name: &str) -> Result<Arc<Self>> {
        let backend = self.connection.backend().await?;
        let known = self.users.lock().get(name).cloned();
        let other = match known {
            Some(other) => other,
            None => {
                let user = User::find(&*backend, name).await?;
                if user.is_current() {
                    return Ok(self.clone());
                }
                let other = Self::new(
                    &self.name,
                    Arc::new(UserProvider { target: Arc::downgrade(self), user }),
                    &self.settings,
                    self.connection.gate.as_ref().map(|gate| Arc::new(gate.for_another_user())),
                    self.report.clone(),
                    self.closing.child_token(),
                )?;
                self.users.lock().entry(name.into()).or_insert(Arc::new(other)).clone()
            }
        };
        other.connection.backend().await?;
        other.shell.inherit_from(&self.shell, &*backend);
        Ok(other)
    }
}

struct UserProvider {
    target: Weak<Target>,
    user: User,
}

impl UserProvider {
    fn target(&self) -> Result<Arc<Target>> {
        let closed = || Error::new(ErrorKind::Unavailable, "the connection is closed");
        self.target.upgrade().ok_or_else(closed)
    }
}

#[async_trait]
impl Provider for UserProvider {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let backend = self.target()?.connection.backend().await?;
        self.user.connect(&*backend, request).await
    }

    async fn endpoint(&self) -> Result<String> {
        self.target()?.connection.provider.endpoint().await
    }
}
