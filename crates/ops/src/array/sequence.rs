//! Batches of sequences, either one after another with a list of lengths or side by side with padding.

use std::iter::repeat_n;
use std::ops::Range;

use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, Gradient, Inference, Registry, Result, ensure, fail};
use demitasse_tensor::{Bool, DType, Dim, Number, by_size};

use crate::sparse::Lengths;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, expect_dtype, rows_and_width, rows_of};
use crate::support::picking::{pick_rows, spans, with_front};
use crate::support::rows::accumulate;

fn write_lengths(call: &Call<'_>, output: usize, lengths: impl Iterator<Item = usize> + Clone) -> Result<()> {
    let places = call.optional_output::<i32>(output, [lengths.clone().count()])?.into_iter().flatten();
    places.zip(lengths).for_each(|(place, length)| *place = length as i32);
    Ok(())
}

#[derive(Arguments)]
struct Padding {
    #[default(1)]
    padding_width: i32,
    #[default(-1)]
    end_padding_width: i32,
}

impl Padding {
    /// The number of rows before each sequence, and after it.
    fn widths(&self) -> Result<(usize, usize)> {
        let Ok(start) = usize::try_from(self.padding_width) else { fail!("padding_width is {}", self.padding_width) };
        Ok((start, self.end_padding_width.try_into().unwrap_or(start)))
    }

    fn add(&self, call: &Call<'_>) -> Result<()> {
        let (start, end) = self.widths()?;
        let spans = spans(call, 0, 1)?;
        let (rows, width) = rows_and_width(call, 0)?;
        let padded =
            |span: &Range<usize>| repeat_n(None, start).chain(span.clone().map(Some)).chain(repeat_n(None, end));
        let y = pick_rows(call, (0, 1), (0, &[rows + spans.len() * (start + end)]), spans.iter().flat_map(padded))?;
        let paddings: &[_] = if call.input_count() > 2 { &[(2, start), (3, end)] } else { &[] };
        for &(input, count) in paddings {
            let at_end = input == 3;
            let input = input.min(call.input_count() - 1);
            expect_count(call, input, width)?;
            expect_dtype(call, input, y.dtype())?;
            for (index, span) in spans.iter().enumerate() {
                let first = index * (start + end) + if at_end { span.end + start } else { span.start };
                by_size!(y.dtype(), T => {
                    let places = &mut y.bits_mut::<T>()?[first * width..][..count * width];
                    let padding = call.tensor(input)?.bits::<T>()?;
                    places.chunks_mut(width.max(1)).for_each(|row| row.clone_from_slice(padding));
                });
            }
        }
        write_lengths(call, 1, spans.iter().map(|span| span.len() + start + end))
    }

    /// The rows of each sequence that are not padding.
    fn contents(&self, call: &Call<'_>) -> Result<Vec<Range<usize>>> {
        let (start, end) = self.widths()?;
        let content = |span: Range<usize>| {
            ensure!(
                span.len() >= start + end,
                "a sequence has {} rows, but its padding takes {}",
                span.len(),
                start + end
            );
            Ok(span.start + start..span.end - end)
        };
        spans(call, 0, 1)?.into_iter().map(content).collect()
    }

    fn remove(&self, call: &Call<'_>) -> Result<()> {
        let spans = self.contents(call)?;
        pick_rows(call, (0, 1), (0, &[spans.iter().map(Range::len).sum()]), spans.iter().cloned().flatten().map(Some))?;
        write_lengths(call, 1, spans.iter().map(Range::len))
    }

    fn gather<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let spans = self.contents(call)?;
        let (start, end) = self.widths()?;
        let x = call.input::<T>(0)?;
        let width = rows_and_width(call, 0)?.1;
        for output in 0..call.output_count() {
            let total = call.output::<T>(output, &x.shape[1..])?;
            total.fill(T::default());
            let sides = spans.iter().flat_map(|span| [span.start - start..span.start, span.end..span.end + end]);
            for (_, rows) in sides.enumerate().filter(|(side, _)| side % call.output_count() == output) {
                rows.for_each(|row| accumulate(total, &x[row * width..]));
            }
        }
        Ok(())
    }

    fn infer(&self, facts: &mut Inference<'_>, change: fn(usize, usize) -> Option<usize>) -> Result<()> {
        let (start, end) = self.widths()?;
        let dims = facts.dims(0)?;
        let count = if facts.input_count() > 1 { facts.dims(1)?.first().copied() } else { Some(Dim::ONE) };
        let count = count.unwrap_or(Dim::UNKNOWN);
        let rows = dims.first().copied().unwrap_or(Dim::UNKNOWN);
        facts.set(1, DType::I32, [count])?;
        let rows = rows.map(|rows| change(rows, count.known()?.checked_mul(start + end)?));
        facts.set(0, facts.dtype(0)?, with_front(dims, 1, &[rows])?)
    }
}

/// Adds the operator that undoes this one to the gradient, and those for the padding's own values.
fn padding_gradient(gradient: &mut Gradient<'_>, inverse: &str) -> Result<()> {
    let inputs = &[OutGrad(0), Out(1)][..gradient.input_count().min(2)];
    let paddings: Vec<_> = (2..gradient.input_count()).map(InGrad).collect();
    if !paddings.is_empty() {
        gradient.add("GatherPadding", inputs, &paddings)?;
    }
    gradient.add(inverse, inputs, &[InGrad(0)]).map(drop)
}

#[derive(Arguments)]
struct Packing {
    #[default(-1)]
    max_length: i64,
    #[default(false)]
    pad_minf: bool,
}

/// The positions of a packing operator's inputs, and whether the padded form starts with the steps or with the batch.
#[derive(Clone, Copy)]
struct Arrangement {
    data: usize,
    lengths: usize,
    steps_first: bool,
}

impl Arrangement {
    /// Puts a step and a sequence in the order of the axes, and back.
    fn order<T>(self, step: T, sequence: T) -> [T; 2] {
        if self.steps_first { [step, sequence] } else { [sequence, step] }
    }
}

impl Packing {
    fn limit(&self) -> Option<usize> {
        self.max_length.try_into().ok()
    }

    fn pack(&self, call: &Call<'_>, at: Arrangement) -> Result<()> {
        let spans = spans(call, at.data, at.lengths)?;
        let front = at.order(self.limit().unwrap_or(spans.iter().map(Range::len).max().unwrap_or(0)), spans.len());
        let picks = || {
            let places = (0..front[0]).flat_map(|outer| (0..front[1]).map(move |inner| at.order(outer, inner)));
            places.map(|[step, sequence]| spans[sequence].clone().nth(step))
        };
        let y = pick_rows(call, (at.data, 1), (0, &front), picks())?;
        if self.pad_minf && y.dtype() == DType::F32 {
            let rows = y.as_mut_slice::<f32>()?.chunks_mut(rows_and_width(call, at.data)?.1.max(1));
            rows.zip(picks()).filter(|(_, pick)| pick.is_none()).for_each(|(row, _)| row.fill(f32::NEG_INFINITY));
        }
        let mask = call.optional_output::<Bool>(1, front)?.into_iter().flatten();
        mask.zip(picks()).for_each(|(is_present, pick)| *is_present = pick.is_some().into());
        Ok(())
    }

    fn unpack(&self, call: &Call<'_>, at: Arrangement) -> Result<()> {
        let limit = self.limit().unwrap_or(usize::MAX);
        let lengths: Vec<_> = Lengths::of(call, at.lengths)?.iter().map(|length| length.min(limit)).collect();
        let shape = call.shape(at.data)?;
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let fits = |[steps, batch]: [usize; 2]| steps >= longest && batch == lengths.len();
        ensure!(
            shape.len() >= 2 && fits(at.order(shape[0], shape[1])),
            "{:?} is {}, but {:?} lists {} sequences of up to {longest} steps",
            call.name(at.data),
            call.describe(at.data),
            call.name(at.lengths),
            lengths.len()
        );
        let places = lengths
            .iter()
            .enumerate()
            .flat_map(|(sequence, &length)| (0..length).map(move |step| at.order(step, sequence)));
        let picks = places.map(|[outer, inner]| Some(outer * shape[1] + inner));
        pick_rows(call, (at.data, 2), (0, &[lengths.iter().sum()]), picks).map(drop)
    }
}

fn declare_packing(ops: &Registry, [pack, unpack]: [&'static str; 2], doc: &'static str, at: Arrangement) {
    let declare = |name, doc, inverse: &'static str, data: &'static [usize]| -> Declare<'_, Packing> {
        let inputs = if at.data == 0 { [OutGrad(0), In(1)] } else { [In(0), OutGrad(0)] };
        ops.declare_as(name, doc)
            .inputs(if at.data == 0 { "data, lengths" } else { "lengths, data" })
            .gradient(move |gradient| gradient.add(inverse, &inputs, &[InGrad(at.data)]).map(drop))
            .example(move |e| {
                if at.data == 0 {
                    e.floats(data).values(&[3], &[1, 3, 0])
                } else {
                    e.values(&[3], &[1, 3, 0]).floats(data)
                }
            })
    };
    declare(pack, doc, unpack, &[4, 2]).outputs("padded, is_present?").run(move |op, call| op.pack(call, at)).shape(
        move |op, facts| {
            let count = rows_of(facts, at.lengths)?;
            let front = at.order(op.limit().map_or(Dim::UNKNOWN, Dim::from), count);
            facts.set(1, DType::Bool, front)?;
            facts.set(0, facts.dtype(at.data)?, with_front(facts.dims(at.data)?, 1, &front)?)
        },
    );
    declare(unpack, "Drops the padding, and puts the sequences one after another.", pack, &[3, 3, 2])
        .run(move |op, call| op.unpack(call, at))
        .shape(move |_, facts| {
            facts.set(0, facts.dtype(at.data)?, with_front(facts.dims(at.data)?, 2, &[Dim::UNKNOWN])?)
        });
}

/// Rearranges the steps within each sequence of `[steps, batch, ...]`. `source` gets a step and the sequence's length.
fn move_steps(call: &Call<'_>, source: fn(usize, usize) -> Option<usize>) -> Result<()> {
    let &[steps, batch, ..] = call.shape(0)? else {
        fail!("{:?} is {}, but [steps, batch, ...] is wanted", call.name(0), call.describe(0))
    };
    expect_count(call, 1, batch)?;
    let lengths = Indices::below(call, 1, steps + 1)?;
    let picks = (0..steps * batch).map(|row| Some(source(row / batch, lengths.at(row % batch))? * batch + row % batch));
    pick_rows(call, (0, 2), (0, &[steps, batch]), picks).map(drop)
}

fn pad_empty_samples(call: &Call<'_>) -> Result<()> {
    ensure!(call.input_count() == call.output_count(), "it must have as many outputs as inputs");
    for data in 1..call.input_count() {
        let padded = |span: Range<usize>| span.is_empty().then_some(None).into_iter().chain(span.map(Some));
        let picks: Vec<_> = spans(call, data, 0)?.into_iter().flat_map(padded).collect();
        pick_rows(call, (data, 1), (data, &[picks.len()]), picks.iter().copied())?;
    }
    write_lengths(call, 0, Lengths::of(call, 0)?.iter().map(|length| length.max(1)))
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Padding>("AddPadding", "Puts rows of zeros, or the rows given, before and after each sequence.")
        .inputs("data, lengths?, start_padding?, end_padding?")
        .outputs("padded, lengths?")
        .run(Padding::add)
        .shape(|op, facts| op.infer(facts, usize::checked_add))
        .gradient(|gradient| padding_gradient(gradient, "RemovePadding"))
        .example(|e| e.floats(&[3, 2]).with("end_padding_width", 2))
        .example(|e| e.floats(&[3, 2]).values(&[2], &[2, 1]).floats(&[2]).outputs(2))
        .example(|e| e.floats(&[3, 2]).values(&[2], &[0, 3]).floats(&[2]).floats(&[2]).outputs(2));
    ops.declare_as::<Padding>("RemovePadding", "Drops the first and the last rows of each sequence.")
        .inputs("data, lengths?")
        .outputs("data, lengths?")
        .run(Padding::remove)
        .shape(|op, facts| op.infer(facts, usize::checked_sub))
        .gradient(|gradient| padding_gradient(gradient, "AddPadding"))
        .example(|e| e.floats(&[5, 2]).values(&[2], &[2, 3]).outputs(2));
    ops.declare_as::<Padding>("GatherPadding", "The sum of all rows of padding, or of those at each end.")
        .inputs("data, lengths?")
        .outputs("start_sum, end_sum?")
        .run(|op, call| by_dtype!(call, 0, T => op.gather::<T>(call)))
        .shape(|_, facts| {
            (0..2).try_for_each(|output| facts.set(output, facts.dtype(0)?, with_front(facts.dims(0)?, 1, &[])?))
        });

    declare_packing(
        ops,
        ["PackSegments", "UnpackSegments"],
        "Puts sequences side by side, as `[batch, steps, ...]` with padding. `max_length` fixes the number of steps.",
        Arrangement { data: 1, lengths: 0, steps_first: false },
    );
    declare_packing(
        ops,
        ["PackRNNSequence", "UnpackRNNSequence"],
        "Puts sequences side by side, as `[steps, batch, ...]` with padding.",
        Arrangement { data: 0, lengths: 1, steps_first: true },
    );

    type SourceRow = fn(usize, usize) -> Option<usize>;
    let movers: [(&str, &'static str, SourceRow); 2] = [
        (
            "ReversePackedSegs",
            "Reverses each sequence of `[steps, batch, ...]`, and leaves its padding.",
            |step, length| Some(if step < length { length - 1 - step } else { step }),
        ),
        (
            "VariableLengthSequencePadding",
            "Zeros after the end of each sequence of `[steps, batch, ...]`.",
            |step, length| (step < length).then_some(step),
        ),
    ];
    for (name, doc, source) in movers {
        let declared = ops
            .declare_as::<()>(name, doc)
            .inputs("data, lengths")
            .run(move |(), call| move_steps(call, source))
            .shape_like(&[0])
            .gradient(move |gradient| gradient.add(name, &[OutGrad(0), In(1)], &[InGrad(0)]).map(drop))
            .example(|e| e.floats(&[3, 2, 2]).values(&[2], &[2, 3]));
        if name == "ReversePackedSegs" {
            declared.onnx_stand_in(|dtype, _| (dtype == DType::BF16).then_some(DType::F32)).onnx(|(), form| {
                let lengths = form.input(1).cast(DType::I64).reshape([-1]);
                form.set(0, form.input(0).combine("ReverseSequence", lengths))
            });
        }
    }

    ops.declare_as::<()>("PadEmptySamples", "Gives each empty sequence one row of zeros.")
        .inputs("lengths, data?...")
        .outputs("lengths, data?...")
        .run(|(), call| pad_empty_samples(call))
        .shape(|(), facts| {
            facts.set(0, DType::I32, facts.dims(0)?)?;
            (1..facts.input_count()).try_for_each(|data| {
                facts.set(data, facts.dtype(data)?, with_front(facts.dims(data)?, 1, &[Dim::UNKNOWN])?)
            })
        })
        .example(|e| e.values(&[3], &[1, 0, 2]).floats(&[3, 2]).outputs(2));
}
