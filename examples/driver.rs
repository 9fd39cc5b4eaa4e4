//! A whole driver. It reaches its sandbox through a program that the owner names, such as
//! `chroot /srv/jail` or `incus exec box --`.
//!
//! ```sh
//! cargo run --example driver -- env GREETING=hello
//! ```

use std::sync::Arc;

use async_trait::async_trait;
use errand::backend::{
    Backend, Command, Driver, Key, KeyKind, OpenRequest, Provider, Result, Settings, connect,
};
use errand::{Config, Session};
use serde_json::json;

const PREFIX: Key = Key::new(
    "terminal.prefix_command",
    KeyKind::List,
    "",
    "The program, with its arguments, that runs a command in the sandbox.",
);

/// Serves `terminal.backend: prefix`.
pub const DRIVER: Driver = Driver::new("prefix", &[&PREFIX], build);

struct Prefix(Vec<String>);

fn build(settings: &Settings) -> Result<Arc<dyn Provider>> {
    let words: Vec<String> = settings.get(&PREFIX)?;
    if words.is_empty() {
        return Err(settings.invalid(&PREFIX, "name a program, such as [chroot, /srv/jail]"));
    }
    Ok(Arc::new(Prefix(words)))
}

#[async_trait]
impl Provider for Prefix {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        // The host's variables may hold secrets, so the sandbox gets none of them.
        let transport = Command::new(&self.0).clear_env().env("PATH", "/usr/sbin:/usr/bin:/bin");
        connect(Arc::new(transport), request).await
    }

    async fn endpoint(&self) -> Result<String> {
        Ok(self.0.join(" "))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let config = Config::default().set("terminal.backend", "prefix").set(PREFIX.name, words);
    let session = Session::builder(config).driver(DRIVER).build()?;
    println!("{}", session.call("terminal", json!({"command": "echo $GREETING from $PWD"})).await);
    session.close().await
}
