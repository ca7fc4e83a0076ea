//! Vectors of `i32`, with the few operations that the integer kernels need.

use std::array::from_fn;

use super::Rounding;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Vnni};

/// Operations on vectors of 32-bit integers. Holding a value of the type proves that the CPU has the instructions. Sums
/// wrap, and never saturate.
pub(super) trait Lanes: Copy + Send + Sync {
    type Vector: Copy;

    const LANES: usize;
    /// The number of products that [`Lanes::dot`] adds to each lane: four of bytes, or two of 16-bit integers.
    const DEPTH: usize;
    /// The width in vectors of the widest tile that fits the registers beside its operands.
    const TILE_VECTORS: usize;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: i32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds the products of the `DEPTH` parts of each lane. Those of `inputs` are unsigned bytes, even if widened.
    fn dot(self, sums: Self::Vector, inputs: Self::Vector, weights: Self::Vector) -> Self::Vector;
    /// [`Lanes::dot`] for two signed 16-bit parts.
    fn dot_pairs(self, sums: Self::Vector, inputs: Self::Vector, weights: Self::Vector) -> Self::Vector;

    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(self, source: *const i32) -> Self::Vector;

    /// Puts each of `count` bytes in a lane of its own.
    ///
    /// # Safety
    /// `count` must be at most `LANES`, and that many bytes readable.
    unsafe fn widen(self, source: *const u8, count: usize) -> Self::Vector;

    /// Rounds as many lanes as fit to the start of `target`.
    fn round(self, sums: Self::Vector, rounding: Rounding, target: &mut [u8]);
}

/// Plain arrays, which the compiler vectorises as it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Portable;

impl Lanes for Portable {
    type Vector = [i32; 8];

    const LANES: usize = 8;
    const DEPTH: usize = 2;
    const TILE_VECTORS: usize = 1;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: i32) -> Self::Vector {
        [value; 8]
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(always)]
    fn dot(self, sums: Self::Vector, inputs: Self::Vector, weights: Self::Vector) -> Self::Vector {
        self.dot_pairs(sums, inputs, weights)
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Self::Vector, inputs: Self::Vector, weights: Self::Vector) -> Self::Vector {
        let pair = |a: i32, b: i32| (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a >> 16) * (b >> 16));
        from_fn(|lane| sums[lane].wrapping_add(pair(inputs[lane], weights[lane])))
    }

    #[inline(always)]
    unsafe fn load(self, source: *const i32) -> Self::Vector {
        // SAFETY: the caller vouches for the values.
        unsafe { source.cast::<Self::Vector>().read() }
    }

    #[inline(always)]
    unsafe fn widen(self, source: *const u8, count: usize) -> Self::Vector {
        // SAFETY: the caller vouches for `count` bytes.
        from_fn(|lane| if lane < count { unsafe { source.add(lane).read() }.into() } else { 0 })
    }

    #[inline(always)]
    fn round(self, sums: Self::Vector, rounding: Rounding, target: &mut [u8]) {
        target.iter_mut().zip(sums).for_each(|(target, sum)| *target = rounding.apply(sum as f32));
    }
}

/// The integer instructions that go with an [`crate::InstructionSet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Vnni(Vnni),
}

impl Choice {
    pub(super) fn current() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(choice) = super::x86::choose(crate::InstructionSet::current()) {
            return choice;
        }
        Self::Portable(Portable)
    }
}

/// Evaluates an expression with `$lanes` bound to the token of a [`Choice`].
macro_rules! with_lanes {
    ($choice:expr, |$lanes:ident| $body:expr) => {
        match $choice {
            Choice::Portable($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2($lanes) => $body,
            #[cfg(target_arch = "x86_64")]
            Choice::Vnni($lanes) => $body,
        }
    };
}
pub(super) use with_lanes;
