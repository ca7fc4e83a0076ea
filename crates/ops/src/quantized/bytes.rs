//! The operators without weights that a model runs on the unsigned bytes between its quantised layers.

use demitasse_kernels::int8::{self as kernels, Bytes, Rounding};
use demitasse_proto::{Argument, ArgumentValue};
use demitasse_runtime::{Arguments, Call, Fact, FromArgument, Inference, Operator, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Tensor};

use super::linear::{byte_input, retyped};
use crate::nn::pool::{Pool, PoolGeometry};

/// A [`Rounding`] as an argument.
#[derive(Clone, Copy)]
pub struct Step(pub Rounding);

impl FromArgument for Step {
    const KIND: &'static str = "a scale, a zero point and two bounds";

    fn read(argument: &Argument) -> Option<Self> {
        let [scale, zero_point, min, max] = *argument.floats.as_slice() else { return None };
        Some(Self(Rounding { scale, zero_point: zero_point as u8, min: min as u8, max: max as u8 }))
    }
}

impl ArgumentValue for Step {
    fn store(self, argument: &mut Argument) {
        let Rounding { scale, zero_point, min, max } = self.0;
        argument.floats = vec![scale, zero_point.into(), min.into(), max.into()];
    }
}

/// `onnx::FlipSigns`.
#[derive(Arguments)]
pub struct FlipSigns {}

/// `onnx::LookUpBytes`, whose second input is the table.
#[derive(Arguments)]
pub struct LookUpBytes {}

/// `onnx::AddBytes`.
#[derive(Arguments)]
pub struct AddBytes {
    /// The scale and the zero point of each input.
    pub a: Step,
    /// See `a`.
    pub b: Step,
    /// That of the result.
    pub rounding: Step,
}

pub(super) fn float_sum() -> Result<Operator> {
    Operator::new(crate::registry(), demitasse_proto::OperatorDef::new("Add", ["a", "b"], ["y"]), None)
}

/// The shape of a sum, with broadcasting.
pub(super) fn sum_dims(a: &[Dim], b: &[Dim]) -> Result<Dims> {
    let [a, b] = [a, b].map(|dims| Fact::new(DType::F32, dims));
    Ok(Dims::from_slice(float_sum()?.infer(&[&a, &b])?[0].known_dims()?))
}

impl AddBytes {
    fn shape(&self, facts: &mut Inference<'_>) -> Result<()> {
        facts.set(0, DType::U8, sum_dims(facts.dims(0)?, facts.dims(1)?)?)
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let a = self.a.0.bytes(call.input(0)?.data);
        let b = self.b.0.bytes(call.input(1)?.data);
        if call.shape(0)? == call.shape(1)? {
            kernels::add(a, b, call.output(0, call.shape(0)?)?, self.rounding.0);
            return Ok(());
        }
        let numbers = |input: usize, bytes: Bytes<'_>| -> Result<Tensor> {
            let mut numbers = Tensor::zeros(DType::F32, call.shape(input)?)?;
            kernels::dequantize(bytes, numbers.as_mut_slice()?);
            Ok(numbers)
        };
        let mut results = float_sum()?.evaluate([numbers(0, a)?, numbers(1, b)?])?;
        let sums = results[0].make_tensor();
        kernels::quantize(sums.as_slice()?, call.output(0, sums.shape())?, self.rounding.0);
        Ok(())
    }
}

/// `onnx::PoolBytes`, which has the arguments of the float poolings, with the channels last.
#[derive(Arguments)]
pub struct PoolBytes {
    #[flatten]
    pool: Pool,
    /// The scale and the zero point of the input, if it is an average.
    input: Option<Step>,
    /// The rounding of an average.
    rounding: Option<Step>,
}

impl PoolBytes {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<u8>(0)?;
        let geometry = self.pool.geometry(x.shape)?;
        let y = call.output(0, &geometry.output)?;
        match (self.input, self.rounding) {
            (Some(input), Some(rounding)) => average_pool(&self.pool, &geometry, input.0.bytes(&x), y, rounding.0),
            (None, None) => max_pool(&self.pool, &geometry, &x, y, 0),
            _ => fail!("an average needs both \"input\" and \"rounding\""),
        }
    }
}

/// Whether the kernels on bytes can do this pooling.
pub(super) fn pools_bytes(pool: &Pool, geometry: &PoolGeometry) -> bool {
    let is_flat = geometry.window.axes()[0] == demitasse_kernels::Axis::UNIT;
    pool.window.order == crate::Order::Nhwc && is_flat && geometry.window.taps() < 1 << 23
}

fn check_pooling(pool: &Pool, geometry: &PoolGeometry) -> Result<()> {
    ensure!(pools_bytes(pool, geometry), "bytes are pooled in NHWC, along one or two axes, by fewer than 2^23 at once");
    Ok(())
}

pub(super) fn max_pool(pool: &Pool, geometry: &PoolGeometry, x: &[u8], y: &mut [u8], least: u8) -> Result<()> {
    check_pooling(pool, geometry)?;
    kernels::max_pool(&geometry.window, geometry.channels, x, y, least);
    Ok(())
}

pub(super) fn average_pool(
    pool: &Pool,
    geometry: &PoolGeometry,
    x: Bytes<'_>,
    y: &mut [u8],
    rounding: Rounding,
) -> Result<()> {
    check_pooling(pool, geometry)?;
    kernels::average_pool(&geometry.window, geometry.channels, pool.count_include_pad, x, y, rounding);
    Ok(())
}

fn opposite(is_signed: bool) -> DType {
    if is_signed { DType::U8 } else { DType::I8 }
}

pub(super) fn register(ops: &Registry) {
    const BYTES: [u8; 4] = [0, 9, 200, 255];
    let step = |scale, zero_point| Step(Rounding::new(scale, zero_point));
    ops.declare_as::<FlipSigns>("onnx::FlipSigns", "Turns int8 into uint8 that is 128 larger, or back.")
        .shape(|_, facts| retyped(facts, opposite(facts.dtype(0)? == DType::I8)))
        .run(|_, call| {
            let (x, is_signed) = byte_input(call, 0)?;
            kernels::flip_signs(x, call.output_tensor(0, opposite(is_signed), call.shape(0)?)?.as_mut_bytes()?);
            Ok(())
        })
        .example(|e| e.values(&[4], &BYTES));
    ops.declare_as::<LookUpBytes>("onnx::LookUpBytes", "Looks each byte up in a table of 256.")
        .inputs("X, table")
        .shape_like(&[0])
        .run(|_, call| {
            let x = call.input::<u8>(0)?;
            let Ok(table) = call.input::<u8>(1)?.data.try_into() else { fail!("the table must have 256 bytes") };
            kernels::look_up(&x, call.output(0, x.shape)?, table);
            Ok(())
        })
        .example(|e| e.values(&[4], &BYTES).values(&[256], &BYTES.repeat(64)));
    ops.declare_as::<AddBytes>("onnx::AddBytes", "Adds quantised bytes, with broadcasting.")
        .inputs("A, B")
        .shape(AddBytes::shape)
        .run(AddBytes::run)
        .example(move |e| {
            let e = e.values(&[4], &BYTES).values(&[4], &BYTES);
            e.with("a", step(0.5, 3)).with("b", step(0.25, 200)).with("rounding", step(1.0, 100))
        });
    ops.declare_as::<PoolBytes>("onnx::PoolBytes", "The maximum or the average of each window of quantised bytes.")
        .shape_from(|op, input| op.pool.output_dims(input))
        .run(PoolBytes::run)
        .example(|e| e.values(&[1, 2, 2, 1], &BYTES).with("kernel", 2).with("pad", 1).with("order", "NHWC"));
}
