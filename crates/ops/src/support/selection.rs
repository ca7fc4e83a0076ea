//! Elements that are named by their coordinates, for gathering and scattering.

use demitasse_runtime::{Call, Result, ensure, fail};
use demitasse_tensor::{Dim, Dims, Tensor, by_size, contiguous_strides, filled_vec};

use crate::support::axes::resolve_axis;
use crate::support::indices::checked_index;

/// Equally long runs of the elements of an operator's first input, which its second input names.
pub(crate) struct Selection {
    /// The flat position of each run's first element.
    starts: Vec<usize>,
    run_length: usize,
    /// The shape of the selected elements.
    pub dims: Dims,
}

/// The coordinates of a flat position in a shape that has elements, each with its axis, the last axis first.
pub(crate) fn coordinates(shape: &[usize], mut position: usize) -> impl Iterator<Item = (usize, usize)> {
    shape.iter().enumerate().rev().map(move |(axis, &size)| {
        let coordinate = position % size;
        position /= size;
        (axis, coordinate)
    })
}

/// An index into an axis of this size. A negative one counts from the end.
fn wrapped_index(index: i64, size: usize) -> Result<usize> {
    checked_index(if index < 0 { index + size as i64 } else { index }, size)
}

/// The shape that [`Selection::of_slices`] selects, or `None` if the number of coordinates in a row is not known.
pub(crate) fn slice_dims(data: &[Dim], indices: &[Dim], batch_rank: usize) -> Result<Option<Dims>> {
    let Some((depth, rows)) = indices.split_last() else { fail!("the indices are a scalar") };
    let depth = depth.known();
    let fits = batch_rank <= rows.len()
        && depth != Some(0)
        && batch_rank + depth.unwrap_or(0) <= data.len()
        && rows.iter().zip(data).take(batch_rank).all(|(a, &b)| a.may_equal(b));
    ensure!(fits, "the indices {indices:?} do not fit the data {data:?}");
    Ok(depth.map(|depth| rows.iter().chain(&data[batch_rank + depth..]).copied().collect()))
}

impl Selection {
    /// For each index, the element that has the index's own coordinates, but along `axis` the index's value.
    pub(crate) fn of_elements(call: &Call<'_>, axis: i64) -> Result<Self> {
        let data = call.shape(0)?;
        let shape = call.shape(1)?;
        let axis = resolve_axis(axis, data.len())?;
        let is_inside = |other: usize| other == axis || shape[other] <= data[other];
        let fits = shape.len() == data.len() && (0..data.len()).all(is_inside);
        ensure!(fits, "the indices {shape:?} do not lie within the data {data:?}");

        let strides = contiguous_strides(data);
        let indices = call.integers(1)?;
        let mut starts = filled_vec(indices.len(), 0)?;
        for (flat, (start, &index)) in starts.iter_mut().zip(indices.iter()).enumerate() {
            let chosen = wrapped_index(index, data[axis])?;
            for (along, own) in coordinates(shape, flat) {
                *start += strides[along] as usize * if along == axis { chosen } else { own };
            }
        }
        Ok(Self { starts, run_length: 1, dims: call.dims(1)?.into() })
    }

    /// For each row of the indices, the slice that starts with those coordinates. Both inputs share `batch_rank` axes.
    pub(crate) fn of_slices(call: &Call<'_>, batch_rank: usize) -> Result<Self> {
        let dims = slice_dims(call.dims(0)?, call.dims(1)?, batch_rank)?.unwrap_or_default();
        let depth = call.shape(1)?.last().copied().unwrap_or(1);
        let (batch, inner) = call.shape(0)?.split_at(batch_rank);
        let run_length = inner[depth..].iter().product();

        let indices = call.integers(1)?;
        let mut starts = filled_vec(indices.len() / depth, 0)?;
        let rows_per_batch = starts.len() / batch.iter().product::<usize>().max(1);
        for (row, (start, indices)) in starts.iter_mut().zip(indices.chunks(depth)).enumerate() {
            let mut slice = row / rows_per_batch;
            for (&index, &size) in indices.iter().zip(inner) {
                slice = slice * size + wrapped_index(index, size)?;
            }
            *start = slice * run_length;
        }
        Ok(Self { starts, run_length, dims })
    }

    /// The flat position of each selected element.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        self.starts.iter().flat_map(|&start| start..start + self.run_length)
    }

    /// Makes the selected elements the first output.
    pub(crate) fn gather(&self, call: &Call<'_>) -> Result<()> {
        let data = call.tensor(0)?;
        let output = call.output_tensor(0, data.dtype(), &self.dims)?;
        by_size!(data.dtype(), T => {
            let data = data.bits::<T>()?;
            for (run, &start) in output.bits_mut::<T>()?.chunks_mut(self.run_length.max(1)).zip(&self.starts) {
                run.clone_from_slice(&data[start..][..self.run_length]);
            }
        });
        Ok(())
    }

    /// Overwrites the selected elements of `target` with `updates`, which are of its type. The last update wins.
    pub(crate) fn scatter(&self, updates: &Tensor, target: &mut Tensor) -> Result<()> {
        by_size!(target.dtype(), T => {
            let target = target.bits_mut::<T>()?;
            for (run, &start) in updates.bits::<T>()?.chunks(self.run_length.max(1)).zip(&self.starts) {
                target[start..][..self.run_length].clone_from_slice(run);
            }
        });
        Ok(())
    }
}
