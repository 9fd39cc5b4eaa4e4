//! Validates a picture, and fits it to the limits of model APIs. They refuse a whole conversation
//! over one broken or oversized picture, so each is decoded even if it is sent unchanged.

use std::fmt;
use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use image::codecs::gif::GifDecoder;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngDecoder;
use image::codecs::webp::WebPDecoder;
use image::metadata::Orientation;
use image::{
    AnimationDecoder, DynamicImage, GenericImageView, ImageDecoder, ImageError, ImageFormat,
    ImageReader, ImageResult, Rgb, RgbImage,
};
use serde::{Deserialize, Serialize};

/// The longest side that is sent. APIs scale larger pictures down, or refuse them.
const MAX_SIDE: u32 = 1568;
/// The most bytes that are sent, which is a million in base64.
const MAX_BYTES: usize = 750_000;
const MAX_PIXELS: u64 = 100_000_000;

/// A picture for a model, of at most 1,568 pixels a side and 750,000 bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    data: Bytes,
    about: PictureInfo,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct PictureInfo {
    media_type: String,
    size: (u32, u32),
    original_size: (u32, u32),
    was_animated: bool,
}

/// An [`Image`] as the parser's process sends it, with its data in base64.
#[derive(Serialize, Deserialize)]
pub(super) struct EncodedImage(String, PictureInfo);

impl Image {
    /// Wraps a picture that another errand process has already fitted and described.
    pub(crate) fn received(data: Bytes, media_type: String) -> Self {
        let about =
            PictureInfo { media_type, size: (0, 0), original_size: (0, 0), was_animated: false };
        Self { data, about }
    }

    /// The bytes of its file.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// `image/png`, `image/jpeg`, `image/gif` or `image/webp`.
    pub fn media_type(&self) -> &str {
        &self.about.media_type
    }

    /// Its size in pixels, and what was lost of the original.
    pub(crate) fn summary(&self) -> String {
        let PictureInfo { size, original_size, was_animated, .. } = self.about;
        let mut text = format!("{}x{}", size.0, size.1);
        if size != original_size {
            text += &format!(", scaled down from {}x{}", original_size.0, original_size.1);
        }
        text + if was_animated { ", the first frame of an animation" } else { "" }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Image({}, {})", self.media_type(), self.summary())
    }
}

impl TryFrom<EncodedImage> for Image {
    type Error = String;

    fn try_from(EncodedImage(data, about): EncodedImage) -> Result<Self, String> {
        let data = BASE64_STANDARD.decode(data).map_err(|why| why.to_string())?;
        Ok(Self { data: data.into(), about })
    }
}

/// Whether a file that starts with `head` claims to be a picture that can be shown.
pub(crate) fn is_picture(head: &[u8]) -> bool {
    use ImageFormat::{Gif, Jpeg, Png, WebP};
    match image::guess_format(head) {
        // Audio and video files start with `RIFF` too.
        Ok(WebP) => head.get(8..12) == Some(b"WEBP"),
        format => matches!(format, Ok(Png | Jpeg | Gif)),
    }
}

pub(super) fn fit(body: &[u8]) -> Result<EncodedImage, String> {
    let format = image::guess_format(body).map_err(broken)?;
    let mut decoder =
        ImageReader::with_format(Cursor::new(body), format).into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!(
            "it has {width}x{height} pixels, and the limit is {MAX_PIXELS} in all"
        ));
    }
    // The decoder would silently fill in the missing part of a truncated file.
    if format == ImageFormat::Jpeg && !has_its_end(body) {
        return Err("it is cut short".into());
    }
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(broken)?;
    let was_animated = is_animated(body, format).map_err(broken)?;
    picture.apply_orientation(orientation);
    let is_see_through = picture.has_alpha() && picture.pixels().any(|(_, _, it)| it[3] < u8::MAX);
    if is_see_through {
        picture = on_a_background(picture).into();
    }
    let original_size = (picture.width(), picture.height());
    let fits = width.max(height) <= MAX_SIDE && body.len() <= MAX_BYTES;
    let (data, format, size) =
        if fits && !was_animated && !is_see_through && orientation == Orientation::NoTransforms {
            (body.to_vec(), format, original_size)
        } else {
            shrink(picture, format).map_err(broken)?
        };
    let media_type = format.to_mime_type().into();
    Ok(EncodedImage(
        BASE64_STANDARD.encode(data),
        PictureInfo { media_type, size, original_size, was_animated },
    ))
}

fn broken(why: ImageError) -> String {
    match why {
        ImageError::Limits(_) => "it needs too much memory".into(),
        why => format!("it is malformed ({:.200})", why.to_string().trim()),
    }
}

/// Whether a JPEG has its end marker. An embedded thumbnail has one too, so the leading metadata
/// segments are skipped.
fn has_its_end(jpeg: &[u8]) -> bool {
    let mut rest = jpeg.get(2..).unwrap_or_default();
    while let [0xff, 0xe0..=0xef, high, low, ..] = rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default();
    }
    memchr::memmem::find(rest, b"\xff\xd9").is_some()
}

fn is_animated(body: &[u8], format: ImageFormat) -> ImageResult<bool> {
    Ok(match format {
        ImageFormat::Gif => GifDecoder::new(Cursor::new(body))?.into_frames().nth(1).is_some(),
        ImageFormat::Png => PngDecoder::new(Cursor::new(body))?.is_apng()?,
        ImageFormat::WebP => WebPDecoder::new(Cursor::new(body))?.has_animation(),
        _ => false,
    })
}

/// PNG keeps small print sharp, so JPEG is for photographs and for what is too large as a PNG.
fn shrink(
    mut picture: DynamicImage,
    source: ImageFormat,
) -> ImageResult<(Vec<u8>, ImageFormat, (u32, u32))> {
    let mut side = picture.width().max(picture.height()).min(MAX_SIDE);
    loop {
        picture = picture.thumbnail(side, side);
        let (mut data, size) = (Vec::new(), (picture.width(), picture.height()));
        if source != ImageFormat::Jpeg {
            picture.write_to(Cursor::new(&mut data), ImageFormat::Png)?;
            if data.len() <= MAX_BYTES {
                return Ok((data, ImageFormat::Png, size));
            }
            data.clear();
        }
        picture.to_rgb8().write_with_encoder(JpegEncoder::new_with_quality(&mut data, 85))?;
        if data.len() <= MAX_BYTES {
            return Ok((data, ImageFormat::Jpeg, size));
        }
        side = side * 3 / 4;
    }
}

/// Flattens a transparent picture onto a background. JPEG has no transparency, and some model
/// servers drop it. Transparent pixels are often black, and would then hide black text. The
/// background is white, or grey if all that is drawn is nearly white.
fn on_a_background(picture: DynamicImage) -> RgbImage {
    let picture = picture.into_rgba8();
    let mut drawn = picture.pixels().filter(|it| it[3] > 0).peekable();
    let is_white =
        drawn.peek().is_some() && drawn.all(|it| it.0[..3].iter().all(|part| *part > 224));
    let background = if is_white { 96 } else { 255 };
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [red, green, blue, alpha] = picture.get_pixel(x, y).0.map(u16::from);
        Rgb([red, green, blue]
            .map(|part| ((part * alpha + background * (255 - alpha)) / 255) as u8))
    })
}
