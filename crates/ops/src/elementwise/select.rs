//! Choosing each element from one of two tensors.

use std::iter::repeat;

use demitasse_kernels::{parallel_chunks_mut, vectorized};
use demitasse_runtime::onnx::Wire;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{Bool, DType, Dim, Dims, by_size};

use crate::support::broadcast::{Walk, align_numpy};
use crate::support::imported::declare_onnx;
use crate::support::inputs::expect_dtype;

#[derive(Arguments)]
struct Where {
    #[default(false)]
    broadcast_on_rows: bool,
}

impl Where {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (a, b) = (call.tensor(1)?, call.tensor(2)?);
        ensure!((a.dtype(), a.shape()) == (b.dtype(), b.shape()), "{:?} is {b}, but {a} is wanted", call.name(2));
        let dims = call.dims(1)?;
        let rank = if self.broadcast_on_rows { dims.len().min(1) } else { dims.len() };
        call.expect_shape(0, &dims[..rank])?;
        let mut condition = Dims::from(&dims[..rank]);
        condition.resize(dims.len(), Dim::ONE);
        select(call, dims, [&condition, dims, dims])
    }
}

/// The shape that three shapes broadcast to.
fn broadcast_three([first, second, third]: [&[Dim]; 3]) -> Result<Dims> {
    Ok(align_numpy(&align_numpy(first, second)?.result, third)?.result)
}

fn select_with_broadcast(call: &Call<'_>) -> Result<()> {
    expect_dtype(call, 2, call.dtype(1)?)?;
    let dims = broadcast_three([call.dims(0)?, call.dims(1)?, call.dims(2)?])?;
    let padded = |input: usize| -> Result<Dims> { Ok(align_numpy(call.dims(input)?, &dims)?.a) };
    select(call, &dims, [&padded(0)?, &padded(1)?, &padded(2)?])
}

/// Writes a result of the shape `dims`. `operands` are the shapes of the three inputs, padded with ones to its rank.
fn select(call: &Call<'_>, dims: &[Dim], operands: [&[Dim]; 3]) -> Result<()> {
    let condition = call.input::<Bool>(0)?.data;
    let output = call.output_tensor(0, call.dtype(1)?, dims)?;
    let walk = Walk::new(dims, operands);
    by_size!(output.dtype(), T => {
        let a = call.tensor(1)?.bits::<T>()?;
        let b = call.tensor(2)?.bits::<T>()?;
        parallel_chunks_mut(output.bits_mut::<T>()?, 1, 2, |range, output| {
            let first = range.start;
            walk.runs(range, |run, [in_condition, in_a, in_b]| {
                select_run(&condition[in_condition], &a[in_a], &b[in_b], &mut output[run.start - first..run.end - first]);
            });
        });
    });
    Ok(())
}

/// Each operand is as long as `output`, or is a single element.
fn select_run<T: Clone>(condition: &[Bool], a: &[T], b: &[T], output: &mut [T]) {
    if let [condition] = condition {
        return match if condition.get() { a } else { b } {
            [value] => output.fill(value.clone()),
            values => output.clone_from_slice(values),
        };
    }
    match (a, b) {
        ([a], [b]) => choose(condition, repeat(a), repeat(b), output),
        ([a], _) => choose(condition, repeat(a), b.iter(), output),
        (_, [b]) => choose(condition, a.iter(), repeat(b), output),
        _ => choose(condition, a.iter(), b.iter(), output),
    }
}

fn choose<'a, T: Clone + 'a>(
    condition: &[Bool],
    a: impl Iterator<Item = &'a T>,
    b: impl Iterator<Item = &'a T>,
    output: &mut [T],
) {
    vectorized(
        #[inline(always)]
        || {
            for ((output, condition), (a, b)) in output.iter_mut().zip(condition).zip(a.zip(b)) {
                // Reading both sides lets the choice be made without a branch.
                let (a, b) = (a.clone(), b.clone());
                *output = if condition.get() { a } else { b };
            }
        },
    );
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Where>("`A` where the condition holds and `B` elsewhere, by element or by row.")
        .inputs("condition, A, B")
        .shape_like(&[1])
        .run(Where::run)
        .onnx(|_, form| {
            let axes = form.dims(0)?.len() as i64..form.dims(1)?.len() as i64;
            let condition: Wire =
                if axes.is_empty() { form.input(0) } else { form.input(0).combine("Unsqueeze", form.integers(axes)) };
            form.set(0, form.node("Where", [condition, form.input(1), form.input(2)]))
        })
        .example(|example| example.values(&[2], &[0, 1]).cast(DType::Bool).floats(&[2]).floats(&[2]))
        .example(|example| {
            example
                .values(&[2], &[1, 0])
                .cast(DType::Bool)
                .floats(&[2, 3])
                .floats(&[2, 3])
                .with("broadcast_on_rows", true)
        });

    declare_onnx::<()>(ops, "Where", "condition, A, B")
        .shape(|_, facts| {
            facts.set(0, facts.dtype(1)?, broadcast_three([facts.dims(0)?, facts.dims(1)?, facts.dims(2)?])?)
        })
        .run(|_, call| select_with_broadcast(call))
        .onnx_as("Where")
        .onnx_stand_in(|dtype, opset| (opset < 16 && dtype == DType::BF16).then_some(DType::F32))
        .example(|example| example.values(&[2, 1], &[0, 1]).cast(DType::Bool).floats(&[3]).floats(&[]));
}
