//! Lists and removes what errand made. It touches nothing that lacks errand's labels.

use errand_core::{Error, ErrorKind, Removal, Result, SandboxInfo};
use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;

use crate::cluster::{Namespace, Object};
use crate::manifest::{self, OURS, container_of};
use crate::startup::{self, has_ended};

fn sandbox_of(object: &impl Object) -> String {
    object.annotations().get(manifest::SANDBOX).cloned().unwrap_or_default()
}

fn mounts(pod: &Pod, claim: &PersistentVolumeClaim) -> bool {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes
        .flat_map(|volume| &volume.persistent_volume_claim)
        .any(|it| it.claim_name == claim.name_any())
}

pub(crate) async fn find(
    namespace: &Namespace,
    labels: &str,
) -> Result<(Vec<Pod>, Vec<PersistentVolumeClaim>)> {
    let params = ListParams::default().labels(labels);
    let pods = namespace.list(params.clone()).await?;
    match namespace.list::<PersistentVolumeClaim>(params).await {
        // The permission to list claims is an optional part of the Role.
        Err(error) if error.kind() == ErrorKind::Permission => Ok((pods, Vec::new())),
        claims => Ok((
            pods,
            claims?.into_iter().filter(|it| it.metadata.deletion_timestamp.is_none()).collect(),
        )),
    }
}

pub(crate) async fn list(namespace: &Namespace) -> Result<Vec<SandboxInfo>> {
    let (pods, claims) = find(namespace, OURS).await?;
    let mut all = Vec::new();
    for pod in &pods {
        let mut info = SandboxInfo::default();
        (info.id, info.name) = (pod.name_any(), sandbox_of(pod));
        info.state = startup::phase(pod).to_lowercase();
        info.image = container_of(pod).and_then(|it| it.image.clone()).unwrap_or_default();
        // An unused pod ends by itself, so treat any other as in use.
        info.in_use = !has_ended(pod);
        info.has_data = claims.iter().any(|claim| mounts(pod, claim));
        all.push(info);
    }
    for claim in claims.iter().filter(|claim| !pods.iter().any(|pod| mounts(pod, claim))) {
        let mut info = SandboxInfo::default();
        (info.id, info.name) = (claim.name_any(), sandbox_of(claim));
        (info.state, info.has_data) = ("data only".into(), true);
        all.push(info);
    }
    Ok(all)
}

pub(crate) async fn destroy(
    namespace: &Namespace,
    sandbox: &SandboxInfo,
    removal: Removal,
) -> Result<()> {
    let (pods, claims) = find(namespace, &manifest::selector(&sandbox.name)).await?;
    let (named, others): (Vec<_>, Vec<_>) =
        pods.into_iter().partition(|pod| pod.name_any() == sandbox.id);
    let its = |claim: &&PersistentVolumeClaim| {
        claim.name_any() == sandbox.id || named.iter().any(|pod| mounts(pod, claim))
    };
    let claim = claims.iter().find(its);
    if named.is_empty() && claim.is_none() {
        return Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no sandbox {} in {namespace}", sandbox.id),
        ));
    }
    let claim = claim.filter(|_| removal == Removal::WithData);
    let sharers: Vec<_> =
        others.into_iter().filter(|pod| claim.is_some_and(|it| mounts(pod, it))).collect();
    if let Some(user) = sharers.iter().find(|pod| !has_ended(pod)) {
        let why = format!("the pod {} uses the same data: remove it first", user.name_any());
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    try_join_all(named.into_iter().map(|pod| startup::remove(namespace, pod))).await?;
    match claim {
        Some(claim) => namespace.delete(claim).await,
        None => Ok(()),
    }
}

/// Deletes the pods that the cluster would keep: those that have ended, and unscheduled ones that
/// are past their deadline. Only a node enforces a deadline.
pub(crate) async fn sweep(namespace: &Namespace) {
    let idle = ListParams::default().labels(OURS).fields("status.phase!=Running");
    let pods = namespace.list::<Pod>(idle).await.unwrap_or_default();
    let spent = |pod: &&Pod| {
        matches!(startup::phase(pod), "Succeeded" | "Failed") || is_overdue(pod) == Some(true)
    };
    join_all(pods.iter().filter(spent).map(|pod| namespace.delete(pod))).await;
}

fn is_overdue(pod: &Pod) -> Option<bool> {
    let spec = pod.spec.as_ref().filter(|spec| spec.node_name.is_none())?;
    let age = Timestamp::now().as_second() - pod.creation_timestamp()?.0.as_second();
    Some(age > spec.active_deadline_seconds?)
}
