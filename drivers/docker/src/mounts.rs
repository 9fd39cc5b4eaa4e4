//! The writable mounts of a hardened container.

use bollard::models::{HostConfig, Mount, MountType};
use sha2::{Digest, Sha256};

use crate::options::{Options, WORKSPACE};
use crate::volumes;

const SCRATCH: [(&str, &str); 3] = [
    ("/tmp", "exec,mode=1777,size=512m"),
    ("/var/tmp", "noexec,mode=1777,size=256m"),
    ("/run", "noexec,size=64m"),
];
const HOMES: &str = "/home";

/// What the mounts depend on, besides the options.
pub struct Layout<'a> {
    /// The sandbox's name, if it is persistent.
    pub sandbox: Option<&'a str>,
    /// `$HOME` if the image or the settings set it, and else `/root`. The volume `home` is there.
    pub named_home: &'a str,
    /// The user's home, which may come from the image's passwd.
    pub home: &'a str,
    /// The directories in which the image has files.
    pub filled: &'a [String],
}

#[derive(Clone, Default)]
pub struct Mounts {
    mounts: Vec<Mount>,
    tmpfs: Vec<(String, &'static str)>,
    /// The named volumes of errand's.
    pub volumes: Vec<String>,
    /// The mount points and files of errand's that the container's user should own.
    pub own_dirs: Vec<String>,
}

impl Mounts {
    /// Only the mounts that the owner asked for.
    pub fn of_the_owner(options: &Options) -> Self {
        let mut all = Self::default();
        if let Some(dir) = &options.workspace {
            all.mount(MountType::BIND, Some(dir), WORKSPACE);
        }
        all
    }

    /// The owner's mounts, and errand's writable mounts wherever the owner has mounted nothing.
    pub fn hardened(options: &Options, layout: &Layout) -> Self {
        let Layout { sandbox, named_home, home, filled } = *layout;
        let mut all = Self::of_the_owner(options);
        for (target, flags) in SCRATCH {
            if !all.is_taken(options, |taken| taken == target) {
                all.tmpfs.push((target.into(), flags));
            }
        }
        let other_home = format!("home-{}", hex::encode(&Sha256::digest(home)[..4]));
        let places = match sandbox {
            Some(_) => [(WORKSPACE, "workspace"), (named_home, "home"), (home, &other_home)],
            None => [(WORKSPACE, "workspace"), (HOMES, ""), (home, "")],
        };
        for (target, role) in places {
            let has_files = filled.iter().any(|dir| dir == target);
            // A mount inside another would hide the files that the outer one has there.
            let may_nest = target == WORKSPACE
                || target == HOMES
                || !has_files && (sandbox.is_none() || target == named_home);
            let covers = |taken: &str| {
                let rest = target.strip_prefix(taken);
                rest.is_some_and(|rest| rest.is_empty() || !may_nest && rest.starts_with('/'))
            };
            if all.is_taken(options, covers) {
                continue;
            }
            if target == WORKSPACE || target == home {
                all.own_dirs.push(target.into());
            }
            match sandbox {
                Some(sandbox) => {
                    let name = volumes::name(sandbox, role);
                    all.mount(MountType::VOLUME, Some(&name), target);
                    all.volumes.push(name);
                }
                // Docker copies an image's files into a new volume, but not into a tmpfs.
                None if has_files => all.mount(MountType::VOLUME, None, target),
                None if target == WORKSPACE => all.tmpfs.push((target.into(), "exec,size=10g")),
                None => all.tmpfs.push((target.into(), "exec,size=1g")),
            }
        }
        all
    }

    /// The directories whose files in the image decide the mounts of a container that is not
    /// persistent.
    pub fn deciding_dirs(home: &str) -> [&str; 3] {
        [WORKSPACE, HOMES, home]
    }

    /// Mounts an anonymous volume at `target`. It starts as a copy of the image's files there, and
    /// lasts as long as the container.
    pub fn make_writable(&mut self, options: &Options, target: &str) {
        if !self.is_taken(options, |taken| taken == target) {
            self.mount(MountType::VOLUME, None, target);
        }
    }

    pub fn apply(&self, options: &Options, host: &mut HostConfig) {
        let tmpfs = self.tmpfs.iter();
        host.tmpfs = Some(
            tmpfs.map(|(at, flags)| (at.clone(), format!("rw,nosuid,nodev,{flags}"))).collect(),
        );
        host.binds = Some(options.run.mounts.values().flatten().cloned().collect());
        host.mounts = Some(self.mounts.clone());
    }

    fn mount(&mut self, typ: MountType, source: Option<&str>, target: &str) {
        let (source, target) = (source.map(String::from), Some(target.into()));
        self.mounts.push(Mount { typ: Some(typ), source, target, ..Default::default() });
    }

    fn is_taken(&self, options: &Options, covers: impl Fn(&str) -> bool) -> bool {
        let own = self.mounts.iter().flat_map(|mount| &mount.target);
        let mut all = options.run.mounts.keys().chain(own).chain(self.tmpfs.iter().map(|it| &it.0));
        all.any(|taken| covers(taken))
    }
}
