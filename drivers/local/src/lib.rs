//! The errand driver that runs commands on this machine.
