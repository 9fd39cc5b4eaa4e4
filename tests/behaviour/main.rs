//! What errand does, seen through its public API and its real binary, on every backend.

mod bytecode;
mod cli;
mod cloud;
mod config;
mod cp;
mod embedding;
mod examples;
mod faults;
mod files;
mod fleet;
mod harness;
mod hostile;
mod interpreter;
mod jobs;
mod load;
mod losing;
mod mcp;
mod mcp_servers;
mod owner;
mod scripts;
mod search;
mod served;
mod shell;
mod toolsets;
mod web;

use std::process::ExitCode;

use errand_fixtures::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    faults::add(&mut suite);
    load::add(&mut suite);
    hostile::add(&mut suite);
    search::add(&mut suite);
    cp::add(&mut suite);
    owner::add(&mut suite);
    cloud::add(&mut suite);
    config::add(&mut suite);
    toolsets::add(&mut suite);
    web::add(&mut suite);
    cli::add(&mut suite);
    mcp::add(&mut suite);
    examples::add(&mut suite);
    mcp_servers::add(&mut suite);
    scripts::add(&mut suite);
    bytecode::add(&mut suite);
    shell::add(&mut suite);
    jobs::add(&mut suite);
    losing::add(&mut suite);
    interpreter::add(&mut suite);
    embedding::add(&mut suite);
    files::add(&mut suite);
    fleet::add(&mut suite);
    suite.run()
}
