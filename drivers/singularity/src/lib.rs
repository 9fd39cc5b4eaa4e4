//! The errand driver for Apptainer and Singularity.
