//! Files on the target that hold the full text of truncated results.

use std::collections::{HashMap, VecDeque};
use std::io::Cursor;

use errand_core::{Backend, Result, WriteRequest, random_hex};
use parking_lot::Mutex;

/// One kind of saved file: how the files are named, and how many of the newest are kept.
pub(crate) struct Series {
    pub stem: &'static str,
    pub extension: &'static str,
    pub kept: usize,
}

/// The paths of each series, oldest first.
#[derive(Default)]
pub(crate) struct Saved(Mutex<HashMap<&'static str, VecDeque<String>>>);

impl Saved {
    /// Writes `text` to a new file in the scratch directory, and gives its path.
    pub(crate) async fn add(
        &self,
        backend: &dyn Backend,
        series: Series,
        text: String,
    ) -> Result<String> {
        let Series { stem, extension, kept } = series;
        let path = format!("{}/{stem}-{}.{extension}", backend.facts().scratch_dir, random_hex(8));
        let request = WriteRequest::new(&path, text.len() as u64);
        backend.write(request, Box::pin(Cursor::new(text))).await?;
        let oldest = {
            let mut all = self.0.lock();
            let paths = all.entry(stem).or_default();
            paths.push_back(path.clone());
            (paths.len() > kept).then(|| paths.pop_front()).flatten()
        };
        if let Some(oldest) = oldest {
            // The file may have disappeared with a lost backend.
            let _ = backend.remove(&oldest).await;
        }
        Ok(path)
    }
}
