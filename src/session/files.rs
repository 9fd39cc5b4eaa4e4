//! File operations for a session's owner: creating directories, removing, renaming, changing
//! owners, reading links, listing and watching.

use errand_core::streams::tail;
use errand_core::{
    Backend, Error, ErrorKind, ExecRequest, Exit, FileEvent, FileInfo, Process, Result,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio_util::codec::{FramedRead, LinesCodec};

use super::AsUser;
use super::as_user::end;
use crate::targets::checkpoints::Cause;

/// The helper respects these limits. The host checks them again, because code in the sandbox may
/// have replaced the helper.
const MAX_ENTRIES: usize = 100_000;
const MAX_LINE: usize = 64 << 10;

/// Maps the end of a utility's error message to its errno.
const ENDINGS: [(&str, Errno); 10] = [
    ("No such file or directory", Errno::NOENT),
    ("Not a directory", Errno::NOTDIR),
    ("Is a directory", Errno::ISDIR),
    ("File exists", Errno::EXIST),
    ("Directory not empty", Errno::NOTEMPTY),
    ("Permission denied", Errno::ACCESS),
    ("Operation not permitted", Errno::PERM),
    ("Read-only file system", Errno::ROFS),
    ("No space left on device", Errno::NOSPC),
    ("Not a symbolic link", Errno::INVAL),
];

impl AsUser {
    /// Makes a directory and its parents, unless it exists.
    pub async fn make_dir(&self, path: &str) -> Result<()> {
        self.change("mkdir", &[path], "").await
    }

    /// Removes a file, a link, or a directory and all that it holds.
    pub async fn remove(&self, path: &str) -> Result<()> {
        if matches!(path.trim_end_matches('/').rsplit('/').next(), Some("" | "." | ".." | "~")) {
            let why = format!("{path:?} is refused: give the name of what is to be removed");
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        self.change("remove", &[path.trim_end_matches('/')], "").await
    }

    /// Gives a file, a link or a directory a new path, also on another filesystem. It replaces a
    /// file or an empty directory there, and never moves into a directory.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.change("rename", &[from, to], "").await
    }

    /// Gives a file to `USER`, `USER:GROUP` or `:GROUP`, by name or by id. A link is not followed.
    pub async fn set_owner(&self, path: &str, owner: &str) -> Result<()> {
        self.change("chown", &[path], owner).await
    }

    /// The text of a symbolic link.
    pub async fn read_link(&self, path: &str) -> Result<String> {
        self.run("readlink", &[path], "").await
    }

    /// Describes what is at `path`. Like `list` and `watch`, it needs errand's guest.
    pub async fn describe(&self, path: &str) -> Result<FileInfo> {
        let unreadable = || Error::new(ErrorKind::Other, format!("{path}: no description came"));
        self.list(path, 0).await?.pop().ok_or_else(unreadable)
    }

    /// Describes the entries of a directory, by name, down to `depth` levels. It does not follow
    /// symbolic links.
    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<FileInfo>> {
        let (backend, path) = self.locate(path).await?;
        let process = start_helper(&*backend, &["describe", &path, &depth.to_string()]).await?;
        let (mut entries, mut all) = (json_lines(process, path.clone()), Vec::new());
        while let Some(entry) = entries.try_next().await? {
            all.extend(entry);
            if all.len() > MAX_ENTRIES {
                return Err(Error::new(ErrorKind::TooLarge, format!("{path}: too many entries")));
            }
        }
        Ok(all)
    }

    /// The changes in a directory from now on, until the stream is dropped. An error ends it. This
    /// needs a Linux target.
    pub async fn watch(
        &self,
        path: &str,
        is_recursive: bool,
    ) -> Result<BoxStream<'static, Result<FileEvent>>> {
        let (backend, path) = self.locate(path).await?;
        let process = start_helper(&*backend, &["watch", &path, &is_recursive.to_string()]).await?;
        let mut events = json_lines(process, path);
        // The helper prints an empty line once the watch is in place.
        events.try_next().await?;
        Ok(events.try_filter_map(async |event| Ok(event)).boxed())
    }

    /// Runs an operation that changes files. It is logged, and recorded as its own step in the
    /// checkpoint history.
    async fn change(&self, operation: &str, paths: &[&str], word: &str) -> Result<()> {
        let entry = self.shared.log_owner(
            &self.on,
            operation,
            &json!({"paths": paths, "user": self.user}),
        )?;
        let following =
            self.begin_owner_step((Cause::Owner, false), (operation, &paths.join(" "))).await;
        let outcome = self.run(operation, paths, word).await;
        end(following).await;
        self.shared.log_outcome(entry, outcome.as_ref().map(drop));
        outcome.map(drop)
    }

    async fn run(&self, operation: &str, paths: &[&str], word: &str) -> Result<String> {
        let mut request =
            ExecRequest::new(["/bin/sh", "-c", include_str!("files.sh"), "sh", operation]);
        let (backend, first) = self.locate(paths[0]).await?;
        request.argv.push(first.clone());
        request.argv.push(match paths.get(1) {
            Some(second) => self.locate(second).await?.1,
            None => word.into(),
        });
        (request.cwd, request.env) = (Some("/".into()), vec![("LC_ALL".into(), "C".into())]);
        let output = backend.exec(request).await?.output().await?;
        if output.exit == Exit::Code(0) {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        let subject = if paths.len() > 1 { paths.join(" to ") } else { first };
        Err(failure(&String::from_utf8_lossy(&output.stderr), &subject))
    }
}

fn failure(said: &str, subject: &str) -> Error {
    match ENDINGS.iter().find(|it| said.trim_end().ends_with(it.0)) {
        Some((_, Errno::INVAL)) => {
            Error::new(ErrorKind::Invalid, format!("{subject}: not a symbolic link"))
        }
        Some((_, errno)) => Error::io(subject, &(*errno).into()),
        None => Error::new(ErrorKind::Other, format!("{subject}: {:.2000}", said.trim())),
    }
}

pub(super) async fn start_helper(backend: &dyn Backend, words: &[&str]) -> Result<Process> {
    let mut request = ExecRequest::new(backend.helper().await?);
    request.argv.extend(words.iter().map(|it| it.to_string()));
    request.cwd = Some("/".into());
    backend.exec(request).await
}

/// Parses each line of the helper's output as JSON. An empty line gives `None`. If the helper
/// fails, the stream ends with its error.
pub(super) fn json_lines<T: DeserializeOwned + Send + 'static>(
    process: Process,
    subject: String,
) -> BoxStream<'static, Result<Option<T>>> {
    let unreadable = |why: String| {
        Error::new(ErrorKind::Other, format!("the answer of errand's helper cannot be read: {why}"))
    };
    let lines = FramedRead::new(process.stdout, LinesCodec::new_with_max_length(MAX_LINE));
    let values = lines.map(move |line| match line.map_err(|why| unreadable(why.to_string()))? {
        line if line.is_empty() => Ok(None),
        line => serde_json::from_str(&line).map_err(|why| unreadable(why.to_string())),
    });
    let (stderr, control) = (process.stderr, process.control);
    let end = futures::stream::once(async move {
        let said = tail(stderr, 2000).await.text;
        match control.wait().await.exit {
            Exit::Code(0) => Ok(None),
            Exit::Lost => Err(Error::new(ErrorKind::Lost, "the backend was lost")),
            _ => Err(failure(&said, &subject)),
        }
    });
    values.chain(end).boxed()
}
