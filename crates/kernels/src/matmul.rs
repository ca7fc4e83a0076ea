//! Matrix products.

use std::ops::Range;

use crate::epilogue::Epilogue;
use crate::matrix::{Matrix, extent};
use crate::packed_matrix::PackedMatrix;
use crate::parallel::{SharedSlice, parallel_for, share, task_count, threads};
use crate::product::{MIN_BLOCK_ROWS, Packing, ROW_BLOCK, Runs, WEIGHT_BLOCK};
use crate::scratch::Scratch;
use crate::simd::{InstructionSet, Simd, dispatch};
use crate::tile::{Grid, TILE_ROWS, Target, each};
use crate::weights::Panels;

/// With no more rows than this, a product is bound by reading the right side, so packing it would double the time.
const FEW_ROWS: usize = 3;
/// The rows or columns of an unpacked right side that are read side by side, each as a stream from memory.
const STREAMS: usize = 4;
/// With no more multiplications than this, setting up tiles takes longer than the product.
const TINY: usize = 256;
/// The most values that a task packs at once, when many blocks of rows will use them.
const PACKED_BLOCK: usize = 512 * 1024;

/// Whether [`matmul`] would pack the right side, so that keeping a [`PackedMatrix`] of it saves time.
pub fn packing_pays(rows: usize, depth: usize, columns: usize) -> bool {
    rows > FEW_ROWS && rows.saturating_mul(depth).saturating_mul(columns) > TINY
}

/// Calls a kernel for a few rows at a time, with their number as a constant and the first of them as the last argument.
macro_rules! by_rows {
    ($job:ident.$kernel:ident($simd:ident, $right:ident, $columns:ident)) => {
        for first in (0..$job.left.rows).step_by(FEW_ROWS) {
            match $job.left.rows - first {
                1 => $job.$kernel::<_, 1>($simd, $right, $columns.clone(), first),
                2 => $job.$kernel::<_, 2>($simd, $right, $columns.clone(), first),
                _ => $job.$kernel::<_, FEW_ROWS>($simd, $right, $columns.clone(), first),
            }
        }
    };
}

/// `output = epilogue(left * right)`, with the rows of the output `stride` values apart.
pub fn matmul(left: Matrix, right: Matrix, output: &mut [f32], stride: usize, epilogue: &Epilogue) {
    assert_eq!(left.columns, right.rows, "the inner sizes differ");
    let Some(job) = Job::new(left, right.columns, output, stride, epilogue) else { return };
    let (rows, depth, columns) = (left.rows, left.columns, right.columns);
    if packing_pays(rows, depth, columns) {
        let packing = Packing::current();
        job.split(packing, |rows, panels| job.pack_and_multiply(packing, right, rows, panels));
        return;
    }
    let unpacked = |columns: Range<usize>| {
        if right.column_major && !left.column_major && depth > 0 {
            dispatch!(InstructionSet::for_length(depth), |simd| by_rows!(job.dot_products(simd, right, columns)));
        } else if right.column_major || columns.len() < 16 {
            job.plain_sums(right, columns);
        } else {
            dispatch!(|simd| by_rows!(job.scaled_rows(simd, right, columns)));
        }
    };
    // Long parts of a row stream best.
    let most_tasks = if right.column_major { columns.div_ceil(16) } else { threads().min(columns.div_ceil(16)) };
    match task_count(job.cost()).min(most_tasks) {
        1 => unpacked(0..columns),
        tasks => parallel_for(tasks, |task| unpacked(share(columns, tasks, task))),
    }
}

/// [`matmul`] with a right side that is packed already.
pub fn matmul_packed(left: Matrix, right: &PackedMatrix, output: &mut [f32], stride: usize, epilogue: &Epilogue) {
    let [depth, columns] = right.shape();
    assert_eq!(left.columns, depth, "the inner sizes differ");
    let Some(job) = Job::new(left, columns, output, stride, epilogue) else { return };
    let packing = right.packing;
    job.split(packing, |rows, panels| {
        let columns = packing.columns(panels, columns);
        job.multiply(packing, right.panels().skip(depth * columns.start), rows, columns);
    });
}

/// A product whose extents were checked. Its methods compute the rows and columns that they are given, and no two
/// tasks are given the same.
struct Job<'a> {
    left: Matrix<'a>,
    columns: usize,
    output: SharedSlice<'a, f32>,
    stride: usize,
    epilogue: &'a Epilogue<'a>,
}

impl<'a> Job<'a> {
    /// Checks the extents, and returns `None` if the result is empty.
    #[inline]
    fn new(
        left: Matrix<'a>,
        columns: usize,
        output: &'a mut [f32],
        stride: usize,
        epilogue: &'a Epilogue,
    ) -> Option<Self> {
        assert!(stride >= columns && output.len() >= extent(left.rows, columns, stride), "the output is too short");
        epilogue.check(left.rows, columns);
        (left.rows > 0 && columns > 0).then(|| Self {
            left,
            columns,
            output: SharedSlice::new(output),
            stride,
            epilogue,
        })
    }

    fn cost(&self) -> usize {
        (1 + self.left.rows / 4).saturating_mul(self.left.columns + 4).saturating_mul(self.columns)
    }

    /// Cuts the longer side, so that each thread reads all of the smaller operand and a part of the larger.
    fn split(&self, packing: Packing, task: impl Fn(Range<usize>, Range<usize>) + Sync) {
        let rows = self.left.rows;
        let panels = packing.panels(self.columns);
        let tasks = task_count(self.cost());
        let strips = rows.div_ceil(TILE_ROWS);
        let column_parts = if self.columns > rows { tasks.min(panels) } else { 1 };
        // Each part of the rows reads, and may pack, the right side anew.
        let most_row_parts = (rows / (2 * MIN_BLOCK_ROWS) / threads()).max(1) * threads();
        let row_parts = (tasks / column_parts).min(most_row_parts).min(strips);
        parallel_for(row_parts * column_parts, |index| {
            let strips = share(strips, row_parts, index % row_parts);
            let rows = strips.start * TILE_ROWS..rows.min(strips.end * TILE_ROWS);
            task(rows, share(panels, column_parts, index / row_parts));
        });
    }

    fn block_rows(&self, columns: usize) -> usize {
        (ROW_BLOCK / (self.left.columns + columns)).max(MIN_BLOCK_ROWS).next_multiple_of(TILE_ROWS)
    }

    fn pack_and_multiply(&self, packing: Packing, right: Matrix, rows: Range<usize>, panels: Range<usize>) {
        // Panels that only one block of rows will use are packed a few at a time, to be used while in the cache.
        let used_once = rows.len() < 2 * MIN_BLOCK_ROWS && !self.left.column_major;
        let budget = if used_once { WEIGHT_BLOCK } else { PACKED_BLOCK };
        let block_panels = (budget / (right.rows * packing.width)).clamp(1, panels.len());
        let mut packed = Scratch::new(block_panels * packing.width * right.rows);
        for first in panels.clone().step_by(block_panels) {
            let columns = packing.columns(first..panels.end.min(first + block_panels), self.columns);
            let packed = &mut packed[..right.rows * packing.padded(columns.len())];
            packing.pack(right.part(0..right.rows, columns.clone()), packed);
            self.multiply(packing, Panels::from(&*packed), rows.clone(), columns);
        }
    }

    fn multiply(&self, packing: Packing, panels: Panels, rows: Range<usize>, columns: Range<usize>) {
        let depth = self.left.columns;
        let blocks = (rows.len() / self.block_rows(columns.len())).max(1);
        let block_rows = rows.len().div_ceil(blocks).next_multiple_of(TILE_ROWS);
        let mut reordered = self.left.column_major.then(|| Scratch::new(block_rows * depth));
        for first in rows.clone().step_by(block_rows) {
            let block = first..rows.end.min(first + block_rows);
            let left = self.left.part(block.clone(), 0..depth);
            let input = match &mut reordered {
                Some(reordered) => {
                    left.copy_to(reordered, depth);
                    Grid::rows(reordered.as_ptr(), depth)
                }
                None => Grid::rows(left.data.as_ptr(), left.stride),
            };
            let output = Grid::rows(self.output.at(first * self.stride + columns.start), self.stride);
            let target = Target::new(output, block, columns.clone(), self.epilogue);
            // SAFETY: the input rows hold `depth` values, and this part of the output belongs to this task.
            unsafe { packing.multiply(input, Runs::contiguous(depth), panels, &target) };
        }
    }

    #[inline(always)]
    fn store(&self, sum: f32, row: usize, column: usize) {
        // SAFETY: the position lies in the checked output, and belongs to this task.
        self.epilogue.store(sum, row, column, unsafe { &mut *self.output.at(row * self.stride + column) });
    }

    /// The product for contiguous rows on the left and contiguous columns on the right, which is how `FC` has them.
    #[inline(always)]
    fn dot_products<S: Simd, const ROWS: usize>(&self, simd: S, right: Matrix, columns: Range<usize>, top: usize) {
        let depth = right.rows;
        let inputs = self.left.data.as_ptr().wrapping_add(top * self.left.stride);
        for first in columns.clone().step_by(STREAMS) {
            let mut streams = [right.data.as_ptr(); STREAMS];
            each!(s in STREAMS, streams[s] = streams[s].wrapping_add((first + s).min(columns.end - 1) * right.stride));
            let mut sums = [[simd.zero(); STREAMS]; ROWS];
            for at in (0..depth).step_by(S::LANES) {
                // SAFETY: the rows and the columns exist, hold `depth` values each, and no load goes beyond those.
                unsafe {
                    let mut values = [simd.zero(); ROWS];
                    each!(r in ROWS, values[r] = simd.load_up_to(inputs.add(r * self.left.stride + at), depth - at));
                    each!(s in STREAMS, {
                        simd.prefetch(streams[s].wrapping_add(STREAMS * right.stride + at));
                        let weights = simd.load_up_to(streams[s].add(at), depth - at);
                        each!(r in ROWS, sums[r][s] = simd.mul_add(values[r], weights, sums[r][s]));
                    });
                }
            }
            each!(r in ROWS, s in STREAMS, if first + s < columns.end {
                self.store(simd.sum_lanes(sums[r][s]), top + r, first + s)
            });
        }
    }

    /// The product for contiguous rows on the right, which are read once and in order.
    #[inline(always)]
    fn scaled_rows<S: Simd, const ROWS: usize>(&self, simd: S, right: Matrix, columns: Range<usize>, top: usize) {
        let count = columns.len();
        let width = count.next_multiple_of(S::LANES);
        let mut sums = Scratch::filled(ROWS * width, 0.0);
        let first_sum = sums.as_mut_ptr();
        // Adds some rows of the right side, from `$first` on, to the sums.
        macro_rules! add_rows {
            ($first:expr, $count:expr) => {{
                const COUNT: usize = $count;
                let mut factors = [[simd.zero(); COUNT]; ROWS];
                each!(r in ROWS, s in COUNT, factors[r][s] = simd.splat(self.left.at(top + r, $first + s)));
                let streams = right.data.as_ptr().wrapping_add($first * right.stride + columns.start);
                for at in (0..count).step_by(S::LANES) {
                    // SAFETY: these rows of the right side have the columns, and the sums are whole vectors.
                    unsafe {
                        let mut weights = [simd.zero(); COUNT];
                        each!(s in COUNT, {
                            simd.prefetch(streams.wrapping_add((COUNT + s) * right.stride + at));
                            weights[s] = simd.load_up_to(streams.add(s * right.stride + at), count - at);
                        });
                        each!(r in ROWS, {
                            let mut sum = simd.load(first_sum.add(r * width + at));
                            each!(s in COUNT, sum = simd.mul_add(factors[r][s], weights[s], sum));
                            simd.store(first_sum.add(r * width + at), sum);
                        });
                    }
                }
            }};
        }
        let whole = right.rows - right.rows % STREAMS;
        for first in (0..whole).step_by(STREAMS) {
            add_rows!(first, STREAMS);
        }
        for first in whole..right.rows {
            add_rows!(first, 1);
        }
        for (row, sums) in (top..).zip(sums.chunks(width)) {
            for (column, &sum) in columns.clone().zip(sums) {
                self.store(sum, row, column);
            }
        }
    }

    fn plain_sums(&self, right: Matrix, columns: Range<usize>) {
        for row in 0..self.left.rows {
            for column in columns.clone() {
                let sum = (0..right.rows).map(|inner| self.left.at(row, inner) * right.at(inner, column)).sum();
                self.store(sum, row, column);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Finish, assert_close, check};

    #[test]
    fn matches_a_plain_loop() {
        check(250, |random| {
            let rows = random.pick(&[0, 0, 0, 5, 12, 200]) + random.size(0..=5);
            let columns = random.pick(&[0, 0, 15, 60, 250]) + random.size(0..=9);
            let depth =
                if rows * columns < 3000 { random.pick(&[0, 0, 30, 1100, 2300]) } else { 0 } + random.size(0..=9);
            let mut operand = |rows: usize, columns: usize| {
                let flip = random.pick(&[false, true]);
                let (stored_rows, stored_columns) = if flip { (columns, rows) } else { (rows, columns) };
                let stride = stored_columns + random.pick(&[0, 3]);
                (random.values(extent(stored_rows, stored_columns, stride)), stored_rows, stored_columns, stride, flip)
            };
            let operands = [operand(rows, depth), operand(depth, columns)];
            let [left, right] = operands.each_ref().map(|(data, rows, columns, stride, flip)| {
                Matrix::strided(data, *rows, *columns, *stride).transposed_if(*flip)
            });
            let stride = columns + random.pick(&[0, 5]);
            let finish = Finish::new(random, rows, columns, true);
            let before = random.values(extent(rows, columns, stride));

            let mut expected = before.clone();
            for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
                let sum: f64 = (0..depth).map(|inner| f64::from(left.at(row, inner) * right.at(inner, column))).sum();
                finish.apply(sum, row, column, &mut expected[row * stride + column]);
            }
            let mut plain = before.clone();
            let mut packed = before;
            matmul(left, right, &mut plain, stride, &finish.epilogue());
            matmul_packed(left, &PackedMatrix::new(right), &mut packed, stride, &finish.epilogue());
            assert_close(&plain, &expected);
            assert_close(&packed, &expected);
        });
    }
}
