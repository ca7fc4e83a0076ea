//! The gradient of a `BatchMatMul` that broadcasts, which sums over the products that share a matrix.

use demitasse_runtime::{Call, Registry, Result};
use demitasse_tensor::{DType, Extents, Number};

use super::matmul::{BatchMatMul, Batched, Product, batch_position, numbers, plain_product, tiled_product};
use crate::support::rows::accumulate;

fn run<T: Number>(op: &BatchMatMul, call: &Call<'_>, product: Product<T>) -> Result<()> {
    let a = call.input::<T>(0)?;
    let b = call.input::<T>(1)?;
    let dy = call.input::<T>(2)?;
    let Batched { batch, sizes, output } = op.resolve(a.shape.dims(), b.shape.dims())?;
    call.expect_shape(2, &output)?;
    let da = call.output::<T>(0, a.shape)?;
    let db = call.output::<T>(1, b.shape)?;
    da.fill(T::default());
    db.fill(T::default());
    let [mut rows, depth, columns] = numbers(sizes);
    if dy.is_empty() || depth == 0 {
        return Ok(());
    }
    let trans_a = op.trans_a && a.shape.len() > 1;
    let trans_b = op.trans_b && b.shape.len() > 1;
    // With one matrix on the right, the batch is just more rows.
    if batch.b.volume() == 1 && !trans_a {
        rows = dy.len() / columns;
    }
    let mut term_a = vec![T::default(); rows * depth];
    let mut term_b = vec![T::default(); depth * columns];
    for (index, dy) in dy.chunks(rows * columns).enumerate() {
        let start_a = batch_position(index, &batch.a, &batch.result) * term_a.len();
        let start_b = batch_position(index, &batch.b, &batch.result) * term_b.len();
        let left = &a[start_a..];
        let right = &b[start_b..];
        // dA = dY * Bᵀ and dB = Aᵀ * dY. For an input that was transposed, the whole product is transposed.
        if trans_a {
            product((right, trans_b), (dy, true), [depth, columns, rows], &mut term_a);
        } else {
            product((dy, false), (right, !trans_b), [rows, columns, depth], &mut term_a);
        }
        if trans_b {
            product((dy, true), (left, trans_a), [columns, rows, depth], &mut term_b);
        } else {
            product((left, !trans_a), (dy, false), [depth, rows, columns], &mut term_b);
        }
        accumulate(&mut da[start_a..], &term_a);
        accumulate(&mut db[start_b..], &term_b);
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<BatchMatMul>("BatchMatMulGradient", "The gradient of `BatchMatMul` with `broadcast`.")
        .inputs("A, B, dY")
        .outputs("dA, dB")
        .run(|op, call| match call.dtype(0)? {
            DType::F64 => run::<f64>(op, call, plain_product),
            _ => run(op, call, tiled_product),
        })
        .shape_like(&[0, 1]);
}
