//! Takes the glyphs that hayro would draw, and finds the text and the place of each.

use encoding_rs::Encoding;
use hayro_interpret::font::{Glyph, GlyphRun};
use hayro_interpret::hayro_cmap::{BfString, WritingMode};
use hayro_interpret::hayro_syntax::object::{self, Dict};
use hayro_interpret::kurbo::{BezPath, Point, Rect, Vec2};
use hayro_interpret::{
    BlendMode, ClipPath, Device, DrawMode, DrawProps, Image, ImageDrawProps, SoftMask,
};

use super::lines::{Lines, Placed};

/// The size of a font, in the units in which hayro gives its glyphs.
const EM: f64 = 1000.0;

#[derive(Default)]
pub(super) struct Collector {
    pub lines: Lines,
    pub has_picture: bool,
    pub has_unnamed_glyphs: bool,
    /// How many marked-content sequences are open.
    depth: usize,
    /// The depth of the open sequence that gives replacement text for its glyphs, and that text.
    /// The sequence's first glyph takes all of it.
    actual_text: Option<(usize, String)>,
}

impl Collector {
    fn text_of(&mut self, glyph: &Glyph) -> BfString {
        if let Some((_, text)) = &mut self.actual_text {
            return BfString::String(std::mem::take(text));
        }
        let is_named =
            |text: &BfString| !matches!(text, BfString::Char('\0' | '\u{fffd}' | '\u{ffff}'));
        glyph.as_unicode().filter(is_named).unwrap_or_else(|| {
            self.has_unnamed_glyphs = true;
            // Old TeX files have bitmap fonts with no names, whose codes are mostly ASCII.
            let code = char::from_u32(glyph.char_code())
                .filter(|it| matches!(glyph, Glyph::Type3(_)) && (' '..='~').contains(it));
            BfString::Char(code.unwrap_or(char::REPLACEMENT_CHARACTER))
        })
    }
}

impl<'a> Device<'a> for Collector {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, 'a>, props: DrawProps<'a>, _: &DrawMode) {
        for glyph in run.glyphs() {
            let place = props.transform * glyph.transform();
            let width = match &**glyph {
                Glyph::Outline(outline) => outline.advance_width(),
                Glyph::Type3(drawn) => drawn.advance_width(),
            };
            let (onward, advance) = match run.writing_mode() {
                WritingMode::Vertical => (Vec2::new(0.0, -1.0), EM),
                _ => (Vec2::new(1.0, 0.0), width.map_or(EM / 2.0, f64::from)),
            };
            let start = place * Point::ORIGIN;
            let step = place * onward.to_point() - start;
            let size = place.determinant().abs() / step.length() * EM;
            let text = self.text_of(glyph);
            self.lines.add(Placed {
                text,
                start,
                direction: step.normalize(),
                width: step.length() * advance,
                size,
            });
        }
    }

    fn begin_marked_content(&mut self, _: &[u8], properties: Option<&Dict<'_>>) {
        self.depth += 1;
        if self.actual_text.is_none() {
            let text = properties.and_then(|it| it.get::<object::String>(b"ActualText"));
            self.actual_text = text.map(|text| (self.depth, text_string(text.as_bytes())));
        }
    }

    fn end_marked_content(&mut self) {
        self.actual_text.take_if(|(depth, _)| *depth == self.depth);
        self.depth = self.depth.saturating_sub(1);
    }

    fn draw_image(&mut self, _: Image<'a, '_>, _: ImageDrawProps<'a>) {
        self.has_picture = true;
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'a>, _: &DrawMode) {}
    fn draw_rect(&mut self, _: &Rect, _: DrawProps<'a>, _: &DrawMode) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn push_transparency_group(
        &mut self,
        _: f32,
        _: Option<SoftMask<'a>>,
        _: BlendMode,
        _: bool,
        _: bool,
    ) {
    }
    fn pop_clip(&mut self) {}
    fn pop_transparency_group(&mut self) {}
}

/// Decodes a string from outside a page's content. It is either Unicode with a byte order mark, or
/// PDFDocEncoding, which is Latin-1 except for the codes from 0x80 to 0xa0.
pub(super) fn text_string(bytes: &[u8]) -> String {
    const OWN: &str = "•†‡…—–ƒ⁄‹›−‰„“”‘’‚™ﬁﬂŁŒŠŸŽıłœšž\u{fffd}€";
    match Encoding::for_bom(bytes) {
        Some((encoding, _)) => encoding.decode(bytes).0.into_owned(),
        None => {
            let own = |byte: u8| OWN.chars().nth(byte.checked_sub(0x80)?.into());
            bytes.iter().map(|byte| own(*byte).unwrap_or(char::from(*byte))).collect()
        }
    }
}
