//! The losses of Faster R-CNN, Mask R-CNN and RetinaNet.

use demitasse_runtime::Port::{self, In, InGrad, Out, OutGrad};
use demitasse_runtime::{Arguments, Call, Declare, Example, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Extents};

use crate::elementwise::activation::{sigmoid, softplus};
use crate::support::axes::SCALAR;
use crate::support::indices::checked_index;
use demitasse_runtime::onnx::{Form, Wire};

/// A callback that takes an element of the first input, a term of the loss, and that term's derivative by the element.
type Term<'a> = &'a mut dyn FnMut(usize, f32, f32);

/// Declares a scalar loss and its gradient by the first input, both from the terms that `terms` lists.
fn loss<'r, A: Arguments>(
    ops: &'r Registry,
    (name, doc): (&str, &'static str),
    (inputs, backward_inputs): (&'static str, &'static str),
    backward: &'static [Port<'static>],
    terms: fn(&A, &Call<'_>, Term<'_>) -> Result<()>,
) -> Declare<'r, A> {
    ops.declare_as::<A>(format!("{name}Gradient"), "The gradient of the loss of that name by its first input.")
        .inputs(backward_inputs)
        .shape_like(&[0])
        .run(move |op, call| {
            let dy = call.scalar::<f32>(backward.len() - 1)?;
            let dx = call.output::<f32>(0, call.shape(0)?)?;
            dx.fill(0.0);
            terms(op, call, &mut |index, _, slope| dx[index] += dy * slope)
        });
    ops.declare_as::<A>(name, doc)
        .inputs(inputs)
        .outputs("loss")
        .shape(|_, facts| facts.set(0, DType::F32, SCALAR).and_then(|()| facts.set_like(1, 0)))
        .run(move |op, call| total(op, call, terms))
        .gradient_operator(backward, &[InGrad(0)])
}

fn total<A>(op: &A, call: &Call<'_>, terms: fn(&A, &Call<'_>, Term<'_>) -> Result<()>) -> Result<()> {
    let mut sum = 0.0;
    terms(op, call, &mut |_, term, _| sum += f64::from(term))?;
    call.output_scalar(0, sum as f32)
}

#[derive(Arguments)]
struct Smooth {
    #[default(1.0)]
    beta: f32,
    #[default(1.0)]
    scale: f32,
}

impl Smooth {
    fn on_device(&self, kind: &str, form: &Form<'_>) -> Result<()> {
        form.set(0, form.node(kind, form.inputs()).with("beta", self.beta).with("scale", self.scale))
    }

    /// The loss and its derivative. The loss is quadratic within `beta` of zero, and linear beyond.
    fn of(&self, error: f32) -> (f32, f32) {
        if error.abs() < self.beta {
            (0.5 * error * error / self.beta, error / self.beta)
        } else {
            (error.abs() - 0.5 * self.beta, error.signum())
        }
    }

    fn dense(&self, call: &Call<'_>, term: Term<'_>) -> Result<()> {
        let [found, wanted, inside, outside] = [0, 1, 2, 3].map(|input| {
            ensure!(call.dims(input)?.volume() == call.dims(0)?.volume(), "all four inputs must have as many elements");
            call.input::<f32>(input)
        });
        let (found, wanted, inside, outside) = (found?, wanted?, inside?, outside?);
        let share = self.scale / found.shape.first().map_or(1.0, |&rows| rows as f32);
        for index in 0..found.len() {
            let (value, slope) = self.of(inside[index] * (found[index] - wanted[index]));
            let weight = share * outside[index];
            term(index, weight * value, weight * inside[index] * slope);
        }
        Ok(())
    }

    fn selected(&self, call: &Call<'_>, term: Term<'_>) -> Result<()> {
        let found = call.input::<f32>(0)?;
        let wanted = call.input::<f32>(1)?;
        let locations = call.input::<f32>(2)?;
        ensure!(found.shape.len() == 4, "the predictions must be [batch, channels, height, width]");
        ensure!(
            wanted.len() == locations.len() && wanted.len() % 4 == 0,
            "the targets and their locations must both be [count, 4]"
        );
        let weight = self.scale / call.scalar::<f32>(3)?.max(1.0);
        for (position, wanted) in wanted.iter().enumerate() {
            let at = |axis: usize| {
                locations[position / 4 * 4 + axis] as i64 + if axis == 1 { position as i64 % 4 } else { 0 }
            };
            let index = (0..4).try_fold(0, |index, axis| {
                checked_index(at(axis), found.shape[axis]).map(|at| index * found.shape[axis] + at)
            })?;
            let (value, slope) = self.of(found[index] - wanted);
            term(index, weight * value, weight * slope);
        }
        Ok(())
    }
}

#[derive(Arguments)]
struct SigmoidLoss {
    #[default(1.0)]
    scale: f32,
    #[default(true)]
    normalize: bool,
}

fn cross_entropy(op: &SigmoidLoss, call: &Call<'_>, term: Term<'_>) -> Result<()> {
    let logits = call.input::<f32>(0)?;
    let targets = call.integers(1)?;
    ensure!(logits.len() == targets.len(), "there are {} targets for {} logits", targets.len(), logits.len());
    let counted = || targets.iter().enumerate().filter(|(_, target)| **target != -1);
    let weight = op.scale / if op.normalize { counted().count() as f32 } else { 1.0 };
    for (index, &target) in counted() {
        let x = logits[index];
        let target = target as f32;
        term(index, weight * (softplus(x) - x * target), weight * (sigmoid(x) - target));
    }
    Ok(())
}

/// Maps that hold, at each pixel, `num_classes` channels for each anchor.
#[derive(Arguments)]
struct Classes {
    num_classes: Option<usize>,
}

/// The number of classes in COCO, without and with the background.
const DEFAULT_CLASSES: [usize; 2] = [80, 81];

impl Classes {
    fn count(&self, dims: &[Dim], with_background: bool) -> Result<usize> {
        let classes = self.num_classes.unwrap_or(DEFAULT_CLASSES[usize::from(with_background)]);
        let fits = classes > 0 && dims.len() == 4 && dims[1].known().is_none_or(|channels| channels % classes == 0);
        ensure!(fits, "the shape is {dims:?}, but [batch, anchors * {classes}, height, width] is wanted");
        Ok(classes)
    }

    /// The shape of the first input in which each anchor of each image is an image, with a channel for each class.
    fn grouped_shape<'f, 'a>(&self, form: &'f Form<'a>) -> Result<Wire<'f, 'a>> {
        let classes = self.count(form.dims(0)?, true)? as i64;
        Ok(form.integers([-1, classes]).combine("Concat", form.input(0).sizes(2..4)).with("axis", 0))
    }

    /// For each anchor at each pixel, in the order of the labels, the indices of its classes in the first input.
    fn cells(
        &self,
        call: &Call<'_>,
        with_background: bool,
    ) -> Result<impl ExactSizeIterator<Item = impl Iterator<Item = usize> + Clone>> {
        let classes = self.count(call.dims(0)?, with_background)?;
        let shape = call.shape(0)?;
        let pixels = shape[2] * shape[3];
        let cell = move |cell: usize| {
            (0..classes).map(move |class| (cell / pixels * classes + class) * pixels + cell % pixels)
        };
        Ok((0..shape[0] * shape[1] / classes * pixels).map(cell))
    }

    fn softmax(&self, call: &Call<'_>, output: usize) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let y = call.output::<f32>(output, call.shape(0)?)?;
        for cell in self.cells(call, true)? {
            let total = log_sum_exp(&x, cell.clone());
            cell.for_each(|index| y[index] = (x[index] - total).exp());
        }
        Ok(())
    }
}

fn log_sum_exp(values: &[f32], indices: impl Iterator<Item = usize> + Clone) -> f32 {
    let largest = indices.clone().map(|index| values[index]).fold(f32::MIN, f32::max);
    largest + indices.map(|index| (values[index] - largest).exp()).sum::<f32>().ln()
}

#[derive(Arguments)]
struct Focal {
    #[flatten]
    classes: Classes,
    #[default(1.0)]
    scale: f32,
    #[default(1.0)]
    gamma: f32,
    #[default(0.25)]
    alpha: f32,
}

impl Focal {
    fn node<'f, 'a>(&self, kind: &str, form: &'f Form<'a>, with_background: bool) -> Result<Wire<'f, 'a>> {
        let classes = self.classes.count(form.dims(0)?, with_background)?;
        let node = form.node(kind, form.inputs()).with("classes", classes).with("scale", self.scale);
        Ok(node.with("gamma", self.gamma).with("alpha", self.alpha))
    }

    /// The loss for a right answer with this log-probability `log p`, and its derivative by that logarithm.
    fn of(&self, log: f32, is_object: bool, normalizer: f32) -> (f32, f32) {
        let weight = self.scale * if is_object { self.alpha } else { 1.0 - self.alpha } / normalizer.max(1.0);
        let miss = -log.exp_m1();
        let focus = weight * miss.powf(self.gamma);
        (-focus * log, if miss > 0.0 { focus * (self.gamma * log * log.exp() / miss - 1.0) } else { -focus })
    }

    /// Each cell with its label, except those labelled -1.
    fn labelled(
        &self,
        call: &Call<'_>,
        with_background: bool,
    ) -> Result<impl Iterator<Item = (impl Iterator<Item = usize> + Clone, i64)>> {
        let cells = self.classes.cells(call, with_background)?;
        let labels = call.integers(1)?.into_owned();
        ensure!(labels.len() == cells.len(), "there are {} labels, but {} anchors", labels.len(), cells.len());
        Ok(cells.zip(labels).filter(|(_, label)| *label >= 0))
    }

    fn sigmoid(&self, call: &Call<'_>, term: Term<'_>) -> Result<()> {
        let logits = call.input::<f32>(0)?;
        let normalizer = call.scalar::<f32>(2)?;
        for (cell, label) in self.labelled(call, false)? {
            for (class, index) in (1..).zip(cell) {
                let sign = if class == label { 1.0 } else { -1.0 };
                let (value, slope) = self.of(-softplus(-sign * logits[index]), class == label, normalizer);
                term(index, value, slope * sign * sigmoid(-sign * logits[index]));
            }
        }
        Ok(())
    }

    fn softmax(&self, call: &Call<'_>, term: Term<'_>) -> Result<()> {
        let logits = call.input::<f32>(0)?;
        let normalizer = call.scalar::<f32>(2)?;
        for (cell, label) in self.labelled(call, true)? {
            let Some(right) = cell.clone().nth(label as usize) else { fail!("the label {label} is no class") };
            let total = log_sum_exp(&logits, cell.clone());
            let (value, slope) = self.of(logits[right] - total, label > 0, normalizer);
            term(right, value, slope);
            cell.for_each(|index| term(index, 0.0, -slope * (logits[index] - total).exp()));
        }
        Ok(())
    }
}

pub(crate) fn register(ops: &Registry) {
    const FOUR: &[Port<'static>] = &[In(0), In(1), In(2), In(3), OutGrad(0)];
    let about =
        ("SmoothL1Loss", "Huber's loss of `inside * (X - target)`, times `outside`, summed and divided by the rows.");
    loss(ops, about, ("X, target, inside, outside", "X, target, inside, outside, dloss"), FOUR, Smooth::dense)
        .device(|op, form| op.on_device("SmoothL1Loss", form))
        .example(|example| {
            (0..4).fold(example, |example, _| example.floats(&[2, 3])).with("beta", 0.7).with("scale", 2)
        });

    let about = ("SelectSmoothL1Loss", "Huber's loss of four channels at each location, divided by `normalizer`.");
    loss(
        ops,
        about,
        ("X, target, locations, normalizer", "X, target, locations, normalizer, dloss"),
        FOUR,
        Smooth::selected,
    )
    .device(|op, form| op.on_device("SelectSmoothL1Loss", form))
    .example(|example| {
        example
            .floats(&[1, 8, 2, 2])
            .floats(&[2, 4])
            .values(&[2, 4], &[0f32, 4.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0])
            .values(&[], &[2f32])
    });

    let about = (
        "SigmoidCrossEntropyLoss",
        "The cross-entropy of logits, summed or averaged over the targets that are not -1.",
    );
    loss(ops, about, ("X, targets", "X, targets, dloss"), &[In(0), In(1), OutGrad(0)], cross_entropy)
        .device(|op, form| {
            let node = form.node("SigmoidCrossEntropyLoss", form.inputs());
            form.set(0, node.with("scale", op.scale).with("normalize", op.normalize))
        })
        .example(|example| example.floats(&[2, 2]).values(&[2, 2], &[1, -1, 0, 1]));

    let anchors = |example: Example| {
        example
            .floats(&[1, 6, 1, 2])
            .values(&[1, 2, 1, 2], &[2, 0, -1, 1])
            .values(&[], &[2f32])
            .with("num_classes", 3)
            .with("gamma", 2)
    };
    let about = ("SigmoidFocalLoss", "RetinaNet's loss, with a sigmoid for each class. The label 0 is the background.");
    let inputs = ("X, labels, normalizer", "X, labels, normalizer, dloss");
    loss(ops, about, inputs, &[In(0), In(1), In(2), OutGrad(0)], Focal::sigmoid)
        .device(|op, form| form.set(0, op.node("SigmoidFocalLoss", form, false)?))
        .example(anchors);

    let about = ("SoftmaxFocalLoss", "RetinaNet's loss, with a softmax over the classes and the background.");
    let inputs = ("X, labels, normalizer", "X, labels, normalizer, probabilities, dloss");
    loss(ops, about, inputs, &[In(0), In(1), In(2), Out(1), OutGrad(0)], Focal::softmax)
        .outputs("loss, probabilities")
        .run(|op, call| total(op, call, Focal::softmax).and_then(|()| op.classes.softmax(call, 1)))
        .device(|op, form| {
            // A negative label marks an anchor that is left out.
            form.indices_within(1, op.classes.count(form.dims(0)?, true)?.into(), true);
            form.set_all(op.node("SoftmaxFocalLoss", form, true)?.outputs(2))
        })
        .example(move |example| anchors(example).outputs(2));

    ops.declare_as::<Classes>(
        "GroupSpatialSoftmax",
        "The softmax over each anchor's `num_classes` channels at each pixel.",
    )
    .shape_like(&[0])
    .run(|op, call| op.softmax(call, 0))
    .gradient_operator(&[Out(0), OutGrad(0)], &[InGrad(0)])
    .onnx(|op, form| {
        let x = form.input(0);
        let grouped = x.combine("Reshape", op.grouped_shape(form)?);
        form.set(0, grouped.apply("Softmax").with("axis", 1).reshape_to(x.apply("Shape")))
    })
    .example(|example| example.floats(&[2, 4, 1, 3]).with("num_classes", 2));

    ops.declare_as::<Classes>("GroupSpatialSoftmaxGradient", "The gradient of `GroupSpatialSoftmax`.")
        .inputs("Y, dY")
        .shape_like(&[0])
        .device(|op, form| {
            let [y, dy] = [0, 1].map(|input| form.input(input));
            let grouped = op.grouped_shape(form)?;
            let dx = y.reshape_to(grouped).combine("SoftmaxGradient", dy.reshape_to(grouped)).with("axis", 1);
            form.set(0, dx.reshape_to(y.apply("Shape")))
        })
        .run(|op, call| {
            call.expect_shape(1, call.dims(0)?)?;
            let y = call.input::<f32>(0)?;
            let dy = call.input::<f32>(1)?;
            let dx = call.output::<f32>(0, call.shape(0)?)?;
            for cell in op.cells(call, true)? {
                let mean: f32 = cell.clone().map(|index| y[index] * dy[index]).sum();
                cell.for_each(|index| dx[index] = y[index] * (dy[index] - mean));
            }
            Ok(())
        });
}
