//! Detects `read_file`'s line numbers in text that was meant to be a file's content.

/// Whether at least three fifths of the non-blank lines have consecutive line numbers.
pub(super) fn is_numbered(text: &str) -> bool {
    // Most text has no numbered line at all, which is far quicker to see than to visit each line.
    let ends_a_number = |bar: usize| {
        let before = text[..bar].trim_end_matches(|c: char| c.is_ascii_digit());
        let line_start = before.trim_end_matches(|c: char| c.is_whitespace() && c != '\n');
        before.len() < bar && (line_start.is_empty() || line_start.ends_with('\n'))
    };
    if !memchr::memchr_iter(b'|', text.as_bytes()).any(ends_a_number) {
        return false;
    }
    let (mut lines, mut in_runs, mut previous, mut is_in_run) = (0, 0, None, false);
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let digits = line.trim_start().split_once('|').map(|(digits, _)| digits);
        let number = digits.filter(|digits| !digits.starts_with(['0', '+']));
        let number = number.and_then(|digits| digits.parse::<u32>().ok()).map(u64::from);
        let follows = number.is_some() && number == previous.map(|previous: u64| previous + 1);
        if follows {
            in_runs += if is_in_run { 1 } else { 2 };
        }
        (lines, previous, is_in_run) = (lines + 1, number, follows);
    }
    in_runs > 0 && in_runs * 5 >= lines * 3_u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_majority_of_consecutive_numbers_counts() {
        assert!(is_numbered("41|a\n42|\n43|c\nnew\nnew"));
        assert!(is_numbered("new\n  9|a\n 10|b"));
        for text in ["", "1|a", "1|a\n3|b\n7|c", "1|a\n2|b\nx\ny", "01|a\n02|b", "1 | a\n2 | b"] {
            assert!(!is_numbered(text), "{text:?}");
        }
    }
}
