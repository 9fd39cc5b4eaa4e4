//! OpenSSH's patterns: `*` and `?`, and `!` before a pattern in a list.

/// Whether some pattern matches `text`, and no negated one does.
pub(crate) fn matches_list<'a>(patterns: impl IntoIterator<Item = &'a str>, text: &str) -> bool {
    let mut found = false;
    for pattern in patterns {
        match pattern.strip_prefix('!') {
            Some(negated) if matches(negated, text) => return false,
            Some(_) => {}
            None => found |= matches(pattern, text),
        }
    }
    found
}

/// Brackets are plain text here, as in `[host]:2222`, so a glob library would misread them.
pub(crate) fn matches(pattern: &str, text: &str) -> bool {
    let (pattern, text) = (pattern.as_bytes(), text.as_bytes());
    let (mut p, mut t) = (0, 0);
    let mut last_star = None;
    while t < text.len() {
        match (pattern.get(p), last_star) {
            (Some(b'*'), _) => {
                p += 1;
                last_star = Some((p, t));
            }
            (Some(&byte), _) if byte == b'?' || byte == text[t] => (p, t) = (p + 1, t + 1),
            (_, Some((after, from))) => {
                (p, t) = (after, from + 1);
                last_star = Some((p, t));
            }
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(|&byte| byte == b'*')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_and_brackets_are_text() {
        assert!(matches("*.ex?mple.*", "a.b.example.org"));
        assert!(matches("[10.*]:22*", "[10.0.0.1]:22"));
        assert!(!matches("[ab]", "a"));
        assert!(!matches("a*b", "abc"));
        assert!(!matches("a?", "a"));
    }

    #[test]
    fn a_negation_vetoes_and_never_matches_alone() {
        assert!(matches_list(["*", "!db"], "web"));
        assert!(!matches_list(["*", "!db"], "db"));
        assert!(!matches_list(["!db"], "web"));
    }
}
