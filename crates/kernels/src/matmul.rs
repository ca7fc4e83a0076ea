//! Matrix products.

use std::ops::Range;

use crate::epilogue::Epilogue;
use crate::math::axpy;
use crate::matrix::{Matrix, extent};
use crate::parallel::{SharedSlice, parallel_chunks_mut, parallel_for, share, task_count, threads};
use crate::product::{MIN_BLOCK_ROWS, Packing, ROW_BLOCK, Runs, WEIGHT_BLOCK};
use crate::scratch::{Aligned, Scratch};
use crate::simd::{InstructionSet, Simd, dispatch};
use crate::tile::{Grid, TILE_ROWS, Target, each};

/// With no more rows than this, a product is bound by reading the right side, so packing it would double the time.
const FEW_ROWS: usize = 3;
/// With no more multiplications than this, setting up tiles takes longer than the product.
const TINY: usize = 256;
/// The most values that a task packs at once, when many blocks of rows will use them.
const PACKED_BLOCK: usize = 512 * 1024;

/// Whether [`matmul`] would pack the right side, so that keeping a [`PackedMatrix`] of it saves time.
pub fn packing_pays(rows: usize, depth: usize, columns: usize) -> bool {
    rows > FEW_ROWS && rows.saturating_mul(depth).saturating_mul(columns) > TINY
}

/// The right side of products, packed once.
pub struct PackedMatrix {
    packing: Packing,
    rows: usize,
    columns: usize,
    memory: Aligned,
}

impl PackedMatrix {
    pub fn new(matrix: Matrix) -> Self {
        let packing = Packing::current();
        let memory = Aligned::new::<f32>(matrix.rows * packing.padded(matrix.columns));
        let mut packed = Self { packing, rows: matrix.rows, columns: matrix.columns, memory };
        packed.repack(matrix);
        packed
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// Packs another matrix, in the same memory if it has the same shape.
    pub fn repack(&mut self, matrix: Matrix) {
        if [matrix.rows, matrix.columns] != self.shape() {
            return *self = Self::new(matrix);
        }
        let (packing, depth) = (self.packing, self.rows);
        let full = self.columns - self.columns % packing.width;
        let (panels, last) = self.memory.values_mut(depth * packing.padded(self.columns)).split_at_mut(depth * full);
        parallel_chunks_mut(panels, depth * packing.width, depth * packing.width, |range, panels| {
            packing.pack(matrix.part(0..depth, packing.columns(range, full)), panels);
        });
        packing.pack(matrix.part(0..depth, full..matrix.columns), last);
    }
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
            dispatch!(InstructionSet::for_length(depth), |simd| job.dot_products(simd, right, columns));
        } else if right.column_major || columns.len() < 16 {
            job.plain_sums(right, columns);
        } else {
            job.scaled_rows(right, columns);
        }
    };
    match task_count(job.cost()).min(columns.div_ceil(16)) {
        1 => unpacked(0..columns),
        tasks => parallel_for(tasks, |task| unpacked(share(columns, tasks, task))),
    }
}

/// [`matmul`] with a right side that is packed already.
pub fn matmul_packed(left: Matrix, right: &PackedMatrix, output: &mut [f32], stride: usize, epilogue: &Epilogue) {
    assert_eq!(left.columns, right.rows, "the inner sizes differ");
    let Some(job) = Job::new(left, right.columns, output, stride, epilogue) else { return };
    let packing = right.packing;
    job.split(packing, |rows, panels| {
        let columns = packing.columns(panels, right.columns);
        let packed = right.memory.values(right.rows * packing.padded(columns.end));
        job.multiply(packing, &packed[right.rows * columns.start..], rows, columns);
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
            self.multiply(packing, packed, rows.clone(), columns);
        }
    }

    fn multiply(&self, packing: Packing, panels: &[f32], rows: Range<usize>, columns: Range<usize>) {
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
    /// Four columns at a time make four streams from memory, and four independent sums.
    #[inline(always)]
    fn dot_products<S: Simd>(&self, simd: S, right: Matrix, columns: Range<usize>) {
        const STREAMS: usize = 4;
        let depth = right.rows;
        for first in columns.clone().step_by(STREAMS) {
            let mut weights = [right.data.as_ptr(); STREAMS];
            each!(s in STREAMS, weights[s] = weights[s].wrapping_add((first + s).min(columns.end - 1) * right.stride));
            for row in 0..self.left.rows {
                let input = self.left.data.as_ptr().wrapping_add(row * self.left.stride);
                let mut sums = [simd.zero(); STREAMS];
                let mut at = 0;
                while at < depth {
                    // SAFETY: the row and the columns exist, hold `depth` values each, and no load goes beyond those.
                    unsafe {
                        let values = simd.load_up_to(input.add(at), depth - at);
                        each!(s in STREAMS, {
                            sums[s] = simd.mul_add(values, simd.load_up_to(weights[s].add(at), depth - at), sums[s])
                        });
                    }
                    at += S::LANES;
                }
                each!(s in STREAMS, if first + s < columns.end { self.store(simd.sum_lanes(sums[s]), row, first + s) });
            }
        }
    }

    /// The product for contiguous rows on the right, which are read once and in order.
    fn scaled_rows(&self, right: Matrix, columns: Range<usize>) {
        let mut sums = Scratch::filled(self.left.rows * columns.len(), 0.0);
        for inner in 0..right.rows {
            let values = &right.data[inner * right.stride..][columns.clone()];
            for (row, sums) in sums.chunks_mut(columns.len()).enumerate() {
                axpy(self.left.at(row, inner), values, sums);
            }
        }
        for (row, sums) in sums.chunks(columns.len()).enumerate() {
            columns.clone().zip(sums).for_each(|(column, &sum)| self.store(sum, row, column));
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
