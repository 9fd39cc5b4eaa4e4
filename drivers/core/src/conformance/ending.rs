//! How a process ends, and what becomes of its descendants.

use std::time::Duration;

use super::site::{Site, adjusted, finish, read_through, soon};
use crate::{ExecRequest, Exit, Leftovers, Process, RunDir, Signal, quote};

cases!("ending":
    a_code_is_not_mistaken_for_a_signal_or_a_timeout,
    death_by_a_signal_names_it,
    each_signal_reaches_the_process,
    a_broken_pipe_kills_as_usual,
    a_timeout_ends_the_process_and_keeps_its_output,
    a_timeout_ends_a_process_whose_output_is_not_read,
    a_kill_ends_the_whole_tree,
    a_kill_gives_time_to_clean_up,
    a_kill_spares_other_processes,
    dropping_the_handle_ends_the_whole_tree,
    kept_leftovers_live_and_write_on,
    ended_leftovers_are_dead_by_the_outcome,
);

const DESCENDANTS: &str = include_str!("descendants.sh");
const DEAD: &str = include_str!("dead.sh");

/// Starts a script, and waits until it says "up".
async fn raise(site: &Site, request: ExecRequest) -> Process {
    let mut process = site.start(request).await;
    read_through(&mut process.stdout, "up\n").await;
    process
}

async fn a_code_is_not_mistaken_for_a_signal_or_a_timeout(site: &Site) {
    for code in [0, 1, 124, 130, 137, 255] {
        let mut request = site.script(&format!("exit {code}"));
        request.timeout = Some(Duration::from_secs(600));
        let outcome = site.run(request).await.outcome;
        assert_eq!((outcome.exit, outcome.timed_out), (Exit::Code(code), false));
    }
}

async fn death_by_a_signal_names_it(site: &Site) {
    for signal in [9, 15] {
        let ran = site.run(site.script(&format!("kill -{signal} $$"))).await;
        assert_eq!(ran.outcome.exit, Exit::Signal(signal));
        assert_eq!((ran.text().as_str(), &ran.stderr[..]), ("", &b""[..]));
    }
}

async fn each_signal_reaches_the_process(site: &Site) {
    for signal in [Signal::Hangup, Signal::Interrupt, Signal::Terminate, Signal::Kill] {
        let process = site.start(site.command(&["sleep", "300"])).await;
        process.control.signal(signal).await.expect("the signal is sent");
        let outcome = soon("the exit", process.control.wait()).await;
        assert_eq!(outcome.exit, Exit::Signal(signal.number()));
        process.control.signal(signal).await.expect("a signal after the exit does nothing");
    }
}

async fn a_broken_pipe_kills_as_usual(site: &Site) {
    assert_eq!(site.sh("{ yes; echo $? >code; } | head -n 1; cat code").await, "y\n141\n");
}

async fn a_timeout_ends_the_process_and_keeps_its_output(site: &Site) {
    let mut request = site.script("echo early; sleep 300; : >late");
    request.timeout = Some(Duration::from_secs(2));
    let ran = site.run(request).await;
    assert_eq!((ran.outcome.exit, ran.outcome.timed_out), (Exit::Signal(15), true));
    assert_eq!(ran.text(), "early\n");
    assert!(!site.exists("late").await);
}

async fn a_timeout_ends_a_process_whose_output_is_not_read(site: &Site) {
    let mut request = if site.backend.capabilities().buffers_output {
        // This is more than the host buffers for a reader, and less than the service buffers.
        site.script("head -c 42000000 /dev/zero; sleep 300")
    } else {
        site.command(&["cat", "/dev/zero"])
    };
    request.timeout = Some(Duration::from_millis(500));
    let process = site.start(request).await;
    assert!(soon("the timeout", process.control.wait()).await.timed_out);
}

async fn a_kill_ends_the_whole_tree(site: &Site) {
    let process = raise(site, site.script(&format!("{DESCENDANTS}wait"))).await;
    assert!(!site.holds(DEAD).await);
    process.control.kill_tree();
    let outcome = finish(process).await.outcome;
    assert_eq!((outcome.exit, outcome.timed_out), (Exit::Signal(15), false));
    assert!(site.holds(DEAD).await, "a descendant outlived the kill");
}

async fn a_kill_gives_time_to_clean_up(site: &Site) {
    let script = "trap 'echo bye; exit 6' TERM; sleep 300 & echo up; wait";
    let process = raise(site, site.script(script)).await;
    process.control.kill_tree();
    let ran = finish(process).await;
    assert_eq!((ran.text().as_str(), ran.outcome.exit), ("bye\n", Exit::Code(6)));

    let process = raise(site, site.script("trap '' TERM; echo up; sleep 300")).await;
    process.control.kill_tree();
    assert_eq!(finish(process).await.outcome.exit, Exit::Signal(9));
}

async fn a_kill_spares_other_processes(site: &Site) {
    let victim = site.start(site.command(&["sleep", "300"])).await;
    let other = site.start(site.command(&["sleep", "300"])).await;
    victim.control.kill_tree();
    assert_eq!(finish(victim).await.outcome.exit, Exit::Signal(15));
    other.control.signal(Signal::Hangup).await.expect("the signal is sent");
    assert_eq!(finish(other).await.outcome.exit, Exit::Signal(1));
}

async fn dropping_the_handle_ends_the_whole_tree(site: &Site) {
    let run_dir = RunDir::new(&site.backend.facts().scratch_dir);
    let gone = format!("test ! -e {}", quote(&run_dir.path));
    let request =
        adjusted(site.script(&format!("{DESCENDANTS}wait")), |it| it.run_dir = Some(run_dir));
    drop(raise(site, request).await);
    site.until(DEAD).await;
    site.until(&gone).await;
}

async fn kept_leftovers_live_and_write_on(site: &Site) {
    let script = "d=$PWD; (while [ -d \"$d\" ] && [ ! -e go ]; do sleep 0.1; done
        head -c 300000 /dev/zero && head -c 300000 /dev/zero >&2 && : >survived) & echo up";
    let process = site.start(site.script(script)).await;
    let control = process.control.clone();
    let ran = finish(process).await;
    assert_eq!((ran.text().as_str(), ran.outcome.exit), ("up\n", Exit::Code(0)));
    control.kill_tree();
    drop(control);
    site.sh(": >go").await;
    site.until("test -e survived").await;
}

async fn ended_leftovers_are_dead_by_the_outcome(site: &Site) {
    let request = adjusted(site.script(DESCENDANTS), |it| it.leftovers = Leftovers::End);
    let ran = site.run(request).await;
    assert_eq!((ran.text().as_str(), ran.outcome.exit), ("up\n", Exit::Code(0)));
    assert!(site.holds(DEAD).await, "a descendant outlived the process");
}
