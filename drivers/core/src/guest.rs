//! The builds of the guest that this errand holds.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use errand_contract::{Error, Result};
use flate2::bufread::DeflateDecoder;

const EMBEDDED: &[Guest] = include!(concat!(env!("OUT_DIR"), "/guests.rs"));

/// How long the host keeps the guest files of other errand builds, which may still be in use.
const KEPT: Duration = Duration::from_secs(30 * 24 * 3600);

/// The guest, as a static Linux program for one kind of processor.
///
/// [`connect`](crate::connect) sends it to a target automatically. A driver needs this type only to
/// avoid that transfer: it puts the program in its sandboxes, and returns
/// [`Delivery::Placed`](crate::Delivery::Placed).
pub struct Guest {
    machine: &'static str,
    size: usize,
    sha256: &'static str,
    packed: &'static [u8],
}

impl Guest {
    /// Every build that this errand holds.
    pub fn all() -> &'static [Self] {
        EMBEDDED
    }

    /// The build for a processor, named as `uname -m` or a container engine names it.
    pub fn for_machine(machine: &str) -> Option<&'static Self> {
        let machine = match machine {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            same => same,
        };
        EMBEDDED.iter().find(|guest| guest.machine == machine)
    }

    /// The build for the host's own processor.
    pub fn for_the_host() -> Option<&'static Self> {
        Self::for_machine(&rustix::system::uname().machine().to_string_lossy())
    }

    /// Its processor, as `uname -m` names it.
    pub fn machine(&self) -> &'static str {
        self.machine
    }

    /// A name for its file that changes with its content.
    pub fn name(&self) -> String {
        format!("guest-{:.16}", self.sha256)
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn sha256(&self) -> &'static str {
        self.sha256
    }

    /// The program. Unpacking it blocks for some milliseconds.
    pub fn program(&self) -> Result<Vec<u8>> {
        let mut program = Vec::with_capacity(self.size);
        let read = DeflateDecoder::new(self.packed).read_to_end(&mut program);
        read.map(|_| program).map_err(|why| Error::io("errand's guest", &why))
    }

    /// The path of the program on the host, in `guests` under `state_dir`. The first call writes it.
    pub fn on_the_host(&self, state_dir: &Path) -> Result<PathBuf> {
        let dir = state_dir.join("guests");
        let failed = |why| Error::io(dir.display(), &why);
        let path = std::path::absolute(dir.join(self.name())).map_err(failed)?;
        if !path.metadata().is_ok_and(|about| about.len() == self.size as u64) {
            save(&self.program()?, &dir, &path).map_err(failed)?;
        }
        Ok(path)
    }
}

fn save(program: &[u8], dir: &Path, path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    for other in fs::read_dir(dir)?.flatten() {
        let age = other.metadata().and_then(|about| about.modified()).map(|time| time.elapsed());
        if matches!(age, Ok(Ok(age)) if age > KEPT) {
            let _ = fs::remove_file(other.path());
        }
    }
    let mut draft = tempfile::NamedTempFile::new_in(dir)?;
    // A child that another thread forks keeps this file open until its exec, and the kernel refuses
    // to run a file that is open for writing. The lock lasts as long as any such descriptor, so
    // taking it again below waits until all are closed.
    draft.as_file().lock()?;
    draft.write_all(program)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o555))?;
    // Sync before the rename, so that a file of the right size is complete even after a crash.
    draft.as_file().sync_all()?;
    let draft = draft.into_temp_path();
    fs::File::open(&draft)?.lock_shared()?;
    // A guest that runs finds its own file by its path, so a whole file is never replaced.
    let Err(refused) = draft.persist_noclobber(path) else { return Ok(()) };
    if path.metadata().is_ok_and(|about| about.len() == program.len() as u64) {
        return Ok(());
    }
    Ok(refused.path.persist(path)?)
}
