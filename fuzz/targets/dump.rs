//! The state that a command's shell reports, which the command or the target can forge.

#![no_main]

#[path = "../../src/targets/shell/dump.rs"]
mod dump;
#[path = "../../src/targets/shell/state.rs"]
mod state;
#[path = "../../src/targets/shell/words.rs"]
mod words;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(state) = dump::parse(bytes) {
        assert!(state.variables.keys().all(|name| state::is_remembered(name)));
    }
    let mut word = Vec::new();
    errand_core::quote_into(&mut word, bytes);
    assert_eq!(words::lines(&word).expect("a closed quote")[0].unquoted, bytes);
});
