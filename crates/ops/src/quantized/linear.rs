//! ONNX's conversions between floats and plain bytes, whose scale and zero point are inputs.

use demitasse_kernels::int8::{self as kernels, Bytes, Rounding};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Fact, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Extents, Tensor};

use crate::compose::{self, Val, op};
use crate::roles::DeclareRoles;
use crate::support::imported::declare_onnx;

/// `onnx::QuantizeLinear`, with one scale for the whole tensor.
#[derive(Arguments)]
pub struct QuantizeLinear {}

/// `onnx::DequantizeLinear`, with one scale for the whole tensor.
#[derive(Arguments)]
pub struct DequantizeLinear {}

/// `onnx::DequantizeWeights`, which is ONNX's `DequantizeLinear` of a constant.
#[derive(Arguments)]
pub struct DequantizeWeights {
    /// The axis along which the scale varies, if it does.
    #[default(1)]
    pub axis: i64,
    /// The number of values along that axis that share a scale, or zero if the scales are a vector.
    #[default(0)]
    pub block_size: usize,
}

impl DequantizeWeights {
    /// Makes a scale or a zero point floats that broadcast to `x`.
    pub fn spread<'b>(&self, x: Val<'b>, value: Val<'b>) -> Result<Val<'b>> {
        let value = value.cast(DType::F32);
        Ok(match value.rank()? {
            0 => value,
            1 if value.declared_size(0) == Some(1) => value.reshape(&[]),
            _ if self.block_size > 0 => {
                let blocks = x.size(self.axis).count_up() / x.builder.integer(self.block_size as i64);
                value.gather(x.axis(self.axis)?, blocks)
            }
            1 => value.unsqueeze(&Vec::from_iter(1..x.rank()? - x.axis(self.axis)?)),
            _ => value,
        })
    }

    /// The arithmetic on the integers, the scale and perhaps the zero point.
    pub fn decompose<'b>(&self, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let x = inputs[0].cast(DType::F32);
        let centered = match inputs.get(2) {
            Some(&zero_point) => x - self.spread(x, zero_point)?,
            None => x,
        };
        Ok(vec![centered * self.spread(x, inputs[1])?])
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        if self.block_size > 0 {
            return compose::lower(Self::decompose, self, form);
        }
        form.set(0, form.node("DequantizeLinear", form.inputs()).with("axis", self.axis))
    }
}

/// Rounds `steps` with ties to even, adds the zero point, and saturates to an integer type with these limits.
pub fn saturated<'b>(steps: Val<'b>, zero_point: Val<'b>, dtype: DType, [low, high]: [f32; 2]) -> Val<'b> {
    let shifted = steps.apply("onnx::Round") + zero_point.cast(DType::F32);
    shifted.through(op("Clip").with("min", low).with("max", high)).cast(dtype)
}

fn quantize_by_parts<'b>(inputs: &[Val<'b>]) -> Val<'b> {
    let dtype = inputs[2].dtype();
    let limits = if dtype == DType::I8 { [-128.0, 127.0] } else { [0.0, 255.0] };
    saturated(inputs[0] / inputs[1], inputs[2], dtype, limits)
}

/// The bytes of a uint8 or int8 input, and whether they are signed.
pub(super) fn byte_input<'a>(call: &Call<'a>, input: usize) -> Result<(&'a [u8], bool)> {
    match call.dtype(input)? {
        dtype @ (DType::U8 | DType::I8) => Ok((call.tensor(input)?.as_bytes()?, dtype == DType::I8)),
        _ => Err(call.wrong_dtype(input, &[DType::U8, DType::I8])),
    }
}

/// The third input as the zero point of unsigned bytes, and whether it is signed.
fn zero_point(call: &Call<'_>) -> Result<(u8, bool)> {
    ensure!(call.shape(1)?.is_empty() && call.shape(2)?.is_empty(), "the scale and the zero point must be scalars");
    match byte_input(call, 2)? {
        (&[byte], is_signed) => Ok((if is_signed { byte ^ 0x80 } else { byte }, is_signed)),
        _ => fail!("{:?} is {}, but one byte is wanted", call.name(2), call.describe(2)),
    }
}

pub(super) fn flipped(bytes: &[u8]) -> Vec<u8> {
    let mut flipped = vec![0; bytes.len()];
    kernels::flip_signs(bytes, &mut flipped);
    flipped
}

fn quantize(call: &Call<'_>) -> Result<()> {
    let x = call.input::<f32>(0)?;
    let (zero_point, is_signed) = zero_point(call)?;
    let rounding = Rounding::new(call.scalar(1)?, zero_point);
    let y = call.output_tensor(0, call.dtype(2)?, x.shape)?.as_mut_bytes()?;
    kernels::quantize(&x, y, rounding);
    if is_signed {
        y.copy_from_slice(&flipped(y));
    }
    Ok(())
}

fn dequantize(call: &Call<'_>) -> Result<()> {
    let (zero_point, is_signed) = zero_point(call)?;
    if call.dtype(0)? != call.dtype(2)? {
        return Err(call.wrong_dtype(0, &[call.dtype(2)?]));
    }
    let values = byte_input(call, 0)?.0;
    let unsigned = is_signed.then(|| flipped(values));
    let x = Bytes { values: unsigned.as_deref().unwrap_or(values), scale: call.scalar(1)?, zero_point };
    kernels::dequantize(x, call.output(0, call.shape(0)?)?);
    Ok(())
}

fn quantize_dynamically(call: &Call<'_>) -> Result<()> {
    let x = call.input::<f32>(0)?;
    let [low, high] = kernels::range(&x);
    let scale = if low == high { 1.0 } else { (high - low) / f32::from(u8::MAX) };
    let zero_point = (-low / scale).round_ties_even() as u8;
    kernels::quantize(&x, call.output(0, x.shape)?, Rounding::new(scale, zero_point));
    call.optional_output(1, [0usize; 0])?.into_iter().for_each(|output| output.fill(scale));
    call.optional_output(2, [0usize; 0])?.into_iter().for_each(|output| output.fill(zero_point));
    Ok(())
}

fn quantize_dynamically_by_parts<'b>(inputs: &[Val<'b>]) -> Vec<Val<'b>> {
    let x = inputs[0];
    let zero = x.like(0);
    let [lowest, highest] = ["Min", "Max"].map(|kind| x.reshape(&[-1]).reduce(kind, &[0]).reshape(&[]));
    let range = highest.max(zero) - lowest.min(zero);
    let scale = range.equals(zero).select(x.like(1), range / x.like(u8::MAX));
    let zero_point = saturated(zero - lowest.min(zero) / scale, zero, DType::U8, [0.0, 255.0]);
    vec![quantize_by_parts(&[x, scale, zero_point]), scale, zero_point]
}

/// Gives the first output this type, and the first input's shape once that is known.
pub(super) fn retyped(facts: &mut Inference<'_>, dtype: DType) -> Result<()> {
    let dims = facts.input(0)?.dims.clone();
    facts.set_fact(0, Fact { dtype: Some(dtype), dims, ..Fact::default() })
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<QuantizeLinear>(ops, "QuantizeLinear", "X, scale, zero_point")
        .shape(|_, facts| retyped(facts, facts.dtype(2)?))
        .run(|_, call| quantize(call))
        .decomposition(|_, inputs| Ok(vec![quantize_by_parts(inputs)]))
        .onnx_as("QuantizeLinear")
        .example(|e| e.floats(&[3, 7]).values(&[], &[0.01f32]).values(&[], &[100u8]))
        .example(|e| e.floats(&[5]).values(&[], &[0.005f32]).values(&[], &[-3i8]));
    declare_onnx::<DequantizeLinear>(ops, "DequantizeLinear", "X, scale, zero_point")
        .shape(|_, facts| retyped(facts, DType::F32))
        .run(|_, call| dequantize(call))
        .decomposition(|_, inputs| DequantizeWeights { axis: 1, block_size: 0 }.decompose(inputs))
        .onnx_as("DequantizeLinear")
        .example(|e| e.values(&[2, 2], &[0u8, 9, 200, 255]).values(&[], &[0.5f32]).values(&[], &[100u8]))
        .example(|e| e.values(&[3], &[-128i8, 0, 127]).values(&[], &[0.5f32]).values(&[], &[-3i8]));
    // It is not folded, so that the weights are still bytes when the compiler looks for quantised layers.
    declare_onnx::<DequantizeWeights>(ops, "DequantizeWeights", "X, scale, zero_point?")
        .impure()
        .shape(|_, facts| retyped(facts, DType::F32))
        .run(|op, call| {
            byte_input(call, 0)?;
            compose::run(DequantizeWeights::decompose, op, call)?;
            Ok(())
        })
        .decomposition(DequantizeWeights::decompose)
        .onnx(DequantizeWeights::onnx);
    declare_onnx::<()>(ops, "DynamicQuantizeLinear", "X")
        .outputs("Y, scale?, zero_point?")
        .shape(|(), facts| {
            retyped(facts, DType::U8)?;
            facts.set(1, DType::F32, [0usize; 0].dims())?;
            facts.set(2, DType::U8, [0usize; 0].dims())
        })
        .run(|(), call| quantize_dynamically(call))
        .decomposition(|(), inputs| Ok(quantize_dynamically_by_parts(inputs)))
        .device(|(), form| compose::lower(|(), inputs| Ok(quantize_dynamically_by_parts(inputs)), &(), form))
        .onnx(|(), form| {
            let outputs = form.node("DynamicQuantizeLinear", form.inputs()).outputs(3);
            form.set_all(outputs.into_iter().take(form.output_count()))
        })
        .example(|e| e.tensor(Tensor::vector(&[-1.0f32, 0.3, 1.55, 0.01])).outputs(3));
}
