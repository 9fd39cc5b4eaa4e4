//! The experimental errand driver for Modal.
