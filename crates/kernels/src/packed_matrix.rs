//! The right side of products, packed once.

use std::ops::Range;

use crate::aligned::Aligned;
use crate::matrix::Matrix;
use crate::parallel::parallel_chunks_mut;
use crate::product::Packing;
use crate::scratch::Scratch;
use crate::weights::{Format, Panels, WeightStore};

/// The rows of a panel that are converted at a time. It is even, since bfloat16 is stored in pairs of rows.
const ROWS_AT_ONCE: usize = 128;

pub struct PackedMatrix {
    pub(crate) packing: Packing,
    rows: usize,
    columns: usize,
    format: Format,
    memory: Aligned,
}

impl PackedMatrix {
    /// Packs a matrix that [`Self::repack`] may replace.
    pub fn new(matrix: Matrix) -> Self {
        Self::build(matrix, Format::F32, Aligned::new::<f32>)
    }

    /// Packs weights that never change, in the narrowest format that suits them.
    pub fn stored(matrix: Matrix, store: &WeightStore) -> Self {
        let format = Format::choose(matrix.data, matrix.rows, store.precision);
        Self::build(matrix, format, |length| store.allocate(format, length))
    }

    fn build(matrix: Matrix, format: Format, allocate: impl FnOnce(usize) -> Aligned) -> Self {
        let packing = Packing::current();
        let memory = allocate(matrix.rows * packing.padded(matrix.columns));
        let mut packed = Self { packing, rows: matrix.rows, columns: matrix.columns, format, memory };
        packed.fill(matrix);
        packed
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// Packs another matrix, in the same memory if it has the same shape.
    pub fn repack(&mut self, matrix: Matrix) {
        if [matrix.rows, matrix.columns] == self.shape() && self.format == Format::F32 {
            self.fill(matrix);
        } else {
            *self = Self::new(matrix);
        }
    }

    fn length(&self) -> usize {
        self.rows * self.packing.padded(self.columns)
    }

    pub(crate) fn panels(&self) -> Panels<'_> {
        Panels::new(self.format, &self.memory, self.length())
    }

    fn fill(&mut self, matrix: Matrix) {
        let Self { packing, rows, columns, format, .. } = *self;
        let fill_panel = |columns: Range<usize>, panel: &mut [u8]| {
            if format == Format::F32 {
                return packing.pack(matrix.part(0..rows, columns), bytemuck::cast_slice_mut(panel));
            }
            let width = packing.padded(columns.len());
            let mut wide = Scratch::new(ROWS_AT_ONCE * width);
            for (index, target) in panel.chunks_mut(ROWS_AT_ONCE * width * format.size()).enumerate() {
                let part = index * ROWS_AT_ONCE..rows.min((index + 1) * ROWS_AT_ONCE);
                let wide = &mut wide[..part.len() * width];
                packing.pack(matrix.part(part, columns.clone()), wide);
                format.encode(wide, width, target);
            }
        };
        let full = columns - columns % packing.width;
        let panel_size = rows * packing.width * format.size();
        let bytes = self.memory.values_mut::<u8>(self.length() * format.size());
        let (panels, last) = bytes.split_at_mut(rows * full * format.size());
        parallel_chunks_mut(panels, panel_size, rows * packing.width, |range, panels| {
            for (index, panel) in range.zip(panels.chunks_mut(panel_size)) {
                fill_panel(packing.columns(index..index + 1, full), panel);
            }
        });
        if !last.is_empty() {
            fill_panel(full..columns, last);
        }
    }

    /// Whether [`Self::unpack`] gives the very values that were packed.
    pub fn is_exact(&self) -> bool {
        self.format != Format::Bf16Products
    }

    /// Writes the matrix row after row, or column after column if it is to be `transposed`.
    pub fn unpack(&self, target: &mut [f32], transposed: bool) {
        assert_eq!(target.len(), self.rows * self.columns);
        for panel in 0..self.packing.panels(self.columns) {
            let columns = self.packing.columns(panel..panel + 1, self.columns);
            let width = self.packing.padded(columns.len());
            let mut wide = Scratch::new(ROWS_AT_ONCE * width);
            for first in (0..self.rows).step_by(ROWS_AT_ONCE) {
                let rows = ROWS_AT_ONCE.min(self.rows - first);
                let wide = &mut wide[..rows * width];
                self.panels().skip(columns.start * self.rows + first * width).decode(width, wide);
                let part = Matrix::strided(wide, rows, columns.len(), width);
                if transposed {
                    part.transposed().copy_to(&mut target[columns.start * self.rows + first..], self.rows);
                } else {
                    part.copy_to(&mut target[first * self.columns + columns.start..], self.columns);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::testing::{assert_close, check};
    use crate::{Epilogue, Precision, matmul_packed};

    fn to_bf16(value: f32) -> f32 {
        bf16::from_f32(value).to_f32()
    }

    #[test]
    fn each_format_matches_a_plain_loop_and_unpacks() {
        check(60, |random| {
            let rows = random.pick(&[0, 6, 100]) + random.size(1..=6);
            let depth = random.pick(&[0, 30, 600]) + random.size(1..=9);
            let columns = random.pick(&[0, 60, 130]) + random.size(1..=9);
            let roundings: [fn(f32) -> f32; 4] =
                [|x| x, to_bf16, |x| f16::from_f32(x).to_f32(), |x| f16::from_f32(x * 1e-5).to_f32()];
            let rounding = random.size(0..=3);
            let weights: Vec<_> = random.values(depth * columns).into_iter().map(roundings[rounding]).collect();
            let transposed = random.pick(&[false, true]);
            let right = if transposed {
                Matrix::new(&weights, columns, depth).transposed()
            } else {
                Matrix::new(&weights, depth, columns)
            };
            let store = WeightStore::new(random.pick(&[Precision::Float32, Precision::BFloat16]));
            let packed = PackedMatrix::stored(right, &store);
            assert!(rounding < 2 || packed.format.size() == 2);

            let scale = if rounding == 3 { 1e5 } else { 1.0 };
            let left: Vec<_> = random.values(rows * depth).iter().map(|x| x * scale).collect();
            let seen = |value: f32| f64::from(if packed.is_exact() { value } else { to_bf16(value) });
            let term =
                |row: usize, step: usize, column: usize| seen(left[row * depth + step]) * seen(right.at(step, column));
            let sum = |at: usize| (0..depth).map(|step| term(at / columns, step, at % columns)).sum::<f64>() as f32;
            let mut found = vec![0.0; rows * columns];
            matmul_packed(Matrix::new(&left, rows, depth), &packed, &mut found, columns, &Epilogue::default());
            assert_close(&found, &(0..rows * columns).map(sum).collect::<Vec<_>>());

            let mut unpacked = vec![0.0; weights.len()];
            packed.unpack(&mut unpacked, transposed);
            assert!(unpacked.iter().zip(&weights).all(|(&found, &weight)| f64::from(found) == seen(weight)));
        });
    }
}
