//! What a new container needs beyond its [`Spec`], and what to tell the owner about it.

use std::collections::BTreeSet;

use bollard::models::SystemInfo;
use errand_core::Result;
use errand_core::images::{DEFAULT_HOME, Mode, lent, plain_user};
use tokio_util::task::TaskTracker;

use crate::engine::Engine;
use crate::options::Options;
use crate::spec::Spec;
use crate::survey::Survey;
use crate::{copies, inventory, labels, network, volumes};

/// Adapts `spec` to the contents of the image, without changing the container's name.
pub async fn complete(
    engine: &Engine,
    spec: &Spec,
    options: &Options,
    info: &SystemInfo,
    chores: &TaskTracker,
) -> Result<Spec> {
    let mut spec = spec.clone();
    if options.host_user && info.security_options.iter().flatten().any(|it| it == "name=rootless") {
        // Such an engine maps its own user to the container's root.
        spec.user.clear();
        spec.body.labels.get_or_insert_default().insert(labels::USER.into(), String::new());
    }
    let cannot_write = options.read_only_root || plain_user(&spec.user).is_some();
    let survey = match options.mode == Mode::Hardened || options.has_secrets && cannot_write {
        true => Some(Survey::of(engine, &spec, options, chores).await?),
        false => None,
    };
    if let Some(survey) = survey.as_ref().filter(|_| options.mode == Mode::Hardened) {
        spec.lay_out(options, Some(&survey.home), &survey.filled);
        if !survey.has_account && plain_user(&spec.user).is_some() && options.read_only_root {
            // `user.sh` adds the account.
            spec.mounts.make_writable(options, "/etc");
            spec.mounts.apply(options, spec.body.host_config.get_or_insert_default());
        }
    }
    if let Some(saved) = spec.snapshot.clone().filter(|_| options.read_only_root) {
        for directory in saved.mounts.iter().filter(|it| !options.shares(it)) {
            spec.mounts.make_writable(options, directory);
        }
        spec.mounts.apply(options, spec.body.host_config.get_or_insert_default());
    }
    if let Some(survey) = survey {
        network::open_java_stores(&mut spec, options, &survey.java_stores);
    }
    if let Some(volume) = spec.body.labels.as_ref().and_then(|it| it.get(labels::BORROWS)) {
        let host = spec.body.host_config.get_or_insert_default();
        host.mounts.get_or_insert_default().push(copies::mount(volume, lent::DIR, true));
    }
    spec.body
        .host_config
        .get_or_insert_default()
        .mounts
        .get_or_insert_default()
        .extend(spec.covers.clone());
    let own_dirs = serde_json::json!(spec.mounts.own_dirs).to_string();
    spec.body.labels.get_or_insert_default().insert(labels::OWN_DIRS.into(), own_dirs);
    let kept = spec.body.host_config.get_or_insert_default().cap_add.get_or_insert_default();
    // Whoever can start a process as another user must be able to end it.
    if kept.iter().any(|it| it.ends_with("SETUID")) && !kept.iter().any(|it| it.ends_with("KILL")) {
        kept.push("KILL".into());
    }
    Ok(spec)
}

/// Returns notices that say where a persistent sandbox's files are, if the new container will not
/// show them where the owner expects.
pub async fn notices(engine: &Engine, spec: &Spec, options: &Options) -> Result<Vec<String>> {
    let sandbox = Some(&*spec.sandbox);
    let (mut others, volumes) =
        tokio::try_join!(inventory::containers(engine, sandbox), volumes::list(engine, sandbox))?;
    others.retain(|other| other.name != spec.name);
    let mut notices = Vec::new();
    let holders = others.iter().filter(|other| other.holds_files()).map(|other| &*other.name);
    if let names @ [last, ..] = &Vec::from_iter(holders)[..] {
        notices.push(format!(
            "The image or a setting has changed, so this is a new container. What was written to \
             the root of {} is still there: go back to the old settings, or copy it out with \
             `docker cp {last}:PATH .`",
            names.join(" or ")
        ));
    }
    let (used, unused): (Vec<_>, Vec<_>) =
        volumes.iter().partition(|volume| spec.mounts.volumes.contains(&volume.name));
    if options.mode == Mode::Image && !unused.is_empty() {
        let names = BTreeSet::from_iter(unused.iter().map(|volume| &*volume.name));
        notices.push(format!(
            "terminal.container_mode is image, so the sandbox's volumes are not mounted. Its \
             earlier files are still in {}, which `hardened` shows.",
            Vec::from_iter(names).join(", ")
        ));
    }
    // An old volume may lack the image label. The containers that mounted it then give the image.
    let of_volumes = used.iter().map(|it| (labels::text(&it.labels, labels::IMAGE_ID), &it.labels));
    let mounted = others.iter().filter(|it| labels::flag(&it.labels, labels::PERSISTENT));
    let mut images = of_volumes.chain(mounted.map(|it| (&*it.image_id, &it.labels)));
    let bare = |id: &str| id.trim_start_matches("sha256:").to_owned();
    if let Some((id, marks)) = images.find(|(id, _)| !id.is_empty()).filter(|_| !used.is_empty())
        && Some(bare(id)) != spec.body.image.as_deref().map(bare)
    {
        notices.push(format!(
            "The sandbox {} began with another image, {} ({:.12}). Its home and /workspace keep \
             those files, in the volumes errand-{0}-*, and hide this image's. To see them, choose \
             another terminal.sandbox.",
            spec.sandbox,
            labels::text(marks, labels::IMAGE),
            bare(id)
        ));
    }
    let is_old_home = |name: &String| *name == volumes::name(&spec.sandbox, "home");
    if let Some(home) = spec.body.working_dir.as_ref().filter(|home| *home != DEFAULT_HOME)
        && spec.named_home.is_none()
        && used.len() < spec.mounts.volumes.len()
        && used.iter().any(|volume| is_old_home(&volume.name))
    {
        notices.push(format!(
            "The home is {home}, as in the image. What earlier sessions left in {DEFAULT_HOME} is \
             still there."
        ));
    }
    Ok(notices)
}
