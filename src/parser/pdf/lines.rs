//! Assembles a page's glyphs into lines of text. A PDF has no words or lines, only positioned
//! glyphs.
//!
//! Lines stay in the order in which they are drawn. For nearly every program that writes PDFs this
//! is the reading order, even with columns. Distances below are in ems (the font size).

use hayro_interpret::hayro_cmap::BfString;
use hayro_interpret::kurbo::{Point, Vec2};
use unicode_bidi::{BidiClass, BidiInfo, Level, ParagraphBidiInfo, bidi_class};
use unicode_normalization::UnicodeNormalization;

/// A glyph this far above or below a line belongs to another line.
const NEXT_LINE: f64 = 0.6;
const NEXT_PARAGRAPH: f64 = 1.7;
/// A wider gap is a space. Kerning is narrower.
const SPACE: f64 = 0.115;
/// The widest letter spacing that is taken as a style of the whole line.
const MAX_SPREAD: f64 = 0.4;
/// A wider gap is between two columns. Spaces fill it, so that a cell stays under its heading.
const COLUMN: f64 = 0.9;
/// The width assumed for a character when columns are aligned in a proportional font.
const CHARACTER: f64 = 0.5;
/// The same glyph again within this distance was drawn twice, as a shadow or to look bold.
const SAME_PLACE: f64 = 0.2;
/// How many earlier glyphs are searched for such a duplicate.
const LOOK_BACK: usize = 256;
/// The most spaces that stand for one gap or indentation.
const MAX_SPACES: f64 = 80.0;

/// A glyph on the page.
pub(super) struct Placed {
    pub text: BfString,
    pub start: Point,
    /// The direction of its line, as a unit vector.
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
    /// The width of one character, if the line is code or a table's row, where indentation matters.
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
            (old.from - from).abs() < (SAME_PLACE * size).min(0.6 * width)
                && (old.height - height).abs() < SAME_PLACE * size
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
            // Digits have equal widths in every font, so a line of only digits counts as code only
            // if the line above it does.
            let is_under_code = self
                .done
                .last()
                .and_then(|it| it.pitch)
                .is_some_and(|it| (it - width).abs() < 0.02 * width);
            let is_fixed = (0.45..0.65).contains(&(width / first.size))
                && (is_under_code || visible().any(|it| !it.first().is_ascii_digit()))
                && visible().all(|it| (it.to - it.from - width).abs() < 0.02 * width);
            let pitch = is_fixed.then_some(width);
            let line = Vec::from_iter(parts.iter().copied().flatten());
            let (text, has_columns) = line_text(&line, first, pitch);
            let pitch = pitch.or(has_columns.then_some(CHARACTER * first.size));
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

/// The text of a line's letters, which come from left to right, and whether it has several columns.
fn line_text(letters: &[&Letter], first: &Letter, pitch: Option<f64>) -> (String, bool) {
    let (blank, spread) = (BfString::Char(' '), spread_of(letters));
    let (mut pieces, mut last) = (Vec::new(), None::<&Letter>);
    let (mut has_blank, mut has_columns) = (false, false);
    for &letter in letters {
        if letter.is_blank() {
            has_blank = true;
            continue;
        }
        if let Some(last) = last {
            let gap = gap_between(last, letter);
            let spaces = match pitch {
                _ if !is_a_new_word(last, letter, gap - spread, has_blank) => 0,
                Some(pitch) => spaces_in(letter.from - last.to, pitch).max(1),
                // In some fonts a blank is a whole em wide.
                None if gap > COLUMN && !(has_blank && gap < 1.1) => {
                    has_columns = true;
                    let column = (letter.from - first.from) / (CHARACTER * first.size);
                    spaces_in(column - pieces.len() as f64, 1.0).max(2)
                }
                None => 1,
            };
            pieces.extend(std::iter::repeat_n((' ', &blank), spaces));
            pieces.extend(mark_between(last, letter).filter(|_| spaces == 0).map(|it| (' ', it)));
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
    (text, has_columns)
}

fn gap_between(last: &Letter, next: &Letter) -> f64 {
    (next.from - last.to) / last.size.max(next.size)
}

/// The line's letter spacing: the usual gap inside its words. It can be measured only if blank
/// glyphs mark where words end. Otherwise it is 0.
fn spread_of(letters: &[&Letter]) -> f64 {
    if !letters.iter().any(|it| it.is_blank()) {
        return 0.0;
    }
    let pairs = letters.windows(2).filter(|pair| !pair[0].is_blank() && !pair[1].is_blank());
    let mut gaps = Vec::from_iter(pairs.map(|pair| gap_between(pair[0], pair[1])));
    gaps.retain(|gap| *gap < MAX_SPREAD);
    match gaps.len() {
        0..3 => 0.0,
        count => gaps.select_nth_unstable_by(count / 4, f64::total_cmp).1.max(0.0),
    }
}

fn is_a_new_word(last: &Letter, next: &Letter, gap: f64, has_blank: bool) -> bool {
    // Chinese and Japanese have no spaces, and are justified by the gaps between their characters.
    let is_ideographic =
        |it: &Letter| matches!(it.first(), '\u{2e80}'..='\u{9fff}' | '\u{ff00}'..='\u{ffef}');
    let least = match has_blank {
        // Ghostscript kerns with blanks of almost no width.
        true => 0.6 * SPACE,
        false if is_ideographic(last) && is_ideographic(next) => 0.5,
        false => SPACE,
    };
    // Text that overlaps other text is not a part of its word.
    !(-1.0..least).contains(&gap)
}

/// The character to insert where text is raised or lowered. Without it, ten to the sixth would read
/// as 106.
fn mark_between(last: &Letter, next: &Letter) -> Option<&'static BfString> {
    static MARKS: [BfString; 3] = [BfString::Char('^'), BfString::Char('_'), BfString::Char(' ')];
    let (rise, is_smaller) = ((next.height - last.height) / last.size, next.size < 0.9 * last.size);
    let [follows_a_digit, is_a_digit] = [last, next].map(|it| it.first().is_ascii_digit());
    let is_an_exponent = is_a_digit
        || "+-−".contains(next.first())
        || follows_a_digit && next.first().is_alphabetic();
    if is_smaller && rise > 0.2 {
        is_an_exponent.then_some(&MARKS[0])
    } else {
        (follows_a_digit && is_a_digit && rise.abs() > 0.1)
            .then_some(&MARKS[if is_smaller { 1 } else { 2 }])
    }
}

/// Converts a line from visual order to reading order. Arabic and Hebrew run right to left, but the
/// numbers and Latin words in them do not. Unicode's bidirectional algorithm, which produces the
/// visual order, also reverses it.
fn put_in_reading_order<T: Copy>(pieces: &mut Vec<(char, T)>) {
    let is_from_the_right = |it: &(char, T)| match bidi_class(it.0) {
        BidiClass::R | BidiClass::AL => Some(true),
        BidiClass::L => Some(false),
        _ => None,
    };
    if !pieces.iter().any(|it| !it.0.is_ascii() && is_from_the_right(it) == Some(true)) {
        return;
    }
    // The base direction is that of the line's two ends if they agree, or else that of most of its
    // letters.
    let sides = Vec::from_iter(pieces.iter().filter_map(is_from_the_right));
    let most = 2 * sides.iter().filter(|it| **it).count() >= sides.len();
    let ends = sides.first().filter(|_| sides.first() == sides.last());
    let base = if *ends.unwrap_or(&most) { Level::rtl() } else { Level::ltr() };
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
