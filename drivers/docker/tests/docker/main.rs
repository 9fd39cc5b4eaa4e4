//! The Docker driver against a real engine.

/// Adds each `async fn name()` of a module as the test `group::name`.
macro_rules! add {
    ($suite:expr, $missing:expr, $group:literal: $($test:ident),+ $(,)?) => {
        $($suite.test_if($missing, concat!($group, "::", stringify!($test)), $test);)+
    };
}

mod engines;
mod hardening;
mod images;
mod inventory;
mod lending;
mod lifecycle;
mod options;
mod other_engines;
mod pulls;
mod sandbox;
mod server;

use std::process::ExitCode;

use errand_docker::DRIVER;
use errand_fixtures::{Suite, Target};

fn main() -> ExitCode {
    if let Ok(config) = std::env::var(sandbox::CHILD) {
        return sandbox::be_the_child(&config);
    }
    let mut suite = Suite::new();
    lifecycle::add(&mut suite);
    hardening::add(&mut suite);
    options::add(&mut suite);
    inventory::add(&mut suite);
    images::add(&mut suite);
    lending::add(&mut suite);
    other_engines::add(&mut suite);
    pulls::add(&mut suite);
    engines::add(&mut suite);
    // BusyBox's programs make the sh layer another implementation.
    suite.conformance(&[Target::BusyboxBare], DRIVER);
    suite.transport_conformance(&[Target::Docker, Target::DockerBare, Target::Busybox], DRIVER);
    suite.run()
}
