//! Watches a pod until it runs or is gone, and gives the cluster's reason if it cannot run.

use std::time::Duration;

use errand_core::images::lent;
use errand_core::keys::GUEST_PYTHON_IMAGE;
use errand_core::{Error, ErrorKind, Result};
use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use tokio::time::{Instant, timeout, timeout_at};

use crate::cluster::Namespace;
use crate::keys;
use crate::manifest::{CONTAINER, LENDER, PodSettings};

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(120);
const REWATCH_PAUSE: Duration = Duration::from_millis(500);

/// The states of one pod, as they change.
struct Watch<'a> {
    namespace: &'a Namespace,
    pod: Pod,
    events: Option<BoxStream<'static, kube::Result<WatchEvent<Pod>>>>,
}

impl Watch<'_> {
    /// Waits for the pod's next update. Returns false if it is gone.
    async fn advance(&mut self) -> Result<bool> {
        let (name, namespace) = (self.pod.name_any(), self.namespace);
        let events = match &mut self.events {
            Some(events) => events,
            unopened => {
                let version = self.pod.resource_version().unwrap_or_default();
                let params = WatchParams::default().fields(&format!("metadata.name={name}"));
                let watch = |client| async move {
                    let pods = Api::<Pod>::namespaced(client, &namespace.name);
                    Ok(pods.watch(&params, &version).await?.boxed())
                };
                unopened.insert(namespace.call("watch a pod", watch).await?)
            }
        };
        let latest = match events.next().await {
            Some(Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod))) => Some(pod),
            Some(Ok(WatchEvent::Deleted(_))) => None,
            Some(Ok(WatchEvent::Bookmark(_))) => return Ok(true),
            // The server ended the watch, or has forgotten the version that it started from.
            _ => {
                self.events = None;
                tokio::time::sleep(REWATCH_PAUSE).await;
                namespace.get(&name).await?
            }
        };
        let same = latest.filter(|pod| pod.uid() == self.pod.uid());
        Ok(same.map(|pod| self.pod = pod).is_some())
    }
}

pub(crate) fn phase(pod: &Pod) -> &str {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    if pod.metadata.deletion_timestamp.is_some() {
        "Terminating"
    } else {
        phase.unwrap_or("Pending")
    }
}

/// Whether it will never serve a session again.
pub(crate) fn has_ended(pod: &Pod) -> bool {
    let ours = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let mut states = ours.filter(|container| container.name == CONTAINER).flat_map(|it| &it.state);
    matches!(phase(pod), "Terminating" | "Succeeded" | "Failed")
        || states.any(|state| state.terminated.is_some())
}

enum Stage {
    /// With the scheduler's reason, once it has given one.
    Unscheduled(Option<String>),
    Starting,
    /// The kubelet has put off the pull, as it does when many pods start at once.
    Throttled,
    Running,
    Failed(String),
}

fn stage(pod: &Pod, was_throttled: bool) -> Stage {
    let Some(status) = &pod.status else { return Stage::Unscheduled(None) };
    let said = |reason: &Option<String>, message: &Option<String>| {
        [reason, message]
            .into_iter()
            .flatten()
            .map(|text| text.trim())
            .collect::<Vec<_>>()
            .join(": ")
    };
    let mut running = false;
    for container in [&status.init_container_statuses, &status.container_statuses]
        .into_iter()
        .flatten()
        .flatten()
    {
        let Some(state) = &container.state else { continue };
        let is_lender = container.name == LENDER;
        let hopeless =
            |reason: &str| ["Err", "BackOff", "Invalid"].iter().any(|mark| reason.contains(mark));
        if let Some(waiting) =
            state.waiting.as_ref().filter(|it| it.reason.as_deref().is_some_and(hopeless))
        {
            let why = said(&waiting.reason, &waiting.message);
            if why.contains("pull QPS exceeded") {
                return Stage::Throttled;
            }
            // An older kubelet's back-off does not repeat the cause.
            if was_throttled && why.contains("BackOff") && !why.contains("ErrImagePull") {
                return Stage::Throttled;
            }
            let image = if is_lender { GUEST_PYTHON_IMAGE } else { keys::IMAGE }.name;
            return Stage::Failed(format!("{why}. Check {image} and {}", keys::PULL_SECRETS.name));
        }
        if let Some(end) =
            state.terminated.as_ref().filter(|end| end.exit_code != 0 && status.reason.is_none())
        {
            let why = said(&end.reason, &end.message);
            return Stage::Failed(match is_lender {
                true => format!("no Python could be lent: {why}; {}", lent::REMEDY),
                false => format!("{why}. The image needs sh and sleep, and enough memory"),
            });
        }
        running |= container.name == CONTAINER && state.running.is_some();
    }
    if has_ended(pod) {
        let why = said(&status.reason.clone().or_else(|| Some(phase(pod).into())), &status.message);
        return Stage::Failed(format!("{why}. Try again"));
    }
    let conditions = status.conditions.iter().flatten();
    match conditions.into_iter().find(|condition| condition.type_ == "PodScheduled") {
        _ if running => Stage::Running,
        _ if pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some()) => Stage::Starting,
        condition => Stage::Unscheduled(condition.map(|it| said(&it.reason, &it.message))),
    }
}

/// Waits for `pod` to run, and deletes it if it cannot, whoever made it.
pub(crate) async fn running(
    namespace: &Namespace,
    pod: Pod,
    pod_settings: &PodSettings,
) -> Result<Pod> {
    let mut watch = Watch { namespace, pod, events: None };
    let (mut refused_since, mut placed_since) = (None, None);
    let (began, mut was_throttled) = (Instant::now(), false);
    let why = loop {
        let stage = stage(&watch.pod, was_throttled);
        was_throttled |= matches!(stage, Stage::Throttled);
        let deadline = match &stage {
            Stage::Running => return Ok(watch.pod),
            Stage::Failed(why) => break why.clone(),
            Stage::Unscheduled(None) => began + pod_settings.start_timeout,
            Stage::Unscheduled(_) => {
                *refused_since.get_or_insert_with(Instant::now) + pod_settings.schedule_timeout
            }
            Stage::Starting | Stage::Throttled => {
                *placed_since.get_or_insert_with(Instant::now) + pod_settings.start_timeout
            }
        };
        match (timeout_at(deadline, watch.advance()).await, stage) {
            (Ok(Ok(true)), _) => {}
            (Ok(Ok(false)), _) => break "it was deleted. Try again".into(),
            (Ok(Err(error)), _) => return Err(error),
            (Err(_), Stage::Unscheduled(Some(why))) => {
                let why = why.trim_end_matches('.');
                break format!("{why}. Ask for less, or raise {}", keys::SCHEDULE_TIMEOUT.name);
            }
            (Err(_), _) => {
                let why = last_warning(namespace, &watch.pod)
                    .await
                    .unwrap_or_else(|| "it is still pending".into());
                break format!("{why}. If it is only slow, raise {}", keys::START_TIMEOUT.name);
            }
        }
    };
    let _ = namespace.delete(&watch.pod).await;
    let name = watch.pod.name_any();
    Err(Error::new(
        ErrorKind::Unavailable,
        format!("the pod {name} cannot start in {namespace}: {why}"),
    ))
}

/// Some troubles, such as a volume that cannot be mounted, show only in events.
async fn last_warning(namespace: &Namespace, pod: &Pod) -> Option<String> {
    let params =
        ListParams::default().fields(&format!("involvedObject.uid={},type=Warning", pod.uid()?));
    let events = namespace.list::<Event>(params).await.ok()?;
    let last = events.into_iter().max_by_key(|event| event.last_timestamp.clone())?;
    Some(format!("{}: {}", last.reason?, last.message?))
}

/// Deletes `pod`, and waits until it is gone.
pub(crate) async fn remove(namespace: &Namespace, pod: Pod) -> Result<()> {
    namespace.delete(&pod).await?;
    let name = pod.name_any();
    let mut watch = Watch { namespace, pod, events: None };
    let gone = async {
        while watch.advance().await? {}
        Ok(())
    };
    timeout(REMOVAL_TIMEOUT, gone).await.unwrap_or_else(|_| {
        let why = format!(
            "the pod {name} is still terminating in {namespace}: see whether its node is up"
        );
        Err(Error::new(ErrorKind::Unavailable, why))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The messages are those of the kubelet's image manager.
    fn is_final(reason: &str, message: &str, was_throttled: bool) -> bool {
        let state = serde_json::json!({"waiting": {"reason": reason, "message": message}});
        let status = serde_json::json!({"name": CONTAINER, "image": "a", "imageID": "",
            "ready": false, "restartCount": 0, "state": state});
        let pod = serde_json::json!({"metadata": {}, "status": {"containerStatuses": [status]}});
        matches!(stage(&serde_json::from_value(pod).unwrap(), was_throttled), Stage::Failed(_))
    }

    #[test]
    fn a_throttled_pull_is_waited_for_and_a_failed_one_is_not() {
        let back_off = r#"Back-off pulling image "a""#;
        assert!(!is_final("ErrImagePull", "pull QPS exceeded", false));
        assert!(!is_final("ImagePullBackOff", back_off, true));
        let repeated = format!("{back_off}: ErrImagePull: pull QPS exceeded");
        assert!(!is_final("ImagePullBackOff", &repeated, false));

        assert!(is_final("ImagePullBackOff", back_off, false));
        assert!(is_final("ErrImagePull", "not found", true));
        assert!(is_final(
            "ImagePullBackOff",
            &format!("{back_off}: ErrImagePull: not found"),
            true
        ));
    }
}
