//! Convolutions, inner products and poolings.

use demitasse_runtime::{Error, Result, ensure, fail};
use demitasse_tensor::{DType, Tensor};

use crate::fields::Fields;
use crate::layer::{Layer, call};

/// Caffe2's `legacy_pad` for Caffe's poolings, whose output size is rounded up.
const CAFFE_POOLING: i64 = 3;

/// A size for each spatial axis, from the field `name` or from `<stem>_h` and `<stem>_w`.
fn sizes(settings: &Fields, name: &str, stem: &str, rank: usize, default: Option<u32>) -> Result<Vec<usize>> {
    let listed: Vec<u32> = settings.all(name)?;
    let by_axis = [settings.optional(&format!("{stem}_h"))?, settings.optional(&format!("{stem}_w"))?];
    let sizes = match (listed.as_slice(), by_axis) {
        ([], [None, None]) => vec![default; rank],
        ([], [height, width]) => vec![height.or(default), width.or(default)],
        (&[size], [None, None]) => vec![Some(size); rank],
        (_, [None, None]) => listed.into_iter().map(Some).collect(),
        _ => fail!("{name} and {stem}_h or {stem}_w are both given, but only one may be"),
    };
    ensure!(sizes.len() == rank, "there are {} values for {name}, but {rank} are wanted", sizes.len());
    sizes.into_iter().map(|size| Ok(size.ok_or_else(|| Error::new(format!("{name:?} is missing")))? as usize)).collect()
}

pub(super) fn convolution(layer: &mut Layer<'_>, settings: &Fields, kind: &str) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    ensure!(settings.get("axis", 1)? == 1, "the channels must be on axis 1");
    let weights = layer.blob(0)?;
    let shape = weights.shape().to_vec();
    ensure!(shape.len() > 2, "its weights are {weights}, but at least 3 dimensions are wanted");
    let rank = shape.len() - 2;
    let group = settings.get("group", 1u32)? as usize;
    let outputs = if kind == "Conv" { shape[0] } else { shape[1].saturating_mul(group) };
    let wanted: usize = settings.required("num_output")?;
    ensure!(outputs == wanted, "its weights are {weights}, but num_output is {wanted}");

    let mut operator = call(kind, &[&x, &layer.weight("w", weights)]);
    if settings.flag("bias_term", true)? {
        let bias = layer.vector(1)?;
        operator.input.push(layer.weight("b", bias));
    }
    operator = operator
        .with("kernels", sizes(settings, "kernel_size", "kernel", rank, None)?)
        .with("strides", sizes(settings, "stride", "stride", rank, Some(1))?)
        .with("pads", sizes(settings, "pad", "pad", rank, Some(0))?.repeat(2));
    let dilations = sizes(settings, "dilation", "dilation", rank, Some(1))?;
    if dilations.iter().any(|&dilation| dilation != 1) {
        operator = operator.with("dilations", dilations);
    }
    if group != 1 {
        operator = operator.with("group", group);
    }
    layer.finish(operator)
}

pub(super) fn inner_product(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let outputs: usize = settings.required("num_output")?;
    let weights = layer.blob(0)?;
    let is_transposed = settings.flag("transpose", false)?;
    let &[.., rows, columns] = weights.shape() else { fail!("its weights are {weights}, but a matrix is wanted") };
    let fits = rows * columns == weights.len() && outputs == if is_transposed { columns } else { rows };
    ensure!(fits, "its weights are {weights}, but num_output is {outputs}");
    let bias =
        if settings.flag("bias_term", true)? { layer.vector(1)? } else { Tensor::zeros(DType::F32, &[outputs])? };

    let weights = layer.weight("w", weights.reshaped(&[rows, columns])?);
    let bias = layer.weight("b", bias);
    let axis = layer.axis(&x, settings.get("axis", 1)?)?;
    layer.finish(call(if is_transposed { "FCTransposed" } else { "FC" }, &[&x, &weights, &bias]).with("axis", axis))
}

pub(super) fn pooling(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (mut x, _) = layer.bottom_and_top()?;
    let kind = match settings.choice("pool", &["MAX", "AVE", "STOCHASTIC"])? {
        None | Some("MAX") => "MaxPool",
        Some("AVE") => "AveragePool",
        Some(other) => return Err(Error::unsupported(format!("{other} pooling is not supported"))),
    };
    let strides = sizes(settings, "stride", "stride", 2, Some(1))?;
    let mut pads = sizes(settings, "pad", "pad", 2, Some(0))?;
    // `ceil_mode` is the name that some forks had for it first.
    let may_round_up =
        settings.choice("round_mode", &["CEIL", "FLOOR"])? != Some("FLOOR") && settings.flag("ceil_mode", true)?;
    if settings.flag("global_pooling", false)? {
        ensure!(pads == [0, 0] && strides == [1, 1], "a global pooling can have no pad and no stride");
        return layer.finish(call(kind, &[&x]).with("global_pooling", true));
    }
    let kernels = sizes(settings, "kernel_size", "kernel", 2, None)?;
    ensure!(
        !strides.contains(&0) && (0..2).all(|axis| pads[axis] < kernels[axis]),
        "the stride is 0, or the pad is no less than the kernel"
    );

    if !may_round_up || strides == [1, 1] {
        let operator = call(kind, &[&x]).with("kernels", kernels).with("strides", strides).with("pads", pads.repeat(2));
        return layer.finish(if kind == "MaxPool" { operator } else { operator.with("count_include_pad", true) });
    }
    // Caffe's average counts the pads that the layer states, but not what rounding up adds to them.
    if kind == "AveragePool" && pads != [0, 0] {
        if (0..2).any(|axis| strides[axis] + pads[axis] > kernels[axis]) {
            return Err(Error::unsupported(
                "an average whose stride and pad together exceed its kernel is not supported",
            ));
        }
        x = layer.step(call("PadImage", &[&x]).with("pads", pads.repeat(2)))?;
        pads = vec![0, 0];
    }
    let operator = call(kind, &[&x]).with("kernels", &kernels).with("strides", &strides);
    if !layer.explicit_pads {
        return layer.finish(operator.with("pads", pads.repeat(2)).with("legacy_pad", CAFFE_POOLING));
    }
    // Rounding up is more padding at the end, as long as the last window starts inside the image.
    let after = [0, 1].map(|axis| (pads[axis] + strides[axis] - 1).min(kernels[axis] - 1));
    layer.finish(operator.with("pads", [&pads[..], &after].concat()))
}

pub(super) fn roi_pooling(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    layer.expect_blobs(2, 1)?;
    let mut operator = call("RoIPool", &[&layer.bottoms[0], &layer.bottoms[1]])
        .with("pooled_h", settings.required::<i32>("pooled_h")?)
        .with("pooled_w", settings.required::<i32>("pooled_w")?)
        .with("spatial_scale", settings.get("spatial_scale", 1f32)?)
        .with("is_test", layer.is_test);
    if !layer.is_test {
        operator.output.push(layer.new_name("argmax"));
    }
    layer.finish(operator)
}
