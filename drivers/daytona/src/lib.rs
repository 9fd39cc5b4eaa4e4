//! The experimental errand driver for Daytona.
