//! Cross entropies of probabilities and of logits.

use demitasse_kernels::math::sum;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Example, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::elementwise::activation::softplus;
use crate::nn::softmax::LEAST_PROBABILITY;
use crate::support::indices::Indices;
use crate::support::inputs::expect_count;

#[derive(Arguments)]
struct SigmoidCrossEntropy {
    #[name("log_D_trick")]
    #[default(false)]
    log_d_trick: bool,
    #[default(false)]
    unjoined_lr_loss: bool,
}

/// The number of examples in a tensor of scores. A vector is one example.
fn example_count(dims: &[Dim]) -> Dim {
    if dims.len() > 1 { dims[0] } else { 1.into() }
}

/// The number of examples in the first input, and of classes.
fn examples_and_classes(call: &Call<'_>) -> Result<(usize, usize)> {
    Ok(match call.shape(0)? {
        [examples, classes @ ..] if !classes.is_empty() => (*examples, classes.iter().product()),
        classes => (1, classes.iter().product()),
    })
}

/// The position in the first input of the score of each example's label.
pub(super) fn labelled<'a>(call: &Call<'a>) -> Result<impl Iterator<Item = usize> + use<'a>> {
    let (examples, classes) = examples_and_classes(call)?;
    expect_count(call, 1, examples)?;
    Ok(Indices::below(call, 1, classes)?.iter().enumerate().map(move |(example, label)| example * classes + label))
}

/// The first input with one row for each example.
fn as_rows<'f, 'a>(form: &'f Form<'a>, input: usize) -> Result<Wire<'f, 'a>> {
    Ok(form.input(input).apply("Flatten").with("axis", usize::from(form.dims(0)?.len() > 1)))
}

fn negative_log<'f, 'a>(form: &'f Form<'a>, probabilities: Wire<'f, 'a>) -> Result<Wire<'f, 'a>> {
    Ok(probabilities.combine("Max", form.scalar(LEAST_PROBABILITY)?).apply("Log").apply("Neg"))
}

pub(super) fn sum_last_axis<'f, 'a>(form: &'f Form<'a>, values: Wire<'f, 'a>) -> Wire<'f, 'a> {
    values.combine("ReduceSum", form.integers([-1])).with("keepdims", 0)
}

fn without_last_axis(dims: &[Dim]) -> Dims {
    dims[..dims.len().saturating_sub(1)].into()
}

impl SigmoidCrossEntropy {
    /// Every variant is `a * softplus(logit) - b * logit`, with `a` and `b` linear in the target.
    /// This gives the constant and the slope of each.
    fn coefficients(&self) -> Result<[[f32; 2]; 2]> {
        Ok(match (self.log_d_trick, self.unjoined_lr_loss) {
            (false, false) => [[1.0, 0.0], [0.0, 1.0]],
            (true, false) => [[-1.0, 2.0], [-1.0, 2.0]],
            (false, true) => [[1.0, -1.0], [0.0, 1.0]],
            (true, true) => fail!("log_D_trick and unjoined_lr_loss cannot both be set"),
        })
    }

    /// The size of the logits' last axis, and for each position `a` and `b`, weighted and divided by that size.
    fn terms<'a>(&self, call: &Call<'a>, first: usize) -> Result<(usize, impl Fn(usize) -> [f32; 2] + use<'a>)> {
        let logits = call.input::<f32>(first)?;
        let targets = call.input::<f32>(first + 1)?.data;
        let weights = call.optional_input::<f32>(first + 2)?.map(|weights| weights.data);
        (first + 1..call.input_count()).try_for_each(|input| call.expect_shape(input, logits.shape))?;
        let width = logits.shape.last().copied().unwrap_or(1);
        let coefficients = self.coefficients()?;
        Ok((width, move |at: usize| {
            let scale = weights.map_or(1.0, |weights| weights[at]) / width as f32;
            coefficients.map(|[constant, slope]| scale * (constant + slope * targets[at]))
        }))
    }

    fn forward(&self, call: &Call<'_>) -> Result<()> {
        let logits = call.input::<f32>(0)?;
        let (width, terms) = self.terms(call, 0)?;
        let term = |at: usize| {
            let [a, b] = terms(at);
            let logit = logits[at];
            // Written so that nothing cancels when the logit is large.
            a * softplus(-logit.abs()) + logit * if logit > 0.0 { a - b } else { -b }
        };
        for (row, loss) in call.output::<f32>(0, without_last_axis(call.dims(0)?))?.iter_mut().enumerate() {
            *loss = (row * width..(row + 1) * width).map(term).sum();
        }
        Ok(())
    }

    fn backward(&self, call: &Call<'_>) -> Result<()> {
        let dy = call.input::<f32>(0)?;
        let logits = call.input::<f32>(1)?;
        let (width, terms) = self.terms(call, 1)?;
        expect_count(call, 0, call.shape(1)?.iter().rev().skip(1).product())?;
        for (at, dx) in call.output::<f32>(0, call.shape(1)?)?.iter_mut().enumerate() {
            let [a, b] = terms(at);
            *dx = dy[at / width] * (a / (1.0 + (-logits[at]).exp()) - b);
        }
        Ok(())
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let linear = |[constant, slope]: [f32; 2]| -> Result<_> {
            Ok(form.input(1).combine("Mul", form.scalar(slope)?).combine("Add", form.scalar(constant)?))
        };
        let [a, b] = self.coefficients()?;
        let logits = form.input(0);
        let rank = form.dims(0)?.len();
        let terms =
            linear(a)?.combine("Mul", logits.apply("Softplus")).combine("Sub", linear(b)?.combine("Mul", logits));
        let terms = if form.input_count() > 2 { terms.combine("Mul", form.input(2)) } else { terms };
        if rank == 0 {
            return form.set(0, terms);
        }
        form.set(0, sum_last_axis(form, terms.combine("Div", logits.sizes(rank - 1..rank).cast(DType::F32))))
    }
}

fn register_cross_entropies(ops: &Registry) {
    let per_example = |name, doc| {
        ops.declare_as::<()>(name, doc)
            .inputs("probabilities, labels")
            .shape_from(|(), dims| Ok([example_count(dims)].into_iter().collect()))
            .gradient_operator(&[In(0), In(1), OutGrad(0)], &[InGrad(0)])
    };
    let backward = |name, doc| ops.declare_as::<()>(name, doc).inputs("probabilities, labels, dY").shape_like(&[0]);

    per_example("LabelCrossEntropy", "The negative logarithm of the probability of each example's label.")
        .run(|(), call| {
            let probabilities = call.input::<f32>(0)?;
            let places = labelled(call)?;
            let losses = call.output::<f32>(0, [example_count(call.dims(0)?)])?;
            losses.iter_mut().zip(places).for_each(|(loss, at)| *loss = -floored(probabilities[at]).ln());
            Ok(())
        })
        .onnx(|(), form| {
            let labels = form.input(1).cast(DType::I64).reshape([-1, 1]);
            let picked = as_rows(form, 0)?.combine("GatherElements", labels).with("axis", 1);
            form.set(0, negative_log(form, picked.reshape([-1]))?)
        })
        .example(|example| example.between(&[3, 4], 0.2, 1.0).values(&[3], &[1, 3, 0]));
    backward("LabelCrossEntropyGradient", "The gradient of `LabelCrossEntropy`.").run(|(), call| {
        let probabilities = call.input::<f32>(0)?;
        let dy = call.input::<f32>(2)?;
        expect_count(call, 2, examples_and_classes(call)?.0)?;
        let dx = call.output::<f32>(0, probabilities.shape)?;
        dx.fill(0.0);
        labelled(call)?.zip(dy.data).for_each(|(at, dy)| dx[at] = -dy / floored(probabilities[at]));
        Ok(())
    });

    per_example("CrossEntropy", "The cross entropy of each example, with a distribution as its label.")
        .run(|(), call| {
            let probabilities = call.input::<f32>(0)?;
            let labels = call.input::<f32>(1)?;
            let (examples, classes) = examples_and_classes(call)?;
            expect_count(call, 1, probabilities.len())?;
            for (example, loss) in call.output::<f32>(0, [examples])?.iter_mut().enumerate() {
                let places = example * classes..(example + 1) * classes;
                *loss = places.map(|at| -labels[at] * floored(probabilities[at]).ln()).sum();
            }
            Ok(())
        })
        .onnx(|(), form| {
            form.set(0, sum_last_axis(form, negative_log(form, as_rows(form, 0)?)?.combine("Mul", as_rows(form, 1)?)))
        })
        .example(|example| example.between(&[3, 4], 0.2, 1.0).between(&[3, 4], 0.0, 0.5));
    backward("CrossEntropyGradient", "The gradient of `CrossEntropy`.").run(|(), call| {
        let probabilities = call.input::<f32>(0)?;
        let labels = call.input::<f32>(1)?;
        let dy = call.input::<f32>(2)?;
        let (examples, classes) = examples_and_classes(call)?;
        expect_count(call, 1, probabilities.len())?;
        expect_count(call, 2, examples)?;
        for (at, dx) in call.output::<f32>(0, probabilities.shape)?.iter_mut().enumerate() {
            *dx = -dy[at / classes] * labels[at] / floored(probabilities[at]);
        }
        Ok(())
    });
}

/// Raises a probability to [`LEAST_PROBABILITY`]. Unlike `max`, this keeps a NaN.
fn floored(probability: f32) -> f32 {
    probability.clamp(LEAST_PROBABILITY, f32::INFINITY)
}

fn register_sigmoid_losses(ops: &Registry) {
    let inputs = |example: Example| example.floats(&[2, 3]).between(&[2, 3], 0.0, 1.0);
    let declare = |name: &str, doc, (inputs, gradient_inputs)| {
        ops.declare_as::<SigmoidCrossEntropy>(format!("{name}Gradient"), "The gradient of the loss by the logits.")
            .inputs(gradient_inputs)
            .shape_like(&[1])
            .run(SigmoidCrossEntropy::backward);
        ops.declare_as::<SigmoidCrossEntropy>(name, doc)
            .inputs(inputs)
            .shape_from(|_, dims| Ok(without_last_axis(dims)))
            .run(SigmoidCrossEntropy::forward)
            .onnx(SigmoidCrossEntropy::onnx)
    };
    let doc = "The cross entropy between the sigmoid of `logits` and `targets`, averaged over the last axis.";
    declare("SigmoidCrossEntropyWithLogits", doc, ("logits, targets", "dY, logits, targets"))
        .gradient_operator(&[OutGrad(0), In(0), In(1)], &[InGrad(0)])
        .example(inputs)
        .example(move |example| inputs(example).with("log_D_trick", true))
        .example(move |example| inputs(example).with("unjoined_lr_loss", true));
    let doc = "`SigmoidCrossEntropyWithLogits`, with a weight on each term.";
    declare("WeightedSigmoidCrossEntropyWithLogits", doc, ("logits, targets, weights", "dY, logits, targets, weights"))
        .gradient_operator(&[OutGrad(0), In(0), In(1), In(2)], &[InGrad(0)])
        .example(move |example| inputs(example).floats(&[2, 3]));
}

pub(super) fn register(ops: &Registry) {
    register_cross_entropies(ops);
    register_sigmoid_losses(ops);

    ops.declare_as::<()>("AveragedLoss", "The mean of all elements, as a scalar. It is zero if there are none.")
        .shape_from(|(), _| Ok(Dims::new()))
        .run(|(), call| {
            let losses = call.input::<f32>(0)?;
            call.output_scalar(0, sum(&losses) / losses.len().max(1) as f32)
        })
        .gradient_operator(&[In(0), OutGrad(0)], &[InGrad(0)])
        .onnx(|(), form| form.set(0, form.input(0).apply("ReduceMean").with("keepdims", 0)))
        .example(|example| example.floats(&[2, 3]));
    ops.declare_as::<()>("AveragedLossGradient", "Spreads `dY` evenly over the shape of `X`.")
        .inputs("X, dY")
        .shape_like(&[0])
        .run(|(), call| {
            let dx = call.output::<f32>(0, call.shape(0)?)?;
            dx.fill(call.scalar::<f32>(1)? / dx.len() as f32);
            Ok(())
        });

    let with_pair = |dims: &[Dim]| dims.iter().chain([2usize].dims()).copied().collect::<Dims>();
    ops.declare_as::<()>("MakeTwoClass", "Turns each probability `p` into the pair `1 - p, p`, along a new last axis.")
        .shape_from(move |(), dims| Ok(with_pair(dims)))
        .run(move |(), call| {
            let pairs = call.output::<f32>(0, with_pair(call.dims(0)?))?.as_chunks_mut().0;
            pairs.iter_mut().zip(call.input::<f32>(0)?.data).for_each(|(pair, &p)| *pair = [1.0 - p, p]);
            Ok(())
        })
        .gradient_operator(&[OutGrad(0)], &[InGrad(0)])
        .onnx(|(), form| {
            let yes = form.input(0).combine("Unsqueeze", form.integers([-1]));
            form.set(0, form.scalar(1)?.combine("Sub", yes).combine("Concat", yes).with("axis", -1))
        })
        .example(|example| example.between(&[2, 3], 0.0, 1.0));
    ops.declare_as::<()>("MakeTwoClassGradient", "The second of each pair, less the first.")
        .shape_from(|(), dims| Ok(without_last_axis(dims)))
        .run(|(), call| {
            let dy = call.input::<f32>(0)?;
            ensure!(dy.shape.last() == Some(&2), "{:?} is {}, but pairs are wanted", call.name(0), call.describe(0));
            let dx = call.output::<f32>(0, without_last_axis(call.dims(0)?))?;
            dx.iter_mut().zip(dy.as_chunks().0).for_each(|(dx, [no, yes])| *dx = yes - no);
            Ok(())
        });
}
