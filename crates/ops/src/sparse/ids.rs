//! Making and changing lists of ids.

use std::collections::HashMap;

use demitasse_runtime::{Arguments, Call, Declare, Example, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Number};
use rand::Rng;

use super::rowwise::PrunedRows;
use super::{Lengths, output_counts, output_ids};
use crate::support::inputs::{expect_count, expect_vector, matrix, rows_and_width, rows_of};

/// Lists of ids that are being built.
#[derive(Default)]
struct Lists {
    lengths: Vec<usize>,
    ids: Vec<i64>,
}

impl Lists {
    fn push(&mut self, ids: impl IntoIterator<Item = i64>) {
        let start = self.ids.len();
        self.ids.extend(ids);
        self.lengths.push(self.ids.len() - start);
    }

    fn write(self, call: &Call<'_>, [lengths, ids]: [usize; 2], dtype: DType) -> Result<()> {
        output_counts(call, lengths, self.lengths.len(), self.lengths)?;
        output_ids(call, ids, dtype, &self.ids)
    }
}

fn merge(call: &Call<'_>) -> Result<()> {
    ensure!(call.input_count().is_multiple_of(2), "the inputs must be pairs of lengths and ids");
    let mut merged = vec![Vec::new(); Lengths::of(call, 0)?.count()];
    for input in (0..call.input_count()).step_by(2) {
        expect_count(call, input, merged.len()).and_then(|()| expect_vector(call, input + 1))?;
        let lengths = Lengths::covering(call, input, input + 1)?;
        let ids = call.integers(input + 1)?;
        merged.iter_mut().zip(lengths.runs()).for_each(|(list, run)| list.extend_from_slice(&ids[run]));
    }
    let mut lists = Lists::default();
    for mut list in merged {
        list.sort_unstable();
        list.dedup();
        lists.push(list);
    }
    lists.write(call, [0, 1], call.dtype(1)?)
}

fn nonzero(call: &Call<'_>) -> Result<()> {
    let values = call.input::<f32>(0)?;
    let mut lists = Lists::default();
    let [rows, width] = matrix(call, 0)?;
    for row in 0..rows {
        lists.push(
            (0..width).filter(|column| (values[row * width + column] + 0.5) as i64 != 0).map(|column| column as i64),
        );
    }
    lists.write(call, [0, 1], DType::I32)
}

fn without_pruned(call: &Call<'_>) -> Result<()> {
    expect_vector(call, 0)?;
    let lengths = Lengths::covering(call, 1, 0)?;
    let rows = PrunedRows::new(call, 0, Some(2), usize::MAX)?;
    let mut lists = Lists::default();
    lengths.runs().for_each(|run| lists.push(run.filter_map(|item| rows.at(item)).map(|row| row as i64)));
    if let Some(weights) = call.optional_input::<f32>(3)? {
        expect_count(call, 3, lengths.total())?;
        let kept = (0..weights.len()).filter(|&item| rows.at(item).is_some()).map(|item| weights[item]);
        call.output_vector(2, &Vec::from_iter(kept))?;
    }
    lists.write(call, [1, 0], call.dtype(0)?)
}

#[derive(Arguments)]
struct Replacement {
    #[default(0.0)]
    ratio: f32,
    #[default(0)]
    replacement_value: i64,
}

impl Replacement {
    fn run(&self, call: &Call<'_>, by_item: bool) -> Result<()> {
        ensure!((0.0..=1.0).contains(&self.ratio), "ratio is {}, but must lie between 0 and 1", self.ratio);
        expect_vector(call, 0)?;
        let lengths = Lengths::covering(call, 1, 0)?;
        let ids = call.integers(0)?;
        let mut random = call.random();
        let mut lists = Lists::default();
        let mut is_dropped = || random.random_bool(self.ratio.into());
        for run in lengths.runs() {
            if by_item {
                lists.push(ids[run].iter().map(|&id| if is_dropped() { self.replacement_value } else { id }));
            } else if is_dropped() {
                lists.push([self.replacement_value]);
            } else {
                lists.push(ids[run].iter().copied());
            }
        }
        lists.write(call, [1, 0], call.dtype(0)?)
    }
}

#[derive(Arguments)]
struct IndexHash {
    #[default(0)]
    seed: i64,
    #[default(0)]
    modulo: i64,
}

impl IndexHash {
    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let modulo = self.modulo;
        let fits = modulo > 0 && T::from_i64(modulo).to_i64() == modulo;
        ensure!(fits, "modulo is {modulo}, but must be positive and fit {}", T::DTYPE);
        for id in call.update::<T>(0, 0)? {
            let bytes = id.to_i64().to_le_bytes().into_iter().take(size_of::<T>());
            let start = self.seed.wrapping_mul(0xDEAD_BEEF);
            let hash = bytes.fold(start, |hash, byte| hash.wrapping_mul(65537).wrapping_add((byte as i8).into()));
            *id = T::from_i64(T::from_i64(hash).to_i64().rem_euclid(modulo));
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct NGramFromCategorical {
    col_ids: Vec<usize>,
    categorical_limits: Vec<usize>,
    /// The known values of each column in turn.
    vals: Vec<i64>,
}

impl NGramFromCategorical {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let Self { col_ids, categorical_limits: limits, vals } = self;
        let fits = col_ids.len() == limits.len()
            && limits.iter().try_fold(0, |a: usize, &b| a.checked_add(b)) == Some(vals.len());
        ensure!(fits, "categorical_limits is {limits:?}, for {} col_ids and {} vals", col_ids.len(), vals.len());
        let (rows, width) = rows_and_width(call, 0)?;
        let values = call.input::<f32>(0)?;
        let grams = call.output::<i64>(0, [rows])?;
        let mut place = 1i64;
        grams.fill(0);
        for (&column, known) in col_ids.iter().zip(super::runs_of(limits.iter().copied())) {
            ensure!(column < width, "col_ids holds {column}, but there are {width} columns");
            let digits: HashMap<i64, i64> = vals[known.clone()].iter().copied().zip(0..).collect();
            let Some(next) = place.checked_mul(known.len() as i64) else {
                fail!("{limits:?} has too many combinations")
            };
            for (row, gram) in grams.iter_mut().enumerate() {
                *gram += place * digits.get(&(values[row * width + column] as i64)).unwrap_or(&0);
            }
            place = next;
        }
        Ok(())
    }
}

/// Declares an operator that gives ids like its first input, and lengths like its second.
fn filter<'r, A: Arguments>(ops: &'r Registry, name: &str, doc: &'static str) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc).inputs("ids, lengths").outputs("ids, lengths").no_gradient().shape(|_, facts| {
        facts.set(0, facts.dtype(0)?, [Dim::UNKNOWN])?;
        facts.set(1, DType::I32, [rows_of(facts, 1)?])?;
        facts.set(2, DType::F32, [Dim::UNKNOWN])
    })
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>("MergeIdLists", "For each example, the sorted ids that occur in any of its lists.")
        .inputs("lengths, ids, more?...")
        .outputs("lengths, ids")
        .no_gradient()
        .shape(|(), facts| {
            facts.set(0, DType::I32, [rows_of(facts, 0)?])?;
            facts.set(1, facts.dtype(1)?, [Dim::UNKNOWN])
        })
        .run(|(), call| merge(call))
        .example(|example| {
            example.values(&[2], &[2, 1]).values(&[3], &[7i64, 3, 5]).values(&[2], &[2, 0]).values(&[2], &[3i64, 1])
        });

    ops.declare_as::<()>(
        "DenseVectorToIdList",
        "For each row, the columns whose value, plus a half and truncated, is not zero.",
    )
    .outputs("lengths, ids")
    .no_gradient()
    .shape(|(), facts| {
        facts.set(0, DType::I32, [rows_of(facts, 0)?])?;
        facts.set(1, DType::I32, [Dim::UNKNOWN])
    })
    .run(|(), call| nonzero(call))
    .example(|example| example.values(&[2, 3], &[1f32, 0.0, 2.0, 0.0, 0.0, -1.0]));

    let lists = |example: Example| example.values(&[4], &[2i64, 0, 1, 2]).values(&[2], &[3, 1]);
    filter(
        ops,
        "SparseLengthsSumSparseLookup",
        "Maps ids to the rows of a pruned table, and drops those that map to -1.",
    )
    .inputs("ids, lengths, rows_of_ids, weights?")
    .outputs("ids, lengths, weights?")
    .run(|(), call| without_pruned(call))
    .example(move |example| lists(example).values(&[3], &[-1, 0, 1]).floats(&[4]).outputs(3));

    for (name, by_item, doc) in [
        ("SparseDropoutWithReplacement", false, "Replaces each list, with the chance `ratio`, by one id."),
        ("SparseItemwiseDropoutWithReplacement", true, "Replaces each id, with the chance `ratio`, by a fixed one."),
    ] {
        filter::<Replacement>(ops, name, doc)
            .impure()
            .run(move |op, call| op.run(call, by_item))
            .example(move |example| lists(example).with("ratio", 0.5));
    }

    ops.declare::<IndexHash>("Hashes each id into `0..modulo`.")
        .updates(&[(0, 0)])
        .no_gradient()
        .shape_like(&[0])
        .run(|op, call| by_dtype!(call, 0, [i32, i64], T => op.run::<T>(call)))
        .example(|example| example.values(&[3], &[0i64, -5, 1 << 40]).with("seed", 3).with("modulo", 1000));

    ops.declare::<NGramFromCategorical>(
        "Numbers each row's combination of categories. An unknown one counts as the first.",
    )
    .no_gradient()
    .shape(|_, facts| facts.set(0, DType::I64, [rows_of(facts, 0)?]))
    .run(NGramFromCategorical::run)
    .example(|example| {
        let example = example.values(&[2, 2], &[7f32, 3.0, 9.0, 4.0]).with("col_ids", [1, 0]);
        example.with("categorical_limits", [2, 3]).with("vals", [3, 4, 5, 6, 7])
    });
}
