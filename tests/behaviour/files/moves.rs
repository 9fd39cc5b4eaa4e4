//! A move from one filesystem to another, which is a copy and a removal.

use errand::backend::random_hex;
use errand_fixtures::{Suite, Target, eventually, sandbox_name};
use serde_json::{Value, json};

use super::run;
use crate::harness::{Place, on};

const LAYERS: &[Target] = &[Target::Docker, Target::DockerBare, Target::BusyboxBare];

pub fn add(suite: &mut Suite) {
    on!(suite, LAYERS, a_set_id_bit_stays_only_with_its_owner);
    on!(
        suite,
        &[Target::Local, Target::Docker, Target::DockerBare],
        a_killed_move_is_whole_or_absent
    );
}

fn moving(from: &str, to: &str) -> Value {
    json!({"patch": format!("*** Move File: {from} -> {to}")})
}

async fn a_set_id_bit_stays_only_with_its_owner(target: Target) {
    let place = &Place::new(target).await;
    let from = format!("/dev/shm/{}", random_hex(8));
    let prepare = format!("mkdir -m 777 {from}; chmod 777 .; cd {from}; echo x | tee kept >taken");
    run(place, &format!("{prepare}; chmod 6755 kept taken")).await;
    place.ok("patch", moving(&format!("{from}/kept"), "kept")).await;
    let (other, _) = place.as_user("65534").locate(".").await.expect("another user's backend");
    other
        .rename(&format!("{from}/taken"), &format!("{}/taken", place.dir))
        .await
        .expect("it moves");
    let after = run(place, &format!("rmdir {from}; ls -A; stat -c '%a %u' kept taken")).await;
    assert_eq!(after, "kept\ntaken\n6755 0\n755 65534\n");
}

async fn a_killed_move_is_whole_or_absent(target: Target) {
    // The copy fills a container's /tmp, so no other test may share the container.
    let own = [("terminal.sandbox", sandbox_name(&format!("move-{}", target.name())).into())];
    let place = &Place::with(target, &own).await;
    let from = format!("/dev/shm/{}", random_hex(8));
    // It is nearly all a hole, so it takes no memory.
    run(place, &format!("echo x | dd of={from} bs=1M seek=4096 2>/dev/null")).await;
    let mut errand = place.errand();
    let mut errand = errand
        .args(["call", "patch", &moving(&from, "moved").to_string()])
        .spawn()
        .expect("errand");
    eventually("the copy begins", async || place.holds(r#"[ "$(ls -A)" ]"#).await).await;
    errand.kill().await.expect("our own child");
    let whole =
        format!(r#"[ "$(ls -A)" = moved ] && [ $(stat -c %s moved) = {} ]"#, (4u64 << 30) + 2);
    let absent = format!(r#"[ -z "$(ls -A)" ] && [ -e {from} ]"#);
    eventually("one of the two", async || place.holds(&format!("({whole}) || ({absent})")).await)
        .await;
    run(place, &format!("rm -f {from} moved")).await;
}
