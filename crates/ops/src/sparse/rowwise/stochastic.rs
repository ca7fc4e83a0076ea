//! Rows that are rounded up or down at random, so that gradients can be sent in few bits without a bias.
//!
//! A row starts with the width of its codes, the number of unused ones, and its bounds. The codes fill the lowest bits
//! of all its bytes first.

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim};
use rand::Rng;

use super::quantize::{EPSILON, bounds};
use crate::support::inputs::rows_of;

const HEADER: usize = 10;

#[derive(Arguments)]
struct FloatToFusedRandRowwiseQuantized {
    #[default(8)]
    bitwidth: usize,
    #[default(true)]
    random: bool,
}

/// The number of codes in a byte, and the greatest code.
fn capacity(bits: usize) -> Result<(usize, u8)> {
    ensure!(matches!(bits, 1 | 2 | 4 | 8), "the codes have {bits} bits, but 1, 2, 4 or 8 are wanted");
    Ok((8 / bits, u8::MAX >> (8 - bits)))
}

fn matrix_shape(call: &Call<'_>, least_width: usize) -> Result<[usize; 2]> {
    match *call.shape(0)? {
        [rows, width] if width >= least_width => Ok([rows, width]),
        _ => fail!(
            "{:?} is {}, but a matrix of at least {least_width} columns is wanted",
            call.name(0),
            call.describe(0)
        ),
    }
}

impl FloatToFusedRandRowwiseQuantized {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let [rows, width] = matrix_shape(call, 1)?;
        let (per_byte, top) = capacity(self.bitwidth)?;
        let bytes = width.div_ceil(per_byte);
        let mut random = call.random();
        let table = call.output::<u8>(0, [rows, HEADER + bytes])?;
        table.fill(0);
        for (values, row) in call.input::<f32>(0)?.chunks_exact(width).zip(table.chunks_exact_mut(HEADER + bytes)) {
            let [low, high] = bounds(values);
            row[0] = self.bitwidth as u8;
            row[1] = (bytes * per_byte - width) as u8;
            row[2..HEADER].copy_from_slice([low, high].map(f32::to_le_bytes).as_flattened());
            let inverse = 1.0 / ((high - low) / f32::from(top) + EPSILON);
            for (column, value) in values.iter().enumerate() {
                let level = (value - low) * inverse;
                let code = if self.random { (level + random.random::<f32>()).floor() } else { level.round_ties_even() };
                row[HEADER + column % bytes] |= top.min(code as u8) << (column / bytes * self.bitwidth);
            }
        }
        Ok(())
    }
}

fn decode(call: &Call<'_>) -> Result<()> {
    let [rows, stride] = matrix_shape(call, HEADER + 1)?;
    let table = call.input::<u8>(0)?;
    let &[bits, unused, ..] = table.data else { fail!("{:?} has no row to tell the width from", call.name(0)) };
    let (per_byte, top) = capacity(bits.into())?;
    let bytes = stride - HEADER;
    ensure!(usize::from(unused) < per_byte, "a row declares {unused} unused codes, but a byte holds {per_byte}");
    let width = bytes * per_byte - usize::from(unused);
    for (row, values) in table.chunks_exact(stride).zip(call.output::<f32>(0, [rows, width])?.chunks_exact_mut(width)) {
        ensure!(row[..2] == [bits, unused], "the rows of {:?} differ in the width of their codes", call.name(0));
        let [low, high] = [0, 1].map(|bound| f32::from_le_bytes(row[2..HEADER].as_chunks().0[bound]));
        for (column, value) in values.iter_mut().enumerate() {
            let code = row[HEADER + column % bytes] >> (column / bytes * usize::from(bits)) & top;
            *value = low + f32::from(code) * ((high - low) / f32::from(top) + EPSILON);
        }
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<FloatToFusedRandRowwiseQuantized>(
        "Quantises each row to `bitwidth` bits, rounding up or down at random.",
    )
    .outputs("table")
    .impure()
    .no_gradient()
    .shape(|_, facts| facts.set(0, DType::U8, [rows_of(facts, 0)?, Dim::UNKNOWN]))
    .run(FloatToFusedRandRowwiseQuantized::run)
    .example(|example| example.floats(&[2, 7]).with("bitwidth", 2).with("random", false));

    ops.declare_as::<()>("FusedRandRowwiseQuantizedToFloat", "Undoes `FloatToFusedRandRowwiseQuantized`.")
        .inputs("table")
        .no_gradient()
        .shape(|(), facts| facts.set(0, DType::F32, [rows_of(facts, 0)?, Dim::UNKNOWN]))
        .run(|(), call| decode(call))
        .example(|example| example.values(&[1, 12], &[2u8, 1, 0, 0, 128, 191, 0, 0, 0, 64, 0b0110_1100, 0b0001_1011]));
}
