//! Reads, compares and changes git's config files.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use errand_core::Settings;
use gix_config::File;

use crate::files;

/// git's own bound on includes within includes.
const MAX_DEPTH: usize = 10;
/// The most includes to follow in all, since a file may include itself or many others.
const MAX_FILES: usize = 200;

/// The name of a setting. Only the subsection keeps its case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// What comes before the first dot.
    pub section: String,
    /// What comes between the first dot and the last.
    pub subsection: Option<Vec<u8>>,
    /// What comes after the last dot.
    pub key: String,
}

/// A name and one of its values.
pub type Setting = (Name, Vec<u8>);

/// The new values of some settings. No value means that it is removed.
pub(crate) type Changes = BTreeMap<Name, Vec<Vec<u8>>>;

impl Name {
    /// The name with `*` for its subsection, such as `remote.*.url`.
    pub fn form(&self) -> String {
        let middle = if self.subsection.is_some() { ".*." } else { "." };
        [&self.section, middle, &self.key].concat()
    }

    /// Whether its value is another file of settings.
    pub fn is_include(&self) -> bool {
        matches!(&*self.form(), "include.path" | "includeif.*.path")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let middle = self.subsection.as_ref().map(|it| format!("{}.", it.escape_ascii()));
        write!(
            formatter,
            "{:.60}.{:.100}{:.60}",
            self.section,
            middle.unwrap_or_default(),
            self.key
        )
    }
}

/// Whether a name is in a list of names with blanks between.
pub fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|it| it == name)
}

fn file_of(text: &[u8]) -> Option<File> {
    File::from_bytes_no_includes(text, gix_config::file::Metadata::api(), Default::default()).ok()
}

/// The settings in a file's content. `None` if that is no config.
pub fn parse(text: &[u8]) -> Option<Vec<Setting>> {
    let (file, mut settings) = (file_of(text)?, Vec::new());
    for section in file.sections() {
        let (header, body) = (section.header(), section.body());
        let keys =
            std::collections::BTreeSet::from_iter(body.value_names().map(|it| it.to_lowercase()));
        // Each lookup scans the whole section, so a huge section would take quadratic time.
        if keys.len() > 1000 {
            return None;
        }
        for key in keys {
            let values = match body.value_implicit(&key) {
                Some(None) => vec![b"true".into()],
                _ => Vec::from_iter(body.values(&key).into_iter().map(Vec::from)),
            };
            let section = header.name().to_string().to_lowercase();
            let name =
                Name { section, subsection: header.subsection_name().map(|it| it.to_vec()), key };
            settings.extend(values.into_iter().map(|value| (name.clone(), value)));
        }
    }
    Some(settings)
}

/// The settings in a file, if it has any.
pub fn read(file: &Path) -> Vec<Setting> {
    files::read_through_links(file, 1 << 20).and_then(|text| parse(&text)).unwrap_or_default()
}

/// The settings of a file and of all that it includes, whatever the condition. The value of an
/// include is made absolute.
pub fn read_with_includes(file: &Path, home: &Path) -> Vec<Setting> {
    fn add(file: &Path, home: &Path, depth: usize, left: &mut usize, all: &mut Vec<Setting>) {
        for (name, value) in read(file) {
            if !name.is_include() {
                all.push((name, value));
            } else if depth < MAX_DEPTH && *left > 0 {
                *left -= 1;
                let included = file.with_file_name("").join(path_in(&value, home));
                all.push((name, included.as_os_str().as_bytes().into()));
                add(&included, home, depth + 1, left, all);
            }
        }
    }
    let mut all = Vec::new();
    add(file, home, 0, &mut { MAX_FILES }, &mut all);
    all
}

/// The path that a value names, with `~` as git expands it.
pub fn path_in(value: &[u8], home: &Path) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(value));
    path.strip_prefix("~").map_or_else(|_| path.into(), |rest| home.join(rest))
}

/// The files of the user's own settings, in the order in which git reads them.
pub fn files_of_the_user(settings: &Settings, home: &Path) -> Vec<PathBuf> {
    let named =
        |variable| settings.variable(variable).map(PathBuf::from).filter(|it| it.is_absolute());
    let shared =
        named("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("git/config");
    named("GIT_CONFIG_GLOBAL").map_or_else(|| vec![shared, home.join(".gitconfig")], |it| vec![it])
}

/// What turns one list of settings into another.
pub(crate) fn changes(old: &[Setting], new: &[Setting]) -> Changes {
    let by_name = |settings: &[Setting]| {
        settings.iter().fold(Changes::new(), |mut all, (name, value)| {
            all.entry(name.clone()).or_default().push(value.clone());
            all
        })
    };
    let (old, mut new) = (by_name(old), by_name(new));
    old.keys().for_each(|name| _ = new.entry(name.clone()).or_default());
    new.retain(|name, values| old.get(name) != Some(values));
    new
}

/// The content with these changes made, and its comments kept. `None` if it is no config.
pub(crate) fn apply(text: &[u8], changes: &Changes) -> Option<Vec<u8>> {
    let mut file = file_of(text)?;
    for (name, values) in changes {
        let subsection = name.subsection.as_deref().map(Into::into);
        let holders = file.sections_and_ids().filter(|(it, _)| {
            it.header().name().eq_ignore_ascii_case(name.section.as_bytes())
                && it.header().subsection_name() == subsection
        });
        for id in Vec::from_iter(holders.map(|(_, id)| id)) {
            let mut section = file.section_mut_by_id(id)?;
            while section.value_names().any(|it| it.eq_ignore_ascii_case(&name.key)) {
                section.remove(&name.key);
            }
            if section.num_values() == 0 && values.is_empty() {
                file.remove_section_by_id(id);
            }
        }
        for value in values {
            file.section_mut_or_create_new(&name.section, subsection)
                .ok()?
                .push(&name.key, &value[..])
                .ok()?;
        }
    }
    Some(file.to_bstring().into())
}

/// Removes these keys from the `core` section. Returns `None` if the text is not a valid config.
pub fn without_core(text: &[u8], keys: &[&str]) -> Option<Vec<u8>> {
    let name = |key: &&str| Name { section: "core".into(), subsection: None, key: (*key).into() };
    apply(text, &keys.iter().map(|key| (name(key), Vec::new())).collect())
}

/// A file with these settings, in this order.
pub fn print(settings: &[Setting]) -> Vec<u8> {
    let mut file = File::default();
    for (name, value) in settings {
        if let Ok(mut section) =
            file.new_section(&name.section, name.subsection.clone().map(Into::into))
        {
            let _ = section.push(&name.key, &value[..]);
        }
    }
    file.to_bstring().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn as_git_reads(text: &[u8]) -> String {
        let mut git = std::process::Command::new("sh");
        let script = r#"printf %s "$0" | git config --file - --list"#;
        let output =
            git.args(["-c", script]).arg(OsStr::from_bytes(text)).output().expect("it runs");
        String::from_utf8_lossy(&output.stdout).into()
    }

    #[test]
    fn a_changed_file_keeps_its_comments_and_no_value_can_add_a_setting() {
        let old = b"# Mine.\n[core]\n\tbare\n\teol = lf ; why\n[remote \"a\"]\n\turl = x";
        let new = br#"[core]
            bare
            eol = crlf
            [branch "a\"]b"]
            description = "one\n[core]\n\tpager = x # \\""#;
        let wanted = changes(&parse(old).expect("a config"), &parse(new).expect("a config"));
        let made = apply(old, &wanted).expect("a config");
        assert!(made.starts_with(b"# Mine.\n"));
        assert_eq!(as_git_reads(&made), as_git_reads(new));
        assert_eq!(
            as_git_reads(&print(&parse(new).expect("a config"))),
            as_git_reads(new).replace("bare\n", "bare=true\n")
        );
    }
}
