//! What errand does, seen through its public API and its real binary, on every backend.

mod harness;
mod search;

use std::process::ExitCode;

use errand_fixtures::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    search::add(&mut suite);
    suite.run()
}
