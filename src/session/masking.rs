//! Cuts what is recorded of a call to a bounded size, and takes known secrets out of it.

use std::ops::Range;
use std::sync::LazyLock;

use errand_core::is_secret;
use regex::Regex;
use serde_json::Value;

/// The lengths of the values that are masked. A shorter value would match by chance, and a longer
/// one is not a credential.
const LENGTHS: Range<usize> = 6..8193;
const MASK: &str = "[hidden]";
/// The size limit in bytes for one text, and the approximate limit for all arguments together.
const MAX_TEXT: usize = 16 << 10;
const MAX_ALL: usize = 32 << 10;
/// The bytes that each value counts against the limit, on top of its text.
const OVERHEAD: usize = 16;

/// Patterns for assignments: an unquoted word to an upper-case variable, or a quoted word to any
/// name. They match only a word with no space and no expansion, so masking cannot hide a command.
static ASSIGNMENTS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let patterns = [
        r"(?-u)\b([A-Z][A-Z0-9_]*)(?:=| = )([\w./+=:@~!#%^,-]{6,})",
        r#"([A-Za-z0-9_-]+)["']?(?:=| = |: ?)'([^' \t\n]{6,})'"#,
        r#"([A-Za-z0-9_-]+)["']?(?:=| = |: ?)"([^"$` \t\n]{6,})""#,
    ];
    patterns.into_iter().flat_map(Regex::new).collect()
});

/// Hides the secret values that it holds in text and JSON.
#[derive(Clone, Default)]
pub(super) struct Mask(Vec<String>);

impl Mask {
    pub(super) fn with(mut self, values: impl IntoIterator<Item = String>) -> Self {
        self.0.extend(values.into_iter().filter(|value| LENGTHS.contains(&value.len())));
        self
    }

    /// The first `most` bytes of `text` with secrets masked, followed by the number of bytes cut
    /// off.
    pub(super) fn text(&self, text: &str, most: usize) -> String {
        let end = text.floor_char_boundary(most);
        // A secret may start before the cut and end after it.
        let searched = &text[..text.floor_char_boundary(end + LENGTHS.end)];
        let known = self.0.iter().flat_map(|value| searched.match_indices(value));
        let mut hidden = Vec::from_iter(known.map(|(at, value)| at..at + value.len()));
        let assignments = ASSIGNMENTS.iter().flat_map(|pattern| pattern.captures_iter(searched));
        hidden.extend(
            assignments.filter(|it| is_secret(&it[1])).filter_map(|it| Some(it.get(2)?.range())),
        );
        hidden.sort_by_key(|range| range.start);
        let (mut shown, mut done) = (String::new(), 0);
        for range in hidden.into_iter().filter(|range| range.start < end) {
            if range.start >= done {
                shown.extend([&text[done..range.start], MASK]);
            }
            done = done.max(range.end);
        }
        shown += &text[done.min(end)..end];
        match text.len() - end {
            0 => shown,
            more => format!("{shown}[{more} more bytes]"),
        }
    }

    pub(super) fn value(&self, value: &Value) -> Value {
        self.within(value, &mut { MAX_ALL })
    }

    fn within(&self, value: &Value, room: &mut usize) -> Value {
        *room = room.saturating_sub(OVERHEAD);
        let more = |count: usize| format!("[{count} more]");
        match value {
            Value::String(text) => {
                // Half is left for what follows, so that a long text cannot crowd out a path.
                let shown = self.text(text, MAX_TEXT.min(*room / 2));
                *room = room.saturating_sub(shown.len());
                shown.into()
            }
            Value::Array(items) => {
                let shown =
                    items.iter().map_while(|item| (*room > 0).then(|| self.within(item, room)));
                let mut shown = Vec::from_iter(shown);
                shown.extend(
                    (shown.len() < items.len()).then(|| more(items.len() - shown.len()).into()),
                );
                shown.into()
            }
            Value::Object(entries) => {
                let mut shown = serde_json::Map::new();
                for (index, (name, value)) in entries.iter().enumerate() {
                    if *room == 0 {
                        shown.insert(more(entries.len() - index), Value::Null);
                        break;
                    }
                    let name = self.text(name, 128);
                    *room = room.saturating_sub(name.len());
                    let mask = Value::from(MASK);
                    let value = if value.is_string() && is_secret(&name) { &mask } else { value };
                    shown.insert(name, self.within(value, room));
                }
                shown.into()
            }
            other => other.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_part_of_a_secret_survives_a_cut() {
        let mask = Mask::default().with(["s3cr3t-välue".to_owned(), "välue-two".to_owned()]);
        for most in 0..40 {
            let shown = mask.text("é s3cr3t-välue-two é s3cr3t-välue", most);
            assert!(!shown.contains("s3") && !shown.contains("two"), "{shown}");
        }
    }

    #[test]
    fn an_assignment_hides_a_word_and_no_command() {
        let secrets =
            r#"A_KEY=abcdef12 B_KEY='p@s$w0rd!é' api_key = "abcdef12" {"token": "abcdef12"}"#;
        let masked =
            r#"A_KEY=[hidden] B_KEY='[hidden]' api_key = "[hidden]" {"token": "[hidden]"}"#;
        assert_eq!(Mask::default().text(secrets, 999), masked);
        let code =
            r#"KEY=$(./command) KEY= ./command KEY="$(./command)" LEVEL=abcdef12 key=lambda"#;
        assert_eq!(Mask::default().text(code, 999), code);
    }

    #[test]
    fn arguments_of_any_shape_are_bounded() {
        let long = "x".repeat(1 << 20);
        let wide = Value::from_iter((0..50_000).map(|number| (number.to_string(), json!([1, 2]))));
        for value in [json!({"content": long, "path": "a.txt"}), json!(vec![&long; 50]), wide] {
            let shown = Mask::default().value(&value);
            assert!(shown.to_string().len() < 2 * MAX_ALL);
            assert_eq!(shown.get("path"), value.get("path"));
        }
    }
}
