//! What a parser makes of a page or a file.

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Document {
    pub title: String,
    pub text: String,
    /// Sentences that tell the reader what is missing.
    pub gaps: Vec<String>,
    /// For each picture, the number of its placeholder line and its data in base64.
    pub pictures: Vec<(u64, String)>,
    /// The URL that the page redirects to, if the page is only a redirect.
    pub moved_to: Option<String>,
}
