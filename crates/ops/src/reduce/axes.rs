//! Reductions over any axes, or over all elements.

use demitasse_kernels::math;
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Number, Shape};

use crate::support::axes::{SCALAR, around, rank_for, resolve_axes, resolve_axis, signed};
use crate::support::broadcast::{Walk, pairwise_sum, sum_to};
use crate::support::imported::declare_onnx;
use crate::support::ordering::{is_new_maximum, is_new_minimum, maximum, minimum};
use crate::support::roles::{DeclareRoles, Primitive};
use crate::support::wide::{extremes, wide_type, widened, write_narrowed};

/// A way to reduce many values to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reducer {
    Sum,
    Mean,
    Prod,
    Max,
    Min,
    L1,
    L2,
}

impl Reducer {
    /// Reduces `x`, of the shape `full`, over the axes where `kept` has a one.
    pub(crate) fn apply<T: Number>(self, x: &[T], full: &[Dim], y: &mut [T], kept: &[Dim]) {
        let zero = T::default();
        let count = T::from_i64((x.len() / y.len().max(1)).max(1) as i64);
        let walk = Walk::new(full, [kept]);
        let (lowest, highest) = limits::<T>(x.is_empty());
        match self {
            Self::Sum | Self::Mean => sum_to(x, full, y, kept),
            Self::Prod => fold(&walk, x, y, T::from_i64(1), T::times),
            Self::Max => fold(&walk, x, y, lowest, maximum),
            Self::Min => fold(&walk, x, y, highest, minimum),
            Self::L1 => fold(&walk, x, y, zero, |total, x| if x < zero { total.minus(x) } else { total.plus(x) }),
            Self::L2 => fold(&walk, x, y, zero, |total, x| total.plus(x.times(x))),
        }
        match self {
            Self::Mean => y.iter_mut().for_each(|y| *y = y.over(count)),
            Self::L2 => y.iter_mut().for_each(|y| *y = T::from_f64(y.to_f64().sqrt())),
            _ => {}
        }
    }

    /// The derivative of the result `y` by one of its `count` values, `x`. Tied extremes each get all of it.
    pub(crate) fn slope(self, x: f64, y: f64, count: usize) -> f64 {
        match self {
            Self::Sum => 1.0,
            Self::Mean => 1.0 / count as f64,
            Self::Prod => unreachable!("no gradient operator is declared for a product"),
            Self::Max | Self::Min => f64::from(x == y),
            Self::L1 => f64::from(x > 0.0) - f64::from(x < 0.0),
            Self::L2 if y == 0.0 => 0.0,
            Self::L2 => x / y,
        }
    }

    /// The reverse of [`Self::apply`]. `x` and `y` may be empty if the reducer is linear.
    pub(crate) fn backward<T: Number>(self, [dy, x, y]: [&[T]; 3], kept: &[Dim], dx: &mut [T], full: &[Dim]) {
        let count = dx.len() / dy.len().max(1);
        let at = |values: &[T], index: usize| values.get(index).map_or(0.0, |value| value.to_f64());
        Walk::new(full, [kept]).runs(0..dx.len(), |run, [within]| {
            for (index, source) in run.zip(within.cycle()) {
                dx[index] = T::from_f64(dy[source].to_f64() * self.slope(at(x, index), at(y, source), count));
            }
        });
    }

    pub(crate) fn onnx<'f, 'a>(self, form: &'f Form<'a>, axes: &[usize], keeps: bool) -> Wire<'f, 'a> {
        match self {
            _ if axes.is_empty() && !matches!(self, Self::L1 | Self::L2) => form.input(0),
            Self::Sum => form.input(0).combine("ReduceSum", form.integers(signed(axes))).with("keepdims", keeps),
            _ if axes.is_empty() => form.input(0).apply("Abs"),
            _ => form.input(0).apply(&format!("Reduce{self:?}")).with("axes", axes).with("keepdims", keeps),
        }
    }
}

/// Sets each of `totals` to `start`, and takes in its values of `x` with `step`.
fn fold<T: Number>(walk: &Walk<1>, x: &[T], totals: &mut [T], start: T, step: impl Fn(T, T) -> T) {
    totals.fill(start);
    walk.runs(0..x.len(), |run, [within]| match &mut totals[within] {
        [total] => *total = x[run].iter().fold(*total, |total, &x| step(total, x)),
        totals => totals.iter_mut().zip(&x[run]).for_each(|(total, &x)| *total = step(*total, x)),
    });
}

/// The starting values of a maximum and of a minimum. Over no elements Caffe2 gives the type's finite limits.
fn limits<T: Number>(finite: bool) -> (T, T) {
    match T::DTYPE {
        DType::F32 if finite => (T::from_f64(f32::MIN.into()), T::from_f64(f32::MAX.into())),
        DType::F64 if finite => (T::from_f64(f64::MIN), T::from_f64(f64::MAX)),
        dtype => extremes(dtype),
    }
}

/// The arguments of `ReduceSum` and its kin.
#[derive(Arguments)]
pub struct Reduce {
    axes: Vec<i64>,
    /// Whether the reduced axes stay, with the size one.
    #[default(true)]
    pub keepdims: bool,
}

impl Reduce {
    /// The reduced axes, in order.
    pub fn axes(&self, rank: usize) -> Result<Shape> {
        if self.axes.is_empty() { Ok((0..rank).collect()) } else { resolve_axes(&self.axes, rank) }
    }
}

/// The shape after a reduction over `axes`.
pub(crate) fn reduced(dims: &[Dim], axes: &[usize], keeps: bool) -> Dims {
    (0..dims.len())
        .filter_map(|axis| if axes.contains(&axis) { keeps.then_some(Dim::ONE) } else { Some(dims[axis]) })
        .collect()
}

pub(crate) fn reduce(call: &Call<'_>, reducer: Reducer, axes: &[usize], keeps: bool) -> Result<()> {
    if reducer == Reducer::Mean && wide_type(call, 0)? == DType::I32 {
        // A mean fits the type even where the sum does not.
        return reduce_as::<i64>(call, reducer, axes, keeps);
    }
    by_wide_type!(call, 0, T => reduce_as::<T>(call, reducer, axes, keeps))
}

fn reduce_as<T: Number>(call: &Call<'_>, reducer: Reducer, axes: &[usize], keeps: bool) -> Result<()> {
    let full = call.dims(0)?;
    let x = widened::<T>(call, 0)?;
    write_narrowed(call, 0, call.dtype(0)?, reduced(full, axes, keeps), |y| {
        reducer.apply::<T>(x.as_slice()?, full, y, &reduced(full, axes, true));
        Ok(())
    })
}

/// The arguments of ONNX's reductions, whose axes are an input.
#[derive(Arguments)]
struct OnnxReduce {
    #[default(true)]
    keepdims: bool,
    #[default(false)]
    noop_with_empty_axes: bool,
}

impl OnnxReduce {
    fn axes(&self, listed: &[i64], rank: usize) -> Result<Shape> {
        if listed.is_empty() && !self.noop_with_empty_axes {
            return Ok((0..rank).collect());
        }
        resolve_axes(listed, rank)
    }

    fn run(&self, call: &Call<'_>, reducer: Reducer) -> Result<()> {
        let axes = self.axes(&call.integers(1)?, call.dims(0)?.len())?;
        if !call.tensor(0)?.is_empty() || matches!(reducer, Reducer::Sum | Reducer::Prod) {
            return reduce(call, reducer, &axes, self.keepdims);
        }
        // ONNX and Caffe2 differ on the extremes and the mean of no elements.
        let dtype = call.dtype(0)?;
        by_wide_type!(call, 0, T => write_narrowed(call, 0, dtype, reduced(call.dims(0)?, &axes, self.keepdims), |y| {
            ensure!(reducer != Reducer::Mean || dtype.is_float() || y.is_empty(), "the mean of no integers is not defined");
            y.fill(match reducer {
                Reducer::Max => extremes::<T>(dtype).0,
                Reducer::Min => extremes::<T>(dtype).1,
                _ => T::from_f64(f64::NAN),
            });
            Ok(())
        }))
    }
}

/// The gradient of a reduction, from the inputs at the positions of `dY`, `X` and `Y`.
fn backward(call: &Call<'_>, reducer: Reducer, axes: &[usize], [dy, x, y]: [usize; 3]) -> Result<()> {
    let full = call.dims(x)?;
    let kept = reduced(call.dims(x)?, axes, true);
    for input in [dy, y] {
        ensure!(
            call.dims(input)?.volume() == kept.volume(),
            "{:?} must have {} elements",
            call.name(input),
            kept.volume()
        );
    }
    by_dtype!(call, dy, T => {
        let inputs = [call.input::<T>(dy)?.data, call.input(x)?.data, call.input(y)?.data];
        reducer.backward(inputs, &kept, call.output(0, full)?, full);
    });
    Ok(())
}

#[derive(Arguments)]
struct Elements {
    #[default(false)]
    average: bool,
}

#[derive(Arguments)]
struct ArgReduce {
    #[default(-1)]
    axis: i64,
    #[default(true)]
    keepdims: bool,
}

/// The operator `ReduceMean`, whose arguments are a [`Reduce`].
#[derive(Arguments)]
pub struct ReduceMean {}

/// The operator `ReduceSum`, whose arguments are a [`Reduce`].
#[derive(Arguments)]
pub struct ReduceSum {}

pub(super) fn register(ops: &Registry) {
    for (reducer, doc) in [
        (Reducer::Sum, "The sum over `axes`, or over all."),
        (Reducer::Mean, "The mean over `axes`, or over all."),
        (Reducer::Max, "The maximum over `axes`, or over all."),
        (Reducer::Min, "The minimum over `axes`, or over all."),
        (Reducer::L1, "The sum of absolute values over `axes`, or over all."),
        (Reducer::L2, "The Euclidean norm over `axes`, or over all."),
    ] {
        ops.declare_as::<Reduce>(format!("Reduce{reducer:?}"), doc)
            .shape_from(|op, dims| Ok(reduced(dims, &op.axes(dims.len())?, op.keepdims)))
            .flops(|_, facts| Ok(facts.dims(0)?.volume()))
            .run(move |op, call| reduce(call, reducer, &op.axes(call.dims(0)?.len())?, op.keepdims))
            .primitive(move |op, operands| match reducer {
                Reducer::Mean => Some(Primitive::Mean { axes: op.axes(operands.shape(0)?.len()).ok()? }),
                _ => None,
            })
            .gradient_operator(&[OutGrad(0), In(0), Out(0)], &[InGrad(0)])
            .onnx(move |op, form| {
                let rank = if op.axes.is_empty() { form.dims(0)?.len() } else { rank_for(&op.axes, form.dims(0))? };
                form.set(0, reducer.onnx(form, &op.axes(rank)?, op.keepdims))
            })
            .example(|example| example.floats(&[2, 3]))
            .example(|example| example.floats(&[2, 3, 2, 2]).with("axes", [-2, 0]).with("keepdims", false));
        ops.declare_as::<Reduce>(format!("Reduce{reducer:?}Gradient"), "The gradient of the reduction of that name.")
            .inputs("dY, X, Y")
            .shape_like(&[1])
            .run(move |op, call| backward(call, reducer, &op.axes(call.dims(1)?.len())?, [0, 1, 2]));
    }

    for (name, doc, axis) in [
        ("RowwiseMax", "The maximum of each row of each matrix.", 2),
        ("ColwiseMax", "The maximum of each column of each matrix.", 1),
    ] {
        let axes = move |dims: &[Dim]| {
            ensure!(dims.len() == 3, "the shape is {dims:?}, but [batch, rows, columns] is wanted");
            Ok([axis])
        };
        ops.declare_as::<()>(name, doc)
            .shape_from(move |_, dims| Ok(reduced(dims, &axes(dims)?, false)))
            .run(move |_, call| reduce(call, Reducer::Max, &axes(call.dims(0)?)?, false))
            .gradient_operator(&[In(0), Out(0), OutGrad(0)], &[InGrad(0)])
            .onnx(move |_, form| form.set(0, Reducer::Max.onnx(form, &[axis], false)))
            .example(|example| example.floats(&[2, 3, 4]));
        ops.declare_as::<()>(format!("{name}Gradient"), "Passes `dY` to each element that equals its maximum.")
            .inputs("X, Y, dY")
            .shape_like(&[0])
            .run(move |_, call| backward(call, Reducer::Max, &axes(call.dims(0)?)?, [2, 0, 1]));
    }

    register_onnx(ops);
    register_totals(ops);
    register_positions(ops);
}

fn register_onnx(ops: &Registry) {
    for reducer in [Reducer::Sum, Reducer::Mean, Reducer::Prod, Reducer::Max, Reducer::Min] {
        declare_onnx::<OnnxReduce>(ops, &format!("Reduce{reducer:?}"), "X, axes")
            .shape(|op, facts| {
                let (dtype, dims) = (facts.dtype(0)?, facts.dims(0)?);
                let dropped = match facts.input(1)?.dims.as_ref().and_then(|axes| axes.volume().known()) {
                    _ if op.keepdims => Some(0),
                    Some(0) if !op.noop_with_empty_axes => Some(dims.len()),
                    count => count,
                };
                if let Some(rank) = dropped.and_then(|count| dims.len().checked_sub(count)) {
                    facts.set(0, dtype, Dims::from_elem(Dim::UNKNOWN, rank))?;
                }
                facts.set(0, dtype, reduced(dims, &op.axes(&facts.integers(1)?, dims.len())?, op.keepdims))
            })
            .run(move |op, call| op.run(call, reducer))
            .onnx(move |op, form| {
                if form.fact(1).value.is_none() {
                    let kind = format!("Reduce{reducer:?}");
                    form.require_opset(if kind == "ReduceSum" { 13 } else { 18 }, "a reduction over computed axes")?;
                    let node = form.node(&kind, form.inputs()).with("keepdims", op.keepdims);
                    return form.set(0, node.with("noop_with_empty_axes", op.noop_with_empty_axes));
                }
                let axes = op.axes(&form.integer_values(1)?, form.dims(0)?.len())?;
                form.set(0, reducer.onnx(form, &axes, op.keepdims))
            })
            .onnx_stand_in(|dtype, _| (dtype == DType::Bool).then_some(DType::U8))
            .example(|example| example.between(&[2, 3, 2], 0.9, 1.1).values(&[2], &[-1i64, 0]).with("keepdims", false));
    }
}

fn register_totals(ops: &Registry) {
    let divisor = |op: &Elements, count: usize| if op.average { count.max(1) } else { 1 };
    let total = |name, doc, onnx: &'static str| {
        ops.declare_as::<Elements>(name, doc)
            .shape(|_, facts| facts.set(0, facts.dtype(0)?, SCALAR))
            .onnx(move |op, form| {
                let sum = form.input(0).apply(onnx).with("keepdims", 0);
                form.set(
                    0,
                    if op.average { sum.combine("Div", form.input(0).apply("Size").cast(form.dtype(0)?)) } else { sum },
                )
            })
            .example(|example| example.floats(&[2, 3]).with("average", true))
    };
    total("SumElements", "The sum of all elements, or their mean.", "ReduceSum")
        .alias("SumElementsInt")
        .example(|example| example.values(&[2, 2], &[3, -8, 1, 40]))
        .run(move |op, call| {
            by_dtype!(call, 0, T => {
                let x = call.input::<T>(0)?;
                call.output_scalar(0, pairwise_sum(&x).over(T::from_i64(divisor(op, x.len()) as i64)))
            })
        })
        .gradient(|gradient| gradient.add("SumElementsGradient", &[In(0), OutGrad(0)], &[InGrad(0)]).map(drop))
        .gradient_ports(|_| Some(GradientPorts::new([In(0), OutGrad(0)], [InGrad(0)])));
    total("SumSqrElements", "The sum of the squares of all elements, or their mean.", "ReduceSumSquare").run(
        move |op, call| {
            if let Ok(x) = call.tensor(0)?.as_slice::<f64>() {
                return call.output_scalar(0, x.iter().map(|x| x * x).sum::<f64>() / divisor(op, x.len()) as f64);
            }
            let x = call.input::<f32>(0)?;
            call.output_scalar(0, math::dot(&x, &x) / divisor(op, x.len()) as f32)
        },
    );
    ops.declare_as::<Elements>("SumElementsGradient", "`dY`, or its share, for each element.")
        .inputs("X, dY")
        .shape_like(&[0])
        .run(move |op, call| {
            let dx = call.output::<f32>(0, call.shape(0)?)?;
            dx.fill(call.scalar::<f32>(1)? / divisor(op, dx.len()) as f32);
            Ok(())
        });
}

fn register_positions(ops: &Registry) {
    for (name, doc, largest) in [
        ("ArgMax", "The first position of the maximum along `axis`.", true),
        ("ArgMin", "The first position of the minimum along `axis`.", false),
    ] {
        let dims = |op: &ArgReduce, dims: &[Dim]| {
            resolve_axis(op.axis, dims.len()).map(|axis| (axis, reduced(dims, &[axis], op.keepdims)))
        };
        ops.declare_as::<ArgReduce>(name, doc)
            .shape(move |op, facts| facts.set(0, DType::I64, dims(op, facts.dims(0)?)?.1))
            .run(move |op, call| {
                let (axis, dims) = dims(op, call.dims(0)?)?;
                let (_, size, inner) = around(call.shape(0)?, axis);
                let positions = call.output::<i64>(0, dims)?;
                ensure!(size > 0 || positions.is_empty(), "axis {axis} is empty");
                by_dtype!(call, 0, T => {
                    let x = call.input::<T>(0)?;
                    for (index, position) in positions.iter_mut().enumerate() {
                        let at = |step: usize| x[(index / inner * size + step) * inner + index % inner];
                        let beats = |step, best| {
                            if largest { is_new_maximum(at(step), at(best)) } else { is_new_minimum(at(step), at(best)) }
                        };
                        *position = (1..size).fold(0, |best, step| if beats(step, best) { step } else { best }) as i64;
                    }
                });
                Ok(())
            })
            .onnx(move |op, form| {
                form.set(0, form.input(0).apply(name).with("axis", op.axis).with("keepdims", op.keepdims))
            })
            .example(|example| example.floats(&[2, 3, 2]).with("axis", 1).with("keepdims", false));
    }
}
