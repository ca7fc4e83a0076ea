//! Outputs that are made of the rows of an input, in any order and with gaps.

use std::ops::Range;

use demitasse_runtime::{Call, Result, ensure};
use demitasse_tensor::{Dim, Dims, Extents, Tensor, by_size};

use crate::sparse::Lengths;
use crate::support::inputs::rows_and_width;

/// `dims` with `front` in place of the first `axes` sizes.
pub(crate) fn with_front(dims: &[Dim], axes: usize, front: &[Dim]) -> Result<Dims> {
    ensure!(dims.len() >= axes, "the data has the shape {dims:?}, but at least {axes} dimensions are wanted");
    Ok(front.iter().chain(&dims[axes..]).copied().collect())
}

/// Writes an output whose first axes are `front`, and whose rows are those of an input that `picks` names, or zeros.
///
/// The rows of the input are counted along its first `axes` axes. The picks must lie among them, and fill `front`.
pub(crate) fn pick_rows<'a>(
    call: &Call<'a>,
    (input, axes): (usize, usize),
    (output, front): (usize, &[usize]),
    picks: impl IntoIterator<Item = Option<usize>>,
) -> Result<&'a mut Tensor> {
    let source = call.tensor(input)?;
    let target = call.output_tensor(output, source.dtype(), with_front(source.shape().dims(), axes, front.dims())?)?;
    copy_rows(source, target, source.shape()[axes..].iter().product(), &mut picks.into_iter())?;
    Ok(target)
}

fn copy_rows(
    source: &Tensor,
    target: &mut Tensor,
    width: usize,
    picks: &mut dyn Iterator<Item = Option<usize>>,
) -> Result<()> {
    by_size!(source.dtype(), T => {
        let rows = source.bits::<T>()?;
        for (row, pick) in target.bits_mut::<T>()?.chunks_mut(width.max(1)).zip(picks) {
            match pick {
                Some(pick) => row.clone_from_slice(&rows[pick * width..][..width]),
                None => row.fill(T::default()),
            }
        }
    });
    Ok(())
}

/// Consecutive runs of these lengths, which must cover the `rows` rows of `name`.
pub(crate) fn spans_of(lengths: &[usize], rows: usize, name: &str) -> Result<Vec<Range<usize>>> {
    let total = lengths.iter().copied().fold(0, usize::saturating_add);
    ensure!(total == rows, "the lengths add up to {total}, but {name:?} has {rows} rows");
    Ok(lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end)).collect())
}

/// The rows of the input `data` that each sequence takes. Without the input `lengths`, all are one sequence.
pub(crate) fn spans(call: &Call<'_>, data: usize, lengths: usize) -> Result<Vec<Range<usize>>> {
    if lengths < call.input_count() {
        Ok(Lengths::covering(call, lengths, data)?.runs().collect())
    } else {
        Ok(std::iter::once(0..rows_and_width(call, data)?.0).collect())
    }
}
