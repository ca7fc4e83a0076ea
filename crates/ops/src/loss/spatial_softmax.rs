//! The loss of semantic segmentation: a softmax and its cross entropy at each pixel.

use demitasse_kernels::{Scratch, parallel_chunks_mut, transpose};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, GradientPorts, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents};

use crate::nn::softmax::{LEAST_PROBABILITY, softmax};
use crate::support::axes::{Order, SCALAR};
use crate::support::inputs::expect_count;

/// The label of a pixel that does not count.
const IGNORED: i32 = -1;

#[derive(Arguments)]
struct SpatialSoftmaxWithLoss {
    #[default(1.0)]
    scale: f32,
    #[default(Order::Nchw)]
    order: Order,
}

struct Pixels<'a> {
    classes: usize,
    per_image: usize,
    labels: &'a [i32],
    weights: Option<&'a [f32]>,
}

impl Pixels<'_> {
    fn weight(&self, pixel: usize) -> f32 {
        if self.labels[pixel] == IGNORED { 0.0 } else { self.weights.map_or(1.0, |weights| weights[pixel]) }
    }

    /// The pixels that count, each with the position of its label's probability.
    fn labelled(&self) -> impl Iterator<Item = (usize, usize)> {
        self.labels.iter().enumerate().filter(|(_, label)| **label != IGNORED).map(|(pixel, &label)| {
            let plane = pixel / self.per_image * self.classes + label as usize;
            (pixel, plane * self.per_image + pixel % self.per_image)
        })
    }

    /// One over the total weight, or zero if nothing counts.
    fn share(&self) -> f32 {
        let total: f64 = (0..self.labels.len()).map(|pixel| f64::from(self.weight(pixel))).sum();
        if total == 0.0 { 0.0 } else { total.recip() as f32 }
    }
}

impl SpatialSoftmaxWithLoss {
    fn check_order(&self) -> Result<()> {
        ensure!(self.order == Order::Nchw, "the order is NHWC, but must be NCHW");
        Ok(())
    }

    fn pixels<'a>(&self, call: &Call<'a>, has_weights: bool) -> Result<Pixels<'a>> {
        self.check_order()?;
        let &[batch, classes, height, width] = call.shape(0)? else {
            fail!("{:?} is {}, but [N, C, H, W] is wanted", call.name(0), call.describe(0))
        };
        call.expect_shape(1, [batch, height, width])?;
        if has_weights {
            expect_count(call, 2, batch * height * width)?;
        }
        let labels = call.input::<i32>(1)?.data;
        if let Some(label) = labels.iter().find(|&&label| !(i64::from(IGNORED)..classes as i64).contains(&label.into()))
        {
            fail!("{:?} holds the label {label}, but there are {classes} classes", call.name(1));
        }
        let weights = has_weights.then(|| call.input::<f32>(2)).transpose()?.map(|weights| weights.data);
        Ok(Pixels { classes, per_image: height * width, labels, weights })
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let pixels = self.pixels(call, call.input_count() == 3)?;
        let probabilities = call.output::<f32>(0, x.shape)?;
        let mut rows = Scratch::new(x.len());
        transpose(&x, probabilities, pixels.classes, pixels.per_image);
        softmax(probabilities, &mut rows, pixels.classes);
        transpose(&rows, probabilities, pixels.per_image, pixels.classes);
        let loss =
            |(pixel, at): (usize, usize)| -probabilities[at].clamp(LEAST_PROBABILITY, 1.0).ln() * pixels.weight(pixel);
        let total = pixels.labelled().map(loss).fold(0.0, |total, loss| total + f64::from(loss));
        call.output_scalar(1, total as f32 * pixels.share())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let last = call.input_count() - 1;
        let pixels = self.pixels(call, call.input_count() == 5)?;
        call.expect_shape(last - 1, call.shape(0)?)?;
        let factor = self.scale * pixels.share() * call.scalar::<f32>(last)?;
        let length = pixels.per_image;
        let dx = call.update::<f32>(last - 1, 0)?;
        pixels.labelled().for_each(|(_, at)| dx[at] -= 1.0);
        parallel_chunks_mut(dx, length, 4 * length, |planes, dx| {
            for (plane, dx) in planes.zip(dx.chunks_mut(length)) {
                let first = plane / pixels.classes * length;
                (first..).zip(dx).for_each(|(pixel, dx)| *dx *= factor * pixels.weight(pixel));
            }
        });
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        self.check_order()?;
        let probabilities = form.input(0).apply("Softmax").with("axis", 1);
        form.set(0, probabilities)?;
        let labels = form.input(1).cast(DType::I64);
        let first_class = form.integers([0]);
        let counts = labels.combine("GreaterOrEqual", first_class).cast(DType::F32);
        let weights = if form.input_count() == 3 { counts.combine("Mul", form.input(2).shaped_as(1)?) } else { counts };
        let classes = labels.combine("Max", first_class).combine("Unsqueeze", form.integers([1]));
        let chosen =
            probabilities.combine("GatherElements", classes).with("axis", 1).combine("Squeeze", form.integers([1]));
        let losses = chosen.combine("Max", form.scalar(LEAST_PROBABILITY)?).apply("Log").apply("Neg");
        let [sum, total] =
            [losses.combine("Mul", weights), weights].map(|all| all.apply("ReduceSum").with("keepdims", 0));
        let zero = form.scalar(0.0)?;
        form.set(1, form.node("Where", [total.combine("Equal", zero), zero, sum.combine("Div", total)]))
    }
}

pub(super) fn register(ops: &Registry) {
    const DOC: &str =
        "`SoftmaxWithLoss` at each pixel. The label -1 is ignored, and `scale` acts on the gradient alone.";
    const LABELS: [i32; 6] = [0, -1, 2, 1, 1, 0];
    ops.declare::<SpatialSoftmaxWithLoss>(DOC)
        .inputs("logits, labels, weights?")
        .outputs("probabilities, loss")
        .run(SpatialSoftmaxWithLoss::run)
        .shape(|_, facts| facts.set_like(0, 0).and_then(|()| facts.set(1, DType::F32, SCALAR)))
        .flops(|_, facts| Ok(Dim::from(3) * facts.dims(0)?.volume()))
        .varying_gradient_operator(
            |_, count| GradientPorts::new((0..count).map(In).chain([Out(0), OutGrad(1)]), [InGrad(0)]),
            |gradient| gradient.input.len().saturating_sub(2),
        )
        .onnx(SpatialSoftmaxWithLoss::onnx)
        .example(|e| e.floats(&[1, 3, 2, 3]).values(&[1, 2, 3], &LABELS).gradient_from(1))
        .example(|e| {
            e.floats(&[2, 3, 1, 3]).values(&[2, 1, 3], &LABELS).between(&[2, 1, 3], 0.1, 2.0).gradient_from(1)
        });
    ops.declare_as::<SpatialSoftmaxWithLoss>(
        "SpatialSoftmaxWithLossGradient",
        "The gradient of the loss at each pixel.",
    )
    .inputs("logits, labels, weights?, probabilities, dloss")
    .outputs("dlogits")
    .run(SpatialSoftmaxWithLoss::run_backward)
    .shape_like(&[0]);
}
