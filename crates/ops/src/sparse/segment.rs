//! Reducing groups of rows to one row each.
//!
//! An operator's name says whether `indices` picks the rows first (`Sparse`), how they are grouped, and how a group
//! is reduced. Its inputs are the data, then the weights and the indices if it has them, and then the groups.

use demitasse_kernels::{parallel_chunks_mut, prefetch, vectorized};
use demitasse_runtime::Port::{In, InGrad, Named, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Example, Grad, Gradient, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Extents, Number, f16, filled_vec};

use super::{Lengths, forms};
use crate::optimizer::device::table_rows;
use crate::support::axes::column_shape;
use crate::support::indices::{Indices, PREFETCH_DISTANCE};
use crate::support::inputs::{expect_count, expect_vector, rows_and_width, rows_of};
use crate::support::rows::with_rows;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Grouping {
    /// Runs of consecutive rows, given by their lengths.
    Lengths,
    /// Each row has the number of its group, and the numbers ascend from zero with no gap.
    SortedSegment,
    /// Each row has the number of its group.
    UnsortedSegment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reducer {
    Sum,
    WeightedSum,
    Mean,
}

#[derive(Clone, Copy)]
struct Kind {
    is_sparse: bool,
    grouping: Grouping,
    reducer: Reducer,
}

#[derive(Arguments)]
struct Segments {
    num_segments: Option<i64>,
    #[default(false)]
    grad_on_weights: bool,
}

impl Segments {
    fn count(&self) -> Option<usize> {
        self.num_segments?.try_into().ok()
    }
}

/// The groups of one run, and the factor on each row.
struct Groups<'a> {
    kind: Kind,
    /// Lengths, or else the number of each row's group.
    values: Indices<'a>,
    count: usize,
    rows: usize,
    weights: Option<&'a [f32]>,
    /// The size of each group. It is kept only for a mean over numbered groups.
    sizes: Vec<usize>,
}

impl<'a> Groups<'a> {
    fn new(kind: Kind, call: &Call<'a>, input: usize, weights: usize, count: Option<usize>) -> Result<Self> {
        let name = call.name(input);
        expect_vector(call, input)?;
        let limit = match count {
            Some(count) if kind.grouping != Grouping::Lengths => count,
            _ => i32::MAX as usize,
        };
        let values = Indices::below(call, input, limit)?;
        let (count, rows) = match kind.grouping {
            Grouping::Lengths => (values.len(), values.iter().sum()),
            _ => (count.unwrap_or_else(|| values.iter().max().map_or(0, |last| last + 1)), values.len()),
        };
        if kind.grouping == Grouping::SortedSegment {
            let ascends = |position: usize| match position {
                0 => values.at(0) == 0,
                _ => values.at(position).wrapping_sub(values.at(position - 1)) <= 1,
            };
            ensure!((0..rows).all(ascends), "{name:?} must start at 0 and ascend with no gaps");
        }
        let weights = if kind.is_weighted() {
            Some(expect_count(call, weights, rows).and_then(|()| call.input(weights))?.data)
        } else {
            None
        };
        let mut sizes = Vec::new();
        if kind.reducer == Reducer::Mean && kind.grouping != Grouping::Lengths {
            sizes = filled_vec(count, 0)?;
            values.iter().for_each(|group| sizes[group] += 1);
        }
        Ok(Self { kind, values, count, rows, weights, sizes })
    }

    #[inline(always)]
    fn factor(&self, group: usize, row: usize) -> f32 {
        match (self.weights, self.kind.reducer, self.kind.grouping) {
            (Some(weights), ..) => weights[row],
            (_, Reducer::Mean, Grouping::Lengths) => 1.0 / self.values.at(group) as f32,
            (_, Reducer::Mean, _) => 1.0 / self.sizes[group] as f32,
            _ => 1.0,
        }
    }

    /// The group of each row, from the row `start` on.
    fn of_rows(&self, start: usize) -> impl Iterator<Item = usize> {
        let (mut group, mut end) = (0, 0);
        (start..self.rows).map(move |row| match self.kind.grouping {
            Grouping::Lengths => {
                while end <= row {
                    end += self.values.at(group);
                    group += 1;
                }
                group - 1
            }
            _ => self.values.at(row),
        })
    }
}

/// The rows that are reduced: those of the data, or the ones that indices pick from it.
#[derive(Clone, Copy)]
struct InputRows<'a, T> {
    data: &'a [T],
    width: usize,
    indices: Option<Indices<'a>>,
}

impl<'a, T: Number> InputRows<'a, T> {
    fn new(call: &Call<'a>, data: usize, indices: Option<usize>, groups: &Groups<'_>) -> Result<Self> {
        let (rows, width) = rows_and_width(call, data)?;
        let name = call.name(indices.unwrap_or(data));
        let indices = indices.map(|input| Indices::below(call, input, rows)).transpose()?;
        let count = indices.map_or(rows, Indices::len);
        ensure!(count == groups.rows, "{name:?} gives {count} rows, but the segments cover {}", groups.rows);
        Ok(Self { data: call.input(data)?.data, width, indices })
    }

    #[inline(always)]
    fn row(self, position: usize) -> &'a [T] {
        &self.data[self.indices.map_or(position, |indices| indices.at(position)) * self.width..][..self.width]
    }

    #[inline(always)]
    fn add_row(self, position: usize, factor: f32, totals: &mut [f32]) {
        if self.indices.is_some_and(|indices| position + 2 * PREFETCH_DISTANCE < indices.len()) {
            prefetch(self.row(position + 2 * PREFETCH_DISTANCE));
        }
        totals.iter_mut().zip(self.row(position)).for_each(|(total, value)| *total += factor * value.to_f64() as f32);
    }
}

impl Kind {
    fn is_weighted(self) -> bool {
        self.reducer == Reducer::WeightedSum
    }

    fn indices_input(self) -> Option<usize> {
        self.is_sparse.then_some(1 + usize::from(self.is_weighted()))
    }

    fn groups_input(self) -> usize {
        1 + usize::from(self.is_weighted()) + usize::from(self.is_sparse)
    }

    fn name(self) -> String {
        format!("{}{:?}{:?}", if self.is_sparse { "Sparse" } else { "" }, self.grouping, self.reducer)
    }

    /// The input that follows the others in the gradient operator, and is as long as its result.
    fn gradient_extent(self) -> Option<usize> {
        if self.grouping != Grouping::Lengths {
            return None;
        }
        if self.is_weighted() { self.indices_input() } else { self.indices_input().or(Some(0)) }
    }

    fn gradient_suffix(with_weights: bool) -> &'static str {
        if with_weights { "WithMainInputGradient" } else { "Gradient" }
    }

    fn gradient_name(self, with_weights: bool) -> String {
        let suffix = Self::gradient_suffix(with_weights);
        match self.gradient_extent() {
            Some(_) => self.name().replace("Lengths", "LengthsIndicesInGradient") + suffix,
            None => Self { is_sparse: false, ..self }.name() + suffix,
        }
    }

    fn forward<T: Number>(self, op: &Segments, call: &Call<'_>) -> Result<()> {
        let groups = Groups::new(self, call, self.groups_input(), 1, op.count())?;
        self.reduce(call, &groups, InputRows::<T>::new(call, 0, self.indices_input(), &groups)?)
    }

    fn reduce<T: Number>(self, call: &Call<'_>, groups: &Groups<'_>, source: InputRows<'_, T>) -> Result<()> {
        let output = call.output::<f32>(0, with_rows(call.dims(0)?, groups.count)?)?;
        let width = source.width;
        if self.grouping != Grouping::Lengths {
            output.fill(0.0);
            for (row, group) in groups.of_rows(0).enumerate() {
                source.add_row(row, groups.factor(group, row), &mut output[group * width..][..width]);
            }
            return Ok(());
        }
        // A row that is picked by an index costs a wait for memory, on top of its additions.
        let cost = (1 + groups.rows / groups.count.max(1)) * (width + 32);
        parallel_chunks_mut(output, width, cost, |range, output| {
            vectorized(
                #[inline(always)]
                || {
                    let mut start = groups.values.iter().take(range.start).sum();
                    for (group, totals) in range.zip(output.chunks_exact_mut(width)) {
                        totals.fill(0.0);
                        let end = start + groups.values.at(group);
                        for row in start..end {
                            source.add_row(row, groups.factor(group, row), totals);
                        }
                        start = end;
                    }
                },
            );
        });
        Ok(())
    }

    /// Computes the gradient. The inputs are the weights if there are any, `dY`, the groups, and for the weights'
    /// gradient the data.
    fn backward(self, call: &Call<'_>) -> Result<()> {
        let dy_input = usize::from(self.is_weighted());
        let (count, width) = rows_and_width(call, dy_input)?;
        let dy = call.input::<f32>(dy_input)?.data;
        let groups = Groups::new(self, call, dy_input + 1, 0, Some(count))?;
        ensure!(
            groups.count == count,
            "{:?} has {count} rows, but there are {} segments",
            call.name(dy_input),
            groups.count
        );
        let dx = call.output::<f32>(0, with_rows(call.dims(dy_input)?, groups.rows)?)?;
        parallel_chunks_mut(dx, width, width, |range, dx| {
            vectorized(
                #[inline(always)]
                || {
                    for ((group, row), dx) in groups.of_rows(range.start).zip(range).zip(dx.chunks_exact_mut(width)) {
                        let factor = groups.factor(group, row);
                        dx.iter_mut().zip(&dy[group * width..]).for_each(|(dx, dy)| *dx = factor * dy);
                    }
                },
            );
        });
        if let Some(d_weights) = call.optional_output::<f32>(1, [groups.rows])? {
            by_dtype!(call, 3, [f32, f16], T => {
                let source = InputRows::<T>::new(call, 3, self.is_sparse.then_some(4), &groups)?;
                ensure!(source.width == width, "the rows of {:?} and {:?} differ in size", call.name(3), call.name(1));
                for (row, group) in groups.of_rows(0).enumerate() {
                    let products = source.row(row).iter().zip(&dy[group * width..]);
                    d_weights[row] = products.map(|(value, dy)| value.to_f64() as f32 * dy).sum();
                }
            });
        }
        Ok(())
    }

    fn gradient(self, gradient: &mut Gradient<'_>) -> Result<()> {
        let with_weights = self.is_weighted() && gradient.arguments::<Segments>()?.grad_on_weights;
        ensure!(!with_weights || self.grouping == Grouping::Lengths, "grad_on_weights needs segments given by lengths");
        let indices = self.indices_input().map(In);
        let inputs = [
            self.is_weighted().then_some(In(1)),
            Some(OutGrad(0)),
            Some(In(self.groups_input())),
            with_weights.then_some(In(0)),
            self.gradient_extent().map(In),
        ];
        let values = gradient.name(In(0))? + "_grad_values";
        let outputs = [if self.is_sparse { Named(&values) } else { InGrad(0) }, InGrad(1)];
        let inputs: Vec<_> = inputs.into_iter().flatten().collect();
        gradient.add(&self.gradient_name(with_weights), &inputs, &outputs[..=usize::from(with_weights)])?;
        if let Some(indices) = indices {
            let indices = gradient.name(indices)?;
            gradient.set_input_grad(0, Grad::Sparse { indices, values });
        }
        Ok(())
    }

    fn onnx(self, op: &Segments, form: &Form<'_>) -> Result<()> {
        let mut rows = form.input(0);
        let rank = form.dims(0)?.len();
        if let Some(indices) = self.indices_input() {
            rows = rows.combine("Gather", form.indices(indices, table_rows(form, 0)?));
        }
        rows = rows.cast(DType::F32);
        if self.is_weighted() {
            rows = rows.combine("Mul", form.input(1).reshape(column_shape(rank)));
        }
        let given = form.input(self.groups_input());
        let is_mean = self.reducer == Reducer::Mean;
        if self.grouping == Grouping::Lengths {
            let lengths = form.lengths(self.groups_input(), table_rows(form, self.indices_input().unwrap_or(0))?);
            return form.set(0, forms::reduce_lists(form, (rows, rank), lengths, is_mean));
        }
        let numbers = given.cast(DType::I64);
        let count = op.count().map_or_else(|| forms::count_of(form, numbers), |count| form.integers([count as i64]));
        form.set(0, forms::reduce(form, (rows, rank), (numbers, count), is_mean))
    }

    fn on_device(self, op: &Segments, form: &Form<'_>) -> Result<()> {
        let is_bag = self.is_sparse && self.grouping == Grouping::Lengths && self.reducer == Reducer::Sum;
        if is_bag && form.dims(0)?.len() == 2 && form.dtype(0)? == DType::F32 && form.dims(2)?.volume() != 0 {
            form.set(
                0,
                form.node(
                    "SumBags",
                    [form.input(0), form.indices(1, form.dims(0)?[0]), form.lengths(2, form.dims(1)?.volume())],
                ),
            )
        } else {
            self.onnx(op, form)
        }
    }

    fn backward_on_device(self, form: &Form<'_>) -> Result<()> {
        let dy_input = usize::from(self.is_weighted());
        let mut dy = form.input(dy_input);
        let groups = form.input(dy_input + 1).cast(DType::I64);
        let rank = form.dims(dy_input)?.len();
        let by_lengths = self.grouping == Grouping::Lengths;
        if self.reducer == Reducer::Mean {
            let sizes = if by_lengths { groups } else { forms::tally(form, groups, dy.sizes(0..1)) };
            dy = dy / sizes.cast(DType::F32).reshape(column_shape(rank));
        }
        let rows = if by_lengths {
            form.output_dims(0)?[0]
                .known()
                .into_iter()
                .fold(dy.combine("RepeatRows", groups), |node, rows| node.with("rows", rows))
        } else {
            dy.combine("Gather", groups)
        };
        form.set(0, if self.is_weighted() { rows * form.input(0).reshape(column_shape(rank)) } else { rows })
    }

    fn example(self, mut example: Example) -> Example {
        example = example.floats(&[4, 2]);
        if self.is_weighted() {
            example = example.floats(&[4]);
        }
        if self.is_sparse {
            example = example.values(&[4], &[3i64, 0, 3, 1]);
        }
        match self.grouping {
            Grouping::Lengths => example.values(&[3], &[3, 0, 1]),
            Grouping::SortedSegment => example.values(&[4], &[0, 0, 1, 1]),
            Grouping::UnsortedSegment => example.values(&[4], &[2, 0, 2, 2]),
        }
    }

    fn register(self, ops: &Registry) {
        let doc = match self.reducer {
            Reducer::Sum => "The sum of each segment of the rows, or of the rows that `indices` picks.",
            Reducer::WeightedSum => "The weighted sum of each segment of the rows, or of those that `indices` picks.",
            Reducer::Mean => "The mean of each segment of the rows, or of the rows that `indices` picks.",
        };
        let inputs = match (self.is_weighted(), self.is_sparse) {
            (false, false) => "data, segments",
            (false, true) => "data, indices, segments",
            (true, false) => "data, weights, segments",
            (true, true) => "data, weights, indices, segments",
        };
        let has_weights_gradient = self.is_weighted() && self.grouping == Grouping::Lengths;
        let forward = ops
            .declare_as::<Segments>(self.name(), doc)
            .inputs(inputs)
            .shape(move |op, facts| {
                let count = match (self.grouping, facts.dims(self.groups_input())?) {
                    (Grouping::Lengths, [count]) => *count,
                    _ => op.count().map_or(Dim::UNKNOWN, Dim::from),
                };
                facts.set(0, DType::F32, with_rows(facts.dims(0)?, count)?)
            })
            .flops(move |_, facts| {
                let rows = rows_of(facts, self.indices_input().unwrap_or(0))?;
                Ok(with_rows(facts.dims(0)?, rows)?
                    .volume()
                    .map(|count| count.checked_mul(1 + usize::from(self.is_weighted()))))
            })
            .run(move |op, call| by_dtype!(call, 0, [f32, f16], T => self.forward::<T>(op, call)))
            .gradient(move |gradient| self.gradient(gradient))
            .onnx(move |op, form| self.onnx(op, form))
            .device(move |op, form| self.on_device(op, form))
            .example(move |example| self.example(example));
        self.register_gradient(ops, false);
        if has_weights_gradient {
            forward.example(move |example| self.example(example).with("grad_on_weights", true));
            self.register_gradient(ops, true);
        }
    }

    fn register_gradient(self, ops: &Registry, with_weights: bool) {
        let (inputs, outputs) = match (with_weights, self.is_weighted()) {
            (true, _) => ("weights, dY, segments, data, indices?", "dRows, dWeights"),
            (false, true) => ("weights, dY, segments, indices?", "dRows"),
            (false, false) => ("dY, segments, indices?", "dRows"),
        };
        let backward = ops
            .declare_as::<()>(self.gradient_name(with_weights), "Gives each row its share of its segment's gradient.")
            .inputs(inputs)
            .outputs(outputs)
            .shape(move |(), facts| {
                let dy = usize::from(self.is_weighted());
                let rows = match self.grouping {
                    Grouping::Lengths if self.is_weighted() => facts.dims(0)?.volume(),
                    Grouping::Lengths if facts.input_count() < 3 => Dim::UNKNOWN,
                    _ => rows_of(facts, facts.input_count() - 1)?,
                };
                facts.set(0, DType::F32, with_rows(facts.dims(dy)?, rows)?)?;
                if with_weights { facts.set(1, DType::F32, [facts.dims(0)?.volume()]) } else { Ok(()) }
            })
            .run(move |(), call| self.backward(call));
        let backward =
            if with_weights { backward } else { backward.device(move |(), form| self.backward_on_device(form)) };
        // Older nets name the gradient operator after the forward operator, and give it no last input.
        let example = move |example: Example| {
            let example = if self.is_weighted() { example.floats(&[3]) } else { example };
            let segments: &[i32] = if self.grouping == Grouping::Lengths { &[1, 2] } else { &[0, 1, 1] };
            let example = example.floats(&[2, 2]).values(&[segments.len()], segments);
            if with_weights { example.floats(&[3, 2]) } else { example }
        };
        let backward = backward.alias(self.name() + Self::gradient_suffix(with_weights));
        match (self.gradient_extent(), with_weights) {
            (None, _) => backward.example(example),
            (Some(_), true) => backward.example(move |base| example(base).values(&[3], &[2, 0, 2])),
            (Some(_), false) => backward.example(example).example(move |base| example(base).values(&[3], &[2, 0, 2])),
        };
    }
}

/// Sums each list's rows, each weighted by its position within the list.
fn positional_sum<T: Number>(call: &Call<'_>) -> Result<()> {
    let lengths = Lengths::of(call, 3)?;
    let weights = call.input::<f32>(1)?;
    let longest = lengths.iter().max().unwrap_or(0);
    ensure!(
        longest <= weights.len(),
        "a list has {longest} items, but {:?} has {} weights",
        call.name(1),
        weights.len()
    );
    let kind = Kind { is_sparse: true, grouping: Grouping::Lengths, reducer: Reducer::Sum };
    let groups = Groups::new(kind, call, 3, 1, None)?;
    let source = InputRows::<T>::new(call, 0, Some(2), &groups)?;
    let weights: Vec<_> = lengths.iter().flat_map(|length| &weights[..length]).copied().collect();
    kind.reduce(call, &Groups { weights: Some(&weights), ..groups }, source)
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>(
        "SparseLengthsPositionalWeightedSum",
        "`SparseLengthsSum` with a weight for each position in a list.",
    )
    .inputs("data, weights, indices, lengths")
    .shape(|(), facts| facts.set(0, DType::F32, with_rows(facts.dims(0)?, rows_of(facts, 3)?)?))
    .run(|(), call| by_dtype!(call, 0, [f32, f16], T => positional_sum::<T>(call)))
    .example(|example| example.floats(&[4, 2]).floats(&[3]).values(&[4], &[3i64, 0, 3, 1]).values(&[3], &[3, 0, 1]));

    for grouping in [Grouping::Lengths, Grouping::SortedSegment, Grouping::UnsortedSegment] {
        for reducer in [Reducer::Sum, Reducer::WeightedSum, Reducer::Mean] {
            [false, true].into_iter().for_each(|is_sparse| Kind { is_sparse, grouping, reducer }.register(ops));
        }
    }
}
