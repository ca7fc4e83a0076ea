//! Operators that put a tensor's dimensions in another order.

use demitasse_proto::Argument;
use demitasse_runtime::Port::{InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Shape, Tensor, by_size, contiguous_strides, copy_strided};

use crate::support::axes::{Order, around};
use crate::support::roles::{DeclareRoles, Primitive};

/// The arguments of `Transpose`.
#[derive(Arguments)]
pub struct Transpose {
    axes: Vec<usize>,
}

impl Transpose {
    /// For each axis of the output, the input's axis that it comes from.
    pub fn permutation(&self, rank: usize) -> Result<Shape> {
        if self.axes.is_empty() {
            return Ok((0..rank).rev().collect());
        }
        let is_permutation = self.axes.len() == rank && (0..rank).all(|axis| self.axes.contains(&axis));
        ensure!(is_permutation, "the axes {:?} are not an order of {rank} dimensions", self.axes);
        Ok(self.axes[..].into())
    }
}

/// The arguments of `ChannelShuffle`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct ChannelShuffle {
    #[default(1)]
    pub group: usize,
    #[default(Order::Nchw)]
    pub order: Order,
}

impl ChannelShuffle {
    /// The channels' axis, and the channels as a matrix, which is to be transposed.
    fn matrix(&self, dims: &[Dim], backward: bool) -> Result<(usize, [Dim; 2])> {
        ensure!(dims.len() >= 2, "the shape is {dims:?}, but needs a batch and channels");
        let axis = self.order.channel_axis(dims.len());
        let groups = self.group;
        let divides = groups != 0 && dims[axis].known().is_none_or(|channels| channels % groups == 0);
        ensure!(divides, "{} channels do not make {groups} equal groups", dims[axis]);
        let each = dims[axis].map(|channels| Some(channels / groups));
        Ok((axis, if backward { [each, groups.into()] } else { [groups.into(), each] }))
    }
}

fn permuted(dims: &[Dim], axes: &[usize]) -> Dims {
    axes.iter().map(|&axis| dims[axis]).collect()
}

/// Writes the elements of `input`, seen in `shape`, to `output` with the axes in a new order.
fn permute(input: &Tensor, shape: &[usize], axes: &[usize], output: &mut Tensor) -> Result<()> {
    // Most transpositions keep some leading axes and exchange two runs of the others, which is a batch of matrices.
    let kept = axes.iter().enumerate().take_while(|(position, axis)| position == *axis).count();
    let split = axes.get(kept).copied().unwrap_or(kept);
    if input.dtype() == DType::F32
        && !input.is_empty()
        && axes[kept..].iter().copied().eq((split..axes.len()).chain(kept..split))
    {
        let rows = shape[kept..split].iter().product();
        let columns = shape[split..].iter().product();
        demitasse_kernels::transpose(input.as_slice()?, output.as_mut_slice()?, rows, columns);
        return Ok(());
    }
    if input.dtype() == DType::U8 && axes[kept..].iter().copied().eq((split..axes.len()).chain(kept..split)) {
        let [rows, columns] = [&shape[kept..split], &shape[split..]].map(|sizes| sizes.iter().product());
        demitasse_kernels::int8::transpose(input.as_slice()?, output.as_mut_slice()?, rows, columns);
        return Ok(());
    }
    let strides = contiguous_strides(shape);
    let (shape, strides): (Shape, demitasse_tensor::Strides) =
        axes.iter().map(|&axis| (shape[axis], strides[axis])).unzip();
    by_size!(input.dtype(), T => {
        copy_strided::<T>(&shape, (input.bits()?, 0, &strides), (output.bits_mut()?, 0, &contiguous_strides(&shape)));
    });
    Ok(())
}

fn transpose(call: &Call<'_>, axes: &[usize]) -> Result<()> {
    let input = call.tensor(0)?;
    permute(input, input.shape(), axes, call.output_tensor(0, input.dtype(), permuted(input.shape().dims(), axes))?)
}

fn shuffle(op: &ChannelShuffle, call: &Call<'_>, backward: bool) -> Result<()> {
    let input = call.tensor(0)?;
    let (axis, matrix) = op.matrix(call.dims(0)?, backward)?;
    let (outer, _, inner) = around(input.shape(), axis);
    let [rows, columns] = matrix.map(|size| size.known().unwrap_or(0));
    permute(input, &[outer, rows, columns, inner], &[0, 2, 1, 3], call.output_tensor(0, input.dtype(), input.shape())?)
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<Transpose>("Puts the dimensions in the order `axes`, or reverses them.")
        .shape_from(|op, dims| Ok(permuted(dims, &op.permutation(dims.len())?)))
        .run(|op, call| transpose(call, &op.permutation(call.shape(0)?.len())?))
        .permutes(|op, rank| op.permutation(rank).ok())
        .gradient(|gradient| {
            let axes = gradient.arguments::<Transpose>()?.axes;
            let inverse: Vec<_> =
                (0..axes.len()).filter_map(|axis| axes.iter().position(|&from| from == axis)).collect();
            let backward = gradient.add("Transpose", &[OutGrad(0)], &[InGrad(0)])?;
            backward.arg.extend((!axes.is_empty()).then(|| Argument::new("axes", inverse)));
            Ok(())
        })
        .onnx(|op, form| {
            let rank = if op.axes.is_empty() { form.dims(0)?.len() } else { op.axes.len() };
            form.set(0, form.input(0).transpose(&op.permutation(rank)?))
        })
        .example(|example| example.floats(&[2, 3, 4]))
        .example(|example| example.floats(&[2, 3, 2, 4]).with("axes", [0, 3, 1, 2]));

    for (name, inverse, doc, order) in [
        ("NCHW2NHWC", "NHWC2NCHW", "Moves the channels to the last axis.", Order::Nhwc),
        ("NHWC2NCHW", "NCHW2NHWC", "Moves the channels from the last axis to the second.", Order::Nchw),
    ] {
        let axes = move |dims: &[Dim]| {
            ensure!(dims.len() >= 3, "the shape is {dims:?}, but an image has at least three dimensions");
            Ok(order.permutation(dims.len()))
        };
        ops.declare_as::<()>(name, doc)
            .shape_from(move |_, dims| Ok(permuted(dims, &axes(dims)?)))
            .run(move |_, call| transpose(call, &axes(call.dims(0)?)?))
            .primitive(move |_, _| Some(Primitive::ToOrder(order)))
            .gradient(move |gradient| gradient.add(inverse, &[OutGrad(0)], &[InGrad(0)]).map(drop))
            .onnx(move |_, form| form.set(0, form.input(0).transpose(&axes(form.dims(0)?)?)))
            .example(|example| example.floats(&[2, 3, 2, 4]));
    }

    ops.declare::<ChannelShuffle>("Interleaves the channels of `group` equal groups.")
        .shape_from(|op, dims| op.matrix(dims, false).map(|_| dims.into()))
        .run(|op, call| shuffle(op, call, false))
        .primitive(|op, _| Some(Primitive::ChannelShuffle { groups: op.group, order: op.order }))
        .gradient_operator(&[OutGrad(0)], &[InGrad(0)])
        .onnx(|op, form| {
            let (axis, [_, each]) = op.matrix(form.dims(0)?, false)?;
            let groups = op.group;
            let each = form.size(each)?;
            let sources = (0..groups * each).map(|channel| (channel % groups * each + channel / groups) as i64);
            form.set(0, form.input(0).combine("Gather", form.integers(sources)).with("axis", axis))
        })
        .example(|example| example.floats(&[2, 6, 1, 2]).with("group", 2))
        .example(|example| example.floats(&[1, 2, 2, 6]).with("group", 3).with("order", "NHWC"));

    ops.declare_as::<ChannelShuffle>("ChannelShuffleGradient", "Undoes `ChannelShuffle`.")
        .shape_like(&[0])
        .run(|op, call| shuffle(op, call, true));
}
