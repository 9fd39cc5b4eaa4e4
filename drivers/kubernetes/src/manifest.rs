//! The pod and the volume claim that the settings describe, and the labels that mark them as ours.

use std::collections::BTreeMap;
use std::time::Duration;

use errand_core::images::{Mode, lent};
use errand_core::{Mount, OpenRequest, Result, Settings, keys as shared, random_hex};
use k8s_openapi::api::core::v1::{Container, Pod};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::keys;

pub(crate) const CONTAINER: &str = "sandbox";
/// The init container that copies a lent Python, and the volume that it fills.
pub(crate) const LENDER: &str = "errand-python";
/// Selects what errand made. The format is the version of the labels, the names, and the layout
/// of a volume.
pub(crate) const OURS: &str = "app.kubernetes.io/managed-by=errand,errand.format=1";
/// As a label, the [`slug`] of `terminal.sandbox`; as an annotation, the name itself.
pub(crate) const SANDBOX: &str = "errand.sandbox";

/// The directories that can be written, each with the name of its volume.
const KEPT: [(&str, &str); 2] = [("home", "/root"), ("workspace", "/workspace")];
const SCRATCH: [(&str, &str); 2] = [("tmp", "/tmp"), ("var-tmp", "/var/tmp")];
/// What package managers need, to own files and to drop to their own accounts.
const CAPABILITIES: [&str; 5] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "SETGID", "SETUID"];
/// Without a request, Kubernetes uses the limit as one, and few nodes could fit a second pod.
const DISK_REQUEST_MB: u64 = 64;
const MAX_IDLE_CHECK_SECONDS: u64 = 10;

pub(crate) struct PodSettings {
    pub schedule_timeout: Duration,
    pub start_timeout: Duration,
    pub lifetime: u64,
    pub mode: Mode,
    /// Whether the image's entrypoint runs, with errand's command as its arguments.
    pub is_run: bool,
    /// All of the pod's spec that is the same for every sandbox.
    spec: Value,
    template: Value,
    claim_spec: Option<Value>,
    /// Whether the user asked for the claim, so that a sandbox must not start without it.
    pub needs_claim: bool,
    /// The image that lends its Python.
    lender: Option<String>,
}

impl PodSettings {
    pub fn new(settings: &Settings) -> Result<Self> {
        let template: Map<String, Value> = settings.get(&keys::POD_TEMPLATE)?;
        let stray = |(name, value): &(&String, &Value)| {
            !matches!(name.as_str(), "metadata" | "spec") || !value.is_object()
        };
        if let Some((name, _)) = template.iter().find(stray) {
            let why = format!("give only the maps `metadata` and `spec`, and mend `{name}`");
            return Err(settings.invalid(&keys::POD_TEMPLATE, why));
        }
        let size: u64 = settings.get(&keys::VOLUME_SIZE)?;
        let mode = Mode::of(settings)?;
        let needs_claim = size > 0 && settings.is_set(&keys::VOLUME_SIZE);
        if mode == Mode::Image && needs_claim && settings.get(&shared::PERSISTENT)? {
            let why = "a claim would cover the image's files, which terminal.container_mode: image \
                rules out: drop one of them, or mount a claim through the pod template";
            return Err(settings.invalid(&keys::VOLUME_SIZE, why));
        }
        let claim_spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": settings.get::<Option<String>>(&keys::STORAGE_CLASS)?,
            "resources": {"requests": {"storage": format!("{size}Mi")}},
        });
        Ok(Self {
            schedule_timeout: settings.seconds(&keys::SCHEDULE_TIMEOUT)?,
            start_timeout: settings.seconds(&keys::START_TIMEOUT)?,
            lifetime: settings.seconds(&shared::LIFETIME)?.as_secs().max(1),
            mode,
            is_run: Mode::is_run(settings)?,
            spec: spec(settings, mode)?,
            template: template.into(),
            lender: settings.get(&shared::GUEST_PYTHON_IMAGE)?,
            claim_spec: (size > 0 && mode == Mode::Hardened).then_some(claim_spec),
            needs_claim,
        })
    }

    /// The name and the manifest of the sandbox's claim, if it may have one.
    pub fn claim(&self, request: &OpenRequest) -> Option<(String, Value)> {
        let spec = self.claim_spec.as_ref().filter(|_| request.persistent)?;
        let name = format!("errand-{}", slug(&request.sandbox));
        let mut claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": spec});
        mark(&mut claim, &request.sandbox, &name);
        Some((name, claim))
    }

    /// The name and manifest of the sandbox's pod. A shared pod's name is derived from its
    /// manifest, so that sessions which start at once agree on one pod, and changed settings give a
    /// new one. Some fields are added after naming, so that they do not rename a pod that may hold
    /// files.
    pub fn pod(&self, request: &OpenRequest, claim: Option<&str>) -> (String, Value) {
        let empty = |(name, path): (&str, &str)| {
            (json!({"name": name, "emptyDir": {}}), json!({"name": name, "mountPath": path}))
        };
        let (mut volumes, mut mounts): (Vec<_>, Vec<_>) = SCRATCH.map(empty).into_iter().unzip();
        if let Some(claim) = claim {
            volumes.push(json!({"name": "data", "persistentVolumeClaim": {"claimName": claim}}));
            mounts.extend(
                KEPT.map(|(dir, path)| json!({"name": "data", "subPath": dir, "mountPath": path})),
            );
        } else {
            for (volume, mount) in KEPT.map(empty) {
                volumes.push(volume);
                mounts.push(mount);
            }
        }
        let mut script = String::from(include_str!("init.sh"));
        if self.mode == Mode::Image {
            (volumes, mounts) = (Vec::new(), Vec::new());
            script = script.split_inclusive('\n').filter(|it| !it.starts_with("chmod")).collect();
        }
        let command = json!([
            "sh",
            "-c",
            literal(&script),
            "errand-init",
            self.lifetime.to_string(),
            self.lifetime.min(MAX_IDLE_CHECK_SECONDS).to_string(),
            if request.persistent { "shared" } else { "throwaway" },
        ]);
        let field = if self.is_run { "args" } else { "command" };
        let container = json!({"name": CONTAINER, field: command, "volumeMounts": mounts});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": self.spec});
        merge(&mut pod, &json!({"spec": {"volumes": volumes, "containers": [container]}}));
        merge(&mut pod, &self.template);
        self.lend(&mut pod);
        pod.sort_all_objects();
        let end = if request.persistent { hash(&pod.to_string(), 10) } else { random_hex(10) };
        let name = format!("errand-{}-{end}", slug(&request.sandbox));
        mark(&mut pod, &request.sandbox, &name);
        self.amend(&mut pod);
        (name, pod)
    }

    /// Adds the init container that copies a lent Python. It has the sandbox's limits and
    /// restrictions, so that the same policies admit it.
    fn lend(&self, pod: &mut Value) {
        let Some((image, sandbox)) = self.lender.as_ref().zip(sandbox_container(pod)) else {
            return;
        };
        let mount =
            |read_only| json!([{"name": LENDER, "mountPath": lent::DIR, "readOnly": read_only}]);
        let copier = json!({
            "name": LENDER,
            "image": image,
            "command": lent::COPY.map(literal),
            "workingDir": "/",
            "volumeMounts": mount(false),
            "imagePullPolicy": sandbox["imagePullPolicy"],
            "resources": sandbox["resources"],
            "securityContext": sandbox["securityContext"],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        merge(sandbox, &json!({"volumeMounts": mount(true)}));
        let volume = json!({"name": LENDER, "emptyDir": {}});
        merge(pod, &json!({"spec": {"initContainers": [copier], "volumes": [volume]}}));
    }

    fn amend(&self, pod: &mut Value) {
        let Some(container) = sandbox_container(pod) else { return };
        let mut template = self.template.clone();
        let theirs = sandbox_container(&mut template).and_then(|it| it["env"].as_array());
        // The runtime then takes HOME from the image.
        if !theirs.is_some_and(|env| env.iter().any(|it| it["name"] == "HOME"))
            && let Some(Value::Array(env)) = container.get_mut("env")
        {
            env.retain(|variable| variable["name"] != "HOME");
        }
        // Whoever can start a process as another user must be able to end it.
        if let Some(Value::Array(kept)) = container.pointer_mut("/securityContext/capabilities/add")
            && kept.contains(&"SETUID".into())
            && !kept.contains(&"KILL".into())
        {
            kept.push("KILL".into());
        }
    }

    /// The template's writable mounts of volumes that outlive a pod.
    pub fn mounts(&self) -> Vec<Mount> {
        let (mut template, volumes) = (self.template.clone(), &self.template["spec"]["volumes"]);
        let mounts = sandbox_container(&mut template).and_then(|it| it["volumeMounts"].as_array());
        let shared = |mount: &Value| {
            let volume = volumes.as_array()?.iter().find(|it| it["name"] == mount["name"])?;
            let own = ["emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI"];
            let is_own = mount["readOnly"] == true || own.iter().any(|it| volume.get(it).is_some());
            let (source, target) = (format!("{volume} {}", mount["subPath"]), &mount["mountPath"]);
            Some(Mount { source, target: target.as_str()?.into() }).filter(|_| !is_own)
        };
        mounts.into_iter().flatten().filter_map(shared).collect()
    }
}

pub(crate) fn container_of(pod: &Pod) -> Option<&Container> {
    pod.spec.as_ref()?.containers.iter().find(|container| container.name == CONTAINER)
}

/// As [`container_of`], in a manifest.
pub(crate) fn sandbox_container(pod: &mut Value) -> Option<&mut Value> {
    let containers = pod.pointer_mut("/spec/containers")?.as_array_mut()?;
    containers.iter_mut().find(|container| container["name"] == CONTAINER)
}

/// Escapes text for a container's command, in which the kubelet expands `$(NAME)` and `$$`.
pub(crate) fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

fn spec(settings: &Settings, mode: Mode) -> Result<Value> {
    let secrets: Vec<String> = settings.get(&keys::PULL_SECRETS)?;
    let restrictions = json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": mode.has_read_only_root(settings, &keys::READ_ONLY_ROOT)?,
        "capabilities": {"drop": ["ALL"], "add": CAPABILITIES},
    });
    Ok(json!({
        "restartPolicy": "Never",
        "activeDeadlineSeconds": settings.seconds(&keys::DEADLINE)?.as_secs().max(1),
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "runtimeClassName": settings.get::<Option<String>>(&keys::RUNTIME_CLASS)?,
        "nodeSelector": settings.get::<BTreeMap<String, String>>(&keys::NODE_SELECTOR)?,
        "imagePullSecrets": secrets.iter().map(|name| json!({"name": name})).collect::<Value>(),
        "containers": [{
            "name": CONTAINER,
            "image": settings.get::<String>(&keys::IMAGE)?,
            "env": [{"name": "HOME", "value": "/root"}],
            "workingDir": (mode == Mode::Hardened).then_some("/root"),
            "resources": resources(settings)?,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": (!Mode::is_run(settings)?).then_some(restrictions),
        }],
    }))
}

fn resources(settings: &Settings) -> Result<Value> {
    let millicores = |key| settings.get::<f64>(key).map(|cores| (cores * 1000.0).ceil() as u64);
    let mut resources = json!({});
    for (name, unit, request, limit) in [
        ("cpu", "m", millicores(&keys::CPU_REQUEST)?, millicores(&shared::CPU)?),
        ("memory", "Mi", settings.get(&keys::MEMORY_REQUEST)?, settings.get(&shared::MEMORY)?),
        ("ephemeral-storage", "Mi", DISK_REQUEST_MB, settings.get(&shared::DISK)?),
    ] {
        let request = if limit > 0 { request.min(limit) } else { request };
        resources["requests"][name] = format!("{request}{unit}").into();
        if limit > 0 {
            resources["limits"][name] = format!("{limit}{unit}").into();
        }
    }
    Ok(resources)
}

fn mark(object: &mut Value, sandbox: &str, name: &str) {
    let mut labels: BTreeMap<_, _> =
        OURS.split(',').filter_map(|label| label.split_once('=')).collect();
    let slug = slug(sandbox);
    labels.insert(SANDBOX, &slug);
    merge(
        object,
        &json!({"metadata": {"name": name, "labels": labels, "annotations": {SANDBOX: sandbox}}}),
    );
}

/// Selects what errand made for one sandbox.
pub(crate) fn selector(sandbox: &str) -> String {
    format!("{OURS},{SANDBOX}={}", slug(sandbox))
}

/// A sandbox's name in the characters that Kubernetes allows, with a hash to keep it unique.
fn slug(sandbox: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    format!("{}-{}", sandbox.chars().map(plain).take(32).collect::<String>(), hash(sandbox, 8))
}

pub(crate) fn hash(text: &str, digits: usize) -> String {
    hex::encode(&Sha256::digest(text)[..digits / 2])
}

/// Maps merge, and a null removes. Lists of mounts merge by path, other lists of named things by
/// name, and any other value is replaced.
pub(crate) fn merge(base: &mut Value, patch: &Value) {
    let identity = |item: &Value| item.get("mountPath").or_else(|| item.get("name")).cloned();
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            for (name, value) in patch {
                if value.is_null() {
                    base.remove(name);
                } else {
                    merge(base.entry(name).or_insert(Value::Null), value);
                }
            }
        }
        (Value::Array(base), Value::Array(patch))
            if !patch.is_empty() && patch.iter().all(|item| identity(item).is_some()) =>
        {
            for item in patch {
                match base.iter_mut().find(|old| identity(old) == identity(item)) {
                    Some(old) => merge(old, item),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, patch) => *base = patch.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(entries: &[(&str, Value)]) -> (String, Value) {
        let mut settings = Settings::default();
        entries.iter().for_each(|(name, value)| settings.set(name, value.clone(), "test"));
        PodSettings::new(&settings).unwrap().pod(&OpenRequest::new(&settings).unwrap(), None)
    }

    #[test]
    fn a_template_merges_by_name_and_cannot_take_the_labels() {
        let template = json!({
            "metadata": {"name": "mine", "labels": {"team": "a", "errand.format": "9"}},
            "spec": {"activeDeadlineSeconds": null, "containers": [
                {"name": "sandbox", "securityContext": {"capabilities": {"add": []}}},
                {"name": "helper"},
            ]},
        });
        let (name, pod) = pod(&[(keys::POD_TEMPLATE.name, template)]);
        assert_eq!(pod["metadata"]["name"], name);
        assert_eq!(pod["metadata"]["labels"]["team"], "a");
        assert_eq!(pod["metadata"]["labels"]["errand.format"], "1");
        assert_eq!(pod["spec"].get("activeDeadlineSeconds"), None);
        let containers = &pod["spec"]["containers"];
        assert_eq!(
            containers[0]["securityContext"]["capabilities"],
            json!({"drop": ["ALL"], "add": []})
        );
        assert_eq!(containers[1], json!({"name": "helper"}));
    }

    #[test]
    fn names_fit_the_cluster_and_differ_where_sandboxes_do() {
        let named = |sandbox: &str| pod(&[(shared::SANDBOX.name, sandbox.into())]).0;
        assert_eq!(named("a.b"), named("a.b"));
        assert_ne!(named("a.b"), named("A_b"));
        assert!(crate::cluster::is_namespace(&named(&"X.".repeat(20))));
    }

    /// A pod with no claim holds its sandbox's files, and errand can find it again only by its
    /// name.
    #[test]
    fn a_released_pod_keeps_its_name() {
        assert_eq!(pod(&[]).0, "errand-default-37a8eec1-feeaee6925");
    }

    #[test]
    fn a_request_never_exceeds_its_limit_and_zero_is_no_limit() {
        let (_, pod) = pod(&[(shared::MEMORY.name, 64.into()), (shared::CPU.name, 0.into())]);
        let expected = json!({
            "requests": {"cpu": "50m", "memory": "64Mi", "ephemeral-storage": "64Mi"},
            "limits": {"memory": "64Mi", "ephemeral-storage": "51200Mi"},
        });
        assert_eq!(pod["spec"]["containers"][0]["resources"], expected);
    }
}
