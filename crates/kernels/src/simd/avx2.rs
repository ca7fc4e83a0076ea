//! AVX2 with FMA: sixteen registers of eight lanes.

use std::arch::x86_64::*;

use super::{Simd, lanewise};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let has_arithmetic = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (has_arithmetic && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }
}

/// The window that starts at `8 - count` selects the first `count` lanes.
static MASKS: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];

impl Simd for Avx2 {
    type Vector = __m256;

    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const SQUARE: usize = 8;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has these features.
        unsafe { with_avx2(body) }
    }

    lanewise! {
        fn add(a, b) = _mm256_add_ps(a, b);
        fn sub(a, b) = _mm256_sub_ps(a, b);
        fn mul(a, b) = _mm256_mul_ps(a, b);
        fn div(a, b) = _mm256_div_ps(a, b);
        fn mul_add(a, b, c) = _mm256_fmadd_ps(a, b, c);
        fn min(a, b) = _mm256_min_ps(a, b);
        fn max(a, b) = _mm256_max_ps(a, b);
        fn max_or_nan(a, b) = _mm256_or_ps(_mm256_max_ps(a, b), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a));
        fn abs(a) = _mm256_andnot_ps(_mm256_set1_ps(-0.0), a);
        fn with_sign(magnitude, sign) = _mm256_or_ps(magnitude, _mm256_and_ps(_mm256_set1_ps(-0.0), sign));
        fn select_less(a, b, then, otherwise) = _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        fn shift_to_exponent(a) = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
        fn first_of_pairs(a) = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(a)));
        fn second_of_pairs(a) = _mm256_and_ps(a, _mm256_castsi256_ps(_mm256_set1_epi32(-1 << 16)));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: the token proves that the CPU has AVX.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn swap_lanes(self, a: __m256, mask: usize) -> __m256 {
        // SAFETY: the token proves that the CPU has AVX2.
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_permutevar8x32_ps(a, _mm256_xor_si256(lanes, _mm256_set1_epi32(mask as i32)))
        }
    }

    #[inline(always)]
    fn sum_lanes(self, a: __m256) -> f32 {
        // SAFETY: the token proves that the CPU has AVX.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn max_lanes(self, a: __m256) -> f32 {
        // SAFETY: the token proves that the CPU has AVX.
        unsafe {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> __m256 {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_loadu_ps(source) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> __m256 {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(source.cast())) }
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut f32, value: __m256) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm256_storeu_ps(target, value) }
    }

    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> __m256 {
        // SAFETY: `count < 8` keeps the window inside `MASKS`, and lanes that are masked out are not read.
        unsafe { _mm256_maskload_ps(source, _mm256_loadu_si256(MASKS.as_ptr().add(8 - count).cast())) }
    }

    // In pieces, because a masked store takes dozens of micro-operations on AMD.
    #[inline(always)]
    unsafe fn store_partial(self, mut target: *mut f32, value: __m256, count: usize) {
        // SAFETY: the pieces add up to `count` values.
        unsafe {
            let mut rest = _mm256_castps256_ps128(value);
            if count & 4 != 0 {
                _mm_storeu_ps(target, rest);
                target = target.add(4);
                rest = _mm256_extractf128_ps::<1>(value);
            }
            if count & 2 != 0 {
                target.cast::<f64>().write_unaligned(_mm_cvtsd_f64(_mm_castps_pd(rest)));
                target = target.add(2);
                rest = _mm_movehl_ps(rest, rest);
            }
            if count & 1 != 0 {
                _mm_store_ss(target, rest);
            }
        }
    }

    // The loads pair row `i` with row `i + 4`, which leaves only shuffles that stay within a 128-bit half.
    #[inline(always)]
    unsafe fn transpose_square(self, source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize) {
        // SAFETY: all accesses lie in the two 8x8 blocks that the caller vouches for.
        unsafe {
            for half in [0, 4] {
                let mut rows = [self.zero(); 4];
                for (index, row) in rows.iter_mut().enumerate() {
                    let upper = source.add(index * source_stride + half);
                    *row = _mm256_loadu2_m128(upper.add(4 * source_stride), upper);
                }
                let low = [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
                let high = [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
                let target = target.add(half * target_stride);
                self.store(target, _mm256_shuffle_ps::<0x44>(low[0], low[1]));
                self.store(target.add(target_stride), _mm256_shuffle_ps::<0xEE>(low[0], low[1]));
                self.store(target.add(2 * target_stride), _mm256_shuffle_ps::<0x44>(high[0], high[1]));
                self.store(target.add(3 * target_stride), _mm256_shuffle_ps::<0xEE>(high[0], high[1]));
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
