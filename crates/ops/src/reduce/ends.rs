//! Reductions over a tensor's first or last dimensions, each of which may stop at a length of its own.

use demitasse_kernels::math::axpy;
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Error, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Number, Shape};

use crate::array::fill::{listed_dims, sizes};
use crate::reduce::axes::{Reducer, reduce, reduced};
use crate::support::axes::signed;
use crate::support::inputs::{expect_count, rows_and_width, rows_of};

#[derive(Arguments)]
struct Ends {
    #[default(1)]
    num_reduce_dim: usize,
}

#[derive(Clone, Copy, Debug)]
enum End {
    Front,
    Back,
}

/// Whether a gradient operator is given the shape of `X` in place of `X`, as in old nets.
fn is_shape(reducer: Reducer, dtype: DType, rank: usize) -> bool {
    reducer != Reducer::Max && (dtype, rank) == (DType::I64, 1)
}

impl End {
    fn axes(self, op: &Ends, rank: usize) -> Result<Shape> {
        let count = op.num_reduce_dim;
        ensure!(count <= rank, "num_reduce_dim is {count}, but there are only {rank} dimensions");
        Ok(match self {
            Self::Front => (0..count).collect(),
            Self::Back => (rank - count..rank).collect(),
        })
    }

    /// For each result, the indices of the values that it takes in. The lengths are the input `lengths`, if any.
    fn members(
        self,
        call: &Call<'_>,
        axes: &[usize],
        shape: &[usize],
        lengths: usize,
    ) -> Result<impl Iterator<Item = impl ExactSizeIterator<Item = usize>>> {
        let size: usize = axes.iter().map(|&axis| shape[axis]).product();
        let results: usize = (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).product();
        let lengths = (lengths < call.input_count()).then(|| call.integers(lengths)).transpose()?;
        if let Some(lengths) = &lengths {
            let fits = lengths.len() == results && lengths.iter().all(|&length| (0..=size as i64).contains(&length));
            ensure!(fits, "there must be {results} lengths, each from 0 to {size}");
        }
        Ok((0..results).map(move |result| {
            (0..lengths.as_ref().map_or(size, |lengths| lengths[result] as usize)).map(move |step| match self {
                Self::Front => step * results + result,
                Self::Back => result * size + step,
            })
        }))
    }

    fn forward<T: Number>(self, call: &Call<'_>, reducer: Reducer, axes: &[usize]) -> Result<()> {
        let x = call.input::<T>(0)?;
        let mut taken = Vec::new();
        let y = call.output::<T>(0, reduced(x.shape.dims(), axes, false))?;
        for (y, members) in y.chunks_mut(1).zip(self.members(call, axes, x.shape, 1)?) {
            taken.clear();
            taken.extend(members.map(|index| x[index]));
            reducer.apply(&taken, &[taken.len().into()], y, &[Dim::ONE]);
        }
        Ok(())
    }

    fn backward<T: Number>(self, op: &Ends, call: &Call<'_>, reducer: Reducer) -> Result<()> {
        let dims: Dims = if is_shape(reducer, call.dtype(1)?, call.shape(1)?.len()) {
            sizes(&call.integers(1)?)?
        } else {
            call.dims(1)?.into()
        };
        let axes = &self.axes(op, dims.len())?;
        let dy = call.input::<T>(0)?;
        let is_max = reducer == Reducer::Max;
        let wanted = reduced(&dims, axes, false).volume();
        let saved = is_max.then(|| Ok::<_, Error>((call.input::<T>(1)?, call.input::<T>(2)?))).transpose()?;
        ensure!(
            wanted == dy.len() && saved.as_ref().is_none_or(|(_, y)| wanted == y.len()),
            "dY and Y must have {wanted} elements"
        );
        let dx = call.output::<T>(0, &dims)?;
        dx.fill(T::default());
        for (result, members) in
            self.members(call, axes, dims.sizes().unwrap_or_default(), 2 + usize::from(is_max))?.enumerate()
        {
            let count = members.len();
            for index in members {
                let (x, y) = saved.as_ref().map_or((0.0, 0.0), |(x, y)| (x[index].to_f64(), y[result].to_f64()));
                dx[index] = T::from_f64(dy[result].to_f64() * reducer.slope(x, y, count));
            }
        }
        Ok(())
    }
}

impl Ends {
    /// The shape that is left of the input `data` after its first dimensions, and the weight of each slice.
    fn weights<'c, 'a>(&self, call: &'c Call<'a>, data: usize, weights: usize) -> Result<(&'c [usize], &'a [f32])> {
        let shape = call.shape(data)?;
        let (front, rest) = shape.split_at(End::Front.axes(self, shape.len())?.len());
        expect_count(call, weights, front.iter().product())?;
        Ok((rest, call.input(weights)?.data))
    }

    fn weighted_sum(&self, call: &Call<'_>) -> Result<()> {
        let (shape, weights) = self.weights(call, 0, 1)?;
        let data = call.input::<f32>(0)?;
        let total = call.output::<f32>(0, shape)?;
        total.fill(0.0);
        data.chunks(total.len().max(1)).zip(weights).for_each(|(slice, &weight)| axpy(weight, slice, total));
        Ok(())
    }

    fn weighted_sum_backward(&self, call: &Call<'_>) -> Result<()> {
        let (shape, weights) = self.weights(call, 2, 0)?;
        let dy = call.input::<f32>(1)?;
        expect_count(call, 1, shape.iter().product())?;
        let products = weights.iter().flat_map(|weight| dy.iter().map(move |dy| weight * dy));
        call.output::<f32>(0, call.shape(2)?)?.iter_mut().zip(products).for_each(|(dx, product)| *dx = product);
        Ok(())
    }
}

fn register_weighted(ops: &Registry) {
    ops.declare_as::<Ends>("ReduceFrontWeightedSum", "The weighted sum over the first `num_reduce_dim` dimensions.")
        .inputs("data, weights")
        .shape_from(|op, dims| Ok(reduced(dims, &End::Front.axes(op, dims.len())?, false)))
        .run(Ends::weighted_sum)
        .gradient_operator(&[In(1), OutGrad(0), In(0)], &[InGrad(0)])
        .onnx(|op, form| {
            let data = form.input(0);
            let rank = form.dims(0)?.len();
            let axes = End::Front.axes(op, rank)?;
            let ones = form.integers((axes.len()..rank).map(|_| 1));
            let weights = form.input(1).reshape_to(data.sizes(0..axes.len()).combine("Concat", ones).with("axis", 0));
            let sum = data.combine("Mul", weights).combine("ReduceSum", form.integers(signed(&axes)));
            form.set(0, sum.with("keepdims", 0).with("noop_with_empty_axes", 1))
        })
        .example(|example| example.floats(&[3, 2]).floats(&[3]))
        .example(|example| example.floats(&[2, 3, 2]).floats(&[2, 3]).with("num_reduce_dim", 2));

    ops.declare_as::<Ends>("ReduceFrontWeightedSumGradient", "The gradient, times each slice's weight.")
        .inputs("weights, dY, data")
        .outputs("dData")
        .shape_like(&[2])
        .run(Ends::weighted_sum_backward);
}

pub(super) fn register(ops: &Registry) {
    register_weighted(ops);
    for (end, doc) in [
        (End::Front, "Reduces the first `num_reduce_dim` dimensions, each result over its own length if given."),
        (End::Back, "Reduces the last `num_reduce_dim` dimensions, each result over its own length if given."),
    ] {
        for reducer in [Reducer::Sum, Reducer::Mean, Reducer::Max] {
            let name = format!("Reduce{end:?}{reducer:?}");
            let backward = format!("{name}Gradient");
            ops.declare_as::<Ends>(&backward, "The gradient of the reduction of that name.")
                .inputs(if reducer == Reducer::Max { "dY, X, Y, lengths?" } else { "dY, X, lengths?" })
                .shape(move |_, facts| {
                    if is_shape(reducer, facts.dtype(1)?, facts.dims(1)?.len()) {
                        facts.set(0, facts.dtype(0)?, listed_dims(facts, 1, sizes)?)
                    } else {
                        facts.set_like(0, 1)
                    }
                })
                .run(move |op, call| by_dtype!(call, 0, T => end.backward::<T>(op, call, reducer)));
            ops.declare_as::<Ends>(name, doc)
                .inputs("X, lengths?")
                .shape_from(move |op, dims| Ok(reduced(dims, &end.axes(op, dims.len())?, false)))
                .run(move |op, call| match (end.axes(op, call.dims(0)?.len())?, call.input_count()) {
                    (axes, 1) => reduce(call, reducer, &axes, false),
                    (axes, _) => by_dtype!(call, 0, T => end.forward::<T>(call, reducer, &axes)),
                })
                .varying_gradient_operator(
                    move |_, count| {
                        let result = (reducer == Reducer::Max).then_some(Out(0));
                        GradientPorts::new(
                            [OutGrad(0), In(0)].into_iter().chain(result).chain((1..count).map(In)),
                            [InGrad(0)],
                        )
                    },
                    move |gradient| gradient.input.len().saturating_sub(if reducer == Reducer::Max { 2 } else { 1 }),
                )
                .onnx(move |op, form| match form.input_count() {
                    1 => form.set(0, reducer.onnx(form, &end.axes(op, form.dims(0)?.len())?, false)),
                    _ => Err(Error::unsupported("it has no ONNX form with lengths")),
                })
                .example(|example| example.floats(&[2, 3, 2]).with("num_reduce_dim", 2))
                .example(|example| example.floats(&[3, 3]).values(&[3], &[1, 3, 2]));
        }
    }

    let tail = |rank: usize| (1..rank).collect::<Vec<_>>();
    ops.declare_as::<()>("ReduceTailSum", "The sum of each row.")
        .run(move |(), call| {
            rows_and_width(call, 0).and_then(|_| reduce(call, Reducer::Sum, &tail(call.shape(0)?.len()), false))
        })
        .shape(|(), facts| facts.set(0, facts.dtype(0)?, [rows_of(facts, 0)?]))
        .onnx(move |(), form| form.set(0, Reducer::Sum.onnx(form, &tail(form.dims(0)?.len()), false)))
        .example(|e| e.floats(&[2, 3, 2]));
}
