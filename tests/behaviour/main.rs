//! What errand does, seen through its public API and its real binary, on every backend.

mod audit;
mod broken_streams;
mod checkpoints;
mod cli;
mod cloud;
mod commits;
mod config;
#[cfg(feature = "confined")]
mod confined;
#[cfg(feature = "confined")]
mod confined_image;
mod cp;
mod egress;
mod embedding;
mod examples;
mod faults;
mod files;
mod fleet;
mod forks;
mod harness;
mod hostile;
mod images;
mod interpreter;
mod jobs;
mod lasting;
mod layers;
mod lending;
mod limits;
mod load;
mod login;
mod losing;
mod mcp;
mod mcp_servers;
mod model;
mod named;
mod other_shells;
mod owner;
mod python;
mod pythons;
mod released;
mod script_calls;
mod script_start;
mod scripts;
mod search;
mod served;
mod shell;
mod snapshots;
mod spare_shell;
mod targets;
mod tasks;
mod toolsets;
mod users;
mod warm;
mod web;

use std::process::ExitCode;

use errand_fixtures::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    faults::add(&mut suite);
    load::add(&mut suite);
    python::add(&mut suite);
    #[cfg(feature = "confined")]
    confined::add(&mut suite);
    #[cfg(feature = "confined")]
    confined_image::add(&mut suite);
    tasks::add(&mut suite);
    forks::add(&mut suite);
    egress::add(&mut suite);
    checkpoints::add(&mut suite);
    audit::add(&mut suite);
    images::add(&mut suite);
    lending::add(&mut suite);
    warm::add(&mut suite);
    users::add(&mut suite);
    other_shells::add(&mut suite);
    layers::add(&mut suite);
    limits::add(&mut suite);
    commits::add(&mut suite);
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
    model::add(&mut suite);
    examples::add(&mut suite);
    mcp_servers::add(&mut suite);
    scripts::add(&mut suite);
    script_start::add(&mut suite);
    script_calls::add(&mut suite);
    pythons::add(&mut suite);
    shell::add(&mut suite);
    spare_shell::add(&mut suite);
    login::add(&mut suite);
    broken_streams::add(&mut suite);
    jobs::add(&mut suite);
    lasting::add(&mut suite);
    named::add(&mut suite);
    targets::add(&mut suite);
    losing::add(&mut suite);
    interpreter::add(&mut suite);
    embedding::add(&mut suite);
    files::add(&mut suite);
    fleet::add(&mut suite);
    released::add(&mut suite);
    snapshots::add(&mut suite);
    suite.run()
}
