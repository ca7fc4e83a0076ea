//! Quantised operators.
//!
//! Caffe2's work on quantised tensors: those that make and unmake them are here, and the rest are twins of float
//! operators. ONNX's work on plain bytes. A model rewrites those to the private operators of `layer`, `bytes` and `blocks`.

mod blocks;
mod bytes;
mod decode;
mod integer;
mod layer;
mod linear;
mod product;
mod table;
mod twin;

use demitasse_kernels::int8::{self as kernels, Bytes, Rounding};
use demitasse_proto::Argument;
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Error, Fact, Quantization, Registry, Result, Value, ensure, fail};
use demitasse_tensor::{DType, Element, Extents, Tensor, sharing};

pub use self::blocks::{BlockProduct, MatMulNBits, unpacked};
pub use self::bytes::{AddBytes, FlipSigns, LookUpBytes, Step};
pub use self::integer::{ConvInteger, MatMulInteger};
pub use self::layer::{QuantizedLayer, QuantizedStrips};
pub use self::linear::{DequantizeLinear, DequantizeWeights, QuantizeLinear, saturated};

/// The quantisation that an operator's result is to have.
#[derive(Arguments, Clone, Copy)]
struct Output {
    #[name("Y_scale")]
    scale: Option<f32>,
    #[name("Y_zero_point")]
    zero_point: Option<i32>,
}

impl Output {
    fn or(self, default: Quantization) -> Quantization {
        Quantization {
            scale: self.scale.unwrap_or(default.scale),
            zero_point: self.zero_point.unwrap_or(default.zero_point),
        }
    }

    fn stated(self) -> Quantization {
        self.or(Quantization { scale: 1.0, zero_point: 0 })
    }
}

/// The zero point of quantised bytes, once their quantisation is found to be valid.
fn zero_point(quantization: Quantization) -> Result<u8> {
    let has_valid_scale = quantization.scale >= f32::MIN_POSITIVE && quantization.scale.is_finite();
    match u8::try_from(quantization.zero_point) {
        Ok(byte) if has_valid_scale => Ok(byte),
        _ => Err(Error::new(format!(
            "it meets {quantization}, but needs a positive scale and a zero point from 0 to 255"
        ))),
    }
}

/// The rounding to bytes of this quantisation.
fn rounding(quantization: Quantization, relu: bool) -> Result<Rounding> {
    let zero_point = zero_point(quantization)?;
    Ok(Rounding { min: if relu { zero_point } else { 0 }, ..Rounding::new(quantization.scale, zero_point) })
}

/// A quantised input whose integers are `T`.
fn quantized<'a, T: Element>(call: &Call<'a>, input: usize) -> Result<(&'a Tensor, Quantization)> {
    match call.value(input)?.parts() {
        Some((integers, Some(quantization))) if integers.dtype() == T::DTYPE => Ok((integers, quantization)),
        _ => fail!("{:?} is {}, but quantised {} is wanted", call.name(input), call.describe(input), T::DTYPE),
    }
}

/// The bytes, scale and zero point of an input.
fn bytes<'a>(call: &Call<'a>, input: usize) -> Result<Bytes<'a>> {
    let (integers, quantization) = quantized::<u8>(call, input)?;
    Ok(rounding(quantization, false)?.bytes(integers.as_slice()?))
}

/// Lets `fill` write the integers of the first output, in the memory that it had.
fn write<T: Element>(
    call: &Call<'_>,
    shape: &[usize],
    quantization: Quantization,
    fill: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<()> {
    let output = call.output_value(0)?;
    let mut integers = std::mem::take(output.make_tensor());
    // The executor looks for overlaps only between plain tensors, so quantised ones never alias.
    if sharing::is_alias(&integers) {
        integers = Tensor::default();
    }
    integers.reset(T::DTYPE, shape)?;
    fill(integers.as_mut_slice()?)?;
    *output = Value::new(integers, Some(quantization));
    Ok(())
}

fn quantize(call: &Call<'_>, numbers: &Tensor, quantization: Quantization, relu: bool) -> Result<()> {
    write(call, numbers.shape(), quantization, |y| {
        kernels::quantize(numbers.as_slice()?, y, rounding(quantization, relu)?);
        Ok(())
    })
}

fn dequantize(call: &Call<'_>, input: usize, numbers: &mut Tensor) -> Result<()> {
    let x = bytes(call, input)?;
    numbers.reset(DType::F32, quantized::<u8>(call, input)?.0.shape())?;
    kernels::dequantize(x, numbers.as_mut_slice()?);
    Ok(())
}

fn quantized_fact(dtype: DType, shape: impl Extents, quantization: Quantization) -> Fact {
    Fact { quantization: Some(quantization), ..Fact::new(dtype, shape) }
}

/// The quantisation of an input, which an ONNX form holds as constants.
fn fixed(form: &Form<'_>, input: usize) -> Result<Quantization> {
    let error = || Error::unsupported(format!("ONNX needs input {input} to be quantised, and always in the same way"));
    form.fact(input).quantization.ok_or_else(error)
}

/// Adds a `QuantizeLinear` or a `DequantizeLinear` on bytes.
fn linear<'f, 'a>(form: &'f Form<'a>, kind: &str, x: Wire<'f, 'a>, quantization: Quantization) -> Result<Wire<'f, 'a>> {
    let scale = Tensor::scalar(quantization.scale);
    let zero_point = Tensor::scalar(zero_point(quantization)?);
    Ok(form.node(kind, [x, form.constant(scale), form.constant(zero_point)]))
}

#[derive(Arguments)]
struct Given {
    #[flatten]
    output: Output,
    shape: Vec<usize>,
    values: Argument,
}

impl Given {
    fn run<T: Element + Copy>(&self, call: &Call<'_>, values: &[T]) -> Result<()> {
        let shape = &self.shape;
        let count = values.len();
        let wanted = shape[..].dims().volume();
        ensure!(wanted == count, "it has {count} {} values, but the shape {shape:?} needs {wanted}", T::DTYPE);
        write(call, shape, self.output.stated(), |y| {
            y.copy_from_slice(values);
            Ok(())
        })
    }
}

pub(crate) fn register(ops: &Registry) {
    blocks::register(ops);
    bytes::register(ops);
    decode::register(ops);
    integer::register(ops);
    layer::register(ops);
    linear::register(ops);
    ops.declare_as::<Output>("Int8Quantize", "Rounds floats to bytes with the scale and zero point given.")
        .shape(|op, facts| {
            let dims = facts.input(0)?.dims.clone();
            facts.set_fact(0, Fact { dtype: Some(DType::U8), dims, quantization: Some(op.stated()), ..Fact::default() })
        })
        .run(|op, call| call.input::<f32>(0).and_then(|_| quantize(call, call.tensor(0)?, op.stated(), false)))
        .onnx(|op, form| form.set(0, linear(form, "QuantizeLinear", form.input(0), op.stated())?))
        .example(|example| example.floats(&[3, 7]).with("Y_scale", 0.01).with("Y_zero_point", 100));

    ops.declare_as::<()>("Int8Dequantize", "The floats that quantised bytes stand for.")
        .shape(|_, facts| facts.set(0, DType::F32, facts.dims(0)?))
        .run(|_, call| dequantize(call, 0, call.output_value(0)?.make_tensor()))
        .onnx(|_, form| form.set(0, linear(form, "DequantizeLinear", form.input(0), fixed(form, 0)?)?))
        .example(|example| example.quantized(&[3, 7], DType::U8, 0.1, 100));

    let fill = |name, doc, dtype| {
        ops.declare_as::<Given>(name, doc)
            .inputs("")
            .shape(move |op, facts| facts.set_fact(0, quantized_fact(dtype, &op.shape[..], op.output.stated())))
    };
    fill("Int8GivenTensorFill", "Quantised bytes, from the string `values`.", DType::U8)
        .run(|op, call| op.run(call, op.values.s.as_deref().unwrap_or_default()))
        .example(|example| example.with("shape", [2, 2]).with("values", "abcd").with("Y_scale", 0.5));
    fill("Int8GivenIntTensorFill", "Quantised int32 `values`, for biases.", DType::I32)
        .run(|op, call| {
            let narrow = |&value| i32::try_from(value).or_else(|_| fail!("the value {value} does not fit 32 bits"));
            op.run(call, &op.values.ints.iter().map(narrow).collect::<Result<Vec<_>>>()?)
        })
        .example(|example| example.with("shape", [2]).with("values", [-70_000, 3]));

    twin::register(ops);
}
