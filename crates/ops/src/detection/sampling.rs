//! Detectron's other ways of picking from a feature map. Each is linear, so one list of taps gives it and its gradient.

use demitasse_runtime::Port::{self, In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents, Tensor};

use super::boxes::indexed_regions;
use super::roi_align::Map;
use crate::support::indices::checked_index;
use crate::support::resample::{PixelMap, expect_image};

/// A callback that takes an element of the output, an element of the first input that adds to it, and the weight.
type Tap<'a> = &'a mut dyn FnMut(usize, usize, f32);

trait Sampling: Arguments {
    /// The output's shape, from those of the two inputs.
    fn dims(&self, x: &[Dim], other: &[Dim]) -> Result<Dims>;

    /// The output's shape in a run, where it may depend on the inputs' values.
    fn dims_of_call(&self, call: &Call<'_>) -> Result<Dims> {
        self.dims(call.dims(0)?, call.dims(1)?)
    }

    fn taps(&self, call: &Call<'_>, tap: Tap<'_>) -> Result<()>;

    fn forward(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let y = call.output::<f32>(0, self.dims_of_call(call)?)?;
        y.fill(0.0);
        self.taps(call, &mut |to, from, weight| y[to] += weight * x[from])
    }
}

fn declare<'r, S: Sampling>(
    ops: &'r Registry,
    doc: &'static str,
    inputs: [&'static str; 2],
    backward: &'static [Port<'static>],
) -> Declare<'r, S> {
    ops.declare_as::<S>(format!("{}Gradient", S::NAME), "Passes each gradient back to the elements that were picked.")
        .inputs(inputs[1])
        .shape_like(&[0])
        .run(move |op, call| {
            call.expect_shape(backward.len() - 1, op.dims_of_call(call)?)?;
            let dy = call.input::<f32>(backward.len() - 1)?;
            let dx = call.output::<f32>(0, call.shape(0)?)?;
            dx.fill(0.0);
            op.taps(call, &mut |to, from, weight| dx[from] += weight * dy[to])
        });
    ops.declare::<S>(doc)
        .inputs(inputs[0])
        .shape(|op, facts| {
            let dims = op.dims(facts.dims(0)?, facts.dims(1)?)?;
            facts.set(0, DType::F32, &dims).and_then(|()| facts.set(1, DType::I32, &dims))
        })
        .run(S::forward)
        .gradient_operator(backward, &[InGrad(0)])
}

#[derive(Arguments)]
struct SpatialNarrowAs;

impl Sampling for SpatialNarrowAs {
    fn dims(&self, x: &[Dim], like: &[Dim]) -> Result<Dims> {
        ensure!(x.len() >= 3 && like.len() >= 3, "the shapes are {x:?} and {like:?}, but images are wanted");
        let (planes, old) = x.split_at(x.len() - 2);
        let new = &like[like.len() - 2..];
        let fits =
            old.iter().zip(new).all(|(old, new)| old.known().zip(new.known()).is_none_or(|(old, new)| new <= old));
        ensure!(fits, "an image of {old:?} pixels cannot be narrowed to {new:?}");
        let is_alike = |(own, other): (&Dim, &Dim)| other.may_equal(*own) || other.may_equal(1);
        ensure!(
            x.len() != like.len() || planes.iter().zip(like).all(is_alike),
            "the shapes are {x:?} and {like:?}, but only their heights and widths may differ"
        );
        Ok(planes.iter().chain(new).copied().collect())
    }

    fn taps(&self, call: &Call<'_>, tap: Tap<'_>) -> Result<()> {
        let (old, new) = (call.shape(0)?, call.shape(1)?);
        let (planes, old) = old.split_at(old.len() - 2);
        let new = &new[new.len() - 2..];
        for line in 0..planes.iter().product::<usize>() * new[0] {
            (0..new[1]).for_each(|column| {
                tap(line * new[1] + column, (line / new[0] * old[0] + line % new[0]) * old[1] + column, 1.0)
            });
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct SampleAs;

impl Sampling for SampleAs {
    fn dims(&self, x: &[Dim], labels: &[Dim]) -> Result<Dims> {
        ensure!(
            x.first().is_some_and(|rows| rows.may_equal(labels.volume())),
            "each row of {x:?} needs one label, but there are {labels:?}"
        );
        Ok([Dim::UNKNOWN].iter().chain(&x[1..]).copied().collect())
    }

    fn dims_of_call(&self, call: &Call<'_>) -> Result<Dims> {
        let mut dims = self.dims(call.dims(0)?, call.dims(1)?)?;
        dims[0] = call.integers(1)?.iter().filter(|&&label| label > 0).count().into();
        Ok(dims)
    }

    fn taps(&self, call: &Call<'_>, tap: Tap<'_>) -> Result<()> {
        let width = call.shape(0)?[1..].iter().product::<usize>();
        let labels = call.integers(1)?;
        for (to, from) in (0..labels.len()).filter(|&row| labels[row] > 0).enumerate() {
            (0..width).for_each(|column| tap(to * width + column, from * width + column, 1.0));
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct PSRoIPool {
    #[default(1.0)]
    spatial_scale: f32,
    #[default(1)]
    group_size: usize,
    #[default(1)]
    output_dim: usize,
}

impl Sampling for PSRoIPool {
    fn dims(&self, x: &[Dim], rois: &[Dim]) -> Result<Dims> {
        expect_image(x, 2)?;
        super::boxes::has_image_index(rois, 4)?;
        let bins = [self.output_dim, self.group_size, self.group_size];
        ensure!(x[1].may_equal(bins.volume()), "there are {} channels, but the bins {bins:?} need one each", x[1]);
        Ok(rois[..1].iter().chain(bins.dims()).copied().collect())
    }

    fn taps(&self, call: &Call<'_>, tap: Tap<'_>) -> Result<()> {
        let shape = call.shape(0)?;
        let side = self.group_size;
        for (roi, (image, region)) in indexed_regions(call, 1, 4, shape[0])?.into_iter().enumerate() {
            let span = |axis: usize, bin: usize| {
                let start = region[axis].round() * self.spatial_scale;
                let end = (region[axis + 2].round() + 1.0) * self.spatial_scale;
                let at = |bin: usize| start + bin as f32 * ((end - start).max(0.1) / side as f32);
                (at(bin).floor() as usize).min(shape[3 - axis])..(at(bin + 1).ceil() as usize).min(shape[3 - axis])
            };
            for channel in 0..shape[1] {
                let rows = span(1, channel / side % side);
                let columns = span(0, channel % side);
                let share = 1.0 / (rows.len() * columns.len()) as f32;
                for line in rows.map(|row| (image * shape[1] + channel) * shape[2] + row) {
                    columns.clone().for_each(|column| tap(roi * shape[1] + channel, line * shape[3] + column, share));
                }
            }
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct PoolPointsInterp {
    #[default(1.0)]
    spatial_scale: f32,
}

/// DensePose gives each map this many points, and their first column restarts with each photo of a batch.
const DENSEPOSE_POINTS: usize = 196;

impl Sampling for PoolPointsInterp {
    fn dims(&self, x: &[Dim], points: &[Dim]) -> Result<Dims> {
        expect_image(x, 2)?;
        ensure!(
            points.len() == 2 && points[1].may_equal(3),
            "the points are {points:?}, but rows of map, x and y are wanted"
        );
        Ok([points[0], x[1]][..].into())
    }

    fn taps(&self, call: &Call<'_>, tap: Tap<'_>) -> Result<()> {
        let shape = call.shape(0)?;
        let points = call.input::<f32>(1)?;
        let map = Map { channels: shape[1], size: [shape[2], shape[3]] };
        let by_position = points.shape[0] == DENSEPOSE_POINTS * shape[0];
        for (row, point) in points.chunks(3).enumerate() {
            let image = if by_position { row / DENSEPOSE_POINTS } else { checked_index(point[0] as i64, shape[0])? };
            map.bilinear([point[2], point[1]].map(|at| at * self.spatial_scale), |pixel, weight| {
                (0..map.channels).for_each(|channel| {
                    tap(row * map.channels + channel, (image * map.channels + channel) * map.pixels() + pixel, weight)
                });
            });
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct UpsampleNearest {
    #[default(2)]
    scale: usize,
}

impl UpsampleNearest {
    fn dims(&self, x: &[Dim]) -> Result<Dims> {
        ensure!(
            x.len() >= 3 && self.scale > 0,
            "an image and a positive scale are wanted, but they are {x:?} and {}",
            self.scale
        );
        Ok(x.iter()
            .enumerate()
            .map(|(axis, &size)| if axis + 2 < x.len() { size } else { size * self.scale.into() })
            .collect())
    }

    fn map(&self, old: &[Dim]) -> Result<PixelMap> {
        let planes =
            |dims: &[Dim]| [dims[..dims.len() - 2].volume(), Dim::ONE, dims[dims.len() - 2], dims[dims.len() - 1]];
        let new = self.dims(old)?;
        PixelMap::new(2..4, &planes(old), &planes(&new), |_, index| Some(index / self.scale))
    }
}

pub(crate) fn register(ops: &Registry) {
    const BACKWARD: &[Port<'static>] = &[In(0), In(1), OutGrad(0)];
    declare::<SpatialNarrowAs>(
        ops,
        "Cuts the bottom and the right off `X`, to the size of `like`.",
        ["X, like", "X, like, dY"],
        BACKWARD,
    )
    .shape(|op, facts| facts.set(0, facts.dtype(0)?, op.dims(facts.dims(0)?, facts.dims(1)?)?))
    .run(|op, call| {
        let dims = op.dims_of_call(call)?;
        let mut narrowed = call.tensor(0)?.clone();
        for (axis, size) in dims.iter().enumerate() {
            narrowed = narrowed.narrow(axis, 0, size.known().unwrap_or_default())?;
        }
        Ok(call.output_tensor(0, narrowed.dtype(), dims)?.copy_from(&narrowed)?)
    })
    .onnx(|_, form| {
        let rank = form.dims(1)?.len();
        let starts = form.integers([0, 0]);
        form.set(
            0,
            form.node("Slice", [form.input(0), starts, form.input(1).sizes(rank - 2..rank), form.integers([-2, -1])]),
        )
    })
    .example(|example| example.floats(&[2, 2, 3, 4]).floats(&[2, 1, 2, 3]))
    .example(|example| example.values(&[1, 2, 2], &[1, 2, 3, 4]).floats(&[1, 3, 2, 1]));

    declare::<SampleAs>(ops, "The rows whose label is positive.", ["X, labels", "X, labels, dY"], BACKWARD)
        .onnx(|_, form| {
            let is_kept = form.input(1).cast(DType::I64).reshape([-1]).combine("Greater", form.integers([0]));
            form.set(0, form.input(0).combine("Compress", is_kept).with("axis", 0))
        })
        .example(|example| example.floats(&[4, 2]).values(&[4], &[0, 3, -1, 1]));

    let doc = "R-FCN's pooling: each bin of each box is the average of a channel of its own, which is also listed.";
    declare::<PSRoIPool>(ops, doc, ["X, rois", "X, rois, channels, dY"], &[In(0), In(1), Out(1), OutGrad(0)])
        .outputs("Y, channels")
        .run(|op, call| {
            op.forward(call)?;
            let channels = (0..call.shape(0)?[1] as i32).cycle();
            call.output::<i32>(1, op.dims_of_call(call)?)?
                .iter_mut()
                .zip(channels)
                .for_each(|(slot, channel)| *slot = channel);
            Ok(())
        })
        .example(|example| {
            example.floats(&[1, 4, 4, 5]).values(&[1, 5], &[0f32, 1.0, 0.0, 4.0, 2.0]).with("group_size", 2).outputs(2)
        });

    let doc = "Every channel's bilinear sample at each point. With 196 points for each map, their order names the map.";
    declare::<PoolPointsInterp>(ops, doc, ["X, points", "X, points, dY"], BACKWARD)
        .example(|example| example.floats(&[2, 2, 3, 3]).values(&[2, 3], &[1f32, 0.5, 1.25, 0.0, 2.5, 0.0]));

    ops.declare::<UpsampleNearest>("Repeats each pixel `scale` times in both directions.")
        .shape_from(UpsampleNearest::dims)
        .run(|op, call| {
            let x = call.input::<f32>(0)?;
            let y = call.output::<f32>(0, op.dims(call.dims(0)?)?)?;
            op.map(call.dims(0)?).map(|map| map.apply(&x, y, &0.0))
        })
        .gradient_operator(&[In(0), OutGrad(0)], &[InGrad(0)])
        .onnx(|op, form| {
            let rank = form.dims(0)?.len();
            let scales: Vec<_> = (0..rank).map(|axis| if axis + 2 < rank { 1.0 } else { op.scale as f32 }).collect();
            let resized = form.node("Resize", [form.input(0), form.absent(), form.constant(Tensor::vector(&scales))]);
            form.set(0, resized.with("coordinate_transformation_mode", "asymmetric").with("nearest_mode", "floor"))
        })
        .example(|example| example.floats(&[1, 2, 2, 3]).with("scale", 3));

    ops.declare_as::<UpsampleNearest>("UpsampleNearestGradient", "The sum of each pixel's repeats.")
        .inputs("X, dY")
        .shape_like(&[0])
        .run(|op, call| {
            call.expect_shape(1, op.dims(call.dims(0)?)?)?;
            op.map(call.dims(0)?)?.backward(call, 1, call.dims(0)?)
        });
}
