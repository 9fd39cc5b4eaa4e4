//! Makes lines of text of a page's glyphs. A PDF has no words or lines, only glyphs at places.
//!
//! Lines stay in the order in which they are drawn, which for nearly every program is the order of
//! reading, columns included. Distances below are in ems, which is the size of the font.

use hayro_interpret::hayro_cmap::BfString;
use hayro_interpret::kurbo::{Point, Vec2};
use unicode_bidi::{BidiClass, BidiInfo, Level, ParagraphBidiInfo, bidi_class};
use unicode_normalization::UnicodeNormalization;

/// A glyph this far above or below a line is on another.
const NEXT_LINE: f64 = 0.6;
const NEXT_PARAGRAPH: f64 = 1.7;
/// A wider gap is a space. Kerning is narrower.
const SPACE: f64 = 0.14;
/// A wider gap is between two columns, and is shown as several spaces.
const COLUMN: f64 = 1.2;
/// The same glyph again within this distance was drawn twice, to look bold.
const SAME_PLACE: f64 = 0.08;
/// How many glyphs back such a first copy is looked for.
const LOOK_BACK: usize = 256;
/// The most spaces that stand for one gap or indentation.
const MAX_SPACES: f64 = 80.0;

/// A glyph on the page.
pub(super) struct Placed {
    pub text: BfString,
    pub start: Point,
    /// The way in which its line runs, with a length of 1.
    pub direction: Vec2,
    pub width: f64,
    pub size: f64,
}

/// A glyph in its line.
struct Letter {
    text: BfString,
    /// Where it starts and ends along the line, and how high it stands.
    from: f64,
    to: f64,
    height: f64,
    size: f64,
}

/// A finished line.
struct Line {
    text: String,
    left: f64,
    /// The width of each of its letters, if they all have the same, as in code.
    pitch: Option<f64>,
    starts_a_paragraph: bool,
}

#[derive(Default)]
pub(super) struct Lines {
    done: Vec<Line>,
    letters: Vec<Letter>,
    direction: Vec2,
    /// The height and the size of the open line's largest glyph, and where the line ends so far.
    height: f64,
    size: f64,
    end: f64,
    starts_a_paragraph: bool,
}

impl Letter {
    fn first(&self) -> char {
        match &self.text {
            BfString::Char(only) => *only,
            BfString::String(text) => text.chars().next().unwrap_or('\u{200b}'),
        }
    }

    fn is_blank(&self) -> bool {
        matches!(self.text, BfString::Char(only) if only.is_whitespace())
    }
}

impl Lines {
    pub(super) fn add(&mut self, Placed { text, start, direction, width, size }: Placed) {
        let is_turned = self.direction.dot(direction) < 0.95;
        let drop = self.height - self.direction.cross(start.to_vec2());
        let em = self.size.max(size);
        if is_turned || drop.abs() > NEXT_LINE * em {
            self.end_line();
            self.starts_a_paragraph |= is_turned || !(0.0..NEXT_PARAGRAPH * em).contains(&drop);
            (self.direction, self.size, self.end) = (direction, 0.0, f64::MIN);
        }
        let (from, height) =
            (self.direction.dot(start.to_vec2()), self.direction.cross(start.to_vec2()));
        let is_the_same = |old: &Letter| {
            (old.from - from).abs() + (old.height - height).abs() < SAME_PLACE * size
                && old.text == text
        };
        let overlaps = from + width / 2.0 < self.end;
        if overlaps && self.letters.iter().rev().take(LOOK_BACK).any(is_the_same) {
            return;
        }
        if size > self.size {
            (self.height, self.size) = (height, size);
        }
        self.end = self.end.max(from + width);
        self.letters.push(Letter { text, from, to: from + width, height, size });
    }

    fn end_line(&mut self) {
        let mut letters = std::mem::take(&mut self.letters);
        join_accents(&mut letters);
        // The parts of a line may be drawn in any order. A part stays whole, since it may overlap
        // another.
        let goes_on =
            |one: &Letter, next: &Letter| next.from >= one.from && next.from - one.to < one.size;
        let mut parts = Vec::from_iter(letters.chunk_by(goes_on));
        parts.sort_by(|one, other| one[0].from.total_cmp(&other[0].from));
        let visible = || parts.iter().copied().flatten().filter(|it| !it.is_blank());
        if let Some(first) = visible().next() {
            let width = first.to - first.from;
            let is_fixed = (0.45..0.65).contains(&(width / first.size))
                && visible().all(|it| (it.to - it.from - width).abs() < 0.02 * width);
            let pitch = is_fixed.then_some(width);
            let text = spell(parts.iter().copied().flatten(), pitch);
            let starts_a_paragraph = std::mem::take(&mut self.starts_a_paragraph);
            self.done.push(Line { text, left: first.from, pitch, starts_a_paragraph });
        }
        letters.clear();
        self.letters = letters;
    }

    pub(super) fn finish(&mut self) -> String {
        self.end_line();
        let mut text = String::new();
        let is_one_listing = |one: &Line, next: &Line| {
            one.pitch.zip(next.pitch).is_some_and(|(a, b)| (a - b).abs() < 0.02 * a)
        };
        for listing in self.done.chunk_by(is_one_listing) {
            let margin = listing.iter().map(|line| line.left).fold(f64::MAX, f64::min);
            for line in listing {
                if !text.is_empty() {
                    text.push_str(if line.starts_a_paragraph { "\n\n" } else { "\n" });
                }
                let indentation =
                    line.pitch.map_or(0, |pitch| spaces_in(line.left - margin, pitch));
                text.extend(std::iter::repeat_n(' ', indentation));
                text.push_str(&line.text);
            }
        }
        text
    }
}

fn spaces_in(distance: f64, pitch: f64) -> usize {
    (distance / pitch).round().clamp(0.0, MAX_SPACES) as usize
}

/// The text of a line's letters, which come from left to right.
fn spell<'a>(letters: impl Iterator<Item = &'a Letter>, pitch: Option<f64>) -> String {
    let (blank, caret) = (BfString::Char(' '), BfString::Char('^'));
    let (mut pieces, mut last, mut has_blank) = (Vec::new(), None::<&Letter>, false);
    for letter in letters {
        if letter.is_blank() {
            has_blank = true;
            continue;
        }
        if let Some(last) = last {
            let spaces = spaces_between(last, letter, has_blank, pitch);
            pieces.extend(std::iter::repeat_n((' ', &blank), spaces));
            pieces.extend((spaces == 0 && is_exponent(last, letter)).then_some(('^', &caret)));
        }
        pieces.push((letter.first(), &letter.text));
        // An accent over a letter has no width.
        last = last.filter(|_| letter.to == letter.from).or(Some(letter));
        has_blank = false;
    }
    put_in_reading_order(&mut pieces);
    let mut text = String::with_capacity(pieces.len());
    for (_, piece) in pieces {
        match piece {
            BfString::Char(only) => push_plain(&mut text, *only),
            BfString::String(several) => several.chars().for_each(|it| push_plain(&mut text, it)),
        }
    }
    text
}

fn spaces_between(last: &Letter, next: &Letter, has_blank: bool, pitch: Option<f64>) -> usize {
    let gap = (next.from - last.to) / last.size.max(next.size);
    // Chinese and Japanese have no spaces, and are justified by the gaps between their characters.
    let is_ideographic =
        |it: &Letter| matches!(it.first(), '\u{2e80}'..='\u{9fff}' | '\u{ff00}'..='\u{ffef}');
    let least = if is_ideographic(last) && is_ideographic(next) { 0.5 } else { SPACE };
    match pitch {
        // Text that overlaps other text is not a part of its word.
        _ if gap < -1.0 => 1,
        // Ghostscript kerns with blanks that it makes nearly as narrow as nothing.
        _ if gap < least => usize::from(has_blank && gap > SPACE / 2.0),
        Some(pitch) => spaces_in(next.from - last.to, pitch).max(1),
        None if gap > COLUMN => 3,
        None => 1,
    }
}

/// Without a mark, ten to the sixth would read as 106.
fn is_exponent(last: &Letter, next: &Letter) -> bool {
    next.size < 0.9 * last.size
        && next.height - last.height > 0.2 * last.size
        && (next.first().is_ascii_digit() || matches!(next.first(), '-' | '−'))
}

/// Arabic and Hebrew are read from the right, but the numbers and Latin words in them are not.
/// Unicode's algorithm for showing such text also turns it back.
fn put_in_reading_order<T: Copy>(pieces: &mut Vec<(char, T)>) {
    let is_from_the_right = |it: &&(char, T)| {
        !it.0.is_ascii() && matches!(bidi_class(it.0), BidiClass::R | BidiClass::AL)
    };
    let from_the_right = pieces.iter().filter(is_from_the_right).count();
    if from_the_right == 0 {
        return;
    }
    let from_the_left = pieces.iter().filter(|it| bidi_class(it.0) == BidiClass::L).count();
    let base = if from_the_right >= from_the_left { Level::rtl() } else { Level::ltr() };
    let line = String::from_iter(pieces.iter().map(|it| it.0));
    let levels = ParagraphBidiInfo::new(&line, Some(base)).reordered_levels_per_char(0..line.len());
    *pieces = BidiInfo::reorder_visual(&levels).into_iter().map(|index| pieces[index]).collect();
}

/// Ligatures, the shapes of Arabic letters and Chinese radicals become the characters that a reader
/// would search for.
fn push_plain(text: &mut String, letter: char) {
    match letter {
        '\u{fb00}'..='\u{fdff}' | '\u{fe70}'..='\u{fefc}' | '\u{2f00}'..='\u{2fdf}' => {
            text.extend(letter.nfkc())
        }
        '\u{ad}' => text.push('-'),
        _ if letter.is_control() => text.push(' '),
        _ => text.push(letter),
    }
}

/// TeX draws an accent as a glyph of its own, and then the letter under it.
fn join_accents(letters: &mut Vec<Letter>) {
    const ALONE: &str = "`´ˆ˜¯˘˙¨˚˝ˇ¸";
    const COMBINING: &str =
        "\u{300}\u{301}\u{302}\u{303}\u{304}\u{306}\u{307}\u{308}\u{30a}\u{30b}\u{30c}\u{327}";
    letters.dedup_by(|letter, accent| {
        let is_under = (letter.from..letter.to).contains(&accent.from.midpoint(accent.to));
        let joined = is_under.then(|| {
            let mark = COMBINING.chars().nth(ALONE.chars().position(|it| it == accent.first())?)?;
            unicode_normalization::char::compose(
                if letter.first() == 'ı' { 'i' } else { letter.first() },
                mark,
            )
        });
        joined
            .flatten()
            .map(|joined| *accent = Letter { text: BfString::Char(joined), ..*letter })
            .is_some()
    });
}
