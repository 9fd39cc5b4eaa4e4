//! The errand driver for Docker and Podman.
