//! Drawing boxes, masks and labels.

use font8x8::legacy::BASIC_LEGACY;

use super::Picture;

/// The width and height of a letter in the font, in pixels.
const GLYPH_SIZE: u32 = 8;
const MAX_LABEL_LETTERS: usize = 64;
const WHITE: [u8; 3] = [255; 3];

impl Picture {
    /// Blends a colour into the pixels of `[left, top, right, bottom]`, each by its `opacity(x, y)`.
    pub fn paint(&mut self, [left, top, right, bottom]: [u32; 4], colour: [u8; 3], opacity: impl Fn(u32, u32) -> f32) {
        if self.0.as_rgb8().is_none() {
            self.0 = self.0.to_rgb8().into();
        }
        let Some(image) = self.0.as_mut_rgb8() else { return };
        for y in top..bottom.min(image.height()) {
            for x in left..right.min(image.width()) {
                let opacity = opacity(x, y);
                for (channel, paint) in image.get_pixel_mut(x, y).0.iter_mut().zip(colour) {
                    *channel = (f32::from(*channel) * (1.0 - opacity) + f32::from(paint) * opacity) as u8;
                }
            }
        }
    }

    /// Writes white text on a coloured strip, in letters that are 8 times `zoom` pixels square.
    pub fn label(&mut self, [left, top]: [u32; 2], text: &str, colour: [u8; 3], zoom: u32) {
        let glyphs: Vec<_> = text.chars().take(MAX_LABEL_LETTERS).map(glyph).collect();
        let height = GLYPH_SIZE * zoom;
        let width = height * glyphs.len() as u32;
        self.paint([left, top, left + width + 2 * zoom, top + height + 2 * zoom], colour, |_, _| 1.0);

        let left = left + zoom;
        let top = top + zoom;
        self.paint([left, top, left + width, top + height], WHITE, |x, y| {
            let column = (x - left) / zoom;
            let row = (y - top) / zoom;
            let bits = glyphs[(column / GLYPH_SIZE) as usize][row as usize];
            f32::from(bits >> (column % GLYPH_SIZE) & 1)
        });
    }
}

/// A letter's pixels, as a byte for each row. The font has only ASCII.
fn glyph(letter: char) -> [u8; 8] {
    BASIC_LEGACY[if letter.is_ascii() { letter } else { '?' } as usize]
}
