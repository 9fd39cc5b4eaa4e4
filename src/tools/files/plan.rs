//! Works out all that a patch will do, before anything is written.

use std::collections::BTreeMap;

use bytes::Bytes;
use errand_core::{Backend, Error, ErrorKind, FileKind, Links, Result};
use futures::{StreamExt, stream};
use rustix::io::Errno;
use similar::TextDiff;

use super::edit::{self, Edited, MAX_FILE_BYTES, Refusal};
use super::encoding::{decode, is_binary, shown};
use super::matching::{Scope, Strategy};
use super::numbered::is_numbered;
use super::splice::DIFF_TIME;
use super::transaction::{PARALLEL, Step};
use super::v4a::Hunk;
use super::{explain, read, write};
use crate::ToolError;

/// The most bytes of the diff in a result.
const MAX_DIFF_BYTES: usize = 50_000;

/// The most bytes that the files of one patch hold together.
const MAX_TOTAL_BYTES: usize = 256 << 20;

/// From this size on, editing a file would hold up the other tasks of its thread.
const LARGE_FILE_BYTES: usize = 256 << 10;

/// What is asked for one file.
pub(super) struct Edit<'a> {
    pub(super) path: String,
    /// Where it moves to afterwards.
    pub(super) to: Option<String>,
    pub(super) change: Change<'a>,
}

pub(super) enum Change<'a> {
    Replace { old: &'a str, new: &'a str, scope: Scope },
    Hunks(Vec<Hunk<'a>>),
    Add(Vec<&'a str>),
    Delete,
}

impl Change<'_> {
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
    /// A file or a link whose content no edit needs.
    Unread,
    Holds(Bytes),
}

pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    pub(super) diff: String,
    /// The loosest step that any match needed.
    pub(super) strategy: Strategy,
    pub(super) replacements: usize,
    states: BTreeMap<String, State>,
    diff_bytes: usize,
}

impl Plan {
    pub(super) async fn new(backend: &dyn Backend, edits: &[Edit<'_>]) -> Result<Self, ToolError> {
        let states = survey(backend, edits).await.map_err(|error| explain(backend, error))?;
        let is_large =
            |state: &State| matches!(state, State::Holds(bytes) if bytes.len() > LARGE_FILE_BYTES);
        let may_block = tokio::runtime::Handle::current().runtime_flavor()
            == tokio::runtime::RuntimeFlavor::MultiThread;
        let blocks = may_block && states.values().any(is_large);
        let (steps, diff, strategy) = (Vec::new(), String::new(), Strategy::Exact);
        let mut plan = Self { steps, diff, strategy, replacements: 0, states, diff_bytes: 0 };
        for edit in edits {
            let path = &edit.path;
            if !plan.is_taken(path) && !matches!(edit.change, Change::Add(_)) {
                return Err(
                    read::missing(backend, path, Error::io(path, &Errno::NOENT.into())).await
                );
            }
            if blocks { tokio::task::block_in_place(|| plan.add(edit)) } else { plan.add(edit) }?;
        }
        if plan.diff_bytes > plan.diff.len() {
            let (kept, total) = (plan.diff.len(), plan.diff_bytes);
            plan.diff.push_str(&format!("\n[DIFF TRUNCATED: {kept} of {total} bytes shown]\n"));
        }
        Ok(plan)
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

    fn add(&mut self, Edit { path, to, change }: &Edit) -> Result<(), ToolError> {
        match change {
            Change::Replace { old, new, scope } => self.rewrite(path, |text| {
                if is_numbered(new) && !is_numbered(old) && !is_numbered(text) {
                    return Err(Refusal::Other(numbered()));
                }
                edit::replace(text, old, new, *scope)
            })?,
            Change::Hunks(hunks) if hunks.is_empty() => {}
            Change::Hunks(hunks) => self.rewrite(path, |text| edit::apply_hunks(text, hunks))?,
            Change::Add(lines) => {
                self.need_free(path, "Use '*** Update File:', or write_file to replace it.")?;
                let text: String = lines.iter().flat_map(|line| [line, "\n"]).collect();
                if is_numbered(&text) {
                    return Err(numbered().into());
                }
                self.show(&unified("/dev/null", &format!("b/{path}"), "", &text));
                self.write(path, None, text.into());
            }
            Change::Delete => {
                self.show(&format!("--- a/{path}\n+++ /dev/null\n"));
                self.states.insert(path.clone(), State::Missing);
                self.steps.push(Step::Delete { path: path.clone() });
            }
        }
        if let Some(to) = to.as_ref().filter(|to| *to != path) {
            self.need_free(to, "Delete it first, or choose another name.")?;
            self.show(&format!("rename from {path}\nrename to {to}\n"));
            let state = self.states.insert(path.clone(), State::Missing);
            self.states.extend(state.map(|state| (to.clone(), state)));
            self.steps.push(Step::Rename { from: path.clone(), to: to.clone() });
        }
        Ok(())
    }

    fn rewrite(
        &mut self,
        path: &str,
        change: impl FnOnce(&str) -> Result<Edited, Refusal>,
    ) -> Result<(), ToolError> {
        let before = match self.states.get(path) {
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
        let edited = change(&text).map_err(|refusal| match refusal {
            Refusal::NoMatch(why) => refuse("no_match", why),
            Refusal::Ambiguous(why) => refuse("ambiguous_match", why),
            Refusal::Other(error) => refuse(error.kind().as_str(), error.to_string()),
        })?;
        if edited.text == text {
            let why = "the edit changes nothing: to change whitespace, copy the old text exactly";
            return Err(refuse(ErrorKind::Invalid.as_str(), why.into()));
        }
        let after = write::encode(&edited.text, encoding, path)?;
        self.show(&unified(&format!("a/{path}"), &format!("b/{path}"), &text, &edited.text));
        self.strategy = self.strategy.max(edited.strategy);
        self.replacements += edited.replacements;
        self.write(path, Some(before), after.into());
        Ok(())
    }

    fn write(&mut self, path: &str, before: Option<Bytes>, after: Bytes) {
        self.states.insert(path.to_owned(), State::Holds(after.clone()));
        // One write a file, however many sections name it, so that versions do not pile up.
        match self.steps.iter_mut().rfind(|step| step.paths().any(|touched| touched == path)) {
            Some(Step::Write { after: earlier, .. }) => *earlier = after,
            _ => self.steps.push(Step::Write { path: path.to_owned(), before, after }),
        }
    }

    fn show(&mut self, diff: &str) {
        let room = MAX_DIFF_BYTES.saturating_sub(self.diff_bytes);
        self.diff.push_str(&diff[..diff.floor_char_boundary(room)]);
        self.diff_bytes += diff.len();
    }
}

fn numbered() -> Error {
    let why = "the new text looks like read_file's numbered lines: take the `N|` off each line, or \
               use write_file with `raw: true` if the numbers belong in the file";
    Error::new(ErrorKind::Invalid, why)
}

fn unified(from: &str, to: &str, old: &str, new: &str) -> String {
    let diff = TextDiff::configure().timeout(DIFF_TIME).diff_lines(old, new);
    shown(&diff.unified_diff().header(from, to).to_string())
}

/// Looks at every path that `edits` name, all at once.
async fn survey(backend: &dyn Backend, edits: &[Edit<'_>]) -> Result<BTreeMap<String, State>> {
    let mut needs_content = BTreeMap::<String, bool>::new();
    // Backwards, so that a file that is moved and then edited is read under its first name.
    for edit in edits.iter().rev() {
        let later = edit.to.as_ref().and_then(|to| needs_content.insert(to.clone(), false));
        let needs = edit.change.needs_content() || later == Some(true);
        needs_content.insert(edit.path.clone(), needs);
    }
    let looks = stream::iter(needs_content).map(|(path, needs_content)| async move {
        let state = look(backend, &path, needs_content).await;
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

async fn look(backend: &dyn Backend, path: &str, needs_content: bool) -> Result<State> {
    if needs_content {
        return Ok(State::Holds(write::get(backend, path, MAX_FILE_BYTES, true).await?.into()));
    }
    match backend.stat(path, Links::Keep).await?.kind {
        FileKind::File | FileKind::Symlink => Ok(State::Unread),
        FileKind::Directory => Err(Error::io(path, &Errno::ISDIR.into())),
        FileKind::Other => Err(Error::not_regular(path)),
    }
}
