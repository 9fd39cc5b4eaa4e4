//! Compiles a glob under each interpretation that its writer may have meant.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use globset::{GlobBuilder, GlobSet};
use unicode_normalization::UnicodeNormalization;

use errand_contract::{Error, ErrorKind, Result};

/// Globs are compiled recursively, so too many groups could overflow the stack.
pub(super) const MAX_GROUPS: usize = 100;
/// The most globs in a list such as `*.ts,*.tsx`.
const MAX_LISTED: usize = 32;

pub(super) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The last component of a path that has no slash at its end.
pub(super) fn name_of(path: &[u8]) -> &[u8] {
    &path[memchr::memrchr(b'/', path).map_or(0, |slash| slash + 1)..]
}

pub(super) struct Glob {
    /// A path matches if it matches any of these.
    readings: Vec<CompiledGlob>,
    is_negated: bool,
    /// Matches names that contain the glob's last component, ignoring case. It finds near misses.
    loose: GlobSet,
}

impl Glob {
    /// Compiles `given`. If it is a glob for a name and not a path, `lead` is put before it.
    pub fn new(given: &str, root: &str, lead: &str) -> Result<Self> {
        let text = given.strip_prefix('!').unwrap_or(given);
        let is_negated = text.len() < given.len();
        if text.matches('{').count() > MAX_GROUPS {
            let why = format!("a glob has over {MAX_GROUPS} groups: use fewer");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        let mut readings = Vec::new();
        match CompiledGlob::new(text, root, lead) {
            Ok(reading) => readings.push(reading),
            // `[user-id]` is invalid as a character class, but is tried below as a literal name.
            Err(why) if matches!(why.kind(), globset::ErrorKind::InvalidRange(..)) => {}
            Err(why) => {
                let advice = "write a glob such as *.py, *.{c,h} or src/**/test_*.py";
                let why = format!("the glob {given:?}: {}; {advice}", why.kind());
                return Err(Error::new(ErrorKind::Invalid, why));
            }
        }
        let mut others = Vec::from_iter(listed(text, is_negated).chain([text]).flat_map(spellings));
        others.sort();
        others.dedup();
        let others = others.iter().filter(|other| *other != text);
        readings.extend(others.filter_map(|other| CompiledGlob::new(other, root, lead).ok()));

        let name = text.rsplit('/').next().unwrap_or(text).trim_matches('*');
        let loose = format!("*{name}*");
        let is_telling = !is_negated && name.contains(char::is_alphanumeric);
        let loose = set(is_telling.then_some(loose.as_str()), true).unwrap_or_default();
        Ok(Self { readings, is_negated, loose })
    }

    /// Whether a file is wanted, or a directory may hold one that is.
    pub fn admits(&self, relative: &[u8], is_dir: bool) -> bool {
        let mut readings = self.readings.iter();
        if is_dir && !self.is_negated {
            return readings
                .any(|one| relative.starts_with(&one.prefix) || one.prefix.starts_with(relative));
        }
        let subject =
            |one: &CompiledGlob| if one.is_for_path { relative } else { name_of(relative) };
        readings.any(|one| one.set.is_match(as_path(subject(one)))) != self.is_negated
    }

    /// Whether the glob explicitly asks for this hidden name, by writing its leading dot.
    pub fn spells(&self, name: &[u8], is_dir: bool) -> bool {
        let spells = |one: &CompiledGlob| {
            if is_dir { &one.hidden_dirs } else { &one.hidden_files }.is_match(as_path(name))
        };
        !self.is_negated && self.readings.iter().any(spells)
    }

    pub fn resembles(&self, name: &[u8]) -> bool {
        self.loose.is_match(as_path(name))
    }
}

/// Splits a list such as `*.ts, *.tsx` into its globs. File names can hold commas and spaces too,
/// so the text counts as a list only if each part contains `*.`.
fn listed(text: &str, is_negated: bool) -> impl Iterator<Item = &str> {
    let mut depth = 0_usize;
    let parts = text.split(|c| {
        match c {
            '{' | '[' => depth += 1,
            '}' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && matches!(c, ',' | ';' | '|' | ' ')
    });
    let parts = parts.filter(|part| !part.is_empty());
    let parts =
        Vec::from_iter(parts.map(|p| if is_negated { p.trim_start_matches('!') } else { p }));
    let is_one = |part: &&str| part.contains("*.") && !part.starts_with('!');
    let is_list = (2..=MAX_LISTED).contains(&parts.len()) && parts.iter().all(is_one);
    parts.into_iter().filter(move |_| is_list)
}

/// Returns the variants of a glob to try. Besides the glob itself, they take brackets and braces
/// literally, as in `app/[id]`. They also have accents composed and decomposed, since filesystems
/// differ in that.
fn spellings(text: &str) -> Vec<String> {
    let escaped = |special: &[char]| {
        let (mut all, mut is_escaped) = (String::new(), false);
        for c in text.chars() {
            all.extend((special.contains(&c) && !is_escaped).then_some('\\'));
            all.push(c);
            is_escaped = c == '\\' && !is_escaped;
        }
        all
    };
    let named = escaped(&['[', ']']);
    let (composed, decomposed) = (named.nfc().collect(), named.nfd().collect());
    vec![text.to_owned(), named, escaped(&['[', ']', '{', '}']), composed, decomposed]
}

/// One interpretation of a glob, compiled.
struct CompiledGlob {
    set: GlobSet,
    is_for_path: bool,
    /// What every path that matches starts with.
    prefix: Vec<u8>,
    /// The glob's components that start with a dot: those for directories, and that for the file.
    hidden_dirs: GlobSet,
    hidden_files: GlobSet,
}

impl CompiledGlob {
    fn new(text: &str, root: &str, lead: &str) -> Result<Self, globset::Error> {
        let is_for_path = text.contains('/');
        let text = text.strip_prefix(&format!("{}/", root.trim_end_matches('/'))).unwrap_or(text);
        let text = text.trim_start_matches("./").trim_start_matches('/');
        let whole = match is_for_path {
            true if text.is_empty() || text.ends_with('/') => format!("{text}**"),
            false if !text.starts_with('*') => format!("{lead}{text}"),
            _ => text.to_owned(),
        };
        let hidden = |components: &str| {
            let dotted = components.split('/').filter(|part| part.starts_with('.'));
            set(dotted, false).unwrap_or_default()
        };
        let (dirs, name) = text.rsplit_once('/').unwrap_or(("", text));
        let plain = text.find(['*', '?', '[', '{', '\\']).unwrap_or(text.len());
        Ok(Self {
            set: set([whole.as_str()], false)?,
            is_for_path,
            prefix: if is_for_path { text[..plain].into() } else { Vec::new() },
            hidden_dirs: hidden(dirs),
            hidden_files: hidden(name),
        })
    }
}

fn set<'a>(
    globs: impl IntoIterator<Item = &'a str>,
    ignores_case: bool,
) -> Result<GlobSet, globset::Error> {
    let mut set = GlobSet::builder();
    for glob in globs {
        let mut glob = GlobBuilder::new(glob);
        glob.literal_separator(true).empty_alternates(true).case_insensitive(ignores_case);
        set.add(glob.build()?);
    }
    set.build()
}
