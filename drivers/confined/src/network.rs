//! The files that point a sandbox's programs to errand's DNS server, and make Java trust the
//! session's certificate.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use errand_core::images::java_stores;
use errand_core::network::{HOSTS, RESOLV_CONF};

use crate::environment::path_of_the_host;
use crate::layout::{Layout, Mount, OWN, real};
use crate::options::Options;

/// The directories that hold installations of Java. Those that are relative are under the home.
const JAVAS: &str = "/usr/lib/jvm /usr/lib64/jvm /usr/java /opt /opt/java .sdkman/candidates/java \
    .asdf/installs/java .local/share/mise/installs/java";

/// Hides the host's own names and servers. `shown` is the directory that the sandbox has at
/// [`OWN`].
pub fn replace_resolver(layout: &mut Layout, shown: &Path) -> io::Result<()> {
    let services = fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
    let others = services.lines().filter(|line| !line.trim_start().starts_with("hosts:"));
    let services = Vec::from_iter(others.chain(["hosts: files dns\n"])).join("\n");
    for (name, text) in
        [("hosts", HOSTS), ("resolv.conf", RESOLV_CONF), ("nsswitch.conf", &services)]
    {
        let (path, own) = (real(&Path::new("/etc").join(name)), shown.join(name));
        if path.is_file() {
            fs::write(&own, text)?;
            layout.mounts.insert(path.clone(), Mount::Elsewhere(own));
            layout.covers.insert(path, Mount::Elsewhere(Path::new(OWN).join(name)));
        }
    }
    Ok(())
}

/// Puts a writable copy in the place of each trust store that the sandbox sees. Returns their
/// paths.
pub fn copy_java_stores(
    layout: &mut Layout,
    options: &Options,
    private: &Path,
) -> io::Result<Vec<String>> {
    let parents = JAVAS.split_whitespace().map(|dir| options.home.join(dir));
    let installed = parents.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let programs = path_of_the_host(options).into_iter().map(|dir| dir.join("java").canonicalize());
    let on_the_path = programs.flatten().filter_map(|java| Some(java.parent()?.parent()?.into()));
    let named = options.settings.variable("JAVA_HOME").map(PathBuf::from);
    let homes = Vec::from_iter(installed.chain(on_the_path).chain(named));
    let stores = java_stores(homes.iter().filter_map(|home| home.to_str()));
    let mut copied = Vec::new();
    for store in BTreeSet::from_iter(stores.iter().flat_map(fs::canonicalize)) {
        if layout.at(&store) == Some(&Mount::ReadOnly)
            && store.is_file()
            && let Ok(content) = fs::read(&store)
        {
            let own = private.join(format!("cacerts-{}", copied.len()));
            fs::write(&own, content)?;
            copied.push(store.to_string_lossy().into());
            layout.mounts.insert(store, Mount::Private(own));
        }
    }
    Ok(copied)
}
