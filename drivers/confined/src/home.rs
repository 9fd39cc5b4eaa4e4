//! What errand puts in the sandbox's own directories: settings, a prompt, and the layers that let
//! the sandbox add to the user's toolchains and caches.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use errand_autorun::files::{self, digest};

use crate::layout::{Layout, Mount, Step, real};
use crate::store::Store;

/// Where the sandbox has the layers until they are mounted: the lasting ones, and the session's.
const LAYERS: [&str; 2] = ["/dev/.errand/layers", "/dev/.errand/session-layers"];

/// The login files of a new home. `sh` reads `.shrc` because `ENV` names it.
const LOGIN_FILES: [(&str, &str); 5] = [
    (".bashrc", PROMPT),
    (".shrc", PROMPT),
    (".zshrc", "PROMPT=\"(errand) $PROMPT\"\n"),
    (".profile", PROFILE),
    (
        ".config/fish/conf.d/errand.fish",
        "functions -c fish_prompt plain_prompt\nfunction fish_prompt; echo -n '(errand) '; plain_prompt; end\n",
    ),
];
/// Restores the toolchains to `PATH`. Agents run commands in login shells, where `/etc/profile` may
/// reset `PATH`. Outside the sandbox, the user's own login files would restore them.
const PROFILE: &str = "case :$PATH: in *\"${ERRAND_PATH-}\"*) ;; *) PATH=$ERRAND_PATH:$PATH ;; esac\n\
    [ -z \"${BASH_VERSION-}\" ] || . \"$HOME/.bashrc\"\n";
const PROMPT: &str = "case $- in *i*) PS1=\"(errand) ${PS1#\"(errand) \"}\" ;; esac\n";

/// What to do with one of the user's directories if the kernel cannot mount an overlay on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WithNoLayer {
    ReadOnly,
    /// Its tool cannot use a read-only directory, so the sandbox starts with an empty one.
    Absent,
}

pub struct Home<'a> {
    pub store: &'a Store,
    /// The session's directory.
    pub private: &'a Path,
}

impl Home<'_> {
    /// Writes a file in one of the sandbox's private directories. If commands change the file,
    /// their version is kept until errand has different content for it.
    pub fn give(&self, layout: &Layout, path: &Path, content: &[u8]) -> io::Result<()> {
        let Some((top, file)) = layout.in_a_private_directory(path) else { return Ok(()) };
        let mark = self.store.dir.join("given").join(digest(path.as_os_str().as_encoded_bytes()));
        if fs::read_to_string(&mark).is_ok_and(|it| it == digest(content)) {
            return Ok(());
        }
        // If a command has put a directory there, the write fails and the directory stays.
        if files::make_mount_point(top, &file, false)
            .and_then(|()| files::replace(&file, content))
            .is_ok()
            && top.starts_with(&self.store.dir)
            && self.store.dir != self.private
        {
            fs::create_dir_all(mark.with_file_name(""))?;
            fs::write(mark, digest(content))?;
        }
        Ok(())
    }

    pub fn give_login_files(&self, layout: &Layout) -> io::Result<()> {
        let has_fish =
            || ["/usr/bin/fish", "/usr/local/bin/fish"].iter().any(|it| Path::new(it).exists());
        let mut wanted = LOGIN_FILES.iter().filter(|it| !it.0.ends_with(".fish") || has_fish());
        wanted.try_for_each(|(name, text)| {
            self.give(layout, &layout.home.join(name), text.as_bytes())
        })
    }

    /// Mounts a persistent private directory at `path`, unless the path is already in one or a
    /// setting decides what is there.
    pub fn mount_private_dir(&self, layout: &mut Layout, path: &Path) -> io::Result<()> {
        let place = real(path);
        let is_free = match layout.at(&place) {
            None => place.parent().is_some_and(|it| it.parent().is_some()) || place.exists(),
            Some(Mount::Private(source)) => {
                !source.starts_with(&self.store.dir) || !place.starts_with(&layout.home)
            }
            Some(Mount::ReadOnly) => {
                place.is_dir() && !layout.listed.iter().any(|it| place.starts_with(it))
            }
            Some(_) => false,
        };
        let holds_a_mount = layout.mounts.keys().any(|it| it.starts_with(&place));
        if is_free && !holds_a_mount && !layout.passes_a_writable_directory(path) {
            let own =
                self.store.dir.join("elsewhere").join(digest(place.as_os_str().as_encoded_bytes()));
            fs::create_dir_all(&own)?;
            layout.mounts.insert(place, Mount::Private(own));
        }
        Ok(())
    }

    /// Plans a writable overlay on each of these read-only directories. A directory that contains
    /// another kind of mount gets none, since the overlay would expose what that mount hides.
    pub fn add_layers(
        &self,
        layout: &mut Layout,
        dirs: &[(PathBuf, WithNoLayer)],
    ) -> io::Result<()> {
        let places = LayerPlaces {
            sources: [self.store.dir.join("layers"), self.private.join("session-layers")],
            inside: LAYERS,
            has_the_lasting: self.store.has_the_layers,
        };
        let count = layout.steps.len();
        for (dir, with_no_layer) in dirs {
            let mut inner = layout.mounts.iter().filter(|it| it.0.starts_with(dir));
            if !layout.mounts.contains_key(dir)
                || inner.any(|it| *it.1 != Mount::ReadOnly)
                || !dir.is_dir()
                || layout.listed.contains(dir)
            {
                continue;
            }
            // The kernel refuses a layer over a directory with mounts in it, and these add nothing.
            layout.mounts.retain(|path, _| !path.starts_with(dir) || path == dir);
            layout.steps.push(places.layer(
                dir,
                ".".as_ref(),
                *with_no_layer == WithNoLayer::Absent,
            )?);
        }
        if layout.steps.len() > count {
            places.show_meanwhile(layout);
        }
        Ok(())
    }
}

/// The two directories that hold overlay layers: the persistent one, and the session's.
pub struct LayerPlaces {
    pub sources: [PathBuf; 2],
    /// Where the sandbox has them until the layers are mounted.
    pub inside: [&'static str; 2],
    /// Whether this session may write the lasting ones.
    pub has_the_lasting: bool,
}

impl LayerPlaces {
    /// The step that mounts a layer at `dir`, over the sandbox's directory `lower`.
    pub fn layer(&self, dir: &Path, lower: &Path, or_unmount: bool) -> io::Result<Step> {
        let (own, name) =
            (usize::from(!self.has_the_lasting), digest(dir.as_os_str().as_encoded_bytes()));
        let [upper, work] = ["upper", "work"].map(|part| self.sources[own].join(&name).join(part));
        // A volatile overlay leaves a marker there, which would make the kernel refuse the next
        // mount.
        for closed in ["work", "work/incompat", "work/incompat/volatile"] {
            let _ = fs::set_permissions(work.join(closed), Permissions::from_mode(0o700));
        }
        let _ = fs::remove_dir_all(work.join("work"));
        [upper, work].iter().try_for_each(fs::create_dir_all)?;
        // A second session in the project sees what the first adds. Its own additions are discarded
        // when it ends.
        let has_earlier = own == 1 && self.sources[0].join(&name).join("upper").is_dir();
        let earlier =
            if has_earlier { format!("{}/{name}/upper:", self.inside[0]) } else { String::new() };
        // Without `volatile`, the sandbox's end would wait until the whole disk is synced.
        let options = format!(
            "lowerdir={earlier}{1},upperdir={0}/{name}/upper,workdir={0}/{name}/work,userxattr,index=off,volatile",
            self.inside[own],
            lower.display()
        );
        Ok(Step::Mount { kind: c"overlay", target: dir.into(), options, or_unmount })
    }

    /// Mounts the layers' directories for the planned steps, and unmounts them after those steps.
    pub fn show_meanwhile(self, layout: &mut Layout) {
        let used =
            self.sources.into_iter().zip(self.inside).take(2 - usize::from(self.has_the_lasting));
        for (source, place) in used.filter(|it| it.0.is_dir()) {
            layout.mounts.insert(place.into(), Mount::Private(source));
            layout.steps.push(Step::Unmount(place.into()));
        }
    }
}
