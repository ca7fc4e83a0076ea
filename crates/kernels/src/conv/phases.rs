//! A transposed convolution as several ordinary ones.
//!
//! With a stride `s`, the outputs `p`, `p + s`, `p + 2s` and so on all meet the same taps. Such a *phase* is a
//! convolution of stride one with those taps in reverse, so no multiplication is spent on inserted zeros. An ordinary
//! convolution has a single phase.

use std::ops::Range;

use crate::window::{Axis, Span};

/// The taps of one axis, sorted into the classes that phases use. Class `c` holds taps `c`, `c + period` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TapClasses {
    pub kernel: usize,
    period: usize,
    reversed: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Phase {
    /// The first output, counted from the start of the block, and the distance to the next.
    pub first: usize,
    pub step: usize,
    pub class: usize,
    /// The span has no taps if the kernel skips these outputs.
    pub span: Span,
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl TapClasses {
    pub(super) fn new(axis: &Axis, transposed: bool) -> Self {
        let period = if transposed { axis.stride / greatest_common_divisor(axis.stride, axis.dilation) } else { 1 };
        Self { kernel: axis.kernel, period, reversed: transposed }
    }

    pub(super) fn count(&self) -> usize {
        self.period.min(self.kernel)
    }

    pub(super) fn taps(&self, class: usize) -> usize {
        (self.kernel - class).div_ceil(self.period)
    }

    pub(super) fn taps_before(&self, class: usize) -> usize {
        (0..class).map(|earlier| self.taps(earlier)).sum()
    }

    /// The position in the kernel of tap `index` of a class.
    pub(super) fn tap(&self, class: usize, index: usize) -> usize {
        class + self.period * if self.reversed { self.taps(class) - 1 - index } else { index }
    }

    /// The phases that together compute `outputs`.
    pub(super) fn phases(self, axis: Axis, outputs: Range<usize>) -> impl Iterator<Item = Phase> {
        let step = if self.reversed { axis.stride } else { 1 };
        (0..step.min(outputs.len())).map(move |first| {
            if !self.reversed {
                return Phase { first, step, class: 0, span: axis.span(outputs.clone()) };
            }
            let padded = (outputs.start + first) as isize + axis.pad;
            let residue = padded.rem_euclid(step as isize) as usize;
            let found = (0..self.count()).find(|class| class * axis.dilation % step == residue);
            let class = found.unwrap_or(0);
            let span = Span {
                input: axis.output,
                outputs: (outputs.len() - first).div_ceil(step),
                taps: found.map_or(0, |class| self.taps(class)),
                stride: 1,
                dilation: self.period * axis.dilation / step,
                origin: (padded - (self.tap(class, 0) * axis.dilation) as isize) / step as isize,
            };
            Phase { first, step, class, span }
        })
    }
}
