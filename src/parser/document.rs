//! What a parser makes of a page or a file.

use serde::{Deserialize, Serialize};

/// How the heading of a PDF's page, and of a notebook's cell, starts.
pub(crate) const PAGE_MARK: &str = "--- page ";
pub(crate) const CELL_MARK: &str = "--- cell ";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Document {
    pub title: String,
    pub text: String,
    /// What the reader should know is missing.
    pub gap: Option<String>,
    /// Each picture in base64, after the number of the line that stands for it.
    pub pictures: Vec<(u64, String)>,
}
