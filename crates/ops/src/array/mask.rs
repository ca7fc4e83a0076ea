//! Choosing elements and rows by masks.

use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, FromArgument, Registry, Result, ensure, fail};
use demitasse_tensor::{Bool, DType, Dim, Extents, Number, by_size, f16};

use crate::sparse::Lengths;
use crate::support::axes::{column_shape, resolve_axis};
use crate::support::imported::declare_onnx;
use crate::support::indices::Indices;
use crate::support::inputs::{expect_count, expect_dtype, rows_and_width};
use crate::support::picking::{pick_rows, with_front};
use crate::support::selection::coordinates;

/// Which columns of a row `SequenceMask` replaces.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The columns from the row's length on.
    Sequence,
    /// The columns further than a radius from the row's centre.
    Window,
    /// The columns whose number compares in this way with the row's.
    Triangle(&'static str),
}

impl FromArgument for Mode {
    const KIND: &'static str = "\"sequence\", \"window\", \"upper\", \"lower\", \"upperdiag\" or \"lowerdiag\"";

    fn read(argument: &Argument) -> Option<Self> {
        Some(match argument.s.as_deref()? {
            b"sequence" => Self::Sequence,
            b"window" => Self::Window,
            b"upper" => Self::Triangle("Greater"),
            b"lower" => Self::Triangle("Less"),
            b"upperdiag" => Self::Triangle("GreaterOrEqual"),
            b"lowerdiag" => Self::Triangle("LessOrEqual"),
            _ => return None,
        })
    }
}

#[derive(Arguments)]
struct SequenceMask {
    mode: Mode,
    #[default(1)]
    axis: i64,
    #[default(10)]
    radius: i64,
    batch: Option<i64>,
    repeat_from_axis: Option<i64>,
    #[default(f32::NEG_INFINITY)]
    fill_val: f32,
    /// Whether the data is a gradient, which gets zeros.
    #[default(false)]
    grad: bool,
}

impl SequenceMask {
    fn filling(&self) -> f32 {
        if self.grad { 0.0 } else { self.fill_val }
    }

    /// The first axis of the rows, the first axis of the columns, and the end of the columns' axes.
    fn bounds(&self, rank: usize) -> Result<[usize; 3]> {
        let first = self.batch.map(|batch| resolve_axis(batch, rank)).transpose()?.map_or(0, |batch| batch + 1);
        let end = self.repeat_from_axis.map_or(Ok(rank), |axis| resolve_axis(axis, rank))?;
        let bounds = [first, resolve_axis(self.axis, rank)?, end];
        ensure!(bounds.is_sorted(), "batch, axis and repeat_from_axis must come in this order");
        Ok(bounds)
    }

    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let shape = call.shape(0)?;
        let [first, axis, end] = self.bounds(shape.len())?;
        let [rows, columns, repeats] =
            [first..axis, axis..end, end..shape.len()].map(|axes| shape[axes].iter().product::<usize>());
        let marks = match self.mode {
            Mode::Triangle(_) => (0..rows as i64).collect(),
            _ => expect_count(call, 1, rows).and_then(|()| call.integers(1))?,
        };
        let filling = T::from_f64(self.filling().into());
        let y = call.update::<T>(0, 0)?;
        for (row, &mark) in y.chunks_mut((columns * repeats).max(1)).zip(marks.iter().cycle()) {
            let kept = match self.mode {
                Mode::Sequence | Mode::Triangle("GreaterOrEqual") => [0, mark],
                Mode::Window => [mark.saturating_sub(self.radius), mark.saturating_add(self.radius).saturating_add(1)],
                Mode::Triangle("Greater") => [0, mark + 1],
                Mode::Triangle("Less") => [mark, i64::MAX],
                Mode::Triangle(_) => [mark + 1, i64::MAX],
            };
            let [start, end] = kept.map(|column| column.clamp(0, columns as i64) as usize * repeats);
            row[..start].fill(filling);
            row[end..].fill(filling);
        }
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let x = form.input(0);
        let rank = form.dims(0)?.len();
        let [first, axis, end] = self.bounds(rank)?;
        let integer = |value: i64| form.constant(demitasse_tensor::Tensor::scalar(value));
        // Values along some of the axes, and the numbers of the positions along them.
        let along = |values, axes: std::ops::Range<usize>| {
            let shape =
                x.sizes(axes.clone()).combine("Concat", form.integers((axes.end..rank).map(|_| 1))).with("axis", 0);
            form.node("Reshape", [values, shape]).with("allowzero", 1)
        };
        let numbers = |axes: std::ops::Range<usize>| {
            let count = x.sizes(axes.clone()).apply("ReduceProd").with("keepdims", 0);
            along(form.node("Range", [integer(0), count, integer(1)]), axes)
        };
        let columns = numbers(axis..end);
        let marks = || along(form.input(1).cast(DType::I64), first..axis);
        let is_masked = match self.mode {
            Mode::Sequence => columns.combine("GreaterOrEqual", marks()),
            Mode::Window => columns.combine("Sub", marks()).apply("Abs").combine("Greater", integer(self.radius)),
            Mode::Triangle(comparison) => columns.combine(comparison, numbers(first..axis)),
        };
        form.set(0, form.node("Where", [is_masked, form.scalar(self.filling())?, x]))
    }
}

/// An input with a bool for each of `rows` rows.
fn mask<'a>(call: &Call<'a>, input: usize, rows: usize) -> Result<&'a [Bool]> {
    call.expect_shape(input, [rows])?;
    Ok(call.input(input)?.data)
}

fn boolean_mask(call: &Call<'_>) -> Result<()> {
    let mask = mask(call, 1, rows_and_width(call, 0)?.0)?;
    let kept: Vec<_> = (0..mask.len()).filter(|&row| mask[row].get()).collect();
    pick_rows(call, (0, 1), (0, &[kept.len()]), kept.iter().copied().map(Some))?;
    let indices = call.optional_output::<i64>(1, [kept.len()])?.into_iter().flatten();
    indices.zip(kept).for_each(|(index, row)| *index = row as i64);
    Ok(())
}

/// For each position of a mask, the index of the value that belongs there.
fn positions(call: &Call<'_>, input: usize, rows: usize) -> Result<Vec<Option<usize>>> {
    let mut next = 0..;
    let picks = mask(call, input, rows)?.iter().map(|is_set| is_set.get().then(|| next.next()).flatten()).collect();
    let found = rows_and_width(call, input + 1)?.0;
    let wanted = next.start;
    ensure!(
        found == wanted,
        "{:?} has {found} rows, but {:?} is true {wanted} times",
        call.name(input + 1),
        call.name(input)
    );
    Ok(picks)
}

fn boolean_unmask(call: &Call<'_>) -> Result<()> {
    ensure!(call.input_count().is_multiple_of(2), "it has {} inputs, but takes pairs", call.input_count());
    let rows = rows_and_width(call, 0)?.0;
    let dtype = call.dtype(1)?;
    let y = call.output_tensor(0, dtype, [rows])?;
    let mut is_covered = vec![false; rows];
    // Where masks overlap, the first one counts.
    for input in (0..call.input_count()).step_by(2).rev() {
        let picks = positions(call, input, rows)?;
        let values = call.tensor(input + 1)?;
        ensure!(
            values.dtype() == dtype && values.rank() == 1,
            "{:?} is {values}, but a vector of {dtype} is wanted",
            call.name(input + 1)
        );
        by_size!(dtype, T => {
            let (y, values) = (y.bits_mut::<T>()?, values.bits::<T>()?);
            for (row, pick) in picks.into_iter().enumerate().filter_map(|(row, pick)| Some((row, pick?))) {
                y[row].clone_from(&values[pick]);
                is_covered[row] = true;
            }
        });
    }
    match is_covered.iter().position(|is_covered| !is_covered) {
        Some(row) => fail!("no mask is true at position {row}"),
        None => Ok(()),
    }
}

fn conditional(call: &Call<'_>) -> Result<()> {
    let (rows, width) = rows_and_width(call, 1)?;
    let chosen = call.tensor(1)?;
    call.expect_shape(2, chosen.shape())?;
    expect_dtype(call, 2, chosen.dtype())?;
    let mask = mask(call, 0, rows)?;
    let y = call.update_tensor(2, 0)?;
    by_size!(chosen.dtype(), T => {
        let pairs = y.bits_mut::<T>()?.chunks_mut(width.max(1)).zip(chosen.bits::<T>()?.chunks(width.max(1)));
        pairs.zip(mask).filter(|(_, is_set)| is_set.get()).for_each(|((y, row), _)| y.clone_from_slice(row));
    });
    Ok(())
}

fn remove_rows(call: &Call<'_>) -> Result<()> {
    let mut is_kept = vec![true; rows_and_width(call, 0)?.0];
    // An empty list may have any type.
    if !call.tensor(1)?.is_empty() {
        Indices::below(call, 1, is_kept.len())?.iter().for_each(|row| is_kept[row] = false);
    }
    let kept = || (0..is_kept.len()).filter(|&row| is_kept[row]);
    pick_rows(call, (0, 1), (0, &[kept().count()]), kept().map(Some)).map(drop)
}

/// Writes the coordinates of the elements that are not zero, with a row for each axis.
fn nonzero(call: &Call<'_>) -> Result<()> {
    let mask = call.tensor(0)?.cast(DType::Bool)?;
    let is_set = mask.as_slice::<Bool>()?;
    let found: Vec<_> = (0..is_set.len()).filter(|&position| is_set[position].get()).collect();
    let output = call.output::<i64>(0, [mask.rank(), found.len()])?;
    for (column, &position) in found.iter().enumerate() {
        for (axis, coordinate) in coordinates(mask.shape(), position) {
            output[axis * found.len() + column] = coordinate as i64;
        }
    }
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<SequenceMask>(
        "Sees the data as rows that start at `axis`, and puts `fill_val` beyond each row's length, outside a window \
         around its centre, or in a triangle.",
    )
    .inputs("X, lengths_or_centres?")
    .updates(&[(0, 0)])
    .run(|op, call| by_dtype!(call, 0, [f32, f16], T => op.run::<T>(call)))
    .shape_like(&[0])
    .gradient(|gradient| {
        let inputs = &[OutGrad(0), In(1)][..gradient.input_count()];
        gradient.add("SequenceMask", inputs, &[InGrad(0)])?.arg.push(Argument::new("grad", true));
        Ok(())
    })
    .onnx(SequenceMask::onnx)
    .example(|e| e.floats(&[2, 4, 1]).values(&[2], &[3, 1]).with("mode", "sequence").with("fill_val", 0.5))
    .example(|e| {
        e.floats(&[2, 4, 2])
            .values(&[2], &[0, 2])
            .with("mode", "window")
            .with("radius", 1)
            .with("repeat_from_axis", 2)
            .with("fill_val", 1.0)
    })
    .example(|e| e.floats(&[2, 3, 3]).with("mode", "upper").with("batch", 0).with("axis", 2).with("fill_val", 1.0))
    .example(|e| e.floats(&[3, 4]).with("mode", "lowerdiag").with("fill_val", 1.0));

    let bools = |values: &[bool]| {
        demitasse_tensor::Tensor::vector(&values.iter().map(|&value| value.into()).collect::<Vec<Bool>>())
    };
    ops.declare_as::<()>("BooleanMask", "The rows where the mask is true, and their positions.")
        .inputs("data, mask")
        .outputs("rows, positions?")
        .run(|(), call| boolean_mask(call))
        .shape(|(), facts| {
            facts.set(1, DType::I64, [Dim::UNKNOWN])?;
            facts.set(0, facts.dtype(0)?, with_front(facts.dims(0)?, 1, &[Dim::UNKNOWN])?)
        })
        .gradient_operator(&[In(1), OutGrad(0)], &[InGrad(0)])
        .onnx(|(), form| {
            let positions = form.input(1).apply("NonZero").reshape([-1]);
            form.set(1, positions)?;
            form.set(0, form.input(0).combine("Gather", positions))
        })
        .example(move |e| e.floats(&[3, 2]).tensor(bools(&[true, false, true])).outputs(2));
    ops.declare_as::<()>("BooleanMaskGradient", "Puts rows where the mask is true, and zeros elsewhere.")
        .inputs("mask, dY")
        .run(|(), call| {
            let rows = rows_and_width(call, 0)?.0;
            pick_rows(call, (1, 1), (0, &[rows]), positions(call, 0, rows)?).map(drop)
        })
        .shape(|(), facts| facts.set(0, facts.dtype(1)?, with_front(facts.dims(1)?, 1, &[facts.dims(0)?.volume()])?));

    ops.declare_as::<()>("BooleanMaskLengths", "The length of each list after `BooleanMask`.")
        .inputs("lengths, mask")
        .run(|(), call| {
            let lengths = Lengths::covering(call, 0, 1)?;
            let mask = mask(call, 1, rows_and_width(call, 1)?.0)?;
            let counts = lengths.runs().map(|run| mask[run].iter().filter(|is_set| is_set.get()).count() as i64);
            by_dtype!(call, 0, [i32, i64], T => {
                call.output::<T>(0, [lengths.count()])?.iter_mut().zip(counts).for_each(|(y, count)| *y = T::from_i64(count));
            });
            Ok(())
        })
        .shape_like(&[0])
        .no_gradient()
        .example(move |e| e.values(&[2], &[1, 2]).tensor(bools(&[true, false, true])));

    ops.declare_as::<()>("BooleanUnmask", "Joins vectors, each of which goes where its mask is true.")
        .inputs("mask, values, more_masks_and_values?...")
        .run(|(), call| boolean_unmask(call))
        .shape(|(), facts| facts.set(0, facts.dtype(1)?, facts.dims(0)?))
        .example(move |e| {
            e.tensor(bools(&[true, false, true])).floats(&[2]).tensor(bools(&[false, true, false])).floats(&[1])
        });

    ops.declare_as::<()>("Conditional", "Each row from one of two tensors, as its condition says.")
        .inputs("condition, if_true, if_false")
        .updates(&[(2, 0)])
        .run(|(), call| conditional(call))
        .shape_like(&[1])
        .no_gradient()
        .onnx(|(), form| {
            let condition = form.input(0).reshape(column_shape(form.dims(1)?.len()));
            form.set(0, form.node("Where", [condition, form.input(1), form.input(2)]))
        })
        .example(move |e| e.tensor(bools(&[true, false])).floats(&[2, 3]).floats(&[2, 3]));

    ops.declare_as::<()>("RemoveDataBlocks", "All rows but those that are listed.")
        .inputs("data, indices")
        .run(|(), call| remove_rows(call))
        .shape(|(), facts| facts.set(0, facts.dtype(0)?, with_front(facts.dims(0)?, 1, &[Dim::UNKNOWN])?))
        .no_gradient()
        .example(|e| e.floats(&[3, 2]).values(&[2], &[1, 1]));

    declare_onnx::<()>(ops, "NonZero", "X")
        .shape(|_, facts| facts.set(0, DType::I64, [facts.dims(0)?.len().into(), Dim::UNKNOWN]))
        .run(|_, call| nonzero(call))
        .onnx_as("NonZero")
        .example(|example| example.values(&[2, 2], &[0f32, 2.0, 3.0, 0.0]));
}
