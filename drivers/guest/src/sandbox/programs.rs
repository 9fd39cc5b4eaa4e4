//! Dispatches the `sandbox` subcommands, and implements the short ones.

use std::ffi::OsString;
use std::io::{self, BufReader, Write};
use std::path::Path;

use errand_native::layers::{self, Owners};
use errand_native::scratch::remove_tree;
use rustix::fs::Mode;

use super::{Ids, ids, monitor};

pub(crate) fn run(arguments: &[OsString]) -> io::Result<u8> {
    let [ids, name, paths @ ..] = arguments else { return Err(io::ErrorKind::InvalidInput.into()) };
    let ids: Ids = serde_json::from_slice(ids.as_encoded_bytes())?;
    let _ = rustix::thread::set_name(c"errand-sandbox");
    rustix::process::umask(Mode::from_raw_mode(0o022));
    if name == "run" {
        return monitor::run(&ids).map(|()| 0);
    }
    ids::enter(&ids)?;
    errand_native::raise_descriptor_limit();
    match (name.to_str(), &Vec::from_iter(paths.iter().map(Path::new))[..]) {
        (Some("unpack"), [directory]) => unpack(directory, &ids),
        (Some("fingerprint"), [layer]) => write!(io::stdout(), "{}", layers::fingerprint(layer)?),
        (Some("merge"), [to, all @ ..]) => all.iter().try_for_each(|it| layers::copy(it, to)),
        (Some("remove"), trees) => trees.iter().try_for_each(|tree| remove_tree(tree)),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
    .and_then(|()| io::stdout().flush())
    .map(|()| 0)
}

fn unpack(directory: &Path, ids: &Ids) -> io::Result<()> {
    std::fs::create_dir(directory)?;
    rustix::process::chroot(directory)?;
    std::env::set_current_dir("/")?;
    let mut input = BufReader::with_capacity(256 << 10, io::stdin());
    layers::unpack(&mut input, if ids.are_several() { Owners::Kept } else { Owners::Dropped })?;
    // Read any padding after the archive too, since errand checks the digest of the whole stream.
    io::copy(&mut input, &mut io::sink()).map(drop)
}
