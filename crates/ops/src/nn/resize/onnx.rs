//! ONNX's `Resize`, which interpolates along any axes.

use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Error, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Number, Shape, Tensor};

use super::interpolate::{Taps, interpolate};
use crate::support::axes::resolve_axis;
use crate::support::imported::{declare_onnx, shape_or_rank};
use crate::support::wide::{extremes, wide_type, widened};

#[derive(Arguments)]
struct Resize {
    #[default("nearest")]
    mode: String,
    #[default("half_pixel")]
    coordinate_transformation_mode: String,
    #[default("round_prefer_floor")]
    nearest_mode: String,
    #[default("stretch")]
    keep_aspect_ratio_policy: String,
    #[default(-0.75)]
    cubic_coeff_a: f32,
    #[default(false)]
    exclude_outside: bool,
    #[default(0.0)]
    extrapolation_value: f32,
    #[default(false)]
    antialias: bool,
    axes: Vec<i64>,
}

/// One axis that is resized.
struct Stretch {
    axis: usize,
    scale: f64,
    output: Dim,
}

impl Resize {
    /// The scale and the new size of each axis that is resized. `target` holds scales if it is of floats, and else
    /// sizes.
    fn stretches(&self, dims: &[Dim], target: &Tensor) -> Result<Vec<Stretch>> {
        let axes: Shape = match &self.axes[..] {
            [] => (0..dims.len()).collect(),
            listed => listed.iter().map(|&axis| resolve_axis(axis, dims.len())).collect::<Result<_>>()?,
        };
        let values = target.to_f64s()?;
        let by_scale = target.dtype().is_float();
        let is_sound = values.len() == axes.len() && values.iter().all(|value| (0.0..1e9).contains(value));
        ensure!(is_sound, "the scales or sizes are {values:?}, but {} that are not negative are wanted", axes.len());
        let size = |axis: usize| dims[axis].known().map_or(f64::NAN, |size| size as f64);
        let ratios = || axes.iter().zip(&values).map(|(&axis, value)| value / size(axis));
        let common = match self.keep_aspect_ratio_policy.as_str() {
            "stretch" => None,
            _ if by_scale => None,
            _ if axes.iter().any(|&axis| size(axis).is_nan()) => Some(f64::NAN),
            "not_larger" => ratios().reduce(f64::min),
            "not_smaller" => ratios().reduce(f64::max),
            other => fail!("keep_aspect_ratio_policy is {other:?}, which ONNX does not have"),
        };
        let stretch = |(&axis, &value): (&usize, &f64)| {
            let (scale, output) = match common {
                _ if by_scale => (value, f64::from(value as f32 * size(axis) as f32)),
                Some(scale) => (scale, scale * size(axis) + 0.5),
                None => (value / size(axis), value),
            };
            let unknown = if scale == 1.0 { dims[axis] } else { Dim::UNKNOWN };
            Stretch { axis, scale, output: if output.is_nan() { unknown } else { (output as usize).into() } }
        };
        Ok(axes.iter().zip(&values).map(stretch).collect())
    }

    /// The coordinate in the input of the output's position `place`.
    fn origin(&self, place: f64, [size, output, scale]: [f64; 3], [low, high]: [f64; 2]) -> Result<f64> {
        let exact = size * scale;
        let centered = (place + 0.5) / scale - 0.5;
        Ok(match self.coordinate_transformation_mode.as_str() {
            "asymmetric" => place / scale,
            "half_pixel" => centered,
            "half_pixel_symmetric" => size / 2.0 * (1.0 - output / exact) + centered,
            "pytorch_half_pixel" | "align_corners" if output == 1.0 => 0.0,
            "pytorch_half_pixel" => centered,
            "tf_half_pixel_for_nn" => centered + 0.5,
            "align_corners" => place * (size - 1.0) / (output - 1.0),
            "tf_crop_and_resize" if output == 1.0 => (low + high) / 2.0 * (size - 1.0),
            "tf_crop_and_resize" => (low + place * (high - low) / (exact - 1.0)) * (size - 1.0),
            other => fail!("coordinate_transformation_mode is {other:?}, which ONNX does not have"),
        })
    }

    /// The inputs that make the output at `origin`. There are none outside a crop.
    fn taps(&self, origin: f64, size: usize, scale: f64) -> Result<Taps> {
        let last = size as f64 - 1.0;
        let a = f64::from(self.cubic_coeff_a);
        if self.coordinate_transformation_mode == "tf_crop_and_resize" && !(0.0..=last).contains(&origin) {
            return Ok(Taps::new());
        }
        let nearest = |place: f64| Ok(Taps::from_slice(&[(place.clamp(0.0, last) as usize, 1.0)]));
        // A whole position can come out a rounding error short of itself.
        let snapped = (origin * 1e9).round() / 1e9;
        let radius = match (self.mode.as_str(), self.nearest_mode.as_str()) {
            ("linear", _) => 1.0,
            ("cubic", _) => 2.0,
            ("nearest", "floor") => return nearest(snapped.floor()),
            ("nearest", "ceil") => return nearest(snapped.ceil()),
            ("nearest", "round_prefer_floor") => return nearest((snapped - 0.5).ceil()),
            ("nearest", "round_prefer_ceil") => return nearest((snapped + 0.5).floor()),
            other => fail!("the modes are {other:?}, which ONNX does not have"),
        };
        let weight = |distance: f64| match distance {
            _ if distance >= radius => 0.0,
            _ if radius == 1.0 => 1.0 - distance,
            ..1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            _ => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
        };
        let narrowing = if self.antialias { scale.min(1.0) } else { 1.0 };
        let places = (origin - radius / narrowing).ceil() as i64..=(origin + radius / narrowing).floor() as i64;
        let places =
            places.map(|place| place as f64).filter(|place| !self.exclude_outside || (0.0..=last).contains(place));
        let weights: Vec<_> = places.map(|place| (place, weight((place - origin).abs() * narrowing))).collect();
        let total = weights.iter().map(|tap| tap.1).sum::<f64>();
        let used = weights.iter().filter(|tap| tap.1 != 0.0);
        Ok(used.map(|(place, weight)| (place.clamp(0.0, last) as usize, weight / total)).collect())
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let dtype = call.dtype(0)?;
        if dtype == DType::F32 {
            return self.resize::<f32>(call, call.output_value(0)?.make_tensor());
        }
        let mut y = Tensor::default();
        match wide_type(call, 0)? {
            DType::F32 => self.resize::<f32>(call, &mut y)?,
            // Each result is one of the inputs, so no digit of a large integer may be lost.
            DType::I64 | DType::U64 if self.mode == "nearest" => self.resize::<i64>(call, &mut y)?,
            _ => {
                self.resize::<f64>(call, &mut y)?;
                if !dtype.is_float() {
                    let (low, high) = extremes::<f64>(dtype);
                    let high = if dtype == DType::U64 { u64::MAX as f64 } else { high };
                    y.as_mut_slice::<f64>()?.iter_mut().for_each(|y| *y = y.round_ties_even().clamp(low, high));
                }
            }
        }
        Ok(call.output_tensor(0, dtype, y.shape())?.convert_from(&y)?)
    }

    fn resize<T: Number>(&self, call: &Call<'_>, result: &mut Tensor) -> Result<()> {
        let crop = call.tensor(2)?.to_f64s()?;
        let stretches = self.stretches(call.dims(0)?, call.tensor(1)?)?;
        let bounds =
            |index: usize| [*crop.get(index).unwrap_or(&0.0), *crop.get(stretches.len() + index).unwrap_or(&1.0)];
        let changes = |&index: &usize| stretches[index].scale != 1.0 || bounds(index) != [0.0, 1.0];
        let mut x = widened::<T>(call, 0)?.into_owned();
        let Some(last) = (0..stretches.len()).find(changes) else { return Ok(result.copy_from(&x)?) };
        // The last axis is the slowest to interpolate, so it goes first, while an enlarged tensor is still small.
        for index in (0..stretches.len()).rev().filter(changes) {
            let Stretch { axis, scale, output } = stretches[index];
            let size = x.shape()[axis];
            let count = output.known().unwrap_or(usize::MAX);
            let mut between = Tensor::default();
            let y = if index == last { &mut *result } else { &mut between };
            interpolate(&x, y, (axis, count), T::from_f64(self.extrapolation_value.into()), |place| {
                let origin = self.origin(place as f64, [size as f64, count as f64, scale], bounds(index))?;
                self.taps(origin, size, scale)
            })?;
            x = between;
        }
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let transformation = self.coordinate_transformation_mode.as_str();
        let is_newer = self.antialias || self.keep_aspect_ratio_policy != "stretch" || !self.axes.is_empty();
        if is_newer {
            form.require_opset(18, "resizing with antialias, axes or a kept aspect ratio")?;
        }
        if transformation == "half_pixel_symmetric" {
            form.require_opset(19, transformation)?;
        }
        if transformation == "tf_half_pixel_for_nn" {
            return Err(Error::unsupported("ONNX has dropped tf_half_pixel_for_nn"));
        }
        let crop = if transformation == "tf_crop_and_resize" { form.input(2) } else { form.absent() };
        let [scales, sizes] =
            if form.dtype(1)?.is_float() { [form.input(1), form.absent()] } else { [form.absent(), form.input(1)] };
        let mut node = form
            .node("Resize", [form.input(0), crop, scales, sizes])
            .with("mode", self.mode.as_str())
            .with("coordinate_transformation_mode", transformation)
            .with("nearest_mode", self.nearest_mode.as_str())
            .with("cubic_coeff_a", self.cubic_coeff_a)
            .with("exclude_outside", self.exclude_outside);
        if is_newer {
            node = node.with("antialias", self.antialias);
            node = node.with("keep_aspect_ratio_policy", self.keep_aspect_ratio_policy.as_str());
        }
        if !self.axes.is_empty() {
            node = node.with("axes", self.axes.clone());
        }
        form.set(0, node.with("extrapolation_value", self.extrapolation_value))
    }
}

pub(super) fn register(ops: &Registry) {
    declare_onnx::<Resize>(ops, "Resize", "X, scales_or_sizes, crop")
        .shape(|op, facts| {
            shape_or_rank(facts, |facts| {
                let mut dims = Dims::from(facts.dims(0)?);
                op.stretches(&dims, facts.value(1)?)?.iter().for_each(|stretch| dims[stretch.axis] = stretch.output);
                Ok(dims)
            })
        })
        .run(Resize::run)
        .onnx(Resize::onnx)
        .example(|e| e.floats(&[1, 2, 3, 4]).values(&[4], &[1f32, 1.0, 2.0, 0.75]).floats(&[0]).with("mode", "linear"))
        .example(|e| e.floats(&[1, 1, 3, 4]).values(&[4], &[1i64, 1, 7, 9]).floats(&[0]));
}
