//! Walks the project, follows its changes, and decides whether to keep or disarm each protected
//! file.

mod covers;
mod repositories;
mod verdicts;
mod work_in_progress;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, DirEntry};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::activity::Activity;
use crate::aside::Quarantine;
use crate::events::{Event, Events};
use crate::files::{self, Content};
use crate::known::{ProjectState, is_named};
use crate::project::Sandbox;
use crate::table;

pub use self::repositories::named_files;

/// The names that can make a directory a repository, or lead to one.
const REPOSITORY_MARKERS: [&str; 5] = [".git", "head", "objects", "refs", "commondir"];

/// Decides whether the inspector attributes the files that it finds to the owner or to the sandbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Files are the owner's. Only the top of each root is read, to plan the covers.
    Plan,
    /// Files are the owner's, since no command has run yet.
    Survey,
    /// Files are the sandbox's, unless it has been idle.
    Watch,
    /// Files are the sandbox's. The sweeper uses this mode.
    Sweep,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Depth {
    /// Inspect every subdirectory, because the directory is new.
    All,
    /// Inspect only the subdirectories that may hold protected files.
    Notable,
}

/// The sandbox's copy of a repository's config.
pub struct Stage {
    pub config: PathBuf,
    pub copy: PathBuf,
    /// The copy's content when its changes were last applied to the real config.
    pub seen: Vec<u8>,
}

pub struct Inspector {
    pub known: ProjectState,
    pub events: Events,
    pub mode: Mode,
    pub activity: Arc<Activity>,
    pub sandbox: Option<Arc<dyn Sandbox>>,
    pub stages: Vec<Stage>,
    pub also_watched: Vec<PathBuf>,
    pub remedy: &'static str,
    /// Whether `known` has changed since it was stored.
    pub has_unsaved_state: bool,
    aside: Quarantine,
    queue: VecDeque<(PathBuf, Depth)>,
    /// The directories that have no watch, each with the time of its last change when it was
    /// listed.
    polled: BTreeMap<PathBuf, Option<(i64, i64)>>,
    has_polled_files: bool,
    /// The directories that could not be listed.
    closed: BTreeSet<PathBuf>,
    /// What each protected file that has no cover held when it was last judged.
    judged: HashMap<PathBuf, Content>,
    /// Whether the sandbox is known to have run. This is cached for the rest of the current pass.
    has_run: bool,
    has_new_links: bool,
    /// The places that are to be covered once the sandbox runs.
    uncovered: Vec<PathBuf>,
    appeared: Vec<PathBuf>,
    /// The indexes and the steps of rebases that have been written since the last call ended.
    in_progress: BTreeSet<PathBuf>,
    /// The files that were attributed to the owner only because the sandbox was idle.
    presumed: BTreeSet<PathBuf>,
    /// Remembers what has been reported, for the notices that are given only once in a session.
    told: BTreeSet<String>,
    /// What this pass disarmed: a description, and where the sandbox's version is now kept.
    disarmed: Vec<(String, PathBuf)>,
    notices: Vec<String>,
}

impl Inspector {
    pub fn new(known: ProjectState, events: Events, mode: Mode) -> Self {
        Self {
            aside: Quarantine::new(known.aside.clone().into()),
            known,
            events,
            mode,
            activity: Arc::default(),
            sandbox: None,
            stages: Vec::new(),
            also_watched: Vec::new(),
            remedy: "",
            has_unsaved_state: true,
            queue: VecDeque::new(),
            polled: BTreeMap::new(),
            has_polled_files: false,
            closed: BTreeSet::new(),
            judged: HashMap::new(),
            has_run: false,
            has_new_links: false,
            uncovered: Vec::new(),
            appeared: Vec::new(),
            in_progress: BTreeSet::new(),
            presumed: BTreeSet::new(),
            told: BTreeSet::new(),
            disarmed: Vec::new(),
            notices: Vec::new(),
        }
    }

    /// Reads all of the project.
    pub fn walk(&mut self) {
        self.check_covers();
        let roots = Vec::from_iter(self.known.roots.iter().map(PathBuf::from));
        let (significant, unwatched) = self.events.watch_trees(
            roots.clone(),
            |dir| self.known.is_watched(dir),
            is_significant_name,
        );
        self.queue.extend(unwatched.into_iter().map(|dir| (dir, Depth::All)));
        self.queue.extend(roots.into_iter().chain(significant).map(|dir| (dir, Depth::Notable)));
        self.drain();
        self.watch_outside();
    }

    /// Whether another pass would find nothing to do.
    pub fn is_up_to_date(&self) -> bool {
        self.polled.is_empty()
            && !self.has_polled_files
            && self.in_progress.is_empty()
            && self.events.backlog() == 0
    }

    /// Handles the queued events.
    pub fn handle_events(&mut self) {
        self.has_run = false;
        let Some(events) = self.events.take() else {
            self.walk();
            self.take_over_stages();
            self.notices.extend(self.sandbox.iter().flat_map(|it| it.appeared(None)));
            return;
        };
        let is_above = |path: &OsStr| {
            events.iter().any(|it| {
                path.as_encoded_bytes().starts_with(it.path.as_os_str().as_encoded_bytes())
            })
        };
        let moves_a_cover =
            self.known.covers.keys().chain(self.known.absent.keys()).any(|it| is_above(it));
        let moves_the_outside = self.also_watched.iter().any(|it| is_above(it.as_os_str()));
        if moves_a_cover {
            self.check_covers();
        }
        if events.iter().any(|it| it.is_dir && !it.is_new) {
            self.queue
                .extend(std::mem::take(&mut self.closed).into_iter().map(|it| (it, Depth::All)));
        }
        if events.iter().any(|event| self.stages.iter().any(|it| it.copy == event.path)) {
            self.take_over_stages();
        }
        let mut dirs = HashMap::new();
        events.into_iter().for_each(|event| self.note(event, &mut dirs));
        self.drain();
        if moves_the_outside {
            self.watch_outside();
            self.notices.extend(self.sandbox.iter().flat_map(|it| it.appeared(None)));
        }
    }

    /// Handles one event. `dirs` caches, for the directory of each earlier event, whether it is
    /// notable and whether it is already queued.
    fn note(
        &mut self,
        Event { path, is_dir, is_new }: Event,
        dirs: &mut HashMap<PathBuf, (bool, bool)>,
    ) {
        let Some((dir, name)) = path.parent().zip(path.file_name()) else { return };
        if !self.known.is_watched(&path) {
            return;
        }
        if self.known.is_an_index(&path) || self.known.is_of_a_rebase(&path) {
            // Two writes can have the same timestamp, so an event always causes a new check. One
            // check in each pass is enough.
            if dirs.insert(path.clone(), (false, false)).is_none() {
                self.judged.remove(&path);
                self.judge_if_changed(&path);
            }
        } else if !is_new && self.presumed.contains(&path) && path.symlink_metadata().is_err() {
            // Another session's sandbox may have written the file, and that session's watch has now
            // disarmed it.
            self.presumed.remove(&path);
            self.known.versions.remove(path.as_os_str());
        }
        let (is_notable, is_queued) =
            dirs.entry(dir.into()).or_insert_with(|| (self.known.is_notable(dir), false));
        let matters = is_significant_name(name)
            || *is_notable
                && (self.known.is_on_the_way(&path) || self.known.kind(&path, false).is_some());
        if matters && !std::mem::replace(is_queued, true) {
            // Inspect it before any new directory, so that a flood of those cannot delay disarming.
            self.queue.push_front((dir.into(), Depth::Notable));
        }
        if is_new && is_dir {
            self.queue.push_back((path.clone(), Depth::All));
        }
        self.appeared.extend(is_new.then_some(path));
    }

    /// Checks the directories and files that have no inotify watch. With `every_file` it reads the
    /// watched files too, since a write through `mmap` causes no event.
    pub fn poll(&mut self, every_file: bool) {
        self.has_run = false;
        if self.events.queue.is_none() {
            self.check_covers();
            self.take_over_stages();
        }
        for (dir, last) in std::mem::take(&mut self.polled) {
            match last.filter(|_| last == last_change(&dir)) {
                Some(_) => _ = self.polled.insert(dir, last),
                None => self.queue.push_back((dir, Depth::Notable)),
            }
        }
        let has_changed = !self.queue.is_empty() || self.events.queue.is_none();
        self.drain();
        if every_file || self.has_polled_files {
            for path in Vec::from_iter(self.judged.keys().cloned()) {
                self.judge(&path, path.is_symlink());
            }
            self.drain();
        }
        self.notices
            .extend(self.sandbox.iter().filter(|_| has_changed).flat_map(|it| it.appeared(None)));
    }

    /// Tells the sandbox which paths have appeared, and returns the pending notices.
    pub fn take_notices(&mut self) -> Vec<String> {
        let appeared = std::mem::take(&mut self.appeared);
        let sandbox = self.sandbox.iter().filter(|_| !appeared.is_empty());
        self.notices.extend(sandbox.flat_map(|it| it.appeared(Some(&appeared))));
        self.report_disarmed();
        std::mem::take(&mut self.notices)
    }

    fn drain(&mut self) {
        loop {
            while let Some((dir, depth)) = self.queue.pop_front() {
                self.inspect(&dir, depth);
            }
            if !std::mem::take(&mut self.has_new_links) {
                return;
            }
            self.protect_named_files();
        }
    }

    fn inspect(&mut self, dir: &Path, depth: Depth) {
        let Some(entries) = self.list(dir) else { return };
        let names = Vec::from_iter(entries.iter().map(DirEntry::file_name));
        let has = |name: &str| names.iter().any(|it| it.eq_ignore_ascii_case(name));
        // The directory that a `commondir` names needs no HEAD.
        if is_named(dir, ".git") || has("objects") && has("refs") || has("head") && has("commondir")
        {
            self.add_repository(dir);
        }
        let is_notable = self.known.is_notable(dir);
        let is_polled = self.polled.contains_key(dir);
        for (entry, name) in entries.iter().zip(&names) {
            let Ok(kind) = entry.file_type() else { continue };
            let may_matter = is_notable || is_significant_name(name);
            let is_news = self.mode == Mode::Watch && depth == Depth::All;
            if !may_matter && !kind.is_dir() && !is_news {
                continue;
            }
            let path = dir.join(name);
            if may_matter && !kind.is_symlink() {
                self.cover_if_due(&path);
            }
            if !kind.is_dir() {
                if may_matter {
                    self.judge(&path, kind.is_symlink());
                }
            } else if self.known.is_watched(&path) {
                let is_unseen =
                    depth == Depth::All || is_polled && !self.polled.contains_key(&path);
                let leads_on =
                    may_matter && (is_named(&path, ".git") || self.known.is_notable(&path));
                let depth =
                    if is_unseen && self.mode != Mode::Plan { Depth::All } else { Depth::Notable };
                if leads_on {
                    self.queue.push_front((path.clone(), depth));
                } else if depth == Depth::All {
                    self.queue.push_back((path.clone(), depth));
                }
            }
            self.appeared.extend(is_news.then_some(path));
        }
    }

    fn list(&mut self, dir: &Path) -> Option<Vec<DirEntry>> {
        // git can use a directory that it may enter and not list, so errand must be able to list
        // it.
        let is_denied = |outcome: io::Result<()>| {
            outcome.is_err_and(|why| why.kind() == io::ErrorKind::PermissionDenied)
        };
        let mut is_watched = self.events.watch_dir(dir);
        if !is_watched {
            match dir.symlink_metadata() {
                Ok(about) if about.is_dir() => {}
                other => {
                    self.closed.extend(is_denied(other.map(drop)).then(|| dir.into()));
                    return None;
                }
            }
            if is_denied(fs::read_dir(dir).map(drop))
                && !is_denied(dir.join(".").metadata().map(drop))
                && !self.is_the_owners()
            {
                self.grant_owner_access(&[dir]);
                is_watched = self.events.watch_dir(dir);
            }
        }
        // Set the watch or read the ctime before listing, so that no change in between is missed.
        let changed = (!is_watched).then(|| last_change(dir));
        let Ok(entries) = fs::read_dir(dir) else {
            self.closed.insert(dir.into());
            return None;
        };
        if let Some(changed) = changed {
            self.polled.insert(dir.into(), changed);
        }
        Some(entries.flatten().collect())
    }

    fn grant_owner_access(&self, paths: &[&Path]) {
        if paths.iter().any(|path| files::grant_owner_access(path).is_err()) {
            self.sandbox.iter().for_each(|it| it.hand_over(paths));
            paths.iter().for_each(|path| _ = files::grant_owner_access(path));
        }
    }

    /// Watches the nearest existing ancestor of each extra path that the driver asked for.
    fn watch_outside(&mut self) {
        let copies = self.stages.iter().map(|it| &it.copy);
        for path in self.also_watched.iter().filter(|it| !self.known.is_watched(it)).chain(copies) {
            path.ancestors().skip(1).any(|dir| self.events.watch_dir(dir));
        }
        for stage in &self.stages {
            self.events.watch_finished_writes(&stage.copy);
        }
    }

    /// Whether what has just been read is the owner's work.
    fn is_the_owners(&mut self) -> bool {
        match self.mode {
            Mode::Plan | Mode::Survey => true,
            Mode::Sweep => false,
            Mode::Watch => {
                self.has_run = self.has_run || !self.activity.has_been_idle();
                !self.has_run
            }
        }
    }
}

fn is_significant_name(name: &OsStr) -> bool {
    REPOSITORY_MARKERS.iter().any(|it| name.eq_ignore_ascii_case(it))
        || table::counts_anywhere(name.as_encoded_bytes())
}

/// A directory's ctime. `None` if it is so recent that a later change could get the same time.
fn last_change(dir: &Path) -> Option<(i64, i64)> {
    let (about, now) = (dir.symlink_metadata().ok()?, SystemTime::UNIX_EPOCH.elapsed().ok()?);
    (about.ctime() + 2 < now.as_secs() as i64).then(|| (about.ctime(), about.ctime_nsec()))
}
