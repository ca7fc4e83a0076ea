//! The logarithm of a softmax, as ONNX defines it.

use demitasse_kernels::{math, parallel_chunks_mut};
use demitasse_runtime::{Arguments, Call, Registry, Result};
use demitasse_tensor::{DType, Dim, Extents, Number};

use crate::support::axes::{around, resolve_axis};
use crate::support::imported::declare_onnx;

#[derive(Arguments)]
struct LogSoftmax {
    #[default(-1)]
    axis: i64,
}

/// The sum of the exponentials of some values, which it may overwrite.
type SumOfPowers<T> = fn(&mut [T]) -> f64;

/// Normalises one row in place. `powers` is scratch space of the same length.
fn normalize<T: Number>(row: &mut [T], powers: &mut [T], sum_of_powers: SumOfPowers<T>) {
    let position = (1..row.len()).fold(0, |best, next| if row[next] > row[best] { next } else { best });
    let largest = row[position];
    row.iter_mut().for_each(|value| *value = value.minus(largest));
    powers.copy_from_slice(row);
    // Without the 1 of the largest, the sum keeps the digits of a probability near 1. A NaN there stays one.
    powers[position] = row[position].minus(T::from_f64(f64::INFINITY));
    let logarithm = T::from_f64(sum_of_powers(powers).ln_1p());
    row.iter_mut().for_each(|value| *value = value.minus(logarithm));
}

impl LogSoftmax {
    fn run<T: Number>(&self, call: &Call<'_>, sum_of_powers: SumOfPowers<T>) -> Result<()> {
        let x = call.input::<T>(0)?;
        let (_, size, inner) = around(x.shape, resolve_axis(self.axis, x.shape.len())?);
        let block = size * inner;
        parallel_chunks_mut(call.output::<T>(0, x.shape)?, block, 10 * block, |blocks, y| {
            let mut row = vec![T::default(); size];
            let mut powers = row.clone();
            for (x, y) in x[blocks.start * block..].chunks(block).zip(y.chunks_mut(block)) {
                for offset in 0..inner {
                    row.iter_mut().zip(x[offset..].iter().step_by(inner)).for_each(|(value, x)| *value = *x);
                    normalize(&mut row, &mut powers, sum_of_powers);
                    y[offset..].iter_mut().step_by(inner).zip(&row).for_each(|(y, value)| *y = *value);
                }
            }
        });
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<LogSoftmax>(ops, "LogSoftmax", "X")
        .shape(|op, facts| {
            facts.set_like(0, 0)?;
            resolve_axis(op.axis, facts.dims(0)?.len()).map(drop)
        })
        .flops(|_, facts| Ok(Dim::from(3) * facts.dims(0)?.volume()))
        .run(|op, call| match call.dtype(0)? {
            DType::F64 => op.run::<f64>(call, |values| values.iter().map(|value| value.exp()).sum()),
            _ => op.run::<f32>(call, |values| {
                math::exp_in_place(values);
                math::sum(values).into()
            }),
        })
        .onnx(|op, form| form.set(0, form.input(0).apply("LogSoftmax").with("axis", op.axis)))
        .example(|example| example.floats(&[2, 5]))
        .example(|example| example.floats(&[2, 3, 2]).with("axis", 1));
}
