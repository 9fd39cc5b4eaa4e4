//! A V4A patch, and then its hunks applied. The input is the patch, a NUL and the file.

#![no_main]

#[path = "../../src/tools/files/edit.rs"]
mod edit;
#[path = "../../src/tools/files/encoding.rs"]
mod encoding;
#[path = "../../src/tools/files/escapes.rs"]
mod escapes;
#[path = "../../src/tools/files/fold.rs"]
mod fold;
#[path = "../../src/tools/files/indent.rs"]
mod indent;
#[path = "../../src/tools/files/matching.rs"]
mod matching;
#[path = "../../src/tools/files/splice.rs"]
mod splice;
#[path = "../../src/tools/files/stop.rs"]
mod stop;
#[path = "../../src/tools/files/v4a.rs"]
mod v4a;

use v4a::Operation;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = String::from_utf8_lossy(bytes);
    let (patch, file) = input.split_once('\0').unwrap_or((&input, ""));
    let Ok(operations) = v4a::parse(patch, &Default::default()) else { return };
    assert!(!operations.is_empty());
    for operation in operations {
        let (Operation::Add { path, .. }
        | Operation::Delete { path }
        | Operation::Update { path, .. }) = operation;
        assert!(!path.is_empty() && !path.contains('\n'));
        if let Operation::Update { hunks, .. } = operation
            && let Ok(edited) = edit::apply_hunks(file, &hunks, &|| false)
        {
            assert!(!hunks.is_empty() || edited.text == file, "a move changed the file");
        }
    }
});
