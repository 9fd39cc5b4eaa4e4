//! The sandboxes and the snapshots that the server holds, from their making to their removal.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::http::StatusCode;
use chrono::Utc;
use errand::backend::{keys, random_hex};
use errand::{Config, Error, ErrorKind};
use futures::future::join_all;
use parking_lot::Mutex;

use super::options::Options;
use super::records::{Record, SANDBOX, SNAPSHOT, Saved, Store, after};
use super::refusal::{Answer, Refusal, to_the_end};
use super::sandbox::Sandbox;
use super::templates::{DEFAULT, Templates};

/// How often deadlines are looked at, and how long a removal that has failed waits for its next try.
const TICK: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(10);
pub const DEFAULT_TIMEOUT: u32 = 300;

pub struct Registry {
    pub options: Options,
    pub templates: Templates,
    pub created: AtomicU64,
    pub expired: AtomicU64,
    /// What the sandboxes' names at the backend start with.
    prefix: String,
    store: Arc<Store>,
    /// Those that are being made or removed are here too.
    sandboxes: Mutex<HashMap<String, Arc<Sandbox>>>,
    /// Each has a reference for every request that is about to start sandboxes from it.
    snapshots: Mutex<HashMap<String, Arc<Saved>>>,
    warn: fn(String),
}

impl Registry {
    /// Finds what an earlier server has left.
    pub async fn open(
        config: &Config,
        options: Options,
        warn: fn(String),
    ) -> Result<Arc<Self>, Error> {
        let templates = Templates::new(config, &options)?;
        templates.0.values().flat_map(|it| it.idle.warnings()).cloned().for_each(warn);
        let settings = config.settings(keys::ALL);
        let name: String = settings.get(&keys::SANDBOX)?;
        let store = Arc::new(Store::open(settings.state_dir()?.join("served").join(&name))?);
        let saved =
            store.load::<Saved>(SNAPSHOT).into_iter().filter_map(|it| it.map_err(warn).ok());
        let registry = Arc::new(Self {
            snapshots: Mutex::new(saved.map(|it| (it.id.clone(), Arc::new(it))).collect()),
            sandboxes: Mutex::default(),
            prefix: format!("{name:.19}"),
            created: 0.into(),
            expired: 0.into(),
            options,
            templates,
            store,
            warn,
        });
        let records = registry
            .store
            .load::<Record>(SANDBOX)
            .into_iter()
            .filter_map(|it| it.map_err(warn).ok());
        join_all(records.map(async |record| {
            let id = record.id.clone();
            if let Err(why) = registry.restore(record).await {
                warn(format!("the sandbox {id} is left alone: {}", why.message));
            }
        }))
        .await;
        registry.sweep_snapshots().await;
        Ok(registry)
    }

    async fn restore(&self, mut record: Record) -> Answer<()> {
        let template = self.templates.get(&record.target)?;
        record.last_moment =
            record.last_moment.min(after(record.started, self.options.max_lifetime));
        record.deadline = record.deadline.min(record.last_moment);
        // If the backend does not answer now, the sandbox may still be there.
        let is_there =
            template.idle.provider().has_sandbox(&self.name_of(&record)).await.unwrap_or(true);
        record.is_killed |= !template.is_persistent || !is_there || record.last_moment < Utc::now();
        let sandbox = self.build(record.clone()).await?;
        self.sandboxes.lock().insert(record.id, sandbox.clone());
        if record.is_killed {
            sandbox.condemn();
        } else if record.paused.is_some() {
            // The last server's end let its processes go on.
            tokio::spawn(async move { sandbox.pause().await });
        }
        Ok(())
    }

    fn name_of(&self, record: &Record) -> String {
        format!("{}-{}", self.prefix, record.id)
    }

    async fn build(&self, record: Record) -> Answer<Arc<Sandbox>> {
        let template = self.templates.get(&record.target)?;
        let session = template.session(&self.name_of(&record), &record)?;
        if !record.is_killed {
            record.network.apply(record.allows_internet, &session).await?;
        }
        Ok(Arc::new(Sandbox::new(record, session, self.store.clone(), template.is_persistent)))
    }

    pub fn find(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes.lock().get(id).filter(|it| !it.gone.is_cancelled()).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.lock().values().filter(|it| !it.gone.is_cancelled()).cloned().collect()
    }

    /// The seconds that a client's timeout stands for.
    pub fn timeout(&self, asked: Option<u32>) -> Answer<u32> {
        let most = self.options.max_lifetime;
        match asked {
            Some(seconds) if seconds > most => Err(Refusal::invalid(format!(
                "{seconds} s is past this server's --max-lifetime of {most} s"
            ))),
            asked => Ok(asked.unwrap_or(DEFAULT_TIMEOUT.min(most))),
        }
    }

    /// Sets the target, the snapshot and the variables of a record from its template.
    pub fn choose_template(&self, record: &mut Record) -> Answer<Option<Arc<Saved>>> {
        let saved = self.snapshot(&record.template);
        match (self.templates.target(&record.template), &saved) {
            (Some(target), _) => record.target = target.into(),
            (None, Some(saved)) => {
                (record.target, record.snapshot) = (saved.target.clone(), Some(saved.id.clone()));
                record.env =
                    saved.env.clone().into_iter().chain(std::mem::take(&mut record.env)).collect();
            }
            // `errand snapshot create` may have taken it.
            _ if record.template.starts_with("snap-")
                && !self.snapshots.lock().contains_key(&record.template) =>
            {
                (record.target, record.snapshot) = (DEFAULT.into(), Some(record.template.clone()));
            }
            _ => drop(self.templates.get(&record.template)?),
        }
        Ok(saved)
    }

    /// Makes a sandbox, or gives the one that has the record's idempotency key or MCP name.
    pub async fn create(self: &Arc<Self>, mut record: Record) -> Answer<Arc<Sandbox>> {
        (record.id, record.started) = (random_hex(20), Utc::now());
        (record.access_token, record.traffic_token) = (random_hex(48), random_hex(48));
        record.last_moment = after(record.started, self.options.max_lifetime);
        record.set_timeout(record.timeout);
        let (new, registry) = (self.build(record.clone()).await?, self.clone());
        to_the_end(async move {
            let sandbox = registry.admit(&new, &record)?;
            let opened = sandbox.open().await;
            if Arc::ptr_eq(&sandbox, &new) {
                // The time that an image takes to come is not the client's.
                if let Err(why) =
                    opened.clone().and_then(|()| new.change(|it| it.set_timeout(it.timeout)))
                {
                    let _ = registry.kill(new).await;
                    return Err(why);
                }
                registry.created.fetch_add(1, Ordering::Relaxed);
            }
            opened.map(|()| sandbox)
        })
        .await
    }

    fn admit(&self, new: &Arc<Sandbox>, record: &Record) -> Answer<Arc<Sandbox>> {
        let (mut all, most) = (self.sandboxes.lock(), self.options.max_sandboxes);
        let is_the_same = |other: &&Arc<Sandbox>| {
            let other = other.record.lock();
            let has_its_key =
                record.idempotency_key.is_some() && other.idempotency_key == record.idempotency_key;
            !other.is_killed
                && (has_its_key || record.mcp_name.is_some() && other.mcp_name == record.mcp_name)
        };
        if let Some(earlier) = all.values().find(is_the_same) {
            return Ok(earlier.clone());
        } else if all.len() >= most {
            let why =
                format!("the server has its {most} sandboxes: kill one, or raise --max-sandboxes");
            return Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, why));
        }
        // Until it is open, only its hard lifetime can end it.
        new.record.lock().deadline = record.last_moment;
        self.store.save(SANDBOX, &record.id, record)?;
        all.insert(record.id.clone(), new.clone());
        Ok(new.clone())
    }

    /// If the backend fails to remove it, that is tried again later.
    pub async fn kill(self: &Arc<Self>, sandbox: Arc<Sandbox>) -> Answer<()> {
        sandbox.condemn();
        let registry = self.clone();
        to_the_end(async move {
            let mut turn = sandbox.turn.lock().await;
            turn.take();
            registry.remove(&sandbox).await
        })
        .await
    }

    async fn remove(&self, sandbox: &Sandbox) -> Answer<()> {
        sandbox.session.destroy().await?;
        self.store.remove(SANDBOX, &sandbox.id);
        self.sandboxes.lock().remove(&sandbox.id);
        if sandbox.record.lock().snapshot.is_some() {
            self.sweep_snapshots().await;
        }
        Ok(())
    }

    /// Pauses and removes sandboxes when their time has come. It never returns.
    pub async fn keep_deadlines(self: Arc<Self>) {
        loop {
            let (now, all) = (Utc::now(), Vec::from_iter(self.sandboxes.lock().values().cloned()));
            for sandbox in all.into_iter().filter(|it| it.record.lock().is_due(now)) {
                let registry = self.clone();
                tokio::spawn(async move { registry.expire(&sandbox).await });
            }
            tokio::time::sleep(TICK).await;
        }
    }

    async fn expire(&self, sandbox: &Sandbox) {
        // Whoever has the turn is seeing to it.
        let Ok(mut turn) = sandbox.turn.try_lock() else { return };
        let (record, now) = (sandbox.record.lock().clone(), Utc::now());
        if !record.is_due(now) {
            return;
        } else if record.pauses_itself
            && record.paused.is_none()
            && !record.is_killed
            && now < record.last_moment
        {
            // Its files are worth more than the freeze, so it counts as paused even if that fails.
            *turn = sandbox.session.pause().await.ok();
            if sandbox.change(|it| it.paused = Some(Utc::now())).is_ok() {
                return;
            }
        }
        self.expired.fetch_add((!record.is_killed).into(), Ordering::Relaxed);
        sandbox.condemn();
        turn.take();
        if let Err(why) = self.remove(sandbox).await {
            (self.warn)(format!("the sandbox {} is not yet removed: {}", sandbox.id, why.message));
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Lets go of the sandboxes. Those that are persistent stay for the next server.
    pub async fn close(&self) {
        let all = Vec::from_iter(self.sandboxes.lock().values().cloned());
        join_all(all.iter().map(|it| it.session.close())).await;
    }

    /// The snapshots that have not been deleted.
    pub fn snapshots(&self) -> Vec<Arc<Saved>> {
        self.snapshots.lock().values().filter(|it| it.is_kept).cloned().collect()
    }

    /// By id or by name.
    pub fn snapshot(&self, name: &str) -> Option<Arc<Saved>> {
        self.snapshots().into_iter().find(|it| it.id == name || it.name.as_deref() == Some(name))
    }

    pub async fn take_snapshot(
        &self,
        sandbox: &Sandbox,
        name: Option<String>,
        is_kept: bool,
    ) -> Answer<Arc<Saved>> {
        let Record { target, env, .. } = sandbox.record.lock().clone();
        let id = sandbox.session.snapshot(name.as_deref().unwrap_or_default()).await?.id;
        // The name moves on, and the earlier snapshot keeps its id.
        if let Some(earlier) = name.as_deref().and_then(|name| self.snapshot(name)) {
            self.save_snapshot(Saved { name: None, ..Arc::unwrap_or_clone(earlier) })?;
        }
        self.save_snapshot(Saved {
            id,
            time: Utc::now(),
            name,
            sandbox: sandbox.id.clone(),
            target,
            env,
            is_kept,
        })
    }

    pub fn save_snapshot(&self, saved: Saved) -> Answer<Arc<Saved>> {
        let saved = Arc::new(saved);
        self.snapshots.lock().insert(saved.id.clone(), saved.clone());
        Ok(self.store.save(SNAPSHOT, &saved.id, &*saved).map(|()| saved)?)
    }

    /// Removes the snapshots that are not kept, and that no sandbox has started from.
    pub async fn sweep_snapshots(&self) {
        let used = Vec::from_iter(
            self.sandboxes.lock().values().filter_map(|it| it.record.lock().snapshot.clone()),
        );
        let is_spare = |id: &String, it: &mut Arc<Saved>| {
            !it.is_kept && Arc::strong_count(it) == 1 && !used.contains(id)
        };
        let spare = Vec::from_iter(self.snapshots.lock().extract_if(is_spare));
        for (id, saved) in spare {
            let Ok(template) = self.templates.get(&saved.target) else { continue };
            match template.idle.remove_snapshot(&id).await {
                Err(why) if why.kind() != ErrorKind::NotFound => {
                    drop(self.snapshots.lock().insert(id, saved))
                }
                _ => self.store.remove(SNAPSHOT, &id),
            }
        }
    }
}
