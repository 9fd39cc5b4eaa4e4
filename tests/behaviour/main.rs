//! What errand does, seen through its public API and its real binary, on every backend.

mod config;
mod harness;
mod search;
mod toolsets;
mod web;

use std::process::ExitCode;

use errand_fixtures::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    search::add(&mut suite);
    config::add(&mut suite);
    toolsets::add(&mut suite);
    web::add(&mut suite);
    suite.run()
}
