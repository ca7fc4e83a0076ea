//! Vectors of sixteen 32-bit lanes, with the few operations that the integer kernels need.
//!
//! An instruction set with narrower registers uses several for each vector.

use std::array::from_fn;

use super::headroom::{CHUNK, Headroom};
#[cfg(target_arch = "aarch64")]
use super::neon::DotProduct;
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use super::{ROUNDER, Rounding};

pub(super) const LANES: usize = 16;
pub(super) const ODD_BYTES: i32 = 0xFF00_FF00_u32 as i32;

/// Holding a value of the type proves that the CPU has the instructions. Integer sums wrap, and never saturate.
pub(super) trait Lanes: Copy + Send + Sync {
    /// Has the layout of `[i32; LANES]`.
    type Ints: Copy;
    /// Has the layout of `[f32; LANES]`.
    type Floats: Copy;
    /// Four bytes in each lane, in the form that [`Lanes::dot`] takes.
    type Quads: Copy;

    /// The rows and the vectors of the largest tile that fits the registers beside its operands.
    const TILE: [usize; 2];
    /// What [`Lanes::unsigned`] takes off each byte, where the instruction multiplies only signed ones.
    const SHIFT: i32 = 0;
    /// Whether its quickest product of bytes saturates for some weights, so that [`Lanes::dot`] has to be slower.
    const SATURATES: bool = false;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: i32) -> Self::Ints;
    fn add(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn mul(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::Ints, bits: i32) -> Self::Ints;

    fn unsigned(self, words: Self::Ints) -> Self::Quads;
    fn signed(self, words: Self::Ints) -> Self::Quads;
    /// Adds the four products of each lane's bytes.
    fn dot(self, sums: Self::Ints, unsigned: Self::Quads, signed: Self::Quads) -> Self::Ints;

    /// [`Lanes::dot`] of signed weights whose neighbouring pairs sum to no more than 128 either way, or of unsigned
    /// inputs whose pairs sum to no more than 256.
    #[inline(always)]
    fn dot_small(self, sums: Self::Ints, unsigned: Self::Ints, signed: Self::Ints) -> Self::Ints {
        self.dot(sums, self.unsigned(unsigned), self.signed(signed))
    }

    /// The headroom of some inputs. Only a CPU that saturates needs to know.
    #[inline(always)]
    fn headroom(self, _inputs: &[u8; CHUNK]) -> Headroom {
        Headroom::None
    }

    /// [`Lanes::dot_small`] of two words, where a pair of inputs and the same pair of the other word sum to 256 at most.
    #[inline(always)]
    fn dot_two_small(self, sums: Self::Ints, unsigned: [Self::Ints; 2], signed: [Self::Ints; 2]) -> Self::Ints {
        self.dot_small(self.dot_small(sums, unsigned[0], signed[0]), unsigned[1], signed[1])
    }

    /// [`Lanes::dot_small`] in the first or the second half of the lanes.
    #[inline(always)]
    fn dot_half(self, half: usize, sums: Self::Ints, unsigned: Self::Ints, signed: Self::Ints) -> Self::Ints {
        let mask: [i32; LANES] = from_fn(|lane| -i32::from(2 * lane / LANES == half));
        self.dot_small(sums, unsigned, self.and(signed, self.read(&mask)))
    }

    /// Weights that [`Lanes::dot_small`] takes, and for each half of the lanes whether it had to lose its odd bytes.
    #[inline(always)]
    fn make_small(self, signed: Self::Ints) -> (Self::Ints, [bool; 2]) {
        (signed, [false; 2])
    }

    /// The first two signed bytes of each lane, and the last two, as 16-bit numbers.
    #[inline(always)]
    fn to_pairs(self, signed: Self::Ints) -> [Self::Ints; 2] {
        let mut words = [0; LANES];
        self.write(&mut words, signed);
        let pair = |word: i32, first: usize| from_fn(|byte| i16::from(word.to_ne_bytes()[first + byte] as i8));
        [0, 2].map(|first| self.read(&words.map(|word| bytemuck::cast::<[i16; 2], i32>(pair(word, first)))))
    }

    /// Adds the two products of each lane's 16-bit numbers.
    #[inline(always)]
    fn dot_pairs(self, sums: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        let [a, b] = [a, b].map(|vector| {
            let mut words = [0; LANES];
            self.write(&mut words, vector);
            bytemuck::cast::<_, [[i16; 2]; LANES]>(words).map(|pair| pair.map(i32::from))
        });
        let products: [i32; LANES] = from_fn(|lane| a[lane][0] * b[lane][0] + a[lane][1] * b[lane][1]);
        self.add(sums, self.read(&products))
    }

    /// [`Lanes::dot`] of codes below 16 and signed bytes, into partial sums that start at zero and take eight of these.
    #[inline(always)]
    fn dot_nibbles(self, partial: Self::Ints, codes: Self::Ints, bytes: Self::Ints) -> Self::Ints {
        self.dot(partial, self.unsigned(codes), self.signed(bytes))
    }

    /// The sums that such partial ones stand for.
    #[inline(always)]
    fn complete(self, partial: Self::Ints) -> Self::Ints {
        partial
    }

    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// The nearest integers, with ties to even. They must be smaller than 2^22.
    fn round(self, a: Self::Floats) -> Self::Ints;
    fn splat_float(self, value: f32) -> Self::Floats;
    fn add_floats(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_floats(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div_floats(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, fused where the CPU can.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The smaller value, or `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The larger value, or `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;

    /// Puts each byte in a lane of its own.
    fn widen(self, bytes: [u8; LANES]) -> Self::Ints;
    /// Each lane, which must lie in `0..=255`, as a byte.
    fn narrow(self, a: Self::Ints) -> [u8; LANES];

    /// Asks for the cache line at `address`, which need not be valid, to be brought near.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// # Safety
    /// `LANES` values must be readable.
    #[inline(always)]
    unsafe fn load(self, source: *const i32) -> Self::Ints {
        // SAFETY: the caller vouches for the values.
        unsafe { source.cast::<Self::Ints>().read_unaligned() }
    }

    #[inline(always)]
    fn bits_to_floats(self, a: Self::Ints) -> Self::Floats {
        // SAFETY: both have the same size, and any bits are valid.
        unsafe { std::mem::transmute_copy(&a) }
    }

    #[inline(always)]
    fn floats_to_bits(self, a: Self::Floats) -> Self::Ints {
        // SAFETY: both have the same size, and any bits are valid.
        unsafe { std::mem::transmute_copy(&a) }
    }

    /// The start of `source`, filled up with zeros if it is short.
    #[inline(always)]
    fn read(self, source: &[i32]) -> Self::Ints {
        // SAFETY: the array has `LANES` values.
        unsafe { self.load(padded(source).as_ptr()) }
    }

    #[inline(always)]
    fn read_floats(self, source: &[f32]) -> Self::Floats {
        self.bits_to_floats(self.read(bytemuck::cast_slice(source)))
    }

    /// [`Lanes::read`] with a lane for each byte.
    #[inline(always)]
    fn read_bytes(self, source: &[u8]) -> Self::Ints {
        self.widen(padded(source))
    }

    /// Writes as many lanes as fit at the start of `target`.
    #[inline(always)]
    fn write(self, target: &mut [i32], values: Self::Ints) {
        // SAFETY: the vector has the layout of the array.
        write_start(target, unsafe { std::mem::transmute_copy(&values) });
    }

    #[inline(always)]
    fn write_floats(self, target: &mut [f32], values: Self::Floats) {
        self.write(bytemuck::cast_slice_mut(target), self.floats_to_bits(values));
    }

    /// Writes as many sums of a lane and `zero_point` as fit. Each must be a byte.
    #[inline(always)]
    fn write_bytes<const N: usize>(self, target: &mut [u8], values: [Self::Ints; N], zero_point: u8) {
        for (target, values) in target.chunks_mut(LANES).zip(values) {
            write_start(target, self.narrow(self.add(values, self.splat(zero_point.into()))));
        }
    }

    /// Clamps and rounds numbers that count in steps of a rounding's scale. NaN becomes the smallest result.
    #[inline(always)]
    fn round_steps(self, steps: Self::Floats, rounding: Rounding) -> Self::Ints {
        self.round(self.clamp(steps, rounding.limits()))
    }

    /// NaN becomes `low`.
    #[inline(always)]
    fn clamp(self, a: Self::Floats, [low, high]: [f32; 2]) -> Self::Floats {
        self.min(self.max(a, self.splat_float(low)), self.splat_float(high))
    }

    /// The distances of the first bytes of `source` from their zero point.
    #[inline(always)]
    fn read_centered(self, source: &[u8], zero_point: u8) -> Self::Floats {
        self.to_floats(self.sub(self.read_bytes(source), self.splat(zero_point.into())))
    }
}

#[inline(always)]
fn padded<T: Copy + Default>(source: &[T]) -> [T; LANES] {
    match source.first_chunk() {
        Some(whole) => *whole,
        None => {
            let mut values = [T::default(); LANES];
            values[..source.len()].copy_from_slice(source);
            values
        }
    }
}

#[inline(always)]
pub(super) fn write_start<T: Copy>(target: &mut [T], values: [T; LANES]) {
    match target.first_chunk_mut() {
        Some(whole) => *whole = values,
        None => target.copy_from_slice(&values[..target.len()]),
    }
}

/// An array of `$count` values. Unlike a closure, the expression is sure to be compiled for the instruction set.
macro_rules! array {
    (|$index:ident in $count:tt| $value:expr) => {{
        let mut values = [{
            let $index = 0;
            $value
        }; $count];
        #[allow(clippy::needless_range_loop, reason = "the expression may index other arrays")]
        for $index in 1..$count {
            values[$index] = $value;
        }
        values
    }};
}
pub(super) use array;

/// Defines methods of [`Lanes`] that are one expression over intrinsics which touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: the token proves that the CPU has these instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use methods;

/// Plain arrays, which the compiler vectorises as it can.
#[derive(Clone, Copy, Debug)]
pub(super) struct Portable;

macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ident),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: [$type; LANES]),*) -> [$result; LANES] {
            from_fn(|lane| {
                $(let $argument = $argument[lane];)*
                $body
            })
        }
    )*};
}

impl Lanes for Portable {
    type Ints = [i32; LANES];
    type Floats = [f32; LANES];
    /// The even bytes and the odd ones, each widened to 16 bits.
    type Quads = [[i16; 2 * LANES]; 2];

    const TILE: [usize; 2] = [2, 1];

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        fn add(a: i32, b: i32) -> i32 = a.wrapping_add(b);
        fn sub(a: i32, b: i32) -> i32 = a.wrapping_sub(b);
        fn mul(a: i32, b: i32) -> i32 = a.wrapping_mul(b);
        fn and(a: i32, b: i32) -> i32 = a & b;
        fn to_floats(a: i32) -> f32 = a as f32;
        fn round(a: f32) -> i32 = (a + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        fn add_floats(a: f32, b: f32) -> f32 = a + b;
        fn mul_floats(a: f32, b: f32) -> f32 = a * b;
        fn div_floats(a: f32, b: f32) -> f32 = a / b;
        fn mul_add(a: f32, b: f32, c: f32) -> f32 = a * b + c;
        fn min(a: f32, b: f32) -> f32 = if a < b { a } else { b };
        fn max(a: f32, b: f32) -> f32 = if a > b { a } else { b };
        fn widen(bytes: u8) -> i32 = bytes.into();
        fn narrow(a: i32) -> u8 = a as u8;
    }

    #[inline(always)]
    fn splat(self, value: i32) -> Self::Ints {
        [value; LANES]
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn shift_right(self, a: Self::Ints, bits: i32) -> Self::Ints {
        a.map(|a| (a as u32 >> bits) as i32)
    }

    #[inline(always)]
    fn unsigned(self, words: Self::Ints) -> Self::Quads {
        let pairs: [u16; 2 * LANES] = bytemuck::cast(words);
        [from_fn(|pair| (pairs[pair] & 0xFF) as i16), from_fn(|pair| (pairs[pair] >> 8) as i16)]
    }

    #[inline(always)]
    fn signed(self, words: Self::Ints) -> Self::Quads {
        let pairs: [i16; 2 * LANES] = bytemuck::cast(words);
        [from_fn(|pair| pairs[pair] << 8 >> 8), from_fn(|pair| pairs[pair] >> 8)]
    }

    #[inline(always)]
    fn dot(self, mut sums: Self::Ints, unsigned: Self::Quads, signed: Self::Quads) -> Self::Ints {
        for (a, b) in unsigned.iter().zip(&signed) {
            let product = |index: usize| i32::from(a[index]) * i32::from(b[index]);
            sums = from_fn(|lane| sums[lane].wrapping_add(product(2 * lane) + product(2 * lane + 1)));
        }
        sums
    }
}

/// The integer instructions that go with an [`crate::InstructionSet`].
#[derive(Clone, Copy, Debug)]
pub(super) enum Choice {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    DotProduct(DotProduct),
}

/// Evaluates an expression with `$lanes` bound to the token of a [`Choice`], compiled for its instructions.
macro_rules! with_lanes {
    (@enter $lanes:ident, $body:expr) => {
        Lanes::enter(
            $lanes,
            #[inline(always)]
            || $body,
        )
    };
    ($choice:expr, |$lanes:ident| $body:expr) => {
        match $choice {
            Choice::Portable($lanes) => with_lanes!(@enter $lanes, $body),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx2($lanes) => with_lanes!(@enter $lanes, $body),
            #[cfg(target_arch = "x86_64")]
            Choice::AvxVnni($lanes) => with_lanes!(@enter $lanes, $body),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512($lanes) => with_lanes!(@enter $lanes, $body),
            #[cfg(target_arch = "aarch64")]
            Choice::DotProduct($lanes) => with_lanes!(@enter $lanes, $body),
        }
    };
}
pub(super) use with_lanes;

impl Choice {
    pub(super) fn current() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(choice) = super::x86::choose(crate::InstructionSet::current()) {
            return choice;
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(choice) = super::neon::choose(crate::InstructionSet::current()) {
            return choice;
        }
        Self::Portable(Portable)
    }
}
