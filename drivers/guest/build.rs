//! Tells the build script of `errand-core`, which builds the guest, where this crate's source is.

fn main() {
    println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
}
