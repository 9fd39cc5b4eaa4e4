//! The one place that maps `terminal.backend` to a driver.

use errand_core::{Driver, Key, KeyKind, Result, Settings};

pub(crate) const BACKEND: Key = Key::new(
    "terminal.backend",
    KeyKind::Text,
    "local",
    "Where commands run: `local`, `docker`, `ssh`, `singularity`, `kubernetes`, `daytona` or `modal`.",
);

/// The drivers that are cargo features.
const OPTIONAL: &[&str] = &["docker", "ssh", "singularity", "kubernetes", "daytona", "modal"];

pub(crate) const BUILT_IN: &[Driver] = &[
    errand_local::DRIVER,
    #[cfg(feature = "docker")]
    errand_docker::DRIVER,
    #[cfg(feature = "ssh")]
    errand_ssh::DRIVER,
    #[cfg(feature = "singularity")]
    errand_singularity::DRIVER,
    #[cfg(feature = "kubernetes")]
    errand_kubernetes::DRIVER,
    #[cfg(feature = "daytona")]
    errand_daytona::DRIVER,
    #[cfg(feature = "modal")]
    errand_modal::DRIVER,
];

/// The configured driver. Of two with one name, the later wins.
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
