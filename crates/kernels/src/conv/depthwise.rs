//! Depthwise convolution with the usual windows, whose outputs share most of their inputs along a line.
//!
//! A tile is seven or eight neighbours in a line by one vector of channels. For each line of the window it holds that
//! line's weights in registers, and loads each input once for all the outputs that read it: with three taps, 13 loads
//! for 24 multiply-adds, where [`taps`](crate::taps) has 27. A table gives the address of each input, and that of a
//! row of zeros for the padding, so a border takes the same code. So does dilation, where a tile's outputs lie as far
//! apart as the taps.
//!
//! Groups of 2, 4 or 8 channels take the same tile, once for each way of swapping the lanes within a group. So all
//! lanes work, where a matrix product for each group would leave most of them empty.

use crate::matrix::Matrix;
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, Simd, dispatch};
use crate::staging::View;
use crate::tile::{Pointers, Target, each, finish};
use crate::window::{Span, Window};

/// The largest number of lines in a window, over its depth and height.
const MAX_LINES: usize = 9;

/// Whether [`convolve`] has a tile for this window, and lines that fill most of one.
pub(super) fn suits([depth, height, width]: &[Span; 3]) -> bool {
    matches!((width.taps, width.stride, width.dilation), (3 | 5 | 7, 1, _) | (3 | 5, 2, 1))
        && depth.taps * height.taps <= MAX_LINES
        && width.outputs > 4 * width.dilation
}

/// Whether [`convolve`] has a tile for this window with groups of several channels.
pub(super) fn suits_groups(window: &Window) -> bool {
    let [depth, height, width] = window.axes;
    matches!((width.kernel, width.stride, width.dilation), (3, 1 | 2, 1))
        && depth.kernel.saturating_mul(height.kernel) <= MAX_LINES
}

/// `weights` has a row for each tap and each channel of a group.
///
/// # Safety
/// As for [`slide`](crate::taps::slide).
pub(super) unsafe fn convolve(set: InstructionSet, image: Matrix, spans: &[Span; 3], weights: Matrix, target: &Target) {
    assert!(image.rows == spans.iter().map(|span| span.input).product());
    assert!(image.columns == target.columns && weights.columns == target.columns);
    let group = weights.rows / spans.iter().map(|span| span.taps).product::<usize>();
    let job = Job { view: View::unpadded(image, spans), spans, weights, group, target };
    let Span { taps, stride, outputs, dilation, .. } = spans[2];
    let outputs = outputs.div_ceil(dilation);
    macro_rules! with_tile {
        ($taps:literal, $stride:literal, $swaps:literal) => {
            if outputs.div_ceil(7) > outputs.div_ceil(8) {
                with_tile!($taps, $stride, $swaps, 8)
            } else {
                with_tile!($taps, $stride, $swaps, 7)
            }
        };
        ($taps:literal, $stride:literal, $swaps:literal, $pixels:literal) => {{
            const REACH: usize = ($pixels - 1) * $stride + $taps;
            // SAFETY: the sizes were checked, and the caller vouches for the target.
            unsafe { dispatch!(set, |simd| job.run::<_, $taps, $stride, $swaps, $pixels, REACH>(simd)) }
        }};
    }
    match (taps, stride, group) {
        (3, 1, 1) => with_tile!(3, 1, false),
        (3, 2, 1) => with_tile!(3, 2, false),
        (5, 1, 1) => with_tile!(5, 1, false),
        (5, 2, 1) => with_tile!(5, 2, false),
        (7, 1, 1) => with_tile!(7, 1, false, 7),
        (3, 1, _) => with_tile!(3, 1, true),
        (3, 2, _) => with_tile!(3, 2, true),
        _ => unreachable!("no tile suits the window"),
    }
}

struct Job<'a> {
    view: View,
    spans: &'a [Span; 3],
    weights: Matrix<'a>,
    /// The number of channels in a group.
    group: usize,
    target: &'a Target<'a>,
}

/// One line of the window: its first weight, and the inputs that a tile reads under it.
#[derive(Clone, Copy)]
struct Line<const REACH: usize> {
    weights: *const f32,
    inputs: [*const f32; REACH],
}

impl Job<'_> {
    /// A tile of `PIXELS` outputs reads `REACH` inputs of each line.
    #[inline(always)]
    unsafe fn run<
        S: Simd,
        const TAPS: usize,
        const STRIDE: usize,
        const SWAPS: bool,
        const PIXELS: usize,
        const REACH: usize,
    >(
        &self,
        simd: S,
    ) {
        let target = *self.target;
        let channels = self.target.columns;
        let [_, height, width] = *self.spans;
        let group = if SWAPS { self.group } else { 1 };
        let row = self.weights.stride;
        let apart = width.dilation;
        // The outputs of the last tile that lie beyond the line go to `outside`.
        let mut spare = Scratch::filled(2 * channels, 0.0);
        let zeros = spare.as_mut_ptr().cast_const();
        let outside = zeros.wrapping_add(channels);
        let addend = target.addend.map_or(target.output, |(grid, _)| grid);
        let mut lines = [Line { weights: zeros, inputs: [zeros; REACH] }; MAX_LINES];
        for y in 0..height.outputs {
            for x in (0..apart).flat_map(|first| (first..width.outputs).step_by(PIXELS * apart)) {
                let lines = self.locate(y, x, zeros, &mut lines);
                let mut rows = Pointers { outputs: [outside; PIXELS], addends: [outside; PIXELS] };
                each!(pixel in PIXELS, if x + pixel * apart < width.outputs {
                    rows.outputs[pixel] = target.output.at(y, x + pixel * apart);
                    rows.addends[pixel] = addend.at(y, x + pixel * apart);
                });
                macro_rules! tile {
                    ($channel:expr, $lanes:expr) => {
                        // SAFETY: each address in the tables has all the channels.
                        unsafe {
                            let mut sums = [[simd.zero()]; PIXELS];
                            for line in lines {
                                let (mut inputs, mut weights) = ([simd.zero(); REACH], [simd.zero(); TAPS]);
                                each!(at in REACH, inputs[at] = simd.load_up_to(line.inputs[at].add($channel), $lanes));
                                for mask in 0..group {
                                    let first = line.weights.add(mask * row + $channel);
                                    each!(t in TAPS, weights[t] = simd.load_up_to(first.add(t * group * row), $lanes));
                                    each!(p in PIXELS, t in TAPS, {
                                        let input = inputs[p * STRIDE + t];
                                        let input = if SWAPS { simd.swap_lanes(input, mask) } else { input };
                                        sums[p][0] = simd.mul_add(input, weights[t], sums[p][0])
                                    });
                                }
                            }
                            finish(simd, sums, &rows, &target, $channel, $lanes);
                        }
                    };
                }
                for vector in 0..channels / S::LANES {
                    tile!(vector * S::LANES, S::LANES);
                }
                if !channels.is_multiple_of(S::LANES) {
                    tile!(channels - channels % S::LANES, channels % S::LANES);
                }
            }
        }
    }

    /// Fills in the lines that miss the padding, for the tile that starts at this output.
    #[inline(always)]
    fn locate<'l, const REACH: usize>(
        &self,
        y: usize,
        x: usize,
        zeros: *const f32,
        lines: &'l mut [Line<REACH>],
    ) -> &'l [Line<REACH>] {
        let Self { view, spans: [depth, height, width], weights, group, .. } = self;
        let mut count = 0;
        // A planar image was copied only as far as the last output reads.
        let end = (width.coordinate(width.outputs - 1, width.taps - 1) + 1).clamp(0, width.input as isize) as usize;
        let corner = view.grid().at(y, x);
        let left = width.coordinate(x, 0);
        for z_tap in depth.valid_taps(0) {
            for y_tap in height.valid_taps(y) {
                let line = &mut lines[count];
                let tap = (z_tap * height.taps + y_tap) * width.taps;
                line.weights = weights.data[tap * group * weights.stride..].as_ptr();
                let first = corner.wrapping_add(z_tap * view.tap_steps[0] + y_tap * view.tap_steps[1]);
                each!(at in REACH, {
                    let is_inside = (at * width.dilation).wrapping_add_signed(left) < end;
                    line.inputs[at] = if is_inside { first.wrapping_add(at * view.tap_steps[2]) } else { zeros }
                });
                count += 1;
            }
        }
        &lines[..count]
    }
}
