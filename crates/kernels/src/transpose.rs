//! Copies between the two orders of a matrix, and so between NCHW and NHWC.

use crate::matrix::{Matrix, extent};
use crate::parallel::{SharedSlice, parallel_for, share, task_count};
use crate::simd::{Simd, dispatch};

/// The side of a patch whose source and target stay in the first-level cache together.
const PATCH: usize = 64;

/// Transposes each of the `rows` x `columns` matrices in `input`, in parallel.
///
/// NCHW becomes NHWC with `rows = C` and `columns = H * W`, and the reverse with the two exchanged.
pub fn transpose(input: &[f32], output: &mut [f32], rows: usize, columns: usize) {
    assert_eq!(input.len(), output.len());
    if rows <= 1 || columns <= 1 {
        return output.copy_from_slice(input);
    }
    let size = rows.saturating_mul(columns);
    assert!(input.len().is_multiple_of(size), "{} values make no whole {rows}x{columns} matrices", input.len());
    let batch = input.len() / size;
    let tasks = task_count(input.len());
    let patches = rows.max(columns).div_ceil(PATCH);
    let pieces = tasks.div_ceil(batch.max(1)).min(patches);
    let output = SharedSlice::new(output);
    parallel_for(tasks, |task| {
        for item in share(batch * pieces, tasks, task) {
            let start = item / pieces * size;
            let piece = share(patches, pieces, item % pieces);
            let piece = piece.start * PATCH..rows.max(columns).min(piece.end * PATCH);
            let (down, across) = if rows > columns { (piece, 0..columns) } else { (0..rows, piece) };
            let target = output.at(start + across.start * rows + down.start);
            // SAFETY: the output is as large as the input, and each item has its own part of it.
            unsafe { Matrix::new(&input[start..], rows, columns).part(down, across).transposed().write(target, rows) }
        }
    });
}

impl Matrix<'_> {
    /// Copies the matrix into rows that start `stride` values apart.
    pub(crate) fn copy_to(self, target: &mut [f32], stride: usize) {
        assert!(target.len() >= extent(self.rows, self.columns, stride));
        // SAFETY: the extent was checked, and the borrow is exclusive.
        unsafe { self.write(target.as_mut_ptr(), stride) }
    }

    /// # Safety
    /// Row `r` must be writable at `target + r * stride`, and apart from the matrix.
    pub(crate) unsafe fn write(self, target: *mut f32, stride: usize) {
        if self.rows == 0 || self.columns == 0 {
            return;
        }
        // SAFETY: a matrix lies within its slice, and the caller vouches for the target.
        unsafe {
            if self.column_major {
                dispatch!(|simd| write_columns(simd, self, target, stride))
            } else if self.stride == self.columns && stride == self.columns {
                target.copy_from_nonoverlapping(self.data.as_ptr(), self.rows * self.columns);
            } else {
                dispatch!(|simd| write_rows(simd, self, target, stride))
            }
        }
    }
}

/// Rows are often a few vectors long, too short to repay a call to `memcpy`.
#[inline(always)]
unsafe fn write_rows<S: Simd>(simd: S, matrix: Matrix, target: *mut f32, stride: usize) {
    for row in 0..matrix.rows {
        let mut column = 0;
        while column < matrix.columns {
            let rest = matrix.columns - column;
            // SAFETY: the accesses end with the row; see `Matrix::write`.
            unsafe {
                let value = simd.load_up_to(matrix.data.as_ptr().add(row * matrix.stride + column), rest);
                simd.store_up_to(target.add(row * stride + column), value, rest);
            }
            column += S::LANES;
        }
    }
}

#[inline(always)]
unsafe fn write_columns<S: Simd>(simd: S, matrix: Matrix, target: *mut f32, stride: usize) {
    let Matrix { rows, columns, stride: source_stride, .. } = matrix;
    let source = matrix.data.as_ptr();
    // SAFETY: each branch visits only positions inside the matrix; see `Matrix::write`.
    unsafe {
        if rows >= S::SQUARE && columns >= S::SQUARE {
            // Walking along the side with the longer stride uses up its cache lines before they collide.
            let (outer_count, inner_count) = if source_stride > stride { (columns, rows) } else { (rows, columns) };
            for patch in (0..inner_count).step_by(PATCH) {
                for outer in (0..outer_count).step_by(S::SQUARE) {
                    for inner in (patch..inner_count.min(patch + PATCH)).step_by(S::SQUARE) {
                        // The last square steps back to overlap its neighbour.
                        let outer = outer.min(outer_count - S::SQUARE);
                        let inner = inner.min(inner_count - S::SQUARE);
                        let (row, column) = if source_stride > stride { (inner, outer) } else { (outer, inner) };
                        let corner = source.add(column * source_stride + row);
                        simd.transpose_square(corner, source_stride, target.add(row * stride + column), stride);
                    }
                }
            }
        } else if columns == 3 && stride == 3 {
            // With constant sizes, the compiler turns these two loops over colour images into shuffles.
            write_values(source, source_stride, target, 3, rows, 3);
        } else if rows == 3 && source_stride == 3 {
            write_values(source, 3, target, stride, 3, columns);
        } else {
            write_values(source, source_stride, target, stride, rows, columns);
        }
    }
}

#[inline(always)]
unsafe fn write_values(source: *const f32, from: usize, target: *mut f32, to: usize, rows: usize, columns: usize) {
    // SAFETY: see `write_columns`.
    let copy = |row: usize, column: usize| unsafe { *target.add(row * to + column) = *source.add(column * from + row) };
    if columns <= rows {
        (0..rows).for_each(|row| (0..columns).for_each(|column| copy(row, column)));
    } else {
        (0..columns).for_each(|column| (0..rows).for_each(|row| copy(row, column)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check;

    #[test]
    fn matches_a_plain_loop() {
        check(100, |random| {
            let [rows, columns] = [(); 2].map(|()| random.pick(&[0, 1, 2, 3, 3, 5, 8, 13, 64, 67, 331]));
            let count = random.size(0..=3) * rows * columns;
            let input = random.values(count);
            let mut output = vec![0.0; count];
            transpose(&input, &mut output, rows, columns);
            for (index, &value) in input.iter().enumerate() {
                let within = index % (rows * columns);
                assert_eq!(output[index - within + within % columns * rows + within / columns], value);
            }
        });
    }
}
