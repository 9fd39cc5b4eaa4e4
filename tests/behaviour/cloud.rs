//! Daytona and Modal as their owner sees them: the real binary, on an account at a stand-in.

use errand_fixtures::{Account, Config, Suite, Target, eventually};
use serde_json::{Value, json};

use crate::harness::{Extra, Place, Sleeper, on};
use crate::owner::{assert_says, run};
use crate::served::Served;

pub const STAND_INS: &[Target] = &[Target::Daytona, Target::Modal];

/// The stand-ins, and the real service that `ERRAND_TEST_REAL` names.
pub fn targets() -> Vec<Target> {
    [STAND_INS, &Target::opted_in(&[Target::RealDaytona, Target::RealModal])].concat()
}

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        STAND_INS,
        doctor_passes_calls_it_experimental_and_logs_no_secret,
        doctor_names_a_wrong_credential_without_showing_it,
        sandboxes_are_listed_removed_and_pruned,
        errands_death_ends_its_command_in_a_shared_sandbox,
        a_lost_sandbox_is_not_replayed_and_the_next_call_works,
    );
    on!(suite, &[Target::Modal], managed_modal_is_refused);
}

/// An account of one test's own.
pub fn account(target: Target) -> Account {
    if target == Target::Daytona { Account::daytona() } else { Account::modal() }
}

fn configured(account: &Account, extra: Extra<'_>) -> Config {
    let mut entries = account.config();
    entries.extend(extra.iter().map(|(name, value)| (name.to_string(), value.clone())));
    entries
}

async fn doctor_passes_calls_it_experimental_and_logs_no_secret(target: Target) {
    let account = account(target);
    let extra = [("terminal.container_persistent", json!(false))];
    let report = run(&configured(&account, &extra), &["-vv", "doctor"], 0).await;
    let rows = [
        ("warn backend", "is experimental: it has never run against the real service"),
        ("ok endpoint", account.url()),
        ("ok command", "ran in /root"),
        ("ok transfer", "intact"),
        ("ok script", "called a tool"),
    ];
    assert_says(&report, &rows);
    assert!(!report.contains(account.secret()) && !report.contains("token-"), "{report}");
    eventually("no sandbox is left", async || account.sandboxes().is_empty()).await;
    account.assert_settled();
}

async fn doctor_names_a_wrong_credential_without_showing_it(target: Target) {
    let name = if target == Target::Daytona { "DAYTONA_API_KEY" } else { "MODAL_TOKEN_SECRET" };
    let entries = configured(&account(target), &[(&format!("${name}"), json!("swordfish"))]);
    let report = run(&entries, &["-vv", "doctor"], 1).await;
    assert_says(&report, &[("warn backend", "experimental"), ("FAIL backend", name)]);
    assert!(!report.contains("swordfish"), "{report}");
}

async fn managed_modal_is_refused(target: Target) {
    let entries = configured(&account(target), &[("terminal.modal_mode", json!("managed"))]);
    assert_says(&run(&entries, &["doctor"], 2).await, &[("FAIL config", "no managed Modal")]);
}

async fn sandboxes_are_listed_removed_and_pruned(target: Target) {
    let account = account(target);
    let errand = async |arguments: &[&str], code| run(&account.config(), arguments, code).await;
    let listed = async || {
        let all = errand(&["sandbox", "list", "--json"], 0).await;
        let all: Vec<Value> = serde_json::from_str(&all).expect("a JSON array");
        let row = |one: &Value| json!([one["name"], one["state"], one["in_use"], one["has_data"]]);
        all.iter().map(row).collect::<Value>()
    };
    errand(&["exec", "--", "sh", "-c", "echo kept >note"], 0).await;
    assert_eq!(errand(&["sandbox", "prune", "--data"], 0).await, "");
    assert_eq!(listed().await, json!([["default", "running", true, true]]));

    let said = errand(&["sandbox", "rm", "--force", "default"], 0).await;
    assert!(said.contains("but not its data"), "{said}");
    assert_eq!(listed().await, json!([["default", "data only", false, true]]));
    assert_eq!(errand(&["sandbox", "prune"], 0).await, "");
    assert_eq!(errand(&["exec", "--", "cat", "note"], 0).await, "kept\n");

    eventually("its lifetime runs out", async || {
        account.elapse(301);
        account.sandboxes().iter().all(|sandbox| sandbox["status"] == "stopped")
    })
    .await;
    let said = errand(&["sandbox", "prune", "--data"], 0).await;
    assert!(said.ends_with(" and its data\n"), "{said}");
    assert_eq!(listed().await, json!([]));
    account.assert_settled();
}

async fn errands_death_ends_its_command_in_a_shared_sandbox(target: Target) {
    // Daytona gives no sign of a client's death, so there the command lasts for the lifetime.
    let extra = [("terminal.lifetime_seconds", json!(20))];
    let place = Place::built(account(target).config(), &extra, |builder| builder).await;
    let (mut errand, sleep) = (Served::start(place.errand()).await, Sleeper::new());
    errand.begin("terminal", json!({"command": format!("setsid {sleep} & wait")})).await;
    sleep.started(&place).await;
    errand.child.kill().await.expect("errand is killed");
    sleep.gone(&place).await;
    place.close().await.expect("it closes");
}

async fn a_lost_sandbox_is_not_replayed_and_the_next_call_works(target: Target) {
    let account = account(target);
    let extra = [("terminal.container_persistent", json!(false))];
    let place = Place::built(account.config(), &extra, |builder| builder).await;
    let sleep = Sleeper::new();
    let call = place.call("terminal", json!({"command": sleep.to_string()})).into_future();
    let (result, ()) = tokio::join!(call, async {
        sleep.started(&place).await;
        account.elapse(24 * 3600 + 1);
    });
    assert_eq!(result["error_kind"], "backend_lost", "{result}");
    let next = place.ok("terminal", json!({"command": "echo again", "workdir": "/"})).await;
    assert!(next["output"] == "again" && next["notice"].is_string(), "{next}");
    assert!(!sleep.runs(&place).await);
    place.close().await.expect("it closes");
    eventually("no sandbox is left", async || account.sandboxes().is_empty()).await;
}
