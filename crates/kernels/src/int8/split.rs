//! Keeps AVX2's product of bytes exact. It saturates only if two neighbouring weights sum to more than 128 either way,
//! and their inputs to more than 256. A panel with few such weights is split in two. With many, both the panel and the
//! inputs are widened to 16 bits first.

use super::lanes::{LANES, Lanes};
use crate::Scratch;

#[inline(always)]
pub(super) fn widen_inputs(inputs: &[u8]) -> Scratch<u16> {
    let mut wide = Scratch::new(inputs.len());
    for (wide, &byte) in wide.iter_mut().zip(inputs) {
        *wide = u16::from(byte);
    }
    wide
}

/// A panel as the sum of two that cannot saturate: one that is full, and a list of the few halves of vectors that remain.
///
/// A half with a large pair keeps its even bytes in the first, and its odd ones go to the second.
#[derive(Clone, Copy)]
pub(super) struct Split<'a> {
    pub small: &'a [i32],
    /// Each half's list. An entry has the offset of its inputs in a window, and its position in the panel.
    pub rest: [&'a [[usize; 2]]; 2],
}

/// The memory of a panel that is split or widened.
pub(super) struct ExactPanel {
    words: Scratch<i32>,
    rest: Scratch<[usize; 2]>,
    /// The lengths of the two lists in `rest`.
    counts: [usize; 2],
}

impl ExactPanel {
    /// For panels of this many vectors.
    pub(super) fn new(length: usize) -> Self {
        Self { words: Scratch::new(2 * length * LANES), rest: Scratch::new(2 * length), counts: [0; 2] }
    }

    /// Widens the panel that `weights` starts with. Each vector becomes two, as [`Lanes::to_pairs`] gives them.
    #[inline(always)]
    pub(super) fn widen<L: Lanes>(&mut self, lanes: L, weights: &[i32]) -> &[i32] {
        let targets = self.words.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>().0;
        for (vector, [first, second]) in weights.as_chunks::<LANES>().0.iter().zip(targets) {
            let pairs = lanes.to_pairs(lanes.read(vector));
            lanes.write(first, pairs[0]);
            lanes.write(second, pairs[1]);
        }
        &self.words
    }

    /// Splits the panel that `weights` starts with, whose runs start at these offsets in a window.
    ///
    /// Returns false if so much remains that widening is quicker.
    #[inline(always)]
    pub(super) fn split<L: Lanes>(&mut self, lanes: L, weights: &[i32], runs: &[usize]) -> bool {
        let length = self.rest.len() / 2;
        let words = length / runs.len();
        let (first, second) = self.rest.split_at_mut(length);
        let vectors = weights.as_chunks::<LANES>().0.chunks(words);
        let targets = self.words.as_chunks_mut::<LANES>().0.chunks_mut(words);
        let mut counts = [0; 2];
        let mut position = 0;
        for ((run, vectors), targets) in runs.iter().zip(vectors).zip(targets) {
            for (word, (vector, target)) in vectors.iter().zip(targets).enumerate() {
                let (small, is_large) = lanes.make_small(lanes.read(vector));
                lanes.write(target, small);
                // An entry is always written and then perhaps kept, since a branch here could not be predicted.
                first[counts[0]] = [run + 4 * word, position];
                second[counts[1]] = [run + 4 * word, position];
                counts = [counts[0] + usize::from(is_large[0]), counts[1] + usize::from(is_large[1])];
                position += LANES;
            }
        }
        self.counts = counts;
        2 * (counts[0] + counts[1]) <= length
    }

    /// What [`Self::split`] made.
    #[inline(always)]
    pub(super) fn parts(&self) -> Split<'_> {
        let (first, second) = self.rest.split_at(self.rest.len() / 2);
        Split { small: &self.words, rest: [&first[..self.counts[0]], &second[..self.counts[1]]] }
    }
}
