//! Integer vectors on AVX2 and on AVX-512 with VNNI.

use std::arch::x86_64::*;

use super::Rounding;
use super::lanes::{Choice, Lanes};
use crate::InstructionSet;
use crate::simd::Token;

/// Works on 16-bit parts: `vpmaddubsw` would take bytes, but saturates the sum of two products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Avx2(());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Vnni(());

pub(super) fn choose(set: InstructionSet) -> Option<Choice> {
    let has_vnni = is_x86_feature_detected!("avx512vnni")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl");
    match set.0 {
        Token::Avx512(_) if has_vnni => Some(Choice::Vnni(Vnni(()))),
        Token::Avx512(_) | Token::Avx2(_) => Some(Choice::Avx2(Avx2(()))),
        Token::Portable(_) => None,
    }
}

/// Defines `enter`, and the methods that are one expression over intrinsics which touch no memory.
macro_rules! methods {
    ($features:literal, $(fn $name:ident($($argument:ident: $type:ty),*) = $body:expr;)*) => {
        #[inline(always)]
        fn enter<R>(self, body: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            // SAFETY: the token proves that the CPU has these instructions.
            unsafe { enabled(body) }
        }

        $(
            #[inline(always)]
            fn $name(self, $($argument: $type),*) -> Self::Vector {
                // SAFETY: the token proves that the CPU has these instructions.
                unsafe { $body }
            }
        )*
    };
}

impl Lanes for Avx2 {
    type Vector = __m256i;

    const LANES: usize = 8;
    const DEPTH: usize = 2;
    const TILE_VECTORS: usize = 2;

    methods! {
        "avx2",
        fn splat(value: i32) = _mm256_set1_epi32(value);
        fn add(a: __m256i, b: __m256i) = _mm256_add_epi32(a, b);
        fn dot(sums: __m256i, a: __m256i, b: __m256i) = _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
        fn dot_pairs(sums: __m256i, a: __m256i, b: __m256i) = _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
    }

    #[inline(always)]
    unsafe fn load(self, source: *const i32) -> __m256i {
        // SAFETY: the caller vouches for the values.
        unsafe { _mm256_loadu_si256(source.cast()) }
    }

    #[inline(always)]
    unsafe fn widen(self, source: *const u8, count: usize) -> __m256i {
        // SAFETY: each branch reads `count` bytes, which the caller vouches for.
        unsafe {
            let bytes = match count {
                8 => source.cast::<i64>().read_unaligned(),
                _ => (0..count).fold(0, |bytes, lane| bytes | i64::from(source.add(lane).read()) << (8 * lane)),
            };
            _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes))
        }
    }

    #[inline(always)]
    fn round(self, sums: __m256i, rounding: Rounding, target: &mut [u8]) {
        let (low, high) = rounding.limits();
        // SAFETY: the token proves that the CPU has these instructions.
        let bytes = unsafe {
            let steps = _mm256_mul_ps(_mm256_cvtepi32_ps(sums), _mm256_set1_ps(rounding.multiplier));
            let steps = _mm256_min_ps(_mm256_max_ps(steps, _mm256_set1_ps(low)), _mm256_set1_ps(high));
            let values = self.add(_mm256_cvtps_epi32(steps), self.splat(rounding.zero_point.into()));
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256::<1>(values));
            _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)).to_le_bytes()
        };
        match target.first_chunk_mut() {
            Some(whole) => *whole = bytes,
            None => target.iter_mut().zip(bytes).for_each(|(target, byte)| *target = byte),
        }
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1_u32 << count.min(16)) - 1) as __mmask16
}

impl Lanes for Vnni {
    type Vector = __m512i;

    const LANES: usize = 16;
    const DEPTH: usize = 4;
    const TILE_VECTORS: usize = 4;

    methods! {
        "avx512f,avx512bw,avx512vl,avx512vnni",
        fn splat(value: i32) = _mm512_set1_epi32(value);
        fn add(a: __m512i, b: __m512i) = _mm512_add_epi32(a, b);
        fn dot(sums: __m512i, a: __m512i, b: __m512i) = _mm512_dpbusd_epi32(sums, a, b);
        fn dot_pairs(sums: __m512i, a: __m512i, b: __m512i) = _mm512_dpwssd_epi32(sums, a, b);
    }

    #[inline(always)]
    unsafe fn load(self, source: *const i32) -> __m512i {
        // SAFETY: the caller vouches for the values.
        unsafe { _mm512_loadu_si512(source.cast()) }
    }

    #[inline(always)]
    unsafe fn widen(self, source: *const u8, count: usize) -> __m512i {
        // SAFETY: the mask covers `count` bytes, which the caller vouches for.
        unsafe { _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), source.cast())) }
    }

    #[inline(always)]
    fn round(self, sums: __m512i, rounding: Rounding, target: &mut [u8]) {
        let (low, high) = rounding.limits();
        // SAFETY: the token proves that the CPU has these instructions, and the mask covers no more than the slice.
        unsafe {
            let steps = _mm512_mul_ps(_mm512_cvtepi32_ps(sums), _mm512_set1_ps(rounding.multiplier));
            let steps = _mm512_min_ps(_mm512_max_ps(steps, _mm512_set1_ps(low)), _mm512_set1_ps(high));
            let bytes =
                _mm512_cvtepi32_epi8(self.add(_mm512_cvtps_epi32(steps), self.splat(rounding.zero_point.into())));
            match target.len() {
                16.. => _mm_storeu_si128(target.as_mut_ptr().cast(), bytes),
                count => _mm_mask_storeu_epi8(target.as_mut_ptr().cast(), first_lanes(count), bytes),
            }
        }
    }
}
