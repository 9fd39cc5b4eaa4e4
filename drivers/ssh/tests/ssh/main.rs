//! The SSH driver against real servers, with keys and agents from OpenSSH's own tools.

mod client;
mod host_keys;
mod identities;
mod network;
mod routes;
mod servers;

use std::process::{Command, ExitCode};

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
    static NO_CLIENT: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| Command::new("ssh").arg("-V").output().is_err());
    let why = NO_CLIENT.then(|| "OpenSSH's client is not installed".to_owned());
    Target::Ssh.missing().or(why).map(|why| format!("ssh: {why}"))
}

fn main() -> ExitCode {
    let mut suite = Suite::new();
    suite.conformance(&[Target::Ssh, Target::SshBare], errand_ssh::DRIVER);
    host_keys::add(&mut suite);
    identities::add(&mut suite);
    network::add(&mut suite);
    routes::add(&mut suite);
    servers::add(&mut suite);
    suite.run()
}
