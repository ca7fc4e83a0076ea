//! A borrowed matrix.

use std::ops::Range;

/// The number of values between the start of a matrix and its end.
#[inline]
pub(crate) fn extent(rows: usize, columns: usize, stride: usize) -> usize {
    if rows == 0 || columns == 0 { 0 } else { (rows - 1).saturating_mul(stride).saturating_add(columns) }
}

/// A matrix whose rows, or whose columns, are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(crate) data: &'a [f32],
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// The distance from one row to the next, or from one column to the next if `column_major`.
    pub(crate) stride: usize,
    pub(crate) column_major: bool,
}

impl<'a> Matrix<'a> {
    /// A matrix whose rows follow one another.
    #[inline]
    pub fn new(data: &'a [f32], rows: usize, columns: usize) -> Self {
        Self::strided(data, rows, columns, columns)
    }

    /// A matrix whose rows start `stride` values apart.
    #[inline]
    pub fn strided(data: &'a [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(data.len() >= extent(rows, columns, stride), "{} values make no {rows}x{columns} matrix", data.len());
        Self { data, rows, columns, stride, column_major: false }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, column_major: !self.column_major, ..self }
    }

    #[inline]
    pub fn transposed_if(self, condition: bool) -> Self {
        if condition { self.transposed() } else { self }
    }

    #[inline]
    fn offset(&self, row: usize, column: usize) -> usize {
        if self.column_major { column * self.stride + row } else { row * self.stride + column }
    }

    #[inline]
    pub(crate) fn at(&self, row: usize, column: usize) -> f32 {
        self.data[self.offset(row, column)]
    }

    #[inline]
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let data = self.data.get(self.offset(rows.start, columns.start)..).unwrap_or_default();
        Self { data, rows: rows.len(), columns: columns.len(), ..self }
    }
}
