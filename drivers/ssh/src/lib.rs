//! The errand driver for SSH hosts.
