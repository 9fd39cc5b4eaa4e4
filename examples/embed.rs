//! The least that an agent needs: `cargo run --example embed`.

use errand::{CancellationToken, Config, Session};
use serde_json::json;

#[tokio::main]
async fn main() -> Result<(), errand::Error> {
    let session = Session::new(Config::discover()?)?;
    for tool in session.tools() {
        println!("{}: {}", tool.name, json!(tool.input_schema));
    }
    let interrupt = CancellationToken::new();
    let code = "from hermes_tools import terminal\nprint(terminal('uname')['output'])";
    let result = session.call("execute_code", json!({"code": code})).cancel_on(&interrupt).await;
    println!("{result}");
    session.close().await
}
