//! The requests that move bytes and describe files.

use std::path::PathBuf;

use errand::backend::{Backend, Copied, FileKind, Links, ReadRequest, Stat};
use errand::{AsUser, Error, ErrorKind};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::peer::Exchange;
use errand_native::frames::Kind;

/// How many entries of a directory are described at once.
const PARALLEL: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Read { max_bytes: u64 },
    Write { length: u64 },
    Stat { follow: bool },
    List { follow: bool },
    MakeDir {},
    Remove {},
    Rename { to: String },
    SetOwner { owner: String },
    Upload { host: PathBuf },
    Download { host: PathBuf },
}

pub async fn run(
    user: AsUser,
    path: &str,
    action: Action,
    exchange: &mut Exchange,
) -> Result<Value, Error> {
    let copied = |it: Copied| json!({"files": it.files, "bytes": it.bytes, "skipped": it.skipped});
    match action {
        Action::Upload { host } => user.upload(host, path).await.map(copied),
        Action::Download { host } => user.download(path, host).await.map(copied),
        Action::Read { max_bytes } => {
            let (backend, path) = user.locate(path).await?;
            let mut request = ReadRequest::new(&path);
            // Read one extra byte, so that the client can refuse a file that grows past the limit
            // or reports no size.
            request.length = Some(max_bytes.saturating_add(1));
            let file = backend.read(request).await?;
            if file.stat.size > max_bytes {
                let why =
                    format!("{path} has over {max_bytes} bytes: raise max_bytes, or use download");
                return Err(Error::new(ErrorKind::TooLarge, why));
            }
            exchange
                .output_all(Kind::Data, file.data)
                .await
                .map_err(|why| Error::io(&path, &why))?;
            Ok(Value::Null)
        }
        Action::Write { length } => {
            user.write(path, length, exchange.input()).await.map(|_| Value::Null)
        }
        Action::Stat { follow } => {
            let (backend, path) = user.locate(path).await?;
            let links = if follow { Links::Follow } else { Links::Keep };
            Ok(describe(&user, &path, backend.stat(&path, links).await?).await)
        }
        Action::MakeDir {} => user.make_dir(path).await.map(Value::from),
        Action::Remove {} => user.remove(path).await.map(Value::from),
        Action::Rename { to } => user.rename(path, &to).await.map(Value::from),
        Action::SetOwner { owner } => user.set_owner(path, &owner).await.map(Value::from),
        Action::List { follow } => {
            let links = if follow { Links::Follow } else { Links::Keep };
            let (backend, path) = user.locate(path).await?;
            let paths = backend.list(&path).await?.into_iter();
            let paths: Vec<_> =
                paths.map(|name| format!("{}/{name}", path.trim_end_matches('/'))).collect();
            let entries =
                futures::stream::iter(paths).map(|path| entry(&user, &*backend, path, links));
            let entries: Vec<_> = entries.buffered(PARALLEL).try_collect().await?;
            Ok(entries.into_iter().flatten().collect())
        }
    }
}

/// Describes one directory entry. A dangling link is described as the link itself. An entry that
/// has just been deleted gives `None`.
async fn entry(
    user: &AsUser,
    backend: &dyn Backend,
    path: String,
    links: Links,
) -> Result<Option<Value>, Error> {
    let stat = match backend.stat(&path, links).await {
        Err(_) => backend.stat(&path, Links::Keep).await,
        found => found,
    };
    match stat {
        // An entry whose name is not UTF-8 exists, but cannot be passed to `stat`.
        Err(_) if path.contains('\u{fffd}') => {
            Ok(Some(describe(user, &path, Stat::new(0, 0, 0)).await))
        }
        Err(why) if why.kind() == ErrorKind::NotFound => Ok(None),
        stat => Ok(Some(describe(user, &path, stat?).await)),
    }
}

async fn describe(user: &AsUser, path: &str, stat: Stat) -> Value {
    let kind = match stat.kind {
        FileKind::File => "file",
        FileKind::Directory => "directory",
        FileKind::Symlink => "symlink",
        FileKind::Other => "other",
    };
    let target =
        if stat.kind == FileKind::Symlink { user.read_link(path).await.ok() } else { None };
    let (Stat { size, mode, modified, .. }, (uid, gid)) = (stat, stat.owner.unzip());
    json!({
        "path": path, "kind": kind, "size": size, "mode": mode, "modified": modified,
        "uid": uid, "gid": gid, "link_target": target,
    })
}
