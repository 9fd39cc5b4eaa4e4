//! Read-only volumes that all sandboxes share: errand's guest program, and a Python that is copied
//! from another image for sandboxes that have none.
//!
//! A volume's labels cannot be changed, so a second, empty volume marks a copy as complete.

use bollard::models::{Mount, MountType, Volume};
use bollard::query_parameters::ListVolumesOptions;
use errand_core::Result;
use tokio::sync::Mutex;

use crate::engine::Engine;
use crate::labels::Labels;
use crate::volumes;

const WHOLE: &str = "-whole";

/// Ensures that the sessions of one process fill a volume only once. Several processes may still
/// fill it at the same time.
static TURN: Mutex<()> = Mutex::const_new(());

/// Makes the volume and runs `fill`, unless the copy in it is whole already.
pub async fn ensure(
    engine: &Engine,
    volume: &str,
    labels: &Labels,
    fill: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mark = format!("{volume}{WHOLE}");
    let is_whole = async || {
        tokio::try_join!(volumes::exists(engine, volume), volumes::exists(engine, &mark))
            .map(|both| both == (true, true))
    };
    if is_whole().await? {
        return Ok(());
    }
    let _turn = TURN.lock().await;
    if is_whole().await? {
        return Ok(());
    }
    volumes::remove(engine, &mark).await?;
    volumes::ensure(engine, volume, labels).await?;
    if let Err(error) = fill.await {
        // The engine refuses this while another errand's container uses the volume.
        let _ = volumes::remove(engine, volume).await;
        return Err(error);
    }
    volumes::ensure(engine, &mark, labels).await.map(drop)
}

pub fn mount(volume: &str, target: &str, read_only: bool) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(volume.into()),
        target: Some(target.into()),
        read_only: Some(read_only),
        ..Default::default()
    }
}

/// The copies that have this label, by name.
pub async fn list(engine: &Engine, label: &str) -> Result<Vec<Volume>> {
    let filters = Some([("label".to_owned(), vec![label.to_owned()])].into());
    let answer = engine.api.list_volumes(Some(ListVolumesOptions { filters })).await;
    let found = answer.map_err(|error| engine.failure("list volumes", &error))?.volumes;
    let mut copies = found.unwrap_or_default();
    for copy in &mut copies {
        copy.name = copy.name.trim_end_matches(WHOLE).into();
    }
    copies.sort_by(|a, b| a.name.cmp(&b.name));
    copies.dedup_by(|a, b| a.name == b.name);
    Ok(copies)
}

/// Removes a copy. The engine refuses while a container uses it.
pub async fn remove(engine: &Engine, volume: &str) -> Result<()> {
    volumes::remove(engine, volume).await?;
    volumes::remove(engine, &format!("{volume}{WHOLE}")).await
}
