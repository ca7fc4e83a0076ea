//! Products in bfloat16, on processors whose AVX-512 has them.
//!
//! The rows are rounded once, and then pass over all the weights. A pair of rounded values takes the place of one
//! float32 on both sides, so the tile is the ordinary one at half the depth, with another instruction.

use std::arch::x86_64::__m512;

use crate::product::{F32, Factor, Packing, Product, Runs};
use crate::scratch::Scratch;
use crate::simd::{Avx512, Bf16Products, Simd, Token, enter};
use crate::tile::{Grid, Target, sweep};
use crate::weights::{Format, Panels};

impl Factor<Avx512> for Bf16Products {
    const SIZE: usize = 4;

    #[inline(always)]
    unsafe fn load(simd: Avx512, rows: *const u8, width: usize, step: usize, column: usize) -> __m512 {
        // SAFETY: this is the caller's promise.
        unsafe { F32::load(simd, rows, width, step, column) }
    }

    #[inline(always)]
    fn mul_add(self, _: Avx512, value: __m512, weights: __m512, sum: __m512) -> __m512 {
        // SAFETY: the other token proves that the CPU has AVX-512.
        unsafe { Bf16Products::mul_add(self, value, weights, sum) }
    }
}

/// # Safety
/// As for [`Packing::multiply`]. The runs must be contiguous and of an even length, and the panels long enough.
pub(crate) unsafe fn multiply(packing: Packing, input: Grid, runs: Runs, panels: Panels, target: &Target) {
    let Token::Avx512(simd) = packing.set.0 else { unreachable!("the weights were packed for AVX-512") };
    let factor = simd.bf16_products().expect("the weights were packed for this CPU");
    let pairs = runs.depth() / 2;
    // The last store of a row may reach a whole vector past its end.
    let stride = pairs.next_multiple_of(Avx512::LANES) + Avx512::LANES;
    let mut rounded = Scratch::<f32>::new(target.lines * target.width * stride);
    enter!(simd, {
        let mut rows = rounded.chunks_exact_mut(stride);
        for line in 0..target.lines {
            for (position, row) in (0..target.width).zip(&mut rows) {
                for (run, &offset) in runs.offsets.iter().enumerate() {
                    // SAFETY: the caller vouches for the run.
                    let values =
                        unsafe { std::slice::from_raw_parts(input.at(line, position).add(offset), runs.length) };
                    round(simd, factor, values, &mut row[run * runs.length / 2..]);
                }
            }
        }
    });

    let rows = Grid { start: rounded.as_ptr(), line_step: target.width * stride, step: stride };
    let lanes = Panels { format: Format::F32, ..panels };
    packing.for_each_block(Runs::contiguous(pairs), lanes, target, &mut |shift, stream, chunk| {
        // SAFETY: each row holds `pairs` values, and the caller vouches for the rest.
        unsafe { enter!(simd, sweep(simd, &mut Product { factor, stream }, rows.shifted(shift), chunk)) };
    });
}

#[inline(always)]
fn round(simd: Avx512, factor: Bf16Products, values: &[f32], pairs: &mut [f32]) {
    for (values, pairs) in values.chunks(2 * Avx512::LANES).zip(pairs.chunks_exact_mut(Avx512::LANES)) {
        let second = simd.read(values.get(Avx512::LANES..).unwrap_or_default());
        // SAFETY: the other token proves that the CPU has AVX-512.
        simd.write(pairs, unsafe { factor.round(simd.read(values), second) });
    }
}
