//! Brings a copy's commits to the project, as branches.
//!
//! git never runs in the copy's own repository. errand puts the copy's objects in a new, empty
//! repository, and the project fetches from that. The fetch checks each object, as it would for an
//! untrusted remote.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use errand_core::{Error, Result};

use super::super::store::make_dir;
use super::super::tree::Node;
use super::git_work::{BranchTip, Repository};
use super::host_git::git;
use super::project::Turn;
use crate::targets::paths::split_last;

/// One of the owner's repositories, into which commits are fetched.
pub(super) struct Destination<'a> {
    pub turn: &'a Turn<'a>,
    /// Its git directory.
    pub dir: Vec<u8>,
}

impl Destination<'_> {
    fn git(&self, words: &[&str]) -> Result<Vec<u8>> {
        git(
            self.turn.project,
            [b"--git-dir", &self.dir[..]].into_iter().chain(words.iter().map(|it| it.as_bytes())),
        )
    }

    fn text(&self, words: &[&str]) -> Option<String> {
        self.git(words).ok().map(|it| String::from_utf8_lossy(&it).into())
    }

    fn path_of(&self, name: &str) -> Result<PathBuf> {
        let path = self.git(&["rev-parse", "--git-path", name])?;
        Ok(Path::new(&self.turn.project.top).join(OsStr::from_bytes(&path)))
    }

    /// Creates a repository for a project that had none. It takes only the object format from
    /// `like`.
    pub(super) fn create(&self, like: &Repository) -> Result<()> {
        let format = format!("--object-format={}", format_of(like));
        git(
            self.turn.project,
            [&b"init"[..], b"--quiet", format.as_bytes(), split_last(&self.dir).0],
        )
        .map(drop)
    }

    /// Fetches the copy's branches, and returns those that it created or moved. A branch is skipped
    /// if the project already has its commits.
    pub(super) fn fetch(&self, from: &Repository, workspace: &str) -> Result<Vec<String>> {
        let copies = &self.turn.project.copies;
        let quarantine = make_dir(copies).and_then(|()| {
            tempfile::Builder::new().prefix(".fetch").tempdir_in(copies).map_err(failed)
        })?;
        self.lay_out(from, quarantine.path())?;
        let has = |branch: &str| {
            self.git(&["show-ref", "--verify", "--quiet", &format!("refs/heads/{branch}")]).is_ok()
        };
        let plain =
            |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
        // git cannot have both a branch `errand` and branches under `errand/`.
        let stem = format!("errand{}{}", if has("errand") { "-" } else { "/" }, plain(workspace));
        let (source, mut made) = (quarantine.path().to_string_lossy(), Vec::new());
        let fetch = |spec: &str| {
            self.git(&[
                "fetch",
                "--quiet",
                "--no-tags",
                "--no-recurse-submodules",
                "--no-write-fetch-head",
                "--",
                &source,
                spec,
            ])
        };
        // Fetch all objects first, so that no branch is created if git rejects any of them.
        (0..from.tips.len())
            .try_for_each(|index| fetch(&format!("refs/tips/{index}")).map(drop))?;
        for (index, BranchTip { name, id, is_checked_out }) in from.tips.iter().enumerate() {
            let id = id.to_string();
            if self
                .git(&[
                    "rev-list",
                    "-1",
                    &format!("{id}^{{commit}}"),
                    "--not",
                    "--branches",
                    "--remotes",
                ])?
                .is_empty()
            {
                continue;
            }
            let wanted =
                if *is_checked_out { stem.clone() } else { format!("{stem}-{}", plain(name)) };
            // Without `+`, git only fast-forwards a branch, and only if no work tree has it checked
            // out.
            for branch in
                [wanted.clone()].into_iter().chain((2..).map(|number| format!("{wanted}-{number}")))
            {
                match fetch(&format!("refs/tips/{index}:refs/heads/{branch}")) {
                    Err(_) if has(&branch) => continue,
                    fetched => made.push(fetched.map(|_| branch)?),
                }
                break;
            }
        }
        self.add_large_files(from)?;
        Ok(made)
    }

    /// The paths, from the top of the work tree, that a branch changes.
    pub(super) fn paths_on(&self, branch: &str) -> Vec<Vec<u8>> {
        let tip = format!("refs/heads/{branch}");
        let paths = match self.text(&["merge-base", "HEAD", &tip]) {
            Some(base) => self.git(&["diff-tree", "-r", "-z", "--name-only", &base, &tip]),
            None => self.git(&["ls-tree", "-r", "-z", "--full-tree", "--name-only", &tip]),
        };
        paths
            .unwrap_or_default()
            .split(|byte| *byte == 0)
            .filter(|it| !it.is_empty())
            .map(Vec::from)
            .collect()
    }

    /// Builds a repository in `dir` from the copy's loose objects and packs. It borrows the
    /// project's objects as alternates.
    fn lay_out(&self, from: &Repository, dir: &Path) -> Result<()> {
        let (store, format) = (self.turn.store, format_of(from));
        let config = match format {
            "sha1" => "[core]\nbare = true\n".into(),
            _ => format!(
                "[core]\nbare = true\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {format}\n"
            ),
        };
        let tips = from
            .tips
            .iter()
            .enumerate()
            .map(|(index, it)| (format!("refs/tips/{index}"), format!("{}\n", it.id)));
        let own = [
            ("HEAD", "ref: refs/heads/none\n".into()),
            ("config", config),
            ("objects/info/alternates", "../borrowed\n".into()),
        ];
        for (name, text) in own.map(|it| (it.0.to_owned(), it.1)).into_iter().chain(tips) {
            make_dir(&dir.join(&name).with_file_name(""))?;
            fs::write(dir.join(name), text).map_err(failed)?;
        }
        std::os::unix::fs::symlink(self.path_of("objects")?, dir.join("borrowed"))
            .map_err(failed)?;
        if let Ok(shallow) = fs::read(self.path_of("shallow")?) {
            fs::write(dir.join("shallow"), shallow).map_err(failed)?;
        }
        for (name, node) in store.leaves(&store.at(&from.node, b"objects")?)? {
            let (Node::File { hash, .. }, (folder, file)) = (node, split_last(&name)) else {
                continue;
            };
            let is_loose =
                folder.len() == 2 && [folder, file].concat().iter().all(u8::is_ascii_hexdigit);
            if is_loose
                || folder == b"pack" && (file.ends_with(b".pack") || file.ends_with(b".idx"))
            {
                let (stored, path) =
                    (store.path_of(&hash), dir.join("objects").join(OsStr::from_bytes(&name)));
                make_dir(&path.with_file_name(""))?;
                fs::hard_link(&stored, &path)
                    .or_else(|_| fs::copy(&stored, &path).map(drop))
                    .map_err(failed)?;
            }
        }
        Ok(())
    }

    /// Copies the git-lfs objects. Both git-lfs and the store name an object by its SHA-256, so
    /// each is saved under its real hash, whatever the copy called it.
    fn add_large_files(&self, from: &Repository) -> Result<()> {
        let store = self.turn.store;
        let large = store.leaves(&store.at(&from.node, b"lfs/objects")?)?;
        if large.is_empty() {
            return Ok(());
        }
        let objects = self.path_of("objects")?.with_file_name("lfs/objects");
        for node in large.into_values() {
            let Node::File { hash, .. } = node else { continue };
            let name = hex::encode(hash);
            let dir = objects.join(&name[..2]).join(&name[2..4]);
            if !dir.join(&name).exists() {
                store.check(&hash)?;
                let draft = fs::create_dir_all(&dir)
                    .and_then(|()| tempfile::NamedTempFile::new_in(&dir))
                    .map_err(failed)?;
                fs::copy(store.path_of(&hash), draft.path()).map_err(failed)?;
                draft.persist(dir.join(name)).map_err(|why| failed(why.error))?;
            }
        }
        Ok(())
    }
}

fn format_of(repository: &Repository) -> &'static str {
    if repository.tips.iter().any(|it| it.id.as_bytes().len() > 20) { "sha256" } else { "sha1" }
}

fn failed(why: io::Error) -> Error {
    Error::io("the copy's objects", &why)
}
