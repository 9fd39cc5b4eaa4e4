//! Merges two edits of one text file.

use errand_core::{Error, Result};
use similar::{Algorithm, TextMergeConfig};

use super::super::patch::MAX_FILE;
use super::super::tree::Node;
use super::{Revert, RevertMode};

const EXECUTABLE: u32 = 0o111;

impl Revert<'_> {
    /// `nodes` are the copy's version, the common base, and the project's version. Returns `None`
    /// if they cannot be merged.
    pub(super) fn merge_text(
        &mut self,
        path: &[u8],
        nodes: &[Option<Node>; 3],
    ) -> Result<Option<Node>> {
        let [theirs, base, ours] = nodes.each_ref().map(|node| match node {
            Some(Node::File { mode, size, hash }) => Some((*mode, (*size, *hash))),
            _ => None,
        });
        let (Some((their_mode, theirs)), Some((our_mode, ours))) = (theirs, ours) else {
            return Ok(None);
        };
        let (mode, base) = match base {
            Some((mode, base)) => {
                (if our_mode == mode { their_mode } else { our_mode }, Some(base))
            }
            None if nodes[1].is_none() && (their_mode ^ our_mode) & EXECUTABLE == 0 => {
                (our_mode, None)
            }
            None => return Ok(None),
        };
        let only = [(theirs, ours), (ours, theirs)]
            .into_iter()
            .find(|it| base == Some(it.0) || it.0 == it.1);
        if let Some((_, (size, hash))) = only {
            return Ok(Some(Node::File { mode, size, hash }));
        }
        let all = [base, Some(ours), Some(theirs)];
        if all.iter().flatten().any(|it| it.0 > MAX_FILE) {
            return Ok(None);
        }
        let [base, ours, theirs] =
            all.map(|it| it.map_or(Ok(Vec::new()), |it| self.store.get(&it.1)));
        let (base, ours, theirs) = (base?, ours?, theirs?);
        if [&base, &ours, &theirs].iter().any(|it| it.contains(&0)) {
            return Ok(None);
        }
        // git merges with this algorithm too.
        let mut merge = TextMergeConfig::default().algorithm(Algorithm::Histogram).merge_lines(
            &base[..],
            &ours[..],
            &theirs[..],
        );
        if merge.is_conflicted() {
            if self.mode != (RevertMode::Apply { marks: true }) {
                return Ok(None);
            }
            self.findings.marked.push(path.into());
        }
        let mut text = Vec::new();
        merge
            .labels("base", "project", "copy")
            .to_writer(&mut text)
            .map_err(|why| Error::io("a merge", &why))?;
        self.store.put_file(mode, &text).map(Some)
    }
}
