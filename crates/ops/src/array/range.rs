//! Operators that count.

use demitasse_runtime::{Call, Fact, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Number, Tensor};

use super::fill::{FillShape, fill, sizes};
use crate::support::wide::write_narrowed;

/// The first value, the step and the length of a range. The inputs are a stop, or a start, a stop and maybe a step.
fn progression<T: Number>(inputs: &[&Tensor]) -> Result<(T, T, usize)> {
    let dtype = inputs[0].dtype();
    let number = |input: &Tensor| {
        ensure!(
            input.dtype() == dtype && input.len() == 1,
            "a bound or the step is {input}, but one {dtype} is wanted"
        );
        Ok(input.cast(T::DTYPE)?.to_vec::<T>()?[0])
    };
    let (start, stop) = match inputs {
        [stop] => (T::default(), number(stop)?),
        _ => (number(inputs[0])?, number(inputs[1])?),
    };
    let step = inputs.get(2).map_or(Ok(T::from_i64(1)), |step| number(step))?;
    ensure!(step != T::default(), "Step size cannot be 0");
    let distance = match dtype {
        // Caffe2 and ONNX Runtime round the distance to the inputs' type, which can decide the length.
        DType::F32 => f64::from(stop.minus(start).to_f64() as f32),
        _ if dtype.is_float() => stop.minus(start).to_f64(),
        // The distance between two integers need not fit their type.
        _ => (i128::from(stop.to_i64()) - i128::from(start.to_i64())) as f64,
    };
    let count = (distance / step.to_f64()).ceil();
    ensure!(count.is_finite(), "the range has no end");
    Ok((start, step, count as usize))
}

fn range<T: Number>(call: &Call<'_>) -> Result<()> {
    let inputs = (0..call.input_count()).map(|input| call.tensor(input)).collect::<Result<Vec<_>>>()?;
    let (start, step, count) = progression::<T>(&inputs)?;
    write_narrowed(call, 0, call.dtype(0)?, [count], |values| {
        for (index, value) in values.iter_mut().enumerate() {
            *value = start.plus(step.times(T::from_i64(index as i64)));
        }
        Ok(())
    })
}

pub(super) fn register(ops: &Registry) {
    fill(ops, "RangeFill", "A float32 tensor that counts up from zero.", |shape: &FillShape| (shape, DType::F32))
        .run(|shape, call| {
            call.output::<f32>(0, shape.of_call(call)?)?
                .iter_mut()
                .enumerate()
                .for_each(|(index, y)| *y = index as f32);
            Ok(())
        })
        .onnx(|shape, form| {
            let shape = shape.of_form(form);
            let count = shape.apply("ReduceProd").with("keepdims", 0).cast(DType::F32);
            let [zero, one] = [0f32, 1.0].map(|value| form.constant(Tensor::scalar(value)));
            form.set(0, form.node("Range", [zero, count, one]).reshape_to(shape))
        })
        .example(|example| example.floats(&[2, 3]));

    ops.declare_as::<()>("Range", "The numbers from `start`, or zero, up to `stop`, as `numpy.arange` gives them.")
        .inputs("start?, stop, step?")
        .alias("onnx::Range")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(0)?, [Dim::UNKNOWN])?;
            let inputs = (0..facts.input_count()).map(|input| facts.value(input)).collect::<Result<Vec<_>>>()?;
            let count = if inputs[0].dtype().is_float() {
                progression::<f64>(&inputs)?.2
            } else {
                progression::<i64>(&inputs)?.2
            };
            facts.set(0, facts.dtype(0)?, [count])
        })
        .run(|_, call| if call.dtype(0)?.is_float() { range::<f64>(call) } else { range::<i64>(call) })
        .no_gradient()
        .onnx(|_, form| {
            let mut bounds: Vec<_> = form.inputs().into_iter().map(|bound| bound.reshape([])).collect();
            if bounds.len() == 1 {
                bounds.insert(0, form.scalar(0)?);
            }
            form.set(0, form.node("Range", bounds.into_iter().chain([form.scalar(1)?]).take(3)))
        })
        .onnx_stand_in(|dtype, opset| (opset < 27 && dtype.is_float() && dtype.size() < 4).then_some(DType::F32))
        .example(|example| example.values(&[], &[4]))
        .example(|example| example.values(&[], &[5f32]).values(&[], &[1f32]).values(&[], &[-1.5f32]));

    ops.declare_as::<()>("LengthsRangeFill", "Counts from zero up to each length in turn.")
        .inputs("lengths")
        .shape(|_, facts| facts.set_fact(0, Fact::new(DType::I32, [Dim::UNKNOWN])))
        .run(|_, call| {
            let lengths = call.integers(0)?;
            let output = call.output::<i32>(0, [sizes(&lengths)?.into_iter().sum::<Dim>()])?;
            output
                .iter_mut()
                .zip(lengths.iter().flat_map(|&length| 0..length))
                .for_each(|(y, index)| *y = index as i32);
            Ok(())
        })
        .no_gradient()
        .example(|example| example.values(&[3], &[2, 0, 3]));
}
