//! Merging features into one map, from feature ids to values, for each example.
//!
//! A source is either one feature, which an example has or lacks, or such a map already. A feature's value is one item,
//! a list of items, or a list of keys with their items.

use std::ops::Range;

use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Example, Gradient, Inference, Registry, Result, ensure};
use demitasse_tensor::{Bool, DType, Dim, Tensor};

use super::{Lengths, output_counts, runs_of, set_rows};
use crate::support::inputs::{expect_count, matrix, rows_of};
use crate::support::picking::pick_rows;
use crate::support::rows::copy_runs;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sources {
    Single,
    Multi,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Values {
    Scalar,
    List,
    Map,
}

#[derive(Clone, Copy)]
struct Kind(Sources, Values);

#[derive(Arguments)]
struct Features {
    feature_ids: Vec<i64>,
}

/// The inputs of one source that say how it is laid out.
struct SourceInputs {
    /// The presence of a single feature, or else the number of features, in each example.
    features: usize,
    value_lengths: Option<usize>,
}

/// One feature of one example.
struct Entry {
    source: usize,
    /// The entry's position among the source's keys or examples.
    position: usize,
    items: Range<usize>,
}

impl Kind {
    /// The number of inputs for each source.
    fn stride(self) -> usize {
        self.first_column() + self.columns() + usize::from(self.0 == Sources::Single)
    }

    /// The position among a source's inputs of those that hold items.
    fn first_column(self) -> usize {
        2 * usize::from(self.0 == Sources::Multi) + usize::from(self.1 != Values::Scalar)
    }

    fn columns(self) -> usize {
        1 + usize::from(self.1 == Values::Map)
    }

    fn layout(self, source: usize) -> SourceInputs {
        let start = source * self.stride();
        let features = if self.0 == Sources::Single { start + self.stride() - 1 } else { start };
        SourceInputs { features, value_lengths: (self.1 != Values::Scalar).then(|| start + self.first_column() - 1) }
    }

    /// [`Self::layout`] in the gradient operator, which has only those inputs, in the same order.
    fn gradient_layout(self, source: usize) -> SourceInputs {
        match (self.0, self.1) {
            (_, Values::Scalar) => SourceInputs { features: source, value_lengths: None },
            (Sources::Single, _) => SourceInputs { features: 2 * source + 1, value_lengths: Some(2 * source) },
            (Sources::Multi, _) => SourceInputs { features: 2 * source, value_lengths: Some(2 * source + 1) },
        }
    }

    /// The entries of each example, in the merged order. `limit` bounds a source's entries.
    fn entries(
        self,
        call: &Call<'_>,
        layouts: &[SourceInputs],
        limit: impl Fn(usize) -> Result<usize>,
    ) -> Result<Vec<Vec<Entry>>> {
        let mut examples = Vec::from_iter((0..call.tensor(layouts[0].features)?.len()).map(|_| Vec::new()));
        for (source, layout) in layouts.iter().enumerate() {
            expect_count(call, layout.features, examples.len())?;
            let (count, owned): (usize, Vec<(usize, usize)>) = if self.0 == Sources::Single {
                let presence = call.input::<Bool>(layout.features)?;
                (presence.len(), (0..presence.len()).filter(|&at| presence[at].get()).map(|at| (at, at)).collect())
            } else {
                let lengths = Lengths::of(call, layout.features)?;
                let count = lengths.total();
                let limit = limit(source)?;
                ensure!(
                    count <= limit,
                    "{:?} adds up to {count}, but there are {limit} features",
                    call.name(layout.features)
                );
                (count, lengths.owners().enumerate().collect())
            };
            let items: Vec<_> = match layout.value_lengths {
                Some(input) => {
                    expect_count(call, input, count)?;
                    let lengths = Vec::from_iter(Lengths::of(call, input)?.iter());
                    runs_of(owned.iter().map(|&(position, _)| lengths[position])).collect()
                }
                None => owned.iter().map(|&(position, _)| position..position + 1).collect(),
            };
            for ((position, example), items) in owned.into_iter().zip(items) {
                examples[example].push(Entry { source, position, items });
            }
        }
        Ok(examples)
    }

    /// Fails unless a source's keys and items are as many as its lengths say.
    fn check_columns(self, call: &Call<'_>, source: usize, examples: &[Vec<Entry>]) -> Result<()> {
        let start = source * self.stride();
        let entries = examples.iter().flatten().filter(|entry| entry.source == source);
        let items = match self {
            Self(Sources::Single, Values::Scalar) => examples.len(),
            // The lists of absent features may or may not be there.
            Self(Sources::Single, _) => return Ok(()),
            Self(Sources::Multi, _) => {
                expect_count(call, start + 1, entries.clone().count())?;
                entries.map(|entry| entry.items.len()).sum()
            }
        };
        (0..self.columns()).try_for_each(|column| expect_count(call, start + self.first_column() + column, items))
    }

    fn forward(self, op: &Features, call: &Call<'_>) -> Result<()> {
        let stride = self.stride();
        let count = call.input_count() / self.stride();
        ensure!(
            call.input_count() == count * stride,
            "there are {} inputs, but each source has {stride}",
            call.input_count()
        );
        let layouts: Vec<_> = (0..count).map(|source| self.layout(source)).collect();
        let examples = self.entries(call, &layouts, |source| Ok(call.tensor(source * stride + 1)?.len()))?;
        for source in 0..count {
            self.check_columns(call, source, &examples)?;
        }
        output_counts(call, 0, examples.len(), examples.iter().map(Vec::len))?;
        let entries = || examples.iter().flatten();
        let copy = |output: usize, column: usize, part: fn(&Entry) -> Range<usize>| {
            let sources =
                (0..count).map(|source| call.tensor(source * stride + column)).collect::<Result<Vec<&Tensor>>>()?;
            let runs = entries().map(|entry| (sources[entry.source], part(entry)));
            copy_runs(call.output_value(output)?.make_tensor(), sources[0], runs)
        };
        if self.0 == Sources::Single {
            ensure!(
                op.feature_ids.len() == count,
                "there are {} feature_ids for {count} features",
                op.feature_ids.len()
            );
            call.output_vector(1, &Vec::from_iter(entries().map(|entry| op.feature_ids[entry.source])))?;
        } else {
            copy(1, 1, |entry| entry.position..entry.position + 1)?;
        }
        if self.1 != Values::Scalar {
            output_counts(call, 2, entries().count(), entries().map(|entry| entry.items.len()))?;
        }
        let first_output = call.output_count() - self.columns();
        (0..self.columns()).try_for_each(|column| {
            copy(first_output + column, self.first_column() + column, |entry| entry.items.clone())
        })
    }

    fn backward(self, call: &Call<'_>) -> Result<()> {
        let count = call.output_count();
        let merged = call.input_count() - 1;
        let wanted = count * (1 + usize::from(self.1 != Values::Scalar));
        ensure!(merged == wanted, "there are {} inputs, but {count} outputs need {}", merged + 1, wanted + 1);
        let layouts: Vec<_> = (0..count).map(|source| self.gradient_layout(source)).collect();
        let limit = |source: usize| Ok(call.tensor(layouts[source].value_lengths.unwrap_or(merged))?.len());
        let examples = self.entries(call, &layouts, limit)?;
        call.expect_shape(merged, [examples.iter().flatten().map(|entry| entry.items.len()).sum::<usize>()])?;
        // A single scalar has an item even in the examples that lack it.
        let has_gaps = (self.0, self.1) == (Sources::Single, Values::Scalar);
        let mut picks = vec![vec![None; if has_gaps { examples.len() } else { 0 }]; count];
        let mut rows = 0..;
        for Entry { source, items, .. } in examples.iter().flatten() {
            let picks = &mut picks[*source];
            picks.resize(picks.len().max(items.end), None);
            picks[items.clone()].fill_with(|| rows.next());
        }
        picks
            .into_iter()
            .enumerate()
            .try_for_each(|(source, picks)| pick_rows(call, (merged, 1), (source, &[picks.len()]), picks).map(drop))
    }

    fn gradient(self, gradient: &mut Gradient<'_>) -> Result<()> {
        let sources = 0..gradient.input_count() / self.stride();
        let layouts = sources.clone().map(|source| self.layout(source));
        let mut described: Vec<_> =
            layouts.flat_map(|layout| layout.value_lengths.into_iter().chain([layout.features])).collect();
        described.sort_unstable();
        let inputs: Vec<_> = described.into_iter().map(In).chain([OutGrad(gradient.output_count() - 1)]).collect();
        let values = self.first_column() + self.columns() - 1;
        let outputs: Vec<_> = sources.map(|source| InGrad(source * self.stride() + values)).collect();
        gradient.add(&format!("{}Gradient", self.name()), &inputs, &outputs).map(drop)
    }

    fn infer(self, facts: &mut Inference<'_>) -> Result<()> {
        facts.set(0, DType::I32, [rows_of(facts, self.layout(0).features)?])?;
        facts.set(1, if self.0 == Sources::Single { DType::I64 } else { facts.dtype(1)? }, [Dim::UNKNOWN])?;
        facts.set(2, DType::I32, [Dim::UNKNOWN])?;
        let first_output = facts.output_count() - self.columns();
        (0..self.columns())
            .try_for_each(|column| set_rows(facts, first_output + column, self.first_column() + column, Dim::UNKNOWN))
    }

    fn name(self) -> String {
        format!("Merge{:?}{:?}FeatureTensors", self.0, self.1)
    }

    fn example(self, mut example: Example) -> Example {
        for presence in [[true, false], [true, true]] {
            let mut items = 2;
            if self.0 == Sources::Multi {
                example = example
                    .values(&[2], &[1 + i32::from(presence[1]), i32::from(!presence[1])])
                    .values(&[2], &[7i64, 4]);
            }
            if self.1 != Values::Scalar {
                example = example.values(&[2], &[2, i32::from(presence[1])]);
                items = 2 + usize::from(presence[1]);
            }
            if self.1 == Values::Map {
                example = example.values(&[items], &[9i64, 5, 6][..items]);
            }
            example = example.floats(&[items]);
            if self.0 == Sources::Single {
                example = example.values(&[2], &presence.map(Bool::from));
            }
        }
        let values = example.definition.output.len() - 1;
        example.with("feature_ids", [11, 12]).gradient_from(values)
    }

    fn register(self, ops: &Registry) {
        let inputs = match (self.0, self.1) {
            (Sources::Single, Values::Scalar) => "values, presence, more?...",
            (Sources::Single, Values::List) => "lengths, values, presence, more?...",
            (Sources::Single, Values::Map) => "lengths, keys, values, presence, more?...",
            (Sources::Multi, Values::Scalar) => "lengths, ids, values, more?...",
            (Sources::Multi, Values::List) => "lengths, ids, value_lengths, values, more?...",
            (Sources::Multi, Values::Map) => "lengths, ids, value_lengths, keys, values, more?...",
        };
        let outputs = match self.1 {
            Values::Scalar => "lengths, ids, values",
            Values::List => "lengths, ids, value_lengths, values",
            Values::Map => "lengths, ids, value_lengths, keys, values",
        };
        let doc = match self.0 {
            Sources::Single => "For each example, a map from `feature_ids` to the values of the features that it has.",
            Sources::Multi => "For each example, its entries from several maps of features in a row.",
        };
        ops.declare_as::<Features>(self.name(), doc)
            .inputs(inputs)
            .outputs(outputs)
            .shape(move |_, facts| self.infer(facts))
            .run(move |op, call| self.forward(op, call))
            .gradient(move |gradient| self.gradient(gradient))
            .example(move |example| self.example(example));
        ops.declare_as::<()>(self.name() + "Gradient", "Deals the merged values' gradient out to their sources.")
            .inputs("layouts..., dValues")
            .outputs("dSources...")
            .shape(|(), facts| {
                (0..facts.output_count())
                    .try_for_each(|source| set_rows(facts, source, facts.input_count() - 1, Dim::UNKNOWN))
            })
            .run(move |(), call| self.backward(call));
    }
}

fn merge_dense(op: &Features, call: &Call<'_>) -> Result<()> {
    let [examples, width] = matrix(call, 0)?;
    let presence = call.input::<Bool>(1)?;
    call.expect_shape(1, [examples, width])?;
    ensure!(op.feature_ids.len() == width, "there are {} feature_ids for {width} features", op.feature_ids.len());
    let cells: Vec<_> = (0..presence.len()).filter(|&cell| presence[cell].get()).collect();
    let count = |example: usize| presence[example * width..][..width].iter().filter(|is_there| is_there.get()).count();
    output_counts(call, 0, examples, (0..examples).map(count))?;
    call.output_vector(1, &Vec::from_iter(cells.iter().map(|cell| op.feature_ids[cell % width])))?;
    pick_rows(call, (0, 2), (2, &[cells.len()]), cells.iter().copied().map(Some)).map(drop)
}

pub(super) fn register(ops: &Registry) {
    for sources in [Sources::Single, Sources::Multi] {
        [Values::Scalar, Values::List, Values::Map].into_iter().for_each(|values| Kind(sources, values).register(ops));
    }

    ops.declare_as::<Features>(
        "MergeDenseFeatureTensors",
        "For each row, a map from `feature_ids` to the values that are present.",
    )
    .inputs("values, presence")
    .outputs("lengths, ids, values")
    .shape(|_, facts| {
        facts.set(0, DType::I32, [rows_of(facts, 0)?])?;
        facts.set(1, DType::I64, [Dim::UNKNOWN])?;
        facts.set(2, facts.dtype(0)?, [Dim::UNKNOWN])
    })
    .run(merge_dense)
    .example(|example| {
        example
            .floats(&[2, 2])
            .values(&[2, 2], &[true, false, true, true].map(Bool::from))
            .with("feature_ids", [11, 12])
    });
}
