//! `read_file`, `write_file` and `patch`.

mod faults;
mod guard;
mod interrupt;
mod large;
mod moves;
mod patch;
mod read;
mod stale;
mod write;

use errand::ToolResult;
use errand::backend::quote;
use errand_fixtures::{Suite, Target, is_whole_matrix};
use serde_json::Value;

use crate::harness::{Place, text};

/// Each implementation of the file methods. The whole matrix adds each kind of transport.
fn everywhere() -> &'static [Target] {
    const ALL: &[Target] = &[
        Target::Local,
        Target::Docker,
        Target::SshBare,
        Target::BusyboxBare,
        Target::DockerBare,
        Target::Busybox,
        Target::Ssh,
        Target::Singularity,
        Target::Kubernetes,
    ];
    if is_whole_matrix() { ALL } else { &ALL[..4] }
}

/// Adds each `async fn name(place: &Place)` as a test on `targets`.
macro_rules! in_places {
    ($suite:ident, $targets:expr; $($test:ident),+ $(,)?) => {
        $($suite.on($targets, concat!("files::", stringify!($test)), |target| async move {
            $test(&crate::files::settled(target).await).await;
        });)+
    };
}
use in_places;

pub fn add(suite: &mut Suite) {
    read::add(suite);
    large::add(suite);
    write::add(suite);
    moves::add(suite);
    patch::add(suite);
    stale::add(suite);
    interrupt::add(suite);
    guard::add(suite);
    faults::add(suite);
}

/// A place whose notices of connecting, such as that of a new host key, are already delivered.
async fn settled(target: Target) -> Place {
    let place = Place::new(target).await;
    place.call("read_file", Value::Null).await;
    place
}

async fn put(place: &Place, name: &str, content: impl AsRef<[u8]>) {
    place.raw(&format!("cat >{}", quote(name)), content.as_ref()).await;
}

async fn get(place: &Place, name: &str) -> Vec<u8> {
    place.raw(&format!("cat <{}", quote(name)), b"").await
}

async fn run(place: &Place, script: &str) -> String {
    String::from_utf8_lossy(&place.raw(script, b"").await).into_owned()
}

/// Calls a tool that must fail with `kind`, and with `words` in its message.
async fn refused(
    place: &Place,
    tool: &str,
    arguments: Value,
    kind: &str,
    words: &str,
) -> ToolResult {
    let result = place.call(tool, arguments).await;
    assert_eq!(result["error_kind"], kind, "{result}");
    assert!(text(&result["error"]).contains(words), "{words:?} is not in {result}");
    result
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}
