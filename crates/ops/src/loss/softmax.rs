//! Softmax with the cross-entropy loss.

use demitasse_kernels::{math, parallel_chunks_mut};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, GradientPorts, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Extents};

use crate::linalg::matmul::{as_matrix, flattened};
use crate::nn::softmax::{LEAST_PROBABILITY, softmax, softmax_form};
use crate::support::axes::rows_from;

#[derive(Arguments)]
struct SoftmaxWithLoss {
    #[default(1)]
    axis: i64,
    #[default(1.0)]
    scale: f32,
    #[default(false)]
    label_prob: bool,
    #[default(false)]
    average_by_batch_size: bool,
}

enum Labels<'a> {
    Classes(&'a [i32]),
    Probabilities(&'a [f32]),
}

/// The checked labels and weights of a loss.
struct Targets<'a> {
    classes: usize,
    labels: Labels<'a>,
    weights: Option<&'a [f32]>,
    /// The factor on the weighted sum of the rows' losses.
    factor: f32,
}

impl Targets<'_> {
    fn weight(&self, row: usize) -> f32 {
        self.weights.map_or(1.0, |weights| weights[row])
    }
}

impl SoftmaxWithLoss {
    fn targets<'a>(&self, call: &Call<'a>, has_weights: bool) -> Result<Targets<'a>> {
        let (rows, classes) = rows_from(call.shape(0)?, self.axis)?;
        let expect_count = |input: usize, wanted: usize| {
            let name = call.name(input);
            let found = call.tensor(input)?.len();
            ensure!(found == wanted, "{name:?} has {found} values, but {rows} rows of {classes} classes need {wanted}");
            Ok(())
        };
        expect_count(1, if self.label_prob { rows * classes } else { rows })?;
        let labels = if self.label_prob {
            Labels::Probabilities(call.input(1)?.data)
        } else {
            let labels = call.input::<i32>(1)?.data;
            for (row, &label) in labels.iter().enumerate() {
                let exists = usize::try_from(label).is_ok_and(|label| label < classes);
                ensure!(exists, "label {row} in {:?} is {label}, but there are {classes} classes", call.name(1));
            }
            Labels::Classes(labels)
        };
        let weights = has_weights.then(|| expect_count(2, rows).and_then(|()| call.input::<f32>(2))).transpose()?;
        let total = weights.as_ref().map_or(rows as f32, |weights| math::sum(weights));
        let divisor = if self.average_by_batch_size { rows as f32 } else { total };
        let factor = if total == 0.0 { 0.0 } else { self.scale / divisor };
        Ok(Targets { classes, labels, weights: weights.map(|weights| weights.data), factor })
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let targets = self.targets(call, call.input_count() == 3)?;
        let classes = targets.classes;
        let probabilities = call.output::<f32>(0, x.shape)?;
        softmax(&x, probabilities, classes);
        let mut total = 0.0;
        for (row, (x, probabilities)) in x.chunks(classes.max(1)).zip(probabilities.chunks(classes.max(1))).enumerate()
        {
            let loss = match targets.labels {
                // The largest probability cannot underflow, so this form of the logarithm stays exact.
                Labels::Classes(labels) => math::max(x) - x[labels[row] as usize] - math::max(probabilities).ln(),
                Labels::Probabilities(labels) => {
                    let labels = &labels[row * classes..][..classes];
                    let sum = math::sum(labels);
                    ensure!(
                        labels.iter().all(|&label| label >= 0.0) && (sum - 1.0).abs() < 1e-5,
                        "row {row} of {:?} sums to {sum}, but probabilities are wanted: not negative, with the sum 1",
                        call.name(1)
                    );
                    let logarithms = probabilities.iter().map(|p| p.clamp(LEAST_PROBABILITY, 1.0).ln());
                    -labels.iter().zip(logarithms).map(|(label, logarithm)| label * logarithm).sum::<f32>()
                }
            };
            total += f64::from(loss * targets.weight(row));
        }
        call.output::<f32>(1, [0_usize; 0])?[0] = total as f32 * targets.factor;
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let last = call.input_count() - 1;
        let targets = self.targets(call, call.input_count() == 5)?;
        call.expect_shape(last - 1, call.shape(0)?)?;
        let probabilities = call.input::<f32>(last - 1)?;
        let factor = targets.factor * call.scalar::<f32>(last)?;
        let classes = targets.classes;
        parallel_chunks_mut(call.output::<f32>(0, probabilities.shape)?, classes, 2 * classes, |rows, dx| {
            for (row, dx) in rows.zip(dx.chunks_mut(classes)) {
                dx.copy_from_slice(&probabilities[row * classes..][..classes]);
                match targets.labels {
                    Labels::Classes(labels) => dx[labels[row] as usize] -= 1.0,
                    Labels::Probabilities(labels) => math::axpy(-1.0, &labels[row * classes..][..classes], dx),
                }
                let factor = factor * targets.weight(row);
                dx.iter_mut().for_each(|dx| *dx *= factor);
            }
        });
        Ok(())
    }

    /// The labels, for a form that takes one class for each row.
    fn classes<'f, 'a>(&self, form: &'f Form<'a>) -> Result<Wire<'f, 'a>> {
        let [rows, classes] = as_matrix(form.dims(0)?, self.axis, false)?;
        let fits = !self.label_prob && form.dtype(1)? == DType::I32 && form.dims(1)?.volume() == rows;
        ensure!(fits, "the labels are no class for each row");
        Ok(form.indices(1, classes))
    }

    fn with_options<'f, 'a>(&self, node: Wire<'f, 'a>) -> Wire<'f, 'a> {
        node.with("scale", self.scale).with("by_batch", self.average_by_batch_size)
    }

    fn on_device(&self, form: &Form<'_>) -> Result<()> {
        let labels = self.classes(form)?;
        let inputs = [flattened(form, 0, self.axis)?, labels, form.input(2)];
        let results = self.with_options(form.node("CrossEntropy", inputs)).outputs(2);
        form.set(0, self.unflattened(form, results[0])?)?;
        form.set(1, results[1])
    }

    fn backward_on_device(&self, form: &Form<'_>) -> Result<()> {
        let labels = self.classes(form)?;
        let last = form.input_count() - 1;
        let weights = if last == 4 { form.input(2) } else { form.absent() };
        let inputs = [flattened(form, last - 1, self.axis)?, labels, form.input(last), weights];
        form.set(0, self.unflattened(form, self.with_options(form.node("CrossEntropyGradient", inputs)))?)
    }

    /// Gives a matrix the shape of the logits.
    fn unflattened<'f, 'a>(&self, form: &'f Form<'a>, matrix: Wire<'f, 'a>) -> Result<Wire<'f, 'a>> {
        let is_matrix = form.dims(0)?.len() == 2 && self.axis == 1;
        Ok(if is_matrix { matrix } else { matrix.reshape_to(form.input(0).apply("Shape")) })
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        form.set(0, softmax_form(form, self.axis)?)?;
        let logarithms = flattened(form, 0, self.axis)?.apply("LogSoftmax").with("axis", -1);
        let terms = if self.label_prob {
            let labels = form.input(1).reshape_to(logarithms.apply("Shape"));
            logarithms.combine("Max", form.scalar(LEAST_PROBABILITY.ln())?).combine("Mul", labels)
        } else {
            logarithms.combine("GatherElements", form.input(1).reshape([-1, 1]).cast(DType::I64)).with("axis", 1)
        };
        let rows = logarithms.sizes(0..1).cast(DType::F32);
        let weights = (form.input_count() == 3).then(|| form.input(2).reshape([-1, 1]));
        let sum = weights.map_or(terms, |weights| terms.combine("Mul", weights)).apply("ReduceSum").with("keepdims", 0);
        let total = weights.unwrap_or(rows).apply("ReduceSum").with("keepdims", 0);
        let divisor = if self.average_by_batch_size { rows.apply("ReduceSum").with("keepdims", 0) } else { total };
        let loss = sum.combine("Mul", form.scalar(-self.scale)?).combine("Div", divisor);
        let zero = form.scalar(0.0)?;
        form.set(1, form.node("Where", [total.combine("Equal", zero), zero, loss]))
    }
}

pub(super) fn register(ops: &Registry) {
    ops.declare::<SoftmaxWithLoss>(
        "`Softmax`, and its mean cross entropy with classes or, if `label_prob`, probabilities.",
    )
    .inputs("logits, labels, weights?")
    .outputs("probabilities, loss")
    .run(SoftmaxWithLoss::run)
    .shape(|_, facts| facts.set_like(0, 0).and_then(|()| facts.set(1, DType::F32, [0_usize; 0])))
    .flops(|_, facts| Ok(Dim::from(3) * facts.dims(0)?.volume()))
    .varying_gradient_operator(
        |_, count| GradientPorts::new((0..count).map(In).chain([Out(0), OutGrad(1)]), [InGrad(0)]),
        |gradient| gradient.input.len().saturating_sub(2),
    )
    .onnx(SoftmaxWithLoss::onnx)
    .device(SoftmaxWithLoss::on_device)
    .example(|e| e.floats(&[3, 4]).values(&[3], &[0, 3, 1]).gradient_from(1))
    .example(|e| {
        let e = e.floats(&[2, 2, 3]).values(&[2, 2], &[2, 0, 1, 1]).between(&[4], 0.1, 2.0);
        e.with("axis", 2).with("scale", 0.5f32).gradient_from(1)
    })
    .example(|e| {
        let e = e.floats(&[2, 2]).values(&[2, 2], &[0.25f32, 0.75, 1.0, 0.0]).between(&[2], 0.1, 2.0);
        e.with("label_prob", 1).with("average_by_batch_size", 1).gradient_from(1)
    });
    ops.declare_as::<SoftmaxWithLoss>("SoftmaxWithLossGradient", "The gradient of the loss of `SoftmaxWithLoss`.")
        .inputs("logits, labels, weights?, probabilities, dloss")
        .outputs("dlogits")
        .run(SoftmaxWithLoss::run_backward)
        .device(SoftmaxWithLoss::backward_on_device)
        .shape_like(&[0]);
}
