//! Nodes that read an image at computed positions, or write one there.

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, ErrorKind, Result, ensure};
use demitasse_tensor::DType;

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("GridSample", |node| {
        let x = node.input(0)?;
        let floats = if x.dtype().is_float() { x } else { x.cast(DType::F64) };
        let sampling = node.passing("onnx::GridSample", &["mode", "padding_mode", "align_corners"]);
        Ok(node.builder.emit(sampling, &[floats, node.input(1)?]).cast(x.dtype()))
    }),
    ("AffineGrid", affine_grid),
    ("DeformConv", deformable_conv),
    ("Col2Im", fold),
    ("MaxUnpool", unpool),
];

/// The attributes of a sliding window that these nodes share.
struct Window {
    strides: Vec<i64>,
    dilations: Vec<i64>,
    before: Vec<i64>,
    after: Vec<i64>,
}

impl Window {
    fn of(node: &Node<'_>, rank: usize) -> Result<Self> {
        let list = |name: &str, count: usize, least: i64| {
            let values = node.ints(name).unwrap_or(vec![least; count]);
            let fits = values.len() == count && values.iter().all(|value| (least..1 << 30).contains(value));
            ensure!(fits, "the {name} are {values:?}, but {count} values of at least {least} are wanted");
            Ok(values)
        };
        let mut before = list("pads", 2 * rank, 0)?;
        let after = before.split_off(rank);
        Ok(Self { strides: list("strides", rank, 1)?, dilations: list("dilations", rank, 1)?, before, after })
    }

    /// The number of windows along an axis of this size.
    fn count<'b>(&self, axis: usize, size: Val<'b>, kernel: Val<'b>) -> Val<'b> {
        let integer = |value: i64| size.builder.integer(value);
        let reach = (kernel - integer(1)) * integer(self.dilations[axis]) + integer(1);
        let stride = self.strides[axis];
        (size + integer(self.before[axis] + self.after[axis] + stride) - reach) / integer(stride)
    }

    /// The position of each tap of each window along one axis, counted from the start of the padding.
    ///
    /// The result broadcasts to `[kernels..., windows...]`.
    fn positions<'b>(&self, axis: usize, kernel: Val<'b>, count: Val<'b>) -> Val<'b> {
        let rank = self.strides.len();
        let taps = along(kernel.count_up() * kernel.builder.integer(self.dilations[axis]), axis, 2 * rank);
        taps + along(count.count_up() * count.builder.integer(self.strides[axis]), rank + axis, 2 * rank)
    }
}

/// A vector as a tensor of this rank that varies along one axis.
fn along(vector: Val<'_>, axis: usize, rank: usize) -> Val<'_> {
    vector.unsqueeze(&Vec::from_iter((0..rank as i64).filter(|&other| other != axis as i64)))
}

fn element(vector: Val<'_>, index: usize) -> Val<'_> {
    vector.gather(0, vector.builder.integer(index as i64))
}

fn volume<'b>(sizes: &[Val<'b>]) -> Val<'b> {
    sizes[1..].iter().fold(sizes[0], |product, &size| product * size)
}

/// The number of sizes that a vector lists, which decides a rank.
fn listed_rank(sizes: Val<'_>) -> Result<usize> {
    let count = sizes
        .declared_size(0)
        .ok_or_else(|| Error::of_kind(ErrorKind::Undetermined, "the number of its axes is not known"))?;
    ensure!((1..=demitasse_tensor::MAX_RANK).contains(&count), "it lists {count} sizes");
    Ok(count)
}

fn affine_grid<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let theta = node.input(0)?;
    let size = node.input(1)?;
    let aligns_corners = node.flag("align_corners");
    let rank = match theta.declared_size(1) {
        Some(rank) => rank,
        None => listed_rank(size)?.saturating_sub(2),
    };
    ensure!(matches!(rank, 2 | 3), "a transformation of 2 or 3 axes is wanted, not of {rank}");

    // Column 0 of theta belongs to the last axis, and its last column is the translation.
    let column =
        |index: usize| theta.gather(2, node.builder.integer(index as i64)).unsqueeze(&Vec::from_iter(1..=rank as i64));
    let mut grid = column(rank);
    for axis in 0..rank {
        let size = element(size, 2 + axis);
        let pixels = size.count_up().cast(theta.dtype());
        let coordinates = if aligns_corners {
            (pixels + pixels) / (size - size.like(1)).max(size.like(1)).cast(theta.dtype()) - theta.like(1)
        } else {
            (pixels + pixels + theta.like(1)) / size.cast(theta.dtype()) - theta.like(1)
        };
        grid = grid + along(coordinates, 1 + axis, rank + 2) * column(rank - 1 - axis);
    }
    Ok(grid)
}

/// Samples every tap of every window with `GridSample`, and multiplies those columns by the weights.
fn deformable_conv<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let builder = node.builder;
    let x = node.input(0)?;
    let weights = node.input(1)?;
    let rank = (x.rank()? - 2).max(0) as usize;
    ensure!(rank > 0, "an image with at least one spatial axis is wanted");
    // The weights have the kernel's shape.
    node.ignore(&["kernel_shape"]);
    let window = Window::of(node, rank)?;
    let [groups, offset_groups] = ["group", "offset_group"].map(|name| node.int(name).unwrap_or(1));
    ensure!(
        groups > 0 && offset_groups > 0,
        "group is {groups} and offset_group {offset_groups}, but both must be positive"
    );
    let [groups, offset_groups] = [groups, offset_groups].map(|count| builder.integer(count));

    let spatial = |value: Val<'b>| Vec::from_iter((0..rank).map(|axis| value.size(2 + axis as i64)));
    let sizes = spatial(x);
    let kernels = spatial(weights);
    let counts = Vec::from_iter((0..rank).map(|axis| window.count(axis, sizes[axis], kernels[axis])));
    let (taps, windows) = (volume(&kernels), volume(&counts));
    let (batch, channels, outputs) = (x.size(0), x.size(1), weights.size(0));

    // Each group of offsets samples its channels as an image of its own.
    let images = batch * offset_groups;
    let offsets =
        node.input(2)?.reshape_to(&[images, Val::list(&kernels), builder.integer(rank as i64), Val::list(&counts)]);
    let mut coordinates = Vec::new();
    for axis in (0..rank).rev() {
        let unmoved = window.positions(axis, kernels[axis], counts[axis]) - builder.integer(window.before[axis]);
        let pixels = offsets.gather(1 + rank as i64, builder.integer(axis as i64)) + unmoved.cast(x.dtype());
        let shape = [images, builder.integers(&vec![1; rank - 1]), taps * windows, builder.integer(1)];
        coordinates.push(pixels.reshape_to(&shape));
    }
    let image = x.reshape_to(&[images, channels / offset_groups, Val::list(&sizes)]);
    let mut samples =
        builder.emit(op("onnx::GridSample").with("in_pixels", true), &[image, Val::concat(&coordinates, -1)]);
    if let Some(mask) = node.optional(4) {
        samples = samples * mask.reshape_to(&[images, builder.integers(&vec![1; rank]), taps * windows]);
    }

    let depth = channels / groups * taps;
    let columns = samples.reshape_to(&[batch, groups, depth, windows]);
    let products = weights.reshape_to(&[groups, outputs / groups, depth]).matmul(columns);
    let result = products.reshape_to(&[batch, outputs, Val::list(&counts)]);
    Ok(node.optional(3).map_or(result, |bias| result + along(bias, 1, rank + 2)))
}

/// Adds each tap of each window to its pixel of the padded image, and cuts the padding off.
fn fold<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let builder = node.builder;
    let columns = node.input(0)?;
    let (image_shape, block_shape) = (node.input(1)?, node.input(2)?);
    let rank = listed_rank(image_shape).or_else(|_| listed_rank(block_shape))?;
    let window = Window::of(node, rank)?;
    let mut padded_sizes = Vec::new();
    let mut kernels = Vec::new();
    let mut counts = Vec::new();
    let mut pixels = builder.integer(0);
    for axis in 0..rank {
        let size = element(image_shape, axis);
        kernels.push(element(block_shape, axis));
        counts.push(window.count(axis, size, kernels[axis]));
        padded_sizes.push(size + builder.integer(window.before[axis] + window.after[axis]));
        pixels = pixels * padded_sizes[axis] + window.positions(axis, kernels[axis], counts[axis]);
    }

    let planes = Val::list(&[columns.size(0), columns.size(1) / volume(&kernels)]);
    let values = columns.reshape_to(&[planes, volume(&kernels) * volume(&counts)]);
    let zeros = columns.like(0).combine("onnx::Expand", Val::list(&[planes, volume(&padded_sizes)]));
    let indices = pixels.reshape(&[-1]).combine("onnx::Expand", values.shape());
    let sums =
        builder.emit(op("onnx::ScatterElements").with("axis", 2).with("reduction", "add"), &[zeros, indices, values]);

    let starts = builder.integers(&window.before);
    let axes = builder.integers(&Vec::from_iter(2..2 + rank as i64));
    let padded = sums.reshape_to(&[planes, Val::list(&padded_sizes)]);
    Ok(builder.emit(op("onnx::Slice"), &[padded, starts, starts + image_shape, axes, builder.integers(&vec![1; rank])]))
}

/// Writes each value at its index, which counts through the whole of the image that was pooled.
fn unpool<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let builder = node.builder;
    let x = node.input(0)?;
    let kernels = node.ints("kernel_shape").ok_or_else(|| Error::new("it has no kernel_shape"))?;
    let window = Window::of(node, kernels.len())?;
    ensure!(window.dilations.iter().all(|&dilation| dilation == 1), "it cannot be dilated");
    let [strides, kernels, before, after] =
        [&window.strides, &kernels, &window.before, &window.after].map(|values| builder.integers(values));
    let sizes = (x.shape().slice(0, 2, i64::MAX, 1) - builder.integer(1)) * strides + kernels - before - after;
    let shape = node.optional(2).unwrap_or_else(|| Val::list(&[x.shape().slice(0, 0, 2, 1), sizes]));

    let zeros = x.like(0).combine("onnx::Expand", shape).reshape(&[-1]);
    let flat = builder.emit(op("onnx::ScatterElements"), &[zeros, node.input(1)?.reshape(&[-1]), x.reshape(&[-1])]);
    Ok(flat.reshape_to(&[shape]))
}
