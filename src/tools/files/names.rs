//! Suggests the file that was probably meant when a path does not exist.

use errand_core::{Backend, Error, ErrorKind, Links};
use futures::future::join_all;
use unicode_normalization::UnicodeNormalization;

use super::explain;
use super::fold::{Folded, Folding};
use super::stop::Stop;
use super::work::offload;
use crate::ToolError;

const MAX_NEAR_NAMES: usize = 5;

/// Builds the error for a missing file, with a list of the most similar names.
pub(super) async fn missing(backend: &dyn Backend, path: &str, error: Error) -> ToolError {
    let failure = explain(backend, error);
    let respelled = respelled(backend, path).await;
    let Some((dir, name)) = respelled.as_deref().unwrap_or(path).rsplit_once('/') else {
        return failure;
    };
    let (names, name) = (backend.list(&format!("{dir}/")).await.unwrap_or_default(), name.into());
    let near = offload(move |stop| near_names(name, names, stop)).await.unwrap_or_default();
    let near = near.iter().map(|name| format!("{dir}/{name}")).filter(|near| near != path);
    let near: Vec<_> = near.take(MAX_NEAR_NAMES).collect();
    let failure = match near.first() {
        None => return failure,
        Some(twin) if fold_lookalikes(twin) == fold_lookalikes(path) => {
            ToolError::new(failure.kind().to_owned(), format!("{failure} {}", lookalike(twin)))
        }
        Some(_) => failure,
    };
    failure.with("similar_files", near)
}

/// A sentence that spells out `path` with escapes, for when it looks identical to the path that the
/// caller gave.
pub(super) fn lookalike(path: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    let json = serde_json::Value::from(path).to_string();
    let json: String = json.encode_utf16().map(escape).collect();
    format!("A path that looks the same has other characters. In JSON it is {json}.")
}

/// Respells each component of `path` that is missing as written, but exists with its accents
/// composed or decomposed. Returns `None` if there is no such component, as for any ASCII path.
pub(super) async fn respelled(backend: &dyn Backend, path: &str) -> Option<String> {
    errand_core::validate_path(path).ok()?;
    let (mut found, mut is_there) = (String::new(), true);
    for name in path.split('/').skip(1) {
        let mut forms = vec![name.to_owned()];
        for form in [name.nfd().collect(), name.nfc().collect()] {
            if !forms.contains(&form) {
                forms.push(form);
            }
        }
        let mut chosen = 0;
        if forms.len() > 1 && is_there {
            let paths: Vec<_> = forms.iter().map(|form| format!("{found}/{form}")).collect();
            let stats = join_all(paths.iter().map(|path| backend.stat(path, Links::Keep))).await;
            let is_missing = matches!(&stats[0], Err(why) if why.kind() == ErrorKind::NotFound);
            let existing = stats.iter().position(Result::is_ok);
            is_there = existing.is_some();
            chosen = existing.filter(|_| is_missing).unwrap_or(0);
        }
        found.extend(["/", &forms[chosen]]);
    }
    (found != path).then_some(found)
}

/// Normalises the differences in `name` that are hard to see: how accents are encoded, and the
/// kinds of spaces, quotes and dashes.
fn fold_lookalikes(name: &str) -> String {
    let folding = Folding { collapse: true, em_dash: Some("-"), ..Folding::default() };
    Folded::new(name, folding).text.nfc().collect()
}

/// The `names` that resemble `wanted`, most similar first.
fn near_names(wanted: String, names: Vec<String>, stop: Stop) -> Vec<String> {
    fn stem(name: &str) -> &str {
        name.rsplit_once('.').map(|(stem, _)| stem).filter(|stem| !stem.is_empty()).unwrap_or(name)
    }
    let wanted = fold_lookalikes(&wanted);
    let lower = wanted.to_lowercase();
    let likeness = |name: &str| {
        let name = fold_lookalikes(name);
        if name == wanted {
            return Some(f64::INFINITY);
        }
        let name = name.to_lowercase();
        let (a, b) = (stem(&lower), stem(&name));
        let holds = a.len().min(b.len()) >= 3 && (a.contains(b) || b.contains(a));
        let spelling = strsim::normalized_damerau_levenshtein(a, b);
        (holds || spelling >= 0.6).then(|| spelling + strsim::jaro(&lower, &name))
    };
    let names = names.into_iter().take_while(|_| !stop());
    let mut near: Vec<_> = names.filter_map(|name| Some((likeness(&name)?, name))).collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0));
    near.into_iter().map(|(_, name)| name).collect()
}
