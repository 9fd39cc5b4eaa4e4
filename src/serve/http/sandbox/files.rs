//! Describing, listing, making, moving and removing files.

use chrono::{DateTime, Utc};
use errand::backend::{FileInfo, FileKind};
use errand::{AsUser, Error, ErrorKind};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::serve::http::refusal::{Answer, Refusal};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
}

/// An empty path is the directory in which commands start.
pub fn or_here(path: &str) -> &str {
    if path.is_empty() { "." } else { path }
}

pub fn name_of(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

pub fn entry(info: &FileInfo) -> Value {
    let (kind, mut letter) = match info.stat.kind {
        FileKind::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        FileKind::Symlink => ("FILE_TYPE_SYMLINK", 'L'),
        FileKind::File | FileKind::Other => ("FILE_TYPE_FILE", '-'),
    };
    if info.link_target.is_some() {
        letter = 'L';
    }
    let bit = |(index, letter): (usize, char)| {
        if info.stat.mode & (0o400 >> index) != 0 { letter } else { '-' }
    };
    // The protocol has no time past the year 9999.
    let seconds = info.modified.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    let modified = DateTime::<Utc>::from_timestamp(
        seconds.as_secs().min(253_402_300_799) as i64,
        seconds.subsec_nanos(),
    );
    json!({
        "name": name_of(&info.path),
        "type": kind,
        "path": info.path,
        "size": info.stat.size.to_string(),
        "mode": info.stat.mode & 0o777,
        "permissions": String::from_iter([letter].into_iter().chain("rwxrwxrwx".chars().enumerate().map(bit))),
        "owner": info.user,
        "group": info.group,
        "modifiedTime": modified,
        "symlinkTarget": info.link_target,
        "isSymlink": info.link_target.is_some(),
    })
}

pub async fn serve(method: &str, user: &AsUser, order: Fields) -> Answer<Value> {
    let path = or_here(&order.path);
    let describe = async |path| match user.describe(path).await {
        Ok(info) => Ok(json!({"entry": entry(&info)})),
        // A file stands where one of its directories would be.
        Err(why) if why.kind() == ErrorKind::NotDirectory => Err(Refusal::missing(why.to_string())),
        Err(why) => Err(why.into()),
    };
    match method {
        "Stat" => describe(path).await,
        "ListDir" => {
            let entries = user.list(path, order.depth.max(1)).await?;
            Ok(json!({"entries": Vec::from_iter(entries.iter().map(entry))}))
        }
        "MakeDir" => match user.describe(path).await {
            Ok(found) if found.stat.kind == FileKind::Directory => {
                Err(Error::new(ErrorKind::AlreadyExists, format!("{path} exists")).into())
            }
            Ok(_) => Err(Refusal::invalid(format!("{path} exists, and is no directory"))),
            Err(_) => {
                user.make_dir(path).await?;
                describe(path).await
            }
        },
        "Move" => {
            describe(path).await?;
            let to = or_here(&order.destination);
            if let Some((parent, _)) =
                to.trim_end_matches('/').rsplit_once('/').filter(|it| !it.0.is_empty())
            {
                user.make_dir(parent).await?;
            }
            user.rename(path, to).await?;
            describe(to).await
        }
        "Remove" => match user.remove(path).await {
            Err(why) if why.kind() != ErrorKind::NotFound => Err(why.into()),
            _ => Ok(json!({})),
        },
        _ => Err(Refusal::unknown_method(method)),
    }
}
