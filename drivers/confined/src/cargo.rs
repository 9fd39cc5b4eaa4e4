//! A cargo home for the sandbox: the user's programs, downloads and config, less any credentials.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use errand_core::is_secret;
use toml::{Table, Value};

use crate::environment::has_a_password;
use crate::layout::{Layout, Mount, real};
use crate::options::Options;

/// What cargo has downloaded, and how deep in each directory one download is.
const DOWNLOADS: &[(&str, u8)] = &[
    ("registry/index", 1),
    ("registry/cache", 2),
    ("registry/src", 2),
    ("git/db", 1),
    ("git/checkouts", 1),
];
/// Where the sandbox sees those, if it can add to them.
const SHARED: &str = "/dev/.errand/cargo";

/// `own` is a directory of the session's, yet to be made.
pub fn offer(layout: &mut Layout, options: &Options, own: &Path) -> io::Result<()> {
    let cargo = options.directory("CARGO_HOME", ".cargo");
    if !layout.offer(&cargo, options) {
        return Ok(());
    }
    fs::create_dir(own)?;
    layout.mounts.insert(real(&cargo), Mount::Private(own.into()));
    layout.offer(&cargo.join("bin"), options);
    let is_open =
        |path: &Path| !options.hidden.iter().any(|hidden| real(path).starts_with(real(hidden)));
    for name in ["config", "config.toml"].into_iter().filter(|name| is_open(&cargo.join(name))) {
        let text = fs::read_to_string(cargo.join(name));
        if let Some(mut config) = text.ok().and_then(|text| text.parse().ok()) {
            remove_credentials(&mut config);
            fs::write(own.join(name), config.to_string())?;
        }
    }
    layout.offer(&cargo.join("env"), options);
    for &(name, depth) in DOWNLOADS {
        let (source, shared) = (cargo.join(name), Path::new(SHARED).join(name));
        if options.settings.boundary.egress.is_none() {
            layout.offer(&source, options);
        } else if source.is_dir()
            && is_open(&source)
            && !layout.passes_a_writable_directory(&source)
        {
            link_each(&source, &shared, &own.join(name), depth)?;
            layout.mounts.insert(shared, Mount::Elsewhere(source));
        }
    }
    Ok(())
}

fn remove_credentials(table: &mut Table) {
    table.retain(|name, value| match value {
        // Under `env`, a variable's value may be a table.
        Value::Table(inner) if !inner.contains_key("value") => {
            remove_credentials(inner);
            true
        }
        _ => !is_secret(name) && !has_a_password(&value.to_string()),
    });
}

/// Fills `own` with links to what `source` holds, as the sandbox will see that at `shared`.
fn link_each(source: &Path, shared: &Path, own: &Path, depth: u8) -> io::Result<()> {
    if depth == 0 {
        return symlink(shared, own);
    }
    fs::create_dir_all(own)?;
    for name in fs::read_dir(source).into_iter().flatten().flatten().map(|it| it.file_name()) {
        link_each(&source.join(&name), &shared.join(&name), &own.join(&name), depth - 1)?;
    }
    Ok(())
}
