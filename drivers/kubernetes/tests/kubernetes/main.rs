//! The Kubernetes driver against a real cluster, under the Role that the manual gives.

mod credentials;
mod lifecycle;
mod owner;
mod pod;
mod refusals;

use std::process::ExitCode;

use errand_fixtures::{Suite, Target};

/// Adds functions as tests, named for their module and themselves.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub fn add(suite: &mut errand_fixtures::Suite) {
            let module = module_path!().trim_start_matches("kubernetes::");
            let on = &[errand_fixtures::Target::Kubernetes];
            $(suite.on(on, &format!("{module}::{}", stringify!($test)), |_| $test());)*
        }
    };
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    credentials::add(&mut suite);
    lifecycle::add(&mut suite);
    pod::add(&mut suite);
    refusals::add(&mut suite);
    suite.transport_conformance(
        &[Target::Kubernetes, Target::KubernetesBare],
        errand_kubernetes::DRIVER,
    );
    suite.run()
}
