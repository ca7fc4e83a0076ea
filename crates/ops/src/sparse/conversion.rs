//! The ways to describe segments, each made from another: lengths, offsets, ranges and the number of each row's segment.

use std::ops::Range;

use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Declare, Example, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Tensor};

use super::{Lengths, fill_counts, forms, output_counts};
use crate::support::indices::Indices;
use crate::support::inputs::{expect_vector, rows_and_width, rows_of, single_integer};

#[derive(Arguments)]
struct LengthsToOffsets {
    #[default(false)]
    include_last_offset: bool,
}

#[derive(Arguments)]
struct LengthsToWeights {
    #[default(0.5)]
    power: f32,
}

#[derive(Arguments)]
struct LengthsSplit {
    #[default(0)]
    n_split: usize,
}

impl LengthsSplit {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let parts = match call.input_count() {
            2 => single_integer(&call.integers(1)?, "n_split")?,
            _ => self.n_split as i64,
        };
        let Ok(parts @ 1..) = usize::try_from(parts) else { fail!("n_split is {parts}, but must be positive") };
        let lengths = Lengths::of(call, 0)?;
        let shares = |length| (0..parts).map(move |part| length / parts + usize::from(part < length % parts));
        output_counts(call, 0, lengths.count().saturating_mul(parts), lengths.iter().flat_map(shares))
    }
}

fn output_ranges(call: &Call<'_>, count: usize, runs: impl Iterator<Item = Range<usize>>) -> Result<()> {
    fill_counts(call.output(0, [count, 2])?, runs.flat_map(|run| [run.start, run.len()]))
}

fn ranges_form<'f, 'a>(form: &'f Form<'a>, lengths: Wire<'f, 'a>) -> Wire<'f, 'a> {
    let starts = forms::ends(form, lengths).combine("Sub", lengths);
    starts.reshape([-1, 1]).combine("Concat", lengths.reshape([-1, 1])).with("axis", 1).cast(DType::I32)
}

/// The number of segments and the rows of each, from sorted numbers. A second input has a row for each segment.
fn numbered_runs(call: &Call<'_>) -> Result<(usize, impl Iterator<Item = Range<usize>>)> {
    if !matches!(call.shape(0)?, [1, _] | [_, 1]) {
        expect_vector(call, 0)?;
    }
    let given = (call.input_count() == 2).then(|| rows_and_width(call, 1)).transpose()?.map(|(rows, _)| rows);
    let numbers: Vec<_> = Indices::below(call, 0, given.unwrap_or(i32::MAX as usize))?.iter().collect();
    ensure!(numbers.is_sorted(), "{:?} must ascend", call.name(0));
    let count = given.unwrap_or(numbers.last().map_or(0, |last| last + 1));
    let start = move |segment: usize| numbers.partition_point(|&number| number < segment);
    Ok((count, (0..count).map(move |segment| start(segment)..start(segment + 1))))
}

fn numbered_lengths_form<'f, 'a>(form: &'f Form<'a>) -> Wire<'f, 'a> {
    let numbers = form.input(0).reshape([-1]).cast(DType::I64);
    let count = if form.input_count() == 2 { form.input(1).sizes(0..1) } else { forms::count_of(form, numbers) };
    forms::tally(form, numbers, count)
}

fn segment_count(facts: &Inference<'_>) -> Result<Dim> {
    if facts.input_count() == 2 { rows_of(facts, 1) } else { Ok(Dim::UNKNOWN) }
}

fn from_lengths<'r, A: Arguments>(ops: &'r Registry, name: &str, doc: &'static str) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc).inputs("lengths").no_gradient()
}

fn from_numbers<'r>(ops: &'r Registry, name: &str, doc: &'static str) -> Declare<'r, ()> {
    ops.declare_as(name, doc)
        .inputs("segment_ids, segments?")
        .no_gradient()
        .example(|example| example.values(&[4], &[0, 0, 2, 3]))
        .example(|example| example.values(&[3], &[1i64, 1, 2]).floats(&[5, 2]))
}

pub(super) fn register(ops: &Registry) {
    let lengths = |example: Example| example.values(&[4], &[1, 3, 0, 2]);

    from_lengths::<()>(ops, "LengthsToSegmentIds", "The number of each item's list.")
        .shape(|(), facts| facts.set(0, DType::I32, [Dim::UNKNOWN]))
        .run(|(), call| {
            Lengths::of(call, 0).and_then(|lengths| output_counts(call, 0, lengths.total(), lengths.owners()))
        })
        .onnx(|(), form| form.set(0, forms::owners(form, form.input(0)).cast(DType::I32)))
        .example(lengths);

    from_lengths::<()>(ops, "LengthsToRanges", "The start and the length of each list.")
        .shape(|(), facts| facts.set(0, DType::I32, [rows_of(facts, 0)?, 2.into()]))
        .run(|(), call| Lengths::of(call, 0).and_then(|lengths| output_ranges(call, lengths.count(), lengths.runs())))
        .onnx(|(), form| form.set(0, ranges_form(form, form.input(0).cast(DType::I64))))
        .example(lengths);

    from_lengths::<LengthsToOffsets>(
        ops,
        "LengthsToOffsets",
        "The start of each list, and perhaps the end of the last.",
    )
    .shape(|op, facts| {
        let count = rows_of(facts, 0)?.map(|count| count.checked_add(op.include_last_offset.into()));
        facts.set(0, DType::I32, [count])
    })
    .run(|op, call| {
        let lengths = Lengths::of(call, 0)?;
        let offsets = [0].into_iter().chain(lengths.runs().map(|run| run.end));
        output_counts(call, 0, lengths.count() + usize::from(op.include_last_offset), offsets)
    })
    .onnx(|op, form| {
        let lengths = form.input(0).cast(DType::I64);
        let offsets = if op.include_last_offset {
            form.integers([0]).combine("Concat", forms::ends(form, lengths)).with("axis", 0)
        } else {
            forms::ends(form, lengths).combine("Sub", lengths)
        };
        form.set(0, offsets.cast(DType::I32))
    })
    .example(lengths)
    .example(move |example| lengths(example).with("include_last_offset", true));

    from_lengths::<LengthsToWeights>(
        ops,
        "LengthsToWeights",
        "For each item, the length of its list to the power `-power`.",
    )
    .shape(|_, facts| facts.set(0, DType::F32, [Dim::UNKNOWN]))
    .run(|op, call| {
        let lengths = Lengths::of(call, 0)?;
        let weights = call.output::<f32>(0, [lengths.total()])?;
        lengths.runs().for_each(|run| weights[run.clone()].fill((run.len() as f32).powf(-op.power)));
        Ok(())
    })
    .onnx(|op, form| {
        let lengths = form.input(0).combine("Gather", forms::owners(form, form.input(0))).cast(DType::F32);
        form.set(0, lengths.combine("Pow", form.constant(Tensor::scalar(-op.power))))
    })
    .example(move |example| lengths(example).with("power", 1.5));

    from_lengths::<()>(ops, "LengthsToShape", "The shape of the matrix that lists of one length make.")
        .shape(|(), facts| facts.set(0, DType::I32, [2usize]))
        .run(|(), call| {
            let lengths = Lengths::of(call, 0)?;
            match lengths.iter().next() {
                Some(first) if lengths.iter().all(|length| length == first) => {
                    output_counts(call, 0, 2, [lengths.count(), first])
                }
                _ => fail!("{:?} must hold one length, at least once", call.name(0)),
            }
        })
        .example(|example| example.values(&[3], &[2, 2, 2]));

    from_lengths::<LengthsSplit>(ops, "LengthsSplit", "Cuts each length into `n_split` parts, the longer ones first.")
        .inputs("lengths, n_split?")
        .shape(|op, facts| {
            let count = rows_of(facts, 0)?.map(|count| count.checked_mul(op.n_split));
            facts.set(0, DType::I32, [if facts.input_count() == 1 { count } else { Dim::UNKNOWN }])
        })
        .run(LengthsSplit::run)
        .example(move |example| lengths(example).with("n_split", 2))
        .example(move |example| lengths(example).values(&[1], &[3]));

    from_numbers(ops, "SegmentIdsToLengths", "The length of each segment, from the sorted numbers of its rows.")
        .shape(|(), facts| facts.set(0, DType::I32, [segment_count(facts)?]))
        .run(|(), call| {
            numbered_runs(call).and_then(|(count, runs)| output_counts(call, 0, count, runs.map(|run| run.len())))
        })
        .onnx(|(), form| form.set(0, numbered_lengths_form(form).cast(DType::I32)));

    from_numbers(
        ops,
        "SegmentIdsToRanges",
        "The start and length of each segment, from the sorted numbers of its rows.",
    )
    .shape(|(), facts| facts.set(0, DType::I32, [segment_count(facts)?, 2.into()]))
    .run(|(), call| numbered_runs(call).and_then(|(count, runs)| output_ranges(call, count, runs)))
    .onnx(|(), form| form.set(0, ranges_form(form, numbered_lengths_form(form))));
}
