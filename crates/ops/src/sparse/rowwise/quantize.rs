//! Making quantised tables.

use demitasse_kernels::{parallel_chunks_mut, parallel_zip_mut};
use demitasse_runtime::{Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, f16};

use super::{RowFormat, ScaleStorage};
use crate::support::inputs::{expect_dtype, rows_and_width, rows_of};

/// A term that keeps the inverse of a row's span finite.
pub(super) const EPSILON: f32 = 1e-8;

/// The least and the greatest value, or zeros if there are none.
pub(super) fn bounds(values: &[f32]) -> [f32; 2] {
    let first = values.first().copied().unwrap_or_default();
    values.iter().fold([first; 2], |[low, high], &value| [low.min(value), high.max(value)])
}

/// Evenly spaced levels, numbered from zero to `top`.
#[derive(Clone, Copy)]
struct Levels {
    bias: f32,
    scale: f32,
    inverse: f32,
    top: f32,
}

impl Levels {
    /// Levels for eight bits, with a scale and a bias of float32.
    fn exact([low, high]: [f32; 2]) -> Self {
        Self { bias: low, scale: (high - low) / 255.0, inverse: 255.0 / (high - low + EPSILON), top: 255.0 }
    }

    /// Levels whose scale and bias are rounded to float16. The codes allow for that rounding.
    fn new([low, high]: [f32; 2], bits: usize) -> Self {
        let top = ((1 << bits) - 1) as f32;
        let bias = f16::from_f32(low).to_f32();
        let scale = Some(f16::from_f32((high - bias) / top).to_f32()).filter(|&scale| scale != 0.0).unwrap_or(1.0);
        Self { bias, scale, inverse: 1.0 / scale, top }
    }

    fn code(self, value: f32) -> f32 {
        ((value - self.bias) * self.inverse).round_ties_even().clamp(0.0, self.top)
    }

    fn squared_error(self, values: &[f32]) -> f64 {
        values.iter().map(|&value| f64::from(value - (self.code(value) * self.scale + self.bias)).powi(2)).sum()
    }

    /// Narrows the bounds step by step, each time on the side that costs less, and keeps the best local optimum.
    fn greedy(values: &[f32], bits: usize) -> Self {
        const STEPS: usize = 200;
        const MAX_TAKEN: usize = 32;
        let rate = |bounds| (Self::new(bounds, bits).squared_error(values), bounds);
        let whole @ [low, high] = bounds(values);
        let mut current = rate(whole);
        let step = (high - low) / STEPS as f32;
        let mut best = current;
        for _ in 0..MAX_TAKEN {
            let (error, [low, high]) = current;
            let raised = rate([low + step, high]);
            let lowered = rate([low, high - step]);
            if error < raised.0.min(lowered.0).min(best.0) {
                best = current;
            }
            current = if raised.0 < lowered.0 { raised } else { lowered };
        }
        Self::new(best.1, bits)
    }
}

/// Codes of `bits` bits, stored as `format` says. A fake table has narrower codes than its format.
#[derive(Clone, Copy)]
struct Quantizer {
    bits: usize,
    format: RowFormat,
}

impl Quantizer {
    fn table_dims(self, values: &[Dim]) -> Result<Dims> {
        let ([front @ .., width], per_byte) = (values, self.format.codes_per_byte()) else {
            fail!("a tensor with rows is wanted, not a scalar");
        };
        let fits = width.known().is_none_or(|width| width.is_multiple_of(per_byte));
        ensure!(fits, "a row has {width:?} values, but each byte takes {per_byte}");
        Ok(front
            .iter()
            .copied()
            .chain([width.map(|width| Some(width / per_byte + self.format.tail_bytes()))])
            .collect())
    }

    fn encode(self, values: &[f32], is_greedy: bool, row: &mut [u8]) {
        let levels = match (self.bits, self.format.scale_storage) {
            (8, ScaleStorage::Single) => Levels::exact(bounds(values)),
            _ if is_greedy => Levels::greedy(values, self.bits),
            _ => Levels::new(bounds(values), self.bits),
        };
        let (codes, tail) = row.split_at_mut(row.len() - self.format.tail_bytes());
        for (byte, values) in codes.iter_mut().zip(values.chunks_exact(self.format.codes_per_byte())) {
            *byte =
                values.iter().rfold(0, |byte: u32, &value| byte << self.format.bits | levels.code(value) as u32) as u8;
        }
        let pair = [levels.scale, levels.bias];
        match self.format.scale_storage {
            ScaleStorage::Half => {
                tail.copy_from_slice(pair.map(|value| f16::from_f32(value).to_le_bytes()).as_flattened())
            }
            _ => tail.copy_from_slice(pair.map(f32::to_le_bytes).as_flattened()),
        }
    }

    fn run(self, call: &Call<'_>, dtype: DType) -> Result<()> {
        expect_dtype(call, 0, dtype)?;
        let table = call.output_tensor(0, DType::U8, self.table_dims(call.dims(0)?)?)?;
        let values = call.tensor(0)?.cast(DType::F32)?;
        let last = table.rank() - 1;
        let width = values.shape()[last];
        let stride = table.shape()[last];
        let values = values.as_slice::<f32>()?;
        let is_greedy = self.bits < 8 && call.definition().engine.as_deref() == Some("GREEDY");
        parallel_chunks_mut(table.as_mut_slice()?, stride, width * if is_greedy { 256 } else { 4 }, |rows, table| {
            for (row, bytes) in rows.zip(table.chunks_exact_mut(stride)) {
                self.encode(&values[row * width..][..width], is_greedy, bytes);
            }
        });
        Ok(())
    }
}

fn quantize_apart(call: &Call<'_>) -> Result<()> {
    const LEAST_SPAN: f32 = 1e-10;
    let (rows, width) = rows_and_width(call, 0)?;
    let values = call.input::<f32>(0)?;
    let outputs = (call.output::<u8>(0, values.shape)?, call.output::<f32>(1, [rows, 2])?);
    parallel_zip_mut(rows, 4 * width, outputs, |rows, (codes, pairs)| {
        for (position, (row, pair)) in rows.zip(pairs.as_chunks_mut().0).enumerate() {
            let values = &values[row * width..][..width];
            let [low, high] = bounds(values);
            *pair = [if high - low < LEAST_SPAN { 1.0 } else { (high - low) / 255.0 }, low];
            let inverse = 1.0 / pair[0];
            codes[position * width..]
                .iter_mut()
                .zip(values)
                .for_each(|(code, value)| *code = ((value - low) * inverse).round() as u8);
        }
    });
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    const BYTES: &str = "Quantises each row to 8 bits, and ends it with its scale and bias.";
    const PACKED: &str = "Packs each row into narrow codes, and ends it with a float16 scale and bias. The engine `GREEDY` clips outliers.";
    const FAKE: &str = "Quantises each row to narrow codes, but stores them as a fused 8-bit table.";
    for (half, stem, bits, format, doc) in [
        ("HalfFloat", "8BitRowwiseQuantized", 8, RowFormat::FUSED_8, BYTES),
        ("HalfFloat", "8BitRowwiseQuantizedHalfScaleBias", 8, RowFormat::FUSED_8_HALF, BYTES),
        ("Half", "4BitRowwiseQuantized", 4, RowFormat::FUSED_4, PACKED),
        ("Half", "2BitRowwiseQuantized", 2, RowFormat::FUSED_2, PACKED),
        ("Half", "4BitFakeRowwiseQuantized", 4, RowFormat::FUSED_8, FAKE),
        ("Half", "2BitFakeRowwiseQuantized", 2, RowFormat::FUSED_8, FAKE),
    ] {
        let quantizer = Quantizer { bits, format };
        for (dtype, source) in [(DType::F32, "Float"), (DType::F16, half)] {
            ops.declare_as::<()>(format!("{source}ToFused{stem}"), doc)
                .outputs("table")
                .no_gradient()
                .shape(move |(), facts| facts.set(0, DType::U8, quantizer.table_dims(facts.dims(0)?)?))
                .run(move |(), call| quantizer.run(call, dtype))
                .example(move |example| example.floats(&[3, 8]).cast(dtype));
        }
    }

    ops.declare_as::<()>(
        "FloatToRowwiseQuantized8Bits",
        "Quantises each row to 8 bits, and gives its scale and bias apart.",
    )
    .outputs("table, scale_bias")
    .no_gradient()
    .shape(|(), facts| {
        facts.set(0, DType::U8, facts.dims(0)?)?;
        facts.set(1, DType::F32, [rows_of(facts, 0)?, 2.into()])
    })
    .run(|(), call| quantize_apart(call))
    .example(|example| example.floats(&[3, 2, 2]));
}
