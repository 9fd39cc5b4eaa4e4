//! The private homes that outlive their sessions: one for each project and sandbox name.
//!
//! Each is a directory under `homes`, in errand's state directory. In format 1 it has `about.json`;
//! `home`; `elsewhere`, for the tools' directories that are outside the home; `layers`; `given`,
//! with a digest of each file that errand has put there; and two locks. A session takes a shared
//! lock on `in-use`, and an exclusive lock on `layers.lock`.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{io, thread, time};

use errand_autorun::files::{self, digest, real};
use errand_core::host::detached;
use errand_core::{Error, ErrorKind, Result, SandboxInfo, Settings};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
struct HomeRecord {
    format: u32,
    #[serde(default)]
    name: String,
    #[serde(default)]
    project: String,
}

fn all(settings: &Settings) -> Result<PathBuf> {
    let state = std::path::absolute(settings.state_dir()?)
        .map_err(|why| Error::io("terminal.sandbox_dir", &why))?;
    Ok(real(&state).join("homes"))
}

pub fn directory(settings: &Settings, name: &str, project: &Path) -> Result<PathBuf> {
    Ok(all(settings)?
        .join(format!("{name}-{}", digest(real(project).as_os_str().as_encoded_bytes()))))
}

fn about(dir: &Path) -> Option<HomeRecord> {
    serde_json::from_slice(&fs::read(dir.join("about.json")).ok()?).ok()
}

fn lock(dir: &Path, name: &str) -> io::Result<File> {
    File::options().create(true).truncate(false).read(true).write(true).open(dir.join(name))
}

/// A session's hold on the directory that has its home.
pub struct Store {
    pub dir: PathBuf,
    /// Whether this session has exclusive use of the persistent overlay layers. A layer cannot
    /// serve two sandboxes at once.
    pub has_the_layers: bool,
    /// Whether this session has exclusive use of the layers of a copy of the project.
    pub has_the_copys_layers: bool,
    _locks: Vec<File>,
}

impl Store {
    /// A store in the session's own directory, which is removed with that directory.
    pub fn throwaway(private: &Path) -> Self {
        Self {
            dir: private.into(),
            has_the_layers: true,
            has_the_copys_layers: false,
            _locks: Vec::new(),
        }
    }

    pub fn open(dir: &Path, name: &str, project: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let (in_use, layers) = (lock(dir, "in-use")?, lock(dir, "layers.lock")?);
        // This may block for a moment, since a listing briefly takes the exclusive lock.
        in_use.lock_shared()?;
        match about(dir) {
            Some(HomeRecord { format: FORMAT, .. }) => {}
            Some(HomeRecord { format, .. }) => {
                let why = format!(
                    "it has format {format}, and this errand reads {FORMAT}, so upgrade errand"
                );
                return Err(io::Error::other(why));
            }
            None => {
                let about = HomeRecord {
                    format: FORMAT,
                    name: name.into(),
                    project: project.to_string_lossy().into(),
                };
                files::replace(&dir.join("about.json"), &serde_json::to_vec(&about)?)?;
            }
        }
        let has_the_layers = try_lock_with_retries(&layers);
        Ok(Self {
            dir: dir.into(),
            has_the_layers,
            has_the_copys_layers: false,
            _locks: vec![in_use, layers],
        })
    }

    /// Takes the layers of a copy, unless another session has them.
    pub fn take_layers_in(&mut self, dir: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let file = lock(dir, "layers.lock")?;
        self.has_the_copys_layers = try_lock_with_retries(&file);
        self._locks.push(file);
        Ok(())
    }
}

/// Tries a few times to take a lock, since a session that has just ended may still hold it.
fn try_lock_with_retries(lock: &File) -> bool {
    (0..4).any(|_| {
        lock.try_lock().inspect_err(|_| thread::sleep(time::Duration::from_millis(1))).is_ok()
    })
}

/// Lists the homes. Those of other projects are named by their ids, so that removing a sandbox by
/// name removes only one home.
pub fn list(settings: &Settings, project: &Path) -> Result<Vec<SandboxInfo>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(all(settings)?).into_iter().flatten().flatten() {
        let (dir, mut info) = (entry.path(), SandboxInfo::default());
        let Some(about) = about(&dir) else { continue };
        info.id = entry.file_name().to_string_lossy().into();
        info.in_use = lock(&dir, "in-use").is_ok_and(|it| it.try_lock().is_err());
        info.state = if info.in_use { "running" } else { "data only" }.into();
        info.name = if directory(settings, &about.name, project)? == dir {
            about.name
        } else {
            info.id.clone()
        };
        (info.image, info.has_data) = (about.project, true);
        found.push(info);
    }
    found.sort_by(|one, other| (&one.image, &one.id).cmp(&(&other.image, &other.id)));
    Ok(found)
}

pub async fn remove(settings: &Settings, id: &str) -> Result<()> {
    let dir = all(settings)?.join(id);
    if id.contains('/') || about(&dir).is_none() {
        return Err(Error::new(ErrorKind::NotFound, format!("there is no sandbox {id}")));
    }
    // Rename the home first, so that a session that starts meanwhile gets a new one. The `chmod` is
    // for Go's modules, which are in read-only directories.
    let script = r#"mv -- "$1" "$2" && { rm -rf -- "$2" 2>/dev/null || { chmod -R u+rwx "$2"; rm -rf -- "$2"; }; }"#;
    let mut shell = detached("/bin/sh");
    shell
        .args(["-c", script, "sh"])
        .args([&dir, &dir.with_file_name(format!(".{}", errand_core::random_hex(12)))]);
    let output = shell
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|why| Error::io("sh", &why))?
        .wait_with_output()
        .await;
    match output.map_err(|why| Error::io(dir.display(), &why))? {
        output if output.status.success() => Ok(()),
        output => Err(Error::new(
            ErrorKind::Other,
            format!("{:.500}", String::from_utf8_lossy(&output.stderr).trim()),
        )),
    }
}
