//! The SSH driver against real servers, with keys and agents from OpenSSH's own tools.

mod client;
mod host_keys;
mod identities;
mod network;
mod routes;
mod servers;
mod system;

use std::process::ExitCode;

use errand_fixtures::{Suite, Target};

/// Adds functions as tests, named for their module and themselves.
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub fn add(suite: &mut errand_fixtures::Suite) {
            let module = module_path!().trim_start_matches("ssh::");
            $(suite.test_if($crate::missing(), &format!("{module}::{}", stringify!($test)), $test);)*
        }
    };
}

fn missing() -> Option<String> {
    Target::SshSystem.missing().map(|why| format!("ssh: {why}"))
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    suite.transport_conformance(&[Target::Ssh, Target::SshBare], errand_ssh::DRIVER);
    let through_ssh = [Target::SshSystem, Target::SshSystemBare, Target::SshMaster];
    suite.transport_conformance(&through_ssh, errand_ssh::DRIVER);
    system::add(&mut suite);
    host_keys::add(&mut suite);
    identities::add(&mut suite);
    network::add(&mut suite);
    routes::add(&mut suite);
    servers::add(&mut suite);
    suite.run()
}
