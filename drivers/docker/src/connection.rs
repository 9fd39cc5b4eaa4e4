//! Connects to a container that runs, and watches the project if that is mounted in it.

use std::sync::Arc;

use errand_autorun::{Plan, Watch, plan_for_mounts};
use errand_core::{Backend, Mount, OpenRequest, Result, Settings};

use crate::container::Container;
use crate::engine::Engine;
use crate::running::Running;
use crate::transport::{Exec, PROTECTED};

/// Connects to the container, and starts a watch on the project if there is a plan for one.
pub async fn connect(
    container: &Container,
    mut exec: Exec,
    request: &OpenRequest,
    plan: Option<Plan>,
) -> Result<Arc<dyn Backend>> {
    let Some(mut plan) = plan else {
        return errand_core::connect(Arc::new(exec), request).await;
    };
    plan.covers.clone_from(&container.covers);
    let (roots, without_the_watch) = (plan.roots().to_vec(), exec.clone());
    let watch = exec.watch.insert(Watch::start(plan, request.notices.clone())?).clone();
    let backend = errand_core::connect(Arc::new(exec), request).await?;
    let (members, runtime) = (container.members().await, tokio::runtime::Handle::current());
    watch.attach(Arc::new(Running { exec: without_the_watch, members, roots, runtime })).await?;
    Ok(backend)
}

/// Plans the covers of a mounted project. A remote engine gets none, since the paths of its mounts
/// are not on this machine.
pub async fn plan(
    engine: &Engine,
    settings: &Settings,
    mounts: Option<Vec<Mount>>,
) -> Result<Option<Plan>> {
    let address = &engine.endpoint.address;
    let is_here =
        ["unix://", "/", "tcp://localhost:", "tcp://127."].iter().any(|it| address.starts_with(it));
    plan_for_mounts(settings, mounts.filter(|_| is_here).unwrap_or_default(), PROTECTED).await
}
