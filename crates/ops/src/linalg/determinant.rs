//! Determinants.

use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::{Call, Registry, Result, fail};
use demitasse_tensor::{Dim, Dims};

use crate::support::imported::declare_onnx;
use crate::support::wide::{widened, write_narrowed};

fn batch_dims(dims: &[Dim]) -> Result<Dims> {
    match dims {
        [batch @ .., rows, columns] if rows.may_equal(*columns) => Ok(batch.into()),
        _ => fail!("the input is {dims:?}, but square matrices are wanted"),
    }
}

/// Gaussian elimination with partial pivoting, which overwrites the matrix.
fn determinant(matrix: &mut [f64], size: usize) -> f64 {
    let mut product = 1.0;
    for step in 0..size {
        let magnitude = |row: &usize| matrix[row * size + step].abs();
        let best = (step..size).max_by(|a, b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(step);
        let (pivot_row, below) = matrix[step * size..].split_at_mut(size);
        if best != step {
            pivot_row.swap_with_slice(&mut below[(best - step - 1) * size..][..size]);
            product = -product;
        }
        let pivot = pivot_row[step];
        product *= pivot;
        if pivot == 0.0 {
            continue;
        }
        for row in below.chunks_mut(size) {
            let factor = row[step] / pivot;
            row[step..].iter_mut().zip(&pivot_row[step..]).for_each(|(value, above)| *value -= factor * above);
        }
    }
    product
}

fn run(call: &Call<'_>) -> Result<()> {
    let batch = batch_dims(call.dims(0)?)?;
    let x = widened::<f64>(call, 0)?;
    let size = x.shape()[x.rank() - 1];
    let values = x.as_slice::<f64>()?;
    write_narrowed(call, 0, call.dtype(0)?, &batch, |y: &mut [f64]| {
        parallel_chunks_mut(y, 1, size.saturating_pow(3), |indices, y| {
            for (index, y) in indices.zip(y) {
                *y = determinant(&mut values[index * size * size..][..size * size].to_vec(), size);
            }
        });
        Ok(())
    })
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<()>(ops, "Det", "X")
        .shape_from(|(), dims| batch_dims(dims))
        .run(|(), call| run(call))
        .onnx_as("Det")
        .example(|example| example.between(&[2, 3, 3], -0.4, 0.4));
}
