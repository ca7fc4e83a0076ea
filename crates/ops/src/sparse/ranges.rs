//! Gathering the items that ranges name. `ranges` holds a start and a length for each example and feature.

use std::ops::Range;

use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim};
use parking_lot::Mutex;

use super::output_counts;
use crate::support::inputs::{expect_count, expect_vector, rows_of};
use crate::support::picking::pick_rows;
use crate::support::rows::output_runs;

/// The numbers of examples and features, and their ranges.
fn read_ranges(call: &Call<'_>) -> Result<([usize; 2], Vec<Range<usize>>)> {
    expect_vector(call, 0)?;
    let (&[examples, features, 2], items) = (call.shape(1)?, call.tensor(0)?.len() as i64) else {
        fail!("{:?} is {}, but [examples, features, 2] is wanted", call.name(1), call.describe(1));
    };
    let range = |&[start, length]: &[i64; 2]| match length {
        0 => Ok(0..0),
        _ if length > 0 && (0..=items - length).contains(&start) => Ok(start as usize..(start + length) as usize),
        _ => fail!("{:?} names {length} items from {start} on, but there are {items}", call.name(1)),
    };
    Ok(([examples, features], call.integers(1)?.as_chunks().0.iter().map(range).collect::<Result<_>>()?))
}

/// The examples so far, and for each feature how many had an empty range, and how many one of the wrong length.
#[derive(Default)]
struct Tally {
    examples: usize,
    oddities: Vec<[usize; 2]>,
}

#[derive(Arguments)]
struct GatherRangesToDense {
    lengths: Vec<usize>,
    /// The smallest number of examples that the ratios are taken of.
    #[default(10000)]
    min_observation: usize,
    #[default(0.01)]
    max_mismatched_ratio: f32,
    #[default(1.0)]
    max_empty_ratio: f32,
    #[state]
    tally: Mutex<Tally>,
}

impl GatherRangesToDense {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let ([examples, features], ranges) = read_ranges(call)?;
        let outputs = call.output_count();
        let fits = self.lengths.len() == features && outputs == features && !self.lengths.contains(&0);
        ensure!(fits, "there are {features} features and {outputs} outputs, but lengths is {:?}", self.lengths);
        let keys = call.optional_input::<i64>(2)?;
        keys.iter().try_for_each(|_| expect_count(call, 2, call.tensor(0)?.len()))?;
        for (feature, &length) in self.lengths.iter().enumerate() {
            let picks = ranges.iter().skip(feature).step_by(features).flat_map(|range| {
                let mut items = if range.len() == length { Vec::from_iter(range.clone()) } else { Vec::new() };
                if let Some(keys) = &keys {
                    items.sort_by_key(|&item| keys[item]);
                }
                (0..length).map(move |position| items.get(position).copied())
            });
            pick_rows(call, (0, 1), (feature, &[examples, length]), picks)?;
        }
        self.watch(examples, &ranges)
    }

    fn watch(&self, examples: usize, ranges: &[Range<usize>]) -> Result<()> {
        let Tally { examples: seen, oddities } = &mut *self.tally.lock();
        *seen += examples;
        oddities.resize(self.lengths.len(), [0; 2]);
        for (range, feature) in ranges.iter().zip((0..self.lengths.len()).cycle()) {
            oddities[feature][usize::from(!range.is_empty())] += usize::from(range.len() != self.lengths[feature]);
        }
        let limits = [("are empty", self.max_empty_ratio), ("have the wrong length", self.max_mismatched_ratio)];
        for (feature, counts) in oddities.iter().enumerate() {
            for (&count, (what, ratio)) in counts.iter().zip(limits) {
                let is_tolerable = count as f32 <= ratio * self.min_observation.max(*seen) as f32;
                ensure!(
                    is_tolerable,
                    "{count} of {seen} ranges of feature {feature} {what}, more than the ratio {ratio}"
                );
            }
        }
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("GatherRanges", "The items of all ranges in a row, and how many each example has.")
        .inputs("data, ranges")
        .outputs("items, lengths")
        .no_gradient()
        .shape(|(), facts| {
            facts.set(0, facts.dtype(0)?, [Dim::UNKNOWN])?;
            facts.set(1, DType::I32, [rows_of(facts, 1)?])
        })
        .run(|(), call| {
            let ([examples, features], ranges) = read_ranges(call)?;
            let length = |example: usize| ranges[example * features..][..features].iter().map(Range::len).sum();
            output_counts(call, 1, examples, (0..examples).map(length))?;
            output_runs(call, 0, call.tensor(0)?, ranges.iter().cloned())
        })
        .example(|example| example.floats(&[6]).values(&[2, 2, 2], &[0, 1, 2, 2, 4, 0, 3, 3]));

    ops.declare::<GatherRangesToDense>(
        "A matrix for each feature, its items sorted by `keys` if given. A range that is empty or of the wrong length gives zeros.",
    )
    .inputs("data, ranges, keys?")
    .outputs("features...")
    .no_gradient()
    .shape(|op, facts| {
        let dtype = facts.dtype(0)?;
        let examples = rows_of(facts, 1)?;
        op.lengths.iter().enumerate().try_for_each(|(feature, &length)| facts.set(feature, dtype, [examples, length.into()]))
    })
    .run(GatherRangesToDense::run)
    .example(|example| {
        let example = example.floats(&[5]).values(&[2, 2, 2], &[0, 1, 1, 2, 0, 0, 3, 2]);
        example.values(&[5], &[0i64, 9, 4, 1, 2]).with("lengths", [1, 2]).outputs(2)
    });
}
