//! Convolution, pooling and resizing.

use demitasse_ops::compose::{Val, op};
use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, ErrorKind, Result, ensure, fail};
use demitasse_tensor::{DType, Tensor};

use super::activations::swish;
use super::arithmetic::power;
use super::quantized;
use super::wide_convolution::{Geometry, with_gaps};
use super::{Node, Rules};

/// Caffe2's `legacy_pad` for padding that makes the output the input over the stride.
const SAME: i64 = 2;

pub(super) const RULES: Rules = &[
    ("Conv", conv),
    ("ConvTranspose", conv_transpose),
    ("CausalConvWithState", causal_conv),
    ("MaxPool AveragePool LpPool", |node| {
        let x = node.input(0)?;
        if node.output_count == 1 && quantized::is_byte(x) {
            return quantized::as_numbers(x, |x| pool(node, &node.kind, x));
        }
        pool(node, &node.kind, x)
    }),
    ("GlobalAveragePool GlobalMaxPool", |node| {
        let x = node.input(0)?;
        let kind = &node.kind["Global".len()..];
        Ok(if x.is(DType::F32) {
            x.through(op(kind).with("global_pooling", true))
        } else {
            x.reduce(if kind == "MaxPool" { "Max" } else { "Mean" }, &Vec::from_iter(2..x.rank()?))
        })
    }),
    ("GlobalLpPool", |node| {
        let x = node.input(0)?;
        let p = node.int("p").unwrap_or(2) as f64;
        if x.is(DType::F32) {
            return Ok(x.through(op("LpPool").with("global_pooling", true).with("p", p as f32)));
        }
        Ok(power(power(x.abs(), x.like(p)).reduce("Sum", &Vec::from_iter(2..x.rank()?)), x.like(p.recip())))
    }),
    ("Resize Upsample", resize),
];

struct Window {
    kernels: Vec<i64>,
    strides: Vec<i64>,
    dilations: Vec<i64>,
    pads: Vec<i64>,
    auto_pad: String,
}

impl Window {
    fn of(node: &Node<'_>, weights: Option<Val<'_>>) -> Result<Self> {
        let of_weights = || weights?.fact().dims?.iter().skip(2).map(|size| Some(size.known()? as i64)).collect();
        let Some(kernels) = node.ints("kernel_shape").or_else(of_weights) else {
            return Err(Error::of_kind(ErrorKind::Undetermined, "the kernel's shape is not known"));
        };
        let rank = kernels.len();
        let [strides, dilations] = ["strides", "dilations"].map(|name| node.ints(name).unwrap_or(vec![1; rank]));
        let pads = node.ints("pads").unwrap_or(vec![0; 2 * rank]);
        let is_sound = [&kernels, &strides, &dilations]
            .iter()
            .all(|list| list.len() == rank && list.iter().all(|size| (1..1 << 30).contains(size)))
            && pads.len() == 2 * rank
            && pads.iter().all(|pad| (0..1 << 30).contains(pad));
        ensure!(
            is_sound,
            "the kernel {kernels:?}, strides {strides:?}, dilations {dilations:?} and pads {pads:?} do not fit"
        );
        let auto_pad = node.text("auto_pad").filter(|text| !text.is_empty()).unwrap_or("NOTSET".into());
        ensure!(
            ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"].contains(&auto_pad.as_str()),
            "auto_pad is {auto_pad:?}"
        );
        Ok(Self { kernels, strides, dilations, pads, auto_pad })
    }

    fn reaches(&self) -> Vec<i64> {
        self.kernels.iter().zip(&self.dilations).map(|(kernel, dilation)| (kernel - 1) * dilation + 1).collect()
    }

    fn is_same(&self) -> bool {
        self.auto_pad.starts_with("SAME")
    }

    fn is_dilated(&self) -> bool {
        self.dilations.iter().any(|&dilation| dilation > 1)
    }

    /// Caffe2's operator with this window, if it can pad so.
    fn operator(&self, kind: &str) -> Option<OperatorDef> {
        let operator =
            op(kind).with("kernels", &self.kernels).with("strides", &self.strides).with("dilations", &self.dilations);
        let covers = self.kernels.iter().zip(&self.strides).all(|(kernel, stride)| kernel >= stride);
        match self.auto_pad.as_str() {
            "SAME_UPPER" if covers && !self.is_dilated() => Some(operator.with("legacy_pad", SAME)),
            _ => (!self.is_same()).then(|| operator.with("pads", &self.pads)),
        }
    }

    fn geometry(&self, groups: i64) -> Geometry<'_> {
        Geometry {
            kernels: &self.kernels,
            strides: &self.strides,
            dilations: &self.dilations,
            pads: &self.pads,
            groups,
        }
    }

    /// The pads of a whole image, given how much there is on each spatial axis and whether the larger half is last.
    fn halved<'b>(total: Val<'b>, is_upper: bool) -> Val<'b> {
        let two = total.like(2);
        let none = total.builder.integers(&[0, 0]);
        let small = (total - total.combine("onnx::Mod", two)) / two;
        let [before, after] = if is_upper { [small, total - small] } else { [total - small, small] };
        Val::list(&[none, before, none, after])
    }
}

fn spatial_sizes(x: Val<'_>) -> Val<'_> {
    x.shape().slice(0, 2, i64::MAX, 1)
}

pub(super) fn conv<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    convolve(node, node.input(0)?, node.input(1)?, node.optional(2))
}

/// `ConvInteger`, given both zero points.
pub(super) fn convolve_integers<'b>(node: &Node<'b>, zero_points: [Val<'b>; 2]) -> Result<Val<'b>> {
    let (x, weights) = (node.input(0)?, node.input(1)?);
    let window = Window::of(node, Some(weights))?;
    match window.operator("onnx::ConvInteger").filter(|_| window.kernels.len() < 3) {
        Some(conv) => {
            let conv = conv.with("group", node.int("group").unwrap_or(1));
            Ok(node.builder.emit(conv, &[x, weights, zero_points[0], zero_points[1]]))
        }
        None => {
            let by_channel = zero_points[1].reshape(&[-1]).unsqueeze(&Vec::from_iter(1..weights.rank()?));
            let centered = |x: Val<'b>, zero_point: Val<'b>| x.cast(DType::F64) - zero_point.cast(DType::F64);
            let sums = convolve_in(window, node, centered(x, zero_points[0]), centered(weights, by_channel), None);
            Ok(sums.cast(DType::I64).cast(DType::I32))
        }
    }
}

/// The convolution that a node's attributes describe.
pub(super) fn convolve<'b>(node: &Node<'b>, x: Val<'b>, weights: Val<'b>, bias: Option<Val<'b>>) -> Result<Val<'b>> {
    Ok(convolve_in(Window::of(node, Some(weights))?, node, x, weights, bias))
}

fn convolve_in<'b>(
    mut window: Window,
    node: &Node<'b>,
    x: Val<'b>,
    weights: Val<'b>,
    bias: Option<Val<'b>>,
) -> Val<'b> {
    let mut inputs = vec![x, weights];
    let is_wide = inputs[0].is(DType::F64);
    if window.operator("Conv").is_none() || (is_wide && window.is_same()) {
        let [strides, reaches] = [&window.strides, &window.reaches()].map(|list| node.builder.integers(list));
        let sizes = spatial_sizes(inputs[0]);
        let one = node.builder.integer(1);
        let total = ((sizes - one) / strides * strides + reaches - sizes).max(one.like(0));
        inputs[0] = inputs[0].pad(Window::halved(total, window.auto_pad == "SAME_UPPER"), 0.0);
        window.auto_pad = "VALID".into();
    }
    let groups = node.int("group").unwrap_or(1);
    if is_wide {
        return with_bias(window.geometry(groups).convolve(inputs[0], inputs[1]), bias, &window);
    }
    inputs.extend(bias);
    node.builder.emit(window.operator("Conv").unwrap_or_default().with("group", groups), &inputs)
}

fn with_bias<'b>(images: Val<'b>, bias: Option<Val<'b>>, window: &Window) -> Val<'b> {
    bias.map_or(images, |bias| images + bias.unsqueeze(&Vec::from_iter(1..=window.kernels.len() as i64)))
}

fn causal_conv<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let weights = node.input(1)?;
    let builder = node.builder;
    let dilation = node.int("dilation").unwrap_or(1);
    let (Some(channels), Some(kernel @ 1..)) = (weights.declared_size(0), weights.declared_size(2)) else {
        let kind = if weights.fact().bytes().is_some() { ErrorKind::Invalid } else { ErrorKind::Undetermined };
        return Err(Error::of_kind(
            kind,
            format!("its weights are {}, but [channels, 1, length] is wanted", weights.fact()),
        ));
    };
    let Some(history @ 0..0x4000_0000) = dilation.checked_mul(kernel as i64 - 1) else {
        fail!("the dilation is {dilation}, which does not fit a kernel of {kernel}")
    };
    let zeros = |length| x.like(0).combine("onnx::Expand", Val::list(&[x.size(0), x.size(1), builder.integer(length)]));
    let past = node.optional(3).unwrap_or_else(|| zeros(history));
    // One more position gives the convolution a window even if there is no input.
    let whole = Val::concat(&[past, x, zeros(1)], 2);
    node.set(1, whole.slice(2, -1 - history, -1, 1));
    let conv = op("Conv").with("kernels", [kernel as i64]).with("dilations", [dilation]).with("group", channels as i64);
    let y = builder.emit(conv, &Vec::from_iter([whole, weights].into_iter().chain(node.optional(2))));
    let y = y.slice(2, 0, -1, 1);
    match node.text("activation").as_deref() {
        None | Some("none") => Ok(y),
        Some("silu" | "swish") => Ok(swish(y, 1.0)),
        Some(other) => fail!("the activation is {other:?}, but none, silu or swish is wanted"),
    }
}

fn conv_transpose<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let window = Window::of(node, node.optional(1))?;
    let builder = node.builder;
    let x = node.input(0)?;
    let mut weights = node.input(1)?;
    let rank = window.kernels.len();
    let reaches = window.reaches();
    // Caffe2 has no dilation here, so the weights get zeros between them.
    for (axis, &dilation) in (2..).zip(&window.dilations) {
        weights = with_gaps(weights, axis, dilation, rank as i64 + 2);
    }
    let extra = node.ints("output_padding").unwrap_or(vec![0; rank]);
    let is_sound = extra.len() == rank && extra.iter().all(|size| (0..1 << 30).contains(size));
    ensure!(is_sound, "output_padding is {extra:?}, but {rank} sizes are wanted");
    let groups = node.int("group").unwrap_or(1);
    let convolve = |pads: &[i64], bias: Option<Val<'b>>| {
        if x.is(DType::F64) {
            let geometry = Geometry { kernels: &reaches, pads, ..window.geometry(groups) };
            return with_bias(geometry.convolve_transposed(x, weights, &extra), bias, &window);
        }
        let conv = op("ConvTranspose").with("kernels", &reaches).with("strides", &window.strides).with("adjs", &extra);
        let conv = conv.with("group", groups).with("pads", pads);
        builder.emit(conv, &Vec::from_iter([x, weights].into_iter().chain(bias)))
    };
    let wanted = match node.ints("output_shape") {
        Some(sizes) => builder.integers(&sizes[sizes.len().saturating_sub(rank)..]),
        None if window.is_same() => spatial_sizes(x) * builder.integers(&window.strides),
        None => return Ok(convolve(&window.pads, node.optional(2))),
    };
    let whole = convolve(&vec![0; 2 * rank], None);
    let excess = spatial_sizes(whole) - wanted;
    let zeros = builder.integers(&vec![0; rank + 4]);
    let cropped = whole.pad(-Window::halved(excess.max(excess.like(0)), window.auto_pad == "SAME_UPPER"), 0.0);
    let result = cropped.pad(Val::list(&[zeros, -excess.min(excess.like(0))]), 0.0);
    Ok(with_bias(result, node.optional(2), &window))
}

/// The pooling of this kind that a node's attributes describe.
pub(super) fn pool<'b>(node: &Node<'b>, kind: &str, x: Val<'b>) -> Result<Val<'b>> {
    let mut window = Window::of(node, None)?;
    let [rounds_up, counts_pads, by_columns] =
        ["ceil_mode", "count_include_pad", "storage_order"].map(|name| node.flag(name));
    let general = node
        .passing(&format!("onnx::{kind}"), &["p"])
        .with("kernel_shape", &window.kernels)
        .with("strides", &window.strides)
        .with("dilations", &window.dilations)
        .with("pads", &window.pads)
        .with("auto_pad", window.auto_pad.as_str())
        .with("ceil_mode", rounds_up)
        .with("count_include_pad", counts_pads)
        .with("storage_order", by_columns);
    let rank = window.kernels.len();
    let counts_pads = counts_pads && (window.is_same() || window.pads.iter().any(|&pad| pad > 0));
    let is_plain = x.is(DType::F32)
        && kind != "LpPool"
        && node.output_count == 1
        && rank <= 3
        && !window.is_dilated()
        && !(rounds_up && counts_pads)
        && window.pads.iter().zip(window.kernels.iter().cycle()).all(|(pad, kernel)| pad < kernel);
    // Rounding up is more padding at the end, as long as the last window starts inside the image.
    for axis in (0..rank).filter(|_| rounds_up && window.auto_pad == "NOTSET") {
        window.pads[rank + axis] = (window.pads[rank + axis] + window.strides[axis] - 1).min(window.kernels[axis] - 1);
    }
    Ok(match window.operator(kind).filter(|_| is_plain) {
        Some(pooling) => x.through(pooling.with("count_include_pad", counts_pads)),
        None => node.set_all(&node.builder.emit_all(general, &[x], node.output_count)),
    })
}

fn resize<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let x = node.input(0)?;
    let builder = node.builder;
    if node.kind == "Upsample" || node.opset < 11 {
        let scales = node
            .floats("scales")
            .map_or_else(|| node.input(1), |scales| Ok(builder.constant(Tensor::vector(&scales))))?;
        let resize = node.passing("onnx::Resize", &["mode"]).with("coordinate_transformation_mode", "asymmetric");
        let apply = |x: Val<'b>, scales: Val<'b>, rounding: &str| {
            builder.emit(resize.clone().with("nearest_mode", rounding), &[x, scales, builder.nothing()])
        };
        let is_nearest = resize.argument("mode").is_none_or(|mode| mode.s.as_deref() == Some(b"nearest"));
        // The whole part of a scale is zero where an axis shrinks.
        let may_shrink = || scales.integers().is_none_or(|whole| whole.contains(&0));
        if node.kind == "Upsample" || !is_nearest || !may_shrink() {
            return Ok(apply(x, scales, "floor"));
        }
        // Operator set 10 does not say which neighbour is nearest. As in ONNX Runtime, it is the later one when shrinking.
        let one = scales.like(1);
        return Ok(apply(apply(x, scales.min(one), "ceil"), scales.max(one), "floor"));
    }
    let names = [
        "antialias",
        "axes",
        "coordinate_transformation_mode",
        "cubic_coeff_a",
        "exclude_outside",
        "extrapolation_value",
        "keep_aspect_ratio_policy",
        "mode",
        "nearest_mode",
    ];
    let target =
        node.optional(3).filter(|sizes| sizes.declared_size(0) != Some(0)).map_or_else(|| node.input(2), Ok)?;
    Ok(builder.emit(
        node.passing("onnx::Resize", &names),
        &[x, target, node.optional(1).unwrap_or_else(|| builder.nothing())],
    ))
}
