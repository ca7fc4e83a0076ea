//! The operators of recommenders: lists of ids, the tables that they pick from, and reductions over segments.
//!
//! A batch of lists is two tensors: all the items in a row, and the length of each list.

mod conversion;
mod densify;
mod extremes;
mod feature_maps;
mod forms;
mod ids;
mod lists;
mod ngrams;
mod partition;
mod ranges;
mod rowwise;
mod segment;
mod tensor_train;

use std::ops::Range;

use demitasse_runtime::{Call, Inference, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim};

use crate::support::indices::Indices;
use crate::support::inputs::{expect_vector, rows_and_width};

/// The checked lengths of a batch of lists.
#[derive(Clone, Copy)]
pub(crate) struct Lengths<'a>(Indices<'a>);

impl<'a> Lengths<'a> {
    pub(crate) fn of(call: &Call<'a>, input: usize) -> Result<Self> {
        expect_vector(call, input)?;
        Indices::below(call, input, i32::MAX as usize).map(Self)
    }

    /// Lengths that must add up to the number of rows of the input `items`.
    pub(crate) fn covering(call: &Call<'a>, input: usize, items: usize) -> Result<Self> {
        let lengths = Self::of(call, input)?;
        let (rows, _) = rows_and_width(call, items)?;
        let total = lengths.total();
        ensure!(total == rows, "{:?} adds up to {total}, but {:?} has {rows} rows", call.name(input), call.name(items));
        Ok(lengths)
    }

    /// The number of lists.
    pub(crate) fn count(self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> + Clone {
        self.0.iter()
    }

    pub(crate) fn total(self) -> usize {
        self.iter().sum()
    }

    /// The range of each list among the items.
    pub(crate) fn runs(self) -> impl Iterator<Item = Range<usize>> + Clone {
        runs_of(self.iter())
    }

    /// The number of each item's list.
    pub(crate) fn owners(self) -> impl Iterator<Item = usize> + Clone {
        self.iter().enumerate().flat_map(|(list, length)| std::iter::repeat_n(list, length))
    }
}

fn runs_of(lengths: impl Iterator<Item = usize> + Clone) -> impl Iterator<Item = Range<usize>> + Clone {
    lengths.scan(0, |end, length| {
        *end += length;
        Some(*end - length..*end)
    })
}

/// Writes a vector of `count` lengths, offsets or numbers as int32.
fn output_counts(call: &Call<'_>, output: usize, count: usize, values: impl IntoIterator<Item = usize>) -> Result<()> {
    fill_counts(call.output(output, [count])?, values)
}

fn fill_counts(target: &mut [i32], values: impl IntoIterator<Item = usize>) -> Result<()> {
    for (slot, value) in target.iter_mut().zip(values) {
        ensure!(value <= i32::MAX as usize, "a result is {value}, which is too large for int32");
        *slot = value as i32;
    }
    Ok(())
}

/// Writes a vector of ids, in the integer type `dtype`.
fn output_ids(call: &Call<'_>, output: usize, dtype: DType, ids: &[i64]) -> Result<()> {
    Ok(call.output_tensor(output, dtype, [ids.len()])?.convert_from(&demitasse_tensor::Tensor::vector(ids))?)
}

/// Sets the facts of an output that has `rows` rows like an input's.
fn set_rows(facts: &mut Inference<'_>, output: usize, input: usize, rows: Dim) -> Result<()> {
    facts.set(output, facts.dtype(input)?, crate::support::rows::with_rows(facts.dims(input)?, rows)?)
}

pub(crate) fn register(ops: &Registry) {
    conversion::register(ops);
    densify::register(ops);
    extremes::register(ops);
    feature_maps::register(ops);
    ids::register(ops);
    lists::register(ops);
    ngrams::register(ops);
    partition::register(ops);
    ranges::register(ops);
    rowwise::register(ops);
    segment::register(ops);
    tensor_train::register(ops);
}
