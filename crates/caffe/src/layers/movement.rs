//! Layers that move elements or change a shape.

use demitasse_proto::OperatorDef;
use demitasse_runtime::{Error, Result, ensure, fail};
use demitasse_tensor::{Dim, Extents, Tensor};

use crate::fields::Fields;
use crate::layer::{Layer, call};

/// The axis of the first bottom that `axis` names, or else the older field `old_name`.
fn axis(layer: &Layer<'_>, settings: &Fields, old_name: &str) -> Result<usize> {
    let Some(x) = layer.bottoms.first() else { fail!("it has no bottom") };
    let old_axis = settings.get(old_name, 1)?;
    layer.axis(x, settings.get("axis", old_axis)?)
}

pub(super) fn concat(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let axis = axis(layer, settings, "concat_dim")?;
    let mut operator = call("Concat", &Vec::from_iter(&layer.bottoms)).with("axis", axis);
    operator.output.push(layer.new_name("dims"));
    layer.finish(operator)
}

/// Each top is a copy of the bottom.
pub(super) fn split(layer: &mut Layer<'_>, _: &Fields) -> Result<()> {
    layer.expect_blobs(1, layer.tops.len())?;
    layer.tops.clone().iter().try_for_each(|top| layer.add(OperatorDef::new("Copy", [&layer.bottoms[0]], [top])))
}

pub(super) fn slice(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let axis = axis(layer, settings, "slice_dim")?;
    let points: Vec<u32> = settings.all("slice_point")?;
    if points.is_empty() {
        layer.expect_blobs(1, layer.tops.len())?;
        return layer.add(OperatorDef::new("Split", &layer.bottoms, &layer.tops).with("axis", axis));
    }
    layer.expect_blobs(1, points.len() + 1)?;
    let x = layer.bottoms[0].clone();
    let rank = layer.dims(&x)?.len();
    ensure!(axis < rank, "there is no axis {axis} in {rank} dimensions");
    for (position, top) in layer.tops.clone().iter().enumerate() {
        let mut starts = vec![0; rank];
        let mut ends = vec![-1; rank];
        starts[axis] = position.checked_sub(1).map_or(0, |previous| i64::from(points[previous]));
        ends[axis] = points.get(position).map_or(-1, |&point| i64::from(point));
        layer.add(OperatorDef::new("Slice", [&x], [top]).with("starts", starts).with("ends", ends))?;
    }
    Ok(())
}

/// Cuts the first bottom to the sizes that the second has from `axis` on. Those are read in the run.
pub(super) fn crop(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    layer.expect_blobs(2, 1)?;
    let [mut x, reference] = [0, 1].map(|position| layer.bottoms[position].clone());
    let mut dims = layer.dims(&x)?;
    let axes = layer.axis(&x, settings.get("axis", 2)?)?..dims.len();
    let offsets: Vec<u32> = settings.all("offset")?;
    let fits = !axes.is_empty() && (offsets.len() <= 1 || offsets.len() == axes.len());
    ensure!(fits, "there are {} offsets for the axes {axes:?} of {dims:?}", offsets.len());
    let sizes = layer.step(call("Shape", &[&reference]))?;
    // The original Caffe2 slices one axis at a time.
    for (position, axis) in axes.clone().enumerate() {
        let offset = offsets.get(position).or(offsets.first()).map_or(0, |&offset| i64::from(offset));
        let mut vector = |suffix: &str, on_axis: i64, elsewhere: i64| {
            let values: Vec<_> = (0..dims.len()).map(|other| if other == axis { on_axis } else { elsewhere }).collect();
            layer.weight(suffix, Tensor::vector(&values))
        };
        let starts = vector("starts", offset, 0);
        let selection = vector("axis", 1, 0);
        let margins = vector("margins", offset, -1);
        let size = layer.step(call("Mul", &[&sizes, &selection]))?;
        let ends = layer.step(call("Add", &[&size, &margins]))?;
        let slice = call("Slice", &[&x, &starts, &ends]);
        x = if axis + 1 == axes.end {
            layer.finish(slice).map(|()| layer.tops[0].clone())?
        } else {
            layer.step(slice)?
        };
        dims[axis] = Dim::UNKNOWN;
        layer.net.facts.entry(x.clone()).or_default().dims = Some(dims.clone());
    }
    Ok(())
}

/// A reshape in which 0 keeps a size, and -1 stands for the rest.
fn reshape_to(layer: &mut Layer<'_>, x: &String, shape: Vec<i64>) -> Result<()> {
    let mut operator = call("Reshape", &[x]).with("shape", shape);
    operator.output.push(layer.new_name("dims"));
    layer.finish(operator)
}

/// The sizes of some axes as numbers.
fn known_sizes(dims: &[Dim]) -> Result<Vec<i64>> {
    let unknown = || Error::unsupported("a change of rank before axes whose sizes follow the image's is not supported");
    Ok(dims.sizes().ok_or_else(unknown)?.iter().map(|&size| size as i64).collect())
}

pub(super) fn flatten(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let dims = layer.dims(&x)?;
    let first = layer.axis(&x, settings.get("axis", 1)?)?;
    let last = layer.axis(&x, settings.get("end_axis", -1)?)?;
    ensure!(first <= last && last < dims.len(), "{dims:?} has no axes from {first} to {last}");
    if (first, last) == (1, dims.len() - 1) {
        return layer.finish(call("Flatten", &[&x]));
    }
    reshape_to(layer, &x, [vec![0; first], vec![-1], known_sizes(&dims[last + 1..])?].concat())
}

pub(super) fn reshape(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let (x, _) = layer.bottom_and_top()?;
    let dims = layer.dims(&x)?;
    let shape: Vec<i64> = settings.message("shape")?.all("dim")?;
    let axis: i64 = settings.get::<i32>("axis", 0)?.into();
    let count: i64 = settings.get::<i32>("num_axes", -1)?.into();
    let rank = dims.len() as i64;
    let first = if axis < 0 { rank + 1 + axis } else { axis };
    let end = if count < 0 { rank } else { first + count };
    ensure!(0 <= first && first <= end && end <= rank, "{dims:?} has no {count} axes from {axis} on");
    let rest = &dims[end as usize..];
    let rest = if shape.len() as i64 == end - first { vec![0; rest.len()] } else { known_sizes(rest)? };
    reshape_to(layer, &x, [vec![0; first as usize], shape, rest].concat())
}
