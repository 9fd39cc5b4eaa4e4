//! A workspace's current state, and what an apply would do with it. This code blocks.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use errand_autorun::files::digest;
use errand_core::Result;

use super::super::copy_record::{Kind, WorkspaceRecord};
use super::super::history::History;
use super::super::patch::{self, View, quoted};
use super::super::record;
use super::super::refresh::Depth;
use super::super::site::Site;
use super::super::store::{Hash, at};
use super::super::summary::Changes;
use super::super::tree::Node;
use super::change_filter::{ApplyRequest, FilteredChanges, Guard, filter_changes};
use super::git_work::{Finder, Repository};
use super::machine::{Machine, layers_in};
use super::project::Turn;
use super::summary::{Withheld, Workspace};
use crate::targets::paths::{inside, join};

/// Whether errand can reach a copy's files.
pub(super) enum CopyAccess {
    On(Machine),
    /// The last checkpoint is the newest version. The sandbox is gone, or it lasts only as long as
    /// a session, which takes its checkpoints.
    LastCheckpoint,
    /// There may be newer files than the last checkpoint has, for this reason.
    MaybeStale(String),
}

pub(super) struct WorkspaceState<'a> {
    pub turn: &'a Turn<'a>,
    pub about: WorkspaceRecord,
    pub reach: CopyAccess,
    pub is_in_use: bool,
    /// The copy's files.
    pub theirs: Hash,
    /// Used only to resolve and display paths.
    pub site: Site,
    pub guard: Guard,
}

pub(super) struct Review {
    pub sifted: FilteredChanges,
    pub repositories: Vec<Repository>,
}

impl<'a> WorkspaceState<'a> {
    /// Takes a checkpoint of the copy, if its files can be reached.
    pub(super) fn new(
        turn: &'a Turn<'a>,
        about: WorkspaceRecord,
        reach: CopyAccess,
    ) -> Result<Self> {
        let is_in_use = about.is_in_use()?;
        let theirs = match &reach {
            CopyAccess::On(machine) if machine.has(&about)? => {
                let (site, disk) =
                    (about.site(&about.project), machine.disk(&about, &turn.context.cancel)?);
                turn.at((&site, &*disk), &mut turn.memory(), |work| {
                    work.catch_up(Depth::Once, None)
                })?
                .tree
            }
            _ => History::read(about.history.clone())?
                .records
                .last()
                .map_or(about.base, |it| it.tree),
        };
        let (site, guard) = (turn.project.names(), Guard::new(turn.project)?);
        Ok(Self { turn, about, reach, is_in_use, theirs, site, guard })
    }

    /// Works out what an apply would bring. `base` is the copy without its work, and `ours` is the
    /// project.
    pub(super) fn review(&self, [base, ours]: [Hash; 2], request: &ApplyRequest) -> Result<Review> {
        let (store, top) = (self.turn.store, self.about.project.as_bytes());
        let [base, theirs, source, ours] =
            [base, self.theirs, self.about.source, ours].map(|it| store.first_root(it));
        let mut sifted =
            filter_changes(store, (top, &self.guard), [base?, theirs?, source?, ours?], request)?;
        let mut finder = Finder { store, root: &self.about.place.root, found: Vec::new() };
        if request.only.is_empty() {
            for (path, nodes) in &sifted.repositories {
                finder.add(path, nodes.each_ref())?;
            }
        }
        sifted.left.extend(self.written_layers().filter(|it| request.wants(&it.0)));
        let mut repositories = finder.found;
        for it in &mut repositories {
            if it.is_new && it.path != join(top, b".git") {
                (it.tips, it.left) = (
                    Vec::new(),
                    vec!["the history of a new repository, whose files do come".into()],
                );
            }
            sifted.left.extend(it.left.iter().map(|why| (it.path.clone(), why.clone())));
        }
        Ok(Review { sifted, repositories })
    }

    /// The lent directories, other than caches, that the sandbox has written to.
    fn written_layers(&self) -> impl Iterator<Item = (Vec<u8>, String)> {
        let layers = layers_in(&self.about.place.dir);
        self.about.lent.iter().filter(|it| !it.1).filter_map(move |(path, _)| {
            let upper = Path::new(&layers).join(digest(path)).join("upper");
            let _first = upper.read_dir().ok()?.next()?;
            Some((
                path.clone(),
                format!(
                    "no checkpoint holds it, and what was written there is in {}",
                    upper.display()
                ),
            ))
        })
    }

    pub(super) fn withheld<'p, W: ToString>(
        &self,
        all: impl IntoIterator<Item = (&'p Vec<u8>, W)>,
    ) -> Vec<Withheld> {
        all.into_iter()
            .map(|(path, why)| Withheld { path: self.site.show(path), why: why.to_string() })
            .collect()
    }

    /// What an apply of these paths would bring if every change were confirmed. No paths means the
    /// whole copy.
    fn offer(&self, only: &[Vec<u8>]) -> Result<(Review, Hash)> {
        let review = self.review(
            [self.about.base, self.about.source],
            &ApplyRequest { only, confirms: &|_| true },
        )?;
        let tree = self.turn.store.tree_of(&review.sifted.root)?;
        Ok((review, tree))
    }

    /// A branch's name, with its repository if that is not the project's own.
    pub(super) fn name_branch(&self, repository: &Repository, branch: &str) -> String {
        match self.site.relative(&repository.path) {
            b".git" => branch.into(),
            _ => format!("{branch} in {}", self.site.show(&repository.path)),
        }
    }

    fn branches(&self, review: &Review) -> Vec<String> {
        let of = |it: &'_ Repository| {
            Vec::from_iter(it.tips.iter().map(|tip| self.name_branch(it, &tip.name)))
        };
        review.repositories.iter().flat_map(of).collect()
    }

    pub(super) fn summary(&self) -> Result<Workspace> {
        let (store, about, (review, tree)) = (self.turn.store, &self.about, self.offer(&[])?);
        Ok(Workspace {
            name: about.name.clone(),
            id: about.id(store),
            project: about.project.clone(),
            backend: about.place.driver.clone(),
            created: SystemTime::UNIX_EPOCH + Duration::from_millis(about.created.min(1 << 47)),
            in_use: self.is_in_use,
            is_current: !matches!(self.reach, CopyAccess::MaybeStale(_)),
            changes: Changes::of(
                &store.differences(&self.site.tops(), [about.base, tree])?,
                store,
                &self.site,
            ),
            branches: self.branches(&review),
            protected: self.withheld(review.sifted.doubtful.iter().map(|it| (&it.0, it.1))),
            left: self.withheld(review.sifted.left.iter().map(|it| (&it.0, &it.1))),
        })
    }

    /// The copy's work as a patch. What a patch cannot express is listed in comments at its top.
    pub(super) fn diff(&self, view: &View) -> Result<String> {
        let (store, (review, tree)) =
            (self.turn.store, self.offer(&self.site.locate(&view.paths)?)?);
        let note = |what: &str, path: &[u8], why: &str| {
            format!(
                "# {what}: {} ({})\n",
                quoted("", self.site.relative(path)),
                why.replace(char::is_control, "?")
            )
        };
        let branches = self.branches(&review).into_iter();
        let mut text = String::from_iter(
            branches.map(|it| format!("# New commits: {}\n", it.replace(char::is_control, "?"))),
        );
        text.extend(review.sifted.doubtful.iter().map(|it| note("Protected", &it.0, it.1)));
        text.extend(review.sifted.left.iter().map(|it| note("Stays in the copy", &it.0, &it.1)));
        let differences = store.differences(&self.site.tops(), [self.about.base, tree])?;
        Ok(text + &patch::write(store, &self.site, differences, view)?)
    }

    /// Updates `root` with the copy's current git directories, except those that have work left to
    /// apply.
    pub(super) fn with_repositories(
        &self,
        review: &Review,
        root: Option<Node>,
    ) -> Result<Option<Node>> {
        let is_done =
            |path: &[u8]| review.sifted.left.iter().all(|it| inside(&it.0, path).is_none());
        let done = review.sifted.repositories.iter().filter(|it| is_done(&it.0));
        let edits =
            done.map(|(path, [_, theirs])| (self.site.relative(path).to_vec(), theirs.clone()));
        self.turn.store.edit(&root, &Vec::from_iter(edits))
    }

    /// Removes the copy. Its record is kept for a while if an undo may need it, or if its files
    /// cannot be reached.
    pub(super) fn finish(
        turn: &Turn,
        mut about: WorkspaceRecord,
        reach: &CopyAccess,
    ) -> Result<()> {
        about.finished = Some(record::now());
        let is_needed = !about.applies.is_empty() || about.place.kind == Kind::Sent;
        if is_needed {
            about.write(turn.store)?;
        }
        if let CopyAccess::On(machine) = reach {
            machine.run("remove", &about, &[])?;
        }
        match is_needed && (!about.applies.is_empty() || matches!(reach, CopyAccess::MaybeStale(_)))
        {
            true => drop(fs::remove_file(about.history.join("index"))),
            false => fs::remove_dir_all(&about.history).map_err(at(&about.history))?,
        }
        Ok(())
    }
}
