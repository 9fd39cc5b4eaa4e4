//! What a parser makes of a page or a file.

use serde::{Deserialize, Serialize};

/// How the heading of a PDF's page starts.
pub(crate) const PAGE_MARK: &str = "--- page ";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Document {
    pub title: String,
    pub text: String,
    /// Sentences that tell the reader what is missing.
    pub gaps: Vec<String>,
    /// Each picture in base64, after the number of the line that stands for it.
    pub pictures: Vec<(u64, String)>,
    /// The URL to which the page does no more than send its reader on.
    pub moved_to: Option<String>,
}
