//! The geometry of a window that slides over an image.

use std::ops::Range;

/// One spatial axis. Tap `t` of output `o` reads input `o * stride + t * dilation - pad`, if that exists.
///
/// The padding at the far end is implied by the size of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the first input. A negative pad skips inputs.
    pub pad: isize,
}

impl Axis {
    /// The axis that an image of fewer dimensions lacks.
    pub const UNIT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad: 0 };

    /// The inputs that `output` reads, in the order of its taps.
    #[inline]
    pub fn inputs(&self, output: usize) -> std::iter::StepBy<Range<usize>> {
        let span = self.span(output..output + 1);
        let taps = span.valid_taps(0);
        let first = span.coordinate(0, taps.start).max(0) as usize;
        (first..first + taps.len() * self.dilation).step_by(self.dilation)
    }

    #[inline]
    pub(crate) fn span(&self, outputs: Range<usize>) -> Span {
        Span {
            input: self.input,
            outputs: outputs.len(),
            taps: self.kernel,
            stride: self.stride,
            dilation: self.dilation,
            origin: (outputs.start * self.stride) as isize - self.pad,
        }
    }

    /// Whether each output reads just the input at its own position.
    fn is_pointwise(&self) -> bool {
        self.kernel == 1 && self.stride == 1 && self.pad == 0 && self.input == self.output
    }
}

/// A sliding window along the depth, the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub(crate) axes: [Axis; 3],
}

impl Window {
    /// A window over the last `axes.len()` of the three axes.
    ///
    /// # Panics
    /// If there are more than three, or a kernel, stride or dilation is zero, or the coordinates would overflow.
    pub fn new(axes: &[Axis]) -> Self {
        let mut all = [Axis::UNIT; 3];
        all[3 - axes.len()..].copy_from_slice(axes);
        for axis in &all {
            assert!(axis.kernel > 0 && axis.stride > 0 && axis.dilation > 0, "{axis:?} is no window");
            let parts = [axis.output.saturating_mul(axis.stride), axis.kernel.saturating_mul(axis.dilation)];
            assert!(parts.into_iter().chain([axis.input, axis.pad.unsigned_abs()]).all(|part| part <= usize::MAX / 8));
        }
        Self { axes: all }
    }

    /// A window with one output, which reads all of `pixels` inputs.
    pub fn global(pixels: usize) -> Self {
        Self::new(&[Axis { input: pixels, kernel: pixels.max(1), ..Axis::UNIT }])
    }

    pub fn axes(&self) -> &[Axis; 3] {
        &self.axes
    }

    fn product(&self, size: impl Fn(&Axis) -> usize) -> usize {
        self.axes.iter().map(size).fold(1, usize::saturating_mul)
    }

    pub fn input_pixels(&self) -> usize {
        self.product(|axis| axis.input)
    }

    pub fn output_pixels(&self) -> usize {
        self.product(|axis| axis.output)
    }

    pub fn taps(&self) -> usize {
        self.product(|axis| axis.kernel)
    }

    /// Whether the only output reads each input once, and no padding.
    pub fn is_global(&self) -> bool {
        self.axes.iter().all(|axis| (axis.output, axis.pad, axis.kernel, axis.dilation) == (1, 0, axis.input, 1))
    }

    pub(crate) fn is_pointwise(&self) -> bool {
        self.axes.iter().all(Axis::is_pointwise)
    }

    /// A pointwise window over one line of pixels.
    pub(crate) fn pointwise(pixels: usize) -> Self {
        Self::new(&[Axis { input: pixels, output: pixels, ..Axis::UNIT }])
    }
}

/// An axis as one block of outputs sees it. Tap `t` of its output `o` reads `origin + o * stride + t * dilation`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub input: usize,
    pub outputs: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub origin: isize,
}

/// Which of the `count` coordinates `first`, `first + step` and so on lie in `0..size`.
#[inline]
pub(crate) fn inside(first: isize, step: usize, count: usize, size: usize) -> Range<usize> {
    let reaching = |bound: isize| {
        let distance = (bound - first).max(0) as usize;
        count.min(if step == 1 { distance } else { distance.div_ceil(step) })
    };
    reaching(0)..reaching(size as isize)
}

impl Span {
    #[inline]
    pub(crate) fn coordinate(&self, output: usize, tap: usize) -> isize {
        self.origin + (output * self.stride + tap * self.dilation) as isize
    }

    /// From the first coordinate that is read to the last, padding included.
    pub(crate) fn reach(&self) -> usize {
        (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    pub(crate) fn needs_padding(&self) -> bool {
        self.origin < 0 || self.origin as usize + self.reach() > self.input
    }

    #[inline]
    pub(crate) fn valid_taps(&self, output: usize) -> Range<usize> {
        inside(self.coordinate(output, 0), self.dilation, self.taps, self.input)
    }

    /// Groups the outputs by the taps that miss the padding: the interior is one group, and the borders several.
    pub(crate) fn regions(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let last_tap = self.taps.saturating_sub(1);
        let interior_end = inside(self.coordinate(0, last_tap), self.stride, self.outputs, self.input).end;
        let mut next = 0;
        std::iter::from_fn(move || {
            let first = Some(next).filter(|&first| first < self.outputs)?;
            let taps = self.valid_taps(first);
            next = if taps.len() == self.taps { interior_end.max(first + 1) } else { first + 1 };
            while self.dilation > 1 && next < self.outputs && self.valid_taps(next) == taps {
                next += 1;
            }
            Some((first..next, taps))
        })
    }
}
