//! Saves a snapshot: a copy of the sandbox's writable layer, on top of its existing layers.

use errand_core::container::Pause;
use errand_core::{Backend, Error, ErrorKind, Result, random_hex};
use errand_guest::sandbox::UPPER;

use super::store::{Image, Store, digest};

/// After this many snapshot layers, the next snapshot merges them all, since an overlay mount
/// accepts only a limited number of layers.
const MAX_SNAPSHOTS: usize = 16;

pub async fn save(store: &Store, backend: &dyn Backend, id: &str) -> Result<()> {
    let lost = || Error::new(ErrorKind::Lost, "the sandbox has ended");
    let (sandbox, _layers_stay) = (&backend.facts().id, store.keep_layers().await?);
    let Image { mut layers, mut snapshots, format, config, .. } =
        store.about(sandbox)?.ok_or_else(lost)?.image;
    let (upper, doing) = (store.sandbox(sandbox).join(UPPER), "take the snapshot");
    let root = backend.transport().and_then(|it| it.as_user("0")).ok_or_else(lost)?;
    let pause = Pause::begin(backend, &*root).await?;
    // Snapshots with no change between them share one layer.
    let state = match pause.has_mapped_files {
        true => random_hex(24),
        false => store.tools.run("fingerprint", std::slice::from_ref(&upper), doing).await?,
    };
    let (name, mut paths) = (digest((sandbox, state)), vec![store.draft()?]);
    if snapshots >= MAX_SNAPSHOTS {
        let taken = layers.split_off(layers.len().saturating_sub(std::mem::take(&mut snapshots)));
        paths.extend(taken.iter().map(|it| store.layers().join(it)));
    }
    paths.push(upper);
    if !store.layers().join(&name).exists() {
        store.tools.run("merge", &paths, doing).await?;
        store.publish(&paths[0], &name)?;
    }
    pause.end().await;
    layers.push(name);
    store.save(id, &Image { format, name: id.into(), layers, snapshots: snapshots + 1, config })
}
