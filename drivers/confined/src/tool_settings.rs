//! The tools' settings that the sandbox gets, less any credentials.

use std::path::PathBuf;
use std::{fs, io};

use errand_core::is_secret;
use toml::{Table, Value};

use crate::environment::has_a_password;
use crate::home::Home;
use crate::layout::{Layout, real};
use crate::options::{Options, expand};
use crate::toolchains::locate;

/// Which part of a file is given.
enum Part {
    /// These tables of a TOML file, or the whole file if the list is empty.
    Tables(&'static [&'static str]),
    /// The `NAME=VALUE` lines whose names have one of these suffixes.
    Lines(&'static [&'static str]),
}

const NPM: Part = Part::Lines(&[
    "registry",
    "prefix",
    "store-dir",
    "ignore-scripts",
    "save-exact",
    "save-prefix",
    "engine-strict",
    "legacy-peer-deps",
    "package-lock",
    "node-linker",
    "min-release-age",
    "minimum-release-age",
]);
const FILES: &[(&str, Part)] = &[
    ("$CARGO_HOME/config", Part::Tables(&[])),
    ("$CARGO_HOME/config.toml", Part::Tables(&[])),
    (
        "$XDG_CONFIG_HOME/mise/config.toml",
        Part::Tables(&["tools", "settings", "alias", "tool_alias"]),
    ),
    ("$XDG_CONFIG_HOME/go/env", Part::Lines(&[""])),
    (".npmrc", NPM),
];

/// The tool directories that are set in those settings files instead of in environment variables.
pub fn directories(options: &Options) -> Vec<PathBuf> {
    let named = |entry, wanted: &[&str]| {
        let text =
            locate(entry, options).and_then(|it| fs::read_to_string(it).ok()).unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let values = pairs
            .filter(|it| wanted.contains(&it.0.trim()))
            .map(|it| expand(it.1.trim(), &options.home));
        Vec::from_iter(values.filter(|it| it.is_absolute()))
    };
    let prefixes =
        named(".npmrc", &["prefix"]).into_iter().flat_map(|it| [it.join("bin"), it.join("lib")]);
    let of_go = named("$XDG_CONFIG_HOME/go/env", &["GOPATH"])
        .into_iter()
        .flat_map(|it| [it.join("bin"), it.join("pkg")]);
    let others = [
        named("$XDG_CONFIG_HOME/go/env", &["GOMODCACHE", "GOBIN"]),
        named(".npmrc", &["store-dir"]),
    ];
    prefixes.chain(of_go).chain(others.concat()).collect()
}

pub fn give(layout: &Layout, options: &Options, home: &Home) -> io::Result<()> {
    // A link in the user's home is not in the sandbox's.
    let inside = |path: &PathBuf| match path.strip_prefix(&options.home) {
        Ok(rest) if !rest.starts_with("..") => layout.home.join(rest),
        _ => real(&path.with_file_name("")).join(path.file_name().unwrap_or_default()),
    };
    for (entry, part) in FILES {
        let Some(path) = locate(entry, options) else { continue };
        let Ok(text) = fs::read_to_string(&path) else { continue };
        let text = match part {
            _ if options.hides(&real(&path)) || layout.passes_a_writable_directory(&path) => {
                String::new()
            }
            Part::Tables(wanted) => {
                let mut table: Table = text.parse().unwrap_or_default();
                table.retain(|name, _| wanted.is_empty() || wanted.contains(&name));
                remove_credentials(&mut table);
                table.to_string()
            }
            Part::Lines(wanted) => {
                let is_wanted = |line: &&str| {
                    line.split_once('=').is_some_and(|(name, value)| {
                        wanted.iter().any(|it| name.trim().ends_with(it))
                            && !is_secret(name)
                            && !has_a_password(value)
                    })
                };
                text.lines().filter(is_wanted).flat_map(|line| [line, "\n"]).collect()
            }
        };
        home.give(layout, &inside(&path), text.as_bytes())?;
    }
    // pnpm would keep a second store in the project, since it can make no hard link to its usual
    // one.
    let (store, settings) = (
        locate("PNPM_HOME=$XDG_DATA_HOME/pnpm", options),
        locate("$XDG_CONFIG_HOME/pnpm/rc", options),
    );
    if let Some((store, settings)) = store.zip(settings) {
        home.give(
            layout,
            &inside(&settings),
            format!("store-dir={}/store\n", store.display()).as_bytes(),
        )?;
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
