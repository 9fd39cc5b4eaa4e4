//! The Modal driver, its bridge and Modal's SDK, against a stand-in for the service.
//!
//! `ERRAND_TEST_REAL=modal` adds the conformance suite against the real service.

mod faults;
mod launch;
mod lifecycle;

use std::process::ExitCode;

use errand_fixtures::{Account, Client, Suite, Target, eventually};
use errand_modal::DRIVER;
use serde_json::json;

macro_rules! add {
    ($suite:ident, $module:ident: $($test:ident),* $(,)?) => {$(
        let name = concat!(stringify!($module), "::", stringify!($test));
        $suite.test_if(errand_fixtures::Target::Modal.missing(), name, || async {
            let account = errand_fixtures::Account::modal();
            $test(&account).await;
            account.assert_settled();
        });
    )*};
}
use add;

fn main() -> ExitCode {
    if let Ok(config) = std::env::var(faults::VICTIM) {
        return faults::be_the_victim(&config);
    }
    let mut suite = Suite::new();
    launch::add(&mut suite);
    lifecycle::add(&mut suite);
    faults::add(&mut suite);
    suite.transport_conformance(&[Target::Modal, Target::ModalBare], DRIVER);
    suite.conformance(&Target::opted_in(&[Target::RealModal]), DRIVER);
    suite.run()
}

fn client(account: &Account) -> Client {
    account.client(DRIVER, json!({}))
}

fn ephemeral(account: &Account) -> Client {
    account.client(DRIVER, json!({"terminal.container_persistent": false}))
}

fn snapshots(account: &Account) -> usize {
    account.state()["snapshots"].as_array().expect("a list").len()
}

/// Lets time pass until every sandbox has been idle for too long. One in which a command still
/// runs fails this: the wait is too short for its day to pass.
async fn idle_out(account: &Account) {
    eventually("no sandbox is left", || async {
        account.elapse(301);
        account.sandboxes().is_empty()
    })
    .await;
}
