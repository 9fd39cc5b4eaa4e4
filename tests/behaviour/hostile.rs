//! Scripts that abuse their mailbox and their temp dir. What they do is in `hostile/sender.py`.

use errand::backend::random_hex;
use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use serde_json::{Value, json};

use crate::harness::{Place, capable, on, text};
use crate::served::Served;

/// One target for each mailbox: a socket, the guest's relay, and a relay of its own.
const MAILBOXES: &[Target] = &[Target::Local, Target::Docker, Target::DockerBare];

/// What a script can add to errand's peak memory: the 32 MiB of requests that may await a reply,
/// and the parsed form of the largest.
const MAX_GROWTH_MB: u64 = 96;

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[capable(), &[Target::DockerBare]].concat(),
        garbage_gets_a_short_refusal,
        an_oversized_request_is_refused_unread,
        planted_links_are_not_followed,
    );
    on!(
        suite,
        MAILBOXES,
        costly_requests_take_turns,
        an_endless_flood_starves_no_other_call,
        a_very_deep_temp_dir_is_removed,
    );
    on!(suite, &[Target::Local], a_forged_shell_state_is_not_taken_in);
}

fn script(call: &str) -> Value {
    json!({"code": format!("{}\n{call}\n", include_str!("hostile/sender.py"))})
}

/// The real binary, whose memory is watched.
struct Watched {
    place: Place,
    errand: Served,
    before_mb: u64,
}

impl Watched {
    async fn new(target: Target) -> Self {
        let place = Place::new(target).await;
        let mut errand = Served::start(place.errand()).await;
        assert_eq!(errand.call("execute_code", script("honest()")).await["output"], "honest\n");
        Self { before_mb: errand.peak_mb(), place, errand }
    }

    /// The output of a script that must succeed, and leave errand unharmed.
    async fn run(&mut self, call: &str) -> String {
        let result = self.errand.call("execute_code", script(call)).await;
        assert_eq!(result["status"], "success", "{result}");
        self.assert_unharmed().await;
        text(&result["output"]).to_owned()
    }

    async fn assert_unharmed(&mut self) {
        let growth = self.errand.peak_mb().saturating_sub(self.before_mb);
        println!(
            "{}: errand's peak grew by {growth} MB",
            std::thread::current().name().unwrap_or_default()
        );
        assert!(growth <= MAX_GROWTH_MB, "errand's peak grew by {growth} MB");
        let next = self.errand.call("terminal", json!({"command": "[ -e ran ] || echo ok"})).await;
        assert_eq!((&next["output"], &next["notice"]), (&json!("ok"), &Value::Null), "{next}");
    }
}

async fn garbage_gets_a_short_refusal(target: Target) {
    assert_eq!(Watched::new(target).await.run("garbage()").await, "honest\n");
}

async fn an_oversized_request_is_refused_unread(target: Target) {
    assert_eq!(Watched::new(target).await.run("oversized()").await, "honest\n");
}

async fn costly_requests_take_turns(target: Target) {
    assert_eq!(Watched::new(target).await.run("crowd()").await, "honest\n");
}

async fn an_endless_flood_starves_no_other_call(target: Target) {
    let mut watched = Watched::new(target).await;
    let flood = watched.errand.begin("execute_code", script("endless()")).await;
    eventually("the flood is on", || watched.place.holds("[ -e flooding ]")).await;
    watched.errand.begin("write_file", json!({"path": "stop", "content": ""})).await;
    for message in [watched.errand.next().await, watched.errand.next().await] {
        let result = &message["result"]["structuredContent"];
        assert!(result["error"].is_null(), "{result}");
        if message["id"] == flood {
            assert_eq!(result["output"], "stopped\n");
        }
    }
    watched.assert_unharmed().await;
}

async fn planted_links_are_not_followed(target: Target) {
    let mut watched = Watched::new(target).await;
    let on_host = scratch_dir("victims").join(random_hex(8));
    std::fs::create_dir(&on_host).expect("a directory");
    std::fs::write(on_host.join("precious"), "kept\n").expect("a file");
    watched.place.raw("mkdir victim; echo kept >victim/precious; chmod 555 victim", b"").await;
    let victims = json!([format!("{}/victim", watched.place.dir), on_host]);
    for swap in ["mailbox", "run"] {
        assert_eq!(watched.run(&format!("plant({victims}, '{swap}')")).await, "honest\n");
    }
    let look = "stat -c %a victim; chmod 755 victim; ls -A victim; cat victim/precious";
    assert_eq!(watched.place.raw(look, b"").await, b"555\nprecious\nkept\n");
    assert_eq!(std::fs::read_dir(&on_host).expect("the directory").count(), 1);
    assert_eq!(std::fs::read(on_host.join("precious")).expect("the file"), b"kept\n");
}

async fn a_very_deep_temp_dir_is_removed(target: Target) {
    let mut watched = Watched::new(target).await;
    let run_dir = watched.run("burrow()").await;
    assert!(!watched.place.holds(&format!("[ -e {} ]", run_dir.trim())).await);
}

/// A command can find the descriptor on which its shell reports the state, and write its own.
async fn a_forged_shell_state_is_not_taken_in(target: Target) {
    let mut watched = Watched::new(target).await;
    let command = r"
        side=$(find /proc/$$/fd -lname '*memfd:*' | head -n 1)
        { printf '/\0000022\0'; yes | head -c 8000000; printf '\0\0\0\0\0end\0'; } >$side &&
            echo forged && exec true";
    let result = watched.errand.call("terminal", json!({"command": command})).await;
    assert_eq!(result["output"], "forged");
    watched.assert_unharmed().await;
    assert!(text(&result["notice"]).contains("as before this command"), "{result}");
}
