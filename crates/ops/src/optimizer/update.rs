//! Applying a rule to a parameter and its state, whole or in the rows that a sparse gradient names.

use std::array::from_fn;
use std::ops::Range;

use demitasse_kernels::{parallel_zip_mut, prefetch, task_count, vectorized};
use demitasse_runtime::{Call, Result};
use demitasse_tensor::Tensor;

use crate::support::indices::{Indices, PREFETCH_DISTANCE};
use crate::support::inputs::{expect_count, rows_and_width};

/// The cost of a rule for one element, in simple operations.
const ELEMENT_COST: usize = 4;

/// The part of a parameter that a gradient covers.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    /// The rows that a sparse gradient names, or `None` for a dense gradient, which counts as one row.
    indices: Option<Indices<'a>>,
    pub(crate) rows: usize,
    pub(crate) width: usize,
}

impl<'a> Update<'a> {
    /// Checks the inputs at these positions against each other.
    pub(crate) fn new(call: &Call<'a>, parameter: usize, indices: Option<usize>, gradient: usize) -> Result<Self> {
        let update = match indices {
            None => Self { indices: None, rows: 1, width: call.shape(parameter)?.iter().product() },
            Some(input) => Self::of_rows(call, parameter, input)?,
        };
        expect_count(call, gradient, update.count().saturating_mul(update.width))?;
        Ok(update)
    }

    /// The rows that an input names.
    pub(crate) fn of_rows(call: &Call<'a>, parameter: usize, indices: usize) -> Result<Self> {
        let (rows, width) = rows_and_width(call, parameter)?;
        Ok(Self { indices: Some(Indices::below(call, indices, rows)?), rows, width })
    }

    fn count(self) -> usize {
        self.indices.map_or(1, Indices::len)
    }

    /// Takes `N` inputs of the parameter's size, each with the output that it becomes.
    pub(crate) fn tables<const N: usize>(
        self,
        call: &Call<'a>,
        pairs: [(usize, usize); N],
    ) -> Result<[&'a mut [f32]; N]> {
        let mut tables = from_fn(|_| Default::default());
        for (table, (input, output)) in tables.iter_mut().zip(pairs) {
            *table = state(call, input, output, self.rows * self.width)?;
        }
        Ok(tables)
    }

    /// In the gradient's order: each row's index, its range in the parameter, and its range in the gradient.
    pub(crate) fn spans(self) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        let span = move |row: usize| row * self.width..(row + 1) * self.width;
        (0..self.count()).map(move |position| {
            let row = self.indices.map_or(0, |indices| indices.at(position));
            (row, span(row), span(position))
        })
    }

    /// Calls `rule` with the index of each row that is named, that row of each table, and its gradient. Tables may
    /// differ in width.
    ///
    /// Each thread owns a range of rows, so a row that is named twice is updated in order, whatever the thread count.
    pub(crate) fn by_rows<const N: usize>(
        self,
        tables: [&mut [f32]; N],
        gradient: &[f32],
        rule: impl Fn(usize, [&mut [f32]; N], &[f32]) + Sync,
    ) {
        let Some(indices) = self.indices else { return rule(0, tables, gradient) };
        if gradient.is_empty() {
            return;
        }
        let widths = tables.each_ref().map(|table| table.len() / self.rows);
        let task = |owned: Range<usize>, mut tables: [&mut [f32]; N]| {
            vectorized(
                #[inline(always)]
                || {
                    const BATCH: usize = 1024;
                    let mut mine = [0; BATCH];
                    for start in (0..indices.len()).step_by(BATCH) {
                        // The CPU cannot predict which thread owns a row, so this thread's rows are picked out first,
                        // with no branch.
                        let mut count = 0;
                        for position in start..indices.len().min(start + BATCH) {
                            mine[count] = position;
                            count += usize::from(indices.at(position).wrapping_sub(owned.start) < owned.len());
                        }
                        for step in 0..count + PREFETCH_DISTANCE {
                            if step < count {
                                let row = indices.at(mine[step]) - owned.start;
                                for (table, width) in tables.iter().zip(widths) {
                                    prefetch(&table[row * width..][..width]);
                                }
                                prefetch(&gradient[mine[step] * self.width..][..self.width]);
                            }
                            let Some(position) = step.checked_sub(PREFETCH_DISTANCE).map(|step| mine[step]) else {
                                continue;
                            };
                            let row = indices.at(position);
                            let mut parts: [&mut [f32]; N] = from_fn(|_| Default::default());
                            for ((part, table), width) in parts.iter_mut().zip(&mut tables).zip(widths) {
                                *part = &mut table[(row - owned.start) * width..][..width];
                            }
                            rule(row, parts, &gradient[position * self.width..][..self.width]);
                        }
                    }
                },
            );
        };
        match gradient.len() * ELEMENT_COST {
            cost if task_count(cost) == 1 => task(0..self.rows, tables),
            cost => parallel_zip_mut(self.rows, cost.div_ceil(self.rows), tables, task),
        }
    }

    /// Replaces each element of the tables by what `rule` makes of it and its gradient.
    pub(crate) fn by_elements<const N: usize>(
        self,
        tables: [&mut [f32]; N],
        gradient: &[f32],
        rule: impl Fn([f32; N], f32) -> [f32; N] + Sync + Copy,
    ) {
        match self.indices {
            Some(_) => self.by_rows(
                tables,
                gradient,
                #[inline(always)]
                |_, rows, gradient| map_with(rows, gradient, rule),
            ),
            None => parallel_zip_mut(gradient.len(), ELEMENT_COST, tables, |range, tables| {
                vectorized(
                    #[inline(always)]
                    || map_with(tables, &gradient[range], rule),
                );
            }),
        }
    }

    /// [`Self::by_elements`] for a rule that also gives `M` values for each element of the gradient. They go to the
    /// outputs that follow the tables, as far as the operator has them.
    pub(crate) fn reporting<const N: usize, const M: usize>(
        self,
        call: &Call<'_>,
        mut tables: [&mut [f32]; N],
        gradient: usize,
        rule: impl Fn([f32; N], f32) -> ([f32; N], [f32; M]) + Sync + Copy,
    ) -> Result<()> {
        let gradient = call.input::<f32>(gradient)?;
        if call.output_count() <= N {
            self.by_elements(tables, &gradient, move |state, gradient| rule(state, gradient).0);
            return Ok(());
        }
        let reports = (N..call.output_count()).map(|output| call.output::<f32>(output, gradient.shape));
        let mut reports = reports.collect::<Result<Vec<_>>>()?;
        for (at, position) in self.spans().flat_map(|(_, row, part)| row.zip(part)) {
            let (state, reported) = rule(from_fn(|table| tables[table][at]), gradient[position]);
            tables.iter_mut().zip(state).for_each(|(table, value)| table[at] = value);
            reports.iter_mut().zip(reported).for_each(|(report, value)| report[position] = value);
        }
        Ok(())
    }
}

/// Takes an input of `count` elements that is updated into an output. Zeros may have any type.
pub(crate) fn state<'a, T: demitasse_tensor::Element>(
    call: &Call<'a>,
    input: usize,
    output: usize,
    count: usize,
) -> Result<&'a mut [T]> {
    expect_count(call, input, count)?;
    if call.dtype(input)? == T::DTYPE {
        return call.update(input, output);
    }
    // Programs start a state with `np.full(shape, 0)`, whose integers Caffe2 reads as floats.
    let tensor = call.update_tensor(input, output)?;
    if !tensor.as_bytes().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0)) {
        return Err(call.wrong_dtype(input, &[T::DTYPE]));
    }
    *tensor = Tensor::zeros(T::DTYPE, tensor.shape())?;
    Ok(tensor.as_mut_slice()?)
}

/// Replaces the first `length` elements of each table by what `rule` makes of them and their position.
#[inline(always)]
pub(crate) fn map<const N: usize>(
    mut tables: [&mut [f32]; N],
    length: usize,
    rule: impl Fn([f32; N], usize) -> [f32; N],
) {
    // With the lengths known to be equal, the loop has no bounds checks and can be vectorised.
    for table in &mut tables {
        *table = &mut std::mem::take(table)[..length];
    }
    for at in 0..length {
        let values = rule(from_fn(|table| tables[table][at]), at);
        for (table, value) in tables.iter_mut().zip(values) {
            table[at] = value;
        }
    }
}

#[inline(always)]
pub(crate) fn map_with<const N: usize>(
    tables: [&mut [f32]; N],
    gradient: &[f32],
    rule: impl Fn([f32; N], f32) -> [f32; N],
) {
    map(tables, gradient.len(), move |state, at| rule(state, gradient[at]));
}
