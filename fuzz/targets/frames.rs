//! What a guest sends: the frame parser, and the streams that its frames are routed to.

#![no_main]

use errand_core::conformance::accepts_frames;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Nothing that follows a violation can mend it.
    assert!(!accepts_frames(bytes) || accepts_frames(&bytes[..bytes.len() / 2]));
});
