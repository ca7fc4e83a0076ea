//! NEON on AArch64: thirty-two registers of four lanes.

use std::arch::aarch64::*;

use super::{Simd, lanewise};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    type Vector = float32x4_t;

    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    const SQUARE: usize = 4;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon")]
        fn with_neon<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has this feature.
        unsafe { with_neon(body) }
    }

    // `min` and `max` select, because NEON's own instructions treat NaN differently from the trait.
    lanewise! {
        fn add(a, b) = vaddq_f32(a, b);
        fn sub(a, b) = vsubq_f32(a, b);
        fn mul(a, b) = vmulq_f32(a, b);
        fn div(a, b) = vdivq_f32(a, b);
        fn mul_add(a, b, c) = vfmaq_f32(c, a, b);
        fn min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        fn max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        fn max_or_nan(a, b) = vmaxq_f32(a, b);
        fn abs(a) = vabsq_f32(a);
        fn with_sign(magnitude, sign) = vbslq_f32(vdupq_n_u32(1 << 31), sign, magnitude);
        fn select_less(a, b, then, otherwise) = vbslq_f32(vcltq_f32(a, b), then, otherwise);
        fn shift_to_exponent(a) = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
        fn first_of_pairs(a) = vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(a)));
        fn second_of_pairs(a) = vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vdupq_n_u32(0xFFFF_0000)));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> float32x4_t {
        // SAFETY: the token proves that the CPU has NEON.
        unsafe { vdupq_n_f32(value) }
    }

    #[inline(always)]
    fn swap_lanes(self, a: float32x4_t, mask: usize) -> float32x4_t {
        let bytes: [u8; 16] = std::array::from_fn(|byte| (byte ^ (4 * mask)) as u8);
        // SAFETY: the token proves that the CPU has NEON, and the array holds a vector.
        unsafe { vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(a), vld1q_u8(bytes.as_ptr()))) }
    }

    #[inline(always)]
    fn sum_lanes(self, a: float32x4_t) -> f32 {
        // SAFETY: the token proves that the CPU has NEON.
        unsafe { vaddvq_f32(a) }
    }

    #[inline(always)]
    fn max_lanes(self, a: float32x4_t) -> f32 {
        // SAFETY: the token proves that the CPU has NEON.
        unsafe { vmaxvq_f32(a) }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> float32x4_t {
        // SAFETY: the caller vouches for the memory.
        unsafe { vld1q_f32(source) }
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut f32, value: float32x4_t) {
        // SAFETY: the caller vouches for the memory.
        unsafe { vst1q_f32(target, value) }
    }

    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> float32x4_t {
        let mut value = self.zero();
        // SAFETY: lane `i` is read only if `i < count`.
        unsafe {
            if count > 0 {
                value = vld1q_lane_f32::<0>(source, value);
            }
            if count > 1 {
                value = vld1q_lane_f32::<1>(source.add(1), value);
            }
            if count > 2 {
                value = vld1q_lane_f32::<2>(source.add(2), value);
            }
        }
        value
    }

    #[inline(always)]
    unsafe fn store_partial(self, target: *mut f32, value: float32x4_t, count: usize) {
        // SAFETY: lane `i` is written only if `i < count`.
        unsafe {
            if count > 0 {
                vst1q_lane_f32::<0>(target, value);
            }
            if count > 1 {
                vst1q_lane_f32::<1>(target.add(1), value);
            }
            if count > 2 {
                vst1q_lane_f32::<2>(target.add(2), value);
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose_square(self, source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize) {
        // SAFETY: all accesses lie in the two 4x4 blocks that the caller vouches for.
        unsafe {
            let even = vzipq_f32(self.load(source), self.load(source.add(2 * source_stride)));
            let odd = vzipq_f32(self.load(source.add(source_stride)), self.load(source.add(3 * source_stride)));
            let low = vzipq_f32(even.0, odd.0);
            let high = vzipq_f32(even.1, odd.1);
            for (index, column) in [low.0, low.1, high.0, high.1].into_iter().enumerate() {
                self.store(target.add(index * target_stride), column);
            }
        }
    }
}
