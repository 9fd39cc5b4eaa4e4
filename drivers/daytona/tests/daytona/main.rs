//! The Daytona driver against a stand-in, and the stand-in against Daytona's SDK.
//!
//! `ERRAND_TEST_REAL=daytona` adds the conformance suite against the real service.

mod faults;
mod lifecycle;

use std::process::ExitCode;

use errand_daytona::DRIVER;
use errand_fixtures::{Account, Client, Suite, Target};
use serde_json::{Value, json};

macro_rules! add {
    ($suite:ident, $module:ident: $($test:ident),* $(,)?) => {$(
        let name = concat!(stringify!($module), "::", stringify!($test));
        $suite.test_if(errand_fixtures::Target::Daytona.missing(), name, || async {
            let account = errand_fixtures::Account::daytona();
            $test(&account).await;
            account.assert_settled();
        });
    )*};
}
use add;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    add!(suite, sdk: the_vendors_sdk_accepts_the_stand_in);
    lifecycle::add(&mut suite);
    faults::add(&mut suite);
    suite.transport_conformance(&[Target::Daytona, Target::DaytonaBare], DRIVER);
    suite.conformance(&Target::opted_in(&[Target::RealDaytona]), DRIVER);
    suite.run()
}

fn client(account: &Account) -> Client {
    account.client(DRIVER, json!({}))
}

fn ephemeral(account: &Account) -> Client {
    account.client(DRIVER, json!({"terminal.container_persistent": false}))
}

/// The statuses of the sandboxes that are not yet deleted.
fn statuses(account: &Account) -> Vec<Value> {
    account.sandboxes().iter().map(|sandbox| sandbox["status"].clone()).collect()
}

async fn none_is_left(account: &Account) {
    errand_fixtures::eventually("no sandbox is left", || async { statuses(account).is_empty() })
        .await;
}

async fn the_vendors_sdk_accepts_the_stand_in(_: &Account) {
    // The judge sends malformed requests on purpose, so it has an account of its own.
    let account = Account::daytona();
    let output = tokio::process::Command::new(account.python())
        .args(["-B", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/daytona/judge.py")])
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("HOME", account.home())
        .env("DAYTONA_V2_API_URL", account.url())
        .env("DAYTONA_API_KEY", account.secret())
        .env("DAYTONA_SANDBOX_EVENTS", "off")
        .output();
    let output = output.await.expect("Python runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    none_is_left(&account).await;
}
