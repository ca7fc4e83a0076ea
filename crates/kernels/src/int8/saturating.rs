//! Dense layers on a CPU whose quickest product of bytes saturates, which is AVX2 without VNNI.
//!
//! That product serves the tiles whose inputs have [`Headroom`]. For the others, each panel is first split or widened,
//! as an [`ExactPanel`]. The sums of a column go through the first cache, so each loop has the registers to itself.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Layout;
use super::column::{Block, Column};
use super::headroom::{Headroom, Survey};
use super::lanes::{LANES, Lanes, array};
use super::products::{Operands, Plain, Prefetch, Product, Quads, Wide};
use super::split::{ExactPanel, Split, widen_inputs};
use crate::Scratch;

const ROWS: usize = 4;
/// With fewer tiles that need it, splitting or widening a panel costs more than it saves.
const MIN_PREPARED_TILES: usize = 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    /// Its first pixel in the block.
    first: usize,
    /// Rows past the block's end repeat its last pixel.
    starts: [usize; ROWS],
}

/// What the columns of a block share.
pub(super) struct Saturating<'a> {
    /// The part of the block's source that its windows cover, where that starts, and its copy in 16 bits.
    inputs: &'a [u8],
    offset: usize,
    wide_inputs: Option<Scratch<u16>>,
    panel: Option<ExactPanel>,
    sums: Scratch<i32>,
    /// The tiles in the order of their headroom, and where those of each headroom end.
    tiles: Scratch<Tile>,
    ends: [usize; 3],
}

/// The headroom of each tile. It is none for all if few have any.
#[inline(always)]
fn find_headroom<L: Lanes>(lanes: L, layout: Layout, block: &Block<'_>, span: Range<usize>) -> Scratch<u8> {
    let mut tiles = Scratch::filled(block.starts.len().div_ceil(ROWS), Headroom::None as u8);
    let run_length = layout.runs().1;
    let most = match (run_length | layout.inputs).trailing_zeros() {
        0 => return tiles,
        1 | 2 => Headroom::Pairs,
        _ => Headroom::Quads,
    };
    let Some(survey) = Survey::new(lanes, &block.source[span.clone()]) else { return tiles };
    let length = (layout.groups - 1) * run_length + run_length.next_multiple_of(4);
    for (starts, tile) in block.starts.chunks(ROWS).zip(&mut *tiles) {
        let mut least = most;
        for start in starts.iter().map(|start| start - span.start) {
            for run in block.runs {
                least = survey.of(start + run..start + run + length).min(least);
            }
        }
        *tile = least as u8;
    }
    tiles
}

impl<'a> Saturating<'a> {
    /// `span` is the part of the block's source that its windows cover.
    #[inline(always)]
    pub(super) fn new<L: Lanes>(lanes: L, layout: Layout, block: &Block<'a>, span: Range<usize>) -> Self {
        let pixels = block.starts.len();
        let mut tiles = Scratch::new(pixels.div_ceil(ROWS));
        let sums = Scratch::new(tiles.len() * ROWS * LANES);
        let headroom = find_headroom(lanes, layout, block, span.clone());
        let mut ends = [0; 3];
        let mut count = 0;
        for (kind, end) in (0..).zip(&mut ends) {
            for first in (0..pixels).step_by(ROWS).filter(|first| headroom[first / ROWS] == kind) {
                tiles[count] =
                    Tile { first, starts: array!(|row in ROWS| block.starts[(first + row).min(pixels - 1)]) };
                count += 1;
            }
            *end = count;
        }
        drop(headroom);
        let panel = (ends[0] >= MIN_PREPARED_TILES).then(|| ExactPanel::new(layout.panel_length()));
        Self { offset: span.start, inputs: &block.source[span], wide_inputs: None, panel, sums, tiles, ends }
    }

    /// Gives each tile the quickest product that is exact for it. The column's source lies `shift` bytes into the block's.
    ///
    /// # Safety
    /// As for [`Column::run`], with one panel.
    #[inline(always)]
    pub(super) unsafe fn run<L: Lanes>(&mut self, lanes: L, column: &Column<'_>, shift: usize) {
        let Column { job, weights, .. } = *column;
        let (large, rest) = self.tiles.split_at(self.ends[0]);
        let (pairs, quads) = rest.split_at(self.ends[1] - self.ends[0]);
        if let Some(panel) = &mut self.panel
            && self.wide_inputs.is_none()
            && !panel.split(lanes, weights, column.block.runs)
        {
            self.wide_inputs = Some(widen_inputs(self.inputs));
        }

        let words = job.layout.panel_length() / column.block.runs.len();
        let mut pass = Pass { column, words, ahead: column.prefetch(1, self.tiles.len()), sums: &mut self.sums };
        // SAFETY: this is the caller's promise, and each product's operands are this column's.
        unsafe {
            pass.add(lanes, Quads, quads);
            pass.add(lanes, Split { small: weights, rest: [&[]; 2] }, pairs);
            match (&mut self.panel, &self.wide_inputs) {
                (Some(panel), Some(inputs)) => {
                    let source = inputs[shift..].as_ptr().wrapping_sub(self.offset);
                    let pairs = job.layout.runs().1.div_ceil(2);
                    pass.add(lanes, Wide { source, weights: panel.widen(lanes, weights), pairs }, large);
                }
                (Some(panel), None) => pass.add(lanes, panel.parts(), large),
                (None, _) => pass.add(lanes, Plain, large),
            }
            let sums = &self.sums.as_chunks().0[..column.block.pixels.len()];
            job.epilogue.store_column(lanes, sums, column.centered, column.block.pixels.start, column.channels.clone());
        }
    }
}

/// Sums the products of one column.
struct Pass<'a> {
    column: &'a Column<'a>,
    words: usize,
    ahead: Prefetch,
    sums: &'a mut [i32],
}

impl Pass<'_> {
    /// # Safety
    /// As for [`Product::add`], for each tile.
    #[inline(always)]
    unsafe fn add<L: Lanes>(&mut self, lanes: L, product: impl Product, tiles: &[Tile]) {
        let pixels = self.column.block.starts.len();
        let is_short = tiles.last().is_some_and(|last| pixels - last.first <= 2);
        let (whole, short) = tiles.split_at(tiles.len() - usize::from(is_short));
        // SAFETY: this is the caller's promise.
        unsafe {
            if !whole.is_empty() {
                self.add_rows::<L, ROWS>(lanes, product, whole);
            }
            if is_short {
                self.add_rows::<L, 2>(lanes, product, short);
            }
        }
    }

    /// # Safety
    /// As for [`Self::add`].
    #[inline(never)]
    unsafe fn add_rows<L: Lanes, const R: usize>(&mut self, lanes: L, product: impl Product, tiles: &[Tile]) {
        lanes.enter(
            #[inline(always)]
            || {
                let Block { source, runs, .. } = self.column.block;
                let weights = self.column.weights;
                let words = self.words;
                let mut ahead = self.ahead;
                for tile in tiles {
                    let mut sums = [[lanes.splat(0)]; R];
                    let operands =
                        Operands { source, starts: array!(|row in R| tile.starts[row]), runs, words, weights };
                    // SAFETY: this is the caller's promise.
                    unsafe { product.add(lanes, operands, &mut sums, &mut ahead) };
                    let target = &mut self.sums[tile.first * LANES..][..R * LANES];
                    for (target, [sum]) in target.as_chunks_mut::<LANES>().0.iter_mut().zip(sums) {
                        lanes.write(target, sum);
                    }
                }
                self.ahead = ahead;
            },
        );
    }
}
