//! AVX-512: thirty-two registers of sixteen lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{Simd, lanewise};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq") {
            Avx2::detect().map(Self)
        } else {
            None
        }
    }

    pub(super) fn narrow(self) -> Avx2 {
        self.0
    }

    pub(crate) fn bf16_products(self) -> Option<Bf16Products> {
        is_x86_feature_detected!("avx512bf16").then_some(Bf16Products(()))
    }
}

/// Proves that the CPU has AVX-512's instructions for bfloat16. A lane holds a pair of such values.
///
/// They are written in assembly, since an intrinsic could not be inlined into a tile that is compiled for [`Avx512`].
#[derive(Clone, Copy)]
pub(crate) struct Bf16Products(());

impl Bf16Products {
    /// Adds both products of each lane's pairs to `sum`.
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub(crate) fn mul_add(self, a: __m512, b: __m512, mut sum: __m512) -> __m512 {
        // SAFETY: the token proves that the CPU has the instruction, which touches only these registers.
        unsafe {
            asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack));
        }
        sum
    }

    /// Rounds the values of two vectors, one after the other, into the pairs of one.
    #[inline]
    #[target_feature(enable = "avx512f")]
    pub(crate) fn round(self, first: __m512, second: __m512) -> __m512 {
        let pairs;
        // SAFETY: the token proves that the CPU has the instruction, which touches only these registers.
        unsafe {
            asm!(
                "vcvtne2ps2bf16 {}, {}, {}",
                lateout(zmm_reg) pairs, in(zmm_reg) second, in(zmm_reg) first,
                options(pure, nomem, nostack),
            );
        }
        pairs
    }
}

impl Simd for Avx512 {
    type Vector = __m512;

    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const SQUARE: usize = Avx2::SQUARE;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512dq")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has these features.
        unsafe { with_avx512(body) }
    }

    lanewise! {
        fn add(a, b) = _mm512_add_ps(a, b);
        fn sub(a, b) = _mm512_sub_ps(a, b);
        fn mul(a, b) = _mm512_mul_ps(a, b);
        fn div(a, b) = _mm512_div_ps(a, b);
        fn mul_add(a, b, c) = _mm512_fmadd_ps(a, b, c);
        fn min(a, b) = _mm512_min_ps(a, b);
        fn max(a, b) = _mm512_max_ps(a, b);
        fn max_or_nan(a, b) = _mm512_mask_max_ps(a, _mm512_cmpord_ps_mask(a, a), a, b);
        fn abs(a) = _mm512_abs_ps(a);
        fn with_sign(magnitude, sign) = _mm512_or_ps(magnitude, _mm512_and_ps(_mm512_set1_ps(-0.0), sign));
        fn select_less(a, b, then, otherwise) = _mm512_mask_blend_ps(_mm512_cmplt_ps_mask(a, b), otherwise, then);
        fn shift_to_exponent(a) = _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
        fn first_of_pairs(a) = _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(a)));
        fn second_of_pairs(a) = _mm512_and_ps(a, _mm512_castsi512_ps(_mm512_set1_epi32(-1 << 16)));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn swap_lanes(self, a: __m512, mask: usize) -> __m512 {
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(mask as i32)), a)
        }
    }

    #[inline(always)]
    fn sum_lanes(self, a: __m512) -> f32 {
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe { _mm512_reduce_add_ps(a) }
    }

    #[inline(always)]
    fn max_lanes(self, a: __m512) -> f32 {
        // SAFETY: the token proves that the CPU has AVX-512.
        unsafe { _mm512_reduce_max_ps(a) }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> __m512 {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_loadu_ps(source) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, source: *const u16) -> __m512 {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(source.cast())) }
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut f32, value: __m512) {
        // SAFETY: the caller vouches for the memory.
        unsafe { _mm512_storeu_ps(target, value) }
    }

    #[inline(always)]
    unsafe fn load_partial(self, source: *const f32, count: usize) -> __m512 {
        // SAFETY: lanes that are masked out are not read.
        unsafe { _mm512_maskz_loadu_ps((1 << count) - 1, source) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, target: *mut f32, value: __m512, count: usize) {
        // SAFETY: lanes that are masked out are not written.
        unsafe { _mm512_mask_storeu_ps(target, (1 << count) - 1, value) }
    }

    #[inline(always)]
    unsafe fn transpose_square(self, source: *const f32, source_stride: usize, target: *mut f32, target_stride: usize) {
        // SAFETY: the square has the same size.
        unsafe { self.0.transpose_square(source, source_stride, target, target_stride) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        self.0.prefetch(address);
    }
}
