//! The Backend trait of errand, its portable implementations and its conformance suite.
