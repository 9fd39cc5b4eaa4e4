//! Works out all that a patch will do, before anything is written.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use errand_core::{Backend, Error, ErrorKind, FileKind, Links, Result};
use futures::{StreamExt, stream};
use rustix::io::Errno;

use super::content::{Content, get};
use super::diff::Diff;
use super::edit::{self, Edited, MAX_FILE_BYTES, Refusal};
use super::encoding::{decode, is_binary};
use super::extracted::has_ending;
use super::matching::{Scope, Strategy};
use super::notebook::{self, Form};
use super::numbered::is_numbered;
use super::stop::Stop;
use super::transaction::{PARALLEL, Step};
use super::v4a::Hunk;
use super::work::offload;
use super::{explain, names, write};
use crate::{Call, ToolError};

/// The most bytes that the files of one patch hold together.
const MAX_TOTAL_BYTES: usize = 256 << 20;

/// The change that is requested for one file.
pub(super) struct Edit {
    pub(super) path: String,
    /// The path to which the file is moved after the change.
    pub(super) to: Option<String>,
    pub(super) change: Change,
}

pub(super) enum Change {
    Replace { old: String, new: String, scope: Scope },
    Hunks(Vec<Hunk>),
    Add(String),
    Delete,
}

/// Why there is no plan.
pub(super) enum PlanFailure {
    Failed(ToolError),
    /// This line of a V4A patch was taken for context, but is not in the file. So it is an indented
    /// header, and the patch is to be parsed again.
    Header(usize),
}

impl<E: Into<ToolError>> From<E> for PlanFailure {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Change {
    fn needs_content(&self) -> bool {
        match self {
            Self::Replace { .. } => true,
            Self::Hunks(hunks) => !hunks.is_empty(),
            Self::Add(_) | Self::Delete => false,
        }
    }
}

/// What is at a path, once the steps so far are done.
#[derive(Clone)]
enum State {
    Missing,
    /// A file or a link exists, but no edit needs its content, so it was not read.
    Unread,
    Holds(Bytes),
}

pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    pub(super) diff: Diff,
    /// The loosest matching strategy that any edit needed.
    pub(super) strategy: Strategy,
    pub(super) replacements: usize,
    states: BTreeMap<String, State>,
    /// Maps each further name of a linked file to the name under which the file is written.
    first_names: BTreeMap<String, String>,
    /// The notebooks whose last read gave their JSON.
    read_as_json: HashSet<String>,
}

impl Plan {
    pub(super) async fn new(
        call: &Call,
        backend: &dyn Backend,
        edits: Arc<[Edit]>,
    ) -> Result<Self, PlanFailure> {
        let states = survey(backend, &edits).await.map_err(|error| explain(backend, error))?;
        let (steps, diff, strategy) = (Vec::new(), Diff::default(), Strategy::Exact);
        let first_names = first_names(backend, &edits, &states).await;
        let read_as_json = states
            .keys()
            .filter(|it| call.target.documents.was_read_as_json(it))
            .cloned()
            .collect();
        let mut plan =
            Self { steps, diff, strategy, replacements: 0, states, first_names, read_as_json };
        let planning = offload(move |stop| {
            for edit in edits.iter().take_while(|_| !stop()) {
                if !plan.is_taken(&edit.path) && !matches!(edit.change, Change::Add(_)) {
                    return Ok((plan, Some(edit.path.clone())));
                }
                if let Some(line) = plan.indented_header(edit) {
                    return Err(PlanFailure::Header(line));
                }
                plan.add(edit, stop)?;
            }
            Ok((plan, None))
        });
        match planning.await?? {
            (plan, None) => Ok(plan),
            (_, Some(missing)) => {
                let error = Error::io(&missing, &Errno::NOENT.into());
                Err(names::missing(backend, &missing, error).await.into())
            }
        }
    }

    /// The first line of `edit`'s context that looks like a header and is not in the file.
    fn indented_header(&self, edit: &Edit) -> Option<usize> {
        let (Change::Hunks(hunks), State::Holds(bytes)) =
            (&edit.change, self.states.get(&edit.path)?)
        else {
            return None;
        };
        let lookalikes = || hunks.iter().flat_map(|hunk| &hunk.lookalikes);
        lookalikes().next()?;
        let mut absent: HashSet<&str> = lookalikes().map(|(_, line)| &**line).collect();
        for line in decode(bytes).0.split(['\n', '\r']).filter(|line| line.contains("***")) {
            absent.remove(line.trim());
        }
        lookalikes().find(|(_, line)| absent.contains(&**line)).map(|(number, _)| *number)
    }

    fn is_taken(&self, path: &str) -> bool {
        !matches!(self.states.get(path), None | Some(State::Missing))
    }

    fn need_free(&self, path: &str, remedy: &str) -> Result<(), ToolError> {
        if self.is_taken(path) {
            let why = format!("{path} already exists, so nothing was written. {remedy}");
            return Err(ToolError::new(ErrorKind::AlreadyExists.as_str(), why));
        }
        Ok(())
    }

    fn add(&mut self, Edit { path, to, change }: &Edit, stop: Stop) -> Result<(), ToolError> {
        let form = has_ending(path, "ipynb").then(|| match change {
            _ if self.read_as_json.contains(path) => Form::Json,
            Change::Replace { old, scope: Scope::All, .. } if !old.contains('"') => Form::OnlyCells,
            _ => Form::Cells,
        });
        match change {
            Change::Replace { old, new, scope } => self.rewrite(path, form, stop, |text| {
                if is_numbered(new) && !is_numbered(old) && !is_numbered(text) {
                    return Err(Refusal::Other(numbered()));
                }
                edit::replace(text, old, new, *scope, stop)
            })?,
            Change::Hunks(hunks) if hunks.is_empty() => {}
            Change::Hunks(hunks) => {
                self.rewrite(path, form, stop, |text| edit::apply_hunks(text, hunks, stop))?
            }
            Change::Add(text) => {
                self.need_free(path, "Use '*** Update File:', or write_file to replace it.")?;
                if is_numbered(text) {
                    return Err(numbered().into());
                }
                self.diff.compare(["/dev/null", &format!("b/{path}")], "", text, stop);
                self.write(path, None, Content::new(text.clone()));
            }
            Change::Delete => {
                self.diff.push(&format!("--- a/{path}\n+++ /dev/null\n"));
                self.states.insert(path.clone(), State::Missing);
                self.steps.push(Step::Delete { path: path.clone() });
            }
        }
        if let Some(to) = to.as_ref().filter(|to| *to != path) {
            self.need_free(to, "Delete it first, or choose another name.")?;
            self.diff.push(&format!("rename from {path}\nrename to {to}\n"));
            let state = self.states.insert(path.clone(), State::Missing);
            self.states.extend(state.map(|state| (to.clone(), state)));
            self.steps.push(Step::Rename { from: path.clone(), to: to.clone() });
        }
        Ok(())
    }

    fn rewrite(
        &mut self,
        path: &str,
        notebook_form: Option<Form>,
        stop: Stop,
        change: impl Fn(&str) -> Result<Edited, Refusal>,
    ) -> Result<(), ToolError> {
        let written_as = self.first_names.get(path).map_or(path, String::as_str).to_owned();
        let before = match self.states.get(&written_as) {
            Some(State::Holds(bytes))
                if !is_binary(&bytes[..bytes.len().min(errand_core::Page::HEAD)]) =>
            {
                bytes.clone()
            }
            _ => {
                let why = format!("{path} is not text, so nothing was written. Use terminal.");
                return Err(ToolError::new("binary_file", why));
            }
        };
        let (text, encoding) = decode(&before);
        let refuse =
            |kind, why| ToolError::new(kind, format!("Nothing was written. In {path}, {why}"));
        let edited = match notebook_form {
            Some(form) => notebook::edit(&text, form, &change),
            None => change(&text).map(|edited| (edited, None)),
        };
        let (edited, shown) = edited.map_err(|refusal| match refusal {
            Refusal::NoMatch(why) => refuse("no_match", why),
            Refusal::Ambiguous(why) => refuse("ambiguous_match", why),
            Refusal::Other(error) => refuse(error.kind().as_str(), error.to_string()),
        })?;
        if edited.text == text {
            let why = "the edit changes nothing: to change whitespace, copy the old text exactly";
            return Err(refuse(ErrorKind::Invalid.as_str(), why.into()));
        }
        let [old, new] = shown.as_ref().map_or([&*text, &*edited.text], |[old, new]| [old, new]);
        self.diff.compare([&format!("a/{path}"), &format!("b/{path}")], old, new, stop);
        drop(text);
        let after = Content::new(write::encode(&edited.text, encoding, path)?);
        self.strategy = self.strategy.max(edited.strategy);
        self.replacements += edited.replacements;
        self.write(&written_as, Some(before), after);
        Ok(())
    }

    fn write(&mut self, path: &str, before: Option<Bytes>, after: Content) {
        self.states.insert(path.to_owned(), State::Holds(after.bytes.clone()));
        // Write a file only once, however many sections name it, so that its versions do not
        // accumulate in memory.
        match self.steps.iter_mut().rfind(|step| step.paths().any(|touched| touched == path)) {
            Some(Step::Write { after: earlier, .. }) => *earlier = after,
            _ => {
                let before = before.map(Content::new);
                self.steps.push(Step::Write { path: path.to_owned(), before, after });
            }
        }
    }
}

fn numbered() -> Error {
    let why = "the new text looks like read_file's numbered lines: take the `N|` off each line, or \
               use write_file with `raw: true` if the numbers belong in the file";
    Error::new(ErrorKind::Invalid, why)
}

/// Finds the state of every path that `edits` name, in parallel.
async fn survey(backend: &dyn Backend, edits: &[Edit]) -> Result<BTreeMap<String, State>> {
    let mut needs_content = BTreeMap::<String, bool>::new();
    // Backwards, so that a file that is moved and then edited is read under its first name.
    for edit in edits.iter().rev() {
        let later = edit.to.as_ref().and_then(|to| needs_content.insert(to.clone(), false));
        let needs = edit.change.needs_content() || later == Some(true);
        needs_content.insert(edit.path.clone(), needs);
    }
    let looks = stream::iter(needs_content).map(|(path, needs_content)| async move {
        let state = read_state(backend, &path, needs_content).await;
        (path, state)
    });
    let mut looks = looks.buffered(PARALLEL);
    let (mut states, mut total) = (BTreeMap::new(), 0);
    while let Some((path, state)) = looks.next().await {
        let state = match state {
            Err(error) if error.kind() == ErrorKind::NotFound => State::Missing,
            state => state?,
        };
        total += if let State::Holds(bytes) = &state { bytes.len() } else { 0 };
        if total > MAX_TOTAL_BYTES {
            let why =
                format!("The files hold more than {} MiB. Split the patch.", MAX_TOTAL_BYTES >> 20);
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        states.insert(path, state);
    }
    Ok(states)
}

/// Finds the files that are edited in place under several names, through links of either kind. Each
/// must get one write with all of its edits, or the second would find the file changed.
async fn first_names(
    backend: &dyn Backend,
    edits: &[Edit],
    states: &BTreeMap<String, State>,
) -> BTreeMap<String, String> {
    let comes_or_goes = |edit: &&Edit| edit.to.is_some() || !edit.change.needs_content();
    let unsteady = HashSet::<_>::from_iter(
        edits.iter().filter(comes_or_goes).flat_map(|it| [&it.path].into_iter().chain(&it.to)),
    );
    let mut by_content = BTreeMap::<&Bytes, Vec<&String>>::new();
    for (path, state) in states.iter().filter(|(path, _)| !unsteady.contains(path)) {
        if let State::Holds(bytes) = state {
            by_content.entry(bytes).or_default().push(path);
        }
    }
    // Only files with the same content can be the same file, so this rarely needs a `stat`.
    let candidates =
        Vec::from_iter(by_content.into_values().filter(|paths| paths.len() > 1).flatten().cloned());
    let inodes = stream::iter(candidates).map(|path| async move {
        let inode = backend.stat(&path, Links::Follow).await.ok().and_then(|stat| stat.inode);
        inode.map(|inode| (inode, path))
    });
    let (mut by_inode, mut first_names) = (BTreeMap::new(), BTreeMap::new());
    for (inode, path) in inodes.buffered(PARALLEL).collect::<Vec<_>>().await.into_iter().flatten() {
        let first: &String = by_inode.entry(inode).or_insert(path.clone());
        first_names.extend((*first != path).then(|| (path, first.clone())));
    }
    first_names
}

async fn read_state(backend: &dyn Backend, path: &str, needs_content: bool) -> Result<State> {
    if needs_content {
        return Ok(State::Holds(get(backend, path, MAX_FILE_BYTES, true).await?.into()));
    }
    match backend.stat(path, Links::Keep).await?.kind {
        FileKind::File | FileKind::Symlink => Ok(State::Unread),
        FileKind::Directory => Err(Error::io(path, &Errno::ISDIR.into())),
        FileKind::Other => Err(Error::not_regular(path)),
    }
}
