//! Code shared by the container drivers, for a project that is mounted in the container.

use std::sync::Arc;

use errand_core::host::blocking;
use errand_core::{Facts, Mount, Refusal, Result, Settings};

use crate::plan::Plan;
use crate::project::Project;

/// `None` if no mount is a project. `remedy` says how the owner lifts a rule.
pub async fn plan_for_mounts(
    settings: &Settings,
    mounts: Vec<Mount>,
    remedy: &'static str,
) -> Result<Option<Plan>> {
    if mounts.is_empty() {
        return Ok(None);
    }
    let settings = settings.clone();
    blocking(move || Project::of_mounts(&settings, &mounts, remedy)?.map(Plan::new).transpose())
        .await
}

/// Adds hints to `facts`, so that a result can explain why a write to a covered path failed.
pub fn explain_covers(facts: &mut Facts, remedy: &str) {
    let hint = format!(
        "In a mounted project, the files that the user's programs run by themselves are read-only: \
         hooks, and the settings of editors and agents. {remedy}"
    );
    let hint = match facts.read_only_hint.take() {
        Some(others) => format!("{hint} Elsewhere {others}."),
        None => hint,
    };
    facts.read_only_hint = Some(hint.clone());
    facts.limits.refusal = Some(Refusal(Arc::new(move |text| {
        let signs = ["Device or resource busy", "Read-only file system"];
        signs.iter().any(|sign| text.contains(sign)).then(|| hint.clone())
    })));
}
