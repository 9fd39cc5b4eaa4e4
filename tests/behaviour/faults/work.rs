//! The calls of one round. Each leaves its number on the target, so that what happened there can
//! be held against what errand reported.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::arena::{Arena, Fault};
use super::{Counts, Dice};
use crate::harness::{assert_has, text};
use crate::served::Served;

/// One call of each kind is in flight at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// Appends to the ledger.
    Command,
    /// Appends to the ledger, and then calls `terminal` to do so again.
    Script,
    /// Replaces all of the file `whole`.
    Write,
    /// Adds a line to the file `edited`.
    Patch,
    /// Takes memory without end. There is at most one in a round.
    Hog,
}

/// What errand said of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Done,
    NotDone,
    InDoubt,
}

struct Call {
    kind: Kind,
    /// For a write, how many lines.
    size: usize,
    /// Null if errand died first.
    result: Value,
}

pub struct Work {
    ledger: String,
    dir: String,
    fault: Fault,
    dice: Dice,
    /// A call's number is its place here.
    calls: Vec<Call>,
    /// By the id of the request.
    in_flight: HashMap<u64, usize>,
}

impl Work {
    pub fn new(arena: &Arena, parent: &str, fault: Fault, dice: Dice) -> Self {
        let (ledger, dir) = (format!("{}/ledger", arena.home), format!("{parent}/round"));
        Self { ledger, dir, fault, dice, calls: Vec::new(), in_flight: HashMap::new() }
    }

    /// The command that makes the files.
    pub fn preparation(&mut self) -> String {
        // A file with a second link is overwritten in place.
        let is_linked = self.dice.below(2) == 0 && self.fault != Fault::KillContainer;
        let link =
            if is_linked { format!("ln {0}/whole {0}/link", self.dir) } else { String::new() };
        let Self { ledger, dir, .. } = self;
        format!(
            "rm -rf {dir}; mkdir {dir}; :>{ledger}; echo >{dir}/whole; echo END >{dir}/edited; {link}"
        )
    }

    /// Starts a call of each kind that has none in flight.
    pub async fn begin(&mut self, errand: &mut Served) {
        for kind in [Kind::Script, Kind::Command, Kind::Write, Kind::Patch] {
            if self.in_flight.values().any(|&n| self.calls[n].kind == kind) {
                continue;
            }
            let (n, size) = (self.calls.len(), 1 + self.dice.scaled(14) as usize);
            let Self { ledger, dir, .. } = &*self;
            let (tool, arguments) = match kind {
                Kind::Command => {
                    ("terminal", json!({"command": format!("echo {n}, >>{ledger} && echo {n}")}))
                }
                Kind::Script => {
                    let code = format!(
                        "from hermes_tools import terminal\n\
                         with open('{ledger}', 'a') as file: file.write('{n}\\n')\n\
                         result = terminal('echo {n}b, >>{ledger}')\n\
                         assert result.get('exit_code') == 0, result"
                    );
                    ("execute_code", json!({"code": code}))
                }
                Kind::Write => (
                    "write_file",
                    json!({"path": format!("{dir}/whole"), "content": page(n, size)}),
                ),
                Kind::Patch | Kind::Hog => {
                    let (path, new) = (format!("{dir}/edited"), format!("{n}\nEND"));
                    ("patch", json!({"path": path, "old_string": "END", "new_string": new}))
                }
            };
            self.calls.push(Call { kind, size, result: Value::Null });
            self.in_flight.insert(errand.begin(tool, arguments).await, n);
        }
    }

    pub async fn begin_hog(&mut self, errand: &mut Served) {
        let id = errand.begin("terminal", json!({"command": "tail /dev/zero"})).await;
        self.in_flight.insert(id, self.calls.len());
        self.calls.push(Call { kind: Kind::Hog, size: 0, result: Value::Null });
    }

    pub fn hog_runs(&self) -> bool {
        self.in_flight.values().any(|&n| self.calls[n].kind == Kind::Hog)
    }

    /// Fills the free lanes, and waits for one result.
    pub async fn step(&mut self, errand: &mut Served) {
        self.begin(errand).await;
        self.collect(errand).await;
    }

    pub async fn finish(&mut self, errand: &mut Served) {
        while !self.in_flight.is_empty() {
            self.collect(errand).await;
        }
    }

    pub fn abandon(&mut self) {
        self.in_flight.clear();
    }

    async fn collect(&mut self, errand: &mut Served) {
        let mut message = errand.next().await;
        let n = message["id"].as_u64().and_then(|id| self.in_flight.remove(&id));
        let n = n.unwrap_or_else(|| panic!("this answers no call: {message}"));
        self.calls[n].result = message["result"]["structuredContent"].take();
        assert!(self.calls[n].result.is_object(), "{message}");
    }

    /// Panics if the result is one that the round's fault does not explain.
    fn verdict(&self, Call { kind, result, .. }: &Call) -> Verdict {
        if result.is_null() {
            return Verdict::InDoubt;
        }
        if result["error"].is_null() {
            assert!(result["exit_code"].as_i64().is_none_or(|code| code == 0), "{result}");
            return Verdict::Done;
        }
        let (error, is_full) = (text(&result["error"]), self.fault == Fault::FullDisk);
        let is_crowded = self.fault == Fault::ProcessLimit;
        match text(&result["error_kind"]) {
            "backend_lost" if error.contains("did not start") => Verdict::NotDone,
            "backend_lost" => Verdict::InDoubt,
            "backend_unavailable" => Verdict::NotDone,
            "no_space" if is_full => Verdict::NotDone,
            "script_failed" if is_full && error.contains("space") => Verdict::InDoubt,
            "script_failed" if error.contains("backend_") => Verdict::InDoubt,
            "failed" if is_crowded && error.contains("limit on processes") => Verdict::NotDone,
            "script_failed" if is_crowded && error.contains("limit on processes") => {
                Verdict::InDoubt
            }
            _ => panic!("the fault does not explain this result of a {kind:?}: {result}"),
        }
    }

    /// No call took effect twice, each did as errand said, and the files are whole.
    pub async fn verify(&self, arena: &Arena, counts: &mut Counts) {
        let Self { ledger, dir, .. } = self;
        let look =
            format!("cd {dir}; for f in {ledger} edited whole; do cat $f; echo =; done; ls -A");
        let seen = arena.observe(&look).await;
        let [ledger, edited, whole, names] = seen.split("=\n").collect::<Vec<_>>()[..] else {
            panic!("the files cannot be read: {seen:.1000}");
        };
        let edited = edited.strip_suffix("END\n").expect("the edited file has its end");
        // TERM can stop bash's `echo` between its word and its newline, hence the commas.
        let marks = ledger.split([',', '\n']).filter(|mark| !mark.is_empty());
        let mut marks: Vec<&str> = marks.chain(edited.lines()).collect();
        let mut candidates = vec![None];
        for (n, call) in self.calls.iter().enumerate() {
            if call.kind == Kind::Hog {
                assert_has(
                    &call.result["notice"],
                    "the kernel killed a process for lack of memory",
                );
                continue;
            }
            let verdict = self.verdict(call);
            *counts.entry(format!("calls {verdict:?}")).or_default() += 1;
            if (call.kind, verdict) == (Kind::Command, Verdict::Done) {
                assert_eq!(call.result["output"], n.to_string(), "{}", call.result);
            }
            let own = match (call.kind, verdict) {
                (Kind::Write, Verdict::NotDone) => continue,
                (Kind::Write, _) => {
                    candidates.retain(|_| verdict == Verdict::InDoubt);
                    candidates.push(Some((n, call.size)));
                    continue;
                }
                (Kind::Script, _) => vec![n.to_string(), format!("{n}b")],
                _ => vec![n.to_string()],
            };
            for mark in own {
                let times = marks.extract_if(.., |found| *found == mark).count();
                let is_right = match verdict {
                    Verdict::Done => times == 1,
                    Verdict::NotDone => times == 0,
                    Verdict::InDoubt => times <= 1,
                };
                let Call { kind, result, .. } = call;
                assert!(is_right, "{kind:?} {mark} took effect {times} times: {result} {ledger:?}");
            }
        }
        assert!(marks.is_empty(), "no call wrote these: {marks:?}");
        let content = |write: &Option<_>| write.map_or("\n".into(), |(n, size)| page(n, size));
        assert!(
            candidates.iter().any(|write| content(write) == whole),
            "the file is none of the writes {candidates:?}: {} bytes, {whole:.40}",
            whole.len()
        );

        // Nothing survives in a killed container to remove a draft.
        for name in names.lines().filter(|name| !matches!(*name, "edited" | "whole" | "link")) {
            assert!(
                self.fault == Fault::KillContainer && name.starts_with(".errand-"),
                "{name} is left behind"
            );
            *counts.entry("drafts left".into()).or_default() += 1;
        }
    }
}

fn page(n: usize, lines: usize) -> String {
    format!("write {n} of {lines}\n").repeat(lines)
}
