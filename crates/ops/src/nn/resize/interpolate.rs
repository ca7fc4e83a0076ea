//! Interpolation along one axis. Resizing several axes is this, once for each.

use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::{Result, ensure};
use demitasse_tensor::{Number, Shape, Tensor, filled_vec};
use smallvec::SmallVec;

use crate::support::axes::around;

/// The positions that one output is a weighted sum of, each with its weight.
pub(super) type Taps<T = f64> = SmallVec<[(usize, T); 4]>;

/// `x` with `count` positions along `axis`, each made from its `taps`. A position without taps gets `blank`.
pub(super) fn interpolate<T: Number>(
    x: &Tensor,
    axis: usize,
    count: usize,
    blank: T,
    taps: impl Fn(usize) -> Result<Taps>,
) -> Result<Tensor> {
    let (_, size, inner) = around(x.shape(), axis);
    let mut shape = Shape::from(x.shape());
    shape[axis] = count;
    let mut y = Tensor::zeros(T::DTYPE, &shape)?;
    if y.is_empty() {
        return Ok(y);
    }
    ensure!(size > 0, "an empty axis cannot be resized");
    let mut table = filled_vec(count, Taps::new())?;
    for (position, entry) in table.iter_mut().enumerate() {
        *entry = taps(position)?.into_iter().map(|(source, weight)| (source, T::from_f64(weight))).collect();
    }

    let x = x.as_slice::<T>()?;
    let (old_block, new_block) = (size * inner, count * inner);
    parallel_chunks_mut(y.as_mut_slice::<T>()?, new_block, 4 * new_block, |blocks, y| {
        for (x, y) in x[blocks.start * old_block..].chunks(old_block).zip(y.chunks_mut(new_block)) {
            if inner == 1 { blend_values(&table, x, y, blank) } else { blend_rows(&table, x, y, blank) }
        }
    });
    Ok(y)
}

fn blend_values<T: Number>(table: &[Taps<T>], x: &[T], y: &mut [T], blank: T) {
    for (y, taps) in y.iter_mut().zip(table) {
        *y = taps.iter().map(|&(position, weight)| weight.times(x[position])).reduce(T::plus).unwrap_or(blank);
    }
}

/// `y` starts as zeros, and has a row for each entry of the table.
fn blend_rows<T: Number>(table: &[Taps<T>], x: &[T], y: &mut [T], blank: T) {
    let width = y.len() / table.len();
    for (row, taps) in y.chunks_mut(width).zip(table) {
        if taps.is_empty() {
            row.fill(blank);
        }
        for &(position, weight) in taps {
            row.iter_mut().zip(&x[position * width..]).for_each(|(y, &x)| *y = y.plus(weight.times(x)));
        }
    }
}
