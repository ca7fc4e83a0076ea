//! Moving whole rows of tensors, whatever their type.

use std::ops::Range;

use demitasse_runtime::{Call, Result, ensure, fail};
use demitasse_tensor::Device;
use demitasse_tensor::{Dim, Dims, Number, Shape, Tensor, by_size};

/// The shape of a tensor with another number of rows.
pub(crate) fn with_rows(dims: &[Dim], rows: impl Into<Dim>) -> Result<Dims> {
    let [_, rest @ ..] = dims else { fail!("a tensor with rows is wanted, not a scalar") };
    Ok([rows.into()].iter().chain(rest).copied().collect())
}

/// The number of rows of a tensor.
pub(crate) fn row_count(tensor: &Tensor) -> Result<usize> {
    match tensor.shape() {
        [rows, ..] => Ok(*rows),
        [] => fail!("a tensor with rows is wanted, not a scalar"),
    }
}

/// Makes `target` hold runs of rows, one after another. Each tensor must have the type and the rows' shape of `like`.
pub(crate) fn copy_runs<'a>(
    target: &mut Tensor,
    like: &Tensor,
    runs: impl Iterator<Item = (&'a Tensor, Range<usize>)> + Clone,
) -> Result<()> {
    row_count(like)?;
    let mut shape = Shape::from_slice(like.shape());
    shape[0] = 0;
    for (tensor, run) in runs.clone() {
        let fits = tensor.dtype() == like.dtype() && tensor.shape().get(1..) == like.shape().get(1..);
        ensure!(fits, "the rows of {tensor} cannot be joined with those of {like}");
        ensure!(run.start <= run.end && run.end <= tensor.shape()[0], "the rows {run:?} lie outside {tensor}");
        shape[0] = shape[0].saturating_add(run.len());
    }
    target.reset(like.dtype(), &shape)?;
    let width: usize = shape[1..].iter().product();
    by_size!(like.dtype(), T => {
        let mut rest = target.bits_mut::<T>()?;
        for (tensor, run) in runs {
            let (part, later) = rest.split_at_mut(run.len() * width);
            part.clone_from_slice(&tensor.bits()?[run.start * width..run.end * width]);
            rest = later;
        }
    });
    Ok(())
}

/// Makes an output hold runs of one tensor's rows.
pub(crate) fn output_runs(
    call: &Call<'_>,
    output: usize,
    source: &Tensor,
    runs: impl Iterator<Item = Range<usize>> + Clone,
) -> Result<()> {
    copy_runs(call.output_value(output)?.make_tensor(), source, runs.map(|run| (source, run)))
}

/// Joins tensors along their first axis.
///
/// The result lies on the host. An operator that is placed on a GPU uploads it again.
pub(crate) fn join(parts: &[Tensor]) -> Result<Tensor> {
    let parts = parts.iter().map(|part| part.to(Device::Cpu)?.contiguous()).collect::<Result<Vec<_>, _>>()?;
    let (Some(first), mut joined) = (parts.first(), Tensor::default()) else { fail!("there is nothing to join") };
    copy_runs(&mut joined, first, parts.iter().map(|part| (part, 0..part.shape().first().map_or(0, |&rows| rows))))?;
    Ok(joined)
}

/// Joins tensors of one shape along a new first axis.
pub(crate) fn stack(parts: &[Tensor]) -> Result<Tensor> {
    let rows = parts.iter().map(|part| part.reshaped(&[&[1], part.shape()].concat()));
    join(&rows.collect::<Result<Vec<_>, _>>()?)
}

/// Adds `values` to `totals`, as far as the shorter goes.
#[inline]
pub(crate) fn accumulate<T: Number>(totals: &mut [T], values: &[T]) {
    totals.iter_mut().zip(values).for_each(|(total, &value)| *total = total.plus(value));
}
