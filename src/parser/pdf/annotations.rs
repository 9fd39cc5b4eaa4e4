//! What people have added to a page of a PDF: the values of its form, and their comments.

use hayro_interpret::hayro_syntax::object::{Array, Dict, Name, Object};
use hayro_interpret::hayro_syntax::page::Page;

use super::glyphs::text_string;

/// How many of a field's ancestors are searched. A chain of parents may be cyclic.
const MAX_PARENTS: usize = 16;

pub(super) fn lines(page: &Page) -> Vec<String> {
    let annotations = page.raw().get::<Array>(b"Annots").unwrap_or_default();
    let mut lines = Vec::from_iter(annotations.filter_iter::<Dict>().filter_map(line));
    // Each of a group of radio buttons has the group's value.
    lines.dedup();
    lines
}

fn line(annotation: Dict) -> Option<String> {
    let text = |dict: &Dict, key: &[u8]| text_of(dict.get(key)?).filter(|it| !it.is_empty());
    match annotation.get::<Name>(b"Subtype")?.as_str() {
        "Link" | "Popup" => None,
        "Widget" => {
            let family =
                std::iter::successors(Some(annotation), |field| field.get::<Dict>(b"Parent"));
            let inherited =
                |key| family.clone().take(MAX_PARENTS).find_map(|field| text(&field, key));
            // `TU` is the name that is meant for people.
            let name = inherited(b"TU".as_slice()).or_else(|| inherited(b"T")).unwrap_or_default();
            Some(format!("[field] {name}: {}", inherited(b"V")?))
        }
        _ => Some(format!("[comment] {}", text(&annotation, b"Contents")?)),
    }
}

fn text_of(value: Object) -> Option<String> {
    let text = match value {
        Object::String(text) => text_string(text.as_bytes()),
        Object::Name(name) => name.as_str().to_owned(),
        Object::Stream(stream) => text_string(&stream.decoded().ok()?),
        Object::Array(choices) => {
            Vec::from_iter(choices.filter_iter::<Object>().filter_map(|it| match it {
                Object::String(text) => Some(text_string(text.as_bytes())),
                _ => None,
            }))
            .join(", ")
        }
        _ => return None,
    };
    Some(text.replace("\r\n", "\n").replace('\r', "\n"))
}
