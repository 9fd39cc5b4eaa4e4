//! `search_files`.

mod newest;
mod no_matches;

use std::sync::Arc;
use std::time::Duration;

use errand_core::{
    FoundFile, FoundLine, Result, SearchMode, SearchRequest, SearchResult, Settings,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use self::no_matches::SearchPatterns;
use super::files::guard::Guard;
use crate::{Call, Tool, ToolError};

errand_core::define_keys! { KEYS:
    TIMEOUT = "file_search_timeout", Number, "60",
        "The seconds after which `search_files` gives what it has found so far.";
}

const DESCRIPTION: &str = "\
Searches inside files with a regular expression, or finds files by name. Use it in place of grep, \
rg and find. Results are in path order: `matches` (each with path, line and content), `files` or \
`counts`, and always `total_count` and `truncated`. Below `path` it skips binary files, symlinks, \
what .gitignore names, and hidden names unless a glob spells their leading dot (`.github/**`).";

pub(super) fn tool(settings: &Settings, guard: Arc<Guard>) -> Result<Tool> {
    let timeout = settings.seconds(&TIMEOUT)?;
    let tool = Tool::new("search_files", DESCRIPTION, move |arguments, call| {
        search(arguments, call, guard.clone(), timeout)
    });
    Ok(tool.toolset("file").read_only().failure_keys(|_| json!({"total_count": 0})))
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// A ripgrep regular expression for one line; start it with (?i) to ignore case. With target
    /// "files", a glob such as *.py or src/**/test_*.py.
    pattern: String,
    /// "content" searches inside files; "files" finds files by name.
    #[serde(default)]
    target: Target,
    /// The directory or file to search.
    #[serde(default = "default_path")]
    path: String,
    /// Only files that match this glob, such as *.{c,h}; with a leading !, only those that do not.
    /// A glob with a slash is for the path below `path`.
    file_glob: Option<String>,
    /// The most results to give.
    #[serde(default = "default_limit")]
    limit: u64,
    /// How many results to pass over.
    #[serde(default)]
    offset: u64,
    /// "content" gives the lines, "files_only" their files, and "count" a number for each file.
    #[serde(default)]
    output_mode: OutputMode,
    /// How many lines to add on each side of a match. They are marked `is_context`.
    #[serde(default)]
    context: usize,
    /// "modified" lists files newest first; "discovery" is the usual order.
    order: Option<Order>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Order {
    Discovery,
    Modified,
}

fn default_path() -> String {
    ".".into()
}

fn default_limit() -> u64 {
    50
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Target {
    #[default]
    #[serde(alias = "grep")]
    Content,
    #[serde(alias = "find")]
    Files,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum OutputMode {
    #[default]
    Content,
    FilesOnly,
    Count,
}

#[derive(Serialize)]
struct Answer {
    total_count: u64,
    #[serde(flatten)]
    rows: Rows,
    truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Rows {
    Matches(Vec<Row>),
    Files(Vec<String>),
    #[serde(serialize_with = "as_map")]
    Counts(Vec<(String, u64)>),
}

fn as_map<S: Serializer>(counts: &[(String, u64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(counts.iter().map(|(path, count)| (path, count)))
}

#[derive(Serialize)]
struct Row {
    path: String,
    line: u64,
    content: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_context: bool,
}

async fn search(
    mut arguments: Arguments,
    call: Call,
    guard: Arc<Guard>,
    timeout: Duration,
) -> Result<Answer, ToolError> {
    let mode = match (arguments.target, arguments.output_mode) {
        (Target::Files, _) => SearchMode::Names,
        (_, OutputMode::Content) => SearchMode::Lines { context: arguments.context },
        _ => SearchMode::Files,
    };
    if mode == SearchMode::Names && arguments.output_mode == OutputMode::Count {
        call.notice("`output_mode` was ignored: target \"files\" gives `files` and `total_count`.");
    }
    if arguments.context > 0 && !matches!(mode, SearchMode::Lines { .. }) {
        call.notice("`context` was ignored: this search gives no lines.");
    }
    let path = call.resolve(arguments.given_path()).await?;
    // Each row repeats the path, and the page's size limit does not allow for a path padded with
    // many `./`. Use the resolved path in that case.
    if arguments.path.len() > path.len() + 256 {
        arguments.path.clone_from(&path);
    }
    let backend = call.backend().await?;
    guard.check_read(&*backend, &path)?;
    let mut request = SearchRequest::new(path, &arguments.pattern, mode);
    request.glob.clone_from(&arguments.file_glob);
    request.offset = arguments.offset;
    request.limit = if arguments.limit == 0 { default_limit() } else { arguments.limit };
    request.excluded = guard.unreadable(&*backend);
    request.timeout = timeout;
    let found = match (arguments.order, mode) {
        (Some(Order::Modified), SearchMode::Lines { .. }) => {
            call.notice("`order` was ignored: it is for a search that lists files, not lines.");
            backend.search(request).await?
        }
        (Some(Order::Modified), _) => newest::search(&call, &*backend, request).await?,
        _ => backend.search(request).await?,
    };

    if found.unreadable > 0 {
        let count = found.unreadable;
        call.notice(format!("Files or directories that could not be read were skipped: {count}."));
    }
    if found.timed_out {
        call.notice(format!(
            "The search stopped after {} s, so the results and the total are partial. Narrow `path` or `file_glob`.",
            timeout.as_secs_f64()
        ));
    }
    arguments.explain(&found).into_iter().for_each(|sentence| call.notice(sentence));
    Ok(arguments.answer(found))
}

fn content_of(line: &FoundLine) -> String {
    let before = if line.starts_late { "[truncated] ..." } else { "" };
    format!("{before}{}{}", line.text, if line.ends_early { "... [truncated]" } else { "" })
}

impl Arguments {
    fn given_path(&self) -> &str {
        if self.path.is_empty() { "." } else { &self.path }
    }

    /// Joins `below` to the path as the caller gave it, so that other tools can use the result.
    fn path_of(&self, below: &str) -> String {
        let root = self.given_path();
        let joint = if below.is_empty() || root.ends_with('/') { "" } else { "/" };
        format!("{root}{joint}{below}")
    }

    /// Explains an empty page, unless the reason is obvious.
    fn explain(&self, found: &SearchResult) -> Vec<String> {
        if found.timed_out || !found.files.is_empty() {
            return Vec::new();
        }
        if found.total_files > 0 {
            let sentence = (self.offset > 0).then(|| "`offset` is past the last result.".into());
            return Vec::from_iter(sentence);
        }
        let asked = SearchPatterns {
            regex: (self.target == Target::Content).then_some(&self.pattern),
            names: (self.target == Target::Files).then_some(&self.pattern),
            file_glob: self.file_glob.as_deref().filter(|glob| !glob.is_empty()),
        };
        let misses = found.misses.iter().map(|(miss, path)| (*miss, self.path_of(path)));
        no_matches::explain(&asked, &Vec::from_iter(misses))
    }

    fn rows_of(&self, file: &FoundFile) -> impl Iterator<Item = Row> {
        let path = self.path_of(&file.path);
        file.lines.iter().map(move |line| Row {
            path: path.clone(),
            line: line.number,
            content: content_of(line),
            is_context: line.is_context,
        })
    }

    fn answer(&self, found: SearchResult) -> Answer {
        let files = found.files.iter();
        let (mut shown, mut pageable) = (files.len(), found.total_files);
        let (total_count, rows) = match (self.target, self.output_mode) {
            (Target::Files, _) | (_, OutputMode::FilesOnly) => (
                found.total_files,
                Rows::Files(files.map(|file| self.path_of(&file.path)).collect()),
            ),
            (_, OutputMode::Count) => {
                let counts = files.map(|file| (self.path_of(&file.path), file.count));
                (found.total_lines, Rows::Counts(counts.collect()))
            }
            (_, OutputMode::Content) => {
                let rows: Vec<_> = files.flat_map(|file| self.rows_of(file)).collect();
                shown = rows.iter().filter(|row| !row.is_context).count();
                pageable = found.total_lines;
                (found.total_lines, Rows::Matches(rows))
            }
        };
        let next_offset = Some(self.offset.saturating_add(shown as u64))
            .filter(|next| *next < pageable && shown > 0);
        Answer {
            total_count,
            rows,
            truncated: next_offset.is_some() || found.timed_out,
            next_offset,
            limit_reason: found.timed_out.then_some("search_timeout"),
        }
    }
}
