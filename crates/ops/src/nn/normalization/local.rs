//! Local response normalisation.

use std::ops::Range;

use demitasse_kernels::{Scratch, parallel_chunks_mut, parallel_zip_mut, vectorized};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure};
use demitasse_tensor::{Dim, Extents};

use crate::support::axes::{Order, around};
use crate::support::roles::DeclareRoles;

#[derive(Arguments)]
struct Lrn {
    size: usize,
    #[default(0.0)]
    alpha: f32,
    #[default(0.0)]
    beta: f32,
    #[default(1.0)]
    bias: f32,
    #[default(Order::Nchw)]
    order: Order,
}

/// The channels around each channel. A *row* is a plane, or a pixel if the channels come last.
#[derive(Clone, Copy)]
struct Neighbours {
    channels: usize,
    plane: usize,
    before: usize,
    after: usize,
}

impl Neighbours {
    fn row_length(self) -> usize {
        if self.plane == 1 { self.channels } else { self.plane }
    }

    /// Sets each of `sums`, which are those of `row`, to the sum of `term` over its neighbours in `values`.
    #[inline(always)]
    fn sum(self, row: usize, values: &[f32], term: impl Fn(f32) -> f32, sums: &mut [f32]) {
        let Self { channels, plane, before, after } = self;
        sums.fill(0.0);
        let mut add = |target: Range<usize>, source: usize| {
            sums[target].iter_mut().zip(&values[source..]).for_each(|(sum, &value)| *sum += term(value));
        };
        if plane == 1 {
            (1..=before).for_each(|shift| add(shift..channels, row * channels));
            (0..=after).for_each(|shift| add(0..channels - shift, row * channels + shift));
        } else {
            let channel = row % channels;
            (row - before.min(channel)..=row + after.min(channels - 1 - channel))
                .for_each(|row| add(0..plane, row * plane));
        }
    }
}

impl Lrn {
    /// The neighbours in a window of this operator's size. An even window has its larger half after the channel.
    fn neighbours(&self, shape: &[usize]) -> Result<Neighbours> {
        ensure!(self.size > 0, "the size is 0, but must be positive");
        self.order.split(shape)?;
        let (_, channels, plane) = around(shape, self.order.channel_axis(shape.len()));
        let [before, after] = [(self.size - 1) / 2, self.size / 2].map(|reach| reach.min(channels.saturating_sub(1)));
        Ok(Neighbours { channels, plane, before, after })
    }

    /// `bias + alpha * mean(x²)` for one row.
    #[inline(always)]
    fn scales(&self, neighbours: Neighbours, row: usize, x: &[f32], scales: &mut [f32]) {
        let factor = self.alpha / self.size as f32;
        let bias = self.bias;
        neighbours.sum(row, x, |x| x * x, scales);
        scales.iter_mut().for_each(|scale| *scale = bias + factor * *scale);
    }

    /// Turns each scale into `value / scale ^ beta`. The usual `beta` needs only square roots, which vectorise.
    #[inline(always)]
    fn divide(&self, values: &[f32], scales: &mut [f32]) {
        let pairs = scales.iter_mut().zip(values);
        if self.beta == 0.75 {
            pairs.for_each(|(scale, value)| *scale = value / (scale.sqrt() * scale.sqrt().sqrt()));
        } else {
            pairs.for_each(|(scale, value)| *scale = value * scale.powf(-self.beta));
        }
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let neighbours = self.neighbours(x.shape)?;
        let length = neighbours.row_length().max(1);
        let outputs = (call.output::<f32>(0, x.shape)?, call.optional_output::<f32>(1, x.shape)?);
        parallel_zip_mut(x.len() / length, 16 * length, outputs, |rows, (y, mut scales)| {
            vectorized(
                #[inline(always)]
                || {
                    for (index, (row, y)) in rows.zip(y.chunks_mut(length)).enumerate() {
                        self.scales(neighbours, row, &x, y);
                        if let Some(scales) = &mut scales {
                            scales[index * length..][..length].copy_from_slice(y);
                        }
                        self.divide(&x[row * length..], y);
                    }
                },
            );
        });
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let y = call.input::<f32>(1)?;
        let dy = call.input::<f32>(2)?;
        (1..3).try_for_each(|input| call.expect_shape(input, x.shape))?;
        let neighbours = self.neighbours(x.shape)?;
        let length = neighbours.row_length().max(1);
        let dx = call.output::<f32>(0, x.shape)?;
        let mut ratios = Scratch::<f32>::new(x.len());
        parallel_zip_mut(x.len() / length, 16 * length, (&mut *dx, &mut ratios[..]), |rows, (dx, ratios)| {
            for (row, (dx, ratios)) in rows.zip(dx.chunks_mut(length).zip(ratios.chunks_mut(length))) {
                let (y, dy) = (&y[row * length..], &dy[row * length..]);
                self.scales(neighbours, row, &x, dx);
                for ((ratio, scale), (y, dy)) in ratios.iter_mut().zip(&*dx).zip(y.iter().zip(dy)) {
                    *ratio = dy * y / scale;
                }
                self.divide(dy, dx);
            }
        });
        // A channel reaches the scales of those whose windows hold it, which is its own window mirrored.
        let mirrored = Neighbours { before: neighbours.after, after: neighbours.before, ..neighbours };
        let factor = 2.0 * self.alpha * self.beta / self.size as f32;
        parallel_chunks_mut(dx, length, 8 * length, |rows, dx| {
            let mut sums = Scratch::new(length);
            for (row, dx) in rows.zip(dx.chunks_mut(length)) {
                mirrored.sum(row, &ratios, |ratio| ratio, &mut sums);
                dx.iter_mut()
                    .zip(sums.iter().zip(&x[row * length..]))
                    .for_each(|(dx, (sum, x))| *dx -= factor * x * sum);
            }
        });
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let rank = self.order.split(form.dims(0)?)?.2.len() + 2;
        ensure!(self.size > 0, "the size is 0, but must be positive");
        let x = self.order.to_onnx(form.input(0), rank);
        // Other runtimes accept ONNX's `LRN` only in its usual form.
        let is_usual = rank == 4 && self.size % 2 == 1 && self.alpha > 0.0 && self.beta > 0.0;
        if is_usual {
            let y = x.apply("LRN").with("size", self.size).with("alpha", self.alpha).with("beta", self.beta);
            form.set(0, self.order.restore(y.with("bias", self.bias), rank))?;
            if form.output_count() == 1 {
                return Ok(());
            }
        }
        let squares = x.combine("Mul", x).reshape([0, 0, -1]).combine("Unsqueeze", form.integers([1]));
        let pads = vec![(self.size - 1) / 2, 0, self.size / 2, 0];
        let means = squares.apply("AveragePool").with("kernel_shape", vec![self.size, 1]).with("pads", pads);
        let means = means.with("count_include_pad", 1).reshape_to(x.apply("Shape"));
        let scales = means.combine("Mul", form.scalar(self.alpha)?).combine("Add", form.scalar(self.bias)?);
        if !is_usual {
            form.set(0, self.order.restore(x.combine("Div", scales.combine("Pow", form.scalar(self.beta)?)), rank))?;
        }
        form.set(1, self.order.restore(scales, rank))
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare_as::<Lrn>(
        "LRN",
        "Divides each value by `(bias + alpha * mean(x²)) ^ beta`, over `size` channels around it.",
    )
    .outputs("Y, scale?")
    .auxiliary_outputs()
    .run(Lrn::run)
    .shape_like(&[0, 0])
    .flops(|op, facts| Ok(Dim::from(op.size.saturating_add(2).saturating_mul(2)) * facts.dims(0)?.volume()))
    .gradient_operator(&[In(0), Out(0), OutGrad(0)], &[InGrad(0)])
    .onnx(Lrn::onnx)
    .example(|e| e.floats(&[2, 5, 2, 2]).with("size", 3).with("alpha", 0.5f32).with("beta", 0.75f32).outputs(2))
    .example(|e| {
        let e = e.floats(&[1, 2, 2, 5]).with("order", "NHWC").with("size", 4);
        e.with("alpha", 0.5f32).with("beta", 0.6f32).with("bias", 2.0f32)
    });
    ops.declare_as::<Lrn>("LRNGradient", "The gradient of `LRN`.")
        .inputs("X, Y, dY")
        .outputs("dX")
        .run(Lrn::run_backward)
        .shape_like(&[0]);
}
