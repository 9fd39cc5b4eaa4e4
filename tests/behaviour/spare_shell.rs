//! The shell that the guest starts ahead of a command.

use std::time::Duration;

use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::harness::{Place, assert_has, on};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Docker, Target::Busybox],
        it_serves_the_next_command_as_a_new_shell_would,
        its_wait_is_no_part_of_the_timeout,
        it_enters_the_directory_that_is_there_now,
        one_that_was_killed_is_passed_over,
    );
}

/// Prints the ids of the guest's other grandchildren.
const SIBLINGS: &str = r#"parent() { sed -n 's/^PPid:[^0-9]*//p' "/proc/$1/status" 2>/dev/null; }
guest=$(parent $PPID)
for path in /proc/[0-9]*; do
  pid=${path#/proc/}
  [ "$pid" = $$ ] || [ "$(parent "$(parent "$pid")")" != "$guest" ] || echo "$pid"
done"#;

/// The id of a shell that waits.
async fn spare(place: &Place) -> String {
    for _ in 0..50 {
        place.sh("true").await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        if let Ok(pid) = String::from_utf8_lossy(&place.raw(SIBLINGS, b"").await).trim().parse() {
            return u32::to_string(&pid);
        }
    }
    panic!("no shell waits");
}

async fn it_serves_the_next_command_as_a_new_shell_would(target: Target) {
    let place = Place::new(target).await;
    place.sh("mkdir real; ln -s real link").await;
    let pid = spare(&place).await;
    assert!(place.holds(&format!("[ $(readlink /proc/{pid}/cwd) = / ]")).await);
    tokio::time::sleep(Duration::from_secs(5)).await;
    let command = "echo $$ $PWD $((${SECONDS:-0} < 5)) ${OLDPWD-none}; readlink /proc/$$/fd/0";
    let result = place.ok("terminal", json!({"command": command, "workdir": "link"})).await;
    assert_eq!(result["output"], format!("{pid} {}/link 1 none\n/dev/null", place.dir));
}

async fn its_wait_is_no_part_of_the_timeout(target: Target) {
    let place = Place::new(target).await;
    let pid = spare(&place).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    let result =
        place.call("terminal", json!({"command": "echo $$; sleep 600", "timeout": 3})).await;
    assert_has(&result["output"], &pid);
    assert_eq!(result["exit_code"], 124);
}

async fn it_enters_the_directory_that_is_there_now(target: Target) {
    let place = Place::new(target).await;
    place.sh("mkdir sub; cd sub").await;
    let pid = spare(&place).await;
    place.raw("mv sub old; mkdir sub; touch sub/new", b"").await;
    assert_eq!(place.sh("echo $$ *").await, format!("{pid} new"));

    spare(&place).await;
    place.raw("rm -r sub", b"").await;
    let result = place.call("terminal", json!({"command": "true"})).await;
    assert_has(&result["error"], &format!("{}/sub is gone", place.dir));
}

async fn one_that_was_killed_is_passed_over(target: Target) {
    let place = Place::new(target).await;
    let pid = spare(&place).await;
    let kill = format!("supervisor=$(cut -d' ' -f4 /proc/{pid}/stat); kill -9 {pid}");
    place.raw(&format!("{kill}; while [ -e /proc/$supervisor ]; do sleep .05; done"), b"").await;
    assert_eq!(place.sh("echo fine").await, "fine");
}
