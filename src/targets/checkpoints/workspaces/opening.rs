//! Prepares a session's copy: creates it, updates it, or recreates it after a loss. This code
//! blocks.

use std::path::{Path, PathBuf};

use errand_core::disk::{Action, Disk, Step};
use errand_core::{Error, ErrorKind, FileKind, Result, random_hex};

use super::super::compare::Difference;
use super::super::copy_record::{FORMAT, Kind, PREFIX, WorkspaceLocation, WorkspaceRecord};
use super::super::index::{Paths, kind};
use super::super::plan::{Plan, Planner};
use super::super::record::{self, Keep};
use super::super::refresh::Depth;
use super::super::scan::Scan;
use super::super::site::Site;
use super::super::tree::{Node, OmitReason};
use super::super::work::{SessionCache, Work};
use super::fill::fill;
use super::machine::Machine;
use super::origin::{self, Origin};
use super::project::Turn;
use crate::targets::paths::{inside, join, tidied};
use crate::targets::{Egress, Report};

pub(super) struct Opening<'a> {
    pub turn: &'a Turn<'a>,
    pub name: &'a str,
    pub place: WorkspaceLocation,
    /// The copy's path as a shell spells it.
    pub named: &'a str,
    pub machine: Machine,
    pub disk: &'a dyn Disk,
    /// Whether this session has had the copy open before.
    pub is_again: bool,
    pub hidden_paths: &'a dyn Fn() -> Vec<PathBuf>,
    pub egress: Option<&'a Egress>,
    /// Called once the files of a new copy are written, before their first checkpoint is taken.
    pub when_written: &'a dyn Fn(&WorkspaceRecord),
}

impl Opening<'_> {
    /// Opens the copy. Afterwards `memory` refers to the copy's history, and the copy is marked as
    /// in use.
    pub(super) fn run(&self, memory: &mut SessionCache) -> Result<(WorkspaceRecord, Site)> {
        let Turn { store, project, .. } = *self.turn;
        let _lock = self.turn.lock(&project.id_of(self.name))?;
        let (mut about, origin) = match WorkspaceRecord::find(store, &project.top, self.name)? {
            Some(about) => (about, None),
            None => self.origin().map(|origin| (self.new_record(&origin), Some(origin)))?,
        };
        let is_shared = !self.is_again && about.is_in_use()?;
        let has_moved = !is_the_same(&about.place, &self.place);
        self.check_move(&about, has_moved, is_shared)?;
        let is_there = origin.is_none() && !has_moved && self.machine.has(&about)?;
        let is_recorded = about.place == self.place;
        about.place = self.place.clone();
        let site = about.site(self.named);
        self.turn.at((&site, self.disk), memory, |work| {
            if !is_there {
                self.make(work, &mut about, origin).inspect_err(|_| {
                    // Remove the partial copy. It is useless, and may be what filled the disk.
                    let _ = self.machine.run(
                        "remove",
                        &WorkspaceRecord { token: "filling".into(), ..about.clone() },
                        &[],
                    );
                })?;
            } else if !is_shared && !self.is_again {
                self.refresh(work, &mut about)?;
            }
            if is_there && !is_recorded {
                about.write(store)?;
            }
            work.begin().map(drop)
        })?;
        Ok((about, site))
    }

    fn origin(&self) -> Result<Origin> {
        let project = self.turn.project;
        if project.home().starts_with(&project.top) {
            let why = format!(
                "the project would be {}, which holds all of your files: start errand in a project",
                project.top
            );
            return Err(Error::new(ErrorKind::Config, why));
        }
        origin::read(self.turn, self.place.kind, (self.hidden_paths)(), self.egress)
    }

    fn new_record(&self, origin: &Origin) -> WorkspaceRecord {
        WorkspaceRecord {
            format: FORMAT,
            history: self
                .turn
                .store
                .dir
                .join("histories")
                .join(format!("{PREFIX}{}", random_hex(16))),
            name: self.name.into(),
            project: self.turn.project.top.clone(),
            created: record::now(),
            place: self.place.clone(),
            token: String::new(),
            source: origin.source,
            base: origin.source,
            lent: origin.lent.clone(),
            objects: origin.objects.clone(),
            applies: Vec::new(),
            finished: None,
        }
    }

    fn check_move(&self, about: &WorkspaceRecord, has_moved: bool, is_shared: bool) -> Result<()> {
        let why = if (about.place.kind == Kind::Shown) != (self.place.kind == Kind::Shown) {
            "and cannot move between that and this one: apply or discard it, or choose another name"
        } else if has_moved && is_shared {
            "and a session is using it in another sandbox: wait for that, or choose another name"
        } else {
            return Ok(());
        };
        let why = format!(
            "the workspace `{}` is on the {} backend, {why}",
            self.name, about.place.driver
        );
        Err(Error::new(ErrorKind::Config, why))
    }

    fn warn(&self, text: String) {
        (self.turn.project.report)(Report::Warning(text));
    }

    /// With no `origin`, the copy gets the files of its last checkpoint.
    fn make(
        &self,
        work: &mut Work,
        about: &mut WorkspaceRecord,
        origin: Option<Origin>,
    ) -> Result<()> {
        let (store, top) = (work.store, about.project.clone());
        let spent = WorkspaceRecord::all(store)?
            .into_iter()
            .filter(|it| it.finished.is_some())
            .map(|it| it.token);
        about.token = random_hex(16);
        let moved = self.machine.run("clear", about, &Vec::from_iter(spent))?;
        if !moved.is_empty() {
            self.warn(format!("An older copy was in the way, and is now {moved}. Remove it if it holds nothing of yours."));
        }
        match origin {
            Some(Origin { root, index, lacks, .. }) => {
                if !lacks.is_empty() {
                    self.warn(format!("The copy lacks: {}.", lacks.join(", ")));
                }
                // A build in the copy compares these times with those in the project's caches.
                let time_of =
                    |path: &[u8]| Some(index.item(&join(top.as_bytes(), path))?.stamp.modified);
                let scan = fill(work, root, &time_of, &|| (self.when_written)(about))?;
                about.base = scan.tree;
                work.mark(&scan, "the copy".into(), Keep::Step)?;
            }
            None => {
                let last = work.last().map_or(about.base, |it| it.tree);
                let scan = fill(work, store.first_root(last)?, &|_| None, &|| ())?;
                work.mark(&scan, "the copy, made again".into(), Keep::Step)?;
                if self.is_again || about.place.throwaway.is_none() {
                    self.warn("The copy's files were not in the sandbox, so they are back from its last checkpoint, with no caches.".into());
                }
            }
        }
        about.write(store)?;
        self.machine.run("seal", about, &[]).map(drop)
    }

    /// Updates the mtimes of the copy's files that have since changed in the project. The owner may
    /// have built those newer sources into the caches that the copy sees. A build tool that
    /// compares mtimes would otherwise treat that output as up to date for the copy.
    fn outdate_builds(&self, work: &Work, about: &WorkspaceRecord) -> Result<()> {
        if about.lent.is_empty() {
            return Ok(());
        }
        let (root, now) = (&work.site.roots[0], Some(record::now() as i64 * 1_000_000));
        let changed =
            work.store.differences(&work.site.tops(), [about.source, self.origin()?.source])?;
        let touch = |it: &Difference| {
            let item = work
                .memory
                .files
                .index
                .item(&it.path)
                .filter(|it| kind(it.mode) == FileKind::File)?;
            let path = inside(&it.path, root).filter(|it| !it.starts_with(b".git/"))?.into();
            Some(Step {
                path,
                action: Action::SetMode,
                mode: item.mode & 0o7777,
                expected: None,
                is_needed: false,
                modified: now,
            })
        };
        let steps = Vec::from_iter(changed.iter().filter_map(touch));
        work.carry_out(&Plan {
            root: root.clone(),
            made: vec![None; steps.len()],
            steps,
            ..Plan::default()
        })
        .map(drop)
    }

    /// Updates a copy that has no work in it to match the project. The copy keeps its own caches.
    fn refresh(&self, work: &mut Work, about: &mut WorkspaceRecord) -> Result<()> {
        let (store, root) = (work.store, &work.site.roots[0]);
        let scan = work.catch_up(Depth::Changed, None)?;
        let is_a_cache = |node: &Option<Node>| {
            matches!(node, None | Some(Node::Seen { why: OmitReason::Cache, .. }))
        };
        // Ignore reflogs and objects, since many git commands add to them and change nothing else.
        let (tops, traces) =
            (work.site.tops(), [&b".git/logs"[..], b".git/objects"].map(|it| join(root, it)));
        let changes = store.differences(
            &tops,
            [store.graft(&tops, [about.base, scan.tree], &traces)?, scan.tree],
        )?;
        if !changes.iter().all(|it| it.nodes.iter().all(is_a_cache)) {
            return self.outdate_builds(work, about);
        }
        let origin = self.origin()?;
        if origin.source == about.source {
            return Ok(());
        }
        let mut planner = Planner::new(store, &work.memory.files.index, root);
        planner.turn(root, &store.first_root(scan.tree)?, &origin.root)?;
        let plan = planner.plan;
        // Update the base even if a step fails, so that a partial update does not count as work.
        let outcome = work.carry_out(&plan);
        let scan: Scan = work.refresh(Depth::Changed).and_then(|_| work.build(&Paths::new()))?;
        work.mark(&scan, "the copy, brought up to date".into(), Keep::Step)?;
        (about.base, about.lent, about.objects) = (scan.tree, origin.lent, origin.objects);
        match outcome?.1.first() {
            None => about.source = origin.source,
            Some((index, why)) => {
                let path = work.site.show(&tidied(root, &plan.steps[*index].path));
                self.warn(format!(
                    "The copy lags behind the project at {:?}: {why:.200}.",
                    Path::new(&path)
                ));
            }
        }
        about.write(store)
    }
}

/// Ignores the boundary: other allowed hosts mean another container, but it has the same volumes.
fn is_the_same(old: &WorkspaceLocation, new: &WorkspaceLocation) -> bool {
    WorkspaceLocation { boundary: new.boundary.clone(), ..old.clone() } == *new
}
