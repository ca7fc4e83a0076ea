//! Rectangles of images: the sums over them, and a grid of them.

use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Registry, Result, fail};
use demitasse_tensor::{DType, Dim, Dims};

fn grown(dims: &[Dim]) -> Result<Dims> {
    match *dims {
        [batch, channels, height, width] => Ok([batch, channels, height + Dim::ONE, width + Dim::ONE][..].into()),
        _ => fail!("the shape is {dims:?}, but [batch, channels, height, width] is wanted"),
    }
}

/// Replaces each value of each plane by the sum of those that lie neither below it nor to its right.
fn integrate(planes: &mut [f32], height: usize, width: usize) {
    for plane in planes.chunks_mut((height * width).max(1)) {
        (1..plane.len()).filter(|at| at % width > 0).for_each(|at| plane[at] += plane[at - 1]);
        (width..plane.len()).for_each(|at| plane[at] += plane[at - width]);
    }
}

/// For each value of planes of this size, its place in planes with one more row and column, `margin` from the corner.
fn places(count: usize, [height, width]: [usize; 2], margin: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |at| (at / width + at / (width * height) + margin) * (width + 1) + at % width + margin)
}

fn integral_image(call: &Call<'_>) -> Result<()> {
    let x = call.input::<f32>(0)?;
    let y = call.output::<f32>(0, grown(call.dims(0)?)?)?;
    let [height, width] = [x.shape[2], x.shape[3]];
    y.fill(0.0);
    places(x.len(), [height, width], 1).zip(x.data).for_each(|(place, &x)| y[place] = x);
    integrate(y, height + 1, width + 1);
    Ok(())
}

#[derive(Arguments)]
struct IntegralImageGradient {
    /// Whether the gradient is the true one. Caffe2 sums from the wrong corner, and nets that it saved still get its
    /// result.
    #[default(false)]
    exact: bool,
}

impl IntegralImageGradient {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        call.expect_shape(1, grown(call.dims(0)?)?)?;
        let shape = call.shape(0)?;
        let dy = call.input::<f32>(1)?;
        let dx = call.output::<f32>(0, shape)?;
        let places = places(dx.len(), [shape[2], shape[3]], self.exact.into());
        dx.iter_mut().zip(places).for_each(|(dx, place)| *dx = dy[place]);
        let turn = |dx: &mut [f32]| self.exact.then(|| dx.reverse());
        turn(dx);
        integrate(dx, shape[2], shape[3]);
        turn(dx);
        Ok(())
    }
}

#[derive(Arguments)]
struct RMACRegions {
    #[default(3)]
    scales: usize,
    #[default(0.4)]
    overlap: f32,
}

impl RMACRegions {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        grown(call.dims(0)?)?;
        let &[batch, _, height, width] = call.shape(0)? else { return Ok(()) };
        let (short, excess) = (height.min(width), height.abs_diff(width));
        // The long side gets as many more squares as brings their overlap nearest to the wanted one.
        let miss = |extra: &usize| (1.0 - excess as f32 / (extra * short) as f32 - self.overlap).abs();
        let extra = (1..=6).min_by(|a, b| miss(a).total_cmp(&miss(b))).unwrap_or(1);
        let starts = move |scale: usize, side: usize, size: usize| {
            let gaps = scale - 1 + if size > short { extra } else { 0 };
            (0..gaps + 1).map(move |index| index * (size - side) / gaps.max(1))
        };
        let sides = (1..=self.scales).map(|scale| (scale, 2 * short / (scale + 1))).take_while(|entry| entry.1 > 0);
        let grids = sides.map(|(scale, side)| (side, starts(scale, side, width), starts(scale, side, height)));
        let count = grids.clone().map(|(_, lefts, tops)| lefts.len() * tops.len()).fold(0, usize::saturating_add);
        let regions = (0..batch).flat_map(|image| {
            grids.clone().flat_map(move |(side, lefts, tops)| {
                lefts.flat_map(move |x| tops.clone().map(move |y| [image, x, y, x + side - 1, y + side - 1]))
            })
        });
        let values = call.output::<f32>(0, [batch.saturating_mul(count), 5])?;
        values.iter_mut().zip(regions.flatten()).for_each(|(y, value)| *y = value as f32);
        Ok(())
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<()>(
        "IntegralImage",
        "For each corner between pixels, the sum of those above and to the left of it.",
    )
    .run(|(), call| integral_image(call))
    .shape_from(|(), dims| grown(dims))
    .gradient(|gradient| {
        gradient
            .add("IntegralImageGradient", &[In(0), OutGrad(0)], &[InGrad(0)])?
            .arg
            .push(Argument::new("exact", true));
        Ok(())
    })
    .example(|e| e.floats(&[2, 1, 2, 3]));
    ops.declare::<IntegralImageGradient>("With `exact`, the gradient of `IntegralImage`.")
        .inputs("X, dY")
        .run(IntegralImageGradient::run)
        .shape_like(&[0]);

    ops.declare::<RMACRegions>("Overlapping squares at several scales that cover each image, as regions of interest.")
        .run(RMACRegions::run)
        .shape(|_, facts| facts.set(0, DType::F32, [Dim::UNKNOWN, 5.into()]))
        .no_gradient()
        .example(|e| e.floats(&[2, 1, 4, 6]));
}
