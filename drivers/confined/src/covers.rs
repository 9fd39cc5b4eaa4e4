//! Maintains the covers of a running sandbox. When the host replaces a file, as `git config` and
//! editors do, the kernel drops the mount over it. A new file has no cover yet either.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use errand_autorun::Members;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::kernel::Mounts;
use crate::layout::{Access, EMPTY, Layout, Mount, Step};
use crate::patterns::Pattern;
use crate::{git, system};

/// A link to the copy of git's config, as seen from the directory of the real one.
pub const LINK_TO_THE_COPY: &str = "/dev/.errand/config";

pub struct Covers {
    pub first_process: i32,
    pub mounts: Mounts,
    pub layout: Layout,
    /// The layout's covers, and those for paths that have matched a pattern since.
    pub all: Mutex<BTreeMap<PathBuf, Mount>>,
    pub patterns: Vec<Pattern>,
    /// The configs of git's for which the sandbox has a copy.
    pub staged: Vec<PathBuf>,
    /// The directory that has the private home, if that lasts.
    pub store: Option<PathBuf>,
    /// Ends the sandbox.
    pub stop: CancellationToken,
}

impl Covers {
    /// Makes the mounts that bubblewrap has not made.
    pub fn complete(&self) -> io::Result<()> {
        let links = self.staged.iter().map(|config| self.step_for_the_watch(config));
        let steps = Vec::from_iter(self.layout.steps.iter().cloned().chain(links));
        // Before Linux 5.12 there are no layers, and git's config stays read-only.
        if let Err(why) = self.mounts.change(&steps) {
            tracing::warn!("cannot add to bubblewrap's mounts: {why}");
        }
        let all = self.all.lock();
        self.put_back(all.iter().filter(|(path, _)| !self.layout.mounts.contains_key(*path)))
    }

    fn step_for_the_watch(&self, path: &Path) -> Step {
        let source =
            if self.staged.iter().any(|it| it == path) { LINK_TO_THE_COPY.as_ref() } else { path };
        Step::Bind { source: source.into(), target: path.into(), access: Access::Read }
    }

    fn put_back<'a>(
        &self,
        covers: impl Iterator<Item = (&'a PathBuf, &'a Mount)>,
    ) -> io::Result<()> {
        let step = |(path, mount): (&PathBuf, &Mount)| {
            let source = match (mount, self.mounts.uncovered(path)?) {
                (Mount::Hidden, is_dir) => if is_dir { EMPTY } else { "/dev/null" }.into(),
                (Mount::Elsewhere(copy), _) => copy.clone(),
                _ => path.clone(),
            };
            let access = if *mount == Mount::Writable { Access::Write } else { Access::Read };
            Some(Step::Bind { source, target: path.clone(), access })
        };
        match &Vec::from_iter(covers.filter_map(step))[..] {
            [] => Ok(()),
            steps => self.mounts.change(steps),
        }
    }

    /// Returns a notice if a new work tree, given by git's record of it, is in one of the sandbox's
    /// private directories and so is not at the same path on the host.
    fn explain_work_tree(&self, record: &Path) -> Option<String> {
        let tree = git::path_in(&record.join("gitdir")).filter(|it| !it.exists())?;
        let tree = tree.parent()?;
        let (_, place) = self.layout.in_a_private_directory(tree)?;
        let fate = match self.store.as_ref().is_some_and(|store| place.starts_with(store)) {
            true => format!("It lasts, and on the user's machine it is {}.", place.display()),
            false => "It goes when the session ends, so commit what you do there.".into(),
        };
        let text = format!(
            "The work tree {} is in the sandbox's own directories. {fate} Its commits are in the project's \
             repository. The user can share a directory with terminal.confined_writable.",
            tree.display()
        );
        Some(text.replace(char::is_control, "?"))
    }
}

impl errand_autorun::Sandbox for Covers {
    fn members(&self) -> Members {
        Members::Below(self.first_process)
    }

    fn cover(&self, path: &Path) -> bool {
        // If the path must also be hidden, do that first. Hiding makes it read-only too.
        self.appeared(Some(&[path.into()]));
        let is_covered = || self.mounts.uncovered(path).is_none();
        is_covered() || self.mounts.change(&[self.step_for_the_watch(path)]).is_ok() && is_covered()
    }

    fn appeared(&self, paths: Option<&[PathBuf]>) -> Vec<String> {
        let (mut all, new) = (self.all.lock(), paths.unwrap_or_default());
        let mut secret = match paths {
            Some(paths) => Vec::from_iter(
                paths
                    .iter()
                    .filter(|path| self.patterns.iter().any(|it| it.matches(path)))
                    .cloned(),
            ),
            None => self.patterns.iter().flat_map(Pattern::find).collect(),
        };
        // Hide only the host's sockets. The sandbox's own are listed in its own network namespace.
        let sockets = Vec::from_iter(new.iter().filter(|path| system::is_a_socket(path)));
        if !sockets.is_empty() {
            let of_the_host = system::sockets_of_the_host();
            let is_the_hosts =
                |path: &&PathBuf| of_the_host.iter().any(|it| it.file_name() == path.file_name());
            secret.extend(sockets.into_iter().filter(is_the_hosts).cloned());
        }
        all.extend(
            secret
                .into_iter()
                .filter(|it| self.layout.is_visible(it))
                .map(|it| (it, Mount::Hidden)),
        );
        let outcome = match paths {
            Some(paths) => self.put_back(paths.iter().filter_map(|path| all.get_key_value(path))),
            None => self.put_back(all.iter()),
        };
        let records =
            new.iter().filter(|it| it.ends_with("commondir")).filter_map(|it| it.parent());
        let mut notices =
            Vec::from_iter(records.filter_map(|record| self.explain_work_tree(record)));
        if let Err(why) = outcome {
            self.stop.cancel();
            notices.push(format!("A protected file was replaced, and errand cannot protect it again ({why}), so it ended the sandbox."));
        }
        notices
    }
}
