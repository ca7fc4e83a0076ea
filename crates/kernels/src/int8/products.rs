//! The inner loops of a dense layer's tile. All but [`Plain`] are for a CPU that saturates, and take one panel.

use super::lanes::{LANES, Lanes, ODD_BYTES, array};
use super::split::Split;

const CACHE_LINE: usize = 64;

/// What a tile of `R` pixels multiplies.
pub(super) struct Operands<'a, const R: usize> {
    pub source: &'a [u8],
    /// Where in `source` each pixel's window starts.
    pub starts: [usize; R],
    /// Where each run starts in a window.
    pub runs: &'a [usize],
    /// The length of a run.
    pub words: usize,
    /// The panels from the tile's first on.
    pub weights: &'a [i32],
}

/// Walks over weights that will be needed soon.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    pub next: *const u8,
    /// The bytes to move on for each word of a run.
    pub step: usize,
}

impl Prefetch {
    #[inline(always)]
    fn advance<L: Lanes>(&mut self, lanes: L, words: usize) {
        lanes.prefetch(self.next);
        self.next = self.next.wrapping_add(words * self.step);
    }
}

pub(super) trait Product: Copy {
    /// Adds the products of the windows and `N` panels to the sums.
    ///
    /// # Safety
    /// Every run of every window must be readable in whole words, and so must the panels.
    unsafe fn add<L: Lanes, const R: usize, const N: usize>(
        self,
        lanes: L,
        operands: Operands<'_, R>,
        sums: &mut [[L::Ints; N]; R],
        ahead: &mut Prefetch,
    );
}

/// The word at `address`, in every lane.
///
/// # Safety
/// Four bytes must be readable.
#[inline(always)]
unsafe fn broadcast<L: Lanes, T>(lanes: L, address: *const T) -> L::Ints {
    // SAFETY: this is the caller's promise.
    lanes.splat(unsafe { address.cast::<i32>().read_unaligned() })
}

/// Takes any operands as they are.
#[derive(Clone, Copy)]
pub(super) struct Plain;

impl Product for Plain {
    #[inline(always)]
    unsafe fn add<L: Lanes, const R: usize, const N: usize>(
        self,
        lanes: L,
        Operands { source, starts, runs, words, weights }: Operands<'_, R>,
        sums: &mut [[L::Ints; N]; R],
        ahead: &mut Prefetch,
    ) {
        let panel = runs.len() * words * LANES;
        let mut weights = weights.as_ptr();
        // SAFETY: the caller vouches for the windows and the panels.
        unsafe {
            let windows = array!(|row in R| source.as_ptr().add(starts[row]));
            for &run in runs {
                for word in 0..words {
                    let quads = array!(|vector in N| lanes.signed(lanes.load(weights.add(vector * panel))));
                    weights = weights.add(LANES);
                    ahead.advance(lanes, 1);
                    for (sums, window) in sums.iter_mut().zip(windows) {
                        let inputs = lanes.unsigned(broadcast(lanes, window.add(run + 4 * word)));
                        for (sum, &quads) in sums.iter_mut().zip(&quads) {
                            *sum = lanes.dot(*sum, inputs, quads);
                        }
                    }
                }
            }
        }
    }
}

/// For inputs with the headroom to sum two words in 16 bits.
#[derive(Clone, Copy)]
pub(super) struct Quads;

impl Product for Quads {
    #[inline(always)]
    unsafe fn add<L: Lanes, const R: usize, const N: usize>(
        self,
        lanes: L,
        Operands { source, starts, runs, words, weights }: Operands<'_, R>,
        sums: &mut [[L::Ints; N]; R],
        ahead: &mut Prefetch,
    ) {
        let mut weights = weights.as_ptr();
        // SAFETY: the caller vouches for the windows and the panel.
        unsafe {
            let windows = array!(|row in R| source.as_ptr().add(starts[row]));
            for &run in runs {
                for offset in (0..words / 2).map(|pair| run + 8 * pair) {
                    let quads = [lanes.load(weights), lanes.load(weights.add(LANES))];
                    weights = weights.add(2 * LANES);
                    ahead.advance(lanes, 2);
                    for (sums, window) in sums.iter_mut().zip(windows) {
                        let inputs = [broadcast(lanes, window.add(offset)), broadcast(lanes, window.add(offset + 4))];
                        sums[0] = lanes.dot_two_small(sums[0], inputs, quads);
                    }
                }
            }
        }
    }
}

impl Product for Split<'_> {
    #[inline(always)]
    unsafe fn add<L: Lanes, const R: usize, const N: usize>(
        self,
        lanes: L,
        Operands { source, starts, runs, words, weights }: Operands<'_, R>,
        sums: &mut [[L::Ints; N]; R],
        ahead: &mut Prefetch,
    ) {
        let mut small = self.small.as_ptr();
        // SAFETY: the caller vouches for the windows and the panel.
        unsafe {
            let windows = array!(|row in R| source.as_ptr().add(starts[row]));
            for &run in runs {
                for offset in (0..words).map(|word| run + 4 * word) {
                    let quads = lanes.load(small);
                    small = small.add(LANES);
                    ahead.advance(lanes, 1);
                    for (sums, window) in sums.iter_mut().zip(windows) {
                        sums[0] = lanes.dot_small(sums[0], broadcast(lanes, window.add(offset)), quads);
                    }
                }
            }
            macro_rules! add_rest {
                ($half:literal) => {
                    for &[offset, position] in self.rest[$half] {
                        let quads = lanes.and(lanes.load(weights.as_ptr().add(position)), lanes.splat(ODD_BYTES));
                        for (sums, window) in sums.iter_mut().zip(windows) {
                            sums[0] = lanes.dot_half($half, sums[0], broadcast(lanes, window.add(offset)), quads);
                        }
                    }
                };
            }
            add_rest!(0);
            add_rest!(1);
        }
    }
}

/// The source and the panel in 16 bits. Only the part of the source that the windows cover is readable.
#[derive(Clone, Copy)]
pub(super) struct Wide<'a> {
    pub source: *const u16,
    pub weights: &'a [i32],
    /// The pairs in a run, without one that only fills its last word.
    pub pairs: usize,
}

impl Product for Wide<'_> {
    #[inline(always)]
    unsafe fn add<L: Lanes, const R: usize, const N: usize>(
        self,
        lanes: L,
        Operands { starts, runs, words, .. }: Operands<'_, R>,
        sums: &mut [[L::Ints; N]; R],
        ahead: &mut Prefetch,
    ) {
        let windows = array!(|row in R| self.source.wrapping_add(starts[row]));
        for (index, &run) in runs.iter().enumerate() {
            let mut weights = self.weights.as_ptr().wrapping_add(index * 2 * words * LANES);
            (0..words * ahead.step).step_by(CACHE_LINE).for_each(|byte| lanes.prefetch(ahead.next.wrapping_add(byte)));
            ahead.next = ahead.next.wrapping_add(words * ahead.step);
            for offset in (0..self.pairs).map(|pair| run + 2 * pair) {
                // SAFETY: the caller vouches for the windows and the panel.
                unsafe {
                    let pairs = lanes.load(weights);
                    weights = weights.add(LANES);
                    for (sums, window) in sums.iter_mut().zip(windows) {
                        sums[0] = lanes.dot_pairs(sums[0], broadcast(lanes, window.add(offset)), pairs);
                    }
                }
            }
        }
    }
}
