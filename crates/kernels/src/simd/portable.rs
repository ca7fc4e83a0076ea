//! Arrays of four lanes, which the compiler maps to whatever the target always has.

use std::array::from_fn;

use super::Simd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Portable;

macro_rules! each_lane {
    ($(fn $name:ident($($argument:ident),*) = $body:expr;)*) => {$(
        #[inline]
        fn $name(self, $($argument: [f32; 4]),*) -> [f32; 4] {
            let lane = |$($argument: f32),*| $body;
            [lane($($argument[0]),*), lane($($argument[1]),*), lane($($argument[2]),*), lane($($argument[3]),*)]
        }
    )*};
}

impl Simd for Portable {
    type Vector = [f32; 4];

    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;
    const SQUARE: usize = 4;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    each_lane! {
        fn add(a, b) = a + b;
        fn sub(a, b) = a - b;
        fn mul(a, b) = a * b;
        fn div(a, b) = a / b;
        fn mul_add(a, b, c) = a * b + c;
        fn min(a, b) = if a < b { a } else { b };
        fn max(a, b) = if a > b { a } else { b };
        fn max_or_nan(a, b) = if a > b || a.is_nan() { a } else { b };
        fn abs(a) = a.abs();
        fn with_sign(magnitude, sign) = magnitude.copysign(sign);
        fn select_less(a, b, then, otherwise) = if a < b { then } else { otherwise };
        fn shift_to_exponent(a) = f32::from_bits(a.to_bits() << 23);
        fn first_of_pairs(a) = f32::from_bits(a.to_bits() << 16);
        fn second_of_pairs(a) = f32::from_bits(a.to_bits() & 0xFFFF_0000);
    }

    #[inline]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    #[inline(always)]
    fn swap_lanes(self, a: [f32; 4], mask: usize) -> [f32; 4] {
        std::array::from_fn(|lane| a[(lane ^ mask) % 4])
    }

    #[inline]
    fn sum_lanes(self, a: [f32; 4]) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline]
    fn max_lanes(self, a: [f32; 4]) -> f32 {
        a[0].max(a[2]).max(a[1].max(a[3]))
    }

    #[inline]
    unsafe fn load(self, source: *const f32) -> [f32; 4] {
        // SAFETY: the caller vouches for the memory, and the array is aligned like its elements.
        unsafe { *source.cast() }
    }

    #[inline]
    unsafe fn store(self, target: *mut f32, value: [f32; 4]) {
        // SAFETY: the caller vouches for the memory, and the array is aligned like its elements.
        unsafe { *target.cast() = value }
    }

    #[inline(never)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> [f32; 4] {
        // SAFETY: only the first `count` values are read.
        from_fn(|lane| if lane < count { unsafe { *source.add(lane) } } else { 0.0 })
    }

    #[inline(never)]
    unsafe fn store_partial(self, target: *mut f32, value: [f32; 4], count: usize) {
        // SAFETY: the caller vouches for `count` values, which is less than the array holds.
        unsafe { target.copy_from_nonoverlapping(value.as_ptr(), count) }
    }

    #[inline]
    unsafe fn transpose_square(self, source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize) {
        // SAFETY: all accesses lie in the two 4x4 blocks that the caller vouches for.
        unsafe {
            let rows: [[f32; 4]; 4] = from_fn(|row| self.load(source.add(row * source_stride)));
            for column in 0..4 {
                self.store(target.add(column * target_stride), rows.map(|row| row[column]));
            }
        }
    }
}
