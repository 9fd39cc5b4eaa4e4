//! What errand does, seen through its public API and its real binary, on every backend.

mod harness;

use std::process::ExitCode;

use errand_fixtures::Suite;

fn main() -> ExitCode {
    let suite = Suite::new();
    suite.run()
}
