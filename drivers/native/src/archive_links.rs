//! Links in tar archives.

use std::io::{self, Read, Write};
use std::path::Path;

use tar::{Builder, EntryType, Header};

/// The longest text of a link that fits in its header.
const SHORT_LINK: usize = 100;

/// Adds a link to an archive with its target unchanged. The builder's own method would normalise
/// the target.
pub fn append_link(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    name: &Path,
    text: &[u8],
) -> io::Result<()> {
    if text.len() > SHORT_LINK {
        let mut long = header.clone();
        long.set_entry_type(EntryType::GNULongLink);
        long.set_size(text.len() as u64 + 1);
        archive.append_data(&mut long, "@LongLink", text.chain(&[0][..]))?;
    }
    header.set_link_name_literal(&text[..text.len().min(SHORT_LINK)])?;
    archive.append_data(&mut header, name, io::empty())
}
