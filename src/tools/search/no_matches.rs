//! Suggests reasons why a search found nothing.

use errand_core::{Miss, SearchRequest};

/// The longest path that a notice gives whole, in characters.
const MAX_PATH: usize = 120;

/// The search's patterns, as the caller wrote them.
pub(super) struct SearchPatterns<'a> {
    /// The regular expression, unless the search is for names.
    pub regex: Option<&'a str>,
    /// The glob for names, if the search is for them.
    pub names: Option<&'a str>,
    pub file_glob: Option<&'a str>,
}

/// Returns sentences for the result's notice, or none if there is nothing to suggest.
pub(super) fn explain(asked: &SearchPatterns, misses: &[(Miss, String)]) -> Vec<String> {
    let examples = |kind: Miss| {
        let paths = misses.iter().filter(|(miss, _)| *miss == kind).map(|(_, path)| short(path));
        Some(Vec::from_iter(paths).join(", ")).filter(|paths| !paths.is_empty())
    };
    let mut all = Vec::new();
    if examples(Miss::Glob).is_some() {
        all.extend(asked.file_glob.map(|glob| match asked.names {
            None => format!("No file matches the glob `{}`.", short(glob)),
            Some(_) => "A file must match both `pattern` and `file_glob`.".into(),
        }));
        all.extend(
            asked.names.into_iter().chain(asked.file_glob).find_map(glob_hint).map(Into::into),
        );
    }
    all.extend(examples(Miss::NearGlob).map(|paths| {
        format!("A glob matches only files, by their whole name and its case. Close: {paths}.")
    }));
    all.extend(examples(Miss::Verbatim).map(|path| {
        format!(
            "`pattern` is a regular expression. Its plain text is in {path}: put a backslash \
             before each of \\ ( ) [ ] {{ }} . * + ? | ^ $ to find that."
        )
    }));
    all.extend(asked.regex.and_then(regex_hint).map(Into::into));
    all.extend(
        examples(Miss::Encoding)
            .map(|path| format!("Text that is not UTF-8, as in {path}, was read as Latin-1.")),
    );
    all.extend(examples(Miss::LongLine).map(|path| {
        let size = SearchRequest::MAX_LINE >> 20;
        format!("Only the first {size} MiB of a line were searched, as in {path}.")
    }));
    let skipped = [
        (Miss::Ignored, "ignored"),
        (Miss::Hidden, "hidden"),
        (Miss::NotRegular, "symlinks and special files"),
        (Miss::Binary, "binary"),
    ];
    let skipped = skipped.map(|(miss, kind)| Some(format!("{kind} (such as {})", examples(miss)?)));
    let skipped = Vec::from_iter(skipped.into_iter().flatten()).join("; ");
    if !skipped.is_empty() {
        all.push(format!("Skipped, unless named as `path`: {skipped}."));
    }
    all.extend(
        examples(Miss::Filtered)
            .map(|paths| format!("Skipped by security.unreadable_paths: {paths}.")),
    );
    all
}

fn glob_hint(glob: &str) -> Option<&'static str> {
    let has_any = |pieces: &[&str]| pieces.iter().any(|piece| glob.contains(piece));
    let is_list = !glob.contains('{') && has_any(&[",", ";", " *"]);
    Some(if has_any(&[r"\.", "^", "$", "|", ".+", ").*"]) || glob.starts_with(".*") {
        "It was read as a glob, not a regular expression: * is any text, and {a,b} is a or b."
    } else if is_list {
        "It was read as one glob: write {a,b} for a or b."
    } else if has_any(&["["]) {
        "In a glob, [ab] is one character, a or b; \\[ is a bracket."
    } else if has_any(&["/"]) && !glob.starts_with("**/") {
        "A glob with a slash is for the whole path below `path`: * stops at a slash, ** does not."
    } else {
        return None;
    })
}

fn regex_hint(regex: &str) -> Option<&'static str> {
    let regex = regex.replace(r"\\", "");
    if regex.contains(r"\|") {
        return Some(r"In `pattern`, \| is a plain bar: write a|b for a or b.");
    }
    let spans_lines = ["(?s", r"[\s\S]", r"\n"];
    let regex = regex.replace(r"[^\n]", "").replace(r"[^\r\n]", "");
    spans_lines.iter().any(|piece| regex.contains(piece)).then_some("A match cannot span lines.")
}

fn short(text: &str) -> String {
    match text.char_indices().nth(MAX_PATH) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
