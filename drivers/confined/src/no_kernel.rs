//! Lets the driver build on other systems than Linux, where it refuses to open a sandbox.

use std::io;
use std::path::Path;

use crate::layout::Step;

pub struct Mounts;

impl Mounts {
    pub fn of(_: i32) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn uncovered(&self, _: &Path) -> Option<bool> {
        None
    }

    pub fn change(&self, _: &[Step]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub fn open_low_ports(_: i32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn inherit_nothing(_: &mut std::process::Command) {}

pub fn filter() -> Option<Vec<u8>> {
    None
}

pub fn ignoring_owners() -> Option<Vec<u8>> {
    None
}

pub fn memory() -> u64 {
    0
}
