//! Nodes that make, move or pick elements of any type.

use demitasse_ops::compose::{Val, op, resolve};
use demitasse_runtime::{Error, Result, ensure, fail};
use demitasse_tensor::{DType, Tensor};

use super::{Node, Rules};

/// ONNX's own operator, with the node's inputs and these of its attributes.
fn same<'b>(node: &Node<'b>, attributes: &[&str]) -> Result<Val<'b>> {
    Ok(node.builder.emit(node.passing(&format!("onnx::{}", node.kind), attributes), &node.inputs()?))
}

pub(super) const RULES: Rules = &[
    ("Identity", |node| node.input(0)),
    ("Constant", |node| {
        let single =
            || node.float("value_float").map(Tensor::scalar).or_else(|| node.int("value_int").map(Tensor::scalar));
        let floats = || node.floats("value_floats").map(|values| Tensor::vector(&values));
        let value = node
            .tensor("value")?
            .or(node.sparse_tensor("sparse_value")?)
            .or_else(single)
            .or_else(floats)
            .or_else(|| Some(Tensor::vector(&node.ints("value_ints")?)));
        Ok(node
            .builder
            .constant(value.ok_or_else(|| Error::unsupported("it holds strings or nothing, but numbers are wanted"))?))
    }),
    ("ConstantOfShape", |node| {
        let value = node.tensor("value")?.unwrap_or(Tensor::scalar(0f32)).reshaped(&[])?;
        Ok(node.builder.constant(value).combine("onnx::Expand", node.input(0)?))
    }),
    ("Range", |node| {
        node.ignore(&["stash_type"]);
        same(node, &[])
    }),
    ("EyeLike", |node| {
        let x = node.input(0)?;
        Ok(diagonals(x)
            .equals(node.builder.integer(node.int("k").unwrap_or(0)))
            .cast(node.dtype("dtype")?.unwrap_or(x.dtype())))
    }),
    ("Trilu", |node| {
        let x = node.input(0)?;
        let offset = node.optional(1).unwrap_or_else(|| node.builder.integer(0));
        Ok(diagonals(x).combine(if node.int("upper") == Some(0) { "LE" } else { "GE" }, offset).select(x, x.like(0)))
    }),
    ("OneHot", |node| {
        let indices = node.input(0)?.cast(DType::I64);
        let depth = node.input(1)?.cast(DType::I64).reshape(&[]);
        let axis = node.int("axis").unwrap_or(-1);
        let rank = indices.rank()? + 1;
        let indices = indices.less(depth.like(0)).select(indices + depth, indices).unsqueeze(&[resolve(axis, rank)?]);
        let [off, on] = [0, 1].map(|index| node.input(2).map(|values| values.gather(0, node.builder.integer(index))));
        Ok(indices
            .equals(depth.count_up().unsqueeze(&Vec::from_iter(1..rank - resolve(axis, rank)?)))
            .select(on?, off?))
    }),
    ("Shape", |node| match (node.input(0)?.shape(), node.int("start").unwrap_or(0), node.int("end")) {
        (shape, 0, None) => Ok(shape),
        (shape, start, end) => Ok(shape.slice(0, start, end.unwrap_or(i64::MAX), 1)),
    }),
    ("Size", |node| Ok(node.input(0)?.apply("Size"))),
    ("Reshape", |node| match node.input(1)?.integers().filter(|shape| !shape.contains(&0)) {
        Some(shape) => {
            node.ignore(&["allowzero"]);
            Ok(node.input(0)?.reshape(&shape))
        }
        None => same(node, &["allowzero"]),
    }),
    ("Flatten", |node| {
        let x = node.input(0)?;
        let axis = node.int("axis").unwrap_or(1);
        Ok(x.through(op("Flatten").with("axis", if axis < 0 { x.axis(axis)? } else { axis })))
    }),
    ("Squeeze", squeeze),
    ("Unsqueeze", |node| {
        let x = node.input(0)?;
        let axes = node.list(1, "axes").map_or_else(|| node.input(1), Ok)?;
        Ok(axes.integers().map_or_else(|| x.combine("onnx::Unsqueeze", axes), |axes| x.unsqueeze(&axes)))
    }),
    ("Transpose", |node| {
        node.input(0).map(|x| node.ints("perm").map_or_else(|| x.apply("Transpose"), |axes| x.transpose(&axes)))
    }),
    ("Expand", |node| Ok(node.input(0)?.combine("onnx::Expand", node.input(1)?))),
    ("Tile", |node| Ok(node.input(0)?.combine("NumpyTile", node.input(1)?))),
    ("Concat", |node| Ok(Val::concat(&node.inputs()?, node.int("axis").unwrap_or(1)))),
    ("Split", split),
    ("Slice", slice),
    ("Pad", pad),
    ("CenterCropPad", center_crop_pad),
    ("DepthToSpace SpaceToDepth", blocks),
    ("Gather", |node| Ok(node.input(0)?.gather(node.int("axis").unwrap_or(0), node.input(1)?))),
    ("Compress", |node| {
        let x = node.input(0)?;
        let chosen = node.input(1)?.apply("onnx::NonZero").gather(0, node.builder.integer(0));
        Ok(node.int("axis").map_or_else(|| x.reshape(&[-1]).gather(0, chosen), |axis| x.gather(axis, chosen)))
    }),
    ("Unique", |node| {
        Ok(node.set_all(&node.builder.emit_all(node.passing("onnx::Unique", &["axis", "sorted"]), &node.inputs()?, 4)))
    }),
    ("Where NonZero", |node| same(node, &[])),
    ("GatherElements GatherND ScatterElements ScatterND", |node| same(node, &["axis", "batch_dims", "reduction"])),
    ("Scatter", |node| Ok(node.builder.emit(node.passing("onnx::ScatterElements", &["axis"]), &node.inputs()?))),
];

/// For each position on the last two axes, its column less its row.
fn diagonals(x: Val<'_>) -> Val<'_> {
    x.size(-1).count_up() - x.size(-2).count_up().unsqueeze(&[1])
}

fn squeeze<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let ones = || {
        let sizes = (0..x.rank().ok()?).map(|axis| x.declared_size(axis)).collect::<Option<Vec<_>>>()?;
        Some(
            node.builder
                .integers(&(0..).zip(sizes).filter(|&(_, size)| size == 1).map(|(axis, _)| axis).collect::<Vec<_>>()),
        )
    };
    let axes = node.list(1, "axes").or_else(ones);
    let axes = axes.unwrap_or_else(|| x.shape().equals(node.builder.integer(1)).apply("onnx::NonZero").reshape(&[-1]));
    Ok(match axes.integers() {
        Some(axes) if !axes.is_empty() && axes.iter().all(|&axis| axis >= 0) => {
            x.through(op("Squeeze").with("dims", axes))
        }
        _ => x.combine("onnx::Squeeze", axes),
    })
}

fn split<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let builder = node.builder;
    let axis = node.int("axis").unwrap_or(0);
    let count = node.int("num_outputs").map_or(node.output_count, |count| count as usize);
    ensure!(
        (node.output_count..1 << 20).contains(&count),
        "it has {} outputs, but makes {count} parts",
        node.output_count
    );
    let sizes = node.list(1, "split").unwrap_or_else(|| {
        let parts = builder.integer(count as i64);
        let total = x.size(axis);
        let zero = builder.integer(0);
        let most = (total + parts - builder.integer(1)) / parts;
        (total - parts.count_up() * most).min(most).max(zero)
    });
    let splitting = op("Split").with("axis", axis);
    Ok(node.set_all(&match sizes.integers() {
        Some(sizes) => builder.emit_all(splitting.with("split", sizes), &[x], count),
        None => builder.emit_all(splitting, &[x, sizes.cast(DType::I32)], count),
    }))
}

fn slice<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let [starts, ends] =
        [(1, "starts"), (2, "ends")].map(|(input, name)| node.list(input, name).map_or_else(|| node.input(input), Ok));
    let starts = starts?;
    let axes = node.list(3, "axes").unwrap_or_else(|| starts.size(0).count_up());
    let steps = node.optional(4).unwrap_or_else(|| match starts.declared_size(0) {
        Some(count @ ..=demitasse_tensor::MAX_RANK) => node.builder.integers(&vec![1; count]),
        _ => node.builder.integer(1).combine("onnx::Expand", starts.shape()),
    });
    Ok(node.builder.emit(op("onnx::Slice"), &[node.input(0)?, starts, ends?, axes, steps]))
}

/// The pads for every axis of `x`, given those before and then after some axes.
fn pads_of_all_axes<'b>(x: Val<'b>, axes: Val<'b>, pads: Val<'b>) -> Result<Val<'b>> {
    let builder = x.builder;
    let rank = builder.integer(x.rank()?);
    let axes = axes.cast(DType::I64).combine("onnx::Mod", rank);
    let inputs = [builder.integers(&vec![0; 2 * x.rank()? as usize]), Val::list(&[axes, axes + rank]), pads];
    Ok(builder.emit(op("onnx::ScatterElements"), &inputs))
}

fn center_crop_pad<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let listed = node.ints("axes").unwrap_or((0..x.rank()?).collect());
    let axes = node.builder.integers(&listed.into_iter().map(|axis| x.axis(axis)).collect::<Result<Vec<_>>>()?);
    // A negative pad crops. The division rounds towards zero, so either way the end gets the odd one.
    let growth = node.input(1)?.cast(DType::I64) - x.shape().gather(0, axes);
    let before = growth / growth.like(2);
    Ok(x.pad(pads_of_all_axes(x, axes, Val::list(&[before, growth - before]))?, 0.0))
}

fn pad<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let builder = node.builder;
    let padding = node.passing("onnx::Pad", &["mode"]);
    let mut pads = node.list(1, "pads").map_or_else(|| node.input(1), Ok)?;
    let value = node.optional(2).unwrap_or_else(|| x.like(node.float("value").unwrap_or(0.0)));
    if let Some(axes) = node.optional(3) {
        pads = pads_of_all_axes(x, axes, pads)?;
    }
    let is_nothing = pads.integers().is_some_and(|pads| pads.iter().all(|&pad| pad == 0));
    Ok(if is_nothing { x } else { builder.emit(padding, &[x, pads, value]) })
}

fn blocks<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let block = node.builder.integer(node.int("blocksize").unwrap_or(0));
    let [batch, depth, height, width] = [0, 1, 2, 3].map(|axis| x.size(axis));
    let is_channel_first = match node.text("mode").as_deref() {
        None | Some("DCR") => false,
        Some("CRD") => true,
        Some(other) => fail!("the mode is {other:?}, but DCR or CRD is wanted"),
    };
    if node.kind == "SpaceToDepth" {
        let (rows, columns) = (height / block, width / block);
        let order = if is_channel_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
        let moved = x.reshape_to(&[batch, depth, rows, block, columns, block]).transpose(&order);
        return Ok(moved.reshape_to(&[batch, depth * block * block, rows, columns]));
    }
    let channels = depth / (block * block);
    let moved = if is_channel_first {
        x.reshape_to(&[batch, channels, block, block, height, width]).transpose(&[0, 1, 4, 2, 5, 3])
    } else {
        x.reshape_to(&[batch, block, block, channels, height, width]).transpose(&[0, 3, 4, 1, 5, 2])
    };
    Ok(moved.reshape_to(&[batch, channels, height * block, width * block]))
}
