//! Decodes an edit in which line breaks and tabs were written as backslash escapes.

/// The old and new text of an edit, with the same escapes decoded in both.
pub(super) struct Decoded {
    pub(super) old: String,
    pub(super) new: String,
    /// Whether the new text's escapes may be meant literally. That is so if the edit has a
    /// character both escaped and unescaped, like code with real line breaks and a `"\n"`.
    pub(super) is_unclear: bool,
}

/// What a doubled backslash stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DoubledBackslash {
    One,
    Two,
}

/// `None` if `old` has nothing to decode.
pub(super) fn decode(old: &str, new: &str, doubled: DoubledBackslash) -> Option<Decoded> {
    let plain_old = Some(Plain::of(old, doubled)).filter(|plain| plain.text != old)?;
    let plain_new = Plain::of(new, doubled);
    let is_mixed = |(at, c): (usize, char)| {
        let is_real = |text: &str, plain: &Plain| match c {
            '\\' => plain.has_lone_backslash,
            // Text with escaped line breaks often still ends in a real one, and a hunk always does.
            '\n' if plain_old.escaped[at] => text.trim_end_matches(c).contains(c),
            _ => text.contains(c),
        };
        (plain_old.escaped[at] || plain_new.escaped[at])
            && (is_real(old, &plain_old) || is_real(new, &plain_new))
    };
    let meanings = ESCAPES.into_iter().map(|(_, meaning)| meaning);
    let is_unclear = plain_new.text != new && meanings.enumerate().any(is_mixed);
    Some(Decoded { old: plain_old.text, new: plain_new.text, is_unclear })
}

/// Pairs of the character after a backslash and the character that the escape stands for.
const ESCAPES: [(char, char); 4] = [('n', '\n'), ('t', '\t'), ('r', '\r'), ('\\', '\\')];

#[derive(Default)]
struct Plain {
    text: String,
    /// Which of `ESCAPES` were decoded.
    escaped: [bool; ESCAPES.len()],
    has_lone_backslash: bool,
}

impl Plain {
    fn of(mut rest: &str, doubled: DoubledBackslash) -> Self {
        let mut plain = Self::default();
        while let Some((before, after)) = rest.split_once('\\') {
            plain.text.push_str(before);
            rest = match ESCAPES.iter().position(|(letter, _)| after.starts_with(*letter)) {
                Some(_) if after.starts_with('\\') && doubled == DoubledBackslash::Two => {
                    plain.text.push_str(r"\\");
                    &after[1..]
                }
                Some(at) => {
                    plain.text.push(ESCAPES[at].1);
                    plain.escaped[at] = true;
                    &after[1..]
                }
                None => {
                    plain.text.push('\\');
                    plain.has_lone_backslash = true;
                    after
                }
            };
        }
        plain.text.push_str(rest);
        plain
    }
}
