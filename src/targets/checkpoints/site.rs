//! Identifies the files that a session's checkpoints cover, which decides the history that they
//! join.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use errand_core::disk::Disk;
use errand_core::{Error, ErrorKind, Mount, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::git::outer::{self, Outer};
use super::options::Options;
use super::tree::Top;
use crate::targets::jobs::RECORDS;
use crate::targets::paths::{inside, moved, overlap, tidied};

/// What is known of a site before the target has resolved its paths.
pub(super) struct Location {
    pub driver: String,
    /// The engine, cluster or account. Empty for the host.
    pub endpoint: String,
    pub sandbox: String,
    pub mounts: Option<Vec<Mount>>,
    pub has_host_paths: bool,
    /// The session's id, if its sandbox is a throwaway one.
    pub throwaway: Option<String>,
    /// If this session is a fork, its parent's family.
    pub parent: Option<String>,
    pub paths: Vec<String>,
    /// The home on the target, which holds the records of lasting jobs.
    pub home: String,
}

impl Location {
    /// The location of a host directory, as a session on `driver` that ran on the host would see
    /// it.
    pub(super) fn on_the_host(driver: &str, path: &str, home: String) -> Self {
        Self {
            driver: driver.into(),
            endpoint: String::new(),
            sandbox: String::new(),
            mounts: None,
            has_host_paths: true,
            throwaway: None,
            parent: None,
            paths: vec![path.into()],
            home,
        }
    }
}

/// The directories that a session's checkpoints cover, resolved on the target.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Site {
    pub driver: String,
    /// Identifies the filesystem. On sites with the same value, the same path means the same file.
    pub machine: String,
    /// The checkpointed directories, with no link in them.
    pub roots: Vec<Vec<u8>>,
    /// The repositories that contain a root and whose git directories are outside the roots.
    pub outer: Vec<Outer>,
    /// The nearest directory that contains all roots. Paths are shown relative to it.
    pub base: Vec<u8>,
    /// The name prefix shared by a project's histories, including those of its throwaway sandboxes
    /// and forks.
    pub family: String,
    /// The name of its history.
    pub name: String,
    /// Why other sandboxes see the same files, if they do.
    pub shared_by: Option<String>,
    /// Paths that are left out, since they are errand's.
    pub own: Vec<Vec<u8>>,
    /// The roots as they were named, which may be through links.
    named: Vec<String>,
}

impl Site {
    pub(super) fn new(about: Location, options: &Options, disk: &dyn Disk) -> Result<Self> {
        let mut roots = Vec::new();
        for path in &about.paths {
            let root = disk.real_path(path)?;
            if root == b"/" {
                let why = "checkpoints cannot hold all of /: name directories in checkpoints.paths";
                return Err(Error::new(ErrorKind::Invalid, why));
            } else if !roots.contains(&root) {
                roots.push(root);
            }
        }
        let mut mounts = about.mounts.clone().unwrap_or_default();
        mounts.retain(|mount| {
            let target = mount.target.trim_end_matches('/').as_bytes();
            roots.iter().any(|root| overlap(root, target))
        });
        let shared_by = match (&about.mounts, mounts.first()) {
            (None, _) => {
                Some(format!("all sessions on the {} backend share its files", about.driver))
            }
            (_, Some(mount)) => Some(format!("{} is a mount of {}", mount.target, mount.source)),
            _ => None,
        };
        let sandbox = about.mounts.as_ref().map(|_| &about.sandbox);
        let sources = Vec::from_iter(mounts.iter().map(|it| [&it.source, &it.target]));
        // The digest of this key names directories in the store, so its format must not change.
        let key = serde_json::json!([about.driver, about.endpoint, sandbox, sources, roots]);
        let digest = || hex::encode(&Sha256::digest(key.to_string())[..8]);
        let family = about.parent.unwrap_or_else(digest);
        let member = about.throwaway.filter(|_| shared_by.is_none());

        let machine = match about.has_host_paths {
            true => String::new(),
            false => serde_json::json!([about.driver, about.endpoint, sandbox, member]).to_string(),
        };

        let home = disk.real_path(&about.home).unwrap_or(about.home.into());
        let mut own = vec![[&home, &b"/"[..], RECORDS.as_bytes()].concat()];
        for path in options.own.iter().map(|path| real(path)) {
            own.extend(mounts.iter().filter_map(|mount| {
                moved(
                    &path,
                    &real(mount.source.as_ref()),
                    mount.target.trim_end_matches('/').as_bytes(),
                )
            }));
            own.extend(about.has_host_paths.then_some(path));
        }
        let mut base = roots.first().cloned().unwrap_or_default();
        while !roots.iter().all(|root| inside(root, &base).is_some()) {
            base.truncate(memchr::memrchr(b'/', &base).unwrap_or(0));
        }
        let name = format!("{family}-{}", member.as_deref().unwrap_or("shared"));
        Ok(Self {
            driver: about.driver,
            machine,
            outer: outer::find(disk, &roots)?,
            roots,
            base,
            family,
            name,
            shared_by,
            own,
            named: about.paths,
        })
    }

    /// A site of one directory, with a history called `name` that no other site shares.
    pub(super) fn standalone(name: &str, driver: &str, root: &[u8], named: &str) -> Self {
        Self {
            driver: driver.into(),
            machine: name.into(),
            roots: vec![root.into()],
            outer: Vec::new(),
            base: root.into(),
            family: name.into(),
            name: name.into(),
            shared_by: Some("all sessions of a workspace share its files".into()),
            own: Vec::new(),
            named: vec![named.into()],
        }
    }

    /// The roots, and then the git directories outside them.
    pub(super) fn tops(&self) -> Vec<Top> {
        let roots = (0..).zip(&self.roots);
        let mut tops =
            Vec::from_iter(roots.map(|(index, it)| Top { name: vec![index], path: it.clone() }));
        for Outer { common, .. } in &self.outer {
            if tops.iter().all(|top| inside(common, &top.path).is_none()) {
                tops.push(Top { name: common.clone(), path: common.clone() });
            }
        }
        tops
    }

    pub(super) fn top_paths(&self) -> Vec<Vec<u8>> {
        self.tops().into_iter().map(|top| top.path).collect()
    }

    pub(super) fn has_in_a_root(&self, path: &[u8]) -> bool {
        self.roots.iter().any(|root| inside(path, root).is_some())
    }

    /// Resolves the paths that a caller gave, which may be relative to the base.
    pub(super) fn locate(&self, paths: &[String]) -> Result<Vec<Vec<u8>>> {
        let locate = |given: &String| {
            let path = tidied(&self.base, given.as_bytes());
            let mut spellings = self.named.iter().zip(&self.roots);
            let real = match self.has_in_a_root(&path) {
                false => spellings.find_map(|(name, root)| moved(&path, name.as_bytes(), root)),
                true => None,
            };
            let path = real.unwrap_or(path);
            if self.roots.iter().any(|root| overlap(root, &path)) {
                return Ok(path);
            }
            let why = format!(
                "{given:.300} is not in what checkpoints cover: {}",
                self.paths().join(", ")
            );
            Err(Error::new(ErrorKind::Invalid, why))
        };
        paths.iter().map(locate).collect()
    }

    pub(super) fn holds(&self, path: &str) -> bool {
        let mut roots =
            self.roots.iter().map(Vec::as_slice).chain(self.named.iter().map(String::as_bytes));
        roots.any(|root| inside(path.as_bytes(), root).is_some())
    }

    pub(super) fn relative<'a>(&self, path: &'a [u8]) -> &'a [u8] {
        inside(path, &self.base).unwrap_or(path)
    }

    /// Formats a path for a person or a model.
    pub(super) fn show(&self, path: &[u8]) -> String {
        match self.relative(path) {
            _ if self.base.is_empty() => String::from_utf8_lossy(path).into(),
            b"" => ".".into(),
            rest => String::from_utf8_lossy(rest).into(),
        }
    }

    pub(super) fn paths(&self) -> Vec<String> {
        self.roots.iter().map(|root| String::from_utf8_lossy(root).into()).collect()
    }
}

fn real(path: &Path) -> Vec<u8> {
    path.canonicalize().as_deref().unwrap_or(path).as_os_str().as_bytes().into()
}
