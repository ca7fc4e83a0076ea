//! Joining tensors along an axis, and cutting them apart.

use demitasse_runtime::Port::{InGrad, Named, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Grad, Gradient, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents, by_size, copy_strided};
use smallvec::SmallVec;

use crate::array::fill::{listed_dims, sizes};
use crate::array::reshape::{listing, unused_dims};
use crate::support::axes::{Order, rank_for, resolve_axis, signed};
use crate::support::roles::{DeclareRoles, Primitive};

/// The arguments of `Concat`. The axis is `axis`, or else that of the channels in `order`.
#[derive(Arguments)]
pub struct Concat {
    axis: Option<i64>,
    order: Option<Order>,
    /// Whether the axis is a new one, of which each part takes one position.
    #[default(false)]
    pub add_axis: bool,
}

/// The arguments of `Split`.
#[derive(Arguments)]
pub struct Split {
    /// The axis to cut along.
    #[flatten]
    pub along: Concat,
    split: Vec<i64>,
}

impl Concat {
    /// The axis within the whole tensor, which has this rank.
    pub fn axis(&self, rank: usize) -> Result<usize> {
        match (self.axis, self.order) {
            (Some(_), Some(_)) => fail!("axis and order are both given, but only one may be"),
            (Some(axis), None) => resolve_axis(axis, rank),
            (None, Some(Order::Nhwc)) => resolve_axis(3, rank),
            (None, _) => resolve_axis(1, rank),
        }
    }

    /// The axis, unless it is a new one.
    fn existing_axis(&self, rank: usize) -> Option<usize> {
        if self.add_axis { None } else { self.axis(rank).ok() }
    }

    /// The axis, the joined shape, and each part's size along the axis.
    fn join(&self, parts: &[&[Dim]]) -> Result<(usize, Dims, Dims)> {
        let axis = self.axis(parts[0].len() + usize::from(self.add_axis))?;
        let mut whole = Dims::from(parts[0]);
        let mut lengths = Dims::new();
        for (position, part) in parts.iter().enumerate() {
            let merge = |i: usize| if i == axis && !self.add_axis { Some(part[i]) } else { whole[i].unify(part[i]) };
            match (part.len() == whole.len()).then(|| (0..part.len()).map(merge).collect()).flatten() {
                Some(merged) => whole = merged,
                None => fail!(
                    "input {position} has the shape {part:?}, which cannot be joined to {:?} on axis {axis}",
                    parts[0]
                ),
            }
            lengths.push(if self.add_axis { Dim::ONE } else { part[axis] });
        }
        if self.add_axis {
            whole.insert(axis, Dim::ONE);
        }
        whole[axis] = lengths.iter().copied().sum();
        Ok((axis, whole, lengths))
    }
}

impl Split {
    /// The axis, and each part's size along it. `given` is what a second input lists.
    fn cut(&self, whole: &[Dim], given: Option<Dims>, parts: usize) -> Result<(usize, Dims)> {
        let axis = self.along.axis(whole.len())?;
        let lengths = match given {
            Some(given) => given,
            None if self.split.is_empty() => Dims::from_elem(whole[axis].map(|size| Some(size / parts)), parts),
            None => sizes(&self.split)?,
        };
        ensure!(lengths.len() == parts, "there are {parts} outputs, but the {} sizes {lengths:?}", lengths.len());
        let total: Dim = lengths.iter().copied().sum();
        let overflows = total.known().is_none() && lengths.sizes().is_some();
        ensure!(!overflows && total.may_equal(whole[axis]), "axis {axis} of {whole:?} cannot be cut into {lengths:?}");
        ensure!(
            !self.along.add_axis || lengths.iter().all(|size| size.may_equal(1)),
            "with add_axis, {lengths:?} must all be 1"
        );
        Ok((axis, lengths))
    }

    fn part(&self, whole: &[Dim], axis: usize, length: Dim) -> Dims {
        let mut part = Dims::from(whole);
        part[axis] = length;
        if self.along.add_axis {
            part.remove(axis);
        }
        part
    }
}

fn concat(op: &Concat, call: &Call<'_>) -> Result<()> {
    let parts: SmallVec<[_; 8]> = (0..call.input_count()).map(|input| call.dims(input)).collect::<Result<_>>()?;
    let (axis, dims, lengths) = op.join(&parts)?;
    let dtype = call.dtype(0)?;
    if let Some(input) = (1..parts.len()).find(|&input| call.dtype(input).ok() != Some(dtype)) {
        return Err(call.wrong_dtype(input, &[dtype]));
    }
    let whole = call.output_tensor(0, dtype, dims)?;
    let rows = whole.shape()[..axis].iter().product::<usize>().max(1);
    let width = whole.len() / rows;
    let mut start = 0;
    for input in 0..parts.len() {
        let part = call.tensor(input)?;
        let columns = part.len() / rows;
        by_size!(dtype, T => copy_strided::<T>(
            &[rows, columns],
            (part.bits()?, 0, &[columns as isize, 1]),
            (whole.bits_mut()?, start, &[width as isize, 1]),
        ));
        start += columns;
    }
    if let Some(listed) = call.optional_output::<i32>(1, [lengths.len()])? {
        listed.iter_mut().zip(lengths.sizes().unwrap_or_default()).for_each(|(y, &length)| *y = length as i32);
    }
    Ok(())
}

fn split(op: &Split, call: &Call<'_>) -> Result<()> {
    let whole = call.tensor(0)?;
    let given = (call.input_count() == 2).then(|| sizes(&call.integers(1)?)).transpose()?;
    let (axis, lengths) = op.cut(call.dims(0)?, given, call.output_count())?;
    let rows = whole.shape()[..axis].iter().product::<usize>().max(1);
    let width = whole.len() / rows;
    let mut start = 0;
    for (output, length) in lengths.into_iter().enumerate() {
        let part = call.output_tensor(output, whole.dtype(), op.part(call.dims(0)?, axis, length))?;
        let columns = part.len() / rows;
        by_size!(whole.dtype(), T => copy_strided::<T>(
            &[rows, columns],
            (whole.bits()?, start, &[width as isize, 1]),
            (part.bits_mut()?, 0, &[columns as isize, 1]),
        ));
        start += columns;
    }
    Ok(())
}

/// A part that no gradient reaches counts as zeros. Caffe2 leaves it out, which gives a gradient of the wrong shape.
fn split_gradient(gradient: &mut Gradient<'_>) -> Result<()> {
    let mut parts = Vec::new();
    if (0..gradient.output_count()).all(|output| *gradient.output_grad(output) == Grad::None) {
        return Ok(());
    }
    for output in 0..gradient.output_count() {
        if *gradient.output_grad(output) == Grad::None {
            let zeros = format!("{}_zero_grad", gradient.name(Out(output))?);
            gradient.add("ConstantFill", &[Out(output)], &[Named(&zeros)])?;
            parts.push(zeros);
        } else {
            parts.push(gradient.name(OutGrad(output))?);
        }
    }
    let parts = parts.iter().map(|name| Named(name)).collect::<Vec<_>>();
    let unused = unused_dims(gradient)?;
    gradient.add("Concat", &parts, &[InGrad(0), Named(&unused)]).map(drop)
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Concat>("Joins tensors along an axis, and lists their sizes on it.")
        .alias("DepthConcat")
        .inputs("X...")
        .outputs("Y, sizes?")
        .auxiliary_outputs()
        .on_host(&[], &[1])
        .shape(|op, facts| {
            let parts = (0..facts.input_count()).map(|input| facts.dims(input)).collect::<Result<Vec<_>>>()?;
            let (_, dims, lengths) = op.join(&parts)?;
            facts.set(0, facts.dtype(0)?, dims)?;
            facts.set_fact(1, listing(&lengths, DType::I32)?)
        })
        .run(concat)
        .primitive(|op, operands| Some(Primitive::Concat { axis: op.existing_axis(operands.shape(0)?.len())? }))
        .gradient(|gradient| {
            if *gradient.output_grad(0) == Grad::None {
                return Ok(());
            }
            let parts: Vec<_> = (0..gradient.input_count()).map(InGrad).collect();
            gradient.add("Split", &[OutGrad(0), Out(1)], &parts).map(drop)
        })
        .onnx(|op, form| {
            let axis = op.axis(rank_for(&[op.axis.unwrap_or(-1)], form.output_dims(0))?)?;
            let mut parts = form.inputs();
            if op.add_axis {
                for part in &mut parts {
                    *part = part.combine("Unsqueeze", form.integers([axis as i64]));
                }
            }
            let lengths = form.node("Concat", parts.iter().map(|part| part.sizes(axis..axis + 1))).with("axis", 0);
            form.set(1, lengths.cast(DType::I32))?;
            form.set(0, form.node("Concat", parts).with("axis", axis))
        })
        .example(|example| example.floats(&[2, 3, 2]).floats(&[2, 1, 2]).outputs(2))
        .example(|example| example.floats(&[2, 3]).floats(&[2, 3]).with("axis", -1).with("add_axis", 1).outputs(2));

    ops.declare::<Split>("Cuts a tensor along an axis, into equal parts or into those that `split` lists.")
        .alias("DepthSplit")
        .inputs("X, split?")
        .on_host(&[1], &[])
        .outputs("Y...")
        .shape(|op, facts| {
            let given = (facts.input_count() == 2).then(|| listed_dims(facts, 1, sizes)).transpose()?;
            let (axis, lengths) = op.cut(facts.dims(0)?, given, facts.output_count())?;
            let (dtype, whole) = (facts.dtype(0)?, facts.dims(0)?);
            lengths
                .into_iter()
                .enumerate()
                .try_for_each(|(output, length)| facts.set(output, dtype, op.part(whole, axis, length)))
        })
        .run(split)
        .primitive(|op, operands| Some(Primitive::Split { axis: op.along.existing_axis(operands.shape(0)?.len())? }))
        .gradient(split_gradient)
        .onnx(|op, form| {
            let axis = op.along.axis(form.dims(0)?.len())?;
            let lengths = match form.input_count() {
                2 => form.input(1).cast(DType::I64),
                _ if op.split.is_empty() => form.absent(),
                _ => form.integers(op.split.clone()),
            };
            let parts = form.input(0).combine("Split", lengths).with("axis", axis).outputs(form.output_count());
            parts.into_iter().enumerate().try_for_each(|(output, part)| {
                form.set(
                    output,
                    if op.along.add_axis { part.combine("Squeeze", form.integers(signed(&[axis]))) } else { part },
                )
            })
        })
        .example(|example| example.floats(&[2, 5]).with("split", [2, 3]).outputs(2).gradient_from(1))
        .example(|example| example.floats(&[5, 2]).values(&[2], &[4, 1]).with("axis", 0).outputs(2))
        .example(|example| example.floats(&[2, 3]).with("axis", 1).with("add_axis", 1).outputs(3));
}
