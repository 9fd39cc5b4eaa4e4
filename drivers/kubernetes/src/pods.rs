//! Finds or makes a sandbox's pod, and is the transport to it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use errand_core::images::{Mode, trust_repositories};
use errand_core::{Channel, Error, ErrorKind, Facts, OpenRequest, PtySize, Result, Transport};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;

use crate::cluster::{Namespace, Object};
use crate::manifest::{self, PodSettings, container_of};
use crate::preparation::{self, Findings};
use crate::{exec, keys, startup};

/// How long the cluster may still report a pod as running after it has ended.
pub(crate) const STATUS_LAG: Duration = Duration::from_secs(3);
/// Other sessions may be making and removing a pod of the same name.
const MAX_ATTEMPTS: usize = 4;

/// A pod in use. If the pod is the session's own, dropping this deletes it.
pub(crate) struct PodHandle {
    namespace: Namespace,
    name: String,
    owned: AtomicBool,
    reused: bool,
    read_only: bool,
    findings: Findings,
    notices: Vec<String>,
}

/// Finds or creates the sandbox's pod, and returns it once it is running.
pub(crate) async fn start(
    namespace: &Namespace,
    pod_settings: &PodSettings,
    request: &OpenRequest,
) -> Result<PodHandle> {
    let without_claim = || start_pod(namespace, pod_settings, request, None);
    let Some((name, claim)) = pod_settings.claim(request) else { return without_claim().await };
    let is_optional = !pod_settings.needs_claim;
    let found = match namespace.get::<PersistentVolumeClaim>(&name).await {
        Err(error) if is_optional && error.kind() == ErrorKind::Permission => {
            return without_claim().await;
        }
        found => found?,
    };
    let new_claim = match found {
        Some(found) => check_ours(&found).map(|()| None)?,
        None if is_optional && !should_claim(namespace, pod_settings, request, &claim).await? => {
            return without_claim().await;
        }
        None => namespace.create::<PersistentVolumeClaim>(&claim).await?,
    };
    let started = start_pod(namespace, pod_settings, request, Some(&name)).await;
    if let Some(claim) = new_claim.filter(|_| started.is_err()) {
        // A session with other settings may have begun to use it.
        let pods = namespace
            .list::<Pod>(ListParams::default().labels(&manifest::selector(&request.sandbox)));
        let is_removed = pods.await.is_ok_and(|pods| pods.iter().all(startup::has_ended))
            && namespace.delete(&claim).await.is_ok();
        // The cluster may have had no volume for the claim.
        if is_removed && is_optional && !request.closing.is_cancelled() {
            return without_claim().await;
        }
    }
    started
}

/// Whether to make `claim`, which the user did not ask for. The cluster must accept it and give it
/// a storage class, and the sandbox's files must not be in a running pod that has no claim.
async fn should_claim(
    namespace: &Namespace,
    pod_settings: &PodSettings,
    request: &OpenRequest,
    claim: &Value,
) -> Result<bool> {
    let earlier = namespace.get::<Pod>(&pod_settings.pod(request, None).0).await?;
    if earlier.is_some_and(|pod| !startup::has_ended(&pod)) {
        return Ok(false);
    }
    match namespace.dry_run::<PersistentVolumeClaim>(claim).await {
        Ok(Some(made)) => Ok(made.spec.is_some_and(|spec| spec.storage_class_name.is_some())),
        // Another session has just made it.
        Ok(None) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Permission => Ok(false),
        Err(error) => Err(error),
    }
}

async fn start_pod(
    namespace: &Namespace,
    pod_settings: &PodSettings,
    request: &OpenRequest,
    claim: Option<&str>,
) -> Result<PodHandle> {
    let (name, manifest) = pod_settings.pod(request, claim);
    let mut handle = PodHandle {
        namespace: namespace.clone(),
        name,
        owned: AtomicBool::new(!request.persistent),
        reused: false,
        read_only: false,
        findings: Findings::default(),
        notices: Vec::new(),
    };
    let has_claim = claim.is_some();
    let mut home = None;
    for _ in 0..MAX_ATTEMPTS {
        let mut manifest = manifest.clone();
        if pod_settings.mode == Mode::Hardened {
            preparation::add(&mut manifest, has_claim, home.as_deref());
        }
        let pod = handle.run(&manifest, pod_settings, request).await?;
        // A pod's mounts cannot change, so a home in an unusual place requires a second pod.
        match handle.findings.unmounted_home(&pod).filter(|_| handle.read_only || has_claim) {
            Some(found) => home = Some(found.to_owned()),
            None if request.persistent && !handle.reused => {
                let earlier =
                    notice_of_earlier_files(namespace, &handle.name, request, has_claim).await;
                handle.notices.extend(earlier);
                handle
                    .notices
                    .extend((!has_claim).then(|| notice_that_files_will_go(pod_settings)));
                return Ok(handle);
            }
            None => return Ok(handle),
        }
        startup::remove(namespace, pod).await?;
    }
    Err(keeps_changing(namespace, &handle.name))
}

fn notice_that_files_will_go(pod_settings: &PodSettings) -> String {
    let remedy = match pod_settings.mode {
        Mode::Hardened => format!(
            "A claim keeps them: see {} and {}.",
            keys::VOLUME_SIZE.name,
            keys::STORAGE_CLASS.name
        ),
        Mode::Image => format!("{} sets that time.", errand_core::keys::LIFETIME.name),
    };
    let lifetime = pod_settings.lifetime;
    format!(
        "This is a new pod, and its files go when it has been unused for {lifetime} s. {remedy}"
    )
}

/// A notice, if another pod of the sandbox has files that the new one lacks.
async fn notice_of_earlier_files(
    namespace: &Namespace,
    new: &str,
    request: &OpenRequest,
    has_claim: bool,
) -> Option<String> {
    let params = ListParams::default().labels(&manifest::selector(&request.sandbox));
    let pods = namespace.list::<Pod>(params).await.ok()?;
    let holds_files = |pod: &&Pod| {
        let command = container_of(pod).and_then(|it| it.command.as_ref()?.last());
        let is_other = pod.name_any() != new && command.is_some_and(|kind| kind == "shared");
        is_other && !startup::has_ended(pod) && !(has_claim && is_read_only(pod))
    };
    let old = pods.iter().find(holds_files)?.name_any();
    Some(format!(
        "The image or a setting has changed. The files that no claim holds are still in the pod \
         {old}, until it has been idle for its lifetime: go back to the old settings, or copy them \
         out with `kubectl cp`."
    ))
}

fn is_read_only(pod: &Pod) -> bool {
    let context = container_of(pod).and_then(|container| container.security_context.as_ref());
    context.is_some_and(|context| context.read_only_root_filesystem == Some(true))
}

fn keeps_changing(namespace: &Namespace, name: &str) -> Error {
    let why = format!("something keeps replacing the pod {name} in {namespace}: try again");
    Error::new(ErrorKind::Unavailable, why)
}

/// Finds or creates the pod. Also returns whether it was created.
async fn find_or_make(
    namespace: &Namespace,
    name: &str,
    manifest: &Value,
    shared: bool,
) -> Result<(Pod, bool)> {
    for attempt in 0..MAX_ATTEMPTS {
        // Look before creating: with a full quota, a create fails even if the pod already exists.
        if (shared || attempt > 0)
            && let Some(pod) = namespace.get::<Pod>(name).await?
        {
            check_ours(&pod)?;
            if !startup::has_ended(&pod) {
                return Ok((pod, false));
            }
            startup::remove(namespace, pod).await?;
        }
        if let Some(pod) = namespace.create(manifest).await? {
            return Ok((pod, true));
        }
    }
    Err(keeps_changing(namespace, name))
}

fn check_ours(object: &impl Object) -> Result<()> {
    let mut labels = manifest::OURS.split(',').filter_map(|label| label.split_once('='));
    if labels.all(|(name, value)| object.labels().get(name).is_some_and(|found| found == value)) {
        return Ok(());
    }
    let name = object.name_any();
    let why =
        format!("{name} was not made by this version of errand: choose another terminal.sandbox");
    Err(Error::new(ErrorKind::Unavailable, why))
}

impl PodHandle {
    pub fn was_reused(&self) -> bool {
        self.reused
    }

    /// Finds or makes the pod, and waits until it runs.
    async fn run(
        &mut self,
        manifest: &Value,
        pod_settings: &PodSettings,
        request: &OpenRequest,
    ) -> Result<Pod> {
        let namespace = &self.namespace;
        let (pod, made) = find_or_make(namespace, &self.name, manifest, request.persistent).await?;
        let running = startup::running(namespace, pod.clone(), pod_settings);
        let pod = match request.closing.run_until_cancelled(running).await {
            Some(Ok(pod)) => pod,
            Some(Err(error)) => {
                if made {
                    let _ = namespace.delete(&pod).await;
                }
                return Err(error);
            }
            None => {
                self.close().await?;
                return Err(Error::new(ErrorKind::Unavailable, "the session closed"));
            }
        };
        (self.read_only, self.reused) = (is_read_only(&pod), !made);
        self.findings = Findings::of(&pod);
        if made {
            self.notices.append(&mut self.findings.notices);
        }
        Ok(pod)
    }

    /// `argv`, run with the home that the init container chose.
    fn with_home(&self, argv: &[String]) -> Vec<String> {
        let prefix = |home| ["sh", "-c", r#"export HOME="$0"; exec "$@""#, home].map(String::from);
        self.findings.home.as_deref().into_iter().flat_map(prefix).chain(argv.to_vec()).collect()
    }
}

#[async_trait]
impl Transport for PodHandle {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        exec::spawn(&self.namespace, &self.name, &self.with_home(argv), None).await
    }

    fn has_pty(&self) -> bool {
        true
    }

    async fn spawn_on_pty(&self, argv: &[String], size: PtySize) -> Result<Channel> {
        // The size that is sent over the stream may come after the program has asked for it.
        let sized = format!(r#"stty rows {} cols {} 2>/dev/null; exec "$@""#, size.rows, size.cols);
        let argv = [&["sh", "-c", &sized, "sh"].map(String::from)[..], argv].concat();
        exec::spawn(&self.namespace, &self.name, &self.with_home(&argv), Some(size)).await
    }

    fn describe(&self, facts: &mut Facts) {
        facts.id.clone_from(&self.name);
        facts.notices.extend_from_slice(&self.notices);
        self.findings.repositories.iter().for_each(|dir| trust_repositories(facts, dir));
        facts.limits.memory = Some(errand_core::keys::MEMORY.name);
        facts.read_only_hint = self.read_only.then(|| {
            let key = keys::READ_ONLY_ROOT.name;
            format!(
                "the pod's root is read-only: write under $HOME, /workspace or /tmp, or set {key}: false"
            )
        });
    }

    async fn can_reconnect(&self) -> Result<bool> {
        if !self.owned.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let pod = self.namespace.get::<Pod>(&self.name).await?;
        Ok(pod.is_some_and(|pod| !startup::has_ended(&pod)))
    }

    async fn close(&self) -> Result<()> {
        if self.owned.load(Ordering::Relaxed) {
            self.namespace.delete_named::<Pod>(&self.name, None).await?;
            self.owned.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Drop for PodHandle {
    /// If the deletion never runs, the pod still exits by itself.
    fn drop(&mut self) {
        if *self.owned.get_mut()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (namespace, name) = (self.namespace.clone(), self.name.clone());
            runtime.spawn(async move { namespace.delete_named::<Pod>(&name, None).await });
        }
    }
}
