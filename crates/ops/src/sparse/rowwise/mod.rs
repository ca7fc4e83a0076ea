//! Tables whose rows are quantised one by one: a row is codes of 8, 4 or 2 bits that stand for `code * scale + bias`.

mod lookup;
mod quantize;
mod stochastic;

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Call, Example, Registry, Result, fail};
use demitasse_tensor::{DType, Dim, Tensor, f16};

use crate::support::inputs::rows_and_width;
pub(super) use lookup::PrunedRows;

/// The place and the type of a row's scale and bias.
#[derive(Clone, Copy, PartialEq)]
enum ScaleStorage {
    /// After the row's codes, as float32.
    Single,
    /// After the row's codes, as float16.
    Half,
    /// In a float32 matrix of their own, the last input.
    Apart,
}

#[derive(Clone, Copy, PartialEq)]
struct RowFormat {
    bits: usize,
    scale_storage: ScaleStorage,
}

impl RowFormat {
    const FUSED_8: Self = Self { bits: 8, scale_storage: ScaleStorage::Single };
    const FUSED_8_HALF: Self = Self { bits: 8, scale_storage: ScaleStorage::Half };
    const FUSED_4: Self = Self { bits: 4, scale_storage: ScaleStorage::Half };
    const FUSED_2: Self = Self { bits: 2, scale_storage: ScaleStorage::Half };
    const APART_8: Self = Self { bits: 8, scale_storage: ScaleStorage::Apart };

    fn codes_per_byte(self) -> usize {
        8 / self.bits
    }

    fn tail_bytes(self) -> usize {
        match self.scale_storage {
            ScaleStorage::Single => 8,
            ScaleStorage::Half => 4,
            ScaleStorage::Apart => 0,
        }
    }

    /// The number of values in a row of this many bytes.
    fn width(self, bytes: Dim) -> Dim {
        bytes.map(|bytes| bytes.checked_sub(self.tail_bytes())?.checked_mul(self.codes_per_byte()))
    }

    /// Adds a table of four rows.
    fn example(self, example: Example) -> Example {
        let row = |row: u8| {
            let pair = [0.25 * f32::from(row + 1), f32::from(row) - 2.5];
            let tail = match self.scale_storage {
                ScaleStorage::Single => pair.map(f32::to_le_bytes).concat(),
                ScaleStorage::Half => pair.map(|value| f16::from_f32(value).to_le_bytes()).concat(),
                ScaleStorage::Apart => Vec::new(),
            };
            [27 * row, 255 - row, 78].into_iter().chain(tail)
        };
        example.values(&[4, 3 + self.tail_bytes()], &Vec::from_iter((0..4).flat_map(row)))
    }

    /// The ONNX form of decoding a matrix of rows that end in their scale and bias. ONNX cannot reinterpret bytes, so
    /// it is arithmetic.
    fn decoded<'f, 'a>(self, form: &'f Form<'a>, rows: Wire<'f, 'a>) -> Wire<'f, 'a> {
        let number = |value: f64| form.constant(Tensor::scalar(value));
        let rows = rows.cast(DType::F64);
        let tail = self.tail_bytes() as i64;
        let columns =
            |start, end| form.node("Slice", [rows, form.integers([start]), form.integers([end]), form.integers([1])]);
        let divide = |value: Wire<'f, 'a>, by: Wire<'f, 'a>| value.combine("Div", by).apply("Floor");
        let split = |value: Wire<'f, 'a>, low_bits: i32| {
            let high = divide(value, number(2f64.powi(low_bits)));
            (high, value.combine("Sub", high.combine("Mul", number(2f64.powi(low_bits)))))
        };
        let powers = |count: usize, bits: usize| {
            form.constant(Tensor::vector(&Vec::from_iter((0..count).map(|place| 2f64.powi((place * bits) as i32)))))
        };
        let (exponent_bits, fraction_bits) = if self.scale_storage == ScaleStorage::Half { (5, 10) } else { (8, 23) };
        let float = |start, end| {
            let bytes = columns(start, end).combine("Mul", powers(self.tail_bytes() / 2, 8));
            let (rest, fraction) = split(bytes.combine("ReduceSum", form.integers([1])), fraction_bits);
            let (sign, exponent) = split(rest, exponent_bits);
            let leading = exponent.combine("Min", number(1.0)).combine("Mul", number(2f64.powi(fraction_bits)));
            let offset = number(f64::from((1 << (exponent_bits - 1)) - 1 + fraction_bits));
            let unit = number(2.0).combine("Pow", exponent.combine("Max", number(1.0)).combine("Sub", offset));
            let sign = number(1.0).combine("Sub", sign.combine("Add", sign));
            fraction.combine("Add", leading).combine("Mul", unit).combine("Mul", sign)
        };
        let mut codes = columns(0, -tail);
        if self.bits < 8 {
            let shifted =
                divide(codes.combine("Unsqueeze", form.integers([2])), powers(self.codes_per_byte(), self.bits));
            codes = split(shifted, self.bits as i32).1.apply("Flatten");
        }
        codes.combine("Mul", float(-tail, -tail / 2)).combine("Add", float(-tail / 2, i64::MAX)).cast(DType::F32)
    }
}

/// The first input, as rows of codes.
#[derive(Clone, Copy)]
struct Table<'a> {
    format: RowFormat,
    bytes: &'a [u8],
    rows: usize,
    stride: usize,
    /// The number of values in a row.
    width: usize,
    apart: &'a [[f32; 2]],
}

impl<'a> Table<'a> {
    /// A fused row is the last axis. If the scales are apart, a row is all axes but the first.
    fn new(call: &Call<'a>, format: RowFormat) -> Result<Self> {
        let bytes = call.input::<u8>(0)?;
        let mut apart = &[][..];
        let (mut rows, mut stride) = rows_and_width(call, 0)?;
        if format.scale_storage == ScaleStorage::Apart {
            call.expect_shape(call.input_count() - 1, [rows, 2])?;
            apart = call.input::<f32>(call.input_count() - 1)?.data.as_chunks().0;
        } else if let [front @ .., last] = bytes.shape {
            rows = front.iter().product();
            stride = *last;
        }
        let Some(width) = format.width(stride.into()).known() else {
            fail!(
                "{:?} is {}, but a row's scale and bias alone take {} bytes",
                call.name(0),
                call.describe(0),
                format.tail_bytes()
            );
        };
        Ok(Self { format, bytes: bytes.data, rows, stride, width, apart })
    }

    #[inline(always)]
    fn row(self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.stride..][..self.stride]
    }

    /// Adds a row's values, times `weight`, to `totals`.
    #[inline(always)]
    fn add_row(self, row: usize, weight: f32, totals: &mut [f32]) {
        let (codes, tail) = self.row(row).split_at(self.stride - self.format.tail_bytes());
        let [scale, bias] = match *tail {
            [a, b, c, d, e, f, g, h] => [f32::from_le_bytes([a, b, c, d]), f32::from_le_bytes([e, f, g, h])],
            [a, b, c, d] => [f16::from_le_bytes([a, b]).to_f32(), f16::from_le_bytes([c, d]).to_f32()],
            _ => self.apart[row],
        };
        match self.format.bits {
            8 => add_codes::<1>(codes, weight * scale, weight * bias, totals),
            4 => add_codes::<2>(codes, weight * scale, weight * bias, totals),
            _ => add_codes::<4>(codes, weight * scale, weight * bias, totals),
        }
    }
}

/// Adds a row of codes. Each byte holds `N` codes, the first in its lowest bits.
#[inline(always)]
fn add_codes<const N: usize>(bytes: &[u8], scale: f32, bias: f32, totals: &mut [f32]) {
    let bits = 8 / N;
    for (totals, &byte) in totals.as_chunks_mut::<N>().0.iter_mut().zip(bytes) {
        for (place, total) in totals.iter_mut().enumerate() {
            *total += scale * (i32::from(byte) >> (place * bits) & ((1 << bits) - 1)) as f32 + bias;
        }
    }
}

pub(super) fn register(ops: &Registry) {
    lookup::register(ops);
    quantize::register(ops);
    stochastic::register(ops);
}
