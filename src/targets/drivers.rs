//! The one list of backends.

use errand_core::{Driver, Key, KeyKind, Result, Settings};

/// Takes the backends other than `local`. Each name is also that of a cargo feature.
macro_rules! backends {
    ($($name:literal => $driver:ident,)*) => {
        pub(crate) const OPTIONAL: &[&str] = &[$($name),*];

        pub(crate) const BUILT_IN: &[Driver] =
            &[errand_local::DRIVER, $(#[cfg(feature = $name)] $driver::DRIVER),*];

        const HELP: &str = concat!("Where commands run: `local`", $(", `", $name, "`",)* ".");
    };
}

backends! {
    "confined" => errand_confined,
    "docker" => errand_docker,
    "ssh" => errand_ssh,
    "singularity" => errand_singularity,
    "kubernetes" => errand_kubernetes,
    "daytona" => errand_daytona,
    "modal" => errand_modal,
}

pub(crate) const BACKEND: Key = Key::new("terminal.backend", KeyKind::Text, "local", HELP);

/// The configured driver. If two drivers have the same name, the later one wins.
pub(crate) fn select(drivers: &[Driver], settings: &Settings) -> Result<Driver> {
    let name = settings.get::<String>(&BACKEND)?.trim().to_ascii_lowercase();
    if let Some(driver) = drivers.iter().rfind(|driver| driver.name.eq_ignore_ascii_case(&name)) {
        return Ok(*driver);
    }
    let why = if OPTIONAL.contains(&name.as_str()) {
        format!("this build has no {name} driver; build errand with the `{name}` feature")
    } else {
        let names: Vec<_> = drivers.iter().map(|driver| driver.name).collect();
        format!("there is no backend {name:?}; choose one of {}", names.join(", "))
    };
    Err(settings.invalid(&BACKEND, why))
}
