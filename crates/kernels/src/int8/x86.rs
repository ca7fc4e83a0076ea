//! Integer vectors on AVX2, with and without AVX-VNNI, and on AVX-512 with VNNI.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::headroom::{CHUNK, Headroom};
use super::lanes::{Choice, LANES, Lanes, ODD_BYTES, array, methods, write_start};
use crate::InstructionSet;
use crate::simd::Token;

/// Without VNNI, `dot` multiplies 16-bit parts. `vpmaddubsw` takes bytes, but saturates the sum of two large products.
#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2<const VNNI: bool>(());

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512(());

pub(super) fn choose(set: InstructionSet) -> Option<Choice> {
    let has_wide_vnni = is_x86_feature_detected!("avx512vnni")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl");
    let has_vnni = is_x86_feature_detected!("avxvnni");
    #[cfg(test)]
    let has_vnni = has_vnni && super::tests::ALLOWS_AVX_VNNI.get();
    match set.0 {
        Token::Portable(_) => None,
        Token::Avx512(_) if has_wide_vnni => Some(Choice::Avx512(Avx512(()))),
        _ if has_vnni => Some(Choice::AvxVnni(Avx2(()))),
        _ => Some(Choice::Avx2(Avx2(()))),
    }
}

type Ints = [__m256i; 2];
type Floats = [__m256; 2];

impl<const VNNI: bool> Lanes for Avx2<VNNI> {
    type Ints = Ints;
    type Floats = Floats;
    /// The even bytes and the odd ones, each widened to 16 bits. With VNNI the first holds them all, as they are.
    type Quads = [Ints; 2];

    const TILE: [usize; 2] = [if VNNI { 6 } else { 4 }, 1];
    const SATURATES: bool = !VNNI;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,avxvnni")]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has these instructions.
        unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
    }

    methods! {
        fn splat(value: i32) -> Ints = [_mm256_set1_epi32(value); 2];
        fn add(a: Ints, b: Ints) -> Ints = array!(|i in 2| _mm256_add_epi32(a[i], b[i]));
        fn sub(a: Ints, b: Ints) -> Ints = array!(|i in 2| _mm256_sub_epi32(a[i], b[i]));
        fn mul(a: Ints, b: Ints) -> Ints = array!(|i in 2| _mm256_mullo_epi32(a[i], b[i]));
        fn and(a: Ints, b: Ints) -> Ints = array!(|i in 2| _mm256_and_si256(a[i], b[i]));
        fn shift_right(a: Ints, bits: i32) -> Ints = array!(|i in 2| _mm256_srlv_epi32(a[i], _mm256_set1_epi32(bits)));
        fn unsigned(words: Ints) -> [Ints; 2] = {
            let even = array!(|i in 2| _mm256_and_si256(words[i], _mm256_set1_epi16(0xFF)));
            let odd = array!(|i in 2| _mm256_srli_epi16::<8>(words[i]));
            if VNNI { [words; 2] } else { [even, odd] }
        };
        fn signed(words: Ints) -> [Ints; 2] = {
            let even = array!(|i in 2| _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(words[i])));
            let odd = array!(|i in 2| _mm256_srai_epi16::<8>(words[i]));
            if VNNI { [words; 2] } else { [even, odd] }
        };
        fn dot(sums: Ints, a: [Ints; 2], b: [Ints; 2]) -> Ints = if VNNI {
            array!(|i in 2| _mm256_dpbusd_avx_epi32(sums[i], a[0][i], b[0][i]))
        } else {
            let even = array!(|i in 2| _mm256_madd_epi16(a[0][i], b[0][i]));
            let odd = array!(|i in 2| _mm256_madd_epi16(a[1][i], b[1][i]));
            array!(|i in 2| _mm256_add_epi32(_mm256_add_epi32(sums[i], even[i]), odd[i]))
        };
        fn dot_small(sums: Ints, a: Ints, b: Ints) -> Ints = array!(|i in 2| {
            _mm256_add_epi32(sums[i], _mm256_madd_epi16(_mm256_maddubs_epi16(a[i], b[i]), _mm256_set1_epi16(1)))
        });
        fn headroom(inputs: &[u8; CHUNK]) -> Headroom = {
            let bytes = transmute::<[u8; CHUNK], Ints>(*inputs);
            let pairs = array!(|i in 2| _mm256_maddubs_epi16(bytes[i], _mm256_set1_epi8(1)));
            let quads = array!(|i in 2| _mm256_add_epi16(pairs[i], _mm256_srli_epi64::<32>(pairs[i])));
            let sums = [pairs, quads];
            let fit = array!(|kind in 2| {
                let largest = _mm256_max_epi16(sums[kind][0], sums[kind][1]);
                _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16(256))) == 0
            });
            [Headroom::None, Headroom::Pairs, Headroom::Quads][usize::from(fit[0]) + usize::from(fit[1])]
        };
        fn dot_two_small(sums: Ints, a: [Ints; 2], b: [Ints; 2]) -> Ints = array!(|i in 2| {
            let both = _mm256_add_epi16(_mm256_maddubs_epi16(a[0][i], b[0][i]), _mm256_maddubs_epi16(a[1][i], b[1][i]));
            _mm256_add_epi32(sums[i], _mm256_madd_epi16(both, _mm256_set1_epi16(1)))
        });
        fn dot_half(half: usize, sums: Ints, a: Ints, b: Ints) -> Ints = {
            let mut sums = sums;
            let pairs = _mm256_maddubs_epi16(a[half], b[half]);
            sums[half] = _mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            sums
        };
        fn make_small(words: Ints) -> (Ints, [bool; 2]) = {
            let is_large = array!(|i in 2| {
                let pairs = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), words[i]));
                _mm256_movemask_epi8(_mm256_cmpgt_epi16(pairs, _mm256_set1_epi16(128))) != 0
            });
            let lost = array!(|i in 2| _mm256_set1_epi32(-i32::from(is_large[i]) & ODD_BYTES));
            (array!(|i in 2| _mm256_andnot_si256(lost[i], words[i])), is_large)
        };
        fn to_pairs(words: Ints) -> [Ints; 2] = {
            // Each byte goes to the upper half of a 16-bit number, and a shift then extends its sign.
            let first = _mm_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13);
            let first = _mm256_broadcastsi128_si256(first);
            let orders = [first, _mm256_add_epi8(first, _mm256_set1_epi8(2))];
            array!(|pair in 2| array!(|i in 2| _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(words[i], orders[pair]))))
        };
        fn dot_pairs(sums: Ints, a: Ints, b: Ints) -> Ints =
            array!(|i in 2| _mm256_add_epi32(sums[i], _mm256_madd_epi16(a[i], b[i])));
        fn dot_nibbles(partial: Ints, codes: Ints, bytes: Ints) -> Ints = if VNNI {
            array!(|i in 2| _mm256_dpbusd_avx_epi32(partial[i], codes[i], bytes[i]))
        } else {
            array!(|i in 2| _mm256_add_epi16(partial[i], _mm256_maddubs_epi16(codes[i], bytes[i])))
        };
        fn complete(partial: Ints) -> Ints =
            if VNNI { partial } else { array!(|i in 2| _mm256_madd_epi16(partial[i], _mm256_set1_epi16(1))) };
        fn to_floats(a: Ints) -> Floats = array!(|i in 2| _mm256_cvtepi32_ps(a[i]));
        fn round(a: Floats) -> Ints = array!(|i in 2| _mm256_cvtps_epi32(a[i]));
        fn splat_float(value: f32) -> Floats = [_mm256_set1_ps(value); 2];
        fn add_floats(a: Floats, b: Floats) -> Floats = array!(|i in 2| _mm256_add_ps(a[i], b[i]));
        fn mul_floats(a: Floats, b: Floats) -> Floats = array!(|i in 2| _mm256_mul_ps(a[i], b[i]));
        fn div_floats(a: Floats, b: Floats) -> Floats = array!(|i in 2| _mm256_div_ps(a[i], b[i]));
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = array!(|i in 2| _mm256_fmadd_ps(a[i], b[i], c[i]));
        fn min(a: Floats, b: Floats) -> Floats = array!(|i in 2| _mm256_min_ps(a[i], b[i]));
        fn max(a: Floats, b: Floats) -> Floats = array!(|i in 2| _mm256_max_ps(a[i], b[i]));
        fn widen(bytes: [u8; LANES]) -> Ints = {
            let halves: [i64; 2] = bytemuck::cast(bytes);
            array!(|i in 2| _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(halves[i])))
        };
        fn narrow(a: Ints) -> [u8; LANES] = {
            let pairs = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(a[0], a[1]));
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256::<1>(pairs));
            transmute::<__m128i, [u8; LANES]>(bytes)
        };
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    fn write_bytes<const N: usize>(self, target: &mut [u8], values: [Ints; N], zero_point: u8) {
        for (target, [first, second]) in target.chunks_mut(LANES).zip(values) {
            // SAFETY: the token proves that the CPU has AVX2.
            let bytes = unsafe {
                let pairs = _mm256_add_epi16(_mm256_packs_epi32(first, second), _mm256_set1_epi16(zero_point.into()));
                // Packing works within each half of the register.
                let order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
                let bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pairs, pairs), order);
                transmute::<__m128i, [u8; LANES]>(_mm256_castsi256_si128(bytes))
            };
            write_start(target, bytes);
        }
    }
}

/// A mask of the first `count` lanes, or of all.
#[inline(always)]
fn first_lanes(count: usize) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

impl Lanes for Avx512 {
    type Ints = __m512i;
    type Floats = __m512;
    type Quads = __m512i;

    const TILE: [usize; 2] = [6, 4];

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has these instructions.
        unsafe { enabled(body) }
    }

    methods! {
        fn splat(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn add(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn sub(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        fn mul(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn shift_right(a: __m512i, bits: i32) -> __m512i = _mm512_srlv_epi32(a, _mm512_set1_epi32(bits));
        fn dot(sums: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_dpbusd_epi32(sums, a, b);
        fn to_floats(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn round(a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
        fn splat_float(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add_floats(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn mul_floats(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div_floats(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn widen(bytes: [u8; LANES]) -> __m512i = _mm512_cvtepu8_epi32(transmute::<[u8; LANES], __m128i>(bytes));
        fn narrow(a: __m512i) -> [u8; LANES] = transmute::<__m128i, [u8; LANES]>(_mm512_cvtepi32_epi8(a));
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }

    #[inline(always)]
    fn unsigned(self, words: __m512i) -> __m512i {
        words
    }

    #[inline(always)]
    fn signed(self, words: __m512i) -> __m512i {
        words
    }

    #[inline(always)]
    fn read(self, source: &[i32]) -> __m512i {
        // SAFETY: the mask covers no more than the slice.
        unsafe { _mm512_maskz_loadu_epi32(first_lanes(source.len()) as u16, source.as_ptr()) }
    }

    #[inline(always)]
    fn read_bytes(self, source: &[u8]) -> __m512i {
        // SAFETY: the mask covers no more than the slice.
        unsafe { _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(source.len()) as u16, source.as_ptr().cast())) }
    }

    #[inline(always)]
    fn write(self, target: &mut [i32], values: __m512i) {
        // SAFETY: the mask covers no more than the slice.
        unsafe { _mm512_mask_storeu_epi32(target.as_mut_ptr(), first_lanes(target.len()) as u16, values) }
    }

    #[inline(always)]
    fn write_bytes<const N: usize>(self, target: &mut [u8], values: [__m512i; N], zero_point: u8) {
        let mask = first_lanes(target.len().min(N * LANES));
        let start = target.as_mut_ptr().cast();
        // SAFETY: the token proves that the CPU has these instructions, and the mask covers no more than the slice.
        unsafe {
            if N == 1 {
                let bytes = _mm512_cvtepi32_epi8(self.add(values[0], self.splat(zero_point.into())));
                return _mm_mask_storeu_epi8(start, mask as u16, bytes);
            }
            let zero_point = _mm512_set1_epi16(zero_point.into());
            let low = _mm512_add_epi16(_mm512_packs_epi32(values[0], values[1 % N]), zero_point);
            let high = _mm512_add_epi16(_mm512_packs_epi32(values[2 % N], values[3 % N]), zero_point);
            // Packing works within each quarter of the register, which leaves the words transposed.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let bytes = _mm512_permutexvar_epi32(order, _mm512_packus_epi16(low, high));
            if N == 2 {
                _mm256_mask_storeu_epi8(start, mask as u32, _mm512_castsi512_si256(bytes));
            } else {
                _mm512_mask_storeu_epi8(start, mask, bytes);
            }
        }
    }
}

impl Avx512 {
    /// Looks each byte up in a table that four registers hold. Returns false if the CPU cannot permute bytes.
    pub(super) fn look_up(self, x: &[u8], y: &mut [u8], table: &[u8; 256]) -> bool {
        #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
        fn permute(x: &[u8], y: &mut [u8], table: [__m512i; 4]) {
            for (x, y) in x.chunks(64).zip(y.chunks_mut(64)) {
                let mask = first_lanes(x.len().min(y.len()));
                // SAFETY: the mask covers no more than either slice.
                unsafe {
                    let bytes = _mm512_maskz_loadu_epi8(mask, x.as_ptr().cast());
                    let low = _mm512_permutex2var_epi8(table[0], bytes, table[1]);
                    let high = _mm512_permutex2var_epi8(table[2], bytes, table[3]);
                    let results = _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), low, high);
                    _mm512_mask_storeu_epi8(y.as_mut_ptr().cast(), mask, results);
                }
            }
        }
        let can_permute = is_x86_feature_detected!("avx512vbmi");
        if can_permute {
            // SAFETY: the token and the test prove that the CPU has these instructions, and any bytes are a vector.
            unsafe { permute(x, y, transmute::<[u8; 256], [__m512i; 4]>(*table)) };
        }
        can_permute
    }
}
