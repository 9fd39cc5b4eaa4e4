//! The init container of a hardened pod. Kubernetes gives a volume none of the image's files, so
//! this copies them in. It also learns the user's home, which the API does not tell.

use errand_core::images::{NO_HOMES, SEED};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::manifest::{container_of, hash, literal, merge, sandbox_container};

const NAME: &str = "errand-prepare";
const PASSWD: &str = "errand-passwd";
/// The volume of the sandbox's claim.
const CLAIM: &str = "data";

/// Adds the init container to `pod`, and a mount at `home` if the usual ones would not hold it.
pub(crate) fn add(pod: &mut Value, has_claim: bool, home: Option<&str>) {
    let for_all = pod["spec"]["securityContext"]["runAsUser"].clone();
    let empty_dirs = pod["spec"]["volumes"].as_array().into_iter().flatten();
    let empty_dirs = empty_dirs.filter(|volume| volume.get("emptyDir").is_some());
    let mut own = Vec::from_iter(empty_dirs.map(|volume| volume["name"].clone()));
    own.retain(|name| name == "home" || name == "workspace");
    own.extend(has_claim.then(|| CLAIM.into()));
    let Some(container) = sandbox_container(pod) else { return };
    let mut mounts = container["volumeMounts"].as_array().cloned().unwrap_or_default();
    let is_free = |mounts: &[Value], path: &str| mounts.iter().all(|it| it["mountPath"] != path);
    let mut volumes = Vec::new();

    let other_home = home.map(|home| (format!("home-{}", hash(home, 8)), home));
    for (dir, path) in [("homes".to_owned(), "/home")].into_iter().chain(other_home) {
        if is_free(&mounts, path) && has_claim {
            mounts.push(json!({"name": CLAIM, "subPath": dir, "mountPath": path}));
        } else if is_free(&mounts, path) {
            let name = format!("errand-{dir}");
            mounts.push(json!({"name": name, "mountPath": path}));
            volumes.push(json!({"name": name, "emptyDir": {}}));
            own.push(name.into());
        }
    }
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let script = [SEED, include_str!("prepare.sh")].concat();
    let mut command = Vec::from(["sh", "-c", &script, NAME].map(String::from));
    command.extend([text(&container["image"]), NO_HOMES.join(" ")]);
    for mount in mounts.iter().filter(|mount| own.contains(&mount["name"])) {
        let (volume, dir) = (text(&mount["name"]), text(&mount["subPath"]));
        command.extend([text(&mount["mountPath"]), format!("/.errand/{volume}/{dir}")]);
    }
    // A mount on `/etc/passwd` breaks `useradd`, so add one only where that cannot work anyway.
    let context = &container["securityContext"];
    let user = context["runAsUser"].as_u64().or(for_all.as_u64()).unwrap_or(0);
    if (context["readOnlyRootFilesystem"] == true || user != 0) && is_free(&mounts, "/etc/passwd") {
        mounts.push(json!({"name": PASSWD, "subPath": "passwd", "mountPath": "/etc/passwd", "readOnly": true}));
        volumes.push(json!({"name": PASSWD, "emptyDir": {}}));
        own.push(PASSWD.into());
    }
    container["volumeMounts"] = mounts.into();

    let at = |name: &Value| json!({"name": name, "mountPath": format!("/.errand/{}", text(name))});
    let mut init = json!({
        "name": NAME,
        "command": command.iter().map(|word| literal(word)).collect::<Value>(),
        "volumeMounts": own.iter().map(at).collect::<Value>(),
        "workingDir": "/",
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    for field in ["image", "imagePullPolicy", "env", "envFrom", "resources", "securityContext"] {
        init[field] = container.get(field).cloned().unwrap_or_default();
    }
    // Run after the template's init containers, which may want to fill an empty volume themselves.
    merge(pod, &json!({"spec": {"initContainers": [init]}}));
    if !volumes.is_empty() {
        merge(pod, &json!({"spec": {"volumes": volumes}}));
    }
}

/// What the init container found. A pod with none gives the default.
#[derive(Default)]
pub(crate) struct Findings {
    pub home: Option<String>,
    /// Mount points that hold a repository, and are not the user's.
    pub repositories: Vec<String>,
    pub notices: Vec<String>,
}

impl Findings {
    pub fn of(pod: &Pod) -> Self {
        let statuses = pod.status.iter().flat_map(|it| it.init_container_statuses.iter().flatten());
        let mut ours = statuses.filter(|status| status.name == NAME);
        let said = ours.find_map(|it| it.state.as_ref()?.terminated.as_ref()?.message.as_deref());
        let mut findings = Self::default();
        for (topic, value) in said.unwrap_or_default().lines().filter_map(|it| it.split_once(' ')) {
            match topic {
                "home" => findings.home = Some(value.into()),
                "repository" => findings.repositories.push(value.into()),
                "image" => findings.notices.push(format!(
                    "This sandbox began with another image, {value}. Its claim keeps those files in \
                     the home and /workspace, and hides this image's. To see them, choose another \
                     terminal.sandbox."
                )),
                "old-home" => findings.notices.push(format!(
                    "The home is the one that the image gives its user. What earlier sessions left \
                     in {value} is still there."
                )),
                _ => {}
            }
        }
        findings
    }

    /// The home, if no mount of the sandbox's container holds it.
    pub fn unmounted_home(&self, pod: &Pod) -> Option<&str> {
        let home = self.home.as_deref()?;
        let mut mounts = container_of(pod)?.volume_mounts.iter().flatten();
        let holds = |path: &str| std::path::Path::new(home).starts_with(path);
        (!mounts.any(|mount| holds(&mount.mount_path))).then_some(home)
    }
}
