//! A process calls the host. The caller is Python, so a target without it has nothing to check.

use super::site::{Site, finish, soon};
use crate::mailbox::{CLIENT, Letter, MAX_REQUEST};
use crate::{Exit, RunDir};

cases!("mailbox":
    each_call_gets_its_reply,
    calls_are_in_flight_together,
    a_refused_call_gets_the_empty_reply,
);

/// Runs the caller. It collects `batch` letters at a time and answers them in reverse order. Each
/// reply is the request's bytes, reversed.
async fn converse(site: &Site, manner: &str, batch: usize, expected: &str) {
    let facts = site.backend.facts();
    let Some(python) = &facts.python else {
        assert!(!site.holds("command -v python3").await, "the facts miss the target's Python");
        return site.skip("the target has no Python");
    };
    let mut run_dir = RunDir::new(&facts.scratch_dir);
    let files = [("client.py", CLIENT), ("caller.py", include_str!("caller.py"))];
    run_dir.files = files.map(|(name, source)| (name.to_owned(), source.into())).into();
    run_dir.mailbox = true;
    let path = run_dir.path.clone();
    let caller = format!("{path}/caller.py");
    let mut request = site.command(&[python, &caller, manner, &MAX_REQUEST.to_string()]);
    request.run_dir = Some(run_dir);
    let mut process = site.start(request).await;
    let mut letters = process.letters.take().expect("a mailbox");
    let answer = async {
        let mut waiting: Vec<Letter> = Vec::new();
        while let Some(letter) = letters.recv().await {
            waiting.push(letter);
            if waiting.len() == batch {
                for letter in waiting.drain(..).rev().filter(|letter| letter.request != "drop") {
                    let _ = letter.reply.send(letter.request.iter().rev().copied().collect());
                }
            }
        }
    };
    let (ran, ()) = tokio::join!(finish(process), soon("the end of the letters", answer));
    assert_eq!(ran.outcome.exit, Exit::Code(0), "{}", String::from_utf8_lossy(&ran.stderr));
    assert_eq!(ran.text(), expected);
    assert!(!site.exists(&path).await);
}

async fn each_call_gets_its_reply(site: &Site) {
    converse(site, "in_turn", 1, "True\nTrue\nTrue\n").await;
}

async fn calls_are_in_flight_together(site: &Site) {
    converse(site, "together", 8, "8\n").await;
}

async fn a_refused_call_gets_the_empty_reply(site: &Site) {
    converse(site, "refused", 1, "b'' b'' b'ba'\n").await;
}
