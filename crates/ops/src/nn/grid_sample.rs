//! ONNX's `GridSample`: the values of an image at the points that a grid lists, for any number of spatial axes.

use std::ops::Range;

use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{Dim, Dims, Number};
use smallvec::{SmallVec, smallvec};

use crate::support::imported::declare_onnx;
use crate::support::wide::widened;

/// The parameter of the cubic kernel.
const CUBIC: f64 = -0.75;

/// The most taps that are held at once. Each channel reads them all, so they should stay in the cache.
const MAX_TAPS: usize = 1 << 15;

#[derive(Clone, Copy)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

#[derive(Arguments)]
struct GridSample {
    /// "linear", "nearest" or "cubic".
    #[default("linear")]
    mode: String,
    /// "zeros", "border" or "reflection".
    #[default("zeros")]
    padding_mode: String,
    /// Whether -1 and 1 are the centres of the outermost pixels. Otherwise they are their outer edges.
    #[default(false)]
    align_corners: bool,
    /// Whether the grid counts pixels, in place of going from -1 to 1. A deformable convolution stays exact that way.
    #[default(false)]
    in_pixels: bool,
}

/// Finds the pixels that a point blends.
struct Sampler<'a> {
    mode: Mode,
    padding: Padding,
    aligns_corners: bool,
    in_pixels: bool,
    /// The image's spatial sizes, none of them zero.
    sizes: &'a [usize],
}

impl Sampler<'_> {
    /// Brings a position on an axis into the image, unless the padding is zeros.
    fn padded(&self, position: f64, size: usize) -> f64 {
        let last = (size - 1) as f64;
        let margin = if self.aligns_corners { 0.0 } else { 0.5 };
        let span = last + 2.0 * margin;
        match self.padding {
            Padding::Zeros => position,
            Padding::Reflection if span > 0.0 => {
                let phase = (position + margin).rem_euclid(2.0 * span);
                (span - (phase - span).abs() - margin).clamp(0.0, last)
            }
            _ => position.clamp(0.0, last),
        }
    }

    /// The positions on one axis that a coordinate blends, with their weights. Those in the zeros are left out.
    fn taps_along<T: Number>(&self, coordinate: T, size: usize) -> SmallVec<[(usize, f64); 4]> {
        // This is rounded to the image's type, in which other runtimes decide which pixel is the nearest.
        let [one, two, length] = [1, 2, size as i64].map(T::from_i64);
        let position = if self.in_pixels {
            coordinate
        } else if self.aligns_corners {
            coordinate.plus(one).over(two).times(length.minus(one))
        } else {
            coordinate.plus(one).times(length).minus(one).over(two)
        };
        let position = position.to_f64();
        if position.is_nan() {
            return smallvec![(0, f64::NAN)];
        }
        let taps: SmallVec<[(f64, f64); 4]> = match self.mode {
            Mode::Nearest => smallvec![(self.padded(position, size).round_ties_even(), 1.0)],
            Mode::Linear => {
                let position = self.padded(position, size);
                let low = position.floor();
                smallvec![(low, 1.0 - (position - low)), (low + 1.0, position - low)]
            }
            Mode::Cubic => {
                let pixels = [-1.0, 0.0, 1.0, 2.0].map(|offset| position.floor() + offset);
                pixels.map(|pixel| (self.padded(pixel, size), cubic((position - pixel).abs()))).into()
            }
        };
        let inside = taps.into_iter().filter(|(pixel, _)| (0.0..size as f64).contains(pixel));
        inside.map(|(pixel, weight)| (pixel as usize, weight)).collect()
    }

    /// Appends the taps of one point, whose coordinates start with the last axis.
    fn add_taps<T: Number>(&self, point: &[T], taps: &mut Vec<(usize, T)>) {
        let start = taps.len();
        taps.push((0, T::from_i64(1)));
        for (&coordinate, &size) in point.iter().rev().zip(self.sizes) {
            let along = self.taps_along(coordinate, size);
            let end = taps.len();
            for index in start..end {
                let (outer, share) = taps[index];
                taps.extend(
                    along.iter().map(|&(pixel, weight)| (outer * size + pixel, share.times(T::from_f64(weight)))),
                );
            }
            taps.drain(start..end);
        }
    }

    /// Samples whole planes of one image at all the points of its grid.
    fn sample<T: Number>(&self, planes: &[T], grid: &[T], output: &mut [T]) {
        let points = grid.len() / self.sizes.len();
        let pixels = self.sizes.iter().product();
        let mut taps = Vec::new();
        let mut spans = Vec::<Range<usize>>::new();
        for (index, point) in grid.chunks(self.sizes.len()).enumerate() {
            let start = taps.len();
            self.add_taps(point, &mut taps);
            spans.push(start..taps.len());
            if taps.len() < MAX_TAPS && index + 1 < points {
                continue;
            }
            for (plane, output) in planes.chunks(pixels).zip(output.chunks_mut(points)) {
                for (value, span) in output[index + 1 - spans.len()..].iter_mut().zip(&spans) {
                    let terms = taps[span.clone()].iter().map(|&(pixel, weight)| weight.times(plane[pixel]));
                    *value = terms.fold(T::default(), T::plus);
                }
            }
            taps.clear();
            spans.clear();
        }
    }
}

/// The weight of a pixel at this distance, which is at most 2.
fn cubic(distance: f64) -> f64 {
    if distance <= 1.0 {
        ((CUBIC + 2.0) * distance - (CUBIC + 3.0)) * distance * distance + 1.0
    } else {
        CUBIC * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
    }
}

impl GridSample {
    fn sampler<'a>(&self, sizes: &'a [usize]) -> Result<Sampler<'a>> {
        // Before operator set 20, the names began with "bi".
        let mode = match self.mode.trim_start_matches("bi") {
            "nearest" => Mode::Nearest,
            "linear" => Mode::Linear,
            "cubic" => Mode::Cubic,
            _ => fail!("the mode is {:?}, but linear, nearest or cubic is wanted", self.mode),
        };
        let padding = match self.padding_mode.as_str() {
            "zeros" => Padding::Zeros,
            "border" => Padding::Border,
            "reflection" => Padding::Reflection,
            other => fail!("the padding is {other:?}, but zeros, border or reflection is wanted"),
        };
        Ok(Sampler { mode, padding, aligns_corners: self.align_corners, in_pixels: self.in_pixels, sizes })
    }

    fn output_dims(&self, image: &[Dim], grid: &[Dim]) -> Result<Dims> {
        self.sampler(&[])?;
        let rank = image.len();
        let fits = rank > 2 && grid.len() == rank && grid[0].may_equal(image[0]) && grid[rank - 1].may_equal(rank - 2);
        ensure!(fits, "the grid {grid:?} must list, for each image of {image:?}, points with a value for each axis");
        Ok(image[..2].iter().chain(&grid[1..rank - 1]).copied().collect())
    }

    fn run<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let output = call.output::<T>(0, self.output_dims(call.dims(0)?, call.dims(1)?)?)?;
        let x = call.input::<T>(0)?;
        ensure!(call.dtype(1)?.is_float(), "the grid is {}, but floats are wanted", call.describe(1));
        let grid = widened::<T>(call, 1)?;
        let grid = grid.as_slice::<T>()?;
        if output.is_empty() {
            return Ok(());
        }
        ensure!(!x.is_empty(), "the image {:?} has no pixel to sample", x.shape);
        let sampler = self.sampler(&x.shape[2..])?;
        let channels = x.shape[1];
        let pixels = x.len() / (x.shape[0] * channels);
        let points = output.len() / (x.shape[0] * channels);
        let grid_length = grid.len() / x.shape[0];
        // A task takes whole planes, and finds the taps once for all that it has of one image.
        parallel_chunks_mut(output, points, 16 * points, |planes, mut output| {
            let mut first = planes.start;
            while first < planes.end {
                let image = first / channels;
                let end = planes.end.min((image + 1) * channels);
                let (own, rest) = output.split_at_mut((end - first) * points);
                sampler.sample(&x[first * pixels..end * pixels], &grid[image * grid_length..][..grid_length], own);
                output = rest;
                first = end;
            }
        });
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let rank = form.dims(0)?.len() as i64;
        if rank != 4 {
            form.require_opset(20, "sampling other than in two dimensions")?;
        }
        let mode = match self.sampler(&[])?.mode {
            Mode::Nearest => "nearest",
            Mode::Linear => "bilinear",
            Mode::Cubic => "bicubic",
        };
        let mut grid = form.input(1);
        if self.in_pixels {
            let sizes =
                form.input(0).apply("Shape").combine("Gather", form.integers((2..rank).rev())).cast(form.dtype(1)?);
            let one = form.scalar(1.0)?;
            grid = if self.align_corners { (grid + grid) / (sizes - one) } else { (grid + grid + one) / sizes } - one;
        }
        let sampled = form.node("GridSample", [form.input(0), grid]).with("mode", mode);
        form.set(0, sampled.with("padding_mode", self.padding_mode.as_str()).with("align_corners", self.align_corners))
    }
}

pub(super) fn register(ops: &Registry) {
    let inputs = |example: demitasse_runtime::Example| example.floats(&[2, 3, 4, 5]).between(&[2, 3, 4, 2], -1.4, 1.4);
    declare_onnx::<GridSample>(ops, "GridSample", "X, grid")
        .shape(|op, facts| facts.set(0, facts.dtype(0)?, op.output_dims(facts.dims(0)?, facts.dims(1)?)?))
        .run(|op, call| by_dtype!(call, 0, [f32, f64], T => op.run::<T>(call)))
        .onnx(GridSample::onnx)
        .example(inputs)
        .example(move |e| inputs(e).with("in_pixels", true))
        .example(move |e| inputs(e).with("mode", "nearest").with("padding_mode", "border").with("align_corners", true))
        .example(move |e| inputs(e).with("mode", "cubic").with("padding_mode", "reflection"));
}
