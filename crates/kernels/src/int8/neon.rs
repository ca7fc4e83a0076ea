//! Integer vectors on NEON with the dot product extension.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::lanes::{Choice, LANES, Lanes, array, methods};
use crate::InstructionSet;
use crate::simd::Token;

#[derive(Clone, Copy, Debug)]
pub(super) struct DotProduct(());

pub(super) fn choose(set: InstructionSet) -> Option<Choice> {
    let is_usable = matches!(set.0, Token::Neon(_)) && is_aarch64_feature_detected!("dotprod");
    is_usable.then_some(Choice::DotProduct(DotProduct(())))
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction reads and writes only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

type Ints = [int32x4_t; 4];
type Floats = [float32x4_t; 4];

impl Lanes for DotProduct {
    type Ints = Ints;
    type Floats = Floats;
    type Quads = Ints;

    const TILE: [usize; 2] = [6, 1];
    const SHIFT: i32 = 128;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has these instructions.
        unsafe { enabled(body) }
    }

    methods! {
        fn splat(value: i32) -> Ints = [vdupq_n_s32(value); 4];
        fn add(a: Ints, b: Ints) -> Ints = array!(|i in 4| vaddq_s32(a[i], b[i]));
        fn sub(a: Ints, b: Ints) -> Ints = array!(|i in 4| vsubq_s32(a[i], b[i]));
        fn mul(a: Ints, b: Ints) -> Ints = array!(|i in 4| vmulq_s32(a[i], b[i]));
        fn and(a: Ints, b: Ints) -> Ints = array!(|i in 4| vandq_s32(a[i], b[i]));
        fn shift_right(a: Ints, bits: i32) -> Ints =
            array!(|i in 4| vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a[i]), vdupq_n_s32(-bits))));
        fn unsigned(words: Ints) -> Ints = array!(|i in 4| veorq_s32(words[i], vdupq_n_s32(0x8080_8080_u32 as i32)));
        fn dot(sums: Ints, a: Ints, b: Ints) -> Ints = array!(|i in 4| signed_dot(sums[i], a[i], b[i]));
        fn to_floats(a: Ints) -> Floats = array!(|i in 4| vcvtq_f32_s32(a[i]));
        fn round(a: Floats) -> Ints = array!(|i in 4| vcvtnq_s32_f32(a[i]));
        fn splat_float(value: f32) -> Floats = [vdupq_n_f32(value); 4];
        fn add_floats(a: Floats, b: Floats) -> Floats = array!(|i in 4| vaddq_f32(a[i], b[i]));
        fn mul_floats(a: Floats, b: Floats) -> Floats = array!(|i in 4| vmulq_f32(a[i], b[i]));
        fn div_floats(a: Floats, b: Floats) -> Floats = array!(|i in 4| vdivq_f32(a[i], b[i]));
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = array!(|i in 4| vfmaq_f32(c[i], a[i], b[i]));
        fn min(a: Floats, b: Floats) -> Floats = array!(|i in 4| vbslq_f32(vcltq_f32(a[i], b[i]), a[i], b[i]));
        fn max(a: Floats, b: Floats) -> Floats = array!(|i in 4| vbslq_f32(vcgtq_f32(a[i], b[i]), a[i], b[i]));
        fn widen(bytes: [u8; LANES]) -> Ints = {
            let bytes = transmute::<[u8; LANES], uint8x16_t>(bytes);
            let low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes)));
            let high = vreinterpretq_s16_u16(vmovl_high_u8(bytes));
            [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)]
        };
        fn narrow(a: Ints) -> [u8; LANES] = {
            let low = vmovn_high_s32(vmovn_s32(a[0]), a[1]);
            let high = vmovn_high_s32(vmovn_s32(a[2]), a[3]);
            transmute::<int8x16_t, [u8; LANES]>(vmovn_high_s16(vmovn_s16(low), high))
        };
        fn prefetch(address: *const u8) -> () =
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }

    #[inline(always)]
    fn signed(self, words: Ints) -> Ints {
        words
    }
}
