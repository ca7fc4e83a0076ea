//! Instruction sets as tokens, and the choice between them at run time.
//!
//! A kernel is a function generic over [`Simd`]. It must be `#[inline(always)]`, as must all that it calls, because
//! code gets the wider instructions only by being inlined into [`Simd::enter`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::cell::Cell;
use std::sync::Once;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::avx512::{Avx512, Bf16Products};
use crate::parallel::with_setting;

/// Operations on vectors of `f32`. Holding a value of the type proves that the CPU has the instructions.
pub(crate) trait Simd: Copy + Send + Sync {
    type Vector: Copy;

    const LANES: usize;
    /// The width in vectors of the widest six-row tile that fits the registers beside its operands.
    const TILE_VECTORS: usize;
    /// The side of the block that [`Simd::transpose_square`] moves.
    const SQUARE: usize;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused where the CPU can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The smaller value, or `b` if either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The larger value, or `b` if either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The larger value, or NaN if either is NaN. A running maximum should be `b`.
    fn max_or_nan(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn abs(self, a: Self::Vector) -> Self::Vector;
    /// `magnitude`, which must not be negative, with the sign of `sign`.
    fn with_sign(self, magnitude: Self::Vector, sign: Self::Vector) -> Self::Vector;
    /// `if a < b { then } else { otherwise }` in each lane.
    fn select_less(self, a: Self::Vector, b: Self::Vector, then: Self::Vector, otherwise: Self::Vector)
    -> Self::Vector;
    /// Moves the lowest bits of each lane into its exponent field.
    fn shift_to_exponent(self, a: Self::Vector) -> Self::Vector;
    /// Widens the first of the two bfloat16 values in each lane.
    fn first_of_pairs(self, a: Self::Vector) -> Self::Vector;
    /// Widens the second of the two bfloat16 values in each lane.
    fn second_of_pairs(self, a: Self::Vector) -> Self::Vector;
    /// Lane `i` takes the value of lane `i ^ mask`. The mask must be less than `LANES`.
    fn swap_lanes(self, a: Self::Vector, mask: usize) -> Self::Vector;
    fn sum_lanes(self, a: Self::Vector) -> f32;
    /// The largest lane. If there is a NaN among them, the result is unspecified.
    fn max_lanes(self, a: Self::Vector) -> f32;

    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(self, source: *const f32) -> Self::Vector;

    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, target: *mut f32, value: Self::Vector);

    /// Loads `count` values and sets the other lanes to zero.
    ///
    /// # Safety
    /// `count` must be less than `LANES`, and that many values readable.
    unsafe fn load_partial(self, source: *const f32, count: usize) -> Self::Vector;

    /// # Safety
    /// `count` must be less than `LANES`, and that many values writable.
    unsafe fn store_partial(self, target: *mut f32, value: Self::Vector, count: usize);

    /// # Safety
    /// `SQUARE` rows of `SQUARE` values must be readable at `source` and writable at `target`.
    unsafe fn transpose_square(self, source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize);

    /// Loads and widens finite float16 values.
    ///
    /// # Safety
    /// `LANES` values must be readable.
    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> Self::Vector {
        // The two types' exponents differ by this factor, once the fields are lined up.
        const REBIAS: f32 = (1_u128 << 112) as f32;
        let mut values = [0.0; 16];
        for (lane, value) in values[..Self::LANES].iter_mut().enumerate() {
            // SAFETY: the caller vouches for the memory.
            let bits = u32::from(unsafe { *source.add(lane) });
            *value = f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * REBIAS;
        }
        self.read(&values)
    }

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const f32) {}

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// # Safety
    /// `min(count, LANES)` values must be readable.
    #[inline(always)]
    unsafe fn load_up_to(self, source: *const f32, count: usize) -> Self::Vector {
        // SAFETY: each branch reads what the caller vouches for.
        unsafe { if count >= Self::LANES { self.load(source) } else { self.load_partial(source, count) } }
    }

    /// # Safety
    /// `min(count, LANES)` values must be writable.
    #[inline(always)]
    unsafe fn store_up_to(self, target: *mut f32, value: Self::Vector, count: usize) {
        // SAFETY: each branch writes what the caller vouches for.
        unsafe {
            if count >= Self::LANES { self.store(target, value) } else { self.store_partial(target, value, count) }
        }
    }

    /// The start of `source`, filled up with zeros if it is short.
    #[inline(always)]
    fn read(self, source: &[f32]) -> Self::Vector {
        // SAFETY: no more than the slice is read.
        unsafe { self.load_up_to(source.as_ptr(), source.len()) }
    }

    /// Writes as many lanes as fit at the start of `target`.
    #[inline(always)]
    fn write(self, target: &mut [f32], value: Self::Vector) {
        // SAFETY: no more than the slice is written.
        unsafe { self.store_up_to(target.as_mut_ptr(), value, target.len()) }
    }
}

/// Defines methods of [`Simd`] that are one expression over intrinsics which touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::Vector),*) -> Self::Vector {
            // SAFETY: the token proves that the CPU has these instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use lanewise;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

/// Evaluates an expression with `$simd` bound to the token of an [`InstructionSet`], compiled for that set.
macro_rules! dispatch {
    ($set:expr, |$simd:ident| $body:expr) => {
        match $set.0 {
            $crate::simd::Token::Portable($simd) => $crate::simd::enter!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($simd) => $crate::simd::enter!($simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx512($simd) => $crate::simd::enter!($simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::Neon($simd) => $crate::simd::enter!($simd, $body),
        }
    };
    (|$simd:ident| $body:expr) => {
        $crate::simd::dispatch!($crate::simd::InstructionSet::current(), |$simd| $body)
    };
}

/// Evaluates an expression in a function of its own that is compiled for the token's instruction set.
macro_rules! enter {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::enter(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use {dispatch, enter};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(pub(crate) Token);

thread_local! {
    static CURRENT: Cell<Option<InstructionSet>> = const { Cell::new(None) };
}

impl InstructionSet {
    /// The instruction sets that this CPU has and that `DEMITASSE_MAX_ISA` allows, the fastest last.
    pub fn available() -> impl Iterator<Item = Self> {
        let tokens = [
            Some(Token::Portable(portable::Portable)),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Token::Neon),
        ];
        let max_level = max_level();
        tokens.into_iter().flatten().map(Self).filter(move |set| set.level() <= max_level)
    }

    /// Its position in [`LEVELS`].
    fn level(self) -> usize {
        match self.0 {
            Token::Portable(_) => 0,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => 2,
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => 3,
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => 1,
        }
    }

    /// Whether it has instructions that multiply in bfloat16.
    pub(crate) fn multiplies_bfloat16(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(avx512) => avx512.bf16_products().is_some(),
            _ => false,
        }
    }

    /// The instruction set that kernels called from this thread use.
    #[inline]
    pub fn current() -> Self {
        CURRENT.get().unwrap_or_else(Self::choose_fastest)
    }

    /// [`Self::current`], or a narrower set if rows of `length` values would leave half of each vector empty.
    #[inline]
    pub(crate) fn for_length(length: usize) -> Self {
        match (Self::current().0, length) {
            #[cfg(target_arch = "x86_64")]
            (Token::Avx512(avx512), ..=8) => Self(Token::Avx2(avx512.narrow())),
            (token, _) => Self(token),
        }
    }

    #[cold]
    fn choose_fastest() -> Self {
        let fastest = Self::available().last().unwrap_or(Self(Token::Portable(portable::Portable)));
        CURRENT.set(Some(fastest));
        fastest
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Token::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "NEON",
        }
    }
}

/// The values of `DEMITASSE_MAX_ISA`, each of which allows those before it.
const LEVELS: [&str; 4] = ["portable", "neon", "avx2", "avx512"];

fn max_level() -> usize {
    static WARNING: Once = Once::new();
    let name = std::env::var_os("DEMITASSE_MAX_ISA").unwrap_or_default();
    let level = LEVELS.iter().position(|level| name.eq_ignore_ascii_case(level));
    if level.is_none() && !name.is_empty() {
        WARNING.call_once(|| eprintln!("warning: DEMITASSE_MAX_ISA is {name:?}, but one of {LEVELS:?} is wanted"));
    }
    level.unwrap_or(usize::MAX)
}

/// Makes the kernels that `body` calls use `set`. Packed weights keep the set that they were packed for.
pub fn with_instruction_set<R>(set: InstructionSet, body: impl FnOnce() -> R) -> R {
    with_setting(&CURRENT, Some(set), body)
}

/// Runs `body` where the compiler may vectorise its plain loops with AVX2, if the CPU has it.
///
/// Only code that is inlined gains, so mark the closure `#[inline(always)]`, and call this inside a parallel task and
/// not around it. AVX-512 gets no copy of its own: such loops are bound by memory.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Token::Avx2(avx2) = InstructionSet::for_length(0).0 {
        return avx2.enter(body);
    }
    body()
}
