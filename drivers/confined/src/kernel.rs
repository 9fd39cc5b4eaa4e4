//! What only Linux can do.

mod inherit;
mod mounts;
mod seccomp;

pub use errand_core::host::open_low_ports;

pub use self::inherit::inherit_nothing;
pub use self::mounts::Mounts;
pub use self::seccomp::{filter, ignoring_owners};

/// The machine's memory, in bytes.
#[allow(clippy::unnecessary_cast, reason = "the field's type differs between processors")]
pub fn memory() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram as u64 * u64::from(system.mem_unit)
}
