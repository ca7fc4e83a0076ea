//! Convolution whose taps mostly fall on the padding, as those of a widely dilated window do on a small image.
//!
//! Each tap is a matrix product of its own, over only the rectangle of outputs for which it lies inside the image.

use std::ops::Range;

use super::{PackedConv, Source};
use crate::epilogue::Activation;
use crate::matrix::Matrix;
use crate::product::Runs;
use crate::staging::View;
use crate::tile::{Grid, Target};
use crate::weights::Panels;
use crate::window::{Span, inside};

/// With fewer channels, a tap's product is too short to repay a pass over the output.
const MIN_CHANNELS: usize = 64;

/// The outputs for which a tap lies inside the image.
fn outputs_of(span: &Span, tap: usize) -> Range<usize> {
    inside(span.coordinate(0, tap), span.stride, span.outputs, span.input)
}

impl PackedConv {
    /// Whether so many taps fall on the padding that [`Self::run_by_taps`] is quicker.
    pub(super) fn skips_padding(&self, source: Source, spans: &[Span; 3]) -> bool {
        let is_plain = self.filter.groups == 1 && source.prologue.is_none() && !source.image.column_major;
        if !is_plain || source.image.columns < MIN_CHANNELS || spans.iter().all(|span| span.dilation == 1) {
            return false;
        }
        let useful = |span: &Span| (0..span.taps).map(|tap| outputs_of(span, tap).len()).sum::<usize>();
        let all = |span: &Span| span.taps * span.outputs;
        8 * spans.iter().map(useful).product::<usize>() < 7 * spans.iter().map(all).product::<usize>()
    }

    /// # Safety
    /// As for [`Self::run_phase`].
    pub(super) unsafe fn run_by_taps(
        &self,
        image: Matrix,
        spans: &[Span; 3],
        weights: Panels,
        channels: Range<usize>,
        target: &Target,
    ) {
        let packing = self.packing;
        let view = View::unpadded(image, spans);
        let sources = image.columns;
        let counts = spans.map(|span| span.taps);
        let depth = counts.iter().product::<usize>() * sources;
        // A product of no depth applies only the target's epilogue.
        // SAFETY: nothing is read, and the caller vouches for the target.
        let finish = |target: &Target| unsafe { packing.multiply(view.grid(), Runs::contiguous(0), weights, target) };
        for panel in 0..packing.panels(channels.len()) {
            let columns = packing.columns(panel..panel + 1, channels.len());
            let width = packing.padded(columns.len());
            let weights = weights.skip(depth * (channels.start + columns.start));
            let whole = target.columns(columns);
            let adding =
                Target { bias: None, addend: Some((whole.output, 1.0)), activation: Activation::None, ..whole };
            finish(&Target { activation: Activation::None, ..whole });
            for (index, tap) in super::positions(counts).enumerate() {
                let [planes, lines, positions] = std::array::from_fn(|axis| outputs_of(&spans[axis], tap[axis]));
                if planes.is_empty() || lines.is_empty() || positions.is_empty() {
                    continue;
                }
                let corner = Grid { start: view.grid().at(lines.start, positions.start), ..view.grid() };
                let input = corner.shifted((0..3).map(|axis| tap[axis] * view.tap_steps[axis]).sum());
                let part = adding.lattice([lines.start, positions.start], [1, 1], [lines.len(), positions.len()]);
                // SAFETY: the tap lies inside the image for these outputs, which are a part of the target.
                unsafe {
                    packing.multiply(input, Runs::contiguous(sources), weights.skip(index * sources * width), &part)
                };
            }
            finish(&Target { activation: whole.activation, ..adding });
        }
    }
}
