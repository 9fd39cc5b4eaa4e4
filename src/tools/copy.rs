//! `copy_files`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::files::guard::{Access, Guard};
use crate::targets::End;
use crate::tool::Routing;
use crate::{Call, Tool, ToolError};

const DESCRIPTION: &str = "Copy a file or a tree from one target to another, as `cp -R` does, with modes and symlinks. \
If `destination` is a directory or ends with a slash, the copy goes into it; a `source` that ends with `/.` stands for \
what it holds. Files of the same name are replaced, and others stay. Nothing changes unless all of it arrives.";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The file or the directory to copy.
    source: String,
    /// The copy's name, or a directory to put it in.
    destination: String,
}

pub(super) fn tool(guard: Arc<Guard>) -> Tool {
    let handler = move |arguments, call| run(arguments, call, guard.clone());
    Tool { routing: Routing::Between, ..Tool::new("copy_files", DESCRIPTION, handler) }
        .toolset("file")
        .needs_backend()
        .stops_itself()
        .failure_keys(|_| json!({"success": false}))
}

async fn run(arguments: Arguments, call: Call, guard: Arc<Guard>) -> Result<Value, ToolError> {
    let of_source =
        Call { target: call.others.first().unwrap_or(&call.target).clone(), ..call.clone() };
    let end = async |call: &Call, given: &str| {
        let end = async { Ok((call.resolve(given).await?, call.backend().await?)) };
        let (path, backend) = end.await.map_err(|why: ToolError| why.on(&call.target.name))?;
        Ok::<_, ToolError>(End { backend, path, given: given.into() })
    };
    let (from, mut to) =
        tokio::try_join!(end(&of_source, &arguments.source), end(&call, &arguments.destination))?;
    let naming = call.context.unless_cancelled(to.take_name_of(&from));
    naming.await?.map_err(|why| ToolError::from(why).on(&call.target.name))?;
    guard.admit(&from.backend, vec![(Access::Read, from.path.clone())]).await?;
    guard.admit(&to.backend, vec![(Access::Write, to.path.clone())]).await?;
    let sieve = guard.sieve(&from, &to, call.context.clone());
    let copied = call.target.copy(&call.context, &from, &to, sieve).await?;
    if copied.skipped > 0 {
        call.notice(format!("FIFOs and devices were left out: {}.", copied.skipped));
    }
    Ok(
        json!({"success": true, "destination": to.path, "files": copied.files, "bytes": copied.bytes}),
    )
}
