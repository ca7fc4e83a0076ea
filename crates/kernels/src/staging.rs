//! Makes the inputs of a block of outputs addressable by plain offsets.
//!
//! Where the block touches padding, or the image is planar, its inputs are copied into scratch memory: channels last,
//! zeros in place, and still in the cache when the tiles read them. Each value is copied about once, not once per tap.

use std::array::from_fn;
use std::ops::Range;

use crate::matrix::Matrix;
use crate::prologue::Prologue;
use crate::scratch::Scratch;
use crate::tile::Grid;
use crate::window::{Span, inside};

/// An image as a window reads it. Channel `c` of tap `t` of output `o` lies at `start + o · output_steps + t ·
/// tap_steps + c`.
pub(crate) struct View {
    start: *const f32,
    pub output_steps: [usize; 3],
    pub tap_steps: [usize; 3],
    _copy: Option<Scratch>,
}

impl View {
    /// The first tap of each output.
    pub(crate) fn grid(&self) -> Grid {
        Grid { start: self.start, line_step: self.output_steps[1], step: self.output_steps[2] }
    }

    /// A view in which every tap can be read, and those in the padding are zero. `image` has a row for each pixel.
    pub(crate) fn padded(image: Matrix, spans: &[Span; 3]) -> Self {
        Self::after(None, image, spans)
    }

    /// [`Self::padded`], of what a prologue makes of the image.
    pub(crate) fn after(prologue: Option<&Prologue>, image: Matrix, spans: &[Span; 3]) -> Self {
        if prologue.is_none() && !image.column_major && !spans.iter().any(Span::needs_padding) {
            return Self::in_place(image, spans);
        }
        let [depth, height, width] = spans.map(Gather::new);
        let channels = image.columns;
        let line = width.size() * channels;
        let pitches = [height.size() * line, line, channels];
        let mut copy = Scratch::new(depth.size() * pitches[0]);
        let mut lines = copy.chunks_exact_mut(line.max(1));
        for z in depth.coordinates() {
            for (y, line) in height.coordinates().zip(&mut lines) {
                let Some((z, y)) = z.zip(y) else {
                    line.fill(0.0);
                    continue;
                };
                let first = (z * spans[1].input + y) * spans[2].input;
                width.copy_line(prologue, image.part(first..first + spans[2].input, 0..channels), line);
            }
        }
        let steps = [depth, height, width].map(Gather::steps);
        Self {
            start: copy.as_ptr(),
            output_steps: from_fn(|axis| steps[axis].0.wrapping_mul(pitches[axis])),
            tap_steps: from_fn(|axis| steps[axis].1.wrapping_mul(pitches[axis])),
            _copy: Some(copy),
        }
    }

    /// A view in which only the taps that miss the padding can be read.
    pub(crate) fn unpadded(image: Matrix, spans: &[Span; 3]) -> Self {
        if !image.column_major {
            return Self::in_place(image, spans);
        }
        let used = spans.map(|span| {
            let clip = |coordinate: isize| coordinate.clamp(0, span.input as isize) as usize;
            clip(span.origin)..clip(span.origin + span.reach() as isize)
        });
        let pixels = used.iter().map(Range::len).product::<usize>();
        let channels = image.columns;
        let mut copy = Scratch::new(pixels * channels);
        // Whole lines follow one another, and so are transposed together.
        let lines_at_once = if used[2].len() == spans[2].input { used[1].len().max(1) } else { 1 };
        let piece = lines_at_once * used[2].len();
        let mut pieces = copy.chunks_exact_mut((piece * channels).max(1));
        for z in used[0].clone() {
            for (y, target) in used[1].clone().step_by(lines_at_once).zip(&mut pieces) {
                let first = (z * spans[1].input + y) * spans[2].input + used[2].start;
                image.part(first..first + piece, 0..channels).copy_to(target, channels);
            }
        }
        let moved = from_fn(|axis| Span {
            input: used[axis].len(),
            origin: spans[axis].origin - used[axis].start as isize,
            ..spans[axis]
        });
        let view = Self::in_place(Matrix::new(&copy, pixels, channels), &moved);
        Self { _copy: Some(copy), ..view }
    }

    fn in_place(image: Matrix, spans: &[Span; 3]) -> Self {
        let pitches = [spans[1].input * spans[2].input * image.stride, spans[2].input * image.stride, image.stride];
        let shift = |start: *const f32, axis: usize| {
            start.wrapping_offset(spans[axis].origin.wrapping_mul(pitches[axis] as isize))
        };
        Self {
            start: (0..3).fold(image.data.as_ptr(), shift),
            output_steps: from_fn(|axis| spans[axis].stride.wrapping_mul(pitches[axis])),
            tap_steps: from_fn(|axis| spans[axis].dilation.wrapping_mul(pitches[axis])),
            _copy: None,
        }
    }
}

/// The coordinates that are copied along one axis: all from the first to the last, or, where a large stride or
/// dilation would leave most of those unread, a separate run for each tap.
#[derive(Clone, Copy)]
struct Gather {
    span: Span,
    by_tap: bool,
}

impl Gather {
    fn new(span: Span) -> Self {
        Self { span, by_tap: span.taps * span.outputs < span.reach() }
    }

    /// The number of runs, their length, and the step within one.
    fn runs(self) -> (usize, usize, usize) {
        if self.by_tap { (self.span.taps, self.span.outputs, self.span.stride) } else { (1, self.span.reach(), 1) }
    }

    fn size(self) -> usize {
        self.runs().0 * self.runs().1
    }

    /// How far apart two outputs, and two taps, lie in the copy.
    fn steps(self) -> (usize, usize) {
        if self.by_tap { (1, self.span.outputs) } else { (self.span.stride, self.span.dilation) }
    }

    /// The coordinates in the order of the copy, with `None` for padding.
    fn coordinates(self) -> impl Iterator<Item = Option<usize>> {
        let (runs, length, step) = self.runs();
        (0..runs)
            .flat_map(move |run| (0..length).map(move |index| self.span.coordinate(0, run) + (index * step) as isize))
            .map(move |coordinate| usize::try_from(coordinate).ok().filter(|&inner| inner < self.span.input))
    }

    fn copy_line(self, prologue: Option<&Prologue>, pixels: Matrix, line: &mut [f32]) {
        let (_, length, step) = self.runs();
        let channels = pixels.columns;
        for (run, target) in line.chunks_exact_mut(length * channels).enumerate() {
            let origin = self.span.coordinate(0, run);
            let valid = inside(origin, step, length, self.span.input);
            target[..valid.start * channels].fill(0.0);
            target[valid.end * channels..].fill(0.0);
            if valid.is_empty() {
                continue;
            }
            let target = &mut target[valid.start * channels..valid.end * channels];
            let pixels = pixels.part((origin + (valid.start * step) as isize) as usize..pixels.rows, 0..channels);
            let copy = |pixels: Matrix, target: &mut [f32]| match prologue {
                Some(prologue) => prologue.copy(pixels, target),
                None => pixels.copy_to(target, channels),
            };
            if step == 1 {
                copy(pixels.part(0..valid.len(), 0..channels), target);
            } else if !pixels.column_major {
                copy(Matrix::strided(pixels.data, valid.len(), channels, step * pixels.stride), target);
            } else {
                for (index, target) in target.chunks_exact_mut(channels).enumerate() {
                    let planes = pixels.data[index * step..].iter().step_by(pixels.stride);
                    target.iter_mut().zip(planes).for_each(|(target, &value)| *target = value);
                }
                if let Some(prologue) = prologue {
                    prologue.apply(target);
                }
            }
        }
    }
}
