//! Finds how many products of a tile's inputs can be summed in 16 bits, whatever the weights are.
//!
//! Inputs that sum to no more than 256 are safe. After a ReLU most are far smaller, so AVX2 can take its quickest way
//! nearly everywhere and still be exact.

use std::ops::Range;

use super::lanes::Lanes;
use crate::Scratch;

/// The inputs that are judged together.
pub(super) const CHUNK: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Headroom {
    None,
    /// Two neighbours.
    Pairs,
    /// A pair, and the same pair of the next word.
    Quads,
}

/// The headroom of any part of some inputs. For quads, the part must start a multiple of eight bytes into them.
pub(super) struct Survey {
    /// For each chunk, how many of those before it have less than pairs, and less than quads.
    counts: Scratch<[u32; 2]>,
}

impl Survey {
    /// `None` if so many inputs are large that few tiles will be free of them.
    #[inline(always)]
    pub(super) fn new<L: Lanes>(lanes: L, inputs: &[u8]) -> Option<Self> {
        let (chunks, rest) = inputs.as_chunks::<CHUNK>();
        let mut last = [0; CHUNK];
        last[..rest.len()].copy_from_slice(rest);
        let mut counts = Scratch::new(chunks.len() + 2);
        let mut total = [0; 2];
        counts[0] = total;
        for (index, count) in counts[1..].iter_mut().enumerate() {
            let headroom = lanes.headroom(chunks.get(index).unwrap_or(&last));
            total[0] += u32::from(headroom < Headroom::Pairs);
            total[1] += u32::from(headroom < Headroom::Quads);
            *count = total;
            if total[0] as usize > 16 + index / 8 {
                return None;
            }
        }
        Some(Self { counts })
    }

    #[inline(always)]
    pub(super) fn of(&self, part: Range<usize>) -> Headroom {
        let before = self.counts[part.start / CHUNK];
        let after = self.counts[part.end.div_ceil(CHUNK)];
        if before[1] == after[1] {
            Headroom::Quads
        } else if before[0] == after[0] {
            Headroom::Pairs
        } else {
            Headroom::None
        }
    }
}
