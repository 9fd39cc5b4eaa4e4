//! What the sandbox sees. Every mount is at its real path, with links resolved.
//!
//! An earlier session may have left any link in a writable directory, so no path that passes
//! through one can add to what is visible.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use errand_autorun::files;
pub use errand_autorun::files::real;
use errand_core::{Error, ErrorKind, Result};

use crate::options::{Options, READABLE, WRITABLE};

const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /sys /nix/store /gnu/store \
    /nix/var/nix/profiles /snap /var/lib/snapd/snap /home/linuxbrew/.linuxbrew /var/lib/dpkg \
    /var/lib/ca-certificates /var/lib/alternatives /var/lib/gems /var/lib/texmf /var/lib/ghc \
    /var/cache/fontconfig /run/current-system /run/opengl-driver";
/// An empty directory in the sandbox.
pub const EMPTY: &str = "/dev/.errand/empty";
/// Where the sandbox has the files that errand writes for it. They are read-only.
pub const OWN: &str = "/dev/.errand/own";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mount {
    /// The same path of the host, mounted read-write.
    Writable,
    ReadOnly,
    /// An empty directory, or a file that cannot be opened.
    Hidden,
    /// This directory or file, which is private to the sandbox.
    Private(PathBuf),
    /// This path of the host, read-only.
    Elsewhere(PathBuf),
    Link(PathBuf),
    Device,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// A change to the mounts of a running sandbox, for what some or all versions of bubblewrap cannot
/// do. Its paths are those inside the sandbox.
#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub enum Step {
    Bind {
        source: PathBuf,
        target: PathBuf,
        access: Access,
    },
    /// Mounts a new filesystem, whose options may refer to the target as `.`. If the kernel
    /// refuses, the existing mount stays, unless `or_unmount` is set.
    Mount {
        kind: &'static CStr,
        target: PathBuf,
        options: String,
        or_unmount: bool,
    },
    Unmount(PathBuf),
}

#[derive(Default)]
pub struct Layout {
    /// A parent sorts before what is under it.
    pub mounts: BTreeMap<PathBuf, Mount>,
    /// The covers inside visible directories, including those whose paths do not exist yet.
    pub covers: BTreeMap<PathBuf, Mount>,
    /// What is done once the sandbox runs, before any command does.
    pub steps: Vec<Step>,
    pub notices: Vec<String>,
    /// The trust stores that are the session's own copies.
    pub java_stores: Vec<String>,
    pub home: PathBuf,
    pub project: PathBuf,
    /// The top of the project, and the copy that is mounted there in its place.
    pub stand_in: Option<(PathBuf, PathBuf)>,
    /// The paths that the user listed as writable inside a directory that is already writable.
    pub lifted: Vec<PathBuf>,
    /// The paths that the user listed as writable or readable. No default cover applies to them.
    pub listed: Vec<PathBuf>,
    /// Other spellings of visible paths.
    links: Vec<(PathBuf, PathBuf)>,
}

impl Layout {
    /// Starts with what is writable and readable. `private` is the session's directory on the host,
    /// and `own_home` the one that stands for the home.
    pub fn new(options: &Options, private: &Path, own_home: &Path) -> Result<Self> {
        let (home, project) = (real(&options.home), real(&options.project));
        let mut layout = Self { home, project, ..Self::default() };
        layout.listed =
            options.writable.iter().chain(&options.readable).map(|it| real(it)).collect();
        layout.check_project(options)?;
        for path in SYSTEM.split_whitespace() {
            layout.show(path.as_ref(), Mount::ReadOnly);
        }
        layout.show(&options.project, Mount::Writable);
        let mut writable = Vec::from_iter(&options.writable);
        writable.sort();
        let readable = options.readable.iter().map(|path| (path, Mount::ReadOnly, &READABLE));
        for (path, mount, key) in
            writable.into_iter().map(|path| (path, Mount::Writable, &WRITABLE)).chain(readable)
        {
            if layout.leaves_a_writable_directory(path) {
                let why = format!(
                    "{} goes through a link that a command could have made: name its target, {}",
                    path.display(),
                    real(path).display()
                );
                return Err(options.settings.invalid(key, why));
            } else if mount == Mount::Writable
                && layout.is_writable(&real(path))
                && real(path) != layout.project
            {
                layout.lifted.push(real(path));
            } else if !path.exists() {
                layout.notices.push(format!(
                    "{} in {} does not exist, so it was left out.",
                    path.display(),
                    key.name
                ));
            }
            if mount == Mount::ReadOnly && layout.is_writable(&real(path)) {
                layout.cover(path, mount);
            } else {
                layout.show(path, mount);
            }
        }
        for (path, name) in [
            (layout.home.clone(), "home"),
            (real("/tmp".as_ref()), "tmp"),
            (real("/var/tmp".as_ref()), "var-tmp"),
        ] {
            let is_wanted =
                |it: &PathBuf| if name == "home" { path.starts_with(it) } else { path == *it };
            if !layout.listed.iter().chain([&layout.project]).any(is_wanted) {
                let source = if name == "home" { own_home.into() } else { private.join(name) };
                layout.mounts.insert(path, Mount::Private(source));
            }
        }
        layout.links.insert(0, (options.home.clone(), layout.home.clone()));
        Ok(layout)
    }

    fn check_project(&self, options: &Options) -> Result<()> {
        let shown = self.project.display();
        let why = if !self.project.is_dir() {
            format!("the project, {shown}, is no directory: make it, or change terminal.cwd")
        } else if self.home.starts_with(&self.project)
            && !options.writable.iter().any(|it| real(it) == self.project)
        {
            format!(
                "the project would be {shown}, which holds all of your files: start errand in a \
                 project, or name one with `--set terminal.cwd=DIRECTORY`. To allow this, list {shown} in {}",
                WRITABLE.name
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Config, why))
    }

    /// The mount that decides what is at a real path.
    pub fn at(&self, path: &Path) -> Option<&Mount> {
        path.ancestors().find_map(|ancestor| self.mounts.get(ancestor))
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.at(path) == Some(&Mount::Writable)
    }

    /// The paths that are hidden, whether they exist or not.
    pub fn hidden(&self) -> impl Iterator<Item = &PathBuf> {
        self.covers.iter().filter(|cover| *cover.1 == Mount::Hidden).map(|cover| cover.0)
    }

    pub fn is_visible(&self, path: &Path) -> bool {
        matches!(self.at(path), Some(Mount::Writable | Mount::ReadOnly))
    }

    /// Whether a command can decide where this path leads.
    pub fn passes_a_writable_directory(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.is_writable(&real(ancestor)))
    }

    fn leaves_a_writable_directory(&self, path: &Path) -> bool {
        let is_changeable = |link: &Path| {
            link.is_symlink() && link.parent().is_some_and(|dir| self.is_writable(&real(dir)))
        };
        path.ancestors().any(is_changeable) && !self.is_writable(&real(path))
    }

    /// Makes a path of the host visible, if it exists.
    pub fn show(&mut self, path: &Path, mount: Mount) {
        if let Ok(target) = fs::canonicalize(path) {
            self.links.push((path.into(), target.clone()));
            if self.at(&target) != Some(&mount) {
                self.mounts.insert(target, mount);
            }
        }
    }

    /// Shows a default path read-only, unless that would contradict a setting or expose too much.
    /// Returns whether it did.
    pub fn offer(&mut self, path: &Path, options: &Options) -> bool {
        let target = real(path);
        let is_fit = target.exists()
            && !self.home.starts_with(&target)
            && !self.passes_a_writable_directory(path)
            && !self.is_writable(&target)
            && !options.hides(&target);
        if is_fit {
            self.show(path, Mount::ReadOnly);
        }
        is_fit
    }

    /// Takes access to a visible path away. It never adds any.
    pub fn cover(&mut self, path: &Path, mount: Mount) {
        let path = real(path);
        if !(self.is_writable(&path) || (mount == Mount::Hidden && self.is_visible(&path))) {
            return;
        }
        // A mount point cannot be renamed, so each directory on the way becomes one.
        for parent in path.ancestors().skip(1) {
            if path.exists() && self.is_writable(parent) && !self.mounts.contains_key(parent) {
                self.mounts.insert(parent.into(), Mount::Writable);
            }
        }
        if path.exists() {
            self.mounts.insert(path.clone(), mount.clone());
        }
        self.covers.insert(path, mount);
    }

    /// Hides a path or makes it read-only by default, unless a setting lists the same path.
    pub fn protect(&mut self, path: &Path, mount: Mount) {
        let target = real(path);
        if self.listed.contains(&target) || target == self.project {
            return;
        }
        if path.is_symlink() && path.parent().is_some_and(|dir| self.is_writable(&real(dir))) {
            self.notices.push(format!("{} is a link, which commands can replace. To protect it, put the real thing there.", path.display()));
        }
        self.cover(path, mount);
    }

    /// Drops what lies under a hidden directory, and adds the other spellings of paths. This comes
    /// last.
    pub fn finish(&mut self, options: &Options) {
        let hidden = Vec::from_iter(
            self.mounts.iter().filter(|it| *it.1 == Mount::Hidden).map(|it| it.0.clone()),
        );
        let is_wanted = |path: &Path, dir: &Path| {
            self.listed
                .iter()
                .chain([&self.project])
                .any(|it| it.starts_with(dir) && it != dir && path.starts_with(it))
        };
        let is_buried = |path: &Path| {
            hidden.iter().any(|dir| path.starts_with(dir) && path != dir && !is_wanted(path, dir))
        };
        self.mounts.retain(|path, _| !is_buried(path));
        self.covers.retain(|path, _| !is_buried(path));

        for (path, target) in std::mem::take(&mut self.links) {
            let path = path
                .strip_prefix(&options.home)
                .ok()
                .filter(|_| path != options.home)
                .map_or(path.clone(), |rest| self.home.join(rest));
            let is_free = matches!(self.at(&path), None | Some(Mount::Private(_)))
                && !self.mounts.keys().any(|other| other.starts_with(&path))
                && !path.iter().any(|part| part == "..");
            if path != target && is_free {
                self.mounts.insert(path, Mount::Link(target));
            }
        }
    }

    /// The path on the host, if the sandbox has this one in a directory that is its own.
    pub fn in_a_private_directory(&self, path: &Path) -> Option<(&Path, PathBuf)> {
        let (place, mount) = path.ancestors().find_map(|it| self.mounts.get_key_value(it))?;
        let Mount::Private(source) = mount else { return None };
        Some((source, source.join(path.strip_prefix(place).ok()?)))
    }

    /// Creates the mount points and links in the sandbox's private directories. This is not left to
    /// bubblewrap, which would follow a link that an earlier session's command left there.
    pub fn make_mount_points(&mut self) -> std::io::Result<()> {
        let mut made = Vec::new();
        for (path, mount) in &self.mounts {
            let Some(((top, dir), name)) =
                path.parent().and_then(|it| self.in_a_private_directory(it)).zip(path.file_name())
            else {
                continue;
            };
            let (place, source) = (
                dir.join(name),
                if let Mount::Private(it) | Mount::Elsewhere(it) = mount { it } else { path },
            );
            if let Mount::Link(target) = mount {
                if place.read_link().ok().as_ref() != Some(target) || real(&dir) != dir {
                    // If the sandbox has filled a directory of that name, that stays.
                    let _ = files::make_mount_point(top, &place, false)
                        .and_then(|()| files::link(&place, target));
                }
                made.push(path.clone());
            } else {
                files::make_mount_point(top, &place, source.is_dir())?;
            }
        }
        made.iter().for_each(|link| _ = self.mounts.remove(link));
        Ok(())
    }

    /// bubblewrap's options for all of this.
    pub fn arguments(&self, start: &Path) -> Vec<OsString> {
        let (mut words, mut sealed) = (Vec::<OsString>::new(), Vec::new());
        let mut add = |option: &str, paths: &[&Path]| {
            words.push(option.into());
            words.extend(paths.iter().map(Into::into));
        };
        let root = Path::new("/");
        let (of_root, others): (Vec<_>, Vec<_>) = self.mounts.iter().partition(|it| it.0 == root);
        sealed.extend(of_root.is_empty().then_some(root));
        for (is_first, mounts) in [(true, of_root), (false, others)] {
            for (path, mount) in mounts {
                match mount {
                    Mount::Writable => {
                        let copy = self.stand_in.as_ref().filter(|it| it.0 == *path);
                        add("--bind", &[copy.map_or(path, |it| &it.1), path])
                    }
                    Mount::ReadOnly => add("--ro-bind", &[path, path]),
                    Mount::Private(source) => add("--bind", &[source, path]),
                    Mount::Elsewhere(source) => add("--ro-bind", &[source, path]),
                    Mount::Link(target) => add("--symlink", &[target, path]),
                    Mount::Device => add("--dev-bind", &[path, path]),
                    Mount::Hidden if !path.is_dir() => {
                        add("--ro-bind", &["/dev/null".as_ref(), path])
                    }
                    Mount::Hidden => {
                        add("--tmpfs", &[path]);
                        sealed.push(path);
                    }
                }
            }
            if is_first {
                add("--proc", &["/proc".as_ref()]);
                add("--dev", &["/dev".as_ref()]);
            }
        }
        // Make `/dev` read-only, since files there would use memory without limit.
        sealed.push("/dev".as_ref());
        add("--dir", &[EMPTY.as_ref()]);
        add("--dir", &[start]);
        sealed.into_iter().for_each(|path| add("--remount-ro", &[path]));
        add("--chdir", &[start]);
        words
    }
}
