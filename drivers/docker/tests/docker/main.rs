//! The Docker driver against a real engine.

use std::process::ExitCode;

use errand_docker::DRIVER;
use errand_fixtures::{Suite, Target};

fn main() -> ExitCode {
    let mut suite = Suite::new();
    suite.conformance(&[Target::Docker, Target::DockerBare, Target::Busybox], DRIVER);
    suite.run()
}
