//! errand
