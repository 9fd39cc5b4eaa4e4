//! The errand driver for Kubernetes.
