//! Opening the backend ahead of the first call.

use errand::Session;
use errand_fixtures::{Suite, Target, eventually};
use serde_json::json;

use crate::harness::{Place, Sleeper, assert_has, config_of, errand, on, spine};
use crate::served::Served;

pub fn add(suite: &mut Suite) {
    on!(suite, spine(), the_login_is_read_once_and_before_any_call, a_close_ends_it);
    on!(suite, &[Target::Docker], a_failure_is_left_to_the_first_call);
}

/// The settings of a session in the same place, whose login runs `command` there.
async fn logging_in(place: &Place, command: &str) -> errand_fixtures::Config {
    place.raw("cat >login", format!("cd {}; {command}", place.dir).as_bytes()).await;
    let files = json!([format!("{}/login", place.dir)]);
    [place.entries.clone(), vec![("terminal.shell_init_files".into(), files)]].concat()
}

async fn the_login_is_read_once_and_before_any_call(target: Target) {
    let place = Place::new(target).await;
    let entries = logging_in(&place, "echo read >>logins").await;
    let mut served = Served::with(errand(&entries), &["--warm"]).await;
    eventually("it logs in", || place.holds("[ -e logins ]")).await;
    let result = served.call("terminal", json!({"command": "cat logins"})).await;
    assert_eq!(result["output"], "read");
}

async fn a_close_ends_it(target: Target) {
    let (place, sleep) = (Place::new(target).await, Sleeper::new());
    let entries = logging_in(&place, &sleep.to_string()).await;
    let session = Session::new(config_of(&entries).set("terminal.login_timeout", 600));
    let session = session.expect("a session");
    session.warm();
    sleep.started(&place).await;
    session.close().await.expect("it closes");
    sleep.gone(&place).await;
}

async fn a_failure_is_left_to_the_first_call(target: Target) {
    let mut entries = target.config().await;
    entries.push(("$DOCKER_HOST".into(), json!("unix:///no/such/socket")));
    let mut served = Served::with(errand(&entries), &["--warm"]).await;
    let result = served.call("terminal", json!({"command": "true"})).await;
    assert_has(&result["error"], "/no/such/socket");
}
