//! Operators that change a tensor's shape, or tell it, and move no element.

use demitasse_runtime::Port::{In, InGrad, Named, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, Fact, Gradient, Registry, Result, ensure, fail};
use demitasse_tensor::{Bool, DType, Dim, Dims, Extents, MAX_RANK, Tensor};

use crate::array::fill::listed_dims;
use crate::support::axes::{SCALAR, distinct_axes, rank_for, resolve_axes, resolve_axis, signed};
use crate::support::imported::declare_onnx;
use crate::support::roles::DeclareRoles;

#[derive(Arguments)]
struct Reshape {
    shape: Option<Vec<i64>>,
}

#[derive(Arguments)]
struct OnnxReshape {
    #[default(false)]
    allowzero: bool,
}

#[derive(Arguments)]
struct Flatten {
    #[default(1)]
    axis: usize,
}

#[derive(Arguments)]
struct Axes {
    dims: Vec<i64>,
}

#[derive(Arguments)]
struct PrependDim {
    dim_size: usize,
}

#[derive(Arguments)]
struct Shape {
    axes: Vec<i64>,
}

/// The shape that `wanted` asks for. In it, -1 is whatever remains, and 0 keeps the old size unless `old` is empty.
fn resolve(old: &[Dim], wanted: &[i64]) -> Result<Dims> {
    resolve_with(old, wanted, old.volume() != 0)
}

/// [`resolve`], where `zero_keeps` says whether 0 keeps the old size or is a size itself.
fn resolve_with(old: &[Dim], wanted: &[i64], zero_keeps: bool) -> Result<Dims> {
    let mut dims = Dims::new();
    let mut remainder = None;
    for (axis, &size) in wanted.iter().enumerate() {
        dims.push(match (size, old.get(axis)) {
            (0, Some(&kept)) if zero_keeps => kept,
            (0.., _) => (size as usize).into(),
            (-1, _) if remainder.replace(axis).is_none() => Dim::ONE,
            _ => fail!("the shape {wanted:?} can have one -1, and no other negative size"),
        });
    }
    let Some(axis) = remainder else {
        ensure!(dims.volume().may_equal(old.volume()), "the shape {old:?} cannot become {wanted:?}");
        return Ok(dims);
    };
    // Symbols that stand on both sides cancel, so that a free batch size stays the same symbol.
    let mut above = Dims::from(old);
    let mut below = dims.clone();
    below.retain(|size| {
        let twin = above.iter().position(|other| other == size && size.is_symbolic());
        twin.map(|position| above.remove(position)).is_none()
    });
    let (numbers, symbols): (Dims, Dims) = above.into_iter().partition(|size| size.known().is_some());
    dims[axis] = match (numbers.volume().known(), below.volume().known()) {
        (Some(0), _) => 0.into(),
        (Some(total), Some(rest)) if rest != 0 && total % rest == 0 => symbols.volume() * (total / rest).into(),
        (Some(_), Some(_)) if symbols.is_empty() => fail!("the shape {old:?} cannot become {wanted:?}"),
        _ => Dim::UNKNOWN,
    };
    Ok(dims)
}

/// The shape without these axes, which must be of size one.
fn squeezed(dims: &[Dim], axes: &[usize]) -> Result<Dims> {
    ensure!(axes.iter().all(|&axis| dims[axis].may_equal(1)), "the axes {axes:?} of {dims:?} must have the size 1");
    Ok((0..dims.len()).filter(|axis| !axes.contains(axis)).map(|axis| dims[axis]).collect())
}

/// The shape with a size of one at each of these axes, which are in order.
fn unsqueezed(dims: &[Dim], axes: &[usize]) -> Dims {
    let mut expanded = Dims::from(dims);
    axes.iter().for_each(|&axis| expanded.insert(axis, Dim::ONE));
    expanded
}

/// Gives the first output the first input's elements in this shape.
fn reshape(call: &Call<'_>, dims: &[Dim]) -> Result<()> {
    let Some(shape) = dims.sizes() else { fail!("the shape {dims:?} is too large") };
    Ok(call.update_tensor(0, 0)?.reshape(shape)?)
}

/// Declares an operator whose new shape follows from the old one.
fn reshaper<'r, A: Arguments>(
    ops: &'r Registry,
    name: &str,
    doc: &'static str,
    rule: fn(&A, &[Dim]) -> Result<Dims>,
) -> Declare<'r, A> {
    ops.declare_as::<A>(name, doc)
        .only_reshapes()
        .shape_from(rule)
        .run(move |op, call| reshape(call, &rule(op, call.dims(0)?)?))
}

fn undone_by(kind: &'static str) -> impl Fn(&mut Gradient<'_>) -> Result<()> {
    move |gradient| gradient.add(kind, &[OutGrad(0)], &[InGrad(0)]).map(drop)
}

fn resize_like(gradient: &mut Gradient<'_>) -> Result<()> {
    gradient.add("ResizeLike", &[OutGrad(0), In(0)], &[InGrad(0)]).map(drop)
}

/// The name of a gradient operator's second output, which nothing reads.
pub(crate) fn unused_dims(gradient: &mut Gradient<'_>) -> Result<String> {
    Ok(format!("_{}_dims", gradient.name(InGrad(0))?))
}

/// The facts of a tensor that lists these sizes.
pub(crate) fn listing(dims: &[Dim], dtype: DType) -> Result<Fact> {
    Ok(match dims.sizes() {
        Some(sizes) => Fact::constant(Tensor::vector(&signed(sizes)).cast(dtype)?),
        None => Fact::new(dtype, [dims.len()]),
    })
}

pub(super) fn register(ops: &Registry) {
    register_reshape(ops);
    register_rules(ops);
    register_onnx(ops);
    register_queries(ops);
}

fn register_reshape(ops: &Registry) {
    ops.declare::<Reshape>("Gives a tensor a new shape, in which -1 is what remains and 0 keeps a size.")
        .inputs("X, shape?")
        .outputs("Y, old_shape?")
        .auxiliary_outputs()
        .only_reshapes()
        .shape(|op, facts| {
            let old = facts.dims(0)?;
            let (dims, dtype) = match facts.input_count() {
                1 => (resolve(old, op.shape.as_deref().unwrap_or_default())?, DType::I64),
                _ => (listed_dims(facts, 1, |wanted| resolve(old, wanted))?, facts.dtype(1)?),
            };
            facts.set(0, facts.dtype(0)?, dims)?;
            facts.set_fact(1, listing(old, dtype)?)
        })
        .run(|op, call| {
            let (dims, dtype) = match (&op.shape, call.input_count()) {
                (Some(wanted), 1) => (resolve(call.dims(0)?, wanted)?, DType::I64),
                (None, 2) => (resolve(call.dims(0)?, &call.integers(1)?)?, call.dtype(1)?),
                _ => fail!("the new shape must be given once, as an argument or as a second input"),
            };
            match (call.output_count(), dtype, call.shape(0)?) {
                (1, ..) => {}
                (_, DType::I32, old) => {
                    call.output(1, [old.len()])?.iter_mut().zip(old).for_each(|(y, &size)| *y = size as i32)
                }
                (_, _, old) => call.output(1, [old.len()])?.iter_mut().zip(old).for_each(|(y, &size)| *y = size as i64),
            }
            reshape(call, &dims)
        })
        .gradient(|gradient| {
            if gradient.output_count() == 1 {
                return resize_like(gradient.omit_arguments());
            }
            let unused = unused_dims(gradient)?;
            gradient.omit_arguments().add("Reshape", &[OutGrad(0), Out(1)], &[InGrad(0), Named(&unused)]).map(drop)
        })
        .onnx(|op, form| {
            let old = form.input(0).apply("Shape");
            form.set(1, if form.input_count() == 2 { old.cast(form.dtype(1)?) } else { old })?;
            form.set(
                0,
                match &op.shape {
                    Some(shape) => form.input(0).reshape(shape.iter().copied()),
                    None => form.input(0).combine("Reshape", form.input(1).cast(DType::I64)),
                },
            )
        })
        .example(|example| example.floats(&[2, 3, 4]).with("shape", [0, -1, 2]).outputs(2))
        .example(|example| example.floats(&[2, 3]).values(&[2], &[3, 2]).outputs(2))
        .example(|example| example.floats(&[1, 1]).with("shape", [0; 0]));

    ops.declare_as::<()>("ResizeLike", "Gives `X` the shape of `like`, which has as many elements.")
        .inputs("X, like")
        .shapes_only(1..2)
        .only_reshapes()
        .shape(|_, facts| {
            let (old, new) = (facts.dims(0)?, facts.dims(1)?);
            ensure!(old.volume().may_equal(new.volume()), "the shape {old:?} cannot become {new:?}");
            facts.set(0, facts.dtype(0)?, new)
        })
        .run(|_, call| reshape(call, call.dims(1)?))
        .gradient(resize_like)
        .onnx(|_, form| form.set(0, form.input(0).reshape_to(form.input(1).apply("Shape"))))
        .example(|example| example.floats(&[2, 3]).floats(&[6]));
}

fn register_rules(ops: &Registry) {
    reshaper(
        ops,
        "Flatten",
        "Makes a matrix whose columns are the dimensions from `axis` on.",
        |op: &Flatten, dims| {
            let Some((rows, columns)) = dims.split_at_checked(op.axis) else {
                fail!("{dims:?} has no axis {}", op.axis)
            };
            Ok([rows.volume(), columns.volume()][..].into())
        },
    )
    .gradient(resize_like)
    .onnx(|op, form| form.set(0, form.input(0).apply("Flatten").with("axis", op.axis)))
    .example(|example| example.floats(&[2, 3, 4]).with("axis", 2));

    reshaper(ops, "FlattenToVec", "Makes a vector.", |_: &(), dims| Ok([dims.volume()][..].into()))
        .gradient(resize_like)
        .onnx(|_, form| form.set(0, form.input(0).reshape([-1])))
        .example(|example| example.floats(&[2, 3]));

    reshaper(ops, "Squeeze", "Removes the dimensions `dims`, each of size one.", |op: &Axes, dims| {
        let axes = resolve_axes(&op.dims, dims.len())?;
        ensure!(!axes.is_empty(), "the argument \"dims\" is missing");
        squeezed(dims, &axes)
    })
    .gradient(undone_by("ExpandDims"))
    .onnx(|op, form| {
        let axes = resolve_axes(&op.dims, rank_for(&op.dims, form.dims(0))?)?;
        form.set(0, form.input(0).combine("Squeeze", form.integers(signed(&axes))))
    })
    .example(|example| example.floats(&[1, 3, 1]).with("dims", [2, 0]));

    reshaper(ops, "ExpandDims", "Inserts dimensions of size one, which become the axes `dims`.", |op: &Axes, dims| {
        Ok(unsqueezed(dims, &op.inserted(dims.len())?))
    })
    .gradient(undone_by("Squeeze"))
    .onnx(|op, form| {
        let axes = op.inserted(rank_for(&op.dims, form.dims(0))?)?;
        form.set(0, form.input(0).combine("Unsqueeze", form.integers(signed(&axes))))
    })
    .example(|example| example.floats(&[3]).with("dims", [2, 0]));

    reshaper(
        ops,
        "PrependDim",
        "Splits the first dimension in two, of which the first is `dim_size`.",
        |op: &PrependDim, dims| {
            let Some((&first, rest)) = dims.split_first() else { fail!("a scalar has no dimension to split") };
            ensure!(op.dim_size > 0, "dim_size is 0, but must be positive");
            let split = resolve(&[first], &[op.dim_size as i64, -1])?;
            Ok(split.iter().chain(rest).copied().collect())
        },
    )
    .gradient(|gradient| undone_by("MergeDim")(gradient.omit_arguments()))
    .onnx(|op, form| {
        let parts = [form.integers([op.dim_size as i64, -1]), form.input(0).sizes(1..form.dims(0)?.len())];
        form.set(0, form.input(0).combine("Reshape", form.node("Concat", parts).with("axis", 0)))
    })
    .example(|example| example.floats(&[6, 2]).with("dim_size", 3));

    reshaper(ops, "MergeDim", "Merges the first two dimensions.", |_: &(), dims| match dims {
        [first, second, rest @ ..] => Ok([*first * *second].iter().chain(rest).copied().collect()),
        _ => fail!("the shape is {dims:?}, but needs at least two dimensions"),
    })
    .onnx(|_, form| {
        let parts = [form.integers([-1]), form.input(0).sizes(2..form.dims(0)?.len())];
        form.set(0, form.input(0).combine("Reshape", form.node("Concat", parts).with("axis", 0)))
    })
    .example(|example| example.floats(&[2, 3, 2]));
}

/// Declares an operator whose second input lists what `rule` makes the new shape from.
///
/// While the list's values are not known, `rank` gives the new rank from the old one, if known, and the list's length.
fn onnx_reshaper<'r, A: Arguments>(
    ops: &'r Registry,
    name: &'static str,
    rank: fn(Option<usize>, usize) -> Option<usize>,
    rule: fn(&A, &[Dim], &[i64]) -> Result<Dims>,
) -> Declare<'r, A> {
    declare_onnx::<A>(ops, name, "X, list")
        .only_reshapes()
        .shape(move |op, facts| {
            let length = facts.dims(1)?.volume().known().filter(|&length| length <= MAX_RANK);
            let old_rank = facts.dims(0).ok().map(<[Dim]>::len);
            if let Some(rank) = length.and_then(|length| rank(old_rank, length)) {
                facts.set(0, facts.dtype(0)?, Dims::from_elem(Dim::UNKNOWN, rank))?;
            }
            facts.set(0, facts.dtype(0)?, rule(op, facts.dims(0)?, &facts.integers(1)?)?)
        })
        .run(move |op, call| reshape(call, &rule(op, call.dims(0)?, &call.integers(1)?)?))
        .onnx_as(name)
}

fn register_onnx(ops: &Registry) {
    let reshaped = |op: &OnnxReshape, dims: &[Dim], wanted: &[i64]| resolve_with(dims, wanted, !op.allowzero);
    onnx_reshaper(ops, "Reshape", |_, length| Some(length), reshaped)
        .onnx(|op, form| form.set(0, form.node("Reshape", form.inputs()).with("allowzero", op.allowzero)))
        .example(|example| example.floats(&[2, 1, 3]).values(&[2], &[0i64, -1]));

    let fewer = |_: &(), dims: &[Dim], axes: &[i64]| squeezed(dims, &distinct_axes(axes, dims.len())?);
    onnx_reshaper(ops, "Squeeze", |old, length| Some(old?.saturating_sub(length)), fewer)
        .example(|example| example.floats(&[2, 1, 3]).values(&[1], &[-2i64]));

    let more =
        |_: &(), dims: &[Dim], axes: &[i64]| Ok(unsqueezed(dims, &distinct_axes(axes, dims.len() + axes.len())?));
    onnx_reshaper(ops, "Unsqueeze", |old, length| Some(old? + length), more)
        .example(|example| example.floats(&[2, 1, 3]).values(&[2], &[-1i64, 0]));
}

impl Axes {
    fn inserted(&self, rank: usize) -> Result<demitasse_tensor::Shape> {
        ensure!(!self.dims.is_empty(), "the argument \"dims\" is missing");
        let distinct = (0..self.dims.len()).filter(|&i| !self.dims[..i].contains(&self.dims[i])).count();
        let axes = resolve_axes(&self.dims, rank + distinct)?;
        ensure!(axes.len() == distinct, "the axes {:?} name one position twice", self.dims);
        Ok(axes)
    }
}

impl Shape {
    fn pick(&self, dims: &[Dim]) -> Result<Dims> {
        if self.axes.is_empty() {
            return Ok(dims.into());
        }
        self.axes.iter().map(|&axis| Ok(dims[resolve_axis(axis, dims.len())?])).collect()
    }
}

fn register_queries(ops: &Registry) {
    ops.declare::<Shape>("The sizes of a tensor's `axes`, or of all, as int64.")
        .shapes_only(0..1)
        .measures()
        .shape(|op, facts| facts.set_fact(0, listing(&op.pick(facts.dims(0)?)?, DType::I64)?))
        .run(|op, call| {
            let dims = op.pick(call.dims(0)?)?;
            let sizes = dims.iter().filter_map(|size| size.known());
            call.output::<i64>(0, [dims.len()])?.iter_mut().zip(sizes).for_each(|(y, size)| *y = size as i64);
            Ok(())
        })
        .onnx(|op, form| {
            let all = form.input(0).apply("Shape");
            form.set(0, if op.axes.is_empty() { all } else { all.combine("Gather", form.integers(op.axes.clone())) })
        })
        .example(|example| example.floats(&[2, 3]))
        .example(|example| example.floats(&[2, 3, 4]).with("axes", [2, 0]));

    ops.declare_as::<()>("Size", "The number of elements, as an int64 scalar.")
        .shapes_only(0..1)
        .measures()
        .shape(|_, facts| match facts.dims(0)?.volume().known() {
            Some(count) => facts.set_fact(0, Fact::constant(Tensor::scalar(count as i64))),
            None => facts.set(0, DType::I64, SCALAR),
        })
        .run(|_, call| call.output_scalar(0, call.tensor(0)?.len() as i64))
        .no_gradient()
        .onnx_same_name()
        .example(|example| example.floats(&[2, 3]));

    for (name, doc, inputs, if_any) in [
        ("IsEmpty", "Whether the tensor has no elements.", "X", false),
        ("HasElements", "Whether any of the tensors has elements.", "X...", true),
    ] {
        ops.declare_as::<()>(name, doc)
            .inputs(inputs)
            .shapes_only(0..usize::MAX)
            .shape(move |_, facts| {
                facts.set(0, DType::Bool, SCALAR)?;
                let total =
                    (0..facts.input_count()).map(|input| Ok(facts.dims(input)?.volume())).sum::<Result<Dim>>()?;
                let answer =
                    total.known().map(|total| Fact::constant(Tensor::scalar(Bool::from((total > 0) == if_any))));
                answer.map_or(Ok(()), |answer| facts.set_fact(0, answer))
            })
            .run(move |_, call| {
                let any =
                    (0..call.input_count()).try_fold(false, |any, i| call.tensor(i).map(|x| any || !x.is_empty()))?;
                call.output_scalar(0, Bool::from(any == if_any))
            })
            .no_gradient()
            .onnx(move |_, form| {
                let any =
                    form.node("Max", form.inputs().into_iter().map(|input| input.apply("Size"))).cast(DType::Bool);
                form.set(0, if if_any { any } else { any.apply("Not") })
            })
            .example(|example| example.floats(&[2, 0]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_free_batch_size_survives_reshaping() {
        let n = Dim::symbol("N");
        let old = [n, 6.into(), 2.into()];
        assert_eq!(resolve(&old, &[0, -1]).unwrap()[..], [n, 12.into()]);
        assert_eq!(resolve(&old, &[-1, 12]).unwrap()[..], [n, 12.into()]);
        assert_eq!(resolve(&old, &[-1, 4]).unwrap()[..], [n * 3.into(), 4.into()]);
    }

    #[test]
    fn zero_is_a_size_only_for_empty_tensors() {
        assert_eq!(resolve([3usize, 0].dims(), &[0, 4]).unwrap().sizes().unwrap(), [0, 4]);
        assert_eq!(resolve([3usize, 4].dims(), &[0, 4]).unwrap().sizes().unwrap(), [3, 4]);
        assert!(resolve([3usize, 4].dims(), &[5, -1]).is_err());
    }
}
