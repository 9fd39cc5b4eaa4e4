//! What the owner of a session does with a file's name, owner and link.

use errand_core::{Error, ErrorKind, ExecRequest, Exit, Result};
use rustix::io::Errno;
use serde_json::json;

use super::AsUser;
use super::as_user::end;
use crate::targets::checkpoints::Cause;

/// How the message of a utility ends, for each kind of failure.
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

    /// Gives a file, a link or a directory a new path, also on another filesystem. It replaces a file
    /// or an empty directory there, and never moves into a directory.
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

    /// It is a step of its own among the checkpoints.
    async fn change(&self, operation: &str, paths: &[&str], word: &str) -> Result<()> {
        let entry = self.shared.log_owner(
            &self.on,
            operation,
            &json!({"paths": paths, "user": self.user}),
        )?;
        let following = self.follow((Cause::Owner, false), (operation, &paths.join(" "))).await;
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
        let said = String::from_utf8_lossy(&output.stderr);
        Err(match ENDINGS.iter().find(|it| said.trim_end().ends_with(it.0)) {
            Some((_, Errno::INVAL)) => {
                Error::new(ErrorKind::Invalid, format!("{first}: not a symbolic link"))
            }
            Some((_, errno)) => Error::io(paths.join(" to "), &(*errno).into()),
            None => Error::new(ErrorKind::Other, format!("{:.2000}", said.trim())),
        })
    }
}
