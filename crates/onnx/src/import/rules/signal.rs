//! Fourier transforms, their windows, and the mel scale.

use std::f64::consts::{LN_10, TAU};

use demitasse_ops::compose::{Val, op};
use demitasse_runtime::{Error, Result};
use demitasse_tensor::DType;

use super::{Node, Rules};

pub(super) const RULES: Rules = &[
    ("DFT", |node| {
        let builder = node.builder;
        let usual_axis = if node.opset < 20 { node.int("axis").unwrap_or(1) } else { -2 };
        let axis = node.optional(2).unwrap_or_else(|| builder.integer(usual_axis));
        let length = node.optional(1).unwrap_or_else(|| builder.nothing());
        Ok(builder.emit(node.passing("onnx::DFT", &["inverse", "onesided"]), &[node.input(0)?, length, axis]))
    }),
    ("STFT", short_time_transform),
];

/// Rules whose result has the type that an attribute names.
pub(super) const TABLES: Rules = &[
    ("HannWindow", |node| cosine_window(node, [0.5, 0.5, 0.0])),
    ("HammingWindow", |node| {
        let usual = if node.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
        let alpha = node.float("alpha").map_or(usual[0], f64::from);
        let beta = node.float("beta").map_or(usual[1], f64::from);
        cosine_window(node, [alpha, beta, 0.0])
    }),
    ("BlackmanWindow", |node| cosine_window(node, [0.42, 0.5, 0.08])),
    ("MelWeightMatrix", mel_weights),
];

fn integer<'b>(node: &Node<'b>, input: usize) -> Result<Val<'b>> {
    Ok(node.input(input)?.cast(DType::I64).reshape(&[]))
}

fn short_time_transform<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let builder = node.builder;
    let signal = node.input(0)?;
    // PyTorch leaves out the last axis of a real signal, and ONNX Runtime accepts that.
    let signal = if signal.rank()? == 2 { signal.unsqueeze(&[2]) } else { signal };
    // A frame that is rounded after its window can cancel to an exact zero, of which models take the phase as 0 / 0.
    let dtype = signal.dtype();
    let signal = signal.cast(DType::F64);
    let window = node.optional(2).map(|window| window.cast(DType::F64));
    let length = match (node.optional(3), window) {
        (Some(_), _) => integer(node, 3)?,
        (None, Some(window)) => window.size(0),
        (None, None) => signal.size(1),
    };
    let bounds = [builder.integer(0), signal.size(1) - length + builder.integer(1), integer(node, 1)?];
    let starts = builder.emit(op("onnx::Range"), &bounds);
    let mut frames = signal.gather(1, starts.unsqueeze(&[1]) + length.count_up());
    if let Some(window) = window {
        frames = frames * window.reshape_to(&[length, builder.integer(1)]);
    }
    let transform = op("onnx::DFT").with("onesided", node.int("onesided").unwrap_or(1));
    Ok(builder.emit(transform, &[frames, builder.nothing(), builder.integer(2)]).cast(dtype))
}

/// The type of a table, and the type that it is computed in.
fn table_types(node: &Node<'_>) -> Result<(DType, DType)> {
    let dtype = node.dtype("output_datatype")?.unwrap_or(DType::F32);
    Ok((dtype, if dtype == DType::F64 { dtype } else { DType::F32 }))
}

/// `a - b cos(t) + c cos(2t)`, where `t` goes once around the circle.
fn cosine_window<'b>(node: &Node<'b>, [a, b, c]: [f64; 3]) -> Result<Val<'b>> {
    let (dtype, working) = table_types(node)?;
    let size = integer(node, 0)?;
    let period = if node.int("periodic") == Some(0) { size - size.like(1) } else { size };
    let positions = size.count_up().cast(working);
    let number = |value: f64| positions.like(value);
    let angles = positions * (number(TAU) / period.cast(working));
    let window = number(a) - number(b) * angles.math("Cos") + number(c) * (angles + angles).math("Cos");
    Ok(window.cast(dtype))
}

/// Triangles over the bins of a spectrum, whose corners are evenly spaced on the mel scale and rounded down to a bin.
fn mel_weights<'b>(node: &Node<'b>) -> Result<Val<'b>> {
    let (dtype, _) = table_types(node)?;
    let bands = integer(node, 0)?;
    let length = integer(node, 1)?;
    let [rate, lowest, highest] =
        [2, 3, 4].map(|input| Ok::<_, Error>(node.input(input)?.cast(DType::F64).reshape(&[])));
    let rate = rate?;
    let number = |value: f64| rate.like(value);
    let mels_per_unit = number(2595.0 / LN_10);
    let to_mel = |hertz: Val<'b>| mels_per_unit * (number(1.0) + hertz / number(700.0)).math("Log");
    let (lowest, highest) = (to_mel(lowest?), to_mel(highest?));

    let corner_count = bands + bands.like(2);
    let mels = lowest + corner_count.count_up().cast(DType::F64) * ((highest - lowest) / corner_count.cast(DType::F64));
    let hertz = number(700.0) * ((mels / mels_per_unit).math("Exp") - number(1.0));
    let corners = ((length.cast(DType::F64) + number(1.0)) * hertz / rate).math("Floor");
    let left = corners.slice(0, 0, -2, 1);
    let centre = corners.slice(0, 1, -1, 1);
    let right = corners.slice(0, 2, i64::MAX, 1);

    let bins = (length / length.like(2) + length.like(1)).count_up().cast(DType::F64).unsqueeze(&[1]);
    // A side without width falls to zero within one bin.
    let slope = |distance: Val<'b>, width: Val<'b>| number(1.0) - distance / width.max(number(1.0));
    let triangles = slope(centre - bins, centre - left).min(slope(bins - centre, right - centre));
    Ok(triangles.max(number(0.0)).cast(dtype))
}
