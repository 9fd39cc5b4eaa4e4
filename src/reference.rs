//! Tests that keep the generated docs in step with the code. `UPDATE_EXPECT=1` rewrites them.

mod config;
mod tools;

fn doc(name: &str) -> expect_test::ExpectFile {
    expect_test::expect_file![format!("{}/docs/{name}", env!("CARGO_MANIFEST_DIR"))]
}
