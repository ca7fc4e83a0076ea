//! Interpolation along one axis. Resizing several axes is this, once for each.

use demitasse_kernels::{parallel_chunks_mut, vectorized};
use demitasse_runtime::{Result, ensure};
use demitasse_tensor::{Number, Shape, Tensor, filled_vec};
use smallvec::SmallVec;

use crate::support::axes::around;

/// The positions that one output is a weighted sum of, each with its weight.
pub(super) type Taps<T = f64> = SmallVec<[(usize, T); 4]>;

/// Makes `y` like `x` with `count` positions along `axis`, each from its `taps`. A position without taps gets `blank`.
pub(super) fn interpolate<T: Number>(
    x: &Tensor,
    y: &mut Tensor,
    (axis, count): (usize, usize),
    blank: T,
    taps: impl Fn(usize) -> Result<Taps>,
) -> Result<()> {
    let (_, size, inner) = around(x.shape(), axis);
    let mut shape = Shape::from(x.shape());
    shape[axis] = count;
    y.reset(T::DTYPE, &shape)?;
    if y.is_empty() {
        return Ok(());
    }
    ensure!(size > 0, "an empty axis cannot be resized");
    let mut table = filled_vec(count, Taps::new())?;
    for (position, entry) in table.iter_mut().enumerate() {
        *entry = taps(position)?.into_iter().map(|(source, weight)| (source, T::from_f64(weight))).collect();
    }

    let x = x.as_slice::<T>()?;
    let y = y.as_mut_slice::<T>()?;
    if inner == 1 {
        parallel_chunks_mut(y, count, 4 * count, |lines, y| {
            for (x, y) in x[lines.start * size..].chunks(size).zip(y.chunks_mut(count)) {
                blend_values(&table, x, y, blank);
            }
        });
        return Ok(());
    }
    parallel_chunks_mut(y, inner, inner, |rows, y| {
        vectorized(
            #[inline(always)]
            || {
                for (row, y) in rows.zip(y.chunks_mut(inner)) {
                    blend_rows(&table[row % count], &x[row / count * size * inner..], y, blank);
                }
            },
        );
    });
    Ok(())
}

fn blend_values<T: Number>(table: &[Taps<T>], x: &[T], y: &mut [T], blank: T) {
    for (y, taps) in y.iter_mut().zip(table) {
        *y = match taps[..] {
            [(left, first), (right, second)] => first.times(x[left]).plus(second.times(x[right])),
            _ => taps.iter().map(|&(position, weight)| weight.times(x[position])).reduce(T::plus).unwrap_or(blank),
        };
    }
}

/// Writes the weighted sum of some rows of `x`, which are as long as `y`.
#[inline(always)]
fn blend_rows<T: Number>(taps: &[(usize, T)], x: &[T], y: &mut [T], blank: T) {
    let width = y.len();
    let terms = |&(position, weight): &(usize, T)| x[position * width..][..width].iter().map(move |&x| weight.times(x));
    match taps {
        [] => y.fill(blank),
        [only] => y.iter_mut().zip(terms(only)).for_each(|(y, term)| *y = term),
        [first, second, others @ ..] => {
            y.iter_mut().zip(terms(first).zip(terms(second))).for_each(|(y, (a, b))| *y = a.plus(b));
            for tap in others {
                y.iter_mut().zip(terms(tap)).for_each(|(y, term)| *y = y.plus(term));
            }
        }
    }
}
