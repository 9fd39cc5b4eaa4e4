//! Shows a copy of the project in the project's place, with the real caches under writable layers.

use std::io;
use std::path::Path;

use errand_autorun::files::digest;
use errand_core::ProjectCopy;

use crate::home::{Home, LayerPlaces};
use crate::layout::{Access, Layout, Mount, Step, real};

/// Where the sandbox has the project's own directories and files, until they are mounted in the
/// copy.
const LENT: &str = "/dev/.errand/lent";
const LAYERS: [&str; 2] = ["/dev/.errand/copy-layers", "/dev/.errand/copy-session-layers"];

/// Changes the layout to show the copy. Mounts inside the project are dropped, since they would
/// expose the real files. Hidden files are not in the copy at all, so they need a cover only in the
/// directories that are lent from the real project.
pub fn mount_copy(copy: &ProjectCopy, layout: &mut Layout, home: &Home) -> io::Result<()> {
    let is_inside = |path: &Path| path.starts_with(&copy.top) && path != copy.top;
    let is_lent = |path: &Path| copy.lent.iter().any(|it| path.starts_with(it));
    layout.mounts.retain(|path, _| !is_inside(path));
    layout
        .covers
        .retain(|path, mount| !is_inside(path) || is_lent(path) || *mount != Mount::Hidden);
    layout.mounts.insert(copy.top.clone(), Mount::Writable);
    layout.stand_in = Some((copy.top.clone(), copy.files.clone()));
    for (host, inside) in copy.objects.iter().filter(|it| it.0.is_dir() && real(&it.0) == it.0) {
        layout.mounts.insert(inside.clone(), Mount::Elsewhere(host.clone()));
    }
    let places = LayerPlaces {
        sources: [copy.layers.clone(), home.private.join("copy-layers")],
        inside: LAYERS,
        has_the_lasting: home.store.has_the_copys_layers,
    };
    let mut has_layers = false;
    for path in &copy.lent {
        // A command may have moved the copy's empty mount point, or put a link in its path.
        let Ok(own) = path.strip_prefix(&copy.top).map(|rest| copy.files.join(rest)) else {
            continue;
        };
        let is_plain = |it: &Path| it.exists() && real(it) == it;
        if !is_plain(path) || !is_plain(&own) || own.is_dir() != path.is_dir() {
            continue;
        }
        let source = Path::new(LENT).join(digest(path.as_os_str().as_encoded_bytes()));
        layout.mounts.insert(source.clone(), Mount::Elsewhere(path.clone()));
        has_layers |= path.is_dir();
        let step = match path.is_dir() {
            true => places.layer(path, &source, false)?,
            false => {
                Step::Bind { source: source.clone(), target: path.clone(), access: Access::Read }
            }
        };
        layout.steps.extend([step, Step::Unmount(source)]);
    }
    if has_layers {
        places.show_meanwhile(layout);
    }
    Ok(())
}
