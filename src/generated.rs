//! Keeps the docs that are generated from the code in step with it.

use std::path::Path;

/// Fails unless `file` holds what `generate` makes of it, or rewrites it under `ERRAND_UPDATE_DOCS`.
pub(crate) fn hold(file: &str, generate: impl Fn(&str) -> String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
    let saved = std::fs::read_to_string(&path).unwrap_or_default();
    let fresh = generate(&saved);
    if std::env::var_os("ERRAND_UPDATE_DOCS").is_some() {
        std::fs::write(path, fresh).unwrap();
    } else {
        assert!(
            saved == fresh,
            "{file} is stale: run ERRAND_UPDATE_DOCS=1 cargo test --lib reference"
        );
    }
}
