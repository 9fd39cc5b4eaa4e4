//! What a target remembers of the PDFs, office files and notebooks that were read on it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::seen::Fingerprint;
use crate::parser::Document;

/// The limits of the cache. Beyond them, the least recently used text is evicted. The newest text
/// is always kept.
const MAX_TEXTS: usize = 8;
const MAX_BYTES: usize = 32 << 20;
const MAX_NOTEBOOKS: usize = 100;

#[derive(Default)]
pub(crate) struct Documents {
    /// Parsed documents, keyed by file content, so that paging through one parses it only once.
    texts: Mutex<VecDeque<(Fingerprint, Arc<Document>)>>,
    /// The paths of the notebooks whose last read gave their JSON.
    read_as_json: Mutex<VecDeque<String>>,
}

impl Documents {
    pub(crate) fn text_of(&self, content: Fingerprint) -> Option<Arc<Document>> {
        let mut texts = self.texts.lock();
        let index = texts.iter().position(|(known, _)| *known == content)?;
        let found = texts.remove(index)?;
        texts.push_back(found.clone());
        Some(found.1)
    }

    pub(crate) fn keep(&self, content: Fingerprint, document: Arc<Document>) {
        let size = |it: &Document| {
            it.text.len() + it.pictures.iter().map(|(_, data)| data.len()).sum::<usize>()
        };
        let mut texts = self.texts.lock();
        texts.push_back((content, document));
        while texts.len() > MAX_TEXTS
            || texts.len() > 1 && texts.iter().map(|it| size(&it.1)).sum::<usize>() > MAX_BYTES
        {
            texts.pop_front();
        }
    }

    pub(crate) fn was_read_as_json(&self, notebook: &str) -> bool {
        self.read_as_json.lock().iter().any(|known| known == notebook)
    }

    pub(crate) fn note_json_read(&self, notebook: &str) {
        self.note_cells_read(notebook);
        let mut paths = self.read_as_json.lock();
        paths.truncate(MAX_NOTEBOOKS - 1);
        paths.push_front(notebook.into());
    }

    pub(crate) fn note_cells_read(&self, notebook: &str) {
        self.read_as_json.lock().retain(|known| known != notebook);
    }
}
