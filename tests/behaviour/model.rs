//! What a model sees: pictures, documents, compact results, where it is, and interactive programs.

mod compact;
mod documents;
mod interactive;
mod later_hermes;
mod notebook_style;
mod pictures;
mod place;

use std::process::Stdio;

use errand_fixtures::{Suite, Target, cache_dir};
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::harness::{Place, spine};

pub fn add(suite: &mut Suite) {
    later_hermes::add(suite);
    pictures::add(suite);
    documents::add(suite);
    compact::add(suite);
    place::add(suite);
    interactive::add(suite);
    notebook_style::add(suite);
}

fn no_sdk() -> Option<String> {
    (!cache_dir().join("mcp-client/bin/python").exists())
        .then(|| "the MCP SDK: run scripts/test".into())
}

/// Adds a test that uses [`through_the_sdk`], for each kind of target.
fn with_the_sdk<F: Future<Output = ()> + 'static>(
    suite: &mut Suite,
    name: &str,
    test: fn(Target) -> F,
) {
    for &target in spine() {
        let name = format!("model::{name}::{}", target.name());
        suite.test_if(target.missing().or_else(no_sdk), &name, move || test(target));
    }
}

/// Makes calls, each a tool and its arguments, with the official MCP SDK. Gives `instructions`,
/// `tools` and `results`. `$JOB` stands for the last job that was started.
async fn through_the_sdk(place: &Place, flags: &[&str], calls: &Value) -> Value {
    let errand = place.errand();
    let errand = errand.as_std();
    let mut client = tokio::process::Command::new(cache_dir().join("mcp-client/bin/python"))
        .args(["-c", include_str!("model/client.py")])
        .arg(errand.get_program())
        .args(flags)
        .envs(errand.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("the client starts");
    let mut input = client.stdin.take().expect("its stdin");
    input.write_all(calls.to_string().as_bytes()).await.expect("it reads");
    drop(input);
    serde_json::from_slice(&client.wait_with_output().await.expect("it ends").stdout).expect("JSON")
}
